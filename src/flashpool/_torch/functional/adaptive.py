"""Pooling to a given size."""

# mypy: disable-error-code="no-any-return"
from typing import Literal, overload

from torch import Tensor

from flashpool._functions.annotations import OutputSize
from flashpool._torch.fronts.families import call
from flashpool._torch.tensors import Pair


@overload
def adaptive_max_pool1d(
    input: Tensor, output_size: OutputSize, return_indices: Literal[False] = False,
) -> Tensor: ...  # fmt: skip
@overload
def adaptive_max_pool1d(
    input: Tensor, output_size: OutputSize, return_indices: Literal[True] = ...,
) -> Pair: ...  # fmt: skip
@overload
def adaptive_max_pool1d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False,
) -> Tensor | Pair: ...  # fmt: skip
def adaptive_max_pool1d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Tensor | Pair:
    """The largest element of each of a given number of windows, which cover the input without padding.

    Args:
        input: a tensor of shape `(N, C, L)` or `(C, L)`.
        output_size: the number of windows, as an integer. An entry of None keeps that axis as it is.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.

    Returns:
        A tensor with the input's batch and channels. Its last axes have the sizes `output_size`. With
        `return_indices`, a pair of that and the indices.

    Example:
        >>> flashpool.adaptive_max_pool1d(torch.randn(2, 8, 15), 4).shape
        torch.Size([2, 8, 4])
    """
    return call("adaptive_max_pool1d", input, (output_size, return_indices))


@overload
def adaptive_max_pool2d(
    input: Tensor, output_size: OutputSize, return_indices: Literal[False] = False,
) -> Tensor: ...  # fmt: skip
@overload
def adaptive_max_pool2d(
    input: Tensor, output_size: OutputSize, return_indices: Literal[True] = ...,
) -> Pair: ...  # fmt: skip
@overload
def adaptive_max_pool2d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False,
) -> Tensor | Pair: ...  # fmt: skip
def adaptive_max_pool2d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Tensor | Pair:
    """The largest element of each of a given number of windows, which cover the input without padding.

    Args:
        input: a tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        output_size: the number of windows, as an integer or (height, width). An entry of None keeps that axis
            as it is.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.

    Returns:
        A tensor with the input's batch and channels. Its last axes have the sizes `output_size`. With
        `return_indices`, a pair of that and the indices.

    Example:
        >>> flashpool.adaptive_max_pool2d(torch.randn(2, 8, 15, 15), 4).shape
        torch.Size([2, 8, 4, 4])
    """
    return call("adaptive_max_pool2d", input, (output_size, return_indices))


@overload
def adaptive_max_pool3d(
    input: Tensor, output_size: OutputSize, return_indices: Literal[False] = False,
) -> Tensor: ...  # fmt: skip
@overload
def adaptive_max_pool3d(
    input: Tensor, output_size: OutputSize, return_indices: Literal[True] = ...,
) -> Pair: ...  # fmt: skip
@overload
def adaptive_max_pool3d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False,
) -> Tensor | Pair: ...  # fmt: skip
def adaptive_max_pool3d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Tensor | Pair:
    """The largest element of each of a given number of windows, which cover the input without padding.

    Args:
        input: a tensor of shape `(N, C, D, H, W)` or `(C, D, H, W)`.
        output_size: the number of windows, as an integer or (depth, height, width). An entry of None keeps
            that axis as it is.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.

    Returns:
        A tensor with the input's batch and channels. Its last axes have the sizes `output_size`. With
        `return_indices`, a pair of that and the indices.

    Example:
        >>> flashpool.adaptive_max_pool3d(torch.randn(2, 8, 15, 15, 15), 4).shape
        torch.Size([2, 8, 4, 4, 4])
    """
    return call("adaptive_max_pool3d", input, (output_size, return_indices))


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The mean of each of a given number of windows, which cover the input without padding.

    Args:
        input: a tensor of shape `(N, C, L)` or `(C, L)`.
        output_size: the number of windows, as an integer. An entry of None keeps that axis as it is.

    Returns:
        A tensor with the input's batch and channels. Its last axes have the sizes `output_size`.

    Example:
        >>> flashpool.adaptive_avg_pool1d(torch.randn(2, 8, 15), 4).shape
        torch.Size([2, 8, 4])
    """
    return call("adaptive_avg_pool1d", input, (output_size,))


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The mean of each of a given number of windows, which cover the input without padding.

    Args:
        input: a tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        output_size: the number of windows, as an integer or (height, width). An entry of None keeps that axis
            as it is.

    Returns:
        A tensor with the input's batch and channels. Its last axes have the sizes `output_size`.

    Example:
        >>> flashpool.adaptive_avg_pool2d(torch.randn(2, 8, 15, 15), 4).shape
        torch.Size([2, 8, 4, 4])
    """
    return call("adaptive_avg_pool2d", input, (output_size,))


def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The mean of each of a given number of windows, which cover the input without padding.

    Args:
        input: a tensor of shape `(N, C, D, H, W)` or `(C, D, H, W)`.
        output_size: the number of windows, as an integer or (depth, height, width). An entry of None keeps
            that axis as it is.

    Returns:
        A tensor with the input's batch and channels. Its last axes have the sizes `output_size`.

    Example:
        >>> flashpool.adaptive_avg_pool3d(torch.randn(2, 8, 15, 15, 15), 4).shape
        torch.Size([2, 8, 4, 4, 4])
    """
    return call("adaptive_avg_pool3d", input, (output_size,))
