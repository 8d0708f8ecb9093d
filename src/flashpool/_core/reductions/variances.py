"""The variance and the standard deviation."""

import math
from dataclasses import dataclass
from typing import ClassVar

from flashpool._core.forms import Array
from flashpool._core.reductions.base import Grouping, Jacobian, Reduction, Term
from flashpool._core.reductions.sums import Sum


@dataclass(frozen=True, kw_only=True)
class Variance(Reduction):
    name = "var"
    is_root: ClassVar[bool] = False
    degree = 2

    correction: float = 0.0  # what it takes off its count. A group with no more elements than this is empty

    def jacobian(self, groups: Grouping, input: Array) -> Jacobian:
        """A variance changes with an element x by 2 * (x - mean) / (count - correction)."""
        count = groups.count()
        mean, stopped = groups.total(input) / count.masked_fill(count == 0, 1), count <= self.correction
        # A group that holds an infinity has no variance, and gives its elements NaN, as the kernels do.
        mean = mean.masked_fill(mean.isinf(), math.nan)
        weight = 2 / (count - self.correction).masked_fill(stopped, 1)
        if self.is_root:
            deviation = groups.result()
            stopped = stopped | (deviation == 0)
            weight = weight / (2 * deviation.masked_fill(stopped, 1))
        return Jacobian(Sum(), [Term(weight, input), Term(-weight * mean, None)], stopped)


@dataclass(frozen=True, kw_only=True)
class Deviation(Variance):
    """No gradient flows where it is 0."""

    name = "std"
    is_root = True
    degree = 1
