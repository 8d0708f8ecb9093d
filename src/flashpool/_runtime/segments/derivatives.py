"""The operations on segments as operators, with their derivatives of every order.

Think of a weighted sum as the number

    sum over the items of  weight * dot(input's row, gradient's row)

which is linear in the weights, the input and the gradient. POOL, BACKWARD and DOT are its three partial
derivatives, so the derivative of each is made of the other two. The other reductions are linear once the
input is fixed, and their higher derivatives are written with the sum's.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from flashpool._backends.aten import segments as composition
from flashpool._core.private import is_plain
from flashpool._core.reductions import Reduction, Saves
from flashpool._core.segments import Form, Segmenting, SegmentOperation, SegmentProblem, Ties, resolve
from flashpool._core.tensors import widest_float
from flashpool._runtime.groups import Groups, Operands, invoke
from flashpool._runtime.operators import apply, define

POOL, SELECT, BACKWARD, DOT, _ = SegmentOperation


class SegmentGroups(Groups):
    operations, settings = SegmentOperation, Segmenting
    added = ("result_dtype",)

    def describe(self, operation: Any, settings: Segmenting, operands: Operands) -> tuple[Any, ...]:
        return tuple([None if each is None else (each.shape, each.dtype, each.device) for each in operands])

    def resolve(self, operation: Any, settings: Segmenting, *description: Any) -> SegmentProblem:
        return resolve(operation, settings, *[None if each is None else Form(*each) for each in description])

    def batch(self, operation: Any, settings: Segmenting, operands: Operands, mapped: Sequence[bool]) -> Any:
        """Unless the items themselves differ from one entry to the next, the entries are just wider rows."""
        has_rows = [operand.name in ("input", "gradient", "saved") for operand in operation.operands]
        if operation is DOT or any(has and not rows for has, rows in zip(mapped, has_rows, strict=True)):
            return super().batch(operation, settings, operands, mapped)
        count = next(each.shape[0] for each, has in zip(operands, mapped, strict=True) if has)
        widened = [
            (each if has else each.expand(count, *each.shape)).movedim(0, 1)
            if rows and each is not None
            else each
            for each, has, rows in zip(operands, mapped, has_rows, strict=True)
        ]
        results = invoke(operation, settings, widened)
        return tuple(each.movedim(1, 0) for each in results) if operation is SELECT else results.movedim(1, 0)

    def record(
        self, operation: Any, settings: Segmenting, operands: Operands, derivable: Callable[..., Any]
    ) -> Any:
        if operation is POOL and settings.saves is Saves.MASK and operands[1] is None:
            return derivable(SELECT, settings, [operands[0], *operands[2:]])[0]
        if operation is BACKWARD and settings.saves is Saves.INPUT:
            gradient, _, input, *guides = operands
            return _linearised(settings, input, guides).pull_back(gradient)
        return derivable(operation, settings, operands)

    def saves(self, operation: Any, settings: Segmenting, operands: Operands, results: Any) -> Operands:
        """The operands in their places, without a first one that no derivative needs."""
        first, *others = operands
        if operation is SELECT:
            return results[1], *others
        weights = others[0]
        is_needed = operation is DOT or settings.saves is Saves.INPUT or _varies(weights)
        return first if is_needed else None, *others

    def transpose(
        self, operation: Any, settings: Segmenting, saved: Operands, gradient: Tensor, wanted: Sequence[bool]
    ) -> Operands:
        first, second, *_ = saved
        guides = saved[-3:]
        calls: list[tuple[Any, ...]]
        if operation is SELECT:
            calls = [(BACKWARD, gradient, None, first)]
        elif operation is POOL:
            input = first if settings.saves is Saves.INPUT else None
            calls = [(BACKWARD, gradient, second, input), (DOT, gradient, first)]
        elif operation is DOT:
            calls = [(POOL, second, gradient), (BACKWARD, first, gradient, None)]
        elif settings.saves is Saves.MASK:
            return [composition.at_winners(gradient, saved[2], guides[-1])]
        else:
            calls = [(POOL, gradient, second), (DOT, first, gradient)]
        return [
            apply(call[0], settings, *call[1:], *guides) if is_wanted else None
            for call, is_wanted in zip(calls, wanted, strict=False)
        ]

    def tangent(self, operation: Any, settings: Segmenting, saved: Operands, tangents: Operands) -> Any:
        if operation is SELECT:
            return composition.at_winners(tangents[0], saved[0], saved[-1])
        if settings.saves is Saves.INPUT:
            return _linearised(settings, saved[0], saved[-3:]).push_forward(tangents[0])
        # What is left is linear in each of its first two operands.
        terms = [
            apply(operation, settings, *saved[:place], tangent, *saved[place + 1 :])
            for place, tangent in enumerate(tangents[:2])
            if tangent is not None
        ]
        return reduce(torch.add, terms)


def _varies(weights: Tensor | None) -> bool:
    """Whether a derivative by the weights may be asked for. Outside plain autograd, that cannot be seen."""
    return weights is not None and (weights.requires_grad or not is_plain(weights))


class _Moments:
    """A segment's variance changes with an item x by 2 * (x - mean) / (count - correction)."""

    def __init__(self, settings: Segmenting, input: Tensor, guides: Operands) -> None:
        self._sum, self._guides = settings._replace(reduction=Reduction.SUM, correction=0.0), guides
        self._input = input.to(widest_float(input.device))
        count = self._total(self._input.new_ones(input.shape[0], *[1] * (input.dim() - 1)))
        self._mean, self._stopped = (
            self._total(self._input) / count.clamp(min=1),
            count <= settings.correction,
        )
        self._weight = 2 / (count - settings.correction).masked_fill(self._stopped, 1)
        if settings.reduction is Reduction.STD:
            deviation = apply(POOL, settings, self._input, None, *guides)
            self._stopped = self._stopped | (deviation == 0)
            self._weight = self._weight / (2 * deviation.masked_fill(self._stopped, 1))

    def _total(self, rows: Tensor) -> Any:
        return apply(POOL, self._sum, rows, None, *self._guides)

    def _spread(self, rows: Tensor) -> Any:
        return apply(BACKWARD, self._sum, rows, None, None, *self._guides)

    def push_forward(self, tangent: Tensor) -> Any:
        change = tangent.to(self._input.dtype)
        centred = self._total(self._input * change) - self._mean * self._total(change)
        return (self._weight * centred).masked_fill(self._stopped, 0).to(tangent.dtype)

    def pull_back(self, gradient: Tensor) -> Any:
        slope = (self._weight * gradient).masked_fill(self._stopped, 0)
        return (self._input * self._spread(slope) - self._spread(slope * self._mean)).to(gradient.dtype)


def _linearised(settings: Segmenting, input: Tensor, guides: Operands) -> Any:
    """The derivative at an input, as a `push_forward` and a `pull_back` that can be differentiated again."""
    if settings.ties is Ties.FIRST:
        return _Moments(settings, input, guides)
    return composition.Shares(settings, input.detach(), composition.Guides(*guides))


define(SegmentGroups())
