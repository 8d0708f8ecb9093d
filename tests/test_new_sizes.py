"""A plan that is replayed for a new size is the one that the planner itself would give."""

import functools
import gc
import logging
import math
import operator
import random
from contextvars import copy_context
from types import SimpleNamespace

import pytest
import torch
from support.marks import quick_first
from torch.nn import functional

import flashpool
from flashpool._arrays.launcher import ArrayLauncher
from flashpool._core.geometry import larger, smaller
from flashpool._core.replay import observed, opaque, replayed, traces
from flashpool._cpu import planner, recipes
from flashpool._engine import dispatch
from flashpool._jit import launch
from flashpool._torch.launcher import TensorLauncher


@pytest.fixture(autouse=True)
def quick_to_record(monkeypatch):
    monkeypatch.setattr(traces, "MISSES_BEFORE_RECORDING", 1)
    yield
    dispatch.forget()


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError) as error:
        return type(error), str(error)


def counted(function):
    """The function with replays, and a list that grows whenever it really runs."""
    runs = []

    def run(*arguments):
        runs.append(None)
        return function(*arguments)

    return replayed(run), runs


STEPS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max, larger, smaller),
    lambda a, b: a if a == b else -b,
    lambda a, b: a + 1 if a <= b else b,
    lambda a, b: a or b,
    lambda a, b: abs(a).bit_length() + (b >> 1),
    lambda a, b: math.ceil(a / b),
    lambda a, b: len(range(a % 3)) + (b & 5),
    lambda a, b: sum(divmod(a, b)),
]


def run_program(program, *numbers):
    values = [*numbers, 0, 1, 2, 8, 9, -3]
    for step, left, right in program:
        values.append(step(values[left], values[right]))
    return values[-3:]


def test_random_arithmetic_is_replayed_exactly():
    rng, saved = random.Random(0), 0
    for _ in range(40):
        program = [(rng.choice(STEPS), rng.randrange(n), rng.randrange(n)) for n in range(8, 16)]
        plain = functools.partial(run_program, program)
        quick, runs = counted(plain)
        for _ in range(100):
            numbers = rng.randint(7, 20), rng.randint(8, 40)
            assert outcome(quick, *numbers) == outcome(plain, *numbers)
        saved += 100 - len(runs)
    assert saved > 1500


def test_arguments_that_are_equal_but_not_the_same_get_traces_of_their_own():
    quick, _ = counted(lambda size, value: (size + 1, repr(value)))
    for size in range(8, 12):
        for value in 1, True, 1.0, 0.0, -0.0, math.nan, (1,), [1], (True,), "1", None, {1}, 9, 9.0:
            assert quick(size, value) == (size + 1, repr(value))


def test_what_can_be_changed_is_not_shared_between_results():
    quick, runs = counted(lambda size: (SimpleNamespace, [], {}, lambda: size))
    results = [quick(size) for size in range(8, 12)]
    assert len(runs) == 2
    assert [result[3]() for result in results] == [8, 9, 10, 11]
    assert len({id(each) for result in results for each in result[1:3]}) == 8


def test_a_trace_holds_only_for_the_settings_and_the_choices_that_it_saw():
    setting = [1]
    choose = opaque(functools.cache(lambda pair: ("odd" if pair[0] % 2 else "even", pair[0] * pair[1])))

    def plan(size):
        parity, product = choose((size, 3))
        return parity == "odd", product + observed(lambda: setting[0])

    quick, runs = counted(plan)
    for size in range(8, 60):
        setting[0] = size // 30
        assert quick(size) == plan(size)
    assert len(runs) == 8


@pytest.mark.parametrize(
    "plan",
    [lambda size: type(size) is int, functools.cache(lambda size: size), lambda size: next(iter({size}))],
    ids=["diverges", "caches", "hashes"],
)
def test_a_planner_that_cannot_be_recorded_just_runs(plan):
    quick, runs = counted(plan)
    assert [quick(size) for size in range(8, 18)] == [plan(size) for size in range(8, 18)]
    assert len(runs) == 11


def image(rng, layout=torch.contiguous_format):
    shape = rng.choice([1, 1, 9, 12]), rng.choice([3, 16]), rng.randint(1, 120), rng.randint(1, 150)
    return torch.empty(shape, memory_format=layout)


def trained(result, input):
    return result, *torch.autograd.grad(result, input, torch.empty_like(result))


def training(function, input, *arguments, **keywords):
    return trained(function(input.requires_grad_(), *arguments, **keywords), input)


def segments(rng, reduce):
    rows, items = rng.randint(1, 3000), rng.randint(1, 9000)
    index = torch.zeros(items, dtype=torch.int64)
    input = torch.empty(rows, rng.choice([2, 32]))
    return training(flashpool.segment_pool, input, index, reduce, gather=index, size=rng.randint(0, 3000))


