"""The passes of a softmax over groups that do not overlap. All of it is float64.

`online` takes two, and keeps nothing for an element in between. `stepwise` leaves the exponentials to a
kernel of their own, which fills its vectors however few lanes the groups' kernels can use.
"""

import math
from dataclasses import dataclass

from flashpool._core.dtypes import DType
from flashpool._cpu.reducers.base import Place, Reducer, Signature, SpreadTwo, State, float_lane
from flashpool._cpu.reducers.extremes import Extremum
from flashpool._cpu.reducers.logsumexp import LogSumExp
from flashpool._cpu.reducers.sums import Sum
from flashpool._jit.floats import convert, exp2
from flashpool._jit.values import Value, where

WIDE = DType.float64


def exponential(exponent: Value, result: DType) -> Value:
    return exp2(exponent * math.log2(math.e), precise=result is WIDE)


@dataclass(frozen=True)
class Weigh(LogSumExp):
    """Leaves a factor and a shift, which are 0 for a group that is all -inf."""

    @property
    def signature(self) -> Signature:
        return Signature((self.dtype,), (), self.members)

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        total, shift = state
        is_void = (shift == -math.inf) & (total == total)
        return where(is_void, 0.0, where(shift < math.inf, 1.0 / total, math.nan)), where(is_void, 0.0, shift)


@dataclass(frozen=True)
class Share(SpreadTwo):
    @property
    def is_costly(self) -> bool:
        return True

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        return (state[0] * exponential(convert(companions[0], WIDE) - state[1], self.dtype),)


def online(dtype: DType) -> tuple[Reducer, ...]:
    return Weigh(dtype, WIDE, dtype), Share(dtype, WIDE)


@dataclass(frozen=True)
class Shift(Reducer):
    """Takes its group's maximum off an element."""

    @property
    def signature(self) -> Signature:
        return Signature((self.dtype,), (self.dtype,), (WIDE,))

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        return (convert(companions[0], WIDE) - state[0].clamp(min=WIDE.min),)


@dataclass(frozen=True)
class Divide(Reducer):
    """By its group's total. That is at least 1, unless every exponential is 0."""

    @property
    def signature(self) -> Signature:
        return Signature((WIDE,), (WIDE,), (self.dtype,))

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        return (companions[0] / state[0].clamp(min=1.0),)


def stepwise(dtype: DType) -> tuple[Reducer, ...]:
    """The exponentials are taken between the second and the third."""
    largest = Extremum(dtype, float_lane(dtype), largest=True, exact=True)
    return largest, Shift(dtype, WIDE), Sum(WIDE, WIDE, WIDE), Divide(dtype, WIDE)
