"""The gradient of a maximum or a minimum that tied elements share equally, as in `amax`.

No one entry can name all the winners, so backward looks at the input again, in two reductions. `CountTies`
goes forward and finds each group's extreme and share. The second hands that share to the winners:
`ShareAmongTies` if an element lies in one group, and `CollectShares` if it may lie in many.
"""

import math
from dataclasses import dataclass

from flashpool._core.dtypes import DType
from flashpool._cpu.reducers.base import Place, Reducer, Request, Signature, State, float_lane
from flashpool._jit.floats import convert
from flashpool._jit.values import Value, Width, constant, where


@dataclass(frozen=True)
class _WeightedExtreme(Reducer):
    """A state is an extreme, and the total weight of the sources that equal it. NaN beats all."""

    largest: bool = True

    @property
    def members(self) -> tuple[DType, ...]:
        return self.lane, self.lane

    def identity(self, width: Width) -> State:
        worst = -math.inf if self.largest else math.inf
        return constant(worst, self.lane, width), constant(0, self.lane, width)

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        (holder, held), (challenger, weight) = earlier, later
        wins = (challenger > holder if self.largest else challenger < holder) | (challenger != challenger)
        tied = held + where(challenger == holder, weight, 0.0)
        return where(wins, challenger, holder), where(wins, weight, tied)


@dataclass(frozen=True)
class CountTies(_WeightedExtreme):
    """Leaves a group's extreme, and the share of its gradient that each tied element gets."""

    zero_ties: bool = False  # a 0 that is no element takes a share too

    @property
    def signature(self) -> Signature:
        return Signature((self.dtype,), (self.dtype,), self.members)

    def lift(self, *values: Value) -> State:
        return convert(values[0], self.lane), constant(1, self.lane, values[0].width)

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        extreme, count = state
        count = where(extreme == 0.0, count + 1.0, count) if self.zero_ties else count
        share = convert(companions[0], self.lane) / count
        # PyTorch multiplies the share by 0 for the elements that lose, so a NaN spoils the whole group.
        return where(share != share, share, extreme), share


@dataclass(frozen=True)
class CollectShares(_WeightedExtreme):
    """Runs over the groups that hold an element.

    None of their maxima is below the element, so it can have won only those with the *smallest* maximum.
    """

    @property
    def signature(self) -> Signature:
        return Signature(self.members, (self.dtype,), (self.dtype,))

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        extreme, share = state
        # Nothing equals a NaN. PyTorch divides by that count of 0, which spoils the whole group.
        otherwise = where(extreme != extreme, extreme, 0.0)
        return (where(convert(companions[0], self.lane) == extreme, share, otherwise),)


@dataclass(frozen=True)
class ShareAmongTies(CollectShares):
    """An element lies in one group, so the sum of its groups' states is that group's maximum and share."""

    def identity(self, width: Width) -> State:
        return (constant(0, self.lane, width),) * 2

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        return earlier[0] + later[0], earlier[1] + later[1]


def sharing(request: Request, largest: bool, zero_ties: bool) -> tuple[Reducer, ...]:
    """The two passes of backward, over groups that may overlap."""
    types = request.dtype, float_lane(request.dtype)
    return CountTies(*types, largest, zero_ties), CollectShares(*types, not largest)
