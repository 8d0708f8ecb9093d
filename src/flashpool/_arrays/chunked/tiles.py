"""Shares the windows along one axis among tasks. Windows, strides and padding are those of the whole axis."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from flashpool._arrays.chunked.halos import REPEATING_MODES, Span
from flashpool._core.geometry import Axis, ceil_divide


class Tile(NamedTuple):
    """A task's windows: how many, the elements that it is given, and the padding that it adds to them."""

    outputs: int
    span: Span
    padding: tuple[int, int]


def result_chunks(axis: Axis, chunks: Sequence[int]) -> tuple[int, ...]:
    """Window `i` goes with the chunk of element `i * stride`, so a filter keeps its input's chunks."""
    cuts = {ceil_divide(edge, axis.stride) for edge in itertools.accumulate(chunks[:-1])}
    edges = [0, *sorted(cut for cut in cuts if 0 < cut < axis.outputs), axis.outputs]
    return tuple([end - first for first, end in itertools.pairwise(edges)])


def tiles(axis: Axis, mode: str | None, chunks: Sequence[int]) -> list[Tile]:
    """A tile for each of the result's chunks, or for several where one would be mostly halo."""
    fewest = (axis.extent - 1) // axis.stride
    edges = [0]
    for cut in itertools.accumulate(chunks[:-1]):
        # Padding is no use without an element, so the windows on both sides of a cut must reach one.
        is_inside = axis.start(cut - 1) + axis.extent > 0 and axis.start(cut) < axis.size
        if is_inside and cut - edges[-1] >= fewest:
            edges.append(cut)
    if len(edges) == 1:
        return [Tile(axis.outputs, Span(0, axis.size), (axis.before, axis.after))]
    return [_tile(axis, mode, first, end) for first, end in itertools.pairwise([*edges, axis.outputs])]


def _tile(axis: Axis, mode: str | None, first: int, end: int) -> Tile:
    # What ceil mode adds past the padding is left for the task's own ceil mode.
    start, stop = axis.start(first), min(axis.start(end - 1) + axis.extent, axis.size + axis.after)
    if mode in REPEATING_MODES:  # What it repeats may lie in other chunks.
        return Tile(end - first, Span(start, stop, mode), (0, 0))
    span = Span(max(start, 0), min(stop, axis.size))
    return Tile(end - first, span, (span.start - start, stop - span.stop))
