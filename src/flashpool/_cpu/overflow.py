"""Works out again the results that are lost when a sum overflows on the way to a finite value."""

import math
from collections.abc import Callable

import numpy

from flashpool._core.contract import AnyOperation, AnyProblem, Purpose
from flashpool._core.dtypes import WIDE_RANGED, shrinkage
from flashpool._core.forms import Array
from flashpool._cpu.host import Host
from flashpool._cpu.recipes import Runner


def recovery(
    operation: AnyOperation, problem: AnyProblem, dense: Runner, host: Host
) -> Callable[..., None] | None:
    """A function of an operation's arrays that mends its result, or None if nothing can overflow early.

    It runs the `dense` kernels on a shrunken operand and enlarges what they give. Finite results are kept, so
    none depends on whether another overflowed.
    """
    reduction = problem.reduction
    if reduction.degree is None or problem.dtype not in WIDE_RANGED:
        return None
    place, degree, factor = 0, reduction.degree, shrinkage(problem.dtype)
    if operation.purpose is Purpose.BACKWARD and not reduction.is_linear:
        place, degree = 1, degree - 1  # The saved input follows the gradient.

    # Both steps are meant to leave the range of floats, of which NumPy would warn.
    @numpy.errstate(all="ignore")
    def recover(*arrays: Array) -> None:
        *given, result = arrays
        if not (is_lost := ~(abs(result) < math.inf)).any():
            return
        operands, (result_slot,) = operation.slots(problem)
        shrunken, again = (host.allocator(*slot[:3])() for slot in (operands[place], result_slot))
        shrunken[...], given[place] = given[place] / factor, shrunken
        dense(*map(host.address, (*given, again)))
        for _ in range(degree):
            again *= factor
        result[is_lost] = again[is_lost]

    return recover
