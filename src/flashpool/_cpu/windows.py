"""The recipe of an operation on windows: which reducer, under which strategy, in how many steps."""

import math
from collections import Counter
from dataclasses import replace

from flashpool._core.contract import Declined
from flashpool._core.dtypes import DType
from flashpool._core.forms import Layout
from flashpool._core.geometry import Kind, ceil_divide, larger, sliding
from flashpool._core.replay import pinned
from flashpool._core.windows.operands import INPUT, VALID
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.problem import WindowProblem
from flashpool._core.windows.taps import may_miss
from flashpool._cpu import ranks, tiles
from flashpool._cpu.candidates import (
    LONGEST_FLOAT32_SUM,
    choose,
    choose_routing,
    choose_with_stencil,
    prefers_staging,
)
from flashpool._cpu.recipes import Recipe, Slices, Step, Variant
from flashpool._cpu.reducers import Reducer, Request, reducers_for
from flashpool._cpu.reducers.stages import Stage
from flashpool._cpu.shared.job import Job, is_small, make_job, position_dtype
from flashpool._cpu.shared.ring import without_border
from flashpool._cpu.shared.stencils import Stencil, total_weight
from flashpool._cpu.shared.views import View, ways_to_read
from flashpool._cpu.strategies import indices, scatter
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed
from flashpool._jit.values import integer_like

FEWEST_PIECES = 16
CHANNELS_PER_PIECE = 256
PART_ELEMENTS = 32 * 1024
MOST_PARTS = 128
HELD_BYTES = 8 * 2**20

