"""The gradient of windows that follow each other through memory in long runs, as global pooling's do.

Lanes run along the elements of one window. All get the same share, so the kernel is one pass of stores:

    windows     A           B
    gradient    a a a a a   b b b b b      for a mean, a is A / 5
"""

from typing import NamedTuple

from flashpool._core.geometry import ceil_divide
from flashpool._cpu.reducers import Place
from flashpool._cpu.shared.axes import Counting
from flashpool._cpu.shared.costs import Rates
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import Blocks
from flashpool._jit.control import loop, unravel, when
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import Part
from flashpool._jit.values import Width

ELEMENTS_PER_TASK = 16 * 1024
SHORTEST_RUN = 8
PREFETCH_BYTES = 8192


class Tiling(NamedTuple):
    job: Job
    windows: Blocks
    parts: Blocks  # of one window
    vector: Width

    @property
    def longest_chain(self) -> int:
        return 1


def takes(job: Job, isa: InstructionSet) -> bool:
    if not job.backward or job.channels > 1:
        return False
    job = job.with_rows_joined()
    width = job.axes[-1]
    return job.is_tiled and width.axis.kernel >= SHORTEST_RUN and not isinstance(width.divisor, Counting)


def launch(job: Job, isa: InstructionSet) -> Launch:
    job = job.with_rows_joined()
    length = job.axes[-1].axis.kernel
    lanes = min(isa.lanes(job.reducer.lane), 1 << (length.bit_length() - 1))
    windows = Blocks.of(job.images * job.source_plane, ELEMENTS_PER_TASK // length)
    parts = Blocks.of(length, ELEMENTS_PER_TASK, lanes)
    return Launch(
        kernel,
        Tiling(job, windows, parts, Width(lanes)),
        job.tensors,
        windows.number * parts.number,
        job.work,
    )


def cost(tiling: Tiling, rates: Rates) -> float:
    _, windows, parts, (lanes, _) = tiling
    stores = (
        ceil_divide(parts.total, lanes) * (rates.step + rates.rewrite)
        + (parts.total % lanes > 0) * rates.partial
    )
    return windows.total * (rates.read + rates.position + rates.write + rates.loop + stores)


def kernel(tiling: Tiling, worker: Worker) -> None:
    job, windows, parts, vector = tiling
    tensors, place = Tensors(job, worker.tensors, vector.lanes), job.axes[-1].source_place(0)
    for task in loop(worker.first, worker.end):
        group, part = unravel(task, parts.number)
        first, end = parts.bounds(part)
        whole = first + (end - first) // vector.lanes * vector.lanes
        for window in loop(*windows.bounds(group)):
            share = job.reducer.add_position(tensors.read(window, Width(1)), place, Place())
            state, start = tuple(member.broadcast(vector) for member in share), window * parts.total
            for offset in loop(first, whole, vector.lanes):
                tensors.prefetch_results(
                    start + offset + PREFETCH_BYTES // job.reducer.dtype.itemsize, vector.lanes
                )
                tensors.write(start + offset, state, Place())
            with when(whole < end):
                tensors.write(start + whole, state, Place(), Part(vector, end - whole))
