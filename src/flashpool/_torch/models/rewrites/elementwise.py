"""ATen's elementwise operators as terms of a message.

A function's parameters have the names of the operator's schema. Tensors and numbers alike come as terms of
the result's width. It returns None for a call that it cannot express.
"""

import functools
import math
from collections.abc import Callable
from operator import mul
from typing import Any

import torch

from flashpool._core.messages.terms import COMPARISONS, TRANSCENDENTAL, Operand, Term, apply, number_in, where
from flashpool._jit.compile_thread import on_compile_thread

aten = torch.ops.aten

MOST_FACTORS = 8


def _relu(self: Term) -> Term:
    """A NaN passes, in both directions."""
    return where(self <= 0, 0, self)


def _elu(self: Term, alpha: Term, scale: Operand = 1, input_scale: Operand = 1) -> Term:
    # The branch that is not taken must stay finite, or its gradient of 0 would become NaN.
    negative = where(self > 0, 0, self)
    return where(self > 0, self * scale, apply("expm1", negative * input_scale) * (alpha * scale))


def _softplus(self: Term, beta: Operand, threshold: Operand) -> Term:
    is_linear = self * beta > threshold
    return where(is_linear, self, apply("log1p", apply("exp", where(is_linear, 0, self * beta))) / beta)


def _gelu(self: Term, approximate: str) -> Term:
    if approximate == "none":
        return self * apply("ndtr", self)
    return self * apply("sigmoid", (self + self * self * self * 0.044715) * math.sqrt(8 / math.pi))


def _power(self: Term, exponent: Term) -> Term | None:
    """A root or a few products."""
    number = number_in(exponent)
    if number is None or abs(number) not in (0.5, *range(1, MOST_FACTORS + 1)):
        return None
    power = apply("sqrt", self) if abs(number) < 1 else functools.reduce(mul, [self] * int(abs(number)))
    return power if number > 0 else 1 / power


@functools.cache
@on_compile_thread
def _has_slope_at_a_bound() -> bool:
    """Versions of PyTorch differ in this. That thread is free of the modes and hooks of the caller's."""
    one = torch.ones((), device="cpu", requires_grad=True)
    return bool(one.clamp(min=1).grad_fn(one.detach()))  # type: ignore[misc, operator]


def _clamp(self: Term, min: Term | None = None, max: Term | None = None) -> Term | None:
    """Between numbers. A NaN passes, but not its gradient."""
    if any(bound is not None and number_in(bound) is None for bound in (min, max)):
        return None
    bounded = self if min is None else apply("maximum", self, min)
    fixed = apply("detach", bounded if max is None else apply("minimum", bounded, max))
    is_closed, free = _has_slope_at_a_bound(), self
    if min is not None:
        free = where(self >= min if is_closed else self > min, free, fixed)
    if max is not None:
        free = where(self <= max if is_closed else self < max, free, fixed)
    return free


def _itself(function: str) -> Callable[..., Term]:
    return lambda **arguments: apply(function, *arguments.values())


_PRIMITIVES = "neg", "abs", "sqrt", "maximum", "minimum", "detach", *TRANSCENDENTAL, *COMPARISONS

FUNCTIONS: dict[Any, Callable[..., Term | None]] = {
    getattr(aten, name): _itself(name) for name in _PRIMITIVES if name != "ndtr"
} | {
    aten.add: lambda self, other, alpha: self + other * alpha,
    aten.sub: lambda self, other, alpha: self - other * alpha,
    aten.rsub: lambda self, other, alpha: other - self * alpha,
    aten.mul: lambda self, other: self * other,
    aten.div: lambda self, other, rounding_mode=None: None if rounding_mode else self / other,
    aten.addcmul: lambda self, tensor1, tensor2, value: self + tensor1 * value * tensor2,
    aten.reciprocal: lambda self: 1 / self,
    aten.rsqrt: lambda self: 1 / apply("sqrt", self),
    aten.pow: _power,
    aten.clone: lambda self, memory_format: self,
    aten.where: lambda condition, self, other: where(condition, self, other),
    aten.masked_fill: lambda self, mask, value: where(mask, value, self),
    aten.relu: _relu,
    aten.leaky_relu: lambda self, negative_slope: where(self > 0, self, self * negative_slope),
    aten.hardtanh: lambda self, min_val, max_val: where(
        self <= min_val, min_val, where(self >= max_val, max_val, self)
    ),
    aten.clamp: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: _clamp,
    aten.elu: _elu,
    aten.celu: lambda self, alpha: _elu(self, alpha, 1, 1 / alpha),
    aten.gelu: _gelu,
    aten.mish: lambda self: self * apply("tanh", _softplus(self, 1, 40)),
    aten.silu: lambda self: self * apply("sigmoid", self),
    aten.softplus: _softplus,
}
