"""`segment_pool` on dask arrays equals `segment_pool` in memory, for any chunks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.chunks import any_chunks, computed, da, dask, lazily
from support.marks import quick_first

from flashpool import segment_pool

ITEMS, SIZE = 40, 7
GUIDES = "index", "offsets", "gather", "mask", "weights"


def problem(dtype="float64", seed=0):
    """It has ties, and segment 5 is empty."""
    rng = np.random.default_rng(seed)
    rows = (rng.integers(1, 6, (ITEMS, 3, 2)) * (1 if np.dtype(dtype).kind in "iub" else 0.7)).astype(dtype)
    if rows.dtype.kind == "f":
        rows[rng.random(rows.shape) < 0.1] = np.nan
    return rows, rng.choice([0, 1, 2, 3, 4, 6], ITEMS), rng


def check(rows, rng, lazy=(), chunk_size=None, **keywords):
    """`lazy` names the other arrays that are dask's. A small `chunk_size` cuts the result finely."""
    expected = segment_pool(rows, **keywords)
    keywords |= {name: da.from_array(keywords[name], any_chunks(keywords[name].shape, rng)) for name in lazy}
    chunks = any_chunks(rows.shape, rng)
    with lazily(), dask.config.set({"array.chunk-size": chunk_size or "128MiB"}):
        found = segment_pool(da.from_array(rows, chunks), **keywords)
    if keywords.get("return_indices"):
        (found, winners), (expected, expected_winners) = found, expected
        assert_array_equal(computed(winners), expected_winners, strict=True)
    found = computed(found)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if found.dtype.kind in "biu":
        assert_array_equal(found, expected)
    else:
        assert_allclose(found, expected, 40 * np.finfo(found.dtype).eps, 1e-14, err_msg=f"{chunks}")


STATISTICS = [
    {"reduce": "mean", "skip_nan": True, "empty": -1},
    {"reduce": "max", "return_indices": True},
    {"reduce": "median", "return_indices": True, "skip_nan": True},
    {"reduce": "std", "skip_nan": True, "correction": 1},
    {"reduce": "sum", "skip_nan": True, "min_count": 6, "empty": -1},
    {"reduce": "min", "skip_nan": True, "return_indices": True, "min_count": 6},
    {"reduce": "var"},
    {"reduce": "prod"},
    {"reduce": "logsumexp", "skip_nan": True},
    {"reduce": "quantile", "q": 0.3, "min_count": 6},
    {"reduce": "mode", "skip_nan": True},
]


@pytest.mark.parametrize("statistic", quick_first(3, STATISTICS), ids=lambda each: each["reduce"])
def test_each_reduction(statistic):
    rows, index, rng = problem()
    check(rows, rng, index=index, **statistic)
    check(rows, rng, chunk_size=1, index=np.sort(index), size=SIZE + 3, **statistic)
    check(rows, rng, ["index"], chunk_size=1, index=index, size=SIZE, **statistic)
    check(rows, rng, ["index"], index=index, **statistic)


@pytest.mark.parametrize("lazy", quick_first(2, [(), GUIDES, *[(name,) for name in GUIDES]]), ids=str)
def test_each_guide_may_be_of_either_kind(lazy):
    rows, index, rng = problem()
    mask, gather = rng.random(ITEMS) < 0.7, rng.integers(0, 9, ITEMS)
    common = {"mask": mask, "gather": np.where(mask, gather, -1), "weights": rng.random((ITEMS, 3))}
    for grouping in (
        {"index": np.where(mask, index, -1)},
        {"offsets": np.array([0, 0, 13, 14, 14, 33, ITEMS])},
    ):
        keywords = common | grouping
        check(rows[:9], rng, set(lazy) & set(keywords), 1, skip_nan=True, **keywords)


def test_another_axis_and_one_alone():
    rows, index, rng = problem()
    check(np.moveaxis(rows, 0, -1).copy(), rng, index=index, dim=-1, weights=rng.random((ITEMS, 3)))
    check(rows[:, 0, 0], rng, index=index.astype(">u2"), reduce="max", return_indices=True)


@pytest.mark.parametrize("reduce", quick_first(1, ["mean", "max", "var", "median"]))
def test_masked_arrays(reduce):
    rows, index, rng = problem()
    masked = np.ma.masked_invalid(rows)
    check(masked, rng, index=index, reduce=reduce, min_count=6)
    check(masked, rng, ["gather"], index=index, gather=rng.permutation(ITEMS), reduce=reduce)


@pytest.mark.parametrize(
    "case",
    quick_first(
        1,
        [("float32", "mean"), ("uint8", "sum"), ("int16", "std"), ("bool", "min"), ("complex64", "mean")],
    ),
)
def test_dtypes(case):
    dtype, reduce = case
    rows, index, rng = problem(dtype)
    check(rows, rng, index=index, reduce=reduce)


def test_integers_stay_exact():
    rows = np.array([2**62 + 1, 2**62 + 3, 5, 2**63], np.uint64)
    assert computed(segment_pool(da.from_array(rows, 1), [0, 0, 1, 1], "sum")).tolist() == [
        2**63 + 4,
        2**63 + 5,
    ]


