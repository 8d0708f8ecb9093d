"""A module for every pooling function, each a subclass of PyTorch's where it has one.

They print, copy and pickle as PyTorch's do, and take the further arguments that flashpool's functions take.
"""

# Pickles name these classes and hold their attributes, so neither may move or change.

import math

import flashpool._torch  # noqa: F401  (without PyTorch, this says how to get it)

# isort: split
from torch import Tensor, nn

from flashpool._engine.taps import as_lists as _as_lists
from flashpool._functions.annotations import (
    Axes,
    Constant,
    Interpolation,
    Padding,
    PaddingModes,
    Sizes,
    Statistic,
)
from flashpool._functions.segments import segment_pool as _segment_pool
from flashpool._functions.windows import pool as _pool
from flashpool._torch import functional as _functional
from flashpool._torch import modules as _modules
from flashpool._torch.tensors import Pair

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d", "AdaptiveMaxPool2d", "AdaptiveMaxPool3d",
    "AvgPool1d", "AvgPool2d", "AvgPool3d",
    "FractionalMaxPool2d", "FractionalMaxPool3d",
    "LPPool1d", "LPPool2d", "LPPool3d",
    "MaxPool1d", "MaxPool2d", "MaxPool3d",
    "MaxUnpool1d", "MaxUnpool2d", "MaxUnpool3d",
    "MinPool1d", "MinPool2d", "MinPool3d",
    "Pool",
    "RoIAlign", "RoIPool",
    "SegmentPool",
]  # fmt: skip


class MaxPool1d(_modules.MaxPoolBase, nn.MaxPool1d, function=_functional.max_pool1d):
    """The largest element of each window. A NaN wins, and a tie goes to the first element.

    The input has shape `(N, C, L)` or `(C, L)`, and the result has the same batch and channels. Along each
    axis its size is `(size + before + after - dilation * (kernel_size - 1) - 1) // stride + 1`.

    Args:
        kernel_size: the size of a window, as an integer.
        stride: the step from one window to the next. The default is `kernel_size`.
        padding: an amount for both sides; a (before, after) pair, such as `((0, 1),)`; `"valid"` for none; or
            `"same"` or `"same_lower"` for `ceil(size / stride)` windows, with an odd element of padding at
            the end or at the start.
        dilation: the step between the elements of a window.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.
        ceil_mode: whether to keep a last window that hangs over the end.

    Example:
        >>> flashpool.nn.MaxPool1d(3, stride=2, padding="same")(torch.randn(2, 8, 15)).shape
        torch.Size([2, 8, 8])
    """


class MaxPool2d(_modules.MaxPoolBase, nn.MaxPool2d, function=_functional.max_pool2d):
    """The largest element of each window. A NaN wins, and a tie goes to the first element.

    The input has shape `(N, C, H, W)` or `(C, H, W)`, and the result has the same batch and channels. Along
    each axis its size is `(size + before + after - dilation * (kernel_size - 1) - 1) // stride + 1`.

    Args:
        kernel_size: the size of a window, as an integer or (height, width).
        stride: the step from one window to the next. The default is `kernel_size`.
        padding: an amount for both sides of every axis, or one for each axis; a (before, after) pair for each
            axis, such as `((0, 1), (2, 3))`; `"valid"` for none; or `"same"` or `"same_lower"` for `ceil(size
            / stride)` windows, with an odd element of padding at the end or at the start.
        dilation: the step between the elements of a window.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.
        ceil_mode: whether to keep a last window that hangs over the end.

    Example:
        >>> flashpool.nn.MaxPool2d(3, stride=2, padding="same")(torch.randn(2, 8, 15, 15)).shape
        torch.Size([2, 8, 8, 8])
    """


class MaxPool3d(_modules.MaxPoolBase, nn.MaxPool3d, function=_functional.max_pool3d):
    """The largest element of each window. A NaN wins, and a tie goes to the first element.

    The input has shape `(N, C, D, H, W)` or `(C, D, H, W)`, and the result has the same batch and channels.
    Along each axis its size is `(size + before + after - dilation * (kernel_size - 1) - 1) // stride + 1`.

    Args:
        kernel_size: the size of a window, as an integer or (depth, height, width).
        stride: the step from one window to the next. The default is `kernel_size`.
        padding: an amount for both sides of every axis, or one for each axis; a (before, after) pair for each
            axis, such as `((0, 1), (0, 1), (2, 3))`; `"valid"` for none; or `"same"` or `"same_lower"` for
            `ceil(size / stride)` windows, with an odd element of padding at the end or at the start.
        dilation: the step between the elements of a window.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.
        ceil_mode: whether to keep a last window that hangs over the end.

    Example:
        >>> flashpool.nn.MaxPool3d(3, stride=2, padding="same")(torch.randn(2, 8, 15, 15, 15)).shape
        torch.Size([2, 8, 8, 8, 8])
    """


