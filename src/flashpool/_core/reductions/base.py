"""What every reduction is: a value that carries its own parameters, and the options that all share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import ClassVar, NamedTuple, Protocol, Self

from flashpool._core.dtypes import FLOATS, INTEGERS, DType
from flashpool._core.forms import Array


class Saves(Enum):
    """What forward keeps for backward. The form of the derivatives follows from it."""

    NOTHING = "nothing"  # the reduction is linear, so its gradient does not depend on the input
    WINNERS = "winners"  # it selects one element of each group, which gets the whole gradient
    INPUT = "input"  # any other


class Ties(Enum):
    """Which of the elements that equal a maximum or a minimum get its gradient."""

    FIRST = "first"
    SHARED = "shared"
    # As `scatter_reduce` into zeros, where the 0 that a segment starts from takes a share too if it ties.
    SHARED_WITH_ZERO = "shared_with_zero"


class Grouping(Protocol):
    """The groups of one call, as a derivative is written in them. Each method is differentiable again."""

    @property
    def size(self) -> float:
        """The elements of a whole window."""

    def reduce(self, reduction: "Reduction", elements: Array) -> Array:
        """Another reduction over the same groups."""

    def total(self, elements: Array) -> Array: ...

    def count(self) -> Array:
        """The elements that count in each group, or their weight, as floats that fit the result's shape."""

    def result(self) -> Array:
        """The call's own result, in the dtype that derivatives are worked out in."""


class Term(NamedTuple):
    """A weight for each group times a slope for each element. A factor that is None is 1."""

    weight: Array | None
    slope: Array | None


class Jacobian(NamedTuple):
    """A small change of the input changes a result by the sum over the terms of

        weight * linear(slope * change)

    where `linear` is a linear reduction over the same groups. So no array has an entry for each pair of a
    group and an element, however much the groups overlap.
    """

    linear: "Reduction"
    terms: list[Term]
    stopped: Array | None = None  # the groups through which nothing flows


class PairwiseJacobian(NamedTuple):
    """For a slope that cannot be split into such factors. It is worked out for each element of each group."""

    slope: Callable[[Array, Array], Array]  # of an element, and its group's result


BY_NAME: dict[str, type["Reduction"]] = {}


@dataclass(frozen=True, kw_only=True)
class Reduction:
    name: ClassVar[str]  # as `reduce` and the operators' arguments give it
    is_statistic: ClassVar[bool] = True  # `pool` offers it
    is_associative: ClassVar[bool] = True  # it can be put together from its results for parts of a group
    is_linear: ClassVar[bool] = False
    dtypes: ClassVar[tuple[DType, ...]] = (*FLOATS, *INTEGERS)
    keeps_integers: ClassVar[bool] = False  # if it does not select, integers give int64 and not a float
    # The result for no elements, if it has one of its own. Such an element also changes no group's result.
    neutral: ClassVar[float | None] = None
    # If it adds up terms that can overflow: doubling the input doubles the result so many times.
    degree: ClassVar[int | None] = None

    masked: bool = False  # a bool operand says which elements count
    skip_nan: bool = False
    min_count: int = 0  # a group in which fewer elements count gives `empty`, even if there is a `neutral`
    empty: float | None = None  # None is NaN, which as part of a key would never equal itself
    result_dtype: DType | None = None  # if it is not the input's
    to_nearest: bool = False  # it is worked out in floats, and rounded to that dtype, which is an integer

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            BY_NAME[cls.name] = cls

    @property
    def selects(self) -> bool:
        """Whether its result is one of the elements."""
        return False

    @property
    def interpolates(self) -> bool:
        """Whether its result lies between those of its two `neighbours`, which select."""
        return not self.is_associative and not self.selects

    def dtype_of_result(self, dtype: DType, default_float: DType) -> DType:
        if self.selects or dtype not in INTEGERS:
            return dtype
        if self.keeps_integers:
            return DType.uint64 if dtype is DType.uint64 else DType.int64
        return default_float

    @property
    def saves(self) -> Saves:
        return Saves.NOTHING if self.is_linear else Saves.WINNERS if self.selects else Saves.INPUT

    @property
    def omits(self) -> bool:
        """Whether some real elements may not count, or a group may have too few. It must then be counted."""
        return self.masked or self.skip_nan or self.min_count > 0

    @property
    def value_if_empty(self) -> float:
        if self.neutral is not None and not self.min_count:
            return self.neutral
        return math.nan if self.empty is None else self.empty

    def of_every_element(self) -> Self:
        return replace(self, masked=False, skip_nan=False, min_count=0)

    def jacobian(self, groups: Grouping, input: Array) -> Jacobian | PairwiseJacobian:
        """The derivative, unless the reduction selects. Where the input does not count it is `neutral`, or 0.

        It serves tangents and higher derivatives. A first gradient has reducers of its own.
        """
        raise NotImplementedError(f"{self.name} has no Jacobian")
