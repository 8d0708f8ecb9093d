"""Reduces entries that are sorted into a list for each target, with a list's state in registers.

A long list is cut into pieces, which threads share. A piece leaves its state in a temporary, and `finish`
combines those. The cuts depend on the list's length alone, so threads never change the order of a sum.
"""

from collections.abc import Iterator
from typing import NamedTuple

from flashpool._core.geometry import ceil_divide
from flashpool._cpu.reducers import Place, Reducer, State
from flashpool._cpu.segments.arguments import Tasks
from flashpool._cpu.segments.job import ABREAST, RowJob
from flashpool._cpu.segments.sheets import Rows, shares
from flashpool._cpu.segments.sorting import Bounds
from flashpool._jit.control import Variable, both, loop, when
from flashpool._jit.floats import convert
from flashpool._jit.memory import NanWatch
from flashpool._jit.values import Operand, Value, where

PIECE = 80
"""The entries of a piece. The last of a list takes the rest too, so no sum has a chain of 160 additions."""


class Lists(NamedTuple):
    job: RowJob
    bounds: Bounds
    states: tuple[Rows, ...]  # a row for every `PIECE` entries
    hasty: Reducer | None = None  # a cheaper reducer to try first, which is right unless it meets a NaN

    def spans(self, tasks: Tasks) -> Iterator[tuple["Lists", Value, Value, Value, Value, Value]]:
        """Loops over the lists that a thread's share touches.

        Threads share the entries and the targets alike, so neither long lists nor empty ones leave one idle.
        It yields these arguments on the list's sheet, the target, the bounds of its entries, and the bounds
        of the share as counted from the first of those.
        """
        sheets, bounds = self.job.sheets, self.bounds
        for sheet, low, high in shares(sheets.number, bounds.items + bounds.groups, tasks):
            lists = sheets.select(sheet, self)
            for target, first, end in bounds.spans(low, high):
                yield lists, target, first, end, low - (first + target), high - (first + target)


def _reduced(lists: Lists, first: Value, end: Value, column: Operand) -> State:
    """The state of one tile over some entries."""
    job = lists.job
    total, start = Variable(job.reducer.identity(job.columns.vectors)), Variable(first)
    if job.goes_abreast:
        with when(end - first >= 2 * ABREAST):
            start.value = end - (end - first) % ABREAST
            total.value = job.abreast(first, start.value)
    before, watch = total.value, None
    if lists.hasty is not None:
        job, watch = job._replace(reducer=lists.hasty), NanWatch(job.columns.vectors.lanes, job.reducer.lane)
    for entry in job.prefetching(start.value, end, column):
        total.value = job.absorb(total.value, entry, column, watch)
    if watch is not None:
        with when(watch.raised, rarely=True):
            total.value = before
            for entry in loop(start.value, end):
                total.value = lists.job.absorb(total.value, entry, column)
    reduced: State = total.value
    return reduced


def _place(job: RowJob, first: Value, end: Value) -> Place:
    return Place(first=job.entries.item(first) if job.reducer.needs.tag else 0, divisor=end - first)


def _pieces(lists: Lists, first: Value, end: Value, low: Value, high: Value) -> None:
    """Reduces those pieces of a list that start from `low` up to `high` entries into it."""
    columns, last = lists.job.columns, ceil_divide(high.clamp(min=0), PIECE)
    for number in loop(ceil_divide(low.clamp(min=0), PIECE), last.clamp(max=(end - first) // PIECE)):
        start = first + number * PIECE
        stop = where(end - start < 2 * PIECE, end, start + PIECE)
        for column in columns.tiles():
            columns.store(lists.states, start // PIECE, column, _reduced(lists, start, stop, column))


def reduce(whole: Lists, tasks: Tasks) -> None:
    """A short list, or a piece of a long one, goes to the thread in whose share it starts."""
    for lists, target, first, end, low, high in whole.spans(tasks):
        job = lists.job
        for is_long in both(end - first >= 2 * PIECE, rarely=True):
            if is_long:
                _pieces(lists, first, end, low, high)
                continue
            with when(low <= 0):
                for column in job.columns.tiles():
                    for is_empty in both(first == end):
                        if is_empty:
                            job.write_empty(target, column)
                        else:
                            state = _reduced(lists, first, end, column)
                            job.write(target, column, state, _place(job, first, end))


def finish(whole: Lists, tasks: Tasks) -> None:
    """Combines the pieces of each long list. Its reducer may be a wider one than the pieces had."""
    columns, reducer = whole.job.columns, whole.job.reducer
    for lists, target, first, end, low, _ in whole.spans(tasks):
        with when((end - first >= 2 * PIECE) & (low <= 0), rarely=True):
            for column in columns.tiles():
                total = Variable(reducer.identity(columns.vectors))
                for row in loop(first // PIECE, first // PIECE + (end - first) // PIECE):
                    members = zip(columns.load(lists.states, row, column), reducer.members, strict=True)
                    total.value = reducer.combine(total.value, tuple(convert(*each) for each in members))
                lists.job.write(target, column, total.value, _place(lists.job, first, end))
