"""How the columns of a row are laid over the lanes of vectors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flashpool._core.geometry import ceil_divide
from flashpool._cpu.reducers import Reducer
from flashpool._cpu.segments.sheets import NARROW, Rows
from flashpool._jit.control import loop
from flashpool._jit.floats import convert
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed
from flashpool._jit.memory import CACHE_LINE
from flashpool._jit.values import Operand, Value, Width

MOST_STREAMS = 16
"""The columns of a tile, if each is read from a place of its own."""


class Columns(NamedTuple):
    """How a row is cut into tiles, each of which fills the registers once.

    A tile's last vector, and a row's last tile, start early enough to end with the row. A few columns are
    then computed twice, but no load or store needs a mask, and none leaves its row.
    """

    width: Operand  # compiled in if the row is narrow
    vectors: Width
    span: Operand  # the columns of a tile
    is_single: bool
    straddles: bool  # a tile need not start where a cache line does

    @classmethod
    def of(
        cls, width: int, reducer: Reducer, isa: InstructionSet, most_lanes: int | None = None
    ) -> "Columns":
        lanes = min(isa.lanes(reducer.lane), 1 << (width.bit_length() - 1), most_lanes or width)
        needed = ceil_divide(width, lanes)
        if width <= NARROW:
            return cls(Fixed(width), Width(lanes, needed), Fixed(width), True, False)
        most = max(isa.registers // 2 // len(reducer.members) // (2 if reducer.is_costly else 1), 1)
        tiles = ceil_divide(needed, most)
        vectors = Width(lanes, ceil_divide(needed, tiles))
        straddles = width * reducer.dtype.itemsize % CACHE_LINE != 0
        return cls(width, vectors, min(width, vectors.total), tiles == 1, straddles)

    @classmethod
    def in_tiles_of(cls, most: int, width: int, lanes: int) -> "Columns":
        """Every tile has the same power of two of columns."""
        span = 1 << (min(most, width).bit_length() - 1)
        vectors = Width(min(lanes, span), ceil_divide(span, lanes))
        return cls(Fixed(span) if span == width else width, vectors, Fixed(span), span == width, False)

    @property
    def number(self) -> Operand:
        """Of tiles."""
        return 1 if self.is_single else ceil_divide(self.width, self.span)

    def tile(self, number: Operand) -> Operand:
        """A tile's first column."""
        return 0 if self.is_single else (number * self.span).clamp(max=self.width - self.span)

    @property
    def is_narrow(self) -> bool:
        return isinstance(self.width, int) and self.width <= NARROW

    @property
    def is_staged(self) -> bool:
        """To a kernel: whether it is `in_tiles_of` several columns, a few rows of which can be transposed."""
        return isinstance(self.span, int) and self.span > NARROW

    def tiles(self) -> Iterator[Operand]:
        if self.is_single:
            yield 0
        else:
            for column in loop(0, self.width, self.span):
                yield column.clamp(max=self.width - self.span)

    def _starts(self) -> list[Operand]:
        lanes = self.vectors.lanes
        last = self.span - lanes if self.is_single else self.vectors.total - lanes
        return [*range(0, self.vectors.total - lanes, lanes), last]

    def load(
        self, tensors: Sequence[Rows], row: Operand, column: Operand, vectors: slice = slice(None)
    ) -> tuple[Value, ...]:
        return tuple(each.load(row, column, self._starts()[vectors], self.vectors.lanes) for each in tensors)

    def store(self, tensors: Sequence[Rows], row: Operand, column: Operand, values: Sequence[Value]) -> None:
        for tensor, value in zip(tensors, values, strict=True):
            tensor.store(row, column, self._starts(), convert(value, tensor.dtype))

    def prefetch(self, tensors: Sequence[Rows], row: Operand, column: Operand) -> None:
        for tile in (each.at(row, column) for each in tensors if each.is_dense):
            tile.prefetch(0, self.vectors.total)
            if self.straddles:
                tile.prefetch(self.span - 1, 1)
