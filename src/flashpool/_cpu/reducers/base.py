"""What every reducer is, and the table that finds the reducers of a reduction.

A reducer is an associative operation on states, so a kernel may group its elements as it likes. Its methods
run while a kernel is being written, and each writes the instructions of one stage:

    source --lift--> state --add_position--> state --combine--> state --finalize--> results
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from flashpool._core.contract import Declined
from flashpool._core.dtypes import HALVES, DType
from flashpool._core.geometry import Index
from flashpool._core.reductions import Reduction
from flashpool._jit.floats import convert, small_to_float64
from flashpool._jit.values import Operand, Value, Width, constant, integer_like, where

State: TypeAlias = tuple[Value, ...]


class Place(NamedTuple):
    """What a reduction may need to know of an element or a window.

    Elements are numbered so that an element's `tag` less its window's is the winner's entry for it. That
    numbering is a sum over the axes and a divisor is a product, so each axis can be applied by itself.
    """

    tag: Index = 0
    first: Index = 0  # the tag of a window's first real element
    divisor: Index = 1


class Needs(NamedTuple):
    """What a reducer reads of a `Place`. A kernel works out nothing else."""

    tag: bool = False
    divisor: bool = False
    reciprocal: bool = False  # the divisor comes as 1 / divisor


def join(*places: Place) -> Place:
    tags, firsts, divisors = zip(*places, strict=True)
    return Place(sum(tags), sum(firsts), math.prod(divisors))


def choose(condition: Operand, chosen: State, other: State) -> State:
    return tuple(where(condition, *pair) for pair in zip(chosen, other, strict=True))


class Signature(NamedTuple):
    """The dtypes of a kernel's tensors, in the order that it takes them."""

    sources: tuple[DType, ...]
    companions: tuple[DType, ...]  # read at each target
    results: tuple[DType, ...]


@dataclass(frozen=True)
class Reducer:
    """As it stands this is a sum. A subclass overrides the stages in which it differs."""

    dtype: DType
    lane: DType  # what is computed in; every member of a state is this wide

    @property
    def signature(self) -> Signature:
        return Signature((self.dtype,), (), (self.dtype,))

    @property
    def members(self) -> tuple[DType, ...]:
        return (self.lane,)

    @property
    def parts(self) -> int:
        """How many lanes hold one element without rounding it: see `split`."""
        return 2 if self.dtype is DType.int64 and self.lane.is_floating_point else 1

    @property
    def misses_nan(self) -> bool:
        """Whether the kernel must look out for NaN and report it, for a second run that is `exact`."""
        return False

    @property
    def is_costly(self) -> bool:
        """Whether its code is so long that unrolling would only lengthen the compile."""
        return False

    @property
    def is_idempotent(self) -> bool:
        """Whether a source may be combined twice, so that a window can be made of parts that overlap."""
        return False

    @property
    def needs(self) -> Needs:
        return Needs()

    @property
    def rounds(self) -> bool:
        """Whether each `combine` adds an error in float32, so that long chains of them must be avoided."""
        return False

    def identity(self, width: Width) -> State:
        return (constant(0, self.lane, width),)

    def lift(self, *values: Value) -> State:
        return tuple(convert(value, self.lane) for value in values)

    def split(self, value: Value) -> State:
        """An element as `parts` that add up to it. A float64 rounds an int64, but holds its halves."""
        if self.parts == 1:
            return (convert(value, self.lane),)
        # The low half is signed, so a small negative number is not the difference of two large ones.
        high = ((value >> 31) + 1) >> 1
        return small_to_float64(high) * 2.0**32, small_to_float64(value - (high << 32))

    def keep(self, condition: Operand, state: State) -> State:
        """A lifted state whose other lanes count for nothing."""
        return choose(condition, state, self.identity(state[0].width))

    def add_position(self, state: State, source: Place, target: Place) -> State:
        return state

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        """`ordered` says that all of `earlier` precedes all of `later` in row-major order."""
        return (earlier[0] + later[0],)

    def absorb(self, total: State, lifted: State, source: Place, target: Place) -> State:
        """Adds a source's position, and combines it with those before it."""
        return self.combine(total, self.add_position(lifted, source, target))

    def screen(self, *companions: Value) -> State:
        """If it `misses_nan`, a state that is NaN where the companions call for the `exact` run too."""
        return self.identity(companions[0].width)

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        return state


@dataclass(frozen=True)
class SpreadTwo(Reducer):
    """The last pass of a gradient. It adds up two numbers from each group. The element is a companion."""

    @property
    def signature(self) -> Signature:
        return Signature(self.members, (self.dtype,), (self.dtype,))

    @property
    def members(self) -> tuple[DType, ...]:
        return self.lane, self.lane

    def identity(self, width: Width) -> State:
        return (constant(0, self.lane, width),) * 2

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        return earlier[0] + later[0], earlier[1] + later[1]


