"""Derivatives of the reductions that are neither linear nor a choice of one element, and of masked ones.

A small change of the input changes each window's result by a sum of terms of the form

    weight * linear(slope * change)

where `linear` is a linear pooling over the same windows, `slope` depends on the element alone and `weight` on
the window alone. Every factor is a differentiable call, so autograd can go on to any order. A plain first
derivative without a mask does not come this way: it has kernels of its own.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashpool._core.operations import Operation
from flashpool._core.pooling import Pooling
from flashpool._core.reductions import Reduction
from flashpool._core.tensors import widest_float
from flashpool._runtime.operators import apply


class Term(NamedTuple):
    """A factor that is None is 1."""

    weight: Tensor | None
    slope: Tensor | None


class Jacobian(NamedTuple):
    linear: Pooling
    terms: list[Term]
    stopped: Tensor | None = None  # the windows through which nothing flows


def _unmasked(pooling: Pooling, reduction: Reduction) -> Pooling:
    return pooling._replace(reduction=reduction, count_padding=False, masked=False, skip_nan=False)


def counts(pooling: Pooling, valid: Tensor) -> Any:
    """How many valid elements each window has, in a shape that broadcasts against the result."""
    counting = _unmasked(pooling, Reduction.SUM)._replace(result_dtype=torch.int64, channels_last=False)
    return apply(Operation.POOL, counting, valid.expand(*valid.shape[: -pooling.rank], *pooling.sizes))


def _norm(pooling: Pooling, input: Tensor, valid: None) -> Jacobian:
    norms = apply(Operation.POOL, pooling, input)
    volume = 1.0
    for taps in pooling.kernel:
        volume *= taps
    # No gradient flows from a window whose sum is zero.
    stopped = norms == 0 if pooling.power > 0 else norms.isinf()
    weight = norms.masked_fill(stopped, 1).pow(1 - pooling.power) * volume
    return Jacobian(_unmasked(pooling, Reduction.MEAN), [Term(weight, input.pow(pooling.power - 1))], stopped)


def _mean(pooling: Pooling, input: Tensor, valid: Tensor) -> Jacobian:
    weight = counts(pooling, valid).clamp(min=1).to(input.dtype).reciprocal()
    return Jacobian(_unmasked(pooling, Reduction.SUM), [Term(weight, None)])


def _variance(root: bool, pooling: Pooling, input: Tensor, valid: Tensor | None) -> Jacobian:
    """A window's variance changes with an element x by 2 * (x - mean) / (count - correction)."""
    linear = _unmasked(pooling, Reduction.SUM)
    everything = input.new_ones([1] * pooling.rank, dtype=torch.bool)
    count = counts(pooling, everything if valid is None else valid).to(input.dtype)
    mean, stopped = apply(Operation.POOL, linear, input) / count.clamp(min=1), count <= pooling.correction
    # A window that holds an infinity has no variance, and gives each of its elements NaN as the kernels do.
    mean = mean.masked_fill(mean.isinf(), math.nan)
    weight = (count - pooling.correction).masked_fill(stopped, 1).reciprocal()
    if not root:
        return Jacobian(linear, [Term(2 * weight, input), Term(-2 * weight * mean, None)], stopped)
    # NaN has been masked already, where it is to be skipped.
    masked = pooling._replace(masked=valid is not None, skip_nan=False)
    deviation = apply(Operation.POOL, masked, input, None, valid)
    stopped = stopped | (deviation == 0)
    weight = weight / deviation.masked_fill(stopped, 1)
    return Jacobian(linear, [Term(weight, input), Term(-weight * mean, None)], stopped)


_JACOBIANS: dict[Reduction, Callable[[Pooling, Tensor, Any], Jacobian]] = {
    Reduction.NORM: _norm,
    Reduction.MEAN: _mean,
    Reduction.VAR: partial(_variance, False),
    Reduction.STD: partial(_variance, True),
}


def _jacobian(pooling: Pooling, input: Tensor | None, valid: Tensor | None, like: Tensor) -> Jacobian:
    if pooling.reduction not in _JACOBIANS and pooling.reduction.is_linear:
        return Jacobian(_unmasked(pooling, pooling.reduction), [Term(None, None)])
    if input is None or pooling.reduction.is_linear:  # Only a dtype is needed of it.
        input = like.new_empty((), dtype=torch.promote_types(like.dtype, torch.float32))
    else:
        input = _only(valid, input.to(widest_float(input.device)))
    return _JACOBIANS[pooling.reduction](pooling, input, valid)


def _validity(pooling: Pooling, input: Any, valid: Tensor | None) -> Tensor | None:
    if not pooling.skip_nan:
        return valid
    return ~input.isnan() if valid is None else valid & ~input.isnan()  # type: ignore[no-any-return]


def _only(kept: Tensor | None, tensor: Tensor) -> Tensor:
    """Zero elsewhere. A product would let a NaN through."""
    return tensor if kept is None else torch.where(kept, tensor, 0)


def _times(factor: Tensor | None, tensor: Tensor) -> Tensor:
    return tensor if factor is None else factor * tensor


def _along(slope: Tensor | None, share: Tensor) -> Tensor:
    """An element that no window gives a share has no gradient, even if its slope is infinite."""
    return share if slope is None else _only(slope.isfinite() | (share != 0), slope) * share


def push_forward(pooling: Pooling, input: Tensor | None, valid: Tensor | None, tangent: Tensor) -> Tensor:
    """The tangent of the result."""
    valid = _validity(pooling, input, valid)
    linear, terms, stopped = _jacobian(pooling, input, valid, tangent)
    factor = terms[0].weight
    change = _only(valid, tangent if factor is None else tangent.to(factor.dtype))
    parts = [_times(weight, apply(Operation.POOL, linear, _times(slope, change))) for weight, slope in terms]
    return _only(None if stopped is None else ~stopped, reduce(torch.add, parts)).to(tangent.dtype)


def pull_back(pooling: Pooling, input: Tensor | None, valid: Tensor | None, gradient: Tensor) -> Tensor:
    """The gradient of the input."""
    valid = _validity(pooling, input, valid)
    linear, terms, stopped = _jacobian(pooling, input, valid, gradient)
    flowing = None if stopped is None else ~stopped
    parts = [
        _along(
            slope, apply(Operation.BACKWARD, linear, _only(flowing, _times(weight, _only(flowing, gradient))))
        )
        for weight, slope in terms
    ]
    return _only(valid, reduce(torch.add, parts)).to(gradient.dtype)
