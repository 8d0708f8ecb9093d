"""Each strategy against the oracle, with poisoned results and margins around every tensor."""

import math
import random
from unittest import mock

import torch
from support.contract import check
from support.gpu import DEVICE, cases, on_triton
from support.problems import make_problem, operations, random_problem

from flashpool._core.dtypes import DType
from flashpool._core.windows.operations import Operation
from flashpool._torch import gpu as _gpu
from flashpool._torch.gpu import launch

POOLING = (Operation.POOL, Operation.POOL_WITH_WINNERS, Operation.BACKWARD)
LAST = {"layout": "channels_last"}


def problem(*arguments, **keywords):
    return make_problem(*arguments, device=DEVICE, **keywords)


# The forward strategy, the backward one, and a problem that must take them.
STRATEGIES = {
    "patch of vectors": ("patches", "patches", problem("max", (2, 3, 11, 24), 3, 2, 1)),
    "patch of odd width": ("patches", "patches", problem("min", (1, 3, 9, 13), 3, 1, 1, dtype=torch.float16)),
    "patch of channels": ("patches", "patches", problem("max", (2, 8, 7, 9), 3, 2, 1, **LAST)),
    "patch of 8 columns": (
        "patches",
        "patches",
        problem("mean", (1, 2, 5, 16), 3, 1, 1, dtype=torch.bfloat16),
    ),
    "patch, dilated": (
        "patches",
        "patches",
        problem("max", (1, 2, 9, 12), 2, (1, 3), ((1, 0), (2, 1)), 2, True),
    ),
    "patch, transposed": (
        "patches",
        "patches",
        problem("norm", (2, 4, 4, 5, 6), 2, result_layout="default", **LAST),
    ),
    "patch of bool": ("patches", None, problem("max", (1, 2, 6, 16), 3, 1, 1, dtype=torch.bool)),
    "adaptive": ("windows", "windows", problem("max", (2, 3, 23, 37), outputs=(3, 4))),
    "adaptive, growing": ("windows", "windows", problem("mean", (1, 4, 2, 3), outputs=(16, 25), **LAST)),
    "adaptive, wide mask": ("windows", "windows", problem("max", (1, 2, 9, 13, 17), outputs=(2, 1, 3))),
    "aligned windows": ("windows", "windows", problem("min", (1, 2, 16, 48), (8, 16), dtype=torch.float16)),
    "far dilation": ("windows", "windows", problem("max", (1, 2, 90, 50), (3, 2), (2, 1), (5, 0), (37, 41))),
    "long norm": ("windows", "windows", problem("norm", (1, 2, 400), 270, 130, power=2.5, **LAST)),
    "fractional": ("windows", "windows", problem("max", (2, 4, 19, 14), 3, outputs=(13, 5), **LAST)),
    "separable max": ("separable", "separable", problem("max", (1, 2, 11, 12), 7, 1, 3)),
    "separable mean": ("separable", "separable", problem("mean", (1, 4, 9, 8), 7, 1, 3, divisor=-2, **LAST)),
    "separable norm": ("separable", "windows", problem("norm", (1, 1, 10, 11), 9, 1, power=-1.0)),
    "separable, wide mask": (
        "separable",
        "separable",
        problem("min", (1, 2, 3, 6, 7), (1, 41, 9), (2, 1, 1), (0, 20, 4)),
    ),
    "mostly padding": ("separable", "separable", problem("max", (1, 1, 8, 8), 100_001, 1, 50_000)),
    "int64 mean": (
        "separable",
        None,
        problem("mean", (1, 2, 8, 8), 7, 1, 3, dtype=torch.int64, count_padding=False),
    ),
    "odd planes": ("planes", "planes", problem("mean", (3, 5, 7, 7), outputs=1)),
    "odd planes of halves": (
        "planes",
        "planes",
        problem("max", (1, 7, 3, 3), outputs=1, dtype=torch.float16),
    ),
    "cells": ("windows", "cells", problem("mean", (1, 3, 23, 37), outputs=(3, 5))),
    "cells of halves": (
        "windows",
        "cells",
        problem("mean", (1, 3, 9, 41), outputs=(2, 5), dtype=torch.float16),
    ),
    "cells of a volume": ("windows", "cells", problem("mean", (1, 3, 7, 15, 5), outputs=(2, 3, 1))),
    "narrow cells": ("windows", "cells", problem("mean", (1, 3, 41, 17), outputs=(2, 7))),
    "cells of tiles": ("windows", "cells", problem("mean", (3, 1, 45), 9, divisor=3, dtype=torch.float64)),
    "planes of vectors": (
        "planes",
        "planes",
        problem("max", (2, 9, 12, 28), outputs=1, dtype=torch.bfloat16),
    ),
    "planes of channels": ("planes", "planes", problem("norm", (2, 12, 5, 6), (5, 6), power=3.0, **LAST)),
    "one long plane": ("split-planes", "planes", problem("max", (1, 1, 9, 1001), outputs=1)),
    "split twice": (
        "split-planes",
        "planes",
        problem("mean", (1, 4, 35, 37), outputs=1, dtype=torch.float64, **LAST),
    ),
    "split norm": (
        "split-planes",
        "planes",
        problem("norm", (1, 2, 4500), 4500, dtype=torch.float64, power=-2.0),
    ),
}


