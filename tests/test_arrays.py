"""`pool` and `segment_pool` on NumPy arrays, against NumPy. Nothing here imports torch.

`scripts/check_install.py` also runs this file where torch is not installed.
"""

import pickle
import threading
import warnings

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from flashpool import pool, segment_pool
from flashpool._engine import dispatch

DEFINITIONS = {
    "max": np.max,
    "min": np.min,
    "sum": np.sum,
    "mean": np.mean,
    "var": np.var,
    "std": np.std,
    "prod": np.prod,
    "logsumexp": lambda elements, axis: np.log(np.exp(elements).sum(axis)),
    "median": lambda elements, axis: np.quantile(elements, 0.5, axis, method="lower"),
}
SEGMENT_REDUCTIONS = [name for name in DEFINITIONS if name != "median"]


def numbers(*shape):
    return np.random.default_rng(0).normal(size=shape)


def over_windows(definition, array, kernel, stride):
    windows = sliding_window_view(array, kernel, (-2, -1))[..., ::stride, ::stride, :, :]
    return definition(windows, axis=(-2, -1))


@pytest.mark.parametrize("reduce", DEFINITIONS)
def test_pool_runs_our_kernels_and_returns_an_array(reduce):
    image = numbers(2, 50, 61).astype(np.float32)
    with dispatch.recording() as ran:
        found = pool(image, reduce, (3, 2), 1)
    assert [choice.backend for choice in ran] == ["cpu"]
    assert type(found) is np.ndarray and found.dtype == np.float32
    assert found.flags.writeable and found.flags.c_contiguous
    assert_allclose(found, over_windows(DEFINITIONS[reduce], image.astype(float), (3, 2), 1), 1e-5, 1e-5)


@pytest.mark.parametrize("reduce", SEGMENT_REDUCTIONS)
def test_segment_pool_runs_our_kernels_and_returns_an_array(reduce):
    rows, index, gather = numbers(30, 9), np.arange(200) * 7 % 11, np.arange(200, dtype=np.int32) % 30
    with dispatch.recording() as ran:
        found = segment_pool(rows, index, reduce, gather=gather)
    assert [choice.backend for choice in ran] == ["cpu"] and type(found) is np.ndarray
    assert_allclose(found, [DEFINITIONS[reduce](rows[gather[index == each]], axis=0) for each in range(11)])


def unaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def field_of_records(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


FORMS = {
    "Fortran order": np.asfortranarray,
    "flipped": lambda array: array[::-1, ::-1].copy()[::-1, ::-1],
    "with gaps": lambda array: array.repeat(2, -1)[..., ::2],
    "cropped": lambda array: np.pad(array, 1)[(slice(1, -1),) * array.ndim],
    "channels last": lambda array: np.moveaxis(np.moveaxis(array, 0, -1).copy(), -1, 0),
    "other byte order": lambda array: array.astype(array.dtype.newbyteorder()),
    "read-only": lambda array: np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape),
    "unaligned": unaligned,
    "a field of records": field_of_records,
    "masked with nothing": np.ma.array,
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_array_gives_the_same_result(form):
    image = numbers(4, 40, 41)
    held, mask, index = FORMS[form](image), FORMS[form](image > -1), FORMS[form](np.array([[2, 0, 2, 1]]))[0]
    assert_array_equal(pool(held, "max", (2, 2)), over_windows(np.max, image, (2, 2), 2))
    assert_array_equal(pool(held, "max", (2, 2), mask=mask), pool(image, "max", (2, 2), mask=image > -1))
    assert_array_equal(segment_pool(held, index, "sum"), [image[1], image[3], image[0] + image[2]])
    assert_array_equal(held, image)


def test_a_mapped_file_and_a_broadcast_array_are_read(tmp_path):
    np.save(tmp_path / "signal.npy", np.arange(6000.0))
    mapped = np.load(tmp_path / "signal.npy", mmap_mode="r")
    assert pool(mapped, "max", (3000,)).tolist() == [2999, 5999]
    assert pool(np.broadcast_to(mapped, (2, 6000)), "max", (3000,)).tolist() == [[2999, 5999]] * 2


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "int64", "float16"])
def test_dtypes(dtype):
    signal, index = np.array([1, 0, 1, 1]).astype(dtype), np.array([0, 0, 1, 1])
    wide = {"max": dtype, "sum": "int64", "mean": "float64"}
    for reduce, expected in {"max": [1, 1], "sum": [1, 2], "mean": [0.5, 1]}.items():
        for found in pool(signal, reduce, (2,)), segment_pool(signal, index, reduce):
            assert found.tolist() == expected and found.dtype == (dtype if "float" in dtype else wide[reduce])


