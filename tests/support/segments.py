"""Segment pooling in plain loops over float64, which shares no code with flashpool."""

import torch

from flashpool._torch.tensors import TORCH_DTYPES
from support.oracle import Expected
from support.statistics import NEUTRAL

REDUCTIONS = ("sum", "mean", "max", "min", "var", "std", "prod", "logsumexp")
SHAPES = ("even", "hub", "few", "runs")


def _winner(items, largest):
    """For each column, the last NaN, or else the first of the best."""
    winners = []
    for column in items.reshape(len(items), -1).T.tolist():
        nans = [number for number, value in enumerate(column) if value != value]
        winners.append(nans[-1] if nans else column.index(max(column) if largest else min(column)))
    return torch.tensor(winners, dtype=torch.int64).view(items.shape[1:])


def _spread(items, correction, root):
    if len(items) <= correction:
        return torch.zeros_like(items[0])
    items = items - items[0]
    variance = (items - items.mean(0)).square().sum(0) / (len(items) - correction)
    return torch.where(variance == 0, 0, variance.masked_fill(variance == 0, 1).sqrt()) if root else variance


def segment_pool(input, index, reduce, size, gather=None, weights=None, correction=0):
    """The pooled rows and the winners. Autograd can differentiate the rows."""
    items = input if gather is None else input[gather.long()]
    if weights is not None:
        items = items * weights.view(-1, *[1] * (input.dim() - 1))
    members = [[] for _ in range(size)]
    for item, segment in enumerate(index.tolist()):
        members[segment].append(item)
    pooled = [items[:0].sum(0).to(items.dtype) + NEUTRAL.get(reduce, 0)] * size
    winners = torch.full((size, *input.shape[1:]), len(index))
    for segment, numbers in enumerate(members):
        if not numbers:
            continue
        own = items[numbers]
        if reduce in ("max", "min"):
            best = _winner(own, reduce == "max")
            pooled[segment], winners[segment] = own.gather(0, best[None])[0], torch.tensor(numbers)[best]
        elif reduce in ("var", "std"):
            pooled[segment] = _spread(own, correction, reduce == "std")
        else:
            pooled[segment] = getattr(own, reduce)(0)
    return torch.stack(pooled) if size else items[:0], winners


def draw_index(generator, items, size, shape):
    """Each item's segment. A "hub" has half of them, "few" leaves most empty, and "runs" has long repeats."""
    index = torch.randint(max(size, 1), (items,), generator=generator)
    if shape == "hub":
        return index.masked_fill(torch.rand(items, generator=generator) < 0.5, size // 2)
    if shape == "runs":
        return index[(torch.rand(items, generator=generator) < 0.02).cumsum(0).clamp(max=items - 1)]
    return index // 7 * 7 if shape == "few" else index


def offsets_of(index, size):
    return torch.searchsorted(index, torch.arange(size + 1))


class SegmentOracle:
    """For `contract.check`."""

    def __init__(self, problem, generator, special):
        self.problem, self.generator = problem, generator
        self.fill = "ties" if special else "normal"

    def _tensor(self, *shape):
        numbers = torch.randn(shape, generator=self.generator, dtype=torch.float64) * 4
        return (
            (numbers.round() if self.fill == "ties" else numbers)
            .to(TORCH_DTYPES[self.problem.dtype])
            .double()
        )

    def case(self, operation):
        problem, generator = self.problem, self.generator
        index = draw_index(generator, problem.items, problem.segments, "hub")
        index[-40:] = problem.segments - 1  # a run, which also reaches the end of the result
        index = index.sort().values if problem.offsets_dtype else index
        gather = draw_index(generator, problem.items, problem.rows, "hub") if problem.gather_dtype else None
        if gather is not None:
            gather[0], gather[-1] = 0, problem.rows - 1
        input = self._tensor(problem.rows, problem.width).requires_grad_()
        weights = self._tensor(problem.items).requires_grad_() if problem.weighted else None
        gradient = self._tensor(problem.segments, problem.width)
        pooled, winners = segment_pool(
            input, index, problem.reduction.name, problem.segments, gather, weights
        )
        slopes = torch.autograd.grad(pooled, [input, weights][: 1 + problem.weighted], gradient)
        tensors = {
            "input": input,
            "weights": weights,
            "index": index,
            "offsets": offsets_of(index, problem.segments),
            "gather": gather,
            "gradient": gradient,
            "saved": winners if problem.reduction.selects else input,
            "bounds": offsets_of(index.sort().values, problem.segments),
            "sources": None if gather is None else gather[index.argsort(stable=True)],
            "pooled": pooled,
            "winners": winners,
            "input_gradient": slopes[0],
            "weights_gradient": slopes[-1],
        }
        operands, results = (
            [tensors[slot.operand.name].detach() for slot in slots] for slots in operation.slots(problem)
        )
        return operands, [Expected(each, 1e-5 * each.abs().max().expand_as(each)) for each in results]

    def objectionable(self, operation, operands):
        for number, slot in enumerate(operation.slots(self.problem)[0]):
            if slot.operand.name in ("index", "offsets", "gather"):
                for place, entry in ((0, -1), (-1, 2**31 - 1)):
                    wrong = operands[number].clone()
                    wrong[place] = entry
                    yield [*operands[:number], wrong, *operands[number + 1 :]]
