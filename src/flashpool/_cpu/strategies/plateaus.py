"""The gradient of long windows that do not tile their row. Lanes run along the elements.

Between one edge of a window and the next, every element lies in the same windows. So their shares are added
up once, in one lane, and stored across the whole plateau:

    window 0    a a a a a a
    window 1            b b b b b b
    gradient    a a a a + + b b b b 0 0       where + is a + b
"""

import math
from typing import NamedTuple

from flashpool._cpu.reducers import Place, State, join
from flashpool._cpu.shared.costs import Rates, mean_taps
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import Blocks, fold
from flashpool._jit.control import hopping, loop, unravel, when
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import Part
from flashpool._jit.values import SCALAR, Operand, Value, Width

ELEMENTS_PER_TASK = 16 * 1024
PREFETCH_BYTES = 8192


class Tiling(NamedTuple):
    job: Job
    columns: Blocks
    vector: Width

    @property
    def longest_chain(self) -> int:
        return self.job.longest_window


def takes(job: Job, isa: InstructionSet) -> bool:
    return job.backward and job.has_plain_rows and job.axes[2].axis.dilation == 1


def launch(job: Job, isa: InstructionSet) -> Launch:
    lanes = isa.lanes(job.reducer.lane)
    columns = Blocks.of(job.axes[2].targets, ELEMENTS_PER_TASK, lanes)
    return Launch(
        kernel, Tiling(job, columns, Width(lanes)), job.tensors, job.lines * columns.number, job.work
    )


def cost(tiling: Tiling, rates: Rates) -> float:
    job, _, (lanes, _) = tiling
    width = job.axes[2]
    count = width.plateaus
    share = rates.read + rates.position + sum(map(rates.place, job.axes))
    total = 3 * rates.span(width) + rates.folding(math.prod(map(mean_taps, job.axes)), 1, share)
    stores = width.targets // count // lanes * (rates.step + rates.rewrite) + rates.write + rates.partial
    return job.lines * count * (total + rates.loop + stores)


def _total(job: Job, tensors: Tensors, image: Value, *target: Operand) -> State:
    def share(*source: Operand) -> State:
        place = join(*(windows.source_place(at) for windows, at in zip(job.axes, source, strict=True)))
        return job.reducer.add_position(
            tensors.read(job.source_offset(image, *source), SCALAR), place, Place()
        )

    return fold(
        job.reducer, SCALAR, [each.span(at) for each, at in zip(job.axes, target, strict=True)], share
    )


def kernel(tiling: Tiling, worker: Worker) -> None:
    job, columns, vector = tiling
    tensors, (depth, height, width) = Tensors(job, worker.tensors, vector.lanes), job.axes
    for task in loop(worker.first, worker.end):
        image, level, row, run = unravel(task, depth.targets, height.targets, columns.number)
        line = job.target_offset(image, level, row, 0)
        for first, end in hopping(*columns.bounds(run), width.next_change):
            state = tuple(
                member.broadcast(vector) for member in _total(job, tensors, image, level, row, first)
            )
            whole = first + (end - first) // vector.lanes * vector.lanes
            for column in loop(first, whole, vector.lanes):
                tensors.prefetch_results(
                    line + column + PREFETCH_BYTES // job.reducer.dtype.itemsize, vector.lanes
                )
                tensors.write(line + column, state, Place())
            with when(whole < end):
                tensors.write(line + whole, state, Place(), Part(vector, end - whole))
