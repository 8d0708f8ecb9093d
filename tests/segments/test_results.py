"""`segment_pool` against plain loops, and the rules that those loops follow."""

import math
import random

import pytest
import torch
from support import segments, statistics
from support.comparing import assert_same, differentiate
from support.fuzz.kinds.segments import Call, block
from support.marks import quick_first

import flashpool
from flashpool._engine import dispatch
from flashpool._jit import launch
from flashpool._torch.models.reporting.steps import bytes_kept

SORTED, IN_ORDER = "tally+scan+place+lists+finish", "check_offsets+lists+finish"
TABLES = "tables+merge"
PLAIN = Call(
    "float32", "mean", 400, (19,), 700, 60, "hub", False, False, 0, "int64", "normal", False, False, 0
)
# The changes to a plain call, and the kernels that its forward pass must take.
CASES = [
    ({}, SORTED),
    ({"reduce": "max", "fill": "special"}, SORTED),
    ({"reduce": "sum", "weighted": True, "in_order": True}, IN_ORDER),
    ({"reduce": "std", "correction": 1, "items": None, "shape": "few"}, SORTED),
    ({"reduce": "min", "row_shape": (3,), "items": None, "shape": "runs", "fill": "ties"}, TABLES),
    ({"row_shape": (), "shape": "few"}, TABLES),
    ({"reduce": "max", "dtype": "int16"}, SORTED),
    ({"reduce": "max", "row_shape": (), "items": None, "in_order": True, "fill": "special"}, IN_ORDER),
    ({"reduce": "var", "row_shape": (2, 2), "items": None, "shape": "runs", "dtype": "float64"}, TABLES),
    ({"reduce": "min", "row_shape": (2, 50), "dtype": "bfloat16", "index_dtype": "int32"}, SORTED),
    ({"row_shape": (3,), "items": None, "in_order": True, "dtype": "float16"}, IN_ORDER),
    ({"reduce": "sum", "dtype": "uint8", "strided": True}, SORTED),
]


def draw(items=700, rows=90, width=19, size=60, shape="hub"):
    generator = torch.Generator().manual_seed(items)
    index, gather = (segments.draw_index(generator, items, limit, shape) for limit in (size, rows))
    return torch.randn(rows, width, generator=generator), index, gather


