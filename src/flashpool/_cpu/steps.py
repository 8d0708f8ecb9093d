"""An operation as the launches that carry it out."""

from typing import NamedTuple

import torch

from flashpool._cpu import strategies
from flashpool._cpu.jit.floats import HALVES
from flashpool._cpu.jit.launch import Fixed, Launch
from flashpool._cpu.jit.target import Target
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
from flashpool._geometry import Kind, ceil_divide, sliding
from flashpool._problem import Operation, Problem, Reduction

LONGEST_FLOAT32_SUM = 160
"""A chain of this many float32 additions errs by under 1e-5 of the terms' magnitudes. Longer ones use float64."""
PART_ELEMENTS = 32 * 1024
FEWEST_TASKS = 16


class Step(NamedTuple):
    strategy: str
    launch: Launch
    tensors: tuple[int, ...]  # numbered over the operands, the results and then the temporaries


class Recipe(NamedTuple):
    steps: tuple[Step, ...]
    temporaries: tuple[int, ...] = ()  # the bytes of each


def _single(strategy: str, launch: Launch) -> Recipe:
    return Recipe((Step(strategy, launch, tuple(range(launch.tensors))),))


def _reduction(job: Job, target: Target, tensors: tuple[int, ...] | None = None) -> Recipe:
    """One launch, or two if there are too few windows to share among threads, as when one large plane has one."""
    tensors = tensors or tuple(range(job.tensors + (job.axes[-1].axis.kind is Kind.FRACTIONAL)))
    joined = job.with_rows_joined()
    depth, height, width = joined.axes
    is_global = (
        not job.backward
        and depth.is_unit
        and height.is_unit
        and width.whole
        and width.slides
        and width.axis.kernel == width.sources
    )
    part = max(ceil_divide(PART_ELEMENTS, job.channels), ceil_divide(width.sources, 256))
    if (
        not is_global
        or job.images >= FEWEST_TASKS
        or width.sources < 4 * part
        or width.by_tap
        or len(job.reducer.signature.companions)
    ):
        return Recipe((Step(*strategies.choose(job, target), tensors),))
    reducer, parts = job.reducer, sliding(width.sources, part, part, 0, 0, 1, ceil_mode=True)
    first_axis = width._replace(axis=parts, whole=False, divisor=Fixed(1)).fixing("dilation")
    second_axis = width._replace(axis=sliding(parts.outputs, parts.outputs, 1, 0, 0, 1, False)).fixing(
        "dilation"
    )
    first, second = (
        joined._replace(
            reducer=Stage(reducer.dtype, reducer.lane, reducer, axis is first_axis),
            axes=(depth, height, axis),
        )
        for axis in (first_axis, second_axis)
    )
    states = tuple(range(len(tensors), len(tensors) + len(reducer.members)))
    steps = (
        Step(*strategies.choose(first, target), (tensors[0], *states)),
        Step(*strategies.choose(second, target), (*states, *tensors[1:])),
    )
    return Recipe(
        steps,
        tuple(job.images * job.channels * parts.outputs * member.itemsize for member in reducer.members),
    )


