"""Keeps compositions from losing what the input holds, with no branch on the data."""

from collections.abc import Callable

import torch
from torch import Tensor

from flashpool._core.dtypes import WIDE_RANGED, DType, shrinkage
from flashpool._core.reductions import Reduction
from flashpool._torch.tensors import DTYPES


def without_overflow(reduction: Reduction, input: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """`compute(input)`, and where that is not finite, what a shrunken input gives once it is enlarged."""
    values = compute(input)
    # A variance is taken in float64, which holds the square of any narrower float.
    at_risk = WIDE_RANGED if reduction.is_linear else (DType.float64,)
    if reduction.degree is None or DTYPES[input.dtype] not in at_risk:
        return values
    factor = torch.full((), shrinkage(DTYPES[input.dtype]), dtype=input.dtype, device=input.device)
    again = compute(input / factor)
    for _ in range(reduction.degree):
        again = again * factor
    return torch.where(values.abs() < torch.inf, values, again)


def halves(input: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """An int64 as two floats that add up to it, since float64 would round the whole."""
    low = input.fmod(2**32)
    return (input - low).to(dtype), low.to(dtype)
