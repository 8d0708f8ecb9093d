"""Forward and backward as separate operators, in ATen's argument order, for code that runs its own backward.

- A backward operator reads only the shape, strides and dtype of `input`, so a meta tensor serves.
- The dtype of `indices` says what it is: int64 or int32 indices, the uint8 mask, or in 2-D Ascend's int8
  buffer. Each entry must point at a real element of its own window. int32 serves planes of 2^31 elements.
- The uint8 mask is opaque, and may change in any release. Pass it to the backward operator with the same
  window, and do not store it.
- `out` is a tensor, or a pair for two results. It must have the result's exact dtype and device, and may not
  overlap an input, itself or its partner. It may have any strides, and is resized if its shape differs.
  Neither it nor the data may require grad while grad mode is on. A refused call leaves it untouched.
- Without `out` the operators are differentiable. They ignore autocast.
- In a saved graph, those that return indices become PyTorch's own. The others need flashpool to load.
"""

# mypy: disable-error-code="no-any-return"

import flashpool._torch  # noqa: F401  (without PyTorch, this says how to get it)

# isort: split
import torch
from torch import Tensor

from flashpool._functions.annotations import OutputSize, Padding, Sizes
from flashpool._torch.fronts import explicit
from flashpool._torch.tensors import Pair

__all__ = [
    "adaptive_avg_pool2d_backward",
    "adaptive_avg_pool3d_backward",
    "adaptive_max_pool2d",
    "adaptive_max_pool2d_backward",
    "adaptive_max_pool3d",
    "adaptive_max_pool3d_backward",
    "avg_pool2d_backward",
    "avg_pool3d_backward",
    "max_pool2d_with_indices",
    "max_pool2d_with_indices_backward",
    "max_pool2d_with_mask",
    "max_pool3d_with_indices",
    "max_pool3d_with_indices_backward",
    "max_pool3d_with_mask",
]


def max_pool2d_with_indices(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    index_dtype: torch.dtype | None = None,
    out: Pair | None = None,
) -> Pair:
    """The maxima, and their indices in each plane.

    Args:
        input: a tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        kernel_size, stride, padding, dilation, ceil_mode: as for `flashpool.max_pool2d`. The padding may be
            integers, (before, after) pairs, `"valid"`, `"same"` or `"same_lower"`.
        index_dtype: `torch.int64` or `torch.int32`. None means that of the indices in `out`, or else int64.
        out: a pair of tensors to write the results to.

    Example:
        >>> x = torch.randn(1, 2, 6, 6)
        >>> values, indices = flashpool.ops.max_pool2d_with_indices(x, 2)
        >>> values.shape
        torch.Size([1, 2, 3, 3])
    """
    window = kernel_size, stride, padding, dilation, ceil_mode
    call = explicit.sliding("max_pool2d_with_indices", 2, input, *window)
    return explicit.with_indices(call, input, index_dtype, out)


def max_pool3d_with_indices(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    index_dtype: torch.dtype | None = None,
    out: Pair | None = None,
) -> Pair:
    """The maxima, and their indices in each plane.

    Args:
        input: a tensor of shape `(N, C, D, H, W)` or `(C, D, H, W)`.
        kernel_size, stride, padding, dilation, ceil_mode: as for `flashpool.max_pool3d`. The padding may be
            integers, (before, after) pairs, `"valid"`, `"same"` or `"same_lower"`.
        index_dtype: `torch.int64` or `torch.int32`. None means that of the indices in `out`, or else int64.
        out: a pair of tensors to write the results to.

    Example:
        >>> x = torch.randn(1, 2, 6, 6, 6)
        >>> values, indices = flashpool.ops.max_pool3d_with_indices(x, 2)
        >>> values.shape
        torch.Size([1, 2, 3, 3, 3])
    """
    window = kernel_size, stride, padding, dilation, ceil_mode
    call = explicit.sliding("max_pool3d_with_indices", 3, input, *window)
    return explicit.with_indices(call, input, index_dtype, out)


