"""Works out again the results that are lost when a sum overflows on the way to a finite value."""

from collections.abc import Callable

import torch
from torch import Tensor

from flashpool._backends.cpu.recipes import Runner
from flashpool._core.contract import AnyOperation, Purpose, Slots
from flashpool._core.private import address_to_read
from flashpool._core.reductions import WIDE_RANGED, Reduction, shrinkage


def recovery(
    operation: AnyOperation, reduction: Reduction, slots: Slots, dense: Runner
) -> Callable[..., None] | None:
    """A function of an operation's tensors that mends its result, or None if nothing can overflow early.

    It runs the `dense` kernels on a shrunken operand and enlarges what they give. Finite results are kept, so
    none depends on whether another overflowed.
    """
    operands, _ = slots
    if reduction.degree is None or operands[0].dtype not in WIDE_RANGED:
        return None
    place, degree = 0, reduction.degree
    if operation.purpose is Purpose.BACKWARD and not reduction.is_linear:
        place, degree = 1, degree - 1  # The saved input follows the gradient.
    factor = shrinkage(operands[place].dtype)

    def recover(*tensors: Tensor) -> None:
        *given, result = (tensor.detach() for tensor in tensors)
        if (is_finite := result.isfinite()).all():
            return
        shape, strides, dtype, _ = operands[place]
        shrunken = torch.empty_strided(shape, strides, dtype=dtype, device=result.device)
        given[place], again = torch.div(given[place], factor, out=shrunken), torch.empty_like(result)
        dense(*map(address_to_read, (*given, again)))
        for _ in range(degree):
            again *= factor
        result.data.copy_(result.where(is_finite, again))

    return recover
