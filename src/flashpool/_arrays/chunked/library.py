"""dask's arrays as a library. The arrays beside a call's input, such as a mask, may be NumPy's."""

import math
from types import SimpleNamespace

import numpy

from flashpool._arrays.chunked import is_lazy, segments, windows
from flashpool._arrays.chunked.graphs import in_chunks
from flashpool._arrays.library import ARRAYS, ArrayLibrary
from flashpool._core.forms import Array, Form


class ChunkedLibrary(ArrayLibrary):
    lazy = SimpleNamespace(pool=windows.pool, segment_pool=segments.segment_pool)

    def accept(self, function: str, name: str, value: Array) -> Array:
        if not is_lazy(value):
            return ARRAYS.accept(function, name, value)
        if any(map(math.isnan, value.shape)):
            raise ValueError(
                f"{function}: {name} has shape {value.shape}, but the sizes of its chunks must be known. "
                "Call its compute_chunk_sizes() first"
            )
        if any(0 in sizes for sizes in value.chunks):  # dask's indexing and broadcasting trip over these.
            value = in_chunks(value, tuple([tuple(filter(None, sizes)) or (0,) for sizes in value.chunks]))
        return value.astype(ARRAYS.accept(function, name, numpy.empty(0, value.dtype)).dtype)

    def form(self, array: Array) -> Form:
        if not is_lazy(array):
            return ARRAYS.form(array)
        return ARRAYS.form(numpy.empty(0, array.dtype))._replace(shape=array.shape, strides=())

    def can_look_at(self, array: Array) -> bool:
        return not is_lazy(array)


CHUNKED = ChunkedLibrary()
