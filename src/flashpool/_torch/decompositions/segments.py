"""Segment pooling in PyTorch's own operators.

`compose` is what a saved graph holds. It can be differentiated, and never branches on a size. `plan` serves
the devices without kernels of ours. It leaves sums to `embedding_bag`, which makes no row for each item and,
unlike a scatter on a GPU, adds in the same order every time.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from flashpool._core.call import Call
from flashpool._core.contract import Plan
from flashpool._core.dtypes import in_dtype
from flashpool._core.reductions import Mean, Saves, Ties
from flashpool._core.segments import operations
from flashpool._core.segments.operations import SegmentOperation
from flashpool._core.segments.problem import SegmentProblem
from flashpool._torch.decompositions.numerics import halves, without_overflow
from flashpool._torch.decompositions.pairs import PAIRWISE, reduce_pairs
from flashpool._torch.tensors import HALVES, TORCH_DTYPES, widest_float


class Guides(NamedTuple):
    numbers: Any  # the caller's `index`
    offsets: Any
    gather: Any

    def segment_of_each(self, rows: int) -> Tensor:
        if self.offsets is None:
            return self.numbers.long()  # type: ignore[no-any-return]
        # An item's segment is the number of segments that end at it or before.
        items, ends = rows if self.gather is None else self.gather.shape[0], self.offsets[1:].long()
        return ends.new_zeros(items + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]  # type: ignore[no-any-return]

    def items_of(self, rows: Tensor) -> Tensor:
        return rows if self.gather is None else rows.index_select(0, self.gather)

    def onto_rows(self, items: Tensor, rows: int) -> Tensor:
        """The transpose of `items_of`."""
        return items if self.gather is None else _added(items, self.gather.long(), rows)


def _column(numbers: Tensor, like: Tensor) -> Tensor:
    """A number for each row, in a shape that broadcasts against the rows."""
    return numbers[(slice(None), *[None] * (like.dim() - 1))]


def _added(items: Tensor, index: Tensor, size: int) -> Tensor:
    zeros = items.new_zeros((size, *items.shape[1:]))
    return zeros.scatter_add(0, _column(index, items).expand_as(items), items)


def _counts(index: Tensor, size: int) -> Tensor:
    return _added(torch.ones_like(index), index, size)


def _widened(tensor: Tensor) -> Tensor:
    return (
        tensor.float() if tensor.dtype in HALVES else tensor if tensor.is_floating_point() else tensor.long()
    )


def _extremes(items: Tensor, index: Tensor, size: int, largest: bool) -> Tensor:
    """Starts from the worst value, since ONNX has no scatter that leaves the start out."""
    limit = math.inf if items.is_floating_point() else torch.iinfo(torch.int64).max
    worst = (-limit if items.is_floating_point() else -limit - 1) if largest else limit
    start = items.new_full((size, *items.shape[1:]), worst)
    return start.scatter_reduce(
        0, _column(index, items).expand_as(items), items, "amax" if largest else "amin"
    )


def _winners(reduction: Any, size: int, items: Tensor, index: Tensor) -> Tensor:
    """The first item with the best value, or the last NaN. An empty segment gets the number of items."""
    count, is_nan = items.shape[0], items != items
    numbers = _column(torch.arange(count, device=items.device), items)
    worst = -math.inf if reduction.largest else math.inf
    best = _extremes(
        items.masked_fill(is_nan, worst) if reduction.skip_nan else items, index, size, reduction.largest
    )
    first = _extremes(
        torch.where(items == best.index_select(0, index), numbers, count), index, size, False
    ).clamp(max=count)
    if reduction.skip_nan:
        return first
    last_nan = _extremes(torch.where(is_nan, numbers, -1), index, size, True)
    return torch.where(last_nan >= 0, last_nan, first)


def at_winners(rows: Tensor, winners: Tensor, gather: Tensor | None) -> Tensor:
    """Each segment's elements of the rows that won, and 0 for an empty segment."""
    chosen = winners.long()
    if gather is not None:
        chosen = functional.pad(gather.long(), (0, 1), value=-1)[chosen]
        chosen = torch.where(chosen < 0, rows.shape[0], chosen)
    return torch.cat([rows, rows.new_zeros((1, *rows.shape[1:]))]).gather(0, chosen)


