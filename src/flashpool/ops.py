"""Forward and backward as separate operators, in ATen's argument order. docs/api.md has the rules.

A backward operator reads only the shape, strides and dtype of `input`, so a meta tensor serves.
"""

# mypy: disable-error-code="no-any-return"

import torch
from torch import Tensor

from flashpool._functional.annotations import OutputSize, Padding, Pair, Sizes
from flashpool._runtime import explicit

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
    """The maxima, and their indices in each plane."""
    window = kernel_size, stride, padding, dilation, ceil_mode
    pooling = explicit.sliding("max_pool2d_with_indices", 2, input, *window)
    return explicit.with_indices(pooling, input, index_dtype, out)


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
    """The maxima, and their indices in each plane."""
    window = kernel_size, stride, padding, dilation, ceil_mode
    pooling = explicit.sliding("max_pool3d_with_indices", 3, input, *window)
    return explicit.with_indices(pooling, input, index_dtype, out)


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
    """The maxima, and an opaque uint8 record of the winners, for the backward operator alone."""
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
    """The maxima, and an opaque uint8 record of the winners, for the backward operator alone."""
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
    """The input's gradient. The dtype of `indices` says whether it holds indices or a mask."""
    window = kernel_size, stride, padding, dilation, ceil_mode
    pooling = explicit.sliding("max_pool2d_with_indices_backward", 2, input, *window)
    return explicit.backward(pooling, grad_output, input, indices, out)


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
    """The input's gradient. The dtype of `indices` says whether it holds indices or a mask."""
    window = kernel_size, stride, padding, dilation, ceil_mode
    pooling = explicit.sliding("max_pool3d_with_indices_backward", 3, input, *window)
    return explicit.backward(pooling, grad_output, input, indices, out)


def adaptive_max_pool2d(
    input: Tensor,
    output_size: OutputSize,
    *,
    index_dtype: torch.dtype | None = None,
    out: Pair | None = None,
) -> Pair:
    """The maxima of adaptive windows, and their indices in each plane."""
    pooling = explicit.adaptive("adaptive_max_pool2d", 2, input, output_size)
    return explicit.with_indices(pooling, input, index_dtype, out)


def adaptive_max_pool3d(
    input: Tensor,
    output_size: OutputSize,
    *,
    index_dtype: torch.dtype | None = None,
    out: Pair | None = None,
) -> Pair:
    """The maxima of adaptive windows, and their indices in each plane."""
    pooling = explicit.adaptive("adaptive_max_pool3d", 3, input, output_size)
    return explicit.with_indices(pooling, input, index_dtype, out)


def adaptive_max_pool2d_backward(
    grad_output: Tensor, input: Tensor, indices: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """The input's gradient, from int64 or int32 indices."""
    pooling = explicit.adaptive_of("adaptive_max_pool2d_backward", 2, input, grad_output)
    return explicit.backward(pooling, grad_output, input, indices, out)


def adaptive_max_pool3d_backward(
    grad_output: Tensor, input: Tensor, indices: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """The input's gradient, from int64 or int32 indices."""
    pooling = explicit.adaptive_of("adaptive_max_pool3d_backward", 3, input, grad_output)
    return explicit.backward(pooling, grad_output, input, indices, out)


def adaptive_avg_pool2d_backward(grad_output: Tensor, input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The input's gradient. For an output of one element a plane, any leading dimensions will do."""
    return explicit.adaptive_average_backward("adaptive_avg_pool2d_backward", 2, grad_output, input, out)


def adaptive_avg_pool3d_backward(grad_output: Tensor, input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The input's gradient. For an output of one element a plane, any leading dimensions will do."""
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
    """The input's gradient."""
    window = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    pooling = explicit.average("avg_pool2d_backward", 2, input, *window)
    return explicit.backward(pooling, grad_output, input, None, out)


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
    """The input's gradient."""
    window = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    pooling = explicit.average("avg_pool3d_backward", 3, input, *window)
    return explicit.backward(pooling, grad_output, input, None, out)
