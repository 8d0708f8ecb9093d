"""`flashpool.moving` where bottleneck's own tests do not look, or where it is more right than bottleneck."""

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from flashpool import moving
from flashpool._engine import dispatch
from flashpool._fronts import tiles


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def test_a_quantile_is_that_of_pandas():
    signal = np.where(noise(200)[::-1] > 1, np.nan, noise(200))
    with dispatch.recording() as ran:
        found = moving.move_quantile(signal, 11, 0.3, 8)
    assert [choice.backend for choice in ran] == ["cpu"]
    assert_allclose(found, pd.Series(signal).rolling(11, min_periods=8).quantile(0.3))


def test_float32_far_from_zero_does_not_drift():
    signal = (1e4 + noise(20_000)).astype(np.float32)
    exact = sliding_window_view(signal.astype(float), 31)
    assert_allclose(moving.move_std(signal, 31)[30:], exact.std(-1), 2e-7)
    assert_allclose(moving.move_mean(signal, 31)[30:], exact.mean(-1), 1e-6)


def test_an_infinity_reaches_only_its_own_windows():
    assert_array_equal(moving.move_mean([1, np.inf, 3, 5, 7], 2, 1), [1, np.inf, np.inf, 4, 6])


def test_integers_give_float64_and_masked_ones_do_not_count(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", 512)
    counts = np.ma.masked_greater((100 * noise(300, 4)).astype(np.int16), 90)
    rolling = pd.DataFrame(counts.astype(float).filled(np.nan)).rolling(5, min_periods=4)
    for found, expected in (
        (moving.move_max(counts, 5, 4, 0), rolling.max()),
        (moving.move_sum(counts, 5, 4, 0), rolling.sum()),
    ):
        assert type(found) is np.ndarray and found.dtype == float
        assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("move_mean", [0], ValueError, "window is 0"),
        ("move_mean", [4], ValueError, "window is 4"),
        ("move_mean", [2.0], TypeError, "window is 2.0"),
        ("move_mean", [2, 3], ValueError, "min_count is 3"),
        ("move_mean", [2, 1, 1], ValueError, "axis is 1"),
        ("move_std", [2, 1, 0, -1], ValueError, "ddof is -1"),
        ("move_quantile", [2, 90], ValueError, "q is 90"),
    ],
)
def test_bad_input(name, arguments, error, message):
    with pytest.raises(error, match=f"^{name}: {message}"):
        getattr(moving, name)([1.0, 2.0, 3.0], *arguments)


@pytest.mark.parametrize("reduce", ["mean", "max", "median"])
def test_a_long_window_in_which_every_element_must_count(reduce):
    rows = noise(20, 900)
    rows[3, 500] = np.nan
    expected = getattr(pd.DataFrame(rows.T).rolling(200), reduce)().T
    assert_allclose(getattr(moving, f"move_{reduce}")(rows, 200), expected, atol=1e-14)
