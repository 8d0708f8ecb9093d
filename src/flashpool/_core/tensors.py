"""Checks on the tensors that a caller hands over, whatever is done with them."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from flashpool._core.arguments import describe
from flashpool._core.private import is_plain, paused_trace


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
    if not is_plain(tensor):
        return
    needed, held = tensor.nbytes, tensor.untyped_storage().nbytes()
    if needed and not tensor.is_contiguous():
        needed = span(tensor)
    if needed and (needed := needed + int(tensor.storage_offset()) * tensor.itemsize) > held:
        raise RuntimeError(
            f"{function}: {name} has a storage of {held} bytes, but its elements reach to {needed}; "
            "was it freed or resized?"
        )


@contextmanager
def outside_trace(tensor: Tensor) -> Iterator[Tensor]:
    """Under `torch.jit.trace` sizes are tensors. This gives checks a stand-in whose sizes are numbers."""
    with paused_trace():
        dtype = torch.float32 if tensor.is_quantized else tensor.dtype  # No such stand-in can be made.
        yield torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")


def span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    strides = tensor.stride()
    return (sum(map(operator.mul, tensor.shape, strides)) - sum(strides) + 1) * tensor.itemsize


def check_rank(
    function: str, input: Tensor, rank: int, error: type[Exception] = RuntimeError, name: str = "input"
) -> None:
    if input.dim() not in (rank + 1, rank + 2):
        raise error(
            f"{function}: {name} has shape {tuple(input.shape)}, but it must have {rank + 2} dimensions, "
            f"or {rank + 1} without a batch"
        )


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
