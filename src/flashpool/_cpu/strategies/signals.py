"""A few long rows, such as mono audio. Each lane gets a piece of one row.

`separable` puts a whole row in each lane, which here would leave most lanes empty. So the row is cut into
pieces that hold the same number of windows, and those are transposed in its place. For windows of 3 at a
stride of 2, with two in each piece:

    the row    a b c d e f g h i j k l m

    lane 0     a b c d e     gives  a-c  c-e
    lane 1     e f g h i            e-g  g-i
    lane 2     i j k l m            i-k  k-m

Padding is filled in with the reducer's identity, so even the first and last pieces have the same windows.
"""

from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide, larger, smaller
from flashpool._cpu.reducers import Place, State, join
from flashpool._cpu.shared.axes import AxisWindows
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
from flashpool._jit.control import both, loop, unravel
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Launch, Worker, unfixed
from flashpool._jit.memory import Part
from flashpool._jit.values import Operand, Value, Width, lane_numbers

MOST_CHANNELS = 16
PIECE_ELEMENTS = 96
WINDOWS_PER_PIECE = 4
"""A piece reads again what it shares with the piece before, so it is several windows long."""
STACKED_PIECES = 32


class Tiling(NamedTuple):
    job: Job
    across: AxisPass  # along one piece
    first_source: Operand  # of the first piece. It is negative where that starts in the padding
    advance: Operand  # from one piece's first source to the next one's
    pieces: Blocks  # of one row, in stacks
    stack: Width
    pitch: Operand
    ordered: bool

    @property
    def longest_chain(self) -> int:
        return unfixed(self.job.axes[0].longest * self.job.axes[1].longest + self.across.longest_chain)


def takes(job: Job, isa: InstructionSet) -> bool:
    is_plain = job.position is DType.int32 and not (job.small or job.planar or job.has_gaps)
    return is_plain and job.axes[2].slides and job.channels <= MOST_CHANNELS


