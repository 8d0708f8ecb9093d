"""Windows that lie side by side along the width, in the default layout, reduced down before across.

Reducing down takes the rows as they lie in memory. Only its result is picked apart into a vector for each
tap, where `direct` picks apart every row. That matters if there is a mask, or a state has several members.
For windows of 2 by 2:

    row 0    a b c d         down   ae bf cg dh         across   ae cg
    row 1    e f g h                                             bf dh
"""

import functools
from typing import NamedTuple

from flashpool._core.geometry import ceil_divide
from flashpool._cpu.reducers import Reducer, State, join
from flashpool._cpu.shared.axes import Span
from flashpool._cpu.shared.costs import Rates, mean_taps
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import Blocks, fold, round_up
from flashpool._jit.control import Variable, both, loop, unravel
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker, unfixed
from flashpool._jit.memory import Part
from flashpool._jit.shuffles import concatenate, pick
from flashpool._jit.values import Operand, Value, Width, lane_numbers, side_by_side

WIDEST_WINDOW = 8
COLUMNS_PER_TASK = 4096


class Tiling(NamedTuple):
    job: Job
    columns: Blocks
    vector: Width

    @property
    def longest_chain(self) -> int:
        return unfixed(self.job.axes[1].longest + WIDEST_WINDOW)


def takes(job: Job, isa: InstructionSet) -> bool:
    """Tags would need the elements in their order."""
    depth, height, width = job.axes
    return (
        job.has_plain_rows
        and not (job.backward or job.reducer.needs.tag)
        and all(windows.slides for windows in job.axes)
        and 1 < width.axis.kernel == width.axis.extent == width.axis.stride <= WIDEST_WINDOW
        and width.targets >= isa.lanes(job.reducer.lane)
        and depth.longest == 1
        and height.axis.kernel <= height.axis.stride
        and height.axis.dilation == 1
    )


def launch(job: Job, isa: InstructionSet) -> Launch:
    (depth, height, width), lanes = job.axes, isa.lanes(job.reducer.lane)
    job = job._replace(axes=(depth, height, width.fixing("kernel", "stride")))
    columns = Blocks.of(width.targets, COLUMNS_PER_TASK // width.axis.stride, lanes)
    tiling = Tiling(job, columns, Width(lanes))
    return Launch(kernel, tiling, job.tensors, job.lines * columns.number, job.work)


def cost(tiling: Tiling, rates: Rates) -> float:
    job, columns, vector = tiling
    _, height, width = job.axes
    kernel = width.axis.kernel
    down = rates.folding(mean_taps(height), kernel, rates.read) + (not width.whole) * kernel * rates.keep
    odd = kernel // (kernel & -kernel)
    across = (2 * (kernel - odd) + odd * (odd - 1)) * rates.shuffle + (kernel - 1) * rates.combine
    written = rates.prices.span / 2 + rates.place(width) + rates.write + rates.partial
    return job.lines * ceil_divide(columns.total, vector.lanes) * (down + across + written)


def _across(reducer: Reducer, columns: State, taps: int) -> State:
    """Combines each `taps` neighbouring lanes. Halving them step by step takes the fewest shuffles."""
    if taps == 1:
        return columns
    factor = taps if taps % 2 else 2

    def phase(member: Value, first: int) -> Value:
        groups = (concatenate(member.registers[start : start + factor]) for start in range(0, taps, factor))
        return side_by_side([pick(group, range(first, factor * member.lanes, factor)) for group in groups])

    phases = (tuple(phase(member, first) for member in columns) for first in range(factor))
    return _across(reducer, functools.reduce(reducer.combine, phases), taps // factor)


def _band(tiling: Tiling, tensors: Tensors, task: Value) -> None:
    """Writes the code for some columns of one row of windows."""
    job, columns, vector = tiling
    (depth, height, width), reducer = job.axes, job.reducer
    image, level, row, run = unravel(task, depth.targets, height.targets, columns.number)
    (first, end), rows, loaded = columns.bounds(run), height.span(row), Width(vector.lanes, width.axis.kernel)
    row_place = join(depth.target_place(level), height.target_place(row))
    corner = job.source_offset(image, depth.span(level).first, rows.first, width.axis.start(first))
    reach = job.source_offset(0, 0, rows.length - 1, round_up(end - first, vector.lanes) * width.axis.stride)
    sources, is_direct = tensors.stretch(corner, reach)
    # The next row of windows is prefetched in the order of memory, which is faster than row beside row.
    ahead = Variable(corner + job.source_offset(0, 0, height.axis.stride, 0))

    def read(direct: bool, start: Value, line: Operand) -> State:
        tensors.prefetch(ahead.value, loaded.total)
        ahead.value += loaded.total
        offset = start + job.source_offset(0, 0, line, 0)
        if direct:
            state = reducer.lift(*(source.load(offset, loaded) for source in sources))
        else:
            state = tensors.read_near(corner + offset, loaded)
        tensors.watch(state)
        return state

    for direct in both(is_direct):
        for column in loop(first, end, vector.lanes):
            line = functools.partial(read, direct, (column - first) * width.axis.stride)
            down = fold(reducer, loaded, [Span(0, rows.length)], line)
            if not width.whole:
                down = reducer.keep(
                    (lane_numbers(loaded) + width.axis.start(column)).within(width.sources), down
                )
            place = join(row_place, width.target_place(lane_numbers(vector) + column))
            offset, part = job.target_offset(image, level, row, column), Part(vector, end - column)
            tensors.write(offset, _across(reducer, down, width.axis.kernel), place, part)


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    tensors = Tensors(tiling.job, worker.tensors, tiling.vector.lanes)
    for task in loop(worker.first, worker.end):
        _band(tiling, tensors, task)
    return tensors.saw_nan
