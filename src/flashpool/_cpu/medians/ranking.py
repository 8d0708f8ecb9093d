"""Large windows that overlap much: sort a box of the input once, and slide a window through its ranks.

A box is a few windows long on each axis. Once its keys are sorted, a window is a set of ranks, with a bit for
each. A step toggles the bits of the elements that leave and enter, and the median is found by counting bits
from where the last one lay. So a window of k by k costs about 2k toggles, and one along a signal costs two.
For windows of 3, where the median is the second bit that is set:

    the box     30 10 50 20 40      ranks   0 1 2 3 4
    window 0    30 10 50                    1 . 1 . 1      rank 2, which is 30
    window 1       10 50 20                 1 1 . . 1      rank 1, which is 20

The idea is from Jukka Suomela, "Median filtering is equivalent to sorting", 2014.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import UNIT, Axis, ceil_divide, larger, smaller
from flashpool._cpu.medians.keys import Keys, Median
from flashpool._cpu.shared.axes import Span
from flashpool._cpu.shared.walks import Blocks, positions
from flashpool._jit.control import Variable, as_long_as, loop, unravel, when
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Launch, Worker
from flashpool._jit.memory import Buffer, Table
from flashpool._jit.values import SCALAR, Operand, Value, Width, intrinsic, typed, where

SMALLEST_BOX = 2048
"""Fewer elements do not repay the sort's pass over its bins."""
CACHED_BOX = 32 * 1024
"""A larger box leaves the second-level cache, so it is only chosen for a window that needs it."""
LARGEST_BOX = 2**31 - 64
BINS = 256


class Cut(NamedTuple):
    """An axis in boxes. Dilated windows share elements only with those a multiple of `period` away."""

    period: Operand
    advance: Operand  # in taps, from one such window to the next
    blocks: Blocks  # of one series of such windows
    series: Operand
    longest: Operand  # a bound on the elements of a box

    @staticmethod
    def of(axis: Axis, growth: float) -> "Cut":
        """Into boxes that are about `growth` windows long, if the windows overlap at all."""
        if axis == UNIT:
            one = Fixed(1)
            return Cut(one, one, Blocks(one, one, one), one, one)
        common = math.gcd(axis.stride, axis.dilation)
        period, advance = axis.dilation // common, axis.stride // common
        count = int((growth - 1) * axis.longest) // advance + 1 if advance < axis.longest else 1
        blocks = Blocks.of(ceil_divide(axis.outputs, period), count)
        longest = min((blocks.size - 1) * advance + axis.kernel, ceil_divide(axis.size, axis.dilation))
        return Cut(int(period), int(advance), blocks, int(min(period, axis.outputs)), int(longest))


class Tiling(NamedTuple):
    median: Median
    cuts: tuple[Cut, ...]
    along: int  # the axis that keys are read along
    sliding: int  # the axis that windows slide along
    vector: Width


