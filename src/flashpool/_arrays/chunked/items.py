"""The items of a `segment_pool` on a dask array, with `offsets` and `gather` worked into them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import dask.array
import numpy

from flashpool._arrays.chunked import is_lazy
from flashpool._arrays.chunked.graphs import edges_of, in_chunks
from flashpool._arrays.library import ARRAYS, has_mask
from flashpool._core.forms import Array
from flashpool._core.segments.operations import index_error
from flashpool._core.segments.problem import SegmentProblem
from flashpool._core.segments.reading import FUNCTION

_NUMBERS = numpy.empty(0, numpy.int64)


class Items(NamedTuple):
    """dask arrays with the same chunks, or a chunk of each. The first axis counts the items."""

    rows: Array
    weights: Array | None
    index: Array
    mask: Array | None


def items_of(
    problem: SegmentProblem, rows: Array, weights: Any, index: Any, offsets: Any, gather: Any, mask: Any
) -> Items:
    """All but `rows` may be NumPy's arrays, or None. Each entry of a guide is checked once it can be read."""
    if gather is not None:
        rows = _gathered(rows, _checked(problem, "gather", gather, mask))
    chunks = rows.chunks[:1]
    index = (
        _checked(problem, "index", index, mask) if offsets is None else _index_of(problem, offsets, chunks)
    )
    return Items(
        rows,
        None if weights is None else in_chunks(weights, rows.chunks[: weights.ndim]),
        in_chunks(index, chunks),
        None if mask is None else in_chunks(mask, chunks),
    )


def _checked(problem: SegmentProblem, name: str, entries: Array, mask: Array | None) -> Array:
    """With 0 for an item that does not count."""
    if not is_lazy(entries) and not is_lazy(mask):
        return _checked_chunk(problem, name, entries, mask, 0)
    chunks = entries.chunks if is_lazy(entries) else mask.chunks  # type: ignore[union-attr]
    firsts = dask.array.from_array(numpy.array(edges_of(chunks[0])[:-1]), 1)
    entries, mask = (each if each is None else in_chunks(each, chunks) for each in (entries, mask))
    check = partial(_checked_chunk, problem, name)
    return dask.array.map_blocks(check, entries, mask, firsts, chunks=chunks, meta=_NUMBERS)


def _checked_chunk(problem: SegmentProblem, name: str, entries: Array, mask: Any, first: Any) -> Array:
    entries = ARRAYS.accept(FUNCTION, name, entries)
    if mask is not None:
        mask = ARRAYS.accept(FUNCTION, "mask", mask)
    only = problem._replace(**{"gather_dtype" if name == "index" else "index_dtype": None})  # type: ignore[arg-type]
    if error := index_error(FUNCTION, only, entries, None, entries, mask, start=numpy.asarray(first).item()):
        raise error
    return (entries if mask is None else entries * mask).astype(numpy.int64, copy=False)


def _gathered(rows: Array, gather: Array) -> Array:
    if not len(rows):  # No item counts, but each still needs a row.
        rows = dask.array.zeros((1, *rows.shape[1:]), dtype=rows.dtype, chunks=((1,), *rows.chunks[1:]))
    if not has_mask(rows._meta):
        return rows[gather]
    parts: list[Callable[[Array], Array]] = [dask.array.ma.getdata, dask.array.ma.getmaskarray]
    return dask.array.ma.masked_array(*[part(rows)[gather] for part in parts])


def _index_of(problem: SegmentProblem, offsets: Array, chunks: tuple[Any, ...]) -> Array:
    if is_lazy(offsets):
        offsets = offsets.rechunk(-1).map_blocks(partial(_checked_offsets, problem), meta=_NUMBERS)
    else:
        offsets = dask.array.from_array(_checked_offsets(problem, offsets), -1)
    places = dask.array.arange(problem.items, chunks=chunks)
    return dask.array.blockwise(_segments_at, "i", places, "i", offsets, "j", concatenate=True, meta=_NUMBERS)


def _checked_offsets(problem: SegmentProblem, offsets: Array) -> Array:
    offsets = ARRAYS.accept(FUNCTION, "offsets", offsets)
    if error := index_error(FUNCTION, problem._replace(gather_dtype=None), None, offsets, None):
        raise error
    return offsets.astype(numpy.int64)


def _segments_at(places: Array, offsets: Array) -> Array:
    return numpy.searchsorted(offsets, places, "right") - 1
