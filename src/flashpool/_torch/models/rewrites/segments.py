"""The rules for pooling over segments, which models spell as a gather of rows and a scatter.

A row is a slice along the scatter's axis, which need not be the first.
"""

from functools import partial
from itertools import product
from typing import Any

import torch

from flashpool._torch.models.rewrites import poolings, replacements, safety
from flashpool._torch.models.rewrites.forms import are_equal, holds
from flashpool._torch.models.rewrites.matching import Match, New, Pattern
from flashpool._torch.models.rewrites.poolings import Scatter, read_gather, read_scatter
from flashpool._torch.models.rewrites.steps import Step
from flashpool._torch.models.rewrites.vectors import are_same_vectors, is_vector, vector_behind, without
from flashpool._torch.tensors import FLOATS

aten = torch.ops.aten

_ZEROS, _ONES = (aten.zeros, aten.zeros_like, aten.new_zeros), (aten.ones, aten.ones_like, aten.new_ones)


def scatter_at(match: Match, step: Any) -> Scatter | None:
    """A scatter of whole rows of floats, with an index that has one entry for each."""
    call = match.call(step, *poolings.SCATTERS)
    if call is None or (scatter := read_scatter(call)) is None:
        return None
    base, axis, index, rows = scatter[:4]
    by_slices = call.operator is aten.index_add
    if not (
        base.dtype is rows.dtype in FLOATS
        and base.ndim == rows.ndim
        and are_equal(without(base.shape, axis), without(rows.shape, axis))
        and are_equal(index.shape, [rows.shape[axis]] if by_slices else rows.shape)
    ):
        return None
    vector = vector_behind(match, index, 0 if by_slices else axis)
    return scatter._replace(index=vector) if vector else None


def starts_from_zeros(match: Match, step: Step, scatter: Scatter) -> bool:
    return match.call(scatter.base, *_ZEROS, shared=step.overwritten is None) is not None


def gathered(match: Match, rows: Step, axis: int) -> dict[str, Any] | None:
    """The arguments of `replacements.scattered` for rows that are `source[gather]`."""
    call = match.call(rows, *poolings.GATHERS)
    if call is None or (gather := read_gather(call)) is None or gather.axis != axis:
        return None
    if call.operator is aten.gather:
        index = vector_behind(match, gather.index, axis)
    else:
        index = gather.index if gather.index.ndim == 1 else None
    is_list = index is not None and index.dtype in (torch.int32, torch.int64)
    is_whole = are_equal(without(rows.shape, axis), without(gather.source.shape, axis))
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
    weights = vector_behind(match, scales, own_axis) if fits else None
    return (plain, weights) if weights else None


def _is_worthwhile(scatter: Scatter, items: dict[str, Any]) -> bool:
    base, axis, _, rows = scatter[:4]
    if axis == 0:  # PyTorch adds up single numbers faster than our kernels do.
        return rows.ndim > 1 or "gather" in items or "weights" in items
    # The source and the result are copied to put that axis first, which only the rows that are spared repay.
    return "gather" in items and holds(2 * rows.shape[axis] >= items["source"].shape[axis] + base.shape[axis])


def _scatter_as_segments(match: Match, from_zero: bool, weight_side: int | None, gathers: bool) -> New | None:
    """zeros.scatter_add(0, index, x[gather] * weights) -> segment_pool, which makes no row for each item."""
    if (scatter := scatter_at(match, match.root)) is None:
        return None
    base, axis, index, rows, reduce, includes_base = scatter
    items: dict[str, Any] = {"source": rows}
    if weight_side is not None:
        if reduce not in ("sum", "mean") or (factors := _weighted(match, rows, axis, weight_side)) is None:
            return None
        items = {"source": factors[0], "weights": factors[1]}
    if gathers:
        if (gather := gathered(match, items["source"], axis)) is None:
            return None
        items |= gather
    if not _is_worthwhile(scatter, items):
        return None
    size, is_in_place = base.shape[axis], match.root.overwritten is not None
    pooled = New(replacements.scattered, **items, index=index, reduce=reduce, size=size, axis=axis)
    if not from_zero:
        adds = reduce == "sum" and includes_base and gathers
        return New("add_" if is_in_place else "add", base, pooled) if adds else None
    if not starts_from_zeros(match, match.root, scatter) or (reduce == "mean" and includes_base):
        return None
    return New(replacements.bounded_by_zero, pooled, reduce) if includes_base and reduce != "sum" else pooled


SCATTER_PATTERNS: list[Pattern] = [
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
    bound = axis >= 0 and match.call(vector_behind(match, divisor, axis), aten.clamp, aten.clamp_min)
    if not bound or bound["min"] != 1 or bound.arguments.get("max") is not None:
        return None
    counts = scatter_at(match, bound["self"])
    is_count = (
        counts is not None
        and counts.reduce == "sum"
        and is_vector(bound["self"], counts.axis)
        and holds(counts.base.shape[counts.axis] == pool["size"])
        and are_same_vectors(counts.index, pool["index"])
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
    is_alike = all(holds(left[name] == right[name]) for name in ("wraps", "size", "rows"))
    return is_alike and all(are_same_vectors(left[name], right[name]) for name in ("index", "gather"))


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
        is_same = theirs is not None and _are_same_edges(edges, theirs)
        # The sort is right in any case. It is only of use if the later pool may take it.
        if is_same and safety.could_share(program, lists, match.root, later):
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
