"""Which ranks of a sorted box lie in a window, for 64 ranks at a time. It serves windows that are boxes too.

Each rank's element has a byte for its position along each axis, so a few vector comparisons give a bit for
each rank. For the window of the columns 1 to 3:

    rank     0 1 2 3 4 5
    column   4 1 0 3 2 5
    bit      0 1 0 1 1 0      its median is the second bit that is set, at rank 3
"""

import functools
import operator
from collections.abc import Sequence

from flashpool._core.dtypes import DType
from flashpool._cpu.ranks.boxes import Boxes
from flashpool._cpu.ranks.job import Footprint
from flashpool._cpu.ranks.sorted_boxes import SortedBox
from flashpool._jit.control import loop, unravel
from flashpool._jit.function import current
from flashpool._jit.memory import Buffer
from flashpool._jit.shuffles import as_bits
from flashpool._jit.values import Operand, Value, Width, intrinsic, typed, where

BLOCK = 64


def regions(boxes: Boxes, footprint: Footprint) -> list[int]:
    """The scratch memory for each axis. There is none if bytes cannot tell what a window holds."""
    fits = footprint.flags is None and all(cut.length <= DType.uint8.max for cut in boxes.cuts)
    return [boxes.elements + BLOCK] * 3 if fits else []


class Members:
    def __init__(self, box: SortedBox, scratch: Sequence[Buffer]) -> None:
        self._cuts, self._axes = box.boxes.cuts, box.work.job.geometry
        self._positions = {
            axis: Buffer(region.pointer, DType.uint8)
            for axis, (region, cut) in enumerate(zip(scratch, self._cuts, strict=True))
            if not isinstance(cut.length, int)
        }
        vector = Width(current().isa.lanes(DType.int32))
        for rank in loop(0, box.count, vector.lanes):
            elements = box.order.load(rank, vector).to(DType.int32)
            digits = unravel(elements, *(cut.length for cut in self._cuts[1:]))
            for axis, positions in self._positions.items():
                positions.store(rank, digits[axis].to(DType.uint8))

    def bits(self, window: Sequence[Operand], first: Value) -> Value:
        """For the block of ranks from `first` on. Those past the box's last rank may have any bit."""
        vector = Width(current().isa.lanes(DType.uint8))

        def is_within(axis: int, start: int) -> Value:
            corner, length = window[axis] * self._cuts[axis].advance, self._axes[axis].kernel
            # Less 128, an unsigned comparison is a signed one, which x86 has.
            corner, length = (typed(each + 128).to(DType.int8) for each in (corner, length))
            return self._positions[axis].load(first + start, vector).view(DType.int8) - corner < length

        parts = (
            as_bits(functools.reduce(operator.and_, (is_within(axis, start) for axis in self._positions)))
            << start
            for start in range(0, BLOCK, vector.lanes)
        )
        return functools.reduce(operator.or_, parts)


def count_of(bits: Value) -> Value:
    return intrinsic("ctpop", bits)


def nth_bit(bits: Value, number: Value) -> Value:
    """The place of the set bit that has so many before it. No branch is taken, as none could be foreseen."""
    place = typed(0)
    for half in 32, 16, 8, 4, 2, 1:
        before = count_of(bits & ((typed(1) << (place + half)) - 1))
        place = where(before <= number, place + half, place)
    return place
