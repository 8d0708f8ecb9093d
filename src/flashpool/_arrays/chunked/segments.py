"""`segment_pool` on a dask array.

Each chunk of items gives a state. For each range of segments, a tree of tasks merges what the states say of
it. If the index is a NumPy array, a range waits only for the chunks that have some of its items, so the
months of a long record stream through memory.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy
from dask.base import tokenize

from flashpool._arrays.chunked import is_lazy
from flashpool._arrays.chunked.graphs import array_of, edges_of
from flashpool._arrays.chunked.items import Items, items_of
from flashpool._arrays.chunked.ranges import Ranges, census_of, shared
from flashpool._arrays.chunked.states import Merger, State, in_memory, merger_of
from flashpool._core.dtypes import DType
from flashpool._core.forms import Array
from flashpool._core.reductions import Sum
from flashpool._core.segments.operations import check_grouping, check_guide
from flashpool._core.segments.problem import SegmentProblem
from flashpool._core.segments.reading import FUNCTION, read, read_dim
from flashpool._engine import segments
from flashpool._engine.library import Library

FAN_IN = 8
"""The most states that one task merges."""


class _Blank(NamedTuple):
    """Makes the results of segments without items."""

    dtype: Any
    weights_dtype: Any
    items: int
    return_indices: bool
    statistic: tuple[Any, ...]

    def __call__(self, shape: Sequence[int]) -> list[Array]:
        rows, index = numpy.empty((0, *shape[1:]), self.dtype), numpy.empty(0, numpy.int64)
        weights = None if self.weights_dtype is None else numpy.empty(0, self.weights_dtype)
        values = in_memory(rows, index, shape[0], self.statistic, weights=weights)
        return [values, numpy.full(shape, self.items)] if self.return_indices else [values]


def segment_pool(
    library: Library, arrays: tuple[Any, ...], size: Any, arguments: tuple[Any, ...], function: str
) -> Any:
    """Takes what `_engine.segments.segment_pool` takes. What is wrong and can be seen now is refused now."""
    arrays = segments.accepted(library, FUNCTION, (*arrays, None))
    input, weights, index, offsets, gather, mask, _ = arrays
    dim, return_indices, statistic = read_dim(FUNCTION, arguments[0], input.ndim), arguments[1], arguments[3:]
    check_grouping(FUNCTION, index is not None, offsets is not None)
    if size is not None or index is None or not (is_lazy(index) or is_lazy(mask)):
        size = segments.size_of(library, FUNCTION, size, arrays)
    problem = _problem(library, arrays, size, arguments)
    weights_dtype = None if weights is None else weights.dtype
    blank = _Blank(input.dtype, weights_dtype, problem.items, bool(return_indices), statistic)
    metas = blank([0] * input.ndim)
    merger = merger_of(problem.reduction, statistic, input.dtype, metas[0].dtype, blank.return_indices)

    items = items_of(problem, numpy.moveaxis(input, dim, 0), weights, index, offsets, gather, mask)
    census = census_of(items.rows.chunks[0], size, index, offsets, mask)
    rows, ranges = shared(function, items.rows, size, census, problem.reduction)
    items = items._replace(rows=rows)
    both = _pooled(f"segment_pool-{tokenize(*items, ranges.edges, arguments)}", items, ranges, merger, blank)
    results = [both.map_blocks(operator.getitem, at, meta=meta) for at, meta in enumerate(metas)]
    results = [numpy.moveaxis(each, 0, dim) for each in results]
    return tuple(results) if return_indices else results[0]


def _problem(library: Library, arrays: Any, size: int | None, arguments: tuple[Any, ...]) -> SegmentProblem:
    """Without a size, any entry of the index that is not negative will do."""
    if arrays[2] is not None:
        check_guide(FUNCTION, "index", library.form(arrays[2]), library.form(arrays[0]).device)
    reading = library.read(read, (FUNCTION, 1 if size is None else size, *arguments), *arrays)
    call = reading.call
    if reading.converts:  # No kernel takes it as it is, but its shapes must still agree.
        floats = [each and each._replace(dtype=DType.float64) for each in call.forms[:2]]
        call = call.of(Sum()).on(*floats, *call.forms[2:])
    problem: SegmentProblem = reading.operation.resolve(call)
    limit = DType.int64.max if size is None else size
    return problem._replace(reduction=reading.call.reduction, segments=limit)


def _pooled(name: str, items: Items, ranges: Ranges, merger: Merger, blank: _Blank) -> Array:
    """An array whose chunks are lists: of the values, and perhaps the winners."""
    graph: dict[Any, Any] = {}
    rows, firsts = items.rows, edges_of(items.rows.chunks[0])
    spans = list(itertools.starmap(slice, itertools.pairwise(ranges.edges)))

    def task(key: tuple[Any, ...], function: Any, *arguments: Any) -> Any:
        key = f"{key[0]}-{name}", *key[1:]
        graph[key] = function, *arguments
        return key

    def chunks_at(place: tuple[int, ...], *arrays: Array | None) -> list[Any]:
        return [None if array is None else (array.name, *place[: array.ndim]) for array in arrays]

    def state(*place: int) -> Any:
        return task(("state", *place), partial(_start, merger, firsts[place[0]]), *chunks_at(place, *items))

    def checked(column: tuple[int, ...]) -> Any:
        """A running count of the items, which stops the graph before they fill the memory.

        It is taken from the states. One of the index would hold each chunk of that until its rows were read.
        """
        if ranges.check is None:
            return None
        count, counts = partial(_count, ranges.edges[1:-1], ranges.check), None
        for chunk in range(rows.numblocks[0]):
            counts = task(("count", chunk, *column), count, counts, state(chunk, *column))
        return counts

    checks = {column: checked(column) for column in numpy.ndindex(rows.numblocks[1:])}
    for number, (span, chunks) in enumerate(zip(spans, ranges.chunks, strict=True)):
        for column, check in checks.items():
            states = [state(chunk, *column) for chunk in chunks]
            if len(spans) > 1:
                within = partial(State.within, wanted=span)
                states = [task(("part", len(graph)), within, each) for each in states]
            while merger.reduction.is_associative and len(states) > FAN_IN:
                batches = [states[at : at + FAN_IN] for at in range(0, len(states), FAN_IN)]
                states = [task(("merge", len(graph)), merger.merge, batch) for batch in batches]
            shape = [sizes[at] for sizes, at in zip(rows.chunks[1:], column, strict=True)]
            graph[name, number, *column] = partial(_finish, merger, blank, span, shape), states, check
    lengths = tuple([math.nan if span.stop is None else span.stop - span.start for span in spans])
    return array_of(name, graph, (lengths, *rows.chunks[1:]), object, items)


def _count(cuts: list[int], check: Callable[[Array], None], earlier: Array | None, state: State) -> Array:
    """The items in each range, of this chunk and those before it."""
    counts = numpy.bincount(numpy.searchsorted(cuts, state.segments, "right"), minlength=len(cuts) + 1)
    counts += 0 if earlier is None else earlier
    check(counts)
    return counts


def _start(merger: Merger, first: int, rows: Array, weights: Array | None, index: Array, mask: Any) -> State:
    parts = rows, weights, index, numpy.arange(first, first + len(rows)) if merger.with_places else None
    return merger.start(*[each if each is None or mask is None else each[mask] for each in parts])


def _finish(
    merger: Merger, blank: _Blank, span: slice, shape: list[int], states: list[State], _: object
) -> Any:
    if not states:
        return blank([span.stop - span.start, *shape])
    state = merger.merge(states)
    end = int(state.segments.max(initial=-1)) + 1 if span.stop is None else span.stop
    results = blank([end - span.start, *shape])
    merger.finish(state, span.start, results)
    return results
