"""The gradient of a message, as a message. The formulas round, and treat ties and NaN, as PyTorch's do."""

import math
from collections.abc import Callable, Sequence

from flashpool._core.messages.message import Message, Output
from flashpool._core.messages.terms import (
    COMPARISONS,
    Term,
    apply,
    collect,
    count,
    in_own_row,
    read,
    spread,
    statistic,
    view,
    where,
)


def _among_two(gradient: Term, left: Term, right: Term) -> tuple[Term, Term]:
    """For the larger of two. With the two exchanged, it is for the smaller."""
    shared = where(left.equals(right), gradient * 0.5, gradient)
    return where(left < right, 0, shared), where(left > right, 0, shared)


# Each takes the gradient g of the result y, and the inputs. It gives the gradient of each input.
_PULL_BACKS: dict[str, Callable[..., Sequence[Term | None]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "truediv": lambda g, y, a, b: (g / b, -g * (y / b)),
    "maximum": lambda g, y, a, b: _among_two(g, a, b),
    "minimum": lambda g, y, a, b: _among_two(g, b, a),
    "where": lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    "neg": lambda g, y, x: [-g],
    "abs": lambda g, y, x: [g * ((x > 0) - (x < 0))],
    "sqrt": lambda g, y, x: [g / (y * 2)],
    "exp": lambda g, y, x: [g * y],
    "expm1": lambda g, y, x: [g * (y + 1)],
    "log": lambda g, y, x: [g / x],
    "log1p": lambda g, y, x: [g / (x + 1)],
    "sigmoid": lambda g, y, x: [g * (1 - y) * y],
    "tanh": lambda g, y, x: [g * (1 - y * y)],
    "ndtr": lambda g, y, x: [g * apply("exp", x * x * -0.5) * (2 * math.pi) ** -0.5],
}


def _among_items(total: Term, reduced: Term) -> Term:
    """An item's part of a statistic's gradient. As in a scatter into zeros, the 0 gets a part if it ties."""
    (source,), (reduce, index, _) = reduced.inputs, reduced.details
    if reduce == "sum":
        return total
    if reduce == "mean":
        return total / spread(count(index), total.width)
    wins = source.equals(reduced)
    return wins * (total / (statistic(wins, "sum", index) + reduced.equals(0)))


def _pull_back(gradient: Term, term: Term) -> Sequence[Term | None]:
    match term.function:
        case "view":
            return [collect(term.inputs[0].width, [(gradient, term.details[0])])]
        case "collect":
            return [view(gradient, strided) for strided in term.details]
        case "statistic":
            _, index, seen_by = term.details
            return [_among_items(statistic(gradient, "sum", seen_by, index), in_own_row(term))]
    return _PULL_BACKS[term.function](gradient, term, *term.inputs)


def _varying(message: Message, wanted: Sequence[bool]) -> set[Term]:
    varying: set[Term] = set()
    for term in message.terms:
        if term.function == "read":
            varying |= {term} if wanted[term.details[0]] else set()
        elif term.function not in ("detach", *COMPARISONS) and varying.intersection(term.inputs):
            varying.add(term)
    return varying


def gradient_of(message: Message, wanted: Sequence[bool]) -> tuple[Message, list[int]]:
    """A message that gives the gradients of the wanted operands, and the numbers of those that have one.

    Its operands are the first one's, and then the gradient of each output.
    """
    varying, gradients = _varying(message, wanted), dict[Term, Term]()

    def add(term: Term, gradient: Term | None) -> None:
        if term in varying and gradient is not None:
            gradients[term] = gradients[term] + gradient if term in gradients else gradient

    for number, output in enumerate(message.outputs, len(message.operands)):
        given = read(number, output.term.width)
        add(output.term, given if output.reduce == "sum" else _among_items(given, output.holds))  # type: ignore[arg-type]
    for term in reversed(message.terms):
        if term in gradients and term.inputs:
            for input, gradient in zip(term.inputs, _pull_back(gradients[term], term), strict=True):
                add(input, gradient)
    found = {term.details[0]: gradient for term, gradient in gradients.items() if term.function == "read"}
    operands = *message.operands, *(output.rows for output in message.outputs)
    outputs = tuple(Output(gradient, operands[number]) for number, gradient in found.items())
    return Message(operands, outputs, message.wraps), list(found)
