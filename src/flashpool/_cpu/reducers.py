"""Reductions, each an associative operation on states, so that a kernel may group its windows as it likes."""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from flashpool._cpu.jit.floats import convert
from flashpool._cpu.jit.function import current
from flashpool._cpu.jit.values import Operand, Value, Width, constant, integer_like, intrinsic, typed, where
from flashpool._cpu.windows import Place

State: TypeAlias = tuple[Value, ...]


def choose(condition: Operand, chosen: State, other: State) -> State:
    return tuple(where(condition, *pair) for pair in zip(chosen, other, strict=True))


class Signature(NamedTuple):
    """The dtypes of a kernel's tensors, in the order that it takes them."""

    sources: tuple[torch.dtype, ...]
    companions: tuple[torch.dtype, ...]  # read at each target
    results: tuple[torch.dtype, ...]


@dataclass(frozen=True)
class Reducer:
    """A source is entered and marked with its place, states combine, and the last leaves as results."""

    dtype: torch.dtype
    lane: torch.dtype  # what is computed in; every member of a state is this wide

    @property
    def signature(self) -> Signature:
        return Signature((self.dtype,), (), (self.dtype,))

    @property
    def members(self) -> tuple[torch.dtype, ...]:
        return (self.lane,)

    @property
    def misses_nan(self) -> bool:
        """Whether the kernel must look out for NaN and report it, for a second run that is `exact`."""
        return False

    @property
    def is_costly(self) -> bool:
        """Whether its code is so long that unrolling would only lengthen the compile."""
        return False

    def identity(self, width: Width) -> State:
        return (constant(0, self.lane, width),)

    def enter(self, *values: Value) -> State:
        return tuple(convert(value, self.lane) for value in values)

    def keep(self, condition: Operand, state: State) -> State:
        """An entered state whose other lanes count for nothing."""
        return choose(condition, state, self.identity(state[0].width))

    def mark(self, state: State, source: Place, target: Place) -> State:
        return state

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        """`ordered` says that all of `earlier` precedes all of `later` in row-major order."""
        return (earlier[0] + later[0],)

    def absorb(self, total: State, entered: State, source: Place, target: Place) -> State:
        """Marks a source and combines it with those before it."""
        return self.combine(total, self.mark(entered, source, target))

    def leave(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        return state


@dataclass(frozen=True)
class Mean(Reducer):
    def leave(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        (total,), divisor = state, target.divisor
        if self.lane.is_floating_point:
            # Adding zero makes the mean of negative zeros positive.
            return ((total + 0.0) / divisor,)
        # These two divisors can trap, and lanes past the last window have any.
        divisor = typed(divisor)
        quotient = total / where((divisor == 0) | (divisor == -1), 1, divisor)
        return (where(divisor == -1, -total, quotient),)


@dataclass(frozen=True)
class Spread(Reducer):
    """The mean's gradient: each window gives every element its share."""

    reciprocal: bool

    def mark(self, state: State, source: Place, target: Place) -> State:
        return (state[0] * source.divisor if self.reciprocal else state[0] / source.divisor,)


@dataclass(frozen=True)
class Route(Reducer):
    """The gradient of max and min: each window gives all to the element that its mask names."""

    mask: torch.dtype

    @property
    def signature(self) -> Signature:
        return Signature((self.dtype, self.mask), (), (self.dtype,))

    def enter(self, *values: Value) -> State:
        gradient, mask = values
        return convert(gradient, self.lane), mask.to(integer_like(self.lane))

    def keep(self, condition: Operand, state: State) -> State:
        return where(condition, state[0], 0.0), state[1]

    def mark(self, state: State, source: Place, target: Place) -> State:
        gradient, mask = state
        return (where(mask == target.tag - source.tag, gradient, 0.0),)

    def absorb(self, total: State, entered: State, source: Place, target: Place) -> State:
        if not current().isa.has_masks:
            return super().absorb(total, entered, source, target)
        gradient, mask = entered
        return (where(mask == target.tag - source.tag, total[0] + gradient, total[0]),)


@dataclass(frozen=True)
class Extremum(Reducer):
    """Max or min. x86's own instruction drops NaN, and watching for one costs less than handling it."""

    largest: bool
    exact: bool

    @property
    def misses_nan(self) -> bool:
        return self.lane.is_floating_point and not self.exact

    @property
    def _worst(self) -> float:
        limits = (
            (-math.inf, math.inf)
            if self.lane.is_floating_point
            else (torch.iinfo(self.lane).min, torch.iinfo(self.lane).max)
        )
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

    def leave(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        return (convert(state[0], self.dtype, exact=True),)


@dataclass(frozen=True)
class HalfExtremum(Reducer):
    """Max or min of 16-bit floats as integer keys, which fit twice the lanes of a float32.

    Keys are in the order of the values, with negative NaNs rotated from the bottom to the top.
    """

    largest: bool

    @property
    def _rotation(self) -> int:
        return 0x03FF if self.dtype is torch.float16 else 0x007F

    def _order(self, bits: Value) -> Value:
        return bits ^ ((bits >> 15) & 0x7FFF)

    def identity(self, width: Width) -> State:
        return (constant(-(2**15), self.lane, width),)

    def enter(self, *values: Value) -> State:
        ordered = self._order(values[0].view(self.lane))
        return ((ordered if self.largest else ~ordered) - self._rotation,)

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        return (earlier[0].clamp(min=later[0]),)

    def leave(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        ordered = state[0] + self._rotation
        return (self._order(ordered if self.largest else ~ordered).view(self.dtype),)


@dataclass(frozen=True)
class TaggedExtremum(Extremum):
    """Max or min with the winner's tag. A tie goes to the first element, and the last NaN beats all."""

    mask: torch.dtype

    @property
    def signature(self) -> Signature:
        return Signature((self.dtype,), (), (self.dtype, self.mask))

    @property
    def members(self) -> tuple[torch.dtype, ...]:
        return self.lane, integer_like(self.lane)

    def identity(self, width: Width) -> State:
        return constant(self._worst, self.lane, width), constant(0, self.members[1], width)

    def enter(self, *values: Value) -> State:
        return convert(values[0], self.lane), constant(0, self.members[1], values[0].width)

    def keep(self, condition: Operand, state: State) -> State:
        return where(condition, state[0], self._worst), state[1]

    def mark(self, state: State, source: Place, target: Place) -> State:
        return state[0], state[1] + source.tag

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        (holder, holder_tag), (challenger, tag) = earlier, later
        wins = self._beats(challenger, holder)
        kept = holder_tag if ordered else where(challenger == holder, holder_tag.clamp(max=tag), holder_tag)
        if self.exact and self.lane.is_floating_point:
            is_nan = challenger != challenger
            wins |= is_nan if ordered else is_nan & ((holder == holder) | (tag > holder_tag))
        return where(wins, challenger, holder), where(wins, tag, kept)

    def leave(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        value, tag = state
        # Padding can only have won a window that holds nothing better, where the first real element is due.
        tag = where(value == self._worst, target.first, tag)
        return convert(value, self.dtype, exact=True), tag - target.tag


@dataclass(frozen=True)
class Stage(Reducer):
    """One of two kernels that share a reduction. The first hands its states to the second in tensors."""

    whole: Reducer
    is_first: bool

    @property
    def signature(self) -> Signature:
        if self.is_first:
            return Signature(self.whole.signature.sources, (), self.members)
        return self.whole.signature._replace(sources=self.members)

    @property
    def members(self) -> tuple[torch.dtype, ...]:
        return self.whole.members

    @property
    def misses_nan(self) -> bool:
        return self.is_first and self.whole.misses_nan

    @property
    def is_costly(self) -> bool:
        return self.whole.is_costly

    def identity(self, width: Width) -> State:
        return self.whole.identity(width)

    def enter(self, *values: Value) -> State:
        return self.whole.enter(*values) if self.is_first else values

    def mark(self, state: State, source: Place, target: Place) -> State:
        return self.whole.mark(state, source, target) if self.is_first else state

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        return self.whole.combine(earlier, later, ordered)

    def leave(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        return state if self.is_first else self.whole.leave(state, target, *companions)
