"""Every suite: those that the package ships, and those in suites/."""

import importlib
import pkgutil

from benchmarks import judging, suites, targets
from flashpool._bench.suites import SUITES

ADDED = {
    module.name.replace("_", "-"): importlib.import_module(f"{suites.__name__}.{module.name}").BENCHMARK
    for module in pkgutil.iter_modules(suites.__path__)
}
assert ADDED.keys().isdisjoint(SUITES), "a file in suites/ has the name of a suite in the package"
EVERY_SUITE = SUITES | ADDED


def judge(results):
    """Adds a figure for each target whose rows were all measured."""
    added = [target for benchmark in ADDED.values() for target in benchmark.targets]
    applicable = targets.CPU_TARGETS + added if results.device == "cpu" else targets.GPU_TARGETS
    judging.judge(results, applicable, targets.LIMITS)
