"""Reads and writes arrays of any strides, with their rows along any axis, as a stack of matrices.

One axis of a row supplies the *columns*, which go in the lanes. The others count *sheets*, which kernels loop
over. Axes that follow each other in every array are as good as one:

    shape (8, 1000, 4, 16), rows along axis 1       8 sheets of 64 columns
    x[:, :, :8] of shape (1000, 4, 16)              4 sheets of 8 columns, with rows 64 apart
    shape (32, 1000), rows along axis 1             1 sheet of 32 columns that lie 1000 apart, or 32 of 1
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from flashpool._core.geometry import ceil_divide, smaller
from flashpool._cpu.segments.arguments import Count, Memory, Numbers, Stored, Tasks
from flashpool._jit.control import loop, unravel
from flashpool._jit.launch import Fixed
from flashpool._jit.shuffles import pick
from flashpool._jit.values import Operand, Value, Width, side_by_side

NARROW = 4
"""A row of up to so many columns cannot fill a vector, and costs less to reduce than to sort."""
TOGETHER = 16
ROWS_PER_TURN = 64


class Stride(NamedTuple):
    """An axis before that of the rows steps over all of them, and their count is read as a kernel runs."""

    factor: Operand
    rows: Operand = Fixed(1)

    @property
    def elements(self) -> Operand:
        return self.factor * self.rows

    def is_fixed_at(self, elements: int) -> bool:
        return all(isinstance(each, int) for each in self) and self.elements == elements


_NONE, _UNIT = Stride(Fixed(0)), Stride(Fixed(1))


class Rows(NamedTuple):
    """An array as a kernel takes it."""

    memory: Stored
    pitch: Operand  # from one row to the next
    step: Stride = _UNIT  # from one column to the next
    strides: tuple[Stride, ...] = ()  # along each axis that counts sheets
    repeats: Operand | None = None  # each number stands for so many columns, which are whole vectors

    @property
    def dtype(self) -> Any:
        return self.memory.dtype

    @property
    def is_dense(self) -> bool:
        """Whether its columns are neighbours."""
        return self.step.is_fixed_at(1)

    @property
    def is_transposed(self) -> bool:
        """Whether its rows are neighbours, and its columns are not."""
        return self.has_pitch(1) and not self.is_dense

    @property
    def has_gaps(self) -> bool:
        """Between its columns."""
        return not (self.is_dense or self.step.is_fixed_at(0))

    def has_pitch(self, elements: int) -> bool:
        """To a kernel, only one that is compiled in is known."""
        return isinstance(self.pitch, int) and self.pitch == elements

    def on_sheet(self, position: Sequence[Operand]) -> "Rows":
        start = sum(each * stride.elements for each, stride in zip(position, self.strides, strict=False))
        return self._replace(memory=self.memory.at(start), strides=())

    def at(self, row: Operand, column: Operand) -> Stored:
        column = column if self.repeats is None else column // self.repeats
        return self.memory.at(row * self.pitch + column * self.step.elements)

    def load(self, row: Operand, column: Operand, starts: Sequence[Operand], lanes: int) -> Value:
        """A vector from each of the `starts`, which count from that column."""
        tile, step, vector = self.at(row, column), self.step.elements, Width(lanes)
        if self.repeats is not None or self.step.is_fixed_at(0):
            return side_by_side([self.at(row, column + start).load(0).broadcast(vector) for start in starts])
        if self.is_dense or lanes == 1:
            return side_by_side([tile.load(start * step, vector) for start in starts])
        return side_by_side([tile.at(start * step).spaced(step, lanes) for start in starts])

    def store(self, row: Operand, column: Operand, starts: Sequence[Operand], value: Value) -> None:
        tile, step = self.at(row, column), self.step.elements
        for start, register in zip(starts, value.registers, strict=True):
            if self.is_dense or value.lanes == 1:
                tile.store(start * step, register)
                continue
            for lane in range(value.lanes):
                tile.store((start + lane) * step, pick(register, [lane]))


class Sheets(NamedTuple):
    sizes: tuple[Operand, ...] = ()
    together: int = Fixed(1)  # in a `Batch`

    @property
    def number(self) -> Operand:
        return math.prod(self.sizes)

    def position(self, sheet: Operand) -> list[Operand]:
        return unravel(sheet, *self.sizes[1:]) if self.sizes else []

    def select(self, sheet: Operand, tree: Any) -> Any:
        """A tree of a kernel's arguments, with each of its `Rows` at the start of one sheet."""
        return _on_sheet(tree, self.position(sheet)) if self.sizes else tree


def _on_sheet(tree: Any, position: Sequence[Operand]) -> Any:
    if isinstance(tree, Rows):
        return tree.on_sheet(position)
    if isinstance(tree, Numbers) and tree.strides:
        start = Rows(tree.memory, 0, strides=tree.strides).on_sheet(position)
        return tree._replace(memory=start.memory, strides=())
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), [_on_sheet(each, position) for each in tree])
    return tree


