"""Windows that overlap much, with lanes along the channels: down the rows into scratch memory, then across."""

from collections.abc import Iterator
from typing import NamedTuple

from flashpool._cpu.jit.control import loop, unravel
from flashpool._cpu.jit.launch import Launch, Worker
from flashpool._cpu.jit.target import Target
from flashpool._cpu.jit.values import Operand, Value
from flashpool._cpu.job import Job
from flashpool._cpu.kernels.channels import ChannelGroups
from flashpool._cpu.kernels.passes import SCRATCH_LIMIT, Line, Pass, marked, regions, sweep, tables
from flashpool._cpu.kernels.tensors import Tensors
from flashpool._cpu.kernels.walks import Blocks
from flashpool._cpu.reducers import State
from flashpool._cpu.windows import Place, join

COLUMNS_PER_TILE = 64
ROWS_PER_TILE = 128


class Tiling(NamedTuple):
    job: Job
    down: Pass
    across: Pass
    rows: Blocks
    columns: Blocks
    groups: ChannelGroups


def launch(job: Job, target: Target) -> Launch | None:
    """None if one window is too wide for the scratch memory."""
    reducer, (depth, height, width) = job.reducer, job.axes
    down, across = Pass.along(height, job.small), Pass.along(width, job.small)
    rows = Blocks.of(height.targets, min(down.group, ROWS_PER_TILE))
    columns = Blocks.of(width.targets, max(COLUMNS_PER_TILE, 4 * across.group))
    tiles = job.images * depth.targets * rows.number * columns.number
    groups = ChannelGroups.of(
        job, target, 1 if reducer.is_costly else 4 // len(reducer.members), split=tiles < 16
    )
    lanes = groups.width.total
    scratch = regions(reducer, rows.size * width.reach(columns.size) * lanes, columns.size * lanes)
    if sum(scratch) > SCRATCH_LIMIT:
        return None
    return Launch(
        kernel,
        Tiling(job, down, across, rows, columns, groups),
        job.tensors,
        tiles * groups.blocks,
        job.work,
        scratch,
    )


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    job, down, across, rows, columns, groups = tiling
    reducer, vector, (depth, height, width) = job.reducer, groups.width, job.axes
    tensors = Tensors(job, worker.tensors, vector.lanes)
    reduced, suffixes = tables(reducer, worker.scratch)

    def reduce_tile(
        image: Value, level: Operand, band: tuple[Value, Value], run: tuple[Value, Value], channel: Value
    ) -> None:
        low, high = width.hull(*run)

        def slot(row: Value, column: Value) -> Value:
            return ((row - band[0]) * (high - low) + column - low) * vector.total

        def columns_of_tile() -> Iterator[Line]:
            for column in loop(low, high):

                def element(source_level: Operand, row: Operand) -> State:
                    line = (image * depth.sources + source_level) * height.sources + row
                    state = tensors.read((line * width.sources + column) * job.channels + channel, vector)
                    tensors.watch(state)
                    return marked(job, state, source_level, row)

                yield Line(
                    element,
                    lambda row: slot(row, column),
                    lambda row, state: reduced.store(slot(row, column), state),
                )

        def rows_of_tile() -> Iterator[Line]:
            for row in loop(*band):
                row_place = join(depth.target_place(level), height.target_place(row))

                def element(column: Value) -> State:
                    return reducer.mark(
                        reduced.load(slot(row, column), vector), width.source_place(column), Place()
                    )

                def finish(column: Value, state: State) -> None:
                    pixel = (level * height.targets + row) * width.targets + column
                    tensors.write_channels(
                        image, pixel, channel, state, join(row_place, width.target_place(column))
                    )

                yield Line(element, lambda column: (column - run[0]) * vector.total, finish)

        sweep(down, band, columns_of_tile, reduced, reducer, vector, outer=(depth.span(level),))
        sweep(across, run, rows_of_tile, suffixes, reducer, vector, ordered=False)

    for task in loop(worker.first, worker.end):
        image, level, band, run, block = unravel(
            task, depth.targets, rows.number, columns.number, groups.blocks
        )
        for channel in groups.of_block(block):
            reduce_tile(image, level, rows.bounds(band), columns.bounds(run), channel)
    return tensors.saw_nan
