"""Any reduction over any sliding window."""

import math

from flashpool._core.pickling import public
from flashpool._engine import windows
from flashpool._functions.annotations import Array, Axes, Padding, PaddingMode, Sizes, Statistic
from flashpool._functions.libraries import defer, library_of


@public
def pool(
    input: Array,
    reduce: Statistic,
    kernel_size: Axes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    padding_mode: PaddingMode | None = None,
    mask: Array | None = None,
    skip_nan: bool = False,
    empty: float = math.nan,
    correction: float = 0,
) -> Array:
    """Reduces each sliding window along the last 1 to 3 axes.

    Args:
        input: a tensor or a NumPy array, with any number of axes before the pooled ones, or none.
        reduce: `"max"`, `"min"`, `"sum"`, `"mean"`, `"var"`, `"std"`, `"prod"`, `"logsumexp"` or
            `"median"` (the lower middle).
        kernel_size: the size of a window, with an entry for each pooled axis. None is the whole axis.
        stride: the step from one window to the next. The default is `kernel_size`, so a filter needs 1.
        padding: an amount for both sides of every axis, or one for each axis; a (before, after) pair for each
            axis; `"valid"` for none; or `"same"` or `"same_lower"` for `ceil(size / stride)` windows, with an
            odd element of padding at the end or at the start.
        dilation: the step between the elements of a window.
        ceil_mode: whether to keep a last window that hangs over the end.
        padding_mode: what the padding holds: `"reflect"`, `"replicate"` or `"circular"` as in PyTorch, or
            `"symmetric"`, a reflection that repeats the edge. If None, padding never counts.
        mask: bools that broadcast against the input. Only elements where it is True count. Those that a
            NumPy masked array masks do not count either.
        skip_nan: whether to leave NaN out. Otherwise a window with a NaN gives NaN.
        empty: the result of a window in which nothing counts. A sum gives 0, a product 1 and
            logsumexp -inf.
        correction: what a variance takes off its count: 0 for a population, 1 for a sample.

    Returns:
        A tensor or an array, as the input is, with its leading axes. Along each pooled axis its size is
        `(size + before + after - dilation * (kernel_size - 1) - 1) // stride + 1`. A sum of integers is
        int64, and their mean or variance has the default float type, which for an array is float64.

    Example:
        >>> signal = torch.tensor([1.0, 3.0, float("nan"), 7.0])
        >>> flashpool.pool(signal, "mean", (2,), skip_nan=True)
        tensor([2., 7.])
    """
    window: tuple[object, ...] = kernel_size, stride, padding, dilation, ceil_mode
    if (library := library_of("pool", input)) is None:
        return defer(  # type: ignore[return-value]
            pool, input, reduce, *window,
            padding_mode=padding_mode, mask=mask, skip_nan=skip_nan, empty=empty, correction=correction,
        )  # fmt: skip
    return windows.pool(library, input, mask, (*window, padding_mode, reduce, skip_nan, empty, correction))  # type: ignore[no-any-return]
