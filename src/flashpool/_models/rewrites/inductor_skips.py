"""The poolings that Inductor does as well as flashpool, since it fuses them with their neighbours."""

import math

import torch

from flashpool._core.geometry import Kind
from flashpool._core.pooling import Pooling
from flashpool._core.reductions import Reduction
from flashpool._models.rewrites.matching import Match
from flashpool._models.rewrites.program import Program
from flashpool._models.rewrites.steps import Step
from flashpool._models.rewrites.windows import pool_at, windows_of

FUSED_TAPS = 9
"""Up to this many taps, and with channels last, Inductor's loop matches a kernel that it cannot fuse."""


def is_small_window(pooling: Pooling) -> bool:
    """A maximum or a mean in 2-D, of a few taps, that PyTorch could express."""
    numbers = [*pooling.kernel, *pooling.stride, *pooling.padding, *pooling.dilation]
    if pooling.kind is not Kind.SLIDING or not pooling.as_pytorch or any(type(n) is not int for n in numbers):
        return False
    before, after = pooling.padding[::2], pooling.padding[1::2]
    return (
        pooling.reduction in (Reduction.MAX, Reduction.MEAN)
        and len(pooling.kernel) == 2
        and math.prod(pooling.kernel) <= FUSED_TAPS
        and set(pooling.dilation) == {1}
        and before == after
        and all(2 * amount <= taps for amount, taps in zip(before, pooling.kernel, strict=True))
    )


def is_global_mean(pooling: Pooling) -> bool:
    is_adaptive_mean = pooling.kind is Kind.ADAPTIVE and pooling.reduction is Reduction.MEAN
    return is_adaptive_mean and pooling.as_pytorch and all(type(n) is int and n == 1 for n in pooling.outputs)


def left_to_inductor(program: Program) -> set[Step]:
    """The steps that no rule is to touch."""
    # Inductor moves such a graph to channels-last.
    has_convolutions = any(call.operator is torch.ops.aten.conv2d for step in program for call in step.calls)

    def is_left(step: Step) -> bool:
        pool = pool_at(Match(program, step), step) if step.memory else None
        if pool is None or (pooling := windows_of(pool)) is None:
            return False
        has_channels_last = has_convolutions or pool.input.value.is_contiguous(
            memory_format=torch.channels_last
        )
        # Inductor's backward of a maximum is several times as slow as ours.
        trains_maximum = pooling.reduction.selects and pool.input.requires_grad
        return is_global_mean(pooling) or (
            has_channels_last and is_small_window(pooling) and not trains_maximum
        )

    return set(filter(is_left, program))
