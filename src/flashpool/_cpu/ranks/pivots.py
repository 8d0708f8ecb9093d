"""Quantiles of large windows in a sorted box, at a cost that grows with a window's side.

Each window has a *pivot*, which is the rank in the box where the last quantile lay, and knows how many of its
elements lie below that. After a step, a whole row of windows mends those counts at once, by comparing the
ranks that entered and left with the pivots. Each window then walks from its pivot to its quantile, which is
near. For windows of 3, where the median has one element below it:

    the box     30 10 50 20 40      ranks   0 1 2 3 4
    window 0    30 10 50                    x . x . x      the pivot is 2
    window 1       10 50 20                 x x . . x      two lie below it, so it walks down to 1

If the window is a box, the walk takes a block of ranks at each step, and pivots lie where blocks start.

The idea is from Ben Weiss, "Fast isotropic median filtering", 2025.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from flashpool._cpu.ranks import members
from flashpool._cpu.ranks.job import DECLINED, Estimate, Footprint, RankJob
from flashpool._cpu.ranks.members import BLOCK, Members, count_of, nth_bit
from flashpool._cpu.ranks.sorted_boxes import Sliding, SortedBox
from flashpool._cpu.shared.axes import Span
from flashpool._cpu.shared.prices import Prices
from flashpool._cpu.shared.walks import positions
from flashpool._jit.control import Variable, as_long_as, both, loop
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import Table
from flashpool._jit.values import SCALAR, Operand, Value, typed, where


class Counts(NamedTuple):
    """Of a window's elements."""

    below: Operand  # the pivot
    present: Operand
    nans: Operand


def _lanes(sliding: Sliding) -> int:
    """The windows of a row are mended together if they lie close enough."""
    width = sliding.boxes.cuts[2]
    return sliding.vector.lanes if sliding.axis != 2 and width.windows > 1 and width.advance <= 4 else 1


def _steps(footprint: Footprint, sliding: Sliding) -> float:
    """For one window."""
    work, boxes, lanes = sliding.work, sliding.boxes, _lanes(sliding)
    density = boxes.elements / work.taps
    start = work.taps * math.log2(boxes.elements / BLOCK + 2) / boxes.cuts[sliding.axis].windows
    counting = (3 * sliding.entering + start) * min(boxes.cuts[2].advance / lanes, 1)
    # Noise moves a quantile by the root of the elements that enter, and a slope by all of them.
    walk = density * sliding.entering**0.6
    return counting + (50 + walk / 6 if members.regions(boxes, footprint) else 40 + walk)


def estimate(work: RankJob, footprint: Footprint, isa: InstructionSet, prices: Prices) -> Estimate:
    steps = functools.partial(_steps, footprint)
    return DECLINED if work.is_mode else Sliding.estimate(work, footprint, isa, prices, steps)


def launch(work: RankJob, footprint: Footprint, isa: InstructionSet, windows: Sequence[int]) -> Launch:
    sliding = Sliding.of(work, footprint, isa, windows)
    row = (sliding.boxes.cuts[2].length + sliding.vector.lanes) * sliding.numbering.itemsize
    sliding = sliding if _lanes(sliding) > 1 else sliding._replace(vector=SCALAR)
    return sliding.launch(
        kernel, footprint, *[row] * (1 + len(Counts._fields)), *members.regions(sliding.boxes, footprint)
    )


