"""Works out again the results that are lost when a sum overflows on the way to a finite value."""

import math
from collections.abc import Sequence

import numpy

from flashpool._core.contract import AnyOperation, AnyProblem, Purpose
from flashpool._core.dtypes import WIDE_RANGED, shrinkage
from flashpool._core.forms import Array
from flashpool._core.windows.problem import WindowProblem
from flashpool._cpu.host import Host
from flashpool._cpu.recipes import Runner


def is_possible(problem: AnyProblem) -> bool:
    """Whether anything can overflow before the result does."""
    return problem.reduction.degree is not None and problem.dtype in WIDE_RANGED


def shrunken(problem: AnyProblem) -> AnyProblem:
    """Constant padding shrinks as the input does."""
    if not isinstance(problem, WindowProblem) or problem.border is None:
        return problem
    return problem._replace(
        border=problem.border._replace(fill=problem.border.fill / shrinkage(problem.dtype))
    )


# Both steps are meant to leave the range of floats, of which NumPy would warn.
@numpy.errstate(all="ignore")
def recover(
    operation: AnyOperation, problem: AnyProblem, dense: Runner, host: Host, arrays: Sequence[Array]
) -> None:
    """Mends the result, by running the `dense` kernels on a shrunken operand and enlarging what they give.

    Finite results are kept, so none depends on whether another overflowed.
    """
    *given, result = arrays
    if not (is_lost := ~(abs(result) < math.inf)).any():
        return
    place, degree, factor = 0, problem.reduction.degree or 0, shrinkage(problem.dtype)
    if operation.purpose is Purpose.BACKWARD and not problem.reduction.is_linear:
        place, degree = 1, degree - 1  # The saved input follows the gradient.
    operands, (result_slot,) = operation.slots(problem)
    operand, again = host.allocator(*operands[place][:3])(), host.allocator(*result_slot[:3])()
    operand[...], given[place] = given[place] / factor, operand
    dense(*map(host.address, (*given, again)))
    for _ in range(degree):
        again *= factor
    result[is_lost] = again[is_lost]