class MinPool1d(_modules.MinPoolBase, function=_functional.min_pool1d):
    """The smallest element of each window. A NaN wins, and a tie goes to the first element.

    The input has shape `(N, C, L)` or `(C, L)`, and the result has the same batch and channels. Along each
    axis its size is `(size + before + after - dilation * (kernel_size - 1) - 1) // stride + 1`.

    Args:
        kernel_size: the size of a window, as an integer.
        stride: the step from one window to the next. The default is `kernel_size`.
        padding: an amount for both sides; a (before, after) pair, such as `((0, 1),)`; `"valid"` for none; or
            `"same"` or `"same_lower"` for `ceil(size / stride)` windows, with an odd element of padding at
            the end or at the start.
        dilation: the step between the elements of a window.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.
        ceil_mode: whether to keep a last window that hangs over the end.

    Example:
        >>> flashpool.nn.MinPool1d(3, stride=2, padding="same")(torch.randn(2, 8, 15)).shape
        torch.Size([2, 8, 8])
    """


class MinPool2d(_modules.MinPoolBase, function=_functional.min_pool2d):
    """The smallest element of each window. A NaN wins, and a tie goes to the first element.

    The input has shape `(N, C, H, W)` or `(C, H, W)`, and the result has the same batch and channels. Along
    each axis its size is `(size + before + after - dilation * (kernel_size - 1) - 1) // stride + 1`.

    Args:
        kernel_size: the size of a window, as an integer or (height, width).
        stride: the step from one window to the next. The default is `kernel_size`.
        padding: an amount for both sides of every axis, or one for each axis; a (before, after) pair for each
            axis, such as `((0, 1), (2, 3))`; `"valid"` for none; or `"same"` or `"same_lower"` for `ceil(size
            / stride)` windows, with an odd element of padding at the end or at the start.
        dilation: the step between the elements of a window.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.
        ceil_mode: whether to keep a last window that hangs over the end.

    Example:
        >>> flashpool.nn.MinPool2d(3, stride=2, padding="same")(torch.randn(2, 8, 15, 15)).shape
        torch.Size([2, 8, 8, 8])
    """


class MinPool3d(_modules.MinPoolBase, function=_functional.min_pool3d):
    """The smallest element of each window. A NaN wins, and a tie goes to the first element.

    The input has shape `(N, C, D, H, W)` or `(C, D, H, W)`, and the result has the same batch and channels.
    Along each axis its size is `(size + before + after - dilation * (kernel_size - 1) - 1) // stride + 1`.

    Args:
        kernel_size: the size of a window, as an integer or (depth, height, width).
        stride: the step from one window to the next. The default is `kernel_size`.
        padding: an amount for both sides of every axis, or one for each axis; a (before, after) pair for each
            axis, such as `((0, 1), (0, 1), (2, 3))`; `"valid"` for none; or `"same"` or `"same_lower"` for
            `ceil(size / stride)` windows, with an odd element of padding at the end or at the start.
        dilation: the step between the elements of a window.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.
        ceil_mode: whether to keep a last window that hangs over the end.

    Example:
        >>> flashpool.nn.MinPool3d(3, stride=2, padding="same")(torch.randn(2, 8, 15, 15, 15)).shape
        torch.Size([2, 8, 8, 8, 8])
    """


class AvgPool1d(_modules.AvgPool1dBase, nn.AvgPool1d, function=_functional.avg_pool1d):
    """The mean of each window.

    The input has shape `(N, C, L)` or `(C, L)`, and the result has the same batch and channels. Along each
    axis its size is `(size + before + after - dilation * (kernel_size - 1) - 1) // stride + 1`.

    Args:
        kernel_size: the size of a window, as an integer.
        stride: the step from one window to the next. The default is `kernel_size`.
        padding: an amount for both sides; a (before, after) pair, such as `((0, 1),)`; `"valid"` for none; or
            `"same"` or `"same_lower"` for `ceil(size / stride)` windows, with an odd element of padding at
            the end or at the start.
        ceil_mode: whether to keep a last window that hangs over the end.
        count_include_pad: whether padding counts in the divisor.
        divisor_override: a divisor to use in place of the count.
        dilation: the step between the elements of a window.

    Example:
        >>> flashpool.nn.AvgPool1d(3, stride=2, padding="same")(torch.randn(2, 8, 15)).shape
        torch.Size([2, 8, 8])
    """


