"""`flashpool.xarray` against xarray's own, on NumPy and dask data."""

import doctest
import warnings

import numpy as np
import pytest
from support.chunks import dask, lazily

xr = pytest.importorskip("xarray")

import flashpool.xarray  # noqa: E402
from flashpool._engine import dispatch  # noqa: E402

STATISTICS = ["sum", "mean", "var", "std", "min", "max", "median", "count"]


@pytest.fixture(autouse=True)
def plain_xarray():
    with xr.set_options(use_bottleneck=False, use_numbagg=False), dask.config.set(scheduler="sync"):
        yield


def field(dtype="float64"):
    rng = np.random.default_rng(0)
    data = rng.integers(0, 50, (11, 4, 6)).astype(dtype)
    if data.dtype.kind == "f":
        data[rng.random(data.shape) < 0.2] = data[:4, 0] = np.nan
    coords = {
        "time": np.datetime64("2001-01-01", "ns") + np.arange(11) * np.timedelta64(1, "D"),
        "lat": ("lat", np.linspace(-30, 30, 4), {"units": "degrees_north"}),
        "lon": np.arange(6),
        "area": (("lat", "lon"), rng.random((4, 6)), {"units": "km2"}),
        "height": ((), 2.0, {"units": "m"}),
    }
    return xr.DataArray(data, coords, ("time", "lat", "lon"), "rain", {"units": "mm"})


def dataset():
    rain = field()
    variables = {"rain": rain, "zonal": rain.variable[..., 0], "depth": ("z", [1, 2], {"units": "m"})}
    return xr.Dataset(variables, attrs={"title": "weather"})


def assert_same(found, expected):
    """Identical, but for the rounding of the values."""
    xr.testing.assert_allclose(found, expected, rtol=1e-5)
    if isinstance(found, xr.Dataset):
        assert found.dtypes == expected.dtypes
        xr.testing.assert_identical(found.copy(data=dict(expected.data_vars)), expected)
    else:
        assert found.dtype == expected.dtype
        xr.testing.assert_identical(found.copy(data=expected.values), expected)


def check(labelled, kind, windows, statistic, chunked=True, **options):
    with warnings.catch_warnings(action="ignore"):
        expected = getattr(getattr(labelled, kind)(**windows), statistic)(**options)
    with dispatch.recording() as ran:
        assert_same(getattr(getattr(labelled.flashpool, kind)(**windows), statistic)(**options), expected)
    assert {choice.backend for choice in ran} == {"cpu"}
    if chunked:
        with lazily():
            in_chunks = labelled.chunk(time=4).assign_coords(labelled.coords)
            lazy = getattr(getattr(in_chunks.flashpool, kind)(**windows), statistic)(**options)
        assert lazy.chunks
        assert_same(lazy.compute(), expected)


@pytest.mark.parametrize("statistic", STATISTICS)
def test_each_statistic(statistic):
    check(field(), "rolling", {"time": 4, "center": True, "min_periods": 2}, statistic)
    check(field(), "coarsen", {"lat": 2, "lon": 3}, statistic)


@pytest.mark.parametrize(
    "windows",
    [
        {"time": 4},
        {"time": 15, "min_periods": 9},
        {"time": 4, "min_periods": 5},
        {"time": 1, "center": None},
        {"dim": {"lon": 3, "time": 4}, "center": {"lon": True}, "min_periods": 6},
    ],
    ids=str,
)
def test_rolling(windows):
    check(field(), "rolling", windows, "mean")


@pytest.mark.parametrize("side", ["left", "right", {"time": "right", "lon": "left"}], ids=str)
@pytest.mark.parametrize("boundary", ["trim", "pad", {"time": "pad", "lon": "trim"}], ids=str)
def test_coarsen(boundary, side):
    check(field(), "coarsen", {"time": 4, "lon": 4, "boundary": boundary, "side": side}, "mean")


@pytest.mark.parametrize("coord_func", ["max", np.min, {"lat": "min", "area": "sum"}])
def test_coord_func(coord_func):
    copy = coord_func.copy() if isinstance(coord_func, dict) else coord_func
    expected = field().coarsen(lat=2, lon=3, coord_func=copy).mean()
    assert_same(field().flashpool.coarsen(lat=2, lon=3, coord_func=coord_func).mean(), expected)


