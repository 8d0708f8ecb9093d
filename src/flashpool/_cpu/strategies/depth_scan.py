"""Windows that overlap much along the first of three axes. Lanes run through a whole level, as it lies.

A group of levels is reduced along the depth by `passes.reduce_along`, whose cost is the same for any window.
Each level of states that results is then an image of its own, which another strategy pools. For a depth of 3:

    levels     a b c d e
    scratch    a-c  b-d  c-e      three images, for a window of two axes
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from flashpool._core.geometry import ceil_divide, larger, smaller
from flashpool._cpu.reducers import Place, State, join
from flashpool._cpu.reducers.stages import Stage
from flashpool._cpu.shared.costs import Rates
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.passes import SCRATCH_LIMIT, AxisPass, Line, reduce_along, regions, tables
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import Blocks
from flashpool._jit.control import loop, unravel
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Generator, Launch, Worker, unfixed
from flashpool._jit.memory import CACHE_LINE
from flashpool._jit.trees import map_leaves
from flashpool._jit.values import Operand, Value, Width, typed

REGISTERS = 4
FEWEST_TASKS = 8
"""To have so many for the threads, a group may be halved. Each level is then read three times, not twice."""


class Blank(Enum):
    """Stands in the inner kernel's arguments for a value that only the outer kernel knows."""

    DIVISOR = "the divisor of a level's windows along the depth"


@dataclass(frozen=True)
class Resumed(Stage):
    """The rest of a reduction whose depth has been reduced."""

    divisor: Blank | Operand = Blank.DIVISOR

    def add_position(self, state: State, source: Place, target: Place) -> State:
        return self.inner.add_position(state, source, target)

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        along = Place() if self.divisor is Blank.DIVISOR else Place(divisor=self.divisor)
        return self.inner.finalize(state, join(target, along), *companions)


class Tiling(NamedTuple):
    job: Job
    deep: AxisPass
    levels: Blocks
    vector: Width
    pitch: Operand  # of the levels in scratch memory
    generator: Generator
    arguments: Any
    tasks: Operand

    @property
    def longest_chain(self) -> int:
        return unfixed(self.deep.longest_chain + self.arguments.longest_chain)


def _elements(job: Job) -> Operand:
    """In a level of the sources."""
    return job.axes[1].sources * job.axes[2].sources * job.channels


def _vector(job: Job, isa: InstructionSet) -> Width:
    registers = 1 if job.reducer.is_costly else max(REGISTERS // len(job.reducer.members), 1)
    return Width(isa.lanes(job.reducer.lane), registers)


def takes(job: Job, isa: InstructionSet) -> bool:
    (depth, _, width), reducer = job.axes, job.reducer
    if depth.is_unit or not depth.slides or depth.overlap < 2 or reducer.needs.tag or job.small or job.planar:
        return False
    # What is read at the targets is left to the inner kernel, which knows nothing of the whole tensor.
    if reducer.signature.companions and (reducer.misses_nan or job.broadcasting is not None):
        return False
    is_dense = job.view is None or (not job.has_gaps and job.view.row == width.sources * job.channels)
    return bool(is_dense and _elements(job) >= _vector(job, isa).total)


def level_of(job: Job, isa: InstructionSet) -> Job:
    """What is left to do for one level of the targets."""
    reducer = Resumed(job.reducer.dtype, job.reducer.lane, job.reducer, False)
    axes = job.unit_axis(), *job.axes[1:]
    level = job._replace(reducer=reducer, axes=axes, images=Fixed(1), view=None, broadcasting=None)
    return level._replace(uncached=False).simplified(isa.lanes(reducer.lane))


def launch(job: Job, isa: InstructionSet, inner: Launch) -> Launch | None:
    """`inner` runs the job's `level_of`. None if not even two levels fit in scratch memory."""
    depth, deep = job.axes[0], AxisPass.along(job.axes[0], job)
    # An odd number of cache lines keeps the levels of a column in different sets of the cache.
    line = CACHE_LINE // job.reducer.lane.itemsize
    pitch = (ceil_divide(_elements(job), line) | 1) * line
    fitting = (SCRATCH_LIMIT - sum(inner.scratch)) // sum(regions(job.reducer, pitch))
    if fitting < 2:
        return None
    shared = larger(job.images * depth.targets // FEWEST_TASKS, ceil_divide(deep.group, 2))
    levels = Blocks.of(depth.targets, smaller(smaller(deep.group, fitting), shared))
    tiling = Tiling(job, deep, levels, _vector(job, isa), pitch, *inner[:2], inner.tasks)
    scratch = regions(job.reducer, levels.size * pitch) + inner.scratch
    return Launch(kernel, tiling, job.tensors, job.images * levels.number, job.work, scratch)


def cost(inner: Callable[[Any, Rates], float], tiling: Tiling, rates: Rates) -> float:
    job, deep, levels, vector, pitch = tiling[:5]
    registers, held = vector.registers, sum(regions(job.reducer, levels.size * pitch))
    element = rates.read + rates.position + rates.spill(held * deep.windows.overlap) + rates.jump / registers
    strip = deep.cost(rates, levels.size, registers, element) + levels.size * registers * rates.scratch(held)
    level = inner(tiling.arguments, Rates(level_of(job, rates.isa), rates.isa, rates.prices).in_cache())
    level += tiling.tasks * rates.task + pitch / vector.lanes * len(job.reducer.members) * rates.spill(held)
    strips = ceil_divide(_elements(job), vector.total)
    return job.images * levels.total * (strips * strip / levels.size + level)


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    job, deep, levels, vector, pitch = tiling[:5]
    reducer, depth, members = job.reducer, job.axes[0], len(job.reducer.members)
    tensors, (held,) = Tensors(job, worker.tensors, vector.lanes), tables(reducer, worker.scratch[:members])

    def strip(image: Value, first: Value, start: Value) -> Line:
        start = smaller(start, _elements(job) - vector.total)  # The last steps back over the one before.

        def element(level: Value) -> State:
            offset = job.source_offset(image, level, 0, 0) + start
            tensors.prefetch(offset + 2 * vector.total, vector.total)
            state = tensors.read(offset, vector)
            tensors.watch(state)
            return reducer.add_position(state, depth.source_place(level), Place())

        def slot(level: Value) -> Value:
            return (level - first) * pitch + start

        return Line(element, slot, lambda level, state: held.store(slot(level), state))

    def pool(image: Value, level: Value, states: list[str]) -> None:
        offset, divisor = job.target_offset(image, level, 0, 0), depth.target_place(level).divisor
        arguments = map_leaves(lambda leaf: divisor if leaf is Blank.DIVISOR else leaf, tiling.arguments)
        pointers = states + [each.at(offset).pointer for each in tensors.companions + tensors.results]
        tiling.generator(arguments, Worker(typed(0), typed(tiling.tasks), pointers, worker.scratch[members:]))

    for task in loop(worker.first, worker.end):
        image, group = unravel(task, levels.number)
        first, end = levels.bounds(group)
        strips = (strip(image, first, start) for start in loop(0, _elements(job), vector.total))
        reduce_along(deep, (first, end), strips, held, reducer, vector)
        for level in loop(first, end):
            pool(image, level, [buffer.pointer for buffer in held.at((level - first) * pitch).buffers])
    return tensors.saw_nan
