"""The rules for pooling over segments, which models spell as a gather of rows and a scatter.

A row is a slice along the scatter's axis, which need not be the first.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import torch

from flashpool._core.reductions import FLOATS
from flashpool._models.rewrites import replacements, safety
from flashpool._models.rewrites.forms import are_equal, holds
from flashpool._models.rewrites.matching import Match, New, Pattern
from flashpool._models.rewrites.poolings import GATHERS, Scatter, read_gather, read_scatter
from flashpool._models.rewrites.poolings import SCATTERS as SCATTER_OPERATORS
from flashpool._models.rewrites.steps import Step

aten = torch.ops.aten

_ZEROS, _ONES = (aten.zeros, aten.zeros_like, aten.new_zeros), (aten.ones, aten.ones_like, aten.new_ones)


def _without(numbers: Sequence[Any], axis: int) -> list[Any]:
    return [*numbers[:axis], *numbers[axis + 1 :]]


def _is_vector(step: Step, axis: int) -> bool:
    """Whether every other axis has size 1."""
    return all(holds(size == 1) for size in _without(step.shape, axis))


def _varies_only_along(step: Step, axis: int) -> bool:
    others = zip(_without(step.shape, axis), _without(step.value.stride(), axis), strict=True)
    return all(holds(size == 1) or holds(stride == 0) for size, stride in others)


def _have_same_entries(left: Step, right: Step) -> bool:
    """For two tensors that each vary along one axis at most: whether they lie in the same places."""

    def places(step: Step) -> list[Any]:
        steps = zip(step.shape, step.value.stride(), strict=True)
        taken = [pair for pair in steps if not (holds(pair[0] == 1) or holds(pair[1] == 0))]
        return [step.value.storage_offset(), *(number for pair in taken for number in pair)]

    return (
        left.memory == right.memory and left.dtype is right.dtype and are_equal(places(left), places(right))
    )


def _vector_behind(match: Match, step: Step, axis: int) -> Step | None:
    """For a tensor that repeats one number along each row: a tensor of just those numbers."""
    if repeat := not _varies_only_along(step, axis) and match.call(step, aten.repeat, shared=True):
        source_axis = axis - (step.ndim - repeat["self"].ndim)
        is_once = source_axis >= 0 and holds(repeat["repeats"][axis] == 1)
        return _vector_behind(match, repeat["self"], source_axis) if is_once else None
    if not _varies_only_along(step, axis):
        return None
    # Views of an index are skipped to save their calls. Those of weights may be shared, with their gradients.
    while (source := step.viewed) and not (step.requires_grad and _is_vector(step, axis)):
        axes = [each for each in range(source.ndim) if holds(source.shape[each] == step.shape[axis])]
        axes = [
            each for each in axes if _varies_only_along(source, each) and _have_same_entries(source, step)
        ]
        if not axes or (step.ndim == 1 and source.ndim > 1):
            break
        match.take(step)
        step, axis = source, axes[0]
    return step if _is_vector(step, axis) else None


def _scatter_at(match: Match, step: Any) -> Scatter | None:
    """A scatter of whole rows of floats, with an index that has one entry for each."""
    call = match.call(step, *SCATTER_OPERATORS)
    if call is None or (scatter := read_scatter(call)) is None:
        return None
    base, axis, index, rows = scatter[:4]
    by_slices = call.operator is aten.index_add
    if not (
        base.dtype is rows.dtype in FLOATS
        and base.ndim == rows.ndim
        and are_equal(_without(base.shape, axis), _without(rows.shape, axis))
        and are_equal(index.shape, [rows.shape[axis]] if by_slices else rows.shape)
    ):
        return None
    vector = _vector_behind(match, index, 0 if by_slices else axis)
    return scatter._replace(index=vector) if vector else None


def _gathered(match: Match, rows: Step, axis: int) -> dict[str, Any] | None:
    """The arguments of `replacements.scattered` for rows that are `source[gather]`."""
    call = match.call(rows, *GATHERS)
    if call is None or (gather := read_gather(call)) is None or gather.axis != axis:
        return None
    index = _vector_behind(match, gather.index, axis) if call.operator is aten.gather else gather.index
    is_list = (
        index and index.dtype in (torch.int32, torch.int64) and (index.ndim == 1 or index is not gather.index)
    )
    is_whole = are_equal(_without(rows.shape, axis), _without(gather.source.shape, axis))
    return {"source": gather.source, "gather": index, "wraps": gather.wraps} if is_list and is_whole else None


def _weighted(match: Match, rows: Step, axis: int, side: int) -> tuple[Step, Step] | None:
    """For rows that are a product with a weight for each, on this side: the other factor and the weights."""
    if (call := match.call(rows, aten.mul)) is None or "out" in call.arguments:
        return None
    factors = call["self"], call["other"]
    if not all(isinstance(each, Step) and each.dtype is rows.dtype for each in factors):
        return None
    scales, plain = factors[side], factors[1 - side]
    own_axis = axis - (rows.ndim - scales.ndim)
    fits = (
        own_axis >= 0
        and holds(scales.shape[own_axis] == rows.shape[axis])
        and are_equal(plain.shape, rows.shape)
    )
    weights = _vector_behind(match, scales, own_axis) if fits else None
    return (plain, weights) if weights else None


def _scatter_as_segments(match: Match, from_zero: bool, weight_side: int | None, gathers: bool) -> New | None:
    """zeros.scatter_add(0, index, x[gather] * weights) -> segment_pool, which makes no row for each item."""
    if (scatter := _scatter_at(match, match.root)) is None:
        return None
    base, axis, index, rows, reduce, includes_base = scatter
    items: dict[str, Any] = {"source": rows}
    if weight_side is not None:
        if reduce not in ("sum", "mean") or (factors := _weighted(match, rows, axis, weight_side)) is None:
            return None
        items = {"source": factors[0], "weights": factors[1]}
    if gathers:
        if (gathered := _gathered(match, items["source"], axis)) is None:
            return None
        items |= gathered
    elif axis > 0 or (weight_side is None and rows.ndim == 1):
        # PyTorch adds up single numbers faster than our kernels do, and needs no copy for another axis.
        return None
    pooled = New(
        replacements.scattered, **items, index=index, reduce=reduce, size=base.shape[axis], axis=axis
    )
    if not from_zero:
        adds = reduce == "sum" and includes_base and gathers
        return New("add_" if match.root.overwritten else "add", base, pooled) if adds else None
    if not match.call(base, *_ZEROS, shared=not match.root.overwritten) or (
        reduce == "mean" and includes_base
    ):
        return None
    return New(replacements.bounded_by_zero, pooled, reduce) if includes_base and reduce != "sum" else pooled


SCATTERS: list[Pattern] = [
    partial(_scatter_as_segments, from_zero=from_zero, weight_side=side, gathers=gathers)
    for gathers, side, from_zero in product((True, False), (0, 1, None), (True, False))
]
"""From the pattern that spares most to the one that spares least."""


def count_into_mean(match: Match) -> New | None:
    """segment sums / counts.clamp(min=1), as PyG spells a mean -> the segments' means."""
    quotient = match.call(match.root, aten.div)
    if quotient is None or quotient.arguments.keys() != {"self", "other"}:
        return None
    sums, divisor = quotient["self"], quotient["other"]
    if not (pool := match.arguments(sums, replacements.scattered)) or pool["reduce"] != "sum":
        return None
    axis = pool["axis"] - (sums.ndim - divisor.ndim) if isinstance(divisor, Step) else -1
    bound = axis >= 0 and match.call(_vector_behind(match, divisor, axis), aten.clamp, aten.clamp_min)
    if not bound or bound["min"] != 1 or bound.arguments.get("max") is not None:
        return None
    counts = _scatter_at(match, bound["self"])
    is_count = (
        counts is not None
        and counts.reduce == "sum"
        and _is_vector(bound["self"], counts.axis)
        and holds(counts.base.shape[counts.axis] == pool["size"])
        and holds(counts.rows.shape[counts.axis] == pool["index"].value.numel())
        and _have_same_entries(counts.index, pool["index"])
        and match.call(counts.base, *_ZEROS)
        and match.call(counts.rows, *_ONES, shared=True)
    )
    match.site = sums
    return New(replacements.scattered, **pool | {"reduce": "mean"}) if is_count else None


