"""Walks over windows that several strategies share, and the arithmetic of cutting work into blocks."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from flashpool._core.geometry import ceil_divide, larger, smaller
from flashpool._cpu.reducers import Reducer, State
from flashpool._cpu.shared.axes import Span
from flashpool._jit.control import Variable, loop
from flashpool._jit.launch import unfixed
from flashpool._jit.values import Operand, Value, Width

BLOCKED_TERMS = 64


class Blocks(NamedTuple):
    """`total` items in `number` blocks of `size`, the last of which takes what is left."""

    total: Operand
    size: Operand
    number: Operand

    @staticmethod
    def of(total: int, limit: int, multiple: int = 1) -> "Blocks":
        """Blocks of about equal size, near `limit` and a multiple of `multiple`."""
        size = round_up(ceil_divide(total, ceil_divide(total, larger(limit, 1))), multiple)
        return Blocks(unfixed(total), size, ceil_divide(unfixed(total), size))

    def bounds(self, block: Operand) -> tuple[Any, Any]:
        first = block * self.size
        return first, smaller(first + self.size, self.total)


class Cuts(NamedTuple):
    """`total` items in `number` tiles that differ by one item at most, so that none is a sliver."""

    total: Operand
    number: Operand

    @staticmethod
    def of(total: int, least: int) -> "Cuts":
        return Cuts(unfixed(total), larger(unfixed(total) // larger(least, 1), 1))

    def bounds(self, tile: Value) -> tuple[Value, Value]:
        return self.total * tile // self.number, self.total * (tile + 1) // self.number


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


def fold_in_blocks(
    reducer: Reducer, width: Width, count: Value, element: Callable[[Value], State], ways: int = 1
) -> State:
    """Combines `element(number)` over a long range.

    It combines `ways` elements with each other before they meet the total, so that fewer operations wait for
    the one before. It also starts a new total for each block, so that a sum rounds less.
    """
    total, size = Variable(reducer.identity(width)), BLOCKED_TERMS * ways
    for first in loop(0, count, size):
        block, end = Variable(reducer.identity(width)), smaller(first + size, count)
        whole = end // ways * ways
        for number in loop(first, whole, ways):
            terms = [element(number + way) for way in range(ways)]
            block.value = reducer.combine(block.value, functools.reduce(reducer.combine, terms))
        for number in loop(whole, end) if ways > 1 else ():
            block.value = reducer.combine(block.value, element(number))
        total.value = reducer.combine(total.value, block.value)
    return total.value


def chain_of_blocks(count: int, ways: int = 1) -> int:
    """A bound on how many times `fold_in_blocks` combines any one element."""
    return min(count // ways, BLOCKED_TERMS) + 2 * ways + count // (BLOCKED_TERMS * ways)
