"""Windows that overlap much, with channels last. Lanes run along the channels, and axes go one at a time.

Every lane has the same window, so nothing is transposed. Each letter here is a vector of channels:

    input       down, into scratch memory    across
    a b c d
    e f g h     A B C D                      A-C  B-D
    i j k l

For this 3x3 window, A is a with e and i. Both passes are `passes.reduce_along`, so a larger one costs no
more.
"""

import functools
from typing import NamedTuple

from flashpool._core.geometry import ceil_divide, larger, smaller
from flashpool._cpu.reducers import Place, State, join
from flashpool._cpu.shared.costs import Rates, mean_taps
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.passes import (
    SCRATCH_LIMIT,
    AxisPass,
    Line,
    reduce_along,
    regions,
    tables,
    with_positions,
)
from flashpool._cpu.shared.pixels import Channels, Pixels
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import Blocks, fold
from flashpool._jit.control import loop, unravel
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import Table
from flashpool._jit.values import Operand, Value

COLUMNS_PER_TILE = 64
PIXELS_PER_TILE = 8192
FEWEST_TASKS = 16


class Tiling(NamedTuple):
    job: Job
    down: AxisPass | None  # None if the pass across reads the tensor, and reduces depth and height as it goes
    across: AxisPass
    rows: Blocks
    columns: Blocks
    channels: Channels

    @property
    def longest_chain(self) -> int:
        depth, height, _ = self.job.axes
        down = height.longest if self.down is None else self.down.longest_chain
        return depth.longest * down + self.across.longest_chain


def takes(job: Job, isa: InstructionSet) -> bool:
    return not job.small


