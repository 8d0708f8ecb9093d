"""Typed memory. Offsets count elements, and no access promises any alignment."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from flashpool._core.dtypes import DType
from flashpool._jit.control import Variable, both, loop, when
from flashpool._jit.function import current
from flashpool._jit.shuffles import BLOCK_BYTES, pick, transpose
from flashpool._jit.values import (
    SCALAR,
    Operand,
    Value,
    Width,
    either_is_nan,
    integer_like,
    intrinsic,
    lane_numbers,
    side_by_side,
    suffix,
    type_name,
    typed,
    where,
)

CACHE_LINE = 64
FILL_AHEAD_BYTES = 8192
MEMSET = ctypes.cast(ctypes.memset, ctypes.c_void_p).value or 0
"""The C library's. It knows how this processor can write a line without first reading it, as stores do."""

# A function of its own, because LLVM turns multiplications into pointer steps only in innermost loops.
_COPY_NEAR = """
define internal preserve_mostcc void @copy_near(ptr %copy, ptr %base, i64 %offset, i64 %count, i64 %length)
    nounwind noinline cold "no-builtins" {
start:
  %is_before = icmp slt i64 %offset, 0
  %low = select i1 %is_before, i64 0, i64 %offset
  %end = add i64 %offset, %count
  %is_beyond = icmp sgt i64 %end, %length
  %high = select i1 %is_beyond, i64 %length, i64 %end
  %back = sub i64 0, %offset
  %target = getelementptr i8, ptr %copy, i64 %back
  br label %clear
clear:
  %cleared = phi i64 [0, %start], [%further, %clear]
  %blank = getelementptr i8, ptr %copy, i64 %cleared
  store <16 x i8> zeroinitializer, ptr %blank, align 1
  %further = add i64 %cleared, 16
  %dirty = icmp slt i64 %further, %count
  br i1 %dirty, label %clear, label %next
next:
  %at = phi i64 [%low, %clear], [%after_word, %word], [%after_byte, %byte]
  %from = getelementptr i8, ptr %base, i64 %at
  %to = getelementptr i8, ptr %target, i64 %at
  %after_word = add i64 %at, 8
  %after_byte = add i64 %at, 1
  %has_word = icmp sle i64 %after_word, %high
  br i1 %has_word, label %word, label %rest
word:
  %eight = load i64, ptr %from, align 1
  store i64 %eight, ptr %to, align 1
  br label %next
rest:
  %has_byte = icmp slt i64 %at, %high
  br i1 %has_byte, label %byte, label %done
byte:
  %one = load i8, ptr %from
  store i8 %one, ptr %to
  br label %next
done:
  ret void
}"""


class Part:
    """The first `count` lanes of a width, for a store. The count may be negative or too large."""

    def __init__(self, width: Width, count: Operand) -> None:
        self.count = typed(count)
        self.mask = Held(first_lanes(width, count), DType.bool) if current().isa.has_masks else None


