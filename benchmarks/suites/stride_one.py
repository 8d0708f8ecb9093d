"""Training with windows at stride 1, which are bound by arithmetic, beside the first release."""

from benchmarks.judging import Target, against, at_least
from benchmarks.kit import Benchmark
from benchmarks.revision import FIRST_RELEASE, Beside
from benchmarks.tables import each_row
from benchmarks.targets import TRAINING, TRAINING_CHANNELS_LAST
from flashpool._bench.cases import NAMED, Case
from flashpool._bench.suites import grid

CALLS = [
    *(NAMED[name] for name in ("yolo-sppf", "yolo-spp", "dilate-31", "superpoint")),
    Case.parse("avg_pool2d(1x1x512x512, 31, 1, 15)", "box-31"),
]
CASES = [Beside(case, FIRST_RELEASE) for case in CALLS]
# A single channel is the same in both layouts.
WITH_CHANNELS = [each for each in CASES if each.case.shape[1] > 1]

BENCHMARK = Benchmark(
    "training with stride-1 windows, beside the first release",
    entries=grid(CASES, TRAINING) + grid(WITH_CHANNELS, TRAINING_CHANNELS_LAST),
    targets=[Target("stride-1 windows", grid(CASES, TRAINING), {against(FIRST_RELEASE): at_least(1.6)})],
    tables={"stride-one": each_row},
)
