"""Lp norms in PyTorch's own operators, for a power that is a tensor or that float64 cannot take."""

import torch
from torch import Tensor

from flashpool._torch.decompositions import geometry
from flashpool._torch.decompositions.geometry import Window


def scaled_norm(input: Tensor, window: Window, power: Tensor) -> Tensor:
    """Divides each window by the magnitude that dominates its sum, so only the norm itself can overflow.

    It lists every window's elements, so overlapping windows need as much memory as unfolding does.
    """
    rank, limits = len(window.kernel), torch.finfo(input.dtype)
    taps, real = input, input.new_ones(geometry.sizes_of(input, rank), dtype=torch.bool)
    for axis, size in enumerate(geometry.sizes_of(input, rank)):
        positions = geometry.sliding_positions(window, axis, size, input.device)
        # Each axis that is done has added a last dimension, so the next one is always in the same place.
        taps = geometry.expose(taps, -rank, geometry.nearest_real(positions, size, window.dilation[axis]))
        inside = (positions < size)[(slice(None), *[None] * (rank - 1), slice(None))]
        real = geometry.expose(real, -rank, positions.clamp(max=size - 1)) & inside
    taps, real = taps.flatten(-rank), real.flatten(-rank)
    # The norm is the same whatever the scale, so no derivative goes through that.
    magnitudes = taps.detach().abs()
    scale = torch.where(power > 0, magnitudes.amax(-1), magnitudes.amin(-1)).clamp(limits.tiny, limits.max)
    total = torch.where(real, (taps / scale.unsqueeze(-1)).pow(power.unsqueeze(-1)), 0).sum(-1)
    # As in PyTorch, a window that ceil mode cuts short is inflated to the whole kernel's volume.
    total = total * (geometry.volume(window) / real.sum(-1).to(total.dtype))
    # No gradient flows from a window whose sum is zero.
    return torch.where(total == 0, total.detach(), total).pow(1 / power) * scale
