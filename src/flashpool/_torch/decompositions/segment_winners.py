"""The item that a reduction selects from each segment, in PyTorch's own operators."""

import math
from typing import Any

import torch
from torch import Tensor

from flashpool._core.reductions import Extreme, Mode, quantiles
from flashpool._torch.decompositions.segment_pairs import SegmentPairs, with_spare
from flashpool._torch.tensors import widest_float


def winners_of(reduction: Any, pairs: SegmentPairs, items: Tensor) -> Tensor:
    """The first item with the selected value, unless a NaN counts. For an empty segment, their number."""
    count, is_nan = items.shape[pairs.dim], items != items
    numbers = pairs.along(torch.arange(count, device=items.device))
    if isinstance(reduction, Extreme):
        worst = -math.inf if reduction.largest else math.inf
        candidates = items.masked_fill(is_nan, worst) if reduction.skip_nan else items
        selected = pairs.largest(candidates) if reduction.largest else pairs.smallest(candidates)
    else:
        selected = (_mode if isinstance(reduction, Mode) else _quantile)(reduction, pairs, items)
    winners = pairs.smallest(torch.where(items == pairs.of_groups(selected), numbers, count)).clamp(max=count)
    if not reduction.skip_nan and isinstance(reduction, Extreme):  # The last NaN wins, as in max pooling.
        last = pairs.largest(torch.where(is_nan, numbers, -1))
        winners = torch.where(last >= 0, last, winners)
    elif not reduction.skip_nan:
        first = pairs.smallest(torch.where(is_nan, numbers, count))
        winners = torch.where(first < count, first, winners)
    if not reduction.min_count:
        return winners
    return torch.where(
        pairs.count(~is_nan if reduction.skip_nan else None) < reduction.min_count, count, winners
    )


def _sorted(pairs: SegmentPairs, items: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The items by segment and then by value, with NaN last. Also their segments, and the number of each."""
    by_value = items.sort(dim=pairs.dim).indices
    segments, by_segment = (
        pairs.segments.expand_as(items).gather(pairs.dim, by_value).sort(dim=pairs.dim, stable=True)
    )
    order = by_value.gather(pairs.dim, by_segment)
    return items.gather(pairs.dim, order), segments, order


def _quantile(reduction: Any, pairs: SegmentPairs, items: Tensor) -> Tensor:
    lengths, count = pairs.count(), pairs.count(items == items).to(widest_float(items.device)).clamp(min=1)
    rank = quantiles.ranks(count, reduction.q, reduction.interpolation, torch.floor).lower.long()
    ordered = with_spare(_sorted(pairs, items)[0], pairs.dim)
    return ordered.gather(pairs.dim, lengths.cumsum(pairs.dim) - lengths + rank)


def _mode(_: Mode, pairs: SegmentPairs, items: Tensor) -> Tensor:
    (ordered, segments, order), dim = _sorted(pairs, items), pairs.dim
    runs = ((ordered != ordered.roll(1, dim)) | (segments != segments.roll(1, dim))).long().cumsum(dim)
    lengths = with_spare(torch.zeros_like(runs), dim).scatter_add(dim, runs, (ordered == ordered).long())
    frequency = torch.zeros_like(order).scatter(dim, order, lengths.gather(dim, runs))
    is_rarer = (frequency < pairs.of_groups(pairs.largest(frequency))) | (items != items)
    return pairs.smallest(items.masked_fill(is_rarer, math.inf if items.is_floating_point() else 2**63 - 1))
