"""Large windows at a stride of 1, in the default layout. Lanes run along the width.

Across, a row is combined with a shifted copy of itself, which doubles the span that each lane stands for.
So a window of 7 takes three steps, and one of 31 takes five:

    the row           a     b     c     d     e   ...
    shifted by 1      a-b   b-c   c-d   d-e   e-f
    then by 2         a-d   b-e   c-f   d-g   e-h
    then by 3         a-g   b-h   c-i   d-j   e-k

The last step counts d twice, which a maximum does not mind. A sum adds single elements between doublings.

Down, a strip of columns keeps the rows of its window in a `_Queue`, whose cost is the same for any number.
"""

from typing import NamedTuple

from flashpool._core.geometry import ceil_divide, larger, smaller
from flashpool._cpu.reducers import Place, Reducer, State, join
from flashpool._cpu.shared.costs import Rates
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.passes import regions, tables
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import Blocks, registers_for
from flashpool._cpu.strategies import direct
from flashpool._jit.control import Variable, both, loop, unravel, when
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker, unfixed
from flashpool._jit.memory import Held, Part, Table
from flashpool._jit.shuffles import shifted
from flashpool._jit.values import Operand, Value, Width, lane_numbers, side_by_side

TALLEST_WINDOW = 127
WIDEST_STRIP = 6
BAND_BYTES = 512 * 1024
"""A band of rows stays in the second-level cache while the strips cross it."""
WINDOWS_PER_BAND = 4, 12
"""The least and the most. A band reads again the rows that it shares with the band above."""
TILE_BYTES = 24 * 1024


class Tiling(NamedTuple):
    tiles: direct.Tiling
    loaded: Width  # the sources of one row of a strip
    ring: Operand  # the rows that the queue has room for, which is a power of two

    @property
    def longest_chain(self) -> int:
        _, height, width = self.tiles.job.axes
        return unfixed(height.longest + 2 * width.axis.kernel.bit_length())


def takes(job: Job, isa: InstructionSet) -> bool:
    depth, height, width = job.axes
    return (
        job.has_plain_rows
        and depth.is_unit
        and all(each.slides and each.axis.stride == each.axis.dilation == 1 for each in (height, width))
        # A strip loads a window more than it stores, and all of that must fit in the registers.
        and width.axis.kernel <= isa.registers // 8 * isa.lanes(job.reducer.lane) + 1
        and height.axis.kernel <= TALLEST_WINDOW
        and not job.reducer.is_costly
    )


