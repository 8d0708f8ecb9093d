"""`flashpool.pool`: every reduction, edge, mask and dtype, against plain loops, SciPy and NumPy."""

import math
import random
import warnings

import numpy as np
import pytest
import torch
from scipy import ndimage
from support import statistics
from support.comparing import differentiate
from support.kernels import forced
from support.marks import quick_first

import flashpool
from flashpool import explain, pool
from flashpool._core.reductions import BY_NAME
from flashpool._core.reductions.reading import STATISTICS
from flashpool._core.windows.reading import PADDING_MODES
from flashpool._engine import dispatch

NAN = math.nan


def draw(rng, reduce):
    rank = rng.choice((1, 2, 2, 3))
    planes = [rng.choice((1, 2, 5)) for _ in range(rng.choice((0, 1, 2, 3) if rank == 1 else (0, 1, 2)))]
    sizes = [rng.randint(4, (19, 7, 5)[rank - 1]) for _ in range(rank)]
    input = torch.randn(*planes, *sizes, dtype=torch.float64).mul(2).round()  # with many ties
    if planes and rng.random() < 0.4:
        input = input.movedim(-rank - 1, -1).contiguous().movedim(-1, -rank - 1)
    options = {
        "kernel_size": [rng.choice((1, 2, 3, 3, None)) for _ in sizes],
        "stride": rng.choice((None, 1, 2, 3)),
        "ceil_mode": rng.random() < 0.3,
        "padding_mode": rng.choice((None, None, None, *PADDING_MODES)),
        "empty": rng.choice((NAN, -7.0)),
        "correction": rng.choice((0, 1)) if reduce in ("var", "std") else 0,
        **statistics.required(reduce),
    }
    pairs = [(rng.randrange(taps or 1), rng.randrange(taps or 1)) for taps in options["kernel_size"]]
    options["padding"] = rng.choice((0, "same", "same_lower", pairs))
    if rng.random() < 0.6:
        shape = [rng.choice((size, size, 1)) for size in input.shape][rng.randrange(input.dim()) :]
        options["mask"] = torch.rand(shape) < 0.5
        input = input.masked_fill_(~options["mask"], rng.choice((NAN, math.inf, 3)))
    if rng.random() < 0.3:
        options["skip_nan"] = True
        input.masked_fill_(torch.rand(input.shape) < 0.3, NAN)
    return input, options


def assert_close(found, expected, message=None):
    torch.testing.assert_close(found, expected, equal_nan=True, check_dtype=False, msg=message)


@pytest.mark.parametrize("reduce", STATISTICS)
@pytest.mark.parametrize("count", quick_first(1, [4, 30]))
def test_values_and_gradients_follow_the_definition(reduce, count, backend):
    rng = random.Random(f"{reduce} {count}")
    for _ in range(count):
        input, options = draw(rng, reduce)
        with dispatch.recording() as ran:
            found = differentiate(lambda x, options=options: pool(x, reduce, **options), input)
        assert {choice.backend for choice in ran} == {backend}
        expected = differentiate(lambda x, options=options: statistics.pool(x, reduce, **options), input)
        assert_close(
            found, expected, lambda text, shape=input.shape, options=options: f"{shape} {options} {text}"
        )


@pytest.mark.parametrize("reduce", STATISTICS)
@pytest.mark.parametrize("masked", [False, True])
def test_derivatives_of_second_order_and_in_forward_mode(reduce, masked):
    input = torch.randn(2, 7, dtype=torch.float64, requires_grad=True)
    options = {"mask": torch.tensor([1, 0, 0, 0, 1, 1, 1]).bool(), "empty": 0.0} if masked else {}

    def function(x):
        return pool(x, reduce, (3,), 2, 1, **options, **statistics.required(reduce)).clamp(min=-99).square()

    assert torch.autograd.gradcheck(function, input, check_forward_ad=True, check_batched_grad=False)
    assert torch.autograd.gradgradcheck(function, input, check_fwd_over_rev=True, fast_mode=True)
    assert_close(torch.vmap(function)(input), function(input))


