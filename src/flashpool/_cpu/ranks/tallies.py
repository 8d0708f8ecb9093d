"""Modes of large windows in a sorted box. The box's distinct keys are numbered, and a window tallies each.

A step changes the tallies of the elements that enter and leave. For windows of 3:

    the box     30 10 30 10 40      tallies of   10 30 40
    window 0    30 10 30                          1  2  0
    window 1       10 30 10                       2  1  0
"""

from collections.abc import Sequence

from flashpool._cpu.ranks.job import DECLINED, Estimate, Footprint, RankJob
from flashpool._cpu.ranks.sorted_boxes import Sliding, SortedBox
from flashpool._cpu.shared.axes import Span
from flashpool._cpu.shared.prices import Prices
from flashpool._cpu.shared.walks import positions, round_up
from flashpool._jit.control import Variable, as_long_as, both, loop
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.shuffles import as_bits, highest
from flashpool._jit.values import Operand, Value, intrinsic, typed, where

LIKELY_KEYS = 1024
"""Modes are mostly asked of labels, of which a box holds few."""


def _steps(sliding: Sliding) -> float:
    """For one window."""
    boxes = sliding.boxes
    tallied = 2 * sliding.entering + sliding.work.taps / boxes.cuts[sliding.axis].windows
    return 3 * tallied + 40 + 2 * min(boxes.elements, LIKELY_KEYS) / sliding.vector.lanes


def estimate(work: RankJob, footprint: Footprint, isa: InstructionSet, prices: Prices) -> Estimate:
    return Sliding.estimate(work, footprint, isa, prices, _steps) if work.is_mode else DECLINED


def launch(work: RankJob, footprint: Footprint, isa: InstructionSet, windows: Sequence[int]) -> Launch:
    sliding = Sliding.of(work, footprint, isa, windows)
    size = (sliding.boxes.elements + 2 * sliding.vector.lanes) * sliding.numbering.itemsize
    return sliding.launch(kernel, footprint, size)


class _Tallies:
    def __init__(self, box: SortedBox) -> None:
        self.box, self.work, self.vector, self.numbering = (
            box,
            box.work,
            box.sliding.vector,
            box.sliding.numbering,
        )
        # Absent elements have the number -1.
        self.numbers, self.starts, self.tallies = (
            box.of_element,
            box.of_rank,
            box.scratch[0].at(self.vector.lanes),
        )
        self.distinct = self._number()

    def _number(self) -> Value:
        """Gives each element the number of its key, and each such number the first rank that has it."""
        box, number, previous = self.box, Variable(-1), Variable(typed(0, self.work.key))
        if self.work.may_lack:
            self.numbers.fill(box.boxes.elements, typed(-1, self.numbering))
        for rank in loop(0, box.count):
            self.starts.store(number.value + 1, rank.to(self.numbering))
            number.value += typed((box.key(rank) != previous.value) | (rank == 0))
            previous.value = box.key(rank)
            self.numbers.store(box.order.load(rank), number.value.to(self.numbering))
        self.starts.store(number.value + 1, box.count.to(self.numbering))
        return number.value + 1

    def _add(self, element: Operand, change: int) -> None:
        tally = self.tallies.at(self.numbers.load(element))
        tally.store(0, tally.load(0) + change)

    def _mode(self) -> tuple[list[Value], Value, Value]:
        box, vector = self.box, self.vector
        most, start = Variable(typed(0, self.numbering, vector)), Variable(0)
        for number in loop(0, self.distinct, vector.lanes):
            most.value = self.tallies.load(number, vector).clamp(min=most.value)
        frequency = highest(most.value)
        for _ in as_long_as(lambda: ~(self.tallies.load(start.value, vector) == frequency).any()):
            start.value += vector.lanes
        bits = as_bits(self.tallies.load(start.value, vector) == frequency)
        has_nan = self.work.spreads_nan and (box.key(0) == box.keys.nan) & (self.tallies.load(0) > 0)
        number = where(has_nan, 0, start.value + intrinsic("ctpop", ~bits & (bits - 1)))
        first, end = (typed(self.starts.load(number + following)) for following in (0, 1))
        return [box.key(first)], first, end - 1

    def slide(self) -> None:
        box, axis, own = self.box, self.box.sliding.axis, self.box.own
        for line in positions(
            [Span(span.first, 1) if each == axis else span for each, span in enumerate(own)]
        ):
            self.tallies.at(-1).fill(round_up(self.distinct, self.vector.lanes) + 1, typed(0, self.numbering))
            for step in loop(0, own[axis].length):
                window = [at + step if each == axis else at for each, at in enumerate(line)]
                corner = box.boxes.corner(window)
                for is_first in both(step == 0):
                    for tap in box.taps() if is_first else ():
                        self._add(corner + typed(tap), 1)
                    for entered, left in () if is_first else box.changes():
                        self._add(corner + typed(entered), 1)
                        self._add(corner + typed(left), -1)
                box.record(window, self.work.taps - typed(self.tallies.load(-1)), self._mode)


def kernel(sliding: Sliding, worker: Worker) -> None:
    for task in loop(worker.first, worker.end):
        box = SortedBox(sliding, worker, task)
        _Tallies(box).slide()
        box.write()
