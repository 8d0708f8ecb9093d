"""Expressions in the rows of one item. A row is flat: only a `Strided` knows of its axes."""

import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
"""These give 1 or 0."""
TRANSCENDENTAL = "exp", "expm1", "log", "log1p", "sigmoid", "tanh", "ndtr"
"""The last is the normal distribution's function."""


class Strided(NamedTuple):
    """A place in a row for each element of a block, as the view of an array has."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "Strided":
        """With as few axes as give the same places."""
        axes: list[tuple[int, int]] = []
        for size, stride in zip(shape, strides, strict=True):
            if axes and size > 1 and axes[-1][1] == size * stride:
                axes[-1] = axes[-1][0] * size, stride
            elif size > 1:
                axes.append((size, stride))
        return cls(*map(tuple, zip(*axes or [(1, 1)], strict=True)), offset)  # type: ignore[arg-type, call-arg]

    @classmethod
    def whole(cls, width: int) -> "Strided":
        return cls((width,), (1,))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def places(self) -> list[int]:
        positions = itertools.product(*map(range, self.shape))
        return [self.offset + sum(map(operator.mul, position, self.strides)) for position in positions]


@dataclass(frozen=True, eq=False)
class Term:
    """Equal terms are one object, since `term` makes them all.

    `function` is that of a constructor below, or else it works on each element of inputs of the same width.
    """

    function: str
    width: int
    inputs: tuple["Term", ...]
    details: tuple[Any, ...]

    def __add__(self, other: "Operand") -> "Term":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Term":
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> "Term":
        return apply("sub", other, self)

    def __mul__(self, other: "Operand") -> "Term":
        return self if number_in(other) == 1 else apply("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Term":
        return apply("truediv", self, other)

    def __rtruediv__(self, other: float) -> "Term":
        return apply("truediv", other, self)

    def __neg__(self) -> "Term":
        return apply("neg", self)

    def __lt__(self, other: "Operand") -> "Term":
        return apply("lt", self, other)

    def __le__(self, other: "Operand") -> "Term":
        return apply("le", self, other)

    def __gt__(self, other: "Operand") -> "Term":
        return apply("gt", self, other)

    def __ge__(self, other: "Operand") -> "Term":
        return apply("ge", self, other)

    def equals(self, other: "Operand") -> "Term":
        return apply("eq", self, other)

    @property
    def is_row_sum(self) -> bool:
        return self.function == "collect" and sum(each.width for each in self.inputs) > self.width


Operand: TypeAlias = Term | float
_terms: WeakValueDictionary[Any, Term] = WeakValueDictionary()
_making = threading.Lock()


def term(function: str, width: int, inputs: Iterable[Term] = (), details: Iterable[Any] = ()) -> Term:
    new = Term(function, width, tuple(inputs), tuple(details))
    # As numbers, 0.0 equals -0.0, and NaN does not equal itself.
    key = function, width, new.inputs, repr(new.details)
    with _making:
        return _terms.setdefault(key, new)


def read(operand: int, width: int) -> Term:
    """The item's row of one of a message's operands."""
    return term("read", width, details=[operand])


def constant(number: float, width: int) -> Term:
    return term("constant", width, details=[float(number)])


def number_in(operand: Operand) -> float | None:
    if not isinstance(operand, Term):
        return operand
    return operand.details[0] if operand.function == "constant" else None


def apply(function: str, *operands: Operand) -> Term:
    width = next(each.width for each in operands if isinstance(each, Term))
    return term(
        function, width, [each if isinstance(each, Term) else constant(each, width) for each in operands]
    )


def where(condition: Term, chosen: Operand, other: Operand) -> Term:
    return apply("where", condition, chosen, other)


def view(source: Term, strided: Strided) -> Term:
    """Some elements of a row. This broadcasts, slices and transposes."""
    if strided == Strided.whole(source.width):
        return source
    return term("view", strided.size, [source], [strided])


def collect(width: int, parts: Sequence[tuple[Term, Strided]]) -> Term:
    """A row of zeros, to whose places the parts are added. It sums or concatenates: `view`'s adjoint."""
    if [strided for _, strided in parts] == [Strided.whole(width)]:
        return parts[0][0]
    return term("collect", width, *zip(*parts, strict=True))


def statistic(source: Term, reduce: str, index: int, seen_by: int | None = None) -> Term:
    """The items are reduced into the rows of an index. Each gets its own row, or the one it is `seen_by`."""
    return term("statistic", source.width, [source], [reduce, index, index if seen_by is None else seen_by])


def in_own_row(seen: Term) -> Term:
    """For a statistic, the one that its own index reads. Any other term stays."""
    return statistic(seen.inputs[0], *seen.details[:2]) if seen.function == "statistic" else seen


def count(index: int) -> Term:
    return statistic(constant(1, 1), "sum", index)


def spread(number: Term, width: int) -> Term:
    return view(number, Strided.of([width], [0]))


def walk(roots: Iterable[Term], stop: Callable[[Term], bool] = lambda term: False) -> list[Term]:
    """Each term once, after its inputs. Those of a term at which it is to `stop` are left out."""
    done: dict[Term, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        current, has_inputs = pending.pop()
        if has_inputs:
            done[current] = None
        elif current not in done:
            pending.append((current, True))
            pending += [] if stop(current) else [(each, False) for each in reversed(current.inputs)]
    return list(done)


def substituted(roots: Sequence[Term], change: Callable[[Term, Term], Term]) -> list[Term]:
    """`change` is given each term, and a copy whose inputs have been changed. It returns the new term."""
    new: dict[Term, Term] = {}
    for old in walk(roots):
        new[old] = change(old, term(old.function, old.width, map(new.__getitem__, old.inputs), old.details))
    return [new[root] for root in roots]
