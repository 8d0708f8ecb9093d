"""Tasks that put any box of a dask array together from its chunks, with halos of any depth.

A part of a chunk is cut out by a task of its own. So only that part goes to another worker, and the chunk
need not wait in memory for its neighbours.
"""

import bisect
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy

from flashpool._arrays.chunked.graphs import edges_of
from flashpool._core.forms import Array

REPEATING_MODES = "reflect", "symmetric", "replicate", "circular"


class Span(NamedTuple):
    """Positions along an axis. Those outside it stand for the elements that the padding mode repeats."""

    start: int
    stop: int
    mode: str | None = None


class _Part(NamedTuple):
    chunk: int
    positions: range | tuple[int, ...]  # within it


class Boxes:
    def __init__(self, array: Array, name: str, graph: dict[Any, Any]) -> None:
        """Tasks under this name are added to the graph."""
        self._array, self._name, self._graph = array, name, graph
        self._edges = [edges_of(chunks) for chunks in array.chunks]
        self._keys: dict[tuple[_Part, ...], Any] = {}

    def task(self, spans: Sequence[Span]) -> Any:
        """What gives the box, as an argument of another task."""
        along = [_parts(edges, span) for edges, span in zip(self._edges, spans, strict=True)]
        lengths = [[len(part.positions) for part in parts] for parts in along]
        return partial(_join, lengths), [self._key(parts) for parts in itertools.product(*along)]

    def _key(self, parts: tuple[_Part, ...]) -> Any:
        source = self._array.name, *[part.chunk for part in parts]
        pairs = zip(parts, self._array.chunks, strict=True)
        if all(part.positions == range(chunks[part.chunk]) for part, chunks in pairs):
            return source
        if parts not in self._keys:
            self._keys[parts] = key = self._name, len(self._keys)
            self._graph[key] = partial(_cut, [part.positions for part in parts]), source
        return self._keys[parts]


def _parts(edges: list[int], span: Span) -> list[_Part]:
    size = edges[-1]
    start, stop = max(span.start, 0), min(span.stop, size)
    inside = [
        _Part(chunk, range(max(start - edges[chunk], 0), min(stop, edges[chunk + 1]) - edges[chunk]))
        for chunk in range(bisect.bisect(edges, start) - 1, bisect.bisect_left(edges, stop))
    ]
    before = _repeating_parts(edges, range(span.start, min(span.stop, 0)), span.mode)
    after = _repeating_parts(edges, range(max(span.start, size), span.stop), span.mode)
    return [*before, *[part for part in inside if part.positions], *after]


def _repeating_parts(edges: list[int], outside: range, mode: str | None) -> list[_Part]:
    sources = [_source(position, edges[-1], mode) for position in outside]
    runs = itertools.groupby(sources, lambda source: bisect.bisect(edges, source) - 1)
    return [_Part(chunk, tuple([source - edges[chunk] for source in run])) for chunk, run in runs]


def _source(position: int, size: int, mode: str | None) -> int:
    if mode == "replicate":
        return min(max(position, 0), size - 1)
    if mode == "circular":
        return position % size
    period = 2 * size if mode == "symmetric" else max(2 * size - 2, 1)
    position %= period
    return position if position < size else period - position - (mode == "symmetric")


def _cut(positions: list[range | tuple[int, ...]], chunk: Array) -> Array:
    """A copy, since a view would keep the whole chunk in memory."""
    runs = [slice(each.start, each.stop) if isinstance(each, range) else slice(None) for each in positions]
    part = chunk[tuple(runs)]
    for axis, each in enumerate(positions):
        if isinstance(each, tuple):
            part = part.take(each, axis)
    return part.copy()


def _join(lengths: list[list[int]], parts: list[Array]) -> Array:
    if len(parts) == 1:
        return parts[0]
    has_mask = any(isinstance(part, numpy.ma.MaskedArray) for part in parts)
    box = (numpy.ma.empty if has_mask else numpy.empty)([sum(each) for each in lengths], parts[0].dtype)
    places = [itertools.starmap(slice, itertools.pairwise(edges_of(each))) for each in lengths]
    for place, part in zip(itertools.product(*places), parts, strict=True):
        box[place] = part
    return box
