"""Quantiles: the element of some rank, or a point between two. A NaN that counts is the result.

The formulas serve Python's floats, tensors of float64 and a kernel's values, so all three agree to the bit.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from flashpool._core.reductions.base import Reduction

INTERPOLATIONS = ("linear", "lower", "higher", "nearest", "midpoint")
_ROUNDER = 2.0**52  # Floats from here on are whole, so adding it rounds, and a half goes to the even side.


@dataclass(frozen=True, kw_only=True)
class Quantile(Reduction):
    """One that does not select is `interpolate` of its two `neighbours`, which is also its derivative."""

    name = "quantile"
    is_associative = False

    q: float = 0.5
    interpolation: str = "linear"

    @property
    def selects(self) -> bool:
        return self.interpolation not in ("linear", "midpoint")

    @property
    def neighbours(self) -> tuple[Self, Self]:
        plain = replace(self, result_dtype=None, empty=0.0)
        return replace(plain, interpolation="lower"), replace(plain, interpolation="higher")


@dataclass(frozen=True, kw_only=True)
class Median(Quantile):
    name = "median"

    interpolation: str = "lower"


class Ranks(NamedTuple):
    """Whole numbers as floats, with 0 for the least element. They are equal if the quantile selects."""

    lower: Any
    higher: Any
    share: Any  # of the higher element


def ranks(count: Any, q: Any, interpolation: str, floor: Callable[[Any], Any] = math.floor) -> Ranks:
    """Where a quantile lies among `count` elements, of which there is at least one."""
    position = (count - 1.0) * q
    if interpolation == "nearest":
        position = position + _ROUNDER - _ROUNDER
    lower, higher = floor(position), -floor(-position)
    if interpolation in ("lower", "higher", "nearest"):
        rank = higher if interpolation == "higher" else lower
        return Ranks(rank, rank, 0.0)
    return Ranks(lower, higher, position - lower if interpolation == "linear" else 0.5)


def interpolate(lower: Any, higher: Any, share: Any, where: Callable[..., Any]) -> Any:
    """In float64. Equal neighbours give themselves, and an infinite one gives its infinity."""
    gap = higher - lower
    by_shares = where(lower == higher, lower, lower * (1.0 - share) + higher * share)
    return where(abs(gap) < math.inf, lower + gap * share, by_shares)
