"""Any reduction over any sliding window."""

import math

from flashpool._core.pickling import public
from flashpool._engine import windows
from flashpool._functions.annotations import (
    Array,
    Axes,
    Constant,
    Interpolation,
    Padding,
    PaddingModes,
    Sizes,
    Statistic,
)
from flashpool._functions.libraries import defer, library_of


@public
def pool(
    input: Array,
    reduce: Statistic,
    kernel_size: Axes | int | None = None,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    dim: Sizes | None = None,
    footprint: Constant | None = None,
    weights: Constant | None = None,
    padding_mode: PaddingModes | None = None,
    fill: float = 0,
    q: float | None = None,
    interpolation: Interpolation | None = None,
    mask: Array | None = None,
    skip_nan: bool = False,
    min_count: int | None = None,
    empty: float = math.nan,
    correction: float = 0,
) -> Array:
    """Reduces each sliding window along 1 to 3 axes.

    Args:
        input: a tensor, a NumPy array or a dask array, with any number of axes besides the pooled ones.
        reduce: `"max"`, `"min"`, `"sum"`, `"mean"`, `"var"`, `"std"`, `"prod"`, `"logsumexp"`, `"median"`,
            `"quantile"` or `"mode"`, which is the most frequent element, and the smallest of several.
        kernel_size: the size of a window, with an entry for each pooled axis. None is the whole axis. With
            `dim`, one entry may stand for all. The default is the size of the footprint or the weights.
        stride: the step from one window to the next. The default is `kernel_size`, so a filter needs 1.
        padding: an amount for both sides of every axis, or one for each axis; a (before, after) pair for each
            axis; `"valid"` for none; or `"same"` or `"same_lower"` for `ceil(size / stride)` windows, with an
            odd element of padding at the end or at the start. Only a pair may exceed half the window.
        dilation: the step between the elements of a window.
        ceil_mode: whether to keep a last window that hangs over the end.
        dim: the axis of each entry of `kernel_size`, in any order. The default is the last axes.
        footprint: bools in the shape of a window. Only the elements where it is True count.
        weights: for each pooled axis a vector, or None. An element's weight is their product. They go with
            `"sum"`, `"mean"`, `"var"` and `"std"`, of which the last three divide by the weights of the
            elements that count. Only a sum's may be negative, and they get no gradient.
        padding_mode: what the padding holds, along all the axes or along each: `"constant"`, `"reflect"`,
            `"replicate"` or `"circular"` as in PyTorch, or `"symmetric"`, a reflection that repeats the edge.
            It may be longer than the axis. If None, padding never counts.
        fill: what constant padding holds. It counts as an element.
        q: the quantile, from 0 to 1.
        interpolation: what a quantile is if it lies between two elements: `"linear"`, `"lower"`, `"higher"`,
            `"nearest"` or `"midpoint"`. The default is `"linear"`, and for a median `"lower"`. NumPy's median
            is `"midpoint"`, and SciPy's `"higher"`.
        mask: bools that broadcast against the input. Only elements where it is True count. Those that a
            NumPy masked array masks do not count either.
        skip_nan: whether to leave NaN out. Otherwise a window with a NaN gives NaN.
        min_count: a window in which fewer elements count gives `empty`, whatever the reduction.
        empty: the result of a window in which nothing counts. Without `min_count`, a sum gives 0, a product 1
            and logsumexp -inf.
        correction: what a variance takes off its count: 0 for a population, 1 for a sample.

    Returns:
        A tensor or an array, as the input is, whose axes lie in memory in the input's order. Along each
        pooled axis its size is `(size + before + after - dilation * (kernel_size - 1) - 1) // stride + 1`.
        A reduction that picks an element keeps the dtype. A sum or a product of integers is int64, or for
        uint64 that. Any other result of integers has the default float type, which for an array is float64.
        A dask array gives a lazy one, whatever its chunks are.

    Notes:
        - Of equal elements the first gets the gradient. A quantile between two shares it by their weights.
          No gradient flows to an element that does not count, from `empty`, or from a deviation of 0.
        - No error is carried from one window to the next, and a NaN reaches only the windows that hold it.
          A variance is never negative, is 0 on constant data, and stays accurate far from zero. A window
          with no more elements than `correction` gives `empty`.
        - A sum, mean, variance or logsumexp is finite if its dtype can hold it. A product of floats is taken
          in float64, and one of integers wraps around. At three zeros its third derivative is NaN.
        - An integer cannot be NaN, so where a window of integers may be empty, `empty` must be an integer.
          In a compiled graph that is so for any mask.
        - Sums and means take complex numbers.
        - Any strides are read in place, and a broadcast mask is not expanded. On the CPU no padded copy is
          made, and backward pads a few MB at a time. Exported graphs, other devices, tangents and
          derivatives that are differentiated again may make one.
        - For backward, a reduction that picks an element keeps a byte for each output. A sum or a mean keeps
          the mask, and the input only with `skip_nan`. The others keep the input.

    Example:
        >>> signal = torch.tensor([1.0, 3.0, float("nan"), 7.0])
        >>> flashpool.pool(signal, "mean", (2,), skip_nan=True)
        tensor([2., 7.])
    """
    if (library := library_of("pool", input)) is None:
        return defer(  # type: ignore[return-value]
            pool, input, reduce, kernel_size, stride, padding, dilation, ceil_mode,
            dim=dim, footprint=footprint, weights=weights, padding_mode=padding_mode, fill=fill, q=q,
            interpolation=interpolation, mask=mask, skip_nan=skip_nan, min_count=min_count, empty=empty,
            correction=correction,
        )  # fmt: skip
    window = kernel_size, stride, padding, dilation, ceil_mode, dim, padding_mode, fill, footprint, weights
    statistic = reduce, skip_nan, empty, correction, library.default_float(), q, interpolation, min_count
    return windows.pool(library, input, mask, window, statistic)  # type: ignore[no-any-return]
