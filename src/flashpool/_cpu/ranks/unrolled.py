"""Small windows, by a selection network that is compiled in, with a window in each lane.

A task walks down a band of rows. It turns each row of the input into keys once, padding included, and keeps
the last few in a ring. Windows that lie above each other share a network, which sorts what each row gives
them only once. For 3 by 3 windows:

    a row       a b c d e f      three loads    a b c d      sorted in each lane    least
                                                b c d e                             middle
                                                c d e f                             greatest

Three such lines, from three rows, are merged only as far as the median needs. A larger box keeps its sorted
lines in a second ring, so that each is sorted only once in all. Windows that lack an element take a longer
network that keeps every rank that could be wanted, from which each lane picks by its count.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

from flashpool._core.dtypes import DType
from flashpool._core.geometry import Axis, larger, smaller
from flashpool._cpu.ranks.job import Footprint, RankJob
from flashpool._cpu.ranks.keys import Keys
from flashpool._cpu.ranks.networks import in_order
from flashpool._cpu.ranks.results import Found, Results, Streak
from flashpool._cpu.ranks.rings import Selector, Tiling, network_of, span, tiling_of
from flashpool._cpu.ranks.rings import estimate as estimate
from flashpool._cpu.reducers import State
from flashpool._cpu.shared.axes import Span
from flashpool._jit.control import Variable, both, loop, unravel, when
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import Buffer, Flag, Part, Table
from flashpool._jit.shuffles import concatenate, pick
from flashpool._jit.values import SCALAR, Operand, Value, Width, intrinsic, typed, where


def launch(work: RankJob, footprint: Footprint, isa: InstructionSet, windows: Sequence[int]) -> Launch | None:
    if (tiling := tiling_of(work, footprint, isa)) is None:
        return None
    job = tiling.work.job
    tasks = job.images * job.geometry[0].outputs * tiling.rows.number * tiling.columns.number
    return Launch(kernel, tiling, work.tensors, tasks, job.work * work.taps // 4, tiling.scratch)


def _are_whole(axis: Axis, first: Operand, last: Operand) -> Operand:
    return (axis.start(first) >= 0) & (axis.start(last) + axis.extent <= axis.size)


class _Lines:
    """Writes the code that reads the rings for one vector of columns. Lines are the input's rows."""

    def __init__(self, tiling: Tiling, keys: Keys, ring: Table, sorted_ring: Buffer) -> None:
        self.tiling, self.keys, self._ring, self._sorted_ring = tiling, keys, ring, sorted_ring
        self.depth, self.height, self.width = tiling.work.job.geometry

    def turn(self, line: Value) -> Value:
        return (line + self.height.before) % self.tiling.lines

    def level(self, line: Value, level: Operand) -> Table:
        pitch = self.tiling.phases * self.tiling.pitch
        return self._ring.at((self.turn(line) * self.depth.kernel + level) * pitch)

    def tap(self, level: Table, column: int) -> State:
        tiling = self.tiling
        shift, phase = divmod(column * self.width.dilation, tiling.phases)
        offset = (phase and phase * tiling.pitch) + (shift and shift * tiling.work.job.channels)
        return level.load(offset, tiling.vector)

    def count(self, states: Sequence[State]) -> Operand:
        return sum(self.keys.present(state).to(self.tiling.work.key) for state in states)

    def sorted(self, line: Value) -> Buffer:
        return self._sorted_ring.at(self.turn(line) * self.tiling.sorted_line)

    def sort(self, line: Value) -> None:
        levels = [self.level(line, level) for level in range(self.depth.kernel)]
        states = [self.tap(level, column) for level in levels for column in range(self.width.kernel)]
        counts, memory = [self.count(states)] if self.tiling.work.may_lack else [], self.sorted(line)
        for rank, key in enumerate([*in_order([state[0] for state in states]), *counts]):
            memory.store(rank * key.lanes, key)


