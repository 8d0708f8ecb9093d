"""The forms of tensors, and checks on those that a caller hands over."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from flashpool._core.arguments import describe
from flashpool._core.dtypes import DType
from flashpool._core.forms import Form
from flashpool._torch.private import is_plain

Pair: TypeAlias = tuple[Tensor, Tensor]

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.name) for dtype in DType}
DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, torch.float64, *HALVES)


def dtype_of(function: str, dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        raise NotImplementedError(f"{function}: a tensor has dtype {dtype}, which cannot be pooled")
    return DTYPES[dtype]


def form_of(function: str, tensor: Tensor) -> Form:
    """A quantized tensor counts as floats. A trace leaves the layout to PyTorch's operators, when it runs."""
    dtype = DType.float32 if tensor.is_quantized else dtype_of(function, tensor.dtype)
    has_strides = tensor.layout == torch.strided and not torch.jit.is_tracing()  # type: ignore[attr-defined]
    return Form(tensor.shape, dtype, tensor.device, tensor.stride() if has_strides else ())


def check_tensor(function: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{function}: {name} is {describe(value)}, but it must be a tensor")


def check_dense(function: str, name: str, value: Tensor) -> None:
    check_tensor(function, name, value)
    if not is_dense(value):
        form = "nested" if value.is_nested else "quantized" if value.is_quantized else f"of {value.layout}"
        raise NotImplementedError(f"{function}: {name} is {form}, but it must be an ordinary dense tensor")


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def check_storage(function: str, name: str, tensor: Tensor) -> None:
    """A storage can be shrunk or freed under its tensors, as sharded training does between uses."""
    if is_plain(tensor):
        check_plain_storage(function, name, tensor)


def check_plain_storage(function: str, name: str, tensor: Tensor) -> None:
    needed, held = tensor.nbytes, tensor.untyped_storage().nbytes()
    if needed and not tensor.is_contiguous():
        needed = span(tensor.shape, tensor.stride()) * tensor.itemsize
    if needed and (needed := needed + int(tensor.storage_offset()) * tensor.itemsize) > held:
        raise RuntimeError(
            f"{function}: {name} has a storage of {held} bytes, but its elements reach to {needed}; "
            "was it freed or resized?"
        )


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    return sum(map(operator.mul, shape, strides)) - sum(strides) + 1


def check_operand(
    function: str, name: str, tensor: Tensor, shape: Sequence[int], dtypes: Sequence[torch.dtype], device: Any
) -> None:
    check_dense(function, name, tensor)
    if tensor.dtype not in dtypes:
        allowed = " or ".join(map(str, dtypes))
        raise RuntimeError(f"{function}: {name} has dtype {tensor.dtype}, but it must be {allowed}")
    if tuple(tensor.shape) != tuple(shape):
        raise RuntimeError(
            f"{function}: {name} has shape {tuple(tensor.shape)}, but it must be {tuple(shape)}"
        )
    if tensor.device != device:
        raise RuntimeError(f"{function}: {name} is on {tensor.device}, but it must be on {device}")
    check_storage(function, name, tensor)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in ("mps", "npu") else torch.float64
