"""Reading and making NumPy arrays. They always run on the CPU kernels, since there is no fallback."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy

from flashpool._arrays.launcher import ArrayLauncher, in_elements
from flashpool._core import dtypes
from flashpool._core.arguments import describe
from flashpool._core.call import Call, Read
from flashpool._core.contract import AnyOperation
from flashpool._core.dtypes import DType
from flashpool._core.forms import CPU, Array, Form
from flashpool._core.windows.reading import check_mask
from flashpool._engine import dispatch
from flashpool._engine.launcher import new_launcher
from flashpool._engine.library import Library
from flashpool._engine.prepared import Prepared, key_of, look_up

_DTYPES = {numpy.dtype(name): dtype for name, dtype in dtypes.BY_NAME.items() if dtype is not DType.bfloat16}


@dispatch.cached
def _launcher(operation: AnyOperation, call: Call, _: object) -> ArrayLauncher:
    return new_launcher(ArrayLauncher, operation, call)


def _launcher_of(operation: AnyOperation, call: Call) -> ArrayLauncher:
    return _launcher(operation, call, dispatch.isa_setting())


def _prepare(read: Read, arguments: tuple[Any, ...], _: object, *forms: Form | None) -> Prepared | None:
    reading = read(arguments, *forms)
    return None if reading.converts else Prepared(reading, ArrayLauncher)


def _form(shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]) -> Form:
    return Form(shape, _DTYPES[dtype], CPU, in_elements(strides, dtype.itemsize) or ())


@dispatch.cached
def _found(read: Read, key: bytes, isa: object, *layouts: Any) -> Prepared | None:
    """By what NumPy says of each array, since making its `Form` takes longer than a small kernel."""
    return look_up(_prepare, read, key, isa, *[layout and _form(*layout) for layout in layouts])


def has_mask(value: object) -> bool:
    # Asking for the class would import `numpy.ma`, without which there is no such array.
    return "numpy.ma" in sys.modules and isinstance(value, numpy.ma.MaskedArray)


def is_array_like(value: object) -> bool:
    """A list, a column of a table, an image, or anything else that offers its elements to NumPy."""
    offers = any(hasattr(value, name) for name in ("__array__", "__array_interface__"))
    return offers or (isinstance(value, Sequence) and not isinstance(value, (str, bytes)))


def as_array(function: str, name: str, value: object) -> Array:
    """A plain array, or a masked one if the value or its rows have masks, which `asarray` would drop."""
    try:
        if _has_masked_rows(value):
            return numpy.ma.stack([as_array(function, name, row) for row in value])  # type: ignore[attr-defined]
        array = numpy.asanyarray(value)
    except ValueError as error:
        raise ValueError(f"{function}: {name} is {describe(value)}, which is no array: {error}") from None
    if not has_mask(array):
        return numpy.asarray(array)
    return numpy.ma.MaskedArray(numpy.asarray(array), numpy.ma.getmask(array))


def _has_masked_rows(value: object) -> bool:
    if "numpy.ma" not in sys.modules or not isinstance(value, (list, tuple)):
        return False
    kinds = set(map(type, value))
    if any(issubclass(kind, numpy.ma.MaskedArray) for kind in kinds):
        return True
    return not kinds.isdisjoint((list, tuple)) and any(map(_has_masked_rows, value))


class ArrayLibrary(Library):
    array_type = numpy.ndarray

    def accept(self, function: str, name: str, value: object) -> Array:
        array: Array = value
        if type(array) is not numpy.ndarray:
            array = as_array(function, name, value)
            if has_mask(array) and numpy.ma.is_masked(array):
                raise TypeError(f"{function}: {name} has masked elements, but only the input may have any")
            array = numpy.asarray(array)
        if array.dtype not in _DTYPES:
            self.check_dtype(function, name, array.dtype)
            array = array.astype(array.dtype.newbyteorder())
        return array.copy() if math.gcd(*array.strides) % array.itemsize else array

    def check_dtype(self, function: str, name: str, dtype: Any) -> None:
        """Either byte order will do."""
        if dtype not in _DTYPES and (dtype.kind not in "biufc" or dtype.newbyteorder() not in _DTYPES):
            raise TypeError(f"{function}: {name} has dtype {dtype}, which cannot be pooled")

    def masked(self, input: Array, mask: Array | None, function: str = "pool") -> tuple[Array, Array | None]:
        if type(input) is numpy.ndarray:
            return input, mask
        input = as_array(function, "input", input)
        if not has_mask(input) or input.mask is numpy.ma.nomask:
            return input, mask
        self.check_dtype(function, "input", input.dtype)
        valid = ~self.accept(function, "the input's mask", input.mask)
        if mask is not None:
            mask = self.accept(function, "mask", mask)
            check_mask(self.form(mask), self.form(valid))
        return input.data, valid if mask is None else valid & mask

    def form(self, array: Array) -> Form:
        return _form(array.shape, array.dtype, array.strides)

    def default_float(self) -> str:
        return "float64"

    def find(self, read: Read, arguments: tuple[Any, ...], *arrays: Array | None) -> Prepared | None:
        if (key := key_of(arguments)) is None:
            return None
        layouts = [None if each is None else (each.shape, each.dtype, each.strides) for each in arrays]
        return _found(read, key, dispatch.isa_setting(), *layouts)

    def compute(self, operation: AnyOperation, call: Call, *operands: Array | None) -> Any:
        forms = [None if each is None else Form(each.shape, _DTYPES[each.dtype], CPU) for each in operands]
        results = _launcher_of(operation, call.on(*forms))(*[each for each in operands if each is not None])
        return results[0] if len(results) == 1 else tuple(results)

    def order_to_keep(self, input: Array) -> Sequence[int] | None:
        if input.flags.c_contiguous:
            return None
        order = sorted(range(input.ndim), key=lambda axis: -abs(input.strides[axis]))
        long = [axis for axis in order if input.shape[axis] > 1 and input.strides[axis]]
        return None if long == sorted(long) else order

    def promoted(self, first: Array, second: Array) -> DType | None:
        dtype = numpy.result_type(first, second)
        return {"f": _DTYPES.get(dtype), "c": None}.get(dtype.kind, DType.int64)

    def cast(self, array: Array, dtype: DType) -> Array:
        return array.astype(dtype.name, copy=False)

    def filled(self, array: Array, where: Array, value: float) -> Array:
        return numpy.where(where, array.dtype.type(value), array)

    def moved(self, array: Array, source: int, destination: int) -> Array:
        return numpy.moveaxis(array, source, destination)

    def broadcast(self, array: Array, shape: Sequence[int]) -> Array:
        return numpy.broadcast_to(array, shape)

    def permuted(self, array: Array, order: Sequence[int]) -> Array:
        return array.transpose(order)

    def trues(self, beside: Array, shape: Sequence[int]) -> Array:
        return numpy.ones(shape, bool)

    def as_pairs(self, array: Array) -> Array:
        return numpy.ascontiguousarray(array)[..., None].view(array.real.dtype)

    def from_pairs(self, array: Array) -> Array:
        return numpy.ascontiguousarray(array).view(numpy.result_type(array, numpy.complex64))[..., 0]


ARRAYS = ArrayLibrary()
