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
from flashpool._core.segments.problem import GUIDES, INDEX, saves
from flashpool._torch.decompositions.ranks import interpolated
from flashpool._torch.decompositions.segment_pairs import Guides, SegmentPairs, at_winners
from flashpool._torch.decompositions.segments import Shares
from flashpool._torch.derivatives.jacobians import Linearization
from flashpool._torch.operators import apply, define
from flashpool._torch.private import is_plain
from flashpool._torch.rules import Operands, Rules, invoke

POOL, SELECT, BACKWARD, DOT, _, SOFTMAX = SegmentOperation


def _guides(operation: Any, operands: Operands) -> Guides:
    first = operation.operands.index(INDEX)
    return Guides(*operands[first : first + len(GUIDES)])


class SegmentRules(Rules):
    operations = SegmentOperation

    def batch(self, operation: Any, call: Call, operands: Operands, mapped: Sequence[bool]) -> Any:
        """Unless the items themselves differ from one entry to the next, the entries are one more axis."""
        has_rows = [operand.name in ("input", "gradient", "saved") for operand in operation.operands]
        differ = any(has and not rows for has, rows in zip(mapped, has_rows, strict=True))
        if operation is DOT or differ or call.groups.weighted_axes:
            return super().batch(operation, call, operands, mapped)
        count = next(each.shape[0] for each, has in zip(operands, mapped, strict=True) if has)

        def widened(operand: Any, has: bool, rows: bool) -> Any:
            if operand is None or has:
                return operand
            return (
                operand.expand(count, *operand.shape)
                if rows
                else operand[None]
                if operand.ndim > 1
                else operand
            )

        return invoke(
            operation, call.over(dim=call.groups.dim + 1), [*map(widened, operands, mapped, has_rows)]
        )

    def composed(self, operation: Any, call: Call, operands: Operands) -> Any:
        first, second = operands[:2]
        if operation is POOL and call.reduction.interpolates:
            return _between_neighbours(call, first, _guides(operation, operands))
        if operation not in (BACKWARD, DOT) or saves(call.reduction) is not Saves.INPUT:
            return None
        guides = _guides(operation, operands)
        if operation is DOT:
            return _Counted(call, second, guides).dot(first, second)
        if call.reduction.is_linear:
            return _Counted(call, operands[2], guides).backward(first, second)
        return _linearized(call, operands[2], guides, first).pull_back(first)

    def recorded(self, operation: Any, call: Call) -> Any:
        return SELECT if operation is POOL and call.reduction.saves is Saves.WINNERS else operation

    def saves(self, operation: Any, call: Call, operands: Operands, results: Sequence[Any]) -> Operands:
        """The operands in their places. The first is a result if that serves, or None if it is not needed."""
        first, *others = operands
        if operation in (SELECT, SOFTMAX):
            return results[operation is SELECT], *others
        is_needed = operation is DOT or saves(call.reduction) is Saves.INPUT or _varies(others[0])
        return first if is_needed else None, *others

    def is_one_launch(self, operation: Any, call: Call) -> bool:
        return operation is not SOFTMAX

    def transpose(
        self, operation: Any, call: Call, saved: Operands, gradient: Tensor, wanted: Sequence[bool]
    ) -> Operands:
        (first, second), guides = saved[:2], _guides(operation, saved)
        steps: list[tuple[Any, ...]]
        if operation is SOFTMAX:
            return [_through_softmax(call, first, guides, gradient)]
        if operation is SELECT:
            steps = [(BACKWARD, gradient, None, first)]
        elif operation is POOL:
            input = first if saves(call.reduction) is Saves.INPUT else None
            steps = [(BACKWARD, gradient, second, input), (DOT, gradient, first)]
        elif operation is DOT:
            steps = [(POOL, second, gradient), (BACKWARD, first, gradient, None)]
        elif call.reduction.saves is Saves.WINNERS:
            return [at_winners(gradient, saved[2], guides.gather, call.groups.dim)]
        else:
            steps = [(POOL, gradient, second), (DOT, first, gradient)]
        call = _of_changes(call)
        return [
            apply(step[0], call, *step[1:], *guides) if is_wanted else None
            for step, is_wanted in zip(steps, wanted, strict=False)
        ]

    def tangent(self, operation: Any, call: Call, saved: Operands, tangents: Operands) -> Any:
        guides = _guides(operation, saved)
        if operation is SOFTMAX:
            return _through_softmax(call, saved[0], guides, tangents[0])
        if operation is SELECT:
            return at_winners(tangents[0], saved[0], guides.gather, call.groups.dim)
        if operation is POOL and not call.reduction.is_linear:
            return _linearized(call, saved[0], guides, tangents[0]).push_forward(tangents[0])
        # What is left is linear in each of its first two operands.
        factors = [
            (*saved[:place], tangent, *saved[place + 1 : 2])
            for place, tangent in enumerate(tangents[:2])
            if tangent is not None
        ]
        if operation is POOL and call.reduction.omits:
            counted = _Counted(call, saved[0], guides)
            return reduce(torch.add, [counted.pool(*each) for each in factors])
        return reduce(torch.add, [apply(operation, _of_changes(call), *each, *saved[2:]) for each in factors])


