"""Large windows that overlap much: sort a box of the input once, and slide the windows through its ranks.

`pivots` then finds quantiles, and `tallies` modes. The idea is from Jukka Suomela, "Median filtering is
equivalent to sorting", 2014.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flashpool._core.dtypes import DType
from flashpool._core.geometry import smaller
from flashpool._core.replay import pinned
from flashpool._cpu.ranks.boxes import Box, Boxes, Findings, cheapest_box
from flashpool._cpu.ranks.job import Estimate, Footprint, RankJob, table
from flashpool._cpu.ranks.keys import Keys
from flashpool._cpu.ranks.results import Found, Results
from flashpool._cpu.shared.axes import Span
from flashpool._cpu.shared.prices import Prices
from flashpool._jit.control import Variable, as_long_as, loop, unravel, when
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Launch, Worker
from flashpool._jit.memory import Buffer, Table
from flashpool._jit.values import SCALAR, Operand, Value, Width, typed, where

CACHED_BOX = DType.int16.max
"""A larger box leaves the second-level cache, and its ranks take 32 bits."""
LARGEST_BOX = 2**30
BINS = 256
SORTING_STEPS = 3.5
"""For each byte of each key."""


class Sliding(NamedTuple):
    work: RankJob
    boxes: Boxes
    axis: int  # that windows slide along
    entering: Operand  # the elements that come with a step, as many as leave
    numbering: DType  # holds the number of an element, or a count
    vector: Width  # of those
    keys: Width
    # Tables of offsets from a window's corner
    taps: Operand = b""
    changes: Operand = b""  # an element that has entered with the last step, and one that has left
    holds: Operand = b""  # a byte for each offset from minus a box to plus a box: 1 at a tap, and else 0

    @staticmethod
    def of(work: RankJob, footprint: Footprint, isa: InstructionSet, windows: Sequence[int]) -> "Sliding":
        """The width is the last choice to slide along, since lanes go along it."""
        boxes = Boxes.of(work, windows)
        entering = [footprint.entering(axis, cut.advance) for axis, cut in enumerate(boxes.cuts)]
        overlapping = [axis for axis in (1, 0) if windows[axis] > 1 and 2 * entering[axis] <= work.taps]
        axis = min(overlapping, key=entering.__getitem__, default=2)
        numbering = DType.int16 if boxes.elements <= CACHED_BOX else DType.int32
        vectors = Width(isa.lanes(numbering)), Width(isa.lanes(work.key))
        return Sliding(work, boxes, Fixed(axis), entering[axis], numbering, *vectors)

    @staticmethod
    def estimate(
        work: RankJob,
        footprint: Footprint,
        isa: InstructionSet,
        prices: Prices,
        steps: Callable[["Sliding"], float],
    ) -> Estimate:
        """The code is scalar, so its `steps` are priced as accesses to one element."""

        def cost(windows: Sequence[int]) -> float:
            sliding = Sliding.of(work, footprint, isa, windows)
            boxes = sliding.boxes
            if boxes.elements > LARGEST_BOX:
                return math.inf
            sorting = (work.key.itemsize + 1) * (boxes.elements * SORTING_STEPS + 2 * BINS)
            box = boxes.traffic(work, sliding.keys.lanes, isa, prices) + prices.task
            box += (sorting + boxes.windows * steps(sliding)) * (prices.lane + prices.step)
            return float(boxes.number * box * max(boxes.elements / CACHED_BOX, 1) ** 0.25)

        return cheapest_box(work, cost)

    def launch(self, kernel: Callable[..., None], footprint: Footprint, *scratch: int) -> Launch:
        work, boxes, cut = self.work, self.boxes, self.boxes.cuts[self.axis]
        size, step = pinned((boxes.elements, smaller(cut.advance, cut.length) * boxes.pitches[self.axis]))
        taps = footprint.offsets(boxes.pitches)
        holds = np.zeros(2 * size + step, np.uint8)
        holds[size + taps] = 1
        entering, leaving = taps[holds[size + taps + step] == 0], taps[holds[size + taps - step] == 0] - step
        elements, windows = (count + self.keys.lanes + self.vector.lanes for count in (size, boxes.windows))
        sizes = (
            *[elements * self.numbering.itemsize] * 3,
            4 * BINS * work.key.itemsize,
            *[elements * work.key.itemsize] * work.members,
            *(windows * dtype.itemsize for dtype in Findings.dtypes(work, work.key, DType.int32)),
        )
        sliding = self._replace(
            boxes=boxes.fixing_units(work),
            entering=len(entering),
            taps=table(taps),
            changes=table(entering, leaving),
            holds=holds.tobytes(),
        )
        return Launch(
            kernel, sliding, work.tensors, boxes.number, 128 * boxes.number * size, (*sizes, *scratch)
        )


class SortedBox:
    """Writes the code for one task. The box's elements are numbered in row-major order."""

    def __init__(self, sliding: Sliding, worker: Worker, task: Value) -> None:
        self.sliding, self.work, self.boxes = sliding, sliding.work, sliding.boxes
        work, pointers = self.work, iter(worker.scratch)
        self.keys, self._results = Keys(work, worker.tensors), Results(work, worker.tensors)
        self._box = Box(work, self.boxes, task)
        self._taps, self._changes = (
            Buffer(pointer, DType.int32) for pointer in (sliding.taps, sliding.changes)
        )
        self._holds = Buffer(sliding.holds, DType.uint8).at(self.boxes.elements)
        # The elements that count, in ascending order. The other two are for the kernel to fill.
        self.order, self.of_element, self.of_rank = (
            Buffer(next(pointers), sliding.numbering) for _ in range(3)
        )
        self._bins = Buffer(next(pointers), DType.uint32)
        self.states = Table(Buffer(next(pointers), work.key) for _ in range(work.members))
        dtypes = Findings.dtypes(work, work.key, DType.int32)
        self._findings = Findings(work, [Buffer(next(pointers), dtype) for dtype in dtypes])
        self.scratch = [Buffer(pointer, sliding.numbering) for pointer in pointers]
        self._box.read(self.keys, self.states, sliding.keys)
        self.count = self._sort()

    def _sort(self) -> Value:
        """A radix sort, a byte at a time. It is stable, so the first of equal elements ranks lowest."""
        length, memory = self.work.key.itemsize, Buffer(self.states.buffers[0].pointer, DType.uint8)

        def take_place(number: Value, byte: Operand) -> Value:
            count = self._bins.at(byte * BINS).at(memory.load(typed(number) * length + byte))
            place = count.load(0)
            count.store(0, place + 1)
            return place

        def turn(passes_left: Operand) -> Buffer:
            """Each pass moves the numbers from one array to the other."""
            return self.order.unless(typed(passes_left) % 2 == 1, self.of_rank)

        self._bins.fill(length * BINS, typed(0, DType.uint32))
        count = Variable(0)
        for number in loop(0, self.boxes.elements):
            turn(length).store(count.value, number.to(self.sliding.numbering))
            present = self.keys.present(self.states.load(number, SCALAR)) if self.work.may_lack else True
            count.value += typed(present)
            for byte in range(length):
                tally = self._bins.at(byte * BINS).at(memory.load(number * length + byte))
                tally.store(0, tally.load(0) + typed(present, DType.uint32))
        for byte in loop(0, length):
            start, sign = Variable(typed(0, DType.uint32)), where(typed(byte) == length - 1, typed(0x80), 0)
            for value in loop(0, BINS):
                tally = self._bins.at(byte * BINS + (value ^ sign))
                before, start.value = start.value, start.value + tally.load(0)
                tally.store(0, before)
            source, result = turn(length - byte), turn(length - byte - 1)
            for place in loop(0, count.value):
                number = source.load(place)
                result.store(take_place(number, byte), number)
        return count.value

    def key(self, rank: Operand) -> Value:
        return self.states.buffers[0].load(self.order.load(rank))

    def holds(self, corner: Operand, rank: Operand) -> Value:
        """1 if the window at a corner holds the element of a rank, and else 0."""
        return self._holds.at(-corner).load(self.order.load(rank)).to(DType.int64)

    def taps(self) -> Iterator[Value]:
        for number in loop(0, self.work.taps):
            yield self._taps.load(number)

    def changes(self) -> Iterator[tuple[Value, Value]]:
        """Loops over pairs of an element that entered with the last step and one that left."""
        for row in loop(0, 2 * self.sliding.entering, 2):
            yield self._changes.load(row), self._changes.load(row + 1)

    @property
    def own(self) -> list[Span]:
        return [side.own for side in self._box.sides]

    def _first_tap(self, corner: Operand, first: Value, last: Value) -> Value:
        """The first tap with a rank from `first` to `last`. There is one, and their keys are equal."""
        low, high = Variable(first), Variable(last)
        for _ in as_long_as(lambda: low.value < high.value):
            middle = (low.value + high.value) >> 1
            is_before = typed(self.order.load(middle)) < corner
            low.value, high.value = (
                where(is_before, middle + 1, low.value),
                where(is_before, high.value, middle),
            )
        for _ in as_long_as(lambda: self.holds(corner, low.value) == 0):
            low.value += 1
        level, row, column = unravel(
            typed(self.order.load(low.value)) - corner, *(cut.length for cut in self.boxes.cuts[1:])
        )
        _, height, width = self.work.job.geometry
        return (level * height.kernel + row) * width.kernel + column

    def record(
        self, window: list[Operand], count: Value, find: Callable[[], tuple[list[Value], Value, Value]]
    ) -> None:
        """Unless the window is empty, `find` gives its keys, and a range of ranks with its winner."""
        found = Variable((typed(0, self.work.key), typed(0, self.work.key), typed(0)))
        with when(not self.work.may_lack or count > 0):
            keys, first, last = find()
            tap = self._first_tap(self.boxes.corner(window), first, last) if self.work.entry else 0
            found.value = keys[0], keys[-1], tap
        lower, higher, tap = found.value
        self._findings.store(self.boxes.slot(window), Found(lower, higher, count, tap))

    def write(self) -> None:
        self._box.write(self._results, self._findings, Width(min(self.sliding.keys.lanes, 16)))
