"""What the graphs of windows and of segments share."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import dask.array
import numpy
from dask.highlevelgraph import HighLevelGraph
from dask.utils import parse_bytes

from flashpool._arrays.chunked import is_lazy
from flashpool._core.forms import Array

CHUNKS_PER_TASK = 4


def task_bytes(input: Array) -> int:
    """How much of the input one task should hold: dask's size of a chunk, or a few of the input's own."""
    chunk = math.prod(input.chunksize) * input.itemsize
    return max(parse_bytes(dask.config.get("array.chunk-size")), CHUNKS_PER_TASK * chunk, 1)


def edges_of(lengths: Sequence[int]) -> list[int]:
    """Where each of some consecutive pieces starts, and where the last ends."""
    return [0, *itertools.accumulate(lengths)]


def in_chunks(array: Array, chunks: Any) -> Array:
    """A dask array with these chunks, from one of either kind."""
    if not array.size:  # `rechunk` would leave it as it is.
        array = numpy.empty(array.shape, array.dtype)
    if is_lazy(array):
        return array.rechunk(chunks, method="tasks")
    return dask.array.from_array(array, tuple(chunks))


def array_of(
    name: str, graph: dict[Any, Any], chunks: Sequence[Sequence[float]], dtype: Any, sources: Sequence[Any]
) -> Array:
    """The array whose chunks are the graph's tasks of this name. A source of theirs may be None."""
    used = [source for source in sources if source is not None]
    layers = HighLevelGraph.from_collections(name, graph, dependencies=used)
    return dask.array.Array(layers, name, tuple(chunks), meta=numpy.empty((0,) * len(chunks), dtype))
