"""The rules that fuse what a graph layer works out for each edge into one kernel. See `_core/messages`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from flashpool._core.messages.gradients import gradient_of
from flashpool._core.messages.message import OWN, Message
from flashpool._core.messages.terms import spread
from flashpool._torch.models.rewrites import poolings, private, replacements, segments
from flashpool._torch.models.rewrites.forms import holds
from flashpool._torch.models.rewrites.matching import Match, New, Pattern, operands_of
from flashpool._torch.models.rewrites.message_reader import (
    ARITHMETIC,
    MOST_STEPS,
    MessageReader,
    Unreadable,
)
from flashpool._torch.models.rewrites.steps import Step, runs
from flashpool._torch.models.rewrites.vectors import earliest_like, is_vector

aten = torch.ops.aten

SORTED_ITEMS = 2**15
"""From about so many items on, sorting them into segments repays itself."""
SPARE_COMPILES = 2
"""A message has the widths of its rows as numbers. Dynamo gives up on a function that it compiles too often,
so once it has no more than this many compiles left, a width that varies is left to vary."""


def _follows_a_gather(step: Step) -> bool:
    """Whether arithmetic and views lead to it from a gather. This is quick, and adds no guard."""
    seen = [step]
    for each in seen:
        if runs(each, poolings.GATHERS):
            return True
        if len(seen) < MOST_STEPS and (each.viewed or runs(each, ARITHMETIC)):
            seen += [source for source in each.reads if source not in seen]
    return False


def dropout_as_product(match: Match) -> New | None:
    """dropout(rows of edges) -> a product with the same noise, so that the rest is free to move."""
    call = match.call(match.root, aten.dropout)
    if call is None or not call["train"] or match.root.overwritten:
        return None
    rows = next(iter(call.arguments.values()))
    is_fit = holds(0 < call["p"] < 1) and rows.value.is_contiguous() and _follows_a_gather(rows)
    return New("mul", rows, New(replacements.dropout_noise, rows, call["p"])) if is_fit else None


def _read(
    match: Match, read: Callable[[MessageReader], Message | None]
) -> tuple[MessageReader, Message] | None:
    """The largest message of which no step but the last is needed elsewhere."""
    program, root, kept = match.program, match.root, set[Step]()
    while root.dtype in (torch.float32, torch.float64) and root not in kept:
        reader = MessageReader(Match(program, root), kept)
        try:
            message = read(reader)
        except Unreadable as error:
            kept.add(error.step if error.step in reader.fused else root)
            continue
        if message is None or not reader.indices:
            return None
        operands = {source for source, _ in reader.operands}
        needed = {
            step
            for step in reader.fused - {root}
            if step in operands or not reader.match.steps.issuperset(program.readers_of(step))
        }
        if not needed:
            return reader, message
        kept |= needed
    return None


def _operands(reader: MessageReader, message: Message) -> list[Any]:
    """Autograd must not walk into the history of one that is only compared or detached. That may be gone."""
    receivers = gradient_of(message, [True] * len(reader.operands))[1]
    tracked = {source for step in reader.match.steps for source in step.tracked}
    return [
        source if number in receivers or tracked.isdisjoint(operands_of(source)) else New("detach", source)
        for number, (source, _) in enumerate(reader.operands)
    ]


def _call(match: Match, reader: MessageReader, message: Message) -> New | None:
    varying = [(size, number) for size, number in reader.assumed if not private.expression_of(size).is_number]
    if varying and (
        private.compiles_left() <= SPARE_COMPILES or any(match.program.must_vary(size) for size, _ in varying)
    ):
        return None
    if not all(holds(size == number) for size, number in varying):
        return None
    match.steps |= reader.match.steps
    match.shared |= reader.match.shared
    match.inner_sites = [step for step in sorted(reader.fused) if runs(step, poolings.SCATTERS)]
    vectors = [earliest_like(match.program, index.vector) for index in reader.indices]
    sizes = [index.rows for index in reader.indices]
    return New(replacements.message, message.text, _operands(reader, message), vectors, sizes)


def _spares(reader: MessageReader, message: Message, tensors: int) -> bool:
    """Whether it is worth a kernel. With single numbers, PyTorch is slower only at its gathers."""
    gathers = sum(runs(step, poolings.GATHERS) for step in reader.fused)
    has_rows = any(term.width > 1 for term in message.terms)
    return sum(not step.viewed for step in reader.fused) >= tensors and (has_rows or gathers >= 2)


def _is_weighted_row(message: Message) -> bool:
    """A row times a number, whose sum is a segment pool."""
    term, _, reduce = message.outputs[0]
    factors = [each.inputs[0] if each.function == "view" else each for each in term.inputs]
    are_read = all(each.function == "read" for each in factors)
    has_weight = any(rows.place == OWN and rows.width == 1 for rows in message.operands)
    return term.function == "mul" and reduce == "sum" and are_read and has_weight


def _scattered(match: Match, from_zeros: bool) -> New | None:
    """zeros.scatter_add(0, i, f(x[j], y[i], e)) -> one kernel, which makes no row for each edge."""
    if (scatter := segments.scatter_at(match, match.root)) is None or not _is_arithmetic(scatter.rows):
        return None
    is_sum = scatter.reduce == "sum" and scatter.includes_base
    if not (segments.starts_from_zeros(match, match.root, scatter) if from_zeros else is_sum):
        return None

    def read(reader: MessageReader) -> Message | None:
        reader.match.steps |= match.steps
        found = reader.scattered(scatter)
        return found and reader.message(*found)

    found = _read(match, read)
    if not found or not _spares(*found, tensors=2) or _is_weighted_row(found[1]):
        return None
    if (call := _call(match, *found)) is None or from_zeros:
        return call
    return New("add" if match.root.overwritten is None else "add_", scatter.base, call)


def _is_arithmetic(step: Step) -> bool:
    while step.viewed:
        step = step.viewed
    return runs(step, ARITHMETIC)


def _for_each_edge(match: Match) -> New | None:
    """f(x[j], y[i], e) -> one kernel, where a product of matrices or another reader needs its rows."""
    root = match.root
    is_new = isinstance(root.value, torch.Tensor) and not root.viewed and not runs(root, (aten.detach,))
    if not (is_new and root.ndim and _is_arithmetic(root) and _follows_a_gather(root)):
        return None
    found = _read(match, lambda reader: reader.message(reader.term(root)))
    return _call(match, *found) if found and _spares(*found, tensors=3) else None


def _has_few_items(match: Match, items: Any) -> bool:
    """A message serves many items well too, so only the other answer is guarded, and loosely."""
    hint = private.hint_of(items)
    if hint is None or hint < SORTED_ITEMS:
        return True
    return not (match.program.must_vary(items) or holds(items >= SORTED_ITEMS // 4))


def segments_without_sort(match: Match) -> New | None:
    """A segment pool of few items -> a message, whose one kernel is cheaper to start and needs no sort."""
    pool = match.arguments(match.root, replacements.scattered)
    if pool is None or pool["axis"] != 0 or not _has_few_items(match, pool["index"].value.numel()):
        return None
    source, weights = pool["source"], pool.get("weights")
    if weights is not None and not is_vector(weights, 0):
        return None
    reader = MessageReader(Match(match.program, match.root), {source, weights or source})
    place = reader.place_of(pool["index"], pool["size"])
    origin = reader.place_of(pool["gather"], source.shape[0], pool["wraps"]) if "gather" in pool else OWN
    try:
        term = reader.term(source, origin)
        term = term if weights is None else term * spread(reader.term(weights), term.width)
        call = _call(match, reader, reader.message(term, place, pool["reduce"]))
    except Unreadable:
        return None
    return call if call is None or source.dtype is reader.dtype else New("to", call, source.dtype)


PATTERNS: list[Pattern] = [
    partial(_scattered, from_zeros=True),
    partial(_scattered, from_zeros=False),
    _for_each_edge,
]