class AvgPool2d(_modules.AvgPoolBase, nn.AvgPool2d, function=_functional.avg_pool2d):
    """The mean of each window.

    The input has shape `(N, C, H, W)` or `(C, H, W)`, and the result has the same batch and channels. Along
    each axis its size is `(size + before + after - dilation * (kernel_size - 1) - 1) // stride + 1`.

    Args:
        kernel_size: the size of a window, as an integer or (height, width).
        stride: the step from one window to the next. The default is `kernel_size`.
        padding: an amount for both sides of every axis, or one for each axis; a (before, after) pair for each
            axis, such as `((0, 1), (2, 3))`; `"valid"` for none; or `"same"` or `"same_lower"` for `ceil(size
            / stride)` windows, with an odd element of padding at the end or at the start.
        ceil_mode: whether to keep a last window that hangs over the end.
        count_include_pad: whether padding counts in the divisor.
        divisor_override: a divisor to use in place of the count.
        dilation: the step between the elements of a window.

    Example:
        >>> flashpool.nn.AvgPool2d(3, stride=2, padding="same")(torch.randn(2, 8, 15, 15)).shape
        torch.Size([2, 8, 8, 8])
    """


class AvgPool3d(_modules.AvgPoolBase, nn.AvgPool3d, function=_functional.avg_pool3d):
    """The mean of each window.

    The input has shape `(N, C, D, H, W)` or `(C, D, H, W)`, and the result has the same batch and channels.
    Along each axis its size is `(size + before + after - dilation * (kernel_size - 1) - 1) // stride + 1`.

    Args:
        kernel_size: the size of a window, as an integer or (depth, height, width).
        stride: the step from one window to the next. The default is `kernel_size`.
        padding: an amount for both sides of every axis, or one for each axis; a (before, after) pair for each
            axis, such as `((0, 1), (0, 1), (2, 3))`; `"valid"` for none; or `"same"` or `"same_lower"` for
            `ceil(size / stride)` windows, with an odd element of padding at the end or at the start.
        ceil_mode: whether to keep a last window that hangs over the end.
        count_include_pad: whether padding counts in the divisor.
        divisor_override: a divisor to use in place of the count.
        dilation: the step between the elements of a window.

    Example:
        >>> flashpool.nn.AvgPool3d(3, stride=2, padding="same")(torch.randn(2, 8, 15, 15, 15)).shape
        torch.Size([2, 8, 8, 8, 8])
    """


class LPPool1d(_modules.LPPoolBase, nn.LPPool1d, function=_functional.lp_pool1d):
    """`(sum of x ** p) ** (1 / p)` over each window. There is no padding.

    The input has shape `(N, C, L)` or `(C, L)`, and the result has the same batch and channels. Along each
    axis its size is `(size - dilation * (kernel_size - 1) - 1) // stride + 1`.

    Args:
        norm_type: the power p, which may be infinite.
        kernel_size: the size of a window, as an integer.
        stride: the step from one window to the next. The default is `kernel_size`.
        ceil_mode: whether to keep a last window that hangs over the end.
        dilation: the step between the elements of a window.

    Example:
        >>> flashpool.nn.LPPool1d(2, 3)(torch.randn(2, 8, 15)).shape
        torch.Size([2, 8, 5])
    """


class LPPool2d(_modules.LPPoolBase, nn.LPPool2d, function=_functional.lp_pool2d):
    """`(sum of x ** p) ** (1 / p)` over each window. There is no padding.

    The input has shape `(N, C, H, W)` or `(C, H, W)`, and the result has the same batch and channels. Along
    each axis its size is `(size - dilation * (kernel_size - 1) - 1) // stride + 1`.

    Args:
        norm_type: the power p, which may be infinite.
        kernel_size: the size of a window, as an integer or (height, width).
        stride: the step from one window to the next. The default is `kernel_size`.
        ceil_mode: whether to keep a last window that hangs over the end.
        dilation: the step between the elements of a window.

    Example:
        >>> flashpool.nn.LPPool2d(2, 3)(torch.randn(2, 8, 15, 15)).shape
        torch.Size([2, 8, 5, 5])
    """


