"""Windows with a footprint, at a cost that grows with its height and not its area. Lanes run along the width.

A footprint is cut into chords, which are its runs along a row. For each row of the input, a line is made for
each length of chord, from two shorter lines. A result then takes one load for each chord:

    footprint    . x .      the row     a    b    c    d          result   b above, a-c here, b below
                 x x x      length 2    a-b  b-c  c-d
                 . x .      length 3    a-c  b-d

The idea is from Urbach and Wilkinson, "Efficient 2-D grayscale morphological transformations with arbitrary
flat structuring elements", 2008. The chords are data, so one kernel serves every footprint. With weights,
each tap is a chord of its own. In a volume, a level that mirrors another is combined with it as it is read.
"""

from typing import Any, NamedTuple

import numpy

from flashpool._core.dtypes import DType
from flashpool._cpu.reducers import State
from flashpool._cpu.shared.costs import Rates
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.passes import regions, tables
from flashpool._cpu.shared.ring import Read, Ring, Tile, along_rows
from flashpool._cpu.shared.stencils import Stencil
from flashpool._cpu.shared.tensors import Tensors
from flashpool._jit.control import Variable, both, loop, when
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import Buffer, Table
from flashpool._jit.values import Operand, Value, Width, where

REGISTERS = 4
MOST_PLAIN_TAPS = 64
"""Of weights without a footprint. To list the chords of more would only lengthen the planning."""
READ = -1
"""In the place of a line's first part: the line is read from the two levels that follow, which may be one."""


class Tiling(NamedTuple):
    ring: Ring
    lines: Any  # a table of the two lines that each is made of, and how many taps on the second starts
    chords: Any  # a table of each one's row, line and first tap
    count: Operand  # of the chords
    weights: Any  # a table with one for each chord, or None
    longest_chain: Operand


