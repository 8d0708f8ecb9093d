"""`flashpool.ndimage` where SciPy's own tests do not look, or where it is more right than SciPy."""

import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage as scipy
from support.marks import quick_first

from flashpool import moving, ndimage
from flashpool._engine import dispatch
from flashpool._fronts import tiles

MODES = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "constant": "constant",
}
CORNER = np.array([[1, 1, 0, 0], [1, 0, 0, 1], [0, 1, 1, 1]], bool)


def image(*shape, dtype="float64", seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape).astype(dtype)


def windows(array, side, mode="symmetric"):
    return sliding_window_view(np.pad(array, side // 2, mode), (side, side)).reshape(*array.shape, -1)


def assert_as_scipy(name, array, *arguments, **keywords):
    with dispatch.recording() as ran:
        found = getattr(ndimage, name)(array, *arguments, **keywords)
    expected = getattr(scipy, name)(array, *arguments, **keywords)
    assert {choice.backend for choice in ran} == {"cpu"}
    assert found.dtype == expected.dtype
    assert_allclose(found, expected, 1e-12, 1e-11)


@pytest.mark.parametrize("mode", quick_first(2, MODES))
def test_every_edge_and_origin(mode):
    array, options = image(9, 14), {"mode": mode, "cval": 300.5}
    assert_as_scipy("uniform_filter", array, (4, 3), origin=(-2, 1), **options)
    assert_as_scipy("gaussian_filter", array, (3, 1), (1, 2), **options)
    assert_as_scipy("percentile_filter", array, -30, (4, 3), origin=(1, -1), **options)
    assert_as_scipy("white_tophat", array, footprint=CORNER, origin=(1, -2), **options)


@pytest.mark.slow
def test_a_footprints_axes_are_in_the_inputs_order_and_sizes_in_that_of_axes():
    array = image(5, 6, 7)
    assert_as_scipy("minimum_filter", array, footprint=CORNER, axes=(2, 0))
    assert_as_scipy("minimum_filter", array, footprint=np.ones((2, 3)), axes=(2, 0))
    assert_array_equal(
        ndimage.median_filter(array, (4, 3), axes=(2, 0)), scipy.median_filter(array, (3, 1, 4))
    )


@pytest.mark.slow
def test_windows_over_more_than_three_axes():
    array, footprint = image(4, 3, 5, 4, 6), image(3, 2, 3, 3, 2) < 60
    assert_as_scipy("grey_dilation", array, footprint=footprint, mode="constant", cval=250)
    assert_as_scipy("binary_erosion", array > 20, border_value=1)
    assert_as_scipy("minimum_filter", array, 2)
    assert_as_scipy("gaussian_filter", array, 0.7)
    exact = scipy.uniform_filter(array, 3)
    assert_array_equal(ndimage.uniform_filter(array.astype(np.uint8), 3), np.rint(exact))


@pytest.mark.parametrize("dtype", quick_first(1, ["uint8", "int16", "uint32", "int64", "bool"]))
def test_integers_are_rounded_once(dtype):
    array = (
        image(40, 50) - 128 * dtype.startswith("int") if dtype != "bool" else image(40, 50) > 128
    ).astype(dtype)
    sums = sliding_window_view(np.pad(array.astype(int), ((1, 0), (1, 1)), "symmetric"), (2, 3)).sum((2, 3))
    found = ndimage.uniform_filter(array, (2, 3))
    assert found.dtype == dtype
    assert_array_equal(found, np.rint(sums / 6))
    assert_array_equal(
        ndimage.gaussian_filter(array, 1.5), np.rint(scipy.gaussian_filter(array, 1.5, output=float))
    )


@pytest.mark.parametrize("dtype", quick_first(1, ["uint8", "int32", "int64", "uint64"]))
def test_a_result_beyond_an_integer_type_is_its_nearest_value(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    found = ndimage.uniform_filter(
        [-np.inf, -1e30, 0.5, 1.5, 2.5, np.nan, 1e30, 0.75 * most], 1, output=dtype
    )
    assert found.tolist() == [least, least, 0, 2, 2, 0, most, round(0.75 * most)]


@pytest.mark.parametrize("tile_bytes", [8, 2**20])
def test_a_picked_element_stops_at_the_ends_of_a_narrow_output(tile_bytes, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", tile_bytes)
    steps = np.repeat(np.int16([-300, 10, 300]), 8)
    for function in ndimage.maximum_filter, ndimage.median_filter, ndimage.grey_opening:
        for output in "u1", np.empty(24, "u1"):
            assert_array_equal(function(steps, 3, output=output), function(steps, 3).clip(0, 255))
    found = ndimage.maximum_filter([-np.inf, np.nan, 2.75, 2.0**63], 1, output="i8")
    assert found.tolist() == [-(2**63), 0, 2, 2**63 - 1]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_difference_stops_at_the_ends_of_its_range(dtype):
    array, limits = image(300, dtype="uint8").view(dtype), np.iinfo(dtype)
    exact = scipy.morphological_gradient(array.astype(int), footprint=[1, 0, 0])
    found = ndimage.morphological_gradient(array, footprint=[1, 0, 0])
    assert found.dtype == dtype and exact.min() < limits.min
    assert_array_equal(found, exact.clip(limits.min, limits.max))


@pytest.mark.parametrize("tile_bytes", [8, 2**20])
@pytest.mark.parametrize("name", ["maximum_filter", "white_tophat"])
def test_a_plain_output_hides_no_masked_result(name, tile_bytes, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", tile_bytes)
    function, output = getattr(ndimage, name), np.full(64, 7, "u2")
    holed = np.ma.masked_inside(np.arange(64, dtype="u2"), 55, 60)
    with pytest.raises(ValueError, match=f"^{name}: some results are masked"):
        function(holed, 3, output=output)
    assert (output == 7).all()
    assert_array_equal(
        function(holed, 3, output=np.empty(64)), function(holed, 3).astype(float).filled(np.nan)
    )
    assert function(holed, 3, output=np.ma.array(output)).tolist() == function(holed, 3).tolist()


def test_a_plain_output_takes_a_masked_input_whose_gaps_close():
    hot = np.ma.masked_equal(np.uint16([10, 999, 12]), 999)
    assert ndimage.maximum_filter(hot, 3, output=np.empty(3, "u2")).tolist() == [10, 12, 12]


def test_a_missing_name_is_referred_to_its_library():
    with pytest.raises(AttributeError, match=r"as in scipy\.ndimage\.label"):
        ndimage.label(ONES)
    with pytest.raises(AttributeError, match=r"as in bottleneck\.move_rank"):
        moving.move_rank(ONES)


def test_wide_integers_are_exact():
    array = image(6, 7, dtype="int64") + 2**60
    assert_array_equal(ndimage.maximum_filter(array, 3), windows(array, 3).max(-1))
    assert_array_equal(ndimage.median_filter(array, 3), np.sort(windows(array, 3))[..., 4])
    slope = ndimage.gaussian_filter1d(array - 2**60, 1, order=1, output=float)
    assert_allclose(slope, scipy.gaussian_filter1d(array - 2**60, 1, order=1, output=float), atol=1e-12)


def test_a_nan_reaches_only_its_own_windows():
    array = image(12, 13)
    array[4, 5] = np.nan
    assert_allclose(ndimage.uniform_filter(array, 3), windows(array, 3).mean(-1))
    assert_array_equal(ndimage.maximum_filter(array, 3), windows(array, 3).max(-1))
    assert_array_equal(ndimage.median_filter(array, 3), np.median(windows(array, 3), -1))


@pytest.mark.parametrize("mode", MODES)
def test_a_window_far_longer_than_the_axis(mode):
    signal = image(3)
    expected = np.sort(sliding_window_view(np.pad(signal, 10, MODES[mode]), 21))[:, 10]
    assert_array_equal(ndimage.median_filter(signal, 21, mode=mode), expected)


@pytest.mark.slow
def test_a_cval_that_the_input_cannot_hold():
    array = image(5, 6, dtype="uint8")
    assert_as_scipy("maximum_filter", array, 3, mode="constant", cval=-1)
    assert_as_scipy("minimum_filter", array, 3, mode="constant", cval=np.inf)
    assert_as_scipy("minimum_filter", array, 3, mode="constant", cval=-0.5, output=float)
    assert_as_scipy("uniform_filter", array, 3, mode="constant", cval=-0.5, output=float)
    assert ndimage.uniform_filter(array, 3, mode="constant", cval=-0.5, output="f4").dtype == "f4"


def test_masked_elements_do_not_count():
    array, hidden = image(12, 13, dtype="uint8"), image(12, 13, seed=1) < 60
    hidden[3:8, 3:8] = True
    given = np.ma.array(array, mask=hidden)
    taps = np.ma.array(windows(array, 3), mask=windows(hidden, 3))
    higher = np.take_along_axis(np.sort(taps.filled(255)), taps.count(-1)[..., None] // 2, -1)[..., 0]
    for found, expected in [
        (ndimage.minimum_filter(given, 3), taps.min(-1)),
        (ndimage.uniform_filter(given, 3), np.rint(taps.mean(-1))),
        (ndimage.median_filter(given, 3), higher),
    ]:
        assert_array_equal(found.mask, taps.mask.all(-1))
        assert_array_equal(found.data, np.where(found.mask, 0, expected))
    opened = np.ma.array(windows(taps.min(-1).data, 3), mask=windows(taps.mask.all(-1), 3)).max(-1)
    assert_array_equal(ndimage.white_tophat(given, 3).filled(77), (given - opened).filled(77))
    assert ndimage.maximum(given) == given.max()
    assert_allclose(ndimage.mean(given, np.arange(13), [0, 5, 99]), [*given.mean(0)[[0, 5]], np.nan])


CHAINS = {
    "top-hat": lambda array, **options: ndimage.black_tophat(array, footprint=CORNER, origin=1, **options),
    "wrapped": lambda array, **options: ndimage.grey_opening(
        array, (3, 2), mode=["wrap", "mirror"], **options
    ),
    "binary": lambda array, **options: ndimage.binary_closing(
        array, iterations=2, mask=array < 200, **options
    ),
    "median": lambda array, **options: ndimage.median_filter(array, 3, mode="wrap", **options),
}


@pytest.mark.parametrize("chain", quick_first(1, ["wrapped", "top-hat", "binary", "median"]))
def test_tiles_and_outputs_change_nothing(chain, monkeypatch):
    array = image(150, 140) * (image(150, 140, seed=1) < 70)
    expected = CHAINS[chain](array)
    monkeypatch.setattr(tiles, "TILE_BYTES", 4096)
    output = np.empty(array.shape, ">f4", "F")
    with dispatch.recording() as ran:
        assert CHAINS[chain](array, output=output) is output
    assert len(ran) > 8
    assert_array_equal(output, expected)
    assert_array_equal(CHAINS[chain](array), expected)
    assert CHAINS[chain](array, output=array) is array
    assert_array_equal(array, expected)


@pytest.mark.parametrize(
    "call", [lambda array: ndimage.white_tophat(array, 3), lambda array: ndimage.gaussian_filter(array, 1.5)]
)
def test_no_other_array_is_as_large_as_the_result(call, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", 2**16)
    array = image(1024, 1024, dtype="uint8")
    call(array)
    tracemalloc.start()
    call(array)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert array.nbytes <= peak < 1.5 * array.nbytes


def test_iterations_until_nothing_changes():
    region, seed = image(20, 20) > 90, np.eye(20, dtype=bool)
    assert_as_scipy("binary_dilation", seed, iterations=0, mask=region)
    assert_as_scipy("binary_erosion", region, iterations=10**9)
    with pytest.raises(ValueError, match="never stops changing"):
        ndimage.binary_dilation([1, 0], [1, 0, 1], iterations=-1)


@pytest.mark.parametrize("name", quick_first(1, ["maximum", "sum_labels", "variance", "median"]))
def test_labels_of_any_kind(name):
    array, labels = image(9, 14), image(9, 14, seed=1) // 64
    for kind in labels.astype("u1"), labels.astype(int).T.copy().T, labels - 2, labels.astype(int) * 10**12:
        assert_as_scipy(name, array, kind, np.unique(kind)[[[2, 0], [3, 2]]])
    assert_as_scipy(name, array[::-1].T)
    assert_as_scipy(name, array, labels[0])
    assert_as_scipy(name, array, labels, 2)


@pytest.mark.parametrize("name", ["sum_labels", "minimum"])
def test_runs_of_a_label_of_every_length(name):
    labels = np.repeat(np.arange(70) % 9, np.arange(70))
    assert_as_scipy(name, image(len(labels)) + np.arange(len(labels))[::-1], labels, np.arange(9))


def test_a_sum_of_float32_is_taken_in_float64():
    array = np.float32([2**24, 1, 1, 1])
    assert ndimage.sum_labels(array, [1, 1, 1, 1], [1, 7]).tolist() == [2**24 + 3, 0]


def test_no_axis_and_no_element():
    assert ndimage.grey_opening(np.float64(3), 3) == 3
    assert ndimage.gaussian_filter(np.ones((0, 4)), 1).shape == (0, 4)
    array = image(3, 4)
    assert not np.shares_memory(ndimage.maximum_filter(array, 1), array)


ONES = np.ones((4, 4))


@pytest.mark.parametrize(
    ("name", "arguments", "keywords", "error", "message"),
    [
        ("grey_erosion", [ONES], {"structure": ONES}, NotImplementedError, "structure holds heights"),
        ("median_filter", [np.ones([3] * 4), 3], {}, NotImplementedError, "rank over more than three"),
        ("median_filter", [ONES], {}, RuntimeError, "needs a size or a footprint"),
        ("median_filter", [ONES, 3], {"mode": "edge"}, RuntimeError, "mode is 'edge'"),
        ("median_filter", [ONES, 3], {"origin": 2}, ValueError, "origin is 2"),
        ("median_filter", [ONES, 3], {"axes": 2}, IndexError, "axis 2"),
        ("median_filter", [ONES, (3, 3, 3)], {}, RuntimeError, "size is"),
        ("median_filter", [ONES, "3"], {}, TypeError, "size is '3'"),
        ("median_filter", [ONES * 1j, 3], {}, TypeError, "complex128"),
        ("median_filter", [ONES, 3], {"output": ONES[1:]}, RuntimeError, "output has shape"),
        ("median_filter", [ONES, 3], {"output": np.broadcast_to(0.0, (4, 4))}, ValueError, "read-only"),
        ("median_filter", [[1, 2], 3], {"mode": "constant", "cval": np.nan}, ValueError, "cval is nan"),
        ("median_filter", [ONES, 3], {"output": ONES.data}, TypeError, "NumPy array.*dask.array.store"),
        ("white_tophat", [ONES, np.ones((7, 7))], {}, RuntimeError, r"of shape \(7, 7\), but .*footprint=$"),
        ("uniform_filter", [ONES, np.ones((2, 2))], {}, RuntimeError, r"of shape \(2, 2\), but .*axis$"),
        ("median_filter", [ONES[None]], {"footprint": ONES}, RuntimeError, r"axes=\(1, 2\)"),
        ("binary_opening", [ONES[None], ONES], {}, RuntimeError, r"axes=\(1, 2\)"),
        ("median_filter", [ONES], {"footprint": [[1], [1, 1]]}, ValueError, "rows must be of one length"),
        ("rank_filter", [ONES, 9, 3], {}, RuntimeError, "rank is 9"),
        ("percentile_filter", [ONES, np.nan, 3], {}, RuntimeError, "percentile is nan"),
        ("gaussian_filter", [ONES, -1], {}, ValueError, "sigma is -1"),
        ("gaussian_filter", [ONES, 1e300], {}, ValueError, "no radius"),
        ("gaussian_filter", [np.ma.array(ONES), 1, 1], {}, NotImplementedError, "masked"),
        ("binary_erosion", [ONES], {"mask": ONES[0]}, RuntimeError, "mask has shape"),
        ("mean", [ONES, [1, 2, 3]], {}, ValueError, "labels has shape"),
        ("maximum", [ONES, ONES, 2], {}, ValueError, "no element"),
    ],
)
def test_bad_input(name, arguments, keywords, error, message):
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        getattr(ndimage, name)(*arguments, **keywords)
