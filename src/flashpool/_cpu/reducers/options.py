"""What all reductions share, as wrappers of their reducers: `mask`, `skip_nan`, `min_count`, and dtypes."""

import functools
import operator
from dataclasses import dataclass, replace

from flashpool._core.dtypes import DType, in_dtype
from flashpool._cpu.reducers.base import (
    Place,
    Reducer,
    Request,
    Signature,
    State,
    Wrapper,
    float_lane,
    plain_reducers,
)
from flashpool._jit.floats import convert, nearest
from flashpool._jit.values import Operand, Value, Width, constant, integer_like, where


@dataclass(frozen=True)
class _Screened(Wrapper):
    has_mask: bool
    skip_nan: bool
    # Read at run time. Given a constant, LLVM compares the bytes and widens the answer anew for each member.
    false: Operand = 0

    def _counts(self, values: tuple[Value, ...]) -> Value:
        """The element is the first of the values, and its byte of the mask the last."""
        conditions = [values[-1].to(integer_like(self.lane)) != self.false] if self.has_mask else []
        if self.skip_nan:
            number = convert(values[0], float_lane(values[0].dtype))
            conditions.append(number == number)
        return functools.reduce(operator.and_, conditions)


@dataclass(frozen=True)
class Masked(_Screened):
    """Leaves elements out as they are loaded: those that a last source marks with 0, or NaNs, or both."""

    @property
    def signature(self) -> Signature:
        sources, companions, results = self.inner.signature
        return Signature((*sources, DType.uint8) if self.has_mask else sources, companions, results)

    @property
    def misses_nan(self) -> bool:
        return self.inner.misses_nan and not self.skip_nan

    def lift(self, *values: Value) -> State:
        return self.keep(self._counts(values), self.inner.lift(values[0]))


@dataclass(frozen=True)
class MaskedGradient(_Screened):
    """The last pass of a gradient, which gives 0 to the elements that were left out."""

    @property
    def signature(self) -> Signature:
        sources, companions, results = self.inner.signature
        companions = results if self.skip_nan else companions  # The input has the dtype of its gradient.
        return Signature(sources, (*companions, DType.uint8) if self.has_mask else companions, results)

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        (gradient,) = self.inner.finalize(state, target, *companions[: len(self.inner.signature.companions)])
        return (where(self._counts(companions), gradient, 0.0),)


@dataclass(frozen=True)
class Counted(Wrapper):
    """Applies `min_count`. A last member counts the elements, and stops short of overflowing."""

    least: Operand
    empty: Operand
    spread: Reducer | None = None  # backward, the reducer of the next pass, whose identity stands for `empty`

    @property
    def _count(self) -> DType:
        return DType.uint64 if self.lane.itemsize == 8 else DType.uint32

    @property
    def members(self) -> tuple[DType, ...]:
        return *self.inner.members, self._count

    @property
    def is_idempotent(self) -> bool:
        return False

    def _both(self, earlier: State, later: State) -> Value:
        total = earlier[-1] + later[-1]
        return total if self.lane.itemsize == 8 else total.clamp(max=DType.int32.max)

    def identity(self, width: Width) -> State:
        return *self.inner.identity(width), constant(0, self._count, width)

    def lift(self, *values: Value) -> State:
        return *self.inner.lift(*values), constant(1, self._count, values[0].width)

    def add_position(self, state: State, source: Place, target: Place) -> State:
        return *self.inner.add_position(state[:-1], source, target), state[-1]

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        return *self.inner.combine(earlier[:-1], later[:-1], ordered), self._both(earlier, later)

    def add_weighted(self, total: State, state: State, weight: Value) -> State:
        return *self.inner.add_weighted(total[:-1], state[:-1], weight), self._both(total, state)

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        results, is_few = self.inner.finalize(state[:-1], target, *companions), state[-1] < self.least
        if self.spread is not None:
            instead: tuple[Operand, ...] = self.spread.identity(is_few.width)
        else:
            # -1 is `WinnerFormat.nothing`, in an entry of any width.
            instead = convert(self.empty, results[0].dtype), -1
        return tuple(where(is_few, other, result) for result, other in zip(results, instead, strict=False))


@dataclass(frozen=True)
class OfBools(Wrapper):
    """Any byte but 0 is True, and counts as 1. Pillow, for one, stores True as 255."""

    def lift(self, *values: Value) -> State:
        return self.inner.lift(values[0].clamp(max=1))


@dataclass(frozen=True)
class Rounded(Wrapper):
    """Stores a float result as the nearest value of an integer type."""

    result: DType

    @property
    def signature(self) -> Signature:
        return self.inner.signature._replace(
            results=(DType.uint8 if self.result is DType.bool else self.result,)
        )

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        return (nearest(self.inner.finalize(state, target, *companions)[0], self.result),)


def _rounded(request: Request) -> Reducer:
    """float32 serves if it holds each sum, and no quotient can be rounded onto a half on the way."""
    dtype, result = request.dtype, request.result_dtype
    is_narrow = not (dtype.is_floating_point or request.weighted) and result.itemsize <= 2
    floats = DType.float32 if is_narrow and request.taps * (dtype.max + 1) <= 2**23 else DType.float64
    (inner,) = reducers_for(
        request._replace(reduction=replace(request.reduction, result_dtype=floats, to_nearest=False))
    )
    return Rounded(inner.dtype, inner.lane, inner, result)


def reducers_for(request: Request) -> tuple[Reducer, ...]:
    """The reducer of each pass, with the reduction's options."""
    if request.reduction.to_nearest:
        return (_rounded(request),)
    if request.backward and request.reduction.selects:  # The winners, or the caller, have dealt with those.
        request = request._replace(reduction=request.reduction.of_every_element(), uneven=False)
    reduction, is_bool = request.reduction, request.dtype is DType.bool
    passes = list(plain_reducers(request._replace(dtype=DType.uint8) if is_bool else request))
    is_screened, screen = reduction.masked or reduction.skip_nan, (reduction.masked, reduction.skip_nan)
    if not request.backward or len(passes) == 2:
        first, spread = passes[0], passes[1] if request.backward else None
        needs_count = reduction.min_count and (request.weighted or not first.counts)
        types = first.dtype, first.lane
        first = OfBools(*types, first) if is_bool and not reduction.selects else first
        if needs_count:
            empty = in_dtype(reduction.value_if_empty, request.result_dtype)
            first = Counted(*types, first, reduction.min_count, empty, spread)
        passes[0] = Masked(*types, first, *screen) if is_screened else first
    if request.backward and is_screened:
        passes[-1] = MaskedGradient(passes[-1].dtype, passes[-1].lane, passes[-1], *screen)
    return tuple(passes)
