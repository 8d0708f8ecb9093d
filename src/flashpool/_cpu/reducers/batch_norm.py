"""The arithmetic of a batch norm and its ReLU: what is done to each element, and once for each channel.

With `scale = weight / sqrt(variance + epsilon)`, the norm is `x * scale + shift`. If the moments are the
batch's own, the gradient of an element is

    scale * g  +  slope * (x - mean)  +  offset

where `g` is what the pool and the ReLU pass back to it. The slope and the offset follow from the sums of `g`
and of `g * (x - mean)` over the channel, to which only the windows' winners add.
"""

import math
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._jit.values import Operand, Value, intrinsic, where


class Options(NamedTuple):
    rectified: bool
    of_batch: bool
    epsilon: Operand
    count: Operand  # of a channel's elements, as a float


# For each element


def normalized(options: Options, element: Value, scale: Value, shift: Value) -> Value:
    value = intrinsic("fmuladd", element, scale, shift)
    return value.clamp(min=0.0) if options.rectified else value


def deviations(options: Options, element: Value, pivot: Value) -> tuple[Value, Value]:
    deviation = element.to(DType.float64) - pivot.to(DType.float64)
    return deviation, deviation * deviation


def _through_relu(options: Options, gradient: Value, element: Value, scale: Value, shift: Value) -> Value:
    """The ReLU's result is not kept. The same instruction on the same element gives it again."""
    if not options.rectified:
        return gradient
    return where(intrinsic("fmuladd", element, scale, shift) <= 0.0, 0.0, gradient)


def gradient_terms(
    options: Options, gradient: Value, element: Value, scale: Value, shift: Value, mean: Value
) -> tuple[Value, Value]:
    gradient = _through_relu(options, gradient, element, scale, shift)
    return gradient.to(DType.float64), (gradient * (element - mean)).to(DType.float64)


def input_gradient(options: Options, gradient: Value, element: Value, *numbers: Value) -> Value:
    scale, shift, mean, slope, offset = numbers
    direct = _through_relu(options, gradient, element, scale, shift) * scale
    return direct + intrinsic("fmuladd", element - mean, slope, offset) if options.of_batch else direct


# For each channel, in float64


def _inverse_deviation(options: Options, variance: Value) -> Value:
    return 1.0 / intrinsic("sqrt", variance + options.epsilon)


def pivot(options: Options, first: Value) -> tuple[Value]:
    """Squares are summed about a channel's first element, so that a large mean cancels no digits."""
    return (where(abs(first) < math.inf, first, 0.0),)


def moments(options: Options, total: Value, squares: Value, pivot: Value) -> tuple[Value, Value]:
    mean = total / options.count
    return pivot + mean, (squares / options.count - mean * mean).clamp(min=0.0)


def scale_and_shift(
    options: Options, mean: Value, variance: Value, weight: Value, bias: Value
) -> tuple[Value, Value]:
    scale = weight * _inverse_deviation(options, variance)
    return scale, bias - mean * scale


def channel_gradients(
    options: Options, total: Value, product: Value, variance: Value, scale: Value
) -> tuple[Value, ...]:
    """The gradients of the weight and the bias, and then the slope and the offset."""
    inverse, pull = _inverse_deviation(options, variance), -scale / options.count
    return product * inverse, total, pull * product * inverse * inverse, pull * total