SCIPY_MODES = {"reflect": "mirror", "replicate": "nearest", "circular": "wrap", "symmetric": "reflect"}
SCIPY_MODES["constant"] = "constant"
SCIPY_FILTERS = {
    "max": ndimage.maximum_filter,
    "min": ndimage.minimum_filter,
    "mean": ndimage.uniform_filter,
    "var": lambda image, size, mode: ndimage.generic_filter(image, np.var, size, mode=mode),
    # SciPy's median of an even window is the upper middle.
    "median": lambda image, size, mode: ndimage.rank_filter(
        image, (math.prod(size) - 1) // 2, size, mode=mode
    ),
}


@pytest.mark.parametrize("reduce", [name for name in SCIPY_FILTERS if name in STATISTICS])
@pytest.mark.parametrize("mode", PADDING_MODES)
def test_agrees_with_scipys_filters(reduce, mode):
    image = torch.randn(17, 23, dtype=torch.float64)
    for size in (3, 5), (4, 2):
        expected = SCIPY_FILTERS[reduce](image.numpy(), size=size, mode=SCIPY_MODES[mode])
        assert_close(
            pool(image, reduce, size, 1, "same_lower", padding_mode=mode), torch.from_numpy(expected)
        )


@pytest.mark.parametrize("reduce", ["mean", "var", "max", "sum"])
def test_agrees_with_numpy_over_blocks(reduce):
    image = torch.randn(3, 48, 100).masked_fill(torch.rand(3, 48, 100) < 0.8, NAN)
    with warnings.catch_warnings(action="ignore"):
        expected = getattr(np, f"nan{reduce}")(image.view(3, 12, 4, 25, 4).numpy(), axis=(2, 4))
    assert_close(pool(image, reduce, (4, 4), skip_nan=True), torch.from_numpy(expected))


@pytest.mark.parametrize("reduce", STATISTICS)
@pytest.mark.parametrize(
    "dtype", quick_first(2, [torch.uint16, torch.bool, torch.uint8, torch.int64, torch.bfloat16]), ids=str
)
def test_dtypes(reduce, dtype, backend):
    largest = {torch.bool: 1, torch.uint16: 255 if reduce == "prod" else 65535}.get(dtype, 255)
    input, mask = torch.randint(largest + 1, (2, 6, 9)).to(dtype), torch.rand(6, 9) < 0.4
    wanted = torch.int64 if reduce in ("sum", "prod") else torch.float32
    wanted = dtype if dtype.is_floating_point or BY_NAME[reduce]().selects else wanted
    for options in {"padding_mode": "reflect"}, {"mask": mask, "empty": 1}:
        options |= statistics.required(reduce)
        found = pool(input, reduce, (3, 2), 2, 1, **options)
        expected = statistics.pool(input, reduce, (3, 2), 2, 1, **options)
        torch.testing.assert_close(found, expected.to(wanted))


def test_the_mean_of_integers_follows_the_default_dtype():
    input = torch.tensor([2**40, 1])
    assert pool(input, "mean", (2,)).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert pool(input, "mean", (2,)).tolist() == [2**39 + 0.5]
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_complex_numbers_run_on_our_kernels(reduce):
    input = torch.randn(2, 3, 6, 8, dtype=torch.complex128).conj()
    holed = input.masked_fill(torch.rand(6, 8) < 0.6, complex(1, NAN))
    for tensor, options in (input, {"padding_mode": "circular"}), (holed, {"skip_nan": True, "empty": 2.0}):
        pools = [
            lambda x, f=f, options=options: f(x, reduce, (3, 2), 2, 1, **options)
            for f in (pool, statistics.pool)
        ]
        assert_close(*(differentiate(each, tensor) for each in pools))
        assert explain(pools[0], tensor).backend == "cpu"


def test_variance_is_accurate_far_from_zero_and_exact_on_constants(backend):
    signal = torch.randn(3, 400) + 1e6
    expected = signal.double().unfold(-1, 20, 1).var(-1, correction=0)
    torch.testing.assert_close(pool(signal, "var", (20,), 1), expected.float())
    for dtype in torch.float32, torch.float64:
        constant = torch.full((9, 40), 1e7 / 3, dtype=dtype, requires_grad=True)
        deviation = pool(constant, "std", (3, 7), 1, "same")
        assert not deviation.any() and not torch.autograd.grad(deviation.sum(), constant)[0].any()
    assert pool(torch.tensor([math.inf, 1, 2, 4]), "var", (1,)).isnan().tolist() == [
        True,
        False,
        False,
        False,
    ]


