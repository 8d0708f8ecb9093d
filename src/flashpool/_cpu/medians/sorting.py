"""Small windows, by a selection network with a window in each lane.

A task walks down a band of rows. It turns each row of the input into keys once, padding included, and keeps
the last few in a ring. A line of the network is what one row gives a window, so windows that lie above each
other share their sorted lines. For 3 by 3 windows:

    a row       a b c d e f      three loads    a b c d      sorted in each lane    least
                                                b c d e                             middle
                                                c d e f                             greatest

Three such lines, from three rows, are merged only as far as the median needs. Windows that lack an element,
or may hold NaN, take a longer network that sorts their whole lower half, from which each lane picks the rank
that suits its count.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import Axis, ceil_divide, larger, smaller
from flashpool._cpu.medians.keys import Keys, Median
from flashpool._cpu.medians.networks import Network, network
from flashpool._cpu.reducers import State
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.passes import SCRATCH_LIMIT
from flashpool._cpu.shared.walks import Blocks, lanes_for, round_up
from flashpool._jit.control import Variable, both, loop, unravel, when
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Launch, Worker
from flashpool._jit.memory import Buffer, Flag, Part
from flashpool._jit.shuffles import concatenate, pick
from flashpool._jit.values import Operand, Value, Width, intrinsic, lane_numbers, typed, where

MOST_TAPS = 81
"""A longer network would take over a second to compile."""
UNROLLED_TAPS = 25
MOST_OPERATIONS = 4000
"""Windows share a network only while it stays this short, since its length sets the time of the compile."""
LONGEST_STRIDE = 8
RING_BYTES = 20 * 1024
TASK_BYTES = 64 * 1024


class Tiling(NamedTuple):
    """With one channel, a row of the ring holds the columns of each phase of the stride apart."""

    median: Median
    rows: Blocks
    columns: Blocks
    adjoining: Operand  # how many columns of windows have their taps side by side, to share a vector
    phases: int
    pitch: Operand  # of one phase
    vector: Width
    stacked: int  # the windows above each other that share a network, if they are whole
    stacked_counting: int  # and if they are not


def _network(job: Job, stacked: int, counting: bool) -> Network:
    depth, height, width = job.geometry
    tops = range(0, stacked * height.stride, height.stride)
    windows = tuple(range(top, top + height.extent, height.dilation) for top in tops)
    middle = (depth.kernel * height.kernel * width.kernel - 1) // 2
    return network(windows, depth.kernel * width.kernel, range(0 if counting else middle, middle + 1))


def _stacked(job: Job, counting: bool) -> int:
    """The number of windows to a network that costs each of them least."""
    sizes = {count: _network(job, count, counting).operations for count in (1, 2, 4)}
    limit = min(job.axes[1].targets, 2 if counting else 4)
    fitting = [count for count, size in sizes.items() if count <= limit and size <= MOST_OPERATIONS]
    return Fixed(min(fitting, key=lambda count: sizes[count] / count, default=1))


def _span(axis: Axis, windows: Operand) -> Operand:
    """The distance that some neighbouring windows cover."""
    return (windows - 1) * axis.stride + axis.extent


def launch(median: Median, isa: InstructionSet) -> Launch | None:
    """None if the windows are too large, or lie so far apart that few of the keys would be used."""
    job = median.job.with_images_as_rows()
    depth, height, width = job.geometry
    taps = math.prod(axis.kernel for axis in job.geometry)
    if taps > MOST_TAPS or job.position is not DType.int32 or width.stride > LONGEST_STRIDE:
        return None
    job = job.fixing("kernel", "stride", "dilation")
    phases = width.stride if job.channels == 1 else 1
    adjoins = phases == width.stride
    row = job.channels * (width.outputs if adjoins else 1)
    if row < 3:
        return None
    lanes = lanes_for(row, isa.lanes(median.key))
    stacked = _stacked(job, counting=median.masked)
    pixel_bytes = _span(height, stacked) * depth.kernel * job.channels * median.key.itemsize * median.members
    # A run of columns reads again those that it shares with the run before, so it is several times as long.
    fitting = max(RING_BYTES // pixel_bytes, 4 * width.extent) // width.stride
    columns = Blocks.of(width.outputs, fitting, lanes // math.gcd(lanes, job.channels) if adjoins else 1)
    pitch = round_up(ceil_divide(_span(width, columns.size) * job.channels, phases), lanes) + lanes
    ring = pixel_bytes // job.channels // median.members * phases * pitch
    if ring * median.members > SCRATCH_LIMIT:
        return None
    band = max(TASK_BYTES // (columns.size * job.channels * median.key.itemsize), 8 * height.extent)
    rows = Blocks.of(height.outputs, band, stacked)
    tiling = Tiling(
        median._replace(job=job),
        rows,
        columns,
        columns.size if adjoins else Fixed(1),
        Fixed(phases),
        pitch,
        Width(lanes),
        stacked,
        Fixed(min(stacked, _stacked(job, counting=True))),
    )
    tasks = job.images * depth.outputs * rows.number * columns.number
    return Launch(kernel, tiling, median.tensors, tasks, job.work * taps // 4, (ring,) * median.members)


def _are_whole(axis: Axis, first: Operand, last: Operand) -> Operand:
    return (axis.start(first) >= 0) & (axis.start(last) + axis.extent <= axis.size)


class _Band:
    """Writes the code for one task."""

    def __init__(self, tiling: Tiling, keys: Keys, scratch: list[str], task: Value) -> None:
        self.tiling, self.keys, self.median, self.job = tiling, keys, tiling.median, tiling.median.job
        self.depth, self.height, self.width = self.job.geometry
        self.ring = [Buffer(pointer, self.median.key) for pointer in scratch]
        self.image, self.level, band, run = unravel(
            task, self.depth.outputs, tiling.rows.number, tiling.columns.number
        )
        self.rows, self.columns = tiling.rows.bounds(band), tiling.columns.bounds(run)

    def _slot(self, row: Value, level: Operand) -> Value:
        """Where the ring keeps a row of the input, for one of the window's levels."""
        turn = (row + self.height.before) % _span(self.height, self.tiling.stacked)
        return (turn * self.depth.kernel + level) * (self.tiling.phases * self.tiling.pitch)

    def _stage(self, row: Value, level: Operand, saw_nan: Flag) -> None:
        job, tiling, keys, lanes = self.job, self.tiling, self.keys, self.tiling.vector.lanes
        loaded, length = Width(lanes, tiling.phases), self.width.size * job.channels
        position = self.depth.start(self.level) + level * self.depth.dilation
        is_real = row.within(self.height.size) & typed(position).within(self.depth.size)
        start = where(is_real, keys.row(self.image, typed(position), row), 0)
        present, slot = where(is_real, typed(length), 0), self._slot(row, level)
        real, border = where(is_real, typed(self.median.sizes[2] * job.channels), 0), self.median.border
        margin = border.margins[2][0] * job.channels if border else 0
        left = self.width.start(self.columns[0]) * job.channels
        ahead = _span(self.height, tiling.stacked) * length
        for step in loop(
            0, _span(self.width, self.columns[1] - self.columns[0]) * job.channels, loaded.total
        ):
            first = left + step
            keys.source.prefetch(start + first + ahead, loaded.total)
            for inside in both((first - margin).within(larger(real - loaded.total + 1, 0))):
                if border and not inside:
                    state = keys.read_border(start, first, loaded, saw_nan)
                else:
                    state = keys.read(start + first - margin, loaded, inside, saw_nan)
                if not inside:
                    state = keys.keep((lane_numbers(loaded) + first).within(present), state)
                for ring, member in zip(self.ring, state, strict=True):
                    joined = concatenate(member.registers)
                    for phase in range(tiling.phases):
                        picked = pick(joined, range(phase, loaded.total, tiling.phases))
                        ring.store(slot + phase * tiling.pitch + step // tiling.phases, picked)

    def _element(self, row: Value, offset: Value, line: Operand, number: int) -> State:
        """One tap of a vector of windows: the element of this `number` in a `line` below their top."""
        tiling, (level, tap) = self.tiling, divmod(number, self.width.kernel)
        shift, phase = divmod(tap * self.width.dilation, tiling.phases)
        slot = self._slot(self.height.start(row) + line, level)
        start = slot + phase * tiling.pitch + shift * self.job.channels
        return tuple(ring.at(start).load(offset, tiling.vector) for ring in self.ring)

    def _winner(self, element: Callable[..., State], top: int, median: Value, counting: bool) -> Value:
        """The first tap that equals the median. Unrolled, a long search would double the compile's time."""
        depth, height, width = self.job.geometry
        is_short = depth.kernel * height.kernel * width.kernel <= UNROLLED_TAPS
        entry = Variable(typed(0, median.dtype, median.width))
        for level in reversed(range(depth.kernel)):
            for line in (range if is_short else loop)(height.kernel - 1, -1, -1):
                for tap in reversed(range(width.kernel)):
                    state = element(top + line * height.dilation, level * width.kernel + tap)
                    number = typed((level * height.kernel + line) * width.kernel + tap, median.dtype)
                    matches = self.keys.matches(state if counting else state[:1], median)
                    entry.value = where(matches, number, entry.value)
        found: Value = entry.value
        return found

    def _select(self, row: Value, offset: Value, stacked: int, counting: bool) -> list[list[Value]]:
        """The results of `stacked` vectors of windows, whose first taps are at `offset` in their rows."""
        keys, (depth, height, width) = self.keys, self.job.geometry

        read = functools.partial(self._element, row, offset)
        element = functools.cache(read)

        @functools.cache
        def count_in(line: int) -> Value:
            states = (element(line, number) for number in range(depth.kernel * width.kernel))
            return functools.reduce(
                operator.add, (keys.present(state).to(state[0].dtype) for state in states)
            )

        ranks = _network(self.job, stacked, counting).run(
            lambda *place: element(*place)[0], lambda kind, left, right: intrinsic(f"s{kind}", left, right)
        )
        results = []
        for window, (median, *higher) in enumerate(ranks):
            lines = [window * height.stride + tap * height.dilation for tap in range(height.kernel)]
            is_empty: Operand = False
            if counting:
                count = functools.reduce(operator.add, map(count_in, lines))
                is_empty = count == 0
                count = where(median == keys.nan, 1, count) if self.median.spreads_nan else count
                for rank, key in enumerate(higher, 1):
                    median = where(count > 2 * rank, key, median)
            entry = typed(0, median.dtype)
            if self.median.entry is not None:
                entry = self._winner(read, lines[0], median, counting)
            results.append(keys.results(median, entry, is_empty))
        return results

    def _write(self, row: Value, offset: Value, count: Value, results: list[list[Value]]) -> None:
        """A window below the band goes to its last row, where the right one then overwrites it."""
        job, vector = self.job, self.tiling.vector
        for full in both(count >= vector.lanes):
            part = None if full else Part(vector, count)
            for below, result in reversed(list(enumerate(results))):
                start = job.target_offset(self.image, self.level, smaller(row + below, self.rows[1] - 1), 0)
                self.keys.write(start + offset, result, part)

    def _cross(self, row: Value, end: Value, is_plain: Value) -> None:
        """The windows of the rows from `row` up to `end`. If `is_plain`, only the width can cut one short."""
        tiling, channels, lanes = self.tiling, self.job.channels, self.tiling.vector.lanes
        can_be_plain = not self.median.masked
        must_be_plain = not self.median.dtype.is_floating_point and all(axis.whole for axis in self.job.axes)
        for column in loop(*self.columns, tiling.adjoining):
            length = smaller(self.columns[1] - column, tiling.adjoining) * channels
            start = (column - self.columns[0]) * (self.width.stride // tiling.phases) * channels
            for step in loop(0, length, lanes):
                ends = step, smaller(step + lanes, length) - 1
                is_whole = _are_whole(self.width, *(column + number // channels for number in ends))
                for plain in both(can_be_plain and (must_be_plain or is_plain & is_whole)):
                    stacked = tiling.stacked if plain else tiling.stacked_counting
                    for top in [row] if stacked == tiling.stacked else loop(row, end, stacked):
                        results = self._select(top, start + step, stacked, counting=not plain)
                        self._write(top, column * channels + step, length - step, results)

    def walk(self) -> None:
        height, stacked = self.height, self.tiling.stacked
        staged, clean_from = Variable(height.start(self.rows[0])), Variable(0)
        for row in loop(*self.rows, stacked):
            end = smaller(row + stacked, self.rows[1])
            top, bottom = height.start(row), height.start(end - 1) + height.extent
            saw_nan = Flag(self.tiling.vector.lanes, self.median.key)
            for line in loop(larger(staged.value, top), bottom):
                for level in loop(0, self.depth.kernel):
                    self._stage(line, level, saw_nan)
            staged.value = bottom
            with when(saw_nan.raised):
                clean_from.value = bottom
            is_whole = _are_whole(height, row, end - 1) & _are_whole(self.depth, self.level, self.level)
            self._cross(row, end, is_whole & (top >= clean_from.value))


def kernel(tiling: Tiling, worker: Worker) -> None:
    keys = Keys(tiling.median, worker.tensors)
    for task in loop(worker.first, worker.end):
        _Band(tiling, keys, worker.scratch, task).walk()
