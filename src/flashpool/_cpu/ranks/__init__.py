"""Quantiles and modes of windows. They are not associative, so they have kernels of their own and no reducer.

They record their winners as max pooling does, and backward is that of max pooling.
"""

import functools
import math

from flashpool._core.contract import Declined
from flashpool._core.dtypes import DType, holds, in_dtype
from flashpool._core.geometry import Axis, Kind, larger, smaller
from flashpool._core.reductions import Quantile
from flashpool._core.replay import pinned
from flashpool._core.windows.border import Border
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.problem import WindowProblem
from flashpool._cpu.ranks import bisection, columns, histograms, interpreter, pivots, tallies, unrolled
from flashpool._cpu.ranks.job import Estimate, Footprint, RankJob
from flashpool._cpu.recipes import Recipe, Step, Variant
from flashpool._cpu.reducers import Reducer
from flashpool._cpu.shared.job import Job, make_job
from flashpool._cpu.shared.size_classes import rounded_job
from flashpool._cpu.shared.views import View
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.values import integer_like

CACHED_CHOICES = 1024
KERNELS = {
    "rank_network": unrolled,
    "rank_interpreter": interpreter,
    "rank_bisection": bisection,
    "rank_columns": columns,
    "rank_pivots": pivots,
    "rank_tallies": tallies,
    "rank_histograms": histograms,
}


def _cropped(axis: Axis) -> Axis:
    """The same windows without the taps that are padding in all of them."""
    first, end = axis.real_taps(axis.outputs - 1)[0], axis.real_taps(0)[1]
    if first >= end:
        return axis
    before, after = axis.before - first * axis.dilation, axis.after - (axis.kernel - end) * axis.dilation
    return axis._replace(kernel=end - first, before=before, after=larger(after, 0)) if before >= 0 else axis


def _footprint(job: Job, flags: bytes | None) -> Footprint:
    return Footprint(tuple(+axis.kernel for axis in job.geometry), flags)


def _rank_job(
    operation: Operation,
    problem: WindowProblem,
    flags: bytes | None,
    view: View | None,
    border: Border | None,
) -> RankJob:
    reduction, result = problem.reduction, problem.pooled_dtype
    if (
        any(axis.kind is not Kind.SLIDING for axis in problem.axes)
        or problem.result_layout is not problem.layout
    ):
        raise Declined(f"the {reduction.name}'s kernels take sliding windows, and keep the input's layout")
    entry = problem.winners.dtype if operation is Operation.POOL_WITH_WINNERS else None
    numbers_taps = entry is DType.uint8 or problem.footprint is not None
    if not numbers_taps:
        problem = problem._replace(axes=tuple(map(_cropped, problem.axes)))  # type: ignore[arg-type]
    dtype = DType.uint8 if problem.dtype is DType.bool else problem.dtype
    job = make_job(problem, Reducer(dtype, integer_like(dtype)))._replace(view=view)
    if border is not None:
        missing = 3 - len(border.modes)
        fill = in_dtype(border.fill, dtype) if dtype.is_floating_point else int(border.fill)
        fill = float(fill) if dtype.is_floating_point else fill
        border = Border((None,) * missing + border.modes, ((0, 0),) * missing + border.margins, fill)
    footprint = _footprint(job, flags)
    masked, min_count = problem.valid is not None, smaller(larger(reduction.min_count, 1), footprint.taps + 1)
    is_whole = all(windows.whole for windows in job.axes) and min_count <= footprint.taps
    empty = reduction.value_if_empty
    empty = in_dtype(empty, result) if result.is_floating_point or holds(result, empty) else 0
    quantile = reduction if isinstance(reduction, Quantile) else None
    return RankJob(
        job,
        quantile and quantile.interpolation,
        float(quantile.q) if quantile else None,
        footprint.taps,
        masked or reduction.skip_nan or not is_whole,
        min_count,
        masked,
        reduction.skip_nan,
        float(empty) if result.is_floating_point else empty,
        result,
        entry,
        border,
        job.has_gaps,
    )


def _turned(work: RankJob) -> RankJob | None:
    """The same job with its width as channels, if that is not pooled."""
    job, border, width = work.job, work.border, work.job.axes[2]
    is_pooled = not width.is_untouched or (border is not None and border.modes[2] is not None)
    # A winner that is numbered in its plane needs its column.
    if is_pooled or work.has_gaps or work.entry not in (None, DType.uint8) or job.small:
        return None
    if all(windows.is_unit for windows in job.axes):
        return None
    job = job._without_width(job.channels if width.is_unit else job.channels * width.axis.size)
    border = border and border._replace(
        modes=(None, *border.modes[:2]), margins=((0, 0), *border.margins[:2])
    )
    turned = work._replace(job=job, border=border, has_gaps=job.has_gaps)
    return _turned(turned) or turned


@functools.lru_cache(CACHED_CHOICES)
def _cheapest(work: RankJob, footprint: Footprint | None, isa: InstructionSet) -> tuple[Estimate, str]:
    footprint = footprint or _footprint(work.job, None)
    work = work._replace(taps=footprint.taps)
    return min((kernel.estimate(work, footprint, isa), name) for name, kernel in KERNELS.items())


def _step(
    operation: Operation,
    problem: WindowProblem,
    isa: InstructionSet,
    view: View | None,
    border: Border | None,
) -> Step | None:
    """None if the cheapest kernel cannot pad as it reads."""
    flags = None if problem.footprint is None else bytes(map(bool, pinned(problem.footprint)))
    work = _rank_job(operation, problem, flags, view, border)

    def choice(work: RankJob) -> tuple[Estimate, str]:
        rounded = work._replace(job=rounded_job(work.job), taps=0, empty=0, border=None)
        return _cheapest(*pinned((rounded, flags and _footprint(work.job, flags))), isa)

    work = min(filter(None, (work, _turned(work))), key=choice)
    (cycles, windows), name = choice(work)
    if cycles == math.inf:
        raise Declined("the footprint is too large")
    if border is not None and name == "rank_histograms":
        return None
    return Step(name, KERNELS[name].launch(work, _footprint(work.job, flags), isa, windows))


def recipe(operation: Operation, problem: WindowProblem, isa: InstructionSet, view: View | None) -> Recipe:
    step = _step(operation, problem, isa, view, None)
    assert step is not None
    return Recipe((step,))


def unpadded(operation: Operation, problem: WindowProblem, variant: Variant) -> Recipe | None:
    """These kernels copy the input into scratch memory anyway, and so can pad it on the way."""
    border, view = variant.border, None
    assert border is not None
    if problem.valid is not None:
        return None
    if variant.strides is not None:
        margins = ((0, 0),) * (3 - len(border.margins)) + border.margins
        axes = (
            axis._replace(size=axis.size - sum(pair))
            for axis, pair in zip(problem.axes, margins, strict=True)
        )
        planes, spatial = variant.strides[: -problem.rank], variant.strides[-problem.rank :]
        strides = *planes, *[0] * (3 - problem.rank), *spatial
        if (view := View.of(problem._replace(axes=tuple(axes)), strides)) is None:  # type: ignore[arg-type]
            return None
    step = _step(operation, problem, variant.isa, view, border)
    return step and Recipe((step,))
