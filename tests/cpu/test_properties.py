"""Seeded problems of every kind, against the oracle."""

import random

import pytest
import torch
from support.catalogue.entry import forced_plan
from support.contract import check
from support.marks import quick_first
from support.problems import make_problem, operations, random_problem

from flashpool._core.dtypes import DType
from flashpool._core.windows.operations import Operation
from flashpool._cpu import choosing, recipes, windows
from flashpool._cpu.shared import job, outputs, pixels
from flashpool._cpu.strategies import (
    broadcast,
    cascade,
    channels,
    contiguous_reduce,
    direct,
    doubling,
    hops,
    plateaus,
    scatter,
    separable,
    separable_channels,
    signals,
)
from flashpool._jit import threads
from flashpool._torch import cpu


def check_operations(problem, seed, wanted=None, kernel=""):
    ran = set()
    for operation in wanted or operations(problem):
        with choosing.forcing(kernel):
            plan = cpu.plan(operation, problem)
            check(plan, operation, problem, seed, special=seed % 2 == 1)
        ran.add(plan.kernel)
    return ran


def any_kernel(rng, operation, problem, isa):
    """One of those that take the last step, whatever it costs."""
    with choosing.forcing() as choices:
        windows.recipe(operation, problem, recipes.Variant(isa))
    able = [each.name for last in choices[-1:] for each in last.strategies if each.plan(last.subject, isa)]
    return rng.choice(able or [""])


@pytest.fixture
def small_tiles(monkeypatch, tuned):
    """Gives small tensors several tiles along each axis, and shares them among threads."""
    limits = {
        direct: {"TILE_BYTES": 256, "COLUMNS_PER_TILE": 16},
        doubling: {"TILE_BYTES": 256, "WINDOWS_PER_BAND": (1, 1)},
        cascade: {"FEWEST_STEPS": 1, "MOST_STEPS": 1, "WINDOWS_PER_TILE": 1, "WANTED_TASKS": ((64, 1),)},
        hops: {"WINDOWS_PER_TASK": 1},
        signals: {"PIECE_ELEMENTS": 8, "WINDOWS_PER_PIECE": 1},
        plateaus: {"ELEMENTS_PER_TASK": 100},
        separable: {"TILE_BYTES": 1, "ROW_ELEMENTS": 12},
        separable_channels: {"COLUMNS_PER_TILE": 4, "PIXELS_PER_TILE": 24},
        channels: {"ELEMENTS_PER_TASK": 64, "STRETCH_BYTES": 1},
        pixels: {"CHANNELS_PER_BLOCK": 64},
        contiguous_reduce: {"ELEMENTS_PER_TASK": 256},
        broadcast: {"ELEMENTS_PER_TASK": 40},
        outputs: {"OUTPUTS_PER_TASK": 50},
        scatter: {"TILE_ELEMENTS": 70, "LARGEST_STAGED_TILE": 150, "CHUNK": 256},
        windows: {"PART_ELEMENTS": 80},
        threads: {"WORK_PER_THREAD": 1, "WORK_PER_PIECE": 1},
    }
    for module, constants in limits.items():
        for name, value in constants.items():
            monkeypatch.setattr(module, name, value)


@pytest.mark.parametrize("seed", quick_first(2, range(4)))
def test_small_tensors_share_general_kernels(seed, isa):
    problem = random_problem(random.Random(f"{isa.name} {seed}"), elements=1000)
    assert job.is_small(problem)
    assert not any("direct" in kernel for kernel in check_operations(problem, seed))


@pytest.mark.parametrize("seed", quick_first(8, range(24)))
def test_tiles_meet_without_a_seam(seed, isa, small_tiles):
    rng = random.Random(f"tiles {isa.name} {seed}")
    problem = random_problem(rng, elements=6000)
    for operation in operations(problem)[:3]:
        check_operations(problem, seed, [operation], any_kernel(rng, operation, problem, isa))


@pytest.mark.parametrize("layout", ["default", "channels_last"])
@pytest.mark.parametrize("reduction", quick_first(1, ["max", "mean"]))
@pytest.mark.parametrize(
    "window", [((70, 90), 9, (1, 2), 4), ((5, 40, 41), (3, 17, 17), (1, 2, 3), (1, 8, 3))], ids=["2d", "3d"]
)
@pytest.mark.slow
def test_scans_cross_tiles(window, reduction, layout, small_tiles):
    sizes, *arguments = window
    problem = make_problem(reduction, (1, 5, *sizes), *arguments, layout=layout, count_padding=False)
    kernel = "separable" if layout == "default" else "separable_channels"
    assert kernel in check_operations(problem, 1, operations(problem)[:3], kernel)


@pytest.mark.parametrize("seed", quick_first(2, range(6)))
def test_positions_in_64_bits(seed, tuned, monkeypatch):
    for module in (job, windows):
        monkeypatch.setattr(module, "position_dtype", lambda problem: DType.int64)
    problem = random_problem(random.Random(f"wide {seed}"), "max" if seed % 3 else "mean")
    assert job.make_job(problem, windows.Reducer(problem.dtype, problem.dtype)).position is DType.int64
    check_operations(problem, seed)


