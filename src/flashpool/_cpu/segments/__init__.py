"""Segment pooling on the CPU.

Rows are sorted into `lists` and reduced, or go into `tables` if they are narrow or their columns lie apart.
Quantiles and modes take `ranks`. `sheets` lets all of these read any strides, with the rows along any axis.
"""

from flashpool._core.contract import Purpose
from flashpool._core.segments.operations import SegmentOperation
from flashpool._core.segments.problem import MOST_NARROW, SegmentProblem
from flashpool._cpu.recipes import Recipe, Variant
from flashpool._cpu.segments.planning import Planner


def _rounded_up(count: int) -> int:
    """By at most a quarter, and never past what 32 bits can number."""
    spare = max(count.bit_length() - 3, 0)
    rounded = -(-count >> spare) << spare
    return min(rounded, MOST_NARROW) if count <= MOST_NARROW else rounded


def size_class(problem: SegmentProblem) -> tuple[SegmentProblem, tuple[int, ...]]:
    counts = problem.rows, problem.items, problem.segments
    rows, items, segments = map(_rounded_up, counts)
    return problem._replace(rows=rows, items=items, segments=segments), counts


def recipe(operation: SegmentOperation, problem: SegmentProblem, variant: Variant) -> Recipe | None:
    """Between the results and the temporaries, its steps take the counts of rows, items and segments."""
    if variant.strides is not None and operation.purpose is not Purpose.FORWARD:
        return None  # The first operand is a gradient, which has only a row for each segment.
    return Planner(operation, problem, variant).recipe()
