"""The sweep's calls made through PyTorch's own functions, under `enable()` and without it."""

import functools
import statistics
from typing import NamedTuple

import torch

import flashpool
from benchmarks.judging import Quantity, Target, at_most
from benchmarks.kit import Benchmark
from benchmarks.targets import WITHIN_A_TWENTIETH, is_long
from flashpool._bench import rows, sweep, timing
from flashpool._bench.cases import Case
from flashpool._bench.results import OURS, PYTORCH, Figure, Setting
from flashpool._bench.suites import SUITES
from flashpool._bench.trial import Trial, WindowTrial, seeded

MICROSECONDS_LOST = Quantity("time lost", lambda row: 1e6 * (row.seconds[OURS] - row.seconds[PYTORCH]), " µs")
TINY_ARGUMENTS = {"max": "2", "avg": "2", "lp": "2, 2", "adaptive_max": "2", "adaptive_avg": "2"}


@functools.cache
def passing_through():
    """For each operator and mode: a tiny call, and the share of its time that goes on switched-off overrides.

    The overrides stay in the dispatcher for good, so PyTorch cannot be timed without them in turns with them.
    But they cost the same at any size. So tiny calls are timed here, in a new process, before the first
    `enable` and after it is undone. A negation beside each cancels the drift in the machine's speed.
    """
    steps = {}
    for family, arguments in TINY_ARGUMENTS.items():
        for rank in (1, 2, 3):
            case = Case.parse(f"{family}_pool{rank}d(1x1{'x4' * rank}, {arguments})")
            for mode in ("inference", "training"):
                trial = WindowTrial(case, Setting(mode=mode))
                negation = Trial("negation", trial.setting, trial.operands, torch.neg)
                steps[case.operator, mode] = trial.step(trial.baseline), negation.step(torch.neg)

    def in_negations(pair):
        rounds = (timing.race(dict(enumerate(pair)), turn_seconds=sweep.GLANCE_SECONDS / 4) for _ in range(5))
        return statistics.median(seconds[0] / seconds[1] for seconds in rounds)

    before = {key: in_negations(pair) for key, pair in steps.items()}
    with flashpool.enabled():
        pass
    return {key: (pair[0], max(1 - before[key] / in_negations(pair), 0)) for key, pair in steps.items()}


def switched_off():
    """What the overrides cost a call after `disable()`."""
    for mode in ("inference", "training"):
        seconds = [
            share * timing.race({0: tiny}, turn_seconds=sweep.GLANCE_SECONDS)[0]
            for (_, each), (tiny, share) in passing_through().items()
            if each == mode
        ]
        yield Figure(
            f"after disable(): {mode}", "time lost, median", 1e6 * statistics.median(seconds), unit=" µs"
        )


class Enabled(NamedTuple):
    case: Case

    @property
    def name(self):
        return f"{self.case.name} enabled"

    def takes(self, setting):
        return self.case.takes(setting) and setting.mode != "indices"

    def measure(self, setting, device, peers):
        tiny, share = passing_through()[self.case.operator, setting.mode]
        trial = WindowTrial(self.case, setting)
        if trial.baseline is None:
            return rows.start_row(self.name, trial)
        expected, trial.ours = trial.expected(), trial.baseline
        step = trial.step(trial.ours)
        with flashpool.enabled():
            row = rows.start_row(self.name, trial)
            # A call that is left to PyTorch rounds as PyTorch does, which is coarser in 16 bits.
            if row.kernel:
                trial.check(seeded(step), expected, "enable()")
        switches = {OURS: flashpool.enable, PYTORCH: flashpool.disable}
        try:
            row.seconds = sweep.settle({OURS: step, PYTORCH: step, "tiny": tiny}, switches)
        finally:
            flashpool.disable()
        row.seconds[PYTORCH] -= share * min(row.seconds.pop("tiny"), row.seconds[PYTORCH])
        return row


def is_short(row):
    return PYTORCH in row.seconds and not is_long(row)


ENTRIES = [(Enabled(case), setting) for case, setting in SUITES["sweep"].entries]

BENCHMARK = Benchmark(
    "the sweep's calls through PyTorch's own functions, under enable() and without it",
    environment={},
    probes=[switched_off],
    losses_only=True,
    targets=[
        Target("under enable(): calls of 100 µs or more", ENTRIES, each=WITHIN_A_TWENTIETH, where=is_long),
        Target(
            "under enable(): shorter calls", ENTRIES, each={MICROSECONDS_LOST: at_most(5)}, where=is_short
        ),
    ],
)
