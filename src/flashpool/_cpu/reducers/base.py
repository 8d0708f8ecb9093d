"""What every reducer is, and the table that finds the reducers of a reduction.

A reducer is an associative operation on states, so a kernel may group its elements as it likes. Its methods
run while a kernel is being written, and each writes the instructions of one stage:

    source --lift--> state --add_position--> state --combine--> state --finalize--> results
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from flashpool._core.contract import Declined
from flashpool._core.dtypes import HALVES, DType
from flashpool._core.geometry import Index
from flashpool._core.reductions import Reduction
from flashpool._jit.floats import convert, small_to_float64
from flashpool._jit.values import Operand, Value, Width, constant, intrinsic, where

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
        return 2 if self.dtype in (DType.int64, DType.uint64) and self.lane.is_floating_point else 1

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

    @property
    def counts(self) -> bool:
        """Whether it counts its elements anyway, and so applies `min_count` by itself."""
        return False

    def identity(self, width: Width) -> State:
        return (constant(0, self.lane, width),)

    def lift(self, *values: Value) -> State:
        return tuple(convert(value, self.lane) for value in values)

    def split(self, value: Value) -> State:
        """An element as `parts` that add up to it. A float64 rounds an int64, but holds its halves."""
        if self.parts == 1:
            return (convert(value, self.lane),)
        if not value.dtype.is_signed:
            high, low = (half.to(DType.int64) for half in (value >> 32, value & 0xFFFFFFFF))
            return small_to_float64(high) * 2.0**32, small_to_float64(low)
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

    def add_weighted(self, total: State, state: State, weight: Value) -> State:
        """Combines a state whose elements each count `weight` times. This serves any state of plain sums."""
        return tuple(
            intrinsic("fmuladd", member, weight, held) for held, member in zip(total, state, strict=True)
        )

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

    def add_weighted(self, total: State, state: State, weight: Value) -> State:
        return self.inner.add_weighted(total, state, weight)

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        return self.inner.finalize(state, target, *companions)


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
    weighted: bool = False  # `add_weighted` will be called, so a state's count is a weight
    uneven: bool = False  # a footprint or weights meet padding, so geometry does not say what a group holds

    @property
    def omits(self) -> bool:
        """Whether a group must count its own elements, and may have none."""
        return bool(self.reduction.omits) or self.uneven

    @property
    def fewest(self) -> float:
        """For a reducer that `counts`: a group with no more than this is empty."""
        return 0.0 if self.weighted else float(max(self.reduction.min_count - 1, 0))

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


def plain_reducers(request: Request) -> tuple[Reducer, ...]:
    """They take no notice of a mask or of NaN."""
    if type(request.reduction) not in _MAKERS:
        raise Declined(f"there is no reducer for {request.reduction.name}")
    return _MAKERS[type(request.reduction)](request)
