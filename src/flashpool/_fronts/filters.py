"""SciPy's filters as calls of `pool`, which takes three axes at a time."""

import math
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import numpy

from flashpool._core.arguments import Reader
from flashpool._core.forms import Array
from flashpool._fronts import neighbourhoods
from flashpool._fronts.arrays import elementwise, held, is_lazy, is_masked, masked, native, real, unmasked
from flashpool._fronts.calls import Statistic, pool
from flashpool._fronts.neighbourhoods import Neighbourhood
from flashpool._fronts.tiles import computed

MOST_AXES = 3
_FLOAT64 = numpy.dtype(float)


class Filtering:
    """One call of a filter: its input, what lies outside that, and where the result goes."""

    def __init__(self, function: str, input: Array, near: Neighbourhood, output: Any, cval: Any) -> None:
        self.function, self.input, self.near, self.output = function, input, near, None
        self.cval = 0 if "constant" not in near.modes else cval if type(cval) is int else self._number(cval)
        if output is None:
            self.dtype = native(input.dtype)
        elif isinstance(output, (type, str, numpy.dtype)):
            self.dtype = numpy.dtype(output)
        else:
            self.output = self._checked(output)
            self.dtype = output.dtype
        if output is not None and self.dtype.kind not in "biufc":
            raise RuntimeError(f"{function}: output has dtype {self.dtype}, but it must hold numbers")

    def _number(self, cval: Any) -> Any:
        number = numpy.asarray(cval)
        if number.ndim or number.dtype.kind not in "biufc":
            raise TypeError(Reader(self.function).complaint("cval", cval, "it must be a number"))
        if number.dtype.kind == "c" and self.input.dtype.kind != "c":
            raise ValueError(Reader(self.function).complaint("cval", cval, "the input is not complex"))
        return number.item()

    def _checked(self, output: Any) -> Array:
        function, shape = self.function, self.input.shape
        if not isinstance(output, numpy.ndarray) and not is_lazy(output):
            rule = (
                "it must be a NumPy array or a dtype. To fill a Zarr or HDF5 array, filter a dask array and "
                "pass the result to dask.array.store"
            )
            raise TypeError(Reader(function).complaint("output", output, rule))
        if output.shape != shape:
            raise RuntimeError(f"{function}: output has shape {output.shape}, but the input has {shape}")
        if isinstance(output, numpy.ndarray) and not output.flags.writeable:
            raise ValueError(f"{function}: output is read-only")
        return output

    def run(self, compute: Callable[..., Array], times: int, *others: Array) -> Array:
        """`compute` takes the input and the others, or a tile of each, and looks `near` so many times."""
        input = self.input
        if not input.ndim:
            operands = [each.reshape(1) for each in (input, *others)]
            return computed(
                self.function,
                lambda _: compute(*operands).reshape(()),
                [input],
                list,
                self.dtype,
                self.output,
            )
        halos = partial(self.near.halos, input.ndim, times)
        return computed(self.function, compute, [input, *others], halos, self.dtype, self.output)

    def once(self, compute: Callable[[Array], Array], dtype: Any) -> Array:
        """`compute` gives this dtype. Where one call of `pool` gives the result, tiles would save nothing."""
        input = self.input
        is_plain = type(input) is numpy.ndarray and input.dtype.isnative and input.ndim
        is_one_call = is_plain and len(self.near.axes) <= MOST_AXES and _holds(input.dtype, self.cval)
        if is_one_call and self.output is None and dtype == self.dtype:
            return compute(input)
        return self.run(compute, 1)

    # Each of these filters any array, which may be the result of another.

    def extreme(self, name: str, near: Neighbourhood, array: Array) -> Array:
        array, valid = unmasked(array)
        array, fill = self._selected_fill(array)
        result = _extreme(name, near, fill, array, valid)
        return result if valid is None else _where_any(result, near, valid)

    def quantile(self, q: float, interpolation: str, near: Neighbourhood, array: Array) -> Array:
        array, valid = unmasked(array)
        array, fill = self._selected_fill(array)
        result = _pool(
            Statistic("quantile", empty=0, q=q, interpolation=interpolation), near, fill, array, valid
        )
        return result if valid is None else _where_any(result, near, valid)

    def average(self, near: Neighbourhood, array: Array) -> Array:
        array, valid = unmasked(array)
        cval, dtype = self.cval, _computed_in(self.dtype, array.dtype)
        if array.dtype.kind != "c":
            result = _average(near, cval.real, dtype, array, valid)
        else:
            average = partial(_average, near, dtype=dtype, valid=valid)
            parts = average(cval.real, array=array.real), average(cval.imag, array=array.imag)
            result = elementwise(_complex, *parts)
        return result if valid is None else _where_any(result, near, valid)

    def _selected_fill(self, array: Array) -> tuple[Array, float]:
        """If the array's dtype lacks `cval`, the nearest value that it has is picked in the same windows."""
        cval = self.cval
        if _holds(array.dtype, cval):
            return array, cval
        if self.dtype != native(array.dtype):
            return array.astype(_FLOAT64), cval
        if array.dtype.kind == "f":
            return array, math.copysign(math.inf, cval)
        if cval != cval:
            raise ValueError(f"{self.function}: cval is nan, but the result is {array.dtype}, which lacks it")
        least, most = _limits(array.dtype)
        return array, int(min(max(cval, least), most))


