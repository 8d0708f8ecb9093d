"""Gives the arrays beside a dask array its shape and chunks, without making one of that size in memory."""

import math
import uuid
from collections.abc import Sequence
from typing import Any

import dask.array
import numpy
from dask.array.core import normalize_chunks, slices_from_chunks

from flashpool._arrays.chunked import is_lazy
from flashpool._arrays.chunked.graphs import in_chunks
from flashpool._arrays.library import has_mask
from flashpool._core.forms import Array


def broadcast(arrays: Sequence[Array], shape: tuple[int, ...]) -> list[Array]:
    """Each axis is cut as in the first dask array that spans it. Masks are kept."""
    arrays = [array[(*[None] * (len(shape) - array.ndim), ...)] for array in arrays]
    lazy = list(filter(is_lazy, arrays))
    wanted = [
        next((each.chunks[axis] for each in lazy if each.shape[axis] == length), "auto" if length else -1)
        for axis, length in enumerate(shape)
    ]
    chunks = normalize_chunks(tuple(wanted), shape, dtype=numpy.dtype(float))
    return [_spread(array, shape, chunks) for array in arrays]


def _spread(array: Array, shape: tuple[int, ...], chunks: tuple[Any, ...]) -> Array:
    if type(array) is numpy.ndarray:  # It may be a broadcast view already.
        array = array[(*[slice(None if stride else 1) for stride in array.strides], ...)]
    own = [sizes if sum(sizes) == length else (1,) for sizes, length in zip(chunks, array.shape, strict=True)]
    # dask copies a NumPy array, so that a later change to it does no harm. A large one cannot afford that.
    is_large = not is_lazy(array) and array.size > math.prod(map(max, chunks))
    array = (_as_views if is_large else in_chunks)(array, tuple(own))
    if array.shape == shape:
        return array
    if not has_mask(array._meta):
        return dask.array.broadcast_to(array, shape, chunks)
    parts = dask.array.ma.getdata(array), dask.array.ma.getmaskarray(array)
    return dask.array.ma.masked_array(*[dask.array.broadcast_to(part, shape, chunks) for part in parts])


def _as_views(array: Array, chunks: Any) -> Array:
    name, places = f"views-{uuid.uuid4().hex}", numpy.ndindex(*map(len, chunks))
    graph = {(name, *at): array[box] for at, box in zip(places, slices_from_chunks(chunks), strict=True)}
    return dask.array.Array(graph, name, chunks, meta=array)
