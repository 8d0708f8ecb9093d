"""Large, adaptive or widely strided windows where there are few channels or none, one axis at a time.

Reducing down is easy with lanes along a row, since every lane then has the same window. To make reducing
across as easy, the rows that result are transposed, so that each lane holds one of them:

    input     down      transposed   across    transposed back
    a b c d
    e f g h   A B C D   A E          AB EF     AB CD
    i j k l   E F G H   B F          CD GH     EF GH
    m n o p             C G
                        D H

Here the windows are 2x2, A is a with e, and each line is a vector. Both passes are `passes.reduce_along`.
"""

import functools
import math
from typing import NamedTuple

from flashpool._core.geometry import ceil_divide, larger, smaller
from flashpool._cpu.reducers import Place, State, join
from flashpool._cpu.shared.axes import Span
from flashpool._cpu.shared.costs import Rates, mean_taps
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.passes import (
    SCRATCH_LIMIT,
    AxisPass,
    Line,
    reduce_along,
    regions,
    tables,
    transpose_table,
    with_positions,
)
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import Blocks, fold, round_up
from flashpool._jit.control import loop, stepping, unravel
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Launch, Worker, unfixed
from flashpool._jit.memory import Part
from flashpool._jit.shuffles import BLOCK_BYTES
from flashpool._jit.values import Operand, Value, Width, lane_numbers, where

MOST_CHANNELS = 64
ROW_ELEMENTS = 512
TILE_BYTES = 16 * 1024
FEWEST_TASKS = 16
AHEAD_ELEMENTS, ROWS_AHEAD = 1024, 16


class Tiling(NamedTuple):
    """A tile is some columns of one band of rows, or of all the rows of several sheets (levels of images).

    The width is reduced where there are fewer rows: a gradient that gains rows gains them last.
    """

    job: Job
    down: AxisPass
    across: AxisPass
    down_last: bool
    sheets: Blocks
    rows: Blocks
    columns: Blocks
    strip: Width  # the elements of a row that a pass down takes together
    stack: Width  # the rows that the pass across takes together
    pitch: Operand
    ahead: Operand

    @property
    def longest_chain(self) -> int:
        return self.job.axes[0].longest * self.down.longest_chain + self.across.longest_chain


def takes(job: Job, isa: InstructionSet) -> bool:
    return not (job.planar or job.has_gaps) and job.channels <= MOST_CHANNELS


