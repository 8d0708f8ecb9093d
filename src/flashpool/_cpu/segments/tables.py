"""Reduces narrow rows without sorting them, since moving such a row costs as much as reducing it.

The entries are cut into parts. Each part has a table with a record for every target, into which its entries
are absorbed as they come. `merge` then combines a target's records in the order of the parts. The number of
parts depends on the problem alone, so threads never change the order of a sum.
"""

from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._cpu.reducers import Place, State
from flashpool._cpu.segments.arguments import Numbers, Stored, Tasks
from flashpool._cpu.segments.job import RowJob
from flashpool._jit.control import Variable, both, loop
from flashpool._jit.memory import Buffer, Table
from flashpool._jit.values import Operand, Value, constant, where


def record_bytes(job: RowJob, position: DType) -> int:
    return job.columns.vectors.total * sum(each.itemsize for each in job.reducer.members) + position.itemsize


class Tables(NamedTuple):
    """A record is a state and a *witness*, which is 0 until the target has an entry.

    The witness counts the entries. For a reducer that tags, it says how far the first is from the last item.
    """

    job: RowJob
    targets: Numbers  # of each entry
    parts: Operand
    memory: Stored  # of bytes
    position: DType  # of a witness

    def _record(self, part: Operand, target: Value) -> tuple[Table, Buffer]:
        record = self.memory.at((part * self.targets.limit + target) * record_bytes(self.job, self.position))
        members = []
        for dtype in self.job.reducer.members:
            members.append(Buffer(record.pointer, dtype))
            record = record.at(self.job.columns.vectors.total * dtype.itemsize)
        return Table(members), Buffer(record.pointer, self.position)

    def load(self, part: Operand, target: Value) -> tuple[State, Value]:
        members, witness = self._record(part, target)
        return members.load(0, self.job.columns.vectors), witness.load(0)

    def store(self, part: Operand, target: Value, state: State, witness: Value) -> None:
        members, slot = self._record(part, target)
        members.store(0, state)
        slot.store(0, witness)

    def witness_of(self, first: Value, end: Value) -> Value:
        return ((self.job.entries.total if self.job.reducer.needs.tag else end) - first).to(self.position)

    def joined(self, earlier: Value, later: Value) -> Value:
        return where(earlier > later, earlier, later) if self.job.reducer.needs.tag else earlier + later


def accumulate(tables: Tables, tasks: Tasks) -> None:
    job, reducer = tables.job, tables.job.reducer
    for part in loop(tasks.first, tasks.end):
        for target in loop(0, tables.targets.limit):
            tables.store(part, target, reducer.identity(job.columns.vectors), constant(0, tables.position))
        share = Tasks(part, part + 1, tables.parts).share_of(job.entries.total)
        for shared, first, end in tables.targets.runs(*share) if job.goes_abreast else [(None, *share)]:
            if shared is not None:
                run, (state, witness) = job.abreast(first, end), tables.load(part, shared)
                witness = tables.joined(witness, tables.witness_of(first, end))
                tables.store(part, shared, reducer.combine(state, run), witness)
                continue
            for entry in loop(first, end):
                target = tables.targets.read(entry)
                state, witness = tables.load(part, target)
                witness = tables.joined(witness, tables.witness_of(entry, entry + 1))
                tables.store(part, target, job.absorb(state, entry, 0), witness)


def merge(tables: Tables, tasks: Tasks) -> None:
    job = tables.job
    for target in loop(*tasks.share_of(tables.targets.limit)):
        total, seen = map(Variable, tables.load(0, target))
        for part in loop(1, tables.parts):
            state, witness = tables.load(part, target)
            total.value, seen.value = (
                job.reducer.combine(total.value, state),
                tables.joined(seen.value, witness),
            )
        witness = seen.value.to(DType.int64)
        for is_empty in both(witness == 0):
            if is_empty:
                job.write_empty(target, 0)
            else:
                job.write(target, 0, total.value, Place(first=job.entries.total - witness, divisor=witness))
