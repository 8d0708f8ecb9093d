"""`pool` with all its arguments by its definition, in NumPy: each window is listed and reduced by itself."""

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


def _mode(elements):
    values, counts = np.unique(elements, return_counts=True)
    return math.nan if (elements != elements).any() else values[counts.argmax()]


def reduce_rows(reduce, rows, weights, q, interpolation, correction, empty):
    """Each row has the elements that count in one group."""
    if reduce == "mode":
        return np.array([*map(_mode, rows)], rows.dtype)
    if reduce in ("max", "min"):
        return getattr(rows, reduce)(1)
    if reduce in ("median", "quantile"):
        method = interpolation or ("lower" if reduce == "median" else "linear")
        wide = rows.astype(float) if method in ("linear", "midpoint") else rows
        return np.quantile(wide, 0.5 if q is None else q, 1, method=method)
    if reduce in ("sum", "prod") and rows.dtype.kind != "f" and weights is None:
        return getattr(rows, reduce)(1, dtype=np.uint64 if rows.dtype == np.uint64 else np.int64)
    rows, weights = rows.astype(np.longdouble), np.ones(rows.shape) if weights is None else weights
    if reduce == "sum":
        return (rows * weights).sum(1)
    if reduce in NEUTRAL:
        return rows.prod(1) if reduce == "prod" else np.log(np.exp(rows).sum(1))
    total = weights.sum(1)
    if reduce == "mean":
        return np.where(total <= correction, empty, (rows * weights).sum(1) / total)
    distances = rows - rows[:, :1]  # So equal elements have no spread, however their mean would round.
    distances -= ((distances * weights).sum(1) / total)[:, None]
    variance = (weights * distances**2).sum(1) / (total - correction)
    return np.where(total <= correction, empty, variance if reduce == "var" else np.sqrt(variance))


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
    # The axes that count windows come first, and then those that count their taps.
    taps = [
        np.expand_dims(windows, [other for other in range(2 * rank) if other % rank != axis])
        for axis, windows in enumerate(axes)
    ]
    marks, at = np.minimum.reduce(np.broadcast_arrays(*taps)), (..., *(np.maximum(tap, 0) for tap in taps))
    elements = np.where(marks == FILLED, input.dtype.type(fill), input[at])
    counts = (marks != ABSENT) & (True if footprint is None else np.asarray(footprint, bool))
    counts = counts & (valid[at] | (marks == FILLED)) & ((elements == elements) | (not skip_nan))
    lengths = counts.sum(tuple(range(-rank, 0)))
    results = np.full(lengths.shape, empty, object)
    for length in np.unique(lengths[lengths >= (min_count or reduce not in NEUTRAL)]):
        alike = lengths == length
        rows, own = (
            np.broadcast_to(each, counts.shape)[alike][counts[alike]].reshape(alike.sum(), length)
            for each in (elements, factors)
        )
        own = None if weights is None else own
        results[alike] = reduce_rows(reduce, rows, own, q, interpolation, correction, empty)
    return np.moveaxis(results, range(-rank, 0), dims)
