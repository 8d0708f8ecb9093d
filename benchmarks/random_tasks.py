"""Random operations on windows, to which the prices of the cost model are fitted."""

import itertools
import math
import random

import numpy
import torch

import flashpool
from benchmarks.rivals import tasks_of
from flashpool._bench import sweep
from flashpool._bench.trial import arranged
from flashpool._core import geometry
from flashpool._core.windows.operations import Operation

MOST_BYTES, MOST_TAPS = 12e6, 1e8
SIZES_PER_CALL = 3
"""A kernel serves many sizes, so each call is also made at others, which need few new compiles."""


def swept_tasks(case, setting):
    input = arranged(torch.empty(case.shape, dtype=getattr(torch, setting.dtype)), setting.layout, case.rank)
    input = case.viewed(input).requires_grad_(setting.mode == "training")
    return _tasks(
        lambda: getattr(flashpool, case.operator)(input, *case.arguments, **dict(case.keywords)), input
    )


def _tasks(function, input):
    def call():
        result = function()
        if input.requires_grad:
            torch.autograd.grad(result, input, torch.empty_like(result))

    return tasks_of(call)


def _like_the_sweep(rng, swept):
    """As the sweep's calls are drawn, but never one of them."""
    entry = sweep._draw(rng)
    return [] if entry in swept else swept_tasks(*entry)


def _statistic(rng):
    """What `pool` does to images, cubes and series, and to the padded tiles of those."""
    rank, channels = rng.choice((1, 1, 2, 2, 2, 3)), rng.choice((1, 1, 1, 1, 1, 2, 3, 3, 4, 16, 100, 3000))
    reduce = rng.choice(("max", "max", "min", "mean", "mean", "mean", "sum", "var", "std"))
    dtype = rng.choice(("float32",) * 4 + ("float64", "uint8", "uint8", "uint16", "bool"))
    dtype = getattr(torch, "uint8" if dtype == "bool" and reduce not in ("max", "min") else dtype)
    side = rng.choice((3, 5, 7, 9, 11, 15, 21, 31, 51, 101, 401, 2001, 10001)[: (13, 10, 7)[rank - 1]])
    kernel, stride, dilation = [rng.choice((side, side, side, side, 1, 3)) for _ in range(rank)], 1, 1
    if rng.random() < 0.15:
        kernel = stride = [rng.choice((2, 2, 3, 4, 4, 8))] * rank
    elif rng.random() < 0.15:
        dilation = rng.choice((2, 3, 4))
    is_tile = rng.random() < 0.4
    elements = (2**18 if is_tile else 2 ** rng.uniform(18, 22.5)) / dtype.itemsize / channels
    batch = rng.choice((1, 1, 8, 300)) if rank == 1 else 1
    shares = numpy.array([rng.uniform(1, 2) for _ in range(rank)])
    sizes = numpy.maximum((elements / batch) ** (shares / shares.sum()), numpy.array(kernel) * dilation + 2)
    input = arranged(torch.empty(batch, channels, *map(int, sizes), dtype=dtype), "channels_last", rank)
    options = {"padding": 0 if is_tile or stride != 1 else "same", "dilation": dilation}
    if reduce in ("mean", "sum") and rng.random() < 0.25:
        options["weights"] = [numpy.hanning(taps + 2)[1:-1].tolist() for taps in kernel]
    if rng.random() < 0.25:
        options |= {"skip_nan": True} if dtype.is_floating_point else {}
    elif rng.random() < 0.1:
        options |= {"mask": torch.ones_like(input, dtype=torch.bool), "empty": 0}
    elif dtype.is_floating_point and rng.random() < 0.25:
        input.requires_grad_()
    return _tasks(lambda: flashpool.pool(input, reduce, kernel, stride, **options), input)


def _resized(rng, task):
    """The same windows on another shape."""

    def other(axis):
        size = max(round(axis.size * 2 ** rng.uniform(-1.5, 1.5)), axis.extent)
        if axis == geometry.UNIT:
            return axis
        if axis.kind is geometry.Kind.ADAPTIVE or axis.size == axis.kernel:
            return geometry.adaptive(size, min(axis.outputs, size))
        return geometry.sliding(size, axis.kernel, axis.stride, axis.before, axis.after, axis.dilation, False)

    problem = task.problem
    planes = math.ceil(problem.batch * 2 ** rng.uniform(-2, 1)), problem.channels
    return task._replace(problem=problem._replace(axes=tuple(map(other, problem.axes)), planes=planes))


def _is_modest(task):
    problem = task.problem
    windows = problem.batch * problem.channels * problem.output_plane
    is_chosen = task.operation in (Operation.POOL, Operation.POOL_WITH_WINNERS, Operation.BACKWARD)
    return is_chosen and task.traffic <= MOST_BYTES and windows * problem.axes[0].kernel <= MOST_TAPS


def draw(seed):
    """Without end."""
    rng, swept = random.Random(f"prices {seed}"), set(sweep.entries())
    for number in itertools.count():
        for task in _like_the_sweep(rng, swept) if number % 3 else _statistic(rng):
            can_resize = task.strides is None and task.problem.valid is None
            others = [_resized(rng, task) for _ in range((SIZES_PER_CALL - 1) * can_resize)]
            yield from filter(_is_modest, [task, *others])
