"""What the fronts do to an array, whether it is in memory or dask's, and whether or not it is masked."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy

from flashpool._arrays.chunked import is_lazy as is_lazy
from flashpool._arrays.library import ARRAYS, as_array, has_mask
from flashpool._core.forms import Array
from flashpool._functions.libraries import library_of


def is_masked(array: Array) -> bool:
    """Whether it is of a kind that has a mask, which may hide nothing."""
    return type(array) is not numpy.ndarray and has_mask(array._meta if is_lazy(array) else array)


def held(function: str, name: str, value: object) -> Array:
    """An argument as a NumPy, masked or dask array of numbers. Nothing is computed, and no array copied."""
    array: Array = (
        value if type(value) is numpy.ndarray or is_lazy(value) else as_array(function, name, value)
    )
    ARRAYS.check_dtype(function, name, array.dtype)
    if type(array) is not numpy.ndarray and is_lazy(array):
        library: Any = library_of(function, array)
        return library.accept(function, name, array)
    return array


def real(function: str, name: str, value: object) -> Array:
    array = held(function, name, value)
    if array.dtype.kind == "c":
        raise TypeError(f"{function}: {name} has dtype {array.dtype}, but it must hold real numbers")
    return array


def native(dtype: Any) -> Any:
    return dtype if dtype.isnative else dtype.newbyteorder()


def elementwise(function: Callable[..., Array], *arrays: Array) -> Array:
    """The function of arrays of one shape. If one is dask's, it is applied to each chunk when asked for."""
    if not any(map(is_lazy, arrays)):
        return function(*arrays)
    chunked = lazily_broadcast(arrays, arrays[0].shape) if len(arrays) > 1 else arrays
    meta = function(*[each._meta for each in chunked])
    return sys.modules["dask.array"].map_blocks(function, *chunked, meta=meta)


def lazily_broadcast(arrays: Sequence[Array], shape: tuple[int, ...]) -> list[Array]:
    """dask arrays with the same chunks. One of those given must be dask's, which is imported only then."""
    from flashpool._arrays.chunked.broadcasting import broadcast

    return broadcast(arrays, shape)


def saturated(array: Array, dtype: Any) -> Array:
    """Ready for a cast to the dtype. Beyond a range of integers a value is that end of it, and NaN is 0."""
    if dtype.kind not in "iu" or numpy.can_cast(array.dtype, dtype):
        return array
    return elementwise(partial(_saturated, dtype), array)


def _saturated(dtype: Any, array: Array) -> Array:
    data, limits = numpy.asarray(array), numpy.iinfo(dtype)
    with numpy.errstate(all="ignore"):
        result = data.astype(dtype)
        result[data <= limits.min], result[data >= limits.max] = limits.min, limits.max
    if data.dtype.kind == "f":
        result[data != data] = 0
    return numpy.ma.MaskedArray(result, array.mask) if has_mask(array) else result


def unmasked(array: Array) -> tuple[Array, Array | None]:
    """The elements, and which of them count unless all do."""
    if type(array) is numpy.ndarray or not is_masked(array):
        return array, None
    return elementwise(numpy.ma.getdata, array), ~elementwise(numpy.ma.getmaskarray, array)


def masked(array: Array, valid: Array) -> Array:
    """Under the mask lies NaN, or 0 for integers, in case it is dropped later."""
    return elementwise(_masked, array, valid)


def _masked(array: Array, valid: Array) -> Array:
    blank = array.dtype.type(numpy.nan if array.dtype.kind in "fc" else 0)
    return numpy.ma.MaskedArray(numpy.where(valid, array, blank), ~valid)