class _Windows:
    """Writes the code for some vectors of windows above each other, of which the first starts at `top`."""

    def __init__(self, lines: _Lines, top: Value) -> None:
        self.lines, self.top, self.keys, self.tiling = lines, top, lines.keys, lines.tiling
        self.work, self.shape = self.tiling.work, self.tiling.shape
        # Each is written once, before any branch.
        self._level = functools.cache(lambda line, level: lines.level(top + line, level))
        self._sorted = functools.cache(lambda line: lines.sorted(top + line))
        self._element = functools.cache(self._read)
        self._count_of = functools.cache(lambda numbers: lines.count(list(map(self._element, numbers))))

    def _ranked(self, line: int, rank: int) -> Value:
        return self._sorted(line).load(rank * self.tiling.vector.lanes, self.tiling.vector)

    def _read(self, number: int) -> State:
        line, rest = divmod(number, self.shape.line)
        if self.shape.presorted:
            return (self._ranked(line, rest),)
        level, column = divmod(rest, self.lines.width.kernel)
        return self.lines.tap(self._level(line, level), column)

    def _by_line(self, window: int) -> list[tuple[int, tuple[int, ...]]]:
        """Each of a window's lines, with its elements."""
        numbers = sorted(element + self.shape.corner(window) for element in self.shape.elements)
        return [(line, tuple(own)) for line, own in itertools.groupby(numbers, self.shape.line.__rfloordiv__)]

    def _count(self, window: int) -> Operand:
        return sum(
            self._ranked(line, self.shape.line) if self.shape.presorted else self._count_of(numbers)
            for line, numbers in self._by_line(window)
        )

    def _has_nan(self, window: int) -> Value:
        lowest = (numbers[:1] if self.shape.presorted else numbers for _, numbers in self._by_line(window))
        keys = (self._read(number)[0] for number in itertools.chain(*lowest))
        return functools.reduce(functools.partial(intrinsic, "smin"), keys) == self.keys.nan

    def _taps(self, window: int) -> Iterator[tuple[Operand, State]]:
        """Loops over the number and the state of each tap, from the last."""
        (depth, height, width), shape = self.work.job.geometry, self.shape
        for level in reversed(range(depth.kernel)):
            for row in (loop if shape.presorted else range)(height.kernel - 1, -1, -1):
                line = row * height.dilation
                taps = self.lines.level(self.top + window * shape.stride + line, level)
                for column in reversed(range(width.kernel)):
                    if shape.presorted or line * shape.line + level * width.kernel + column in shape.elements:
                        yield (
                            (level * height.kernel + row) * width.kernel + column,
                            self.lines.tap(taps, column),
                        )

    def _winner(self, window: int, key: Value, is_whole: bool) -> Value:
        """The first tap that holds a key."""
        tap = Variable(typed(0, key.dtype, key.width))
        for number, state in self._taps(window):
            matches = self.keys.matches(state[:1] if is_whole else state, key)
            tap.value = where(matches, typed(number, key.dtype), tap.value)
        return tap.value.to(DType.uint8)

    def _chosen(self, selector: Selector, ranked: Sequence[Value], count: Value | None) -> list[Value]:
        if self.work.is_mode:
            streak = Streak.start(ranked[0], typed(0, ranked[0].dtype, ranked[0].width))
            for rank, key in enumerate(ranked):
                streak = streak.after(key, count is None or count > rank)
            return [streak.mode]
        if selector.thresholds is None:
            return list(ranked)
        keys = []
        for thresholds in selector.thresholds:
            key = ranked[0]
            for threshold, higher in zip(thresholds, ranked[1:], strict=True):
                key = where(count >= threshold, higher, key)  # type: ignore[operator]
            keys.append(key)
        return keys

    def find(self, selector: Selector, saw_nan: Value) -> list[Found]:
        work, keys, is_whole = self.work, self.keys, selector.thresholds is None
        ranks = network_of(self.shape, selector.stacked, selector.ranks).run(
            lambda number: self._element(number)[0]
        )
        counts = [None if is_whole else self._count(window) for window in range(selector.stacked)]
        chosen = [Variable(tuple(self._chosen(selector, *pair))) for pair in zip(ranks, counts, strict=True)]
        if work.spreads_nan:
            with when(saw_nan, rarely=True):
                for window, variable in enumerate(chosen):
                    has_nan = self._has_nan(window)
                    variable.value = tuple(where(has_nan, keys.nan, key) for key in variable.value)
        found = []
        for window, (variable, count) in enumerate(zip(chosen, counts, strict=True)):
            lower, *higher = variable.value
            tap = work.entry and self._winner(window, lower, is_whole)
            found.append(Found(lower, higher[0] if higher else None, count, tap))
        return found


