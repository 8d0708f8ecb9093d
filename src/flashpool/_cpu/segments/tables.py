"""Reduces rows without sorting them: narrow ones, and those whose columns lie far apart.

A table has a record for every target, into which the entries of one tile of one sheet are absorbed as they
come. If such tiles are few, the entries are cut into parts, each with a table, and `merge` combines a
target's records in the order of the parts. Their number depends on the problem alone, so threads never change
the order of a sum.

A table is *sparse* if few of its targets can have an entry. Only their records are then cleared and read.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from flashpool._core.dtypes import DType
from flashpool._cpu.reducers import Place, State
from flashpool._cpu.segments.arguments import Numbers, Stored, Tasks
from flashpool._cpu.segments.columns import Columns
from flashpool._cpu.segments.job import RowJob
from flashpool._cpu.segments.sheets import Batch
from flashpool._cpu.segments.transposing import staged
from flashpool._jit.control import Variable, both, loop, unravel, when
from flashpool._jit.function import current
from flashpool._jit.memory import CACHE_LINE, Buffer, Table
from flashpool._jit.values import Operand, Value, constant, typed, where

TARGETS_PER_ENTRY = 4
"""With more, a table is sparse."""
Record: TypeAlias = tuple[State, State]


class Tables(NamedTuple):
    """A record is a state and, unless that tells an empty target by itself, a *witness* that is 0 for one.

    The witness counts the entries. For a reducer that tags, it says how far the first is from the last item.
    """

    job: RowJob
    targets: Numbers  # of each entry
    parts: Operand
    witness: tuple[DType, ...]  # its dtype, or nothing
    columns: int  # of a record
    memory: Stored = None  # of bytes

    @property
    def tiles(self) -> Operand:
        return self.job.sheets.number * self.job.columns.number

    @property
    def is_private(self) -> bool:
        """Whether a task has all the entries of its tiles. It then needs scratch memory, and no `merge`."""
        return isinstance(self.parts, int)

    @property
    def _state_bytes(self) -> int:
        return self.columns * sum(each.itemsize for each in self.job.reducer.members)

    @property
    def _witness_bytes(self) -> int:
        return sum(each.itemsize for each in self.witness)

    def table_bytes(self, targets: Operand) -> Operand:
        """One more record takes the entries that a mask leaves out."""
        return ((targets + 1) * (self._state_bytes + self._witness_bytes) + CACHE_LINE - 1) & -CACHE_LINE

    @property
    def is_sparse(self) -> Value:
        few: Value = self.job.entries.total * TARGETS_PER_ENTRY < self.targets.limit
        return few & (self.parts == 1)

    @property
    def is_flat(self) -> bool:
        """Whether a record is one number, and so is each target's result, so that targets can fill lanes."""
        job = self.job
        is_number = self.columns * len(job.reducer.members) == 1 and not self.witness
        return is_number and all(each.has_pitch(1) for each in (*job.companions, *job.results))

    def table(self, number: Operand) -> "Tables":
        """These arguments with that table as their first."""
        return self._replace(memory=self.memory.at(number * self.table_bytes(self.targets.limit)))

    def on_tile(self, tile: Operand, table: Operand) -> tuple["Tables", Operand]:
        """These arguments on the tile's sheet, and its first column."""
        sheet, number = unravel(tile, self.job.columns.number)
        return self.job.sheets.select(sheet, self.table(table)), self.job.columns.tile(number)

    def _record(self, target: Operand) -> tuple[Table, list[Buffer]]:
        size = self._state_bytes
        if size % CACHE_LINE:
            state = self.memory.at(target * (size + self._witness_bytes))
            witness = state.at(size)
        else:  # Witnesses between the states would make each vector straddle two cache lines.
            state = self.memory.at(target * size)
            witness = self.memory.at((self.targets.limit + 1) * size + target * self._witness_bytes)
        members = []
        for dtype in self.job.reducer.members:
            members.append(Buffer(state.pointer, dtype))
            state = state.at(self.columns * dtype.itemsize)
        return Table(members), [Buffer(witness.pointer, dtype) for dtype in self.witness]

    def load(self, target: Operand) -> Record:
        members, slots = self._record(target)
        return members.load(0, self.job.columns.vectors), tuple(slot.load(0) for slot in slots)

    def store(self, target: Operand, state: State, witness: State) -> None:
        members, slots = self._record(target)
        members.store(0, state)
        for slot, value in zip(slots, witness, strict=True):
            slot.store(0, value)

    def clear(self, target: Operand) -> None:
        identity = self.job.reducer.identity(self.job.columns.vectors)
        self.store(target, identity, tuple(constant(0, dtype) for dtype in self.witness))

    def witness_of(self, first: Value, end: Value) -> State:
        last = self.job.entries.total if self.job.reducer.needs.tag else end
        return tuple((last - first).to(dtype) for dtype in self.witness)

    def joined(self, earlier: State, later: State) -> State:
        pairs, tags = zip(earlier, later, strict=True), self.job.reducer.needs.tag
        return tuple(where(one > other, one, other) if tags else one + other for one, other in pairs)

    def extended(self, record: Record, job: RowJob, entry: Value, column: Operand) -> Record:
        return job.absorb(record[0], entry, column), self.joined(record[1], self.witness_of(entry, entry + 1))

    def write(self, target: Value, column: Operand) -> None:
        """Merges the target's records."""
        job, (total, seen) = self.job, map(Variable, self.load(target))
        for part in loop(1, self.parts):
            state, witness = self.table(part).load(target)
            total.value, seen.value = (
                job.reducer.combine(total.value, state),
                self.joined(seen.value, witness),
            )
        if not self.witness:
            job.write(target, column, total.value, Place())
            return
        count = seen.value[0].to(DType.int64)
        job.write(
            target, column, total.value, Place(first=job.entries.total - count, divisor=count), count == 0
        )

    def each_target(self, first: Operand, end: Value) -> Iterator[tuple["Tables", Value]]:
        """Loops over targets. If it `is_flat`, it yields arguments that take a vector of them at a time."""
        if self.is_flat:
            lanes = current().isa.lanes(self.job.reducer.lane)
            job = self.job._replace(columns=Columns.in_tiles_of(lanes, lanes, lanes))
            whole = end - ((end - first) & (lanes - 1))
            for target in loop(first, whole, lanes):
                yield self._replace(job=job), target
            first = whole
        for target in loop(first, end):
            yield self, target

    def each_touched(self) -> Iterator[Value]:
        for entry in loop(0, self.job.entries.total):
            yield self.targets.read(entry)