@pytest.mark.parametrize("keep_attrs", [None, False])
@pytest.mark.parametrize("labelled", [field, dataset])
def test_attributes_and_datasets(labelled, keep_attrs):
    check(labelled(), "rolling", {"time": 4, "lon": 3, "min_periods": 2}, "mean", keep_attrs=keep_attrs)
    check(labelled(), "coarsen", {"lat": 2, "lon": 3}, "mean", keep_attrs=keep_attrs)
    with xr.set_options(keep_attrs=False):
        assert not labelled().flashpool.coarsen(lat=2, lon=3).mean().attrs


@pytest.mark.parametrize(
    ("statistic", "options"), [("mean", {"skipna": False}), ("std", {"skipna": False}), ("var", {"ddof": 1})]
)
def test_options_of_rolling(statistic, options):
    check(field(), "rolling", {"time": 4, "center": True, "min_periods": 2}, statistic, **options)


@pytest.mark.parametrize(
    ("statistic", "options"), [("mean", {"skipna": False}), ("var", {"ddof": 1}), ("sum", {"min_count": 3})]
)
def test_options_of_coarsen(statistic, options):
    """xarray's own takes them only on a Variable."""
    with warnings.catch_warnings(action="ignore"):
        expected = field().variable.coarsen({"lon": 4}, statistic, "pad", **options)
    found = getattr(field().flashpool.coarsen(lon=4, boundary="pad"), statistic)(**options)
    xr.testing.assert_allclose(found.variable, expected)


def test_a_coordinate_that_is_coarsened_by_itself():
    check(field().lat, "coarsen", {"lat": 2}, "max", chunked=False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint8", "int32", "float32"])
@pytest.mark.parametrize("statistic", ["sum", "mean", "std", "max", "median", "count"])
def test_dtypes(statistic, dtype):
    check(field(dtype), "rolling", {"time": 4}, statistic, chunked=False)
    check(field(dtype), "coarsen", {"lon": 3}, statistic, chunked=False)
    check(field(dtype), "coarsen", {"lon": 4, "boundary": "pad"}, statistic, chunked=False)


def test_quantile_and_mode():
    rain = field()
    blocks = rain.coarsen(lat=2, lon=3).construct(lat=("y", "row"), lon=("x", "column"))
    with warnings.catch_warnings(action="ignore"):
        expected = blocks.quantile(0.3, ["row", "column"], method="higher")
    found = rain.flashpool.coarsen(lat=2, lon=3).quantile(0.3, method="higher")
    np.testing.assert_array_equal(found, expected)
    cover = xr.DataArray(np.uint8([4, 2, 4, 9, 7, 8]), dims="x")
    coarse = cover.flashpool.coarsen(x=3).mode()
    assert coarse.values.tolist() == [4, 7] and coarse.dtype == np.uint8


def test_count_takes_any_dtype_and_leaves_other_variables_alone():
    dates = np.array(["2001", "NaT", "2003"], "datetime64[ns]")
    counts = xr.Dataset({"seen": ("x", dates), "flag": 0}).flashpool.rolling(x=2, min_periods=1).count()
    assert counts.seen.values.tolist() == [1, 1, 1] and counts.flag == 0


def test_nothing_to_pool():
    assert field().isel(time=slice(0)).flashpool.rolling(time=3).mean().shape == (0, 4, 6)
    assert field().chunk().flashpool.coarsen(lon=7, boundary="trim").max().compute().shape == (11, 4, 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ours: ours.rolling(tiem=3), KeyError, "tiem.* is not among the dims"),
        (lambda ours: ours.coarsen(tiem=3), ValueError, "tiem.* is not among the dims"),
        (lambda ours: ours.rolling(), ValueError, "needs a window"),
        (lambda ours: ours.rolling({"lat": 2}, time=3), ValueError, "either as a mapping or as keywords"),
        (lambda ours: ours.rolling(time=0), ValueError, "window along 'time' is 0"),
        (lambda ours: ours.rolling(time="3D"), TypeError, "integers only"),
        (lambda ours: ours.rolling(time=3, min_periods=0), ValueError, "min_periods is 0"),
        (lambda ours: ours.coarsen(time=3), ValueError, "blocks of 3 do not divide"),
        (lambda ours: ours.coarsen(lon=3, side="up"), ValueError, "side is 'up'"),
        (lambda _: field().time.flashpool.rolling(time=2).max(), TypeError, "time has dtype datetime64"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(field().flashpool)


def test_the_example_in_the_help():
    outcome = doctest.testmod(flashpool.xarray)
    assert outcome.attempted and not outcome.failed
