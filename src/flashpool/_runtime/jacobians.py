"""Derivatives of the reductions that are neither linear nor a choice of one element.

A small change of the input changes each window's result by a sum of terms of the form

    weight * linear(slope * change)

where `linear` is a linear pooling over the same windows, `slope` depends on the element alone and `weight` on
the window alone. Every factor is a differentiable call, so autograd can go on to any order. A plain first
derivative does not come this way: it has kernels of its own.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashpool._core.operations import Operation
from flashpool._core.pooling import Pooling
from flashpool._core.reductions import Reduction
from flashpool._runtime.operators import apply


class Term(NamedTuple):
    weight: Tensor
    linear: Pooling
    slope: Tensor


def _norm(pooling: Pooling, input: Tensor) -> list[Term]:
    norms = apply(Operation.POOL, pooling, input)
    volume = 1.0
    for taps in pooling.kernel:
        volume *= taps
    # No gradient flows from a window whose sum is zero.
    stopped = norms == 0 if pooling.power > 0 else norms.isinf()
    weight = norms.masked_fill(stopped, 1).pow(1 - pooling.power).masked_fill(stopped, 0)
    mean = pooling._replace(reduction=Reduction.MEAN, count_padding=False)
    return [Term(weight * volume, mean, input.pow(pooling.power - 1))]


_TERMS: dict[Reduction, Callable[[Pooling, Tensor], list[Term]]] = {Reduction.NORM: _norm}


def _terms(pooling: Pooling, input: Tensor) -> list[Term]:
    widest = torch.float32 if input.device.type in ("mps", "npu") else torch.float64
    return _TERMS[pooling.reduction](pooling, input.to(widest))


def push_forward(pooling: Pooling, input: Tensor, tangent: Tensor) -> Any:
    """The tangent of the result."""
    terms = _terms(pooling, input)
    changes = [weight * apply(Operation.POOL, linear, slope * tangent) for weight, linear, slope in terms]
    return reduce(torch.add, changes).to(tangent.dtype)


def pull_back(pooling: Pooling, input: Tensor, gradient: Tensor) -> Any:
    """The gradient of the input."""
    terms = _terms(pooling, input)
    shares = [slope * apply(Operation.BACKWARD, linear, weight * gradient) for weight, linear, slope in terms]
    return reduce(torch.add, shares).to(input.dtype)
