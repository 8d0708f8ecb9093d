"""The median of sliding windows in PyTorch's own operators: list each window's elements, and sort them.

It holds every window at once, so it needs as much memory as unfolding does.
"""

import torch
from torch import Tensor

from flashpool._backends.aten import geometry
from flashpool._backends.aten.geometry import Window


def _plane_indices(input: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """For each window, a row with the index of each tap in its plane, and one that says which are real."""
    rank = len(window.kernel)
    indices, real = input.new_zeros([], dtype=torch.int64), input.new_ones([], dtype=torch.bool)
    for axis, size in enumerate(geometry.sizes_of(input, rank)):
        positions = geometry.sliding_positions(window, axis, size, input.device)
        # All the dimensions that count windows come before those that count taps.
        apart = (slice(None), *[None] * (rank - 1), slice(None), *[None] * (rank - 1 - axis))
        positions = positions[apart]
        inside = (positions >= 0) & (positions < size)
        indices, real = indices * size + positions.masked_fill(~inside, 0), real & inside
    return indices.flatten(rank), real.flatten(rank)


def median(
    input: Tensor, window: Window, valid: Tensor | None, with_indices: bool
) -> tuple[Tensor, Tensor | None]:
    """The input is (batch, channels, *spatial). A window with nothing left gives one of its elements."""
    # ONNX sorts neither bool nor the narrow integers.
    input = input if input.is_floating_point() else input.long()
    indices, counted = _plane_indices(input, window)
    taps = input.flatten(2)[:, :, indices]
    counted = counted.expand_as(taps) if valid is None else counted & valid.flatten(2)[:, :, indices]
    is_nan = counted & (taps != taps)
    numbers = taps.detach().masked_fill(is_nan | ~counted, 0)
    # What does not count becomes as large as anything in its window, and so is sorted last.
    numbers = torch.where(counted, numbers, numbers.max(-1, keepdim=True).values)
    rank = (counted.long().sum(-1, keepdim=True) - 1).clamp(min=0) // 2
    is_middle = counted & (numbers == numbers.sort(-1).values.gather(-1, rank))
    # Of equal maxima, `argmax` gives the first. NaN comes before any middle element.
    winners = (2 * is_nan.int() + (is_middle & ~is_nan).int()).argmax(-1, keepdim=True)
    values = taps.gather(-1, winners).squeeze(-1)
    return values, indices.expand_as(taps).gather(-1, winners).squeeze(-1) if with_indices else None
