"""Small windows, by a selection network that is compiled in, with a window in each lane.

A task walks down a band of rows. It turns each row of the input into keys once, padding included, and keeps
the last few in a ring. Windows that lie above each other share a network, which sorts what each row gives
them only once. For 3 by 3 windows:

    a row       a b c d e f      three loads    a b c d      sorted in each lane    least
                                                b c d e                             middle
                                                c d e f                             greatest

Three such lines, from three rows, are merged only as far as the median needs. Windows that lack an element
take a longer network that keeps every rank that could be wanted, from which each lane picks by its count.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import Axis, ceil_divide, larger, smaller
from flashpool._core.replay import pinned
from flashpool._cpu.ranks.boxes import ROW_STEPS
from flashpool._cpu.ranks.job import DECLINED, Estimate, Footprint, RankJob, comparing, finishing
from flashpool._cpu.ranks.keys import Keys
from flashpool._cpu.ranks.networks import Network, network
from flashpool._cpu.ranks.results import Found, Results, Streak
from flashpool._cpu.reducers import State
from flashpool._cpu.shared.axes import Span
from flashpool._cpu.shared.passes import SCRATCH_LIMIT
from flashpool._cpu.shared.prices import Prices
from flashpool._cpu.shared.walks import Blocks, lanes_for, round_up
from flashpool._jit.control import Variable, both, loop, unravel, when
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Launch, Worker
from flashpool._jit.memory import Buffer, Flag, Part, Table
from flashpool._jit.shuffles import concatenate, pick
from flashpool._jit.values import SCALAR, Operand, Value, Width, intrinsic, typed, where

MOST_TAPS = 121
"""A longer network would take over a second to compile."""
MOST_TAPS_OF_A_FOOTPRINT = 32
"""A larger footprint gains too little here to be worth a compile of its own."""
UNROLLED_TAPS = 25
MOST_OPERATIONS = 4000
"""Windows share a network only while it stays this short, since its length sets the time of the compile."""
LONGEST_STRIDE = 8
RING_BYTES = 20 * 1024
TASK_BYTES = 64 * 1024


class Shape(NamedTuple):
    """A window as its network sees it. Elements are numbered by the input's row, then by level and column."""

    elements: tuple[int, ...]
    line: int  # the numbers that one row takes up
    stride: int  # in rows

    @staticmethod
    def of(footprint: Footprint, height: Axis) -> "Shape":
        depth, _, width = pinned(footprint.kernel)
        elements = footprint.offsets([width, height.dilation * depth * width, 1])
        return Shape(tuple(map(Fixed, elements)), Fixed(depth * width), Fixed(height.stride))

    def corner(self, window: int) -> int:
        return window * self.stride * self.line


@functools.lru_cache(64)
def _network(shape: Shape, stacked: int, ranks: range) -> Network:
    return network(shape.elements, list(map(shape.corner, range(stacked))), ranks)


class Selector(NamedTuple):
    """A network, and what to take from it. It is all compiled in."""

    stacked: int  # the windows above each other that share it
    ranks: range
    # For the lower rank and any higher one: the least count that reaches each of `ranks` after the first.
    thresholds: tuple[tuple[int, ...], ...] | None = None  # None if the windows are whole

    @staticmethod
    def of(work: RankJob, shape: Shape, is_whole: bool, most: int) -> "Selector":
        """With the number of windows to a network that costs each of them least."""
        ranks = work.wanted_ranks(is_whole)
        sizes = {count: _network(shape, count, ranks).operations for count in (1, 2, 4) if count <= most}
        fitting = [count for count, size in sizes.items() if size <= MOST_OPERATIONS]
        stacked = Fixed(min(fitting, key=lambda count: sizes[count] / count, default=1))
        if is_whole:
            return Selector(stacked, ranks)
        wanted = [work.ranks_of(count) for count in range(1, work.taps + 1)]
        thresholds = tuple(
            tuple(Fixed(1 + sum(each[end] < rank for each in wanted)) for rank in ranks[1:])
            for end in (() if work.is_mode else (0, -1)[: 1 + work.interpolates])
        )
        return Selector(stacked, ranks, thresholds)