@pytest.mark.parametrize("reduce", STATISTICS)
def test_no_gradient_flows_from_a_window_with_nothing_left(reduce):
    input = torch.tensor([NAN, math.inf, 1.0, 2.0], requires_grad=True)
    result = pool(
        input, reduce, (2,), mask=torch.tensor([False, False, True, True]), **statistics.required(reduce)
    )
    assert_close(result[0], torch.tensor(statistics.NEUTRAL.get(reduce, NAN)))
    (gradient,) = torch.autograd.grad(result, input, torch.tensor([NAN, 1.0]))
    assert gradient[:2].tolist() == [0, 0] and gradient.isfinite().all()


def test_an_infinity_outside_every_window_gets_no_gradient_under_a_mask():
    input = torch.tensor([1.0, 3.0, math.inf], requires_grad=True)
    result = pool(input, "var", (2,), mask=torch.ones(3, dtype=torch.bool))
    assert torch.autograd.grad(result, input)[0].tolist() == [-1, 1, 0]


@pytest.mark.parametrize("mask", [None, torch.ones(4, dtype=torch.bool)], ids=["unmasked", "masked"])
def test_an_infinity_makes_the_gradient_of_its_window_nan(mask):
    input = torch.tensor([1.0, math.inf, 1.0, 3.0], requires_grad=True)
    (gradient,) = torch.autograd.grad(pool(input, "var", (2,), mask=mask).sum(), input)
    assert_close(gradient, torch.tensor([NAN, NAN, -1, 1]))


def test_a_deviation_does_not_overflow_before_its_sum_of_squares_does():
    signal = torch.tensor([1e152, -1e152] * 500, dtype=torch.float64)
    assert pool(signal, "std", (None,)).item() == pytest.approx(1e152, rel=1e-12)


@pytest.mark.parametrize("taps", quick_first(1, [20, 1500]))
def test_a_rolling_deviation_is_accurate_after_a_leap_and_keeps_nan_in_its_windows(taps):
    signal = torch.randn(3, 6000, generator=torch.Generator().manual_seed(0))
    signal[0, :2000] += 1e7
    signal[1, 3000], signal[2, 2500:] = NAN, 0.1
    with dispatch.recording() as ran, forced("rolling"):
        found = pool(signal, "std", (taps,), 1, correction=1)
    assert [choice.kernel for choice in ran] == ["rolling"] and not found[2, 2500:].any()
    expected = signal.double().unfold(-1, taps, 1).std(-1).float()
    torch.testing.assert_close(found, expected, rtol=2e-7, atol=1e-12, equal_nan=True)


def test_a_masked_element_never_wins_a_tie(backend):
    for taps in 4, 256, 300:
        input = torch.full((2 * taps,), -math.inf, requires_grad=True)
        result = pool(input, "max", (taps,), mask=torch.arange(2 * taps) == taps - 1, empty=5)
        assert result.tolist() == [-math.inf, 5]
        assert torch.autograd.grad(result.sum(), input)[0].nonzero().tolist() == [[taps - 1]]


@pytest.mark.parametrize("reduce", ["mean", "max", "var"])
def test_neither_the_input_nor_a_broadcast_mask_is_copied(reduce):
    input, mask = torch.randn(4, 8, 64, 64), (torch.rand(4, 1, 1, 64) < 0.5).expand(4, 8, 64, 64)
    with torch.profiler.profile(profile_memory=True) as profile:
        result = pool(input, reduce, (4, 4), mask=mask, skip_nan=True)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) <= result.nbytes


@pytest.mark.parametrize(("reduce", "kept"), [("max", 6), ("mean", 24), ("var", 24 + 24 * 4)])
def test_what_a_masked_call_keeps_for_backward(reduce, kept):
    input = torch.randn(4, 6, requires_grad=True)
    assert explain(pool, input, reduce, (2, 2), mask=input > 0).saved_bytes == kept


