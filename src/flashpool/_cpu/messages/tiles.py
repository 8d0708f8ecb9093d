"""Works out costly functions of short rows for many items at once.

A row of one score, or of one for each head, would leave most of a vector idle through an exponential. So the
items go a *tile* at a time. A *round* lays the function's arguments side by side, and takes them as one row:

    lane    0 1 2   3 4 5   6 7
    item    0 0 0   1 1 1   2 2
    head    0 1 2   0 1 2   0 1
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.messages.terms import TRANSCENDENTAL, Term, number_in, walk
from flashpool._cpu.messages.arithmetic import evaluate
from flashpool._jit.control import loop
from flashpool._jit.function import current
from flashpool._jit.memory import Buffer
from flashpool._jit.values import Value, Width

VECTORS = 16
"""A tile is about so many vectors of its widest term, which hides the latency of their long chains."""


class Round(NamedTuple):
    arguments: list[Term]  # which are worked out item by item first
    results: list[Term]

    def work_out(self, tiles: Mapping[Term, Buffer], items: Value, dtype: DType) -> None:
        """`tiles` has memory for both kinds of term, and holds the results of the earlier rounds."""
        vector = Width(current().isa.lanes(dtype))
        for width, group in groupby(
            sorted(self.results, key=lambda term: term.width), lambda term: term.width
        ):
            results, known = list(group), tiles.keys() - self.results
            terms = walk(results, known.__contains__)
            for start in loop(0, items * width, vector.lanes):
                given = {term: tiles[term].load(start, vector) for term in terms if term in known}
                values = evaluate(terms, given, dtype, vector)
                for term in results:
                    tiles[term].store(start, values[term].to(dtype))


def tile_length(rounds: Sequence[Round], lanes: int) -> int:
    """In items. They make a whole number of vectors, whatever a row's width."""
    return lanes * max(VECTORS // max(term.width for each in rounds for term in each.results), 1)


def _wastes_lanes(width: int, lanes: int) -> bool:
    """Whether a third or more are idle. A sweep ends with a vector for each bit of what is left."""
    return 2 * lanes * (width // lanes + (width % lanes).bit_count()) >= 3 * width


def rounds_of(roots: Sequence[Term], is_stored: Callable[[Term], bool], lanes: int) -> list[Round]:
    """Cheap arithmetic joins a round only if it needs no further argument."""
    terms, tiled, numbers = walk(roots, is_stored), set[Term](), dict[Term, int]()
    needed = set(roots)
    for term in terms:
        inputs = [] if is_stored(term) else [each for each in term.inputs if number_in(each) is None]
        is_costly = term.function in (*TRANSCENDENTAL, "sqrt") and _wastes_lanes(term.width, lanes)
        follows = term.function not in ("view", "collect") and tiled.issuperset(inputs)
        if inputs and (is_costly or follows):
            tiled.add(term)
        numbers[term] = max(
            (numbers[each] + (term in tiled and each not in tiled) for each in inputs), default=0
        )
        needed.update(each for each in inputs if term not in tiled or numbers[each] < numbers[term])
    rounds, laid_out = [], set(tiled)
    for number in sorted({numbers[term] for term in tiled}):
        members = [term for term in terms if term in tiled and numbers[term] == number]
        inputs = [*dict.fromkeys(each for term in members for each in term.inputs if number_in(each) is None)]
        rounds.append(
            Round([each for each in inputs if each not in laid_out], [*filter(needed.__contains__, members)])
        )
        laid_out.update(inputs)
    return rounds