class Tiling(NamedTuple):
    """With one channel, a row of the ring holds the columns of each phase of the stride apart."""

    work: RankJob
    shape: Shape
    whole: Selector | None
    lacking: Selector | None
    stacked: int  # of the first of these
    rows: Blocks
    columns: Blocks
    adjoining: Operand  # how many columns of windows have their taps side by side, to share a vector
    phases: int
    pitch: Operand  # of one phase
    vector: Width

    @property
    def ring_bytes(self) -> Operand:
        depth, height, _ = self.work.job.geometry
        return _span(height, self.stacked) * depth.kernel * self.phases * self.pitch * self.work.key.itemsize


def _span(axis: Axis, windows: Operand) -> Operand:
    """The distance that some neighbouring windows cover."""
    return (windows - 1) * axis.stride + axis.extent


def _tiling(work: RankJob, footprint: Footprint, isa: InstructionSet) -> Tiling:
    job = work.job.with_images_as_rows()
    _, height, width = job.geometry
    work, shape = work._replace(job=job.fixing("kernel", "stride", "dilation")), Shape.of(footprint, height)
    phases = width.stride if job.channels == 1 else 1
    adjoins = phases == width.stride
    lanes = lanes_for(job.channels * (width.outputs if adjoins else 1), isa.lanes(work.key))
    selector = Selector.of(work, shape, not work.masked, smaller(height.outputs, 2 if work.masked else 4))
    whole, lacking, stacked = None if work.masked else selector, None, selector.stacked
    if work.may_lack:
        lacking = selector if work.masked else Selector.of(work, shape, False, min(stacked, 2))
    pixel_bytes = (
        _span(height, stacked) * footprint.kernel[0] * job.channels * work.key.itemsize * work.members
    )
    # A run of columns reads again those that it shares with the run before, so it is several times as long.
    fitting = larger(RING_BYTES // pixel_bytes, 4 * width.extent) // width.stride
    columns = Blocks.of(width.outputs, fitting, lanes // math.gcd(lanes, job.channels) if adjoins else 1)
    pitch = round_up(ceil_divide(_span(width, columns.size) * job.channels, phases), lanes) + 2 * lanes
    band = larger(TASK_BYTES // (columns.size * job.channels * work.key.itemsize), 8 * height.extent)
    cuts = Blocks.of(height.outputs, band, stacked), columns, columns.size if adjoins else Fixed(1)
    return Tiling(work, shape, whole, lacking, stacked, *cuts, Fixed(phases), pitch, Width(lanes))


def estimate(work: RankJob, footprint: Footprint, isa: InstructionSet, prices: Prices) -> Estimate:
    """It declines windows that lie so far apart that few of the keys would be used."""
    too_large = work.taps > (MOST_TAPS if footprint.flags is None else MOST_TAPS_OF_A_FOOTPRINT)
    too_large |= work.entry not in (None, DType.uint8) or work.job.position is not DType.int32
    if work.job.small or too_large or work.job.geometry[2].stride > LONGEST_STRIDE:
        return DECLINED
    tiling = _tiling(work, footprint, isa)
    if tiling.ring_bytes * work.members > SCRATCH_LIMIT:
        return DECLINED
    job, lanes = tiling.work.job, tiling.vector.lanes
    depth, height, width = job.geometry
    compare = comparing(work.key, isa, prices)

    def cost(selector: Selector | None) -> float:
        """The longer a network is, the more of its values spill from the registers."""
        if selector is None:
            return 0
        operations = _network(tiling.shape, selector.stacked, selector.ranks).operations / selector.stacked
        picking = len(selector.ranks) * (5 if work.is_mode else 2) + 2 * work.taps * (work.entry is not None)
        counting = 2 * work.taps / selector.stacked * (selector is tiling.lacking)
        spills = operations * min(work.taps / isa.registers / 10, 0.5) + work.taps / selector.stacked
        return float(operations * compare + (picking + counting) * prices.operation + spills * prices.scratch)

    lacking = work.lacking([1, tiling.stacked, min(ceil_divide(lanes, job.channels), tiling.adjoining)])
    vector = lacking * cost(tiling.lacking) + (1 - lacking) * cost(tiling.whole)
    vectors = ceil_divide(width.outputs, tiling.adjoining) * ceil_divide(
        tiling.adjoining * job.channels, lanes
    )
    staged = width.size * job.channels / lanes * (1 + work.masked) * (prices.load + 2 * prices.scratch)
    staged += (ROW_STEPS * tiling.columns.number + 4 * (width.before + width.after)) * prices.lane
    staging = depth.kernel * height.stride * staged
    return Estimate(job.lines * (vectors * (vector + finishing(work, lanes, isa, prices)) + staging))


def launch(work: RankJob, footprint: Footprint, isa: InstructionSet, windows: Sequence[int]) -> Launch:
    tiling = _tiling(work, footprint, isa)
    job = tiling.work.job
    tasks = job.images * job.geometry[0].outputs * tiling.rows.number * tiling.columns.number
    return Launch(
        kernel, tiling, work.tensors, tasks, job.work * work.taps // 4, (tiling.ring_bytes,) * work.members
    )


def _are_whole(axis: Axis, first: Operand, last: Operand) -> Operand:
    return (axis.start(first) >= 0) & (axis.start(last) + axis.extent <= axis.size)


class _Windows:
    """Writes the code for some vectors of windows above each other.

    `locate` finds a line below their top in the ring, for one of the window's levels.
    """

    def __init__(self, tiling: Tiling, keys: Keys, locate: Callable[[Operand, int], Table]) -> None:
        self.tiling, self.work, self.shape, self.keys = tiling, tiling.work, tiling.shape, keys
        self._locate, self._located = locate, functools.cache(locate)
        self._element, self._count_row = functools.cache(self._read), functools.cache(self._present)

    def _tap(self, line: Table, column: int) -> State:
        job, tiling = self.work.job, self.tiling
        shift, phase = divmod(column * job.geometry[2].dilation, tiling.phases)
        offset = (phase and phase * tiling.pitch) + (shift and shift * job.channels)
        return line.load(offset, tiling.vector)

    def _read(self, number: int) -> State:
        """An element of the network."""
        line, rest = divmod(number, self.shape.line)
        level, column = divmod(rest, self.work.job.geometry[2].kernel)
        return self._tap(self._located(line, level), column)

    def _count(self, window: int) -> Value:
        """Row by row, so that the rows that windows share are counted once."""
        numbers = sorted(element + self.shape.corner(window) for element in self.shape.elements)
        rows = itertools.groupby(numbers, lambda number: number // self.shape.line)
        return sum(self._count_row(tuple(row)) for _, row in rows)  # type: ignore[no-any-return]

    def _present(self, numbers: Sequence[int]) -> Operand:
        return sum(self.keys.present(self._element(number)).to(self.work.key) for number in numbers)

    def _taps(self, window: int) -> Iterator[tuple[Operand, State]]:
        """Loops over the number and the state of each tap, from the last.

        Unrolled, a long search would double the compile's time.
        """
        (depth, height, width), shape = self.work.job.geometry, self.shape
        taps = len(shape.elements)
        loops = taps == shape.line * height.kernel and taps > UNROLLED_TAPS
        for level in reversed(range(depth.kernel)):
            for row in (loop if loops else range)(height.kernel - 1, -1, -1):
                line = self._locate(window * shape.stride + row * height.dilation, level)
                for column in reversed(range(width.kernel)):
                    if (
                        loops
                        or row * height.dilation * shape.line + level * width.kernel + column
                        in shape.elements
                    ):
                        yield (level * height.kernel + row) * width.kernel + column, self._tap(line, column)

    def _winner(self, window: int, key: Value, is_whole: bool) -> Value:
        """The first tap that holds a key."""
        tap = Variable(typed(0, key.dtype, key.width))
        for number, state in self._taps(window):
            matches = self.keys.matches(state[:1] if is_whole else state, key)
            tap.value = where(matches, typed(number, key.dtype), tap.value)
        return tap.value.to(DType.uint8)  # type: ignore[no-any-return]

    def _has_nan(self, window: int) -> Value:
        lowest = Variable(typed(self.keys.absent, self.work.key, self.tiling.vector))
        for _, (key, *_) in self._taps(window):
            lowest.value = intrinsic("smin", lowest.value, key)
        return lowest.value == self.keys.nan  # type: ignore[no-any-return]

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
        ranks = _network(self.shape, selector.stacked, selector.ranks).run(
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
        self.ring = [Buffer(pointer, self.work.key) for pointer in worker.scratch]
        self.image, self.level, band, run = unravel(
            task, self.depth.outputs, tiling.rows.number, tiling.columns.number
        )
        self.rows, self.columns = tiling.rows.bounds(band), tiling.columns.bounds(run)

    def _slot(self, row: Value, level: Operand) -> Value:
        """Where the ring keeps a row of the input, for one of the window's levels."""
        turn = (row + self.height.before) % _span(self.height, self.tiling.stacked)
        return (turn * self.depth.kernel + level) * (self.tiling.phases * self.tiling.pitch)

    def _stage(self, row: Value, level: Operand, saw_nan: Flag) -> None:
        tiling, slot = self.tiling, self._slot(row, level)
        loaded = Width(tiling.vector.lanes, tiling.phases)

        def store(number: Operand, state: State) -> None:
            for ring, member in zip(self.ring, state, strict=True):
                joined = concatenate(member.registers)
                for first in range(1 if member.width == SCALAR else tiling.phases):
                    place, phase = unravel(typed(number + first), tiling.phases)
                    picked = (
                        member
                        if member.width == SCALAR
                        else pick(joined, range(first, loaded.total, tiling.phases))
                    )
                    ring.store(slot + phase * tiling.pitch + place, picked)

        position = self.depth.start(self.level) + level * self.depth.dilation
        columns = Span(
            self.width.start(self.columns[0]), _span(self.width, self.columns[1] - self.columns[0])
        )
        ahead = _span(self.height, tiling.stacked)
        self.keys.stage(self.image, position, row, columns, None, loaded, store, saw_nan, ahead)

    def _line(self, row: Value, offset: Value, line: Operand, level: int) -> Table:
        """Where the ring has the taps of a vector of windows, in a `line` below their top."""
        return Table(self.ring).at(self._slot(self.height.start(row) + line, level) + offset)

    def _write(self, row: Value, offset: Value, count: Value, found: list[Found]) -> None:
        """A window below the band goes to its last row, where the right one then overwrites it."""
        job, vector = self.job, self.tiling.vector
        values = [self.results.of(each, each.tap) for each in found]
        for full in both(count >= vector.lanes):
            part = None if full else Part(vector, count)
            for below, each in reversed(list(enumerate(values))):
                start = job.target_offset(self.image, self.level, smaller(row + below, self.rows[1] - 1), 0)
                self.results.write(start + offset, each, part)

    def _cross(self, row: Value, end: Value, saw_nan: Value) -> None:
        """The windows of the rows from `row` up to `end`."""
        tiling, channels, lanes = self.tiling, self.job.channels, self.tiling.vector.lanes
        rows_are_whole = _are_whole(self.height, row, end - 1) & _are_whole(
            self.depth, self.level, self.level
        )
        rows_are_whole = rows_are_whole & ~saw_nan if self.work.skip_nan else rows_are_whole
        for column in loop(*self.columns, tiling.adjoining):
            length = smaller(self.columns[1] - column, tiling.adjoining) * channels
            start = (column - self.columns[0]) * (self.width.stride // tiling.phases) * channels
            for step in loop(0, length, lanes):
                ends = step, smaller(step + lanes, length) - 1
                are_whole = rows_are_whole & _are_whole(self.width, *(column + at // channels for at in ends))
                for is_whole in both(tiling.whole is not None and (tiling.lacking is None or are_whole)):
                    selector = tiling.whole if is_whole else tiling.lacking
                    assert selector is not None
                    for top in (
                        [row] if selector.stacked == tiling.stacked else loop(row, end, selector.stacked)
                    ):
                        windows = _Windows(
                            tiling, self.keys, functools.partial(self._line, top, start + step)
                        )
                        self._write(
                            top, column * channels + step, length - step, windows.find(selector, saw_nan)
                        )

    def walk(self) -> None:
        height, stacked = self.height, self.tiling.stacked
        staged, clean_from = Variable(height.start(self.rows[0])), Variable(height.start(self.rows[0]))
        for row in loop(*self.rows, stacked):
            end = smaller(row + stacked, self.rows[1])
            top, bottom = height.start(row), height.start(end - 1) + height.extent
            saw_nan = Flag(self.tiling.vector.lanes, self.work.key)
            for line in loop(larger(staged.value, top), bottom):
                for level in loop(0, self.depth.kernel):
                    self._stage(line, level, saw_nan)
            staged.value = bottom
            with when(saw_nan.raised):
                clean_from.value = bottom
            self._cross(row, end, top < clean_from.value)


def kernel(tiling: Tiling, worker: Worker) -> None:
    for task in loop(worker.first, worker.end):
        _Band(tiling, worker, task).walk()
