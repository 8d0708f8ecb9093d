"""The types of element, under the names that NumPy and PyTorch both give them."""

import builtins
import math
from enum import Enum
from typing import Any, Self


class DType(Enum):
    itemsize: int
    is_floating_point: builtins.bool
    is_complex: builtins.bool
    is_signed: builtins.bool
    min: Any  # the finite ends of its range: integers for an integer type
    max: Any
    tiny: float  # the least normal number
    eps: float

    def __new__(cls, name: str, itemsize: int, exponent_bits: int = 0, fraction_bits: int = 0) -> Self:
        member = object.__new__(cls)
        member._value_, member.itemsize = name, itemsize
        member.is_complex = name.startswith("complex")
        member.is_floating_point = exponent_bits > 0 and not member.is_complex
        member.is_signed = not name.startswith(("uint", "bool"))
        if exponent_bits:
            bias = 2 ** (exponent_bits - 1) - 1
            member.tiny, member.eps = 2.0 ** (1 - bias), 2.0**-fraction_bits
            member.max = (2 - member.eps) * 2.0**bias
            member.min = -member.max
        else:
            member.max = 1 if name == "bool" else 2 ** (8 * itemsize - member.is_signed) - 1
            member.min = -member.max - 1 if member.is_signed else 0
        return member

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__

    bool = "bool", 1
    uint8 = "uint8", 1
    int8 = "int8", 1
    uint16 = "uint16", 2
    int16 = "int16", 2
    uint32 = "uint32", 4
    int32 = "int32", 4
    uint64 = "uint64", 8
    int64 = "int64", 8
    float16 = "float16", 2, 5, 10
    bfloat16 = "bfloat16", 2, 8, 7
    float32 = "float32", 4, 8, 23
    float64 = "float64", 8, 11, 52
    complex64 = "complex64", 8, 8, 23
    complex128 = "complex128", 16, 11, 52


HALVES = (DType.float16, DType.bfloat16)
FLOATS = (DType.float32, DType.float64, *HALVES)
WIDE_UNSIGNED = (DType.uint32, DType.uint64)
"""PyTorch has next to no operators for these, so only `pool` and `segment_pool` take them."""
INTEGERS = (
    *(DType.bool, DType.uint8, DType.int8, DType.uint16, DType.int16, DType.int32, DType.int64),
    *WIDE_UNSIGNED,
)
COMPLEX = (DType.complex64, DType.complex128)
INDEX_DTYPES = (DType.int64, DType.int32)
WIDE_RANGED = (DType.bfloat16, DType.float32, DType.float64)
"""The floats whose sums can overflow. Those of float16 are taken in float32, and cannot."""
BY_NAME = {dtype.name: dtype for dtype in DType}


def in_dtype(number: float, dtype: DType) -> float:
    """A number as an array of the dtype can be filled with it. As a float, the largest int64 is too large."""
    if dtype.is_floating_point:
        return number if abs(number) <= dtype.max else number * math.inf
    return min(int(number), int(dtype.max))


def holds(dtype: DType, number: float) -> bool:
    """Whether an integer type has this value. Its largest counts as the float that it rounds to."""
    return float(dtype.min) <= number <= float(dtype.max) and number == int(number)


def shrinkage(dtype: DType) -> float:
    """Any floats of this dtype, once divided by this, can be summed. So can their squares, in float64."""
    return 2.0**560 if dtype is DType.float64 else 2.0**64
