"""Segment pooling in PyTorch's own operators.

`compose` is what a saved graph holds. It can be differentiated, and never branches on a size. `plan` serves
the devices without kernels of ours. It leaves plain sums to `embedding_bag`, which makes no row for each item
and, unlike a scatter on a GPU, adds in the same order every time.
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
from flashpool._core.dtypes import DType, in_dtype
from flashpool._core.reductions import Mean, Saves, Ties, Variance
from flashpool._core.segments import operations
from flashpool._core.segments.operations import SegmentOperation
from flashpool._core.segments.problem import GUIDES, SegmentProblem
from flashpool._torch.decompositions.numerics import halves, without_overflow
from flashpool._torch.decompositions.pairs import PAIRWISE, reduce_pairs
from flashpool._torch.decompositions.ranks import interpolated
from flashpool._torch.decompositions.segment_pairs import Guides, SegmentPairs, at_winners, resized
from flashpool._torch.decompositions.segment_winners import winners_of
from flashpool._torch.tensors import HALVES, TORCH_DTYPES, widest_float

_TOP_BIT = -(2**63)


def _widened(tensor: Tensor) -> Tensor:
    """PyTorch has no arithmetic for uint64, so that keeps its bits."""
    if tensor.dtype == torch.uint64:
        return tensor.view(torch.int64)
    return (
        tensor.float() if tensor.dtype in HALVES else tensor if tensor.is_floating_point() else tensor.long()
    )


def _only(valid: Tensor | None, items: Tensor) -> Tensor:
    return items if valid is None else items.masked_fill(~valid, 0)


def _valid(reduction: Any, items: Tensor) -> Tensor | None:
    return items == items if reduction.skip_nan else None


class Shares:
    """The derivative of a maximum or a minimum whose tied items share the gradient."""

    def __init__(self, reduction: Any, pairs: SegmentPairs, input: Tensor) -> None:
        self._pairs, items = pairs, pairs.of_elements(_widened(input))
        best = pairs.largest(items) if reduction.largest else pairs.smallest(items)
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
    def of(cls, reduction: Any, pairs: SegmentPairs, items: Tensor, valid: Tensor | None) -> "_Centred":
        dtype = widest_float(items.device)

        def less_largest(values: Tensor) -> Tensor:
            candidates = values.detach() if valid is None else values.detach().masked_fill(~valid, -math.inf)
            return _only(valid, values - pairs.of_groups(pairs.largest(candidates)))

        counts = pairs.count(valid).to(dtype)
        flows = (counts > reduction.correction) & (counts >= reduction.min_count)
        if items.is_floating_point():
            may_lose_items = reduction.correction or reduction.min_count  # Their gradient is 0, NaN or not.
            items = _only(pairs.of_groups(flows) if may_lose_items else None, items).to(dtype)
        else:
            high, low = halves(items, dtype)
            items = less_largest(high) + low
        # Measured from one of them, equal items are exactly 0, which a rounded mean would not make them.
        items = less_largest(items)
        distances = _only(valid, items - pairs.of_groups(pairs.total(items) / counts.clamp(min=1)))
        freedom = torch.where(flows, counts - reduction.correction, 1)
        spread = pairs.total(distances * distances) / freedom
        if reduction.is_root:
            flows = flows & (spread != 0)
            spread = torch.where(flows, spread, 1).sqrt()
        return cls(distances, torch.where(flows, spread, 0), freedom, flows)


def _selected(reduction: Any, pairs: SegmentPairs, input: Tensor) -> tuple[Tensor, Tensor]:
    wide = _widened(input)
    in_order = wide ^ _TOP_BIT if input.dtype == torch.uint64 else wide.detach()
    winners = winners_of(reduction, pairs, pairs.of_elements(in_order))
    pooled = at_winners(wide, winners, pairs.gather, pairs.dim)
    if reduction.saves is Saves.WINNERS:
        return pooled, winners
    change = (wide - in_order).nan_to_num(0)
    return pooled.detach() + Shares(reduction, pairs, in_order).push_forward(change), winners


def _statistic(
    reduction: Any, pairs: SegmentPairs, weights: Tensor | None, valid: Tensor | None, items: Tensor
) -> Tensor:
    """A sum, mean, variance or deviation. The items are 0 wherever they are not valid."""
    if not reduction.is_linear:
        return _Centred.of(reduction, pairs, items, valid).spread
    items = items if weights is None else items * pairs.unmasked(pairs.along(_widened(weights)))
    if not isinstance(reduction, Mean):
        return pairs.total(items)
    if items.is_floating_point():
        total = pairs.total(items)
    else:
        high, low = halves(items, widest_float(items.device))
        total = pairs.total(high) + pairs.total(low)
    return total / pairs.count(valid).clamp(min=1)


def compose(problem: Any, pairs: SegmentPairs, input: Tensor, weights: Tensor | None) -> tuple[Tensor, Any]:
    """The pooled rows, and the winners if the reduction has any."""
    reduction, dtype, wide, winners = problem.reduction, problem.pooled_dtype, _widened(input), None
    if problem.dtype is DType.uint64 and dtype.is_floating_point:
        # With the top bit flipped, int64 has the same distances.
        wide = wide ^ _TOP_BIT if isinstance(reduction, Variance) else input.to(widest_float(input.device))
    items = pairs.of_elements(wide)
    valid = _valid(reduction, items)
    if reduction.selects:
        pooled, winners = _selected(reduction, pairs, input)
    elif reduction.interpolates:
        lower, higher = [_selected(each, pairs, wide)[0] for each in reduction.neighbours]
        pooled = interpolated(reduction, lower, higher, pairs.count(valid))
    elif type(reduction) in PAIRWISE:
        too_few = pairs.count(valid) < reduction.min_count if reduction.min_count else None
        pooled = reduce_pairs(reduction, pairs, wide, _valid(reduction, wide), too_few)
    else:
        statistic = partial(_statistic, reduction, pairs, weights, valid)
        pooled = without_overflow(reduction, _only(valid, items), statistic)
    # PyTorch cannot choose among unsigned integers, so those are narrowed last.
    pooled = pooled.to(TORCH_DTYPES[dtype]) if dtype.is_floating_point else pooled
    if reduction.min_count or (reduction.neutral is None and reduction.value_if_empty != 0):
        most = max(getattr(reduction, "correction", 0), reduction.min_count - 1)
        empty = in_dtype(reduction.value_if_empty, dtype)
        empty = empty - 2**64 if dtype is DType.uint64 and empty > DType.int64.max else empty
        pooled = torch.where(pairs.count(valid) <= most, pooled.new_full((), empty), pooled)
    return pooled.view(torch.uint64) if dtype is DType.uint64 else pooled.to(TORCH_DTYPES[dtype]), winners


def _softmax(pairs: SegmentPairs, input: Tensor) -> Tensor:
    items = _widened(input)
    largest = pairs.largest(items.detach())
    powers = (items - pairs.of_groups(torch.where(largest == -math.inf, 0, largest))).exp()
    total = pairs.total(powers)
    return (powers / pairs.of_groups(torch.where(total == 0, 1, total))).to(input.dtype)


def record(operation: SegmentOperation, call: Call, input: Tensor, *others: Any) -> Any:
    weights, others = (others[0], others[1:]) if operation is SegmentOperation.POOL else (None, others)
    problem = operations.resolve(operation, call)
    pairs = SegmentPairs(problem, Guides(*others[:4]), input.dim(), input.shape[problem.dim])
    if operation is SegmentOperation.SOFTMAX:
        return _softmax(pairs, input)
    values, winners = compose(problem, pairs, input, weights)
    return (values, winners) if operation is SegmentOperation.SELECT else values


# The operations, for `plan`


def _pairs(problem: SegmentProblem, guides: Guides) -> SegmentPairs:
    return SegmentPairs(problem, guides, len(problem.row_shape) + 1)


def _takes_bags(problem: SegmentProblem) -> bool:
    is_plain = not (
        problem.has_mask or problem.weighted_axes or problem.index_shape or problem.reduction.omits
    )
    return is_plain and problem.reduction.is_linear and problem.dtype.is_floating_point


def _bags(rows: Tensor, dim: int, sources: Any, targets: Tensor, size: int, weights: Tensor | None) -> Tensor:
    """For each of `size` targets, the weighted sum of the rows that its items name."""
    (ordered, order), rows = targets.sort(stable=True), _widened(rows).movedim(dim, 0)
    sums = functional.embedding_bag(
        order if sources is None else sources[order],
        rows.reshape(rows.shape[0], -1),
        torch.searchsorted(ordered, torch.arange(size, device=targets.device)),
        mode="sum",
        per_sample_weights=None if weights is None else weights.to(rows.dtype)[order],
    )
    return sums.view(size, *rows.shape[1:]).movedim(0, dim)


def _over_counts(reduction: Any, pairs: SegmentPairs, groups: Tensor, input: Any = None) -> Tensor:
    """A row for each segment, divided as a linear reduction divides, and 0 where too few items count."""
    groups = _widened(groups)
    if not (isinstance(reduction, Mean) or reduction.min_count):
        return groups
    count = pairs.count(pairs.of_elements(input == input, False) if reduction.skip_nan else None)
    groups = groups / count.clamp(min=1) if isinstance(reduction, Mean) else groups
    return _only(count >= reduction.min_count, groups) if reduction.min_count else groups


def _pool(problem: SegmentProblem, guides: Guides, input: Tensor, weights: Tensor | None = None) -> list[Any]:
    reduction, pairs = problem.reduction, _pairs(problem, guides)
    if not _takes_bags(problem) or reduction.value_if_empty != 0:
        return list(compose(problem, pairs, input, weights))

    def pooled(rows: Tensor) -> Tensor:
        return _over_counts(
            reduction, pairs, _bags(rows, pairs.dim, pairs.gather, pairs.index, pairs.size, weights)
        )

    return [without_overflow(reduction, input, pooled)]


def _routed(problem: SegmentProblem, pairs: SegmentPairs, gradient: Tensor, winners: Tensor) -> Tensor:
    """The row after the last collects the gradients of empty segments."""
    winners = torch.where((winners < 0) | (winners > problem.items), problem.items, winners)
    if pairs.gather is not None:
        winners = functional.pad(pairs.gather, (0, 1), value=problem.rows)[winners]
    zeros = gradient.new_zeros(resized(gradient, pairs.dim, problem.rows + 1))
    return zeros.scatter_add(pairs.dim, winners, gradient).narrow(pairs.dim, 0, problem.rows)


def _backward(
    problem: SegmentProblem, guides: Guides, gradient: Tensor, weights: Any = None, saved: Any = None
) -> list[Any]:
    reduction: Any = problem.reduction
    if type(reduction) in PAIRWISE:
        # Leaving inference mode also turns autograd back on inside an operator, where it is off.
        with torch.inference_mode(False), torch.enable_grad():
            input = saved.clone().requires_grad_()
            pairs = _pairs(problem, Guides(*[each if each is None else each.clone() for each in guides]))
            return list(torch.autograd.grad(compose(problem, pairs, input, None)[0], input, gradient))
    pairs = _pairs(problem, guides)
    if reduction.saves is Saves.WINNERS:
        return [_routed(problem, pairs, _widened(gradient), saved.long())]
    if reduction.selects:
        return [Shares(reduction, pairs, saved).pull_back(gradient)]
    if not reduction.is_linear:
        items = pairs.of_elements(_widened(saved))
        valid = _valid(reduction, items)
        distances, spread, freedom, flows = _Centred.of(reduction, pairs, _only(valid, items), valid)
        slope = gradient / (freedom * (spread if reduction.is_root else 0.5))
        shares = torch.where(pairs.of_groups(flows), pairs.of_groups(slope) * distances, 0)
        return [pairs.onto_elements(_only(valid, shares))]
    shares = _over_counts(reduction, pairs, gradient, saved)
    if pairs.gather is not None and _takes_bags(problem):
        return [_bags(shares, pairs.dim, pairs.index, pairs.gather, problem.rows, weights)]
    shares = pairs.of_groups(shares) * (1 if weights is None else pairs.along(weights))
    return [_only(_valid(reduction, saved), pairs.onto_elements(shares))]


def _dot(problem: SegmentProblem, guides: Guides, gradient: Tensor, input: Tensor) -> list[Any]:
    """Takes as many items at a time as there are rows, so that no product is much larger than the input."""
    whole, products, step = _pairs(problem, guides), [], max(problem.rows, 2**16)
    shares = _over_counts(problem.reduction, whole, gradient, input)
    input = _only(_valid(problem.reduction, input), input)
    for first in range(0, problem.items, step):
        lists = whole.index, None, guides.gather, guides.mask
        pairs = _pairs(
            problem, Guides(*[each if each is None else each[first : first + step] for each in lists])
        )
        product = (pairs.of_groups(shares) * pairs.of_elements(input)).movedim(problem.dim, 0)
        products.append(product.reshape(*product.shape[: 1 + problem.weighted_axes], -1).sum(-1))
    return [torch.cat(products)]


def _sort(problem: SegmentProblem, guides: Guides) -> list[Any]:
    ordered, order = guides.numbers.sort(stable=True)
    bounds = torch.searchsorted(ordered, torch.arange(problem.segments + 1, device=order.device))
    return [bounds, order if guides.gather is None else guides.gather[order]]


_OPERATIONS: dict[SegmentOperation, Any] = {
    SegmentOperation.POOL: _pool,
    SegmentOperation.SELECT: _pool,
    SegmentOperation.BACKWARD: _backward,
    SegmentOperation.DOT: _dot,
    SegmentOperation.SORT: _sort,
    SegmentOperation.SOFTMAX: lambda problem, guides, input: [_softmax(_pairs(problem, guides), input)],
}


def _by_name(
    operation: SegmentOperation, problem: SegmentProblem, tensors: Sequence[Tensor]
) -> tuple[Guides, dict[str, Tensor]]:
    pairs = zip(operation.slots(problem)[0], tensors, strict=False)
    named = {slot.operand.name: tensor.detach() for slot, tensor in pairs}
    *numbers, mask = [named.pop(guide.name, None) for guide in GUIDES]
    return Guides(*[each if each is None else each.long() for each in numbers], mask), named  # type: ignore[call-arg]


def plan(operation: SegmentOperation, problem: SegmentProblem) -> Plan:
    def run(*tensors: Tensor) -> bool:
        guides, others = _by_name(operation, problem, tensors)
        if operations.index_error("", problem, *guides):
            return True
        values = _OPERATIONS[operation](problem, guides, **others)
        for result, value in zip(tensors[-len(operation.results) :], values, strict=False):
            result.copy_(value)
        return False

    return Plan(f"aten.{problem.reduction.name}.{operation.value}", run)


def index_error(
    function: str, operation: SegmentOperation, problem: SegmentProblem, operands: Sequence[Tensor]
) -> Exception:
    error = operations.index_error(function, problem, *_by_name(operation, problem, operands)[0])
    return error or RuntimeError(f"{function}: another thread changed the indices while they were being read")
