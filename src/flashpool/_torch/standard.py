"""Which calls PyTorch's function of the same name takes as they are. A saved graph holds that very call."""

import math
from typing import Any

from flashpool._core.call import Call, Reading
from flashpool._core.dtypes import HALVES, INTEGERS, DType
from flashpool._core.geometry import Kind, statically_true
from flashpool._core.reductions import Mean
from flashpool._core.windows.families import Function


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
    if any(isinstance(taps, int) and statically_true(amount > taps // 2) for amount, taps in pairs):
        return False
    if "norm_type" in given:
        is_infinite = isinstance(arguments.norm_type, float) and abs(arguments.norm_type) == math.inf
        return not is_infinite and not (rank == 1 and isinstance(arguments.kernel_size, (tuple, list)))
    keeps_length = (
        rank == 1 and "output_size" in given and any(each is None for each in _entries(given["output_size"]))
    )
    return not keeps_length and not isinstance(given.get("output_ratio"), (int, float))


def is_standard(function: Function, arguments: Any, reading: Reading) -> bool:
    return has_standard_arguments(function, arguments) and _has_kernel(reading.call)


def _has_kernel(call: Call) -> bool:
    """Whether PyTorch has a kernel for this dtype and these sizes."""
    windows, input = call.groups, call.forms[0]
    assert input is not None
    slides, selects = windows.kind is Kind.SLIDING, call.reduction.selects
    if windows.rank == 3 and slides and not selects:
        too_small = any(
            statically_true(size < taps) for size, taps in zip(windows.sizes, windows.kernel, strict=True)
        )
        if too_small or (input.dtype in HALVES and input.device.type == "cpu"):
            return False
    if windows.rank == 3 and windows.kind is Kind.FRACTIONAL:
        along = zip(windows.sizes, windows.outputs, windows.kernel, strict=True)
        return not any(statically_true(count + taps - 1 == size) for size, count, taps in along)
    if input.dtype not in INTEGERS:
        return True
    if not slides or input.device.type != "cpu" or windows.channels_last:
        return False
    if selects:
        return windows.rank > 1 and input.dtype not in (DType.bool, DType.uint16)
    return isinstance(call.reduction, Mean) and input.dtype is DType.int64
