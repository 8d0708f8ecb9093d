"""The median of windows. It is no associative operation, so it has strategies of its own and no reducer.

It records its winners as max pooling does, and backward is that of max pooling.
"""

from flashpool._core import reductions
from flashpool._core.contract import Declined
from flashpool._core.dtypes import in_dtype
from flashpool._core.geometry import Kind
from flashpool._core.windows.border import Border
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.problem import WindowProblem
from flashpool._cpu.medians import bisection, histograms, ranking, sorting
from flashpool._cpu.medians.keys import Median
from flashpool._cpu.recipes import Recipe, Step
from flashpool._cpu.reducers import Reducer
from flashpool._cpu.shared.job import make_job
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.values import integer_like

MOST_GATHERED_TAPS = 8192
"""Bisection reads a vector of windows once for each bit of a key, so they must stay in the cache."""
FEWEST_GATHERED_WINDOWS = 8


def _choose(median: Median, isa: InstructionSet) -> Step:
    job = median.job
    if not job.small:
        if launch := sorting.launch(median, isa):
            return Step("median_network", launch)
        if launch := ranking.launch(median, isa):
            return Step("median_ranks", launch)
        windows = job.images * job.channels * job.target_plane
        if median.taps > MOST_GATHERED_TAPS or windows < FEWEST_GATHERED_WINDOWS:
            return Step("median_histograms", histograms.launch(median, isa))
    return Step("median_bisection", bisection.launch(median, isa))


def _median(operation: Operation, problem: WindowProblem) -> Median:
    reduction = problem.reduction
    if (
        not isinstance(reduction, reductions.Median)
        or reduction.interpolation != "lower"
        or reduction.min_count
        or not problem.is_box
    ):
        raise Declined("the kernels find only the lower median of a box")
    slides = all(axis.kind is Kind.SLIDING for axis in problem.axes)
    if not slides or problem.result_layout is not problem.layout:
        raise Declined("the median's kernels take sliding windows, and keep the input's layout")
    empty = in_dtype(reduction.value_if_empty if reduction.omits else 0.0, problem.dtype)
    job = make_job(problem, Reducer(problem.dtype, integer_like(problem.dtype)))
    entry = problem.winners.dtype if operation is Operation.POOL_WITH_WINNERS else None
    return Median(job, problem.valid is not None, reduction.skip_nan, empty, entry)


def recipe(operation: Operation, problem: WindowProblem, isa: InstructionSet) -> Recipe:
    return Recipe((_choose(_median(operation, problem), isa),))


def unpadded(problem: WindowProblem, isa: InstructionSet, border: Border) -> Recipe | None:
    """The network copies each row into its ring anyway, and so can pad it on the way."""
    if "constant" in border.modes or any(axis.is_padded for axis in problem.axes):
        return None
    modes = (None,) * (3 - len(border.modes)) + border.modes
    margins = ((0, 0),) * (3 - len(border.margins)) + border.margins
    median = _median(Operation.POOL, problem)._replace(border=border._replace(modes=modes, margins=margins))
    launch = None if median.job.small or median.masked else sorting.launch(median, isa)
    return None if launch is None else Recipe((Step("median_network", launch),))
