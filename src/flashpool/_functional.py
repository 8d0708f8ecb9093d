"""The public functions. docs/api.md describes their arguments."""

# mypy: disable-error-code="no-any-return"
from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from flashpool._runtime.calls import call

Sizes: TypeAlias = int | Sequence[int]
Margins: TypeAlias = int | Sequence[int | Sequence[int]]
Padding: TypeAlias = Margins | str
OutputSize: TypeAlias = int | Sequence[int | None]
ValuesOrPair: TypeAlias = Any
"""A tensor, or with `return_indices` a pair of values and indices."""


def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> ValuesOrPair:
    """The largest element of each window of (N, C, L) or (C, L)."""
    return call("max_pool1d", input, (kernel_size, stride, padding, dilation, ceil_mode, return_indices))


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> ValuesOrPair:
    """The largest element of each window of (N, C, H, W) or (C, H, W)."""
    return call("max_pool2d", input, (kernel_size, stride, padding, dilation, ceil_mode, return_indices))


def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> ValuesOrPair:
    """The largest element of each window of (N, C, D, H, W) or (C, D, H, W)."""
    return call("max_pool3d", input, (kernel_size, stride, padding, dilation, ceil_mode, return_indices))


def min_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> ValuesOrPair:
    """The smallest element of each window of (N, C, L) or (C, L)."""
    return call("min_pool1d", input, (kernel_size, stride, padding, dilation, ceil_mode, return_indices))


def min_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> ValuesOrPair:
    """The smallest element of each window of (N, C, H, W) or (C, H, W)."""
    return call("min_pool2d", input, (kernel_size, stride, padding, dilation, ceil_mode, return_indices))


def min_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> ValuesOrPair:
    """The smallest element of each window of (N, C, D, H, W) or (C, D, H, W)."""
    return call("min_pool3d", input, (kernel_size, stride, padding, dilation, ceil_mode, return_indices))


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
    """The mean of each window of (N, C, L) or (C, L)."""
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
    """The mean of each window of (N, C, H, W) or (C, H, W)."""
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
    """The mean of each window of (N, C, D, H, W) or (C, D, H, W)."""
    arguments = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, dilation
    return call("avg_pool3d", input, arguments)


def lp_pool1d(
    input: Tensor,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
    *,
    dilation: Sizes = 1,
) -> Tensor:
    """The p-norm of each window of (N, C, L) or (C, L)."""
    return call("lp_pool1d", input, (norm_type, kernel_size, stride, ceil_mode, dilation))


def lp_pool2d(
    input: Tensor,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
    *,
    dilation: Sizes = 1,
) -> Tensor:
    """The p-norm of each window of (N, C, H, W) or (C, H, W)."""
    return call("lp_pool2d", input, (norm_type, kernel_size, stride, ceil_mode, dilation))


def lp_pool3d(
    input: Tensor,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
    *,
    dilation: Sizes = 1,
) -> Tensor:
    """The p-norm of each window of (N, C, D, H, W) or (C, D, H, W)."""
    return call("lp_pool3d", input, (norm_type, kernel_size, stride, ceil_mode, dilation))


def adaptive_max_pool1d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> ValuesOrPair:
    """The maxima of `output_size` windows that cover (N, C, L) or (C, L)."""
    return call("adaptive_max_pool1d", input, (output_size, return_indices))


def adaptive_max_pool2d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> ValuesOrPair:
    """The maxima of `output_size` windows that cover (N, C, H, W) or (C, H, W)."""
    return call("adaptive_max_pool2d", input, (output_size, return_indices))


def adaptive_max_pool3d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> ValuesOrPair:
    """The maxima of `output_size` windows that cover (N, C, D, H, W) or (C, D, H, W)."""
    return call("adaptive_max_pool3d", input, (output_size, return_indices))


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The means of `output_size` windows that cover (N, C, L) or (C, L)."""
    return call("adaptive_avg_pool1d", input, (output_size,))


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The means of `output_size` windows that cover (N, C, H, W) or (C, H, W)."""
    return call("adaptive_avg_pool2d", input, (output_size,))


def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The means of `output_size` windows that cover (N, C, D, H, W) or (C, D, H, W)."""
    return call("adaptive_avg_pool3d", input, (output_size,))


def fractional_max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    output_size: Sizes | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> ValuesOrPair:
    """The maxima of windows at random steps along (N, C, H, W) or (C, H, W)."""
    arguments = kernel_size, output_size, output_ratio, return_indices
    return call("fractional_max_pool2d", input, arguments, _random_samples)


def fractional_max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    output_size: Sizes | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> ValuesOrPair:
    """The maxima of windows at random steps along (N, C, D, H, W) or (C, D, H, W)."""
    arguments = kernel_size, output_size, output_ratio, return_indices
    return call("fractional_max_pool3d", input, arguments, _random_samples)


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
    """Puts each element of (N, C, L) or (C, L) at its index, among zeros."""
    arguments = kernel_size, stride, padding, output_size, dilation
    return call("max_unpool1d", input, arguments, indices)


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
    """Puts each element of (N, C, H, W) or (C, H, W) at its index, among zeros."""
    arguments = kernel_size, stride, padding, output_size, dilation
    return call("max_unpool2d", input, arguments, indices)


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
    """Puts each element of (N, C, D, H, W) or (C, D, H, W) at its index, among zeros."""
    arguments = kernel_size, stride, padding, output_size, dilation
    return call("max_unpool3d", input, arguments, indices)
