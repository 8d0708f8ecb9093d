"""Segment pooling in PyTorch's own operators.

`compose` is what a saved graph holds. It can be differentiated, and never branches on a size. `plan` serves
the devices without kernels of ours. It leaves sums to `embedding_bag`, which makes no row for each item and,
unlike a scatter on a GPU, adds in the same order every time.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from flashpool._backends.aten.numerics import halves, without_overflow
from flashpool._core.contract import Plan
from flashpool._core.reductions import HALVES, Reduction, Saves
from flashpool._core.segments import Segmenting, SegmentOperation, SegmentProblem, Ties
from flashpool._core.tensors import widest_float

Settings: TypeAlias = Segmenting | SegmentProblem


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


def _winners(settings: Settings, items: Tensor, index: Tensor) -> Tensor:
    """The first item with the best value, or the last NaN. An empty segment gets the number of items."""
    size, count, is_nan = settings.segments, items.shape[0], items != items
    numbers = _column(torch.arange(count, device=items.device), items)
    best = _extremes(items, index, size, settings.reduction is Reduction.MAX).index_select(0, index)
    first = _extremes(torch.where(items == best, numbers, count), index, size, False).clamp(max=count)
    last_nan = _extremes(torch.where(is_nan, numbers, -1), index, size, True)
    return torch.where(last_nan >= 0, last_nan, first)


def at_winners(rows: Tensor, winners: Tensor, gather: Tensor | None) -> Tensor:
    """Each segment's elements of the rows that won, and 0 for an empty segment."""
    chosen = winners.long()
    if gather is not None:
        chosen = functional.pad(gather.long(), (0, 1), value=-1)[chosen]
        chosen = torch.where(chosen < 0, rows.shape[0], chosen)
    return torch.cat([rows, rows.new_zeros((1, *rows.shape[1:]))]).gather(0, chosen)


class Shares:
    """The derivative of a maximum or a minimum whose tied items share the gradient."""

    def __init__(self, settings: Settings, input: Tensor, guides: Guides) -> None:
        self._settings, self._guides, self._index = settings, guides, guides.segment_of_each(settings.rows)
        items, index, size = guides.items_of(_widened(input)), self._index, settings.segments
        best = _extremes(items, index, size, settings.reduction is Reduction.MAX)
        ties = (items == best.index_select(0, index)).to(items.dtype)
        counts = _added(ties, index, size) + ((best == 0) if settings.ties is Ties.SHARED_WITH_ZERO else 0)
        self._shares = ties / counts.index_select(0, index)

    def push_forward(self, tangent: Tensor) -> Tensor:
        changes = self._shares * self._guides.items_of(tangent)
        return _added(changes, self._index, self._settings.segments).to(tangent.dtype)

    def pull_back(self, gradient: Tensor) -> Tensor:
        shares = self._shares * gradient.index_select(0, self._index)
        return self._guides.onto_rows(shares, self._settings.rows).to(gradient.dtype)


class _Centred(NamedTuple):
    """The items less the mean of their segments, and the variance or deviation that they give."""

    distances: Tensor
    spread: Tensor
    freedom: Tensor  # the count less the correction, or 1 where that leaves nothing
    flows: Tensor

    @classmethod
    def of(cls, settings: Settings, items: Tensor, index: Tensor) -> "_Centred":
        size, dtype = settings.segments, widest_float(items.device)
        counts = _column(_counts(index, size), items).to(dtype)
        if items.is_floating_point():
            items = items.to(dtype)
        else:
            high, low = halves(items, dtype)
            items = high - _extremes(high, index, size, True).index_select(0, index) + low
        # Measured from one of them, equal items are exactly 0, which a rounded mean would not make them.
        items = items - _extremes(items.detach(), index, size, True).index_select(0, index)
        distances = items - (_added(items, index, size) / counts.clamp(min=1)).index_select(0, index)
        flows = counts > settings.correction
        freedom = torch.where(flows, counts - settings.correction, 1)
        spread = _added(distances * distances, index, size) / freedom
        if settings.reduction is Reduction.STD:
            flows = flows & (spread != 0)
            spread = torch.where(flows, spread, 1).sqrt()
        return cls(distances, torch.where(flows, spread, 0), freedom, flows)


def compose(settings: Settings, input: Tensor, weights: Tensor | None, guides: Guides) -> tuple[Tensor, Any]:
    """The pooled rows, and the winners if the reduction has any."""
    reduction, index, wide = settings.reduction, guides.segment_of_each(settings.rows), _widened(input)
    items, winners = guides.items_of(wide), None
    if reduction.selects:
        winners = _winners(settings, items.detach(), index)
        pooled = at_winners(wide, winners, guides.gather)
        if settings.ties is not Ties.FIRST:
            still = wide.detach()
            pooled = pooled.detach() + Shares(settings, still, guides).push_forward(
                (wide - still).nan_to_num(0)
            )
    else:
        statistic = partial(_statistic, settings, weights, index)
        pooled = without_overflow(reduction, items, statistic)
    return pooled.to(settings.result_dtype or reduction.result_dtype(input.dtype)), winners


