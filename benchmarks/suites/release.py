"""No call has become slower since the first release."""

from benchmarks.judging import Target, against, at_least
from benchmarks.kit import Benchmark
from benchmarks.revision import FIRST_RELEASE, Beside
from benchmarks.targets import INFERENCE, TRAINING
from flashpool._bench.cases import TINY, WORKLOADS
from flashpool._bench.results import USUAL_SETTINGS
from flashpool._bench.suites import grid

GAIN = against(FIRST_RELEASE)


def no_slower(group, cases, setting):
    # The allowances are for noise, which `--against HEAD` shows by timing the same code on both sides.
    entries = grid((Beside(case, FIRST_RELEASE) for case in cases.values()), setting)
    return Target(group, entries, {GAIN: at_least(0.97)}, {GAIN: at_least(0.9)})


BENCHMARK = Benchmark(
    "the workloads and tiny calls, beside the first release",
    targets=[
        *(no_slower("workloads", WORKLOADS, setting) for setting in USUAL_SETTINGS),
        *(no_slower("1x2x4x4", TINY, setting) for setting in (INFERENCE, TRAINING)),
    ],
)
