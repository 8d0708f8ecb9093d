"""Views are read where they lie, and nothing outside them is touched."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.catalogue.entry import forced_plan
from support.catalogue.windows import ENTRIES
from support.contract import check
from support.marks import quick_first
from support.pages import guarded_memory
from support.problems import make_problem, random_problem

import flashpool
from flashpool._core.forms import Layout
from flashpool._core.windows.operands import INPUT
from flashpool._core.windows.operations import Operation
from flashpool._cpu import tiles
from flashpool._torch import cpu

FORWARD = Operation.POOL, Operation.POOL_WITH_WINNERS


def with_gaps(problem, rng):
    """Strides with a gap after some of the dimensions, though never inside the innermost."""
    slot = problem.form(INPUT)
    channels = len(problem.planes) - 1
    order = sorted(range(len(slot.shape)), key=lambda dimension: (slot.strides[dimension], -dimension))
    if problem.layout is Layout.DEFAULT and channels and rng.random() < 0.3:
        order[-2:] = reversed(order[-2:])
    strides, stride = [0] * len(order), 1
    for dimension in order:
        strides[dimension] = stride
        stride *= slot.shape[dimension]
        stride += rng.choice((0, 3) if dimension > channels else (1, 40)) * (stride > 1)
    return tuple(strides)


def check_view(operation, problem, strides, seed, kernel=None):
    plan = forced_plan(kernel, operation, problem) if kernel else cpu.plan(operation, problem)
    run = plan.restride(strides)
    assert run is not None, (strides, problem)
    with guarded_memory(at_end=seed % 2 == 0) as allocate:

        def allocate_view(slot):
            if slot.operand != INPUT:
                return allocate(slot)
            view = allocate(slot._replace(strides=strides))
            # The gaps start as NaN, which would send every maximum to its second run.
            reach = sum((size - 1) * stride for size, stride in zip(slot.shape, strides, strict=True))
            view.as_strided([reach + 1], [1]).fill_(100)
            return view

        check(plan._replace(run=run), operation, problem, seed, allocate_view, special=seed % 3 == 2)


@pytest.mark.slow
@pytest.mark.parametrize("entry", [each for each in ENTRIES if each.operation in FORWARD], ids=str)
def test_every_kernel_reads_a_view(entry, tuned):
    problem = entry.problem(max(entry.sizes or [35]), entry.dtype)
    for seed in range(2):
        check_view(
            entry.operation, problem, with_gaps(problem, random.Random(f"{entry} {seed}")), seed, entry.kernel
        )


@pytest.mark.parametrize("seed", quick_first(3, range(24)))
def test_random_views(seed, tuned):
    rng = random.Random(f"views {seed}")
    problem = random_problem(rng, elements=6000).in_simplest_layout()
    operation = rng.choice(FORWARD) if problem.reduction.selects else Operation.POOL
    check_view(operation, problem, with_gaps(problem, rng), seed)


VIEWS = {
    "split": lambda tensor: tensor[:, 2:7],
    "expanded": lambda tensor: tensor[:1].expand(3, -1, -1, -1),
    "transposed": lambda tensor: tensor.transpose(2, 3),
    "every other image": lambda tensor: tensor[::2],
    "every other column": lambda tensor: tensor[..., :20:2],
    "cropped": lambda tensor: tensor[..., 1:-1],
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", VIEWS)
def test_a_global_mean_copies_nothing(name, layout):
    view = VIEWS[name](torch.randn(4, 12, 20, 21).contiguous(memory_format=layout))
    with torch.profiler.profile() as profile:
        result = flashpool.adaptive_avg_pool2d(view, 1)
    assert "aten::copy_" not in [event.name for event in profile.events()]
    torch.testing.assert_close(result, F.adaptive_avg_pool2d(view, 1))


@pytest.mark.parametrize("layout", quick_first(1, [(3, 4), (1, 2), (1, 3), (2, 7), (3, 40)]))
@pytest.mark.parametrize(("reduction", "operation"), [("mean", FORWARD[0]), ("max", FORWARD[1])])
def test_a_global_pool_skips_the_gaps_between_pixels(reduction, operation, layout, tuned):
    channels, pixel = layout
    problem = make_problem(reduction, (3, channels, 9, 61), outputs=1, layout="channels_last")
    for seed in range(3):
        check_view(operation, problem.in_simplest_layout(), (9 * 61 * pixel + 5, 1, 61 * pixel, pixel), seed)


@pytest.mark.parametrize("windows", [{"outputs": 1}, {"kernel": 17, "stride": 1, "padding": 8}], ids=str)
def test_winners_of_transposed_planes_count_along_the_rows(windows, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", 2048)
    problem = make_problem("max", (2, 3, 200, 21), **windows)
    for seed in range(3):
        check_view(Operation.POOL_WITH_WINNERS, problem, (12600, 4200, 1, 200), seed)