CALLS = {
    "max": lambda rng: training(flashpool.max_pool2d, image(rng), 3, 2, 1),
    "mean of segments": lambda rng: segments(rng, "mean"),
    "array": lambda rng: flashpool.pool(image(rng).numpy(), "mean", (5, 5), 1, "same"),
    "adaptive": lambda rng: training(flashpool.adaptive_avg_pool2d, image(rng), 7),
    "boxes": lambda rng: training(flashpool.roi_align, image(rng), torch.zeros(rng.randint(1, 99), 5), 7),
    "channels last": lambda rng: training(flashpool.avg_pool2d, image(rng, torch.channels_last), 2),
    "indices": lambda rng: flashpool.max_pool2d(image(rng), 13, 1, 6, return_indices=True),
    "global": lambda rng: training(flashpool.adaptive_max_pool2d, image(rng), 1),
    "view": lambda rng: flashpool.max_pool2d(image(rng)[:, 1:, :, 1:], 2, ceil_mode=True),
    "variance": lambda rng: training(flashpool.pool, image(rng), "var", (31,), 1),
    "median": lambda rng: flashpool.pool(image(rng), "median", (3, 3), 1, 1, padding_mode="reflect"),
    "percentile": lambda rng: flashpool.pool(image(rng), "quantile", (13, 9), 1, "same", q=0.1, min_count=20),
    "mode": lambda rng: training(flashpool.pool, image(rng), "mode", (None, None)),
    "max of segments": lambda rng: segments(rng, "max"),
}


@pytest.fixture
def launches(monkeypatch):
    """Compiles nothing, and lists all that each kernel would be given but for addresses."""
    found = []

    def compiled(source):
        def entry(record):
            found.append((source.form, record[:16], record[8 * (5 + source.launch.tensors) :]))
            return 0

        return SimpleNamespace(entry=entry), 0

    def temporary(host, size, allocate=recipes._temporary):
        found.append(size)
        return allocate(host, size)

    monkeypatch.setattr(launch, "_compile", functools.cache(compiled))
    monkeypatch.setattr(recipes, "_temporary", temporary)
    monkeypatch.setenv("FLASHPOOL_BACKEND", "cpu")
    forget_classes = planner._compile_class.__wrapped__.cache_clear
    forget_classes()
    yield found
    forget_classes()


@pytest.mark.parametrize("name", quick_first(2, CALLS))
def test_a_replayed_plan_is_the_planners_own(name, launches, monkeypatch, caplog):
    monkeypatch.setattr(traces, "MISSES_BEFORE_RECORDING", 2)
    caplog.set_level(logging.DEBUG, "flashpool")

    def behaviour(seed, replays):
        for cache in dispatch._caches:
            cache.cache_clear()
        launches.clear()
        traces._is_planning.set(not replays)
        results = CALLS[name](random.Random(seed))
        arrays = map(torch.as_tensor, results if isinstance(results, tuple) else [results])
        return [(each.shape, each.stride(), each.dtype) for each in arrays], [*launches]

    for seed in range(80):
        replayed, plain = (copy_context().run(outcome, behaviour, seed, each) for each in (True, False))
        assert replayed == plain, seed
    assert not caplog.records


def test_new_sizes_give_right_results_without_the_planner(monkeypatch):
    plans = []
    monkeypatch.setattr(planner, "plan", lambda *given, plan=planner.plan: plans.append(None) or plan(*given))
    generator = torch.Generator().manual_seed(0)
    for size in range(100, 130):
        input = torch.randn(2, 8, size, 2 * size - 100 if size < 114 else 128, generator=generator)
        input[0, 0, size // 2, 5] = math.nan if size % 2 else 0
        expected = functional.max_pool2d(input, 3, 2, 1)
        torch.testing.assert_close(flashpool.max_pool2d(input, 3, 2, 1), expected, equal_nan=True)
        index = torch.randint(size, (3 * size,), generator=generator)
        rows = torch.randn(3 * size, 16, generator=generator)
        expected = torch.zeros(size, 16).index_add(0, index, rows)
        torch.testing.assert_close(flashpool.segment_pool(rows, index, "sum", size=size), expected)
    assert len(plans) <= 12


@pytest.mark.parametrize("name", ["max", "mean of segments", "array"])
def test_a_plan_that_leaves_the_cache_needs_no_garbage_collector(name, launches, monkeypatch):
    monkeypatch.setattr(traces, "MISSES_BEFORE_RECORDING", 99)

    def plans():
        return sum(type(each) in (TensorLauncher, ArrayLauncher) for each in gc.get_objects())

    dispatch.forget()
    gc.collect()
    gc.disable()
    try:
        before = plans()
        CALLS[name](random.Random(0))
        assert plans() > before
        dispatch.forget()
        assert plans() == before
    finally:
        gc.enable()
