"""The reductions: all that the layers above the kernels need to know of each.

A back end keeps a table of the reductions that it implements, and declines any other.
"""

import math
from enum import Enum
from typing import Self, TypeVar

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, torch.float64, *HALVES)
WIDE_RANGED = (torch.bfloat16, torch.float32, torch.float64)
"""The floats whose sums can overflow. Those of float16 are taken in float32, and cannot."""
INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32, torch.int64)

Kept = TypeVar("Kept")


class Saves(Enum):
    """What forward keeps for backward. The form of the derivatives follows from it."""

    NOTHING = "nothing"  # the reduction is linear, so its gradient does not depend on the input
    MASK = "mask"  # it selects one element of each group, which gets the whole gradient
    INPUT = "input"  # any other

    def pick(self, input: Kept, mask: Kept) -> Kept | None:
        """The one rule for what is saved."""
        return mask if self is Saves.MASK else input if self is Saves.INPUT else None


class FromIntegers(Enum):
    """The dtype of the result, if the input holds integers."""

    SAME = "same"
    INT64 = "int64"
    DEFAULT_FLOAT = "default float"


def in_dtype(number: float, dtype: torch.dtype) -> float:
    """A number as a tensor of the dtype can be filled with it. As a float, the largest int64 is too large."""
    if dtype.is_floating_point:
        return number if abs(number) <= torch.finfo(dtype).max else number * math.inf
    return int(number) if dtype == torch.bool else min(int(number), torch.iinfo(dtype).max)


def shrinkage(dtype: torch.dtype) -> float:
    """Any floats of this dtype, once divided by this, can be summed. So can their squares, in float64."""
    return 2.0**560 if dtype == torch.float64 else 2.0**64


class Reduction(Enum):
    """A member's value is its name in an operator's arguments."""

    saves: Saves
    from_integers: FromIntegers
    of_nothing: float  # the result for a group without elements
    # If it adds up terms that can overflow: doubling the input doubles the result so many times.
    degree: int | None

    def __new__(
        cls,
        name: str,
        saves: Saves,
        from_integers: FromIntegers,
        of_nothing: float,
        degree: int | None = None,
    ) -> Self:
        member = object.__new__(cls)
        member._value_, member.saves, member.degree = name, saves, degree
        member.from_integers, member.of_nothing = from_integers, of_nothing
        return member

    MAX = "max", Saves.MASK, FromIntegers.SAME, math.nan
    MIN = "min", Saves.MASK, FromIntegers.SAME, math.nan
    SUM = "sum", Saves.NOTHING, FromIntegers.INT64, 0.0, 1
    MEAN = "mean", Saves.NOTHING, FromIntegers.DEFAULT_FLOAT, math.nan, 1
    VAR = "var", Saves.INPUT, FromIntegers.DEFAULT_FLOAT, math.nan, 2
    STD = "std", Saves.INPUT, FromIntegers.DEFAULT_FLOAT, math.nan, 1
    MEDIAN = "median", Saves.MASK, FromIntegers.SAME, math.nan
    NORM = "norm", Saves.INPUT, FromIntegers.DEFAULT_FLOAT, 0.0

    @property
    def selects(self) -> bool:
        return self.saves is Saves.MASK

    @property
    def is_linear(self) -> bool:
        return self.saves is Saves.NOTHING

    def result_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype.is_floating_point or dtype.is_complex or self.from_integers is FromIntegers.SAME:
            return dtype
        return torch.int64 if self.from_integers is FromIntegers.INT64 else torch.get_default_dtype()
