"""A reduction that is cut in two, so that threads can share one large group."""

from dataclasses import dataclass

import torch

from flashpool._backends.cpu.jit.values import Value, Width
from flashpool._backends.cpu.reducers.base import Place, Reducer, Signature, State


@dataclass(frozen=True)
class Stage(Reducer):
    """One of two kernels that share a reduction. The first hands its states to the second in tensors."""

    whole: Reducer
    is_first: bool

    @property
    def signature(self) -> Signature:
        if self.is_first:
            return Signature(self.whole.signature.sources, (), self.members)
        return self.whole.signature._replace(sources=self.members)

    @property
    def members(self) -> tuple[torch.dtype, ...]:
        return self.whole.members

    @property
    def misses_nan(self) -> bool:
        return self.is_first and self.whole.misses_nan

    @property
    def is_costly(self) -> bool:
        return self.whole.is_costly

    def identity(self, width: Width) -> State:
        return self.whole.identity(width)

    def enter(self, *values: Value) -> State:
        return self.whole.enter(*values) if self.is_first else values

    def mark(self, state: State, source: Place, target: Place) -> State:
        return self.whole.mark(state, source, target) if self.is_first else state

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        return self.whole.combine(earlier, later, ordered)

    def leave(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        return state if self.is_first else self.whole.leave(state, target, *companions)
