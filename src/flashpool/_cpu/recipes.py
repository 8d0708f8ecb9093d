"""An operation as the launches that carry it out: which reducer, in which lanes, in how many steps."""

from typing import NamedTuple

import torch

from flashpool._cpu.jit.floats import HALVES
from flashpool._cpu.jit.instruction_sets import InstructionSet
from flashpool._cpu.jit.launch import Fixed
from flashpool._cpu.jit.values import integer_like
from flashpool._cpu.job import Job, is_small, make_job, position_dtype
from flashpool._cpu.kernels import indices, scatter
from flashpool._cpu.norms import norm_reducers
from flashpool._cpu.reducers import (
    Extremum,
    HalfExtremum,
    Mean,
    Reducer,
    Route,
    Spread,
    Stage,
    TaggedExtremum,
)
from flashpool._cpu.strategies import Choice, choose, choose_gather
from flashpool._geometry import Kind, ceil_divide, sliding
from flashpool._problem import Operation, Problem, Reduction

LONGEST_FLOAT32_SUM = 160
"""So many float32 additions in a chain err by under 1e-5 of the terms' magnitudes. More need float64."""
FEWEST_PIECES = 16
CHANNELS_PER_PIECE = 256
PART_ELEMENTS = 32 * 1024
MOST_PARTS = 128

_INDEX_KERNELS = {
    Operation.LOCATE: indices.locate,
    Operation.CHECK_MASK: indices.check_mask,
    Operation.ENCODE: indices.encode,
    Operation.TAKE: indices.take,
}


class Step(NamedTuple):
    choice: Choice
    tensors: tuple[int, ...]  # numbered over the operands, the results and then the temporaries


class Recipe(NamedTuple):
    steps: tuple[Step, ...]
    temporaries: tuple[int, ...] = ()  # the bytes of each


def _single(choice: Choice) -> Recipe:
    return Recipe((Step(choice, tuple(range(choice.launch.tensors))),))


def _reduction(job: Job, isa: InstructionSet) -> Recipe:
    """A few large planes that each have one window are cut into parts for the threads, and finished apart.

    The cuts depend on the problem alone, so the result does not depend on the number of threads.
    """
    joined, reducer = job.with_rows_joined(), job.reducer
    depth, height, width = joined.axes
    is_global = (
        depth.is_unit
        and height.is_unit
        and width.slides
        and width.whole
        and width.axis.kernel == width.axis.size
    )
    pieces = job.images * ceil_divide(job.channels, CHANNELS_PER_PIECE)
    part = max(ceil_divide(PART_ELEMENTS, job.channels), ceil_divide(width.sources, MOST_PARTS))
    if job.backward or not is_global or width.by_tap or pieces >= FEWEST_PIECES or width.sources < 4 * part:
        return _single(choose(job, isa))

    def stage(is_first: bool, **changes: object) -> Choice:
        windows = width._replace(**changes).fixing("dilation")  # type: ignore[arg-type]
        staged = Stage(reducer.dtype, reducer.lane, reducer, is_first)
        return choose(joined._replace(reducer=staged, axes=(depth, height, windows)), isa)

    parts = sliding(width.sources, part, part, 0, 0, 1, ceil_mode=True)
    first = stage(True, axis=parts, whole=False, divisor=Fixed(1))
    second = stage(False, axis=sliding(parts.outputs, parts.outputs, 1, 0, 0, 1, ceil_mode=False))
    source, *results = range(job.tensors)
    states = range(job.tensors, job.tensors + len(reducer.members))
    sizes = tuple(job.images * job.channels * parts.outputs * member.itemsize for member in reducer.members)
    return Recipe((Step(first, (source, *states)), Step(second, (*states, *results))), sizes)


