"""The loops over a message's items, and how threads share them.

No thread adds to a row that another may write. If a pass adds to the rows of an index, each thread owns some
of those rows. It reads the whole index, which costs little beside the rows, and takes only its own items.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide
from flashpool._core.messages.message import OWN, SHARED, Message, Output, Rows
from flashpool._core.messages.problem import BLOCK
from flashpool._core.messages.stages import stages_of
from flashpool._core.messages.terms import Term, apply, count, in_own_row, read, spread, walk
from flashpool._cpu.messages.rows import Item, Write
from flashpool._cpu.messages.tiles import Round, rounds_of, tile_length
from flashpool._jit.control import Variable, loop, when
from flashpool._jit.function import current
from flashpool._jit.launch import Worker
from flashpool._jit.memory import CACHE_LINE, Buffer
from flashpool._jit.values import Operand, Value, constant, typed, where

OWNED_BYTES = 1024
"""Threads own the rows by turns, in runs of about this size, since busy nodes often lie together."""
BATCH = 2048
"""A thread looks for its own items among so many at a time."""
ITEMS_AHEAD = 8
MOST_LINES_AHEAD = 8


class Pass(NamedTuple):
    outputs: tuple[int, ...]  # the numbers of those that it writes
    finished: tuple[int, ...]  # and of those that it may read
    owners: int | None  # the place by whose rows threads share it. None if there is one thread


def passes_of(message: Message, is_shared: bool) -> tuple[Pass, ...]:
    stages = stages_of(message)

    def order(number: int) -> tuple[int, int]:
        term, rows, _ = message.outputs[number]
        stage, place = stages[term], max(rows.place, OWN)
        # An item's own row can be written along with those of an index, if threads then share few lines.
        if rows.place == OWN and rows.width * (1 if rows.is_bool else 4) >= CACHE_LINE:
            place = max(each.rows.place for each in message.outputs if stages[each.term] == stage)
        return stage, place if is_shared else OWN

    passes, finished = [], tuple[int, ...]()
    for (_, place), numbers in groupby(sorted(range(len(message.outputs)), key=order), order):
        passes.append(Pass(tuple(numbers), finished, place if is_shared else None))
        finished += passes[-1].outputs
    return tuple(passes)


class Kernel(NamedTuple):
    """Writes the code of some passes. Its one argument is the number of parts that threads share."""

    message: Message
    dtype: DType
    passes: tuple[Pass, ...]

    def __call__(self, parts: Value, worker: Worker) -> Value:
        arrays = _Arrays(self.message, self.dtype, worker)
        for each in self.passes:
            _write_pass(self.message, each, arrays, _Share(self.message, each, arrays, parts, worker))
        return ~arrays.is_right.value


class _Arrays:
    def __init__(self, message: Message, dtype: DType, worker: Worker) -> None:
        pointers = iter(worker.tensors)

        def buffer(rows: Rows) -> Buffer:
            return Buffer(next(pointers), DType.uint8 if rows.is_bool else dtype)

        self.dtype, self.wraps = dtype, message.wraps
        self.operands = [buffer(rows) for rows in message.operands]
        *self.indices, counts = (Buffer(next(pointers), DType.int64) for _ in range(len(self.wraps) + 1))
        self.results = [buffer(output.rows) for output in message.outputs]
        self.counts = [counts.load(number) for number in range(len(self.wraps) + 1)]
        self.is_right = Variable(constant(True, DType.bool))

    def row(self, place: int, item: Value) -> Operand:
        """A wrong entry is objected to and reads as 0, so that what follows stays inside the arrays."""
        if place < 0:
            return item if place == OWN else item // BLOCK
        entry, rows = self.indices[place].load(item), self.counts[place]
        entry = where(entry < 0, entry + rows, entry) if self.wraps[place] else entry
        self.is_right.value &= entry.within(rows)
        return where(entry.within(rows), entry, 0)


class _Share:
    """One thread's part of a pass."""

    def __init__(self, message: Message, own: Pass, arrays: _Arrays, parts: Value, worker: Worker) -> None:
        self.owners, self.arrays, self.parts, self.worker = own.owners, arrays, parts, worker
        widest = max(message.outputs[number].rows.width for number in own.outputs) * arrays.dtype.itemsize
        self.run = 1 << max(OWNED_BYTES // widest, 1).bit_length() - 1
        blocks = ceil_divide(arrays.counts[OWN], BLOCK)
        self.blocks = [blocks * part // parts for part in (worker.first, worker.end)]

    @property
    def is_by_rows(self) -> bool:
        return self.owners is not None and self.owners >= 0

    def _owns(self, run: Value) -> Value:
        return (run % self.parts - self.worker.first).within(self.worker.end - self.worker.first)

    def rows(self, place: int) -> Iterator[tuple[Operand, Operand]]:
        """Loops over the spans of rows to which this thread adds."""
        if place == SHARED:
            yield self.blocks[0], self.blocks[1]
        elif not self.is_by_rows:
            yield 0, self.arrays.counts[place]
        else:
            for first in loop(0, self.arrays.counts[place], self.run):
                with when(self._owns(first // self.run)):
                    yield first, (first + self.run).clamp(max=self.arrays.counts[place])

    def batches(self) -> Iterator["_Batch"]:
        """Loops over this thread's items in their order, many at a time."""
        items = self.arrays.counts[OWN]
        if self.owners is None or self.owners < 0:
            yield _Batch(self.blocks[0] * BLOCK, (self.blocks[1] * BLOCK).clamp(max=items), None)
            return
        own = Buffer.on_stack(DType.int64, BATCH)
        for start in loop(0, items, BATCH):
            found = Variable(0)
            # Without a branch, which would be as good as random.
            for item in loop(start, (start + BATCH).clamp(max=items)):
                own.store(found.value, item)
                found.value += typed(self._owns(self.arrays.row(self.owners, item) // self.run))
            yield _Batch(typed(0), found.value, own)


class _Batch(NamedTuple):
    first: Value
    end: Value
    listed: Buffer | None  # the item that each number stands for, unless they are the same

    def item(self, number: Value) -> Value:
        return number if self.listed is None else self.listed.load(number)

    def coming(self, number: Value) -> Value:
        return self.item((number + ITEMS_AHEAD).clamp(max=self.end - 1))


def _clear(output: Output, result: Buffer, share: _Share) -> None:
    place, width = output.rows.place, output.rows.width
    for first, end in share.rows(place):
        result.at(first * width).fill((end - first) * width, constant(0, result.dtype))
    if output.reduce in ("sum", "mean"):
        return
    # Only a row that has items starts from an infinity. Its first element marks it.
    start = constant(-math.inf if output.reduce == "max" else math.inf, result.dtype)
    for batch in share.batches():
        for number in loop(batch.first, batch.end):
            result.store(share.arrays.row(place, batch.item(number)) * width, start)
    for first, end in share.rows(place):
        for row in loop(first, end):
            mark, memory = read(0, 1), result.at(row * width)
            Item(result.dtype, {mark: memory}).write([Write(spread(mark, width), memory)])


def _stored(message: Message, own: Pass, arrays: _Arrays) -> dict[Term, tuple[Rows, Buffer]]:
    """The terms that a pass finds in memory."""
    stored = {
        read(number, rows.width): (rows, arrays.operands[number])
        for number, rows in enumerate(message.operands)
    }
    finished = {message.outputs[number].holds: number for number in own.finished}
    for term in message.terms:
        if (number := finished.get(in_own_row(term))) is not None:
            rows = message.outputs[number].rows
            place = term.details[2] if term.function == "statistic" else rows.place
            stored[term] = rows._replace(place=place), arrays.results[number]
    return stored


class _Tile:
    """Some items of a batch, and the terms that have been worked out for all of them."""

    def __init__(
        self,
        stored: Mapping[Term, tuple[Rows, Buffer]],
        arrays: _Arrays,
        batch: _Batch,
        first: Value,
        end: Value,
    ) -> None:
        self.stored, self.arrays, self.batch, self.first, self.end = stored, arrays, batch, first, end
        self.tiles: dict[Term, Buffer] = {}

    def take(self, round: Round, length: int) -> None:
        dtype = self.arrays.dtype
        new = {
            term: Buffer.on_stack(dtype, length * term.width) for term in (*round.arguments, *round.results)
        }
        if round.arguments:
            for slot, _, item in self._items(round.arguments, []):
                item.write([Write(term, new[term].at(slot * term.width)) for term in round.arguments])
        self.tiles |= new
        round.work_out(self.tiles, self.end - self.first, dtype)

    def write(self, written: Sequence[tuple[Output, Buffer]]) -> None:
        targets = [(output.rows, result) for output, result in written]
        for _, numbers, item in self._items([output.term for output, _ in written], targets):
            writes = [
                Write(
                    term, result.at(numbers[rows.place] * rows.width), None if rows.place == OWN else reduce
                )
                for (term, rows, reduce), result in written
            ]
            item.write(writes)

    def _items(
        self, roots: Sequence[Term], targets: Sequence[tuple[Rows, Buffer]]
    ) -> Iterator[tuple[Value, dict[int, Operand], Item]]:
        """Loops over the items. With each come its place in the tile, and the numbers of its rows."""
        needed = walk(roots, lambda term: term in self.stored or term in self.tiles)
        sources = {term: self.stored[term] for term in needed if term in self.stored}
        touched, arrays, batch = [*sources.values(), *targets], self.arrays, self.batch
        # With short rows, the processor itself runs many items ahead.
        are_long = any(rows.width * array.dtype.itemsize >= CACHE_LINE for rows, array in touched)
        for number in loop(self.first, self.end):
            slot, coming = number - self.first, batch.coming(number)
            for rows, array in touched if are_long else ():
                if rows.place >= 0:
                    _prefetch(array, rows, arrays.indices[rows.place].load(coming))
                elif rows.place == OWN and batch.listed:
                    _prefetch(array, rows, coming)
            places = sorted({rows.place for rows, _ in touched})
            numbers = {place: arrays.row(place, batch.item(number)) for place in places}
            held = {term: tile.at(slot * term.width) for term, tile in self.tiles.items()}
            for term, (rows, array) in sources.items():
                held[term] = array if rows.place == SHARED else array.at(numbers[rows.place] * rows.width)
            yield slot, numbers, Item(arrays.dtype, held)


def _write_pass(message: Message, own: Pass, arrays: _Arrays, share: _Share) -> None:
    written = [(message.outputs[number], arrays.results[number]) for number in own.outputs]
    stored, lanes = _stored(message, own, arrays), current().isa.lanes(arrays.dtype)
    rounds = rounds_of([output.term for output, _ in written], stored.__contains__, lanes)
    for output, result in written:
        if output.rows.place != OWN:
            _clear(output, result, share)
    for batch in share.batches():
        if not rounds:
            _Tile(stored, arrays, batch, batch.first, batch.end).write(written)
            continue
        for first in loop(batch.first, batch.end, length := tile_length(rounds, lanes)):
            tile = _Tile(stored, arrays, batch, first, (first + length).clamp(max=batch.end))
            for round in rounds:
                tile.take(round, length)
            tile.write(written)
    for output, result in written:
        if output.reduce == "mean":
            counted = [each.holds for each in message.outputs].index(count(output.rows.place))
            _divide(output.rows, result, arrays.results[counted], share)


def _divide(rows: Rows, sums: Buffer, counts: Buffer, share: _Share) -> None:
    """The counts are known in the first stage, and so no later than the sums."""
    total, number = read(0, rows.width), read(1, 1)
    mean = total / spread(apply("maximum", number, 1), rows.width)
    for first, end in share.rows(rows.place):
        for row in loop(first, end):
            held = {total: sums.at(row * rows.width), number: counts.at(row)}
            Item(sums.dtype, held).write([Write(mean, held[total])])


def _prefetch(array: Buffer, rows: Rows, row: Value) -> None:
    """The processor itself goes on from the start of a long row."""
    line = CACHE_LINE // array.dtype.itemsize
    array.prefetch(row * rows.width, min(rows.width, MOST_LINES_AHEAD * line), level=1)
