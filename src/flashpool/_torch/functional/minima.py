"""Min pooling over sliding windows."""

# mypy: disable-error-code="no-any-return"
from typing import Literal, overload

from torch import Tensor

from flashpool._functions.annotations import Padding, Sizes
from flashpool._torch.fronts.families import call
from flashpool._torch.tensors import Pair


@overload
def min_pool1d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: Literal[False] = False,
) -> Tensor: ...  # fmt: skip
@overload
def min_pool1d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: Literal[True] = ...,
) -> Pair: ...  # fmt: skip
@overload
def min_pool1d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Tensor | Pair: ...  # fmt: skip
def min_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | Pair:
    """The smallest element of each window. A NaN wins, and a tie goes to the first element.

    Args:
        input: a tensor of shape `(N, C, L)` or `(C, L)`.
        kernel_size: the size of a window, as an integer.
        stride: the step from one window to the next. The default is `kernel_size`.
        padding: an amount for both sides; a (before, after) pair, such as `((0, 1),)`; `"valid"` for none; or
            `"same"` or `"same_lower"` for `ceil(size / stride)` windows, with an odd element of padding at
            the end or at the start.
        dilation: the step between the elements of a window.
        ceil_mode: whether to keep a last window that hangs over the end.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.

    Returns:
        A tensor with the input's batch and channels. Along each axis its size is `(size + before + after -
        dilation * (kernel_size - 1) - 1) // stride + 1`. With `return_indices`, a pair of that and the
        indices.

    Example:
        >>> flashpool.min_pool1d(torch.randn(2, 8, 15), 3, stride=2, padding="same").shape
        torch.Size([2, 8, 8])
    """
    return call("min_pool1d", input, (kernel_size, stride, padding, dilation, ceil_mode, return_indices))


@overload
def min_pool2d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: Literal[False] = False,
) -> Tensor: ...  # fmt: skip
@overload
def min_pool2d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: Literal[True] = ...,
) -> Pair: ...  # fmt: skip
@overload
def min_pool2d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Tensor | Pair: ...  # fmt: skip
def min_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | Pair:
    """The smallest element of each window. A NaN wins, and a tie goes to the first element.

    Args:
        input: a tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        kernel_size: the size of a window, as an integer or (height, width).
        stride: the step from one window to the next. The default is `kernel_size`.
        padding: an amount for both sides of every axis, or one for each axis; a (before, after) pair for each
            axis, such as `((0, 1), (2, 3))`; `"valid"` for none; or `"same"` or `"same_lower"` for `ceil(size
            / stride)` windows, with an odd element of padding at the end or at the start.
        dilation: the step between the elements of a window.
        ceil_mode: whether to keep a last window that hangs over the end.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.

    Returns:
        A tensor with the input's batch and channels. Along each axis its size is `(size + before + after -
        dilation * (kernel_size - 1) - 1) // stride + 1`. With `return_indices`, a pair of that and the
        indices.

    Example:
        >>> flashpool.min_pool2d(torch.randn(2, 8, 15, 15), 3, stride=2, padding="same").shape
        torch.Size([2, 8, 8, 8])
    """
    return call("min_pool2d", input, (kernel_size, stride, padding, dilation, ceil_mode, return_indices))


@overload
def min_pool3d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: Literal[False] = False,
) -> Tensor: ...  # fmt: skip
@overload
def min_pool3d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: Literal[True] = ...,
) -> Pair: ...  # fmt: skip
@overload
def min_pool3d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Tensor | Pair: ...  # fmt: skip
def min_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | Pair:
    """The smallest element of each window. A NaN wins, and a tie goes to the first element.

    Args:
        input: a tensor of shape `(N, C, D, H, W)` or `(C, D, H, W)`.
        kernel_size: the size of a window, as an integer or (depth, height, width).
        stride: the step from one window to the next. The default is `kernel_size`.
        padding: an amount for both sides of every axis, or one for each axis; a (before, after) pair for each
            axis, such as `((0, 1), (0, 1), (2, 3))`; `"valid"` for none; or `"same"` or `"same_lower"` for
            `ceil(size / stride)` windows, with an odd element of padding at the end or at the start.
        dilation: the step between the elements of a window.
        ceil_mode: whether to keep a last window that hangs over the end.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.

    Returns:
        A tensor with the input's batch and channels. Along each axis its size is `(size + before + after -
        dilation * (kernel_size - 1) - 1) // stride + 1`. With `return_indices`, a pair of that and the
        indices.

    Example:
        >>> flashpool.min_pool3d(torch.randn(2, 8, 15, 15, 15), 3, stride=2, padding="same").shape
        torch.Size([2, 8, 8, 8, 8])
    """
    return call("min_pool3d", input, (kernel_size, stride, padding, dilation, ceil_mode, return_indices))
