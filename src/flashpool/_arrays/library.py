"""Reading and making NumPy arrays. They always run on the CPU kernels, on the calling thread."""

from collections.abc import Sequence
from typing import Any

import numpy

from flashpool._arrays.launcher import ArrayLauncher, strides_of
from flashpool._core import dtypes
from flashpool._core.call import Call, Read
from flashpool._core.contract import AnyOperation
from flashpool._core.dtypes import DType
from flashpool._core.forms import CPU, Array, Form
from flashpool._core.windows.border import Border
from flashpool._core.windows.reading import check_mask
from flashpool._engine import dispatch
from flashpool._engine.launcher import new_launcher
from flashpool._engine.library import Library
from flashpool._engine.prepared import Prepared, key_of, look_up

_DTYPES = {numpy.dtype(name): dtype for name, dtype in dtypes.BY_NAME.items() if dtype is not DType.bfloat16}
_PAD_MODES = {"reflect": "reflect", "symmetric": "symmetric", "replicate": "edge", "circular": "wrap"}


@dispatch.cached
def _launcher(operation: AnyOperation, call: Call, _: object) -> ArrayLauncher:
    return new_launcher(ArrayLauncher, operation, call)


def _launcher_of(operation: AnyOperation, call: Call) -> ArrayLauncher:
    return _launcher(operation, call, dispatch.isa_setting())


def _prepare(read: Read, arguments: tuple[Any, ...], _: object, *forms: Form | None) -> Prepared | None:
    reading = read(arguments, *forms)
    return None if reading.converts else Prepared(reading, ArrayLauncher)


def _has_mask(value: object) -> bool:
    # Asking for the class would import `numpy.ma`.
    return type(value) is not numpy.ndarray and isinstance(value, numpy.ma.MaskedArray)


class ArrayLibrary(Library):
    array_type = numpy.ndarray

    def accept(self, function: str, name: str, value: object) -> Array:
        if _has_mask(value) and numpy.ma.is_masked(value):
            raise TypeError(
                f"{function}: {name} has masked elements, but only the input of pool may have any"
            )
        array = numpy.asarray(value)
        if array.dtype not in _DTYPES:
            if array.dtype.kind not in "biufc" or array.dtype.newbyteorder() not in _DTYPES:
                raise TypeError(f"{function}: {name} has dtype {array.dtype}, which cannot be pooled")
            array = array.astype(array.dtype.newbyteorder())
        return array.copy() if strides_of(array) is None else array

    def masked(self, input: Array, mask: Array | None) -> tuple[Array, Array | None]:
        if not _has_mask(input) or input.mask is numpy.ma.nomask:
            return input, mask
        valid = ~self.accept("pool", "the input's mask", input.mask)
        if mask is not None:
            mask = self.accept("pool", "mask", mask)
            check_mask(self.form(mask), self.form(valid))
        return input.data, valid if mask is None else valid & mask

    def form(self, array: Array) -> Form:
        return Form(array.shape, _DTYPES[array.dtype], CPU, strides_of(array) or ())

    def default_float(self) -> str:
        return "float64"

    def find(self, read: Read, arguments: tuple[Any, ...], *arrays: Array | None) -> Prepared | None:
        if (key := key_of(arguments)) is None:
            return None
        forms = [None if array is None else self.form(array) for array in arrays]
        return look_up(_prepare, read, key, dispatch.isa_setting(), *forms)

    def compute(self, operation: AnyOperation, call: Call, *operands: Array | None) -> Any:
        forms = [None if each is None else Form(each.shape, _DTYPES[each.dtype], CPU) for each in operands]
        results = _launcher_of(operation, call.on(*forms))(*[each for each in operands if each is not None])
        return results[0] if len(results) == 1 else tuple(results)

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

    def padded(self, array: Array, border: Border, channels_last: bool) -> Array:
        for axis, mode, (before, after) in zip(range(-len(border.modes), 0), *border[:2], strict=True):
            if before or after:
                size = array.shape[axis]
                sources = numpy.pad(numpy.arange(size), (before, after), _PAD_MODES.get(mode, "edge"))  # type: ignore[call-overload, arg-type]
                array = array.take(sources, axis)
                if mode == "constant":
                    along = numpy.moveaxis(array, axis, 0)
                    along[:before] = along[before + size :] = border.fill
        return array

    def as_pairs(self, array: Array) -> Array:
        return numpy.ascontiguousarray(array)[..., None].view(array.real.dtype)

    def from_pairs(self, array: Array) -> Array:
        return numpy.ascontiguousarray(array).view(numpy.result_type(array, numpy.complex64))[..., 0]


ARRAYS = ArrayLibrary()
