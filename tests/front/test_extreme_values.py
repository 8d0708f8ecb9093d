"""Results that a dtype can hold, from inputs whose sums, powers or conversions to floats it cannot."""

import math
import statistics
from fractions import Fraction

import numpy
import pytest
import torch
from support.marks import quick_first

import flashpool

EXACT = {"sum": sum, "mean": statistics.mean, "var": statistics.variance, "std": statistics.stdev}


# A back end that is forced raises if it declines, so each test shows that this one ran.
pytestmark = pytest.mark.usefixtures("backend")


def over_windows(rows, reduce, **keywords):
    return flashpool.pool(rows, reduce, (None,), **keywords)[:, 0]


def over_masked_windows(rows, reduce, **keywords):
    padded = torch.cat([rows, torch.ones_like(rows[:, :1])], 1)
    return over_windows(padded, reduce, mask=torch.arange(padded.shape[1]) < rows.shape[1], **keywords)


def over_segments(rows, reduce, **keywords):
    index = torch.arange(len(rows)).repeat(rows.shape[1])
    return flashpool.segment_pool(rows.t().flatten(), index, reduce, **keywords)


def over_wide_segments(rows, reduce, **keywords):
    wide = rows.t().repeat(1, 8)
    index = torch.zeros(len(wide), dtype=torch.int64)
    return flashpool.segment_pool(wide, index, reduce, **keywords)[0, : len(rows)]


GROUPS = [over_windows, over_segments, over_masked_windows, over_wide_segments]


def assert_exact(groups, rows, reduce, dtype):
    rows = torch.tensor(rows, dtype=dtype)
    result = groups(rows, reduce, **({"correction": 1} if reduce in ("var", "std") else {}))
    expected = [float(EXACT[reduce](list(map(Fraction, row)))) for row in rows.tolist()]
    tolerance = 8 * torch.finfo(result.dtype).eps
    torch.testing.assert_close(result, torch.tensor(expected, dtype=result.dtype), rtol=tolerance, atol=0)


@pytest.mark.parametrize("reduce", quick_first(2, ["std", "mean", "var"]))
@pytest.mark.parametrize("groups", quick_first(2, GROUPS))
def test_large_integers_keep_their_differences(groups, reduce):
    now, top = 1_800_000_000, 2**63 - 1
    rows = [
        [now + 1, now + 2, now + 3],
        [now * 10**9 + step for step in (0, 30, 60)],
        [2**62 + 1, -(2**62), 2],
        [top, top - 1, top - 2],
        [top, -top - 1, 1],
        [2**32 - 1, 2**32, 2**32 + 1],
        [-1, -2, -3],
    ]
    assert_exact(groups, rows, reduce, torch.int64)


@pytest.mark.slow
@pytest.mark.parametrize("groups", GROUPS)
def test_int32_is_not_rounded_to_float32(groups):
    assert_exact(groups, [[2**31 - 1, 2**31 - 2, 2**31 - 3], [2**30 + 1, -(2**30), 2]], "std", torch.int32)
    assert_exact(groups, [[2**30 + 1, -(2**30), 2]], "mean", torch.int32)


def test_integer_segments_follow_the_default_dtype_and_take_weights():
    rows, index = torch.tensor([2**30 + 1, -(2**30), 2]), torch.zeros(3, dtype=torch.int64)
    assert flashpool.segment_pool(rows, index, weights=torch.ones(3)).equal(torch.ones(1))
    assert flashpool.segment_pool(rows, index).dtype == torch.float32
    try:
        torch.set_default_dtype(torch.float64)
        assert flashpool.segment_pool(rows, index).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", quick_first(1, [torch.float32, torch.bfloat16, torch.float64]))
@pytest.mark.parametrize("groups", quick_first(2, GROUPS))
def test_sums_that_overflow_on_the_way(groups, dtype):
    huge, tiny = 2.0 ** math.floor(math.log2(torch.finfo(dtype).max) - 1), torch.finfo(dtype).tiny
    cancelling = [huge] * 32 + [-huge] * 31 + [-huge / 2]
    assert_exact(groups, [[huge] * 64, cancelling, [tiny] * 64, [3.0] * 64], "mean", dtype)
    assert_exact(groups, [cancelling, [tiny] * 64], "sum", dtype)
    assert_exact(groups, [[huge, -huge, 0], [1, 2, 3]], "std", dtype)


def test_a_block_near_the_fill_value_of_netcdf():
    image = torch.full((2, 80, 160), 1e37)
    image[0, 0, 0], image[0, 0, 16], image[1] = math.inf, math.nan, torch.rand(80, 160)
    for view in (image, image[..., :80], image[..., ::2], image.transpose(1, 2)):
        means = flashpool.pool(view, "mean", (8, 8))
        expected = torch.nn.functional.avg_pool2d(view.double(), 8).float()
        torch.testing.assert_close(means, expected, equal_nan=True)
    # Whether one window overflows changes no bit of another.
    assert flashpool.pool(image, "mean", (8, 8))[1].equal(
        flashpool.pool(image.clamp(max=1), "mean", (8, 8))[1]
    )


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("groups", quick_first(1, GROUPS[:2]))
def test_the_gradient_of_a_deviation_whose_squares_overflow(groups, backend):
    rows = torch.tensor([[0, 1e200, -1e200], [0, 1, -1]], dtype=torch.float64, requires_grad=True)
    groups(rows, "std", correction=1).sum().backward()
    torch.testing.assert_close(rows.grad, torch.tensor([[0, 0.5, -0.5]] * 2, dtype=torch.float64))