class _Lines:
    """The lines that the ring holds for a row, each of which is made from earlier ones."""

    def __init__(self, may_overlap: bool, twins: dict[int, int]) -> None:
        self._may_overlap, self._twins = may_overlap, twins
        self.recipes: list[tuple[int, int, int]] = []
        self._numbers: dict[int, dict[int, int]] = {}

    def of(self, level: int, length: int) -> int:
        numbers = self._numbers.setdefault(level, {})
        if length not in numbers:
            recipe = READ, level, self._twins.get(level, level)
            if length > 1:
                longest = max([each for each in numbers if each < length], default=1)
                first = max(longest, (length + 1) // 2)
                second = first if self._may_overlap else length - first
                recipe = self.of(level, first), self.of(level, second), length - second
            numbers[length] = len(self.recipes)
            self.recipes.append(recipe)
        return numbers[length]


def _chords(stencil: Stencil) -> tuple[list[list[int]], dict[int, int]]:
    """The level, row, first tap and length of each, and the level that each level also stands for."""
    footprint = stencil.footprint
    if stencil.vectors is not None:
        return [[*tap, 1] for tap in numpy.argwhere(footprint).tolist()], {}
    mirrored = [(level, len(footprint) - 1 - level) for level in range(len(footprint) // 2)]
    twins = {low: high for low, high in mirrored if (footprint[low] == footprint[high]).all()}
    edges = numpy.argwhere(numpy.diff(footprint, prepend=False, append=False)).tolist()
    chords = [[*first, end[2] - first[2]] for first, end in zip(edges[::2], edges[1::2], strict=True)]
    return [chord for chord in chords if chord[0] not in twins.values()], twins


def takes(job: Job, stencil: Stencil) -> bool:
    return stencil.footprint is not None or job.longest_window <= MOST_PLAIN_TAPS


def launch(job: Job, stencil: Stencil, isa: InstructionSet) -> Launch:
    if stencil.footprint is None:
        stencil = stencil._replace(footprint=numpy.ones(stencil.weights.shape, bool))
    job, stencil = along_rows(job, stencil, isa)
    chords, twins = _chords(stencil)
    lines = _Lines(job.reducer.is_idempotent, twins)
    for level, length in sorted({(level, length) for level, _, _, length in chords}):
        lines.of(level, length)
    ring, weights = Ring.of(job, stencil, isa, len(lines.recipes), REGISTERS), None
    if stencil.vectors is not None:
        weights = stencil.weights[stencil.footprint].astype(job.reducer.lane.name).tobytes()
    places = [(row, lines.of(level, length), first) for level, row, first, length in chords]
    recipes, table = (numpy.array(rows, numpy.int64).tobytes() for rows in (lines.recipes, places))
    tiling = Tiling(
        ring, recipes, table, len(chords), weights, len(chords) + max(chord[3] for chord in chords) + 1
    )
    scratch = *regions(job.reducer, ring.length), 8 * len(chords)
    return Launch(kernel, tiling, job.tensors, ring.tasks, job.work * (1 + len(chords) // 8), scratch)


def cost(tiling: Tiling, rates: Rates) -> float:
    ring, firsts = tiling.ring, numpy.frombuffer(tiling.lines, numpy.int64)[::3].tolist()
    held = rates.scratch(sum(regions(ring.job.reducer, ring.length)))
    read, made = rates.read + rates.position, 3 * held + rates.unordered
    source = sum(rates.step + held + (read if first == READ else made) for first in firsts)
    chord = (rates.step + rates.wait) / ring.vector.registers + ring.loading(rates) + rates.unordered
    return ring.cost(rates, source, 0, tiling.count * chord)


class _Tile(Tile):
    def __init__(self, tiling: Tiling, tensors: Tensors, scratch: list[str], task: Value) -> None:
        super().__init__(tiling.ring, tensors, task)
        self.tiling, self.reducer = tiling, self.job.reducer
        (self.held,), self.starts = tables(self.reducer, scratch[:-1]), Buffer(scratch[-1], DType.int64)
        self.single = Width(self.vector.lanes)  # No step of making a line waits for the one before.
        self.gap = self.job.axes[2].axis.dilation * self.job.channels

    def _entry(self, table: str, number: Value) -> list[Value]:
        return [Buffer(table, DType.int64).load(3 * number + field) for field in range(3)]

    def take(self, position: Value) -> None:
        reducer, vector, pitch = self.reducer, self.single, self.ring.pitch
        lines, (row, is_real) = self.held.at(self.row_start(position)), self.row_at(position)
        for number in loop(0, self.ring.lines):
            (first, second, shift), line = self._entry(self.tiling.lines, number), lines.at(number * pitch)
            for is_read in both(first == READ):
                if is_read:
                    self._read(line, second, shift, row, is_real)
                    continue
                earlier, later = lines.at(first * pitch), lines.at(second * pitch + shift * self.gap)
                for slot in loop(0, self.staged - shift * self.gap, vector.total):
                    line.store(
                        slot, reducer.combine(earlier.load(slot, vector), later.load(slot, vector), False)
                    )

    def _read(self, line: Table, tap: Value, twin_tap: Value, row: Value, has_row: Value) -> None:
        (level, has_level), (twin, has_twin) = self.level_of(tap), self.level_of(twin_tap)
        level, has_both = where(has_level, level, twin), (tap != twin_tap) & has_level & has_twin

        def state_of(read: Read) -> State:
            state = Variable(read(level, row))
            if isinstance(self.job.axes[0].axis.kernel, Value):  # Otherwise there is one level.
                with when(has_both):
                    state.value = self.reducer.combine(state.value, read(twin, row), ordered=False)
            return state.value

        for real in both(has_row & (has_level | has_twin)):
            if real:
                self.fill(line, self.single, state_of)
            else:
                for slot in loop(0, self.staged, self.single.total):
                    line.store(slot, self.reducer.identity(self.single))

    def finish(self, row: Value, top: Value) -> None:
        reducer, tiling = self.reducer, self.tiling
        for chord in loop(0, tiling.count):
            down, line, first = self._entry(tiling.chords, chord)
            start = self.row_start(top, down)
            self.starts.store(chord, start + line * self.ring.pitch + first * self.gap)
        for slot, load in self.targets():
            total = Variable(reducer.identity(self.vector))
            for chord in loop(0, tiling.count):
                state = load(self.held.at(self.starts.load(chord)))
                if tiling.weights is None:
                    total.value = reducer.combine(total.value, state, ordered=False)
                else:
                    total.value = reducer.add_weighted(
                        total.value, state, Buffer(tiling.weights, reducer.lane).load(chord)
                    )
            self.write(self.level, row, slot, total.value)


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    tensors = Tensors(tiling.ring.job, worker.tensors, tiling.ring.vector.lanes)
    for task in loop(worker.first, worker.end):
        tile = _Tile(tiling, tensors, worker.scratch, task)
        tile.walk(tile.take, tile.finish)
    return tensors.saw_nan
