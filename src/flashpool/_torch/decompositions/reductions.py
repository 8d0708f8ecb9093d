"""Each reduction over sliding windows in PyTorch's own operators, with or without a mask.

The fallback runs these, and a graph that is saved from `pool` holds them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from flashpool._core import reductions
from flashpool._core.dtypes import WIDE_RANGED, in_dtype
from flashpool._core.reductions import Reduction
from flashpool._torch.decompositions import geometry, medians, norms, pools
from flashpool._torch.decompositions.geometry import Window
from flashpool._torch.decompositions.numerics import halves, without_overflow
from flashpool._torch.decompositions.pairs import WindowPairs, reduce_pairs
from flashpool._torch.tensors import DTYPES, HALVES

Found: TypeAlias = tuple[Tensor, Tensor | None]
"""The values and, for a reduction that selects, perhaps their indices."""


class Task(NamedTuple):
    """The input that goes with it is (batch, channels, *spatial)."""

    window: Window
    reduction: Any
    valid: Tensor | None = None  # in the shape of the input
    with_indices: bool = False


def _empty(task: Task, dtype: torch.dtype) -> float:
    return in_dtype(task.reduction.value_if_empty, DTYPES[dtype])


def _is_fixed(window: Window) -> bool:
    """PyTorch's pooling operators would fix a kernel that follows the input's size in a graph."""
    return all(type(number) is int for number in (*window.kernel, *window.stride))


def _taps(tensor: Tensor, window: Window, axis: int) -> Tensor:
    """One axis's windows in its place, and their taps along a new last dimension. Padding is zero."""
    rank = len(window.kernel)
    sizes = geometry.sizes_of(tensor, rank)
    margins = geometry.margins(window, sizes)[2 * (rank - 1 - axis) :][:2]
    tensor = functional.pad(tensor, [0, 0] * (rank - 1 - axis) + margins)
    positions = geometry.sliding_positions(window, axis, sizes[axis], tensor.device) + window.before[axis]
    return geometry.expose(tensor, axis - rank, positions)


def _sums(tensor: Tensor, window: Window) -> Tensor:
    rank, is_usual = len(window.kernel), _is_fixed(window) and not geometry.is_dilated(window)
    # ONNX has no divisor.
    if is_usual and tensor.is_floating_point() and not torch.onnx.is_in_onnx_export():
        tensor = functional.pad(tensor, geometry.margins(window, geometry.sizes_of(tensor, rank)))
        if rank == 1:
            steps = [1, *window.kernel], [1, *window.stride]
            return functional.avg_pool2d(tensor.unsqueeze(2), *steps, divisor_override=1).squeeze(2)
        average = functional.avg_pool2d if rank == 2 else functional.avg_pool3d
        return average(tensor, window.kernel, window.stride, divisor_override=1)
    for axis in range(rank):
        tensor = pools.sum_taps(_taps(tensor, window, axis))
    return tensor


def _ones(input: Tensor, task: Task) -> Tensor:
    """1 for each element that counts."""
    if task.valid is not None:
        return task.valid.to(input.dtype)
    return input.new_ones([1, 1, *geometry.sizes_of(input, len(task.window.kernel))])


def _zeroed(input: Tensor, task: Task) -> Tensor:
    return input if task.valid is None else input.masked_fill(~task.valid, 0)


def _sum(input: Tensor, task: Task) -> Found:
    return _sums(_zeroed(input, task), task.window), None


def _mean(input: Tensor, task: Task) -> Found:
    if input.dtype == torch.int64 and task.reduction.result_dtype is not None:
        high, low = halves(_zeroed(input, task), torch.float64)
        total = _sums(high, task.window) + _sums(low, task.window)
        return total / _sums(_ones(low, task), task.window).clamp(min=1), None
    if task.valid is None and _is_fixed(task.window):
        return pools.mean(input, task.window, task.reduction.count_padding, task.reduction.divisor), None
    return _sums(_zeroed(input, task), task.window) / _sums(_ones(input, task), task.window).clamp(
        min=1
    ), None


def _norm(input: Tensor, task: Task) -> Found:
    power = task.reduction.power
    # So low a power of any float32 fits in float64.
    if 0 < power <= 1 or (input.dtype != torch.float64 and abs(power) <= 6):
        return pools.norm(input.double(), task.window, power), None
    return norms.scaled_norm(
        input.double(), task.window, input.new_full((), power, dtype=torch.float64)
    ), None


