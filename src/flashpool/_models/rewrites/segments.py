"""The rules for pooling over segments, which models spell as a gather of rows and a scatter."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from flashpool._core.reductions import FLOATS
from flashpool._models.rewrites import replacements
from flashpool._models.rewrites.effects import (
    is_in_place,
    is_undisturbed,
    may_be_overwritten,
    stays_unwritten,
)
from flashpool._models.rewrites.nodes import (
    arguments_of,
    bind,
    bypass,
    erase,
    example,
    holds,
    insert,
    is_on_cpu,
    is_read_only_by,
    is_tensor,
    name_of,
)

_UNFILLED = {"zeros": torch.empty, "zeros_like": torch.empty_like, "new_zeros": "new_empty"}
_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}
_PLAIN_EMBEDDING = dict(
    padding_idx=None, max_norm=None, norm_type=2.0, scale_grad_by_freq=False, sparse=False
)


class Scatter(NamedTuple):
    """A call that reduces `rows` into `base`. Its arguments are a graph's nodes, or real values."""

    base: Any
    dimension: Any
    index: Any
    rows: Any
    reduce: str = "sum"
    includes_base: bool = True


def read_scatter(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Scatter | None:
    where = {"input": None, "dim": None, "index": None}
    match name.removesuffix("_"):
        case "scatter_add" if given := bind(args, kwargs, **where, src=None):
            return Scatter(*given)
        case "index_add" if (given := bind(args, kwargs, **where, source=None, alpha=1)) and given[4] == 1:
            return Scatter(*given[:4])
        case "scatter_reduce" if given := bind(args, kwargs, **where, src=None, reduce="", include_self=True):
            reduce = _REDUCTIONS.get(given[4])
            return Scatter(*given[:4])._replace(reduce=reduce, includes_base=given[5]) if reduce else None
    return None


class Gather(NamedTuple):
    """A call that picks slices of `source` by their numbers. Likewise of nodes, or of real values."""

    source: Any
    dimension: Any
    index: Any
    wraps: bool = False  # a negative number counts from the end


def _is_whole(subscript: Any) -> bool:
    return subscript is ... or (isinstance(subscript, slice) and subscript == slice(None))


def read_gather(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Gather | None:
    match name.strip("_"):
        case "index_select" | "gather" if given := bind(args, kwargs, input=None, dim=None, index=None):
            return Gather(*given)
        case "getitem":
            index, *others = args[1] if isinstance(args[1], tuple) and args[1] else [args[1]]
            return Gather(args[0], 0, index, wraps=True) if all(map(_is_whole, others)) else None
        case "embedding" if given := bind(args, kwargs, input=None, weight=None, **_PLAIN_EMBEDDING):
            return Gather(given[1], 0, given[0]) if given[2:] == list(_PLAIN_EMBEDDING.values()) else None
    return None


def _are_equal(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(holds(a == b) for a, b in zip(left, right, strict=True))


def _is_first(dimension: Any, tensor: Node) -> bool:
    return type(dimension) is int and dimension in (0, -example(tensor).dim())


def _is_column(node: Node) -> bool:
    return example(node).dim() > 0 and all(holds(size == 1) for size in example(node).shape[1:])


def _column_behind(node: Node) -> list[Node]:
    """For a tensor that repeats one entry along each row: the nodes back to where those entries come from.

    The last has just the entries. The list is empty if the rows may hold anything.
    """
    name, source = name_of(node), node.args[0] if node.args else None
    if isinstance(source, Node) and is_tensor(source) and example(source).dtype is example(node).dtype:
        given, made = example(source), example(node)
        spreads = name in ("expand", "expand_as", "broadcast_to", "repeat") and given.dim() == made.dim()
        reshapes = name in ("view", "reshape", "unsqueeze") or (
            name == "getitem"
            and isinstance(node.args[1], tuple)
            and all(each in (None, ..., slice(None)) for each in node.args[1])
        )
        keeps_rows = spreads or (reshapes and _is_column(source) and _is_column(node))
        if keeps_rows and _are_equal(given.shape[:1], made.shape[:1]) and (rest := _column_behind(source)):
            return [node, *rest]
    return [node] if _is_column(node) else []


def _scatter_at(node: Node) -> tuple[Scatter, list[Node]] | None:
    """A scatter of whole rows of floats, and the way back to an index with one entry for each."""
    scatter = read_scatter(name_of(node), node.args, node.kwargs)
    if scatter is None or not all(map(is_on_cpu, (scatter.base, scatter.index, scatter.rows))):
        return None
    base, index, rows = example((scatter.base, scatter.index, scatter.rows))
    fits = _are_equal(index.shape, rows.shape[:1] if "index_add" in name_of(node) else rows.shape)
    if not (fits and rows.dim() and _are_equal(base.shape[1:], rows.shape[1:])):
        return None
    is_usual = _is_first(scatter.dimension, scatter.base) and base.dtype is rows.dtype in FLOATS
    return (scatter, column) if is_usual and (column := _column_behind(scatter.index)) else None


def _starts_at_zero(base: Node, scatter: Node) -> bool:
    is_new = name_of(base) in _UNFILLED and "out" not in base.kwargs and is_read_only_by(base, scatter)
    is_new = is_new and [*scatter.args, *scatter.kwargs.values()].count(base) == 1
    # The example cannot say whether a gradient was asked for: a scatter in place has since given it one.
    return is_new and example(base).is_contiguous() and not base.kwargs.get("requires_grad")


class _Items(NamedTuple):
    """What is scattered: `source[gather] * weights`, of which either of the last two may be absent."""

    source: Node
    gather: Node | None = None
    wraps: bool = False  # a negative entry of the gather counts from the end
    weights: tuple[Node, ...] = ()  # as `_column_behind` gives them
    spread: tuple[Node, ...] = ()  # the steps that repeat `gather` along each row, for `torch.gather`
    skipped: tuple[Node, ...] = ()  # the tensors with a row for each item, which need not be made


def _gathered(rows: Node, reader: Node) -> _Items:
    found = read_gather(name_of(rows), rows.args, rows.kwargs)
    if found is None or not (is_on_cpu(found.source) and is_on_cpu(found.index)):
        return _Items(rows)
    source, dimension, index, wraps = found
    *spread, gather = (name_of(rows) == "gather" and _column_behind(index)) or [index]
    is_list = example(gather).dim() == 1 and example(gather).dtype in (torch.int32, torch.int64)
    is_whole = _is_first(dimension, source) and _are_equal(example(rows).shape[1:], example(source).shape[1:])
    if not (is_list and is_whole and is_read_only_by(rows, reader)):
        return _Items(rows)
    return _Items(source, gather, wraps, spread=tuple(spread), skipped=(rows,))


def _weighted(rows: Node, reader: Node) -> _Items:
    factors: Sequence[Any] = rows.args if name_of(rows) == "mul" and not rows.kwargs else ()
    if len(factors) == 2 and all(map(is_on_cpu, factors)) and is_read_only_by(rows, reader):
        for plain, scales in factors, factors[::-1]:
            product, weights = example(rows), example(scales)
            is_alike = example(plain).dtype is weights.dtype and weights.dim() == product.dim()
            fits = _are_equal(example(plain).shape, product.shape) and _are_equal(
                weights.shape[:1], product.shape[:1]
            )
            if is_alike and fits and plain is not scales and (column := _column_behind(scales)):
                items = _gathered(plain, rows)
                return items._replace(weights=tuple(column), skipped=(rows, *items.skipped))
    return _gathered(rows, reader)


def _items_of(scatter: Scatter, node: Node) -> _Items:
    is_linear = scatter.reduce in ("sum", "mean")
    items = (_weighted if is_linear else _gathered)(scatter.rows, node)
    # A gather keeps nothing of its source. Backward of a maximum, or for the weights, now reads it again.
    is_kept = example(items.weights[0]).requires_grad if items.weights else not is_linear
    is_unsafe = is_kept and example(node).requires_grad and may_be_overwritten(items.source, outside=False)
    if (
        is_unsafe
        or scatter.base in items.skipped
        or not is_undisturbed([*items.skipped, *items.weights[:-1], *items.spread], node)
    ):
        return _Items(scatter.rows)
    return items


def scatter_as_segments(node: Node) -> bool:
    """zeros.scatter_add(0, index, x[gather] * weights) -> segment_pool, which makes no row for each item."""
    if (found := _scatter_at(node)) is None:
        return False
    scatter, column = found
    base, items, from_zero = scatter.base, _items_of(scatter, node), _starts_at_zero(scatter.base, node)
    adds_to_base = scatter.reduce == "sum" and scatter.includes_base and items.gather is not None
    # Out of place, a scatter answers in the default layout, and a sum in that of its operands.
    adds_to_base = adds_to_base and (is_in_place(node) or example(base).is_contiguous())
    counts_base = scatter.reduce == "mean" and scatter.includes_base
    # PyTorch adds up single numbers faster than our kernels do.
    is_trivial = example(scatter.rows).dim() == 1 and not items.skipped
    if counts_base or is_trivial or not (from_zero or adds_to_base) or not is_undisturbed(column[:-1], node):
        return False

    size = insert(base.next if from_zero else node, node, "size", base, 0)
    size.meta["example_value"] = example(base).shape[0]
    weights = items.weights[-1] if items.weights else None
    operands = items.source, column[-1], scatter.reduce, size, items.gather, weights, items.wraps
    pooled = insert(node, node, replacements.scattered, *operands)
    if not from_zero:
        pooled = insert(node, node, "add_" if is_in_place(node) else "add", base, pooled)
    elif scatter.includes_base and scatter.reduce != "sum":
        pooled = insert(node, node, replacements.bounded_by_zero, pooled, scatter.reduce)
    bypass(node, pooled)
    if from_zero:
        base.target = _UNFILLED[name_of(base)]
    erase(column[:-1])
    for rows in items.skipped:
        # What still reads them asks only for their shape or dtype.
        form = insert(rows, rows, replacements.form_of_rows, items.source, items.gather)
        bypass(rows, form)
        erase([form])
    erase([*items.weights[:-1], *items.spread])
    return True


def count_into_mean(node: Node) -> bool:
    """segment sums / counts.clamp(min=1), as PyG spells a mean -> the segments' means."""
    if name_of(node) not in ("truediv", "div") or len(node.args) != 2 or node.kwargs:
        return False
    sums, divisor = node.args
    if not (isinstance(sums, Node) and isinstance(divisor, Node) and sums.target is replacements.scattered):
        return False
    column = _column_behind(divisor) if is_tensor(divisor) else []
    if not column or name_of(column[-1]) != "clamp" or sums.args[2] != "sum":
        return False
    counts, *bounds = arguments_of(column[-1], input=None, min=None, max=None) or [None]
    if not isinstance(counts, Node) or bounds != [1, None] or (found := _scatter_at(counts)) is None:
        return False
    scatter, index = found
    if not (
        scatter.reduce == "sum"
        and index[-1] is sums.args[1]
        and name_of(scatter.rows) in ("ones", "ones_like", "new_ones")
        and not example(scatter.rows).requires_grad
        and is_read_only_by(scatter.rows, counts)
        and _starts_at_zero(scatter.base, counts)
        and example(divisor).dim() == example(sums).dim()
        and example(node).dtype is example(sums).dtype
        and _are_equal(example(node).shape, example(sums).shape)
        and _are_equal(example(counts).shape[:1], example(sums).shape[:1])
        and is_read_only_by(sums, node)
        and is_undisturbed([counts, *index[:-1], *column, sums], node)
    ):
        return False
    sums.update_arg(2, "mean")
    bypass(node, sums)
    erase([*column, counts, scatter.rows, scatter.base, *index[:-1]])
    return True


def _origin(list_of_numbers: Any) -> tuple[Any, ...]:
    """The same for the `edges[0]` of one layer as for that of the next."""
    is_row = name_of(list_of_numbers) == "getitem" and type(list_of_numbers.args[1]) is int
    return tuple(list_of_numbers.args) if is_row else (list_of_numbers,)


def _edges_of(node: Node) -> tuple[Any, ...] | None:
    if node.target is not replacements.scattered:
        return None
    _, index, _, _, gather, weights, wraps = node.args
    # Weights would have to be put in the new order too.
    return (_origin(index), _origin(gather), wraps) if gather and not weights else None


def one_sort_for_a_graph(node: Node) -> bool:
    """Several segment pools over the same edges, as a network's layers make -> one sort that they share."""
    if (edges := _edges_of(node)) is None:
        return False
    source, index, _, size, gather, _, wraps = node.args

    def counts(pool: Node) -> list[Any]:
        return [example(pool).shape[0], example(pool.args[0]).shape[0]]

    later = [
        other
        for other in node.graph.find_nodes(op="call_function", target=node.target)
        if other > node
        and _edges_of(other) == edges
        and _are_equal(counts(other), counts(node))
        and stays_unwritten([edges[0][0], edges[1][0]], node, other)
    ]
    if not later:
        return False
    items = insert(node, node, replacements.sorted_items, source, index, size, gather, wraps)
    for pool in node, *later:
        bypass(pool, insert(pool, pool, replacements.scattered_in_order, pool.args[0], items, pool.args[2]))
    return True
