"""`pool` by its definition: every window's elements are listed, and reduced one window at a time."""

import itertools
import math

import numpy as np
import torch

NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap", "symmetric": "symmetric"}
NEUTRAL = {"sum": 0, "prod": 1, "logsumexp": -math.inf}
FILLED = -2


def required(reduce):
    """The arguments without which a reduction cannot be called."""
    return {"q": 0.3} if reduce == "quantile" else {}


def axis_windows(size, kernel, stride, padding, dilation, ceil_mode, mode):
    """The positions that each window holds, after padding has been left out or traced to its source."""
    kernel = size if kernel is None else kernel
    stride, extent = stride or kernel, (kernel - 1) * dilation + 1
    if isinstance(padding, str):
        total = 0 if padding == "valid" else max((math.ceil(size / stride) - 1) * stride + extent - size, 0)
        before = total // 2 if padding == "same" else total - total // 2
        padding, ceil_mode = (before, total - before), ceil_mode and padding == "valid"
    before, after = (padding, padding) if isinstance(padding, int) else padding
    outside = (
        {"mode": NUMPY_MODES[mode]} if mode in NUMPY_MODES else {"constant_values": FILLED if mode else -1}
    )
    source = np.pad(np.arange(size), (before, after), **outside)
    starts = list(range(0, len(source) - extent + 1, stride))
    following = len(starts) * stride
    if ceil_mode and (len(source) - extent) % stride and following < before + size:
        starts.append(following)
    return [[int(at) for at in source[start : start + extent : dilation] if at != -1] for start in starts]


def _first(elements, value):
    return elements[elements == value][0]


def _reduce(reduce, elements, empty, correction, q):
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
        return elements[elements.isnan()][-1 if reduce in ("max", "min") else 0]
    ordered = elements.detach().sort().values
    if reduce == "mode":
        values, counts = np.unique(ordered, return_counts=True)
        return _first(elements, values[counts.argmax()])
    if reduce == "quantile":
        position = q * (len(elements) - 1)
        lower, higher = (_first(elements, ordered[whole(position)]) for whole in (math.floor, math.ceil))
        return lower if lower == higher else lower * (1 - position % 1) + higher * (position % 1)
    return _first(elements, ordered[{"max": -1, "min": 0, "median": (len(elements) - 1) // 2}[reduce]])


def pool(
    input, reduce, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False,
    *, padding_mode=None, mask=None, skip_nan=False, empty=math.nan, correction=0, q=None,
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
    # Two zeros that count follow each axis, of which `FILLED` names the first.
    wide, valid = (
        torch.nn.functional.pad(each, [0, 2] * rank, value=fill) for each, fill in ((wide, 0), (valid, True))
    )
    numbers = np.arange(math.prod(wide.shape[-rank:])).reshape(wide.shape[-rank:])
    windows = [torch.from_numpy(numbers[np.ix_(*window)].flatten()) for window in itertools.product(*axes)]
    results = [
        _reduce(reduce, plane[window[counted[window]]], empty, correction, q)
        for plane, counted in zip(
            wide.reshape(-1, numbers.size), valid.reshape(-1, numbers.size), strict=True
        )
        for window in windows
    ]
    return torch.stack(results).view(*input.shape[:-rank], *map(len, axes))
