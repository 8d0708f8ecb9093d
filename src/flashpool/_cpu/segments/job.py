"""One pass of a reduction over rows, and the steps of it that do not depend on how the rows are grouped.

Each *entry* names a *source* row and belongs to a *target*. Forward, the targets are the segments and the
sources are the input's rows. Backward they change places, so no thread adds to a row that another may write.
"""

from collections.abc import Iterator
from typing import NamedTuple

from flashpool._core.geometry import ceil_divide
from flashpool._cpu.reducers import Place, Reducer, State
from flashpool._cpu.reducers.base import choose
from flashpool._cpu.segments.arguments import Numbers
from flashpool._cpu.segments.columns import Columns
from flashpool._cpu.segments.sheets import Rows, Sheets
from flashpool._cpu.segments.sorting import Bounds
from flashpool._jit.control import Variable, both, loop, when
from flashpool._jit.floats import convert
from flashpool._jit.function import current
from flashpool._jit.memory import CACHE_LINE, Buffer, NanWatch
from flashpool._jit.shuffles import pick
from flashpool._jit.values import (
    Operand,
    Value,
    Width,
    constant,
    integer_like,
    lane_numbers,
    side_by_side,
    typed,
    where,
)

ABREAST = 8
"""So many narrow rows share the lanes. It is the same on every instruction set, as is the order of a sum."""
BYTES_AHEAD = 8192
MOST_AHEAD = 64
SHORTEST_RUN = 4


