"""Fits the prices by which CPU kernels are chosen, for the instruction set that FLASHPOOL_ISA allows.

    python -m benchmarks.fit_prices time TIMINGS.jsonl --tasks 8000
    python -m benchmarks.fit_prices fit TIMINGS.jsonl

`time` races the kernels of random operations, which takes minutes, mostly to compile. If it is stopped, it
goes on where the file ends. `fit` takes seconds, and rewrites one column of `_cpu/shared/prices.py`.
A change to a strategy's `cost` needs only a new fit.
"""

import argparse
import itertools
import json
import re
import statistics
from collections import defaultdict
from pathlib import Path

import numpy
from scipy import optimize

from benchmarks import rivals
from flashpool._cpu import choosing, planner
from flashpool._cpu.shared import prices
from flashpool._cpu.shared.costs import SECOND_CACHE_BYTES

ABSOLUTE_WEIGHT = 0.25
"""A choice depends only on ratios between the kernels of one task. Their times themselves count this much."""
INERTIA = 0.3
"""Holds a price that the timings say little about near its old value."""


class _Counts(numpy.ndarray):
    """How often a cost holds each price. As with a float, `+=` makes a new one."""

    __iadd__, __imul__ = numpy.ndarray.__add__, numpy.ndarray.__mul__


UNIT_PRICES = prices.Prices(*numpy.eye(len(prices.Prices._fields)).view(_Counts))


def counts_of(task, kernel, isa):
    """Of each price, and then of what all kernels pay alike: a call, its bytes, and those out of cache."""
    plan = task.plan(isa, kernel)
    shared = [1, task.traffic, max(task.traffic - SECOND_CACHE_BYTES, 0)]
    return [*plan.estimate(isa, UNIT_PRICES), *shared] if plan.name == kernel else None


def fit(races, start):
    """Fits the logarithms of the times. A race lists the counts and the seconds of each kernel."""
    counts, seconds = (numpy.array([entry[field] for race in races for entry in race]) for field in (0, 1))
    task = numpy.repeat(range(len(races)), list(map(len, races)))
    # A kernel that is far behind need only be known to be so.
    weights = numpy.array([min(time for _, time in race) for race in races])[task] / seconds
    start = numpy.log([*start, 1000, 0.005, 0.01])

    def residuals(logarithms):
        errors = numpy.log(counts @ numpy.exp(logarithms) / (1e9 * seconds))
        mean = (numpy.bincount(task, weights * errors) / numpy.bincount(task, weights))[task]
        weighted = numpy.sqrt(weights) * (errors - (1 - ABSOLUTE_WEIGHT) * mean)
        return numpy.concatenate([weighted, INERTIA * (logarithms - start)])

    found = optimize.least_squares(residuals, start, loss="soft_l1", f_scale=0.3).x
    return prices.Prices(*(float(f"{price:.2g}") for price in numpy.exp(found[: len(UNIT_PRICES)])))


def write(table):
    path = Path(prices.__file__)
    text = path.read_text()
    for name, *row in zip(prices.Prices._fields, *map(table.get, prices.VECTOR_BYTES), strict=True):
        text = re.sub(rf'"{name}": \(.*\)', f'"{name}": {tuple(row)}', text)
    path.write_text(text)


def show(timed, isa):
    """How good the choices are, and what each kernel gains over the next best where it is the fastest."""
    regrets, gains = [], defaultdict(list)
    for task, seconds in timed:
        regrets.append(seconds.get(task.plan(isa).name, numpy.nan) / min(seconds.values()))
        if len(seconds) > 1:
            best, second, *_ = sorted(seconds, key=seconds.get)
            gains[best].append(seconds[second] / seconds[best])
    print(f"chosen over best, on the fitted tasks: {numpy.exp(numpy.nanmean(numpy.log(regrets))):.3f}")
    for kernel in sorted(kernel for kernel in gains if "+" not in kernel):
        clear = sum(gain >= 1.2 for gain in gains[kernel])
        typical, most = statistics.median(gains[kernel]), max(gains[kernel])
        print(
            f"{kernel}: wins by a fifth {clear} times, by {typical:.2f} as a median, and by up to {most:.1f}"
        )


def main():
    from benchmarks import random_tasks  # It loads PyTorch, which fitting by itself does not need.

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("time", "fit"))
    parser.add_argument("timings", type=Path, help="a line for each task, with the seconds of each kernel")
    parser.add_argument("--tasks", type=int, default=8000)
    arguments, isa, tasks = parser.parse_args(), planner.chosen_set(), random_tasks.draw(seed=0)
    if arguments.action == "time":
        with arguments.timings.open("a") as file:
            done = len(arguments.timings.read_text().splitlines())
            for task in itertools.islice(tasks, done, arguments.tasks):
                print(json.dumps(rivals.race(task, task.rivals(isa), isa)), file=file, flush=True)
        return
    timings = map(json.loads, arguments.timings.read_text().splitlines())
    timed = [(task, seconds) for seconds, task in zip(timings, tasks, strict=False) if any(seconds)]
    races = [
        [(counts, time) for kernel, time in seconds.items() if (counts := counts_of(task, kernel, isa))]
        for task, seconds in timed
    ]
    table = prices.BY_VECTOR_BYTES
    table[isa.vector_bytes] = fit([race for race in races if race], table[isa.vector_bytes])
    write(table)
    choosing.ranking.cache_clear()
    show(timed, isa)


if __name__ == "__main__":
    main()
