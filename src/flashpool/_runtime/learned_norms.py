"""Lp pooling with a tensor as p. Generalised-mean pooling trains one, or has one for each channel."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from flashpool._backends.aten import geometry, norms
from flashpool._core.pooling import Pooling
from flashpool._core.private import is_plain
from flashpool._core.reductions import Reduction
from flashpool._core.validation import bind
from flashpool._runtime import windows


def is_learned(power: Any, input: Tensor) -> bool:
    """Whether a power must stay a tensor. The fused kernels take one fixed number."""
    if not isinstance(power, Tensor):
        return False
    return (
        not is_plain(power)
        or power.numel() != 1
        or power.requires_grad
        or unpack_dual(power).tangent is not None
        # A single power still has a say in the result's shape and dtype.
        or (power.dim() > 0 and (power.dim() > input.dim() or power.dtype != input.dtype))
    )


def pool(pooling: Pooling, input: Tensor, power: Tensor) -> Tensor:
    """Scaling each window is always right. Where values can be looked at, plain powers are tried first."""
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    can_look = input.is_cpu and is_plain(input) and is_plain(power)
    result = _unscaled_norm(pooling, wide, power) if can_look else None
    if result is None:
        kernel, stride, dilation = map(list, (pooling.kernel, pooling.stride, pooling.dilation))
        none = [0] * pooling.rank
        window = geometry.Window(kernel, stride, none, none, dilation, "", pooling.ceil_mode)
        result = norms.scaled_norm(wide, window, power)
    if not input.is_floating_point():
        return result
    # Dynamo cannot trace `torch.result_type`.
    return result.to(torch.promote_types(input.dtype, power.dtype) if power.dim() else input.dtype)


def _unscaled_norm(pooling: Pooling, input: Tensor, power: Tensor) -> Tensor | None:
    """None if a power has overflowed, or has underflowed in a window with no larger one."""

    def reduced(reduction: Reduction, tensor: Tensor) -> Any:
        plain = pooling._replace(reduction=reduction, count_padding=False)
        return windows.pool(bind(plain, tensor), tensor, None, False)

    total = reduced(Reduction.MEAN, input.pow(power)) * math.prod(pooling.kernel)
    limits, magnitude = torch.finfo(total.dtype), total.detach().abs()
    is_doubtful = ~((limits.tiny / limits.eps < magnitude) & (magnitude < math.inf))
    # Windows of zeros are common after a ReLU, and right as they are.
    if is_doubtful.any() and (is_doubtful & (reduced(Reduction.MAX, input.detach().abs()) != 0)).any():
        return None
    # No gradient flows from a window whose sum is zero.
    return torch.where(total == 0, total.detach(), total).pow(1 / power)
