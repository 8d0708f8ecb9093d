"""Recognises a call that pools, and says how to run it again: as PyTorch does, and as flashpool would."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashpool._core.contract import Purpose
from flashpool._core.private import tensors_in
from flashpool._models.rewrites import replacements
from flashpool._models.rewrites.nodes import name_of_function
from flashpool._models.rewrites.regions import read_regions
from flashpool._models.rewrites.segments import Gather, Scatter, read_gather, read_scatter
from flashpool._models.rewrites.spellings import read_maximum, read_pool
from flashpool._runtime import calls, region_calls
from flashpool._runtime.groups import OPERATORS, SCHEMAS


class Sighting(NamedTuple):
    """A call that pools. `pytorch` and `flashpool` take the `operands`, of which the first is the input."""

    call: str
    operands: Sequence[Any]
    pytorch: Callable[..., Any] | None
    flashpool: Callable[..., Any] | None
    # Why the back end would leave such a call alone. None for a pooling function, which it always takes.
    obstacle: str | None = None
    is_overridden: bool = False  # whether `enable` looks at such a call


def _name(function: Any) -> str:
    name = getattr(function, "__name__", "")
    is_method = getattr(Tensor, name, None) is function
    return name if is_method else name_of_function(function)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def _written(name: str, arguments: Sequence[Any]) -> str:
    """A call without its tensors, and without the options at the end that are off."""
    shown = [each for each in arguments if not tensors_in(each)]
    while shown and (shown[-1] is None or shown[-1] is False):
        shown.pop()
    return f"{name}({', '.join(map(str, shown))})"


def _again(function: Any, input: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """The call as a function of its input alone. It holds the other tensors apart from their graph."""
    stand_in = object()

    def held(each: Any) -> Any:
        return stand_in if each is input else each.detach() if isinstance(each, Tensor) else each

    args, kwargs = list(map(held, args)), {name: held(each) for name, each in kwargs.items()}

    def call(given: Tensor) -> Any:
        named = {name: given if each is stand_in else each for name, each in kwargs.items()}
        return function(*[given if each is stand_in else each for each in args], **named)

    return call


def _own(function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Sighting | None:
    """One of flashpool's operators, which a converted model or a direct call has come down to."""
    operation = next((each for each, operator in OPERATORS.items() if operator is function), None)
    if operation is None or operation.purpose is not Purpose.FORWARD:
        return None
    settings, (input, *_) = SCHEMAS[operation].split(args)
    return Sighting(f"flashpool.{settings.function}", [input], None, _again(function, input, args, kwargs))


def _windows(function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Sighting | None:
    pool = read_pool(function, args, kwargs, isinstance(result, (tuple, list)))
    if pool is None or not _is_dense(pool.input):
        return None
    name, _, arguments, operand = pool.for_call
    return Sighting(
        _written(name, arguments),
        [pool.input],
        _again(function, pool.input, args, kwargs),
        lambda input: calls.call(name, input, arguments, operand),
        is_overridden=bool(pool.function.family.overridden) or name.startswith("lp_pool"),
    )


def _regions(function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Sighting | None:
    if (call := read_regions(function, args, kwargs)) is None:
        return None
    name, input, boxes, arguments = call
    boxes = boxes.detach()
    return Sighting(
        f"{name}({len(boxes)} boxes, {arguments[0]})",
        [input],
        _again(function, input, args, kwargs),
        lambda input: region_calls.call(name, input, boxes, arguments),
    )


def _along_axes(function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Sighting | None:
    """A maximum within each sample of a batch of signals or more, or a mean over all of an image's plane."""
    name = _name(function)
    found = read_maximum("amax" if name == "mean" else name, args, kwargs, lambda x: _is_dense(x) and x.dim())
    if found is None or found.input.dim() < 3 or found.dimensions[0] == 0:
        return None
    input, dimensions, keep, _ = found
    if name == "mean" and (len(dimensions) < 2 or dimensions != tuple(range(2, input.dim()))):
        return None
    call = f"{name}(dim={dimensions[0] if len(dimensions) == 1 else dimensions})"
    pytorch = _again(function, input, args, kwargs)
    if name != "max":
        return Sighting(
            call, [input], pytorch, None, f"leaves {name} alone, which reads at the speed of memory"
        )
    return Sighting(
        call,
        [input],
        pytorch,
        lambda input: replacements.maximum_along(input, dimensions, keep),
        "needs a dense float input, and that nothing reads the indices",
    )


def gather_in(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Gather | None:
    """For a call that picks whole rows by a list of their numbers."""
    gather = read_gather(_name(function), args, kwargs)
    if gather is None or not (_is_dense(gather.source) and _is_dense(gather.index)):
        return None
    is_list = gather.index.dim() == 1 and gather.index.dtype in (torch.int32, torch.int64)
    return gather if is_list and gather.dimension in (0, -gather.source.dim()) else None


def _column(scatter: Scatter) -> Tensor | None:
    """The segment of each row, if whole rows are scattered."""
    base, dimension, index, rows = scatter[:4]
    if dimension not in (0, -rows.dim()) or base.shape[1:] != rows.shape[1:] or not rows.numel():
        return None
    if index.shape not in (rows.shape, rows.shape[:1]):
        return None
    table = index.reshape(len(index), -1)
    return table[:, 0].contiguous() if (table == table[:, :1]).all() else None


def _segments(
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    gather_behind: Callable[[Tensor], Gather | None],
) -> Sighting | None:
    name = _name(function).removesuffix("_")
    scatter = read_scatter(name, args, kwargs)
    # A scatter of single numbers counts or normalises, as a node's degree does.
    if scatter is None or not _is_dense(scatter.rows) or scatter.rows.dim() < 2:
        return None
    shape, dimension, index, reduce = scatter.base.shape, scatter.dimension, scatter.index, scatter.reduce
    options = {}
    if name == "scatter_reduce":
        options = {"reduce": {"max": "amax", "min": "amin"}.get(reduce, reduce)}
        options["include_self"] = scatter.includes_base  # type: ignore[assignment]
    column, gather = _column(scatter), gather_behind(scatter.rows)

    def pytorch(source: Tensor, picks: Tensor | None = None) -> Any:
        rows = source if picks is None else source.index_select(0, picks)
        return getattr(rows.new_zeros(shape), f"{name}_")(dimension, index, rows, **options)

    def flashpool(source: Tensor, picks: Tensor | None = None) -> Any:
        return replacements.scattered(source, column, reduce, shape[0], picks)  # type: ignore[arg-type]

    call = f"{name}({reduce} of {len(scatter.rows)} {'gathered ' * bool(gather)}rows)"
    operands = [gather.source, gather.index % len(gather.source)] if gather else [scatter.rows]
    obstacle = "needs whole rows of floats to be scattered along the first axis, into new zeros"
    return Sighting(call, operands, pytorch, None if column is None else flashpool, obstacle)


def sighting_of(
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    result: Any,
    gather_behind: Callable[[Tensor], Gather | None],
) -> Sighting | None:
    """`gather_behind` says which gather made a tensor, if one did. A scatter is timed with its gather."""
    for read in (_own, _windows, _regions, _along_axes):
        if (sighting := read(function, args, kwargs, result)) is not None:
            return sighting
    return _segments(function, args, kwargs, gather_behind)
