"""The choice by cost. Any kernel that takes a call may be chosen for it, so each must be right."""

import math
import random

import pytest
import torch
from support.kernels import forced
from support.marks import quick_first
from support.problems import make_problem, operations, random_problem

import flashpool
from flashpool._core.windows.operations import Operation
from flashpool._cpu import choosing, planner, recipes, staging, windows
from flashpool._cpu.shared.prices import BY_VECTOR_BYTES, Prices
from flashpool._jit.launch import Launch


def toy(name, cost, takes=lambda size: True):
    def plan(size, isa):
        return Launch(print, size, 0, 1, 1) if takes(size) else None

    return choosing.Strategy(name, plan, lambda size, launch, isa, prices: cost(size))


TOYS = (
    toy("flat", lambda size: 100),
    toy("linear", lambda size: size),
    toy("even", lambda size: size / 2, takes=lambda size: size % 2 == 0),
)


@pytest.mark.parametrize(
    ("size", "rounded", "kernel", "expected"),
    [
        (10, 10, "", "even"),
        (9, 10, "", "linear"),
        (1000, 1000, "", "flat"),
        (10, 10, "flat", "flat"),
        (999, 999, "even", "flat"),
    ],
)
def test_the_cheapest_that_takes_the_subject_is_chosen(size, rounded, kernel, expected):
    with choosing.forcing(kernel):
        assert choosing.cheapest(TOYS, size, rounded, planner.chosen_set()).strategy == expected


def choices_for(operation, problem, isa, threads=1):
    with choosing.forcing() as choices:
        windows.recipe(operation, problem, recipes.Variant(isa, threads))
    return choices


def test_costs_are_linear_in_the_prices_and_choices_ignore_the_threads(isa, tuned):
    """The fit relies on the first, and equal results on any number of threads on the second."""
    rng, prices = random.Random(0), BY_VECTOR_BYTES[isa.vector_bytes]
    for _ in range(60):
        problem = random_problem(rng, elements=50_000)
        for operation in operations(problem)[:3]:
            alone, shared = (choices_for(operation, problem, isa, threads) for threads in (1, 16))
            assert [each.strategy for each in alone] == [each.strategy for each in shared]
            for strategy, subject in ((one, each.subject) for each in alone for one in each.strategies):
                cost = strategy.estimate(subject, isa, prices)
                doubled = strategy.estimate(subject, isa, Prices(*(2 * price for price in prices)))
                assert cost > 0 and doubled == pytest.approx(2 * cost)


@pytest.mark.parametrize(
    "window", [lambda taps: ((taps, 3, 3), 1, 0), lambda taps: ((1, taps, taps), 1, 0, 2)]
)
def test_the_cost_of_a_sum_does_not_follow_its_window(window):
    isa = planner.chosen_set()

    def cost(taps):
        problem = make_problem("sum", (1, 1, 400, 256, 256), *window(taps))
        choice = choices_for(Operation.POOL, problem, isa)[-1]
        return choice.strategy.estimate(choice.subject, isa, BY_VECTOR_BYTES[isa.vector_bytes])

    assert cost(45) < 2 * cost(11)


@pytest.mark.parametrize(("channels", "is_staged"), [(3, True), (256, False)])
def test_a_view_is_staged_if_its_gaps_would_leave_the_lanes_empty(channels, is_staged):
    problem = make_problem("max", (1, channels, 512, 512), 11, 1, dtype=torch.uint8, layout="channels_last")
    pixel = channels + 1
    variant = recipes.Variant(planner.chosen_set(), strides=(512 * 512 * pixel, 1, 512 * pixel, pixel))
    (step,) = windows.recipe(Operation.POOL, problem, variant).steps
    assert (step.launch.generator is staging.kernel) == is_staged


def draw(rng):
    """An input, and a call of `pool` with options that PyTorch's own functions lack."""
    rank, channels = rng.choice((1, 2, 3)), rng.choice((1, 1, 3, 20, 70))
    sizes = [rng.randint(*bounds) for bounds in ([(140, 400)], [(9, 20), (20, 70)], [(9, 14)] * 3)[rank - 1]]
    reduce = rng.choice(("max", "min", "sum", "mean", "var", "prod", "logsumexp"))
    dtype = rng.choice((torch.float64, torch.float32) + (torch.uint8, torch.int16) * (reduce != "prod"))
    input = (torch.rand(*sizes, channels, dtype=torch.float64) + 0.5).movedim(-1, 0)
    input = (input if dtype.is_floating_point else input * 50).to(dtype)
    input = input.contiguous() if rng.random() < 0.6 else input
    kernel = [rng.choice((1, 2, 3, 4, 7)) for _ in sizes]
    options = {"stride": rng.choice((1, 1, 2, kernel)), "empty": 0, "min_count": rng.choice((None, None, 2))}
    options |= {"padding": [taps // 2 * rng.randrange(2) for taps in kernel]}
    if rank == 1 and rng.random() < 0.3:
        options["dilation"] = 3
    if rng.random() < 0.4:
        options["mask"] = torch.rand(rng.choice((input.shape, sizes))) < 0.8
    if reduce in ("sum", "mean", "var") and rng.random() < 0.2:
        options["weights"] = [torch.rand(taps).add(0.1).tolist() for taps in kernel]
    if dtype.is_floating_point and rng.random() < 0.4:
        input[torch.rand(input.shape) < 0.01], options["skip_nan"] = math.nan, True

    def call():
        leaf = input.detach().requires_grad_(dtype.is_floating_point)
        result = flashpool.pool(leaf, reduce, kernel, **options)
        return (result, *torch.autograd.grad(result, leaf, result.detach())) if leaf.requires_grad else result

    return call


@pytest.mark.parametrize("seed", quick_first(1, range(10)))
def test_every_kernel_that_takes_a_call_agrees(seed, tuned, monkeypatch):
    torch.manual_seed(seed)
    call, isa = draw(random.Random(seed)), planner.chosen_set()
    monkeypatch.setenv("FLASHPOOL_BACKEND", "torch")
    expected = call()
    monkeypatch.setenv("FLASHPOOL_BACKEND", "cpu")
    with forced("") as choices:
        call()
    able = {one.name for each in choices for one in each.strategies if one.plan(each.subject, isa)}
    assert able
    for name in sorted(able):
        with forced(name) as choices:
            torch.testing.assert_close(call(), expected, rtol=2e-4, atol=2e-4, equal_nan=True)
        assert name in {each.strategy.name for each in choices}
