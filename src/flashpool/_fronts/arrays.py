"""What the fronts do to an array, whether it is in memory or dask's, and whether or not it is masked."""

import sys
from collections.abc import Callable
from typing import Any

import numpy

from flashpool._arrays.chunked import is_lazy as is_lazy
from flashpool._arrays.library import ARRAYS, as_array, has_mask
from flashpool._core.forms import Array


def is_masked(array: Array) -> bool:
    """Whether it is of a kind that has a mask, which may hide nothing."""
    return type(array) is not numpy.ndarray and has_mask(array._meta if is_lazy(array) else array)


def held(function: str, name: str, value: object) -> Array:
    """An argument as a NumPy, masked or dask array of numbers. Nothing is computed, and no array copied."""
    array: Array = (
        value if type(value) is numpy.ndarray or is_lazy(value) else as_array(function, name, value)
    )
    ARRAYS.check_dtype(function, name, array.dtype)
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
    dask = sys.modules["dask.array"]
    chunked = dask.broadcast_arrays(*arrays)
    return dask.map_blocks(function, *chunked, meta=function(*[each._meta for each in chunked]))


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
