"""Walks over windows that several strategies share, and the arithmetic of cutting work into blocks."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from flashpool._backends.cpu.jit.control import Variable, loop
from flashpool._backends.cpu.jit.values import Operand, Width
from flashpool._backends.cpu.reducers import Reducer, State
from flashpool._backends.cpu.shared.axes import Span
from flashpool._core.geometry import ceil_divide, smaller


class Blocks(NamedTuple):
    """`total` items in `number` blocks of `size`, the last of which takes what is left."""

    total: Operand
    size: Operand
    number: Operand

    @staticmethod
    def of(total: int, limit: int, multiple: int = 1) -> "Blocks":
        """Blocks of about equal size, near `limit` and a multiple of `multiple`."""
        size = round_up(ceil_divide(total, ceil_divide(total, max(limit, 1))), multiple)
        return Blocks(int(total), size, ceil_divide(int(total), size))

    def bounds(self, block: Operand) -> tuple[Any, Any]:
        first = block * self.size
        return first, smaller(first + self.size, self.total)


def round_up(number: Operand, multiple: int) -> Any:
    return ceil_divide(number, multiple) * multiple


def lanes_for(count: int, most: int) -> int:
    """The narrowest of a full vector, a half and a quarter that holds `count` items."""
    return next(
        lanes for lanes in (max(most // 4, 2), max(most // 2, 2), most) if count <= lanes or lanes == most
    )


def registers_for(vectors: int, most: int) -> int:
    """How many of some vectors to take in step. A group's addresses and loops cost about one vector more."""
    return min(range(max(most, 1), 0, -1), key=lambda count: ceil_divide(vectors, count) * (count + 1))


def positions(spans: Sequence[Span]) -> Iterator[tuple[Any, ...]]:
    """Loops over every position of a box, in row-major order."""
    if not spans:
        yield ()
        return
    first, length, step = spans[0]
    for tap in loop(0, length):
        for rest in positions(spans[1:]):
            yield (first + tap * step, *rest)


def fold(
    reducer: Reducer, width: Width, spans: Sequence[Span], element: Callable[..., State], ordered: bool = True
) -> State:
    """Combines `element(*position)` over a box, unrolled if its lengths are constants."""
    if all(isinstance(span.length, int) for span in spans):
        axes = ([span.first + tap * span.step for tap in range(span.length)] for span in spans)
        return functools.reduce(
            functools.partial(reducer.combine, ordered=ordered),
            itertools.starmap(element, itertools.product(*axes)),
        )
    total = Variable(reducer.identity(width))
    for position in positions(spans):
        total.value = reducer.combine(total.value, element(*position), ordered)
    return total.value
