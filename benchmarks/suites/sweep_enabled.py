"""The sweep's calls made through PyTorch's own functions, under `enable()` and without it."""

import functools
from typing import NamedTuple

import flashpool
from benchmarks.judging import Quantity, Target, at_most
from benchmarks.kit import Benchmark
from benchmarks.tables import losses
from benchmarks.targets import WITHIN_A_TWENTIETH, is_long
from flashpool._bench import rows, sweep, timing
from flashpool._bench.cases import Case
from flashpool._bench.results import OURS, PYTORCH, Setting
from flashpool._bench.suites import SUITES
from flashpool._bench.trial import WindowTrial, seeded

MICROSECONDS_LOST = Quantity("time lost", lambda row: 1e6 * (row.seconds[OURS] - row.seconds[PYTORCH]), " µs")
TINY_ARGUMENTS = {"max": "2", "avg": "2", "lp": "2, 2", "adaptive_max": "2", "adaptive_avg": "2"}


@functools.cache
def passing_through():
    """What each operator's call costs once `enable` has been undone, beyond what it cost before.

    The overrides stay in the dispatcher for good, so PyTorch cannot be timed without them in turns with them.
    They cost the same at any size. That cost is found here, on tiny tensors in a new process, and is taken
    off PyTorch's times.
    """
    steps = {}
    for family, arguments in TINY_ARGUMENTS.items():
        for rank in (1, 2, 3):
            case = Case.parse(f"{family}_pool{rank}d(1x1{'x4' * rank}, {arguments})")
            for mode in ("inference", "training"):
                trial = WindowTrial(case, Setting(mode=mode))
                steps[case.operator, mode] = trial.step(trial.baseline)
    before = timing.race(steps, laps=2, turn_seconds=sweep.GLANCE_SECONDS)
    with flashpool.enabled():
        pass
    after = timing.race(steps, laps=2, turn_seconds=sweep.GLANCE_SECONDS)
    return {key: max(after[key] - before[key], 0) for key in steps}


class Enabled(NamedTuple):
    case: Case

    @property
    def name(self):
        return f"{self.case.name} enabled"

    def takes(self, setting):
        return self.case.takes(setting) and setting.mode != "indices"

    def measure(self, setting, device, peers):
        overhead = passing_through()[self.case.operator, setting.mode]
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
        try:
            row.seconds = sweep.settle(
                {OURS: step, PYTORCH: step}, {OURS: flashpool.enable, PYTORCH: flashpool.disable}
            )
        finally:
            flashpool.disable()
        row.seconds[PYTORCH] -= overhead
        return row


def is_short(row):
    return PYTORCH in row.seconds and not is_long(row)


ENTRIES = [(Enabled(case), setting) for case, setting in SUITES["sweep"].entries]

BENCHMARK = Benchmark(
    "the sweep's calls through PyTorch's own functions, under enable() and without it",
    environment={},
    losses_only=True,
    targets=[
        Target("under enable(): calls of 100 µs or more", ENTRIES, each=WITHIN_A_TWENTIETH, where=is_long),
        Target(
            "under enable(): shorter calls", ENTRIES, each={MICROSECONDS_LOST: at_most(5)}, where=is_short
        ),
    ],
    tables={"sweep-enabled": losses},
)
