"""The linear reductions."""

from dataclasses import dataclass

from flashpool._core.dtypes import COMPLEX
from flashpool._core.forms import Array
from flashpool._core.reductions.base import Grouping, Jacobian, Reduction, Term


@dataclass(frozen=True, kw_only=True)
class Sum(Reduction):
    name = "sum"
    is_linear = True
    dtypes = (*Reduction.dtypes, *COMPLEX)
    keeps_integers = True
    neutral = 0.0
    degree = 1

    def jacobian(self, groups: Grouping, input: Array) -> Jacobian:
        return Jacobian(Sum(), [Term(None, None)])


@dataclass(frozen=True, kw_only=True)
class Mean(Reduction):
    name = "mean"
    is_linear = True
    dtypes = Sum.dtypes
    degree = 1

    count_padding: bool = False
    divisor: int | None = None  # in place of the count

    def jacobian(self, groups: Grouping, input: Array) -> Jacobian:
        count = groups.count()
        return Jacobian(Sum(), [Term(count.masked_fill(count == 0, 1).reciprocal(), None)], count == 0)