class _Band:
    """Writes the code for one task."""

    def __init__(self, tiling: Tiling, worker: Worker, task: Value) -> None:
        self.tiling, self.work, self.job = tiling, tiling.work, tiling.work.job
        self.keys, self.results = Keys(self.work, worker.tensors), Results(self.work, worker.tensors)
        self.depth, self.height, self.width = self.job.geometry
        self._sorted_ring, *self._ring = (Buffer(pointer, self.work.key) for pointer in worker.scratch)
        self.image, self.level, band, run = unravel(
            task, self.depth.outputs, tiling.rows.number, tiling.columns.number
        )
        self.rows, self.columns = tiling.rows.bounds(band), tiling.columns.bounds(run)

    def _lines(self, offset: Operand = 0, kept: Operand = 0) -> _Lines:
        return _Lines(self.tiling, self.keys, Table(self._ring).at(offset), self._sorted_ring.at(kept))

    def _stage(self, line: Value, level: Operand, saw_nan: Flag) -> None:
        tiling, rings = self.tiling, self._lines().level(line, level).buffers
        loaded = Width(tiling.vector.lanes, tiling.phases)

        def store(number: Operand, state: State) -> None:
            for ring, member in zip(rings, state, strict=True):
                joined, is_one = concatenate(member.registers), member.width == SCALAR
                for first in range(1 if is_one else tiling.phases):
                    place, phase = unravel(typed(number + first), tiling.phases)
                    picked = member if is_one else pick(joined, range(first, loaded.total, tiling.phases))
                    ring.store(phase * tiling.pitch + place, picked)

        (first, end), position = self.columns, self.depth.start(self.level) + level * self.depth.dilation
        columns = Span(self.width.start(first), span(self.width, end - first))
        self.keys.stage(self.image, position, line, columns, None, loaded, store, saw_nan, tiling.lines)

    def _write(self, row: Value, offset: Value, count: Value, found: list[Found]) -> None:
        """A window below the band goes to its last row, where the right one then overwrites it."""
        job, vector = self.job, self.tiling.vector
        values = [self.results.of(each, each.tap) for each in found]
        for later in range(self.tiling.stacked, self.tiling.stacked + len(found)):
            self.results.prefetch(
                job.target_offset(self.image, self.level, row + later, 0) + offset, vector.lanes
            )
        for full in both(count >= vector.lanes):
            part = None if full else Part(vector, count)
            for below, each in reversed(list(enumerate(values))):
                start = job.target_offset(self.image, self.level, smaller(row + below, self.rows[1] - 1), 0)
                self.results.write(start + offset, each, part)

    def _vectors(self) -> Iterator[tuple[_Lines, Value, Value, Operand]]:
        """Loops over a row's vectors: the lines, the offset, the results left, and if none is padded."""
        tiling, channels, lanes = self.tiling, self.job.channels, self.tiling.vector.lanes
        kept = Variable(0)
        for column in loop(*self.columns, tiling.adjoining):
            length = smaller(self.columns[1] - column, tiling.adjoining) * channels
            start = (column - self.columns[0]) * (self.width.stride // tiling.phases) * channels
            for step in loop(0, length, lanes):
                ends = (column + at // channels for at in (step, smaller(step + lanes, length) - 1))
                lines, offset = self._lines(start + step, kept.value), column * channels + step
                yield lines, offset, length - step, _are_whole(self.width, *ends)
                kept.value += tiling.kept

    def _cross(self, row: Value, end: Value, fresh: Span, saw_nan: Value) -> None:
        """The windows of the rows from `row` up to `end`, for which the `fresh` lines have been staged."""
        tiling, height = self.tiling, self.height
        rows_are_whole = _are_whole(height, row, end - 1) & _are_whole(self.depth, self.level, self.level)
        rows_are_whole = rows_are_whole & ~saw_nan if self.work.skip_nan else rows_are_whole
        unsorted = where(tiling.kept != 0, fresh.first, height.start(row))
        for lines, offset, count, columns_are_whole in self._vectors():
            for line in loop(unsorted, fresh.first + fresh.length) if tiling.shape.presorted else ():
                lines.sort(line)
            are_whole = tiling.lacking is None or rows_are_whole & columns_are_whole
            for is_whole in both(tiling.whole is not None and are_whole):
                selector = tiling.whole if is_whole else tiling.lacking
                assert selector is not None
                for top in [row] if selector.stacked == tiling.stacked else loop(row, end, selector.stacked):
                    self._write(
                        top, offset, count, _Windows(lines, height.start(top)).find(selector, saw_nan)
                    )

    def walk(self) -> None:
        height, stacked = self.height, self.tiling.stacked
        staged, clean_from = Variable(height.start(self.rows[0])), Variable(height.start(self.rows[0]))
        for row in loop(*self.rows, stacked):
            end = smaller(row + stacked, self.rows[1])
            top, bottom = height.start(row), height.start(end - 1) + height.extent
            saw_nan = Flag(self.tiling.vector.lanes, self.work.key)
            fresh = larger(staged.value, top)
            for line in loop(fresh, bottom):
                for level in loop(0, self.depth.kernel):
                    self._stage(line, level, saw_nan)
            staged.value = bottom
            with when(saw_nan.raised):
                clean_from.value = bottom
            self._cross(row, end, Span(fresh, bottom - fresh), top < clean_from.value)


def kernel(tiling: Tiling, worker: Worker) -> None:
    for task in loop(worker.first, worker.end):
        _Band(tiling, worker, task).walk()
