"""Windows that overlap much, with lanes along the channels: down into scratch memory, then across."""

import functools
from typing import NamedTuple

from flashpool._backends.cpu.jit.control import loop, unravel
from flashpool._backends.cpu.jit.instruction_sets import InstructionSet
from flashpool._backends.cpu.jit.launch import Launch, Worker
from flashpool._backends.cpu.jit.memory import Table
from flashpool._backends.cpu.jit.values import Operand, Value
from flashpool._backends.cpu.reducers import Place, State, join
from flashpool._backends.cpu.shared.job import Job
from flashpool._backends.cpu.shared.passes import (
    SCRATCH_LIMIT,
    AxisPass,
    Line,
    marked,
    regions,
    sweep,
    tables,
)
from flashpool._backends.cpu.shared.pixels import Channels, Pixels
from flashpool._backends.cpu.shared.tensors import Tensors
from flashpool._backends.cpu.shared.walks import Blocks

COLUMNS_PER_TILE = 64
ROWS_PER_TILE = 128
FEWEST_TASKS = 16


class Tiling(NamedTuple):
    job: Job
    down: AxisPass
    across: AxisPass
    rows: Blocks
    columns: Blocks
    channels: Channels


def launch(job: Job, isa: InstructionSet) -> Launch | None:
    """None if one window is too wide for the scratch memory."""
    reducer, (depth, height, width) = job.reducer, job.axes
    down, across = AxisPass.along(height, job), AxisPass.along(width, job)
    rows = Blocks.of(height.targets, min(down.group, ROWS_PER_TILE))
    columns = Blocks.of(width.targets, max(COLUMNS_PER_TILE, 4 * across.group))
    tiles = job.images * depth.targets * rows.number * columns.number
    channels = Channels.of(job, isa, 4 // len(reducer.members), split=tiles < FEWEST_TASKS)
    group = channels.width.total
    scratch = regions(reducer, rows.size * width.reach(columns.size) * group, columns.size * group)
    scratch += (Pixels.staging_bytes(job, isa, columns.size, group),)
    if sum(scratch) > SCRATCH_LIMIT:
        return None
    tiling = Tiling(job, down, across, rows, columns, channels)
    return Launch(kernel, tiling, job.tensors, tiles * channels.blocks, job.work, scratch)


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

    def down(self, column: Value) -> Line:
        job, vector = self.tiling.job, self.tiling.channels.width
        start = job.source_offset(self.image, 0, 0, column) + self.channel

        def element(level: Operand, row: Operand) -> State:
            offset = start + job.source_offset(0, level, row, 0)
            self.tensors.prefetch(offset + vector.total, vector.total)
            state = self.tensors.read(offset, vector)
            self.tensors.watch(state)
            return marked(job, state, level, row)

        slot = functools.partial(self.slot, column=column)
        return Line(element, slot, lambda row, state: self.reduced.store(slot(row), state))

    def across(self, row: Value, line: Value, pixels: Pixels) -> Line:
        job, vector = self.tiling.job, self.tiling.channels.width
        depth, height, width = job.axes
        row_place = join(depth.target_place(self.level), height.target_place(row))

        def element(column: Value) -> State:
            return job.reducer.mark(
                self.reduced.load(self.slot(row, column), vector), width.source_place(column), Place()
            )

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
            sweep(
                down,
                tile.rows,
                map(tile.down, loop(*tile.hull)),
                reduced,
                reducer,
                vector,
                (depth.span(level),),
            )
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
                sweep(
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
