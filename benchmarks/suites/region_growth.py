"""How the time and the memory of region pooling grow."""

import sys
import warnings

import torch

import flashpool
from benchmarks.judging import at_most
from benchmarks.kit import Benchmark
from benchmarks.suites.regions import Workload
from flashpool._bench.probes import scratch_bytes, time_over
from flashpool._bench.results import Figure
from flashpool._bench.timing import fresh_process


def backward_of(side, boxes):
    """Small boxes, and one that covers the map."""
    workload = Workload("", (1, 32, side, side), boxes, 2, (2, 6))
    input, rows = torch.zeros(workload.shape, requires_grad=True), workload.draw_boxes()
    rows[0, 1:] = torch.tensor([0, 0, side, side])
    result = flashpool.roi_align(input, rows, workload.bins, sampling_ratio=2)
    gradient = torch.ones_like(result)
    return lambda: torch.autograd.grad(result, input, gradient, retain_graph=True)


def backward_time():
    torch.manual_seed(0)
    ratio = time_over(backward_of(1000, 200_000), backward_of(316, 20_000))
    # The smaller call's tensors fit in the cache, and its gradient needs no fresh pages.
    yield Figure("roi_align's backward: 10x the map and 10x the boxes", "growth in time", ratio, at_most(15))


def traced_scratch():
    torch.manual_seed(0)
    workload = Workload("", (1, 64, 50, 50), 100, 7, (10, 40))
    input, boxes = torch.randn(workload.shape), workload.draw_boxes()
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(lambda x, rows: flashpool.roi_pool(x, rows, 7), (input[:, :2], boxes[:1]))
    for _ in range(3):  # The first runs load code.
        traced(input, boxes[:1])
    return scratch_bytes(lambda: [traced(input, boxes)])


def traced_memory():
    if sys.platform == "linux":
        with fresh_process(MALLOC_MMAP_THRESHOLD_="65536") as process:
            used = process.submit(traced_scratch).result()
        yield Figure("a traced roi_pool: 2 MB of map and result", "memory", used / 1e6, at_most(20), " MB")


BENCHMARK = Benchmark(
    "how the time and the memory of region pooling grow",
    probes=[backward_time, traced_memory],
)
