"""The reduction of Lp pooling."""

from dataclasses import dataclass

from flashpool._core.forms import Array
from flashpool._core.reductions.base import Grouping, Jacobian, Reduction, Term
from flashpool._core.reductions.sums import Mean


@dataclass(frozen=True, kw_only=True)
class Norm(Reduction):
    """As in PyTorch it takes no magnitudes, and scales a window that is cut short up to a whole one."""

    name = "norm"
    is_statistic = False
    neutral = 0.0

    power: float = 2.0  # finite and not zero

    def jacobian(self, groups: Grouping, input: Array) -> Jacobian:
        norms = groups.result()
        # No gradient flows from a window whose sum is zero.
        stopped = norms == 0 if self.power > 0 else norms.isinf()
        weight = norms.masked_fill(stopped, 1).pow(1 - self.power) * groups.size
        return Jacobian(Mean(), [Term(weight, input.pow(self.power - 1))], stopped)
