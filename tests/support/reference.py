"""The oracle: every pooling function, written to be obviously right. It shares no code with flashpool.

Plain loops list the positions in each window; the elements at those positions are gathered and reduced.
Floats are computed in float64 and rounded once, and so are their gradients, which come from autograd.
The functions have flashpool's names and arguments. Results are always in the default layout.
"""

import math
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import torch


class Refused(Exception):
    """The geometry is one that flashpool must refuse."""


class Window(NamedTuple):
    """One window along one axis."""

    positions: list[int]  # of its real elements
    padded_count: int  # its taps on real elements or padding, but not those that ceil mode hangs past the end


def each_axis(value, rank):
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    return values * rank if len(values) == 1 else values


def padding_pair(padding, size, extent, stride):
    if padding == "valid":
        return 0, 0
    if padding in ("same", "same_lower"):
        total = max((math.ceil(size / stride) - 1) * stride + extent - size, 0)
        less, more = total // 2, total - total // 2
        return (less, more) if padding == "same" else (more, less)
    if isinstance(padding, (tuple, list)):
        return tuple(padding)
    if padding > extent // 2:
        raise Refused("plain padding is over half the dilated kernel")
    return padding, padding


def sliding_windows(size, kernel, stride, padding, dilation, ceil_mode):
    extent = (kernel - 1) * dilation + 1
    before, after = padding_pair(padding, size, extent, stride)
    last_that_fits = size + after - extent
    starts = list(range(-before, last_that_fits + 1, stride))
    if ceil_mode and padding not in ("same", "same_lower"):
        extra = -before + len(starts) * stride
        if extra < last_that_fits + stride and extra < size:
            starts.append(extra)
    windows = []
    for start in starts:
        taps = range(start, min(start + extent, size + after), dilation)
        windows.append(Window([position for position in taps if 0 <= position < size], len(taps)))
    if not windows or not all(window.positions for window in windows):
        raise Refused("there is no window, or one with no real element")
    return windows


def sliding_axes(input, rank, kernel_size, stride, padding, dilation, ceil_mode):
    settings = (each_axis(value, rank) for value in (kernel_size, stride or kernel_size, padding, dilation))
    return [sliding_windows(*axis, ceil_mode) for axis in zip(input.shape[-rank:], *settings, strict=True)]


def adaptive_axes(input, rank, output_size):
    axes = []
    for size, wanted in zip(input.shape[-rank:], each_axis(output_size, rank), strict=True):
        count = size if wanted is None else wanted
        spans = [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        axes.append([Window(list(span), len(span)) for span in spans])
    return axes


def fractional_windows(size, kernel, count, sample):
    """The starts are worked out in the sample's own dtype, as PyTorch does."""
    starts = []
    if count > 1:
        step = sample.new_tensor(size - kernel) / sample.new_tensor(count - 1)
        steps = (torch.arange(count - 1).to(sample.dtype) + sample) * step
        starts = (steps.long() - (sample * step).long()).clamp(0, size - kernel).tolist()
    return [Window(list(range(start, start + kernel)), kernel) for start in [*starts, size - kernel]]


def gather(input, axes):
    """Returns the elements `[..., window, tap]`, their indices in the plane, and which taps are real.

    Windows and taps are in row-major order. A short window is filled up with repeats of its own elements.
    """
    index, real = torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, 1, dtype=torch.bool)
    for size, windows in zip(input.shape[-len(axes) :], axes, strict=True):
        longest = max(len(window.positions) for window in windows)
        filled = torch.tensor([list(islice(cycle(window.positions), longest)) for window in windows])
        counts = torch.tensor([len(window.positions) for window in windows])
        present = torch.arange(longest) < counts[:, None]
        index = (index[:, None, :, None] * size + filled[None, :, None, :]).flatten(2).flatten(0, 1)
        real = (real[:, None, :, None] & present[None, :, None, :]).flatten(2).flatten(0, 1)
    wide = input.double() if input.is_floating_point() else input.long()
    return wide.flatten(-len(axes))[..., index], index, real


def arrange(flat, axes, dtype):
    return flat.unflatten(-1, [len(windows) for windows in axes]).to(dtype).contiguous()


def select(extreme, input, axes, return_indices):
    """The last NaN wins if there is one, and otherwise the first element that equals the extreme."""
    elements, index, real = gather(input, axes)
    tap = torch.arange(index.shape[-1])
    is_extreme = real & (elements == extreme(elements, -1, keepdim=True))
    first_extreme = torch.where(is_extreme, tap, len(tap)).amin(-1)
    last_nan = torch.where(real & elements.isnan(), tap, -1).amax(-1)
    winner = torch.where(last_nan >= 0, last_nan, first_extreme)[..., None]
    values = arrange(elements.gather(-1, winner)[..., 0], axes, input.dtype)
    indices = arrange(index.expand_as(elements).gather(-1, winner)[..., 0], axes, torch.int64)
    return (values, indices) if return_indices else values


def average(input, axes, count_include_pad=False, divisor_override=None):
    elements, _, real = gather(input, axes)
    total, divisor = torch.where(real, elements, 0).sum(-1), real.sum(-1)
    if count_include_pad:
        divisor = torch.tensor([1])
        for windows in axes:
            divisor = divisor.outer(torch.tensor([window.padded_count for window in windows])).flatten()
    if divisor_override is not None:
        divisor = divisor_override
    rounding = None if input.is_floating_point() else "trunc"
    return arrange(total.div(divisor, rounding_mode=rounding), axes, input.dtype)