@pytest.mark.parametrize("case", quick_first(6, CASES), ids=lambda case: str(case[0]))
def test_kernels_agree_with_plain_loops(case):
    with dispatch.recording() as ran:
        assert PLAIN._replace(**case[0]).check()
    assert ran[0].kernel == case[1] and {choice.backend for choice in ran} == {"cpu"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_the_fallback_agrees_with_plain_loops(dtype, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", "torch")
    with dispatch.recording() as ran:
        for call in block(random.Random(0), "segment_pool", dtype, 25):
            call.check()
    assert {choice.backend for choice in ran} == {"torch"}


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_the_first_item_wins_a_tie_and_nan_wins_all(backend, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", backend)
    input = torch.tensor([0, -1, 2, 2, 1, math.nan, -math.inf, -math.inf], requires_grad=True)
    index = torch.tensor([0, 0, 1, 1, 2, 2, 4, 4])
    values, winners = flashpool.segment_pool(input, index, "max", return_indices=True)
    assert_same(values, torch.tensor([0, 2, math.nan, 0, -math.inf]), exact=True)
    assert winners.tolist() == [0, 2, 5, 8, 6]
    assert torch.autograd.grad(values, input, -torch.ones(5))[0].tolist() == [-1, 0, -1, 0, 0, -1, -1, 0]


@pytest.mark.parametrize("reduce", segments.REDUCTIONS)
def test_without_items_or_columns_the_result_is_that_of_nothing(reduce):
    nothing = torch.zeros(0, dtype=torch.int64)
    pooled, gradient = differentiate(
        lambda x: flashpool.segment_pool(x, nothing, reduce, size=2, gather=nothing), torch.ones(4, 3)
    )
    assert (pooled == statistics.NEUTRAL.get(reduce, 0)).all() and gradient.equal(torch.zeros(4, 3))
    assert flashpool.segment_pool(torch.ones(0, 3), nothing, reduce).shape == (0, 3)
    assert flashpool.segment_pool(torch.ones(2, 0), torch.tensor([0, 4]), reduce).shape == (5, 0)


@pytest.mark.parametrize("width", [1, 19])
def test_a_long_sum_is_accurate(width):
    ones = torch.zeros(300_000, dtype=torch.int64)
    mean = flashpool.segment_pool(torch.full((1, width), 0.1), ones, gather=ones)
    torch.testing.assert_close(mean, torch.full((1, width), 0.1), rtol=2e-6, atol=0)


def test_a_deviation_is_accurate_far_from_zero():
    input, index = torch.tensor([1e6, 1e6 + 1, 1e6 + 2, 0.1, 0.1, 0.1]), torch.tensor([0, 0, 0, 1, 1, 1])
    assert flashpool.segment_pool(input[:, None].repeat(1, 19), index, "std", correction=1)[
        :, 0
    ].tolist() == [1, 0]


@pytest.mark.slow
def test_other_dtypes_give_the_results_that_pool_gives():
    index, numbers = torch.tensor([0, 0, 1]), torch.tensor([100, 101, 7], dtype=torch.int8)
    assert_same(flashpool.segment_pool(numbers, index, "sum"), torch.tensor([201, 7]))
    assert flashpool.segment_pool(numbers, index).tolist() == [100.5, 7]
    assert flashpool.segment_pool(numbers > 100, index, "max").tolist() == [True, False]
    assert flashpool.segment_pool(torch.tensor([1j, 3, 2j]).conj(), index).tolist() == [1.5 - 0.5j, -2j]


@pytest.mark.parametrize(
    "case", quick_first(2, [("mean", 19), ("mean", 1), ("max", 19), ("max", 3), ("var", 19)]), ids=str
)
def test_threads_do_not_change_a_bit(case):
    (reduce, width), threads, results = case, torch.get_num_threads(), []
    input, index, gather = draw(150_000, 900, width, 700)
    try:
        for count in (1, 2, 3, 7):
            torch.set_num_threads(count)
            results.append(
                differentiate(lambda x: flashpool.segment_pool(x, index, reduce, gather=gather), input / 3)
            )
    finally:
        torch.set_num_threads(threads)
    for result in results[1:]:
        assert_same(result, results[0], exact=True)
    items, name = input.double()[gather] / 3, {"max": "amax"}.get(reduce, "mean")

    def scattered(items):
        spread = index[:, None].expand_as(items)
        return items.new_zeros(700, width).scatter_reduce(0, spread, items, name, include_self=False)

    expected = scattered(items**2) - scattered(items) ** 2 if reduce == "var" else scattered(items)
    assert_same(results[0][0], expected)


def test_a_million_empty_segments_are_zeros():
    input, index, gather = draw()
    pooled = flashpool.segment_pool(input, index * 16_000, gather=gather, size=1_000_000)
    assert pooled[:960_000:16_000].equal(flashpool.segment_pool(input, index, gather=gather, size=60))
    assert pooled.any(1).sum() == len(index.unique())


@pytest.mark.parametrize(("reduce", "width"), [("mean", 19), ("max", 19), ("mean", 1)])
def test_new_counts_compile_nothing(reduce, width):
    def step(items, rows, size):
        input, index, gather = draw(items, rows, width, size)
        differentiate(lambda x: flashpool.segment_pool(x, index, reduce, size=size, gather=gather), input)
        return launch._compile.cache_info().misses

    compiled = step(700, 90, 60)
    for counts in [(1, 1, 1), (40_000, 3, 2), (5, 4000, 70_000), (70_001, 999, 1234)]:
        assert step(*counts) == compiled


@pytest.mark.parametrize(
    ("reduce", "rows_kept"), [("mean", 0), ("max", 60), pytest.param("std", 90, marks=pytest.mark.slow)]
)
def test_no_row_is_made_or_kept_for_each_item(reduce, rows_kept):
    input, index, gather = draw(20_000)

    def pool(input):
        return flashpool.segment_pool(input, index, reduce, size=60, gather=gather)

    assert (
        bytes_kept(lambda: pool(input.requires_grad_())) == index.nbytes + gather.nbytes + rows_kept * 19 * 4
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        differentiate(pool, input)
    assert 0 < max(abs(event.cpu_memory_usage) for event in profile.events()) < 20_000 * 19 * 4 / 4


def test_explain_names_the_kernels_of_the_function_and_the_module():
    input, index, gather = draw()
    for pool in (flashpool.segment_pool, flashpool.nn.SegmentPool()):
        explained = flashpool.explain(pool, input, index, gather=gather)
        assert (explained.backend, explained.kernel) == ("cpu", SORTED)


def test_the_module_passes_on_every_argument():
    input, index, gather = draw()
    guides = {"offsets": segments.offsets_of(index.sort().values, 60), "gather": gather, "size": 60}
    guides["weights"] = torch.linspace(-1, 1, 700)
    assert flashpool.nn.SegmentPool("sum")(input, **guides).equal(
        flashpool.segment_pool(input, None, "sum", **guides)
    )
    for reduce, options in (("max", {"return_indices": True}), ("std", {"correction": 1})):
        module = flashpool.nn.SegmentPool(reduce, **options)
        assert_same(
            module(input, index[:90]),
            flashpool.segment_pool(input, index[:90], reduce, **options),
            exact=True,
        )


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("width", quick_first(1, [19, 3]))
@pytest.mark.parametrize("reduce", segments.REDUCTIONS)
def test_skip_nan_and_empty_mean_what_they_do_for_windows(reduce, width, backend, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", backend)
    input = draw(rows=24, width=width)[0].double()
    input[:4, 0], input[5::3, 1:] = math.nan, math.nan
    index, options = torch.arange(24) // 4, {"skip_nan": True, "empty": -7.0}
    with dispatch.recording() as ran:
        found = differentiate(lambda x: flashpool.segment_pool(x, index, reduce, **options), input)
    assert {choice.backend for choice in ran} == {backend}
    expected = differentiate(
        lambda x: statistics.pool(x.t(), reduce, (4,), **options).t().contiguous(), input
    )
    assert_same(found, expected)
    without_items = flashpool.segment_pool(input, index, reduce, size=7, empty=-7.0)[6]
    assert without_items.tolist() == [found[0][0, 0].item()] * width
