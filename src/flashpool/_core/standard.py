"""Which calls PyTorch's function of the same name takes as they are. A saved graph holds that very call."""

import math
from typing import Any

import torch
from torch import Tensor

from flashpool._core.arguments import surely
from flashpool._core.families import Function, Reading
from flashpool._core.geometry import Kind
from flashpool._core.reductions import HALVES, Reduction


def _entries(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (tuple, list)) else [value]


def uses_additions(function: Function, arguments: Any) -> bool:
    """Whether a parameter that PyTorch's function lacks has been given a value that matters."""
    defaults = function.family.arguments._field_defaults
    return not all(
        type(entry) is type(defaults[name]) and entry == defaults[name]
        for name in function.added
        for entry in _entries(getattr(arguments, name))
    )


def has_standard_arguments(function: Function, arguments: Any) -> bool:
    """Under torch.fx an argument may be a proxy, which is taken to be as PyTorch wants it."""
    if not function.family.in_pytorch or uses_additions(function, arguments):
        return False
    given, rank = dict(zip(arguments._fields, arguments, strict=True)), function.rank
    kernel, padding = _entries(given.get("kernel_size")), _entries(given.get("padding", 0))
    if any(isinstance(entry, (str, tuple, list)) for entry in padding):
        return False
    if function.family.operand == "indices":  # PyTorch's unpooling does not repeat a sequence of one.
        return not any(isinstance(value, (tuple, list)) and len(value) < rank for value in arguments[:3])
    pairs = zip((padding * rank)[:rank], (kernel * rank)[:rank], strict=False)
    if any(isinstance(taps, int) and surely(amount > taps // 2) for amount, taps in pairs):
        return False
    if "norm_type" in given:
        is_infinite = isinstance(arguments.norm_type, float) and abs(arguments.norm_type) == math.inf
        return not is_infinite and not (rank == 1 and isinstance(arguments.kernel_size, (tuple, list)))
    keeps_length = (
        rank == 1 and "output_size" in given and any(each is None for each in _entries(given["output_size"]))
    )
    return not keeps_length and not isinstance(given.get("output_ratio"), (int, float))


def is_standard_input(reading: Reading, input: Tensor) -> bool:
    """Whether PyTorch has a kernel for this dtype and these sizes."""
    pooling = reading.pooling
    slides, selects = pooling.kind is Kind.SLIDING, pooling.reduction.selects
    if pooling.rank == 3 and slides and not selects:
        too_small = any(surely(size < taps) for size, taps in zip(pooling.sizes, pooling.kernel, strict=True))
        if too_small or (input.dtype in HALVES and input.device.type == "cpu"):
            return False
    if pooling.rank == 3 and pooling.kind is Kind.FRACTIONAL:
        along = zip(pooling.sizes, pooling.outputs, pooling.kernel, strict=True)
        return not any(surely(count + taps - 1 == size) for size, count, taps in along)
    if input.is_floating_point() or input.is_complex() or input.is_quantized:
        return True
    if not slides or input.device.type != "cpu" or pooling.channels_last:
        return False
    if selects:
        return pooling.rank > 1 and input.dtype != torch.bool
    return pooling.reduction is Reduction.MEAN and input.dtype == torch.int64
