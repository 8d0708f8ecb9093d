"""The median of sliding windows in PyTorch's own operators: list each window's elements, and sort them.

It holds every window at once, so it needs as much memory as unfolding does.
"""

import torch
from torch import Tensor

from flashpool._torch.decompositions.geometry import Window
from flashpool._torch.decompositions.pairs import WindowPairs


def median(
    input: Tensor, window: Window, valid: Tensor | None, with_indices: bool
) -> tuple[Tensor, Tensor | None]:
    """The input is (batch, channels, *spatial). A window with nothing left gives one of its elements."""
    # ONNX sorts neither bool nor the narrow integers.
    input = input if input.is_floating_point() else input.long()
    pairs = WindowPairs(input, window)
    taps = pairs.of_elements(input, 0)
    counted = pairs.real.expand_as(taps) if valid is None else pairs.of_elements(valid.int(), 0) != 0
    is_nan = counted & (taps != taps)
    numbers = taps.detach().masked_fill(is_nan | ~counted, 0)
    # What does not count becomes as large as anything in its window, and so is sorted last.
    numbers = torch.where(counted, numbers, numbers.max(-1, keepdim=True).values)
    rank = (counted.long().sum(-1, keepdim=True) - 1).clamp(min=0) // 2
    is_middle = counted & (numbers == numbers.sort(-1).values.gather(-1, rank))
    # Of equal maxima, `argmax` gives the first. NaN comes before any middle element.
    winners = (2 * is_nan.int() + (is_middle & ~is_nan).int()).argmax(-1, keepdim=True)
    values = taps.gather(-1, winners).squeeze(-1)
    return values, pairs.indices.expand_as(taps).gather(-1, winners).squeeze(-1) if with_indices else None
