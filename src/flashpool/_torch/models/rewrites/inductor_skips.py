"""What is left to Inductor: above all the poolings that it does as well, by fusing them with others."""

import math
from collections.abc import Callable

import torch

from flashpool._core.call import Call
from flashpool._core.geometry import Kind
from flashpool._core.reductions import Max, Mean
from flashpool._torch.models.rewrites import replacements
from flashpool._torch.models.rewrites.matching import Match, New, Replacement
from flashpool._torch.models.rewrites.program import Program
from flashpool._torch.models.rewrites.steps import Step
from flashpool._torch.models.rewrites.windows import call_of, pool_at

FUSED_TAPS = 9
"""Up to this many taps, and with channels last, Inductor's loop matches a kernel that it cannot fuse."""


def is_small_window(call: Call) -> bool:
    """A maximum or a mean in 2-D, of a few taps, that PyTorch could express."""
    windows = call.groups
    numbers = [*windows.kernel, *windows.stride, *windows.padding, *windows.dilation]
    if windows.kind is not Kind.SLIDING or not windows.as_pytorch or any(type(n) is not int for n in numbers):
        return False
    before, after = windows.padding[::2], windows.padding[1::2]
    return (
        isinstance(call.reduction, (Max, Mean))
        and len(windows.kernel) == 2
        and math.prod(windows.kernel) <= FUSED_TAPS
        and set(windows.dilation) == {1}
        and before == after
        and all(2 * amount <= taps for amount, taps in zip(before, windows.kernel, strict=True))
    )


def is_global_mean(call: Call) -> bool:
    windows = call.groups
    is_adaptive_mean = windows.kind is Kind.ADAPTIVE and isinstance(call.reduction, Mean)
    return is_adaptive_mean and windows.as_pytorch and all(type(n) is int and n == 1 for n in windows.outputs)


def left_to_inductor(program: Program) -> Callable[[Match, Replacement], bool]:
    """Tells of a match in this program whether it is to stay as it is."""
    # Inductor moves such a graph to channels-last.
    has_convolutions = any(call.operator is torch.ops.aten.conv2d for step in program for call in step.calls)

    def is_left(step: Step) -> bool:
        pool = pool_at(Match(program, step), step) if step.memory else None
        if pool is None or (pooling := call_of(pool)) is None:
            return False
        has_channels_last = has_convolutions or pool.input.value.is_contiguous(
            memory_format=torch.channels_last
        )
        # Inductor's backward of a maximum is several times as slow as ours.
        trains_maximum = pooling.reduction.selects and pool.input.requires_grad
        return is_global_mean(pooling) or (
            has_channels_last and is_small_window(pooling) and not trains_maximum
        )

    # Inductor's tracer fails on some views within a block of inference mode, and a replacement may take one.
    left = {step for step in program if step.mode.inference or is_left(step)}
    return lambda match, replacement: bool(match.steps & left) or _looks_at_values(match, replacement)


def _looks_at_values(match: Match, replacement: Replacement) -> bool:
    """Whether it has eager's gradients at a NaN only by asking if there is one, which a tracer cannot."""
    calls = [call for step in match.steps for call in step.calls]
    norms = [call for call in calls if call.operator is torch.ops.aten.batch_norm]
    is_maximum = isinstance(replacement, New) and replacement.target is replacements.maximum_along
    return match.root.requires_grad and (is_maximum or any(not norm["training"] for norm in norms))
