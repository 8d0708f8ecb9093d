"""The same work, spelt with another layout or with a mask, should cost about the same."""

import math
from functools import partial

import torch

from benchmarks.judging import at_most
from benchmarks.kit import Benchmark
from flashpool import pool, segment_pool
from flashpool._bench.probes import time_over
from flashpool._bench.results import Figure


def on_one_thread(subject, quantity, step, baseline, limit):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    step(), baseline()  # The first calls plan and compile.
    ratio = time_over(step, baseline)
    torch.set_num_threads(threads)
    return Figure(subject, quantity, ratio, at_most(limit))


def layouts():
    plane, cube = torch.rand(2048, 2048), torch.rand(730, 90, 180)
    pixels = torch.randint(256, (1024, 1024, 3), dtype=torch.uint8)
    spellings = {
        "5x5 {} of a transposed 2048x2048": [(plane.T, (5, 5)), (plane, (5, 5))],
        "(5, 5, 1) {} of uint8 1024x1024x3": [(pixels, (5, 5, 1)), (pixels.permute(2, 0, 1), (5, 5))],
        "rolling {} of 31 along the first axis of 730x90x180, through movedim": [
            (cube.movedim(0, -1), (31,)),
            (cube.view(730, -1), (31, 1)),
        ],
    }
    for subject, pair in spellings.items():
        for reduce in "max", "mean", "median":
            steps = (partial(pool, input, reduce, kernel, 1, "same") for input, kernel in pair)
            yield on_one_thread(subject.format(reduce), "time over the best spelling's", *steps, 1.3)


def segments():
    channels, index = torch.randn(32, 100_000), torch.randint(5000, (100_000,))
    rows, wider = channels.T.contiguous(), torch.randn(100_000, 48)
    for order, numbers in ("in no order", index), ("in order", index.sort().values):
        for reduce in "sum", "mean", "max", "std", "median":
            step = partial(segment_pool, index=numbers, reduce=reduce, size=5000)
            subject = f"{reduce} of segments {order}, along the last axis of 32x100,000"
            steps = partial(step, channels, dim=1), partial(step, rows)
            yield on_one_thread(subject, "time over the best spelling's", *steps, 1.3)
    steps = (partial(segment_pool, each, index, size=5000) for each in (wider[:, :32], rows))
    yield on_one_thread("mean of segments of 32 of 48 columns", "time over the best spelling's", *steps, 1.3)


def masked_gradients():
    input, mask = torch.randn(8, 720, 1440), torch.rand(8, 720, 1440) >= 0.3
    gaps = {
        "a mask": (input, {"mask": mask}),
        "NaN": (input.masked_fill(~mask, math.nan), {"skip_nan": True}),
    }

    def backward(data, *call, **options):
        leaf = data.detach().requires_grad_()
        result = pool(leaf, *call, **options)
        return partial(torch.autograd.grad, result, leaf, torch.ones_like(result), retain_graph=True)

    for reduce in "mean", "max", "var":
        for windows, call in ("4x4 block", ((4, 4),)), ("3x3 sliding", ((3, 3), 1, 1)):
            for name, (data, options) in gaps.items():
                steps = backward(data, reduce, *call, **options), backward(input, reduce, *call)
                subject = f"backward of a {windows} {reduce} with {name}"
                yield on_one_thread(subject, "time over the unmasked", *steps, 2)


BENCHMARK = Benchmark(
    "the same work in another layout, and gradients with gaps",
    probes=[layouts, segments, masked_gradients],
)