def _of_changes(call: Call) -> Call:
    """The result of an empty segment is a constant, so in a mean of changes it is 0."""
    is_plain_mean = isinstance(call.reduction, Mean) and not call.reduction.omits
    return call.of(Mean(empty=0.0)) if is_plain_mean else call


def _varies(weights: Tensor | None) -> bool:
    """Whether a derivative by the weights may be asked for. Outside plain autograd, that cannot be seen."""
    return weights is not None and (weights.requires_grad or not is_plain(weights))


def _count(call: Call, input: Tensor, guides: Guides) -> Any:
    """The elements that count in each segment, in a shape that broadcasts against the result."""
    if call.reduction.skip_nan:
        valid = ~input.isnan()
    elif guides.numbers is not None and guides.numbers.ndim > 1:
        valid = torch.ones_like(guides.numbers, dtype=torch.bool)
    else:
        shape = [size if axis == call.groups.dim else 1 for axis, size in enumerate(input.shape)]
        valid = input.new_ones(shape, dtype=torch.bool)
    return apply(POOL, call.of(Sum()), valid, None, *guides)


def _between_neighbours(call: Call, input: Tensor, guides: Guides) -> Tensor:
    """A quantile that lies between two elements, from the two calls that select them."""
    neighbours = [apply(POOL, call.of(each), input, None, *guides) for each in call.reduction.neighbours]  # type: ignore[attr-defined]
    return interpolated(call.reduction, *neighbours, _count(call, input, guides)).to(input.dtype)  # type: ignore[call-arg]


def _through_softmax(call: Call, shares: Tensor, guides: Guides, change: Tensor) -> Any:
    """The Jacobian is symmetric, so this gives both gradients and tangents."""
    call, wide = call.of(Sum()), change.to(torch.promote_types(change.dtype, torch.float32))
    product = wide * shares
    mean = apply(BACKWARD, call, apply(POOL, call, product, None, *guides), None, None, *guides)
    return torch.addcmul(product, shares, mean, value=-1).to(change.dtype)


class _Counted:
    """A sum or a mean that counts its elements, as a plain sum between two constant factors."""

    def __init__(self, call: Call, input: Tensor, guides: Guides) -> None:
        self._reduction, self._sum, self._guides = call.reduction, call.of(Sum()), guides
        self._is_nan = input.isnan() if call.reduction.skip_nan else None
        self._count = _count(call, input, guides)

    def _of_elements(self, elements: Tensor) -> Tensor:
        return elements if self._is_nan is None else torch.where(self._is_nan, 0, elements)

    def _of_groups(self, groups: Tensor) -> Tensor:
        groups = groups / self._count.clamp(min=1) if isinstance(self._reduction, Mean) else groups
        return torch.where(self._count < max(self._reduction.min_count, 1), 0, groups)

    def pool(self, input: Tensor, weights: Tensor | None) -> Tensor:
        return self._of_groups(apply(POOL, self._sum, self._of_elements(input), weights, *self._guides))

    def backward(self, gradient: Tensor, weights: Tensor | None) -> Tensor:
        return self._of_elements(
            apply(BACKWARD, self._sum, self._of_groups(gradient), weights, None, *self._guides)
        )

    def dot(self, gradient: Tensor, input: Tensor) -> Any:
        return apply(DOT, self._sum, self._of_groups(gradient), self._of_elements(input), *self._guides)


class SegmentLinearization(Linearization):
    def __init__(self, call: Call, input: Tensor, guides: Guides, like: Tensor) -> None:
        self._guides = guides
        super().__init__(call, input, None, like)

    def reduce(self, reduction: Reduction, elements: Tensor, mask: Tensor | None = None) -> Any:
        return apply(POOL, self.call.of(reduction), elements, None, *self._guides)

    def spread(self, reduction: Reduction, groups: Tensor, input: Tensor | None = None) -> Any:
        return apply(BACKWARD, self.call.of(reduction), groups, None, input, *self._guides)

    def pairs(self) -> SegmentPairs:
        return SegmentPairs(self.call.groups, self._guides, self.input.ndim)

    def count(self) -> Any:
        return _count(self.call, self.input, self._guides).to(self.dtype)


def _linearized(call: Call, input: Tensor, guides: Guides, like: Tensor) -> Any:
    """The derivative at an input, as a `push_forward` and a `pull_back` that can be differentiated again."""
    if call.reduction.selects:
        return Shares(call.reduction, SegmentPairs(call.groups, guides, input.ndim), input.detach())
    return SegmentLinearization(call, input, guides, like)


define(SegmentRules())