def launch(job: Job, isa: InstructionSet) -> Launch:
    reducer, (depth, height, width) = job.reducer, job.axes
    down, across = AxisPass.along(height, job), AxisPass.along(width, job)
    # A scan down costs the same for any window only if a tile holds all the rows of its group.
    rows = Blocks.of(height.targets, down.group)
    fitting = smaller(COLUMNS_PER_TILE, PIXELS_PER_TILE // rows.size)
    columns = Blocks.of(width.targets, larger(fitting, 4 * across.group if across.scans else width.longest))
    tiles = job.images * depth.targets * rows.number * columns.number
    channels = Channels.of(job, isa, 4 // len(reducer.members), split=tiles < FEWEST_TASKS)
    group = channels.width.total

    # A very wide window leaves room for fewer rows. If not even one fits, none is held.
    room = SCRATCH_LIMIT // (
        sum(regions(reducer, group)) + group * reducer.signature.results[0].itemsize * job.planar
    )
    held = smaller(rows.size, (room - columns.size) // width.reach(columns.size))
    rows = Blocks.of(height.targets, held)
    if held < 1:
        columns = Blocks.of(width.targets, larger(smaller(columns.size, room), 2))
        across = across._replace(group=smaller(across.group, columns.size)) if across.scans else across
    reduced = rows.size * width.reach(columns.size) if held >= 1 else 0
    scratch = regions(reducer, reduced * group, columns.size * group)
    scratch += (Pixels.staging_bytes(job, isa, columns.size, group),)
    tiling = Tiling(job, down if held >= 1 else None, across, rows, columns, channels)
    tasks = job.images * depth.targets * rows.number * columns.number * channels.blocks
    return Launch(kernel, tiling, job.tensors, tasks, job.work, scratch)


def cost(tiling: Tiling, rates: Rates) -> float:
    job, down, across, rows, columns, channels = tiling
    (depth, height, width), registers = job.axes, channels.width.registers
    targets, band = ceil_divide(columns.total, columns.number), ceil_divide(rows.total, rows.number)
    hull, jump = width.reach(targets), rates.jump * (channels.groups_in_all > 1)
    scratch = rates.scratch(sum(regions(job.reducer, band * hull * channels.width.total)))
    # The wider a pixel, the fewer of a group's loads share a page, within which main memory is prefetched.
    pages = job.uncached * min(job.channels * job.reducer.dtype.itemsize / 4096, 1)
    element = rates.read + rates.position + jump * (1 + 8 * pages) / registers
    if not depth.is_untouched:
        element = mean_taps(depth) * (element + rates.combine + rates.step / registers)
    if down is None:
        tile, element = 0.0, rates.folding(mean_taps(height), registers, element) / registers
    else:
        tile = hull * (down.cost(rates, band, registers, element) + band * registers * scratch)
        element = scratch
    line = across.cost(rates, targets, registers, element + rates.position, ordered=False)
    geometry = rates.span(width) * (not across.scans) + rates.place(width) * (
        mean_taps(width) if job.backward else 1
    )
    tile += band * (rates.loop + line + targets * (geometry + channels.writing(job, rates) + jump))
    return job.images * depth.targets * rows.number * columns.number * channels.groups_in_all * tile


class _Tile(NamedTuple):
    """Writes the code for one group of channels of a tile."""

    tiling: Tiling
    tensors: Tensors
    reduced: Table
    image: Value
    level: Operand
    rows: tuple[Value, Value]
    columns: tuple[Value, Value]
    hull: tuple[Value, Value]
    channel: Value

    def slot(self, row: Value, column: Value) -> Value:
        low, high = self.hull
        return ((row - self.rows[0]) * (high - low) + column - low) * self.tiling.channels.width.total

    def read(self, column: Value, level: Operand, row: Operand) -> State:
        job, vector = self.tiling.job, self.tiling.channels.width
        offset = (
            job.source_offset(self.image, 0, 0, column) + self.channel + job.source_offset(0, level, row, 0)
        )
        self.tensors.prefetch(offset + vector.total, vector.total)
        state = self.tensors.read(offset, vector)
        self.tensors.watch(state)
        return with_positions(job, state, level, row)

    def down(self, column: Value) -> Line:
        element = functools.partial(self.read, column)
        slot = functools.partial(self.slot, column=column)
        return Line(element, slot, lambda row, state: self.reduced.store(slot(row), state))

    def across(self, row: Value, line: Value, pixels: Pixels) -> Line:
        job, vector = self.tiling.job, self.tiling.channels.width
        depth, height, width = job.axes
        row_place = join(depth.target_place(self.level), height.target_place(row))

        def element(column: Value) -> State:
            if self.tiling.down is None:
                spans = [depth.span(self.level), height.span(row)]
                state = fold(job.reducer, vector, spans, functools.partial(self.read, column))
            else:
                state = self.reduced.load(self.slot(row, column), vector)
            return job.reducer.add_position(state, width.source_place(column), Place())

        def finish(column: Value, state: State) -> None:
            pixels.write(line + column, self.channel, state, join(row_place, width.target_place(column)))

        return Line(element, lambda column: (column - self.columns[0]) * vector.total, finish)


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    job, down, across, rows, columns, channels = tiling
    reducer, vector, (depth, height, width) = job.reducer, channels.width, job.axes
    tensors, (*scratch, staging) = Tensors(job, worker.tensors, vector.lanes), worker.scratch
    reduced, suffixes = tables(reducer, scratch)
    for task in loop(worker.first, worker.end):
        image, level, band, run, block = unravel(
            task, depth.targets, rows.number, columns.number, channels.blocks
        )
        first, end = columns.bounds(run)
        for channel in channels.groups(*channels.bounds(block)):
            tile = _Tile(
                tiling,
                tensors,
                reduced,
                image,
                level,
                rows.bounds(band),
                (first, end),
                width.hull(first, end),
                channel,
            )
            if down is not None:
                lines = map(tile.down, loop(*tile.hull))
                reduce_along(down, tile.rows, lines, reduced, reducer, vector, (depth.span(level),))
            for row in loop(*tile.rows):
                line = (level * height.targets + row) * width.targets
                pixels = Pixels(
                    job,
                    tensors,
                    staging,
                    image,
                    (line + first, line + end),
                    (channel, channel + vector.total),
                    vector.total,
                )
                reduce_along(
                    across,
                    tile.columns,
                    [tile.across(row, line, pixels)],
                    suffixes,
                    reducer,
                    vector,
                    ordered=False,
                )
                pixels.flush()
    return tensors.saw_nan