class SegmentPairs:
    """The pairs are the items."""

    def __init__(self, guides: Guides, rows: int, size: int) -> None:
        self._guides, self._rows, self._size, self._index = guides, rows, size, guides.segment_of_each(rows)

    def of_elements(self, elements: Tensor, padding: float = 0) -> Tensor:
        return self._guides.items_of(elements)

    def of_groups(self, groups: Tensor) -> Tensor:
        return groups.index_select(0, self._index)

    def onto_elements(self, pairs: Tensor) -> Tensor:
        return self._guides.onto_rows(pairs, self._rows)

    def total(self, pairs: Tensor) -> Tensor:
        return _added(pairs, self._index, self._size)

    def product(self, pairs: Tensor) -> Tensor:
        ones = pairs.new_ones((self._size, *pairs.shape[1:]))
        return ones.scatter_reduce(0, _column(self._index, pairs).expand_as(pairs), pairs, "prod")

    def largest(self, pairs: Tensor) -> Tensor:
        return _extremes(pairs, self._index, self._size, True)


class Shares:
    """The derivative of a maximum or a minimum whose tied items share the gradient."""

    def __init__(self, reduction: Any, size: int, input: Tensor, guides: Guides) -> None:
        self._pairs = pairs = SegmentPairs(guides, input.shape[0], size)
        items = pairs.of_elements(_widened(input))
        best = pairs.largest(items) if reduction.largest else -pairs.largest(-items)
        ties = (items == pairs.of_groups(best)).to(items.dtype)
        counts = pairs.total(ties) + ((best == 0) if reduction.ties is Ties.SHARED_WITH_ZERO else 0)
        self._shares = ties / pairs.of_groups(counts)

    def push_forward(self, tangent: Tensor) -> Tensor:
        return self._pairs.total(self._shares * self._pairs.of_elements(tangent)).to(tangent.dtype)

    def pull_back(self, gradient: Tensor) -> Tensor:
        return self._pairs.onto_elements(self._shares * self._pairs.of_groups(gradient)).to(gradient.dtype)


class _Centred(NamedTuple):
    """The items less the mean of their segments, and the variance or deviation that they give."""

    distances: Tensor
    spread: Tensor
    freedom: Tensor  # the count less the correction, or 1 where that leaves nothing
    flows: Tensor

    @classmethod
    def of(cls, problem: Any, items: Tensor, index: Tensor, valid: Tensor | None = None) -> "_Centred":
        reduction, size, dtype = problem.reduction, problem.segments, widest_float(items.device)

        def less_largest(values: Tensor) -> Tensor:
            candidates = values.detach() if valid is None else values.detach().masked_fill(~valid, -math.inf)
            return _only(valid, values - _extremes(candidates, index, size, True).index_select(0, index))

        counts = _counted(items, index, size, valid).to(dtype)
        if items.is_floating_point():
            items = items.to(dtype)
        else:
            high, low = halves(items, dtype)
            items = less_largest(high) + low
        # Measured from one of them, equal items are exactly 0, which a rounded mean would not make them.
        items = less_largest(items)
        distances = _only(
            valid, items - (_added(items, index, size) / counts.clamp(min=1)).index_select(0, index)
        )
        flows = counts > reduction.correction
        freedom = torch.where(flows, counts - reduction.correction, 1)
        spread = _added(distances * distances, index, size) / freedom
        if reduction.is_root:
            flows = flows & (spread != 0)
            spread = torch.where(flows, spread, 1).sqrt()
        return cls(distances, torch.where(flows, spread, 0), freedom, flows)


def _only(valid: Tensor | None, items: Tensor) -> Tensor:
    return items if valid is None else items.masked_fill(~valid, 0)


def _counted(items: Tensor, index: Tensor, size: int, valid: Tensor | None) -> Tensor:
    """The elements that count in each segment, in a shape that broadcasts against the result."""
    return _column(_counts(index, size), items) if valid is None else _added(valid.long(), index, size)


