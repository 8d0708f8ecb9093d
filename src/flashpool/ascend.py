"""For code written against Ascend's pooling operators."""

from collections.abc import Sequence
from typing import Any

import flashpool._torch  # noqa: F401  (without PyTorch, this says how to get it)

# isort: split
import torch
from torch import Tensor

from flashpool._core import arguments, forms
from flashpool._torch import ascend_mask, tensors
from flashpool._torch import functional as _functional

__all__ = ["indices_to_mask", "mask_to_indices", "npu_max_pool2d"]


def npu_max_pool2d(x: Tensor, kernel_size: Any, stride: Any, padding: Any) -> Tensor:
    """`mx_driving.npu_max_pool2d`, for any window, dtype and number of channels, and with a backward.

    Args:
        x: a tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        kernel_size, stride, padding: as for `flashpool.max_pool2d`, which takes pairs and `"same"` too.

    Example:
        >>> flashpool.ascend.npu_max_pool2d(torch.randn(1, 16, 8, 8), 3, 2, 1).shape
        torch.Size([1, 16, 4, 4])
    """
    return _functional.max_pool2d(x, kernel_size, stride, padding)


def indices_to_mask(indices: Tensor, kernel_size: int | Sequence[int]) -> Tensor:
    """Ascend's int8 buffer for the indices of a 2-D max pooling, with zeros in its unused part.

    Args:
        indices: int64 or int32 indices of shape `(N, C, H, W)` or `(C, H, W)`.
        kernel_size: that of the pooling, as an integer or (height, width).

    Example:
        >>> flashpool.ascend.indices_to_mask(torch.zeros(1, 2, 4, 4, dtype=torch.int64), 3).shape
        torch.Size([1, 2, 9, 64])
    """
    function = "indices_to_mask"
    height, width = _reader(function, "indices", indices).positive("kernel_size", kernel_size)
    dtypes = torch.int64, torch.int32
    tensors.check_operand(function, "indices", indices, indices.shape, dtypes, indices.device)
    unfit = (indices < 0) | (indices > torch.iinfo(torch.int32).max)
    if not indices.is_meta and len(wrong := indices[unfit]):
        raise RuntimeError(f"{function}: indices holds {int(wrong[0])}, but each must be from 0 to 2^31 - 1")
    return ascend_mask.write(function, indices, height * width)


def mask_to_indices(mask: Tensor, output_size: int | Sequence[int]) -> Tensor:
    """PyTorch's int64 indices from Ascend's int8 buffer. An entry that cannot be a position is an error.

    Args:
        mask: the buffer, as `indices_to_mask` or Ascend's operator returns it.
        output_size: the height and width of the pooled planes.

    Example:
        >>> flashpool.ascend.mask_to_indices(torch.zeros(1, 2, 9, 64, dtype=torch.int8), (4, 4)).shape
        torch.Size([1, 2, 4, 4])
    """
    function = "mask_to_indices"
    reader = _reader(function, "mask", mask)
    sizes = reader.counts(output_size, reader.entries("output_size", output_size, exact=True))
    indices = ascend_mask.read(function, "mask", mask, (*mask.shape[:-2], *sizes), mask.shape[-2])
    ascend_mask.check_positions(function, indices)
    return indices.long()


def _reader(function: str, name: str, tensor: Tensor) -> arguments.Reader:
    tensors.check_dense(function, name, tensor)
    forms.check_rank(function, tensors.form_of(function, tensor), 2, name=name)
    return arguments.Reader(function, tensor.shape[-2:])
