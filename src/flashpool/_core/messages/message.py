"""A message as a value, and as the text that a graph holds."""

import functools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flashpool._core.messages import terms
from flashpool._core.messages.terms import Strided, Term, substituted, walk

OWN, SHARED = -1, -2
"""The places that are not the number of an index: a row for each item, and one row for all of them."""


class Rows(NamedTuple):
    """An array, and which of its rows belongs to an item."""

    place: int
    shape: tuple[int, ...]  # of a row
    is_bool: bool = False

    @property
    def width(self) -> int:
        return math.prod(self.shape)


class Output(NamedTuple):
    """A row that several items have gets their "sum", "mean", "max" or "min". One that none has is 0."""

    term: Term
    rows: Rows
    reduce: str = "sum"

    @property
    def holds(self) -> Term | None:
        """What an item finds in its row, once all are written."""
        if self.rows.place < 0:
            return self.term if self.rows.place == OWN else None
        return terms.statistic(self.term, self.reduce, self.rows.place)


@dataclass(frozen=True, eq=False)
class Message:
    operands: tuple[Rows, ...]
    outputs: tuple[Output, ...]
    wraps: tuple[bool, ...]  # for each index, whether a negative entry counts from the end

    @functools.cached_property
    def terms(self) -> list[Term]:
        return walk(output.term for output in self.outputs)

    @functools.cached_property
    def reads(self) -> list[int]:
        """The numbers of the operands that it needs."""
        return sorted(each.details[0] for each in self.terms if each.function == "read")

    @functools.cached_property
    def first_of_floats(self) -> int:
        """The number of an operand that has the dtype of the arithmetic."""
        return [rows.is_bool for rows in self.operands].index(False)

    @functools.cached_property
    def shared_outputs(self) -> list[int]:
        return [number for number, output in enumerate(self.outputs) if output.rows.place == SHARED]

    def giving(self, outputs: Iterable[Output]) -> "Message":
        return Message(self.operands, tuple(outputs), self.wraps)

    def with_terms(self, roots: Sequence[Term]) -> "Message":
        return self.giving(
            output._replace(term=root) for output, root in zip(self.outputs, roots, strict=True)
        )

    def replacing(self, replacements: Mapping[Term, Term]) -> "Message":
        roots = [output.term for output in self.outputs]
        return self.with_terms(substituted(roots, lambda old, new: replacements.get(old, new)))

    def pruned(self) -> "Message":
        """With only the operands that it `reads`."""
        widths = [rows.width for rows in self.operands]
        numbers = {
            terms.read(old, widths[old]): terms.read(new, widths[old]) for new, old in enumerate(self.reads)
        }
        operands = tuple(self.operands[number] for number in self.reads)
        return Message(operands, self.replacing(numbers).outputs, self.wraps)

    @functools.cached_property
    def text(self) -> str:
        numbers = {each: number for number, each in enumerate(self.terms)}
        listed = [
            (each.function, each.width, [numbers[input] for input in each.inputs], each.details)
            for each in self.terms
        ]
        outputs = [(numbers[term], rows, reduce) for term, rows, reduce in self.outputs]
        return json.dumps([self.operands, listed, outputs, self.wraps], separators=(",", ":"))


@functools.lru_cache(1024)
def parse(text: str) -> Message:
    """Undoes `Message.text`."""
    operands, listed, outputs, wraps = json.loads(text)
    made: list[Term] = []
    for function, width, inputs, details in listed:
        if function in ("view", "collect"):
            details = [Strided(tuple(shape), tuple(strides), offset) for shape, strides, offset in details]
        made.append(terms.term(function, width, [made[number] for number in inputs], details))

    def rows_of(place: int, shape: list[int], is_bool: bool) -> Rows:
        return Rows(place, tuple(shape), is_bool)

    return Message(
        tuple(rows_of(*rows) for rows in operands),
        tuple(Output(made[number], rows_of(*rows), reduce) for number, rows, reduce in outputs),
        tuple(wraps),
    )
