"""Loops, branches and variables. A `for` over one of these runs its body once for each copy in the kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from flashpool._jit.function import current
from flashpool._jit.trees import map_leaves
from flashpool._jit.values import Operand, Value, typed


class Variable:
    """A value, or a tree of them, that a loop or a branch may change. It keeps its first type."""

    def __init__(self, initial: Any) -> None:
        def reserve(leaf: Operand) -> Value:
            value = leaf if isinstance(leaf, Value) else typed(leaf)
            return Value([current().reserve(value.type) for _ in value.names], value.dtype, value.lanes)

        self._slots = map_leaves(reserve, initial)
        self.value = initial

    @property
    def value(self) -> Any:
        def load(slot: Value) -> Value:
            names = [current().compute(f"load {slot.type}, ptr {name}") for name in slot.names]
            return Value(names, slot.dtype, slot.lanes)

        return map_leaves(load, self._slots)

    @value.setter
    def value(self, tree: Any) -> None:
        def store(slot: Value, leaf: Operand) -> None:
            for register, name in zip(typed(leaf, slot.dtype, slot.width).registers, slot.names, strict=True):
                current().do(f"store {register}, ptr {name}")

        map_leaves(store, self._slots, tree)


def loop(start: Operand, end: Operand, step: Operand = 1) -> Iterator[Any]:
    """As `range`. A step that is not a constant must be positive, and may be a `Variable`."""
    if all(isinstance(bound, int) for bound in (start, end, step)) and len(range(start, end, step)) <= 1:
        yield from range(start, end, step)
        return
    function, counter = current(), Variable(start)
    head, body, done = function.label(), function.label(), function.label()
    function.do(f"br label %{head}\n{head}:")
    index = counter.value
    more = index > end if isinstance(step, int) and step < 0 else index < end
    function.do(f"br {more}, label %{body}, label %{done}\n{body}:")
    yield index
    counter.value = index + (step.value if isinstance(step, Variable) else step)
    function.do(f"br label %{head}\n{done}:")


def hopping(start: Operand, end: Operand, hop: Callable[[Value], Value]) -> Iterator[tuple[Value, Value]]:
    """Loops over ranges that follow each other. `hop` gives where the one that starts at a position ends."""
    step = Variable(0)
    for position in loop(start, end, step):
        following = hop(position).clamp(position + 1, end)
        step.value = following - position
        yield position, following


def stepping(start: Operand, end: Operand, *progressions: tuple[Operand, Operand]) -> Iterator[list[Any]]:
    """Yields a loop's index, and the matching term of each (first, step), without multiplying."""
    terms = [Variable(first) for first, _ in progressions]
    for index in loop(start, end):
        yield [index, *(term.value for term in terms)]
        for term, (_, step) in zip(terms, progressions, strict=True):
            term.value += step


def both(condition: Operand, *, rarely: bool = False) -> Iterator[bool]:
    """Yields True inside the branch that is taken if the condition holds, then False inside the other."""
    if isinstance(condition, bool):
        yield condition
        return
    function = current()
    then, otherwise, done = function.label(), function.label(), function.label()
    weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rarely else ""
    function.do(f"br {condition}, label %{then}, label %{otherwise}{weights}\n{then}:")
    yield True
    function.do(f"br label %{done}\n{otherwise}:")
    yield False
    function.do(f"br label %{done}\n{done}:")


@contextmanager
def when(condition: Operand, *, rarely: bool = False) -> Iterator[None]:
    for holds in both(condition if isinstance(condition, Value) else typed(condition) != 0, rarely=rarely):
        if holds:
            yield


def as_long_as(condition: Callable[[], Value]) -> Iterator[None]:
    """As `while`."""
    function = current()
    head, body, done = function.label(), function.label(), function.label()
    function.do(f"br label %{head}\n{head}:")
    function.do(f"br {condition()}, label %{body}, label %{done}\n{body}:")
    yield
    function.do(f"br label %{head}\n{done}:")


def unravel(number: Operand, *counts: Operand) -> list[Any]:
    """The digits of a number whose inner digits have these radices. The first digit takes what is left."""
    digits = []
    for count in reversed(counts):
        rest = number // count
        digits.append(0 if isinstance(count, int) and count == 1 else number - rest * count)
        number = rest
    return [number, *reversed(digits)]
