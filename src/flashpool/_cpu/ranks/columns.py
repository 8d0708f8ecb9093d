"""Windows of bytes, at a cost that does not grow with the window, from a histogram for each column.

A step down changes a column's histogram by one element that enters and one that leaves. A step along the row
changes the window's by one column that enters and one that leaves. For a quantile the histograms are
cumulative, so its key is the number of bins that do not exceed its rank. With keys from 0 to 7:

    the keys 1 4 4 6 7      bins   0 1 1 1 3 3 4 5      four are at most 2, so the median is 4

That is done for the key's high four bits, and then for the low four among the keys of that *segment*. A
window brings only that segment's histogram up to date, and it is mostly the one that the window before used.

The idea is from Simon Perreault and Patrick Hébert, "Median filtering in constant time", 2007.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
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

BINS, SEGMENTS = 256, 16
SEGMENT = Width(BINS // SEGMENTS)
COLUMN, WINDOW = DType.uint8, DType.uint16
"""Of the bins of each."""
CACHED_BOX = 256 * 1024
CACHED_COLUMNS = 512


class Tiling(NamedTuple):
    work: RankJob
    boxes: Boxes
    vector: Width  # of bytes


def estimate(work: RankJob, footprint: Footprint, isa: InstructionSet, prices: Prices) -> Estimate:
    # A mode widens the difference of two columns, which has a sign.
    tallest = DType.int8.max if work.is_mode else COLUMN.max
    fits = footprint.kernel[0] * footprint.kernel[1] <= tallest and work.taps < WINDOW.max
    if work.key is not DType.int8 or work.entry is not None or footprint.flags is not None or not fits:
        return DECLINED
    vectors = BINS / isa.lanes(WINDOW)
    if work.is_mode:
        element, column, window = (
            2 * prices.lane,
            4 * vectors * prices.operation,
            (8 * vectors + 40) * prices.operation,
        )
    else:
        element, column = 4.5 * prices.lane, 2 * prices.lane
        window = (14 + 8 * work.may_lack) * (1 + work.interpolates) * prices.lane

    def cost(windows: Sequence[int]) -> float:
        boxes = Boxes.of(work, windows)
        depth, height, width = boxes.cuts
        is_too_wide = width.length > CACHED_COLUMNS + footprint.kernel[2]
        if is_too_wide or boxes.elements > max(CACHED_BOX, 4 * work.taps):
            return math.inf
        counting = 2 * footprint.kernel[0] * height.length * element + vectors * prices.scratch
        columns = depth.windows * width.length * (counting + height.windows * column)
        box = boxes.traffic(work, isa.vector_bytes, isa, prices) + columns + boxes.windows * window
        return float(boxes.number * (box + prices.task))

    return cheapest_box(work, cost)


def launch(work: RankJob, footprint: Footprint, isa: InstructionSet, windows: Sequence[int]) -> Launch:
    boxes = Boxes.of(work, windows)
    columns = boxes.cuts[2].length + 1
    scratch = (
        columns * (BINS + SEGMENTS),
        columns * SEGMENTS * WINDOW.itemsize,
        *[boxes.elements + isa.vector_bytes] * work.members,
        *[(boxes.windows + isa.vector_bytes) * WINDOW.itemsize] * sum(Findings.kept(work)),
    )
    tiling = Tiling(work, boxes.fixing_units(work), Width(isa.vector_bytes))
    return Launch(kernel, tiling, work.tensors, boxes.number, 32 * work.windows, scratch)


def _at_most(bins: Value, rank: Value) -> Value:
    return intrinsic("ctpop", as_bits(bins <= rank))


class _Histograms:
    """Writes the code for a box. A subclass lays out the bins of its columns."""

    def __init__(self, tiling: Tiling, scratch: list[str]) -> None:
        self.work, self.boxes, self.vector, work = tiling.work, tiling.boxes, tiling.vector, tiling.work
        self.depth, self.height, self.width = (axis.kernel for axis in work.job.geometry)
        self.columns, self.bins = self.boxes.cuts[2].length, Buffer(scratch[0], COLUMN)
        self.states = Table(Buffer(pointer, DType.int8) for pointer in scratch[2 : 2 + work.members])
        dtypes = Findings.dtypes(work, DType.int8, WINDOW)
        self.findings = Findings(work, list(map(Buffer, scratch[2 + work.members :], dtypes)))

    def count(self, column: Value, number: Value, present: Operand, enters: bool) -> None:
        """Takes an element into a column, or out of it. `number` is its bin, and `present` is 1 or 0."""
        raise NotImplementedError

    def find(self) -> Iterator[tuple[Value, Found]]:
        """Loops over the windows of a row, each with its number."""
        raise NotImplementedError

    def _count_row(self, row: Value, enters: bool) -> None:
        for level in loop(0, self.depth):
            for column in loop(0, self.columns):
                key, *present = self.states.load(row + level * self.boxes.pitches[0] + column, SCALAR)
                self.count(column, typed(key) + BINS // 2, present[0] if present else 1, enters)

    def slide(self, box: Box) -> None:
        boxes, (levels, rows, _) = self.boxes, (side.own for side in box.sides)
        pitch, advance = boxes.pitches[1], boxes.cuts[1].advance
        for (level,) in positions([levels]):
            self.bins.fill((self.columns + 1) * (BINS + SEGMENTS), typed(0, COLUMN))
            top, counted = boxes.corner([level, rows.first, 0]), Variable(0)
            for row in loop(0, rows.length):
                for line in loop(counted.value, row * advance + self.height):
                    with when(line >= self.height):
                        self._count_row(top + (line - self.height) * pitch, False)
                    self._count_row(top + line * pitch, True)
                counted.value = row * advance + self.height
                for number, found in self.find():
                    self.findings.store(boxes.slot([level, rows.first + row, number]), found)

    def windows(self) -> Iterator[tuple[Value, Value, Value]]:
        """Loops over those of a row: the number, the first column and the end of each."""
        cut = self.boxes.cuts[2]
        for number in loop(0, cut.windows):
            start = typed(number * cut.advance)
            yield number, start, start + self.width


class _Segments:
    """For a window that goes along a row: each segment's histogram, and the column that it has reached."""

    def __init__(self, owner: "_Quantiles") -> None:
        self._owner, self._segment = owner, Variable(0)
        self._bins, self._end = Variable(typed(0, WINDOW, SEGMENT)), Variable(-owner.width)
        self._others, self._ends = Buffer.on_stack(WINDOW, BINS), Buffer.on_stack(DType.int64, SEGMENTS)
        for segment in loop(0, SEGMENTS):
            self._ends.store(segment, typed(self._end.value))

    def _column(self, segment: Value, column: Value) -> Value:
        return self._owner.segment(segment).load(column * SEGMENT.lanes, SEGMENT).to(WINDOW)

    def _step(self, segment: Value, column: Value) -> None:
        self._bins.value += self._column(segment, column) - self._column(segment, column - self._owner.width)

    def _catch_up(self, segment: Value, start: Value, end: Value) -> None:
        self._others.store(self._segment.value * SEGMENT.lanes, self._bins.value)
        self._ends.store(self._segment.value, self._end.value)
        self._segment.value, reached = segment, self._ends.load(segment)
        for starts_afresh in both(2 * (end - reached) > self._owner.width):
            self._bins.value = 0 if starts_afresh else self._others.load(segment * SEGMENT.lanes, SEGMENT)
            for column in loop(start if starts_afresh else reached, end):
                if starts_afresh:
                    self._bins.value += self._column(segment, column)
                else:
                    self._step(segment, column)

    def bins(self, segment: Value, start: Value, end: Value) -> Value:
        for is_behind in both((segment != self._segment.value) | (end != self._end.value + 1), rarely=True):
            if is_behind:
                self._catch_up(segment, start, end)
            else:
                self._step(segment, self._end.value)
        self._end.value = end
        return self._bins.value


