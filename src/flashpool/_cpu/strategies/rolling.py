"""Rolling statistics: long windows at a stride of 1 along rows.

Each lane gets a piece of a row, as in `signals`. That strategy and `separable` transpose states, and that
of a variance is eight times the size of a float32. This one transposes the tensors' own elements on the way
in and the results on the way out, so that states exist only during the scan. For windows of 3:

    the rows   a b c d e f      lane 0   a b c d   gives   a-c  b-d
               g h i j k l      lane 1   c d e f           c-e  d-f
                                lane 2   g h i j           g-i  h-j
"""

import functools
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide, sliding, smaller
from flashpool._cpu.reducers import State, join
from flashpool._cpu.shared.axes import AxisWindows
from flashpool._cpu.shared.costs import Rates
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.passes import SCRATCH_LIMIT, AxisPass, Line, reduce_along, regions, tables
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import Blocks
from flashpool._jit.control import loop, unravel
from flashpool._jit.floats import convert
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import Buffer, Part
from flashpool._jit.shuffles import BLOCK_BYTES, transpose
from flashpool._jit.values import Operand, Value, Width, integer_like, where

PIECE_TARGETS = 256


class Tiling(NamedTuple):
    job: Job
    across: AxisPass  # along one piece, whose padding holds the reducer's identity
    pieces: Blocks  # of one row's targets
    vector: Width

    @property
    def longest_chain(self) -> int:
        return self.across.longest_chain


def takes(job: Job, isa: InstructionSet) -> bool:
    depth, height, width = job.axes
    return (
        job.has_plain_rows
        and not (any(job.reducer.needs) if job.backward else job.reducer.needs.tag)
        and not job.reducer.misses_nan
        and job.reducer.lane.itemsize >= 4  # A lane also holds the number of its column.
        and depth.is_untouched
        and height.is_untouched
        and width.slides
        and width.axis.stride == width.axis.dilation == 1
    )


def launch(job: Job, isa: InstructionSet) -> Launch | None:
    """None if the windows are so long that the pieces would not fill the lanes, or fit in scratch memory."""
    reducer, width = job.reducer, job.axes[2]
    lanes, taps = isa.lanes(reducer.lane), width.axis.kernel
    # One window more than there are taps share a pair of scans, so a piece holds whole groups of that many.
    pieces = Blocks.of(width.targets, PIECE_TARGETS, min(taps + 1, width.targets))
    # At a stride of 1, the windows that hold an element follow each other just as a window's elements do.
    local = AxisWindows(sliding(pieces.size + taps - 1, taps, 1, 0, 0, 1, False), reducer.lane, whole=True)
    across = AxisPass.along(local.fixing("before", "after", "dilation"), job)
    lengths = local.sources, local.targets, local.targets
    scratch = tuple(
        (length + lanes) * lanes * dtype.itemsize
        for dtypes, length in zip(reducer.signature, lengths, strict=True)
        for dtype in dtypes
    ) + regions(reducer, across.group * lanes)
    if job.lines * pieces.number < lanes or sum(scratch) > SCRATCH_LIMIT:
        return None
    tasks = ceil_divide(job.lines * pieces.number, lanes)
    return Launch(kernel, Tiling(job, across, pieces, Width(lanes)), job.tensors, tasks, job.work, scratch)


def cost(tiling: Tiling, rates: Rates) -> float:
    job, across, pieces, (lanes, _) = tiling
    local, (sources, companions, results) = across.windows, job.reducer.signature
    staging = local.sources * sum(rates.transposing(dtype, lanes) + rates.prices.load for dtype in sources)
    staging += local.targets * sum(rates.transposing(dtype, lanes) for dtype in companions + results)
    element = len(sources) * rates.prices.scratch + rates.lift + (not job.axes[2].whole) * rates.keep
    scan = across.cost(rates, local.targets, 1, element) + local.targets * (rates.write + rates.partial)
    scan += local.targets * rates.place(job.axes[2])
    starts = lanes * (4 * rates.prices.span + rates.jump)
    return ceil_divide(job.lines * pieces.number, lanes) * (starts + staging + scan)