def _edges_of(pool: dict[str, Any] | None) -> dict[str, Any] | None:
    """The arguments of `replacements.sorted_items`. Weights would have to be put in the new order too."""
    if pool is None or "gather" not in pool or "weights" in pool:
        return None
    rows = pool["source"].shape[pool["axis"]]
    return {name: pool[name] for name in ("index", "gather", "wraps", "size")} | {"rows": rows}


def _are_same_edges(left: dict[str, Any], right: dict[str, Any]) -> bool:
    lists = [(left[name], right[name]) for name in ("index", "gather")]
    return all(holds(left[name] == right[name]) for name in ("wraps", "size", "rows")) and all(
        _have_same_entries(*pair) and holds(pair[0].value.numel() == pair[1].value.numel()) for pair in lists
    )


def _in_order(pool: dict[str, Any], items: New | Step) -> New:
    return New(replacements.scattered_in_order, pool["source"], items, pool["reduce"], pool["axis"])


def first_sort(match: Match) -> New | None:
    """A segment pool whose edges a later one has too, as a network's layers do -> a sort, and the pool."""
    program, pool = match.program, match.arguments(match.root, replacements.scattered)
    if pool is None or (edges := _edges_of(pool)) is None:
        return None
    lists = edges["index"], edges["gather"]
    for later in program.after(match.root):
        theirs = _edges_of(Match(program, later).arguments(later, replacements.scattered))
        # The sort is right in any case. It is only of use if the later pool may take it.
        if (
            theirs
            and _are_same_edges(edges, theirs)
            and safety.could_share(program, lists, match.root, later)
        ):
            return _in_order(pool, New(replacements.sorted_items, **edges))
    return None


def earlier_sort(match: Match) -> New | None:
    """A segment pool whose edges have been sorted -> the pool over that order."""
    program, pool = match.program, match.arguments(match.root, replacements.scattered)
    if pool is None or (edges := _edges_of(pool)) is None:
        return None
    sorts = [step for step in program if step < match.root and step.node.target is replacements.sorted_items]
    for sort in reversed(sorts):
        if sort.mode == match.root.mode and _are_same_edges(edges, program.arguments_of(sort)[1]):
            match.take(sort, shared=True)
            return _in_order(pool, sort)
    return None
