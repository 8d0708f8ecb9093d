"""Reduces lists of rows, with the lanes along the row and a list's state in registers.

Each *target* has a list of *entries*, and each entry names a *source* row. Forward, the targets are the
segments and the sources are the input's rows. Backward they change places, so nothing is added to a row that
another thread may be writing.

A long list is cut into pieces, which threads share. A piece leaves its state in a temporary, and `finish`
combines those. The cuts depend on the list's length alone, so threads never change the order of a sum.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from flashpool._backends.cpu.jit.control import Variable, at_most_once, both, loop, when
from flashpool._backends.cpu.jit.floats import convert
from flashpool._backends.cpu.jit.instruction_sets import InstructionSet
from flashpool._backends.cpu.jit.memory import CACHE_LINE
from flashpool._backends.cpu.jit.values import Operand, Value, Width, constant, side_by_side, typed, where
from flashpool._backends.cpu.reducers import Place, Reducer, State
from flashpool._backends.cpu.segments.arguments import Numbers, Stored, Tasks
from flashpool._backends.cpu.segments.sorting import Bounds
from flashpool._core.geometry import ceil_divide

PIECE = 80
"""The entries of a piece. The last of a list takes the rest too, so no sum has a chain of 160 additions."""
BYTES_AHEAD = 4096
MOST_AHEAD = 32


class Columns(NamedTuple):
    """How a row is cut into tiles, each of which fills the registers once.

    A tile's last vector, and a row's last tile, start early enough to end with the row. A few columns are
    then computed twice, but no load or store needs a mask, and none leaves its row.
    """

    width: Operand
    vectors: Width
    span: Operand  # the columns of a tile
    is_single: bool

    @classmethod
    def of(cls, width: int, reducer: Reducer, isa: InstructionSet) -> "Columns":
        lanes = min(isa.lanes(reducer.lane), 1 << (width.bit_length() - 1))
        most = max(isa.registers // 2 // len(reducer.members) // (2 if reducer.is_costly else 1), 1)
        needed = ceil_divide(width, lanes)
        tiles = ceil_divide(needed, most)
        vectors = Width(lanes, ceil_divide(needed, tiles))
        return cls(width, vectors, min(width, vectors.total), tiles == 1)

    def tiles(self) -> Iterator[Operand]:
        if self.is_single:
            yield 0
        else:
            for column in loop(0, self.width, self.span):
                yield column.clamp(max=self.width - self.span)

    def _starts(self) -> list[Operand]:
        lanes = self.vectors.lanes
        last = self.span - lanes if self.is_single else self.vectors.total - lanes
        return [*range(0, self.vectors.total - lanes, lanes), last]

    def load(self, tensors: Sequence[Stored], row: Operand, column: Operand) -> tuple[Value, ...]:
        tiles, vector = [each.at(row * self.width + column) for each in tensors], Width(self.vectors.lanes)
        return tuple(side_by_side([tile.load(start, vector) for start in self._starts()]) for tile in tiles)

    def store(
        self, tensors: Sequence[Stored], row: Operand, column: Operand, values: Sequence[Value]
    ) -> None:
        for tensor, value in zip(tensors, values, strict=True):
            tile, registers = tensor.at(row * self.width + column), convert(value, tensor.dtype).registers
            for start, register in zip(self._starts(), registers, strict=True):
                tile.store(start, register)

    def prefetch(self, tensors: Sequence[Stored], row: Operand, column: Operand) -> None:
        for tensor in tensors:
            tile = tensor.at(row * self.width + column)
            tile.prefetch(0, self.vectors.total, level=1)
            tile.prefetch(self.span - 1, 1, level=1)  # A row need not start where a cache line does.


class Lists(NamedTuple):
    """Entries are numbered through all the lists. A list of numbers that is None is 0, 1, 2 and so on."""

    bounds: Bounds | None  # None gives each target one entry
    entries: Operand
    sources: Numbers | None  # each entry's row
    items: Numbers | None  # each entry's item

    def source(self, entry: Value) -> Value:
        return entry if self.sources is None else self.sources.read(entry)

    def item(self, entry: Value) -> Value:
        return entry if self.items is None else self.items.read(entry)


class RowJob(NamedTuple):
    reducer: Reducer
    columns: Columns
    lists: Lists
    backward: bool
    sources: tuple[Stored, ...]
    companions: tuple[Stored, ...]
    results: tuple[Stored, ...]
    states: tuple[Stored, ...]  # a row for every `PIECE` entries
    weights: Stored | None
    divisors: Bounds | None  # in the gradient of a mean, the segments' bounds


def _reduced(job: RowJob, first: Value, end: Value, column: Operand) -> State:
    """The state of one tile over some entries."""
    reducer, columns, lists = job.reducer, job.columns, job.lists
    total = Variable(reducer.identity(columns.vectors))
    tile_bytes = columns.vectors.total * sum(source.dtype.itemsize for source in job.sources)
    ahead = min(ceil_divide(BYTES_AHEAD, max(tile_bytes, CACHE_LINE)), MOST_AHEAD)
    for entry in at_most_once(first, end) if lists.bounds is None else loop(first, end):
        coming = entry + ahead
        if lists.sources is not None:
            coming = lists.sources.unchecked(coming.clamp(max=lists.entries - 1))
        columns.prefetch(job.sources, coming, column)
        source = lists.source(entry)
        state = reducer.enter(*columns.load(job.sources, source, column))
        if job.weights is not None:
            state = (state[0] * convert(job.weights.load(lists.item(entry)), reducer.lane),)
        item = Place(tag=lists.item(entry) if reducer.needs.tag else 0)
        share = (
            Place()
            if job.divisors is None
            else Place(divisor=1.0 / job.divisors.length(source).to(reducer.lane))
        )
        total.value = reducer.absorb(
            total.value, state, *((share, item) if job.backward else (item, Place()))
        )
    reduced: State = total.value
    return reduced


def _write(job: RowJob, target: Value, first: Value, end: Value, column: Operand, state: State) -> None:
    place = Place(first=job.lists.item(first) if job.reducer.needs.tag else 0, divisor=end - first)
    companions = job.columns.load(job.companions, target, column)
    job.columns.store(job.results, target, column, job.reducer.leave(state, place, *companions))


def _write_empty(job: RowJob, target: Value, column: Operand) -> None:
    """Values are 0, and a winner is the number of items."""
    vectors, (values, *others) = job.columns.vectors, job.results
    fill: Any = job.lists.entries if job.reducer.needs.tag else 0
    empty = [constant(0, values.dtype, vectors), *(typed(fill, each.dtype, vectors) for each in others)]
    job.columns.store(job.results, target, column, empty)


def _piece(first: Value, end: Value, number: Value) -> tuple[Value, Value]:
    start = first + number * PIECE
    return start, where(end - start < 2 * PIECE, end, start + PIECE)


def reduce(job: RowJob, tasks: Tasks) -> None:
    """Threads share the entries and the targets alike, so neither long lists nor empty ones leave one idle.

    A short list, or a piece of a long one, goes to the thread in whose share it starts.
    """
    bounds, columns = job.lists.bounds, job.columns
    if bounds is None:
        for target in loop(*tasks.share_of(job.lists.entries)):
            for column in columns.tiles():
                _write(job, target, target, target + 1, column, _reduced(job, target, target + 1, column))
        return
    low, high = tasks.share_of(bounds.items + bounds.groups)
    for target, first, end in bounds.spans(low, high):
        before = low - (first + target)
        for is_long in both(end - first >= 2 * PIECE, rarely=True):
            if is_long:
                pieces = ceil_divide((high - (first + target)).clamp(min=0), PIECE).clamp(
                    max=(end - first) // PIECE
                )
                for number in loop(ceil_divide(before.clamp(min=0), PIECE), pieces):
                    start, stop = _piece(first, end, number)
                    for column in columns.tiles():
                        columns.store(job.states, start // PIECE, column, _reduced(job, start, stop, column))
                continue
            with when(before <= 0):
                for column in columns.tiles():
                    for is_empty in both(first == end):
                        if is_empty:
                            _write_empty(job, target, column)
                        else:
                            _write(job, target, first, end, column, _reduced(job, first, end, column))


def finish(job: RowJob, tasks: Tasks) -> None:
    """Combines the pieces of each long list. Its reducer may be a wider one than the pieces had."""
    bounds, columns, reducer = job.lists.bounds, job.columns, job.reducer
    assert bounds is not None
    low, high = tasks.share_of(bounds.items + bounds.groups)
    for target, first, end in bounds.spans(low, high):
        with when((end - first >= 2 * PIECE) & (first + target >= low), rarely=True):
            for column in columns.tiles():
                total = Variable(reducer.identity(columns.vectors))
                for row in loop(first // PIECE, first // PIECE + (end - first) // PIECE):
                    members = zip(columns.load(job.states, row, column), reducer.members, strict=True)
                    total.value = reducer.combine(total.value, tuple(convert(*each) for each in members))
                _write(job, target, first, end, column, total.value)
