"""The operations on segments as operators, with their derivatives of every order.

Think of a weighted sum as the number

    sum over the items of  weight * dot(input's row, gradient's row)

which is linear in the weights, the input and the gradient. POOL, BACKWARD and DOT are its three partial
derivatives, so the derivative of each is made of the other two. The other reductions are linear once the
input is fixed, and their higher derivatives are written with the sum's.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from flashpool._core.call import Call
from flashpool._core.reductions import Mean, Reduction, Saves, Sum
from flashpool._core.segments.operations import SegmentOperation
from flashpool._torch.decompositions import segments as composition
from flashpool._torch.derivatives.jacobians import Linearization
from flashpool._torch.operators import apply, define
from flashpool._torch.private import is_plain
from flashpool._torch.rules import Operands, Rules, invoke

POOL, SELECT, BACKWARD, DOT, _ = SegmentOperation


class SegmentRules(Rules):
    operations = SegmentOperation

    def batch(self, operation: Any, call: Call, operands: Operands, mapped: Sequence[bool]) -> Any:
        """Unless the items themselves differ from one entry to the next, the entries are just wider rows."""
        has_rows = [operand.name in ("input", "gradient", "saved") for operand in operation.operands]
        if operation is DOT or any(has and not rows for has, rows in zip(mapped, has_rows, strict=True)):
            return super().batch(operation, call, operands, mapped)
        count = next(each.shape[0] for each, has in zip(operands, mapped, strict=True) if has)
        widened = [
            (each if has else each.expand(count, *each.shape)).movedim(0, 1)
            if rows and each is not None
            else each
            for each, has, rows in zip(operands, mapped, has_rows, strict=True)
        ]
        results = invoke(operation, call, widened)
        return tuple(each.movedim(1, 0) for each in results) if operation is SELECT else results.movedim(1, 0)

    def composed(self, operation: Any, call: Call, operands: Operands) -> Any:
        if operation is BACKWARD and call.reduction.saves is Saves.INPUT:
            gradient, _, input, *guides = operands
            return _linearized(call, input, guides, gradient).pull_back(gradient)
        if operation is POOL and call.reduction.skip_nan and operands[1] is not None:
            return _weighted_without_nan(call, *operands)
        return None

    def recorded(self, operation: Any, call: Call) -> Any:
        return SELECT if operation is POOL and call.reduction.saves is Saves.WINNERS else operation

    def saves(self, operation: Any, call: Call, operands: Operands, results: Sequence[Any]) -> Operands:
        """The operands in their places, without a first one that no derivative needs."""
        first, *others = operands
        if operation is SELECT:
            return results[1], *others
        weights = others[0]
        is_needed = operation is DOT or _needs_input(call.reduction) or _varies(weights)
        return first if is_needed else None, *others

    def transpose(
        self, operation: Any, call: Call, saved: Operands, gradient: Tensor, wanted: Sequence[bool]
    ) -> Operands:
        first, second, *_ = saved
        guides = saved[-3:]
        steps: list[tuple[Any, ...]]
        if operation is SELECT:
            steps = [(BACKWARD, gradient, None, first)]
        elif operation is POOL and call.reduction.skip_nan:
            return [_linearized(call, first, guides, gradient).pull_back(gradient)]
        elif operation is POOL:
            input = first if call.reduction.saves is Saves.INPUT else None
            steps = [(BACKWARD, gradient, second, input), (DOT, gradient, first)]
        elif operation is DOT:
            steps = [(POOL, second, gradient), (BACKWARD, first, gradient, None)]
        elif call.reduction.saves is Saves.WINNERS:
            return [composition.at_winners(gradient, saved[2], guides[-1])]
        else:
            steps = [(POOL, gradient, second), (DOT, first, gradient)]
        return [
            apply(step[0], call, *step[1:], *guides) if is_wanted else None
            for step, is_wanted in zip(steps, wanted, strict=False)
        ]

    def tangent(self, operation: Any, call: Call, saved: Operands, tangents: Operands) -> Any:
        if operation is SELECT:
            return composition.at_winners(tangents[0], saved[0], saved[-1])
        if operation is POOL and _needs_input(call.reduction):
            return _linearized(call, saved[0], saved[-3:], tangents[0]).push_forward(tangents[0])
        # What is left is linear in each of its first two operands.
        terms = [
            apply(operation, call, *saved[:place], tangent, *saved[place + 1 :])
            for place, tangent in enumerate(tangents[:2])
            if tangent is not None
        ]
        return reduce(torch.add, terms)


def _varies(weights: Tensor | None) -> bool:
    """Whether a derivative by the weights may be asked for. Outside plain autograd, that cannot be seen."""
    return weights is not None and (weights.requires_grad or not is_plain(weights))


def _needs_input(reduction: Reduction) -> bool:
    """The input also says where the NaNs are."""
    return reduction.saves is Saves.INPUT or reduction.skip_nan


def _weighted_without_nan(call: Call, input: Tensor, weights: Tensor, *guides: Any) -> Any:
    is_number, plain = ~input.isnan(), call.of(Sum())
    total = apply(POOL, plain, torch.where(is_number, input, 0), weights, *guides)
    if not isinstance(call.reduction, Mean):
        return total
    count = apply(POOL, plain, is_number, None, *guides)
    return (total / count.clamp(min=1)).masked_fill(count == 0, call.reduction.value_if_empty)


class SegmentLinearization(Linearization):
    def __init__(self, call: Call, input: Tensor, guides: Operands, like: Tensor) -> None:
        self._guides = guides
        super().__init__(call, input, None, like)

    def reduce(self, reduction: Reduction, elements: Tensor, mask: Tensor | None = None) -> Any:
        return apply(POOL, self.call.of(reduction), elements, None, *self._guides)

    def spread(self, reduction: Reduction, groups: Tensor, input: Tensor | None = None) -> Any:
        return apply(BACKWARD, self.call.of(reduction), groups, None, input, *self._guides)

    def pairs(self) -> composition.SegmentPairs:
        groups = self.call.groups
        return composition.SegmentPairs(composition.Guides(*self._guides), groups.rows, groups.segments)

    def count(self) -> Any:
        if self.valid is not None:
            return self.total(self.valid).to(self.dtype)
        return self.total(self.input.new_ones(self.input.shape[0], *[1] * (self.input.dim() - 1)))


def _linearized(call: Call, input: Tensor, guides: Operands, like: Tensor) -> Any:
    """The derivative at an input, as a `push_forward` and a `pull_back` that can be differentiated again."""
    if call.reduction.selects:
        return composition.Shares(
            call.reduction, call.groups.segments, input.detach(), composition.Guides(*guides)
        )
    return SegmentLinearization(call, input, guides, like)


define(SegmentRules())
