"""What a process pays before its calls are warm, with and without kernels on disk."""

import compileall
import tempfile
import time

import torch

import flashpool
from benchmarks.judging import at_most
from benchmarks.kit import Benchmark
from benchmarks.tables import figures
from flashpool._bench.cases import Case
from flashpool._bench.results import Figure
from flashpool._bench.timing import fresh_process

# The pools of each model, in order and without repeats.
MODELS = {
    "ResNet-50": ["max_pool2d(8x64x112x112, 3, 2, 1)", "adaptive_avg_pool2d(8x2048x7x7, 1)"],
    "GoogLeNet": [
        "max_pool2d(2x64x112x112, 3, 2, ceil_mode=True)",
        "max_pool2d(2x192x56x56, 3, 2, ceil_mode=True)",
        "max_pool2d(2x192x28x28, 3, 1, 1, ceil_mode=True)",
        "max_pool2d(2x480x28x28, 3, 2, ceil_mode=True)",
        "max_pool2d(2x480x14x14, 3, 1, 1, ceil_mode=True)",
        "max_pool2d(2x832x14x14, 2, 2, ceil_mode=True)",
        "max_pool2d(2x832x7x7, 3, 1, 1, ceil_mode=True)",
        "adaptive_avg_pool2d(2x1024x7x7, 1)",
    ],
    "S3D": [
        "max_pool3d(1x64x8x112x112, (1, 3, 3), (1, 2, 2), (0, 1, 1))",
        "max_pool3d(1x192x8x56x56, (1, 3, 3), (1, 2, 2), (0, 1, 1))",
        "max_pool3d(1x192x8x28x28, 3, 1, 1)",
        "max_pool3d(1x480x8x28x28, 3, 2, 1)",
        "max_pool3d(1x480x4x14x14, 3, 1, 1)",
        "max_pool3d(1x832x4x14x14, 2, 2)",
        "max_pool3d(1x832x2x7x7, 3, 1, 1)",
        "avg_pool3d(1x1024x2x7x7, (2, 7, 7), 1)",
    ],
}
# Calls whose kernels have the most code: powers that need a logarithm, and many taps.
LONG_TO_COMPILE = [
    ("lp_pool2d(8x64x56x56, 2.5, 7, 4)", "float64"),
    ("lp_pool2d(8x64x56x56, 2.5, 7, 4)", "float32"),
    ("lp_pool2d(8x64x56x56, 2.5, 3, 1)", "bfloat16"),
    ("lp_pool3d(2x16x24x24x24, 2.5, 3, 2)", "float64"),
    ("max_pool2d(8x64x56x56, 7, 4, 3)", "float16"),
    ("max_pool2d(8x64x56x56, 5, 1, 2)", "float64"),
    ("max_pool3d(2x16x24x24x24, 3, 2, 1)", "bfloat16"),
    ("avg_pool3d(2x16x24x24x24, 5, 3, 2)", "float16"),
]
# The medians with the longest selection networks, and a variance, which carries the most totals.
LONG_STATISTICS = [
    ("median", (11, 11), "float32"),
    ("median", (11, 11), "float64"),
    ("median", (10, 10), "float16"),
    ("median", (31, 31), "float32"),
    ("mode", (7, 7), "float32"),
    ("std", (7, 7), "bfloat16"),
]


def warm_up_pytorch():
    """Autograd's first call imports modules, which is not flashpool's cost."""
    input = torch.ones(2**20, requires_grad=True)
    torch.autograd.grad(input.exp(), input, torch.ones_like(input))


def passes(call, dtype, training):
    case = Case.parse(call)
    operator = getattr(flashpool, case.operator)
    return beyond_warm(
        lambda input: operator(input, *case.arguments, **dict(case.keywords)), case.shape, dtype, training
    )


def statistic_passes(reduction, window, dtype, training):
    return beyond_warm(
        lambda input: flashpool.pool(input, reduction, window, 1, "same"), (512, 512), dtype, training
    )


def beyond_warm(function, shape, dtype, training):
    """The seconds that the first forward takes beyond a warm one, and in training the first backward too."""
    input = torch.rand(shape, dtype=getattr(torch, dtype), requires_grad=training)

    def timed():
        start = time.perf_counter()
        values = function(input)
        middle = time.perf_counter()
        if not training:
            return [middle - start]
        torch.autograd.grad(values, input, values.detach())
        return [middle - start, time.perf_counter() - middle]

    return [first - warm for first, warm in zip(timed(), timed(), strict=True)]


def first_calls(calls, training):
    warm_up_pytorch()
    return sum(sum(passes(call, "float32", training)) for call in calls)


def later_processes():
    # pip compiles the bytecode of what it installs. A checkout may have none, and would compile it each time.
    compileall.compile_dir(flashpool.__path__[0], quiet=1)
    for model, calls in MODELS.items():
        for mode in ("inference", "training"):
            seconds = []
            with tempfile.TemporaryDirectory() as cache:
                for _ in range(2):
                    with fresh_process(FLASHPOOL_CACHE=cache) as process:
                        seconds.append(process.submit(first_calls, calls, mode == "training").result())
            first, later = seconds
            subject = f"{model}'s pools: {mode}"
            yield Figure(subject, "first calls of the first process", first, unit=" s")
            yield Figure(subject, "a later process over the first", later / first, at_most(0.25))


def longest_compile():
    """A pass may compile more than one kernel, so this is an upper bound."""
    seconds = {}
    with fresh_process(FLASHPOOL_CACHE="off") as process:
        process.submit(first_calls, ["max_pool1d(1x1x4, 2)"], False).result()  # This loads LLVM.
        for measure, calls in ((passes, LONG_TO_COMPILE), (statistic_passes, LONG_STATISTICS)):
            for call in calls:
                seconds[", ".join(map(str, call))] = max(
                    max(process.submit(measure, *call, training).result()) for training in (False, True)
                )
    worst = max(seconds, key=seconds.get)
    yield Figure("calls with the most code", "compile, worst", seconds[worst], at_most(1.5), " s", worst)


BENCHMARK = Benchmark(
    "the first calls of a model in the first process and in a later one, and the longest compile",
    probes=[later_processes, longest_compile],
    tables={"start": figures},
)