def compose(problem: Any, input: Tensor, weights: Tensor | None, guides: Guides) -> tuple[Tensor, Any]:
    """The pooled rows, and the winners if the reduction has any."""
    reduction, size, wide = problem.reduction, problem.segments, _widened(input)
    index, items, winners = guides.segment_of_each(input.shape[0]), guides.items_of(wide), None
    valid = items == items if reduction.skip_nan else None
    if reduction.selects:
        winners = _winners(reduction, size, items.detach(), index)
        pooled = at_winners(wide, winners, guides.gather)
        if reduction.ties is not Ties.FIRST:
            still = wide.detach()
            pooled = pooled.detach() + Shares(reduction, size, still, guides).push_forward(
                (wide - still).nan_to_num(0)
            )
    elif type(reduction) in PAIRWISE:
        pairs = SegmentPairs(guides, input.shape[0], size)
        pooled = reduce_pairs(reduction, pairs, wide, wide == wide if reduction.skip_nan else None)
    else:
        pooled = without_overflow(
            reduction, _only(valid, items), partial(_statistic, problem, weights, index, valid)
        )
    pooled = pooled.to(TORCH_DTYPES[problem.pooled_dtype])
    if reduction.neutral is None and reduction.value_if_empty != 0:
        is_empty = _counted(items, index, size, valid) <= getattr(reduction, "correction", 0)
        empty = in_dtype(reduction.value_if_empty, problem.pooled_dtype)
        pooled = torch.where(is_empty, pooled.new_full((), empty), pooled)
    return pooled, winners


def _statistic(
    problem: Any, weights: Tensor | None, index: Tensor, valid: Tensor | None, items: Tensor
) -> Tensor:
    """A sum, mean, variance or deviation. The items are 0 wherever they are not valid."""
    size = problem.segments
    if not problem.reduction.is_linear:
        return _Centred.of(problem, items, index, valid).spread
    items = items if weights is None else items * _column(weights, items)
    if not isinstance(problem.reduction, Mean):
        return _added(items, index, size)
    if items.is_floating_point():
        total = _added(items, index, size)
    else:
        high, low = halves(items, widest_float(items.device))
        total = _added(high, index, size) + _added(low, index, size)
    return total / _counted(items, index, size, valid).clamp(min=1)


def record(operation: SegmentOperation, call: Call, input: Tensor, *others: Any) -> Any:
    weights = others[0] if operation is SegmentOperation.POOL else None
    values, winners = compose(operations.resolve(operation, call), input, weights, Guides(*others[-3:]))
    return (values, winners) if operation is SegmentOperation.SELECT else values


# The operations, for `plan`


def _bags(rows: Tensor, sources: Tensor | None, targets: Tensor, size: int, weights: Tensor | None) -> Tensor:
    """For each of `size` targets, the weighted sum of the rows that its items name."""
    ordered, order = targets.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(size, device=targets.device))
    table = _widened(rows).reshape(rows.shape[0], -1)
    return functional.embedding_bag(
        order if sources is None else sources.long()[order],
        table,
        starts,
        mode="sum",
        per_sample_weights=None if weights is None else weights.to(table.dtype)[order],
    )


def _over_counts(problem: SegmentProblem, rows: Tensor, index: Tensor) -> Tensor:
    """A row for each segment, divided as the reduction divides."""
    if not isinstance(problem.reduction, Mean):
        return _widened(rows)
    return _widened(rows) / _column(_counts(index, problem.segments).clamp(min=1), rows)


def _pool(problem: SegmentProblem, guides: Guides, input: Tensor, weights: Tensor | None = None) -> list[Any]:
    reduction = problem.reduction
    if (
        not (reduction.is_linear and input.is_floating_point())
        or reduction.skip_nan
        or reduction.value_if_empty != 0
    ):
        return list(compose(problem, input, weights, guides))
    index = guides.segment_of_each(problem.rows)

    def pooled(rows: Tensor) -> Tensor:
        return _over_counts(problem, _bags(rows, guides.gather, index, problem.segments, weights), index)

    return [without_overflow(problem.reduction, input, pooled)]