def test_any_leading_axis_may_be_empty():
    for shape in (0, 5), (3, 0, 5), (0, 2, 2, 5):
        input = torch.empty(shape, requires_grad=True)
        result = pool(input, "std", (2,))
        assert result.shape == (*shape[:-1], 2) and torch.autograd.grad(result.sum(), input)[0].shape == shape


IMAGE, BYTES = torch.ones(4, 6), torch.ones(4, 6, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("input", "arguments", "options", "error", "message"),
    [
        (IMAGE, ("mane", (2, 2)), {}, ValueError, "reduce is 'mane', but it must be one of .*max, mean"),
        (IMAGE, (["max"], (2, 2)), {}, ValueError, "reduce is"),
        (IMAGE, ("max", 2), {}, TypeError, "kernel_size is 2, but it must be a sequence"),
        (IMAGE, ("max", ()), {}, ValueError, "last 1 to 3 axes"),
        (IMAGE, ("max", (1, 2, 2)), {}, ValueError, "fewer axes"),
        (IMAGE[:, :0], ("max", (None,)), {}, RuntimeError, "no pooled axis may be empty"),
        (IMAGE, ("max", (2, 2)), {"padding_mode": "wrap"}, ValueError, "padding_mode is 'wrap'.*circular"),
        (IMAGE, ("max", (2, 2)), {"mask": BYTES}, TypeError, "mask has dtype uint8"),
        (IMAGE, ("max", (2, 2)), {"mask": [True]}, TypeError, "mask is"),
        (IMAGE, ("max", (2, 2)), {"mask": IMAGE[:2] > 0}, RuntimeError, r"mask has shape \(2, 6\)"),
        (IMAGE, ("max", (2, 2)), {"mask": IMAGE[None] > 0}, RuntimeError, "must broadcast"),
        (BYTES, ("max", (2, 2)), {"mask": IMAGE < 0}, ValueError, "has no NaN.*from 0 to 255.*empty=0"),
        (BYTES, ("min", (2, 2)), {"mask": IMAGE < 0, "empty": -1}, ValueError, "empty is -1"),
        (BYTES.long(), ("min", (2, 2)), {"empty": 2**62 + 1}, ValueError, "must hold it exactly"),
        (IMAGE, ("sum", (2, 2), 1, [(2**30, 0)]), {"padding_mode": "replicate"}, RuntimeError, "no memory"),
        (IMAGE, ("mean", (2, 2)), {"correction": 1}, ValueError, "only var and std"),
        (IMAGE, ("var", (2, 2)), {"correction": -1}, ValueError, "at least 0"),
        (IMAGE, ("var", (2, 2)), {"skip_nan": 1}, TypeError, "skip_nan is 1"),
        (IMAGE.cfloat(), ("max", (2, 2)), {}, NotImplementedError, "complex64, but max takes only"),
        ("image.png", ("max", (2, 2)), {}, TypeError, "must be a tensor or an array"),
    ],
)
def test_bad_input(input, arguments, options, error, message):
    with pytest.raises(error, match=f"^pool: .*{message}"):
        pool(input, *arguments, **options)


def test_integers_need_no_value_for_empty_while_the_mask_leaves_something():
    assert pool(BYTES, "max", (2, 2), mask=torch.tensor([True, False] * 3)).equal(BYTES[:2, :3])


def test_a_call_with_default_arguments_is_traced_whole():
    def pools(x):
        return pool(x, "max", (2,)), flashpool.segment_pool(x, torch.tensor([1, 0, 1, 1]), size=2)

    assert_close(torch.compile(pools, backend="eager", fullgraph=True)(IMAGE), pools(IMAGE))


def test_the_module_is_the_function():
    module = flashpool.nn.Pool("var", (3,), 1, skip_nan=True, correction=1)
    assert repr(module) == "Pool(reduce='var', kernel_size=(3,), stride=1, skip_nan=True, correction=1)"
    input, mask = torch.randn(2, 9), torch.rand(9) < 0.7
    assert_close(module(input, mask), pool(input, "var", (3,), 1, mask=mask, correction=1))
