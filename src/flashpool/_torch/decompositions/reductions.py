"""Each reduction over sliding windows in PyTorch's own operators, with or without a mask.

The fallback runs these, and a graph that is saved from `pool` holds them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from flashpool._core import reductions
from flashpool._core.dtypes import WIDE_RANGED, DType, holds, in_dtype
from flashpool._core.reductions import Reduction
from flashpool._core.reductions.reading import lacks_empty
from flashpool._core.windows.taps import vectors_of
from flashpool._torch.decompositions import geometry, norms, pools, ranks
from flashpool._torch.decompositions.geometry import Window
from flashpool._torch.decompositions.numerics import halves, without_overflow
from flashpool._torch.decompositions.pairs import WindowPairs, reduce_pairs
from flashpool._torch.tensors import DTYPES, HALVES, widest_float

Found: TypeAlias = tuple[Tensor, Tensor | None]
"""The values and, for a reduction that selects, perhaps their indices."""


class Task(NamedTuple):
    """The input that goes with it is (batch, channels, *spatial)."""

    window: Window
    reduction: Any
    valid: Tensor | None = None  # in the shape of the input
    with_indices: bool = False
    footprint: Tensor | None = None  # these two are as in `Windows`
    weights: Tensor | None = None

    def pairs(self, input: Tensor) -> WindowPairs:
        return WindowPairs(input, self.window, self.footprint)

    def vectors(self, like: Tensor) -> list[Any]:
        """The weights along each axis, or None for each."""
        if self.weights is None:
            return [None] * len(self.window.kernel)
        return vectors_of(self.weights.to(like), self.window.kernel)

    def weight_of_each_tap(self, like: Tensor) -> Tensor:
        total = like.new_ones([])
        for vector in self.vectors(like) if self.weights is not None else ():
            total = total.unsqueeze(-1) * vector
        return total.flatten()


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


def _sums(tensor: Tensor, task: Task) -> Tensor:
    if task.footprint is not None:
        pairs = task.pairs(tensor)
        return pools.sum_taps(pairs.of_elements(tensor, 0) * task.weight_of_each_tap(tensor))
    window = task.window
    if task.weights is not None:
        for axis, vector in enumerate(task.vectors(tensor)):
            tensor = (_taps(tensor, window, axis) * vector).sum(-1)
        return tensor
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


def _ones(input: Tensor, task: Task, dtype: torch.dtype | None = None) -> Tensor:
    """1 for each element that counts."""
    if task.valid is not None:
        return task.valid.to(dtype or input.dtype)
    return input.new_ones([1, 1, *geometry.sizes_of(input, len(task.window.kernel))], dtype=dtype)


def _zeroed(input: Tensor, task: Task) -> Tensor:
    return input if task.valid is None else input.masked_fill(~task.valid, 0)


def _sum(input: Tensor, task: Task) -> Found:
    return _sums(_zeroed(input, task), task), None


def _mean(input: Tensor, task: Task) -> Found:
    if input.dtype == torch.int64 and task.reduction.result_dtype is not None:
        high, input = halves(_zeroed(input, task), torch.float64)
        total = _sums(high, task) + _sums(input, task)
    elif task.valid is None and task.footprint is None and task.weights is None and _is_fixed(task.window):
        return pools.mean(input, task.window, task.reduction.count_padding, task.reduction.divisor), None
    else:
        total = _sums(_zeroed(input, task), task)
    count = _sums(_ones(input, task), task)
    return (total / count.masked_fill(count == 0, 1)).masked_fill(count == 0, _empty(task, total.dtype)), None


def _norm(input: Tensor, task: Task) -> Found:
    power = task.reduction.power
    # So low a power of any float32 fits in float64.
    if 0 < power <= 1 or (input.dtype != torch.float64 and abs(power) <= 6):
        return pools.norm(input.double(), task.window, power), None
    return norms.scaled_norm(
        input.double(), task.window, input.new_full((), power, dtype=torch.float64)
    ), None


def _stages(input: Tensor, task: Task) -> list[tuple[Callable[[Tensor], Tensor], Tensor | None]]:
    """For each axis, or for a whole footprint, a function that lists a tensor's taps, and their weights."""
    if task.footprint is not None:
        return [(partial(task.pairs(input).of_elements, padding=0), task.weight_of_each_tap(input))]
    return [
        (partial(_taps, window=task.window, axis=axis), each) for axis, each in enumerate(task.vectors(input))
    ]


