"""`pool` on dask arrays equals `pool` in memory, for any chunks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.chunks import any_chunks, computed, da, dask, lazily

import flashpool
from flashpool import pool
from flashpool._arrays import threads
from flashpool._arrays.chunked import windows as chunked
from flashpool._arrays.library import ARRAYS

MODES = [None, "constant", "reflect", "symmetric", "replicate", "circular"]


def numbers(*shape):
    return np.random.default_rng(0).normal(size=shape)


def check(array, chunks, *arguments, mask=None, **keywords):
    in_memory = None if mask is None else np.asarray(mask)
    expected = pool(array, *arguments, mask=in_memory, **keywords)
    with lazily():
        lazy = pool(da.from_array(array, chunks), *arguments, mask=mask, **keywords)
    found = computed(lazy)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert_allclose(found, expected, 1e-11, 1e-11, err_msg=f"{chunks} {arguments} {keywords}")
    return lazy


def plain_sums(box, window):
    (kernel,), (stride,), ((before, after),), (dilation,), ceil_mode, _, (mode,) = window[:7]
    numpys = {None: "constant", "replicate": "edge", "circular": "wrap"}.get(mode, mode)
    padded = np.pad(box, (before, after), numpys, **({"constant_values": 0.5} if mode == "constant" else {}))
    extent = (kernel - 1) * dilation + 1
    starts = list(range(0, len(padded) - extent + 1, stride))
    following = len(starts) * stride
    if ceil_mode and (len(padded) - extent) % stride and following < before + len(box):
        starts.append(following)
    return np.array([padded[start : start + extent : dilation].sum() for start in starts])


def pool_without_kernel(window, statistic, box, mask):
    """Each new window would compile one. The call must still be one that `pool` takes."""
    chunked._checked_dtype((*window[:8], None, None, None, False, *statistic), ARRAYS.form(box), mask)
    return plain_sums(box, window)


def test_the_tiles_of_any_windows_over_any_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "_pool_box", pool_without_kernel)
    rng, checked = np.random.default_rng(1), 0
    for _ in range(300):
        size, kernel, stride, dilation = rng.integers(1, [25, 7, 6, 4]).tolist()
        mode, ceil_mode = MODES[rng.integers(6)], bool(rng.integers(2))
        padding = tuple(rng.integers(0, rng.choice([2, kernel * dilation, 40]), 2).tolist())
        signal, window = numbers(size), ((kernel,), (stride,), (padding,), (dilation,), ceil_mode)
        in_chunks = da.from_array(signal, any_chunks((size,), rng))
        try:
            lazy = pool(in_chunks, "sum", *window, padding_mode=mode, fill=0.5 * (mode == "constant"))
        except RuntimeError:  # The window does not fit, or one holds only padding.
            continue
        expected, checked = plain_sums(signal, (*window, None, (mode,))), checked + 1
        assert lazy.shape == expected.shape
        assert_allclose(lazy.compute(scheduler="sync"), expected, atol=1e-12, err_msg=f"{window} {mode}")
    assert checked > 180


@pytest.mark.parametrize("mode", [*MODES, ("circular", None)], ids=str)
def test_padding_modes_refer_to_the_whole_array(mode):
    fill = 2.5 * (mode == "constant")
    check(numbers(2, 12, 12), (1, 2, 5), "mean", (5, 3), 1, "same", padding_mode=mode, fill=fill)


@pytest.mark.parametrize(
    "keywords",
    [
        {"reduce": "max", "kernel_size": (3, 2), "stride": (2, 3), "dilation": (2, 1), "ceil_mode": True},
        {"reduce": "sum", "kernel_size": (None,), "dim": 0},
        {"reduce": "std", "kernel_size": (2, 3), "stride": 1, "dim": (-1, 0), "correction": 1},
        {"reduce": "quantile", "q": 0.3, "kernel_size": (3, 3), "stride": 1},
        {"reduce": "min", "footprint": np.eye(3, dtype=bool), "stride": 1, "padding": "same"},
        {"reduce": "mean", "weights": ([1, 2, 1], None), "stride": 1, "padding": "same"},
        {"reduce": "sum", "kernel_size": (4,), "stride": 1, "padding": "same", "min_count": 3, "empty": -1},
    ],
    ids=lambda keywords: " ".join(keywords),
)
def test_arguments(keywords):
    check(numbers(6, 10, 12), (2, 5, 6), **keywords)


def test_masks():
    image = numbers(2, 12, 12)
    window, chunks = ("mean", (5, 3), 1, "same"), (1, 4, 6)
    check(image, chunks, *window, mask=image > 0, padding_mode="reflect")
    check(image, chunks, *window, mask=da.from_array(image[0] > 0, 5))
    check(image, chunks, *window, mask=image[0, :, :1] > 0, padding_mode="constant")
    check(image, chunks, *window, mask=np.broadcast_to(image[0, 0] > 0, image.shape))
    check(np.ma.masked_less(image, 0), chunks, *window, padding_mode="reflect")


def test_a_filter_keeps_the_chunks_even_if_they_are_smaller_than_its_window():
    assert check(numbers(20, 6), (1, 3), "mean", (9,), 1, "same", dim=0).chunks == ((1,) * 20, (3, 3))


def test_a_window_over_many_chunks_does_not_gather_them_whole(monkeypatch):
    sizes, pool_box = [], chunked._pool_box
    monkeypatch.setattr(chunked, "_pool_box", lambda *each: sizes.append(each[2].nbytes) or pool_box(*each))
    with dask.config.set({"array.chunk-size": 1}):
        check(numbers(40, 100), (1, 100), "sum", (None,), dim=0)
    assert max(sizes) <= 4 * 800


def test_an_axis_longer_than_a_kernel_takes():
    signal = da.arange(2**33 + 8, chunks=((2**28,) * 31 + (2**28 - 4, 4, 8),))
    assert pool(signal, "min", (3,), 1, "same")[-2:].compute().tolist() == [2**33 + 5, 2**33 + 6]


def test_dtypes_and_empty_arrays():
    check(np.arange(12, dtype=">i2"), 5, "mean", (2,))
    check(np.arange(12) * (1 + 2j), 5, "mean", (2,))
    check(np.arange(12), 5, "max", (2,), mask=np.arange(12) % 2 == 0)
    check(np.zeros((0, 6)), 2, "max", (2,))
    check(np.zeros((3, 0)), 2, "max", (3,), 1, "same")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pool(da.ones(4), "average", (2,)), ValueError, "reduce is 'average'"),
        (lambda: pool(da.ones(4), "max", (5,)), RuntimeError, "must fit in the padded input"),
        (lambda: pool(da.ones(4, dtype=complex), "sum", (5,)), RuntimeError, "must fit in the padded input"),
        (lambda: pool(da.ones(4), "max", (2,), mask=da.ones(4)), TypeError, "mask has dtype float64"),
        (lambda: pool(da.ones(4, dtype="M8[s]"), "max", (2,)), TypeError, "dtype datetime64"),
        (lambda: pool(da.ones(4)[da.ones(4) > 0], "max", (2,)), ValueError, "compute_chunk_sizes"),
    ],
)
def test_bad_input_is_refused_at_once(call, error, message):
    with pytest.raises(error, match=f"^pool: .*{message}"):
        call()


@pytest.mark.parametrize("scheduler", ["threads", "sync"])
def test_any_task_has_one_thread(scheduler, monkeypatch):
    monkeypatch.setattr(threads, "_chosen", 4)
    assert dask.delayed(flashpool.get_num_threads)().compute(scheduler=scheduler) == 1
    assert flashpool.get_num_threads() == 4
