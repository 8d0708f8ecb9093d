"""`segment_pool` on skewed degrees, odd widths, narrow rows and ten times the items."""

from functools import partial
from unittest import mock

import torch

from benchmarks.judging import Target, at_least, at_most
from benchmarks.kit import Benchmark
from benchmarks.segment_cases import OVER_FUSED, OVER_SCATTER, Workload, cases, ours, targets
from benchmarks.targets import INFERENCE, TRAINING
from flashpool._bench.results import Figure
from flashpool._bench.suites import grid
from flashpool._bench.timing import race
from flashpool._cpu import recipes

GRAPHS = [
    Workload("skewed-graph", 20_000, 100, 20_000, 280_000, "skewed"),
    Workload("skewed-molecules", 3000, 301, 3000, 6500, "skewed"),
]
BATCHES = [
    Workload("skewed-readout", 50_000, 301, 2048, spread="skewed", in_order=True),
    Workload("skewed-pillars", 150_000, 67, 25_000, spread="skewed"),
]
AWKWARD = [
    Workload("one-hub", 150_000, 64, 25_000, spread="hub"),
    Workload("mostly-empty", 50_000, 16, 1_050_000),
    Workload("width-1", 1_000_000, 1, 50_000),
    Workload("width-3", 1_000_000, 3, 50_000),
]


def training_step(workload):
    input, *guides = workload.draw()
    input, upstream = input.requires_grad_(), torch.randn(workload.segments, workload.width)
    return lambda: torch.autograd.grad(ours(workload, "mean", input, *guides), input, upstream)


def scratch_bytes(step):
    with mock.patch.object(recipes, "make", wraps=recipes.make) as allocate:
        step()
    return sum(len(call.args[0]()) for call in allocate.call_args_list)


def ten_times_the_items():
    """The nodes stay as they are, so that the rows come from the same level of the cache."""
    steps = {edges: training_step(Workload("", 10_000, 64, 10_000, edges)) for edges in (400_000, 4_000_000)}
    for quantity, (less, more) in (
        ("time", race(steps).values()),
        ("scratch", map(scratch_bytes, steps.values())),
    ):
        yield Figure("ten times the items", quantity, more / less, at_most(12))


def thread_use():
    threads = torch.get_num_threads()
    counts = {count: partial(torch.set_num_threads, count) for count in (1, threads)}
    for workload in AWKWARD:
        input, index = workload.draw()
        seconds = race(dict.fromkeys(counts, partial(ours, workload, "mean", input, index)), before=counts)
        torch.set_num_threads(threads)
        yield Figure(workload.name, f"gain of {threads} threads over one", seconds[1] / seconds[threads])


BENCHMARK = Benchmark(
    "segment pooling with skewed degrees and odd widths, in awkward shapes, and at ten times the items",
    probes=[ten_times_the_items, thread_use],
    targets=[
        *targets("skewed and odd", GRAPHS, BATCHES),
        Target(
            "awkward segments",
            grid(cases(*AWKWARD), INFERENCE, TRAINING),
            each={OVER_SCATTER: at_least(1), OVER_FUSED: at_least(1)},
        ),
    ],
)
