"""Quantiles and modes of lists. They are no associative operations, so they have no reducer.

The elements of one list, in a tile of columns, are copied as integer keys in the order of their values, and
those are sorted. An element that does not count has the highest key, and so leaves the ranks of the others
alone. A long list is not sorted for a quantile: its key is settled bit by bit, by counting the keys below a
trial.
"""

from collections.abc import Iterator
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide
from flashpool._core.reductions import quantiles
from flashpool._cpu.reducers.base import float_lane
from flashpool._cpu.segments import bitonic
from flashpool._cpu.segments.arguments import Stored, Tasks
from flashpool._cpu.segments.columns import Columns
from flashpool._cpu.segments.job import Entries
from flashpool._cpu.segments.sheets import Rows, Sheets, shares
from flashpool._cpu.segments.sorting import Bounds
from flashpool._jit.control import Variable, both, loop, unravel, when
from flashpool._jit.floats import convert
from flashpool._jit.function import current
from flashpool._jit.shuffles import pick
from flashpool._jit.values import Operand, Value, Width, constant, lane_numbers, typed, where

MOST_SORTED_VECTORS = 256
"""From about here on, a sort makes more passes over the keys than there are bits to settle."""
ENTRIES_AHEAD = 16


class RankJob(NamedTuple):
    """Threads share the lists. If those are few, they also share `copies` of them, which split the tiles."""

    interpolation: str | None  # None is the mode
    q: Operand
    is_bool: bool
    skip_nan: bool
    least: Operand  # a list in which fewer elements count is empty
    empty: Operand
    columns: Columns  # of one vector
    sheets: Sheets
    copies: Operand
    entries: Entries
    bounds: Bounds
    sources: tuple[Rows, ...]  # the input, and perhaps which of its elements count
    results: tuple[Rows, ...]  # the values, and perhaps the winners
    keys: Stored  # for each copy a tile for each entry, and for each task a spare vector

    @property
    def omits(self) -> bool:
        return self.skip_nan or len(self.sources) > 1

    @property
    def _offset(self) -> int:
        """What makes a signed key of an unsigned integer that is just as wide."""
        dtype = self.sources[0].dtype
        return (
            self.keys.dtype.min if not dtype.is_signed and dtype.itemsize == self.keys.dtype.itemsize else 0
        )

    def read(self, entry: Value, column: Operand) -> tuple[Value, Operand]:
        """An entry's keys, and which of them count. Both zeros have one key, and NaN has the lowest."""
        key = self.keys.dtype
        element, *valid = self.columns.load(self.sources, self.entries.source(entry), column)
        counts = valid[0] != 0 if valid else True
        if not element.dtype.is_floating_point:
            return (element.clamp(max=1) if self.is_bool else element).to(key) ^ self._offset, counts
        element = convert(element, self._float)
        bits, is_number = element.view(key), element == element
        keys = where(is_number, where(bits < 0, key.min - bits, bits), -key.max)
        return keys, is_number & counts if self.skip_nan else counts

    @property
    def _float(self) -> DType:
        return DType.float64 if self.keys.dtype is DType.int64 else float_lane(self.sources[0].dtype)

    def element(self, key: Value) -> Value:
        dtype = self.sources[0].dtype
        if dtype.is_floating_point:
            return where(key < 0, key.dtype.min - key, key).view(self._float)
        return (key ^ self._offset).to(dtype)