def test_a_sum_of_float32_is_rounded_once():
    rows = da.from_array(np.float32([1e8, 1, -1e8, 1]), 2)
    assert computed(segment_pool(rows, [0] * 4, "sum")).tolist() == [2]


def test_a_variance_far_from_zero_and_a_mean_near_overflow():
    rng = np.random.default_rng(0)
    far, index = 1e12 + rng.normal(size=400), rng.integers(0, 2, 400)
    expected = [np.var(far[index == each] - 1e12) for each in range(2)]
    assert_allclose(computed(segment_pool(da.from_array(far, 7), index, "var")), expected, 1e-11)
    assert_allclose(computed(segment_pool(da.full(8, 1e308, chunks=3), [0] * 8)), [1e308], 1e-15)


def test_nothing_to_pool():
    rng, none = np.random.default_rng(0), np.zeros(0, int)
    for reduce in "mean", "median":
        check(np.zeros((0, 2)), rng, index=none, reduce=reduce, size=3, empty=5)
        check(np.zeros((0, 2)), rng, ["index"], index=none, reduce=reduce)
        check(np.zeros((3, 0)), rng, index=np.arange(3), reduce=reduce)
    check(np.zeros((0, 2)), rng, index=np.array([0]), gather=np.array([0]), mask=np.array([False]), size=1)


def test_more_chunks_than_rows():
    row, none = da.ones(1, chunks=((0, 1, 0),)), da.zeros(0, chunks=((0, 0),), dtype=int)
    assert computed(segment_pool(row, offsets=[0, 3], gather=[0, 0, 0], reduce="sum")).tolist() == [3]
    assert computed(segment_pool(da.ones(0), none, size=1)).tolist() == [0]


@pytest.mark.parametrize("reduce", ["mean", "median"])
def test_a_segment_of_a_sorted_record_needs_only_its_own_chunks(reduce):
    read = []

    def day(block_id):
        read.append(block_id[0])
        return np.full((1, 4), block_id[0], float)

    record = da.map_blocks(day, chunks=((1,) * 300, (4,)), meta=np.empty((0, 0)))
    with dask.config.set({"array.chunk-size": 1}):
        thirds = segment_pool(record, np.arange(300) // 3, reduce)
    assert computed(thirds[50]).tolist() == [151] * 4
    assert set(read) <= set(range(147, 156))


def test_a_median_of_segments_too_large_for_a_task_is_refused_with_advice():
    values, index = da.ones(1000, chunks=10), np.zeros(1000, int)
    advice = "one task would gather 1,000 items.* rechunk the input to chunks of 500 bytes"
    with dask.config.set({"array.chunk-size": 1}):
        with pytest.raises(ValueError, match=advice):
            segment_pool(values, index, "median")
        with pytest.raises(ValueError, match=advice.replace("gather", r"gather \d+ to")):
            computed(segment_pool(values, da.from_array(index), "median", size=50))
        assert computed(segment_pool(values.rechunk(63), index, "median")) == 1


def test_wide_rows_are_cut_so_that_a_segment_fits():
    with dask.config.set({"array.chunk-size": 1}):
        medians = segment_pool(da.ones((20, 10), chunks=(1, 10)), np.zeros(20, int), "median")
    assert medians.chunksize == (1, 2) and (computed(medians) == 1).all()


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"index": [0, 1, 2]}, RuntimeError, "index has 3 entries"),
        ({"index": np.zeros((4, 1), int), "size": 1}, RuntimeError, "index has shape"),
        ({"index": np.zeros(4)}, (TypeError, RuntimeError), "index has dtype float64"),
        ({"index": [0] * 4, "reduce": "avg"}, ValueError, "reduce is 'avg'"),
        ({"index": [0] * 4, "dim": 1}, IndexError, "dim is 1"),
        ({"index": [0] * 4, "weights": np.ones(3, "f4")}, RuntimeError, "weights has 3 entries"),
        ({}, ValueError, "neither index nor offsets"),
    ],
)
def test_bad_arguments_are_refused_at_once(keywords, error, message):
    with lazily(), pytest.raises(error, match=f"^segment_pool: .*{message}"):
        segment_pool(da.ones(4, chunks=2), **keywords)


@pytest.mark.parametrize("kind", [np.array, lambda entries: da.from_array(np.array(entries), 2)])
@pytest.mark.parametrize(
    ("name", "entries", "message"),
    [
        ("index", [0, 1, 0, 2], r"index\[3\] is 2"),
        ("index", [0, 1, -1, 0], r"index\[2\] is -1"),
        ("gather", [0, 1, 2, -1], r"gather\[3\] is -1"),
        ("offsets", [0, 5, 4], r"offsets\[2\] is 4"),
    ],
)
def test_a_wrong_entry_is_named_by_its_place_in_the_whole(name, entries, message, kind):
    keywords = ({"index": [0] * 4} if name == "gather" else {}) | {name: kind(entries)}
    with pytest.raises(IndexError, match=message):
        computed(segment_pool(da.ones(4, chunks=3), size=2, **keywords))