class _Quantiles(_Histograms):
    """Each segment's bins lie column after column. Those of the high bits follow, as one more segment."""

    def __init__(self, tiling: Tiling, scratch: list[str]) -> None:
        super().__init__(tiling, scratch)
        self._totals = Buffer(scratch[1], WINDOW)  # of the high bits, in all the columns before each
        self._ramp = Buffer.on_stack(COLUMN, 2 * SEGMENT.lanes)
        for step in 0, 1:
            self._ramp.store(step * SEGMENT.lanes, typed(step, COLUMN, SEGMENT))

    def segment(self, number: Operand) -> Buffer:
        return self.bins.at(number * (self.columns * SEGMENT.lanes))

    def count(self, column: Value, number: Value, present: Operand, enters: bool) -> None:
        high, low = number >> 4, number & (SEGMENT.lanes - 1)
        for segment, digit in (SEGMENTS, high), (high, low):
            bins = self.segment(segment).at(column * SEGMENT.lanes)
            ones = self._ramp.load((SEGMENT.lanes - digit) * present, SEGMENT)
            bins.store(0, bins.load(0, SEGMENT) + ones if enters else bins.load(0, SEGMENT) - ones)

    def _high_bins(self, start: Value, end: Value, first: Operand, width: Width) -> Value:
        before, after = (self._totals.load(column * SEGMENTS + first, width) for column in (start, end))
        return after - before

    def find(self) -> Iterator[tuple[Value, Found]]:
        work, total = self.work, Variable(typed(0, WINDOW, SEGMENT))
        self._totals.store(0, total.value)
        for column in loop(0, self.columns):
            total.value += self.segment(SEGMENTS).load(column * SEGMENTS, SEGMENT).to(WINDOW)
            self._totals.store((column + 1) * SEGMENTS, total.value)
        followers = [_Segments(self) for _ in range(1 + work.interpolates)]
        for number, start, end in self.windows():
            count = (
                self._high_bins(start, end, SEGMENTS - 1, SCALAR)
                if work.may_lack
                else typed(work.taps, WINDOW)
            )
            keys = []
            for rank, follower in zip(work.ranks(count), followers, strict=True):
                # An empty window has no bin above its rank.
                high = _at_most(self._high_bins(start, end, 0, SEGMENT), rank) & (SEGMENTS - 1)
                below = where(high == 0, 0, self._high_bins(start, end, (high - 1) & (SEGMENTS - 1), SCALAR))
                low = _at_most(follower.bins(high, start, end), rank - below)
                keys.append(typed(high * SEGMENT.lanes + low - BINS // 2, DType.int8))
            yield number, Found(keys[0], keys[-1], count)


class _Modes(_Histograms):
    """A column has a bin for each key. An empty one follows the last."""

    def count(self, column: Value, number: Value, present: Operand, enters: bool) -> None:
        tally = self.bins.at(column * BINS + number)
        tally.store(0, tally.load(0) + present if enters else tally.load(0) - present)

    def _mode(self, bins: Value) -> Found:
        frequency = highest(functools.reduce(Value.clamp, bins.registers))
        negated = where(bins == frequency, -lane_numbers(bins.width, DType.int16), -BINS)
        number = -highest(functools.reduce(Value.clamp, negated.registers))
        count = functools.reduce(operator.add, bins.registers)
        while count.lanes > 1:
            count = pick(count, range(count.lanes // 2)) + pick(count, range(count.lanes // 2, count.lanes))
        return Found(typed(number - BINS // 2, DType.int8), None, count)

    def find(self) -> Iterator[tuple[Value, Found]]:
        lanes = self.vector.lanes // WINDOW.itemsize
        width = Width(lanes, BINS // lanes)
        bins, counted = Variable(typed(0, WINDOW, width)), Variable(0)
        for number, _, end in self.windows():
            for column in loop(counted.value, end):
                left = where(column < self.width, self.columns, column - self.width)
                change = self.bins.load(column * BINS, width) - self.bins.load(left * BINS, width)
                bins.value += change.to(DType.int8).to(WINDOW)
            counted.value = end
            yield number, self._mode(bins.value)


def kernel(tiling: Tiling, worker: Worker) -> None:
    work = tiling.work
    histograms = (_Modes if work.is_mode else _Quantiles)(tiling, worker.scratch)
    for task in loop(worker.first, worker.end):
        box = Box(work, tiling.boxes, task)
        box.read(Keys(work, worker.tensors), histograms.states, tiling.vector)
        histograms.slide(box)
        box.write(Results(work, worker.tensors), histograms.findings, tiling.vector)
