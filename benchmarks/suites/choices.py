"""How near the kernel that the cost model chooses comes to the best one, on the sweep's calls."""

import statistics

from benchmarks import random_tasks, rivals
from benchmarks.judging import at_most
from benchmarks.kit import Benchmark
from flashpool._bench import sweep
from flashpool._bench.results import Figure
from flashpool._cpu import planner

FAR_BEHIND = 1.5


def chosen_over_best(case, setting, isa):
    """The kernels' own time, over all the operations of a call."""
    chosen = best = 0
    for task in random_tasks.swept_tasks(case, setting):
        seconds = rivals.race(task, task.rivals(isa), isa)
        chosen, best = chosen + seconds[task.plan(isa).name], best + min(seconds.values())
    return chosen / best


def on_the_sweep():
    """The prices were fitted to other calls than these."""
    isa, subject = planner.chosen_set(), f"{sweep.CALLS:,} random calls"
    ratios = {
        f"{case.name}: {setting}": chosen_over_best(case, setting, isa) for case, setting in sweep.entries()
    }
    worst, behind = max(ratios, key=ratios.get), sum(ratio > FAR_BEHIND for ratio in ratios.values())
    yield Figure(
        subject,
        "chosen kernel over the best, mean",
        statistics.geometric_mean(ratios.values()),
        at_most(1.05),
    )
    yield Figure(subject, f"over {FAR_BEHIND} times the best", 100 * behind / len(ratios), at_most(1), "%")
    yield Figure(subject, "chosen kernel over the best, worst", ratios[worst], worst=worst)


BENCHMARK = Benchmark(
    "the kernel that is chosen against its rivals, on the sweep's calls and one thread",
    probes=[on_the_sweep],
)