class LPPool3d(_modules.LPPoolBase, nn.LPPool3d, function=_functional.lp_pool3d):
    """`(sum of x ** p) ** (1 / p)` over each window. There is no padding.

    The input has shape `(N, C, D, H, W)` or `(C, D, H, W)`, and the result has the same batch and channels.
    Along each axis its size is `(size - dilation * (kernel_size - 1) - 1) // stride + 1`.

    Args:
        norm_type: the power p, which may be infinite.
        kernel_size: the size of a window, as an integer or (depth, height, width).
        stride: the step from one window to the next. The default is `kernel_size`.
        ceil_mode: whether to keep a last window that hangs over the end.
        dilation: the step between the elements of a window.

    Example:
        >>> flashpool.nn.LPPool3d(2, 3)(torch.randn(2, 8, 15, 15, 15)).shape
        torch.Size([2, 8, 5, 5, 5])
    """


class AdaptiveMaxPool1d(
    _modules.AdaptiveMaxPoolBase, nn.AdaptiveMaxPool1d, function=_functional.adaptive_max_pool1d
):
    """The largest element of each of a given number of windows, which cover the input without padding.

    The input has shape `(N, C, L)` or `(C, L)`, and the result has the same batch and channels. Its last axes
    have the sizes `output_size`.

    Args:
        output_size: the number of windows, as an integer. An entry of None keeps that axis as it is.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.

    Example:
        >>> flashpool.nn.AdaptiveMaxPool1d(4)(torch.randn(2, 8, 15)).shape
        torch.Size([2, 8, 4])
    """


class AdaptiveMaxPool2d(
    _modules.AdaptiveMaxPoolBase, nn.AdaptiveMaxPool2d, function=_functional.adaptive_max_pool2d
):
    """The largest element of each of a given number of windows, which cover the input without padding.

    The input has shape `(N, C, H, W)` or `(C, H, W)`, and the result has the same batch and channels. Its
    last axes have the sizes `output_size`.

    Args:
        output_size: the number of windows, as an integer or (height, width). An entry of None keeps that axis
            as it is.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.

    Example:
        >>> flashpool.nn.AdaptiveMaxPool2d(4)(torch.randn(2, 8, 15, 15)).shape
        torch.Size([2, 8, 4, 4])
    """


class AdaptiveMaxPool3d(
    _modules.AdaptiveMaxPoolBase, nn.AdaptiveMaxPool3d, function=_functional.adaptive_max_pool3d
):
    """The largest element of each of a given number of windows, which cover the input without padding.

    The input has shape `(N, C, D, H, W)` or `(C, D, H, W)`, and the result has the same batch and channels.
    Its last axes have the sizes `output_size`.

    Args:
        output_size: the number of windows, as an integer or (depth, height, width). An entry of None keeps
            that axis as it is.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.

    Example:
        >>> flashpool.nn.AdaptiveMaxPool3d(4)(torch.randn(2, 8, 15, 15, 15)).shape
        torch.Size([2, 8, 4, 4, 4])
    """


class AdaptiveAvgPool1d(
    _modules.AdaptiveAvgPoolBase, nn.AdaptiveAvgPool1d, function=_functional.adaptive_avg_pool1d
):
    """The mean of each of a given number of windows, which cover the input without padding.

    The input has shape `(N, C, L)` or `(C, L)`, and the result has the same batch and channels. Its last axes
    have the sizes `output_size`.

    Args:
        output_size: the number of windows, as an integer. An entry of None keeps that axis as it is.

    Example:
        >>> flashpool.nn.AdaptiveAvgPool1d(4)(torch.randn(2, 8, 15)).shape
        torch.Size([2, 8, 4])
    """


class AdaptiveAvgPool2d(
    _modules.AdaptiveAvgPoolBase, nn.AdaptiveAvgPool2d, function=_functional.adaptive_avg_pool2d
):
    """The mean of each of a given number of windows, which cover the input without padding.

    The input has shape `(N, C, H, W)` or `(C, H, W)`, and the result has the same batch and channels. Its
    last axes have the sizes `output_size`.

    Args:
        output_size: the number of windows, as an integer or (height, width). An entry of None keeps that axis
            as it is.

    Example:
        >>> flashpool.nn.AdaptiveAvgPool2d(4)(torch.randn(2, 8, 15, 15)).shape
        torch.Size([2, 8, 4, 4])
    """


