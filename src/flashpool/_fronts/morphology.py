"""Erosion, dilation and what is made of them, as minima and maxima."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy

from flashpool._core.arguments import Reader
from flashpool._core.forms import Array
from flashpool._fronts import neighbourhoods
from flashpool._fronts.arrays import elementwise, is_lazy, is_masked, real
from flashpool._fronts.filters import Filtering
from flashpool._fronts.neighbourhoods import Footprint, Neighbourhood

_BOOL = numpy.dtype(bool)


class Grey:
    """Each public method is one operation, on the input or a tile of it."""

    def __init__(self, call: Filtering) -> None:
        self._call, self._near = call, call.near

    def erosion(self, array: Array) -> Array:
        return self._call.extreme("min", self._near, array)

    def dilation(self, array: Array) -> Array:
        return self._call.extreme("max", self._near.mirrored(), array)

    def opening(self, array: Array) -> Array:
        return self.dilation(self.erosion(array))

    def closing(self, array: Array) -> Array:
        return self.erosion(self.dilation(array))

    def white_tophat(self, array: Array) -> Array:
        return self._difference(array, self.opening(array))

    def black_tophat(self, array: Array) -> Array:
        return self._difference(self.closing(array), array)

    def gradient(self, array: Array) -> Array:
        return self._difference(self.dilation(array), self.erosion(array))

    def _difference(self, larger: Array, smaller: Array) -> Array:
        dtype = numpy.promote_types(larger.dtype, self._call.dtype)
        if dtype == _BOOL:
            return larger != smaller
        larger, smaller = larger.astype(dtype, copy=False), smaller.astype(dtype, copy=False)
        return (
            elementwise(_saturating_difference, larger, smaller) if dtype.kind in "iu" else larger - smaller
        )


def _saturating_difference(first: Array, second: Array) -> Array:
    """Of integers. A top-hat may be negative near an edge, and a gradient too large for a signed type."""
    dtype = first.dtype
    if dtype.kind == "u":
        return first - numpy.minimum(second, first)
    least, most, pivot = map(dtype.type, (numpy.iinfo(dtype).min, numpy.iinfo(dtype).max, -1))
    ends = [
        int(end(initial=0)) for each in map(numpy.asarray, (first, second)) for end in (each.min, each.max)
    ]
    if max(ends) - min(ends) <= int(most):  # Looking takes a fraction of the time that clipping does.
        return first - second
    second = numpy.maximum(second, numpy.maximum(first, pivot) - most)
    return first - numpy.minimum(second, numpy.minimum(first, pivot) - least)


def grey(
    function: str, operation: Callable[[Grey, Array], Array], input: Any, size: Any, footprint: Any,
    structure: Any, output: Any, mode: Any, cval: Any, origin: Any, axes: Any,
) -> Array:  # fmt: skip
    input = real(function, "input", input)
    if size is None and footprint is None and structure is None:
        raise ValueError(f"{function}: it needs a size, a footprint or a structure")
    footprint = neighbourhoods.flat_footprint(function, size, footprint, structure)
    near = neighbourhoods.window(function, input.ndim, axes, size, footprint, origin, mode)
    call = Filtering(function, input, near, output, cval)
    compute = partial(operation, Grey(call))
    if operation in (Grey.erosion, Grey.dilation):
        return call.once(compute, input.dtype)
    return call.run(compute, 2)


def binary(
    function: str, steps: tuple[str, ...], input: Any, structure: Any, iterations: Any, mask: Any,
    output: Any, border_value: Any, origin: Any, axes: Any,
) -> Array:  # fmt: skip
    """Each of the `steps` is "min" for an erosion or "max" for a dilation."""
    input, reader = real(function, "input", input), Reader(function)
    iterations = reader.integer("iterations", iterations, iterations)
    structure = None if structure is None else Footprint.of(function, "structure", structure)
    near = neighbourhoods.structuring_element(function, input.ndim, axes, structure, origin)
    masks = [] if mask is None else [real(function, "mask", mask)]
    if masks and masks[0].shape != input.shape:
        raise RuntimeError(f"{function}: mask has shape {masks[0].shape}, but the input has {input.shape}")
    if iterations < 1 and any(map(is_lazy, (input, *masks))):
        rule = "a dask array cannot be watched until it stops changing. Pass a number of at least 1"
        raise ValueError(reader.complaint("iterations", iterations, rule))
    outside = int(reader.real("border_value", border_value, border_value) != 0)
    call = Filtering(function, input, near, output, outside)
    if call.output is None:  # SciPy gives bools whatever dtype is asked for.
        call.dtype = _BOOL

    def compute(array: Array, changes: Array | None = None) -> Array:
        array = array.astype(_BOOL, copy=False)
        for name in steps:
            step = partial(_step, call, name, near.mirrored() if name == "max" else near, changes)
            array = _repeated(function, step, array, iterations)
        return array

    if iterations == len(steps) == 1 and not masks and input.dtype == _BOOL:
        return call.once(compute, _BOOL)
    return call.run(compute, len(steps) * iterations if iterations > 0 else input.size, *masks)


def _step(call: Filtering, name: str, near: Neighbourhood, changes: Array | None, array: Array) -> Array:
    # With no neighbours, none of them is False and none is True.
    result = call.extreme(name, near, array) if near.taps else (array & False) | (name == "min")
    return result if changes is None else elementwise(_chosen, changes, result, array)


def _chosen(changes: Array, new: Array, old: Array) -> Array:
    changes = numpy.ma.filled(changes, 0) if is_masked(changes) else changes
    if is_masked(old):
        return numpy.ma.where(changes, new, old)
    return old ^ numpy.logical_and(changes, new ^ old)  # `numpy.where` takes ten times as long.


def _repeated(function: str, step: Callable[[Array], Array], array: Array, iterations: int) -> Array:
    """Fewer than one iteration means as many as change anything."""
    earlier = array
    for count in itertools.count(1):
        array, last = step(array), array
        if count == iterations or (not is_lazy(array) and _are_equal(array, last)):
            break
        if iterations < 1 and count & (count - 1) == 0:  # Brent's way to find a cycle.
            earlier = array
        elif iterations < 1 and _are_equal(array, earlier):
            raise ValueError(f"{function}: iterations is {iterations}, but the result never stops changing")
    return array


def _are_equal(first: Array, second: Array) -> bool:
    if is_masked(first) and not numpy.array_equal(
        numpy.ma.getmaskarray(first), numpy.ma.getmaskarray(second)
    ):
        return False
    return numpy.array_equal(first, second)