class Buffer(NamedTuple):
    pointer: str
    dtype: DType
    length: Operand = None

    @staticmethod
    def on_stack(dtype: DType, length: int) -> Buffer:
        """An array that lasts while the kernel runs. A large one is in fact put in scratch memory."""
        pointer = current().reserve_array(f"[{length} x {type_name(dtype)}]", length * dtype.itemsize)
        return Buffer(pointer, dtype, length)

    def at(self, offset: Operand) -> Buffer:
        """The memory from an offset on. Without `inbounds` it may lie outside, so long as no access does."""
        step = f"getelementptr {type_name(self.dtype)}, ptr {self.pointer}, {typed(offset)}"
        return Buffer(current().compute(step), self.dtype)

    def unless(self, condition: Value, other: Buffer) -> Buffer:
        """This memory, or the other if the condition holds."""
        chosen = current().compute(f"select {condition}, ptr {other.pointer}, ptr {self.pointer}")
        return Buffer(chosen, self.dtype)

    def near(self, offset: Operand, count: int) -> Buffer:
        """`count` elements from an offset on, safe to read even where they pass an end of the buffer.

        Such elements read as zero. This lets a kernel load whole vectors at the edge of a row and discard
        lanes afterwards, which is cheap on every instruction set, as masked loads are not.
        """
        function, slot = current(), current().reserve("ptr")
        function.do(f"store ptr {self.at(offset).pointer}, ptr {slot}")
        with when(~typed(offset).within(typed(self.length - count + 1).clamp(min=0)), rarely=True):
            copy = Buffer.on_stack(self.dtype, count + 16).pointer  # It is cleared in whole blocks.
            sizes = ", ".join(str(typed(size * self.dtype.itemsize)) for size in (offset, count, self.length))
            function.declarations.add(_COPY_NEAR)
            function.do(f"call preserve_mostcc void @copy_near(ptr {copy}, ptr {self.pointer}, {sizes})")
            function.do(f"store ptr {copy}, ptr {slot}")
        return Buffer(function.compute(f"load ptr, ptr {slot}"), self.dtype)

    def load(self, offset: Operand, width: Width = SCALAR) -> Value:
        vector = type_name(self.dtype, width.lanes)
        if current().isa.is_arm and width.registers > 1:
            # An address on Arm takes an index or a constant, but not both. So the registers share the index,
            # and those that would be nearly empty, such as a mask's, share a load.
            first, starts = self.at(offset), range(0, width.total, width.lanes)
            if width.total * self.dtype.itemsize != BLOCK_BYTES or width.lanes == 1:
                return side_by_side([first.load(start, Width(width.lanes)) for start in starts])
            whole = first.load(0, Width(width.total))
            return side_by_side([pick(whole, range(start, start + width.lanes)) for start in starts])
        pointers = [self.at(offset + start).pointer for start in range(0, width.total, width.lanes)]
        names = [current().compute(f"load {vector}, ptr {pointer}, align 1") for pointer in pointers]
        return Value(names, self.dtype, width.lanes)

    def gather(self, offsets: Value, ahead: int = 0) -> Value:
        """The element at each lane's offset, by plain loads: many processors microcode their gather."""
        staged = Buffer.on_stack(offsets.dtype, offsets.lanes)
        staged.store(0, offsets)
        vector = typed(0, self.dtype, offsets.width)
        for lane in range(offsets.lanes):
            element = self.at(staged.load(lane))
            if ahead:
                element.prefetch(ahead, 1, level=1)
            inserted = f"insertelement {vector}, {element.load(0)}, i32 {lane}"
            vector = Value([current().compute(inserted)], self.dtype, offsets.lanes)
        return vector

    def spaced(self, step: Operand, lanes: int) -> Value:
        """The first element and those that follow it `step` apart, one in each lane."""
        vector = typed(0, self.dtype, Width(lanes))
        for lane in range(lanes):
            inserted = f"insertelement {vector}, {self.load(lane * step)}, i32 {lane}"
            vector = Value([current().compute(inserted)], self.dtype, lanes)
        return vector

    def scatter(self, offsets: Value, value: Value) -> None:
        for lane in range(value.lanes):
            self.store(pick(offsets, [lane]), pick(value, [lane]))

    def store(self, offset: Operand, value: Value, part: Part | None = None) -> None:
        for number, register in enumerate(value.registers):
            memory = self.at(offset + number * value.lanes)
            if part is None:
                current().do(f"store {register}, ptr {memory.pointer}, align 1")
            elif part.mask is not None:
                memory._store_masked(register, part.mask.condition.registers[number])
            else:
                memory._store_in_pieces(register, part.count - number * value.lanes)

    def _store_masked(self, value: Value, flags: Value) -> None:
        """Lanes that are off are not accessed. LLVM 22 dropped the alignment argument, but upgrades this."""
        callee = f"void @llvm.masked.store.{suffix(value.dtype, value.lanes)}.p0"
        current().declarations.add(f"declare {callee}({value.type}, ptr, i32, {flags.type})")
        current().do(f"call {callee}({value}, ptr {self.pointer}, i32 1, {flags})")

    def _store_in_pieces(self, value: Value, count: Value) -> None:
        """A plain store for each bit of the count: AVX2's masked store is slow on AMD, and NEON has none."""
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

    def columns(
        self, pitch: Operand, rows: Operand, count: Operand, lanes: int
    ) -> Iterator[tuple[Any, Any, Value]]:
        """Loops over a matrix, yielding a column's number, a row's number and that column from that row down.

        Rows are read up to a whole vector and columns up to a whole block.
        """
        block = Width(BLOCK_BYTES // self.dtype.itemsize)
        for row in loop(0, rows, lanes):
            for column in loop(0, count, block.lanes):
                corner = self.at(row * pitch + column)
                vectors = transpose([corner.load(line * pitch, block) for line in range(lanes)])
                yield from ((column + number, row, vector) for number, vector in enumerate(vectors))

    def fill(self, count: Operand, scalar: Value) -> None:
        width = Width(current().isa.lanes(self.dtype))
        vector, whole = scalar.broadcast(width), count // width.total * width.total
        for offset in loop(0, whole, width.total):
            self.prefetch(offset + FILL_AHEAD_BYTES // self.dtype.itemsize, width.total, level=1)
            self.store(offset, vector)
        with when(whole < count):
            self.store(whole, vector, Part(width, count - whole))

    def clear(self, count: Value, memset: Value) -> None:
        """For long runs that are not read soon. `memset` is `MEMSET`, as one of the kernel's arguments."""
        function = current().compute(f"inttoptr {memset} to ptr")
        current().compute(f"call ptr {function}(ptr {self.pointer}, i32 0, {count * self.dtype.itemsize})")

    def prefetch(self, offset: Operand, count: int, level: int = 2) -> None:
        """Asks a level of the cache for elements that will be needed soon. Any address is harmless."""
        current().declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        for start in range(0, count, CACHE_LINE // self.dtype.itemsize):
            pointer, locality = self.at(offset + start).pointer, 4 - level
            current().do(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 {locality}, i32 1)")


class Table:
    """An array of tuples of values, kept as one array for each member."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self.buffers = tuple(buffers)

    def at(self, offset: Operand) -> Table:
        return Table(buffer.at(offset) for buffer in self.buffers)

    def load(self, offset: Operand, width: Width) -> tuple[Value, ...]:
        return tuple(buffer.load(offset, width) for buffer in self.buffers)

    def store(self, offset: Operand, values: tuple[Value, ...]) -> None:
        # Unless it is volatile, LLVM makes a masked store of a maximum that goes back where it came from,
        # and the next load must then wait for the cache.
        for buffer, value in zip(self.buffers, values, strict=True):
            for number, register in enumerate(value.registers):
                pointer = buffer.at(offset + number * value.lanes).pointer
                current().do(f"store volatile {register}, ptr {pointer}, align 1")


def first_lanes(width: Width, count: Operand) -> Value:
    """True in the first `count` lanes."""
    dtype = DType.int32 if width.lanes <= 16 else DType.int16 if width.lanes == 32 else DType.int8
    registers = range(0, width.total, width.lanes)
    numbers = lane_numbers(Width(width.lanes), dtype)
    return side_by_side([numbers < typed(count - start).clamp(0, width.lanes) for start in registers])


class Held:
    """A condition on lanes, worked out once. LLVM would otherwise repeat it beside each use in a loop."""

    def __init__(self, condition: Value, like: DType) -> None:
        function = current()
        value = condition if function.isa.has_masks else -condition.to(integer_like(like))
        slots = [function.reserve(value.type) for _ in value.names]
        for register, slot in zip(value.registers, slots, strict=True):
            function.do(f"store volatile {register}, ptr {slot}")
        names = [function.compute(f"load volatile {value.type}, ptr {slot}") for slot in slots]
        self._value = Value(names, value.dtype, value.lanes)

    @property
    def condition(self) -> Value:
        return self._value if self._value.dtype is DType.bool else self._value < 0


class NanWatch:
    """Whether any lane of the registers that it was shown held NaN."""

    def __init__(self, lanes: int, dtype: DType) -> None:
        # NEON needs three instructions to ask about a pair of registers, but its maximum keeps a NaN.
        self._largest = Variable(typed(0, dtype, Width(lanes))) if current().isa.is_arm else None
        self._flag = Flag(lanes, integer_like(dtype))

    def note(self, left: Value, right: Value) -> None:
        if self._largest is None:
            self._flag.note(either_is_nan(left, right))
        else:
            self._largest.value = intrinsic("maximum", self._largest.value, intrinsic("maximum", left, right))

    @property
    def raised(self) -> Value:
        if self._largest is None:
            return self._flag.raised
        return (self._largest.value != self._largest.value).any()


class Flag:
    """Whether a condition has held in any lane, kept in the form that is cheapest to update."""

    def __init__(self, lanes: int, like: DType) -> None:
        self._dtype = DType.bool if current().isa.has_masks else like
        self._seen = Variable(typed(0, self._dtype, Width(lanes)))

    def note(self, condition: Value) -> None:
        first, *others = condition.registers
        for other in others:
            first |= other
        self._seen.value |= first if self._dtype is DType.bool else -first.to(self._dtype)

    @property
    def raised(self) -> Value:
        return (self._seen.value != 0).any()
