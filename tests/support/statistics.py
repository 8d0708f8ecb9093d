"""`pool` by its definition: every window's elements are listed, and reduced one window at a time."""

import itertools
import math

import numpy as np
import torch

NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap", "symmetric": "symmetric"}
NEUTRAL = {"sum": 0, "prod": 1, "logsumexp": -math.inf}


def axis_windows(size, kernel, stride, padding, dilation, ceil_mode, mode):
    """The positions that each window holds, after padding has been left out or traced to its source."""
    kernel = size if kernel is None else kernel
    stride, extent = stride or kernel, (kernel - 1) * dilation + 1
    if isinstance(padding, str):
        total = 0 if padding == "valid" else max((math.ceil(size / stride) - 1) * stride + extent - size, 0)
        before = total // 2 if padding == "same" else total - total // 2
        padding, ceil_mode = (before, total - before), ceil_mode and padding == "valid"
    before, after = (padding, padding) if isinstance(padding, int) else padding
    source = np.pad(
        np.arange(size), (before, after), **({"mode": NUMPY_MODES[mode]} if mode else {"constant_values": -1})
    )
    starts = list(range(0, len(source) - extent + 1, stride))
    following = len(starts) * stride
    if ceil_mode and (len(source) - extent) % stride and following < before + size:
        starts.append(following)
    return [[int(at) for at in source[start : start + extent : dilation] if at >= 0] for start in starts]


def _reduce(reduce, elements, empty, correction):
    if reduce in NEUTRAL:
        return getattr(elements, reduce)(0)
    if len(elements) <= correction:
        return elements.sum() * 0 + empty if elements.isfinite().all() else elements.new_tensor(empty)
    if reduce == "mean":
        return elements.mean()
    if reduce in ("var", "std"):
        variance = elements.var(correction=correction)
        return variance if reduce == "var" or variance == 0 else variance.sqrt()
    if elements.isnan().any():
        return elements[elements.isnan()][0 if reduce == "median" else -1]
    place = {"max": -1, "min": 0, "median": (len(elements) - 1) // 2}[reduce]
    return elements[elements == elements.sort().values[place]][0]


def pool(
    input, reduce, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False,
    *, padding_mode=None, mask=None, skip_nan=False, empty=math.nan, correction=0,
):  # fmt: skip
    """Differentiable, and in float64 or complex128 whatever the input's dtype."""
    rank = len(kernel_size)
    each = [
        value if isinstance(value, (tuple, list)) else [value] * rank
        for value in (kernel_size, stride, padding, dilation)
    ]
    axes = [
        axis_windows(*along, ceil_mode, padding_mode)
        for along in zip(input.shape[-rank:], *each, strict=True)
    ]
    valid = torch.ones(input.shape, dtype=torch.bool) if mask is None else mask.expand(input.shape)
    wide = input.to(torch.complex128 if input.is_complex() else torch.float64)
    valid = valid & ~wide.isnan() if skip_nan else valid
    numbers = np.arange(math.prod(input.shape[-rank:])).reshape(input.shape[-rank:])
    windows = [torch.from_numpy(numbers[np.ix_(*window)].flatten()) for window in itertools.product(*axes)]
    results = [
        _reduce(reduce, plane[window[counted[window]]], empty, correction)
        for plane, counted in zip(
            wide.reshape(-1, numbers.size), valid.reshape(-1, numbers.size), strict=True
        )
        for window in windows
    ]
    return torch.stack(results).view(*input.shape[:-rank], *map(len, axes))
