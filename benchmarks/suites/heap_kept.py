"""The whole models again, in a process whose allocator keeps the memory that is freed.

Eager PyTorch makes large temporaries. By default glibc hands each back to the system, and the next one pays
a page fault for every 4 KB. That price differs widely between machines, so gains without it travel better.
"""

from benchmarks.judging import Target, against, at_least
from benchmarks.kit import Benchmark
from benchmarks.suites import whole_models
from benchmarks.suites.whole_models import CSR, INFERENCE, TRAINING
from flashpool._bench.suites import grid

HEAP_KEPT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


def renamed(models):
    return [model._replace(name=f"{model.name}, heap kept") for model in models]


MODELS = renamed(whole_models.EVERY_MODEL)
GRAPH_NETWORKS = [model for model in MODELS if CSR in model.others]

BENCHMARK = Benchmark(
    "whole models, with freed memory kept in the heap",
    entries=grid(MODELS, INFERENCE, TRAINING),
    environment=HEAP_KEPT,
    targets=[
        Target("graph networks, heap kept", grid(GRAPH_NETWORKS, setting), each={against(CSR): at_least(1)})
        for setting in (INFERENCE, TRAINING)
    ],
    needs_vision=True,
)
