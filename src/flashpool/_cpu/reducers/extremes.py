"""Max and min, with or without a record of the winner, and the gradient that follows that record."""

import math
from dataclasses import dataclass

from flashpool._core import reductions
from flashpool._core.contract import Declined
from flashpool._core.dtypes import HALVES, DType, in_dtype
from flashpool._core.reductions import Ties
from flashpool._cpu.reducers import ties
from flashpool._cpu.reducers.base import (
    Needs,
    Place,
    Reducer,
    Request,
    Signature,
    State,
    Wrapper,
    float_lane,
    implements,
)
from flashpool._jit.floats import convert
from flashpool._jit.function import current
from flashpool._jit.values import Operand, Value, Width, constant, integer_like, intrinsic, where


@dataclass(frozen=True)
class Route(Reducer):
    """The gradient of max and min: each window gives all to its winner.

    `add_position` compares a winner's entry with the target's own position. So neighbouring targets cannot
    share a partial result, which rules out most strategies.
    """

    winners: DType

    @property
    def needs(self) -> Needs:
        return Needs(tag=True)

    @property
    def signature(self) -> Signature:
        return Signature((self.dtype, self.winners), (), (self.dtype,))

    def lift(self, *values: Value) -> State:
        gradient, winners = values
        return convert(gradient, self.lane), convert(winners, integer_like(self.lane))

    def keep(self, condition: Operand, state: State) -> State:
        return where(condition, state[0], 0.0), state[1]

    def add_position(self, state: State, source: Place, target: Place) -> State:
        gradient, winners = state
        return (where(winners == target.tag - source.tag, gradient, 0.0),)

    def absorb(self, total: State, lifted: State, source: Place, target: Place) -> State:
        if not current().isa.has_masks:
            return super().absorb(total, lifted, source, target)
        gradient, winners = lifted
        return (where(winners == target.tag - source.tag, total[0] + gradient, total[0]),)


@dataclass(frozen=True)
class Extremum(Reducer):
    """Max or min. x86's own instruction drops NaN, and watching for one costs less than handling it."""

    largest: bool
    exact: bool

    @property
    def misses_nan(self) -> bool:
        return self.lane.is_floating_point and not self.exact

    @property
    def is_idempotent(self) -> bool:
        return True

    @property
    def _worst(self) -> float:
        limits = (-math.inf, math.inf) if self.lane.is_floating_point else (self.lane.min, self.lane.max)
        return limits[0] if self.largest else limits[1]

    def _beats(self, challenger: Value, holder: Value) -> Value:
        return challenger > holder if self.largest else challenger < holder

    def identity(self, width: Width) -> State:
        return (constant(self._worst, self.lane, width),)

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        (holder,), (challenger,) = earlier, later
        if self.lane.is_floating_point and current().isa.is_arm:
            return (intrinsic("maximum" if self.largest else "minimum", holder, challenger),)
        wins = self._beats(challenger, holder)
        if self.exact and self.lane.is_floating_point:
            wins |= challenger != challenger
        return (where(wins, challenger, holder),)

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        return (convert(state[0], self.dtype, exact=True),)


@dataclass(frozen=True)
class HalfExtremum(Reducer):
    """Max or min of 16-bit floats as integer keys, which fit twice the lanes of a float32.

    Keys are in the order of the values, with negative NaNs rotated from the bottom to the top.
    """

    largest: bool

    @property
    def is_idempotent(self) -> bool:
        return True

    @property
    def _rotation(self) -> int:
        return 0x03FF if self.dtype is DType.float16 else 0x007F

    def _order(self, bits: Value) -> Value:
        return bits ^ ((bits >> 15) & 0x7FFF)

    def identity(self, width: Width) -> State:
        return (constant(-(2**15), self.lane, width),)

    def lift(self, *values: Value) -> State:
        ordered = self._order(values[0].view(self.lane))
        return ((ordered if self.largest else ~ordered) - self._rotation,)

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        return (earlier[0].clamp(min=later[0]),)

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        ordered = state[0] + self._rotation
        return (self._order(ordered if self.largest else ~ordered).view(self.dtype),)


