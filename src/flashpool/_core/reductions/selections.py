"""The reductions whose result is one of the elements. That element, the winner, gets the gradient."""

from dataclasses import dataclass
from typing import ClassVar

from flashpool._core.reductions.base import Reduction, Saves, Ties


@dataclass(frozen=True, kw_only=True)
class Extreme(Reduction):
    largest: ClassVar[bool]
    selects = True

    ties: Ties = Ties.FIRST

    @property
    def saves(self) -> Saves:
        """No single winner can stand for elements that share a gradient, so backward finds them again."""
        return Saves.WINNERS if self.ties is Ties.FIRST else Saves.INPUT


@dataclass(frozen=True, kw_only=True)
class Max(Extreme):
    name = "max"
    largest = True


@dataclass(frozen=True, kw_only=True)
class Min(Extreme):
    name = "min"
    largest = False


@dataclass(frozen=True, kw_only=True)
class Median(Reduction):
    """The lower of the two middle elements."""

    name = "median"
    selects = True
    is_associative = False
