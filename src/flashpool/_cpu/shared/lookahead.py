"""Prefetching for kernels that cross a tile strip by strip, and so not in the order of memory."""

from flashpool._jit.control import Variable, when
from flashpool._jit.values import Operand, Value, typed


class Lookahead:
    """Gives the offsets to prefetch in the next tile: one for each load that the strips make in this one.

    They go row by row, since main memory is slower to prefetch in the order of the strips. The rows have
    `length` elements, and start `pitch` apart. With no `length`, each offset is `pitch` after the last.
    """

    def __init__(self, corner: Operand, pitch: Operand, length: Operand | None = None) -> None:
        self._length, self._pitch = length, pitch
        self._offset, self._row = Variable(typed(corner)), Variable(typed(corner))

    def step(self, count: int) -> Value:
        """The offset of the next `count` elements."""
        offset: Value = self._offset.value
        self._offset.value = offset + count
        with when(self._length is None or self._offset.value - self._row.value >= self._length):
            self._offset.value = self._row.value = self._row.value + self._pitch
        return offset
