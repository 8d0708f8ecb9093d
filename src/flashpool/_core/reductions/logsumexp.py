"""The logarithm of a sum of exponentials, which is a smooth maximum."""

import math
from dataclasses import dataclass

from flashpool._core.forms import Array
from flashpool._core.reductions.base import Grouping, PairwiseJacobian, Reduction


@dataclass(frozen=True, kw_only=True)
class LogSumExp(Reduction):
    name = "logsumexp"
    neutral = -math.inf

    def jacobian(self, groups: Grouping, input: Array) -> PairwiseJacobian:
        """The softmax. As a factor for the element times one for the group, it would overflow."""
        return PairwiseJacobian(lambda element, result: (element - result).exp())