def _limits(dtype: Any) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return numpy.iinfo(dtype).min, numpy.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)


def _holds(dtype: Any, number: float) -> bool:
    if number == 0 or number == 1:
        return True
    if dtype.kind == "f":
        return not float(numpy.finfo(dtype).max) < abs(number) < math.inf
    least, most = _limits(dtype)
    return bool(least <= number <= most and number == int(number))


@cache
def _computed_in(dtype: Any, input: Any) -> Any:
    """The dtype that `pool` is asked for, to fill an array of this one or a part of its complex numbers."""
    if dtype.kind not in "fc":
        return native(dtype)
    dtype = numpy.finfo(numpy.promote_types(dtype, input) if input.kind in "fc" else dtype).dtype
    return _FLOAT64 if dtype.char == "g" else dtype


@cache
def _linear(name: str, dtype: Any) -> Statistic:
    """NumPy takes microseconds to name a dtype."""
    return Statistic(name, empty=0, result=dtype.name)


def _complex(real: Array, imaginary: Array) -> Array:
    result = real.astype(numpy.result_type(real, numpy.complex64))
    result.imag = imaginary
    return result


def _pool(statistic: Statistic, near: Neighbourhood, fill: float, array: Array, valid: Any = None) -> Array:
    axes, sizes, padding, modes, footprint, weights, _ = near
    fill = fill if "constant" in modes else 0
    return pool(array, valid, (sizes, 1, padding, 1, False, axes, modes, fill, footprint, weights), statistic)


def _where_any(result: Array, near: Neighbourhood, valid: Array) -> Array:
    """Masks the windows in which nothing counted."""
    return masked(result, _extreme("max", near._replace(weights=None), 1, valid))


def _extreme(name: str, near: Neighbourhood, fill: float, array: Array, valid: Any = None) -> Array:
    if len(near.axes) <= MOST_AXES:
        # An empty window must lose to any other, in case its result goes on into another.
        empty = 0 if valid is None else _limits(array.dtype)[name == "min"]
        return _pool(Statistic(name, empty=empty), near, fill, array, valid)

    def of_slices(chosen: Any, taps: Any) -> Array:
        inner = _extreme(name, near.part(slice(1, None), taps), fill, array, valid)
        return _extreme(name, near.part(slice(1), chosen), fill, inner)

    if near.footprint is None:
        return of_slices(None, None)
    # Along its first axis a footprint is a stack of slices, and equal slices are filtered once.
    slices, kinds = numpy.unique(near.footprint, axis=0, return_inverse=True)
    parts = (of_slices(kinds.ravel() == kind, taps) for kind, taps in enumerate(slices) if taps.any())
    return reduce(numpy.maximum if name == "max" else numpy.minimum, parts)


def _average(near: Neighbourhood, fill: float, dtype: Any, array: Array, valid: Any) -> Array:
    if not _holds(array.dtype, fill):
        array, dtype = array.astype(_FLOAT64), _computed_in(dtype, _FLOAT64)
    name = "sum" if near.is_derivative else "mean"
    # SciPy pads with `cval` anew for each axis, and a derivative does not leave a constant as it was.
    step = 1 if near.is_derivative and fill else MOST_AXES
    while len(near.axes) > step:
        between = dtype if dtype.kind == "f" and dtype.itemsize > 2 else _FLOAT64
        array = _pool(_linear(name, between), near.part(slice(step)), fill, array)
        near = near.part(slice(step, None))
    return _pool(_linear(name, dtype), near, fill, array, valid)


