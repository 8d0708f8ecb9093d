"""The linear reductions. Backward, each element adds up its share of the groups that hold it."""

import math
from dataclasses import dataclass

from flashpool._core import reductions
from flashpool._core.dtypes import DType
from flashpool._cpu.reducers.base import Needs, Place, Reducer, Request, Signature, State, implements
from flashpool._jit.control import Variable, both
from flashpool._jit.floats import convert
from flashpool._jit.values import Operand, Value, Width, constant, typed, where


@dataclass(frozen=True)
class Total(Reducer):
    """Adds up its sources, and leaves the total in any dtype."""

    result: DType

    @property
    def signature(self) -> Signature:
        return Signature((self.dtype,), (), (self.result,))

    @property
    def members(self) -> tuple[DType, ...]:
        return (self.lane,) * self.parts

    @property
    def rounds(self) -> bool:
        return self.lane is DType.float32

    def identity(self, width: Width) -> State:
        return (constant(0, self.lane, width),) * len(self.members)

    def lift(self, *values: Value) -> State:
        return self.split(values[0])

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        return tuple(left + right for left, right in zip(earlier, later, strict=True))

    def _total(self, state: State) -> Value:
        return sum(state[1 : self.parts], start=state[0])


@dataclass(frozen=True)
class Mean(Total):
    @property
    def needs(self) -> Needs:
        return Needs(divisor=True)

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        total, divisor = self._total(state), target.divisor
        if self.lane.is_floating_point:
            # Adding zero makes the mean of negative zeros positive.
            return ((total + 0.0) / divisor,)
        # These two divisors can trap, and lanes past the last window have any.
        divisor = typed(divisor)
        safe, quotient = where((divisor == 0) | (divisor == -1), 1, divisor), Variable(total)
        # Integers divide one lane at a time. If a float64 holds the total, its quotient truncates alike.
        for is_huge in both((~(total + 2**52).within(2**53)).any(), rarely=True):
            quotient.value = total / safe if is_huge else total.to(DType.float64) / safe.to(DType.float64)
        return (where(divisor == -1, -total, quotient.value),)


@dataclass(frozen=True)
class Spread(Total):
    """The mean's gradient: each window gives every element its share."""

    reciprocal: bool

    @property
    def needs(self) -> Needs:
        return Needs(divisor=True, reciprocal=self.reciprocal)

    def add_position(self, state: State, source: Place, target: Place) -> State:
        return (state[0] * source.divisor if self.reciprocal else state[0] / source.divisor,)


@dataclass(frozen=True)
class Sum(Total):
    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        # Adding zero makes the sum of negative zeros positive, as PyTorch's is.
        return (self._total(state) + 0.0,) if self.lane.is_floating_point else state


@dataclass(frozen=True)
class WeighByCount(Reducer):
    """The first pass of a gradient that depends on how many elements count. It leaves what each gets."""

    reads_input: bool  # or else only the mask
    divides: bool
    fewest: Operand

    @property
    def signature(self) -> Signature:
        return Signature((self.dtype,) if self.reads_input else (), (self.dtype,), (self.lane,))

    @property
    def rounds(self) -> bool:
        return self.lane is DType.float32

    @property
    def counts(self) -> bool:
        return True

    def lift(self, *values: Value) -> State:
        return (constant(1, self.lane, values[0].width),)

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        (count,), gradient = state, convert(companions[0], self.lane)
        return (where(count > self.fewest, gradient / count if self.divides else gradient, 0.0),)


def _by_count(request: Request, divides: bool) -> tuple[Reducer, ...]:
    lane, reduction = request.sum_lane, request.reduction
    # Weights may add up to less than nothing in a sum, whose elements are then counted by a wrapper.
    fewest = -math.inf if request.weighted and not divides else request.fewest
    reads_input = reduction.skip_nan or not reduction.masked
    return WeighByCount(request.dtype, lane, reads_input, divides, fewest), Sum(lane, lane, request.dtype)


@implements(reductions.Sum)
def _sum(request: Request) -> tuple[Reducer, ...]:
    """A sum is its own gradient: each element adds up those of its groups."""
    if request.backward and request.reduction.min_count:
        return _by_count(request, divides=False)
    return (Sum(request.dtype, request.sum_lane, request.result_dtype),)


@dataclass(frozen=True)
class CountedMean(Total):
    """A mean that counts its own elements, since some may have been left out."""

    empty: Operand
    fewest: Operand = 0.0

    @property
    def counts(self) -> bool:
        return True

    @property
    def members(self) -> tuple[DType, ...]:
        return *super().members, self.lane

    def lift(self, *values: Value) -> State:
        return *super().lift(*values), constant(1, self.lane, values[0].width)

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        total, count = self._total(state), state[-1]
        return (where(count <= self.fewest, typed(self.empty, self.lane), (total + 0.0) / count),)


@implements(reductions.Mean)
def _mean(request: Request) -> tuple[Reducer, ...]:
    types = request.dtype, request.sum_lane, request.result_dtype
    if request.omits and request.backward:
        return _by_count(request, divides=True)
    if request.omits:
        return (CountedMean(*types, float(request.reduction.value_if_empty), request.fewest),)
    # Where an element has a share of many windows, a division for each would cost more than the memory does.
    return (Spread(*types, reciprocal=request.overlapping) if request.backward else Mean(*types),)
