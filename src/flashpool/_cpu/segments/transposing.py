"""Makes dense rows of an array whose columns lie far apart, as they do if its last axis counts the rows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flashpool._cpu.segments.arguments import Tasks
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


def _stage(source: Rows, span: int, column: Operand, first: Value, end: Value) -> Rows:
    """A copy on the stack that stands for some rows of a tile."""
    copy, block = Buffer.on_stack(source.dtype, STAGED_ROWS * span), BLOCK_BYTES // source.dtype.itemsize
    lanes, whole = min(current().isa.lanes(source.dtype), span), first
    if lanes >= block:
        whole = end - ((end - first) & (block - 1))
        for line in range(span):
            source.at(first + BYTES_AHEAD // source.dtype.itemsize, column + line).prefetch(0, STAGED_ROWS)
        for row in loop(first, whole, block):
            for start in range(0, span, lanes):
                lines = [source.at(row, column + start + line).load(0, Width(block)) for line in range(lanes)]
                for number, vector in enumerate(transpose(lines)):
                    copy.store((row - first + number) * span + start, vector)
    for row in loop(whole, end):
        for line in loop(0, span):
            copy.store((row - first) * span + line, source.at(row, column + line).load(0))
    return Rows(copy.at(0 - (first * span + column)), span)


def staged(
    sources: Sequence[Rows], columns: Columns, column: Operand, first: Value, end: Value
) -> Iterator[tuple[tuple[Rows, ...], Value, Value]]:
    """Loops over some rows of a tile, and yields sources in which those that were transposed are dense."""
    is_staged = [each.is_transposed for each in sources]
    if not any(is_staged) or columns.is_narrow or not isinstance(columns.span, int):
        yield tuple(sources), first, end
        return
    for start in loop(first, end, STAGED_ROWS):
        stop = (start + STAGED_ROWS).clamp(max=end)
        pairs = zip(sources, is_staged, strict=True)
        yield (
            tuple(_stage(each, columns.span, column, start, stop) if does else each for each, does in pairs),
            start,
            stop,
        )


class Packing(NamedTuple):
    columns: Columns
    sheets: Sheets
    rows: Operand
    source: Rows
    copy: Rows


def pack(whole: Packing, tasks: Tasks) -> None:
    """Copies all the rows, for a kernel that will read each of them several times and in no order."""
    columns = whole.columns
    for sheet, first, end in shares(whole.sheets.number, whole.rows, tasks):
        source, copy = whole.sheets.select(sheet, (whole.source, whole.copy))
        for column in columns.tiles():
            for sources, start, stop in staged([source], columns, column, first, end):
                for row in loop(start, stop):
                    columns.store([copy], row, column, columns.load(sources, row, column))