def _piece(job: Job, lanes: int, stacked: int) -> tuple[AxisWindows, int, int]:
    """The windows of one piece, the first source of the first piece, and the distance between two."""
    width = job.axes[2]
    axis = width.axis
    wanted = larger(
        ceil_divide(PIECE_ELEMENTS, job.channels), WINDOWS_PER_PIECE * (axis.extent - axis.stride)
    )
    windows = ceil_divide(smaller(wanted, ceil_divide(axis.size, stacked)), axis.stride)
    plain = width._replace(radix=Fixed(0), divisor=Fixed(1), whole=not job.backward)
    if not job.backward:
        windows = round_up(windows, lanes)
        local = axis._replace(
            size=(windows - 1) * axis.stride + axis.extent, outputs=windows, before=0, after=0
        )
        return plain._replace(axis=local), -axis.before, windows * axis.stride
    earlier = larger((axis.extent - 1 - axis.before) // axis.stride, 0)  # windows that reach in from the left
    size, before = windows * axis.stride, axis.before + earlier * axis.stride
    local = axis._replace(size=size, outputs=(size - 1 + before) // axis.stride + 1, before=before, after=0)
    return plain._replace(axis=local), -earlier, windows


def launch(job: Job, isa: InstructionSet) -> Launch | None:
    """None if the windows are so long that a stack of pieces would not fit in scratch memory."""
    reducer, (depth, height, width) = job.reducer, job.axes
    lanes = isa.lanes(reducer.lane)
    stack = Width(lanes, 1 if reducer.is_costly else min(max(STACKED_PIECES // lanes, 1), 4))
    local, first_source, advance = _piece(job, lanes, stack.total)
    read, written = (ceil_divide(count * job.channels, lanes) for count in (local.sources, local.targets))
    pitch = (
        max(read, written) | 1
    ) * lanes  # odd, which keeps a column's rows in different sets of the cache
    scratch = regions(reducer, *(length * stack.total for length in (pitch, read * lanes, written * lanes)))
    if sum(scratch) > SCRATCH_LIMIT:
        return None
    count = ceil_divide(width.targets, local.targets)
    pieces = Blocks(count, stack.total, ceil_divide(count, stack.total))
    ordered = depth.longest == height.longest == 1
    tiling = Tiling(job, AxisPass.along(local, job), first_source, advance, pieces, stack, pitch, ordered)
    return Launch(kernel, tiling, job.tensors, job.lines * pieces.number, job.work, scratch)


def cost(tiling: Tiling, rates: Rates) -> float:
    job, across, _, _, pieces, stack, pitch, ordered = tiling
    (depth, height, width), local, lanes, reducer = job.axes, across.windows, stack.lanes, job.reducer
    read, written = local.sources * job.channels, local.targets * job.channels
    scratch = rates.scratch(sum(regions(reducer, (pitch + read + written) * stack.total)))
    outer = mean_taps(depth) * mean_taps(height)
    element = rates.read + rates.position
    element = rates.step + element if depth.is_unit and height.is_unit else rates.folding(outer, 1, element)
    piece = 2 * rates.loop + ceil_divide(read, lanes) * (
        element + job.backward * rates.place(width) + scratch
    )
    vector = rates.step + scratch + (not job.backward) * rates.place(width) + rates.write + rates.partial
    piece += ceil_divide(written, lanes) * vector
    transposing = len(reducer.members) * rates.transposing(reducer.lane, lanes) + 2 * scratch
    turning = (
        ceil_divide(pieces.total, lanes) * read + ceil_divide(written, lanes) * pieces.total
    ) * transposing
    line = across.cost(rates, local.targets, stack.registers, scratch, ordered)
    line += local.targets * (stack.registers * scratch + rates.span(local))
    return job.lines * (pieces.total * piece + turning + pieces.number * job.channels * line)


class _Stack:
    """Writes the code for one task, which is a stack of pieces of one row."""

    def __init__(self, tiling: Tiling, worker: Worker, tensors: Tensors, task: Value) -> None:
        self.tiling, self.job, self.tensors = tiling, tiling.job, tensors
        self.held, self.turned, self.crossed = tables(self.job.reducer, worker.scratch)
        (depth, height, _), self.local = self.job.axes, tiling.across.windows
        self.image, self.level, self.row, number = unravel(
            task, depth.targets, height.targets, tiling.pieces.number
        )
        self.first, self.end = tiling.pieces.bounds(number)
        self.vector = Width(tiling.stack.lanes)

    def _columns(self, first: Value, start: Value) -> Value:
        return (lane_numbers(self.vector) + start) // self.job.channels + first

    def _read(self, left: Value, start: Value, inside: bool) -> State:
        """One vector of a piece, reduced over depth and height."""
        job, (depth, height, width), columns = self.job, self.job.axes, self._columns(left, start)
        corner = job.source_offset(self.image, 0, 0, left) + start
        place = width.source_place(columns if inside else columns.clamp(0, width.sources - 1))

        def element(level: Operand, row: Operand) -> State:
            offset = corner + job.source_offset(0, level, row, 0)
            ahead = self.tiling.advance * job.channels * self.tiling.stack.total
            self.tensors.prefetch(offset + ahead, self.vector.total)
            state = self.tensors.read_near(offset, self.vector)
            self.tensors.watch(state)
            return with_positions(
                job, state if inside else job.reducer.keep(columns.within(width.sources), state), level, row
            )

        state = fold(job.reducer, self.vector, [depth.span(self.level), height.span(self.row)], element)
        return job.reducer.add_position(state, place, Place())

    def gather(self) -> None:
        tiling = self.tiling
        for piece in loop(self.first, self.end):
            left = piece * tiling.advance + tiling.first_source
            for inside in both((left >= 0) & (left + self.local.sources <= self.job.axes[2].sources)):
                for start in loop(0, self.local.sources * self.job.channels, self.vector.total):
                    self.held.store(
                        (piece - self.first) * tiling.pitch + start, self._read(left, start, inside)
                    )

    def _channel(self, channel: Operand) -> Line:
        stack = self.tiling.stack

        def slot(column: Value) -> Value:
            return (column * self.job.channels + channel) * stack.total

        return Line(
            lambda column: self.turned.load(slot(column), stack),
            slot,
            lambda column, state: self.crossed.store(slot(column), state),
        )

    def cross(self) -> None:
        tiling, channels, count = self.tiling, self.job.channels, self.end - self.first
        stack, reducer = tiling.stack, self.job.reducer
        transpose_table(
            self.held, tiling.pitch, (count, self.local.sources * channels), self.turned, stack.total
        )
        lines, bounds = map(self._channel, loop(0, channels)), (0, self.local.targets)
        reduce_along(tiling.across, bounds, lines, self.crossed, reducer, stack, ordered=tiling.ordered)
        transpose_table(
            self.crossed, stack.total, (self.local.targets * channels, count), self.held, tiling.pitch
        )

    def write(self) -> None:
        job, (depth, height, width), vector = self.job, self.job.axes, self.vector
        row_place = join(depth.target_place(self.level), height.target_place(self.row))
        ahead = self.local.targets * job.channels * self.tiling.stack.total
        for piece in loop(self.first, self.end):
            left = piece * self.local.targets
            length = smaller(self.local.targets, width.targets - left) * job.channels
            corner = job.target_offset(self.image, self.level, self.row, left)
            for start in loop(0, length, vector.total):
                place = width.target_place(self._columns(left, start).clamp(max=width.targets - 1))
                state = self.held.load((piece - self.first) * self.tiling.pitch + start, vector)
                self.tensors.prefetch_results(corner + start + ahead, vector.total)
                self.tensors.write(
                    corner + start, state, join(row_place, place), Part(vector, length - start)
                )


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    tensors = Tensors(tiling.job, worker.tensors, tiling.stack.lanes)
    for task in loop(worker.first, worker.end):
        stack = _Stack(tiling, worker, tensors, task)
        stack.gather()
        stack.cross()
        stack.write()
    return tensors.saw_nan
