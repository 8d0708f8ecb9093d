"""What a message keeps in memory between its passes over the items, and for its gradient.

An item can read a statistic only once every item has added to it, so a softmax takes three passes. Each
works out again what it needs. Only the statistics are kept, and what is both narrow and costly, such as the
score of each head. They become further outputs.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from flashpool._core.messages.gradients import gradient_of
from flashpool._core.messages.message import OWN, Message, Output, Rows
from flashpool._core.messages.terms import (
    COMPARISONS,
    TRANSCENDENTAL,
    Term,
    count,
    in_own_row,
    read,
    substituted,
    walk,
)

NARROW = 4
"""A term is narrow if the widest is at least so many times as wide."""


def stages_of(message: Message) -> dict[Term, int]:
    """For each term, how many passes must end before it is known."""
    stages: dict[Term, int] = {}
    for term in message.terms:
        stages[term] = max(map(stages.__getitem__, term.inputs), default=0) + (term.function == "statistic")
    return stages


def _without_detach(message: Message) -> Message:
    roots = [output.term for output in message.outputs]
    return message.with_terms(
        substituted(roots, lambda _, new: new.inputs[0] if new.function == "detach" else new)
    )


def _worth_keeping(message: Message) -> set[Term]:
    widest = max(term.width for term in message.terms)
    return {
        term
        for term in message.terms
        if term.function == "statistic"
        or ((term.is_row_sum or term.function in TRANSCENDENTAL) and term.width * NARROW <= widest)
    }


def _output_for(term: Term) -> Output:
    if term.function == "statistic":
        reduce, index, _ = term.details
        return Output(term.inputs[0], Rows(index, (term.width,)), reduce)
    return Output(term, Rows(OWN, (term.width,), term.function in COMPARISONS))


def _first_among(candidates: set[Term], roots: Iterable[Term]) -> list[Term]:
    """Those that are met first on the way from the roots."""
    return [term for term in walk(roots, candidates.__contains__) if term in candidates]


def _keeping(message: Message, terms: Sequence[Term]) -> Message:
    """With outputs that hold these terms, and whatever one of its passes hands to a later one."""
    outputs, stages, worthwhile = list(message.outputs), stages_of(message), _worth_keeping(message)

    def keep(needed: Iterable[Term]) -> None:
        for term in map(in_own_row, needed):
            outputs.extend([] if any(each.holds is term for each in outputs) else [_output_for(term)])

    keep(terms)
    for output in outputs:  # It grows meanwhile.
        stage = stages.get(output.term, 0)  # What a count adds up is no term of the message.
        earlier = {term for term in worthwhile if stages[term] < stage or term.function == "statistic"}
        keep(_first_among(earlier, [output.term]))
        keep([count(output.rows.place)] if output.reduce == "mean" else [])
    return message.giving(outputs)


@functools.lru_cache(1024)
def for_inference(message: Message) -> Message:
    """The message as a kernel takes it. Its own outputs come first."""
    return _keeping(_without_detach(message), ())


class Backward(NamedTuple):
    message: Message
    sources: list[int]  # the number of each of its operands, among the outputs' gradients and what is saved


class Training(NamedTuple):
    message: Message
    forward: Message  # as a kernel takes it
    saved: list[int]  # numbered over its operands and then its results
    backward: Backward
    differentiable: Backward  # It takes no result of `forward` through which a gradient would flow.
    receivers: list[int]  # the operand to which each output of these belongs


def _bytes_for_an_item(message: Message, reads: Iterable[Term]) -> int:
    own = [rows for term in reads if (rows := message.operands[term.details[0]]).place == OWN]
    return sum(rows.width * (1 if rows.is_bool else 4) for rows in own)


def _conditions_to_keep(message: Message, gradient: Message) -> list[Term]:
    """The gradient of `relu(x + e)` needs a byte for each element, or else all of `e`, which has four."""
    roots = [output.term for output in gradient.outputs]
    conditions = {term for term in message.terms if term.function in COMPARISONS}
    needed = [term for term in walk(roots, conditions.__contains__) if term.function == "read"]
    spared = [term for term in gradient.terms if term.function == "read" and term not in needed]
    kept = [each for each in _first_among(conditions, roots) if set(spared).intersection(walk([each]))]
    return kept if sum(each.width for each in kept) < _bytes_for_an_item(gradient, spared) else []


@functools.lru_cache(1024)
def for_training(message: Message, wanted: tuple[bool, ...]) -> Training:
    gradient, receivers = gradient_of(message, wanted)
    plain, plain_gradient = _without_detach(message), _without_detach(gradient)
    conditions = _conditions_to_keep(plain, plain_gradient)
    # A result is read by the index that wrote it, so what another one sees is worked out again.
    keepable = {term for term in _worth_keeping(plain) if term is in_own_row(term)}.union(conditions)
    kept = _first_among(keepable, (each.term for each in plain_gradient.outputs))
    forward, first = _keeping(plain, [*dict.fromkeys(kept + conditions)]), len(gradient.operands)
    operands = *gradient.operands, *(output.rows for output in forward.outputs)
    numbers = {output.holds: number for number, output in enumerate(forward.outputs, first)}

    def reading(gradient: Message, terms: Iterable[Term]) -> Message:
        whole = Message(operands, gradient.outputs, gradient.wraps)
        return whole.replacing({term: read(numbers[term], term.width) for term in terms})

    both = reading(plain_gradient, kept), reading(gradient, conditions)
    given = range(len(message.operands), first)
    saved = sorted({number for each in both for number in each.reads if number not in given})
    backward, differentiable = (
        Backward(each.pruned(), [*map([*given, *saved].index, each.reads)]) for each in both
    )
    saved = [number - len(given) * (number >= first) for number in saved]
    return Training(message, forward, saved, backward, differentiable, receivers)
