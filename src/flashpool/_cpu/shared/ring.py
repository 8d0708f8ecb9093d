"""A walk down the rows that keeps the last few in scratch memory, for windows whose taps are data.

Positions along an axis count elements of the padded input. Backward, the sources are first spread out by the
stride, which makes the gradient a reduction at a stride of 1 with the taps mirrored:

    the windows' gradients   A . B . C        at a stride of 2
    an element's taps          . B .

Padding that repeats elements costs next to nothing here: a row of it is another row of the input, and its
columns are copied within a line.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide, larger, smaller
from flashpool._core.windows.border import repeated
from flashpool._core.windows.problem import WindowProblem
from flashpool._cpu.reducers import Place, State, join
from flashpool._cpu.shared.axes import AxisWindows
from flashpool._cpu.shared.costs import Rates
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.passes import regions
from flashpool._cpu.shared.stencils import Stencil
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import Blocks, round_up
from flashpool._jit.control import Variable, both, loop, unravel, when
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed
from flashpool._jit.memory import CACHE_LINE, Part, Table
from flashpool._jit.values import Operand, Value, Width, lane_numbers, typed, where

RING_BYTES = 28 * 1024
SHORTEST_ROW_BYTES = 512
"""A shorter row would not repay its loops, so a large ring spills into the second-level cache."""
LONGEST_ROW_BYTES = 4096
WINDOWS_PER_TILE = 8
"""Along each axis, at least. A tile reads again what it shares with its neighbours."""
TASK_BYTES = 64 * 1024
MOST_CHANNELS = 512

Read = Callable[[Operand, Operand], State]


def step_of(windows: AxisWindows) -> Operand:
    """From one target's first position to the next one's."""
    return 1 if windows.backward else windows.axis.stride


def first_position(windows: AxisWindows, target: Operand) -> Any:
    return target * step_of(windows) - windows.lead


def without_border(problem: WindowProblem) -> WindowProblem | None:
    """The problem on the real array, with its margins as padding, if a walk can fill those in."""
    axes, border = list(problem.axes), problem.border
    assert border is not None
    for number, mode, (before, after) in zip(range(-problem.rank, 0), *border[:2], strict=True):
        axis = axes[number]
        if mode is None:
            continue
        # A line holds the element that a margin repeats if that lies within the same window.
        is_near = mode not in ("constant", "circular") and 2 * larger(before, after) <= axis.extent
        if not is_near or axis.is_padded or (mode == "reflect" and 2 * larger(before, after) == axis.extent):
            return None
        axes[number] = axis._replace(size=axis.size - before - after, before=before, after=after)
    return problem._replace(axes=tuple(axes), border=None)  # type: ignore[arg-type]


def _source_at(windows: AxisWindows, position: Value, mode: str | None = None) -> tuple[Value, Any]:
    """The source at a position, which is any real one unless there is one, and whether there is."""
    if mode is not None:
        found = Variable(position)
        with when(~position.within(windows.sources), rarely=True):
            found.value = repeated(position, windows.sources, mode, where)
        return found.value, True
    spacing = windows.axis.stride if windows.backward else 1
    source = position.clamp(min=0) // spacing
    return source.clamp(max=windows.sources - 1), (source * spacing == position) & (source < windows.sources)


def along_rows(job: Job, stencil: Stencil, isa: InstructionSet) -> tuple[Job, Stencil]:
    """The same job with rows that fill the lanes. Many channels are best taken as a width of their own."""
    depth, height, width = job.axes
    is_awkward = height.is_unit or width.axis.stride > 1 or job.channels >= MOST_CHANNELS
    if depth.is_unit and job.channels >= isa.lanes(job.reducer.lane) and is_awkward:
        channels = job.unit_axis()
        channels = channels._replace(axis=channels.axis._replace(size=job.channels, outputs=job.channels))
        job, stencil = (
            job._replace(axes=(height, width, channels), channels=Fixed(1)),
            stencil.with_channels_as_width(),
        )
    depth, height, width = job.with_images_as_rows().axes
    width = width.fixing("stride") if width.axis.stride == 1 else width
    return job.with_images_as_rows()._replace(axes=(depth, height, width)), stencil


class Ring(NamedTuple):
    job: Job
    rows: Blocks
    columns: Blocks
    vector: Width
    pitch: Operand  # of a line of states in scratch memory
    lines: Operand  # that the ring holds for each row
    extent: Operand  # the rows that it holds
    modes: tuple[str | None, ...]
    levels: Operand = Fixed(1)  # of targets, that a task walks down together

    @staticmethod
    def of(job: Job, stencil: Stencil, isa: InstructionSet, lines: int, registers: int) -> "Ring":
        reducer, (_, height, width) = job.reducer, job.axes
        lanes, state_bytes = isa.lanes(reducer.lane), sum(regions(reducer, 1))
        registers = larger(registers // len(reducer.members), 1)
        is_narrow = width.targets * job.channels < lanes * registers
        vector = Width(lanes, 1 if is_narrow or reducer.is_costly or width.axis.stride > 1 else registers)
        row_bytes = smaller(
            larger(RING_BYTES // (height.axis.extent * lines), SHORTEST_ROW_BYTES), LONGEST_ROW_BYTES
        )
        fitting = row_bytes // state_bytes // job.channels
        wanted = larger(fitting, WINDOWS_PER_TILE * (width.axis.extent - 1)) // step_of(width)
        columns = Blocks.of(width.targets, wanted, vector.total if job.channels == 1 else 1)
        tall = TASK_BYTES // (columns.size * job.channels * state_bytes)
        rows = Blocks.of(
            height.targets, larger(tall, 2 * WINDOWS_PER_TILE * height.axis.extent // step_of(height))
        )
        staged = ((columns.size - 1) * step_of(width) + width.axis.extent) * job.channels
        # An odd number of cache lines keeps the rows of a column in different sets of the cache.
        line = CACHE_LINE // reducer.lane.itemsize
        pitch = (ceil_divide(round_up(staged, vector.total) + vector.total, line) | 1) * line
        return Ring(job, rows, columns, vector, pitch, lines, height.axis.extent, stencil.modes)

    @property
    def slabs(self) -> Any:
        return ceil_divide(self.job.axes[0].targets, self.levels)

    @property
    def tasks(self) -> int:
        return self.job.images * self.slabs * self.rows.number * self.columns.number

    @property
    def length(self) -> int:
        return self.extent * self.lines * self.pitch

    def cost(self, rates: Rates, source: float, across: float, down: float) -> float:
        """Of the walk, given what one register costs in a row of sources, reduced across, and of targets."""
        job, (_, height, width), total = self.job, self.job.axes, self.vector.total
        band, run = self.rows.total / self.rows.number, ceil_divide(self.columns.total, self.columns.number)
        rows = (band - 1) * min(step_of(height), self.extent) + self.extent
        staged = ceil_divide(
            ((run - 1) * step_of(width) + width.axis.extent) * job.channels, self.vector.lanes
        )
        written = ceil_divide(run * job.channels, total) * self.vector.registers
        taking = 4 * rates.loop + rates.jump + staged * source + written * across
        finishing = 2 * rates.loop + written * (down + rates.write + rates.place(width))
        return self.tasks / self.slabs * job.axes[0].targets * (rows * taking + band * finishing)

    def loading(self, rates: Rates) -> float:
        """What it costs to load one register of targets from a line."""
        is_gathered = self.job.axes[2].axis.stride > 1 and not self.job.backward
        lanes = self.vector.lanes * len(self.job.reducer.members) * (rates.prices.lane + rates.prices.scratch)
        return lanes if is_gathered else 2 * rates.scratch(sum(regions(self.job.reducer, self.length)))


class Tile:
    """Writes the code for one task. A slot counts elements from the start of a line in scratch memory."""

    def __init__(self, ring: Ring, tensors: Tensors, task: Value) -> None:
        self.ring, self.job, self.tensors, self.vector = ring, ring.job, tensors, ring.vector
        width = self.job.axes[2]
        # The next slab reads most of what this one does, while that is still in the cache.
        self.image, band, run, slab = unravel(task, ring.rows.number, ring.columns.number, ring.slabs)
        self.level = slab * ring.levels
        self.rows, (self.first, end) = ring.rows.bounds(band), ring.columns.bounds(run)
        self._top = first_position(self.job.axes[1], self.rows[0])
        self.left = typed(first_position(width, self.first))
        self.staged = ((end - self.first - 1) * step_of(width) + width.axis.extent) * self.job.channels
        self.written = (end - self.first) * self.job.channels
        self.is_strided = not isinstance(width.axis.stride, int)

    def level_of(self, tap: Operand) -> tuple[Value, Value]:
        """The source of a tap along the depth, and whether it is real."""
        depth = self.job.axes[0]
        position = typed(first_position(depth, self.level) + tap * depth.axis.dilation)
        return _source_at(depth, position, self.ring.modes[0])

    def row_at(self, position: Value) -> tuple[Value, Any]:
        return _source_at(self.job.axes[1], position, self.ring.modes[1])

    def row_start(self, position: Value, tap: Operand = 0) -> Value:
        """Where the ring keeps the lines of a row. The taps of one window share the division."""
        ring = self.ring
        place = (position - self._top) % ring.extent + tap * self.job.axes[1].axis.dilation
        return where(place < ring.extent, place, place - ring.extent) * (ring.lines * ring.pitch)

    def fill(self, line: Table, vector: Width, state_of: Callable[[Read], State]) -> None:
        """`state_of` makes a part of the line, given a function that reads it from a real level and row."""
        job, width, total = self.job, self.job.axes[2], vector.total
        spreads = job.backward and self.is_strided
        for slot in loop(0, self.staged, total):
            start = self.left * job.channels + slot
            fits = (start >= 0) & (start + total <= width.sources * job.channels)
            for inside in both(False if spreads else fits):
                line.store(slot, state_of(self._reader(slot, vector, inside, spreads)))
        if self.ring.modes[2] is not None:
            self._repeat_columns(line, self.left, typed(0))
            self._repeat_columns(line, typed(width.sources), self.left + self.staged // job.channels)

    def _repeat_columns(self, line: Table, first: Value, end: Value) -> None:
        channels, one = self.job.channels, Width(1)
        for column in loop(first, end):
            real = repeated(column, self.job.axes[2].sources, self.ring.modes[2], where)
            for channel in loop(0, channels):
                state = line.load((real - self.left) * channels + channel, one)
                line.store((column - self.left) * channels + channel, state)

    def _reader(self, slot: Value, vector: Width, inside: bool, spreads: bool) -> Read:
        job, tensors, (depth, height, width) = self.job, self.tensors, self.job.axes
        column, channel = unravel(lane_numbers(vector, job.position) + slot, job.channels)
        column, is_real = _source_at(width, column + self.left)

        def read(level: Operand, row: Operand) -> State:
            line = job.source_offset(self.image, level, row, 0)
            if spreads:
                offsets = (column * job.channels + channel).to(DType.int64) + line
                state = job.reducer.lift(*(source.gather(offsets) for source in tensors.sources))
            else:
                offset = line + self.left * job.channels + slot
                tensors.prefetch(offset + job.source_offset(0, 0, 1, 0), vector.total)
                state = tensors.read(offset, vector) if inside else tensors.read_near(offset, vector)
            tensors.watch(state)
            place = join(depth.source_place(level), height.source_place(row), width.source_place(column))
            state = job.reducer.add_position(state, place, Place())
            is_overwritten = self.ring.modes[2] is not None
            return state if inside or is_overwritten else job.reducer.keep(is_real, state)

        return read

    def targets(self) -> Iterator[tuple[Value, Callable[[Table], State]]]:
        """Loops over a row of targets. It yields each slot, and a function that loads it from a line."""
        job, vector = self.job, self.vector
        for slot in loop(0, self.written, vector.total):
            if job.backward or not self.is_strided:
                yield slot, lambda line, slot=slot: line.load(slot, vector)  # type: ignore[misc]
                continue
            numbers = (lane_numbers(vector, job.position) + slot).clamp(max=self.written - 1)
            column, channel = unravel(numbers, job.channels)
            offsets = column * (job.axes[2].axis.stride * job.channels) + channel
            yield slot, lambda line, offsets=offsets: tuple(each.gather(offsets) for each in line.buffers)  # type: ignore[misc]

    def write(self, level: Operand, row: Value, slot: Value, state: State) -> None:
        job, vector, (depth, height, width) = self.job, self.vector, self.job.axes
        column = (lane_numbers(vector, job.position) + slot) // job.channels + self.first
        column_place = width.target_place(column.clamp(max=width.targets - 1))
        place = join(depth.target_place(level), height.target_place(row), column_place)
        offset = job.target_offset(self.image, level, row, self.first) + slot
        self.tensors.prefetch_results(offset + job.target_offset(0, 0, 1, 0), vector.total)
        for whole in both(slot + vector.total <= self.written):
            self.tensors.write(offset, state, place, None if whole else Part(vector, self.written - slot))

    def walk(self, take: Callable[[Value], None], finish: Callable[[Value, Value], None]) -> None:
        """`take` puts the row at a position in the ring. `finish` is given a row of targets, and its top."""
        height = self.job.axes[1]
        reached = Variable(self._top)
        for row in loop(*self.rows):
            top = typed(first_position(height, row))
            for position in loop(where(reached.value > top, reached.value, top), top + self.ring.extent):
                take(typed(position))
            reached.value = top + self.ring.extent
            finish(typed(row), top)