def _float_lane(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def _selection(problem: Problem, dtype: torch.dtype, tagged: bool, exact: bool, target: Target) -> Reducer:
    largest = problem.reduction is Reduction.MAX
    if not tagged:
        if dtype in HALVES:
            return HalfExtremum(dtype, torch.int16, largest)
        return Extremum(dtype, dtype, largest, exact or target.is_arm)
    wide = dtype.itemsize == 8 or position_dtype(problem) is torch.int64
    lane = torch.float64 if wide else torch.float32
    return TaggedExtremum(
        dtype, lane if dtype.is_floating_point else integer_like(lane), largest, exact, problem.mask_dtype
    )


def _mean(problem: Problem, backward: bool, planar: bool, target: Target) -> Recipe:
    def attempt(lane: torch.dtype) -> tuple[Job, Recipe]:
        # Where an element is shared among many windows, dividing for each would cost more than the memory does.
        reciprocal = (
            backward
            and not is_small(problem)
            and any(axis.kernel > axis.stride and axis.kind is Kind.SLIDING for axis in problem.axes)
        )
        reducer = Spread(problem.dtype, lane, reciprocal) if backward else Mean(problem.dtype, lane)
        job = make_job(
            problem, reducer, backward=backward, divided=True, reciprocal=reciprocal, planar=planar
        )
        return job, _reduction(job, target)

    job, recipe = attempt(_float_lane(problem.dtype))
    if (
        job.reducer.lane is torch.float32
        and strategies.longest_chain(recipe.steps[0].strategy, job, target) > LONGEST_FLOAT32_SUM
    ):
        return attempt(torch.float64)[1]
    return recipe


def _norm(problem: Problem, backward: bool, planar: bool, target: Target) -> Recipe:
    norm, weigh, spread = norm_reducers(problem.dtype, problem.power, problem.taps)
    if not backward:
        return _reduction(make_job(problem, norm, divided=True, planar=planar), target)
    gradient, source, result, *weights = range(3 + len(weigh.members))
    first = Step(
        *strategies.choose(make_job(problem, weigh, divided=True), target), (source, gradient, *weights)
    )
    second = Step(
        *strategies.choose(make_job(problem, spread, backward=True), target), (*weights, source, result)
    )
    return Recipe(
        (first, second), (problem.batch * problem.channels * problem.output_plane * 8,) * len(weights)
    )


def _routing(problem: Problem, target: Target) -> Recipe:
    lane = _float_lane(problem.dtype)
    if position_dtype(problem) is torch.int32:
        job = make_job(problem, Route(problem.dtype, lane, problem.mask_dtype), backward=True, tagged=True)
        if gather := strategies.choose_gather(job, target):
            return _single(*gather)
    job = make_job(problem, Reducer(problem.dtype, lane))
    return _single("scatter", scatter.launch(job, target, problem.mask_dtype, unpools=False))


def recipe(operation: Operation, problem: Problem, target: Target, exact: bool = False) -> Recipe:
    """`exact` asks for kernels that handle NaN, in place of those that report it."""
    dtype = torch.uint8 if problem.dtype is torch.bool else problem.dtype
    backward = operation is Operation.BACKWARD
    planar = problem.result_layout is not problem.layout and operation in (
        Operation.POOL,
        Operation.POOL_WITH_MASK,
        Operation.LOCATE,
        Operation.UNPOOL,
    )
    if operation in (Operation.POOL, Operation.POOL_WITH_MASK, Operation.BACKWARD):
        if not problem.reduction.selects:
            return (_mean if problem.reduction is Reduction.MEAN else _norm)(
                problem, backward, planar, target
            )
        if backward:
            return _routing(problem, target)
        tagged = operation is Operation.POOL_WITH_MASK
        reducer = _selection(problem, dtype, tagged, exact, target)
        return _reduction(make_job(problem, reducer, tagged=tagged, planar=planar), target)
    # What remains only moves bits, so one kernel serves every dtype of a size.
    bits = integer_like(dtype) if operation in (Operation.UNPOOL, Operation.TAKE) else torch.int32
    job = make_job(problem, Reducer(bits, bits), planar=planar)
    if operation is Operation.UNPOOL:
        job = job._replace(planar=planar and job.channels > 1)
        return _single("unpool", scatter.launch(job, target, problem.index_dtype, unpools=True))
    tensors = sum(map(len, problem.slots(operation)))
    kernel = {
        Operation.LOCATE: indices.locate,
        Operation.CHECK_MASK: indices.check_mask,
        Operation.ENCODE: indices.encode,
        Operation.TAKE: indices.take,
    }[operation]
    return _single(
        operation.value, indices.launch(kernel, job, target, tensors, problem.mask_dtype, problem.index_dtype)
    )