def _backward(
    problem: SegmentProblem, guides: Guides, gradient: Tensor, weights: Any = None, saved: Any = None
) -> list[Any]:
    reduction: Any = problem.reduction
    if reduction.selects and reduction.saves is Saves.INPUT:
        return [Shares(reduction, problem.segments, saved, guides).pull_back(gradient)]
    if type(reduction) in PAIRWISE:
        # Leaving inference mode also turns autograd back on inside an operator, where it is off.
        with torch.inference_mode(False), torch.enable_grad():
            input, guides = (
                saved.clone().requires_grad_(),
                Guides(*[each if each is None else each.clone() for each in guides]),
            )
            return list(torch.autograd.grad(compose(problem, input, None, guides)[0], input, gradient))
    index = guides.segment_of_each(problem.rows)
    if reduction.saves is Saves.WINNERS:
        # The row after the last collects the gradients of empty segments.
        winners, gradient = saved.long(), _widened(gradient)
        winners = torch.where((winners < 0) | (winners > problem.items), problem.items, winners)
        if guides.gather is not None:
            winners = functional.pad(guides.gather.long(), (0, 1), value=problem.rows)[winners]
        return [
            gradient.new_zeros(problem.rows + 1, *problem.row_shape).scatter_add(0, winners, gradient)[:-1]
        ]
    if reduction.saves is Saves.INPUT:
        distances, spread, freedom, flows = _Centred.of(problem, guides.items_of(_widened(saved)), index)
        slope = gradient / (freedom * (spread if reduction.is_root else 0.5))
        shares = torch.where(flows.index_select(0, index), slope.index_select(0, index) * distances, 0)
        return [guides.onto_rows(shares, problem.rows)]
    shares = _over_counts(problem, gradient, index)
    if guides.gather is not None:
        return [_bags(shares, index, guides.gather, problem.rows, weights)]
    return [shares.index_select(0, index) * (1 if weights is None else _column(weights, shares))]


def _dot(problem: SegmentProblem, guides: Guides, gradient: Tensor, input: Tensor) -> list[Any]:
    """Takes as many items at a time as there are rows, so that no product is much larger than the input."""
    index = guides.segment_of_each(problem.rows)
    shares, rows = _over_counts(problem, gradient, index).reshape(problem.segments, -1), input.flatten()
    rows, step = rows.view(problem.rows, -1), max(problem.rows, 2**16)
    gather = torch.arange(problem.items, device=index.device) if guides.gather is None else guides.gather
    pairs = zip(index.split(step), gather.split(step), strict=True)
    return [torch.cat([(shares[segments] * rows[sources]).sum(1) for segments, sources in pairs])]


def _sort(problem: SegmentProblem, guides: Guides) -> list[Any]:
    ordered, order = guides.numbers.long().sort(stable=True)
    bounds = torch.searchsorted(ordered, torch.arange(problem.segments + 1, device=order.device))
    return [bounds, order if guides.gather is None else guides.gather[order]]


_OPERATIONS: dict[SegmentOperation, Any] = {
    SegmentOperation.POOL: _pool,
    SegmentOperation.SELECT: _pool,
    SegmentOperation.BACKWARD: _backward,
    SegmentOperation.DOT: _dot,
    SegmentOperation.SORT: _sort,
}


def _by_name(
    operation: SegmentOperation, problem: SegmentProblem, tensors: Sequence[Tensor]
) -> tuple[Guides, dict[str, Tensor]]:
    pairs = zip(operation.slots(problem)[0], tensors, strict=False)
    named = {slot.operand.name: tensor.detach() for slot, tensor in pairs}
    return Guides(*(named.pop(name, None) for name in ("index", "offsets", "gather"))), named


def plan(operation: SegmentOperation, problem: SegmentProblem) -> Plan:
    def run(*tensors: Tensor) -> bool:
        guides, others = _by_name(operation, problem, tensors)
        if operations.index_error("", problem, *guides):
            return True
        values = _OPERATIONS[operation](problem, guides, **others)
        for result, value in zip(tensors[-len(operation.results) :], values, strict=False):
            result.copy_(value.reshape(result.shape))
        return False

    return Plan(f"aten.{problem.reduction.name}.{operation.value}", run)


def index_error(
    function: str, operation: SegmentOperation, problem: SegmentProblem, operands: Sequence[Tensor]
) -> Exception:
    error = operations.index_error(function, problem, *_by_name(operation, problem, operands)[0])
    return error or RuntimeError(f"{function}: another thread changed the indices while they were being read")
