"""16-bit floats, logarithms and powers, written out, since generated code is linked against nothing.

So no instruction may become a library call on any processor, which tests/cpu/test_portability.py checks.
"""

import math

from flashpool._core.dtypes import DType
from flashpool._jit.function import current
from flashpool._jit.neon import resize
from flashpool._jit.values import Operand, Value, apply, constant, integer_like, intrinsic, where

_REBIAS = (127 - 15) << 23  # from float16's exponent to float32's


def convert(value: Value, dtype: DType, *, exact: bool = False) -> Value:
    """As `Value.to`, with 16-bit floats too. `exact` says that the value needs no rounding."""
    if value.dtype is dtype:
        return value
    if value.dtype is DType.bfloat16:
        return (value.view(DType.uint16).to(DType.int32) << 16).view(DType.float32).to(dtype)
    if value.dtype is DType.float16:
        return _from_float16(value).to(dtype)
    if dtype is DType.bfloat16:
        return _to_bfloat16(value.to(DType.float32), exact)
    return _to_float16(value.to(DType.float32)) if dtype is DType.float16 else resize(value, dtype)


def _to_bfloat16(value: Value, exact: bool) -> Value:
    bits = value.view(DType.uint32)
    if not exact:
        bits = where(value != value, 0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1))
    return (bits >> 16).to(DType.int16).view(DType.bfloat16)


def _half_type(value: Value) -> str:
    return value.type.replace("float", "half").replace("i16", "half")


def _from_float16(value: Value) -> Value:
    if current().isa.converts_float16:
        half = _half_type(value)
        as_half = apply(f"bitcast {{type}} {{0}} to {half}", value)
        return apply(f"fpext {half} {{0}} to {half.replace('half', 'float')}", as_half, dtype=DType.float32)
    bits = value.view(DType.uint16).to(DType.int32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    subnormal = (magnitude.to(DType.float32) * 2.0**-24).view(DType.int32)
    result = where(magnitude < 0x0400, subnormal, where(magnitude > 0x7BFF, normal + _REBIAS, normal))
    return (result | (bits ^ magnitude) << 16).view(DType.float32)


def _to_float16(value: Value) -> Value:
    if current().isa.converts_float16:
        half = _half_type(value)
        as_half = apply(f"fptrunc {{type}} {{0}} to {half}", value)
        return apply(f"bitcast {half} {{0}} to {half.replace('half', 'i16')}", as_half, dtype=DType.float16)
    magnitude = abs(value)
    bits = magnitude.view(DType.int32)
    normal = ((bits - _REBIAS + 0x0FFF + ((bits >> 13) & 1)) >> 13).clamp(max=0x7C00)
    # Floats from 0.5 to 1 are as far apart as float16's subnormals, so this addition rounds.
    subnormal = (magnitude + 0.5).view(DType.int32) - 0x3F000000
    result = where(value != value, 0x7E00, where(magnitude < 2.0**-14, subnormal, normal))
    return (result | (value.view(DType.int32) >> 16) & 0x8000).to(DType.int16).view(DType.float16)


_ROUNDER = 1.5 * 2.0**52  # adding it leaves a float64's nearest integer in the low bits
_ROUNDER_BITS = 0x4338 << 48


def small_to_float64(integer: Value) -> Value:
    """Converts an int64 under 2^51 in magnitude. Before AVX-512, a general conversion goes lane by lane."""
    return (integer + _ROUNDER_BITS).view(DType.float64) - _ROUNDER


def floor(value: Value) -> Value:
    """Of a float64 under 2^51 in magnitude."""
    nearest = value + _ROUNDER - _ROUNDER
    return where(nearest > value, nearest - 1.0, nearest)


def nearest(value: Value, dtype: DType) -> Value:
    """The integer of this type that is nearest to a float. A half goes to the even side, and NaN gives 0.

    A float32 serves only for types of up to 16 bits. A bool comes as a byte.
    """
    value = where(value == value, value, 0.0).clamp(float(dtype.min), float(dtype.max))
    if dtype.itemsize < 8:
        rounded = value + 1.5 / value.dtype.eps
        return rounded.view(integer_like(value.dtype)).to(DType.uint8 if dtype is DType.bool else dtype)
    size = abs(value)
    whole = intrinsic("copysign", where(size < 2.0**52, size + 2.0**52 - 2.0**52, size), value)
    is_largest = whole == float(dtype.max)  # That float is one more than the type holds.
    signed = where(is_largest, 0.0, where(whole < 2.0**63, whole, whole - 2.0**64)).to(DType.int64)
    return where(is_largest, dtype.max if dtype.is_signed else -1, signed).to(dtype)


def polynomial(variable: Value, coefficients: list[float]) -> Value:
    total: Operand = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = intrinsic("fmuladd", variable, total, coefficient)
    return total


def log2(value: Value, precise: bool) -> Value:
    """Of a float64 that is not negative, as precise as `power`."""
    subnormal = value < 2.0**-1022
    bits = where(subnormal, value * 2.0**54, value).view(DType.uint64)
    biased = (bits + (0x3FF0000000000000 - 0x3FE6A09E667F3BCD)) >> 52  # rounds up from the square root of 2
    mantissa = (bits - ((biased - 1023) << 52)).view(DType.float64)
    exponent = (biased + _ROUNDER_BITS).view(DType.float64) - (_ROUNDER + 1023)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = [2 / math.log(2) / (2 * term + 1) for term in range(11 if precise else 6)]
    result = ratio * polynomial(ratio * ratio, series) + where(subnormal, exponent - 54.0, exponent)
    return where(value == 0.0, -math.inf, where(value < math.inf, result, value))


def exp2(value: Value, precise: bool) -> Value:
    """In float64, as precise as `power`."""
    value = value.clamp(-2000.0, 2000.0)
    shifted = value + _ROUNDER
    series = [math.log(2) ** term / math.factorial(term) for term in range(14 if precise else 9)]
    result = polynomial(value - (shifted - _ROUNDER), series)
    # Two factors, so that each is a normal number even if the result is not.
    biased = shifted.view(DType.uint64) - (_ROUNDER_BITS - 2 * 1023)
    for part in (biased >> 1, biased - (biased >> 1)):
        result *= (part << 52).view(DType.float64)
    return result


def power(base: Value, exponent: Operand, precise: bool) -> Value:
    """C's `pow` in float64. Unless `precise`, it is good to about 1e-9, which serves a float32 result.

    An exponent that is a constant must be 0.5 or a small integer. Any other may not be zero.
    """
    if isinstance(exponent, int):
        if exponent < 0:
            return 1.0 / power(base, -exponent, precise)
        if exponent < 2:
            return base if exponent else constant(1.0, base.dtype, base.width)
        root = power(base, exponent // 2, precise)
        return root * root * base if exponent % 2 else root * root
    if not isinstance(exponent, Value) and exponent == 0.5:
        return intrinsic("sqrt", base)
    result = exp2(log2(abs(base), precise) * exponent, precise)

    def is_whole(number: Value) -> Value:
        return (abs(number) + 2.0**52 - 2.0**52 == abs(number)) | (abs(number) >= 2.0**52)

    whole = is_whole(exponent)
    result = where(whole & ~is_whole(exponent * 0.5), intrinsic("copysign", result, base), result)
    return where(~whole & (base < 0.0) & (base > -math.inf), math.nan, result)