def _clear(tables: Tables) -> None:
    for is_sparse in both(tables.is_sparse):
        if is_sparse:
            for target in tables.each_touched():
                tables.clear(target)
        else:
            for each, target in tables.each_target(0, tables.targets.limit + 1):
                each.clear(target)


def _stretches(
    tables: Tables, column: Operand, first: Value, end: Value
) -> Iterator[tuple[RowJob, Value | None, Value, Value]]:
    """Yields a job that reads some of the entries, the target that they share or None, and their bounds."""
    job = tables.job
    if job.goes_abreast:
        for shared, start, stop in tables.targets.runs(first, end):
            yield job, shared, start, stop
    elif job.entries.sources is None:
        for sources, _, start, stop in staged(job.sources, (), job.columns, column, first, end):
            yield job._replace(sources=sources), None, start, stop
    else:
        yield job, None, first, end


def _absorb(tables: Tables, column: Operand, low: Value, high: Value) -> None:
    targets = tables.targets
    for job, shared, first, end in _stretches(tables, column, low, high):
        if shared is not None:
            with when(shared < targets.limit):
                run, (state, witness) = job.abreast(first, end), tables.load(shared)
                witness = tables.joined(witness, tables.witness_of(first, end))
                tables.store(shared, job.reducer.combine(state, run), witness)
            continue
        if not job.columns.is_narrow:
            _absorb_holding(tables, job, column, first, end)
            continue
        for entry in loop(first, end):
            target = targets.read(entry)
            tables.store(target, *tables.extended(tables.load(target), job, entry, column))


def _absorb_holding(tables: Tables, job: RowJob, column: Operand, first: Value, end: Value) -> None:
    """A record stays in registers for as long as entries have its target."""
    with when(first < end):
        held = Variable(tables.targets.read(first))
        record = Variable(tables.load(held.value))
        for entry in loop(first, end):
            target = tables.targets.read(entry)
            with when(target != held.value):
                tables.store(held.value, *record.value)
                held.value, record.value = target, tables.load(target)
            record.value = tables.extended(record.value, job, entry, column)
        tables.store(held.value, *record.value)


def _write(tables: Tables, column: Operand, first: Value, end: Value) -> None:
    """Of a sparse table it takes every target for empty."""
    job = tables.job
    for companions, results, start, stop in staged(
        job.companions, job.results, job.columns, column, first, end
    ):
        dense = tables._replace(job=job._replace(companions=companions, results=results))
        for is_sparse in both(tables.is_sparse):
            for each, target in dense.each_target(start, stop):
                (each.job.write_empty if is_sparse else each.write)(target, column)


def _fill(whole: Tables, batch: Batch, part: Operand, origin: Operand) -> None:
    """The memory starts with the tables of the tile `origin`. A sparse table's results are written too."""

    def on(tile: Operand) -> tuple[Tables, Operand]:
        return whole.on_tile(tile, (tile - origin) * whole.parts + part)

    for tile in batch.members():
        _clear(on(tile)[0])
    share = Tasks(part, part + 1, whole.parts).share_of(whole.job.entries.total)
    for tile, first, end in batch.blocks(*share):
        _absorb(*on(tile), first, end)
    writes = True if whole.is_private else whole.is_sparse
    with when(writes):
        for tile, first, end in batch.blocks(typed(0), whole.targets.limit):
            _write(*on(tile), first, end)
    with when(whole.is_sparse):
        for tile in batch.members():
            tables, column = on(tile)
            for target in tables.each_touched():
                with when(target < tables.targets.limit):
                    tables.write(target, column)


def accumulate(whole: Tables, tasks: Tasks) -> None:
    """A task is a part of a batch of tiles."""
    for task in loop(tasks.first, tasks.end):
        number, part = unravel(task, whole.parts)
        batch = Batch.numbered(number, whole.tiles, whole.job.sheets.together)
        _fill(whole, batch, typed(part), batch.first if whole.is_private else 0)


def merge(whole: Tables, tasks: Tasks) -> None:
    with when(~whole.is_sparse):
        for batch, low, high in Batch.shares(
            whole.tiles, whole.job.sheets.together, whole.targets.limit, tasks
        ):
            for tile, first, end in batch.blocks(low, high):
                _write(*whole.on_tile(tile, tile * whole.parts), first, end)
