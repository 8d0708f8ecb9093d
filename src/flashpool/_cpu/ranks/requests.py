"""From a problem to what its kernel is chosen for."""

from typing import NamedTuple

from flashpool._core.contract import Declined
from flashpool._core.dtypes import DType, holds, in_dtype
from flashpool._core.geometry import Axis, Kind, larger, smaller
from flashpool._core.reductions import Quantile
from flashpool._core.replay import pinned
from flashpool._core.windows.border import PADDING_MODES, Border
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.problem import WindowProblem
from flashpool._cpu.ranks.job import Edge, Footprint, RankJob
from flashpool._cpu.reducers import Reducer
from flashpool._cpu.shared.job import Job, make_job
from flashpool._cpu.shared.size_classes import rounded_job
from flashpool._cpu.shared.views import View
from flashpool._jit.launch import unfixed
from flashpool._jit.values import integer_like


def _footprint(job: Job, flags: bytes | None) -> Footprint:
    return Footprint(tuple(unfixed(axis.kernel) for axis in job.geometry), flags)


class Request(NamedTuple):
    work: RankJob
    footprint: Footprint

    def rounded(self) -> "Request":
        """It stands for all requests of about this size, and must never run."""
        job = rounded_job(self.work.job)
        footprint = _footprint(job, None) if self.footprint.flags is None else self.footprint
        return Request(
            self.work._replace(job=job, taps=footprint.taps, empty=0, edges=(None,) * 3, fill=0), footprint
        )


def _cropped(axis: Axis) -> Axis:
    """The same windows without the taps that are padding in all of them."""
    first, end = axis.real_taps(axis.outputs - 1)[0], axis.real_taps(0)[1]
    before, after = axis.before - first * axis.dilation, axis.after - (axis.kernel - end) * axis.dilation
    if first >= end or before < 0:
        return axis
    return axis._replace(kernel=end - first, before=before, after=larger(after, 0))


def _as_element(number: float, dtype: DType) -> float:
    """Its type says whether a kernel is given an integer or a float."""
    return float(in_dtype(number, dtype)) if dtype.is_floating_point else in_dtype(number, dtype)


def on_three_axes(border: Border) -> Border:
    missing = 3 - len(border.modes)
    return Border((None,) * missing + border.modes, ((0, 0),) * missing + border.margins, border.fill)


def _edges(job: Job, border: Border | None) -> tuple[Edge | None, ...]:
    modes, margins, _ = on_three_axes(border or Border((), ()))
    return tuple(
        None if windows.is_unit and not job.small else Edge(*pair, PADDING_MODES.index(mode) if mode else 0)
        for windows, mode, pair in zip(job.axes, modes, margins, strict=True)
    )


def _dense_view(work: RankJob) -> View:
    """With this, a dense input runs the kernel that a view does."""
    (depth, height, width), images, channels = work.sizes, work.job.images, work.job.channels
    row = unfixed(width * channels)
    image = depth * height * row
    return View(images, 0, image, height * row, row, channels, images * image)


def request_for(operation: Operation, problem: WindowProblem, view: View | None) -> Request:
    reduction, result, border = problem.reduction, problem.pooled_dtype, problem.border
    slides = all(axis.kind is Kind.SLIDING for axis in problem.axes)
    if not slides or problem.result_layout is not problem.layout:
        raise Declined(f"the {reduction.name}'s kernels take sliding windows, and keep the input's layout")
    entry = problem.winners.dtype if operation is Operation.POOL_WITH_WINNERS else None
    numbers_taps = entry is DType.uint8 or problem.footprint is not None
    if not numbers_taps:
        depth, height, width = map(_cropped, problem.axes)
        problem = problem._replace(axes=(depth, height, width))
    dtype = DType.uint8 if problem.dtype is DType.bool else problem.dtype
    job = make_job(problem, Reducer(dtype, integer_like(dtype)))._replace(view=view)
    footprint = _footprint(job, problem.footprint and bytes(map(bool, pinned(problem.footprint))))
    masked, min_count = problem.valid is not None, smaller(larger(reduction.min_count, 1), footprint.taps + 1)
    is_whole = all(windows.whole for windows in job.axes) and min_count <= footprint.taps
    quantile, empty = reduction if isinstance(reduction, Quantile) else None, reduction.value_if_empty
    work = RankJob(
        job,
        interpolation=quantile.interpolation if quantile else None,
        q=float(quantile.q) if quantile else None,
        taps=footprint.taps,
        may_lack=masked or reduction.skip_nan or not is_whole,
        min_count=min_count,
        masked=masked,
        skip_nan=reduction.skip_nan,
        empty=_as_element(empty, result) if result.is_floating_point or holds(result, empty) else 0,
        result=result,
        entry=entry,
        edges=_edges(job, border),
        fill=_as_element(border.fill if border else 0, dtype),
        has_gaps=job.has_gaps,
    )
    return Request(work if view else work._replace(job=job._replace(view=_dense_view(work))), footprint)