class _Tile:
    """One list's keys in one tile of columns."""

    def __init__(self, job: RankJob, keys: Stored, first: Value, end: Value, column: Operand) -> None:
        self.job, self.keys, self.first, self.end, self.column = job, keys, first, end, column
        self.row, self.vector = job.columns.vectors, Width(current().isa.lanes(keys.dtype))
        self.length = (end - first) * self.row.lanes
        count, lowest = (Variable(constant(each, keys.dtype, self.row)) for each in (0, keys.dtype.max))
        for entry in loop(first, end):
            if job.entries.sources is not None:
                coming = job.entries.sources.unchecked(
                    (entry + ENTRIES_AHEAD).clamp(max=job.entries.total - 1)
                )
                job.columns.prefetch(job.sources, coming, column)
            key, counts = job.read(entry, column)
            key = where(counts, key, keys.dtype.max)
            keys.store((entry - first) * self.row.lanes, key)
            lowest.value = key.clamp(max=lowest.value)
            if job.omits:
                count.value += counts.to(keys.dtype)
        keys.store(self.length, constant(keys.dtype.max, keys.dtype, self.vector))
        self.count = count.value if job.omits else (end - first).to(keys.dtype)
        spreads_nan = job.sources[0].dtype.is_floating_point and not job.skip_nan
        self._has_nan = lowest.value == -keys.dtype.max if spreads_nan else False

    def _unless_nan(self, key: Value) -> Value:
        return where(self._has_nan, -self.keys.dtype.max, key)

    def _sort(self) -> None:
        bitonic.sort(
            self.keys, ceil_divide(self.length, self.vector.lanes), self.row.lanes, self.vector.lanes
        )

    def mode(self) -> Value:
        self._sort()
        found, last = (Variable(self.keys.load(0, self.row)) for _ in range(2))
        run, longest = (Variable(constant(0, self.keys.dtype, self.row)) for _ in range(2))
        for rank in loop(0, self.end - self.first):
            key = self.keys.load(rank * self.row.lanes, self.row)
            run.value, last.value = where(key == last.value, run.value + 1, 1), key
            leads = (run.value > longest.value) & (self.count > rank.to(key.dtype))
            found.value, longest.value = (
                where(leads, key, found.value),
                where(leads, run.value, longest.value),
            )
        return self._unless_nan(found.value)

    def of_ranks(self, ranks: list[Value]) -> list[Value]:
        found = [Variable(constant(0, self.keys.dtype, self.row)) for _ in ranks]
        for is_long in both(self.length > MOST_SORTED_VECTORS * self.vector.lanes):
            if not is_long:
                self._sort()
            for each, rank in zip(found, ranks, strict=True):
                each.value = self._by_bits(rank) if is_long else self._in_order(rank)
        return [self._unless_nan(each.value) for each in found]

    def _in_order(self, rank: Value) -> Value:
        start = rank.to(DType.int64) * self.row.lanes
        if rank.lanes == 1:
            return self.keys.load(start, self.row)
        return self.keys.gather(start + lane_numbers(self.row, DType.int64))

    def _by_bits(self, rank: Value) -> Value:
        """From the highest, a bit is set if no more keys than the rank lie below the number that it makes."""
        dtype, columns = self.keys.dtype, self.row.lanes
        found = Variable(constant(dtype.min, dtype, self.row))
        for bit in loop(8 * dtype.itemsize - 1, -1, -1):
            trial = found.value + (typed(1) << bit).to(dtype)
            trials = (
                trial if columns == 1 else pick(trial, [each % columns for each in range(self.vector.lanes)])
            )
            counts = Variable(constant(0, dtype, self.vector))
            for start in loop(0, self.length, self.vector.lanes):
                counts.value += (self.keys.load(start, self.vector) < trials).to(dtype)
            below = counts.value
            while below.lanes > columns:
                below = pick(below, range(below.lanes // 2)) + pick(
                    below, range(below.lanes // 2, below.lanes)
                )
            found.value = where(below <= rank, trial, found.value)
        return found.value

    def first_with(self, key: Value) -> Value:
        """The first item that counts and has this key."""
        winner = Variable(constant(0, self.keys.dtype, self.row))
        for entry in loop(self.end - 1, self.first - 1, -1):
            own, counts = self.job.read(entry, self.column)
            item = self.job.entries.item(entry).to(key.dtype)
            winner.value = where((own == key) & counts, item, winner.value)
        return winner.value


def _floor(number: Value) -> Value:
    whole = number.to(DType.int64).to(number.dtype)
    return where(whole > number, whole - 1.0, whole)


def _reduce(tile: _Tile) -> tuple[Value, Value]:
    """The values, and the keys of those that are elements."""
    job = tile.job
    if job.interpolation is None:
        return job.element(key := tile.mode()), key
    ranks = quantiles.ranks(tile.count.clamp(min=1).to(DType.float64), job.q, job.interpolation, _floor)
    wanted = [ranks.lower] if ranks.lower is ranks.higher else [ranks.lower, ranks.higher]
    keys = tile.of_ranks([rank.to(tile.keys.dtype) for rank in wanted])
    if len(keys) == 1:
        return job.element(keys[0]), keys[0]
    lower, higher = (job.element(key).to(DType.float64) for key in keys)
    return quantiles.interpolate(lower, higher, ranks.share, where), keys[0]


def _write(tile: _Tile, target: Value) -> None:
    job, (value, key) = tile.job, _reduce(tile)
    dtype, is_empty = job.results[0].dtype, tile.count < job.least.to(tile.count.dtype)
    values = [where(is_empty, convert(job.empty, dtype), convert(value, dtype))]
    if len(job.results) > 1:
        values.append(where(is_empty, job.entries.total.to(key.dtype), tile.first_with(key)))
    job.columns.store(job.results, target, tile.column, values)


def _tiles(job: RankJob, copy: Operand) -> Iterator[tuple[RankJob, Operand]]:
    for tile in loop(copy, job.sheets.number * job.columns.number, job.copies):
        sheet, number = unravel(tile, job.columns.number)
        yield job.sheets.select(sheet, job), job.columns.tile(number)


def select(whole: RankJob, tasks: Tasks) -> None:
    """A list goes to the thread in whose share it starts. All of a share's lists use the first one's keys."""
    bounds, columns = whole.bounds, whole.columns.vectors.lanes
    spare = tasks.first * current().isa.lanes(whole.keys.dtype)
    for copy, low, high in shares(whole.copies, bounds.items + bounds.groups, tasks):
        earliest = Variable(bounds.items)
        for target, first, end in bounds.spans(low, high):
            with when(first + target >= low):
                earliest.value = first.clamp(max=earliest.value)
                keys = whole.keys.at((copy * bounds.items + earliest.value) * columns + spare)
                for job, column in _tiles(whole, copy):
                    _write(_Tile(job, keys, first, end, column), target)
