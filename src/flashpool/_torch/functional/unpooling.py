"""The way back from max pooling."""

# mypy: disable-error-code="no-any-return"
from collections.abc import Sequence

from torch import Tensor

from flashpool._functions.annotations import Margins, Sizes
from flashpool._torch.fronts.families import call


def max_unpool1d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Margins = 0,
    output_size: Sequence[int] | None = None,
    *,
    dilation: Sizes = 1,
) -> Tensor:
    """Puts each element back at the index where max pooling found it, among zeros.

    Args:
        input: a tensor of shape `(N, C, L)` or `(C, L)`.
        indices: the int64 indices that max pooling returned, in the shape of `input`.
        kernel_size: that of the pooling, as an integer.
        stride: that of the pooling. The default is `kernel_size`.
        padding: that of the pooling, as integers or as (before, after) pairs such as `((0, 1),)`.
        output_size: the shape before pooling, or its last sizes, where the pooling dropped a remainder.
        dilation: that of the pooling.

    Returns:
        A tensor with the input's batch and channels. Along each axis its size is `(size - 1) * stride +
        dilation * (kernel_size - 1) + 1 - before - after`, unless `output_size` is given.

    Example:
        >>> values, indices = flashpool.max_pool1d(torch.randn(2, 8, 15), 3, return_indices=True)
        >>> flashpool.max_unpool1d(values, indices, 3).shape
        torch.Size([2, 8, 15])
    """
    return call("max_unpool1d", input, (kernel_size, stride, padding, output_size, dilation), indices)


def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Margins = 0,
    output_size: Sequence[int] | None = None,
    *,
    dilation: Sizes = 1,
) -> Tensor:
    """Puts each element back at the index where max pooling found it, among zeros.

    Args:
        input: a tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        indices: the int64 indices that max pooling returned, in the shape of `input`.
        kernel_size: that of the pooling, as an integer or (height, width).
        stride: that of the pooling. The default is `kernel_size`.
        padding: that of the pooling, as integers or as (before, after) pairs such as `((0, 1), (2, 3))`.
        output_size: the shape before pooling, or its last sizes, where the pooling dropped a remainder.
        dilation: that of the pooling.

    Returns:
        A tensor with the input's batch and channels. Along each axis its size is `(size - 1) * stride +
        dilation * (kernel_size - 1) + 1 - before - after`, unless `output_size` is given.

    Example:
        >>> values, indices = flashpool.max_pool2d(torch.randn(2, 8, 15, 15), 3, return_indices=True)
        >>> flashpool.max_unpool2d(values, indices, 3).shape
        torch.Size([2, 8, 15, 15])
    """
    return call("max_unpool2d", input, (kernel_size, stride, padding, output_size, dilation), indices)


def max_unpool3d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Margins = 0,
    output_size: Sequence[int] | None = None,
    *,
    dilation: Sizes = 1,
) -> Tensor:
    """Puts each element back at the index where max pooling found it, among zeros.

    Args:
        input: a tensor of shape `(N, C, D, H, W)` or `(C, D, H, W)`.
        indices: the int64 indices that max pooling returned, in the shape of `input`.
        kernel_size: that of the pooling, as an integer or (depth, height, width).
        stride: that of the pooling. The default is `kernel_size`.
        padding: that of the pooling, as integers or as (before, after) pairs such as `((0, 1), (0, 1), (2,
            3))`.
        output_size: the shape before pooling, or its last sizes, where the pooling dropped a remainder.
        dilation: that of the pooling.

    Returns:
        A tensor with the input's batch and channels. Along each axis its size is `(size - 1) * stride +
        dilation * (kernel_size - 1) + 1 - before - after`, unless `output_size` is given.

    Example:
        >>> values, indices = flashpool.max_pool3d(torch.randn(2, 8, 15, 15, 15), 3, return_indices=True)
        >>> flashpool.max_unpool3d(values, indices, 3).shape
        torch.Size([2, 8, 15, 15, 15])
    """
    return call("max_unpool3d", input, (kernel_size, stride, padding, output_size, dilation), indices)