@pytest.mark.parametrize(("reduction", "dtype"), [("max", torch.float32), ("mean", torch.float64)])
def test_many_channels_from_main_memory_are_read_in_order(reduction, dtype, isa, tuned, monkeypatch):
    monkeypatch.setattr(job, "CACHE_BYTES", 0)
    problem = make_problem(reduction, (8, 301, 6, 7), (6, 7), layout="channels_last", dtype=dtype)
    (step,) = windows.recipe(Operation.POOL, problem, recipes.Variant(isa)).steps
    assert step.launch.arguments.stretch == 1
    for seed in (0, 1):
        assert check_operations(problem, seed, [Operation.POOL]) == {"channels"}


@pytest.mark.parametrize("reduction", ["max", "mean"])
def test_groups_of_channels_take_turns_at_the_short_rows_of_a_large_window(reduction, isa, tuned):
    problem = make_problem(reduction, (2, 601, 23, 40), (5, 11), (4, 9), (2, 3), layout="channels_last")
    with choosing.forcing("channels"):
        (step,) = windows.recipe(Operation.POOL, problem, recipes.Variant(isa)).steps
    assert step.launch.arguments.stretch < 11
    assert check_operations(problem, 1, operations(problem)[:2], "channels") == {"channels"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_16_bit_gradient_of_windows_that_do_not_overlap(dtype, isa, tuned):
    problem = make_problem("max", (9, 3, 18, 13), 7, 7, 2, layout="channels_last", dtype=dtype)
    assert check_operations(problem, 0, [Operation.BACKWARD], "scatter") == {"scatter"}


def test_a_gradient_whose_sources_are_further_apart_than_a_tile():
    problem = make_problem("mean", (1, 1, 700, 200), (2, 40), (1, 3), dilation=(300, 1))
    assert check_operations(problem, 0, [Operation.BACKWARD], "separable") == {"separable"}


@pytest.mark.parametrize("layout", ["default", "channels_last"])
@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.slow
def test_window_too_wide_for_scratch_memory(layout, dilation, tuned, monkeypatch):
    for module in (separable, separable_channels):
        monkeypatch.setattr(module, "SCRATCH_LIMIT", 200)
    for reduction in ("max", "mean"):
        problem = make_problem(reduction, (1, 4, 12, 60), (5, 21), (1, 2), (2, 9), dilation, layout=layout)
        assert "separable" not in check_operations(problem, 1, [Operation.POOL], "separable")
        assert "separable_channels" in check_operations(
            problem, 1, operations(problem)[:3], "separable_channels"
        )


@pytest.mark.parametrize(
    ("shape", "window", "layout"),
    [
        ((1, 1, 9, 70), (5, 1, 0), "default"),
        ((1, 1, 9, 70), (3, 2, 0), "default"),
        ((1, 1, 7, 40), (3, 1, 1, 3), "default"),
        ((1, 4, 7, 9), (3, 2, 0), "channels_last"),
        ((1, 4, 6, 7), (3, 1, 1), "channels_last"),
    ],
)
def test_a_lone_nan_is_noticed_anywhere(shape, window, layout, tuned):
    """Kernels look for NaN in only some of their loads."""
    problem = make_problem("max", shape, *window, layout=layout)
    plan = forced_plan("direct" if layout == "default" else "channels", Operation.POOL, problem)
    (source,), (result,) = Operation.POOL.slots(problem)
    source, result = (torch.empty_strided(slot.shape, slot.strides) for slot in (source, result))
    for position in range(shape[2] * shape[3]):
        source.zero_()[0, 0].view(-1)[position] = torch.nan
        plan.run(source, result)
        assert result.isnan().equal(torch.nn.functional.max_pool2d(source, *window).isnan()), position


@pytest.mark.parametrize("layout", ["default", "channels_last"])
@pytest.mark.parametrize(
    "window", [{"outputs": 1}, {"outputs": (3, 2)}, {"kernel": 301, "stride": 1}], ids=str
)
def test_long_sums_stay_accurate(window, layout):
    problem = make_problem("mean", (1, 4, 512, 512), layout=layout, **window)
    (source,), (result,) = (
        [torch.empty_strided(*slot[:2]) for slot in slots] for slots in Operation.POOL.slots(problem)
    )
    cpu.plan(Operation.POOL, problem).run(source.fill_(0.1), result)
    assert (result.double() / source[0, 0, 0, 0].double() - 1).abs().max() < 1e-5


def test_temporaries_do_not_grow_with_the_batch(monkeypatch):
    sizes = []
    monkeypatch.setattr(windows, "HELD_BYTES", 11_500)
    usual = recipes._temporary
    monkeypatch.setattr(recipes, "_temporary", lambda host, size: sizes.append(size) or usual(host, size))
    check_operations(make_problem("norm", (8, 3, 16, 16), 2), 0, [Operation.BACKWARD])
    assert sizes == [3584, 3584, 3584, 1536]
