"""How each array of a call lies in memory, and the steps that copy one whose layout would cost more."""

from collections.abc import Sequence

from flashpool._core.reductions import Saves
from flashpool._core.segments.operations import SegmentOperation
from flashpool._core.segments.problem import SegmentProblem
from flashpool._cpu.recipes import Variant
from flashpool._cpu.segments import transposing
from flashpool._cpu.segments.arguments import Count, Memory, Numbers
from flashpool._cpu.segments.columns import MOST_STREAMS, Columns
from flashpool._cpu.segments.grouping import Grouping
from flashpool._cpu.segments.sheets import NARROW, Frame, Rows, Strided


class Layouts(Grouping):
    def __init__(self, operation: SegmentOperation, problem: SegmentProblem, variant: Variant) -> None:
        super().__init__(operation, problem, variant.threads)
        self.isa, self.strides = variant.isa, variant.strides

    @property
    def _routes(self) -> bool:
        """Whether backward follows a record of winners."""
        return self.problem.reduction.saves is Saves.WINNERS

    def _dense(self, memory: Memory, rows: Count) -> Strided:
        return Strided.dense(memory, self.problem.row_shape, self.problem.dim, rows)

    def _arrays(self, *names: str) -> list[Strided]:
        """Those that the call has."""
        return [self._array(name) for name in names if name in self.tensors]

    def _array(self, name: str) -> Strided:
        if name == "input" and self.strides is not None:
            return Strided.view(self.tensors[name], self.strides, self.problem.dim)
        is_pooled = name in ("pooled", "winners", "gradient") or (name == "saved" and self._routes)
        return self._dense(self.tensors[name], Count.SEGMENTS if is_pooled else Count.ROWS)

    def _weights(self, name: str) -> Strided | None:
        row_shape, axes = self.problem.row_shape, self.problem.weighted_axes
        shape = (*row_shape[:axes], *[1] * (len(row_shape) - axes))
        return Strided.dense(self.tensors[name], shape, 0, Count.ITEMS) if name in self.tensors else None

    def _frame(self, arrays: Sequence[Strided | None]) -> Frame:
        present = [each for each in (*arrays, self._index_of_sheets) if each is not None]
        frame = Frame(self.problem.row_shape, present)
        if self._index_of_sheets is not None and not frame.rows(present[-1]).step.is_fixed_at(0):
            frame.drop_columns()
        return frame

    @property
    def _index_of_sheets(self) -> Strided | None:
        """An index that differs from one part of a row to another."""
        shape, dim = self.problem.index_shape, self.problem.dim
        return None if shape is None else Strided.dense(self.tensors["index"], shape, dim, Count.ITEMS)

    def _segments_on(self, frame: Frame) -> Numbers:
        numbers = self._segment_of_each()
        if self._index_of_sheets is None:
            return numbers
        rows = frame.rows(self._index_of_sheets)
        return numbers._replace(fields=rows.pitch, strides=rows.strides)

    def _copy_of(self, frame: Frame, array: Rows, rows: Count) -> Rows:
        """A temporary with dense columns."""
        length = self.most[rows] * self.problem.width
        return frame.temporary(self._temporary(array.dtype, length), self.most[rows])

    def _pack(self, frame: Frame, source: Rows, copy: Rows, rows: Count) -> None:
        columns = Columns.in_tiles_of(MOST_STREAMS, frame.width, self.isa.lanes(source.dtype))
        work = 2 * self.most[rows] * self.problem.width * source.dtype.itemsize
        self._add(
            "pack", transposing.pack, transposing.Packing(columns, frame.sheets, rows, source, copy), work
        )

    def _packed(self, frame: Frame, sources: Sequence[Rows], rows: Count) -> tuple[Rows, ...]:
        """With dense columns, unless so few rows are read that a copy would not repay itself."""
        packed = list(sources)
        for number, each in enumerate(sources):
            if each.has_gaps and frame.width > NARROW and 2 * self.problem.items >= self.most[rows]:
                packed[number] = self._copy_of(frame, each, rows)
                self._pack(frame, each, packed[number], rows)
        return tuple(packed)