def extreme_filter(
    function: str, name: str, input: Any, size: Any, footprint: Any, output: Any, mode: Any, cval: Any,
    origin: Any, axes: Any, least: int = 0,
) -> Array:  # fmt: skip
    input = real(function, "input", input)
    footprint = neighbourhoods.flat_footprint(function, size, footprint)
    near = neighbourhoods.window(function, input.ndim, axes, size, footprint, origin, mode, least)
    call = Filtering(function, input, near, output, cval)
    return call.once(partial(call.extreme, name, near), input.dtype)


def rank_filter(
    function: str, rank_among: Callable[[int], int] | None, input: Any, size: Any, footprint: Any,
    output: Any, mode: Any, cval: Any, origin: Any, axes: Any,
) -> Array:  # fmt: skip
    """`rank_among` gives the rank for a number of taps. None is the median, of however many count."""
    input = real(function, "input", input)
    footprint = neighbourhoods.flat_footprint(function, size, footprint)
    near = neighbourhoods.window(function, input.ndim, axes, size, footprint, origin, mode, 1)
    call, last = Filtering(function, input, near, output, cval), near.taps - 1
    rank = None if rank_among is None else rank_among(last + 1)
    if rank in (0, last) or not last:
        return call.once(partial(call.extreme, "max" if rank else "min", near), input.dtype)
    if len(near.axes) > MOST_AXES:
        raise NotImplementedError(
            f"{function}: the window spans {len(near.axes)} axes, but a rank over more than three is not "
            "supported. Name the filtered ones in axes, or give the others a size of 1"
        )
    quantile = (0.5, "higher") if rank is None else (rank / last, "nearest")
    return call.once(partial(call.quantile, *quantile, near), input.dtype)


def given_rank(rank: Any, taps: int) -> int:
    reader = Reader("rank_filter")
    number: int = reader.integer("rank", rank, rank)
    if not -taps <= number < taps:
        raise RuntimeError(reader.complaint("rank", rank, f"the window has {taps} elements"))
    return number % taps


def percentile_rank(percentile: Any, taps: int) -> int:
    reader = Reader("percentile_filter")
    share = reader.real("percentile", percentile, percentile)
    if not -100 <= share <= 100:
        raise RuntimeError(reader.complaint("percentile", percentile, "it must be from -100 to 100"))
    return min(int(taps * (share + 100 if share < 0 else share) / 100), taps - 1)


def uniform_filter(
    function: str, input: Any, size: Any, output: Any, mode: Any, cval: Any, origin: Any, axes: Any,
    least: int = 0,
) -> Array:  # fmt: skip
    input = held(function, "input", input)
    near = neighbourhoods.window(function, input.ndim, axes, size, None, origin, mode, least)
    return _averaging_filter(Filtering(function, input, near, output, cval))


def gaussian_filter(
    function: str, input: Any, sigma: Any, order: Any, output: Any, mode: Any, cval: Any, truncate: Any,
    radius: Any, axes: Any,
) -> Array:  # fmt: skip
    input = held(function, "input", input)
    near = neighbourhoods.gaussian(function, input.ndim, axes, sigma, order, truncate, radius, mode)
    return _averaging_filter(Filtering(function, input, near, output, cval))


def _averaging_filter(call: Filtering) -> Array:
    function, input, near = call.function, call.input, call.near
    if is_masked(input) and (near.is_derivative or len(near.axes) > MOST_AXES):
        kind = "a derivative" if near.is_derivative else "a mean over more than three axes"
        raise NotImplementedError(
            f"{function}: input is masked, but {kind} cannot leave elements out. Fill them"
        )
    if input.dtype.kind != "c":
        return call.once(partial(call.average, near), _computed_in(call.dtype, input.dtype))
    if call.dtype.kind != "c":
        raise RuntimeError(f"{function}: output has dtype {call.dtype}, but the input is complex")
    return call.run(partial(call.average, near), 1)