@pytest.mark.parametrize("scale", [1e20, 1e-25, 1.0])
@pytest.mark.parametrize("power", quick_first(1, [2.0, 20.0, -3.0, 1.5]))
def test_a_learned_power_gives_what_a_fixed_one_does(power, scale):
    input = (torch.tensor([[[3.0, 4, 1, 2, 5]]]) * scale).requires_grad_()
    learned = torch.tensor(power, requires_grad=True)
    result, fixed = (flashpool.lp_pool1d(input, p, 2, ceil_mode=True) for p in (learned, power))
    modest, exact_power = (input.detach().double() / scale).requires_grad_(), learned.double()
    expected = torch.nn.functional.lp_pool1d(modest, exact_power, 2, ceil_mode=True)
    slope, power_slope = torch.autograd.grad(expected.sum(), (modest, exact_power))
    for found, right in (
        (result, expected * scale),
        (fixed, expected * scale),
        *zip(torch.autograd.grad(result.sum(), (input, learned)), (slope, power_slope * scale), strict=True),
    ):
        torch.testing.assert_close(found, right.float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("shape", quick_first(1, [(), (3, 1, 1)]))
def test_a_learned_power_compiles_whole(shape, backend):
    torch.manual_seed(0)
    input, power = torch.rand(2, 3, 7, 8).add(0.1), torch.rand(shape).add(2).requires_grad_()

    def norm(input, power):
        return flashpool.lp_pool2d(input, power, (3, 2), 2, ceil_mode=True, dilation=(1, 2))

    compiled = torch.compile(norm, fullgraph=True, backend="aot_eager")
    found, expected = compiled(input, power), norm(input, power)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), power) for each in (found, expected)))
    torch.testing.assert_close(compiled(input * 1e20, power), expected * 1e20)


@pytest.mark.parametrize(
    ("dtype", "empty"),
    [
        (torch.int64, 2**63),
        (torch.int64, 2.0**63),
        (torch.int64, numpy.uint64(2**63)),
        (torch.int64, -(2**63) - 1),
        (torch.int64, numpy.int64(2**53 + 1)),
        (torch.int64, 10**400),
        (torch.uint8, 256),
        (torch.float16, -99999),
        (torch.float32, 1e39),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_empty_that_the_result_cannot_hold_is_refused(dtype, empty):
    with pytest.raises(ValueError, match="pool: empty is"):
        flashpool.pool(torch.ones(2, dtype=dtype), "max", (2,), mask=torch.tensor(False), empty=empty)


@pytest.mark.parametrize("empty", [2**63 - 1, -(2**63)])
def test_the_ends_of_int64_serve_as_empty(empty):
    input = torch.ones(2, dtype=torch.int64)
    assert flashpool.pool(input, "max", (2,), mask=torch.tensor(False), empty=empty).item() == empty


UINT16_CALLS = {
    "max": lambda input: flashpool.max_pool2d(input, 3, 2, 1, return_indices=True),
    "min": lambda input: (flashpool.min_pool1d(input[0], 2),),
    "adaptive": lambda input: flashpool.adaptive_max_pool2d(input, (4, 3), return_indices=True),
    "volume": lambda input: flashpool.ops.max_pool3d_with_indices(input[None], 2),
    "norm": lambda input: (flashpool.lp_pool2d(input, 2, 2), flashpool.lp_pool2d(input, math.inf, 2)),
    "unpool": lambda input: (
        flashpool.max_unpool2d(*flashpool.max_pool2d(input, 2, return_indices=True), 2),
    ),
}


@pytest.mark.parametrize("name", quick_first(1, UINT16_CALLS))
def test_uint16_goes_wherever_other_integers_do(name):
    input = torch.randint(2**16, (1, 2, 9, 10), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    for found, expected in zip(*map(UINT16_CALLS[name], (input.to(torch.uint16), input)), strict=True):
        assert found.dtype == (torch.uint16 if expected.dtype == torch.int32 else expected.dtype)
        assert found.to(expected.dtype).equal(expected)


@pytest.mark.parametrize("narrow", ["rows", "weights"])
def test_autocast_promotes_rows_and_weights(narrow):
    given = {"rows": torch.tensor([[1.0], [2.0]]), "weights": torch.tensor([0.5, 4.0])}
    given[narrow] = given[narrow].bfloat16()
    rows, weights = (each.requires_grad_() for each in given.values())
    with torch.autocast("cpu"):
        total = flashpool.segment_pool(rows, torch.tensor([0, 0]), "sum", weights=weights)
    total.backward()
    assert total.dtype == torch.float32 and total.item() == 8.5
    assert rows.grad.flatten().tolist() == [0.5, 4] and weights.grad.tolist() == [1, 2]
