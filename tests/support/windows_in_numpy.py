"""`pool` with all its arguments by its definition, in NumPy: each window is listed and reduced by itself."""

import itertools
import math

import numpy as np

MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap", "symmetric": "symmetric"}
NEUTRAL = {"sum": 0, "prod": 1, "logsumexp": -math.inf}
FILLED, ABSENT = -1, -2


def _windows_along(size, kernel, stride, padding, dilation, ceil_mode, mode):
    """For each window, the element at each tap."""
    extent = (kernel - 1) * dilation + 1
    if isinstance(padding, str):
        total = 0 if padding == "valid" else max((math.ceil(size / stride) - 1) * stride + extent - size, 0)
        before = total // 2 if padding == "same" else total - total // 2
        padding, ceil_mode = (before, total - before), ceil_mode and padding == "valid"
    before, after = (padding, padding) if isinstance(padding, int) else padding
    if mode in MODES:
        # NumPy's padding beyond one period has changed between versions, so only the first is its own.
        elements, most = np.arange(size), max(before, after)
        period = np.pad(
            elements, (0, {"reflect": max(size - 2, 0), "symmetric": size}.get(mode, 0)), MODES[mode]
        )
        positions = np.arange(-before, size + after)
        source = (
            np.pad(elements, most, "edge")[positions + most]
            if mode == "replicate"
            else period[positions % len(period)]
        )
    else:
        source = np.pad(np.arange(size), (before, after), constant_values=FILLED if mode else ABSENT)
    starts = list(range(0, len(source) - extent + 1, stride))
    if ceil_mode and (len(source) - extent) % stride and len(starts) * stride < before + size:
        starts.append(len(starts) * stride)
    source = np.concatenate([source, np.full(stride, ABSENT)])
    return [source[start : start + extent : dilation] for start in starts]


def reduce_one(reduce, elements, weights, q, interpolation, correction, empty):
    if reduce in ("max", "min", "median", "quantile", "mode"):
        if (elements != elements).any():
            return math.nan
        if reduce == "mode":
            values, counts = np.unique(elements, return_counts=True)
            return values[counts.argmax()]
        if reduce in ("max", "min"):
            return getattr(elements, reduce)()
        method = interpolation or ("lower" if reduce == "median" else "linear")
        wide = elements.astype(float) if method in ("linear", "midpoint") else elements
        return np.quantile(wide, 0.5 if q is None else q, method=method)
    if reduce in ("sum", "prod") and elements.dtype.kind != "f" and weights is None:
        return getattr(elements, reduce)(dtype=np.uint64 if elements.dtype == np.uint64 else np.int64)
    elements, weights = elements.astype(np.longdouble), np.ones(len(elements)) if weights is None else weights
    if reduce in NEUTRAL:
        return {"sum": (elements * weights).sum(), "prod": elements.prod()}.get(
            reduce, np.log(np.exp(elements).sum())
        )
    if weights.sum() <= correction:
        return empty
    if reduce == "mean":
        return (elements * weights).sum() / weights.sum()
    distances = elements - elements[0]  # So equal elements have no spread, however their mean would round.
    distances -= (distances * weights).sum() / weights.sum()
    variance = (weights * distances**2).sum() / (weights.sum() - correction)
    return variance if reduce == "var" else np.sqrt(variance)


@np.errstate(all="ignore")
def pool(
    input, reduce, kernel_size=None, stride=None, padding=0, dilation=1, ceil_mode=False,
    *, dim=None, footprint=None, weights=None, padding_mode=None, fill=0, q=None, interpolation=None,
    mask=None, skip_nan=False, min_count=None, empty=math.nan, correction=0,
):  # fmt: skip
    """An array of objects, so that no integer is rounded."""
    if kernel_size is None:
        kernel_size = (
            np.shape(footprint) if footprint is not None else [1 if w is None else len(w) for w in weights]
        )
    rank = len(kernel_size)
    dims = list(range(-rank, 0)) if dim is None else list(dim)
    valid = np.broadcast_to(True if mask is None else mask, input.shape)
    input, valid = (np.moveaxis(each, dims, range(-rank, 0)) for each in (input, valid))
    each = [
        value if isinstance(value, (tuple, list)) else [value] * rank
        for value in (kernel_size, stride or kernel_size, padding, dilation, ceil_mode, padding_mode)
    ]
    axes = [_windows_along(*along) for along in zip(input.shape[-rank:], *each, strict=True)]
    vectors = [
        np.ones(size) if w is None else w
        for size, w in zip(kernel_size, weights or [None] * rank, strict=True)
    ]
    factors = math.prod(np.ix_(*map(np.asarray, vectors)))
    results = np.empty((*input.shape[:-rank], *map(len, axes)), object)
    for place in itertools.product(*map(range, results.shape[-rank:])):
        taps = np.ix_(*(axis[at] for axis, at in zip(axes, place, strict=True)))
        marks = np.minimum.reduce(np.broadcast_arrays(*taps))
        present = (marks != ABSENT) & (True if footprint is None else np.asarray(footprint, bool))
        for plane in np.ndindex(input.shape[:-rank]):
            at = tuple(np.maximum(tap, 0) for tap in taps)
            elements = np.where(marks == FILLED, input.dtype.type(fill), input[plane][at])
            counts = (
                present & (valid[plane][at] | (marks == FILLED)) & ((elements == elements) | (not skip_nan))
            )
            if counts.sum() < (min_count or 0) or not (counts.any() or reduce in NEUTRAL):
                results[(*plane, *place)] = empty
                continue
            own = None if weights is None else factors[counts]
            results[(*plane, *place)] = reduce_one(
                reduce, elements[counts], own, q, interpolation, correction, empty
            )
    return np.moveaxis(results, range(-rank, 0), dims)
