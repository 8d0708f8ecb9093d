"""Arrays as people hold them give the result of a clean array, at every entry, and are never written."""

import tempfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from support.isolation import run_python

from flashpool import moving, ndimage, pool, segment_pool

IMAGE = np.random.default_rng(0).integers(0, 1000, (150, 131)).astype(float)
LABELS = np.random.default_rng(1).integers(0, 5, IMAGE.shape)


def read_only(array):
    array.flags.writeable = False
    return array


def mapped(array):
    with tempfile.TemporaryFile() as file:
        array.tofile(file)
        return np.memmap(file, array.dtype, "r", shape=array.shape)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def field(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def table(array):
    return pd.DataFrame(array) if array.ndim == 2 else pd.Series(array, np.arange(len(array))[::-1])


FORMS = {
    "flipped": lambda array: np.flip(np.flip(array).copy()),
    "north up": lambda array: array[::-1].copy()[::-1],
    "every other": lambda array: array.repeat(2, -1)[..., ::2],
    "Fortran": np.asfortranarray,
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder()),
    "read-only": read_only,
    "mapped": mapped,
    "unaligned": unaligned,
    "a record's field": field,
    "nothing masked": lambda array: np.ma.array(array, mask=np.zeros(array.shape, bool)),
    "no mask": np.ma.array,
    "list": np.ndarray.tolist,
    "tuple of rows": tuple,
    "memoryview": memoryview,
    "pandas": table,
}
CALLS = {
    "pool": lambda held: pool(held(IMAGE), "max", (3, 3), 1, "same", padding_mode="circular"),
    "segment_pool": lambda held: segment_pool(held(IMAGE), held(LABELS[:, 0]), "sum"),
    "median_filter": lambda held: ndimage.median_filter(held(IMAGE), held(np.array([3, 3])), mode="WRAP"),
    "binary_dilation": lambda held: ndimage.binary_dilation(
        held(IMAGE // 900), held(LABELS[:3, :3]), 2, held(LABELS)
    ),
    "maximum": lambda held: ndimage.maximum(held(IMAGE), held(LABELS), held(np.array([3, 1]))),
    "move_sum": lambda held: moving.move_sum(held(IMAGE[0]), 5),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("form", FORMS)
def test_the_result_is_that_of_a_clean_array(form, call):
    given = []

    def held(array):
        given.append((FORMS[form](array.copy()), array))
        return given[-1][0]

    found, expected = CALLS[call](held), CALLS[call](np.copy)
    assert isinstance(found, np.ndarray) and found.dtype == expected.dtype and not np.ma.is_masked(found)
    assert_array_equal(found, expected)
    for after, before in given:
        assert_array_equal(np.asarray(after), before)


def test_masks_are_not_lost_in_a_list_or_behind_another_class():
    rows = [np.ma.masked_equal([1.0, -9999.0, 3.0, 5.0], -9999), np.ma.array([2.0, 4.0, 6.0, 8.0])]

    class Variable:
        def __array__(self, dtype=None, copy=None):
            return np.ma.stack(rows)

    for held in rows, [list(row) for row in rows], Variable():
        assert pool(held, "mean", (2,)).tolist() == [[1, 4], [3, 7]]


def test_what_pandas_lacks_is_nan():
    assert moving.move_sum(pd.Series([1, None, 3, 4], dtype="Int64"), 2, 1).tolist() == [1, 1, 3, 7]


@pytest.mark.parametrize("dtype", ["datetime64[D]", "timedelta64[s]", "<U1", "object", "longdouble", "f4,f4"])
def test_what_is_not_a_number_is_refused_by_its_dtype(dtype):
    array = np.zeros(4, dtype)
    for call in [
        lambda: pool(array, "max", (2,)),
        lambda: pool(np.ma.array(array, mask=True), "max", (2,)),
        lambda: segment_pool(array, [0, 0, 1, 1]),
        lambda: ndimage.uniform_filter(array),
        lambda: ndimage.mean([1, 2, 3, 4], array),
        lambda: moving.move_max(array, 2),
    ]:
        with pytest.raises(TypeError, match="has dtype") as caught:
            call()
        assert str(array.dtype) in str(caught.value)


def test_ragged_lists_are_refused():
    with pytest.raises(ValueError, match=r"^pool: input is .* no array"):
        pool([[1, 2], [3]], "max", (2,))


@pytest.mark.slow
def test_the_fronts_load_no_peer_and_no_torch():
    script = """
import sys
from flashpool import moving, ndimage
ndimage.gaussian_filter([1, 2, 3], 1), ndimage.mean([1, 2], [1, 1], [1]), moving.move_std([1, 2, 3], 2)
print({"torch", "scipy", "bottleneck", "dask", "pandas", "xarray"} & sys.modules.keys())
"""
    assert run_python("-c", script).strip() == "set()"