def max_pool2d_with_mask(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    out: Pair | None = None,
) -> Pair:
    """The maxima, and an opaque uint8 record of the winners, for the backward operator alone.

    Args:
        input: a tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        kernel_size, stride, padding, dilation, ceil_mode: as for `flashpool.max_pool2d`. The padding may be
            integers, (before, after) pairs, `"valid"`, `"same"` or `"same_lower"`.
        out: a pair of tensors to write the results to.

    Example:
        >>> x = torch.randn(1, 2, 6, 6)
        >>> values, mask = flashpool.ops.max_pool2d_with_mask(x, 2)
        >>> values.shape
        torch.Size([1, 2, 3, 3])
    """
    window = kernel_size, stride, padding, dilation, ceil_mode
    return explicit.with_mask(explicit.sliding("max_pool2d_with_mask", 2, input, *window), input, out)


def max_pool3d_with_mask(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    out: Pair | None = None,
) -> Pair:
    """The maxima, and an opaque uint8 record of the winners, for the backward operator alone.

    Args:
        input: a tensor of shape `(N, C, D, H, W)` or `(C, D, H, W)`.
        kernel_size, stride, padding, dilation, ceil_mode: as for `flashpool.max_pool3d`. The padding may be
            integers, (before, after) pairs, `"valid"`, `"same"` or `"same_lower"`.
        out: a pair of tensors to write the results to.

    Example:
        >>> x = torch.randn(1, 2, 6, 6, 6)
        >>> values, mask = flashpool.ops.max_pool3d_with_mask(x, 2)
        >>> values.shape
        torch.Size([1, 2, 3, 3, 3])
    """
    window = kernel_size, stride, padding, dilation, ceil_mode
    return explicit.with_mask(explicit.sliding("max_pool3d_with_mask", 3, input, *window), input, out)