@dataclass(frozen=True)
class TaggedExtremum(Extremum):
    """Max or min with the winner's tag. A tie goes to the first element, and the last NaN beats all."""

    winners: DType

    @property
    def needs(self) -> Needs:
        return Needs(tag=True)

    @property
    def signature(self) -> Signature:
        return Signature((self.dtype,), (), (self.dtype, self.winners))

    @property
    def members(self) -> tuple[DType, ...]:
        return self.lane, integer_like(self.lane)

    def identity(self, width: Width) -> State:
        return constant(self._worst, self.lane, width), constant(0, self.members[1], width)

    def lift(self, *values: Value) -> State:
        return convert(values[0], self.lane), constant(0, self.members[1], values[0].width)

    def keep(self, condition: Operand, state: State) -> State:
        return where(condition, state[0], self._worst), state[1]

    def add_position(self, state: State, source: Place, target: Place) -> State:
        return state[0], state[1] + source.tag

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        (holder, holder_tag), (challenger, tag) = earlier, later
        wins, is_plain = self._beats(challenger, holder), not (self.exact and self.lane.is_floating_point)
        if is_plain and not ordered and not current().isa.has_masks:
            # Without mask registers a selection is slow. So the loser's tag gets all its bits set, which
            # makes it the larger as an unsigned number.
            unsigned = DType.uint32 if self.lane.itemsize == 4 else DType.uint64
            first = (holder_tag | -wins.to(tag.dtype)).to(unsigned)
            second = (tag | -self._beats(holder, challenger).to(tag.dtype)).to(unsigned)
            return where(wins, challenger, holder), first.clamp(max=second).to(tag.dtype)
        kept = holder_tag if ordered else where(challenger == holder, holder_tag.clamp(max=tag), holder_tag)
        if not is_plain:
            is_nan = challenger != challenger
            wins |= is_nan if ordered else is_nan & ((holder == holder) | (tag > holder_tag))
        return where(wins, challenger, holder), where(wins, tag, kept)

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        value, tag = state
        # Padding can only have won a window that holds nothing better, where the first real element is due.
        tag = where(value == self._worst, target.first, tag)
        return convert(value, self.dtype, exact=True), tag - target.tag


@dataclass(frozen=True)
class Witnessed(Wrapper):
    """Max or min where elements may be left out. A last member holds the least tag of those that count.

    That tells a window with nothing left from one whose elements are all as bad as can be, and in the
    second case names the element that must win.
    """

    empty: Operand

    @property
    def members(self) -> tuple[DType, ...]:
        return *self.inner.members, integer_like(self.lane)

    @property
    def _nobody(self) -> int:
        return integer_like(self.lane).max

    def identity(self, width: Width) -> State:
        return *self.inner.identity(width), constant(self._nobody, integer_like(self.lane), width)

    def lift(self, *values: Value) -> State:
        return *self.inner.lift(*values), constant(0, integer_like(self.lane), values[0].width)

    def add_position(self, state: State, source: Place, target: Place) -> State:
        first = (
            where(state[-1] == self._nobody, state[-1], state[-1] + source.tag)
            if self.needs.tag
            else state[-1]
        )
        return *self.inner.add_position(state[:-1], source, target), first

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        return *self.inner.combine(earlier[:-1], later[:-1], ordered), earlier[-1].clamp(max=later[-1])

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        value, *entry = self.inner.finalize(state[:-1], target._replace(first=state[-1]))
        nothing = state[-1] == self._nobody
        # -1 is `WinnerFormat.nothing`, in an entry of any width.
        return where(nothing, convert(self.empty, value.dtype), value), *(
            where(nothing, -1, each) for each in entry
        )


@implements(reductions.Max, reductions.Min)
def _extreme(request: Request) -> tuple[Reducer, ...]:
    reduction = request.reduction
    if request.backward and reduction.ties is not Ties.FIRST:
        return ties.sharing(request, reduction.largest, reduction.ties is Ties.SHARED_WITH_ZERO)
    reducer = _plain_extreme(reduction.largest, request)
    # With `min_count` the elements are counted, which tells an empty group too.
    if request.omits and (request.winners is not None or not reduction.min_count):
        empty = in_dtype(request.reduction.value_if_empty, request.dtype)
        return (Witnessed(reducer.dtype, reducer.lane, reducer, empty),)
    return (reducer,)


def _plain_extreme(largest: bool, request: Request) -> Reducer:
    dtype, winners = request.dtype, request.winners
    if winners is None and not request.reduction.min_count:
        if dtype in HALVES:
            return HalfExtremum(dtype, DType.int16, largest)
        return Extremum(dtype, dtype, largest, request.exact)
    if request.backward and winners is not None:
        return Route(dtype, float_lane(dtype), winners)
    # A value and its tag, or its count, go in lanes of one size, so that one comparison selects both.
    lane = DType.float64 if dtype.itemsize == 8 or request.wide else DType.float32
    if not dtype.is_floating_point:
        lane = dtype if dtype.itemsize == lane.itemsize else integer_like(lane)
    if winners is None:
        return Extremum(dtype, lane, largest, request.exact)
    return TaggedExtremum(dtype, lane, largest, request.exact, winners)


@implements(reductions.Median, reductions.Quantile, reductions.Mode)
def _other_selection(request: Request) -> tuple[Reducer, ...]:
    """These select too, so their gradient is routed in the same way."""
    if not request.backward:
        raise Declined(f"the {request.reduction.name} is not associative, so it has no reducer")
    return (_plain_extreme(True, request),)
