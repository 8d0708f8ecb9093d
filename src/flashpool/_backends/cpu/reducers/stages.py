"""A reduction that is cut in two, so that threads can share one large group."""

from dataclasses import dataclass

from flashpool._backends.cpu.jit.values import Value
from flashpool._backends.cpu.reducers.base import Place, Signature, State, Wrapper


@dataclass(frozen=True)
class Stage(Wrapper):
    """One of two kernels that share a reduction. The first hands its states to the second in tensors."""

    is_first: bool

    @property
    def signature(self) -> Signature:
        if self.is_first:
            return Signature(self.inner.signature.sources, (), self.members)
        return self.inner.signature._replace(sources=self.members)

    @property
    def misses_nan(self) -> bool:
        return self.is_first and self.inner.misses_nan

    def enter(self, *values: Value) -> State:
        return self.inner.enter(*values) if self.is_first else values

    def mark(self, state: State, source: Place, target: Place) -> State:
        return self.inner.mark(state, source, target) if self.is_first else state

    def leave(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        return state if self.is_first else self.inner.leave(state, target, *companions)