def _variance(input: Tensor, task: Task) -> Found:
    """Windows share their stages, through which one that gives `empty` would pass a NaN to the gradient.

    So the stages see finite numbers only, and a last term gives NaN to the other windows that hold any else.
    """
    reduction = task.reduction
    if not (input.is_floating_point() and (reduction.min_count or reduction.correction)):
        return _spread(input, task), None
    input, elements = _zeroed(input, task), _elements(input, task)
    spread = _spread(torch.where(input.abs() < torch.inf, input, 0), task)
    zero_or_nan = _sums(input - input.detach(), task._replace(weights=None))
    weight = elements if task.weights is None else _sums(_ones(input, task), task)
    is_empty = (elements < reduction.min_count) | (weight <= reduction.correction)
    return torch.where(
        is_empty, spread, spread + zero_or_nan * zero_or_nan.detach().masked_fill(is_empty, 0)
    ), None


def _spread(input: Tensor, task: Task) -> Tensor:
    """Merges counts, means and sums of squared distances an axis at a time, as Chan and others showed."""
    input = _zeroed(input, task)
    bases, means = halves(input, torch.float64) if input.dtype == torch.int64 else (None, input.double())
    counts, scatters = _ones(means, task), torch.zeros_like(means)
    for taps_of, factors in _stages(means, task):
        weights, parts = taps_of(counts) if factors is None else taps_of(counts) * factors, taps_of(means)
        counts = weights.sum(-1)
        if bases is not None:  # The means of int64 are measured from these, which are exact.
            highs = taps_of(bases)
            bases = highs.masked_fill(weights == 0, -torch.inf).amax(-1).masked_fill(counts == 0, 0)
            parts = highs - bases.unsqueeze(-1) + parts
        # Measuring from one of the elements makes equal elements give exactly 0.
        pivots = parts.detach().masked_fill(weights == 0, -torch.inf).amax(-1).masked_fill(counts == 0, 0)
        distances = parts - pivots.unsqueeze(-1)
        shifts = (weights * distances).sum(-1) / counts.masked_fill(counts == 0, 1)
        squares = (distances - shifts.unsqueeze(-1)).masked_fill(weights == 0, 0).square()
        inner = taps_of(scatters) if factors is None else taps_of(scatters) * factors
        means, scatters = pivots + shifts, (inner + weights * squares).sum(-1)
    freedom = counts - task.reduction.correction
    spread = scatters / freedom.masked_fill(freedom <= 0, 1)
    if task.reduction.is_root:  # No gradient flows where the deviation is 0.
        spread = spread.masked_fill(spread == 0, 1).sqrt().masked_fill(spread == 0, 0)
    return torch.masked_fill(spread, freedom <= 0, _empty(task, spread.dtype))


def _select(input: Tensor, task: Task, smallest: bool) -> Found:
    if _is_fixed(task.window):
        return pools.extreme(input, task.window, smallest, task.with_indices)
    sizes = geometry.sizes_of(input, len(task.window.kernel))
    positions = geometry.real_positions(task.window, sizes, input.device)
    return pools.select(input, positions, smallest, task.with_indices)


def _extreme(input: Tensor, task: Task) -> Found:
    smallest = not task.reduction.largest
    if task.footprint is not None:
        return _ranked(input, task)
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


def _ranked(input: Tensor, task: Task) -> Found:
    # ONNX sorts neither bool nor the narrow integers.
    input = input if input.is_floating_point() else input.long()
    pairs = task.pairs(input)
    taps = pairs.of_elements(input, 0)
    counted = (
        pairs.real.expand_as(taps) if task.valid is None else pairs.of_elements(task.valid.int(), 0) != 0
    )
    winners = ranks.winners(task.reduction, taps, counted)
    indices = pairs.indices.expand_as(taps).gather(-1, winners).squeeze(-1) if task.with_indices else None
    return taps.gather(-1, winners).squeeze(-1), indices


