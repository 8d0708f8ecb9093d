"""Short windows at a long stride, in the default layout. Lanes run along the width, with one window in each.

A tap of a vector of windows is loaded lane by lane, a stride apart. For windows of 2 at a stride of 8:

    the row      a b . . . . . . i j . . . . . . q r . . .
    first taps   a i q ...
    second taps  b j r ...

It reads nothing between the windows. Unlike `gather` it works out no geometry for each lane, so it needs rows
that have a vector's worth of windows and no padding.
"""

from typing import NamedTuple

from flashpool._core.geometry import ceil_divide, smaller
from flashpool._cpu.reducers import Place, State, join
from flashpool._cpu.shared.axes import Span
from flashpool._cpu.shared.costs import Rates, mean_taps
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.outputs import MOST_GATHERED_LANES
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import Cuts, fold
from flashpool._jit.control import loop, unravel
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Launch, Worker, unfixed
from flashpool._jit.memory import CACHE_LINE
from flashpool._jit.values import Operand, Value, Width, lane_numbers

WINDOWS_PER_TASK = 1024
UNROLLED_TAPS = 12
PREFETCH_BYTES, FEWEST_WINDOWS_AHEAD = 4096, 32


class Tiling(NamedTuple):
    job: Job
    columns: Cuts
    vector: Width
    ahead: Operand  # how far past a window to prefetch
    sharing: int  # so many windows lie in one line of the cache, and need one prefetch

    @property
    def longest_chain(self) -> int:
        return self.job.longest_window


def _lanes(job: Job, isa: InstructionSet) -> int:
    return min(isa.lanes(job.reducer.lane), MOST_GATHERED_LANES)


def takes(job: Job, isa: InstructionSet) -> bool:
    width = job.axes[2]
    is_plain = job.has_plain_rows and job.broadcasting is None
    return (
        is_plain and not job.backward and width.slides and width.whole and width.targets >= _lanes(job, isa)
    )


def launch(job: Job, isa: InstructionSet) -> Launch:
    (depth, height, width), lanes = job.axes, _lanes(job, isa)
    if width.axis.kernel <= UNROLLED_TAPS and not job.reducer.is_costly:
        job = job._replace(axes=(depth, height, width.fixing("kernel")))
    step = width.axis.stride * job.reducer.dtype.itemsize
    ahead = max(PREFETCH_BYTES // step, FEWEST_WINDOWS_AHEAD) * width.axis.stride
    sharing = min(1 << max(CACHE_LINE // step, 1).bit_length() - 1, lanes)
    columns = Cuts.of(width.targets, max(WINDOWS_PER_TASK, lanes))
    tiling = Tiling(job, columns, Width(lanes), unfixed(ahead), Fixed(sharing))
    return Launch(kernel, tiling, job.tensors, job.lines * columns.number, job.work)


def cost(tiling: Tiling, rates: Rates) -> float:
    job, _, (lanes, _) = tiling[:3]
    depth, height, width = job.axes
    element = len(job.reducer.signature.sources) * lanes * rates.prices.lane + rates.lift + rates.position
    line = rates.step + width.axis.kernel * (element + rates.combine)
    window = mean_taps(depth) * mean_taps(height) * line + rates.loop + rates.place(width) + rates.write
    return job.lines * ceil_divide(width.targets, lanes) * window


def _reduce(tiling: Tiling, tensors: Tensors, image: Value, outer: list[Span], column: Value) -> State:
    job, _, vector, ahead, sharing = tiling
    reducer, (depth, height, width) = job.reducer, job.axes
    stride, starts = width.axis.stride, width.axis.start(lane_numbers(vector) + column)

    def line(level: Operand, row: Operand) -> State:
        corner = job.source_offset(image, level, row, width.axis.start(column))
        for lane in range(0, vector.lanes, sharing):
            tensors.prefetch(corner + ahead + lane * stride, 1)

        def element(tap: Operand) -> State:
            state = tensors.read_spaced(corner + tap * width.axis.dilation, stride, vector.lanes)
            tensors.watch(state)
            # Tags count from the window's own first column, which makes them constants.
            return reducer.add_position(
                state, Place(tap if width.by_tap else tap * width.axis.dilation), Place()
            )

        place = join(depth.source_place(level), height.source_place(row), width.source_place(starts))
        return reducer.add_position(
            fold(reducer, vector, [Span(0, width.axis.kernel)], element), place, Place()
        )

    return fold(reducer, vector, outer, line)


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    job, columns, vector = tiling[:3]
    tensors, (depth, height, width) = Tensors(job, worker.tensors, vector.lanes), job.axes
    for task in loop(worker.first, worker.end):
        image, level, row, run = unravel(task, depth.targets, height.targets, columns.number)
        (first, end), outer = columns.bounds(run), [depth.span(level), height.span(row)]
        row_place = join(depth.target_place(level), height.target_place(row))
        for start in loop(first, end, vector.lanes):
            column = smaller(start, end - vector.lanes)  # The last vector steps back over the one before.
            state = _reduce(tiling, tensors, image, outer, column)
            place = join(row_place, width.target_place(lane_numbers(vector) + column))
            tensors.write(job.target_offset(image, level, row, column), state, place)
    return tensors.saw_nan