def shares(number: Operand, effort: Operand, tasks: Tasks) -> Iterator[tuple[Operand, Value, Value]]:
    """Loops over those of some equal jobs that a thread has a share of, and yields that share's bounds."""
    low, high = tasks.share_of(number * effort)
    if isinstance(number, int) and number == 1:
        yield 0, low, high
        return
    for job in loop(low // effort, ceil_divide(high, effort)):
        yield job, (low - job * effort).clamp(min=0), (high - job * effort).clamp(max=effort)


class Batch(NamedTuple):
    """Tiles or sheets that share cache lines. They take turns, so that each line is fetched once."""

    first: Operand
    end: Operand
    is_single: bool

    @classmethod
    def numbered(cls, number: Operand, members: Operand, together: int) -> "Batch":
        return cls(number * together, smaller((number + 1) * together, members), together == 1)

    @classmethod
    def shares(
        cls, members: Operand, together: int, effort: Operand, tasks: Tasks
    ) -> Iterator[tuple["Batch", Value, Value]]:
        for number, low, high in shares(ceil_divide(members, together), effort, tasks):
            yield cls.numbered(number, members, together), low, high

    def members(self) -> Iterator[Operand]:
        yield from [self.first] if self.is_single else loop(self.first, self.end)

    def blocks(self, first: Value, end: Value) -> Iterator[tuple[Operand, Value, Value]]:
        """Loops over the members, each time with the bounds of a few of these rows."""
        if self.is_single:
            yield self.first, first, end
            return
        for start in loop(first, end, ROWS_PER_TURN):
            for member in self.members():
                yield member, start, (start + ROWS_PER_TURN).clamp(max=end)


class Strided(NamedTuple):
    """An array as the planner knows it, before it has chosen the columns."""

    memory: Memory
    pitch: int
    strides: tuple[Stride, ...]  # along each axis of a row, and 0 where it is broadcast

    @classmethod
    def dense(cls, memory: Memory, row_shape: Sequence[int], dim: int, rows: Count | int) -> "Strided":
        strides = [
            _NONE if size == 1 else Stride(math.prod(row_shape[axis + 1 :]), rows if axis < dim else Fixed(1))
            for axis, size in enumerate(row_shape)
        ]
        return cls(memory, math.prod(row_shape[dim:]), tuple(strides))

    @classmethod
    def view(cls, memory: Memory, strides: Sequence[int], dim: int) -> "Strided":
        return cls(memory, strides[dim], tuple(map(Stride, (*strides[:dim], *strides[dim + 1 :]))))


def _distance(stride: Stride) -> tuple[bool, bool, int]:
    """Sorts the axes as they lie in memory, from the innermost. A broadcast one comes last."""
    return stride.factor == 0, isinstance(stride.rows, Count), abs(stride.factor)


def _follows(inner: Stride, size: int, outer: Stride) -> bool:
    return bool(outer.factor == inner.factor * size and outer.rows == inner.rows)


def _compiled_in(number: int) -> Operand:
    return Fixed(number) if 0 <= number <= NARROW else number


class Frame:
    """The columns and the sheets of one kernel. They follow the first array's order in memory."""

    def __init__(self, row_shape: Sequence[int], arrays: Sequence[Strided]) -> None:
        axes = [axis for axis, size in enumerate(row_shape) if size != 1]
        self._runs: list[tuple[int, int]] = []  # the innermost axis of each run of them, and the run's size
        for axis in sorted(reversed(axes), key=lambda axis: _distance(arrays[0].strides[axis])):
            inner, size = self._runs[-1] if self._runs else (axis, 0)
            if size and all(_follows(each.strides[inner], size, each.strides[axis]) for each in arrays):
                self._runs[-1] = inner, size * row_shape[axis]
            else:
                self._runs.append((axis, row_shape[axis]))
        self._columns, self._runs, self._first = self._runs[:1], self._runs[1:], arrays[0]

    def drop_columns(self) -> None:
        """Makes each column a sheet."""
        self._columns, self._runs = [], self._columns + self._runs

    @property
    def width(self) -> int:
        return math.prod(size for _, size in self._columns)

    @property
    def sheets(self) -> Sheets:
        sizes = tuple(size for _, size in reversed(self._runs))
        if not self._runs or self.width > NARROW:
            return Sheets(sizes)
        stride = self._first.strides[self._runs[0][0]]
        lies_within_rows = not isinstance(stride.rows, Count) and abs(stride.factor) < abs(self._first.pitch)
        return Sheets(sizes, Fixed(TOGETHER if lies_within_rows else 1))

    def rows(self, array: Strided) -> Rows:
        step = array.strides[self._columns[0][0]] if self._columns else _UNIT
        step = _NONE if step.factor == 0 else _UNIT if step == _UNIT else step
        strides = tuple(array.strides[axis] for axis, _ in reversed(self._runs))
        return Rows(array.memory, _compiled_in(array.pitch), step, strides)

    def temporary(self, memory: Memory, rows: int) -> Rows:
        """An array with so many dense rows in each sheet."""
        sizes = self.sheets.sizes
        strides = [Stride(math.prod(sizes[axis + 1 :]) * rows * self.width) for axis in range(len(sizes))]
        return Rows(memory, _compiled_in(self.width), _UNIT, tuple(strides))
