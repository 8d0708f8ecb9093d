"""Selection networks: fixed sequences of comparisons that find some ranks of several windows at once.

Elements that lie in the same windows form a class, which is sorted once for all of them. The windows are then
halved. Classes that a half cannot tell apart are merged, and so on until single windows are left. For four
windows of six along a row:

    elements    a b c d e f g h i
    windows 0-3       d e f            sorted once
    windows 0-1   b c d e f g          merges b, c and g into that
    window 0    a b c d e f            merges a into that

An element is dropped as soon as too many others lie on one side of it, and no step is kept that the wanted
ranks do not depend on. The idea is from Andrew Adams, "Fast median filters using separable sorting networks",
2021.

A wire carries a *block* of elements in ascending order. A network that merges single elements also merges
blocks, if each comparison becomes the merge of two blocks into a low one and a high one.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from flashpool._core.geometry import ceil_divide
from flashpool._jit.values import Value, intrinsic

Wires: TypeAlias = tuple[int, ...]
"""In ascending order of their values. Step `n` has the wire `2 * n`, and if it merges, `2 * n + 1` too."""


def extreme(kind: str, left: Value, right: Value) -> Value:
    return intrinsic(kind, left, right, is_veiled=True)


class Step(NamedTuple):
    """Merges two wires, or else sorts some elements into a block, which it fills up with the highest key."""

    merges: bool
    operands: tuple[int, ...]


class Run(NamedTuple):
    """`size` elements in order, of which the wires hold those from number `first` on that may be wanted."""

    wires: Wires
    first: int
    size: int


class Network(NamedTuple):
    steps: dict[int, Step]  # in an order in which they can be worked out
    needed: set[int]  # the wires that are read
    outputs: list[Run]  # of each window
    ends: list[int]  # a window's output is made by steps with lower numbers than this

    @property
    def operations(self) -> int:
        """The minima and maxima, if a block is one element."""
        return sum(self.steps[wire // 2].merges for wire in self.needed)

    def run(self, read: Callable[[int], Value], compare: Callable[..., Value] = extreme) -> list[list[Value]]:
        """The wanted ranks of each window, if a block is one element."""
        values: dict[int, Value] = {}
        for number, (merges, operands) in self.steps.items():
            for wire, kind in (2 * number, "smin"), (2 * number + 1, "smax"):
                if wire in self.needed:
                    values[wire] = compare(kind, *map(values.get, operands)) if merges else read(*operands)
        return [[values[wire] for wire in output.wires] for output in self.outputs]


def exchange(left: Value, right: Value) -> tuple[Value, Value]:
    return extreme("smin", left, right), extreme("smax", left, right)


def merged(left: Sequence, right: Sequence, order: Callable[..., tuple]) -> tuple:  # type: ignore[type-arg]
    """Batcher's odd-even merge, which takes lists of any lengths. `order` puts two items in order."""
    if not left or not right:
        return (*left, *right)
    if len(left) == len(right) == 1:
        return order(*left, *right)
    evens, odds = merged(left[::2], right[::2], order), merged(left[1::2], right[1::2], order)
    result = [evens[0]]
    for odd, even in zip(odds, evens[1:], strict=False):
        result += order(odd, even)
    return (*result, *odds[len(evens) - 1 :], *evens[len(odds) + 1 :])


def in_order(keys: Sequence[Value]) -> Sequence[Value]:
    half = len(keys) // 2
    return merged(in_order(keys[:half]), in_order(keys[half:]), exchange) if half else keys


class _Class(NamedTuple):
    runs: list[Run]
    unsorted: list[int]


class _Builder:
    def __init__(self, size: int, ranks: range, block: int) -> None:
        self._size, self._ranks, self._block = size, ranks, block
        self.numbers: dict[tuple[bool, tuple[int, ...]], int] = {}
        self.outputs: list[Run] = []
        self.ends: list[int] = []

    def _step(self, merges: bool, operands: tuple[int, ...]) -> int:
        """A step that is asked for twice is made once."""
        return 2 * self.numbers.setdefault((merges, operands), len(self.numbers))

    def given(self, elements: Sequence[int]) -> Run:
        return Run(tuple(self._step(False, (element,)) for element in elements), 0, len(elements))

    def _order(self, left: int, right: int) -> Wires:
        low = self._step(True, (left, right))
        return low, low + 1

    def _merge(self, left: Run, right: Run) -> Run:
        first, size = left.first + right.first, left.size + right.size
        # The rest of a window can raise an element's rank by no more than its own number.
        dropped = max(self._ranks.start - (self._size - size) - first, 0) // self._block
        end = ceil_divide(min(size, self._ranks.stop) - first, self._block)
        wires = merged(left.wires, right.wires, self._order)[dropped:end]
        return Run(wires, first + dropped * self._block, size)

    def _sort(self, members: _Class, is_last: bool) -> _Class:
        """Elements that do not fill a block wait for others, unless this is their last chance."""
        runs, unsorted = members
        count = len(unsorted) if is_last else len(unsorted) // self._block * self._block
        blocks = (tuple(unsorted[first : first + self._block]) for first in range(0, count, self._block))
        runs = runs + [Run((self._step(False, block),), 0, len(block)) for block in blocks]
        queue = sorted((run.size, run) for run in runs)
        while len(queue) > 1:
            run = self._merge(heapq.heappop(queue)[1], heapq.heappop(queue)[1])
            heapq.heappush(queue, (run.size, run))
        return _Class([run for _, run in queue], unsorted[count:])

    def select(self, classes: Iterable[tuple[int, _Class]], windows: int) -> None:
        """Each class comes with a bit for each of the windows that hold it. Higher bits are ignored."""
        joined: dict[int, _Class] = defaultdict(lambda: _Class([], []))
        for holders, (runs, unsorted) in classes:
            if holders := holders % 2**windows:
                joined[holders].runs.extend(runs)
                joined[holders].unsorted.extend(unsorted)
        if windows == 1:
            self.outputs += self._sort(joined[1], is_last=True).runs
            self.ends.append(len(self.numbers))
            return
        half = windows // 2
        for holders, members in joined.items():
            if holders % 2**half and holders >> half:
                joined[holders] = self._sort(members, is_last=False)
        self.select(joined.items(), half)
        self.select(((holders >> half, members) for holders, members in joined.items()), windows - half)


def network(
    taps: Sequence[int], corners: Sequence[int], ranks: range, block: int = 1, presorted: int = 0
) -> Network:
    """For a window at each corner, whose elements are `corner + tap`. Neighbours in the list share most.

    Elements may come `presorted` in runs of that many, each of which a window holds wholly or not at all.
    """
    holders: dict[int, int] = defaultdict(int)
    for window, corner in enumerate(corners):
        for tap in taps:
            holders[corner + tap] |= 1 << window
    builder, elements = _Builder(len(taps), ranks, block), sorted(holders)
    if presorted:
        runs = (elements[first : first + presorted] for first in range(0, len(elements), presorted))
        classes = [(holders[run[0]], _Class([builder.given(run)], [])) for run in runs]
    else:
        classes = [(holders[element], _Class([], [element])) for element in elements]
    builder.select(classes, len(corners))
    needed, steps = {wire for output in builder.outputs for wire in output.wires}, []
    for (merges, operands), number in reversed(builder.numbers.items()):
        if 2 * number in needed or 2 * number + 1 in needed:
            steps.append((number, Step(merges, operands)))
            needed.update(operands if merges else ())
    return Network(dict(reversed(steps)), needed, builder.outputs, builder.ends)
