"""A pass in which each target has the one entry of its own number, as backward does without a gather."""

from flashpool._cpu.reducers import Place
from flashpool._cpu.segments.arguments import Tasks
from flashpool._cpu.segments.job import RowJob
from flashpool._cpu.segments.sheets import Batch
from flashpool._cpu.segments.transposing import staged
from flashpool._jit.control import both, loop
from flashpool._jit.values import Operand, Value


def _write(job: RowJob, target: Value, column: Operand) -> None:
    assert job.entries.sources is not None
    for counts in both(job.entries.sources.counts(target)):
        if not counts:
            job.write_empty(target, column)
            continue
        if not job.columns.is_narrow:
            job.prefetch(target, column)
        job.write(
            target, column, job.absorb(job.reducer.identity(job.columns.vectors), target, column), Place()
        )


def spread(whole: RowJob, tasks: Tasks) -> None:
    sheets, columns = whole.sheets, whole.columns
    for batch, low, high in Batch.shares(sheets.number, sheets.together, whole.entries.total, tasks):
        for sheet, first, end in batch.blocks(low, high):
            job = sheets.select(sheet, whole)
            if not columns.is_staged:
                for target in loop(first, end):
                    for column in columns.tiles():
                        _write(job, target, column)
                continue
            for column in columns.tiles():
                for companions, results, start, stop in staged(
                    job.companions, job.results, columns, column, first, end
                ):
                    for target in loop(start, stop):
                        _write(job._replace(companions=companions, results=results), target, column)