class _Pivots:
    def __init__(self, box: SortedBox) -> None:
        self.box, self.work, self.vector, self.numbering = (
            box,
            box.work,
            box.sliding.vector,
            box.sliding.numbering,
        )
        self.ranks, self.ties = box.of_element, box.of_rank
        self.pivots, *others = box.scratch
        self.counts, positions = Table(others[: len(Counts._fields)]), others[len(Counts._fields) :]
        self.members = Members(box, positions) if positions else None
        self.nans = self._rank()

    def _rank(self) -> Value:
        """Gives each element its rank, and each rank the lowest one with its key. Returns the box's NaNs."""
        box, nans, tie, previous = self.box, Variable(0), Variable(0), Variable(typed(0, self.work.key))
        if self.work.may_lack:
            self.ranks.fill(box.boxes.elements, box.count.to(self.numbering))
        for rank in loop(0, box.count):
            self.ranks.store(box.order.load(rank), rank.to(self.numbering))
            if self.work.entry is not None:
                tie.value, previous.value = (
                    where(box.key(rank) == previous.value, tie.value, rank),
                    box.key(rank),
                )
                self.ties.store(rank, tie.value.to(self.numbering))
        if self.work.spreads_nan:
            for _ in as_long_as(
                lambda: (
                    (nans.value < box.count)
                    & (box.key(nans.value.clamp(max=box.count - 1).clamp(min=0)) == box.keys.nan)
                )
            ):
                nans.value += 1
        return nans.value

    def _counted(self, counts: Counts, element: Operand, pivot: Value, sign: int) -> Counts:
        """After an element has entered each window, or left it."""
        rank, work = self.ranks.load(element, self.vector), self.work
        bounds = pivot, self.box.count if work.may_lack else None, self.nans if work.spreads_nan else None
        return Counts(
            *(
                count
                if bound is None
                else count + (rank < bound.to(self.numbering)).to(self.numbering) * sign
                for count, bound in zip(counts, bounds, strict=True)
            )
        )

    def _count(self, corner: Operand, pivot: Value) -> Counts:
        counts = Variable(Counts(*[typed(0, self.numbering, self.vector)] * len(Counts._fields)))
        for tap in self.box.taps():
            counts.value = self._counted(counts.value, corner + typed(tap), pivot, 1)
        return counts.value

    def _start(self, corner: Operand) -> tuple[Value, Counts]:
        """The first pivots of a line, by bisection as far as a block."""
        pivot, step = Variable(typed(0, self.numbering, self.vector)), Variable(BLOCK)
        for _ in as_long_as(lambda: step.value < self.box.count):
            step.value <<= 1
        counts = Variable(self._count(corner, pivot.value))
        wanted = self.work.ranks(
            counts.value.present if self.work.may_lack else typed(self.work.taps, self.numbering)
        )[0]
        for _ in as_long_as(lambda: step.value > BLOCK):
            step.value >>= 1
            trial = pivot.value + step.value
            below = self._count(corner, trial).below
            pivot.value = where(below <= wanted, trial, pivot.value)
            counts.value = counts.value._replace(below=where(below <= wanted, below, counts.value.below))
        return pivot.value, counts.value

    def _step(self, corner: Operand, column: Operand) -> Counts:
        pivot, counts = (
            self.pivots.load(column, self.vector),
            Variable(Counts(*self.counts.load(column, self.vector))),
        )
        for entered, left in self.box.changes():
            with_new = self._counted(counts.value, corner + typed(entered), pivot, 1)
            counts.value = self._counted(with_new, corner + typed(left), pivot, -1)
        return counts.value

    def _by_ranks(
        self, window: list[Operand], pivot: Variable, below: Variable, wanted: Value, may_fall: bool
    ) -> Value:
        """Moves the pivot to the rank with `wanted` of the window's elements below it, and returns that."""
        holds = functools.partial(self.box.holds, self.box.boxes.corner(window))
        for _ in as_long_as(lambda: below.value > wanted) if may_fall else ():
            pivot.value -= 1
            below.value -= holds(pivot.value)
        for _ in as_long_as(lambda: below.value + holds(pivot.value) <= wanted):
            below.value += holds(pivot.value)
            pivot.value += 1
        return pivot.value

    def _by_blocks(
        self, window: list[Operand], pivot: Variable, below: Variable, wanted: Value, may_fall: bool
    ) -> Value:
        """Likewise, but the pivot stops at the start of that rank's block."""
        assert self.members is not None
        bits_from = functools.partial(self.members.bits, window)
        for _ in as_long_as(lambda: below.value > wanted) if may_fall else ():
            pivot.value -= BLOCK
            below.value -= count_of(bits_from(pivot.value))
        bits = Variable(bits_from(pivot.value))
        for _ in as_long_as(lambda: below.value + count_of(bits.value) <= wanted):
            pivot.value, below.value = pivot.value + BLOCK, below.value + count_of(bits.value)
            bits.value = bits_from(pivot.value)
        return pivot.value + nth_bit(bits.value, wanted - below.value)

    def _walk(self, window: list[Operand], column: Operand, count: Value) -> tuple[list[Value], Value, Value]:
        box, move = self.box, self._by_ranks if self.members is None else self._by_blocks
        below, _, nans = (Variable(typed(each)) for each in self.counts.load(column, SCALAR))
        pivot = Variable(typed(self.pivots.load(column)))
        ranks = [
            move(window, pivot, below, wanted, not number)
            for number, wanted in enumerate(self.work.ranks(count))
        ]
        self.pivots.store(column, pivot.value.to(self.numbering))
        self.counts.buffers[0].store(column, below.value.to(self.numbering))
        has_nan = self.work.spreads_nan and nans.value > 0
        ranks = [where(has_nan, self.nans - 1, rank) for rank in ranks]
        return list(map(box.key, ranks)), typed(self.ties.load(ranks[0])), ranks[0]

    def slide(self) -> None:
        box, axis, own = self.box, self.box.sliding.axis, self.box.own
        is_row = self.vector != SCALAR
        across, advance = (own[2].length, box.boxes.cuts[2].advance) if is_row else (1, 0)
        lines = [
            Span(span.first, 1) if each == axis or (each == 2 and is_row) else span
            for each, span in enumerate(own)
        ]
        for line in positions(lines):
            for step in loop(0, own[axis].length):
                window = [at + step if each == axis else at for each, at in enumerate(line)]
                corner = box.boxes.corner(window)
                for column in loop(0, (across - 1) * advance + 1, self.vector.lanes):
                    for is_first in both(step == 0):
                        if is_first:
                            pivot, counts = self._start(corner + column)
                            self.pivots.store(column, pivot)
                        else:
                            counts = self._step(corner + column, column)
                        self.counts.store(column, counts)
                for number in loop(0, across):
                    column = number * advance if is_row else 0
                    count = typed(
                        self.counts.buffers[1].load(column) if self.work.may_lack else self.work.taps
                    )
                    own_window = [*window[:2], window[2] + number]
                    walk = functools.partial(self._walk, own_window, column, count)
                    box.record(own_window, count, walk)


def kernel(sliding: Sliding, worker: Worker) -> None:
    for task in loop(worker.first, worker.end):
        box = SortedBox(sliding, worker, task)
        _Pivots(box).slide()
        box.write()