def max_pool2d_with_indices_backward(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Padding,
    dilation: Sizes,
    ceil_mode: bool,
    indices: Tensor,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The input's gradient. The dtype of `indices` says whether it holds indices or a mask.

    Args:
        grad_output: the gradient of the pooled result.
        input: the tensor that was pooled, `(N, C, H, W)` or `(C, H, W)`. A meta tensor of its shape, strides
            and dtype serves.
        kernel_size, stride, padding, dilation, ceil_mode: as for `flashpool.max_pool2d`. The padding may be
            integers, (before, after) pairs, `"valid"`, `"same"` or `"same_lower"`.
        indices: int64 or int32 indices in the shape of `grad_output`, the uint8 mask of the same window, or
            Ascend's int8 buffer.
        out: a tensor to write the gradient to, which gets the shape of `input`.

    Example:
        >>> x = torch.randn(1, 2, 6, 6)
        >>> values, mask = flashpool.ops.max_pool2d_with_mask(x, 2)
        >>> flashpool.ops.max_pool2d_with_indices_backward(values, x, 2, 2, 0, 1, False, mask).shape
        torch.Size([1, 2, 6, 6])
    """
    window = kernel_size, stride, padding, dilation, ceil_mode
    call = explicit.sliding("max_pool2d_with_indices_backward", 2, input, *window)
    return explicit.backward(call, grad_output, input, indices, out)


def max_pool3d_with_indices_backward(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Padding,
    dilation: Sizes,
    ceil_mode: bool,
    indices: Tensor,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The input's gradient. The dtype of `indices` says whether it holds indices or a mask.

    Args:
        grad_output: the gradient of the pooled result.
        input: the tensor that was pooled, `(N, C, D, H, W)` or `(C, D, H, W)`. A meta tensor of its shape,
            strides and dtype serves.
        kernel_size, stride, padding, dilation, ceil_mode: as for `flashpool.max_pool3d`. The padding may be
            integers, (before, after) pairs, `"valid"`, `"same"` or `"same_lower"`.
        indices: int64 or int32 indices in the shape of `grad_output`, or the uint8 mask of the same window.
        out: a tensor to write the gradient to, which gets the shape of `input`.

    Example:
        >>> x = torch.randn(1, 2, 6, 6, 6)
        >>> values, mask = flashpool.ops.max_pool3d_with_mask(x, 2)
        >>> flashpool.ops.max_pool3d_with_indices_backward(values, x, 2, 2, 0, 1, False, mask).shape
        torch.Size([1, 2, 6, 6, 6])
    """
    window = kernel_size, stride, padding, dilation, ceil_mode
    call = explicit.sliding("max_pool3d_with_indices_backward", 3, input, *window)
    return explicit.backward(call, grad_output, input, indices, out)


def adaptive_max_pool2d(
    input: Tensor,
    output_size: OutputSize,
    *,
    index_dtype: torch.dtype | None = None,
    out: Pair | None = None,
) -> Pair:
    """The maxima of adaptive windows, and their indices in each plane.

    Args:
        input: a tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        output_size: as for `flashpool.adaptive_max_pool2d`.
        index_dtype: `torch.int64` or `torch.int32`. None means that of the indices in `out`, or else int64.
        out: a pair of tensors to write the results to.

    Example:
        >>> x = torch.randn(1, 2, 6, 6)
        >>> values, indices = flashpool.ops.adaptive_max_pool2d(x, 3)
        >>> values.shape
        torch.Size([1, 2, 3, 3])
    """
    call = explicit.adaptive("adaptive_max_pool2d", 2, input, output_size)
    return explicit.with_indices(call, input, index_dtype, out)


def adaptive_max_pool3d(
    input: Tensor,
    output_size: OutputSize,
    *,
    index_dtype: torch.dtype | None = None,
    out: Pair | None = None,
) -> Pair:
    """The maxima of adaptive windows, and their indices in each plane.

    Args:
        input: a tensor of shape `(N, C, D, H, W)` or `(C, D, H, W)`.
        output_size: as for `flashpool.adaptive_max_pool3d`.
        index_dtype: `torch.int64` or `torch.int32`. None means that of the indices in `out`, or else int64.
        out: a pair of tensors to write the results to.

    Example:
        >>> x = torch.randn(1, 2, 6, 6, 6)
        >>> values, indices = flashpool.ops.adaptive_max_pool3d(x, 3)
        >>> values.shape
        torch.Size([1, 2, 3, 3, 3])
    """
    call = explicit.adaptive("adaptive_max_pool3d", 3, input, output_size)
    return explicit.with_indices(call, input, index_dtype, out)


def adaptive_max_pool2d_backward(
    grad_output: Tensor, input: Tensor, indices: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """The input's gradient, from int64 or int32 indices.

    Args:
        grad_output: the gradient of the pooled result.
        input: the tensor that was pooled, `(N, C, H, W)` or `(C, H, W)`. A meta tensor of its shape, strides
            and dtype serves.
        indices: int64 or int32 indices in the shape of `grad_output`.
        out: a tensor to write the gradient to, which gets the shape of `input`.

    Example:
        >>> x = torch.randn(1, 2, 6, 6)
        >>> values, indices = flashpool.ops.adaptive_max_pool2d(x, 3)
        >>> flashpool.ops.adaptive_max_pool2d_backward(values, x, indices).shape
        torch.Size([1, 2, 6, 6])
    """
    call = explicit.adaptive_of("adaptive_max_pool2d_backward", 2, input, grad_output)
    return explicit.backward(call, grad_output, input, indices, out)


def adaptive_max_pool3d_backward(
    grad_output: Tensor, input: Tensor, indices: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """The input's gradient, from int64 or int32 indices.

    Args:
        grad_output: the gradient of the pooled result.
        input: the tensor that was pooled, `(N, C, D, H, W)` or `(C, D, H, W)`. A meta tensor of its shape,
            strides and dtype serves.
        indices: int64 or int32 indices in the shape of `grad_output`.
        out: a tensor to write the gradient to, which gets the shape of `input`.

    Example:
        >>> x = torch.randn(1, 2, 6, 6, 6)
        >>> values, indices = flashpool.ops.adaptive_max_pool3d(x, 3)
        >>> flashpool.ops.adaptive_max_pool3d_backward(values, x, indices).shape
        torch.Size([1, 2, 6, 6, 6])
    """
    call = explicit.adaptive_of("adaptive_max_pool3d_backward", 3, input, grad_output)
    return explicit.backward(call, grad_output, input, indices, out)


def adaptive_avg_pool2d_backward(grad_output: Tensor, input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The input's gradient. For an output of one element a plane, any leading dimensions will do.

    Args:
        grad_output: the gradient of the pooled result.
        input: the tensor that was pooled, `(N, C, H, W)` or `(C, H, W)`. A meta tensor of its shape, strides
            and dtype serves.
        out: a tensor to write the gradient to, which gets the shape of `input`.

    Example:
        >>> x = torch.randn(1, 2, 6, 6)
        >>> gradient = torch.ones(1, 2, 3, 3)
        >>> flashpool.ops.adaptive_avg_pool2d_backward(gradient, x).shape
        torch.Size([1, 2, 6, 6])
    """
    return explicit.adaptive_average_backward("adaptive_avg_pool2d_backward", 2, grad_output, input, out)


def adaptive_avg_pool3d_backward(grad_output: Tensor, input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The input's gradient. For an output of one element a plane, any leading dimensions will do.

    Args:
        grad_output: the gradient of the pooled result.
        input: the tensor that was pooled, `(N, C, D, H, W)` or `(C, D, H, W)`. A meta tensor of its shape,
            strides and dtype serves.
        out: a tensor to write the gradient to, which gets the shape of `input`.

    Example:
        >>> x = torch.randn(1, 2, 6, 6, 6)
        >>> gradient = torch.ones(1, 2, 3, 3, 3)
        >>> flashpool.ops.adaptive_avg_pool3d_backward(gradient, x).shape
        torch.Size([1, 2, 6, 6, 6])
    """
    return explicit.adaptive_average_backward("adaptive_avg_pool3d_backward", 3, grad_output, input, out)


def avg_pool2d_backward(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Padding,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The input's gradient.

    Args:
        grad_output: the gradient of the pooled result.
        input: the tensor that was pooled, `(N, C, H, W)` or `(C, H, W)`. A meta tensor of its shape, strides
            and dtype serves.
        kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override: as for
            `flashpool.avg_pool2d`. The padding may be integers, (before, after) pairs, `"valid"`, `"same"` or
            `"same_lower"`.
        out: a tensor to write the gradient to, which gets the shape of `input`.

    Example:
        >>> x = torch.randn(1, 2, 6, 6)
        >>> gradient = torch.ones(1, 2, 3, 3)
        >>> flashpool.ops.avg_pool2d_backward(gradient, x, 2, 2, 0, False, True, None).shape
        torch.Size([1, 2, 6, 6])
    """
    window = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    call = explicit.average("avg_pool2d_backward", 2, input, *window)
    return explicit.backward(call, grad_output, input, None, out)


def avg_pool3d_backward(
    grad_output: Tensor,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Padding,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The input's gradient.

    Args:
        grad_output: the gradient of the pooled result.
        input: the tensor that was pooled, `(N, C, D, H, W)` or `(C, D, H, W)`. A meta tensor of its shape,
            strides and dtype serves.
        kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override: as for
            `flashpool.avg_pool3d`. The padding may be integers, (before, after) pairs, `"valid"`, `"same"` or
            `"same_lower"`.
        out: a tensor to write the gradient to, which gets the shape of `input`.

    Example:
        >>> x = torch.randn(1, 2, 6, 6, 6)
        >>> gradient = torch.ones(1, 2, 3, 3, 3)
        >>> flashpool.ops.avg_pool3d_backward(gradient, x, 2, 2, 0, False, True, None).shape
        torch.Size([1, 2, 6, 6, 6])
    """
    window = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    call = explicit.average("avg_pool3d_backward", 3, input, *window)
    return explicit.backward(call, grad_output, input, None, out)
