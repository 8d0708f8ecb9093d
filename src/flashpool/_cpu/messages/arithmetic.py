"""The elementwise functions of terms, on vectors of float32 or float64."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

import numpy

from flashpool._core.dtypes import DType
from flashpool._core.messages.terms import COMPARISONS, Term
from flashpool._jit.floats import polynomial
from flashpool._jit.values import Value, Width, constant, integer_like, intrinsic, where

_LOG_2_HEAD = 0.693359375
"""It has so few bits that its product with any exponent is exact."""
_LOG_2_TAIL = -2.1219444005469058e-4


def _exponentials(x: Value) -> tuple[Value, Value]:
    """exp(x) and exp(x) - 1."""
    bits, bias, terms = (23, 127, 7) if x.dtype is DType.float32 else (52, 1023, 13)
    limit, rounder = (bias + bits + 2) * math.log(2), 1.5 * 2.0**bits
    x = x.clamp(-limit, limit)
    shifted = intrinsic("fmuladd", x, 1 / math.log(2), rounder)  # Its low bits are the nearest exponent.
    exponent = shifted - rounder
    rest = intrinsic("fmuladd", exponent, -_LOG_2_TAIL, intrinsic("fmuladd", exponent, -_LOG_2_HEAD, x))
    small = rest * polynomial(rest, [1 / math.factorial(term + 1) for term in range(terms)])
    # Two factors, so that each is a normal number even if the result is not.
    biased = shifted.view(integer_like(x.dtype)) - ((bias + bits << bits) + (1 << bits - 1) - 2 * bias)
    result = small + 1.0
    for part in (biased >> 1, biased - (biased >> 1)):
        result *= (part << bits).view(x.dtype)
    return result, where(exponent == 0.0, small, result - 1.0)


def _log(x: Value) -> Value:
    """x is a power of 2 times a fraction f near 1, whose logarithm is 2 atanh((f - 1) / (f + 1))."""
    bits, bias, terms = (23, 127, 5) if x.dtype is DType.float32 else (52, 1023, 11)
    is_subnormal, rounder = x < 2.0 ** (1 - bias), constant(2.0**bits, x.dtype)
    word = where(is_subnormal, x * 2.0**bits, x).view(integer_like(x.dtype))
    biased = word + int((2 - math.sqrt(2)) * 2**bits) >> bits
    fraction = (word - (biased - bias << bits)).view(x.dtype)
    exponent = (biased + rounder.view(word.dtype)).view(x.dtype) - (2.0**bits + bias)
    exponent = where(is_subnormal, exponent - float(bits), exponent)
    ratio = (fraction - 1.0) / (fraction + 1.0)
    small = ratio * polynomial(ratio * ratio, [2 / (2 * term + 1) for term in range(terms)])
    found = intrinsic("fmuladd", exponent, math.log(2), small)
    return where(
        x > 0.0, where(x == math.inf, x, found), where(x == 0.0, constant(-math.inf, x.dtype), math.nan)
    )


def _log1p(x: Value) -> Value:
    """The quotient makes up for what adding 1 has rounded away."""
    rounded = x + 1.0
    return where((rounded == 1.0) | (x == math.inf), x, _log(rounded) * (x / (rounded - 1.0)))


def _tanh(x: Value) -> Value:
    decay = _exponentials(abs(x) * -2.0)[1]
    return intrinsic("copysign", decay / (decay + 2.0), x)


@functools.cache
def _tail_series(degree: int) -> list[float]:
    """The normal distribution's tail beyond x, over exp(-x^2 / 2), as a polynomial in (4 - x) / (4 + x).

    The fit ends at about x = 36, where the tail is near the least normal number.
    """

    def ratio(variable: float) -> float:
        x = 4 * (1 - variable) / (1 + variable)
        return math.erfc(x / math.sqrt(2)) * math.exp(x * x / 2) / 2

    fit = numpy.polynomial.Chebyshev.interpolate(numpy.vectorize(ratio), degree, [-0.8, 1])
    return [*map(float, fit.convert(kind=numpy.polynomial.Polynomial).coef)]


def _ndtr(x: Value) -> Value:
    size = abs(x).clamp(max=40.0)
    ratio = polynomial((4.0 - size) / (size + 4.0), _tail_series(10 if x.dtype is DType.float32 else 22))
    tail = ratio * _exponentials(size * size * -0.5)[0]
    return where(x < 0.0, tail, 1.0 - tail)


def _maximum(left: Value, right: Value) -> Value:
    return where((right > left) | (right != right), right, left)


def _minimum(left: Value, right: Value) -> Value:
    return where((right < left) | (right != right), right, left)


_OPERATORS = "add", "sub", "mul", "truediv", "neg", "abs", *COMPARISONS
_FUNCTIONS: dict[str, Callable[..., Value]] = {name: getattr(operator, name) for name in _OPERATORS} | {
    "maximum": _maximum,
    "minimum": _minimum,
    "sqrt": lambda x: intrinsic("sqrt", x),
    "exp": lambda x: _exponentials(x)[0],
    "expm1": lambda x: _exponentials(x)[1],
    "log": _log,
    "log1p": _log1p,
    "sigmoid": lambda x: 1.0 / (_exponentials(-x)[0] + 1.0),
    "tanh": _tanh,
    "ndtr": _ndtr,
}
REDUCTIONS: dict[str, Callable[[Value, Value], Value]] = {
    "sum": operator.add,
    "mean": operator.add,
    "max": _maximum,
    "min": _minimum,
}


def is_true(value: Value) -> Value:
    return value if value.dtype is DType.bool else value != 0


def evaluate(
    terms: Sequence[Term], given: Mapping[Term, Value], dtype: DType, vector: Width
) -> dict[Term, Value]:
    """A vector of each term, whose inputs come before it. A condition becomes floats only where it must."""
    values = dict(given)
    for term in terms:
        if term in given:
            continue
        inputs = [values[each] for each in term.inputs]
        if term.function == "constant":
            values[term] = constant(term.details[0], DType.float64).to(dtype).broadcast(vector)
        elif term.function == "where":
            values[term] = where(is_true(inputs[0]), inputs[1].to(dtype), inputs[2].to(dtype))
        else:
            values[term] = _FUNCTIONS[term.function](*(each.to(dtype) for each in inputs))
    return values
