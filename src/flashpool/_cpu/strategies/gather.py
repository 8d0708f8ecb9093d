"""Short windows that lie far apart or unevenly. Lanes run along the targets, and each loads its own sources.

For windows of 2 at a stride of 8, one vector of results is two vectors that are loaded lane by lane:

    the row      a b . . . . . . i j . . . . . . q r . . .
    first taps   a i q ...
    second taps  b j r ...

That is slow for each source, but it reads nothing between the windows, and its lanes are full for any shape.
"""

import functools
import operator
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide, smaller
from flashpool._cpu.reducers import Place, State, join
from flashpool._cpu.shared.axes import Span
from flashpool._cpu.shared.costs import Rates
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.outputs import MOST_GATHERED_LANES, Outputs, task_size, vectors
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import Blocks, fold
from flashpool._jit.control import loop
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import Part
from flashpool._jit.values import Operand, Value, Width


class Tiling(NamedTuple):
    job: Job
    targets: Blocks
    vector: Width

    @property
    def longest_chain(self) -> int:
        return self.job.longest_window


def takes(job: Job, isa: InstructionSet) -> bool:
    is_plain = not (job.planar or job.small) and job.broadcasting is None and job.position is DType.int32
    return is_plain and all(windows.congruence is None for windows in job.axes)


def launch(job: Job, isa: InstructionSet) -> Launch:
    targets = Blocks.of(job.images * job.channels * job.target_plane, task_size(job))
    tiling = Tiling(job, targets, Width(min(isa.lanes(job.reducer.lane), MOST_GATHERED_LANES)))
    return Launch(kernel, tiling, job.tensors, targets.number, job.work)


def cost(tiling: Tiling, rates: Rates) -> float:
    job, targets, (lanes, _) = tiling
    pooled = sum(not windows.is_unit for windows in job.axes)
    element = len(job.reducer.signature.sources) * lanes * (rates.prices.lane + rates.prices.scratch)
    element += rates.wait + rates.lift + rates.keep + rates.position + pooled * rates.prices.span
    # Each lane divides its number to find its own target.
    geometry = sum(rates.span(windows) + rates.place(windows) for windows in job.axes)
    geometry += (pooled + (job.channels > 1)) * 4 * rates.prices.span + rates.locating(job)
    window = (
        geometry
        + rates.prices.walk
        + rates.folding(job.longest_window, 1, element)
        + rates.write
        + rates.partial
    )
    return ceil_divide(targets.total, lanes) * window


def _reduce(tiling: Tiling, tensors: Tensors, targets: Outputs) -> State:
    job, _, vector = tiling
    spans = [windows.span(at) for windows, at in zip(job.axes, targets.position, strict=True)]

    def element(*taps: Operand) -> State:
        # A lane whose window is shorter than the longest loads some element of the plane, and discards it.
        position, real = [], []
        for windows, span, tap in zip(job.axes, spans, taps, strict=True):
            position.append(span.first + tap * span.step)
            if isinstance(span.length, Value) and span.length.lanes > 1:
                position[-1] = position[-1].clamp(0, windows.sources - 1)
                real.append(span.length > tap)
        state = tensors.gather(*targets.source_offsets(position))
        tensors.watch(state)
        if real:
            state = job.reducer.keep(functools.reduce(operator.and_, real), state)
        place = join(*(windows.source_place(at) for windows, at in zip(job.axes, position, strict=True)))
        return job.reducer.add_position(state, place, Place())

    longest = (smaller(windows.most, windows.sources) for windows in job.axes)
    return fold(job.reducer, vector, [Span(0, length) for length in longest], element)


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    job, blocks, vector = tiling
    tensors = Tensors(job, worker.tensors, vector.lanes)
    for task in loop(worker.first, worker.end):
        for targets in vectors(job, *blocks.bounds(task), vector.lanes):
            place = join(
                *(each.target_place(at) for each, at in zip(job.axes, targets.position, strict=True))
            )
            tensors.write(
                targets.offset, _reduce(tiling, tensors, targets), place, Part(vector, targets.remaining)
            )
    return tensors.saw_nan
