"""Typed memory. Offsets count elements, and no access promises any alignment."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from flashpool._cpu.jit.control import Variable, both, loop, when
from flashpool._cpu.jit.function import current
from flashpool._cpu.jit.shuffles import pick
from flashpool._cpu.jit.values import (
    SCALAR,
    Operand,
    Value,
    Width,
    lane_numbers,
    side_by_side,
    suffix,
    type_name,
    typed,
    where,
)

CACHE_LINE = 64


class Buffer(NamedTuple):
    pointer: str
    dtype: torch.dtype
    length: Operand = None

    @staticmethod
    def on_stack(dtype: torch.dtype, length: int) -> Buffer:
        return Buffer(current().reserve(f"[{length} x {type_name(dtype)}]"), dtype, length)

    def at(self, offset: Operand) -> Buffer:
        """The memory from an offset on. The offset may lie outside, so long as no access does."""
        step = f"getelementptr {type_name(self.dtype)}, ptr {self.pointer}, {typed(offset)}"
        return Buffer(current().compute(step), self.dtype)

    def near(self, offset: Operand, count: int) -> Buffer:
        """`count` elements from an offset on, safe to read even where they pass an end of the buffer.

        Such elements repeat the nearest real one. This lets a kernel load whole vectors at the edge of a row
        and discard lanes afterwards, which is cheap on every instruction set, as masked loads are not.
        """
        compute, slot = current().compute, current().reserve("ptr")
        current().do(f"store ptr {self.at(offset).pointer}, ptr {slot}")
        with when(~typed(offset).within(typed(self.length - count + 1).clamp(min=0)), rarely=True):
            copy = Buffer.on_stack(self.dtype, count)
            for number in loop(0, count):
                copy.store(number, self.load(typed(offset + number).clamp(0, self.length - 1)))
            current().do(f"store ptr {copy.pointer}, ptr {slot}")
        return Buffer(compute(f"load ptr, ptr {slot}"), self.dtype)

    def load(self, offset: Operand, width: Width = SCALAR) -> Value:
        vector = type_name(self.dtype, width.lanes)
        pointers = [self.at(offset + start).pointer for start in range(0, width.total, width.lanes)]
        names = [current().compute(f"load {vector}, ptr {pointer}, align 1") for pointer in pointers]
        return Value(names, self.dtype, width.lanes)

    def gather(self, offsets: Value) -> Value:
        """The element at each lane's offset, by plain loads: many processors microcode their gather."""
        staged = Buffer.on_stack(offsets.dtype, offsets.lanes)
        staged.store(0, offsets)
        vector = typed(0, self.dtype, offsets.width)
        for lane in range(offsets.lanes):
            inserted = f"insertelement {vector}, {self.load(staged.load(lane))}, i32 {lane}"
            vector = Value([current().compute(inserted)], self.dtype, offsets.lanes)
        return vector

    def scatter(self, offsets: Value, value: Value) -> None:
        for lane in range(value.lanes):
            self.store(pick(offsets, [lane]), pick(value, [lane]))

    def store(self, offset: Operand, value: Value, count: Operand = None) -> None:
        """Stores all of a value, or as many of its first lanes as `count` says, which may be none or too many."""
        for number, register in enumerate(value.registers):
            start = number * value.lanes
            if count is None:
                current().do(f"store {register}, ptr {self.at(offset + start).pointer}, align 1")
            elif current().target.has_masks:
                self.at(offset + start)._store_masked(register, typed(count - start))
            else:
                self.at(offset + start)._store_in_pieces(register, typed(count - start))

    def _store_masked(self, value: Value, count: Value) -> None:
        flags = first_lanes(value.width, count)
        callee = f"void @llvm.masked.store.{suffix(value.dtype, value.lanes)}.p0"
        current().declarations.add(f"declare {callee}({value.type}, ptr, i32, {flags.type})")
        current().do(f"call {callee}({value}, ptr {self.pointer}, i32 1, {flags})")

    def _store_in_pieces(self, value: Value, count: Value) -> None:
        """One plain store for each bit of the count: AVX2's masked store is slow on AMD, and NEON has none."""
        for whole in both(count >= value.lanes):
            if whole:
                self.store(0, value)
                continue
            rest, count = value, count.clamp(min=0)
            while rest.lanes > 1:
                half = rest.lanes // 2
                low, high, stored = (
                    pick(rest, range(half)),
                    pick(rest, range(half, 2 * half)),
                    (count & half) != 0,
                )
                with when(stored):
                    self.store(count & -2 * half, low)
                rest = where(stored, high, low)

    def store_apart(self, offset: Operand, value: Value, count: Operand, stride: Operand) -> None:
        """Stores the first `count` lanes, `stride` elements apart."""
        staged = Buffer.on_stack(self.dtype, value.width.total)
        staged.store(0, value)
        for lane in loop(0, count):
            self.store(offset + lane * stride, staged.load(lane))

    def fill(self, count: Operand, scalar: Value) -> None:
        width = Width(current().target.lanes(self.dtype))
        vector, whole = scalar.broadcast(width), count // width.total * width.total
        for offset in loop(0, whole, width.total):
            self.store(offset, vector)
        with when(whole < count):
            self.store(whole, vector, count - whole)

    def prefetch(self, offset: Operand, count: int) -> None:
        """Asks for elements that will be needed soon. Any address is harmless."""
        current().declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        for start in range(0, count, CACHE_LINE // self.dtype.itemsize):
            current().do(
                f"call void @llvm.prefetch.p0(ptr {self.at(offset + start).pointer}, i32 0, i32 3, i32 1)"
            )


class Table:
    """An array of tuples of values, kept as one array for each member."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self.buffers = tuple(buffers)

    def at(self, offset: Operand) -> Table:
        return Table(buffer.at(offset) for buffer in self.buffers)

    def load(self, offset: Operand, width: Width) -> tuple[Value, ...]:
        return tuple(buffer.load(offset, width) for buffer in self.buffers)

    def store(self, offset: Operand, values: tuple[Value, ...]) -> None:
        for buffer, value in zip(self.buffers, values, strict=True):
            buffer.store(offset, value)


def first_lanes(width: Width, count: Operand) -> Value:
    """True in the first `count` lanes."""
    dtype = torch.int32 if width.lanes <= 16 else torch.int16 if width.lanes == 32 else torch.int8
    registers = range(0, width.total, width.lanes)
    numbers = lane_numbers(Width(width.lanes), dtype)
    return side_by_side([numbers < typed(count - start).clamp(0, width.lanes) for start in registers])


class Flag:
    """Whether a condition has held in any lane, kept in the form that is cheapest to update."""

    def __init__(self, lanes: int, like: torch.dtype) -> None:
        self._dtype = torch.bool if current().target.has_masks else like
        self._seen = Variable(typed(0, self._dtype, Width(lanes)))

    def note(self, condition: Value) -> None:
        first, *others = condition.registers
        for other in others:
            first |= other
        self._seen.value |= first if self._dtype is torch.bool else -first.to(self._dtype)

    @property
    def raised(self) -> Value:
        return (self._seen.value != 0).any()  # type: ignore[no-any-return]
