"""The gradient of a maximum that tied elements share equally, as in `amax`, over groups that do not overlap.

No mask can name all the winners, so backward looks at the input again, in two reductions: `CountTies` goes
forward and finds each group's maximum and share, and `ShareAmongTies` hands that share to the winners.
"""

import math
from dataclasses import dataclass

import torch

from flashpool._backends.cpu.jit.floats import convert
from flashpool._backends.cpu.jit.values import Value, Width, constant, where
from flashpool._backends.cpu.reducers.base import Place, Reducer, Signature, State


@dataclass(frozen=True)
class _OfPairs(Reducer):
    @property
    def members(self) -> tuple[torch.dtype, ...]:
        return self.lane, self.lane


@dataclass(frozen=True)
class CountTies(_OfPairs):
    """A state is the maximum so far, and how many elements equal it."""

    @property
    def signature(self) -> Signature:
        return Signature((self.dtype,), (self.dtype,), self.members)

    def identity(self, width: Width) -> State:
        return constant(-math.inf, self.lane, width), constant(0, self.lane, width)

    def enter(self, *values: Value) -> State:
        return convert(values[0], self.lane), constant(1, self.lane, values[0].width)

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        wins = (later[0] > earlier[0]) | (later[0] != later[0])
        count = earlier[1] + where(later[0] == earlier[0], later[1], 0.0)
        return where(wins, later[0], earlier[0]), where(wins, later[1], count)

    def leave(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        return state[0], convert(companions[0], self.lane) / state[1]


@dataclass(frozen=True)
class ShareAmongTies(_OfPairs):
    """An element lies in one group, so the sum of its groups' states is that group's maximum and share."""

    @property
    def signature(self) -> Signature:
        return Signature(self.members, (self.dtype,), (self.dtype,))

    def identity(self, width: Width) -> State:
        return (constant(0, self.lane, width),) * 2

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        return earlier[0] + later[0], earlier[1] + later[1]

    def leave(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        maximum, share = state
        # Nothing equals a NaN. PyTorch divides by that count of 0, which spoils the whole group.
        otherwise = where(maximum != maximum, maximum, 0.0)
        return (where(convert(companions[0], self.lane) == maximum, share, otherwise),)
