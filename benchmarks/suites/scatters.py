"""`flashpool.scatter` and `segment_softmax` against PyTorch's scatter, whose index is an expanded view."""

import math
from functools import partial
from typing import NamedTuple

import torch

import flashpool
from benchmarks.judging import SPEEDUP, Target, at_least
from benchmarks.kit import Benchmark, Lineup, contest
from benchmarks.targets import INFERENCE, TRAINING
from flashpool._bench.results import OURS
from flashpool._bench.suites import grid


def scatter(src, index, dim, size, reduce):
    shape = (*src.shape[:dim], size, *src.shape[dim + 1 :])
    if reduce == "sum":
        return src.new_zeros(shape).scatter_add_(dim, index.expand_as(src), src)
    name = {"mean": "mean", "max": "amax"}[reduce]
    return src.new_zeros(shape).scatter_reduce_(dim, index.expand_as(src), src, name, include_self=False)


def softmax(src, index, dim, size):
    """As PyG writes it."""
    powers = (src - scatter(src.detach(), index, dim, size, "max").index_select(dim, index.flatten())).exp()
    return powers / scatter(powers, index, dim, size, "sum").index_select(dim, index.flatten())


class Workload(NamedTuple):
    name: str
    shape: tuple
    index_shape: tuple
    dim: int
    size: int
    in_order: bool = False

    def case(self, reduce):
        def lineup(setting):
            # No two values tie, since the engines share a gradient among ties differently.
            src = (torch.randperm(math.prod(self.shape)) / 2**20 - 0.9999995).view(self.shape)
            index, where = torch.randint(self.size, self.index_shape), {"dim": self.dim, "size": self.size}
            index = index.sort(self.dim).values if self.in_order else index
            if reduce == "softmax":
                engines = {
                    OURS: lambda src, index: flashpool.segment_softmax(src, index.flatten(), **where),
                    "PyTorch": partial(softmax, **where),
                }
            else:
                engines = {
                    OURS: partial(flashpool.scatter.scatter, dim=self.dim, dim_size=self.size, reduce=reduce),
                    "PyTorch": partial(scatter, reduce=reduce, **where),
                }
            return Lineup([src, index], engines)

        call = f"{reduce} of {self.shape} by {self.index_shape} into {self.size:,} along axis {self.dim}"
        return contest(f"{self.name}-{reduce}", call + ", in order" * self.in_order, lineup)


SCATTERS = [
    Workload("point-features", (8, 32, 3000), (8, 1, 3000), 2, 500),
    Workload("feature-plane", (8, 32, 3000), (8, 1, 3000), 2, 128 * 128),
    Workload("batched-points", (8, 3000, 32), (8, 3000, 1), 1, 500),
    Workload("channels-first", (32, 100_000), (1, 100_000), 1, 5000),
    Workload("index-for-each-row", (64, 10_000), (64, 10_000), 1, 100),
    Workload("index-for-each-column", (10_000, 64), (10_000, 64), 0, 500),
    Workload("image-columns", (4, 16, 64, 64), (4, 1, 64, 64), 2, 64),
    Workload("numbers", (1_000_000,), (1_000_000,), 0, 50_000),
    Workload("rows-in-order", (50_000, 64), (50_000, 1), 0, 2000, in_order=True),
    Workload("small-batch", (1500, 64), (1500, 1), 0, 700),
]
SOFTMAXES = [Workload(f"heads-{heads}", (280_000, heads), (280_000, 1), 0, 20_000) for heads in (1, 4, 8)]
CASES = {
    "scatters": [each.case(reduce) for each in SCATTERS for reduce in ("sum", "mean", "max")],
    "softmaxes": [each.case("softmax") for each in SOFTMAXES],
}

BENCHMARK = Benchmark(
    "flashpool.scatter and segment_softmax against PyTorch's scatter",
    targets=[
        Target(title, grid(cases, INFERENCE, TRAINING), each={SPEEDUP: at_least(1)})
        for title, cases in CASES.items()
    ],
)
