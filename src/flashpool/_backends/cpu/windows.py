"""Plans an operation on windows: which reducer, under which strategy, in how many steps."""

import functools
from collections.abc import Callable

import torch

from flashpool._backends.cpu import medians, overflow
from flashpool._backends.cpu.choosing import choose, choose_routing, suits_streaks
from flashpool._backends.cpu.jit.instruction_sets import InstructionSet
from flashpool._backends.cpu.jit.launch import Fixed
from flashpool._backends.cpu.jit.values import integer_like
from flashpool._backends.cpu.recipes import (
    Recipe,
    Runner,
    Step,
    chosen_set,
    on_tensors,
    runner,
    sizes_in_bytes,
)
from flashpool._backends.cpu.reducers import Reducer, Request, reducers_for
from flashpool._backends.cpu.reducers.stages import Stage
from flashpool._backends.cpu.shared.job import Job, is_small, make_job, position_dtype
from flashpool._backends.cpu.shared.views import View, ways_to_read
from flashpool._backends.cpu.strategies import indices, scatter, streaks
from flashpool._core.contract import Declined, Plan, Run
from flashpool._core.geometry import Kind, ceil_divide, sliding
from flashpool._core.operations import Operation
from flashpool._core.problem import Problem
from flashpool._core.reductions import FLOATS, INTEGERS, Reduction

LONGEST_FLOAT32_SUM = 160
"""So many float32 additions in a chain err by under 1e-5 of the terms' magnitudes. More need float64."""
FEWEST_PIECES = 16
CHANNELS_PER_PIECE = 256
PART_ELEMENTS = 32 * 1024
MOST_PARTS = 128
TEMPORARY_BYTES = 8 * 2**20

_FORWARD = Operation.POOL, Operation.POOL_WITH_MASK
_WITHOUT_REDUCER = {Reduction.MEDIAN: medians.recipe}
"""The forward recipes of reductions that are not associative."""
_INDEX_KERNELS = {
    Operation.LOCATE: indices.locate,
    Operation.CHECK_MASK: indices.check_mask,
    Operation.ENCODE: indices.encode,
    Operation.TAKE: indices.take,
}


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
        return Recipe((choose(job, isa),))

    def stage(is_first: bool, **changes: object) -> Step:
        windows = width._replace(**changes).fixing("dilation")  # type: ignore[arg-type]
        staged = Stage(reducer.dtype, reducer.lane, reducer, is_first)
        part = joined._replace(reducer=staged, axes=(depth, height, windows))
        return choose(part if is_first else part._replace(broadcasting=None, view=None), isa)

    parts = sliding(width.sources, part, part, 0, 0, 1, ceil_mode=True)
    first = stage(True, axis=parts, whole=False, divisor=Fixed(1))
    second = stage(False, axis=sliding(parts.outputs, parts.outputs, 1, 0, 0, 1, ceil_mode=False))
    sources, results = (
        range(len(reducer.signature.sources)),
        range(len(reducer.signature.sources), job.tensors),
    )
    states = range(job.tensors, job.tensors + len(reducer.members))
    sizes = tuple(job.images * job.channels * parts.outputs * member.itemsize for member in reducer.members)
    return Recipe((first.on(*sources, *states), second.on(*states, *results)), sizes)


def _two_passes(problem: Problem, weigh: Reducer, spread: Reducer, isa: InstructionSet) -> Recipe:
    """The gradient of a reduction that saves its input. A state for each window waits between the passes."""
    members = weigh.signature.results
    gradient, source, result, *states = range(3 + len(members))
    first = choose(make_job(problem, weigh), isa).on(source, gradient, *states)
    second = choose(make_job(problem, spread, backward=True), isa).on(*states, source, result)
    outputs = problem.batch * problem.channels * problem.output_plane
    return Recipe((first, second), tuple(outputs * member.itemsize for member in members))


def _routing(problem: Problem, route: Reducer, isa: InstructionSet) -> Step:
    """The gradient of a reduction that selects."""
    job = make_job(problem, Reducer(route.dtype, route.lane))
    has_streaks = suits_streaks(job, isa)
    gathers = position_dtype(problem) is torch.int32 and not has_streaks
    if gathers and (step := choose_routing(make_job(problem, route, backward=True), isa)):
        return step
    # Even without streaks, that strategy shares the geometry that `scatter` works out for every channel.
    if has_streaks or (job.channels > 1 and streaks.takes(job, isa)):
        return Step("streaks", streaks.launch(job, isa, problem.mask.dtype))
    return Step("scatter", scatter.launch(job, isa, problem.mask.dtype, unpools=False))


def _by_index(operation: Operation, problem: Problem, planar: bool, isa: InstructionSet) -> Step:
    """These only move bits, so one kernel serves every dtype of a size."""
    bits = integer_like(problem.dtype) if operation in (Operation.UNPOOL, Operation.TAKE) else torch.int32
    job = make_job(problem, Reducer(bits, bits))
    job = job._replace(planar=planar and job.channels > 1)
    if operation is Operation.UNPOOL:
        return Step("unpool", scatter.launch(job, isa, problem.index_dtype, unpools=True))
    tensors, kernel = sum(map(len, problem.slots(operation))), _INDEX_KERNELS[operation]
    dtypes = problem.mask.dtype, problem.index_dtype
    return Step(operation.value, indices.launch(kernel, job, isa, tensors, *dtypes))