class AdaptiveAvgPool3d(
    _modules.AdaptiveAvgPoolBase, nn.AdaptiveAvgPool3d, function=_functional.adaptive_avg_pool3d
):
    """The mean of each of a given number of windows, which cover the input without padding.

    The input has shape `(N, C, D, H, W)` or `(C, D, H, W)`, and the result has the same batch and channels.
    Its last axes have the sizes `output_size`.

    Args:
        output_size: the number of windows, as an integer or (depth, height, width). An entry of None keeps
            that axis as it is.

    Example:
        >>> flashpool.nn.AdaptiveAvgPool3d(4)(torch.randn(2, 8, 15, 15, 15)).shape
        torch.Size([2, 8, 4, 4, 4])
    """


class FractionalMaxPool2d(
    _modules.FractionalMaxPoolBase, nn.FractionalMaxPool2d, function=_functional.fractional_max_pool2d
):
    """The largest element of each window, where windows lie at random steps, without padding.

    The input has shape `(N, C, H, W)` or `(C, H, W)`, and the result has the same batch and channels. Its
    last axes have the sizes `output_size`.

    Args:
        kernel_size: the size of a window, as an integer or (height, width).
        output_size: the number of windows, as an integer or (height, width).
        output_ratio: the number of windows as a fraction of the input's size, in place of `output_size`.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.
        _random_samples: numbers in [0, 1) of shape `(N, C, 2)` that place the windows. They are drawn if not
            given.

    Example:
        >>> flashpool.nn.FractionalMaxPool2d(2, output_size=10)(torch.randn(2, 8, 15, 15)).shape
        torch.Size([2, 8, 10, 10])
    """


class FractionalMaxPool3d(
    _modules.FractionalMaxPoolBase, nn.FractionalMaxPool3d, function=_functional.fractional_max_pool3d
):
    """The largest element of each window, where windows lie at random steps, without padding.

    The input has shape `(N, C, D, H, W)` or `(C, D, H, W)`, and the result has the same batch and channels.
    Its last axes have the sizes `output_size`.

    Args:
        kernel_size: the size of a window, as an integer or (depth, height, width).
        output_size: the number of windows, as an integer or (depth, height, width).
        output_ratio: the number of windows as a fraction of the input's size, in place of `output_size`.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.
        _random_samples: numbers in [0, 1) of shape `(N, C, 3)` that place the windows. They are drawn if not
            given.

    Example:
        >>> flashpool.nn.FractionalMaxPool3d(2, output_size=10)(torch.randn(2, 8, 15, 15, 15)).shape
        torch.Size([2, 8, 10, 10, 10])
    """


class MaxUnpool1d(_modules.MaxUnpoolBase, nn.MaxUnpool1d, function=_functional.max_unpool1d):
    """Puts each element back at the index where max pooling found it, among zeros.

    Call it with values of shape `(N, C, L)` or `(C, L)`, their indices, and perhaps an `output_size`. The
    result has the same batch and channels. Along each axis its size is `(size - 1) * stride + dilation *
    (kernel_size - 1) + 1 - before - after`, unless `output_size` is given.

    Args:
        kernel_size: that of the pooling, as an integer.
        stride: that of the pooling. The default is `kernel_size`.
        padding: that of the pooling, as integers or as (before, after) pairs such as `((0, 1),)`.
        dilation: that of the pooling.

    Example:
        >>> values, indices = flashpool.nn.MaxPool1d(3, return_indices=True)(torch.randn(2, 8, 15))
        >>> flashpool.nn.MaxUnpool1d(3)(values, indices).shape
        torch.Size([2, 8, 15])
    """


class MaxUnpool2d(_modules.MaxUnpoolBase, nn.MaxUnpool2d, function=_functional.max_unpool2d):
    """Puts each element back at the index where max pooling found it, among zeros.

    Call it with values of shape `(N, C, H, W)` or `(C, H, W)`, their indices, and perhaps an `output_size`.
    The result has the same batch and channels. Along each axis its size is `(size - 1) * stride + dilation *
    (kernel_size - 1) + 1 - before - after`, unless `output_size` is given.

    Args:
        kernel_size: that of the pooling, as an integer or (height, width).
        stride: that of the pooling. The default is `kernel_size`.
        padding: that of the pooling, as integers or as (before, after) pairs such as `((0, 1), (2, 3))`.
        dilation: that of the pooling.

    Example:
        >>> values, indices = flashpool.nn.MaxPool2d(3, return_indices=True)(torch.randn(2, 8, 15, 15))
        >>> flashpool.nn.MaxUnpool2d(3)(values, indices).shape
        torch.Size([2, 8, 15, 15])
    """


