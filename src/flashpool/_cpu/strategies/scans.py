"""Long windows at a stride of 1 along a row, such as a moving average. Lanes run along the row.

Windows are taken in groups that are shorter than a window, so all of a group share a middle part. Each window
is then its own suffix of what lies before the middle, the middle, and its own prefix of what lies after it.
For windows of 6 in groups of 4:

    the row     a b c d | e | f g h i
    window 0    a b c d   e   f
    window 1      b c d   e   f g
    window 2        c d   e   f g h
    window 3          d   e   f g h i

Suffixes and prefixes are running totals, which take four shifts in a register of 16 lanes. So the cost does
not depend on the window, and only the suffixes of one group need scratch memory.
"""

from typing import NamedTuple

from flashpool._core.geometry import ceil_divide, larger, smaller
from flashpool._cpu.reducers import Place, Reducer, State, join
from flashpool._cpu.shared.costs import Rates
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.passes import SCRATCH_LIMIT, regions, tables
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import Blocks, round_up
from flashpool._jit.control import Variable, loop, unravel
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker, unfixed
from flashpool._jit.memory import Part
from flashpool._jit.shuffles import pick
from flashpool._jit.values import Operand, Value, Width, lane_numbers, where

PREFETCH_BYTES = 4096


class Tiling(NamedTuple):
    job: Job
    groups: Blocks
    vector: Width

    @property
    def longest_chain(self) -> int:
        return unfixed(self.job.axes[2].longest // self.vector.lanes + 12)


def takes(job: Job, isa: InstructionSet) -> bool:
    depth, height, width = job.axes
    return (
        job.has_plain_rows
        and depth.is_unit
        and height.is_unit
        and width.slides
        and width.axis.stride == width.axis.dilation == 1
        and min(width.axis.kernel - 1, width.axis.outputs) >= isa.lanes(job.reducer.lane)
    )


def launch(job: Job, isa: InstructionSet) -> Launch:
    reducer, (depth, height, width), lanes = job.reducer, job.axes, isa.lanes(job.reducer.lane)
    job = job._replace(axes=(depth, height, width.fixing("stride")))
    fitting = SCRATCH_LIMIT // sum(regions(reducer, 1))
    size = max(min(width.axis.kernel - 1, fitting, round_up(width.targets, lanes)) // lanes, 1) * lanes
    groups = Blocks(width.targets, size, ceil_divide(width.targets, size))
    tiling = Tiling(job, groups, Width(lanes))
    return Launch(kernel, tiling, job.tensors, job.images * groups.number, job.work, regions(reducer, size))


def cost(tiling: Tiling, rates: Rates) -> float:
    job, groups, (lanes, _) = tiling
    width, levels = job.axes[2], lanes.bit_length() - 1
    scan = rates.step + rates.prices.span + rates.read + rates.keep + rates.position + rates.place(width)
    scan += (levels + 1) * (rates.shuffle + rates.wait) + (levels + 2) * rates.combine
    vectors = ceil_divide(width.targets, lanes)
    middles = groups.number * ceil_divide(max(width.longest - 1 - min(groups.size, width.targets), 0), lanes)
    scratch = rates.scratch(sum(regions(job.reducer, groups.size)))
    written = 2 * scratch + rates.combine + rates.write + rates.partial
    return job.images * ((2 * vectors + middles) * scan + vectors * written)


class _Scan:
    """A running total over vectors that come from left to right, or from right to left."""

    def __init__(self, reducer: Reducer, identity: State, leftward: bool) -> None:
        self._reducer, self._lanes, self._leftward = reducer, identity[0].lanes, leftward
        self._identity = identity
        self._carried = Variable(self._identity)

    def _extended(self, total: State, state: State) -> State:
        return self._reducer.combine(*((state, total) if self._leftward else (total, state)))

    def take(self, state: State) -> State:
        """Each lane combined with all that came before it."""
        lanes = self._lanes
        for distance in (1 << level for level in range(lanes.bit_length() - 1)):
            pairs = zip(state, self._identity, strict=True)
            if self._leftward:
                behind = tuple(pick(own, range(distance, lanes + distance), none) for own, none in pairs)
            else:
                behind = tuple(
                    pick(none, range(lanes - distance, 2 * lanes - distance), own) for own, none in pairs
                )
            state = self._extended(behind, state)
        whole = tuple(pick(member, [0 if self._leftward else lanes - 1] * lanes) for member in state)
        state = self._extended(self._carried.value, state)
        self._carried.value = self._extended(self._carried.value, whole)
        return state


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    job, groups, vector = tiling
    reducer, width, lanes = job.reducer, job.axes[2], vector.lanes
    tensors, (suffixes,) = Tensors(job, worker.tensors, lanes), tables(reducer, worker.scratch)

    # Hidden behind a test that always holds. LLVM shifts zeros in with AVX-512's expand, which is slow.
    identity = tuple(where(worker.end > 0, member, 1) for member in reducer.identity(vector))

    def read(row: Value, first: Value, end: Operand) -> State:
        """The sources from `first` on. Padding, and whatever lies from `end` on, count for nothing."""
        columns = lane_numbers(vector) + first
        state = tensors.read_near(row + first.clamp(-lanes, width.sources), vector)
        tensors.watch(state)
        place = width.source_place(columns.clamp(0, width.sources - 1))
        return reducer.add_position(reducer.keep(columns.within(end), state), place, Place())

    for task in loop(worker.first, worker.end):
        image, group = unravel(task, groups.number)
        (first, end), row = groups.bounds(group), job.source_offset(image, 0, 0, 0)
        left, length = first - width.lead, round_up(end - first, lanes)
        suffix, prefix = (_Scan(reducer, identity, leftward) for leftward in (True, False))
        for start in loop(length - lanes, -1, -lanes):
            suffixes.store(start, suffix.take(read(row, left + start, width.sources)))
        last = left + width.axis.kernel - 1  # of the first window
        middle_end = smaller(last, width.sources)
        for start in loop(larger(left + length, 0), middle_end, lanes):
            prefix.take(read(row, start, middle_end))
        for start in loop(0, length, lanes):
            offset, ahead = (
                job.target_offset(image, 0, 0, first + start),
                PREFETCH_BYTES // reducer.dtype.itemsize,
            )
            tensors.prefetch(row + last + start + ahead, lanes)
            tensors.prefetch_results(offset + ahead, lanes)
            state = reducer.combine(
                suffixes.load(start, vector), prefix.take(read(row, last + start, width.sources))
            )
            column = (lane_numbers(vector) + (first + start)).clamp(max=width.targets - 1)
            place = join(*(each.target_place(at) for each, at in zip(job.axes, (0, 0, column), strict=True)))
            tensors.write(offset, state, place, Part(vector, end - first - start))
    return tensors.saw_nan
