"""Selection networks: fixed sequences of minima and maxima that find some ranks of several windows at once.

A window is a set of lines, and a line is a few elements. Each line is sorted once, however many windows hold
it. The lines that all the windows hold are merged first. The windows are then halved, and each half merges in
the further lines that its own windows share, until single windows are left. An element is dropped as soon as
too many others lie on one side of it, and no operation is kept that the wanted ranks do not depend on. The
idea is from Andrew Adams, "Fast median filters using separable sorting networks", 2021.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

Element = TypeVar("Element")
Wires: TypeAlias = list[int]
"""The numbers of some nodes, in ascending order of their values."""


class Node(NamedTuple):
    """An input, which is element `right` of line `left`, or the "min" or "max" of two earlier nodes."""

    kind: str
    left: int
    right: int


class Network(NamedTuple):
    nodes: dict[int, Node]  # in an order in which they can be worked out
    outputs: list[Wires]  # the wanted ranks of each window

    @property
    def operations(self) -> int:
        return sum(node.kind != "input" for node in self.nodes.values())

    def run(
        self, read: Callable[[int, int], Element], compare: Callable[[str, Element, Element], Element]
    ) -> list[list[Element]]:
        values: dict[int, Element] = {}
        for number, (kind, left, right) in self.nodes.items():
            is_input = kind == "input"
            values[number] = read(left, right) if is_input else compare(kind, values[left], values[right])
        return [[values[wire] for wire in wires] for wires in self.outputs]


class _Builder:
    def __init__(self, length: int) -> None:
        self._length = length
        self.numbers: dict[Node, int] = {}

    def _wire(self, kind: str, left: int, right: int) -> int:
        """A node that is asked for twice is made once, which is how windows come to share a sorted line."""
        return self.numbers.setdefault(Node(kind, left, right), len(self.numbers))

    def _merge(self, left: Wires, right: Wires) -> Wires:
        """Batcher's odd-even merge, which takes lists of any lengths."""
        if not left or not right:
            return left + right
        if len(left) == len(right) == 1:
            return [self._wire("min", *left, *right), self._wire("max", *left, *right)]
        evens, odds = self._merge(left[::2], right[::2]), self._merge(left[1::2], right[1::2])
        merged = evens[:1]
        for number, odd in enumerate(odds, 1):
            merged += self._merge([odd], evens[number : number + 1])
        return merged + evens[len(odds) + 1 :]

    def _sort(self, inputs: Sequence[tuple[int, int]]) -> Wires:
        """Sorts elements of one line, or whole lines, which are then never cut."""
        if len(inputs) <= 1:
            return [self._wire("input", *place) for place in inputs]
        unit = self._length if len(inputs) > self._length else 1
        half = len(inputs) // unit // 2 * unit
        return self._merge(self._sort(inputs[:half]), self._sort(inputs[half:]))

    def select(self, windows: list[set[int]], core: Wires, ranks: range) -> list[Wires]:
        """The `ranks` of `core` together with each window's lines."""
        shared = set.intersection(*windows)
        inputs = [(line, element) for line in sorted(shared) for element in range(self._length)]
        core, windows = self._merge(core, self._sort(inputs)), [window - shared for window in windows]
        # What is still to come can raise an element's rank by no more than its own number.
        dropped = max(ranks.start - len(windows[0]) * self._length, 0)
        core, ranks = core[dropped : ranks.stop], range(ranks.start - dropped, ranks.stop - dropped)
        if len(windows) == 1:
            return [core]
        half = len(windows) // 2
        return self.select(windows[:half], core, ranks) + self.select(windows[half:], core, ranks)


@functools.lru_cache(64)
def network(windows: tuple[range, ...], length: int, ranks: range) -> Network:
    """For windows that each hold the same number of lines, of `length` elements."""
    builder = _Builder(length)
    outputs = builder.select([set(lines) for lines in windows], [], ranks)
    needed = {wire for wires in outputs for wire in wires}
    for node, number in reversed(builder.numbers.items()):
        if number in needed and node.kind != "input":
            needed.update((node.left, node.right))
    return Network({number: node for node, number in builder.numbers.items() if number in needed}, outputs)
