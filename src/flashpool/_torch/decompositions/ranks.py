"""Quantiles and modes in PyTorch's own operators: list each window's elements, and sort them.

They hold every window at once, so they need as much memory as unfolding does.
"""

from typing import Any

import torch
from torch import Tensor

from flashpool._core.reductions import Extreme, Mode, quantiles
from flashpool._torch.tensors import widest_float


def interpolated(quantile: Any, lower: Tensor, higher: Tensor, count: Tensor) -> Tensor:
    """A quantile from its `neighbours`' results, and the number of elements in each group."""
    wide = widest_float(lower.device)
    share = quantiles.ranks(
        count.to(wide).clamp(min=1), quantile.q, quantile.interpolation, torch.floor
    ).share
    between = quantiles.interpolate(lower.to(wide), higher.to(wide), share, torch.where)
    return between.masked_fill(count < max(quantile.min_count, 1), quantile.value_if_empty)  # type: ignore[no-any-return]


def winners(reduction: Any, taps: Tensor, counted: Tensor) -> Tensor:
    """Which of a window's taps, along the last dimension, is selected. It is any if none counts."""
    is_nan = counted & (taps != taps)
    numbers = taps.detach().masked_fill(is_nan | ~counted, 0)
    # What does not count becomes as large as anything in its window, and so is sorted last.
    ordered = torch.where(counted, numbers, numbers.max(-1, keepdim=True).values).sort(-1).values
    count = counted.long().sum(-1, keepdim=True).clamp(min=1)
    if isinstance(reduction, Mode):
        rank = _most_frequent(ordered, count)
    elif isinstance(reduction, Extreme):
        rank = count - 1 if reduction.largest else torch.zeros_like(count)
        is_nan = is_nan & (is_nan.long().cumsum(-1) == is_nan.long().sum(-1, keepdim=True))  # The last wins.
    else:
        wide = count.to(widest_float(taps.device))
        rank = quantiles.ranks(wide, reduction.q, reduction.interpolation, torch.floor).lower.long()
    is_chosen = counted & (numbers == ordered.gather(-1, rank)) & (taps == taps)
    # Of equal maxima, `argmax` gives the first.
    return (2 * is_nan.int() + is_chosen.int()).argmax(-1, keepdim=True)


def _most_frequent(ordered: Tensor, count: Tensor) -> Tensor:
    """The rank at which the first of the longest runs of equal elements starts."""
    changes = ordered != torch.cat([ordered[..., :1], ordered[..., :-1]], -1)
    runs = changes.long().cumsum(-1)
    counts = (torch.arange(ordered.shape[-1], device=ordered.device) < count).long()
    lengths = torch.zeros_like(runs).scatter_add(-1, runs, counts)
    return (runs < lengths.argmax(-1, keepdim=True)).long().sum(-1, keepdim=True)