def _statistic(settings: Settings, weights: Tensor | None, index: Tensor, items: Tensor) -> Tensor:
    """A sum, mean, variance or deviation."""
    size = settings.segments
    if not settings.reduction.is_linear:
        return _Centred.of(settings, items, index).spread
    items = items if weights is None else items * _column(weights, items)
    if settings.reduction is Reduction.SUM:
        return _added(items, index, size)
    if items.is_floating_point():
        total = _added(items, index, size)
    else:
        high, low = halves(items, widest_float(items.device))
        total = _added(high, index, size) + _added(low, index, size)
    return total / _column(_counts(index, size).clamp(min=1), total)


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
    if problem.reduction is not Reduction.MEAN:
        return _widened(rows)
    return _widened(rows) / _column(_counts(index, problem.segments).clamp(min=1), rows)


def _pool(problem: SegmentProblem, guides: Guides, input: Tensor, weights: Tensor | None = None) -> list[Any]:
    if not (problem.reduction.is_linear and input.is_floating_point()):
        return list(compose(problem._replace(ties=Ties.FIRST), input, weights, guides))
    index = guides.segment_of_each(problem.rows)

    def pooled(rows: Tensor) -> Tensor:
        return _over_counts(problem, _bags(rows, guides.gather, index, problem.segments, weights), index)

    return [without_overflow(problem.reduction, input, pooled)]


def _backward(
    problem: SegmentProblem, guides: Guides, gradient: Tensor, weights: Any = None, saved: Any = None
) -> list[Any]:
    if problem.ties is not Ties.FIRST:
        return [Shares(problem, saved, guides).pull_back(gradient)]
    index = guides.segment_of_each(problem.rows)
    if problem.saves is Saves.MASK:
        # The row after the last collects the gradients of empty segments.
        winners, gradient = saved.long(), _widened(gradient)
        winners = torch.where((winners < 0) | (winners > problem.items), problem.items, winners)
        if guides.gather is not None:
            winners = functional.pad(guides.gather.long(), (0, 1), value=problem.rows)[winners]
        return [
            gradient.new_zeros(problem.rows + 1, *problem.row_shape).scatter_add(0, winners, gradient)[:-1]
        ]
    if problem.saves is Saves.INPUT:
        distances, spread, freedom, flows = _Centred.of(problem, guides.items_of(_widened(saved)), index)
        slope = gradient / (freedom * (spread if problem.reduction is Reduction.STD else 0.5))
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
    pairs = zip(problem.slots(operation)[0], tensors, strict=False)
    named = {slot.operand.name: tensor.detach() for slot, tensor in pairs}
    return Guides(*(named.pop(name, None) for name in ("index", "offsets", "gather"))), named


def plan(operation: SegmentOperation, problem: SegmentProblem) -> Plan:
    def run(*tensors: Tensor) -> bool:
        guides, others = _by_name(operation, problem, tensors)
        if first_fault("", problem, guides):
            return True
        values = _OPERATIONS[operation](problem, guides, **others)
        for result, value in zip(tensors[-len(operation.results) :], values, strict=False):
            result.copy_(value.reshape(result.shape))
        return False

    return Plan(f"aten.{problem.reduction.value}.{operation.value}", run)


def first_fault(function: str, problem: SegmentProblem, guides: Guides) -> Exception | None:
    """The error for the first wrong entry of the guides, if they have one."""
    for name, entries, limit, counted in (
        ("index", guides.numbers, problem.segments, "the number of segments"),
        ("gather", guides.gather, problem.rows, "the number of rows"),
    ):
        if entries is not None and (wrong := (entries < 0) | (entries.long() >= limit)).any():
            at = int(wrong.nonzero()[0])
            rule = f"it must be at least 0 and less than {limit}, {counted}"
            return IndexError(f"{function}: {name}[{at}] is {int(entries[at])}, but {rule}")
    if (offsets := guides.offsets) is None:
        return None
    if int(offsets[0]) != 0:
        at, rule = 0, "the first offset must be 0"
    elif (falls := offsets[1:] < offsets[:-1]).any():
        at = int(falls.nonzero()[0]) + 1
        rule = f"it must be at least the one before it, {int(offsets[at - 1])}"
    elif int(offsets[-1]) != problem.items:
        at, rule = problem.segments, f"the last offset must be {problem.items}, the number of items"
    else:
        return None
    return IndexError(f"{function}: offsets[{at}] is {int(offsets[at])}, but {rule}")


def objection(
    function: str, operation: SegmentOperation, problem: SegmentProblem, operands: Sequence[Tensor]
) -> Exception:
    error = first_fault(function, problem, _by_name(operation, problem, operands)[0])
    return error or RuntimeError(f"{function}: another thread changed the indices while they were being read")