def _halves(value: Value) -> tuple[Value, Value]:
    if len(registers := value.registers) > 1:
        return side_by_side(registers[: len(registers) // 2]), side_by_side(registers[len(registers) // 2 :])
    return pick(value, range(value.lanes // 2)), pick(value, range(value.lanes // 2, value.lanes))


class Entries(NamedTuple):
    """A list of numbers that is None is 0, 1, 2 and so on."""

    total: Operand
    sources: Numbers | None  # each entry's row
    items: Numbers | None  # each entry's item

    def source(self, entry: Value) -> Value:
        return entry if self.sources is None else self.sources.read(entry)

    def item(self, entry: Value) -> Value:
        return entry if self.items is None else self.items.read(entry)


class RowJob(NamedTuple):
    reducer: Reducer
    columns: Columns
    sheets: Sheets
    entries: Entries
    backward: bool
    sources: tuple[Rows, ...]
    companions: tuple[Rows, ...]
    results: tuple[Rows, ...]
    weights: Rows | None  # a row for each item
    divisors: Bounds | None  # in the gradient of a mean, the segments' bounds
    empty: Operand  # the value of a target without entries
    may_lack_winner: bool = False  # the reducer then gives -1

    def absorb(self, total: State, entry: Value, column: Operand, watch: NanWatch | None = None) -> State:
        """A tile's state with one more entry."""
        reducer, source = self.reducer, self.entries.source(entry)
        item, share = Place(tag=self.entries.item(entry) if reducer.needs.tag else 0), Place()
        if self.divisors is not None:
            share = Place(divisor=1.0 / self.divisors.length(source).to(reducer.lane))
        places = (share, item) if self.backward else (item, share)
        weighed = None if self.weights is None else self.entries.item(entry)
        pairs = []
        # Two vectors at a time, or LLVM would load the whole tile first and run out of registers.
        for first in range(0, self.columns.vectors.registers, 2):
            pair = slice(first, first + 2)
            state = reducer.lift(*self.columns.load(self.sources, source, column, pair))
            if watch is not None:
                watch.note(state[0].registers[0], state[0].registers[-1])
            if self.weights is not None:
                (weight,) = self.columns.load([self.weights], weighed, column, pair)
                state = (state[0] * convert(weight, reducer.lane), *state[1:])
            before = tuple(side_by_side(member.registers[pair]) for member in total)
            pairs.append(reducer.absorb(before, state, *places))
        return tuple(map(side_by_side, zip(*pairs, strict=True)))

    @property
    def goes_abreast(self) -> bool:
        """Whether the rows of neighbouring entries are narrow, and are neighbours in memory too."""
        width = self.columns.width
        if not self.columns.is_narrow or self.entries.sources is not None or self.weights is not None:
            return False
        return all(each.is_dense and each.has_pitch(width) for each in self.sources)

    def abreast(self, first: Value, end: Value) -> State:
        """The state of at least `ABREAST` entries. Whole vectors are loaded, whatever a row's width."""
        reducer, width = self.reducer, self.columns.width
        lanes = min(current().isa.lanes(reducer.lane), ABREAST)
        vectors = Width(lanes, ABREAST * width // lanes)
        totals = Variable(reducer.identity(vectors))
        row_numbers = lane_numbers(vectors, integer_like(reducer.lane)) // width

        def with_rows(entry: Value) -> State:
            state = reducer.lift(*(source.at(entry, 0).load(0, vectors) for source in self.sources))
            place = Place(tag=row_numbers + entry if reducer.needs.tag else 0)
            return reducer.absorb(totals.value, state, place, Place())

        for entry in loop(first, end - (ABREAST - 1), ABREAST):
            totals.value = with_rows(entry)
        # The last vector ends with the entries, so its first rows have been seen.
        seen = (first - end) & (ABREAST - 1)
        with when(seen != 0):
            totals.value = choose(row_numbers >= seen, with_rows(end - ABREAST), totals.value)
        return self._folded(totals.value)

    def _folded(self, state: State) -> State:
        """Combines the rows that went abreast."""
        reducer, width, vectors = self.reducer, self.columns.width, state[0].width
        if width == 1:
            while state[0].width.total > 1:
                low, high = zip(*map(_halves, state), strict=True)
                state = reducer.combine(low, high, ordered=False)
            return state
        # In memory the lanes are narrow rows again, which are then combined one by one.
        rows = [Rows(Buffer.on_stack(member, vectors.total), width) for member in reducer.members]
        for each, member in zip(rows, state, strict=True):
            each.memory.store(0, member)
        total = Variable(self.columns.load(rows, 0, 0))
        for row in loop(1, ABREAST):
            total.value = reducer.combine(total.value, self.columns.load(rows, row, 0), ordered=False)
        folded: State = total.value
        return folded

    def prefetch(self, entry: Value, column: Operand) -> None:
        """Asks the cache for the row of a later entry."""
        tile_bytes = self.columns.vectors.total * sum(source.dtype.itemsize for source in self.sources)
        coming = entry + min(ceil_divide(BYTES_AHEAD, max(tile_bytes, CACHE_LINE)), MOST_AHEAD)
        if self.entries.sources is not None:
            coming = self.entries.sources.unchecked(coming.clamp(max=self.entries.total - 1))
        self.columns.prefetch(self.sources, coming, column)

    def prefetching(self, first: Value, end: Value, column: Operand) -> Iterator[Value]:
        """Loops over the entries of a list for one tile, and asks the cache for what comes later.

        Where a list's rows are neighbours in memory, each tile reads only a part of every row. So each
        prefetches one unbroken share of the rows that follow the list, which keeps memory read in order.
        """
        count, columns = end - first, self.columns
        following: Operand = 0
        is_run: Operand = False
        if not columns.is_single:
            following = self.entries.source(end - 1) + 1
            is_run = (following - self.entries.source(first) == count) & (count >= SHORTEST_RUN)
        for in_order in both(is_run):
            for entry in loop(first, end):
                if in_order:
                    columns.prefetch(self.sources, following, column * count + (entry - first) * columns.span)
                else:
                    self.prefetch(entry, column)
                yield entry

    def _empties(self) -> list[Value]:
        """A winner is the number of items."""
        vectors, (values, *others) = self.columns.vectors, self.results
        value = (
            convert(self.empty, values.dtype) if isinstance(self.empty, Value) else constant(0, values.dtype)
        )
        fill = self.entries.total if self.reducer.needs.tag else 0
        return [value.broadcast(vectors), *(typed(fill, each.dtype, vectors) for each in others)]

    def write(
        self, target: Value, column: Operand, state: State, place: Place, is_empty: Value | None = None
    ) -> None:
        companions = self.columns.load(self.companions, target, column)
        values = self.reducer.finalize(state, place, *companions)
        if self.may_lack_winner:
            # A segment with nothing left has no winner, like one without items.
            values = values[0], where(values[1] < 0, self.entries.total, values[1])
        if is_empty is not None:
            pairs = zip(self._empties(), values, strict=True)
            values = tuple(where(is_empty, empty, convert(value, empty.dtype)) for empty, value in pairs)
        self.columns.store(self.results, target, column, values)

    def write_empty(self, target: Value, column: Operand) -> None:
        self.columns.store(self.results, target, column, self._empties())
