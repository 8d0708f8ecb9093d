"""The strategies that compete for each kind of job. Their order only breaks ties."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.replay import opaque
from flashpool._cpu import staging
from flashpool._cpu.choosing import Strategy, cheapest, forced_kernels, least_cost
from flashpool._cpu.recipes import Step
from flashpool._cpu.shared.costs import Rates
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.prices import BY_VECTOR_BYTES, Prices
from flashpool._cpu.shared.size_classes import rounded_job
from flashpool._cpu.shared.stencils import Stencil
from flashpool._cpu.strategies import (
    blocks,
    broadcast,
    cascade,
    channels,
    chords,
    contiguous_reduce,
    depth_scan,
    direct,
    direct_backward,
    doubling,
    fractional,
    gather,
    hops,
    planes,
    plateaus,
    rolling,
    scans,
    scatter,
    separable,
    separable_channels,
    signals,
    streaks,
    weighted,
)
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch

LONGEST_FLOAT32_SUM = 160
"""So many float32 additions in a chain err by under 1e-5 of the terms' magnitudes. More need float64."""
FLOAT64_SLOWDOWN = 2.5
"""Half the lanes, and a conversion at each end."""


class _Method(NamedTuple):
    """What a strategy's module defines. Its subject is a `Job`, or else has one as its `job`."""

    name: str
    takes: Callable[[Any, InstructionSet], bool]
    launch: Callable[[Any, InstructionSet], Launch | None]  # None if it would need too much scratch memory
    cost: Callable[[Any, Rates], float]  # of that launch's arguments

    @staticmethod
    def of(module: ModuleType) -> "_Method":
        return _Method(module.__name__.rpartition(".")[2], module.takes, module.launch, module.cost)

    def plan(self, subject: Any, isa: InstructionSet) -> Launch | None:
        return self.launch(subject, isa) if self.takes(subject, isa) else None

    def priced(self, subject: Any, launch: Launch, isa: InstructionSet, prices: Prices) -> float:
        job = subject if isinstance(subject, Job) else subject.job
        cost = self.cost(launch.arguments, Rates(job, isa, prices))
        is_too_long = job.reducer.rounds and launch.arguments.longest_chain > LONGEST_FLOAT32_SUM
        return cost * FLOAT64_SLOWDOWN if is_too_long else cost


def _strategies(*methods: _Method) -> tuple[Strategy, ...]:
    return tuple(Strategy(method.name, method.plan, method.priced) for method in methods)


def _in_planes(module: ModuleType) -> _Method:
    inner = _Method.of(module)

    def launch(job: Job, isa: InstructionSet) -> Launch | None:
        stack = inner.plan(planes.stacked(job, isa), isa)
        return stack and planes.launch(job, isa, stack)

    return _Method(f"planes/{inner.name}", planes.takes, launch, functools.partial(planes.cost, inner.cost))


def _after_depth(module: ModuleType) -> _Method:
    inner = _Method.of(module)

    def launch(job: Job, isa: InstructionSet) -> Launch | None:
        level = inner.plan(depth_scan.level_of(job, isa), isa)
        return level and depth_scan.launch(job, isa, level)

    cost = functools.partial(depth_scan.cost, inner.cost)
    return _Method(f"depth_scan/{inner.name}", depth_scan.takes, launch, cost)


def _gathering(method: _Method) -> _Method:
    """As a way to route a gradient, in which each element asks its windows whether it won."""

    def takes(routing: scatter.Routing, isa: InstructionSet) -> bool:
        job = routing.job
        is_plain = job.position is DType.int32 and not (job.small or job.is_fractional)
        return is_plain and method.takes(job, isa)

    return method._replace(takes=takes, launch=lambda routing, isa: method.launch(routing.job, isa))


class _Stenciled(NamedTuple):
    job: Job
    stencil: Stencil


def _of_stencil(module: ModuleType) -> _Method:
    return _Method.of(module)._replace(
        takes=lambda subject, isa: module.takes(*subject),
        launch=lambda subject, isa: module.launch(*subject, isa),
    )


REDUCING = _strategies(
    *map(_Method.of, (channels, separable_channels, cascade)),
    *map(_in_planes, (channels, separable_channels)),
    *map(_Method.of, (direct, direct_backward, blocks, doubling, scans, hops, gather, plateaus, broadcast)),
    *map(_Method.of, (contiguous_reduce, separable, signals, rolling)),
    *map(_after_depth, (direct, direct_backward, doubling, separable, separable_channels)),
)
STENCILED = _strategies(_of_stencil(weighted), _of_stencil(chords))
ROUTING = _strategies(
    _Method("scatter", lambda routing, isa: True, scatter.route, scatter.cost),
    _Method.of(streaks),
    *map(_gathering, (_Method.of(channels), _in_planes(channels), _Method.of(direct_backward))),
)


def choose(job: Job, isa: InstructionSet) -> Step:
    if job.is_fractional:
        return Step("fractional", fractional.launch(job, isa))
    job = job.simplified(isa.lanes(job.reducer.lane))
    return cheapest(REDUCING, job, rounded_job(job), isa)


def choose_with_stencil(job: Job, stencil: Stencil, isa: InstructionSet) -> Step:
    return cheapest(STENCILED, _Stenciled(job, stencil), _Stenciled(rounded_job(job), stencil), isa)


@opaque
def _is_cheaper_staged(job: Job, isa: InstructionSet) -> bool:
    rates, lanes = Rates(job, isa, BY_VECTOR_BYTES[isa.vector_bytes]), isa.lanes(job.reducer.lane)
    in_place, dense = (
        least_cost(REDUCING, rounded_job(each.simplified(lanes)), isa)
        for each in (job, job._replace(view=None))
    )
    return staging.cost(job, dense, rates) < in_place


def prefers_staging(job: Job, isa: InstructionSet) -> bool:
    """Whether a view is best copied a tile at a time, which leaves the choice of every dense strategy."""
    forced = forced_kernels()
    return "staged" in forced if forced else _is_cheaper_staged(rounded_job(job), isa)


def choose_routing(routing: scatter.Routing, isa: InstructionSet) -> Step:
    """For the gradient of a reduction that selects."""
    job = routing.job
    job = job if job.is_fractional else job.simplified(isa.lanes(job.reducer.lane))
    rounded = routing._replace(job=rounded_job(job), forward=rounded_job(routing.forward), threads=1)
    return cheapest(ROUTING, routing._replace(job=job), rounded, isa)