def _request(operation: Operation, problem: Problem, exact: bool) -> Request:
    has_mask = problem.reduction.selects and operation is not Operation.POOL
    overlaps = any(axis.kind is Kind.SLIDING and axis.kernel > axis.stride for axis in problem.axes)
    return Request(
        problem.dtype,
        problem.result_dtype or problem.dtype,
        backward=operation is Operation.BACKWARD,
        wide=has_mask and position_dtype(problem) is torch.int64,
        exact=exact,
        mask=problem.mask.dtype if has_mask else None,
        overlapping=overlaps and not is_small(problem),
        taps=problem.taps,
        power=problem.power,
        correction=problem.correction,
        empty=problem.empty,
        has_mask=problem.valid is not None,
        skip_nan=problem.skip_nan and operation in _FORWARD,
    )


def recipe(
    operation: Operation, problem: Problem, isa: InstructionSet, exact: bool = False, view: View | None = None
) -> Recipe:
    """`exact` asks for kernels that handle NaN, in place of those that report it. `view` is the input's."""
    if problem.dtype is torch.bool:
        problem = problem._replace(dtype=torch.uint8)
    backward = operation is Operation.BACKWARD
    planar = problem.result_layout is not problem.layout and not backward
    if operation not in (*_FORWARD, Operation.BACKWARD):
        return Recipe((_by_index(operation, problem, planar, isa),))

    if not backward and problem.reduction in _WITHOUT_REDUCER:
        return _WITHOUT_REDUCER[problem.reduction](operation, problem, isa)

    def steps(*reducers: Reducer) -> Recipe:
        if len(reducers) == 2:
            return _two_passes(problem, *reducers, isa)
        if backward and problem.reduction.selects:
            return Recipe((_routing(problem, reducers[0], isa),))
        job = make_job(problem, reducers[0], backward=backward, planar=planar)
        return _reduction(job._replace(view=view), isa)

    # Arm's own maximum keeps NaN, so there it is never worth a second run.
    keeps_nan = isa.is_arm and operation is Operation.POOL and problem.reduction.selects
    request = _request(operation, problem, exact or keeps_nan)
    reducers = reducers_for(problem.reduction, request)
    narrow = steps(*reducers)
    chains = (step.launch.arguments.longest_chain for step in narrow.steps)
    if reducers[0].rounds and sum(chains) > LONGEST_FLOAT32_SUM:
        return steps(*reducers_for(problem.reduction, request._replace(wide=True)))
    return narrow


def _runner(
    operation: Operation, problem: Problem, isa: InstructionSet, exact: bool, view: View | None
) -> tuple[str, Runner]:
    """A batch goes in pieces if its temporaries would be large."""
    whole, batch = recipe(operation, problem, isa, exact, view), problem.batch
    piece = max(batch * TEMPORARY_BYTES // (sum(whole.temporaries) or 1), 1)
    if piece >= batch or problem.valid is not None or view is not None:
        return whole.name, runner(whole, isa)
    sizes = sizes_in_bytes(problem.slots(operation))
    runs = {
        count: runner(recipe(operation, problem._replace(planes=(count, problem.channels)), isa, exact), isa)
        for count in {piece, batch % piece} - {0}
    }

    def run(*addresses: int) -> int:
        outcome = 0
        for first in range(0, batch, piece):
            starts = (address + size // batch * first for address, size in zip(addresses, sizes, strict=True))
            outcome |= runs[min(piece, batch - first)](*starts)
        return outcome

    return whole.name, run


def _plan(
    operation: Operation,
    problem: Problem,
    isa: InstructionSet,
    view: View | None = None,
    recover: Callable[..., None] | None = None,
) -> Plan:
    slots = problem.slots(operation)
    name, fast = _runner(operation, problem, isa, False, view)
    if operation not in (*_FORWARD, Operation.BACKWARD):
        return Plan(name, on_tensors(fast, slots))
    return Plan(
        name, on_tensors(fast, slots, lambda: _runner(operation, problem, isa, True, view)[1], recover)
    )


def _recovery(operation: Operation, problem: Problem, isa: InstructionSet) -> Callable[..., None] | None:
    def dense(*addresses: int) -> int:
        return _runner(operation, problem, isa, False, None)[1](*addresses)

    return overflow.recovery(operation, problem.reduction, problem.slots(operation), dense)


def _in_place(
    operation: Operation, problem: Problem, isa: InstructionSet, strides: tuple[int, ...]
) -> Run | None:
    """Reads an input with these strides where it lies, if a kernel can."""
    ways = ways_to_read(problem, strides, in_order=operation is Operation.POOL_WITH_MASK)
    recover = _recovery(operation, problem, isa)
    return next((_plan(operation, restated, isa, view, recover).run for restated, view in ways), None)


def plan(operation: Operation, problem: Problem) -> Plan:
    if problem.dtype not in (*FLOATS, *INTEGERS):
        kind = "complex numbers" if problem.dtype.is_complex else problem.dtype
        raise Declined(f"there is no kernel for {kind}")
    isa, problem = chosen_set(), problem.in_simplest_layout()
    dense = _plan(operation, problem, isa, recover=_recovery(operation, problem, isa))
    if operation is Operation.POOL and problem.reduction is Reduction.MEDIAN:
        return dense._replace(unpadded=functools.partial(medians.unpadded, problem, isa))
    # A small tensor is copied faster than a kernel for its view would ever repay. A caller's mask is read at
    # the input's offsets, so the two must lie alike.
    has_reducer = operation in _FORWARD and problem.reduction not in _WITHOUT_REDUCER
    if not has_reducer or is_small(problem) or problem.valid is not None:
        return dense
    return dense._replace(restride=functools.partial(_in_place, operation, problem, isa))