def extreme_pool(
    extreme, rank, input, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False,
    return_indices=False,
):  # fmt: skip
    axes = sliding_axes(input, rank, kernel_size, stride, padding, dilation, ceil_mode)
    return select(extreme, input, axes, return_indices)


def avg_pool(
    rank, input, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True,
    divisor_override=None, *, dilation=1,
):  # fmt: skip
    axes = sliding_axes(input, rank, kernel_size, stride, padding, dilation, ceil_mode)
    return average(input, axes, count_include_pad, divisor_override)


def lp_pool(rank, input, norm_type, kernel_size, stride=None, ceil_mode=False, *, dilation=1):
    axes = sliding_axes(input, rank, kernel_size, stride, 0, dilation, ceil_mode)
    extreme = torch.amax if norm_type > 0 else torch.amin
    if math.isinf(norm_type):
        return select(extreme, input.abs(), axes, return_indices=False)
    elements, _, real = gather(input, axes)
    # Dividing by a power of two is exact, and keeps even float64 from overflowing.
    _, exponent = torch.frexp(extreme(elements.detach().abs(), -1).nan_to_num(1, 1))
    scale = torch.exp2(exponent.double() - 1)
    powers = torch.where(real, elements / scale[..., None], 1) ** norm_type
    # A partial window is inflated to the whole kernel's volume.
    total = torch.where(real, powers, 0).sum(-1) / real.sum(-1) * math.prod(each_axis(kernel_size, rank))
    # No gradient flows from a window whose sum is zero.
    root = torch.where(total == 0, total.detach(), total) ** (1 / norm_type)
    return arrange(root * scale, axes, input.dtype)


def adaptive_max_pool(rank, input, output_size, return_indices=False):
    return select(torch.amax, input, adaptive_axes(input, rank, output_size), return_indices)


def adaptive_avg_pool(rank, input, output_size):
    return average(input, adaptive_axes(input, rank, output_size))


def fractional_max_pool(
    rank, input, kernel_size, output_size=None, output_ratio=None, return_indices=False, _random_samples=None
):
    sizes, leading = input.shape[-rank:], input.shape[:-rank]
    if output_size is None:
        output_size = [int(n * ratio) for n, ratio in zip(sizes, each_axis(output_ratio, rank), strict=True)]
    if _random_samples is None:
        _random_samples = torch.rand(math.prod(leading), rank, dtype=input.dtype)
    # A plane's samples are ordered (width, height) in 2-D, but (depth, height, width) in 3-D.
    samples = _random_samples.reshape(-1, rank).flip(-1) if rank == 2 else _random_samples.reshape(-1, rank)
    settings = list(zip(sizes, each_axis(kernel_size, rank), each_axis(output_size, rank), strict=True))
    planes = []
    for plane, plane_samples in zip(input.reshape(-1, *sizes), samples, strict=True):
        axes = [fractional_windows(*axis, u) for axis, u in zip(settings, plane_samples, strict=True)]
        planes.append(select(torch.amax, plane, axes, return_indices=True))
    values, indices = (torch.stack(part).unflatten(0, leading) for part in zip(*planes, strict=True))
    return (values, indices) if return_indices else values


class Place(torch.autograd.Function):
    """At a repeated index the last value stays, yet every source gets the gradient."""

    @staticmethod
    def forward(ctx, values, indices, size):
        ctx.indices = indices
        order = torch.arange(indices.shape[-1]).expand_as(indices)
        source = indices.new_full((*indices.shape[:-1], size), -1).scatter_reduce(-1, indices, order, "amax")
        return values.gather(-1, source.clamp(min=0)).masked_fill(source < 0, 0)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.gather(-1, ctx.indices), None, None


def max_unpool(rank, input, indices, kernel_size, stride=None, padding=0, output_size=None, *, dilation=1):
    if output_size is None:
        settings = (
            each_axis(value, rank) for value in (kernel_size, stride or kernel_size, padding, dilation)
        )
        output_size = [
            (count - 1) * step + (kernel - 1) * gap + 1 - (2 * pad if isinstance(pad, int) else sum(pad))
            for count, kernel, step, pad, gap in zip(input.shape[-rank:], *settings, strict=True)
        ]
    sizes = list(output_size)[-rank:]
    return Place.apply(input.flatten(-rank), indices.flatten(-rank), math.prod(sizes)).unflatten(-1, sizes)


def by_rank(function, *leading, ranks=(1, 2, 3)):
    return [partial(function, *leading, rank) for rank in ranks]


max_pool1d, max_pool2d, max_pool3d = by_rank(extreme_pool, torch.amax)
min_pool1d, min_pool2d, min_pool3d = by_rank(extreme_pool, torch.amin)
avg_pool1d, avg_pool2d, avg_pool3d = by_rank(avg_pool)
lp_pool1d, lp_pool2d, lp_pool3d = by_rank(lp_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = by_rank(adaptive_max_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = by_rank(adaptive_avg_pool)
fractional_max_pool2d, fractional_max_pool3d = by_rank(fractional_max_pool, ranks=(2, 3))
max_unpool1d, max_unpool2d, max_unpool3d = by_rank(max_unpool)
