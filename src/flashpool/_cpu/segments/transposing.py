"""Gives kernels dense rows of an array whose columns lie far apart, as when its last axis counts rows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flashpool._cpu.segments.arguments import Stored, Tasks
from flashpool._cpu.segments.columns import Columns
from flashpool._cpu.segments.sheets import Rows, Sheets, shares
from flashpool._jit.control import loop
from flashpool._jit.function import current
from flashpool._jit.memory import Buffer
from flashpool._jit.shuffles import BLOCK_BYTES, transpose
from flashpool._jit.values import Operand, Value, Width

STAGED_ROWS = 32
"""So many rows of a tile are transposed at a time. It is a whole number of blocks for every dtype."""
BYTES_AHEAD = 384


class _Stage(NamedTuple):
    """A copy on the stack that stands for some rows of a tile."""

    real: Rows
    copy: Stored
    span: int
    column: Operand
    first: Value
    end: Value

    @property
    def rows(self) -> Rows:
        return Rows(self.copy.at(0 - (self.first * self.span + self.column)), self.span)

    @property
    def _block(self) -> int:
        size: int = BLOCK_BYTES // self.real.dtype.itemsize
        return size

    def _places(self, row: Operand, line: Operand) -> tuple[Stored, Stored]:
        return self.real.at(row, self.column + line), self.copy.at((row - self.first) * self.span + line)

    def _whole(self, rows: int) -> Value:
        """Where the last whole group of so many rows ends. It asks the cache for some that are to come."""
        if self.span < self._block:
            return self.first
        for line in range(self.span):
            self._places(self.first + BYTES_AHEAD // self.real.dtype.itemsize, line)[0].prefetch(
                0, STAGED_ROWS
            )
        return self.end - ((self.end - self.first) & (rows - 1))

    def _singly(self, first: Value) -> Iterator[tuple[Stored, Stored]]:
        for row in loop(first, self.end):
            for line in loop(0, self.span):
                yield self._places(row, line)

    def read(self) -> None:
        lanes, whole = min(current().isa.lanes(self.real.dtype), self.span), self._whole(self._block)
        for row in loop(self.first, whole, self._block) if whole is not self.first else ():
            for start in range(0, self.span, lanes):
                blocks = [
                    self._places(row, start + line)[0].load(0, Width(self._block)) for line in range(lanes)
                ]
                for number, vector in enumerate(transpose(blocks)):
                    self._places(row + number, start)[1].store(0, vector)
        for real, copy in self._singly(whole):
            copy.store(0, real.load(0))

    def write(self) -> None:
        lanes = min(current().isa.lanes(self.real.dtype), STAGED_ROWS)
        whole = self._whole(lanes)
        for row in loop(self.first, whole, lanes) if whole is not self.first else ():
            for line in loop(0, self.span, self._block):
                blocks = [
                    self._places(row + number, line)[1].load(0, Width(self._block)) for number in range(lanes)
                ]
                for number, vector in enumerate(transpose(blocks)):
                    self._places(row, line + number)[0].store(0, vector)
        for real, copy in self._singly(whole):
            real.store(0, copy.load(0))


def staged(
    read: Sequence[Rows], written: Sequence[Rows], columns: Columns, column: Operand, first: Value, end: Value
) -> Iterator[tuple[tuple[Rows, ...], tuple[Rows, ...], Value, Value]]:
    """Loops over some rows of a tile, and yields the arrays with those that were transposed made dense."""
    arrays = *read, *written
    if not (columns.is_staged and any(each.is_transposed for each in arrays)):
        yield tuple(read), tuple(written), first, end
        return
    for start in loop(first, end, STAGED_ROWS):
        bounds = columns.span, column, start, (start + STAGED_ROWS).clamp(max=end)
        stages = {
            number: _Stage(each, Buffer.on_stack(each.dtype, STAGED_ROWS * columns.span), *bounds)
            for number, each in enumerate(arrays)
            if each.is_transposed
        }
        for stage in [stage for number, stage in stages.items() if number < len(read)]:
            stage.read()
        dense = tuple(stages[number].rows if number in stages else each for number, each in enumerate(arrays))
        yield dense[: len(read)], dense[len(read) :], *bounds[2:]
        for stage in [stage for number, stage in stages.items() if number >= len(read)]:
            stage.write()


class Packing(NamedTuple):
    columns: Columns
    sheets: Sheets
    rows: Operand
    source: Rows
    copy: Rows


def pack(whole: Packing, tasks: Tasks) -> None:
    """Copies all the rows, for a kernel that takes them in no order, or all their columns at once."""
    columns = whole.columns
    for sheet, first, end in shares(whole.sheets.number, whole.rows, tasks):
        source, copy = whole.sheets.select(sheet, (whole.source, whole.copy))
        for column in columns.tiles():
            for sources, copies, start, stop in staged([source], [copy], columns, column, first, end):
                for row in loop(start, stop):
                    columns.store(copies, row, column, columns.load(sources, row, column))
