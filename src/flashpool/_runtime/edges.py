"""Padding that holds copies of real elements: what `padding_mode` asks for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flashpool._core.arguments import surely
from flashpool._core.private import is_plain
from flashpool._core.problem import Layout, dense_strides


def _borders(real: Tensor, dimension: int, before: int, after: int, mode: str) -> tuple[Tensor, Tensor]:
    """What goes before and after the elements along one dimension. For `a b c d`, with two on each side:

    reflect    c b | a b c d | c b          replicate  a a | a b c d | d d
    symmetric  b a | a b c d | d c          circular   c d | a b c d | a b
    """
    size = real.size(dimension)
    if mode == "circular":
        return real.narrow(dimension, size - before, before), real.narrow(dimension, 0, after)
    if mode == "replicate":
        first, last = real.narrow(dimension, 0, 1), real.narrow(dimension, size - 1, 1)
        shapes = (
            [*[-1] * (real.dim() + dimension), count, *[-1] * (-1 - dimension)] for count in (before, after)
        )
        return first.expand(next(shapes)), last.expand(next(shapes))
    skipped = 1 if mode == "reflect" else 0
    start, end = (
        real.narrow(dimension, skipped, before),
        real.narrow(dimension, size - skipped - after, after),
    )
    return start.flip(dimension), end.flip(dimension)


def padded(tensor: Tensor, margins: Sequence[tuple[int, int]], mode: str, channels_last: bool) -> Tensor:
    """A copy with a margin before and after each of the last few dimensions."""
    if tensor.dtype == torch.uint16:  # PyTorch cannot flip it.
        return padded(tensor.view(torch.int16), margins, mode, channels_last).view(torch.uint16)
    rank = len(margins)
    sides = [(axis - rank, *pair) for axis, pair in enumerate(margins) if not surely(pair[0] + pair[1] == 0)]
    if not is_plain(tensor) or not sides:
        for dimension, before, after in sides:
            first, last = _borders(tensor, dimension, before, after, mode)
            tensor = torch.cat([first, tensor, last], dimension)
        return tensor
    # One allocation serves. The real elements go in its middle, and then it is filled an axis at a time.
    sizes = [
        before + size + after for size, (before, after) in zip(tensor.shape[-rank:], margins, strict=True)
    ]
    shape, layout = (*tensor.shape[:-rank], *sizes), Layout.CHANNELS_LAST if channels_last else Layout.DEFAULT
    whole = tensor.new_empty_strided(shape, dense_strides(shape, layout, rank))

    def middle(remaining: Sequence[tuple[int, int, int]]) -> Tensor:
        part = whole
        for dimension, before, _ in remaining:
            part = part.narrow(dimension, before, tensor.size(dimension))
        return part

    middle(sides).copy_(tensor)
    for done, (dimension, before, after) in enumerate(sides):
        first, last = _borders(middle(sides[done:]), dimension, before, after, mode)
        # PyTorch refuses some copies within one tensor, so the borders are cloned.
        first, last = first.clone(), last.clone()
        middle(sides[done + 1 :]).narrow(dimension, 0, before).copy_(first)
        middle(sides[done + 1 :]).narrow(dimension, before + tensor.size(dimension), after).copy_(last)
    return whole
