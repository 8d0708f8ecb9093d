"""What a size that has not been seen costs, as in mini-batches of graphs, of detectors' images and of text.

A stream of calls has random sizes, of which none comes twice. Each round of them is then run again
on other data of the same sizes. The first rounds pay for compiling and for recording the planner.
"""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

import flashpool
from benchmarks.judging import at_most
from benchmarks.kit import Benchmark
from flashpool._bench.results import Figure
from flashpool._engine import dispatch

ROUNDS, FIRST_ROUNDS, CALLS_PER_ROUND = 100, 60, 25
WINDOWS_US, SEGMENTS_US = 60, 30


class Stream(NamedTuple):
    ranges: Sequence[range]
    arguments: Callable[..., Sequence]  # given a number from each range

    def rounds(self):
        sizes = random.Random(0).sample(list(itertools.product(*self.ranges)), ROUNDS * CALLS_PER_ROUND)
        return [sizes[start::ROUNDS] for start in range(ROUNDS)]

    def converted(self, convert):
        return self._replace(arguments=lambda *sizes: convert(*self.arguments(*sizes)))


IMAGES = Stream([range(48, 112)] * 2, lambda *sizes: [torch.ones(1, 8, *sizes)])
TEXTS = Stream([range(8, 17), range(100, 400)], lambda batch, length: [torch.ones(batch, 16, length)])
GRAPHS = Stream(
    [range(200, 300), range(600, 900)],
    lambda nodes, edges: [torch.ones(nodes, 16), *torch.randint(nodes, (2, edges)), nodes],
)
DETECTIONS = Stream(
    [range(8, 24), range(25, 40), range(25, 40)],
    lambda count, *sizes: [torch.ones(1, 16, *sizes), torch.tensor([0.0, 2, 3, 15, 20]).repeat(count, 1)],
)


def as_arrays(*arguments):
    return [each.numpy() if torch.is_tensor(each) else each for each in arguments]


def with_gradient(input, *others):
    return input.requires_grad_(), *others


def trained(function):
    def step(input, *others):
        result = function(input, *others)
        torch.autograd.grad(result, input, result.detach())

    return step


def compiled(function):
    """Its graph calls the operators, as any back end's does."""
    return torch.compile(function, backend="eager", dynamic=True, fullgraph=True)


def stem(input):
    return flashpool.max_pool2d(input, 3, 2, 1)


def box_filter(input):
    return flashpool.pool(input, "mean", (5, 5), 1, "same")


def to_grid(input):
    return flashpool.adaptive_avg_pool2d(input, 7)


def over_time(input):
    return flashpool.adaptive_max_pool1d(input, 1)


def heads(input, boxes):
    return flashpool.roi_align(input, boxes, 3, sampling_ratio=2)


def neighbours(input, source, target, nodes):
    return flashpool.segment_pool(input, target, "mean", gather=source, size=nodes)


def cases():
    return [
        ("max_pool2d", WINDOWS_US, stem, IMAGES),
        ("max_pool2d, with backward", WINDOWS_US, trained(stem), IMAGES.converted(with_gradient)),
        ("max_pool2d, compiled", WINDOWS_US, compiled(stem), IMAGES),
        ("adaptive_avg_pool2d", WINDOWS_US, to_grid, IMAGES),
        ("adaptive_max_pool1d to 1", WINDOWS_US, over_time, TEXTS),
        ("pool", WINDOWS_US, box_filter, IMAGES),
        ("pool of an array", WINDOWS_US, box_filter, IMAGES.converted(as_arrays)),
        ("roi_align", WINDOWS_US, heads, DETECTIONS),
        ("segment_pool", SEGMENTS_US, neighbours, GRAPHS),
        ("segment_pool, with backward", SEGMENTS_US, trained(neighbours), GRAPHS.converted(with_gradient)),
        ("segment_pool, compiled", SEGMENTS_US, compiled(neighbours), GRAPHS),
        ("segment_pool of arrays", SEGMENTS_US, neighbours, GRAPHS.converted(as_arrays)),
    ]


def seconds_of(function, stream, sizes):
    calls = [stream.arguments(*each) for each in sizes]
    start = time.perf_counter()
    for arguments in calls:
        function(*arguments)
    return (time.perf_counter() - start) / len(calls)


def new_sizes():
    for name, limit, function, stream in cases():
        dispatch.forget()
        rounds = [
            seconds_of(function, stream, sizes) - seconds_of(function, stream, sizes)
            for sizes in stream.rounds()
        ]
        later, first = statistics.median(rounds[FIRST_ROUNDS:]), sum(rounds[:FIRST_ROUNDS]) * CALLS_PER_ROUND
        yield Figure(name, "extra time for a new size", later * 1e6, at_most(limit), " µs")
        yield Figure(name, f"extra time for the first {FIRST_ROUNDS * CALLS_PER_ROUND:,}", first, unit=" s")


BENCHMARK = Benchmark("the extra time of a call whose size has not been seen", probes=[new_sizes])
