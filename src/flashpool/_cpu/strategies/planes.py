"""Small planes, whose rows would leave most lanes empty. Each lane gets a whole plane.

A stack of planes is transposed into scratch memory, where it is one image with channels last:

    plane 0   a b c d             pixel 0   a e i
    plane 1   e f g h   becomes   pixel 1   b f j
    plane 2   i j k l             pixel 2   c g k
                                  pixel 3   d h l

`channels` or `separable_channels` pools that image, and its result is transposed back.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide, smaller
from flashpool._cpu.shared.costs import Rates
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.walks import round_up
from flashpool._jit.control import Variable, loop
from flashpool._jit.function import current
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Generator, Launch, Worker, unfixed
from flashpool._jit.memory import Buffer, Part
from flashpool._jit.shuffles import BLOCK_BYTES, transpose
from flashpool._jit.values import Operand, Value, Width, constant, typed, where

LARGEST_PLANE = 4096
"""For the scratch memory's sake. Its cost rules this strategy out well before that."""
REGISTERS = 4


class Tiling(NamedTuple):
    job: Job
    stack: int
    generator: Generator
    arguments: Any
    tasks: Operand

    @property
    def longest_chain(self) -> int:
        return unfixed(self.arguments.longest_chain)


def _stack(job: Job, isa: InstructionSet) -> int:
    return max(REGISTERS * isa.lanes(job.reducer.lane), BLOCK_BYTES)


def takes(job: Job, isa: InstructionSet) -> bool:
    sources, companions, _ = job.reducer.signature
    if job.broadcasting is not None:  # Such a mask has no planes to transpose.
        return False
    _, height, width = job.axes
    if job.view is not None and job.view[3:5] != (height.sources * width.sources, width.sources):
        return False  # The planes are not dense.
    fills_blocks = all(job.source_plane * dtype.itemsize >= BLOCK_BYTES for dtype in sources)
    is_small = max(job.source_plane, job.target_plane) <= LARGEST_PLANE
    return (
        job.has_plain_rows and job.images >= _stack(job, isa) and is_small and fills_blocks and not companions
    )


def stacked(job: Job, isa: InstructionSet) -> Job:
    return job._replace(images=Fixed(1), channels=Fixed(_stack(job, isa)), view=None)


def launch(job: Job, isa: InstructionSet, inner: Launch) -> Launch:
    """`inner` runs the `stacked` job."""
    stack, (sources, _, results) = _stack(job, isa), job.reducer.signature
    planes = [(job.source_plane, dtype) for dtype in sources] + [
        (job.target_plane, dtype) for dtype in results
    ]
    scratch = tuple(round_up(size, isa.lanes(dtype)) * stack * dtype.itemsize for size, dtype in planes)
    tiling = Tiling(job, Fixed(stack), inner.generator, inner.arguments, inner.tasks)
    return Launch(kernel, tiling, job.tensors, job.images // stack, job.work, scratch + inner.scratch)


def cost(inner: Callable[[Any, Rates], float], tiling: Tiling, rates: Rates) -> float:
    job, stack, (sources, _, results) = tiling.job, tiling.stack, tiling.job.reducer.signature
    spill = rates.spill(stack * (job.source_plane + job.target_plane) * job.reducer.dtype.itemsize)
    total = inner(tiling.arguments, rates.in_cache()) + tiling.tasks * rates.task
    total += stack * rates.locating(job)
    for dtype in sources:
        lanes, block = min(rates.isa.lanes(dtype), BLOCK_BYTES), BLOCK_BYTES // dtype.itemsize
        vector = rates.transposing(dtype, lanes) + rates.prices.load + 2 * spill
        total += stack // lanes * round_up(job.source_plane, block) * vector
    for dtype in results:
        lanes = min(rates.isa.lanes(dtype), BLOCK_BYTES)
        vector = rates.transposing(dtype, lanes) + rates.prices.store + rates.prices.partial + 2 * spill
        total += stack * ceil_divide(job.target_plane, lanes) * vector
    return ceil_divide(job.images, stack) * total


def _block_and_vector(dtype: DType) -> tuple[Width, Width]:
    """No vector has more lanes than the smallest stack has planes."""
    return Width(BLOCK_BYTES // dtype.itemsize), Width(min(current().isa.lanes(dtype), BLOCK_BYTES))


def _take_in(job: Job, tensor: Buffer, first_plane: Value, stack: int, image: Buffer) -> None:
    size, (block, (lanes, _)) = job.source_plane, _block_and_vector(tensor.dtype)
    for first in loop(0, stack, lanes):
        origin, following = (job.source_offset(first_plane + first + later, 0, 0, 0) for later in (0, stack))
        starts = [
            plane * size if job.view is None else job.view.start(first_plane + first + plane) - origin
            for plane in range(lanes)
        ]
        for start in loop(0, size, block.lanes):
            tensor.prefetch(following + start * lanes, block.lanes * lanes)
            element = smaller(start, size - block.lanes)  # the last block steps back into the plane
            corner = tensor.at(origin + element)
            for number, vector in enumerate(transpose([corner.load(plane, block) for plane in starts])):
                image.store((element + number) * stack + first, vector)


def _give_out(image: Buffer, size: Operand, stack: int, planes: Buffer) -> None:
    block, vector = _block_and_vector(planes.dtype)
    for start in loop(0, size, vector.lanes):
        part = Part(vector, size - start)
        for first in loop(0, stack, block.lanes):
            planes.prefetch(stack * size + start * stack + first * vector.lanes, block.lanes * vector.lanes)
            rows = [
                image.at(start * stack + first).load(element * stack, block)
                for element in range(vector.lanes)
            ]
            for number, elements in enumerate(transpose(rows)):
                planes.store((first + number) * size + start, elements, part)


def kernel(tiling: Tiling, worker: Worker) -> Value:
    job, stack, (sources, _, results) = tiling.job, tiling.stack, tiling.job.reducer.signature
    dtypes, reported = sources + results, Variable(constant(0, DType.bool))
    tensors, images = (list(map(Buffer, pointers, dtypes)) for pointers in (worker.tensors, worker.scratch))
    inner = Worker(typed(0), tiling.tasks, worker.scratch[: len(dtypes)], worker.scratch[len(dtypes) :])
    # The last task also takes the planes that are left over, in a stack that steps back over its own.
    end = where(worker.end == job.images // stack, job.images, worker.end * stack)
    for plane in loop(worker.first * stack, where(worker.first < worker.end, end, 0), stack):
        first = smaller(plane, job.images - stack)
        for tensor, image in zip(tensors[: len(sources)], images, strict=False):
            _take_in(job, tensor, first, stack, image)
        report = tiling.generator(tiling.arguments, inner)
        if report is not None:
            reported.value |= report
        for tensor, image in zip(tensors[len(sources) :], images[len(sources) :], strict=True):
            _give_out(image, job.target_plane, stack, tensor.at(first * job.target_plane))
    return reported.value