def test_complex_numbers():
    signal = np.array([1j, 3, complex(0, np.nan), 2j], np.complex64)
    for found in (
        pool(signal, "mean", (2,), skip_nan=True),
        segment_pool(signal, np.arange(4) // 2, skip_nan=True),
    ):
        assert found.tolist() == [1.5 + 0.5j, 2j] and found.dtype == np.complex64


@pytest.mark.parametrize("reduce", ["mean", "median"])
@pytest.mark.parametrize(
    ("mode", "numpys"), [("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
)
def test_padding_modes(reduce, mode, numpys):
    image = numbers(70, 71)
    expected = over_windows(DEFINITIONS[reduce], np.pad(image, 1, numpys), (3, 3), 1)
    assert_allclose(pool(image, reduce, (3, 3), 1, "same", padding_mode=mode), expected, atol=1e-12)


def test_masked_elements_do_not_count():
    signal = np.ma.masked_equal([1.0, 9, 3, 5, 9, 9], 9)
    assert_array_equal(pool(signal, "mean", (2,)), [1, 4, np.nan])
    assert_array_equal(pool(signal, "mean", (2,), mask=np.arange(6) != 2), [1, 5, np.nan])
    assert segment_pool(signal, np.zeros(6, int)).tolist() == [3]
    with pytest.raises(TypeError, match="segment_pool: weights has masked elements"):
        segment_pool(np.ones(6), np.zeros(6, int), weights=signal)


def test_a_mean_that_overflows_on_the_way_gives_no_warning():
    with warnings.catch_warnings(action="error"), np.errstate(all="raise"):
        assert_allclose(pool(np.full((8, 8), 1e37, np.float32), "mean", (8, 8)), 1e37, 1e-6)


def test_empty_arrays():
    assert pool(np.zeros((0, 6)), "max", (2,)).shape == (0, 3)
    assert segment_pool(np.zeros((0, 2)), np.zeros(0, int), size=2, empty=-1).tolist() == [[-1, -1]] * 2


def test_indices_offsets_and_weights():
    rows, offsets = np.array([3.0, 5, 4, 1]), np.array([0, 3, 3, 4])
    values, winners = segment_pool(rows, None, "max", offsets=offsets, return_indices=True)
    assert (values.tolist(), winners.tolist()) == ([5, 0, 1], [1, 4, 3])
    assert segment_pool(rows, None, "sum", offsets=offsets, weights=rows).tolist() == [50, 0, 1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pool({1.0, 2.0}, "max", (2,)), TypeError, "must be a tensor or an array"),
        (lambda: pool(np.array(["a", "b"]), "max", (2,)), TypeError, "dtype <U1, which cannot be pooled"),
        (lambda: pool(np.array([None, 1]), "max", (2,)), TypeError, "dtype object"),
        (lambda: pool(np.ones(4), "max", (2,), mask=np.ones(4)), TypeError, "mask has dtype float64"),
        (lambda: pool(np.ones(4), "max", (2,), mask=np.ones(3, bool)), RuntimeError, "must broadcast"),
        (lambda: pool(np.array(1.0), "max", (1,)), ValueError, "fewer axes"),
        (lambda: pool(np.ones([2] * 5), "mean", (1, 2, 2, 1)), ValueError, "name them in dim="),
        (lambda: pool(np.ones((8, 8, 3)), "mean", (4, 4)), RuntimeError, "name them in dim="),
        (lambda: pool(np.ma.masked_all(2, "u2"), "max", (2,)), ValueError, "no NaN.*such as empty=0"),
        (lambda: segment_pool([1.0], "mean", [0]), TypeError, "index comes before the reduction"),
        (lambda: segment_pool(np.ones(2), np.array([0, 5]), size=3), IndexError, r"index\[1\] is 5"),
        (lambda: segment_pool(np.ones(2), np.array([0, -1])), IndexError, r"index\[1\] is -1"),
        (lambda: segment_pool(np.ones(2), np.array([0, 2**50])), RuntimeError, r"one more than index\[1\]"),
        (lambda: segment_pool(np.ones(2), np.zeros(2)), RuntimeError, "index has dtype float64"),
        (lambda: segment_pool(np.ones(2), np.zeros(3, int)), RuntimeError, "index has 3 entries"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=f"^(segment_)?pool: .*{message}"):
        call()


def test_threads_share_a_plan():
    image, results = numbers(200, 200), []
    threads = [
        threading.Thread(target=lambda: results.append(pool(image, "max", (9, 9), 1))) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_array_equal(results, [over_windows(np.max, image, (9, 9), 1)] * 4)


def test_the_functions_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps((pool, segment_pool))) == (pool, segment_pool)


def test_any_byte_but_zero_is_true():
    """Pillow stores True as 255."""
    flags = np.tile(np.array([255, 0, 2, 1], np.uint8), 2000).view(bool)
    assert pool(flags, "sum", (4,)).tolist() == [3] * 2000
    assert pool(flags, "mean", (4,), mask=flags).tolist() == [1] * 2000
    assert segment_pool(flags, np.arange(8000) % 2, "sum").tolist() == [4000, 2000]


def test_arguments_may_be_numpys_own():
    image = numbers(8, 8)
    found = pool(image, "max", np.array([3, 3]), np.array([2, 1]), np.int8(1), skip_nan=np.True_)
    assert_array_equal(found, pool(image, "max", (3, 3), (2, 1), 1))
    assert pool(image, "max", np.array([8])).shape == (8, 1)


@pytest.mark.parametrize(
    ("dtype", "weights", "result"),
    [
        ("float32", [0.5, 100], "float64"),
        ("int8", [0.5, 100], "float64"),
        ("int8", np.uint8([1, 200]), "int64"),
    ],
)
def test_weights_of_another_dtype_are_promoted(dtype, weights, result):
    total = segment_pool(np.array([3, 100], dtype), [0, 0], "sum", weights=weights)
    assert total.tolist() == [3 * float(weights[0]) + 100 * float(weights[1])] and total.dtype == result