_FORWARD = Operation.POOL, Operation.POOL_WITH_WINNERS
_INDEX_KERNELS = {
    Operation.LOCATE: indices.locate,
    Operation.CHECK_WINNERS: indices.check_winners,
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
    if not is_global or width.by_tap or pieces >= FEWEST_PIECES or width.sources < 4 * part:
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


def _step(problem: WindowProblem, job: Job, isa: InstructionSet) -> Step:
    if problem.is_box:
        return choose(job, isa)
    stencil = Stencil.of(problem, job.backward)
    if problem.border is not None and (real := without_border(problem)):
        job = make_job(real, job.reducer)
        stencil = stencil._replace(modes=(None, None, *problem.border.modes)[-3:])
    return choose_with_stencil(job, stencil, isa)


def _gradient(problem: WindowProblem, reducers: tuple[Reducer, ...], isa: InstructionSet) -> Recipe:
    """Of a reduction that does not select. Between two passes, a state waits for each window."""
    *first, spread = reducers
    given = [slot.operand for slot in Operation.BACKWARD.slots(problem)[0]]
    result, valid = len(given), [given.index(VALID)] if VALID in given else []
    # A pass that only counts ignores its source, so where no input is saved any array of that size serves.
    input = given.index(INPUT) if INPUT in given else result
    sources, steps, sizes = [0], [], []
    for weigh in first:
        members, outputs = weigh.signature.results, problem.batch * problem.channels * problem.output_plane
        sources, sizes = (
            list(range(result + 1, result + 1 + len(members))),
            [outputs * each.itemsize for each in members],
        )
        read = [input, *valid][-len(weigh.signature.sources) :]
        steps.append(_step(problem, make_job(problem, weigh), isa).on(*read, 0, *sources))
    beside = [input, *valid][1 + len(valid) - len(spread.signature.companions) :]
    last = _step(problem, make_job(problem, spread, backward=True), isa).on(*sources, *beside, result)
    is_in_order = not steps and not beside
    return Recipe((*steps, last._replace(tensors=None) if is_in_order else last), tuple(sizes))


def _routing(problem: WindowProblem, route: Reducer, variant: Variant) -> Step:
    """The gradient of a reduction that selects."""
    job = make_job(problem, route, backward=True)
    forward = make_job(problem, Reducer(route.dtype, route.lane))._replace(may_be_empty=problem.may_be_empty)
    return choose_routing(scatter.Routing(job, forward, problem.winners.dtype, variant.threads), variant.isa)


def _by_index(operation: Operation, problem: WindowProblem, planar: bool, variant: Variant) -> Step:
    """These only move bits, so one kernel serves every dtype of a size."""
    bits = integer_like(problem.dtype) if operation in (Operation.UNPOOL, Operation.TAKE) else DType.int32
    job = make_job(problem, Reducer(bits, bits))
    job = job._replace(planar=planar and job.channels > 1)
    if operation is Operation.UNPOOL:
        return Step(
            "unpool", scatter.launch(job, variant.isa, variant.threads, problem.index_dtype, unpools=True)
        )
    tensors, kernel = sum(map(len, operation.slots(problem))), _INDEX_KERNELS[operation]
    dtypes = problem.winners.dtype, problem.index_dtype
    return Step(operation.value, indices.launch(kernel, job, variant.isa, tensors, *dtypes))


def _request(operation: Operation, problem: WindowProblem, exact: bool) -> Request:
    has_winners = problem.reduction.selects and operation is not Operation.POOL
    overlaps = any(axis.kind is Kind.SLIDING and axis.kernel > axis.stride for axis in problem.axes)
    return Request(
        replace(problem.reduction, masked=problem.valid is not None),
        problem.dtype,
        backward=operation is Operation.BACKWARD,
        wide=has_winners and position_dtype(problem) is DType.int64,
        exact=exact,
        winners=problem.winners.dtype if has_winners else None,
        overlapping=overlaps and not is_small(problem),
        taps=problem.taps,
        weighted=problem.weights is not None,
        uneven=_is_uneven(problem, has_winners),
    )


def _is_uneven(problem: WindowProblem, has_winners: bool) -> bool:
    if problem.is_box or problem.reduction.neutral is not None:
        return False
    if problem.reduction.selects:  # Of equal elements the first wins, and geometry knows only a box's first.
        return has_winners or may_miss(problem.axes[-problem.rank :], problem.footprint)
    return any(axis.is_padded for axis in problem.axes) or total_weight(problem) == 0


def whole_batch(
    operation: Operation, problem: WindowProblem, variant: Variant, view: View | None = None
) -> Recipe:
    """The recipe that takes all the samples at once. `view` is the input's."""
    isa, backward = variant.isa, operation is Operation.BACKWARD
    planar = problem.result_layout is not problem.layout and not backward
    if operation not in (*_FORWARD, Operation.BACKWARD):
        return Recipe((_by_index(operation, problem, planar, variant),))
    if not backward and not problem.reduction.is_associative:
        return ranks.recipe(operation, problem, isa, view)

    def steps(*reducers: Reducer) -> Recipe:
        if backward and problem.reduction.selects:
            return Recipe((_routing(problem, reducers[0], variant),))
        if backward:
            return _gradient(problem, reducers, isa)
        job = make_job(problem, reducers[0], planar=planar)._replace(view=view)
        return _reduction(job, isa) if problem.is_box else Recipe((_step(problem, job, isa),))

    # Arm's own maximum keeps NaN, so there it is never worth a second run.
    keeps_nan = isa.is_arm and operation is Operation.POOL and problem.reduction.selects
    request = _request(operation, problem, variant.exact or keeps_nan)
    reducers = reducers_for(request)
    found = steps(*reducers)
    chains = (step.launch.arguments.longest_chain for step in found.steps)
    if reducers[0].rounds and sum(chains) > LONGEST_FLOAT32_SUM:
        found = steps(*reducers_for(request._replace(wide=True)))
    return found._replace(has_exact_variant=True)


def _in_tiles(operation: Operation, problem: WindowProblem, variant: Variant) -> Recipe | None:
    plain = Variant(variant.isa, exact=variant.exact)
    return tiles.recipe(operation, problem, variant, lambda tile: whole_batch(operation, tile, plain))


def _suits_tiles(operation: Operation, problem: WindowProblem, variant: Variant, view: View) -> bool:
    if not problem.reduction.is_associative or problem.fractional:
        return False
    (reducer,) = reducers_for(_request(operation, problem, exact=False))
    return prefers_staging(make_job(problem, reducer)._replace(view=view), variant.isa)


def _in_place(operation: Operation, problem: WindowProblem, variant: Variant) -> Recipe | None:
    """Reads an input with the variant's strides where it lies, if a kernel can."""
    # A small array is copied faster than a kernel for its view would ever repay.
    if operation not in _FORWARD or is_small(problem):
        return None
    # A caller's mask is read at the input's offsets, so the two must lie alike.
    if (problem.is_box or not problem.reduction.is_associative) and problem.valid is None:
        in_order = operation is Operation.POOL_WITH_WINNERS or not problem.is_box
        for restated, view in ways_to_read(problem, variant.strides or (), in_order):
            staged = _suits_tiles(operation, restated, variant, view) and _in_tiles(
                operation, problem, variant
            )
            return staged or whole_batch(operation, restated, variant, view)
    return _in_tiles(operation, problem, variant)


def _with_border(operation: Operation, problem: WindowProblem, variant: Variant) -> Recipe | None:
    """Makes up the margins as the input is read."""
    if operation not in _FORWARD:
        raise Declined("the gradient of padding is added up outside the kernels")
    if not problem.reduction.is_associative:
        return ranks.with_border(operation, problem, variant) or _in_tiles(operation, problem, variant)
    is_plain = variant.strides is None and problem.valid is None and operation is Operation.POOL
    if is_plain and not problem.is_box and without_border(problem):
        return whole_batch(operation, problem, variant)
    return _in_tiles(operation, problem, variant)


def _in_slices(operation: Operation, problem: WindowProblem, variant: Variant) -> Recipe:
    """A few samples at a time, if what one step leaves in the cache for the next would be large."""
    whole = whole_batch(operation, problem, variant)
    if not whole.temporaries:
        return whole
    slots = [slot for slots in operation.slots(problem) for slot in slots]
    uses = Counter(number for step in whole.steps for number in step.tensors or ())
    held = sum(whole.temporaries) + sum(slot.nbytes for number, slot in enumerate(slots) if uses[number] > 1)
    if held <= HELD_BYTES:
        return whole
    # In the default layout each plane is as good as a sample.
    inner = problem.planes[-1:] if problem.layout is Layout.CHANNELS_LAST else ()
    outer = len(problem.planes) - len(inner)
    batch, masks = math.prod(problem.planes[:outer]), math.prod((problem.valid or ())[:outer])
    length = larger(batch * HELD_BYTES // held, 1)
    if length >= batch or masks not in (1, batch):
        return whole

    def of(samples: int) -> Recipe:
        valid = problem.valid and (samples if masks == batch else 1, *problem.valid[outer:])
        return whole_batch(operation, problem._replace(planes=(samples, *inner), valid=valid), variant)

    recipes = {samples: of(samples) for samples in set(pinned((length, batch % length))) - {0}}
    sample_bytes = [0 if slot.operand is VALID and masks == 1 else slot.nbytes // batch for slot in slots]
    return whole._replace(slices=Slices(batch, length, sample_bytes, recipes))


def recipe(operation: Operation, problem: WindowProblem, variant: Variant) -> Recipe | None:
    problem = problem.in_simplest_layout()
    if problem.dtype is DType.bool and problem.reduction.selects:  # It only moves the bytes.
        problem = problem._replace(dtype=DType.uint8)
    if problem.border is not None:
        return _with_border(operation, problem, variant)
    if variant.strides is not None:
        return _in_place(operation, problem, variant)
    return _in_slices(operation, problem, variant)
