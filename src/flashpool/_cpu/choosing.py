"""Which strategy takes some work: of those that can, the one that reckons to cost the least.

The work is a *subject*, of any type that its strategies agree on. Nothing is timed at run time, since the
choice decides how a sum rounds. For the same reason it must not depend on the number of threads.
"""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from flashpool._core.replay import forget_traces, opaque
from flashpool._cpu.recipes import Step
from flashpool._cpu.shared.prices import BY_VECTOR_BYTES, Prices
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch

CACHED_RANKINGS = 4096


class Strategy(NamedTuple):
    name: str  # `explain` shows it up to any slash
    plan: Callable[[Any, InstructionSet], Launch | None]  # of a subject. None declines it
    cost: Callable[[Any, Launch, InstructionSet, Prices], float]  # of that launch: counts times prices

    @property
    def kernel(self) -> str:
        return self.name.partition("/")[0]

    def estimate(self, subject: Any, isa: InstructionSet, prices: Prices) -> float:
        """In nanoseconds."""
        if (launch := self.plan(subject, isa)) is None:
            return math.inf
        overhead = launch.tasks * prices.task + any(launch.scratch) * prices.borrowing
        return self.cost(subject, launch, isa, prices) + overhead


class Choice(NamedTuple):
    """What was chosen for a subject, and from what."""

    strategy: Strategy
    strategies: tuple[Strategy, ...]
    subject: Any
    launch: Launch


class _Forcing(NamedTuple):
    names: Sequence[str]
    choices: list[Choice]


_forcing: _Forcing | None = None


@contextmanager
def forcing(kernel: str = "") -> Iterator[list[Choice]]:
    """For tests and benchmarks: what is planned meanwhile uses this kernel if it can. Lists the choices made.

    `kernel` is as `explain` shows it. Of several names, a subject that is `backward` prefers the last. Calls
    keep their plans, so a caller of public functions also needs `dispatch.forget`, before and after.
    """
    global _forcing
    previous, _forcing = _forcing, _Forcing(re.findall(r"[\w/]+", kernel), [])
    try:
        forget_traces()
        yield _forcing.choices
    finally:
        _forcing = previous
        forget_traces()


def forced_kernels() -> Sequence[str]:
    return () if _forcing is None else _forcing.names


@functools.lru_cache(CACHED_RANKINGS)
def ranking(strategies: tuple[Strategy, ...], rounded: Any, isa: InstructionSet) -> list[tuple[float, str]]:
    """The cheapest first. Those that decline come last, since they may yet take another of its class."""
    prices = BY_VECTOR_BYTES[isa.vector_bytes]
    costs = [(each.estimate(rounded, isa, prices), each.name) for each in strategies]
    return sorted(costs, key=operator.itemgetter(0))


def least_cost(strategies: tuple[Strategy, ...], rounded: Any, isa: InstructionSet) -> float:
    return ranking(strategies, rounded, isa)[0][0]


@opaque
def _ranked(place: int, strategies: tuple[Strategy, ...], rounded: Any, isa: InstructionSet) -> str:
    """One name at a time, so that a recorded plan is tied to the winner, and not to the order of the rest."""
    return ranking(strategies, rounded, isa)[place][1]


def _in_order(strategies: tuple[Strategy, ...], rounded: Any, isa: InstructionSet) -> Iterator[Strategy]:
    by_name = {each.name: each for each in strategies}
    for wanted in [*forced_kernels()[:: -1 if getattr(rounded, "backward", False) else 1], None]:
        ranked = (by_name[_ranked(place, strategies, rounded, isa)] for place in range(len(strategies)))
        yield from (each for each in ranked if wanted in (None, each.name, each.kernel))


def cheapest(strategies: tuple[Strategy, ...], subject: Any, rounded: Any, isa: InstructionSet) -> Step:
    """`rounded` is a hashable subject that stands for all those of about this size, which share a ranking."""
    for strategy in _in_order(strategies, rounded, isa):
        if (launch := strategy.plan(subject, isa)) is not None:
            if _forcing is not None:
                _forcing.choices.append(Choice(strategy, strategies, subject, launch))
            return Step(strategy.kernel, launch)
    raise AssertionError("one of the strategies must take every subject")