def launch(median: Median, isa: InstructionSet) -> Launch | None:
    """None if the windows share too little."""
    job = median.job
    shares = [axis.longest * math.gcd(axis.stride, axis.dilation) / axis.stride for axis in job.geometry]
    overlapping = max(sum(share > 1 for share in shares), 1)
    smallest, cached = ((size / median.taps) ** (1 / overlapping) for size in (SMALLEST_BOX, CACHED_BOX))
    cuts = tuple(Cut.of(axis, max(smallest, min(cached, 3), 2)) for axis in job.geometry)
    box, windows = math.prod(cut.longest for cut in cuts), math.prod(cut.blocks.size for cut in cuts)
    # Sorting an element costs about as much as finding a median among eight without it.
    if box > LARGEST_BOX or windows * median.taps < 8 * box:
        return None
    sliding = max(range(3), key=lambda axis: (min(shares[axis], cuts[axis].blocks.size), axis))
    lanes = isa.lanes(DType.int32)
    tiling = Tiling(median, cuts, Fixed(median.lanes_along), Fixed(sliding), Width(lanes))
    tasks = job.images * job.channels * math.prod(cut.series * cut.blocks.number for cut in cuts)
    states = [(box + lanes) * median.key.itemsize] * median.members
    scratch = 4 * 2 * box, 4 * box, 4 * BINS * median.key.itemsize, 8 * (box // 64 + 2), *states
    return Launch(kernel, tiling, median.tensors, tasks, 128 * tasks * box, scratch)


class _Side:
    """One axis of a box: its windows, and the real elements that they hold."""

    def __init__(self, axis: Axis, cut: Cut, number: Operand) -> None:
        block, series = unravel(number, cut.series)
        self._axis, self._cut, self._first = axis, cut, block * cut.blocks.size * cut.period + series
        self.windows = smaller(
            ceil_divide(larger(axis.outputs - self._first, 0), cut.period), cut.blocks.size
        )
        hull = axis._replace(kernel=(self.windows - 1) * cut.advance + axis.kernel)
        self._skipped, end = hull.real_taps(self._first)
        first = axis.start(self._first) + self._skipped * axis.dilation
        self.span = Span(first, larger(end - self._skipped, 0), axis.dilation)

    def output(self, window: Operand) -> Operand:
        return self._first + window * self._cut.period

    def elements(self, window: Operand) -> Span:
        """Which of the box's elements a window holds."""
        start = window * self._cut.advance - self._skipped
        first, end = (
            smaller(larger(edge, 0), self.span.length) for edge in (start, start + self._axis.kernel)
        )
        return Span(first, end - first)


def _ones(word: Value) -> Value:
    return intrinsic("ctpop", word).to(DType.int64)


class _RankSet:
    """Ranks below `size`, as bits. An absent element has the rank `spare`, which is in a word of its own."""

    def __init__(self, words: Buffer, size: Value) -> None:
        self._words, self.spare = words, ceil_divide(size, 64) * 64
        # The cursor is the word in which the last search ended.
        self.count, self._cursor, self._below = Variable(0), Variable(0), Variable(0)

    def clear(self) -> None:
        self._words.fill(self.spare // 64, typed(0, DType.uint64))
        self.count.value = self._below.value = 0

    def toggle(self, rank: Value, change: int) -> None:
        word = self._words.at(rank >> 6)
        word.store(0, word.load(0) ^ (typed(1, DType.uint64) << (rank & 63)))
        self._below.value += ((rank >> 6) < self._cursor.value).to(DType.int64) * change
        self.count.value += (rank < self.spare).to(DType.int64) * change

    def select(self, place: Value) -> Value:
        """The member that has `place` members below it."""
        cursor, below = self._cursor, self._below
        for _ in as_long_as(lambda: below.value > place):
            cursor.value -= 1
            below.value -= _ones(self._words.load(cursor.value))
        for _ in as_long_as(lambda: below.value + _ones(self._words.load(cursor.value)) <= place):
            below.value += _ones(self._words.load(cursor.value))
            cursor.value += 1
        word, rest, rank = self._words.load(cursor.value), place - below.value, cursor.value * 64
        for bits in (32, 16, 8, 4, 2, 1):
            lower = _ones(word & (2**bits - 1))
            skipped = where(lower <= rest, typed(bits), 0)
            word, rest, rank = word >> skipped, where(lower <= rest, rest - lower, rest), rank + skipped
        return rank

    def first_from(self, rank: Value) -> Value:
        """The lowest member that is not below `rank`. There must be one."""
        number = Variable(rank >> 6)
        word = Variable(self._words.load(number.value) & (typed(-1, DType.uint64) << (rank & 63)))
        for _ in as_long_as(lambda: word.value == 0):
            number.value += 1
            word.value = self._words.load(number.value)
        return number.value * 64 + _ones(~word.value & (word.value - 1))


class _Box:
    """Writes the code for one task. The box's elements are numbered in row-major order."""

    def __init__(self, tiling: Tiling, keys: Keys, scratch: Sequence[str], task: Value) -> None:
        self.tiling, self.keys, self.median, job = tiling, keys, tiling.median, tiling.median.job
        counts = [cut.series * cut.blocks.number for cut in tiling.cuts]
        self.image, *numbers, self.channel = unravel(task, *counts, job.channels)
        self.sides = list(map(_Side, job.geometry, tiling.cuts, numbers))
        self.lengths = [side.span.length for side in self.sides]
        self.size = typed(math.prod(self.lengths))
        self.orders, self.ranks, self.bins = (Buffer(pointer, DType.uint32) for pointer in scratch[:3])
        self.window = _RankSet(Buffer(scratch[3], DType.uint64), self.size)
        self.states = Table(Buffer(pointer, self.median.key) for pointer in scratch[4:])
        # Each pass of the sort moves the numbers from one half of `orders` to the other.
        last = self.median.key.itemsize % 2
        self.sorted, self.ties = self.orders.at(last * self.size), self.orders.at((1 - last) * self.size)
        self.nans = Variable(0)

    def read(self) -> None:
        spans, tiling = [side.span for side in self.sides], self.tiling
        for before, state in self.keys.box(
            self.image, self.channel, spans, tiling.along, tiling.vector.lanes
        ):
            self.states.store(before, state)

    def sort(self) -> None:
        """A radix sort, a byte at a time. It is stable, so the first of equal elements ranks lowest."""
        length, memory = self.median.key.itemsize, Buffer(self.states.buffers[0].pointer, DType.uint8)

        def take_place(number: Value, byte: Operand) -> Value:
            count = self.bins.at(byte * BINS).at(memory.load(number * length + byte))
            place = count.load(0)
            count.store(0, place + 1)
            return place

        self.bins.fill(length * BINS, typed(0, DType.uint32))
        for number in loop(0, self.size):
            self.orders.store(number, number.to(DType.uint32))
            for byte in range(length):
                take_place(number, byte)
        for byte in loop(0, length):
            start, sign = Variable(typed(0, DType.uint32)), where(typed(byte) == length - 1, typed(0x80), 0)
            for value in loop(0, BINS):
                count = self.bins.at(byte * BINS + (value ^ sign))
                before, start.value = start.value, start.value + count.load(0)
                count.store(0, before)
            source, result = (self.orders.at(turn % 2 * self.size) for turn in (byte, byte + 1))
            for place in loop(0, self.size):
                number = source.load(place)
                result.store(take_place(number.to(DType.int64), byte), number)

    def rank(self) -> None:
        """Gives each element its rank, and each rank the lowest one that has the same key."""
        keys, tie, previous = self.keys, Variable(0), Variable(typed(0, self.median.key))
        for rank in loop(0, self.size):
            number = self.sorted.load(rank).to(DType.int64)
            state = self.states.load(number, SCALAR)
            self.ranks.store(number, where(keys.present(state), rank, self.window.spare).to(DType.uint32))
            if self.median.spreads_nan:
                self.nans.value += (state[0] == keys.nan).to(DType.int64)
            if self.median.entry is not None:
                tie.value, previous.value = where(state[0] == previous.value, tie.value, rank), state[0]
                self.ties.store(rank, tie.value.to(DType.uint32))

    def _toggle(self, spans: list[Span], first: Operand, end: Operand, change: int) -> None:
        """The elements within `spans` that lie from `first` up to `end` along the sliding axis."""
        sliding = self.tiling.sliding
        for position in loop(first, end):
            for level, row, column in positions([*spans[:sliding], Span(position, 1), *spans[sliding + 1 :]]):
                number = (level * self.lengths[1] + row) * self.lengths[2] + column
                self.window.toggle(self.ranks.load(number).to(DType.int64), change)

    def _write(self, windows: Sequence[Operand]) -> None:
        keys, window, job = self.keys, self.window, self.median.job
        number, count = Variable(0), window.count.value
        with when(count > 0):
            rank = Variable(window.select((count - 1) >> 1))
            if self.median.entry is not None:
                rank.value = window.first_from(self.ties.load(rank.value).to(DType.int64))
            with when(self.nans.value > 0, rarely=True):
                lowest = window.first_from(typed(0))
                rank.value = where(lowest < self.nans.value, lowest, rank.value)
            number.value = self.sorted.load(rank.value)
        outputs, entry = [side.output(each) for side, each in zip(self.sides, windows, strict=True)], None
        if self.median.entry is not None:
            taps = unravel(number.value, *(larger(length, 1) for length in self.lengths[1:]))
            place = [
                side.span.first + tap * side.span.step for side, tap in zip(self.sides, taps, strict=True)
            ]
            entry = keys.entry(outputs, place)
        results = keys.results(self.states.load(number.value, SCALAR)[0], entry, count == 0)
        keys.write(job.target_offset(self.image, *outputs) + self.channel, results)

    def slide(self) -> None:
        sliding = self.tiling.sliding
        lines = [Span(0, 1 if axis == sliding else side.windows) for axis, side in enumerate(self.sides)]
        for line in positions(lines):
            spans = [side.elements(window) for side, window in zip(self.sides, line, strict=True)]
            low, high = Variable(spans[sliding].first), Variable(spans[sliding].first)
            self.window.clear()
            for window in loop(0, self.sides[sliding].windows):
                first, length, _ = self.sides[sliding].elements(window)
                self._toggle(spans, low.value, first, -1)
                self._toggle(spans, high.value, first + length, 1)
                low.value, high.value = first, first + length
                self._write([*line[:sliding], window, *line[sliding + 1 :]])


def kernel(tiling: Tiling, worker: Worker) -> None:
    keys = Keys(tiling.median, worker.tensors)
    for task in loop(worker.first, worker.end):
        box = _Box(tiling, keys, worker.scratch, task)
        box.read()
        box.sort()
        box.rank()
        box.slide()
