"""Large, adaptive or widely strided windows where there are few channels or none.

Depth and height are reduced with lanes along the rows. The rows that result are transposed, so that the width
is reduced with one row in each lane, by the same code, and then transposed back.
"""

from collections.abc import Iterator
from typing import NamedTuple

from flashpool._cpu.jit.control import loop, unravel
from flashpool._cpu.jit.launch import Fixed, Launch, Worker
from flashpool._cpu.jit.memory import Table
from flashpool._cpu.jit.shuffles import BLOCK_BYTES, transpose
from flashpool._cpu.jit.target import Target
from flashpool._cpu.jit.values import Operand, Value, Width, lane_numbers
from flashpool._cpu.job import Job
from flashpool._cpu.kernels.passes import SCRATCH_LIMIT, Line, Pass, marked, regions, sweep, tables
from flashpool._cpu.kernels.tensors import Tensors
from flashpool._cpu.kernels.walks import Blocks, round_up
from flashpool._cpu.reducers import State
from flashpool._cpu.windows import Place, join
from flashpool._geometry import ceil_divide, smaller

ROW_ELEMENTS = 512
TILE_BYTES = 16 * 1024


class Tiling(NamedTuple):
    """A tile is some columns of one band of rows, or of all the rows of several sheets (levels of images)."""

    job: Job
    down: Pass
    across: Pass
    sheets: Blocks
    rows: Blocks
    columns: Blocks
    strip: Width  # the elements of a row that the first pass takes together
    stack: Width  # the rows that the second pass takes together
    pitch: Operand
    ahead: Operand