def verify(problem, chosen, seed=0, special=True, allocate=None):
    """Returns the strategy that ran each operation."""
    # The interpreter truncates to bfloat16, and a GPU's roots and exponentials flush subnormal numbers.
    rough = problem.reduction.name == "norm" and problem.dtype is DType.float32
    ulps = int(rough or problem.dtype is DType.bfloat16)
    strategies = {}
    with on_triton():
        for operation in chosen:
            if operation in operations(problem):
                plan = _gpu.plan(operation, problem)
                check(plan, operation, problem, seed, allocate, special, ulps)
                strategies[operation] = plan.kernel
    return strategies


def verify_strategies(name, chosen=POOLING, **keywords):
    forward, backward, problem = STRATEGIES[name]
    ran = verify(problem, chosen, **keywords)
    expected = dict(zip(POOLING, (forward, forward, backward), strict=True))
    assert ran and ran == {operation: expected.get(operation, "indices") for operation in ran}


@cases(STRATEGIES)
def test_strategy(case):
    verify_strategies(case)


@cases(["patch, dilated", "patch of channels", "adaptive, wide mask", "fractional"])
def test_operations_on_indices(case):
    verify_strategies(case, [operation for operation in Operation if operation not in POOLING])


@cases(range(8 if DEVICE == "cpu" else 32))
def test_random_problem(case):
    drawn = random_problem(random.Random(case), device=DEVICE)
    assert verify(drawn, Operation, seed=case, special=case % 2 == 1).keys() == set(operations(drawn))


@cases(range(12))
def test_lanes_that_straddle_rows(case):
    """Rows and planes of any length, in tensors that end anywhere within a vector."""
    rng = random.Random(case)
    dtype = rng.choice((torch.float16, torch.float32, torch.float64))
    outputs = rng.randint(1, 3), rng.randint(2, 4)
    shape = 1, rng.randint(1, 5), 9 * outputs[0] + rng.randint(0, 9), 2 * outputs[1] + rng.randint(1, 40)
    for reduction, windows, strategy in (
        ("mean", outputs, "cells"),
        ("mean", 1, "planes"),
        ("max", 1, "planes"),
    ):
        ran = verify(problem(reduction, shape, outputs=windows, dtype=dtype), [Operation.BACKWARD], seed=case)
        assert ran == {Operation.BACKWARD: strategy}


@cases(["patch of vectors", "adaptive, wide mask", "fractional", "one long plane", "cells"])
def test_64_bit_offsets(case):
    with mock.patch.object(launch, "NARROW_LIMIT", 0):
        verify_strategies(case, Operation)


@cases(["patch of vectors", "planes of vectors", "odd planes", "cells"])
def test_tensors_off_the_vector_boundary(case):
    def allocate(slot):
        # A wide mask is aligned to its entries.
        skipped = slot.shape[-1] if slot.dtype is torch.uint8 else 1
        block = torch.empty(math.prod(slot.shape) + skipped, dtype=slot.dtype, device=DEVICE)
        return block.as_strided(slot.shape, slot.strides, skipped)

    verify_strategies(case, allocate=allocate)


@cases([1023, 1024, 1025])
def test_a_grid_too_long_for_one_launch(case):
    """In a GPU's tiles, with one lane for each plane: below, at and above a whole number of programs."""
    with mock.patch.dict(launch.MOST_PROGRAMS, {DEVICE: 1}), mock.patch.dict(launch.LANES_FACTOR, cpu=1):
        ran = verify(problem("mean", (case, 1, 4), 3, 4), POOLING)
    assert set(ran.values()) == {"patches"}
