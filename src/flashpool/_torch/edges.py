"""Makes the padded copy of a tensor that a `padding_mode` calls for."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from flashpool._core.forms import Layout, dense_strides
from flashpool._core.geometry import statically_true
from flashpool._core.windows.border import repeated
from flashpool._torch.private import is_plain

_PADDED_BY_PYTORCH = (torch.float32, torch.float64, torch.uint8, torch.int8, torch.int16, torch.int32)


def padded(tensor: Tensor, margins: Sequence[tuple[int, int]], mode: str, channels_last: bool) -> Tensor:
    """A copy with a margin before and after each of the last few dimensions."""
    rank = len(margins)
    sides = [
        (axis - rank, *pair)
        for axis, pair in enumerate(margins)
        if not statically_true(pair[0] + pair[1] == 0)
    ]
    if is_plain(tensor) and sides:
        if mode in ("reflect", "replicate") and not channels_last and tensor.dtype in _PADDED_BY_PYTORCH:
            return _in_one_pass(tensor, margins, mode)
        return _filled(tensor, sides, mode, rank, Layout.CHANNELS_LAST if channels_last else Layout.DEFAULT)
    for dimension, before, after in sides:
        size = tensor.size(dimension)
        sources = repeated(torch.arange(-before, size + after, device=tensor.device), size, mode, torch.where)
        if hasattr(tensor, "device_mesh"):
            from flashpool._torch.sharding import replicated

            sources = replicated(sources, tensor.device_mesh)
        tensor = tensor.index_select(tensor.dim() + dimension, sources)
    return tensor


def _in_one_pass(tensor: Tensor, margins: Sequence[tuple[int, int]], mode: str) -> Tensor:
    """PyTorch has one kernel for these two modes, and one for their gradient. They take a batch of planes."""
    amounts = [amount for pair in reversed(margins) for amount in pair]
    if tensor.dim() - len(margins) in (1, 2) and tensor.numel():
        return functional.pad(tensor, amounts, mode)
    planes, sizes = tensor.shape[: -len(margins)], tensor.shape[-len(margins) :]
    whole = functional.pad(tensor.reshape(math.prod(planes), 1, *sizes), amounts, mode)
    return whole.view(*planes, *whole.shape[2:])


def _filled(
    tensor: Tensor, sides: list[tuple[int, int, int]], mode: str, rank: int, layout: Layout
) -> Tensor:
    """One allocation serves. The real elements go in its middle, and it is filled an axis at a time."""
    shape = list(tensor.shape)
    for dimension, before, after in sides:
        shape[dimension] += before + after
    whole = tensor.new_empty_strided(shape, dense_strides(shape, layout, rank))

    def middle(remaining: Sequence[tuple[int, int, int]]) -> Tensor:
        part = whole
        for dimension, before, _ in remaining:
            part = part.narrow(dimension, before, tensor.size(dimension))
        return part

    middle(sides).copy_(tensor)
    for done, (dimension, before, after) in enumerate(sides):
        for start, count, at_end in (0, before, False), (before + tensor.size(dimension), after, True):
            border = _margin(middle(sides[done:]), dimension, count, at_end, mode)
            middle(sides[done + 1 :]).narrow(dimension, start, count).copy_(border)
    return whole


def _margin(real: Tensor, dimension: int, count: int, at_end: bool, mode: str) -> Tensor:
    """What one margin holds, as a slice. A repeated element is left to be broadcast."""
    size = real.size(dimension)
    if mode == "replicate":
        return real.narrow(dimension, size - 1 if at_end else 0, 1).clone()
    if mode == "circular":
        return real.narrow(dimension, 0 if at_end else size - count, count).clone()
    skipped = 1 if mode == "reflect" else 0
    mirrored = real.narrow(dimension, size - skipped - count if at_end else skipped, count)
    # PyTorch has no flip for uint16.
    return (
        mirrored.view(torch.int16).flip(dimension).view(real.dtype)
        if real.dtype is torch.uint16
        else mirrored.flip(dimension)
    )
