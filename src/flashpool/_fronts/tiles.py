"""Runs a chain of filters on one tile at a time, so that no result between them is as large as the input."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy

from flashpool._core.forms import Array
from flashpool._core.geometry import ceil_divide
from flashpool._fronts.arrays import is_lazy, is_masked, saturated

TILE_BYTES = 4 * 2**20
"""Enough to keep many threads busy, and little enough to stay in the last cache."""
HALOS_PER_TILE = 8
"""A tile is at least so many halos long, since the work on a halo is done twice."""


class Halo(NamedTuple):
    """Along one axis, how far from an element its result may reach."""

    length: int = 0
    wraps: bool = False


def computed(
    function: str,
    compute: Callable[..., Array],
    operands: Sequence[Array],
    halos: Callable[[], Sequence[Halo]],
    dtype: Any,
    output: Array | None = None,
) -> Array:
    """`compute(*operands)` in this dtype, or in `output`. All these arrays have one shape."""
    input = operands[0]
    itemsize = max(input.itemsize, dtype.itemsize)
    drops_mask = is_masked(input) and isinstance(output, numpy.ndarray) and not is_masked(output)

    def fitted(result: Array) -> Array:
        result = saturated(result, dtype)
        return _without_mask(function, result, dtype) if drops_mask else result

    if input.size * itemsize <= TILE_BYTES or not _can_cut(operands, output):
        result = fitted(compute(*operands)).astype(dtype, copy=False)
        if output is None:
            return result
        output[...] = result
        return output
    along = halos()
    lengths = _lengths(input, along, itemsize)
    corners = itertools.product(*map(range, [0] * input.ndim, input.shape, lengths))
    cuts = [tuple(zip(*map(_cut, corner, lengths, input.shape, along), strict=True)) for corner in corners]

    def tile_of(read: Sequence[Any], kept: Any) -> Array:
        return fitted(compute(*[_tile(operand, read) for operand in operands])[kept])

    if drops_mask and dtype.kind not in "fc":  # A refusal must come before anything is written.
        for _, read, kept in cuts:
            tile_of(read, kept)
    for place, read, kept in cuts:
        result = tile_of(read, kept)
        if output is None:
            output = numpy.empty_like(input, dtype, subok=False)
            output = numpy.ma.MaskedArray(output) if is_masked(result) else output
        output[place] = result
    return output


def _without_mask(function: str, result: Array, dtype: Any) -> Array:
    """For an output of this dtype that has no mask, in which only a NaN can mark a gap."""
    result = result.compute() if is_lazy(result) else result
    if dtype.kind in "fc":
        return numpy.ma.filled(result.astype(dtype, copy=False), numpy.nan)
    if numpy.ma.is_masked(result):
        raise ValueError(
            f"{function}: some results are masked, but output is a plain array of {dtype}, which cannot mark "
            "them. Pass a masked array or one of floats, or leave output out and call the result's filled()"
        )
    return result


def _can_cut(operands: Sequence[Array], output: Array | None) -> bool:
    """dask has chunks of its own. If the output is an operand, a tile would spoil the next one's halo."""
    if any(map(is_lazy, (*operands, output))):
        return False
    return output is None or not any(numpy.may_share_memory(output, each) for each in operands)


def _lengths(input: Array, halos: Sequence[Halo], itemsize: int) -> list[int]:
    """The outermost axes in memory are cut first."""
    lengths = list(input.shape)
    for axis in sorted(range(input.ndim), key=lambda axis: -abs(input.strides[axis])):
        least = max(HALOS_PER_TILE * halos[axis].length, 1)
        while math.prod(lengths) * itemsize > TILE_BYTES and lengths[axis] >= 2 * least:
            lengths[axis] = ceil_divide(lengths[axis], 2)
    return lengths


def _cut(start: int, length: int, size: int, halo: Halo) -> tuple[slice, Any, slice]:
    """Along one axis: a tile's place, the elements that it reads, and its own among those."""
    stop = min(start + length, size)
    first, end = start - halo.length, stop + halo.length
    if halo.wraps and length < size and (first < 0 or end > size):
        return slice(start, stop), numpy.arange(first, end) % size, slice(start - first, stop - first)
    first = max(first, 0)
    return slice(start, stop), slice(first, end), slice(start - first, stop - first)


def _tile(array: Array, read: Sequence[Any]) -> Array:
    array = array[tuple([each if isinstance(each, slice) else slice(None) for each in read])]
    for axis, each in enumerate(read):
        if not isinstance(each, slice):
            array = array[(slice(None),) * axis + (each,)]
    return array
