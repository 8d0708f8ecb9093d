"""Reads the steps between a graph layer's gathers and its scatter as the terms of a message.

The first axis of each tensor counts its rows. A step's *place* says whose rows they are: the items' own, or
those that an index names. A step that cannot become a term becomes an operand.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from flashpool._core.forms import dense_strides
from flashpool._core.messages import terms
from flashpool._core.messages.message import OWN, SHARED, Message, Output, Rows
from flashpool._core.messages.terms import COMPARISONS, Strided, Term
from flashpool._torch.models.rewrites import elementwise, forms, poolings, private, segments
from flashpool._torch.models.rewrites.forms import holds
from flashpool._torch.models.rewrites.matching import Match, New
from flashpool._torch.models.rewrites.poolings import Scatter
from flashpool._torch.models.rewrites.recording import OperatorCall
from flashpool._torch.models.rewrites.steps import Step, runs
from flashpool._torch.models.rewrites.vectors import are_same_vectors

aten = torch.ops.aten

ALONG_A_ROW = aten.sum, aten.mean, aten.linalg_vector_norm, aten.cat
ARITHMETIC = *elementwise.FUNCTIONS, *ALONG_A_ROW
MOST_STEPS = 100
WIDEST = 8192
"""A wider row is work enough for PyTorch's own operators, and would not stay in the cache between sweeps."""


class Unreadable(Exception):
    """A step must be an operand after all, so reading must start again."""

    def __init__(self, step: Step) -> None:
        self.step = step


class Index:
    def __init__(self, vector: Step, rows: Any, wraps: bool) -> None:
        self.vector, self.rows, self.wraps = vector, rows, wraps


def _places_in(row: Sequence[int], shape: Sequence[int]) -> Strided:
    """Where the elements of a block of this shape lie, in a row that is broadcast to it."""
    row = [1] * (len(shape) - len(row)) + list(row[max(len(row) - len(shape), 0) :])
    strides = [stride * (size > 1) for size, stride in zip(row, dense_strides(row), strict=True)]
    return Strided.of(shape, strides)


