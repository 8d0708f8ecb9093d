"""`segment_pool` against scatters and PyTorch's fused operators, on graphs, batches and point clouds."""

from benchmarks.kit import Benchmark
from benchmarks.segment_cases import Workload, targets

GRAPHS = [Workload("large", 50_000, 128, 50_000, 1_000_000), Workload("molecules", 3000, 256, 3000, 6500)]
BATCHES = [Workload("readout", 50_000, 256, 2048, in_order=True), Workload("pillars", 150_000, 64, 25_000)]

BENCHMARK = Benchmark(
    "segment pooling against scatters, embedding_bag, sparse products and segment_reduce",
    targets=list(targets("segments", GRAPHS, BATCHES)),
)
