"""Any window with channels last. Lanes run along the channels, and a window is reduced whole, in registers.

Each letter here is a pixel, whose channels fill one or more vectors:

    a b c d
    e f g h      gives    a+b+e+f   c+d+g+h

Every lane has the same window, so geometry is scalar arithmetic, and this takes any window in either
direction. Columns that no edge affects work it out only once, and `Reuse` says what else they share.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple, TypeAlias

from flashpool._core.geometry import ceil_divide, larger, smaller
from flashpool._cpu.reducers import Place, State, join
from flashpool._cpu.reducers.extremes import Route
from flashpool._cpu.shared.axes import AxisWindows, Span, Steady
from flashpool._cpu.shared.costs import Rates, mean_taps
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.passes import regions, tables
from flashpool._cpu.shared.pixels import Channels, Pixels
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import (
    BLOCKED_TERMS,
    Blocks,
    chain_of_blocks,
    fold,
    fold_in_blocks,
    positions,
    round_up,
)
from flashpool._jit.control import Variable, both, hopping, loop, stepping, unravel
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Launch, Worker, unfixed
from flashpool._jit.memory import Table
from flashpool._jit.values import Operand, Value, typed, where

UNROLLED_TAPS = 27
ELEMENTS_PER_TASK = 8 * 1024
FEWEST_TASKS, FEWEST_UNCACHED_TASKS = 64, 8
"""With fewer tasks, each takes only some channels. Main memory is up to twice as slow for such slices."""
PREFETCH_BYTES = 8192
FEWEST_COLUMNS = 32
LEVEL_RUN = 4
LONG_ROW = 32
STRETCH_BYTES, SHORTEST_STRETCH, MOST_STRETCHES = 8192, 8, 96
"""A stretch is short so that memory is read in order, but a sum of too many would need float64."""
INDEPENDENT_REGISTERS = 4
"""So many operations must be under way at once, or each would wait for the one before."""

Position: TypeAlias = tuple[Operand, ...]


class Reuse(Enum):
    """What neighbouring targets share, beyond their geometry."""

    NOTHING = "nothing"
    COLUMNS = "columns"  # at a stride of 1, all but one column of their sources
    EVERYTHING = "everything"  # the gradient of a mean is level between the edges of windows


class Tiling(NamedTuple):
    job: Job
    columns: Blocks
    channels: Channels
    steady: Steady
    unrolled: bool
    reuse: Reuse
    ways: int  # for a long row of a window, the taps that are taken in one step. Otherwise 0
    stretch: Operand | None  # the taps of a long window that each group of channels takes in its turn

    @property
    def longest_chain(self) -> int:
        depth, height, width = (windows.longest for windows in self.job.axes)
        if self.stretch is not None:
            return unfixed(self.stretch + depth * height * ceil_divide(width, self.stretch))
        return depth * height + chain_of_blocks(width, self.ways) if self.ways else depth * height * width

    @property
    def ahead(self) -> int:
        return PREFETCH_BYTES // self.job.reducer.dtype.itemsize


def takes(job: Job, isa: InstructionSet) -> bool:
    return True


def _reuse(job: Job, unrolled: bool) -> Reuse:
    width = job.axes[-1]
    if job.small or isinstance(job.reducer, Route) or width.axis.dilation > 1:
        return Reuse.NOTHING
    if job.backward and (not width.slides or width.axis.stride >= LEVEL_RUN):
        return Reuse.EVERYTHING
    return Reuse.COLUMNS if unrolled and width.axis.stride == 1 < width.axis.kernel else Reuse.NOTHING


def launch(job: Job, isa: InstructionSet) -> Launch:
    job = job.with_rows_joined()
    reducer, most = job.reducer, math.prod(windows.most for windows in job.axes)
    unrolled = most <= UNROLLED_TAPS and all(windows.slides for windows in job.axes)
    unrolled &= not (job.small or reducer.is_costly)
    reuse = _reuse(job, unrolled)
    unrolled &= reuse is not Reuse.EVERYTHING
    if unrolled:
        job = job.fixing("kernel", "stride", "dilation")
        job = job._replace(axes=tuple(windows._replace(radix=Fixed(windows.radix)) for windows in job.axes))

    width, rows = job.axes[-1], job.images * job.axes[0].targets * job.axes[1].targets
    pixels = ELEMENTS_PER_TASK // job.channels * width.targets // larger(width.sources, width.targets)
    if job.planar:
        columns = Blocks.of(width.targets, pixels, isa.lanes(reducer.dtype))
    else:
        columns = Blocks.of(
            width.targets, larger(pixels, smaller(FEWEST_COLUMNS, rows * width.targets // FEWEST_TASKS))
        )

    # A long window is read in as few passes as the registers allow, since each pass skips through memory.
    registers = 4 if unrolled else isa.registers // 2 // len(reducer.members)
    if reuse is Reuse.COLUMNS:
        live = (width.axis.kernel + 1) * len(reducer.members)
        registers = max(min(registers, isa.registers * 3 // 4 // live), 1)
    least = ceil_divide(ELEMENTS_PER_TASK, job.longest_window * columns.size)
    split = rows * width.targets < (FEWEST_UNCACHED_TASKS if job.uncached else FEWEST_TASKS)
    channels = Channels.of(job, isa, registers, split, least)

    steady = Steady(*map(Fixed, (0, 0, 1, 0))) if job.small or reuse is Reuse.EVERYTHING else width.steady
    ways, is_long = 0, job.longest_window >= LONG_ROW and not (job.small or job.backward or reducer.is_costly)
    if is_long and width.longest >= LONG_ROW:
        ways = max(INDEPENDENT_REGISTERS // channels.width.registers, 1)
    stretch, totals = None, 0
    if is_long and channels.widest_block > channels.width.total:
        fitting = STRETCH_BYTES // (channels.widest_block * reducer.dtype.itemsize)
        stretch = max(
            smaller(fitting, BLOCKED_TERMS), ceil_divide(width.longest, MOST_STRETCHES), SHORTEST_STRETCH
        )
        if job.uncached and len(reducer.members) == 1 and not reducer.rounds:
            stretch = 1  # Memory is then read wholly in order, and each tap goes to the table of totals.
        totals = round_up(channels.widest_block, channels.width.total)
    tiling = Tiling(job, columns, channels, steady, unrolled, reuse, Fixed(ways), stretch)
    scratch = Pixels.staging_bytes(job, isa, columns.size, channels.widest_block), *regions(reducer, totals)
    return Launch(kernel, tiling, job.tensors, rows * columns.number * channels.blocks, job.work, scratch)


def cost(tiling: Tiling, rates: Rates) -> float:
    job, columns, channels, steady = tiling[:4]
    (depth, height, width), registers = job.axes, channels.width.registers
    outer, along = mean_taps(depth) * mean_taps(height), mean_taps(width)
    element = rates.read + rates.position
    row_bytes = width.sources * job.channels * job.reducer.dtype.itemsize
    element += (
        rates.spill(row_bytes * outer)
        * (1 - 1 / max(depth.overlap * height.overlap, 1))
        / max(width.overlap, 1)
    )
    # Unless its columns stay in registers, the next window reads most of these pixels again.
    rolled, window_bytes = element, outer * along * job.channels * job.reducer.dtype.itemsize
    element += rates.spill(window_bytes) * (1 - 1 / max(width.overlap, 1))
    if job.backward:  # Most of the loads find what the neighbours' loads brought in.
        first_time = 1 / max(math.prod(windows.overlap for windows in job.axes), 1)
        element -= (1 - first_time) * (rates.load - rates.reload)
    places, routes = sum(map(rates.place, job.axes)), isinstance(job.reducer, Route)
    window = outer * rates.folding(along / max(tiling.ways, 1), registers * max(tiling.ways, 1), element)
    window += (job.backward and not routes) * outer * along * rates.place(width)
    inner = max(min(steady.end, width.targets) - steady.first, 0)
    sets, reduced = min(width.targets - inner + columns.number * steady.period, width.targets), width.targets
    if tiling.reuse is Reuse.EVERYTHING:
        sets = reduced = width.plateaus
    elif tiling.unrolled:
        element -= routes * rates.prices.operation  # The tag that a winner must have is a constant.
        usual = registers * (outer * along * (element + rates.combine) - rates.combine)
        if tiling.reuse is Reuse.COLUMNS:
            usual = registers * (
                outer * (rolled + rates.combine) + (along - 1) * (rates.position + rates.unordered)
            )
            usual += rates.crowding(registers * (width.axis.kernel + 1)) + rates.jump * (
                channels.groups_in_all > 1
            )
        share = (
            inner / width.targets * math.prod(min(mean_taps(each) / each.most, 1) for each in (depth, height))
        )
        window = share * usual + (1 - share) * window
    geometry = rates.span(width) * (1 + 2 * (tiling.reuse is Reuse.EVERYTHING)) + places + 2 * rates.loop
    repeated = (width.targets - reduced) * (rates.step + registers * rates.rewrite)
    line = channels.groups_in_all * (reduced * (window + channels.writing(job, rates)) + repeated)
    line += channels.blocks * (sets * geometry + columns.number * (rates.span(depth) + rates.span(height)))
    if channels.groups_in_all > 1 and tiling.stretch is None and tiling.reuse is Reuse.NOTHING:
        # Pixels of more than a page are as many streams as a window has taps.
        pages = min(job.channels * job.reducer.dtype.itemsize / 4096, 1)
        line += channels.groups_in_all * reduced * outer * along * pages * registers * rates.prices.stream
    line += (channels.blocks > 1) * channels.blocks * outer * width.sources * rates.jump
    return job.lines * line


def _alike(tiling: Tiling, first: Value, end: Value) -> Iterator[tuple[Value, Operand]]:
    """Loops over the columns in sets that share their geometry, yielding the first and their number."""
    if tiling.reuse is Reuse.EVERYTHING:
        yield from ((low, high - low) for low, high in hopping(first, end, tiling.job.axes[2].next_change))
        return
    steady = tiling.steady
    low = typed(steady.first).clamp(first, end)
    high = typed(steady.end).clamp(low, end)
    leaders = smaller(low + steady.period, high)
    for number in loop(first, end - (high - leaders)):
        column = where(number < leaders, number, number + (high - leaders))
        yield column, where((column >= low) & (column < high), ceil_divide(high - column, steady.period), 1)


def _unrolled(job: Job, target: Position, spans: list[Span]) -> Iterator[tuple[list[Span], bool]]:
    """A branch with constant lengths for each shape of box that is usual, then one for any other."""

    def usual(windows: AxisWindows) -> set[int]:
        axis = windows.axis
        return {
            windows.most,
            axis.kernel // axis.stride if windows.backward and axis.dilation == 1 else 0,
        } - {0}

    def branches(shapes: list[tuple[int, ...]]) -> Iterator[tuple[list[Span], bool]]:
        if not shapes:
            yield spans, False
            return
        tests = [span.length == length for span, length in zip(spans, shapes[0], strict=True)]
        if job.reducer.misses_nan:
            # The first window on an axis is left to the other branch, which looks for NaN in all its taps.
            tests += [
                at > 0 for at, (axis, *_) in zip(target, job.axes, strict=True) if axis.kernel > axis.stride
            ]
        for matches in both(functools.reduce(operator.and_, tests)):
            if matches:
                yield (
                    [span._replace(length=length) for span, length in zip(spans, shapes[0], strict=True)],
                    True,
                )
            else:
                yield from branches(shapes[1:])

    return branches(list(itertools.product(*map(usual, job.axes))))


class _Columns:
    """Writes the code for `count` targets of a row that are like the one at `target`."""

    def __init__(
        self, tiling: Tiling, pixels: Pixels, totals: Table, target: Position, spans: list[Span], usual: bool
    ) -> None:
        self.totals = totals
        self.tiling, self.job, self.pixels, self.spans, self.usual = tiling, tiling.job, pixels, spans, usual
        self.reducer, self.vector = self.job.reducer, tiling.channels.width
        self.place = join(
            *(windows.target_place(at) for windows, at in zip(self.job.axes, target, strict=True))
        )
        self.box = [Span(0, span.length) for span in spans]
        corner = self.job.source_offset(pixels.image, *(span.first for span in spans))
        _, height, width = self.job.axes
        pixel = (target[0] * height.targets + target[1]) * width.targets + target[2]
        self.steps = (
            (corner, self.job.source_offset(0, 0, 0, tiling.steady.advance)),
            (pixel, tiling.steady.period),
        )

    def _is_new(self, taps: Position) -> bool:
        """Whether no earlier target has read a tap."""
        if not self.usual:
            return not self.job.backward
        axes = [windows.axis for windows in self.job.axes]
        if self.job.backward:
            return all(tap == span.length - 1 for tap, span in zip(taps, self.spans, strict=True))
        return all(
            axis.dilation > 1 or tap >= axis.kernel - axis.stride
            for tap, axis in zip(taps, axes, strict=True)
        )

    def _read(self, start: Value, *taps: Operand) -> State:
        tensors = self.pixels.tensors
        offset = start + self.job.source_offset(
            0, *(tap * span.step for tap, span in zip(taps, self.spans, strict=True))
        )
        state = tensors.read(offset, self.vector)
        if self._is_new(taps):
            tensors.watch(state)
            stretch = self.tiling.stretch
            ahead = self.tiling.ahead if stretch is None else self.job.source_offset(0, 0, 0, stretch)
            tensors.prefetch(offset + ahead, self.vector.total)
        return state

    def _source_place(self, axis: int, tap: Operand) -> Place:
        return self.job.axes[axis].source_place(self.spans[axis].first + tap * self.spans[axis].step)

    def _element(self, start: Value, *taps: Operand) -> State:
        place = join(*itertools.starmap(self._source_place, enumerate(taps)))
        return self.reducer.add_position(self._read(start, *taps), place, self.place)

    def reduce(self, count: Operand) -> None:
        if self.tiling.reuse is Reuse.EVERYTHING:
            self._repeat(count)
        elif self.tiling.reuse is Reuse.COLUMNS and self.usual:
            self._roll(count)
        elif self.tiling.stretch is not None:
            self._in_stretches(count)
        else:
            self._each(count)

    def _whole(self, start: Value) -> State:
        reducer, vector, ways = self.reducer, self.vector, self.tiling.ways
        if not ways:
            return fold(reducer, vector, self.box, functools.partial(self._element, start))

        def row(*taps: Operand) -> State:
            element = functools.partial(self._element, start, *taps)
            return fold_in_blocks(reducer, vector, self.box[2].length, element, ways)

        return fold(reducer, vector, self.box[:2], row)

    def _repeat(self, count: Operand) -> None:
        (corner, _), (first, _) = self.steps
        for channel in self.tiling.channels.groups(*self.pixels.channels):
            state = self._whole(corner + channel)
            for pixel in loop(first, first + count):
                self.pixels.write(pixel, channel, state, self.place)

    def _each(self, count: Operand) -> None:
        for _, corner, pixel in stepping(0, count, *self.steps):
            for channel in self.tiling.channels.groups(*self.pixels.channels):
                self.pixels.write(pixel, channel, self._whole(corner + channel), self.place)

    def _groups(self) -> Iterator[tuple[Value, Value]]:
        """Yields each group's first channel, and its slot among the totals."""
        first, end = self.pixels.channels
        for slot in loop(0, end - first, self.vector.total):
            yield smaller(first + slot, end - self.vector.total), slot

    def _in_stretches(self, count: Operand) -> None:
        """For long windows with more channels than the registers hold. The groups take turns."""
        reducer, vector, totals, stretch = self.reducer, self.vector, self.totals, self.tiling.stretch
        length = self.box[2].length
        for _, corner, pixel in stepping(0, count, *self.steps):
            for _, slot in self._groups():
                totals.store(slot, reducer.identity(vector))
            for taps in positions(self.box[:2]):
                for first in loop(0, length, stretch):
                    for channel, slot in self._groups():
                        element = functools.partial(self._element, corner + channel, *taps)
                        state = fold(
                            reducer, vector, [Span(first, smaller(stretch, length - first))], element
                        )
                        totals.store(slot, reducer.combine(totals.load(slot, vector), state))
            for channel, slot in self._groups():
                self.pixels.write(pixel, channel, totals.load(slot, vector), self.place)

    def _column(self, start: Value, tap: int) -> State:
        def element(*taps: Operand) -> State:
            place = join(*itertools.starmap(self._source_place, enumerate(taps)))
            return self.reducer.add_position(self._read(start, *taps, tap), place, Place())

        return fold(self.reducer, self.vector, self.box[:2], element)

    def _roll(self, count: Operand) -> None:
        reducer, last = self.reducer, self.spans[2].length - 1
        for channel in self.tiling.channels.groups(*self.pixels.channels):
            kept = Variable(tuple(self._column(self.steps[0][0] + channel, tap) for tap in range(last)))
            for _, corner, pixel in stepping(0, count, *self.steps):
                columns = (*kept.value, self._column(corner + channel, last))
                kept.value = columns[1:]
                placed = (
                    reducer.add_position(column, self._source_place(2, tap), Place())
                    for tap, column in enumerate(columns)
                )
                state = functools.reduce(functools.partial(reducer.combine, ordered=False), placed)
                self.pixels.write(pixel, channel, state, self.place)


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    job, columns, channels, (staging, *scratch) = tiling.job, tiling.columns, tiling.channels, worker.scratch
    (totals,) = tables(job.reducer, scratch)
    tensors, (depth, height, width) = Tensors(job, worker.tensors, channels.width.lanes), job.axes
    counts = depth.targets, height.targets, columns.number, channels.blocks
    for task in loop(worker.first, worker.end):
        image, level, row, run, block = unravel(task, *counts)
        (first, end), line = columns.bounds(run), (level * height.targets + row) * width.targets
        extent = (line + first, line + end), channels.bounds(block)
        pixels = Pixels(job, tensors, staging, image, *extent, tiling.ahead)
        outer = [depth.span(level), height.span(row)]
        for column, count in _alike(tiling, first, end):
            target, spans = (level, row, column), [*outer, width.span(column)]
            for box, usual in _unrolled(job, target, spans) if tiling.unrolled else [(spans, False)]:
                _Columns(tiling, pixels, totals, target, box, usual).reduce(count)
        pixels.flush()
    return tensors.saw_nan