class _Piece(NamedTuple):
    """What one lane works on."""

    left: Value  # the column of its first source, which is negative in the padding
    source: Value
    target: Value
    length: Value  # in targets

    @staticmethod
    def numbered(tiling: Tiling, number: Value) -> "_Piece":
        """A lane past the last piece reads that one again, and writes nothing."""
        job, (depth, height, width) = tiling.job, tiling.job.axes
        last = job.lines * tiling.pieces.number - 1
        image, level, row, piece = unravel(
            smaller(number, last), depth.targets, height.targets, tiling.pieces.number
        )
        first, end = tiling.pieces.bounds(piece)
        left, count = first - width.lead, where(number <= last, end - first, 0)
        source, target = (
            job.source_offset(image, level, row, left),
            job.target_offset(image, level, row, first),
        )
        return _Piece(left, source, target, count)


def _block(dtype: DType, lanes: int) -> Width:
    return Width(min(BLOCK_BYTES // dtype.itemsize, lanes))


def _take_in(tensor: Buffer, starts: list[Value], count: Operand, stage: Buffer) -> None:
    """Stages `count` elements from each start on, with a start in each lane."""
    lanes, block = len(starts), _block(stage.dtype, len(starts))
    for column in loop(0, count, block.lanes):
        blocks = [tensor.near(start + column, block.lanes).load(0, block) for start in starts]
        for number, vector in enumerate(transpose(blocks)):
            stage.store((column + number) * lanes, vector)


def _give_out(stage: Buffer, pieces: list[_Piece], count: Operand, tensor: Buffer) -> None:
    lanes, block = len(pieces), _block(stage.dtype, len(pieces))
    for column in loop(0, count, lanes):
        for first in range(0, lanes, block.lanes):
            rows = transpose([stage.load((column + step) * lanes + first, block) for step in range(lanes)])
            for piece, row in zip(pieces[first:], rows, strict=False):
                tensor.store(piece.target + column, row, Part(row.width, piece.length - column))


def _scan(tiling: Tiling, worker: Worker, tensors: Tensors, pieces: list[_Piece]) -> None:
    job, across, _, vector = tiling
    reducer, width, local, lanes = job.reducer, job.axes[2], across.windows, vector.lanes
    pointers = iter(worker.scratch)
    sources, companions, results = (
        [Buffer(next(pointers), dtype) for dtype in dtypes] for dtypes in reducer.signature
    )
    (suffixes,) = tables(reducer, pointers)
    lefts = Buffer.on_stack(integer_like(reducer.lane), lanes)
    for lane, piece in enumerate(pieces):
        lefts.store(lane, piece.left.to(lefts.dtype))
    left = lefts.load(0, vector)

    def element(column: Value) -> State:
        state = reducer.lift(*(stage.load(column * lanes, vector) for stage in sources))
        if width.whole and not job.backward:
            return state
        return reducer.keep((left + column).within(width.sources), state)

    def slot(first: Value, column: Value) -> Value:
        """Only one group's suffixes are kept at a time."""
        return (column - first) * lanes

    def finish(column: Value, state: State) -> None:
        # The next task's pieces follow these in memory, so they are fetched while the arithmetic runs.
        tensors.prefetch(pieces[-1].source + local.targets + column * lanes, lanes)
        tensors.prefetch_results(pieces[-1].target + local.targets + column * lanes, lanes)
        targets = 0, 0, (left + width.lead + column).clamp(max=width.targets - 1)
        place = join(*(each.target_place(at) for each, at in zip(job.axes, targets, strict=True)))
        values = reducer.finalize(state, place, *(stage.load(column * lanes, vector) for stage in companions))
        for stage, value in zip(results, values, strict=True):
            stage.store(column * lanes, convert(value, stage.dtype))

    for tensor, stage in zip(tensors.sources, sources, strict=True):
        _take_in(tensor, [piece.source for piece in pieces], local.sources, stage)
    for tensor, stage in zip(tensors.companions, companions, strict=True):
        _take_in(tensor, [piece.target for piece in pieces], local.targets, stage)
    for first in loop(0, local.targets, across.group):
        line = Line(element, functools.partial(slot, first), finish)
        reduce_along(
            across, (first, smaller(first + across.group, local.targets)), [line], suffixes, reducer, vector
        )
    for tensor, stage in zip(tensors.results, results, strict=True):
        _give_out(stage, pieces, local.targets, tensor)


def kernel(tiling: Tiling, worker: Worker) -> None:
    lanes = tiling.vector.lanes
    tensors = Tensors(tiling.job, worker.tensors, lanes)
    for task in loop(worker.first, worker.end):
        _scan(
            tiling, worker, tensors, [_Piece.numbered(tiling, task * lanes + lane) for lane in range(lanes)]
        )
