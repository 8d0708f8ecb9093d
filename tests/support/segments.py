"""Segment pooling in plain loops over float64, which shares no code with flashpool."""

import torch

REDUCTIONS = ("sum", "mean", "max", "min", "var", "std")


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
    pooled = [items[:0].sum(0).to(items.dtype)] * size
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
            pooled[segment] = own.sum(0) if reduce == "sum" else own.mean(0)
    return torch.stack(pooled) if size else items[:0], winners


def draw_index(generator, items, size, shape):
    """Each item's segment: "even", "hub" with half of them in one segment, or "few" with most left empty."""
    index = torch.randint(max(size, 1), (items,), generator=generator)
    if shape == "hub":
        return index.masked_fill(torch.rand(items, generator=generator) < 0.5, size // 2)
    return index // 7 * 7 if shape == "few" else index


def offsets_of(index, size):
    return torch.searchsorted(index, torch.arange(size + 1))
