"""A reduction that is cut in two, so that threads can share one large group."""

from dataclasses import dataclass

from flashpool._cpu.reducers.base import Place, Signature, State, Wrapper
from flashpool._jit.values import Value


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

    def lift(self, *values: Value) -> State:
        return self.inner.lift(*values) if self.is_first else values

    def add_position(self, state: State, source: Place, target: Place) -> State:
        return self.inner.add_position(state, source, target) if self.is_first else state

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        return state if self.is_first else self.inner.finalize(state, target, *companions)
