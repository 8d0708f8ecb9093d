"""Logsumexp and its gradient, as sums of exponentials that never overflow.

A state is (total, shift), and stands for `total * exp(shift)`. The shift is the largest of the exponents.
"""

import math
from dataclasses import dataclass

from flashpool._core import reductions
from flashpool._core.dtypes import DType
from flashpool._cpu.reducers.base import (
    Place,
    Reducer,
    Request,
    Signature,
    State,
    choose,
    implements,
)
from flashpool._jit.floats import convert, exp2, log2
from flashpool._jit.values import Value, Width, constant, where


@dataclass(frozen=True)
class ExponentialSum(Reducer):
    result: DType

    @property
    def members(self) -> tuple[DType, ...]:
        return self.lane, self.lane

    @property
    def is_costly(self) -> bool:
        return True

    def _exp(self, exponent: Value) -> Value:
        return exp2(exponent * math.log2(math.e), precise=self.result is DType.float64)

    def identity(self, width: Width) -> State:
        return constant(0, self.lane, width), constant(-math.inf, self.lane, width)

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        leads = earlier[1] >= later[1]
        (total, shift), (lesser, lesser_shift) = choose(leads, earlier, later), choose(leads, later, earlier)
        # Two equal infinities have no difference.
        return total + lesser * self._exp(where(lesser_shift == shift, 0.0, lesser_shift - shift)), shift


@dataclass(frozen=True)
class LogSumExp(ExponentialSum):
    @property
    def signature(self) -> Signature:
        return Signature((self.dtype,), (), (self.result,))

    def lift(self, *values: Value) -> State:
        element = convert(values[0], self.lane)
        # A comparison of shifts may drop a NaN, so the total carries it.
        return where(element == element, 1.0, element), element

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        total, shift = state
        return (shift + log2(total, precise=self.result is DType.float64) * math.log(2),)


@dataclass(frozen=True)
class WeighExponentials(LogSumExp):
    """A group gives each of its elements x the gradient `exp(x)` times the state that this leaves."""

    @property
    def signature(self) -> Signature:
        return Signature((self.dtype,), (self.dtype,), self.members)

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        # A shift of -inf is left to mean that an element is in no group.
        return convert(companions[0], self.lane) / state[0], (-state[1]).clamp(min=self.lane.min)


@dataclass(frozen=True)
class SpreadExponentials(ExponentialSum):
    @property
    def signature(self) -> Signature:
        return Signature(self.members, (self.dtype,), (self.dtype,))

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        (total, shift), element = state, convert(companions[0], self.lane)
        # As in PyTorch, an infinity that is its group's largest element gets NaN.
        share = where(element + shift <= 0.0, self._exp(element + shift), math.nan)
        return (where((shift == -math.inf) & (total == 0.0), 0.0, total * share),)


@implements(reductions.LogSumExp)
def _logsumexp(request: Request) -> tuple[Reducer, ...]:
    types = request.dtype, DType.float64, request.result_dtype
    return (
        (WeighExponentials(*types), SpreadExponentials(*types)) if request.backward else (LogSumExp(*types),)
    )
