"""Means and norms over sliding windows."""

# mypy: disable-error-code="no-any-return"

from torch import Tensor

from flashpool._functions.annotations import Padding, Sizes
from flashpool._torch.fronts.families import call


def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    divisor_override: int | None = None,
    dilation: Sizes = 1,
) -> Tensor:
    """The mean of each window.

    Args:
        input: a tensor of shape `(N, C, L)` or `(C, L)`.
        kernel_size: the size of a window, as an integer.
        stride: the step from one window to the next. The default is `kernel_size`.
        padding: an amount for both sides; a (before, after) pair, such as `((0, 1),)`; `"valid"` for none; or
            `"same"` or `"same_lower"` for `ceil(size / stride)` windows, with an odd element of padding at
            the end or at the start.
        ceil_mode: whether to keep a last window that hangs over the end.
        count_include_pad: whether padding counts in the divisor.
        divisor_override: a divisor to use in place of the count.
        dilation: the step between the elements of a window.

    Returns:
        A tensor with the input's batch and channels. Along each axis its size is `(size + before + after -
        dilation * (kernel_size - 1) - 1) // stride + 1`.

    Example:
        >>> flashpool.avg_pool1d(torch.randn(2, 8, 15), 3, stride=2, padding="same").shape
        torch.Size([2, 8, 8])
    """
    arguments = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, dilation
    return call("avg_pool1d", input, arguments)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Sizes = 1,
) -> Tensor:
    """The mean of each window.

    Args:
        input: a tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        kernel_size: the size of a window, as an integer or (height, width).
        stride: the step from one window to the next. The default is `kernel_size`.
        padding: an amount for both sides of every axis, or one for each axis; a (before, after) pair for each
            axis, such as `((0, 1), (2, 3))`; `"valid"` for none; or `"same"` or `"same_lower"` for `ceil(size
            / stride)` windows, with an odd element of padding at the end or at the start.
        ceil_mode: whether to keep a last window that hangs over the end.
        count_include_pad: whether padding counts in the divisor.
        divisor_override: a divisor to use in place of the count.
        dilation: the step between the elements of a window.

    Returns:
        A tensor with the input's batch and channels. Along each axis its size is `(size + before + after -
        dilation * (kernel_size - 1) - 1) // stride + 1`.

    Example:
        >>> flashpool.avg_pool2d(torch.randn(2, 8, 15, 15), 3, stride=2, padding="same").shape
        torch.Size([2, 8, 8, 8])
    """
    arguments = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, dilation
    return call("avg_pool2d", input, arguments)


def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Sizes = 1,
) -> Tensor:
    """The mean of each window.

    Args:
        input: a tensor of shape `(N, C, D, H, W)` or `(C, D, H, W)`.
        kernel_size: the size of a window, as an integer or (depth, height, width).
        stride: the step from one window to the next. The default is `kernel_size`.
        padding: an amount for both sides of every axis, or one for each axis; a (before, after) pair for each
            axis, such as `((0, 1), (0, 1), (2, 3))`; `"valid"` for none; or `"same"` or `"same_lower"` for
            `ceil(size / stride)` windows, with an odd element of padding at the end or at the start.
        ceil_mode: whether to keep a last window that hangs over the end.
        count_include_pad: whether padding counts in the divisor.
        divisor_override: a divisor to use in place of the count.
        dilation: the step between the elements of a window.

    Returns:
        A tensor with the input's batch and channels. Along each axis its size is `(size + before + after -
        dilation * (kernel_size - 1) - 1) // stride + 1`.

    Example:
        >>> flashpool.avg_pool3d(torch.randn(2, 8, 15, 15, 15), 3, stride=2, padding="same").shape
        torch.Size([2, 8, 8, 8, 8])
    """
    arguments = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, dilation
    return call("avg_pool3d", input, arguments)


def lp_pool1d(
    input: Tensor,
    norm_type: float | Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
    *,
    dilation: Sizes = 1,
) -> Tensor:
    """`(sum of x ** p) ** (1 / p)` over each window. There is no padding.

    Args:
        input: a tensor of shape `(N, C, L)` or `(C, L)`.
        norm_type: the power p. It may be infinite, or a tensor that broadcasts against the input.
        kernel_size: the size of a window, as an integer.
        stride: the step from one window to the next. The default is `kernel_size`.
        ceil_mode: whether to keep a last window that hangs over the end.
        dilation: the step between the elements of a window.

    Returns:
        A tensor with the input's batch and channels. Along each axis its size is `(size - dilation *
        (kernel_size - 1) - 1) // stride + 1`.

    Example:
        >>> flashpool.lp_pool1d(torch.randn(2, 8, 15), 2, 3).shape
        torch.Size([2, 8, 5])
    """
    return call("lp_pool1d", input, (norm_type, kernel_size, stride, ceil_mode, dilation))


def lp_pool2d(
    input: Tensor,
    norm_type: float | Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
    *,
    dilation: Sizes = 1,
) -> Tensor:
    """`(sum of x ** p) ** (1 / p)` over each window. There is no padding.

    Args:
        input: a tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        norm_type: the power p. It may be infinite, or a tensor that broadcasts against the input.
        kernel_size: the size of a window, as an integer or (height, width).
        stride: the step from one window to the next. The default is `kernel_size`.
        ceil_mode: whether to keep a last window that hangs over the end.
        dilation: the step between the elements of a window.

    Returns:
        A tensor with the input's batch and channels. Along each axis its size is `(size - dilation *
        (kernel_size - 1) - 1) // stride + 1`.

    Example:
        >>> flashpool.lp_pool2d(torch.randn(2, 8, 15, 15), 2, 3).shape
        torch.Size([2, 8, 5, 5])
    """
    return call("lp_pool2d", input, (norm_type, kernel_size, stride, ceil_mode, dilation))


def lp_pool3d(
    input: Tensor,
    norm_type: float | Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
    *,
    dilation: Sizes = 1,
) -> Tensor:
    """`(sum of x ** p) ** (1 / p)` over each window. There is no padding.

    Args:
        input: a tensor of shape `(N, C, D, H, W)` or `(C, D, H, W)`.
        norm_type: the power p. It may be infinite, or a tensor that broadcasts against the input.
        kernel_size: the size of a window, as an integer or (depth, height, width).
        stride: the step from one window to the next. The default is `kernel_size`.
        ceil_mode: whether to keep a last window that hangs over the end.
        dilation: the step between the elements of a window.

    Returns:
        A tensor with the input's batch and channels. Along each axis its size is `(size - dilation *
        (kernel_size - 1) - 1) // stride + 1`.

    Example:
        >>> flashpool.lp_pool3d(torch.randn(2, 8, 15, 15, 15), 2, 3).shape
        torch.Size([2, 8, 5, 5, 5])
    """
    return call("lp_pool3d", input, (norm_type, kernel_size, stride, ceil_mode, dilation))