def _integer_limits(dtype: torch.dtype) -> tuple[int, int]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def _pairwise(input: Tensor, task: Task) -> Found:
    least = task.reduction.min_count
    too_few = _elements(input, task) < least if least else None
    return reduce_pairs(task.reduction, task.pairs(input), input, task.valid, too_few), None


COMPOSITIONS: dict[type[Reduction], Callable[[Tensor, Task], Found]] = {
    reductions.Max: _extreme,
    reductions.Min: _extreme,
    reductions.Median: _ranked,
    reductions.Quantile: _ranked,
    reductions.Mode: _ranked,
    reductions.Sum: _sum,
    reductions.Mean: _mean,
    reductions.Norm: _norm,
    reductions.Variance: _variance,
    reductions.Deviation: _variance,
}


def _working_dtype(reduction: Reduction, dtype: torch.dtype) -> torch.dtype:
    if reduction.selects:
        return {torch.uint16: torch.int32, torch.uint32: torch.int64}.get(dtype, dtype)
    if reduction.result_dtype is not None and not dtype.is_floating_point:
        keeps_bits = dtype == torch.int64 and not isinstance(reduction, reductions.Sum)
        return torch.float64 if reduction.result_dtype.is_floating_point and not keeps_bits else torch.int64
    return torch.float32 if dtype in HALVES else dtype


def _elements(input: Tensor, task: Task) -> Tensor:
    """How many count in each window."""
    return _sums(_ones(input, task, widest_float(input.device)), task._replace(weights=None))


def _of_uint64(input: Tensor, task: Task) -> Found:
    """PyTorch has no arithmetic for it. With the top bit flipped, int64 has the same order and distances."""
    reduction, bits, top = task.reduction, input.view(torch.int64), torch.iinfo(torch.int64).min
    if reduction.selects:
        shifted = replace(reduction, empty=0.0)
        values, indices = compose(bits ^ top, task._replace(reduction=shifted))
        values = values ^ top
    elif reduction.result_dtype is None:  # A sum or a product wraps around alike in both.
        values, indices = compose(bits, task._replace(reduction=replace(reduction, empty=0.0)))
    else:
        return compose(bits ^ top if isinstance(reduction, reductions.Variance) else input.double(), task)
    if holds(DType.uint64, reduction.value_if_empty):
        empty = (int(_empty(task, torch.uint64)) - top) % 2**64 + top
        values = values.masked_fill(_elements(input, task) < max(reduction.min_count, 1), empty)
    return values.view(torch.uint64), indices


def compose(input: Tensor, task: Task) -> Found:
    """The values may be in a wider dtype than the result's. A window with nothing left has the index -1."""
    reduction, valid = task.reduction, task.valid
    if reduction.skip_nan:
        valid = input == input if valid is None else valid & (input == input)
    task = task._replace(valid=valid)
    if reduction.interpolates:
        lower, higher = [compose(input, task._replace(reduction=each))[0] for each in reduction.neighbours]
        return ranks.interpolated(reduction, lower, higher, _elements(input, task)), None
    if input.dtype == torch.uint64:
        return _of_uint64(input, task)
    wide, composition = (
        input.to(_working_dtype(reduction, input.dtype)),
        COMPOSITIONS.get(type(reduction), _pairwise),
    )
    if reduction.selects or DTYPES[input.dtype] not in WIDE_RANGED:
        values, indices = composition(wide, task)
    else:
        values, indices = without_overflow(reduction, wide, lambda it: composition(it, task)[0]), None
    may_be_empty = reduction.neutral is None and (valid is not None or task.footprint is not None)
    if not (may_be_empty or reduction.min_count):
        return values, indices
    nothing = _elements(input, task) < max(reduction.min_count, 1)
    if not lacks_empty(reduction, DTYPES[input.dtype]):  # Otherwise no window is empty.
        values = values.masked_fill(nothing, _empty(task, values.dtype))
    return values, None if indices is None else indices.masked_fill(nothing, -1)
