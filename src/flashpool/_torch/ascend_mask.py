"""The int8 buffer that Ascend's max pooling returns in place of indices, on Atlas A2 and A3 chips.

It begins with the indices as one dense int32 array, whatever its own shape suggests. The rest is unused.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from flashpool._core.geometry import ceil_divide
from flashpool._torch.tensors import check_operand


def _shape(function: str, indices_shape: Sequence[int], taps: int) -> tuple[int, ...]:
    if taps == 1:
        raise RuntimeError(
            f"{function}: the kernel is 1x1, but Ascend then writes a bit mask whose bit order is not known"
        )
    *planes, height, width = indices_shape
    return *planes, taps, (ceil_divide(height * width, 16) + 1) * 32


def read(function: str, name: str, mask: Tensor, indices_shape: Sequence[int], taps: int) -> Tensor:
    # No kernel has 0 taps, and such a buffer would be too short.
    check_operand(function, name, mask, _shape(function, indices_shape, taps or 2), [torch.int8], mask.device)
    # The copy is aligned, wherever the buffer starts.
    used = mask.flatten()[: 4 * math.prod(indices_shape)].clone(memory_format=torch.contiguous_format)
    return used.view(torch.int32).view(tuple(indices_shape))


def check_positions(function: str, indices: Tensor) -> None:
    """The buffer does not tell the input's size, so only an entry below 0 is sure to lie outside it."""
    if not indices.is_meta and len(wrong := indices[indices < 0]):
        raise RuntimeError(
            f"{function}: mask holds {int(wrong[0])}, which cannot be a position. "
            "Is it the bit mask of an older chip, such as the 910 or 310P? That order of bits is not known"
        )


def write(function: str, indices: Tensor, taps: int) -> Tensor:
    mask = indices.new_zeros(_shape(function, indices.shape, taps), dtype=torch.int8)
    mask.view(-1).view(torch.int32)[: indices.numel()] = indices.flatten()
    return mask