class MaxUnpool3d(_modules.MaxUnpoolBase, nn.MaxUnpool3d, function=_functional.max_unpool3d):
    """Puts each element back at the index where max pooling found it, among zeros.

    Call it with values of shape `(N, C, D, H, W)` or `(C, D, H, W)`, their indices, and perhaps an
    `output_size`. The result has the same batch and channels. Along each axis its size is `(size - 1) *
    stride + dilation * (kernel_size - 1) + 1 - before - after`, unless `output_size` is given.

    Args:
        kernel_size: that of the pooling, as an integer or (depth, height, width).
        stride: that of the pooling. The default is `kernel_size`.
        padding: that of the pooling, as integers or as (before, after) pairs such as `((0, 1), (0, 1), (2,
            3))`.
        dilation: that of the pooling.

    Example:
        >>> values, indices = flashpool.nn.MaxPool3d(3, return_indices=True)(torch.randn(2, 8, 15, 15, 15))
        >>> flashpool.nn.MaxUnpool3d(3)(values, indices).shape
        torch.Size([2, 8, 15, 15, 15])
    """


class Pool(nn.Module):
    """Any reduction over sliding windows along 1 to 3 axes. The arguments are those of `pool`.

    Call it with a tensor, and perhaps a bool `mask` that broadcasts against it. The result has an element for
    each window along the pooled axes, and the input's other axes.

    Args:
        reduce: the name of the reduction, such as `"max"`, `"mean"` or `"median"`.
        kernel_size: the size of a window, with an entry for each pooled axis. None is the whole axis.
        stride: the step from one window to the next. The default is `kernel_size`.
        padding: integers, a (before, after) pair for each axis, `"valid"`, `"same"` or `"same_lower"`.
        dilation: the step between the elements of a window.
        ceil_mode: whether to keep a last window that hangs over the end.
        dim: the axis of each entry of `kernel_size`. The default is the last axes.
        footprint: bools in the shape of a window, which are True where an element counts.
        weights: a vector, or None, for each pooled axis. Like the footprint they are constants: they are kept
            as lists, so they are in no `state_dict`, and keep their values when the model changes its dtype.
        padding_mode: what the padding holds, along all the axes or along each. With None it never counts.
        fill: what constant padding holds.
        q: the quantile, from 0 to 1.
        interpolation: what a quantile or a median is if it lies between two elements.
        skip_nan: whether to leave NaN out.
        min_count: a window in which fewer elements count gives `empty`.
        empty: the result of a window in which nothing counts.
        correction: what a variance takes off its count.

    Example:
        >>> flashpool.nn.Pool("std", (3, 3), stride=1, padding="same")(torch.randn(15, 15)).shape
        torch.Size([15, 15])
    """

    # A module that 0.1.0 pickled lacks these.
    dim: Sizes | None = None
    footprint: Constant | None = None
    weights: Constant | None = None
    fill: float = 0
    q: float | None = None
    interpolation: Interpolation | None = None
    min_count: int | None = None

    def __init__(
        self,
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
        skip_nan: bool = False,
        min_count: int | None = None,
        empty: float = math.nan,
        correction: float = 0,
    ) -> None:
        super().__init__()
        self.reduce, self.kernel_size, self.stride, self.padding = reduce, kernel_size, stride, padding
        self.dilation, self.ceil_mode, self.dim = dilation, ceil_mode, dim
        self.footprint, self.weights = _as_lists(footprint, weights)
        self.padding_mode, self.fill, self.q, self.interpolation = padding_mode, fill, q, interpolation
        self.skip_nan, self.min_count, self.empty, self.correction = skip_nan, min_count, empty, correction

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        return _pool(
            input, self.reduce, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode,
            dim=self.dim, footprint=self.footprint, weights=self.weights, padding_mode=self.padding_mode,
            fill=self.fill, q=self.q, interpolation=self.interpolation, mask=mask, skip_nan=self.skip_nan,
            min_count=self.min_count, empty=self.empty, correction=self.correction,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return _modules.given_arguments(self)


class RoIAlign(nn.Module):
    """Applies `flashpool.roi_align` to a map of shape (N, C, H, W), a signal or a volume, and its boxes.

    Args:
        output_size: the number of bins along every axis, or along each.
        spatial_scale: what a corner is multiplied by to give a position in the input.
        sampling_ratio: the samples along each axis of a bin, or if it is not positive, one for each pixel.
        aligned: whether to take 0.5 off each scaled corner.

    Example:
        >>> boxes = torch.tensor([[0.0, 16, 16, 90, 120]])
        >>> flashpool.nn.RoIAlign(7, 1 / 8, 2)(torch.randn(1, 32, 20, 20), boxes).shape
        torch.Size([1, 32, 7, 7])
    """

    def __init__(
        self, output_size: Sizes, spatial_scale: float = 1.0, sampling_ratio: int = -1, aligned: bool = False
    ) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale
        self.sampling_ratio, self.aligned = sampling_ratio, aligned

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return _functional.roi_align(
            input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )

    def extra_repr(self) -> str:
        return _modules.given_arguments(self)


class RoIPool(nn.Module):
    """Applies `flashpool.roi_pool` to a map of shape (N, C, H, W) and its boxes.

    Args:
        output_size: the number of bins along both axes, or down and across.
        spatial_scale: what a corner is multiplied by to give a position in the input.

    Example:
        >>> boxes = torch.tensor([[0.0, 16, 16, 90, 120]])
        >>> flashpool.nn.RoIPool(7, 1 / 8)(torch.randn(1, 32, 20, 20), boxes).shape
        torch.Size([1, 32, 7, 7])
    """

    def __init__(self, output_size: Sizes, spatial_scale: float = 1.0) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale

    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return _functional.roi_pool(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return _modules.given_arguments(self)


class SegmentPool(nn.Module):
    """Reduces the items of each segment. The arguments, here and in a call, are those of `segment_pool`.

    Call it with a tensor and either `index` or `offsets`, and perhaps `size`, `gather`, `weights` and `mask`.
    Along `dim`, the result has a row for each segment.

    Args:
        reduce: the name of the reduction, such as `"sum"`, `"max"` or `"median"`.
        dim: the axis that counts the rows.
        q: the quantile, from 0 to 1.
        interpolation: what a quantile or a median is if it lies between two elements.
        skip_nan: whether to leave out each element that is NaN.
        min_count: a segment in which fewer elements count gives `empty`.
        empty: the result of a segment in which nothing counts. Without `min_count` a sum gives 0, a product 1
            and logsumexp -inf.
        correction: what a variance takes off its count.
        return_indices: whether to return the item that each result came from too.

    Example:
        >>> readout = flashpool.nn.SegmentPool("max")
        >>> readout(torch.tensor([1.0, 5.0, 2.0]), torch.tensor([0, 0, 1]))
        tensor([5., 2.])
    """

    # A module that an earlier version pickled may lack these.
    dim: int = 0
    q: float | None = None
    interpolation: Interpolation | None = None
    skip_nan: bool = False
    min_count: int | None = None
    empty: float = 0

    def __init__(
        self,
        reduce: Statistic = "mean",
        *,
        dim: int = 0,
        q: float | None = None,
        interpolation: Interpolation | None = None,
        skip_nan: bool = False,
        min_count: int | None = None,
        empty: float = 0,
        correction: float = 0,
        return_indices: bool = False,
    ) -> None:
        super().__init__()
        self.reduce, self.dim, self.q, self.interpolation = reduce, dim, q, interpolation
        self.skip_nan, self.min_count, self.empty = skip_nan, min_count, empty
        self.correction, self.return_indices = correction, return_indices

    def forward(
        self,
        input: Tensor,
        index: Tensor | None = None,
        *,
        offsets: Tensor | None = None,
        size: int | None = None,
        gather: Tensor | None = None,
        weights: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor | Pair:
        return _segment_pool(
            input, index, self.reduce, dim=self.dim, offsets=offsets, size=size, gather=gather,
            weights=weights, return_indices=self.return_indices, q=self.q, interpolation=self.interpolation,
            mask=mask, skip_nan=self.skip_nan, min_count=self.min_count, empty=self.empty,
            correction=self.correction,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return _modules.given_arguments(self)
