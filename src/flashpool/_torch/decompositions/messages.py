"""A message in PyTorch's operators, with a tensor for each term. Autograd differentiates it to any order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashpool._core.contract import Plan
from flashpool._core.messages import problem as messages
from flashpool._core.messages.message import OWN, SHARED, Message
from flashpool._core.messages.problem import BLOCK, MessageOperation, MessageProblem, result_shape
from flashpool._core.messages.terms import Term


def _reduced(rows: Tensor, reduce: str, index: Tensor, size: Any) -> Tensor:
    zeros = rows.new_zeros(size, rows.shape[1])
    if reduce == "sum":
        return zeros.index_add(0, index, rows)
    name = reduce if reduce == "mean" else f"a{reduce}"
    return zeros.scatter_reduce(0, index[:, None].expand_as(rows), rows, name, include_self=False)


def evaluate(
    message: Message, operands: Sequence[Tensor], indices: Sequence[Tensor], counts: Sequence[Any]
) -> list[Tensor]:
    like, items = next(each for each in operands if each.is_floating_point()), counts[OWN]
    triples = zip(indices, counts, message.wraps, strict=False)
    indices = [
        (index + rows * (index < 0) if wraps else index).reshape(items) for index, rows, wraps in triples
    ]
    values: dict[Term, Tensor] = {}

    def value_of(term: Term, *inputs: Tensor) -> Any:
        places = (torch.tensor(strided.places(), device=like.device) for strided in term.details)
        match term.function, term.details:
            case "read", (number,):
                place, rows = message.operands[number].place, operands[number].reshape(-1, term.width)
                return rows.expand(items, -1) if place < 0 else rows.index_select(0, indices[place])
            case "constant", (number,):
                return torch.full((), number, dtype=torch.float64, device="cpu").expand(items, term.width)
            case "statistic", (reduce, index, seen_by):
                reduced = _reduced(inputs[0], reduce, indices[index], counts[index])
                return reduced.index_select(0, indices[seen_by])
            case "view", _:
                return inputs[0].index_select(1, next(places))
            case "collect", _:
                parts = torch.cat(inputs, 1)
                return parts.new_zeros(items, term.width).index_add(1, torch.cat([*places]), parts)
            case "ndtr", _:
                return torch.special.ndtr(*inputs)
            case "where", _:
                return torch.where(inputs[0] != 0, *inputs[1:])
        return getattr(torch, term.function.removeprefix("true"))(*inputs)

    for term in message.terms:
        values[term] = value_of(term, *map(values.__getitem__, term.inputs)).to(like.dtype)
    results = []
    for term, rows, reduce in message.outputs:
        shape, result = result_shape(rows, counts), values[term]
        if rows.place != OWN:
            index = (
                torch.arange(items, device=like.device) // BLOCK
                if rows.place == SHARED
                else indices[rows.place]
            )
            result = _reduced(result, reduce, index, shape[0])
        results.append((result != 0 if rows.is_bool else result).reshape(shape))
    return results


def plan(operation: MessageOperation, problem: MessageProblem) -> Plan:
    message = problem.message
    first, end = len(message.operands), len(message.operands) + len(message.wraps)

    @torch.no_grad()
    def run(*tensors: Tensor) -> bool:
        operands, indices, counts = tensors[:first], tensors[first:end], tensors[end].tolist()
        if messages.index_error(message, indices, counts):
            return True
        for result, found in zip(
            tensors[end + 1 :], evaluate(message, operands, indices, counts), strict=True
        ):
            result.copy_(found)
        return False

    return Plan("aten.index_add", run)
