"""Padding that holds copies of real elements: what `padding_mode` asks for."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from flashpool._core.arguments import surely
from flashpool._core.private import is_plain
from flashpool._core.problem import Layout, dense_strides

_PADDED_BY_PYTORCH = (torch.float32, torch.float64, torch.uint8, torch.int8, torch.int16, torch.int32)


def _sources(size: int, before: int, after: int, mode: str, device: torch.device) -> Tensor:
    """The real element that each position of a padded axis holds. For `a b c d`, with two on each side:

    reflect    c b | a b c d | c b          replicate  a a | a b c d | d d
    symmetric  b a | a b c d | d c          circular   c d | a b c d | a b
    """
    positions = torch.arange(-before, size + after, device=device)
    if mode == "replicate":
        return torch.where(positions < size, positions.clamp(min=0), size - 1)
    if mode == "circular":
        return (positions + size) % size
    repeated = 1 if mode == "symmetric" else 0
    positions = torch.where(positions < 0, -positions - repeated, positions)
    return torch.where(positions < size, positions, 2 * (size - 1) + repeated - positions)


def padded(tensor: Tensor, margins: Sequence[tuple[int, int]], mode: str, channels_last: bool) -> Tensor:
    """A copy with a margin before and after each of the last few dimensions."""
    rank = len(margins)
    sides = [(axis - rank, *pair) for axis, pair in enumerate(margins) if not surely(pair[0] + pair[1] == 0)]
    if is_plain(tensor) and sides:
        if mode in ("reflect", "replicate") and not channels_last and tensor.dtype in _PADDED_BY_PYTORCH:
            return _in_one_pass(tensor, margins, mode)
        return _filled(tensor, sides, mode, rank, Layout.CHANNELS_LAST if channels_last else Layout.DEFAULT)
    for dimension, before, after in sides:
        sources = _sources(tensor.size(dimension), before, after, mode, tensor.device)
        if hasattr(tensor, "device_mesh"):
            from flashpool._runtime.sharding import replicated

            sources = replicated(sources, tensor.device_mesh)
        tensor = tensor.index_select(tensor.dim() + dimension, sources)
    return tensor


def _in_one_pass(tensor: Tensor, margins: Sequence[tuple[int, int]], mode: str) -> Tensor:
    """PyTorch has one kernel for these two modes, and one for their gradient. They take a batch of planes."""
    planes, sizes = tensor.shape[: -len(margins)], tensor.shape[-len(margins) :]
    amounts = [amount for pair in reversed(margins) for amount in pair]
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
        size, inner = tensor.size(dimension), [slice(None)] * (-1 - dimension)
        sources = _sources(size, before, after, mode, tensor.device)
        for start, count in (0, before), (before + size, after):
            index: Any = ..., sources[start : start + count], *inner
            border = middle(sides[done:])[index]
            middle(sides[done + 1 :]).narrow(dimension, start, count).copy_(border)
    return whole
