"""Shares the segments among tasks. Each chunk of the result is a range of them."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy

from flashpool._arrays.chunked import is_lazy
from flashpool._arrays.chunked.graphs import CHUNKS_PER_TASK, edges_of, task_bytes
from flashpool._arrays.chunked.states import Grouped
from flashpool._core.forms import Array
from flashpool._core.geometry import ceil_divide
from flashpool._core.reductions import Reduction
from flashpool._core.segments.reading import FUNCTION

MOST_GATHERED = 4
"""In tasks' worth of bytes, for a reduction that needs all of a segment's items in one task."""


class Census(NamedTuple):
    """What guides that are NumPy's arrays tell before any chunk is read."""

    counts: Array  # of each segment's items, or more
    met: list[Array]  # for each chunk, the segments that it may have items of


class Ranges(NamedTuple):
    edges: list[Any]  # the last is None if the number of segments is unknown
    chunks: Sequence[Sequence[int]]  # for each range, those that may have some of its items
    check: Callable[[Any], None] | None  # if only a task can tell whether each range has room for its items


def census_of(chunks: Sequence[int], size: int | None, index: Any, offsets: Any, mask: Any) -> Census | None:
    if size is None or is_lazy(index) or is_lazy(offsets) or (offsets is None and is_lazy(mask)):
        return None
    spans = list(itertools.pairwise(edges_of(chunks)))
    if offsets is not None:
        bounds = offsets.astype(numpy.int64)
        firsts = bounds.searchsorted([first for first, _ in spans], "right") - 1
        ends = bounds.searchsorted([end for _, end in spans])
        return Census(numpy.diff(bounds), [*map(numpy.arange, firsts, ends)])
    census = Census(numpy.zeros(size, numpy.int64), [])
    for part in itertools.starmap(slice, spans):
        grouped = Grouped((index[part] if mask is None else index[part][mask[part]]).astype(numpy.int64))
        census.counts[grouped.segments] += grouped.sizes
        census.met.append(grouped.segments)
    return census


def shared(
    function: str, rows: Array, size: int | None, census: Census | None, reduction: Reduction
) -> tuple[Array, Ranges]:
    """The rows in the chunks that the tasks should take, and the ranges."""
    room, check = task_bytes(rows), None
    if not reduction.is_associative:
        largest = ceil_divide(len(rows), size or 1) if census is None else int(census.counts.max(initial=0))
        rows = _narrowed(rows, largest, room)
        bound = len(rows) if census is None else largest
        check = partial(_check_room, function, reduction.name, _row_bytes(rows), room, bound)
        if census is not None:
            check(largest)
    fitting = max(room // _row_bytes(rows), 1)
    if size is None:
        edges: list[Any] = [0, None]
    elif reduction.is_associative:  # A state has a row for each segment, and a task merges several.
        edges = _even_edges(size, ceil_divide(size * CHUNKS_PER_TASK, fitting))
    elif census is None:
        edges = _even_edges(size, ceil_divide(len(rows), fitting))
    else:
        last_items = (census.counts.cumsum() - 1).clip(0)
        edges = [0, *(numpy.flatnonzero(numpy.diff(last_items // fitting)) + 1).tolist(), size]
    if census is None:
        return rows, Ranges(edges, [range(rows.numblocks[0])] * (len(edges) - 1), check)
    return rows, Ranges(edges, _feeding(edges, census), None)


def _row_bytes(rows: Array) -> int:
    """Of one item in one chunk."""
    return max(int(math.prod(rows.chunksize[1:]) * rows.itemsize), 1)


def _narrowed(rows: Array, most_items: int, room: int) -> Array:
    """With rows cut so narrow, if they can be, that so many of them fit in this room."""
    widths = list(rows.chunksize[1:])
    for axis in range(len(widths)):
        pieces = ceil_divide(most_items * rows.itemsize * math.prod(widths), room)
        widths[axis] = ceil_divide(widths[axis], max(pieces, 1))
    cut = {axis: width for axis, width in enumerate(widths, 1) if width < rows.chunksize[axis]}
    return rows.rechunk(cut, method="tasks")


def _check_room(function: str, reduce: str, item_bytes: int, room: int, bound: int, counts: Any) -> None:
    """`counts` are the items of each task that are known so far. No task will have more than `bound`."""
    most = int(numpy.max(counts, initial=0))
    if most * item_bytes <= MOST_GATHERED * room:
        return
    items = f"{most:,}" if most == bound else f"{most:,} to {bound:,}"
    spread = ". An index that is a NumPy array, or a size, may spread the items better"
    raise ValueError(
        f"{function}: a {reduce} cannot be merged from parts, so one task would gather {items} items, "
        f"or up to {bound * item_bytes:,} bytes. If a worker can hold that, rechunk the input to chunks of "
        f"{ceil_divide(bound * item_bytes, MOST_GATHERED * CHUNKS_PER_TASK):,} bytes or more, or raise "
        f"dask's array.chunk-size{spread if function == FUNCTION else ''}"
    )


def _even_edges(size: int, count: int) -> list[int]:
    """Of so many ranges, or of as many as there can be."""
    count = max(min(count, size), 1)
    return [size * each // count for each in range(count + 1)]


def _feeding(edges: Sequence[int], census: Census) -> list[list[int]]:
    found: list[list[int]] = [[] for _ in edges[1:]]
    for chunk, segments in enumerate(census.met):
        for number in numpy.unique(numpy.searchsorted(edges, segments, "right") - 1):
            found[number].append(chunk)
    return found