class MessageReader:
    """One attempt. The steps in `kept` are not looked into."""

    def __init__(self, match: Match, kept: set[Step]) -> None:
        self.match, self.kept = match, kept
        self.dtype = torch.promote_types(match.root.dtype, torch.float32)
        self.indices: list[Index] = []
        self.operands: list[tuple[Any, Rows]] = []  # each a step, or a new call
        self.fused: set[Step] = set()
        self.assumed: list[tuple[Any, int]] = []  # the symbolic sizes that the message has as numbers
        self._terms: dict[tuple[Step, int], Term] = {}

    def message(self, term: Term, place: int = OWN, reduce: str = "sum") -> Message:
        output = Output(term, Rows(place, self._row(self.match.root)), reduce)
        return Message(
            tuple(rows for _, rows in self.operands), (output,), tuple(each.wraps for each in self.indices)
        )

    def _number(self, size: Any, step: Step) -> int:
        if (number := private.hint_of(size)) is None:
            raise Unreadable(step)
        self.assumed += [(size, number)] if isinstance(size, torch.SymInt) else []
        return number

    def _row(self, step: Step, first: int = 1) -> tuple[int, ...]:
        row = tuple(self._number(size, step) for size in step.shape[first:])
        if not 0 < math.prod(row) <= WIDEST:
            raise Unreadable(step)
        return row

    def place_of(self, vector: Step, rows: Any, wraps: bool = False) -> int:
        for place, index in enumerate(self.indices):
            if are_same_vectors(index.vector, vector) and holds(index.rows == rows):
                index.wraps &= wraps  # If one of its uses refuses a negative entry, so must the message.
                return place
        self.indices.append(Index(vector, rows, wraps))
        return len(self.indices) - 1

    def _operand(self, source: Any, rows: Rows) -> Term:
        self.operands.append((source, rows))
        return terms.read(len(self.operands) - 1, rows.width)

    def term(self, step: Step, place: int = OWN) -> Term:
        if (step, place) not in self._terms:
            self._terms[step, place] = self._read(step, place)
        return self._terms[step, place]

    def _read(self, step: Step, place: int) -> Term:
        if step.dtype.is_complex:
            raise Unreadable(step)
        if place == SHARED or not self._may_fuse(step):
            is_bool = step.dtype is torch.bool
            source = step if is_bool or step.dtype is self.dtype else New("to", step, self.dtype)
            return self._operand(source, Rows(place, self._row(step, 0 if place == SHARED else 1), is_bool))
        self.fused.add(step)
        self.match.take(step)
        try:
            found = self._view(step, place) if step.viewed else self._computed(step, place)
        except Unreadable as error:
            # What cannot even be an operand keeps its reader out of the message too.
            raise (error if error.step in self.fused else Unreadable(step)) from None
        # Arithmetic on the rows of nodes is cheaper than on those of edges, unless it follows a statistic.
        if found is None or (
            place >= 0 and all(each.function != "statistic" for each in terms.walk([found]))
        ):
            raise Unreadable(step)
        return found

    def _may_fuse(self, step: Step) -> bool:
        # These only move elements, so it is all one whether those are converted before or after.
        only_moves = step.viewed is not None or runs(step, poolings.GATHERS)
        computes = step.dtype in (self.dtype, torch.bool) and runs(step, (*ARITHMETIC, *poolings.SCATTERS))
        return (
            (only_moves or computes)
            and step not in self.kept
            and len(self.fused) < MOST_STEPS
            and step.mode == self.match.root.mode
            and forms.is_ordinary(step.value)
        )

    def _computed(self, step: Step, place: int) -> Term | None:
        for call in step.calls:
            if "out" in call.arguments:
                return None
            if call.operator in poolings.GATHERS:
                return self._gathered(step) if place == OWN else None
            if call.operator in poolings.SCATTERS:
                return self._statistic(step, place)
            if call.operator in ARITHMETIC:
                is_along_a_row = call.operator in ALONG_A_ROW
                return (self._along_a_row if is_along_a_row else self._elementwise)(step, call, place)
        return None

    def _view(self, step: Step, place: int) -> Term | None:
        source: Any = step.viewed
        if step.value is source.value:
            return self.term(source, place)
        views = [step]
        # Only in a contiguous tensor does a place in memory say which element is meant.
        while source.viewed and not source.value.is_contiguous() and self._may_fuse(source):
            self.fused.add(source)
            self.match.take(source)
            views, source = [*views, source], source.viewed
        is_of_rows = (
            source.dtype is step.dtype
            and source.ndim > 0 < step.ndim
            and source.value.is_contiguous()
            and holds(step.shape[0] == source.shape[0])
            and holds(step.value.stride(0) == source.value.stride(0))
            and not any(runs(each, (aten.as_strided,)) for each in views)
        )
        if not is_of_rows:
            return None
        offset = step.value.storage_offset() - source.value.storage_offset()
        *strides, offset = (self._number(each, step) for each in (*step.value.stride()[1:], offset))
        row, strided = self.term(source, place), Strided.of(self._row(step), strides, offset)
        return terms.view(row, strided) if set(strided.places()) <= set(range(row.width)) else None

    def _gathered(self, step: Step) -> Term | None:
        if (gather := segments.gathered(self.match, step, 0)) is None:
            return None
        source = gather["source"]
        return self.term(source, self.place_of(gather["gather"], source.shape[0], gather["wraps"]))

    def scattered(self, scatter: Scatter) -> tuple[Term, int, str] | None:
        """The term, the place and the reduction of a scatter, whatever its base holds."""
        if scatter.axis != 0 or (scatter.includes_base and scatter.reduce != "sum"):
            return None
        place = self.place_of(scatter.index, scatter.base.shape[0])
        return self.term(scatter.rows), place, scatter.reduce

    def _statistic(self, step: Step, place: int) -> Term | None:
        """A scatter that is gathered again by its own index, or single numbers, such as degrees, by any."""
        scatter = segments.scatter_at(self.match, step)
        if place < 0 or not scatter or not segments.starts_from_zeros(self.match, step, scatter):
            return None
        vector = self.indices[place].vector
        is_for_each_item = holds(scatter.index.value.numel() == vector.value.numel())
        if not (are_same_vectors(scatter.index, vector) or (step.ndim == 1 and is_for_each_item)):
            return None
        found = self.scattered(scatter)
        return found and terms.statistic(found[0], found[2], found[1], place)

    def _elementwise(self, step: Step, call: OperatorCall, place: int) -> Term | None:
        tensors = [each for each in call.arguments.values() if isinstance(each, Step)]
        is_comparison = call.operator.__name__ in COMPARISONS
        compares_as_asked = is_comparison and all(each.dtype is self.dtype for each in tensors)
        if not step.ndim or (step.dtype is torch.bool and not compares_as_asked):
            return None
        row = self._row(step)

        def broadcast(argument: Any) -> Any:
            if isinstance(argument, Step):
                has_rows = argument.ndim == step.ndim and not holds(argument.shape[0] == 1)
                source = self.term(argument, place if has_rows else SHARED)
                return terms.view(source, _places_in(self._row(argument, int(has_rows)), row))
            if isinstance(argument, forms.SYMBOLS):
                source = self._operand(
                    New(torch.full, (), argument, dtype=self.dtype, device="cpu"), Rows(SHARED, ())
                )
                return terms.view(source, _places_in((), row))
            return (
                terms.constant(argument, math.prod(row)) if isinstance(argument, (int, float)) else argument
            )

        arguments = {name: broadcast(argument) for name, argument in call.arguments.items()}
        return elementwise.FUNCTIONS[call.operator](**arguments)

    def _along_a_row(self, step: Step, call: OperatorCall, place: int) -> Term | None:
        sources, given = call.arguments.get("tensors") or [call["self"]], call.arguments.get("dim")
        rank = sources[0].ndim
        if (
            given is None
            or rank < 2
            or any(each.ndim != rank or each.dtype is not self.dtype for each in sources)
        ):
            return None
        axes = {
            self._number(axis, step) % rank - 1
            for axis in (given if isinstance(given, Sequence) else [given])
        }
        if min(axes, default=-1) < 0 or not holds(call.arguments.get("ord", 2) == 2):
            return None
        if call.operator is aten.cat:
            return self._concatenated(step, sources, min(axes), place)
        row, term = self._row(sources[0]), self.term(sources[0], place)
        kept = [1 if axis in axes else size for axis, size in enumerate(row)]
        is_norm = call.operator is aten.linalg_vector_norm
        total = terms.collect(math.prod(kept), [(term * term if is_norm else term, _places_in(kept, row))])
        if is_norm:  # Its gradient at 0 is 0.
            return terms.where(
                total.equals(0), 0, terms.apply("sqrt", terms.where(total.equals(0), 1, total))
            )
        return total / (term.width // total.width) if call.operator is aten.mean else total

    def _concatenated(self, step: Step, sources: Sequence[Step], axis: int, place: int) -> Term:
        whole, parts, start = self._row(step), [], 0
        strides = dense_strides(whole)
        for source in sources:
            row = self._row(source)
            parts.append((self.term(source, place), Strided.of(row, strides, start * strides[axis])))
            start += row[axis]
        return terms.collect(math.prod(whole), parts)
