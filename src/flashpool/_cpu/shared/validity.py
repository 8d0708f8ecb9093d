"""A caller's mask of valid elements, read as if it had been expanded to the input's shape.

A strategy knows only offsets into the input. So this finds the mask's bytes for any range of such offsets:

    input (2, 3, 4)   | . . . . | . . . . | . . . . | . . . . | . . . . | . . . . |
    mask  (2, 1, 4)   | a b c d | a b c d | a b c d | e f g h | e f g h | e f g h |

A range within one run, between two bars, is read where it lies. Any other is pieced together on the stack.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from flashpool._core.contract import Slot
from flashpool._core.dtypes import DType
from flashpool._jit.control import both, hopping, unravel
from flashpool._jit.function import current
from flashpool._jit.memory import Buffer
from flashpool._jit.values import SCALAR, Operand, Value, Width, constant, typed


class Broadcasting(NamedTuple):
    """The input's dimensions in the order of memory, outermost first, with the mask's stride along each."""

    sizes: tuple[Operand, ...]
    strides: tuple[Operand, ...]
    repeats: bool  # the mask has one byte for a whole run, which is the last dimension
    length: Operand

    @staticmethod
    def of(input: Slot, valid: Slot) -> "Broadcasting | None":
        """None if the mask is as large as the input. Neighbours that the mask treats alike become one."""
        merged: list[list[int]] = []
        along = zip(input.strides, input.shape, valid.shape, valid.strides, strict=True)
        for _, size, extent, stride in sorted(along, reverse=True):
            stride = stride if extent == size else 0
            if size > 1 and merged and merged[-1][1] == size * stride:
                merged[-1] = [merged[-1][0] * size, stride]
            elif size > 1:
                merged.append([size, stride])
        if all(stride for _, stride in merged):
            return None
        sizes, strides = zip(*merged, strict=True)
        return Broadcasting(sizes, strides, strides[-1] == 0, math.prod(valid.shape))


class Validity:
    """Has the methods of a `Buffer` of the input's length that strategies read their sources with."""

    def __init__(self, pointer: str, broadcasting: Broadcasting) -> None:
        self._mask, self._broadcasting = Buffer(pointer, DType.uint8, broadcasting.length), broadcasting
        self.length = math.prod(broadcasting.sizes)

    def _find(self, offset: Value) -> tuple[Value, Value]:
        """Where an element's byte lies in the mask, and how many elements its run has from it on."""
        sizes, strides = self._broadcasting[:2]
        digits: Sequence[Value] = unravel(offset, *sizes[1:])
        return sum(map(Value.__mul__, digits, strides), start=typed(0)), sizes[-1] - digits[-1]

    def _pieced_together(self, offset: Value, count: int) -> Buffer:
        """Each run writes `count` bytes from its own start on, and the next overwrites the excess."""
        copy, width = Buffer.on_stack(DType.uint8, 2 * count), Width(count)
        copy.store(0, constant(0, DType.uint8, width))
        for start, _ in hopping(offset.clamp(min=0), offset + count, lambda at: at + self._find(at)[1]):
            place = self._find(start)[0]
            if self._broadcasting.repeats:
                run = self._mask.load(place.clamp(max=self._broadcasting.length - 1)).broadcast(width)
            else:
                run = self._mask.near(place, count).load(0, width)
            copy.store(start - offset, run)
        return copy

    def near(self, offset: Operand, count: int) -> Buffer:
        offset = typed(offset)
        if self._broadcasting.repeats:
            return self._pieced_together(offset, count)
        function, slot = current(), current().reserve("ptr")
        place, left = self._find(offset)
        inside = offset.within(self.length)
        for is_one_run in both(inside & (left >= count)):
            found = self._mask.at(place) if is_one_run else self._pieced_together(offset, count)
            function.do(f"store ptr {found.pointer}, ptr {slot}")
        return Buffer(function.compute(f"load ptr, ptr {slot}"), DType.uint8)

    def run(self, offset: Value, count: Operand) -> tuple[Buffer, Operand]:
        """The mask from an element's byte on, and whether `count` elements find theirs there in order."""
        place, left = self._find(offset)
        return self._mask.at(place), not self._broadcasting.repeats and left >= count

    def load(self, offset: Operand, width: Width = SCALAR) -> Value:
        return self.near(offset, width.total).load(0, width)

    def gather(self, offsets: Value) -> Value:
        return self._mask.gather(self._find(offsets)[0])

    def prefetch(self, offset: Operand, count: int, level: int = 2) -> None:
        """A broadcast mask is read many times over, so it is in the cache already."""