def launch(job: Job, target: Target) -> Launch | None:
    """None if one window is too wide for the scratch memory."""
    job = job.with_images_as_rows()
    reducer, (depth, height, width) = job.reducer, job.axes
    down, across = Pass.along(height, job.small), Pass.along(width, job.small)
    lanes, registers = target.lanes(reducer.lane), 1 if job.small or reducer.is_costly else 4
    stack = Width(lanes, min(registers, max(32 // lanes, 1)))

    # A run of columns reads again what it shares with the run before, so it is several windows long.
    shared = max(width.reach(1) * width.targets // width.sources - 1, 0)
    columns = Blocks.of(
        width.targets,
        max(ROW_ELEMENTS // job.channels * width.targets // max(width.sources, width.targets), 4 * shared),
    )
    length = width.reach(columns.size) * job.channels
    vectors = ceil_divide(length, lanes)
    strip = Width(lanes, ceil_divide(vectors, ceil_divide(vectors, registers)))
    # An odd number of vectors keeps the rows of a column in different sets of the cache.
    pitch = (round_up(vectors, strip.registers) | 1) * lanes

    fitting = min(TILE_BYTES // (pitch * reducer.lane.itemsize * len(reducer.members)), 128)
    tile_rows = max(fitting, min(down.group, 256), stack.total) // stack.total * stack.total
    rows = Blocks(int(height.targets), tile_rows, ceil_divide(height.targets, tile_rows))
    all_sheets = int(job.images * depth.targets)
    sheets = Blocks.of(
        all_sheets, min(tile_rows // height.targets, max(all_sheets // 16, stack.total // height.targets))
    )

    results = round_up(columns.size * job.channels, lanes) + lanes
    scratch = regions(reducer, tile_rows * pitch, max(pitch, results) * stack.total, results * stack.total)
    if sum(scratch) > SCRATCH_LIMIT:
        return None
    ahead = max(min(height.longest, 16) * width.sources * job.channels, 1024)
    tiling = Tiling(job, down, across, sheets, rows, columns, strip, stack, pitch, ahead)
    return Launch(
        kernel, tiling, job.tensors, sheets.number * rows.number * columns.number, job.work, scratch
    )


def _transpose(
    source: Table,
    source_pitch: Operand,
    rows: Operand,
    columns: Operand,
    lanes: int,
    destination: Table,
    pitch: Operand,
) -> None:
    """Rows are rounded up to whole vectors, and columns to whole blocks."""
    block = Width(BLOCK_BYTES // source.buffers[0].dtype.itemsize)
    for origin, result in zip(source.buffers, destination.buffers, strict=True):
        for row in loop(0, rows, lanes):
            for column in loop(0, columns, block.lanes):
                corner = origin.at(row * source_pitch + column)
                transposed = transpose([corner.load(line * source_pitch, block) for line in range(lanes)])
                for number, vector in enumerate(transposed):
                    result.store((column + number) * pitch + row, vector)


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    job, down, across, sheets, rows, columns, strip, stack, pitch, ahead = tiling
    reducer, channels, (depth, height, width) = job.reducer, job.channels, job.axes
    tensors, vector = Tensors(job, worker.tensors, strip.lanes), Width(strip.lanes)
    reduced, turned, results = tables(reducer, worker.scratch)

    def reduce_down(
        sheet: Value, band: tuple[Value, Value], low: Value, length: Value, first_slot: Value
    ) -> None:
        image, level = unravel(sheet, depth.targets)

        def lines() -> Iterator[Line]:
            for start in loop(0, length, strip.total):

                def element(source_level: Operand, row: Operand) -> State:
                    line = (image * depth.sources + source_level) * height.sources + row
                    offset = (line * width.sources + low) * channels + start
                    tensors.prefetch(offset + ahead, strip.total)
                    state = tensors.read_near(offset, strip)
                    tensors.watch(state)
                    return marked(job, state, source_level, row)

                def slot(row: Value) -> Value:
                    return (first_slot + row - band[0]) * pitch + start

                yield Line(element, slot, lambda row, state: reduced.store(slot(row), state))

        sweep(down, band, lines, reduced, reducer, strip, outer=(depth.span(level),))

    def reduce_across(run: tuple[Value, Value], low: Value) -> None:
        def lines() -> Iterator[Line]:
            for channel in loop(0, channels):

                def element(column: Value) -> State:
                    state = turned.load(((column - low) * channels + channel) * stack.total, stack)
                    return reducer.mark(state, width.source_place(column), Place())

                def slot(column: Value) -> Value:
                    return ((column - run[0]) * channels + channel) * stack.total

                yield Line(element, slot, lambda column, state: results.store(slot(column), state))

        sweep(across, run, lines, results, reducer, stack, ordered=False)

    def write(first_line: Value, count: Value, first_column: Value, length: Value, pitch: Value) -> None:
        for start in loop(0, length, vector.lanes):
            column = (lane_numbers(vector, job.position) + start) // channels + first_column
            column_place = width.target_place(column.clamp(max=width.targets - 1))
            for number in loop(0, count):
                _, level, row = unravel(first_line + number, depth.targets, height.targets)
                place = join(depth.target_place(level), height.target_place(row), column_place)
                offset = ((first_line + number) * width.targets + first_column) * channels + start
                tensors.write(offset, turned.load(number * pitch + start, vector), place, length - start)

    for task in loop(worker.first, worker.end):
        group, band_number, run_number = unravel(task, rows.number, columns.number)
        (first_sheet, end_sheet), band, run = (
            sheets.bounds(group),
            rows.bounds(band_number),
            columns.bounds(run_number),
        )
        low, high = width.hull(*run)
        length, result_length, band_rows = (
            (high - low) * channels,
            (run[1] - run[0]) * channels,
            band[1] - band[0],
        )
        for sheet in loop(first_sheet, end_sheet):
            reduce_down(sheet, band, low, length, (sheet - first_sheet) * band_rows)
        tile_rows = (end_sheet - first_sheet) * band_rows
        for row in loop(0, tile_rows, stack.total):
            count, result_pitch = (
                smaller(tile_rows - row, stack.total),
                (ceil_divide(result_length, vector.lanes) | 1) * vector.lanes,
            )
            _transpose(reduced.at(row * pitch), pitch, count, length, vector.lanes, turned, stack.total)
            reduce_across(run, low)
            _transpose(results, stack.total, result_length, count, vector.lanes, turned, result_pitch)
            write(first_sheet * height.targets + band[0] + row, count, run[0], result_length, result_pitch)
    return tensors.saw_nan
