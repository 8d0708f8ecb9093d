"""Long rows and large windows, which the small random problems of `test_properties` do not reach."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from support.contract import check
from support.kernels import forced
from support.marks import quick_first
from support.problems import FLOATS, is_valid, make_problem, operations

import flashpool
from flashpool._core.geometry import Kind
from flashpool._core.windows.operations import Operation
from flashpool._cpu import candidates, choosing, planner, recipes, windows
from flashpool._cpu.shared.passes import SCRATCH_LIMIT
from flashpool._cpu.strategies import cascade, scans
from flashpool._torch import cpu


def check_reductions(problem, seed, kernel=""):
    ran = set()
    for operation in operations(problem)[:3]:
        with choosing.forcing(kernel):
            plan = cpu.plan(operation, problem)
            check(plan, operation, problem, seed, special=seed % 2 == 1)
        ran.add(plan.kernel)
    return ran


def draw(rng, sizes, kernel, stride, channels):
    reduction = rng.choice(("max", "min", "mean", "mean", "norm"))
    padding = [(rng.randrange(taps), rng.randrange(taps)) if rng.random() < 0.6 else 0 for taps in kernel]
    options = {
        "dtype": rng.choice(FLOATS + (torch.int8, torch.int64) * (reduction in ("max", "min"))),
        "layout": rng.choice(("default", "channels_last")),
        "count_padding": rng.random() < 0.5,
    }
    window = (
        kernel,
        stride,
        0 if reduction == "norm" else padding,
        rng.choice((1, 1, 1, 1, 2)),
        rng.random() < 0.3,
    )
    if reduction in ("max", "mean") and rng.random() < 0.2:
        options["outputs"], window = (
            [max(size // step - 1, 1) for size, step in zip(sizes, stride, strict=True)],
            (),
        )
    return make_problem(reduction, (1, channels, *sizes), *window, **options)


@pytest.mark.parametrize("seed", quick_first(1, range(12)))
def test_a_few_long_rows(seed, isa, tuned):
    rng = random.Random(f"signal {isa.name} {seed}")
    while True:
        kernel = rng.choice((1, 2, 8, 10, 25, 70, 300))
        sizes, stride = [rng.randint(1100, 3000)], rng.choice((1, 5, 16, 50, kernel))
        problem = draw(rng, sizes, [kernel], [stride], rng.choice((1, 1, 2, 3)))
        if is_valid(problem):
            break
    check_reductions(problem, seed)


@pytest.mark.parametrize("seed", quick_first(1, range(8)))
def test_large_windows_at_a_stride_of_one(seed, isa, tuned):
    rng = random.Random(f"stride one {isa.name} {seed}")
    while True:
        sizes, kernel = [rng.randint(9, 70), rng.randint(9, 150)], [rng.randint(1, 20), rng.randint(4, 20)]
        if is_valid(problem := draw(rng, sizes, kernel, [1, 1], rng.choice((1, 1, 2, 5)))):
            break
    check_reductions(problem, seed)


@pytest.mark.parametrize("seed", quick_first(2, range(16)))
def test_a_cascade_takes_any_window_at_a_stride_of_one(seed, isa, tuned, monkeypatch):
    """Small tiles give it seams along both axes."""
    for name, value in {"MOST_STEPS": 1, "WINDOWS_PER_TILE": 1, "WANTED_TASKS": ((64, 1),)}.items():
        monkeypatch.setattr(cascade, name, value)
    rng = random.Random(f"cascade {isa.name} {seed}")
    while True:
        sizes, kernel = [rng.randint(2, 24), rng.randint(100, 160)], [rng.randint(1, 9), rng.randint(2, 33)]
        problem = draw(rng, sizes, kernel, [1, 1], rng.choice((1, 2, 3, 19)))
        slides = all(axis.kind is Kind.SLIDING and axis.dilation == 1 for axis in problem.axes)
        if slides and is_valid(problem):
            break
    assert "cascade" in check_reductions(problem, seed, "cascade")


@pytest.mark.parametrize("seed", quick_first(3, range(18)))
def test_dilated_windows_are_scanned_phase_by_phase(seed, isa, tuned):
    rng = random.Random(f"phases {isa.name} {seed}")
    kernel = ("separable", "separable_channels", "signals")[seed % 3]
    while True:
        taps, gaps = [rng.choice((1, 5, 9)), rng.choice((11, 13, 70))], [rng.randint(2, 4), rng.randint(2, 5)]
        taps[0], sizes = (1, (2, 3000)) if kernel == "signals" else (taps[0], (40, taps[1] * gaps[1]))
        shape = 1, rng.choice((1, 3)), sizes[0], sizes[1] + rng.randint(30, 200)
        padding = [(rng.randrange(count), rng.randrange(2 * count)) for count in taps]
        window = taps, [1, rng.choice((1, 1, 2))], padding, gaps, rng.random() < 0.5
        options = {"layout": "channels_last", "count_padding": False}
        if is_valid(problem := make_problem(rng.choice(("mean", "mean", "max")), shape, *window, **options)):
            break
    assert kernel in check_reductions(problem, seed, kernel)
    with choosing.forcing(kernel):
        (step,) = windows.recipe(Operation.POOL, problem, recipes.Variant(isa)).steps
    assert step.launch.arguments.across.scans


@pytest.mark.parametrize("seed", quick_first(2, range(10)))
def test_the_depth_is_scanned_before_any_inner_kernel(seed, isa, tuned):
    rng = random.Random(f"depth {isa.name} {seed}")
    names = [each.name for each in candidates.REDUCING if each.kernel == "depth_scan"]
    name = names[seed % len(names)]
    while True:
        kernel = [rng.randint(2, 12), rng.randint(1, 5), rng.randint(2, 7)]
        sizes, stride = (
            [rng.randint(12, 30), rng.randint(5, 9), rng.randint(30, 40)],
            [rng.choice((1, 1, 2)), 1, 1],
        )
        problem = draw(rng, sizes, kernel, stride, rng.choice((1, 2, 5)))
        with choosing.forcing(name) as choices:
            for operation in operations(problem)[:2] if is_valid(problem) else ():
                windows.recipe(operation, problem, recipes.Variant(isa))
        if name in (choice.strategy.name for choice in choices):
            break
    assert any("depth_scan" in kernel for kernel in check_reductions(problem, seed, name))


@pytest.mark.parametrize("overlaps", [False, True])
def test_the_passes_of_a_cascade_cover_the_window(overlaps):
    for taps in range(1, cascade.LONGEST_WINDOW + 1):
        levels = [[0]]
        for parts in cascade._passes(taps, overlaps, 2):
            levels.append([column + tap for level, column in parts for tap in levels[level]])
        # Ties go to the first element only if the taps first appear in their own order.
        assert (list(dict.fromkeys(levels[-1])) if overlaps else levels[-1]) == list(range(taps))


def test_a_group_of_scans_is_cut_to_fit_its_scratch_memory(tuned, monkeypatch):
    monkeypatch.setattr(scans, "SCRATCH_LIMIT", 300)
    assert check_reductions(make_problem("mean", (1, 1, 1500), 400, 1, 150), 1, "scans") == {"scans"}


@pytest.mark.parametrize("layout", ["default", "channels_last"])
@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("taps", [3500, 4000, 48000, 3_000_000])
def test_a_window_of_any_length_is_scanned(taps, stride, layout):
    """The other strategies read each window whole, which takes time in proportion to its length."""
    problem = make_problem("mean", (1, 2, 4 * taps), taps, stride, layout=layout)
    for operation in (Operation.POOL, Operation.BACKWARD):
        (step,) = windows.recipe(operation, problem, recipes.Variant(planner.chosen_set())).steps
        assert step.strategy == "scans" or step.launch.arguments.across.scans
        assert sum(step.launch.scratch) <= SCRATCH_LIMIT


@pytest.mark.parametrize("layout", ["default", "channels_last"])
@pytest.mark.parametrize("taps", [300, 4000, 20000])
def test_a_tall_window_shares_its_scans_among_a_whole_group(taps, layout):
    """A band reads a window's worth of rows beyond its own, so a low one would take time in proportion."""
    problem = make_problem("mean", (1, 16, 4 * taps, 600), (taps, 2), 1, layout=layout)
    for operation in (Operation.POOL, Operation.BACKWARD):
        (step,) = windows.recipe(operation, problem, recipes.Variant(planner.chosen_set())).steps
        assert step.launch.arguments.rows.size >= taps // 4
        assert sum(step.launch.scratch) <= SCRATCH_LIMIT


