"""Each reduction over sliding windows in PyTorch's own operators, with or without a mask.

The fallback runs these, and a graph that is saved from `pool` holds them.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from flashpool._backends.aten import geometry, medians, norms, pools
from flashpool._backends.aten.geometry import Window
from flashpool._backends.aten.numerics import halves, without_overflow
from flashpool._core.pooling import Pooling
from flashpool._core.problem import Problem
from flashpool._core.reductions import HALVES, WIDE_RANGED, Reduction, in_dtype

Found: TypeAlias = tuple[Tensor, Tensor | None]
"""The values and, for a reduction that selects, perhaps their indices."""


class Task(NamedTuple):
    """The input that goes with it is (batch, channels, *spatial)."""

    window: Window
    options: Problem | Pooling  # for `power`, `correction` and the like
    valid: Tensor | None = None  # in the shape of the input
    with_indices: bool = False


def _empty(task: Task, dtype: torch.dtype) -> float:
    return in_dtype(torch.nan if task.options.empty is None else task.options.empty, dtype)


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
    if input.dtype == torch.int64 and task.options.result_dtype is not None:
        high, low = halves(_zeroed(input, task), torch.float64)
        total = _sums(high, task.window) + _sums(low, task.window)
        return total / _sums(_ones(low, task), task.window).clamp(min=1), None
    if task.valid is None and _is_fixed(task.window):
        return pools.mean(input, task.window, task.options.count_padding, task.options.divisor), None
    return _sums(_zeroed(input, task), task.window) / _sums(_ones(input, task), task.window).clamp(
        min=1
    ), None


def _norm(input: Tensor, task: Task) -> Found:
    power = task.options.power
    # So low a power of any float32 fits in float64.
    if 0 < power <= 1 or (input.dtype != torch.float64 and abs(power) <= 6):
        return pools.norm(input.double(), task.window, power), None
    return norms.scaled_norm(
        input.double(), task.window, input.new_full((), power, dtype=torch.float64)
    ), None


def _variance(root: bool, input: Tensor, task: Task) -> Found:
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
    freedom = counts - task.options.correction
    spread = scatters / freedom.masked_fill(freedom <= 0, 1)
    if root:  # No gradient flows where the deviation is 0.
        spread = spread.masked_fill(spread == 0, 1).sqrt().masked_fill(spread == 0, 0)
    return spread.masked_fill(freedom <= 0, _empty(task, spread.dtype)), None


def _select(input: Tensor, task: Task, smallest: bool) -> Found:
    if _is_fixed(task.window):
        return pools.extreme(input, task.window, smallest, task.with_indices)
    sizes = geometry.sizes_of(input, len(task.window.kernel))
    positions = geometry.real_positions(task.window, sizes, input.device)
    return pools.select(input, positions, smallest, task.with_indices)


def _extreme(smallest: bool, input: Tensor, task: Task) -> Found:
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


COMPOSITIONS: dict[Reduction, Callable[[Tensor, Task], Found]] = {
    Reduction.MAX: partial(_extreme, False),
    Reduction.MIN: partial(_extreme, True),
    Reduction.MEDIAN: lambda input, task: medians.median(input, task.window, task.valid, task.with_indices),
    Reduction.SUM: _sum,
    Reduction.MEAN: _mean,
    Reduction.NORM: _norm,
    Reduction.VAR: partial(_variance, False),
    Reduction.STD: partial(_variance, True),
}


def _working_dtype(options: Problem | Pooling, dtype: torch.dtype) -> torch.dtype:
    if options.reduction.selects:
        return torch.int32 if dtype == torch.uint16 else dtype
    if options.result_dtype is not None and not dtype.is_floating_point:
        return (
            torch.float64 if options.result_dtype.is_floating_point and dtype != torch.int64 else torch.int64
        )
    return torch.float32 if dtype in HALVES else dtype


def compose(input: Tensor, task: Task) -> Found:
    """The values may be in a wider dtype than the result's. A window with nothing left has the index -1."""
    options, valid = task.options, task.valid
    if options.skip_nan:
        valid = input == input if valid is None else valid & (input == input)
    wide = input.to(_working_dtype(options, input.dtype))
    composition, task = COMPOSITIONS[options.reduction], task._replace(valid=valid)
    if options.reduction.selects or input.dtype not in WIDE_RANGED:
        values, indices = composition(wide, task)
    else:
        values, indices = without_overflow(options.reduction, wide, lambda it: composition(it, task)[0]), None
    if valid is None or options.reduction.of_nothing == 0:
        return values, indices
    nothing = _sums(valid.float(), task.window) == 0
    values = values.masked_fill(nothing, _empty(task, values.dtype))
    return values, None if indices is None else indices.masked_fill(nothing, -1)


def record(pooling: Pooling, input: Tensor, valid: Tensor | None) -> Tensor:
    """A call of `pool`, which may have any number of dimensions before its planes."""
    kernel, stride, padding, dilation = map(
        list, (pooling.kernel, pooling.stride, pooling.padding, pooling.dilation)
    )
    window = Window(kernel, stride, padding[::2], padding[1::2], dilation, "", pooling.ceil_mode)
    shape = [-1, 1, *geometry.sizes_of(input, pooling.rank)]
    valid = None if valid is None else valid.expand_as(input).reshape(shape)
    values = compose(input.reshape(shape), Task(window, pooling, valid))[0]
    values = values.reshape(*input.shape[: -pooling.rank], *values.shape[2:])
    return values.to(pooling.result_dtype or input.dtype)