def _cut_columns(job: Job, elements: int) -> Blocks:
    """A run of columns reads again what it shares with the run before, so it is several windows long."""
    width = job.axes[2]
    shared = larger(width.reach(1) * width.targets // width.sources - 1, 0)
    fitting = elements // job.channels * width.targets // larger(width.sources, width.targets)
    return Blocks.of(width.targets, larger(fitting, 4 * shared))


def _cut_rows(job: Job, held: int, stacked: int, down_last: bool) -> tuple[Blocks, Blocks]:
    """Groups of sheets and bands of rows that need no more than `held` rows of scratch memory."""
    depth, height, _ = job.axes
    band, sheet_rows = held, height.targets
    if down_last:
        band, sheet_rows = (
            larger((held - height.longest - 2) * height.targets // height.sources, 1),
            height.sources,
        )
        while height.reach(band) > held:
            band //= 2
    rows = Blocks(unfixed(height.targets), band, ceil_divide(height.targets, band))
    sheets = job.images * depth.targets
    together = smaller(held // sheet_rows, larger(sheets // FEWEST_TASKS, stacked // sheet_rows))
    return Blocks.of(sheets, together if rows.number == 1 else 1), rows


def launch(job: Job, isa: InstructionSet) -> Launch | None:
    """None if one window is too wide for the scratch memory."""
    job = job.with_images_as_rows()
    reducer, (_, height, width) = job.reducer, job.axes
    gains_rows = height.targets >= 1.5 * height.sources and height.longest <= 4
    # Going down last keeps all the rows between a target's first source and its last, which dilation spreads.
    down_last = job.backward and gains_rows and not job.small and height.reach(1) <= 16
    down, across = (
        AxisPass(height, Fixed(1)) if down_last else AxisPass.along(height, job),
        AxisPass.along(width, job),
    )

    lanes, registers = isa.lanes(reducer.lane), 1 if job.small or reducer.is_costly else 4
    # A scan down costs the same for any window only if a tile holds all the rows of its group.
    room = SCRATCH_LIMIT // 2 // sum(regions(reducer, 1))
    columns = _cut_columns(job, smaller(ROW_ELEMENTS, larger(room // down.group // 2, lanes)))
    read = ceil_divide(width.reach(columns.size) * job.channels, lanes)
    written = ceil_divide(columns.size * job.channels, lanes)
    vectors = written if down_last else read
    strip = Width(lanes, ceil_divide(vectors, ceil_divide(vectors, registers)))
    # A scan with tags is a long chain of comparisons, which takes more rows in step to hide.
    stacked = 64 if across.scans and len(reducer.members) > 1 else 32
    stack = Width(lanes, min(registers, max(stacked // lanes, 1), ceil_divide(job.lines, lanes)))

    # An odd number of vectors keeps the rows of a column in different sets of the cache.
    pitch = (round_up(larger(read, written), strip.registers) | 1) * lanes
    fitting = smaller(TILE_BYTES // (pitch * reducer.lane.itemsize * len(reducer.members)), 128)
    held = larger(
        fitting // stack.total * stack.total, round_up(smaller(down.group, room // pitch + 1), stack.total)
    )
    if down_last:
        held = larger(held, round_up(height.reach(1), stack.total))
    scratch = regions(reducer, held * pitch, read * lanes * stack.total, written * lanes * stack.total)
    if sum(scratch) > SCRATCH_LIMIT:
        return None
    sheets, rows = _cut_rows(job, held, stack.total, down_last)

    # A scan takes a wide row strip by strip. Otherwise memory is read in about its own order.
    ahead = larger(smaller(height.longest, ROWS_AHEAD) * width.sources * job.channels, AHEAD_ELEMENTS)
    if down.scans and vectors > strip.registers:
        ahead = strip.total
    tiling = Tiling(job, down, across, down_last, sheets, rows, columns, strip, stack, pitch, ahead)
    tasks = sheets.number * rows.number * columns.number
    return Launch(kernel, tiling, job.tensors, tasks, job.work, scratch)


def cost(tiling: Tiling, rates: Rates) -> float:
    job, down, across, down_last, sheets, rows, columns, strip, stack, pitch, _ = tiling
    (depth, height, width), lanes, reducer = job.axes, strip.lanes, job.reducer
    targets, band = ceil_divide(columns.total, columns.number), ceil_divide(rows.total, rows.number)
    read, written = width.reach(targets) * job.channels, targets * job.channels
    count = sheets.total / sheets.number * (height.reach(band) if down_last else band)
    scratch = rates.scratch(sum(regions(reducer, int(count * pitch))))

    element = rates.read + rates.position
    if not depth.is_untouched:
        element = rates.folding(mean_taps(depth), strip.registers, element + rates.jump / strip.registers)
        element = (element + rates.prices.span) / strip.registers
    if down_last:
        gathering = count * ceil_divide(read, lanes) * (rates.step + element + scratch)
    else:
        strips = ceil_divide(read, strip.total)
        is_tall = down.scans or height.longest > ROWS_AHEAD
        element += rates.jump * (is_tall and strips > 1) / strip.registers
        line = down.cost(rates, band, strip.registers, element) + band * strip.registers * scratch
        gathering = count / band * (strips * line + 3 * rates.prices.span) + count * rates.span(height)

    turned = rates.scratch(sum(regions(reducer, (read + written) * stack.total)))
    transposing = len(reducer.members) * rates.transposing(reducer.lane, lanes) + turned + scratch
    block = BLOCK_BYTES // reducer.lane.itemsize
    crossing = ceil_divide(math.ceil(count), lanes) * round_up(read, block) * transposing
    crossing += ceil_divide(written, lanes) * round_up(math.ceil(count), block) * transposing
    line = across.cost(rates, targets, stack.registers, turned + rates.position, ordered=False)
    line += targets * stack.registers * turned + job.backward * mean_taps(width) * targets * rates.place(
        width
    )
    crossing += math.ceil(count / stack.total) * (job.channels * line + targets * rates.span(width))

    if down_last:
        line = rates.folding(mean_taps(height), strip.registers, scratch) + strip.registers * rates.write
        line = ceil_divide(written, strip.total) * line + strip.registers * rates.partial + rates.span(height)
        writing = sheets.total / sheets.number * band * line
    else:
        vector = rates.step + scratch + rates.write + rates.partial + (not job.backward) * rates.place(height)
        writing = ceil_divide(written, lanes) * (
            rates.loop + count * (vector + rates.jump * (written > lanes) / 4)
        )
    ends = rates.at_an_end(strip, width.sources * job.channels) * depth.overlap * min(height.overlap, 2)
    return sheets.number * rows.number * columns.number * (gathering + crossing + writing) + ends


class _Tile:
    """Writes the code for one task. `held` has a row of the tile in each of its rows, from sheet to sheet."""

    def __init__(self, tiling: Tiling, worker: Worker, tensors: Tensors, task: Value) -> None:
        self.tiling, self.job, self.tensors = tiling, tiling.job, tensors
        self.held, self.turned, self.crossed = tables(self.job.reducer, worker.scratch)
        group, band, run = unravel(task, tiling.rows.number, tiling.columns.number)
        self.sheets, self.rows = tiling.sheets.bounds(group), tiling.rows.bounds(band)
        self.columns, (_, height, width) = tiling.columns.bounds(run), self.job.axes
        self.left, right = width.hull(*self.columns)
        self.read = (right - self.left) * self.job.channels
        self.written = (self.columns[1] - self.columns[0]) * self.job.channels
        self.top, self.bottom = height.hull(*self.rows) if tiling.down_last else self.rows
        self.count = (self.sheets[1] - self.sheets[0]) * (self.bottom - self.top)

    def _slot(self, sheet: Value, start: Value, row: Value) -> Value:
        first = ((sheet - self.sheets[0]) * (self.bottom - self.top) - self.top) * self.tiling.pitch + start
        return first + row * self.tiling.pitch

    def _column_of_input(self, sheet: Value, levels: Operand, strip: Width, start: Value) -> Line:
        job, slot = self.job, functools.partial(self._slot, sheet, start)
        corner = job.source_offset(sheet // job.axes[0].targets, 0, 0, self.left) + start

        def element(level: Operand, row: Operand) -> State:
            offset = corner + job.source_offset(0, level, row, 0)
            # What lies past the end of a level is read now too. It is the next sheet's levels that come next.
            ahead, level_size = self.tiling.ahead, job.source_offset(0, 1, 0, 0)
            if not isinstance(levels, int) or levels > 1:
                ahead += where(
                    job.source_offset(0, 0, row, 0) + ahead >= level_size, (levels - 1) * level_size, 0
                )
            self.tensors.prefetch(offset + ahead, strip.total)
            state = self.tensors.read_near(offset, strip)
            self.tensors.watch(state)
            return with_positions(job, state, level, row)

        return Line(element, slot, lambda row, state: self.held.store(slot(row), state))

    def gather(self) -> None:
        """Reduces the depth, and the height unless that comes last."""
        tiling, reducer, depth = self.tiling, self.job.reducer, self.job.axes[0]
        down = AxisPass(self.job.unit_axis(), 1) if tiling.down_last else tiling.down
        strip = Width(tiling.strip.lanes) if tiling.down_last else tiling.strip
        for sheet in loop(*self.sheets):
            levels = depth.span(unravel(sheet, depth.targets)[1])
            lines = map(
                functools.partial(self._column_of_input, sheet, levels.length, strip),
                loop(0, self.read, strip.total),
            )
            reduce_along(down, (self.top, self.bottom), lines, self.held, reducer, strip, (levels,))

    def _channel(self, channel: Operand) -> Line:
        job, stack = self.job, self.tiling.stack

        def element(column: Value) -> State:
            state = self.turned.load(((column - self.left) * job.channels + channel) * stack.total, stack)
            return job.reducer.add_position(state, job.axes[2].source_place(column), Place())

        def slot(column: Value) -> Value:
            return ((column - self.columns[0]) * job.channels + channel) * stack.total

        return Line(element, slot, lambda column, state: self.crossed.store(slot(column), state))

    def cross(self) -> None:
        """Reduces the width of the rows that are held, in their place."""
        stack, pitch = self.tiling.stack, self.tiling.pitch
        for row in loop(0, self.count, stack.total):
            rows, count = self.held.at(row * pitch), smaller(self.count - row, stack.total)
            transpose_table(rows, pitch, (count, self.read), self.turned, stack.total)
            lines = map(self._channel, loop(0, self.job.channels))
            reduce_along(
                self.tiling.across, self.columns, lines, self.crossed, self.job.reducer, stack, ordered=False
            )
            transpose_table(self.crossed, stack.total, (self.written, count), rows, pitch)

    def write(self) -> None:
        job, vector, (depth, height, width) = self.job, Width(self.tiling.strip.lanes), self.job.axes
        first_line, pitch = self.sheets[0] * height.targets + self.top, width.targets * job.channels
        for start in loop(0, self.written, vector.lanes):
            column = (lane_numbers(vector, job.position) + start) // job.channels + self.columns[0]
            column_place = width.target_place(column.clamp(max=width.targets - 1))
            part = Part(vector, self.written - start)
            offsets = first_line * pitch + self.columns[0] * job.channels + start, pitch
            for line, slot, offset in stepping(
                first_line, first_line + self.count, (start, self.tiling.pitch), offsets
            ):
                _, level, row = unravel(line, depth.targets, height.targets)
                place = join(depth.target_place(level), height.target_place(row), column_place)
                self.tensors.write(offset, self.held.load(slot, vector), place, part)

    def write_down(self) -> None:
        """Reduces the height on the way out. Only gradients do, whose targets have no place to speak of."""
        job, strip, height = self.job, self.tiling.strip, self.job.axes[1]
        pitch, whole = job.axes[2].targets * job.channels, (self.written - 1) // strip.total * strip.total
        part = Part(strip, self.written - whole)

        def reduce(sheet: Value, rows: Span, start: Value) -> State:
            return fold(
                job.reducer, strip, [rows], lambda row: self.held.load(self._slot(sheet, start, row), strip)
            )

        for sheet in loop(*self.sheets):
            offsets = job.target_offset(0, sheet, self.rows[0], self.columns[0]), pitch
            for row, offset in stepping(*self.rows, offsets):
                rows = height.span(row)
                for start in loop(0, whole, strip.total):
                    self.tensors.prefetch_results(offset + start + self.tiling.ahead, strip.total)
                    self.tensors.write(offset + start, reduce(sheet, rows, start), Place())
                self.tensors.prefetch_results(offset + whole + self.tiling.ahead, strip.total)
                self.tensors.write(offset + whole, reduce(sheet, rows, whole), Place(), part)


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    tensors = Tensors(tiling.job, worker.tensors, tiling.strip.lanes)
    for task in loop(worker.first, worker.end):
        tile = _Tile(tiling, worker, tensors, task)
        tile.gather()
        tile.cross()
        if tiling.down_last:
            tile.write_down()
        else:
            tile.write()
    return tensors.saw_nan