@pytest.mark.parametrize("stride", [1, 3])
def test_a_long_moving_average(stride):
    signal = torch.rand(1, 1, 200_000, generator=torch.Generator().manual_seed(0))
    sums = F.pad(signal.double().cumsum(-1), (1, 0))
    expected = ((sums[..., 48000:] - sums[..., :-48000]) / 48000)[..., ::stride]
    torch.testing.assert_close(
        flashpool.avg_pool1d(signal, 48000, stride).double(), expected, rtol=1e-6, atol=0
    )


def test_streaks_follow_a_mask_that_changes_at_every_window():
    """On a ramp every window has a winner of its own, so the list fills up many times in one tile."""
    ramp = torch.arange(2 * 90 * 300.0).view(1, 2, 90, 300).requires_grad_()
    upstream = torch.randint(9, ramp.shape, generator=torch.Generator().manual_seed(0)).float()
    with forced("streaks") as choices:
        ours, theirs = (
            torch.autograd.grad(module.max_pool2d(ramp, 5, 1, 2), ramp, upstream)[0]
            for module in (flashpool, F)
        )
    assert choices[-1].strategy.name == "streaks"
    assert ours.equal(theirs)


@pytest.mark.parametrize(
    ("element", "gradient"), [(1.0, 1.0), (1e200, 1.0), (1e-200, 1.0), (1e-50, 1e300), (1e50, 1e-300)]
)
def test_a_norm_runs_again_with_scales_if_it_needs_them(element, gradient):
    input = torch.full((1, 1, 4), element, dtype=torch.float64, requires_grad=True)
    norm = flashpool.lp_pool1d(input, 3, 4)
    (slope,) = torch.autograd.grad(norm, input, torch.full_like(norm, gradient))
    assert math.isclose(norm.item(), element * 4 ** (1 / 3), rel_tol=1e-12)
    assert math.isclose(slope[0, 0, 0], gradient * 4 ** (-2 / 3), rel_tol=1e-12)


def test_integer_means_are_exact_around_the_reach_of_float64():
    for total in (2**52 - 1, 2**52 + 1, 2**53 + 1, 2**62 + 1):
        input = torch.tensor([[[[total, 0, 0], [-total, 0, 0]]]])
        assert flashpool.avg_pool2d(input, (1, 3)).flatten().tolist() == [total // 3, -(total // 3)]


def test_columns_are_not_counted_in_lanes_too_narrow_for_them():
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(1, 256, (70, 1000), dtype=torch.uint8, generator=generator)
    with forced("rolling"):
        found = flashpool.pool(rows, "max", (11,), 1, 5, mask=rows > 9, empty=0)
    assert found.equal(F.max_pool1d((rows * (rows > 9)).float(), 11, 1, 5).byte())
