"""Lp norms and their gradient, as sums of powers that overflow only if the norm itself does.

The gradient of an element x is x^(p-1) times a sum of weights, one for each window that holds it. So backward
is two reductions: `Weigh` goes forward over the input, and `SpreadWeights` goes backward over the weights.
"""

import math
from dataclasses import dataclass

from flashpool._core import reductions
from flashpool._core.dtypes import DType
from flashpool._cpu.reducers.base import Needs, Place, Reducer, Request, Signature, State, implements
from flashpool._jit.floats import convert, power
from flashpool._jit.launch import Fixed
from flashpool._jit.values import Operand, Value, Width, constant, where

_MULTIPLIED_POWERS = range(-64, 65)
_HIGHEST_HOPEFUL_POWER = 16
"""Scales are slow. Up to here a kernel first does without, and reports an element that needs one as a NaN."""
_TERM_BITS, _GRADIENT_BITS = 600, 200
"""With terms and gradients of no larger exponents than these, sums and products stay well inside float64."""


def _is_extreme(value: Value, limit: Operand) -> Value:
    magnitude = abs(value)
    return (magnitude > limit) | ((magnitude < 1.0 / limit) & (magnitude != 0.0))


@dataclass(frozen=True)
class PowerSum(Reducer):
    """A sum of powers in float64.

    If it is `scaled` a state is (sum, scale), standing for sum * scale^exponent. The scale is the
    magnitude of the base of the largest term, so the sum stays near 1.
    """

    exponent: Operand
    rising: bool  # the exponent is positive
    scaled: bool

    @property
    def members(self) -> tuple[DType, ...]:
        return (self.lane,) * (2 if self.scaled else 1)

    @property
    def is_costly(self) -> bool:
        return self.scaled or not isinstance(self.exponent, int) or abs(self.exponent) > 2

    def _power(self, base: Value, exponent: Operand) -> Value:
        return power(base, exponent, precise=self.dtype is DType.float64)

    def _term(self, base: Value, exponent: Operand) -> State:
        if not self.scaled:
            return (self._power(base, exponent),)
        scale = abs(base).clamp(DType.float64.tiny, DType.float64.max)
        return self._power(base / scale, exponent), scale

    def _nothing(self, width: Width, rising: bool) -> State:
        numbers = (0.0, DType.float64.tiny if rising else DType.float64.max)
        return tuple(constant(number, self.lane, width) for number in numbers[: len(self.members)])

    def identity(self, width: Width) -> State:
        return self._nothing(width, self.rising)

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        if not self.scaled:
            return (earlier[0] + later[0],)
        leads = earlier[1] >= later[1] if self.rising else earlier[1] <= later[1]
        total, scale = (where(leads, *pair) for pair in zip(earlier, later, strict=True))
        lesser, lesser_scale = (where(leads, *pair) for pair in zip(later, earlier, strict=True))
        ratio = lesser_scale / scale if self.rising else scale / lesser_scale
        # A factor of zero would turn an infinite term into NaN.
        return total + lesser * self._power(ratio, abs(self.exponent)).clamp(min=DType.float64.tiny), scale


@dataclass(frozen=True)
class Norm(PowerSum):
    """Scales cost several times what the sum does, and few inputs need them.

    So a norm may do without, if it has a `limit`. It then enters an element that is above the limit, or below
    its reciprocal, as NaN. The kernel reports that, and the call runs again with scales.
    """

    taps: Operand
    limit: Operand | None

    @property
    def misses_nan(self) -> bool:
        return self.limit is not None

    @property
    def needs(self) -> Needs:
        return Needs(divisor=True)

    def lift(self, *values: Value) -> State:
        element = convert(values[0], self.lane)
        if self.limit is not None:
            element = where(_is_extreme(element, self.limit), math.nan, element)
        return self._term(element, self.exponent)

    def _norm(self, state: State, inflation: Value) -> Value:
        if not isinstance(self.exponent, int):
            root = 1.0 / self.exponent
        else:
            root = {1: 1, -1: -1, 2: 0.5}.get(self.exponent, constant(1 / self.exponent, self.lane))
        return math.prod(state[1:], start=self._power(state[0] * inflation, root))

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        # As in PyTorch, a window that ceil mode cuts short is scaled up to a whole one.
        return (self._norm(state, self.taps / target.divisor),)


@dataclass(frozen=True)
class Weigh(Norm):
    """Gives each window the term gradient * norm^(1-p), or nothing if its sum is zero."""

    weights_rise: bool

    @property
    def signature(self) -> Signature:
        return Signature((self.dtype,), (self.dtype,), self.members)

    def screen(self, *companions: Value) -> State:
        gradient = convert(companions[0], self.lane)
        return (where(_is_extreme(gradient, 2.0**_GRADIENT_BITS), math.nan, gradient),)

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        inflation = self.taps / target.divisor
        weight, *scale = self._term(self._norm(state, inflation), 1 - self.exponent)
        term = (weight * inflation * convert(companions[0], self.lane), *scale)
        nothing = self._nothing(weight.width, self.weights_rise)
        return tuple(where(state[0] == 0.0, *pair) for pair in zip(nothing, term, strict=True))


@dataclass(frozen=True)
class SpreadWeights(PowerSum):
    @property
    def signature(self) -> Signature:
        return Signature(self.members, (self.dtype,), (self.dtype,))

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        element = convert(companions[0], self.lane)
        slope = self._power(element / state[1] if self.scaled else element, -self.exponent)
        return (where(state[0] == 0.0, 0.0, state[0] * slope),)


@implements(reductions.Norm)
def _norm(request: Request) -> tuple[Reducer, ...]:
    dtype, exponent = request.dtype, request.reduction.power
    # A float32 lies within 2^-149 and 2^128, and a float64's exponent reaches about 1000 either way.
    fits = 0 < exponent <= 1 or (dtype is not DType.float64 and max(abs(exponent), abs(1 - exponent)) <= 6)
    hopes = not fits and not request.exact and 1 < exponent <= _HIGHEST_HOPEFUL_POWER
    scaled, limit = not (fits or hopes), 2.0 ** (_TERM_BITS // exponent) if hopes else None
    number = Fixed if exponent in _MULTIPLIED_POWERS else float
    forward = (dtype, DType.float64, number(exponent), exponent > 0, scaled, float(request.taps), limit)
    spread = SpreadWeights(dtype, DType.float64, number(1 - exponent), exponent < 1, scaled)
    return (Weigh(*forward, spread.rising), spread) if request.backward else (Norm(*forward),)
