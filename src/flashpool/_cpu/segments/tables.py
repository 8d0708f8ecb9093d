"""Reduces rows without sorting them: narrow ones, and those whose columns lie far apart.

A table has a record for every target, into which the entries of one tile of one sheet are absorbed as they
come. If such tiles are few, the entries are cut into parts, each with a table, and `merge` combines a
target's records in the order of the parts. Their number depends on the problem alone, so threads never change
the order of a sum.
"""

from collections.abc import Iterator
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._cpu.reducers import Place, State
from flashpool._cpu.segments.arguments import Numbers, Stored, Tasks
from flashpool._cpu.segments.job import RowJob
from flashpool._cpu.segments.sheets import shares
from flashpool._cpu.segments.transposing import staged
from flashpool._jit.control import Variable, both, loop, unravel, when
from flashpool._jit.memory import CACHE_LINE, Buffer, Table
from flashpool._jit.values import Operand, Value, constant, where


def _state_bytes(job: RowJob) -> int:
    return job.columns.vectors.total * sum(each.itemsize for each in job.reducer.members)


def table_bytes(job: RowJob, position: DType, targets: Operand) -> Operand:
    """One more record takes the entries that a mask leaves out."""
    return ((targets + 1) * (_state_bytes(job) + position.itemsize) + CACHE_LINE - 1) & -CACHE_LINE


class Tables(NamedTuple):
    """A record is a state and a *witness*, which is 0 until the target has an entry.

    The witness counts the entries. For a reducer that tags, it says how far the first is from the last item.
    """

    job: RowJob
    targets: Numbers  # of each entry
    parts: Operand
    memory: Stored  # of bytes
    position: DType  # of a witness

    @property
    def tiles(self) -> Operand:
        return self.job.sheets.number * self.job.columns.number

    def on_tile(self, tile: Operand) -> tuple["Tables", Operand]:
        """These arguments on the tile's sheet, and its first column."""
        sheet, number = unravel(tile, self.job.columns.number)
        return self.job.sheets.select(sheet, self), self.job.columns.tile(number)

    def table(self, number: Operand) -> "Tables":
        """These arguments with that table as their first."""
        size = table_bytes(self.job, self.position, self.targets.limit)
        return self._replace(memory=self.memory.at(number * size))

    def _record(self, target: Value) -> tuple[Table, Buffer]:
        size = _state_bytes(self.job)
        if size % CACHE_LINE:
            state = self.memory.at(target * (size + self.position.itemsize))
            witness = state.at(size)
        else:  # Witnesses between the states would make each vector straddle two cache lines.
            state = self.memory.at(target * size)
            witness = self.memory.at((self.targets.limit + 1) * size + target * self.position.itemsize)
        members = []
        for dtype in self.job.reducer.members:
            members.append(Buffer(state.pointer, dtype))
            state = state.at(self.job.columns.vectors.total * dtype.itemsize)
        return Table(members), Buffer(witness.pointer, self.position)

    def load(self, target: Value) -> tuple[State, Value]:
        members, witness = self._record(target)
        return members.load(0, self.job.columns.vectors), witness.load(0)

    def store(self, target: Value, state: State, witness: Value) -> None:
        members, slot = self._record(target)
        members.store(0, state)
        slot.store(0, witness)

    def witness_of(self, first: Value, end: Value) -> Value:
        return ((self.job.entries.total if self.job.reducer.needs.tag else end) - first).to(self.position)

    def joined(self, earlier: Value, later: Value) -> Value:
        return where(earlier > later, earlier, later) if self.job.reducer.needs.tag else earlier + later

    def write(self, target: Value, column: Operand, state: State, witness: Value) -> None:
        job, witness = self.job, witness.to(DType.int64)
        for is_empty in both(witness == 0):
            if is_empty:
                job.write_empty(target, column)
            else:
                job.write(target, column, state, Place(first=job.entries.total - witness, divisor=witness))


def _stretches(
    tables: Tables, column: Operand, first: Value, end: Value
) -> Iterator[tuple[RowJob, Value | None, Value, Value]]:
    """Yields a job that reads some of the entries, the target that they share or None, and their bounds."""
    job = tables.job
    if job.goes_abreast:
        for shared, start, stop in tables.targets.runs(first, end):
            yield job, shared, start, stop
    elif job.entries.sources is None:
        for sources, start, stop in staged(job.sources, job.columns, column, first, end):
            yield job._replace(sources=sources), None, start, stop
    else:
        yield job, None, first, end


def _fill(tables: Tables, column: Operand, part: Operand) -> None:
    reducer, targets = tables.job.reducer, tables.targets
    for target in loop(0, targets.limit + 1):
        tables.store(target, reducer.identity(tables.job.columns.vectors), constant(0, tables.position))
    share = Tasks(part, part + 1, tables.parts).share_of(tables.job.entries.total)
    for job, shared, first, end in _stretches(tables, column, *share):
        if shared is not None:
            with when(shared < targets.limit):
                run, (state, witness) = job.abreast(first, end), tables.load(shared)
                witness = tables.joined(witness, tables.witness_of(first, end))
                tables.store(shared, reducer.combine(state, run), witness)
            continue
        for entry in loop(first, end):
            target = targets.read(entry)
            state, witness = tables.load(target)
            witness = tables.joined(witness, tables.witness_of(entry, entry + 1))
            tables.store(target, job.absorb(state, entry, column), witness)


def accumulate(whole: Tables, tasks: Tasks) -> None:
    """A task is a part of a tile."""
    for task in loop(tasks.first, tasks.end):
        tile, part = unravel(task, whole.parts)
        tables, column = whole.on_tile(tile)
        _fill(tables.table(task), column, part)


def merge(whole: Tables, tasks: Tasks) -> None:
    for tile, first, end in shares(whole.tiles, whole.targets.limit, tasks):
        tables, column = whole.on_tile(tile)
        for target in loop(first, end):
            total, seen = map(Variable, tables.table(tile * whole.parts).load(target))
            for part in loop(1, whole.parts):
                state, witness = tables.table(tile * whole.parts + part).load(target)
                total.value = tables.job.reducer.combine(total.value, state)
                seen.value = tables.joined(seen.value, witness)
            tables.write(target, column, total.value, seen.value)


def reduce(whole: Tables, tasks: Tasks) -> None:
    """A task is a whole tile, so each thread needs just one table, in its scratch memory."""
    for tile in loop(tasks.first, tasks.end):
        tables, column = whole.on_tile(tile)
        _fill(tables, column, constant(0, DType.int64))
        for target in loop(0, whole.targets.limit):
            tables.write(target, column, *tables.load(target))