def _float_lane(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def _selector(problem: Problem, tagged: bool, exact: bool, isa: InstructionSet) -> Reducer:
    dtype, largest = problem.dtype, problem.reduction is Reduction.MAX
    if not tagged:
        if dtype in HALVES:
            return HalfExtremum(dtype, torch.int16, largest)
        return Extremum(dtype, dtype, largest, exact or isa.is_arm)
    lane = torch.float64 if dtype.itemsize == 8 or position_dtype(problem) is torch.int64 else torch.float32
    lane = lane if dtype.is_floating_point else integer_like(lane)
    return TaggedExtremum(dtype, lane, largest, exact, problem.mask_dtype)


def _mean(problem: Problem, backward: bool, planar: bool, isa: InstructionSet) -> Recipe:
    # Where an element has a share of many windows, a division for each would cost more than the memory does.
    overlaps = any(axis.kind is Kind.SLIDING and axis.kernel > axis.stride for axis in problem.axes)
    reciprocal = backward and overlaps and not is_small(problem)

    def in_lanes_of(lane: torch.dtype) -> Recipe:
        reducer = Spread(problem.dtype, lane, reciprocal) if backward else Mean(problem.dtype, lane)
        job = make_job(
            problem, reducer, backward=backward, divided=True, reciprocal=reciprocal, planar=planar
        )
        return _reduction(job, isa)

    lane = _float_lane(problem.dtype)
    narrow = in_lanes_of(lane)
    chain = sum(step.choice.longest_chain for step in narrow.steps)
    return in_lanes_of(torch.float64) if lane is torch.float32 and chain > LONGEST_FLOAT32_SUM else narrow


def _norm(problem: Problem, backward: bool, planar: bool, isa: InstructionSet) -> Recipe:
    norm, weigh, spread = norm_reducers(problem.dtype, problem.power, problem.taps)
    if not backward:
        return _reduction(make_job(problem, norm, divided=True, planar=planar), isa)
    gradient, source, result, *weights = range(3 + len(weigh.members))
    first = Step(choose(make_job(problem, weigh, divided=True), isa), (source, gradient, *weights))
    second = Step(choose(make_job(problem, spread, backward=True), isa), (*weights, source, result))
    outputs = problem.batch * problem.channels * problem.output_plane
    return Recipe((first, second), tuple(outputs * member.itemsize for member in weigh.members))


def _routing(problem: Problem, isa: InstructionSet) -> Choice:
    lane = _float_lane(problem.dtype)
    if position_dtype(problem) is torch.int32:
        job = make_job(problem, Route(problem.dtype, lane, problem.mask_dtype), backward=True, tagged=True)
        if gather := choose_gather(job, isa):
            return gather
    job = make_job(problem, Reducer(problem.dtype, lane))
    return Choice("scatter", scatter.launch(job, isa, problem.mask_dtype, unpools=False))


def _by_index(operation: Operation, problem: Problem, planar: bool, isa: InstructionSet) -> Choice:
    """These only move bits, so one kernel serves every dtype of a size."""
    bits = integer_like(problem.dtype) if operation in (Operation.UNPOOL, Operation.TAKE) else torch.int32
    job = make_job(problem, Reducer(bits, bits))
    job = job._replace(planar=planar and job.channels > 1)
    if operation is Operation.UNPOOL:
        return Choice("unpool", scatter.launch(job, isa, problem.index_dtype, unpools=True))
    tensors, kernel = sum(map(len, problem.slots(operation))), _INDEX_KERNELS[operation]
    return Choice(
        operation.value, indices.launch(kernel, job, isa, tensors, problem.mask_dtype, problem.index_dtype)
    )


def recipe(operation: Operation, problem: Problem, isa: InstructionSet, exact: bool = False) -> Recipe:
    """`exact` asks for kernels that handle NaN, in place of those that report it."""
    if problem.dtype is torch.bool:
        problem = problem._replace(dtype=torch.uint8)
    backward, tagged = operation is Operation.BACKWARD, operation is Operation.POOL_WITH_MASK
    planar = problem.result_layout is not problem.layout and not backward
    if not (backward or tagged or operation is Operation.POOL):
        return _single(_by_index(operation, problem, planar, isa))
    if not problem.reduction.selects:
        return (_mean if problem.reduction is Reduction.MEAN else _norm)(problem, backward, planar, isa)
    if backward:
        return _single(_routing(problem, isa))
    reducer = _selector(problem, tagged, exact, isa)
    return _reduction(make_job(problem, reducer, tagged=tagged, planar=planar), isa)
