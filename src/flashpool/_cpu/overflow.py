"""Works out again the results that are lost when a sum overflows on the way to a finite value."""

import math
from collections.abc import Sequence

import numpy

from flashpool._core.contract import AnyOperation, AnyProblem, Purpose
from flashpool._core.dtypes import WIDE_RANGED, DType, shrinkage
from flashpool._core.forms import Array, dense_like
from flashpool._core.windows.border import Border
from flashpool._cpu.host import Host
from flashpool._cpu.recipes import Runner


def is_possible(problem: AnyProblem) -> bool:
    """Whether anything can overflow before the result does."""
    return problem.reduction.degree is not None and problem.dtype in WIDE_RANGED


def shrunken_border(border: Border | None, dtype: DType) -> Border | None:
    return border and border._replace(fill=border.fill / shrinkage(dtype))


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
    shape = tuple(given[place].shape)  # Without its border it is smaller than its slot.
    shrunken = host.allocator(shape, dense_like(shape, operands[place].strides), problem.dtype)()
    again = host.allocator(*result_slot[:3])()
    shrunken[...], given[place] = given[place] / factor, shrunken
    dense(*map(host.address, (*given, again)))
    for _ in range(degree):
        again *= factor
    result[is_lost] = again[is_lost]
