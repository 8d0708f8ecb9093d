"""Quantiles and modes of windows. They are not associative, so they have kernels of their own and no reducer.

They record their winners as max pooling does, and backward is that of max pooling.

A kernel's module has two functions. `estimate` finds the box of windows that would cost it least, and
`launch` makes the tables for that box.
"""

import functools
import math
from types import ModuleType
from typing import Any

from flashpool._core.replay import opaque, pinned
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.problem import WindowProblem
from flashpool._cpu import choosing
from flashpool._cpu.ranks import bisection, columns, histograms, interpreter, pivots, tallies, unrolled
from flashpool._cpu.ranks.requests import Request, on_three_axes, request_for
from flashpool._cpu.recipes import Recipe, Step, Variant
from flashpool._cpu.shared.prices import BY_VECTOR_BYTES, Prices
from flashpool._cpu.shared.views import View
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch


class _Strategy(choosing.Strategy):
    def estimate(self, subject: Any, isa: InstructionSet, prices: Prices) -> float:
        """Without a launch, whose tables can take longer to make than the call does to run."""
        return self.cost(subject, None, isa, prices)  # type: ignore[arg-type]


@opaque
@functools.lru_cache(choosing.CACHED_RANKINGS)
def _box(kernel: ModuleType, rounded: Request, isa: InstructionSet) -> tuple[int, ...] | None:
    cost, windows = kernel.estimate(*rounded, isa, BY_VECTOR_BYTES[isa.vector_bytes])
    return None if cost == math.inf else windows


def _strategy(name: str, kernel: ModuleType) -> choosing.Strategy:
    def plan(request: Request, isa: InstructionSet) -> Launch | None:
        box = _box(kernel, request.rounded(), isa)
        return None if box is None else kernel.launch(*request, isa, pinned(box))

    def cost(request: Request, launch: object, isa: InstructionSet, prices: Prices) -> float:
        return float(kernel.estimate(*request, isa, prices).cost)

    return _Strategy(name, plan, cost)


STRATEGIES = (
    _strategy("rank_network", unrolled),
    _strategy("rank_interpreter", interpreter),
    _strategy("rank_bisection", bisection),
    _strategy("rank_columns", columns),
    _strategy("rank_pivots", pivots),
    _strategy("rank_tallies", tallies),
    _strategy("rank_histograms", histograms),
)


def _step(operation: Operation, problem: WindowProblem, isa: InstructionSet, view: View | None) -> Step:
    request = request_for(operation, problem, view)
    return choosing.cheapest(STRATEGIES, request, request.rounded(), isa)


def recipe(operation: Operation, problem: WindowProblem, isa: InstructionSet, view: View | None) -> Recipe:
    return Recipe((_step(operation, problem, isa, view),))


def with_border(operation: Operation, problem: WindowProblem, variant: Variant) -> Recipe | None:
    """All but `histograms` copy the input into scratch memory anyway, and so can pad it on the way."""
    border, view = problem.border, None
    if border is None or problem.valid is not None:
        return None
    if variant.strides is not None:
        along = zip(problem.axes, on_three_axes(border).margins, strict=True)
        depth, height, width = (axis._replace(size=axis.size - sum(pair)) for axis, pair in along)
        planes, spatial = variant.strides[: -problem.rank], variant.strides[-problem.rank :]
        strides = *planes, *[0] * (3 - problem.rank), *spatial
        if (view := View.of(problem._replace(axes=(depth, height, width)), strides)) is None:
            return None
    step = _step(operation, problem, variant.isa, view)
    return None if step.strategy == "rank_histograms" else Recipe((step,))
