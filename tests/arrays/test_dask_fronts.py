"""`flashpool.ndimage` and `flashpool.moving` give lazy results that equal those in memory."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.chunks import computed, da, dask, lazily
from support.marks import quick_first

from flashpool import moving, ndimage

CHUNKS = (1, 5, 4), (7, 5)
IMAGE = np.random.default_rng(0).random((10, 12))
LABELS = np.random.default_rng(1).integers(0, 5, IMAGE.shape)
WINDOW = {"size": 3, "mode": "wrap"}
ARGUMENTS = {
    "gaussian_filter": {"sigma": 1, "mode": "mirror"},
    "median_filter": WINDOW,
    "move_mean": {"window": 7, "min_count": 2, "axis": 0},
    "mean": {"labels": LABELS, "index": [3, 1, 9]},
    "binary_opening": {"structure": np.ones((2, 2)), "iterations": 2, "mask": IMAGE < 0.9},
    "gaussian_filter1d": {"sigma": 1, "order": 1, "mode": "constant", "cval": 2},
    "rank_filter": WINDOW | {"rank": 2},
    "percentile_filter": WINDOW | {"percentile": 30},
    "move_quantile": {"window": 7, "q": 0.3},
}


def arguments_of(name):
    if name in ARGUMENTS or name.startswith("binary"):
        return ARGUMENTS.get(name, {})
    if name in moving.__all__:
        return ARGUMENTS["move_mean"]
    is_filter = any(word in name for word in ("filter", "grey", "tophat", "gradient"))
    return WINDOW if is_filter else ARGUMENTS["mean"]


def check(function, image, **keywords):
    in_memory = {
        name: each.compute() if isinstance(each, da.Array) else each for name, each in keywords.items()
    }
    expected = function(image, **in_memory)
    with lazily():
        lazy = function(da.from_array(image, CHUNKS), **keywords)
    found = computed(lazy)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert_array_equal(np.ma.getmaskarray(found), np.ma.getmaskarray(expected))
    assert_allclose(np.ma.filled(found, 0), np.ma.filled(expected, 0), 1e-12, 1e-14)


@pytest.mark.parametrize("name", quick_first(4, ARGUMENTS | dict.fromkeys(ndimage.__all__ + moving.__all__)))
def test_each_function(name):
    function = getattr(moving if name in moving.__all__ else ndimage, name)
    check(function, IMAGE > 0.1 if name.startswith("binary") else IMAGE, **arguments_of(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["uniform_filter", "grey_opening", "white_tophat", "maximum", "move_max"])
def test_integers_and_masked_arrays(name):
    function, image = getattr(moving if name in moving.__all__ else ndimage, name), (IMAGE * 255).astype("u1")
    check(function, image, **arguments_of(name))
    check(function, np.ma.masked_less(image, 200), **arguments_of(name))


@pytest.mark.parametrize(
    "regions",
    [
        {},
        {"labels": LABELS},
        {"labels": LABELS[0], "index": 2},
        {"labels": da.from_array(LABELS, 5), "index": [1]},
        {"labels": np.ma.masked_equal(LABELS[0], 2), "index": [1, 2, 3]},
        {"labels": np.ma.masked_equal(LABELS, 2), "index": [1, 2, 3]},
        {"labels": np.stack([LABELS, LABELS[::-1]]), "index": [1, 2]},
        {"labels": 1},
    ],
    ids=["all", "one", "broadcast", "lazy", "masked row", "masked", "more axes", "scalar"],
)
def test_regions(regions):
    check(ndimage.mean, IMAGE, **regions)


def test_the_background_does_not_count_against_a_median():
    """A task could not hold all the pixels without a label."""
    labels = np.zeros((40, 40), int)
    labels[3:5, 3:6] = 1
    image = da.from_array(np.arange(1600.0).reshape(40, 40), 8)
    with dask.config.set({"array.chunk-size": 1}):
        assert computed(ndimage.median(image, da.from_array(labels, 8), [1])).tolist() == [144]


CELLS = np.arange(128 * 128, dtype="i4").reshape(128, 128) // 16
STACK = 64, 128, 128


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("mean", lambda: CELLS),
        ("mean", lambda: np.ma.masked_equal(CELLS, 3)),
        ("mean", lambda: np.broadcast_to(CELLS, STACK)),
        ("mean", lambda: np.broadcast_to(CELLS, STACK).copy()),
        ("median", lambda: da.from_array(CELLS) + 0),
    ],
    ids=["plane", "masked plane", "view", "whole", "lazy plane"],
)
def test_regions_take_the_memory_of_a_few_chunks(name, labels):
    stack, labels = da.ones(STACK, chunks=(2, -1, -1)), labels()
    getattr(ndimage, name)(stack[:4], CELLS, [1, 2]).compute(scheduler="sync")  # It compiles.
    tracemalloc.start()
    found = getattr(ndimage, name)(stack, labels, [1, 2]).compute(scheduler="sync")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.tolist() == [1, 1] and peak < stack.nbytes / 2


def test_a_plane_of_labels_may_be_changed_after_the_call():
    labels = np.array([[1, 1], [2, 2]])
    sums = ndimage.sum_labels(da.ones((3, 2, 2), chunks=(1, 2, 2)), labels, [1, 2])
    labels[:] = 0
    assert computed(sums).tolist() == [6, 6]


def test_a_median_too_large_for_a_task_is_refused_early_and_by_its_own_name():
    read = []
    stack = da.map_blocks(lambda: read.append(1) or np.ones(10), chunks=((10,) * 100,), meta=np.empty(0))
    with dask.config.set({"array.chunk-size": 1}), pytest.raises(ValueError, match=r"^median: .*chunk-size$"):
        computed(ndimage.median(stack))
    assert len(read) < 30


def test_a_lazy_result_is_fitted_to_its_output():
    holes = da.from_array(np.ma.masked_equal(np.uint16([300, 9, 9, 9, 7]), 9), 2)
    assert computed(ndimage.maximum_filter(holes, 3, output="u1")).tolist() == [255, 255, None, 7, 7]
    with pytest.raises(ValueError, match="some results are masked"):
        ndimage.maximum_filter(holes, 3, output=np.empty(5, "u2"))