def launch(job: Job, isa: InstructionSet) -> Launch:
    job = job.with_images_as_rows()
    reducer, (depth, height, width) = job.reducer, job.axes
    height = height.fixing("stride", "kernel") if height.axis.kernel == 1 else height.fixing("stride")
    job = job._replace(axes=(depth, height, width.fixing("stride", "kernel")))

    lanes, shared = isa.lanes(reducer.lane), height.axis.kernel - 1
    widest = min(WIDEST_STRIP, isa.registers // 4 // len(reducer.members))
    vector = Width(lanes, registers_for(ceil_divide(width.targets, lanes), widest))
    loaded = Width(lanes, ceil_divide(smaller(vector.total, width.targets) + width.axis.kernel - 1, lanes))

    elements = TILE_BYTES // reducer.dtype.itemsize
    fewest, most = (count * shared for count in WINDOWS_PER_BAND)
    cached = BAND_BYTES // (width.targets * reducer.dtype.itemsize)
    band = max(elements // width.targets, smaller(cached, most), fewest, 4)
    rows = Blocks.of(height.targets, band)
    columns = Blocks.of(width.targets, larger(elements // rows.size, vector.total), vector.total)
    images = Blocks.of(job.images, elements // (height.targets * width.targets))
    ring = 1 << shared.bit_length()
    tiling = Tiling(direct.Tiling(job, images, rows, columns, vector), loaded, ring)
    tasks = images.number * rows.number * columns.number
    return Launch(kernel, tiling, job.tensors, tasks, job.work, regions(reducer, ring * vector.total))


def cost(tiling: Tiling, rates: Rates) -> float:
    tiles, loaded = tiling.tiles, tiling.loaded.registers
    job, registers, edges = tiles.job, tiles.vector.registers, min(2 / tiles.strips, 1)
    _, height, width = job.axes
    kernel = width.axis.kernel
    steps = (
        (kernel - 1).bit_length()
        if job.reducer.is_idempotent
        else kernel.bit_length() + kernel.bit_count() - 2
    )
    row = (
        rates.step
        + rates.jump * (tiles.strips > 1)
        + loaded * (rates.read + edges * rates.keep + rates.position)
    )
    row += steps * rates.crowding(2 * loaded)
    row += steps * (rates.wait + (loaded + registers) / 2 * (rates.shuffle + rates.combine))
    written = rates.step + registers * (rates.write + edges * rates.partial) + rates.place(height)
    band = tiles.rows.total / tiles.rows.number
    read = min(band + (height.axis.kernel - 1) * (1 - 1 / tiles.rows.number), height.sources)
    read = max(read, height.sources / tiles.rows.number)
    if height.axis.kernel > 1:
        scratch = rates.scratch(sum(regions(job.reducer, tiling.ring * tiles.vector.total)))
        row += rates.step + registers * (rates.position + 3 * scratch + 2 * rates.combine)
        written += rates.prices.span + rates.loop + registers * (scratch + rates.combine)
    setup = tiles.setup(rates) + (rates.prices.walk + loaded * rates.prices.span) / tiles.images.size
    ends = rates.at_an_end(tiling.loaded, width.sources)
    return ends + tiles.walks * (setup + read * row + band * written)


def _across(reducer: Reducer, row: State, taps: int) -> State:
    """Lane n of the result reduces `taps` lanes of the row from n on. The last lanes are of no use."""
    lanes, registers = row[0].width

    def extended(state: State, later: State, distance: int) -> State:
        padded = (
            side_by_side([member] + member.registers[-1:] * (distance // lanes + 1)) for member in later
        )
        return reducer.combine(state, tuple(shifted(member, distance, registers) for member in padded))

    state, span = row, 1
    if reducer.is_idempotent:
        while span < taps:
            distance = min(span, taps - span)
            state, span = extended(state, state, distance), span + distance
        return state
    for digit in f"{taps:b}"[1:]:
        state, span = extended(state, state, span), 2 * span
        if digit == "1":
            state, span = extended(state, row, span), span + 1
    return state


class _Queue:
    """The rows of a window that slides down, and their total, for three combinations a row.

    The table holds each row before `pivot` combined with all that follow it up to the pivot. Later rows
    are in the table as they came, and their total is in registers. When the window's top reaches the pivot,
    those rows are combined from the bottom up, and the pivot moves to their end. Nothing is subtracted, so
    an infinity or a NaN stays in its own windows.
    """

    def __init__(self, reducer: Reducer, table: Table, ring: Operand, vector: Width, top: Value) -> None:
        self._reducer, self._table, self._ring, self._vector = reducer, table, ring, vector
        self._pivot, self._recent = Variable(top), Variable(reducer.identity(vector))
        self.end = Variable(top)

    def _slot(self, row: Value) -> Value:
        return (row & (self._ring - 1)) * self._vector.total

    def push(self, state: State) -> None:
        self._table.store(self._slot(self.end.value), state)
        self._recent.value = self._reducer.combine(self._recent.value, state)
        self.end.value += 1

    def total_from(self, top: Value) -> State:
        reducer, table, vector = self._reducer, self._table, self._vector
        with when(top >= self._pivot.value):
            below = Variable(table.load(self._slot(self.end.value - 1), vector))
            for row in loop(self.end.value - 2, top - 1, -1):
                below.value = reducer.combine(table.load(self._slot(row), vector), below.value)
                table.store(self._slot(row), below.value)
            self._pivot.value, self._recent.value = self.end.value, reducer.identity(vector)
        return reducer.combine(table.load(self._slot(top), vector), self._recent.value)


class _Strip:
    """Writes the code for one strip of columns, whose sources and targets may all lie `inside` the row."""

    def __init__(
        self, tiling: Tiling, tensors: Tensors, column: Value, inside: bool, ahead: direct.Ahead
    ) -> None:
        self.tiling, self.job, self.vector = tiling, tiling.tiles.job, tiling.tiles.vector
        self.tensors, self.column, width = tensors, column, self.job.axes[2]
        self.source_ahead, self.target_ahead = reversed(ahead) if self.job.backward else ahead
        self.left = column - width.lead
        sources = lane_numbers(tiling.loaded) + self.left
        self.real = None if inside else Held(sources.within(width.sources), self.job.reducer.lane)
        self.part = None if inside else Part(self.vector, width.targets - column)
        self.source_place = width.source_place(sources.clamp(0, width.sources - 1))
        self.target_place = width.target_place(lane_numbers(self.vector) + column)

    def _row(self, start: Value, row: Value) -> State:
        reducer, (_, height, width) = self.job.reducer, self.job.axes
        offset = start + self.job.source_offset(0, 0, row, 0)
        self.tensors.prefetch(self.source_ahead.step(self.vector.total), self.vector.total)
        state = self.tensors.read_near(offset, self.tiling.loaded)
        self.tensors.watch(state)
        if self.real is not None:
            state = reducer.keep(self.real.condition, state)
        state = _across(reducer, reducer.add_position(state, self.source_place, Place()), width.axis.kernel)
        state = tuple(side_by_side(member.registers[: self.vector.registers]) for member in state)
        return reducer.add_position(state, height.source_place(row), Place())

    def _write(self, image: Value, row: Value, state: State) -> None:
        offset = self.job.target_offset(image, 0, row, self.column)
        self.tensors.prefetch_results(self.target_ahead.step(self.vector.total), self.vector.total)
        self.tensors.write(
            offset, state, join(self.job.axes[1].target_place(row), self.target_place), self.part
        )

    def walk(self, image: Value, first: Value, end: Value, table: Table) -> None:
        height, start = self.job.axes[1], self.job.source_offset(image, 0, 0, self.left)
        if isinstance(height.axis.kernel, int):  # The windows are one row tall.
            for row in loop(first, end):
                self._write(image, row, self._row(start, row))
            return
        queue = _Queue(self.job.reducer, table, self.tiling.ring, self.vector, height.hull(first, end)[0])
        for target in loop(first, end):
            top, bottom = height.hull(target, target + 1)
            for row in loop(queue.end.value, bottom):
                queue.push(self._row(start, row))
            self._write(image, target, queue.total_from(top))


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    job, images, rows, columns, vector = tiling.tiles
    width, tensors = job.axes[2], Tensors(job, worker.tensors, vector.lanes)
    (table,) = tables(job.reducer, worker.scratch)
    for task in loop(worker.first, worker.end):
        group, band, run = unravel(task, rows.number, columns.number)
        ahead = tiling.tiles.ahead(task)
        for column in loop(*columns.bounds(run), vector.total):
            left, end = column - width.lead, column + vector.total
            has_sources = (left >= 0) & (left + vector.total + width.axis.kernel - 1 <= width.sources)
            for inside in both(has_sources & (end <= width.targets)):
                strip = _Strip(tiling, tensors, column, inside, ahead)
                for image in loop(*images.bounds(group)):
                    strip.walk(image, *rows.bounds(band), table)
    return tensors.saw_nan
