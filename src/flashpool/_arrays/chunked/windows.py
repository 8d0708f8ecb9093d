"""`pool` on a dask array. Each task pools a tile of windows, from a box of the input that holds them all."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array
from dask.base import tokenize

from flashpool._arrays.chunked import is_lazy
from flashpool._arrays.chunked.graphs import array_of, in_chunks, task_bytes
from flashpool._arrays.chunked.halos import Boxes, Span
from flashpool._arrays.chunked.tiles import Tile, result_chunks, tiles
from flashpool._arrays.library import ARRAYS
from flashpool._core import geometry
from flashpool._core.arguments import Reader
from flashpool._core.dtypes import DType
from flashpool._core.forms import Array, Form
from flashpool._core.geometry import Axis, ceil_divide
from flashpool._core.reductions import Sum
from flashpool._core.windows import reading
from flashpool._engine import windows
from flashpool._engine.library import Library
from flashpool._engine.taps import as_lists, tap_arguments

LONGEST_CHECKED = 2**30


def pool(
    library: Library, input: Array, mask: Array | None, window: tuple[Any, ...], statistic: tuple[Any, ...]
) -> Array:
    """Takes what `_engine.windows.pool` takes. A wrong argument is found now, and not by a task."""
    input = library.accept("pool", "input", input)
    if mask is not None:
        mask = windows.fitted_mask(library, library.accept("pool", "mask", mask), input)
        mask = mask if is_lazy(mask) else in_chunks(mask, _broadcast(input.chunks, (1,), mask.shape))
    arguments = (*window[:8], *tap_arguments(library, *window[8:]), False, *statistic)
    given, dims, asked = reading.as_asked(arguments, library.form(input))
    strides = dict(zip(dims, asked.stride, strict=True))
    forms = [None if each is None else _shortened(library.form(each), strides) for each in (input, mask)]
    dtype = _checked_dtype(arguments, *forms).name

    modes = given.modes(Reader("pool", asked.sizes))
    axes = [geometry.sliding(size, 1, 1, 0, 0, 1, False) for size in input.shape]
    for number, dim in enumerate(dims):
        axes[dim] = asked.sliding_axis(number) if input.shape[dim] else axes[dim]
    chunks = tuple(map(result_chunks, axes, input.chunks))
    if not input.size:
        return dask.array.empty(tuple(map(sum, chunks)), dtype=dtype, chunks=chunks)
    along = _tiles(input, axes, dict(zip(dims, modes, strict=True)), chunks)

    before = tuple(asked.kernel), tuple(asked.stride)
    after = tuple(asked.dilation), asked.ceil_mode, dims, modes, window[7], *as_lists(*window[8:])
    name = "pool-" + tokenize(input, mask, before, asked.padding, after, statistic, along)
    graph: dict[Any, Any] = {}
    boxes = Boxes(input, f"halo-{name}", graph)
    masks = None if mask is None else Boxes(mask, f"mask-{name}", graph)
    for place in itertools.product(*[range(len(each)) for each in along]):
        tile = [each[number] for each, number in zip(along, place, strict=True)]
        spans = [each.span for each in tile]
        own = *before, [tile[dim].padding for dim in dims], *after
        valid = masks and masks.task(_broadcast(spans, Span(0, 1), mask.shape))  # type: ignore[union-attr]
        graph[name, *place] = partial(_pool_box, own, statistic), boxes.task(spans), valid
    computed = [tuple([tile.outputs for tile in each]) for each in along]
    return array_of(name, graph, computed, dtype, [input, mask]).rechunk(chunks, method="tasks")


def _shortened(form: Form, strides: dict[int, int]) -> Form:
    """The kernels' limit on an axis binds only tiles. Taking strides out leaves the ends as they are."""
    shape = list(form.shape)
    for dim, stride in strides.items():
        shape[dim] -= max(shape[dim] - LONGEST_CHECKED, 0) // stride * stride
    return form._replace(shape=tuple(shape))


def _checked_dtype(arguments: tuple[Any, ...], input: Any, mask: Form | None) -> DType:
    """That of the result, if the call is valid."""
    whole = reading.read(arguments, input, mask)
    call = whole.call
    if whole.converts:  # No kernel takes it as it is, but its windows must still be valid.
        arranged: Any = call.forms[0]
        call = call.of(Sum()).on(arranged._replace(dtype=DType.float64), None, None)
    whole.operation.resolve(call)
    return whole.call.reduction.result_dtype or input.dtype


def _tiles(
    input: Array, axes: Sequence[Axis], modes: dict[int, str | None], chunks: Sequence[Sequence[int]]
) -> list[list[Tile]]:
    """Where windows span many chunks, the axes without windows are cut finer, so that a box stays small."""
    along = [tiles(axis, modes.get(dim), chunks[dim]) for dim, axis in enumerate(axes)]
    for dim in [dim for dim in range(input.ndim) if dim not in modes]:
        lengths = [max(tile.span.stop - tile.span.start for tile in each) for each in along]
        pieces = ceil_divide(math.prod(lengths) * input.itemsize, task_bytes(input))
        longest = ceil_divide(lengths[dim], pieces)
        finer = [min(longest, size - start) for size in chunks[dim] for start in range(0, size, longest)]
        along[dim] = tiles(axes[dim], None, finer)
    return along


def _broadcast(along: Sequence[Any], single: Any, shape: Sequence[int]) -> list[Any]:
    """What the input has along each axis, for a mask of this shape."""
    return [single if size == 1 else each for each, size in zip(along, shape, strict=True)]


def _pool_box(window: tuple[Any, ...], statistic: tuple[Any, ...], box: Array, mask: Array | None) -> Array:
    return windows.pool(ARRAYS, box, mask, window, statistic)
