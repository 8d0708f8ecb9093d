"""The reductions whose result is one of the elements. That element, the winner, gets the gradient."""

from dataclasses import dataclass
from typing import ClassVar

from flashpool._core.reductions.base import Reduction, Saves, Ties


@dataclass(frozen=True, kw_only=True)
class Selection(Reduction):
    @property
    def selects(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Extreme(Selection):
    largest: ClassVar[bool]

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
class Mode(Selection):
    """The most frequent element, and the smallest of several. A NaN that counts is the result."""

    name = "mode"
    is_associative = False