@dataclass(frozen=True)
class Wrapper(Reducer):
    """Does as another reducer does, except in the stages that a subclass overrides."""

    inner: Reducer

    @property
    def signature(self) -> Signature:
        return self.inner.signature

    @property
    def members(self) -> tuple[DType, ...]:
        return self.inner.members

    @property
    def misses_nan(self) -> bool:
        return self.inner.misses_nan

    @property
    def is_costly(self) -> bool:
        return self.inner.is_costly

    @property
    def is_idempotent(self) -> bool:
        return self.inner.is_idempotent

    @property
    def needs(self) -> Needs:
        return self.inner.needs

    @property
    def rounds(self) -> bool:
        return self.inner.rounds

    def identity(self, width: Width) -> State:
        return self.inner.identity(width)

    def lift(self, *values: Value) -> State:
        return self.inner.lift(*values)

    def add_position(self, state: State, source: Place, target: Place) -> State:
        return self.inner.add_position(state, source, target)

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        return self.inner.combine(earlier, later, ordered)

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        return self.inner.finalize(state, target, *companions)


@dataclass(frozen=True)
class Masked(Wrapper):
    """Leaves elements out as they are loaded: those that a second source marks with 0, or NaNs, or both."""

    has_mask: bool
    skip_nan: bool
    # Read at run time. Given a constant, LLVM compares the bytes and widens the answer anew for each member.
    false: Operand = 0

    @property
    def signature(self) -> Signature:
        sources, companions, results = self.inner.signature
        return Signature((*sources, DType.uint8) if self.has_mask else sources, companions, results)

    @property
    def misses_nan(self) -> bool:
        return self.inner.misses_nan and not self.skip_nan

    def lift(self, *values: Value) -> State:
        conditions = [values[1].to(integer_like(self.lane)) != self.false] if self.has_mask else []
        if self.skip_nan:
            number = convert(values[0], float_lane(self.dtype))
            conditions.append(number == number)
        return self.keep(functools.reduce(operator.and_, conditions), self.inner.lift(values[0]))


@dataclass(frozen=True)
class OfBools(Wrapper):
    """Any byte but 0 is True, and counts as 1. Pillow, for one, stores True as 255."""

    def lift(self, *values: Value) -> State:
        return self.inner.lift(values[0].clamp(max=1))


class Request(NamedTuple):
    """What a kernel asks of a reduction."""

    reduction: Any
    dtype: DType
    backward: bool = False
    wide: bool = False  # a sum is too long for float32, or a tag too large for 32 bits
    exact: bool = False  # NaN must be handled, and not merely reported
    winners: DType | None = None  # the dtype of the winners' record, if there is one
    overlapping: bool = False  # an element lies in many groups
    taps: int = 1

    @property
    def result_dtype(self) -> DType:
        return self.reduction.result_dtype or self.dtype

    @property
    def sum_lane(self) -> DType:
        """What a sum of the input is computed in."""
        if not self.result_dtype.is_floating_point:
            return DType.int64
        is_narrow = self.dtype is DType.float32 or self.dtype.itemsize <= 2
        needs_more = self.wide or self.result_dtype is DType.float64
        return DType.float32 if is_narrow and not needs_more else DType.float64


def float_lane(dtype: DType) -> DType:
    return DType.float32 if dtype in HALVES else dtype


Maker: TypeAlias = Callable[[Request], tuple[Reducer, ...]]
"""Gives the reducer of each pass over the data. Forward there is one.

Backward, the last one reduces over the groups that hold each element. If the reduction saves its input,
another comes before it: that one goes forward over the input again, and leaves a state for each group.
"""

_MAKERS: dict[type[Reduction], Maker] = {}


def implements(*reductions: type[Reduction]) -> Callable[[Maker], Maker]:
    def enter(maker: Maker) -> Maker:
        _MAKERS.update(dict.fromkeys(reductions, maker))
        return maker

    return enter


def reducers_for(request: Request) -> tuple[Reducer, ...]:
    """Backward takes no notice of a mask or of NaN: the winners, or the caller, have dealt with those."""
    reduction = request.reduction.of_every_element() if request.backward else request.reduction
    if type(reduction) not in _MAKERS:
        raise Declined(f"there is no reducer for {reduction.name}")
    dtype = DType.uint8 if request.dtype is DType.bool else request.dtype
    first, *others = _MAKERS[type(reduction)](request._replace(reduction=reduction, dtype=dtype))
    if request.dtype is DType.bool and not reduction.selects:
        first = OfBools(first.dtype, first.lane, first)
    if reduction.omits:
        first = Masked(first.dtype, first.lane, first, reduction.masked, reduction.skip_nan)
    return first, *others
