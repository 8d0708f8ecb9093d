"""Works out the terms of one item, in vectors along its rows.

A *sweep* goes once along a row, and keeps whole chains of elementwise terms in registers. What it cannot get
so, such as a head's weight or a sum along a row, an earlier sweep has left on the stack. Sweeps of short rows
are unrolled, and LLVM then keeps those in registers too.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.forms import dense_strides
from flashpool._core.messages.terms import Strided, Term, walk
from flashpool._core.messages.terms import constant as constant_term
from flashpool._cpu.messages.arithmetic import REDUCTIONS, evaluate, is_true
from flashpool._cpu.segments.arguments import sum_of_lanes
from flashpool._jit.control import Variable, loop
from flashpool._jit.function import current
from flashpool._jit.memory import Buffer
from flashpool._jit.values import Operand, Value, Width, constant

MOST_UNROLLED = 8
"""The vectors that a sweep takes without a loop."""


class Write(NamedTuple):
    term: Term
    target: Buffer
    reduce: str | None = None  # how it joins what is there. None replaces that
    strided: Strided | None = None  # where each element goes, if not to its own place


class _Access(NamedTuple):
    """Memory as a sweep goes through it."""

    memory: Buffer
    strides: tuple[int, ...]

    @classmethod
    def of(cls, memory: Buffer, strided: Strided | None, shape: tuple[int, ...]) -> "_Access":
        """`strided` has the sweep's shape, or a single axis."""
        _, strides, offset = strided or Strided.whole(0)
        if len(strides) < len(shape):
            strides = tuple(strides[0] * each for each in dense_strides(shape))
        return cls(memory.at(offset), strides)

    def at(self, position: Sequence[Operand]) -> Buffer:
        return self.memory.at(sum(map(operator.mul, position, self.strides)))

    def load(self, position: Sequence[Operand], vector: Width) -> Value:
        memory = self.at(position)
        return memory.load(0, vector) if self.strides[-1] else memory.load(0).broadcast(vector)


def _positions(shape: Sequence[int], vectors: int) -> Iterator[tuple[Operand, ...]]:
    """Loops over some axes, at each position of which there are so many vectors."""
    if not shape:
        yield ()
        return
    is_unrolled = math.prod(shape) * vectors <= MOST_UNROLLED
    for first in range(shape[0]) if is_unrolled else loop(0, shape[0]):
        for others in _positions(shape[1:], vectors):
            yield first, *others


def _cut(length: int, lanes: int) -> list[tuple[int, int, Width]]:
    """The start and count of whole vectors, and then of ever shorter ones. So no access needs a mask."""
    pieces, start = [], 0
    while lanes:
        if count := (length - start) // lanes:
            pieces.append((start, count, Width(lanes)))
        start, lanes = start + count * lanes, lanes // 2
    return pieces


def _are_stored_once(term: Term) -> bool:
    """Whether each element of a `collect` is one element of a part, or the sum along a part's last axis."""
    places = []
    for strided in term.details:
        places += strided.places()[:: 1 if strided.strides[-1] else strided.shape[-1]]
    return sorted(places) == list(range(term.width))


class Item:
    def __init__(self, dtype: DType, held: dict[Term, Buffer]) -> None:
        """`held` has the terms that lie in memory: all that are read, and all statistics."""
        self.dtype, self.held = dtype, held

    def write(self, writes: Sequence[Write]) -> None:
        """The narrow ones go first, since the others are often made of them."""
        for _, group in groupby(
            sorted(writes, key=lambda each: each.term.width), lambda each: each.term.width
        ):
            together = []
            for write in group:
                is_concatenation = write.term.function == "collect" and not write.term.is_row_sum
                if is_concatenation and write.reduce is None and write.term not in self.held:
                    self._collect(write.term, write.target)
                else:
                    together.append(write)
            if together:
                self._sweep(together)
            self.held |= {write.term: write.target for write in together if write.reduce is None}

    def _memory(self, term: Term) -> Buffer:
        if term not in self.held:
            target = Buffer.on_stack(self.dtype, term.width)
            if term.function == "collect":
                self._collect(term, target)
            else:
                self._sweep([Write(term, target)])
            self.held[term] = target
        return self.held[term]

    def _collect(self, term: Term, target: Buffer) -> None:
        reduce = None if _are_stored_once(term) else "sum"
        if reduce:
            self._sweep([Write(constant_term(0, term.width), target)])
        for part, strided in zip(term.inputs, term.details, strict=True):
            self._sweep([Write(part, target, reduce, strided)])

    def _is_loaded(self, term: Term) -> bool:
        return term in self.held or term.function in ("view", "collect")

    def _source(self, term: Term, shape: tuple[int, ...]) -> _Access:
        strided = term.details[0] if term.function == "view" and term not in self.held else None
        if strided and (strided.shape == shape or len(strided.shape) == 1):
            return _Access.of(self._memory(term.inputs[0]), strided, shape)
        return _Access.of(self._memory(term), None, shape)

    def _shape(self, writes: Sequence[Write], loaded: Sequence[Term]) -> tuple[int, ...]:
        """The axes of a sweep. A view that has others is copied first."""
        if (strided := writes[0].strided) and strided.strides != (1,):
            return strided.shape
        shapes = (term.details[0].shape for term in loaded if term.function == "view")
        return max(shapes, key=len, default=(writes[0].term.width,))

    def _sweep(self, writes: Sequence[Write]) -> None:
        """The terms have one width. A write that is `strided` comes alone."""
        terms = walk((write.term for write in writes), self._is_loaded)
        loaded = list(filter(self._is_loaded, terms))
        shape = self._shape(writes, loaded)
        sources = {term: self._source(term, shape) for term in loaded}
        targets = [_Access.of(write.target, write.strided, shape) for write in writes]
        is_dense = all(each.strides[-1] in (0, 1) for each in (*sources.values(), *targets))
        pieces = _cut(shape[-1], current().isa.lanes(self.dtype) if is_dense else 1)

        def values_at(position: Sequence[Operand], vector: Width) -> list[Value]:
            given = {term: source.load(position, vector) for term, source in sources.items()}
            values = evaluate(terms, given, self.dtype, vector)
            return [values[write.term] for write in writes]

        for outer in _positions(shape[:-1], sum(count for _, count, _ in pieces)):
            sums = []
            for start, count, vector in pieces:
                # Adding -0.0 changes nothing, so LLVM drops the first addition.
                total = None if targets[0].strides[-1] else Variable(constant(-0.0, self.dtype, vector))
                for (number,) in _positions([count], 1):
                    position = *outer, start + number * vector.lanes
                    for write, target, value in zip(
                        writes, targets, values_at(position, vector), strict=True
                    ):
                        if total is None:
                            self._join(target.at(position), value, write.reduce)
                        else:
                            total.value += value.to(self.dtype)
                sums += [] if total is None else [sum_of_lanes(total.value)]
            if sums:
                self._join(targets[0].at((*outer, 0)), functools.reduce(operator.add, sums), writes[0].reduce)

    def _join(self, target: Buffer, value: Value, reduce: str | None) -> None:
        value = (is_true(value) if target.dtype is DType.uint8 else value).to(target.dtype)
        target.store(0, REDUCTIONS[reduce](target.load(0, value.width), value) if reduce else value)
