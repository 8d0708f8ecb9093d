"""What a file in suites/ is made of. suites/statistics.py is an example."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from benchmarks.judging import Target
from flashpool._bench import rows
from flashpool._bench.results import OURS, Results, Row, Setting
from flashpool._bench.suites import Suite
from flashpool._bench.trial import Engine, Trial, WrongResult


@dataclass(frozen=True)
class Benchmark(Suite):
    """A suite with targets and tables. It measures its `entries`, and whatever else its targets need."""

    targets: Sequence[Target] = ()
    # Blocks for the docs, by name.
    tables: Mapping[str, Callable[[Results], str]] = field(default_factory=dict)
    needs_vision: bool = False  # whether it is recorded in the environment that has torchvision

    def __post_init__(self):
        listed = [*self.entries, *(entry for target in self.targets for entry in target.entries)]
        distinct = {(case.name, setting): (case, setting) for case, setting in listed}
        object.__setattr__(self, "entries", list(distinct.values()))


class Lineup(NamedTuple):
    """The tensors of a case, and each engine as a function of them.

    In training the first tensor gets a gradient. The floor reads every tensor once. The engines start with
    flashpool's, and then the baseline, whose results the others must equal.
    """

    operands: Sequence[torch.Tensor]
    engines: Mapping[str, Engine]
    tolerance: float = Trial.tolerance
    unchecked: Collection[str] = ()  # peers whose results differ for a known reason, such as at the edges


@dataclass(frozen=True)
class Custom:
    """A case that makes its own row, for work that is not a function of a few tensors."""

    name: str
    row: Callable[[Setting], Row]

    def takes(self, setting):
        trainable = getattr(torch, setting.dtype).is_floating_point
        return setting.mode == "inference" or (setting.mode == "training" and trainable)

    def measure(self, setting, device, peers):
        return self.row(setting)


def contest(name: str, call: str, lineup: Callable[[Setting], Lineup]) -> Custom:
    """A case whose engines are checked against each other and then timed. `call` describes it in tables."""

    def row(setting):
        torch.manual_seed(0)
        operands, engines, tolerance, unchecked = lineup(setting)
        baseline, *peers = (who for who in engines if who != OURS)
        trial = Trial(call, setting, operands, engines[OURS])
        trial.baseline, trial.tolerance = engines[baseline], tolerance
        ways = {peer: [engines[peer]] for peer in peers}
        measured = rows.measure(name, trial, ways, baseline=baseline, unchecked=unchecked)
        # A peer that dropped out in silence would flatter the comparison with the best of them.
        if measured.excused:
            raise WrongResult("; ".join(f"{peer}: {reason}" for peer, reason in measured.excused.items()))
        return measured

    return Custom(name, row)
