"""Variance and deviation, in one pass and without the cancellation of "mean square less squared mean".

A state measures its elements from a pivot, which is one of them. So the sums stay as small as the spread of
the data, however far that lies from zero, and equal elements give exactly 0. Unlike a running mean, a pivot
needs no division when two states combine. All of it is float64, where the square of any float32 fits.
"""

import math
import operator
from dataclasses import dataclass
from functools import reduce

from flashpool._core import reductions
from flashpool._core.dtypes import DType
from flashpool._cpu.reducers.base import (
    Place,
    Reducer,
    Request,
    Signature,
    SpreadTwo,
    State,
    choose,
    implements,
)
from flashpool._jit.floats import convert
from flashpool._jit.values import Operand, Value, Width, constant, intrinsic, where


@dataclass(frozen=True)
class Variance(Reducer):
    """A state is the pivot's parts, the count, and the sums of the distances and of their squares."""

    result: DType
    root: bool  # the result is the deviation
    correction: Operand
    empty: Operand
    fewest: Operand  # a group with no more elements than this is empty

    @property
    def signature(self) -> Signature:
        return Signature((self.dtype,), (), (self.result,))

    @property
    def members(self) -> tuple[DType, ...]:
        return (self.lane,) * (self.parts + 3)

    @property
    def is_costly(self) -> bool:
        return True

    @property
    def counts(self) -> bool:
        return True

    def identity(self, width: Width) -> State:
        return (constant(0, self.lane, width),) * len(self.members)

    def lift(self, *values: Value) -> State:
        # Adding negative zero changes no number, so LLVM drops the additions that positive zero would need.
        one, nothing = (constant(number, self.lane, values[0].width) for number in (1.0, -0.0))
        return *self.split(values[0]), one, nothing, nothing

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        *pivot, count, total, squares = earlier
        *later_pivot, later_count, later_total, later_squares = later
        pivot = list(choose(count == 0.0, tuple(later_pivot), tuple(pivot)))
        # Measured from the new pivot, each later distance d becomes d + shift.
        shift = reduce(operator.add, map(operator.sub, later_pivot, pivot))
        shifted_total = intrinsic("fmuladd", later_count, shift, later_total)
        squares = intrinsic("fmuladd", shift, later_total + shifted_total, squares + later_squares)
        return *pivot, count + later_count, total + shifted_total, squares

    def add_weighted(self, total: State, state: State, weight: Value) -> State:
        return self.combine(total, (*state[:-3], *(member * weight for member in state[-3:])))

    def _spread(self, state: State) -> Value:
        pivot, *_, count, total, squares = state
        # The divider is the slowest unit here, so one reciprocal serves for both the count and the freedom.
        freedom = count - self.correction
        reciprocal = 1.0 / (count * freedom)
        scatter = (squares - total * (total * (freedom * reciprocal))).clamp(min=0.0)
        # An infinite pivot alone in its group has met no subtraction yet, and must give NaN as well.
        variance = intrinsic("fmuladd", pivot, 0.0, scatter) * (count * reciprocal)
        return intrinsic("sqrt", variance) if self.root else variance

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        return (where(state[-3] > self.fewest, self._spread(state), self.empty),)


@dataclass(frozen=True)
class WeighMoments(Variance):
    """A group gives each of its elements x the gradient `slope * (x - mean)`.

    This leaves `slope` and `slope * mean`, given the gradient of the group's result.
    """

    @property
    def signature(self) -> Signature:
        return Signature((self.dtype,), (self.dtype,), (self.lane, self.lane))

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        pivot, count, total, _ = state
        mean, spread, freedom = pivot + total / count, self._spread(state), count - self.correction
        gradient, flows = convert(companions[0], self.lane), count > self.fewest
        if self.root:
            slope, flows = gradient / (freedom * spread), flows & (spread != 0.0)
        else:
            slope = (gradient + gradient) / freedom
        # A group with an infinity has NaN for its gradient. So has one that overflowed, until it is redone.
        return where(flows, slope, 0.0), where(flows, slope * where(spread < math.inf, mean, math.nan), 0.0)


@dataclass(frozen=True)
class SpreadMoments(SpreadTwo):
    """Adds up what `WeighMoments` left for the groups of an element, and applies it to the element."""

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        slope, offset = state
        # An element that is in no group gets 0, even if it is infinite.
        return (where(slope == 0.0, 0.0, slope * convert(companions[0], self.lane)) - offset,)


@implements(reductions.Variance, reductions.Deviation)
def _moments(request: Request) -> tuple[Reducer, ...]:
    types = request.dtype, DType.float64
    fields = (
        *types,
        request.result_dtype,
        request.reduction.is_root,
        float(request.reduction.correction),
        float(request.reduction.value_if_empty),
        max(float(request.reduction.correction), request.fewest),
    )
    return (WeighMoments(*fields), SpreadMoments(*types)) if request.backward else (Variance(*fields),)
