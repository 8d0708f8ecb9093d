"""Windows of bytes, at a cost that does not grow with the window, from a histogram for each column.

A step down changes a column's histogram by one element that enters and one that leaves. A step along the row
changes the window's by one column that enters and one that leaves. For a quantile the histograms are
cumulative, so its key is the number of bins that do not exceed its rank, and nothing branches. With keys from
0 to 7:

    the keys 1 4 4 6 7      bins   0 1 1 1 3 3 4 5      four are at most 2, so the median is 4

The idea is from Simon Perreault and Patrick Hébert, "Median filtering in constant time", 2007.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._cpu.ranks.boxes import Box, Boxes, Findings, cheapest_box
from flashpool._cpu.ranks.job import DECLINED, Estimate, Footprint, RankJob
from flashpool._cpu.ranks.keys import Keys
from flashpool._cpu.ranks.results import Found, Results
from flashpool._cpu.shared.prices import Prices
from flashpool._cpu.shared.walks import positions
from flashpool._jit.control import Variable, both, loop, when
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import Buffer, Table
from flashpool._jit.shuffles import as_bits, highest, pick
from flashpool._jit.values import SCALAR, Operand, Value, Width, intrinsic, lane_numbers, typed, where

BINS = 256
CACHED_BOX = 256 * 1024
CACHED_COLUMNS = 512


class Tiling(NamedTuple):
    work: RankJob
    boxes: Boxes
    vector: Width  # of bytes
    is_signed: bool  # all counts, and the differences of two columns, fit signed lanes, which is quicker


def estimate(work: RankJob, footprint: Footprint, isa: InstructionSet, prices: Prices) -> Estimate:
    """A column's bins are bytes, and a window's take 16 bits."""
    fits = footprint.kernel[0] * footprint.kernel[1] <= DType.uint8.max and work.taps < DType.uint16.max
    if work.key is not DType.int8 or work.entry is not None or footprint.flags is not None or not fits:
        return DECLINED

    def cost(windows: Sequence[int]) -> float:
        boxes = Boxes.of(work, windows)
        depth, height, width = boxes.cuts
        is_too_wide = width.length > CACHED_COLUMNS + footprint.kernel[2]
        if is_too_wide or boxes.elements > max(CACHED_BOX, 4 * work.taps):
            return math.inf
        counting = height.length * (footprint.kernel[0] * 4 * prices.operation + 2 * prices.scratch)
        finding = height.windows * (10 + 10 * work.is_mode + 4 * work.interpolates) * prices.operation
        vectors = depth.windows * width.length * BINS / isa.vector_bytes
        box = boxes.traffic(work, isa.vector_bytes, isa, prices) + vectors * (
            counting + finding + prices.scratch
        )
        return float(boxes.number * (box + prices.task))

    return cheapest_box(work, cost)


def launch(work: RankJob, footprint: Footprint, isa: InstructionSet, windows: Sequence[int]) -> Launch:
    boxes = Boxes.of(work, windows)
    scratch = (
        (footprint.kernel[2] + boxes.cuts[2].length) * BINS,
        *[boxes.elements + isa.vector_bytes] * work.members,
        *[2 * (boxes.windows + isa.vector_bytes)] * sum(Findings.kept(work)),
    )
    is_signed = footprint.kernel[0] * footprint.kernel[1] <= DType.int8.max and work.taps < DType.int16.max
    tiling = Tiling(work, boxes.fixing_units(work), Width(isa.vector_bytes), is_signed)
    return Launch(kernel, tiling, work.tensors, boxes.number, 32 * work.windows, scratch)


class _Histograms:
    def __init__(self, tiling: Tiling, scratch: list[str]) -> None:
        self.work, self.boxes, work = tiling.work, tiling.boxes, tiling.work
        self.kernel = [axis.kernel for axis in work.job.geometry]
        self.counter = DType.int16 if tiling.is_signed else DType.uint16
        self.bins = Width(tiling.vector.lanes, BINS // tiling.vector.lanes)
        self.wide_bins = Width(self.bins.lanes // 2, 2 * self.bins.registers)
        # A window's width of empty columns lies in front, to leave the first windows.
        self.memory = Buffer(scratch[0], DType.int8)
        self.columns = self.memory.at(self.kernel[2] * BINS)
        self.states = Table(Buffer(pointer, DType.int8) for pointer in scratch[1 : 1 + work.members])
        dtypes = Findings.dtypes(work, DType.int8, self.counter)
        self.findings = Findings(work, list(map(Buffer, scratch[1 + work.members :], dtypes)))

    def _counted(self, column: Value, element: Operand, sign: int) -> Value:
        """A column's bins after an element has entered or left."""
        key, *present = self.states.load(element, SCALAR)
        keys = lane_numbers(self.bins, DType.int8) ^ DType.int8.min
        changes = keys == key if self.work.is_mode else keys >= key
        return where(changes, column + (present[0] * sign if present else sign), column)

    def _widened(self, bins: Value) -> Value:
        halves = range(self.wide_bins.lanes), range(self.wide_bins.lanes, self.bins.lanes)
        names = [pick(each, half).to(self.counter).names[0] for each in bins.registers for half in halves]
        return Value(names, self.counter, self.wide_bins.lanes)

    def _difference(self, entering: Value, leaving: Value) -> Value:
        if self.counter.is_signed:
            return self._widened(entering - leaving)
        return self._widened(entering.to(DType.uint8)) - self._widened(leaving.to(DType.uint8))

    def _find(self, window: Value) -> Found:
        work, registers = self.work, window.registers
        if not work.is_mode:
            count = (
                pick(registers[-1], [window.lanes - 1]) if work.may_lack else typed(work.taps, self.counter)
            )
            numbers = [
                sum(intrinsic("ctpop", as_bits(each <= rank)) for each in registers)
                for rank in work.ranks(count)
            ]
            keys = [typed(number - BINS // 2, DType.int8) for number in numbers]
            return Found(keys[0], keys[-1], count)
        frequency = highest(functools.reduce(Value.clamp, registers))
        negated = where(window == frequency, -lane_numbers(self.wide_bins, DType.int16), -BINS)
        number = -highest(functools.reduce(Value.clamp, negated.registers))
        count = functools.reduce(operator.add, registers)
        while count.lanes > 1:
            count = pick(count, range(count.lanes // 2)) + pick(count, range(count.lanes // 2, count.lanes))
        return Found(typed(number - BINS // 2, DType.int8), None, count)

    def _cross(self, row: Value, leaves: bool, slot: Operand | None) -> None:
        """Takes a row into the columns. With a `slot` for their findings, it completes a row of windows."""
        (depth, height, width), pitches, cut = self.kernel, self.boxes.pitches, self.boxes.cuts[2]
        window = Variable(typed(0, self.counter, self.wide_bins))
        complete, number = Variable(width - 1), Variable(0)
        for at in loop(0, cut.length):
            column = Variable(self.columns.load(at * BINS, self.bins))
            for level in loop(0, depth):
                element = row + level * pitches[0] + at
                column.value = self._counted(column.value, element, 1)
                if leaves:
                    column.value = self._counted(column.value, element - height * pitches[1], -1)
            self.columns.store(at * BINS, column.value)
            if slot is not None:
                window.value += self._difference(column.value, self.memory.load(at * BINS, self.bins))
                with when(at == complete.value):
                    self.findings.store(slot + number.value, self._find(window.value))
                    complete.value, number.value = complete.value + cut.advance, number.value + 1

    def slide(self, box: Box) -> None:
        boxes, height, (levels, rows, _) = self.boxes, self.kernel[1], (side.own for side in box.sides)
        for (level,) in positions([levels]):
            self.memory.fill((self.kernel[2] + boxes.cuts[2].length) * BINS, typed(0, DType.int8))
            top, advance = boxes.corner([level, rows.first, 0]), boxes.cuts[1].advance
            for row in loop(0, (rows.length - 1) * advance + height):
                below = row - (height - 1)
                completes = (below >= 0) & (below.clamp(min=0) % advance == 0)
                slot = boxes.slot([level, rows.first + below.clamp(min=0) // advance, 0])
                for leaves in both(below > 0):
                    for is_complete in both(completes):
                        self._cross(top + row * boxes.pitches[1], leaves, slot if is_complete else None)


def kernel(tiling: Tiling, worker: Worker) -> None:
    work, histograms = tiling.work, _Histograms(tiling, worker.scratch)
    for task in loop(worker.first, worker.end):
        box = Box(work, tiling.boxes, task)
        box.read(Keys(work, worker.tensors), histograms.states, tiling.vector)
        histograms.slide(box)
        box.write(Results(work, worker.tensors), histograms.findings, tiling.vector)
