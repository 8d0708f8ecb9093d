"""The CPU kernels on NumPy arrays."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from flashpool import _cpu
from flashpool._arrays.threads import POOL
from flashpool._core.call import Call
from flashpool._core.contract import AnyOperation, Declined, Plan, Slot
from flashpool._core.dtypes import DType
from flashpool._core.forms import Array
from flashpool._core.segments.operations import index_error
from flashpool._core.segments.problem import GUIDES
from flashpool._cpu.host import Host
from flashpool._engine.dispatch import Choice
from flashpool._engine.launcher import Launcher

_HEADER_BYTES = object.__basicsize__
_word_at = ctypes.c_size_t.from_address


def in_elements(strides: tuple[int, ...], itemsize: int) -> tuple[int, ...] | None:
    """None if one is a fraction, as in a record's field."""
    return None if math.gcd(*strides) % itemsize else tuple([stride // itemsize for stride in strides])


def _layout(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> tuple[Any, ...]:
    """In NumPy's terms."""
    return shape, numpy.dtype(dtype.name), tuple([each * dtype.itemsize for each in strides])


def _allocator(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
    # With strides and no buffer, this allocates as much as the shape needs, and the strides leave no gaps.
    make: Callable[..., Array] = numpy.ndarray
    _, own, in_bytes = _layout(shape, strides, dtype)
    return functools.partial(make, shape, own, None, 0, in_bytes)


def _address(array: Array) -> int:
    """The first field after the object's header, as `PyArray_DATA` reads it. Python's ways are far slower."""
    return _word_at(id(array) + _HEADER_BYTES).value


HOST = Host(_address, _allocator, POOL)


class ArrayLauncher(Launcher):
    def __init__(self, operation: AnyOperation, call: Call) -> None:
        super().__init__(operation, call)
        self._layouts = [_layout(*slot[:3]) for slot in self.operand_slots]

    def choose(self) -> tuple[Choice, Plan]:
        try:
            plan = _cpu.plan(self.operation, self.problem, HOST)
        except Declined as reason:
            raise RuntimeError(
                f"{self.function}: no kernel can run this call on an array: {reason}"
            ) from None
        return Choice(self.function, self.operation, "cpu", plan.kernel, {}), plan

    def are_ready(self, operands: Sequence[Array]) -> bool:
        return [(each.shape, each.dtype, each.strides) for each in operands] == self._layouts

    def allocator(self, slot: Slot) -> Callable[[], Array]:
        return _allocator(*slot[:3])

    def copy(self, array: Array, slot: Slot) -> Array:
        dense = self.allocator(slot)()
        dense[...] = array
        return dense

    def checked_strides(self, array: Array, slot: Slot) -> tuple[int, ...] | None:
        if array.shape != slot.shape or array.dtype != slot.dtype.name:
            raise RuntimeError(
                f"{self.function}: an operand is {array.dtype} of shape {array.shape}, "
                f"but it must be {slot.dtype} of shape {slot.shape}"
            )
        return in_elements(array.strides, array.itemsize)

    def index_error(self, operands: Sequence[Array]) -> Exception:
        """Of the calls that arrays can make, only those on segments have indices."""
        named = {slot.operand.name: array for slot, array in zip(self.operand_slots, operands, strict=True)}
        error = index_error(self.function, self.problem, *[named.get(guide.name) for guide in GUIDES])  # type: ignore[arg-type]
        return error or RuntimeError(
            f"{self.function}: another thread changed the indices while they were being read"
        )