def _variance(input: Tensor, task: Task) -> Found:
    """Merges counts, means and sums of squared distances an axis at a time, as Chan and others showed."""
    input = _zeroed(input, task)
    bases, means = halves(input, torch.float64) if input.dtype == torch.int64 else (None, input.double())
    counts, scatters = _ones(means, task), torch.zeros_like(means)
    for axis in range(len(task.window.kernel)):
        weights, parts = _taps(counts, task.window, axis), _taps(means, task.window, axis)
        counts = weights.sum(-1)
        if bases is not None:  # The means of int64 are measured from these, which are exact.
            highs = _taps(bases, task.window, axis)
            bases = highs.masked_fill(weights == 0, -torch.inf).amax(-1).masked_fill(counts == 0, 0)
            parts = highs - bases.unsqueeze(-1) + parts
        # Measuring from one of the elements makes equal elements give exactly 0.
        pivots = parts.detach().masked_fill(weights == 0, -torch.inf).amax(-1).masked_fill(counts == 0, 0)
        distances = parts - pivots.unsqueeze(-1)
        shifts = (weights * distances).sum(-1) / counts.clamp(min=1)
        squares = (distances - shifts.unsqueeze(-1)).masked_fill(weights == 0, 0).square()
        means, scatters = pivots + shifts, (_taps(scatters, task.window, axis) + weights * squares).sum(-1)
    freedom = counts - task.reduction.correction
    spread = scatters / freedom.masked_fill(freedom <= 0, 1)
    if task.reduction.is_root:  # No gradient flows where the deviation is 0.
        spread = spread.masked_fill(spread == 0, 1).sqrt().masked_fill(spread == 0, 0)
    return spread.masked_fill(freedom <= 0, _empty(task, spread.dtype)), None


def _select(input: Tensor, task: Task, smallest: bool) -> Found:
    if _is_fixed(task.window):
        return pools.extreme(input, task.window, smallest, task.with_indices)
    sizes = geometry.sizes_of(input, len(task.window.kernel))
    positions = geometry.real_positions(task.window, sizes, input.device)
    return pools.select(input, positions, smallest, task.with_indices)


def _extreme(input: Tensor, task: Task) -> Found:
    smallest = not task.reduction.largest
    if task.valid is None:
        return _select(input, task, smallest)
    input = input.to(torch.uint8) if input.dtype == torch.bool else input
    limits = (-torch.inf, torch.inf) if input.is_floating_point() else _integer_limits(input.dtype)
    worst = limits[smallest]
    values, indices = _select(input.masked_fill(~task.valid, worst), task, smallest)
    if indices is None:
        return values, None
    # A masked element may have tied with the valid ones, of which the first is then due.
    first_valid = _select(task.valid.float(), task, False)[1]
    assert first_valid is not None
    return values, torch.where(values == worst, first_valid, indices)


def _integer_limits(dtype: torch.dtype) -> tuple[int, int]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def _pairwise(input: Tensor, task: Task) -> Found:
    return reduce_pairs(task.reduction, WindowPairs(input, task.window), input, task.valid), None


COMPOSITIONS: dict[type[Reduction], Callable[[Tensor, Task], Found]] = {
    reductions.Max: _extreme,
    reductions.Min: _extreme,
    reductions.Median: lambda input, task: medians.median(input, task.window, task.valid, task.with_indices),
    reductions.Sum: _sum,
    reductions.Mean: _mean,
    reductions.Norm: _norm,
    reductions.Variance: _variance,
    reductions.Deviation: _variance,
}


def _working_dtype(reduction: Reduction, dtype: torch.dtype) -> torch.dtype:
    if reduction.selects:
        return torch.int32 if dtype == torch.uint16 else dtype
    if reduction.result_dtype is not None and not dtype.is_floating_point:
        return (
            torch.float64
            if reduction.result_dtype.is_floating_point and dtype != torch.int64
            else torch.int64
        )
    return torch.float32 if dtype in HALVES else dtype


def compose(input: Tensor, task: Task) -> Found:
    """The values may be in a wider dtype than the result's. A window with nothing left has the index -1."""
    reduction, valid = task.reduction, task.valid
    if reduction.skip_nan:
        valid = input == input if valid is None else valid & (input == input)
    wide = input.to(_working_dtype(reduction, input.dtype))
    composition, task = COMPOSITIONS.get(type(reduction), _pairwise), task._replace(valid=valid)
    if reduction.selects or DTYPES[input.dtype] not in WIDE_RANGED:
        values, indices = composition(wide, task)
    else:
        values, indices = without_overflow(reduction, wide, lambda it: composition(it, task)[0]), None
    if valid is None or reduction.neutral is not None:
        return values, indices
    nothing = _sums(valid.float(), task.window) == 0
    values = values.masked_fill(nothing, _empty(task, values.dtype))
    return values, None if indices is None else indices.masked_fill(nothing, -1)
