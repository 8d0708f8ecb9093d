"""What a chunk of items says of its segments, in a form that merges with what other chunks say.

A state is a table with rows for only the segments that it has met. To merge states is to put their rows
together, and to reduce those by segment again.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy

from flashpool._arrays.library import ARRAYS, has_mask
from flashpool._core.forms import Array
from flashpool._core.reductions import Reduction, Variance
from flashpool._core.reductions.reading import ReductionArguments
from flashpool._engine import segments


class State(NamedTuple):
    segments: Array  # of each row
    columns: tuple[Array, ...]

    def within(self, wanted: slice) -> "State":
        rows = numpy.flatnonzero((self.segments >= wanted.start) & (self.segments < wanted.stop))
        return State(self.segments[rows], tuple([column[rows] for column in self.columns]))


def joined(states: Sequence[State]) -> State:
    def join(parts: Sequence[Array]) -> Array:
        return (numpy.ma.concatenate if any(map(has_mask, parts)) else numpy.concatenate)(parts)

    columns = zip(*[state.columns for state in states], strict=True)
    return State(join([state.segments for state in states]), tuple(map(join, columns)))


def in_memory(
    rows: Array,
    index: Array,
    size: int,
    statistic: tuple[Any, ...],
    winners: bool = False,
    weights: Any = None,
) -> Any:
    """`statistic` has the fields of `ReductionArguments`."""
    arrays = rows, weights, index, None, None, None
    return segments.segment_pool(ARRAYS, arrays, size, (0, winners, "first", *statistic))


class Grouped:
    """Rows by segment. The segments that occur are numbered from 0, so that no result has a row to spare."""

    def __init__(self, index: Array) -> None:
        least, most = (int(index.min()), int(index.max())) if index.size else (0, 0)
        if most - least < 4 * index.size:  # Counting is then far quicker than a sort.
            shifted = index - least if least else index
            sizes = numpy.bincount(shifted)
            occurs = sizes > 0
            self.segments, self.sizes = numpy.flatnonzero(occurs) + least, sizes[occurs]
            self.numbers = shifted if occurs.all() else (occurs.cumsum() - 1)[shifted]
        else:
            self.segments, self.numbers, self.sizes = numpy.unique(index, False, True, True)

    def reduce(
        self, name: str, rows: Array, skip_nan: bool = False, result: Any = None, **others: Any
    ) -> Any:
        statistic = ReductionArguments(name, skip_nan, 0, 0, "float64", result=result)
        return in_memory(rows, self.numbers, len(self.segments), statistic, **others)

    def count(self, rows: Array, skip_nan: bool) -> Array:
        """It has one column, unless the elements of a row may differ in whether they count."""
        if not skip_nan and not has_mask(rows):
            return self.sizes.reshape(-1, *[1] * (rows.ndim - 1))
        data = numpy.asarray(rows)
        counts = data == data if skip_nan else True
        return self.reduce("sum", counts & ~numpy.ma.getmaskarray(rows) if has_mask(rows) else counts)


class Merger:
    """For a reduction that is the same reduction of its results for parts. A subclass has its own columns."""

    def __init__(self, reduction: Reduction, dtype: Any, with_places: bool) -> None:
        """`dtype` is the result's, and `with_places` says whether the winners are wanted."""
        self.reduction, self.with_places = reduction, with_places
        # A result is rounded once, however many chunks it comes from.
        self._wide = dtype if dtype.kind in "biu" else numpy.result_type(dtype, numpy.float64)

    def start(self, rows: Array, weights: Array | None, index: Array, places: Any) -> State:
        """`places` number the items among all those of the call."""
        grouped = Grouped(index)
        with numpy.errstate(all="ignore"):
            columns = self.of_items(grouped, rows, weights, places)
        counts = numpy.broadcast_to(grouped.count(rows, self.reduction.skip_nan), columns[0].shape)
        return State(grouped.segments, (counts, *columns))

    def merge(self, states: Sequence[State]) -> State:
        if len(states) == 1:
            return states[0]
        index, (counts, *columns) = joined(states)
        grouped = Grouped(index)
        totals = grouped.reduce("sum", counts)
        with numpy.errstate(all="ignore"):
            return State(grouped.segments, (totals, *self.of_parts(grouped, counts, totals, *columns)))

    def finish(self, state: State, first: int, results: Sequence[Array]) -> None:
        """The results, which start at the segment `first`, hold what an empty segment gives."""
        counts, *columns = state.columns
        counted = (counts >= self.reduction.min_count) & (counts > getattr(self.reduction, "correction", 0))
        rows = state.segments - first
        with numpy.errstate(all="ignore"):
            for result, values in zip(results, self.values(counts, *columns), strict=True):
                result[rows] = numpy.where(counted, values, result[rows])

    def of_items(self, grouped: Grouped, rows: Array, weights: Any, places: Any) -> tuple[Array, ...]:
        return (self._widely(self.reduction.name, grouped, rows, weights),)

    def of_parts(self, grouped: Grouped, counts: Array, totals: Array, *columns: Array) -> tuple[Array, ...]:
        return (grouped.reduce(self.reduction.name, columns[0]),)

    def values(self, counts: Array, *columns: Array) -> Sequence[Array]:
        return columns

    def _widely(self, name: str, grouped: Grouped, rows: Array, weights: Any = None) -> Array:
        if name == "sum" and weights is None and rows.dtype.kind == "f":  # Its kernel widens as it reads.
            return grouped.reduce(name, rows, self.reduction.skip_nan, self._wide.name)
        weights = None if weights is None else weights.astype(self._wide.type().real.dtype, copy=False)
        rows = rows.astype(self._wide, copy=False)
        return grouped.reduce(name, rows, self.reduction.skip_nan, weights=weights)


