"""Lp pooling with a tensor as p. Generalised-mean pooling trains one, or has one for each channel."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from flashpool._core.call import Call
from flashpool._core.reductions import Max, Mean, Reduction
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.validation import in_layout_of
from flashpool._torch.decompositions import geometry, norms
from flashpool._torch.operators import apply
from flashpool._torch.private import is_plain
from flashpool._torch.tensors import form_of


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


def pool(call: Call, input: Tensor, power: Tensor) -> Tensor:
    """Scaling each window is always right. Where values can be looked at, plain powers are tried first."""
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    can_look = input.is_cpu and is_plain(input) and is_plain(power)
    result = _unscaled_norm(call, wide, power) if can_look else None
    if result is None:
        result = norms.scaled_norm(wide, geometry.window_of(call.groups), power)
    if not input.is_floating_point():
        return result
    # Dynamo cannot trace `torch.result_type`.
    return result.to(torch.promote_types(input.dtype, power.dtype) if power.dim() else input.dtype)


def _unscaled_norm(call: Call, input: Tensor, power: Tensor) -> Tensor | None:
    """None if a power has overflowed, or has underflowed in a window with no larger one."""

    def reduced(reduction: Reduction, tensor: Tensor) -> Any:
        return apply(Operation.POOL, in_layout_of(call.of(reduction), form_of(call.function, tensor)), tensor)

    total = reduced(Mean(), input.pow(power)) * math.prod(call.groups.kernel)
    limits, magnitude = torch.finfo(total.dtype), total.detach().abs()
    is_doubtful = ~((limits.tiny / limits.eps < magnitude) & (magnitude < math.inf))
    # Windows of zeros are common after a ReLU, and right as they are.
    if is_doubtful.any() and (is_doubtful & (reduced(Max(), input.detach().abs()) != 0)).any():
        return None
    # No gradient flows from a window whose sum is zero.
    return torch.where(total == 0, total.detach(), total).pow(1 / power)
