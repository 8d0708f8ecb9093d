"""What a size that has not been seen costs, as in mini-batches of graphs, of detectors' images and of text.

A stream of calls has random sizes, of which none comes twice. It is taken in rounds, and each round is run a
second time, when its sizes are known. The first rounds pay for compiling and for recording the planner.
"""

import itertools
import random
import statistics
import time

import torch

import flashpool
from benchmarks.judging import at_most
from benchmarks.kit import Benchmark
from benchmarks.tables import figures
from flashpool._bench.results import Figure

ROUNDS, FIRST_ROUNDS, CALLS_PER_ROUND = 100, 60, 25
WINDOWS_US, SEGMENTS_US = 60, 30


def distinct(*ranges):
    return random.Random(0).sample(list(itertools.product(*ranges)), ROUNDS * CALLS_PER_ROUND)


def images():
    return ([torch.ones(1, 8, *sizes)] for sizes in distinct(range(48, 112), range(48, 112)))


def texts():
    return ([torch.ones(batch, 16, length)] for batch, length in distinct(range(8, 17), range(100, 400)))


def graphs():
    for nodes, edges in distinct(range(200, 300), range(600, 900)):
        yield torch.ones(nodes, 16), *torch.randint(nodes, (2, edges)), nodes


def detections():
    for height, width, count in distinct(range(25, 40), range(25, 40), range(8, 24)):
        yield torch.ones(1, 16, height, width), torch.tensor([[0.0, 2, 3, 15, 20]]).repeat(count, 1)


def as_arrays(stream):
    return ([each.numpy() if torch.is_tensor(each) else each for each in call] for call in stream)


def with_gradients(stream):
    return ([input.requires_grad_(), *others] for input, *others in stream)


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
        ("max_pool2d", WINDOWS_US, stem, images()),
        ("max_pool2d, with backward", WINDOWS_US, trained(stem), with_gradients(images())),
        ("max_pool2d, compiled", WINDOWS_US, compiled(stem), images()),
        ("adaptive_avg_pool2d", WINDOWS_US, to_grid, images()),
        ("adaptive_max_pool1d to 1", WINDOWS_US, over_time, texts()),
        ("pool", WINDOWS_US, box_filter, images()),
        ("pool of an array", WINDOWS_US, box_filter, as_arrays(images())),
        ("roi_align", WINDOWS_US, heads, detections()),
        ("segment_pool", SEGMENTS_US, neighbours, graphs()),
        ("segment_pool, with backward", SEGMENTS_US, trained(neighbours), with_gradients(graphs())),
        ("segment_pool, compiled", SEGMENTS_US, compiled(neighbours), graphs()),
        ("segment_pool of arrays", SEGMENTS_US, neighbours, as_arrays(graphs())),
    ]


def extra_seconds(function, calls):
    """For each call. The inputs are read beforehand, so that both runs find them in the same cache."""
    for input, *_ in calls:
        input.sum()
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        for arguments in calls:
            function(*arguments)
        seconds.append(time.perf_counter() - start)
    return (seconds[0] - seconds[1]) / len(calls)


def new_sizes():
    for name, limit, function, stream in cases():
        rounds = [
            extra_seconds(function, list(itertools.islice(stream, CALLS_PER_ROUND))) for _ in range(ROUNDS)
        ]
        later, first = statistics.median(rounds[FIRST_ROUNDS:]), sum(rounds[:FIRST_ROUNDS]) * CALLS_PER_ROUND
        yield Figure(name, "extra time for a new size", later * 1e6, at_most(limit), " µs")
        yield Figure(name, f"extra time for the first {FIRST_ROUNDS * CALLS_PER_ROUND:,}", first, unit=" s")


BENCHMARK = Benchmark(
    "the extra time of a call whose size has not been seen", probes=[new_sizes], tables={"new-sizes": figures}
)