class _Winners(Merger):
    """The extreme, and perhaps the item that has it. Parts are in order, so ties go as among items."""

    def of_items(self, grouped: Grouped, rows: Array, weights: None, places: Any) -> tuple[Array, ...]:
        found = grouped.reduce(self.reduction.name, rows, self.reduction.skip_nan, winners=self.with_places)
        return (found[0], numpy.append(places, 0)[found[1]]) if self.with_places else (found,)

    def of_parts(self, grouped: Grouped, counts: Array, totals: Array, *columns: Array) -> tuple[Array, ...]:
        values = numpy.ma.MaskedArray(columns[0], counts == 0)
        found = grouped.reduce(self.reduction.name, values, winners=self.with_places)
        if not self.with_places:
            return (found,)
        return found[0], numpy.take_along_axis(columns[1], found[1].clip(max=len(values) - 1), 0)


class _NarrowMean(Merger):
    """The sum. In float64 it cannot overflow, and that of most integers is exact."""

    def of_items(self, grouped: Grouped, rows: Array, weights: Any, places: None) -> tuple[Array, ...]:
        return (self._widely("sum", grouped, rows, weights),)

    def of_parts(self, grouped: Grouped, counts: Array, totals: Array, *columns: Array) -> tuple[Array, ...]:
        return (grouped.reduce("sum", columns[0]),)

    def values(self, counts: Array, *columns: Array) -> Sequence[Array]:
        return (columns[0] / counts,)


class _WideMean(Merger):
    """The mean itself, since a sum of float64 could overflow."""

    def of_parts(self, grouped: Grouped, counts: Array, totals: Array, *columns: Array) -> tuple[Array, ...]:
        return (grouped.reduce("sum", columns[0], weights=_shares(grouped, counts, totals)),)


class _Spread(Merger):
    """The variance, the mean, and what rounding took from the mean. Far from zero, that rivals the spread."""

    def of_items(self, grouped: Grouped, rows: Array, weights: None, places: None) -> tuple[Array, ...]:
        wide = rows.astype(self._wide, copy=False)
        mean = self._widely("mean", grouped, wide)
        rest = numpy.zeros_like(mean)
        if rows.itemsize == wide.itemsize:  # Narrower elements are far coarser than that rounding.
            rest = self._widely("mean", grouped, wide - mean[grouped.numbers])
        return self._widely("var", grouped, wide), mean, rest

    def of_parts(self, grouped: Grouped, counts: Array, totals: Array, *columns: Array) -> tuple[Array, ...]:
        (variances, means, rests), shares = columns, _shares(grouped, counts, totals)
        average = partial(grouped.reduce, "sum", weights=shares)
        mean = average(means)
        gaps = numpy.where(counts > 0, means - mean[grouped.numbers] + rests, 0)
        rest = average(gaps)
        return average(variances + (gaps - rest[grouped.numbers]) ** 2), mean, rest

    def values(self, counts: Array, *columns: Array) -> Sequence[Array]:
        assert isinstance(self.reduction, Variance)
        variance = columns[0] * (counts / (counts - self.reduction.correction))
        return (numpy.sqrt(variance) if self.reduction.is_root else variance,)


class _Items(Merger):
    """A quantile or a mode needs all of a segment's items in one place, so they are the state."""

    def __init__(
        self, reduction: Reduction, dtype: Any, with_places: bool, statistic: tuple[Any, ...]
    ) -> None:
        super().__init__(reduction, dtype, with_places)
        self._statistic = statistic

    def start(self, rows: Array, weights: None, index: Array, places: Any) -> State:
        return State(index, (rows, places) if self.with_places else (rows,))

    def merge(self, states: Sequence[State]) -> State:
        return joined(states)

    def finish(self, state: State, first: int, results: Sequence[Array]) -> None:
        rows, index = state.columns[0], state.segments - first
        found = in_memory(rows, index, len(results[0]), self._statistic, self.with_places)
        results[0][...] = found[0] if self.with_places else found
        if self.with_places:
            has_winner = found[1] < len(rows)
            results[1][has_winner] = state.columns[1][found[1][has_winner]]


def merger_of(
    reduction: Reduction, statistic: tuple[Any, ...], input: Any, result: Any, with_places: bool
) -> Merger:
    """`input` and `result` are dtypes."""
    if not reduction.is_associative:
        return _Items(reduction, result, with_places, statistic)
    kinds: dict[str, type[Merger]] = {
        **dict.fromkeys(["sum", "prod", "logsumexp"], Merger),
        **dict.fromkeys(["max", "min"], _Winners),
        **dict.fromkeys(["var", "std"], _Spread),
        "mean": _WideMean if input.name in ("float64", "complex128") else _NarrowMean,
    }
    if reduction.name not in kinds:
        raise NotImplementedError(f"segment_pool: {reduction.name!r} has no way to merge dask's chunks")
    return kinds[reduction.name](reduction, result, with_places)


def _shares(grouped: Grouped, counts: Array, totals: Array) -> Array:
    return counts / numpy.maximum(totals, 1)[grouped.numbers]
