"""The operations on windows as operators, with their derivatives of every order.

Each operation is linear in its first operand, once the winners are chosen. The exception is a reduction that
saves its input, whose derivative `jacobians` gives in terms of linear operations.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flashpool._core.contract import Role
from flashpool._core.geometry import Kind
from flashpool._core.mask import names_nothing
from flashpool._core.operations import VALID, Operation
from flashpool._core.pooling import Pooling
from flashpool._core.problem import Problem
from flashpool._core.reductions import Saves
from flashpool._core.validation import resolve
from flashpool._runtime import jacobians
from flashpool._runtime.groups import Groups, Operands, invoke
from flashpool._runtime.operators import apply, define


def pool(
    pooling: Pooling, input: Tensor, starts: Tensor | None, with_indices: bool, valid: Tensor | None = None
) -> Any:
    if not with_indices:
        return apply(Operation.POOL, pooling, input, starts, valid)
    values, mask = apply(Operation.POOL_WITH_MASK, pooling, input, starts, valid)
    return values, apply(Operation.LOCATE, pooling, mask, starts)


class WindowGroups(Groups):
    operations, settings = Operation, Pooling
    added = ("result_dtype", "correction", "empty", "masked", "skip_nan", "as_pytorch", "valid")

    def describe(self, operation: Operation, pooling: Pooling, operands: Operands) -> tuple[Any, ...]:
        first, has_values = operands[0], operation.operands[0].role is Role.DATA
        planes = tuple(first.shape[: self.independent_dimensions(operation, pooling, operands)])
        valid = operands[-1] if operation.operands[-1] == VALID else None
        shapes = () if valid is None else (tuple(valid.shape),)
        return planes, first.dtype if has_values else torch.float32, first.device, *shapes

    def resolve(self, operation: Operation, pooling: Pooling, *description: Any) -> Problem:
        return resolve(operation, pooling, *description)

    def independent_dimensions(self, operation: Operation, pooling: Pooling, operands: Operands) -> int:
        # A mask has one more dimension, for the bytes of an entry.
        return int(operands[0].ndim) - pooling.rank - (operation.operands[0].role is Role.MASK)

    def batch(
        self, operation: Operation, pooling: Pooling, operands: Operands, mapped: Sequence[bool]
    ) -> Any:
        """A problem takes any number of dimensions before its planes, so the mapped one is just another."""
        pairs = list(zip(operands, mapped, strict=True))
        count = next(operand.shape[0] for operand, has in pairs if has)
        expanded = [
            each
            if has or each is None
            else each[None]
            if operand == VALID
            else each.expand(count, *each.shape)
            for operand, (each, has) in zip(operation.operands, pairs, strict=True)
        ]
        return invoke(operation, pooling, expanded)

    def record(
        self, operation: Operation, pooling: Pooling, operands: Operands, derivable: Callable[..., Any]
    ) -> Any:
        if operation is Operation.BACKWARD and pooling.reduction.saves is Saves.INPUT:
            return jacobians.pull_back(pooling, operands[1], None, operands[0])
        if operation is Operation.POOL and pooling.reduction.selects:
            return derivable(Operation.POOL_WITH_MASK, pooling, operands)[0]
        return derivable(operation, pooling, operands)

    def saves(self, operation: Operation, pooling: Pooling, operands: Operands, results: Any) -> Operands:
        first, *others = operands
        if operation not in (Operation.POOL, Operation.POOL_WITH_MASK):
            return others
        mask = results[1] if operation is Operation.POOL_WITH_MASK else None
        reduction, (starts, valid) = pooling.reduction, others
        needs_input = pooling.skip_nan and reduction.is_linear  # It says where the NaNs are.
        kept = first if needs_input else reduction.saves.pick(first, mask)
        return kept, starts, None if reduction.selects else valid

    def transpose(
        self,
        operation: Operation,
        pooling: Pooling,
        saved: Operands,
        gradient: Tensor,
        wanted: Sequence[bool],
    ) -> Operands:
        match operation:
            case Operation.POOL | Operation.POOL_WITH_MASK:
                return [_backward(pooling, gradient, *saved)]
            case Operation.BACKWARD if pooling.reduction.selects:
                return [_at_winners(pooling, gradient, *saved)]
            case Operation.BACKWARD:
                return [apply(Operation.POOL, pooling, gradient)]
            case Operation.UNPOOL:
                return [apply(Operation.TAKE, pooling, gradient, *saved)]
        return [_added_at(pooling, gradient, *saved)]

    def tangent(self, operation: Operation, pooling: Pooling, saved: Operands, tangents: Operands) -> Any:
        if operation not in (Operation.POOL, Operation.POOL_WITH_MASK):
            return apply(operation, pooling, tangents[0], *saved)
        kept, starts, valid = saved
        if pooling.reduction.selects:
            return _unless_empty(pooling, _at_winners(pooling, tangents[0], kept, starts), kept)
        if pooling.reduction.is_linear and not pooling.omits:
            return apply(operation, pooling, tangents[0])
        return jacobians.push_forward(pooling, kept, valid, tangents[0])


def _backward(pooling: Pooling, gradient: Tensor, kept: Any, starts: Any, valid: Any) -> Any:
    if pooling.reduction.selects:
        gradient = _unless_empty(pooling, gradient, kept)
    elif pooling.omits:
        return jacobians.pull_back(pooling, kept, valid, gradient)
    return apply(Operation.BACKWARD, pooling, gradient, kept, starts)


def _unless_empty(pooling: Pooling, small: Tensor, mask: Tensor) -> Tensor:
    """Zero for each window without a winner. Kernels then add that zero somewhere harmless, or nowhere."""
    return small.masked_fill(names_nothing(mask), 0) if pooling.omits else small


def _at_winners(pooling: Pooling, large: Tensor, mask: Tensor, starts: Tensor | None) -> Any:
    indices = apply(Operation.LOCATE, pooling, mask, starts)
    by_index = pooling._replace(kind=Kind.INDEXED, outputs=tuple(indices.shape[-pooling.rank :]))
    return apply(Operation.TAKE, by_index, large, indices) if indices.numel() else indices.to(large.dtype)


def _added_at(pooling: Pooling, values: Tensor, indices: Tensor) -> Tensor:
    """The transpose of TAKE. Its indices may repeat and lie anywhere, so no kernel for windows serves."""
    planes = values.shape[: -pooling.rank]
    zeros = values.new_zeros(*planes, math.prod(pooling.sizes))
    flat = *planes, math.prod(values.shape[-pooling.rank :])
    total = zeros.scatter_add(-1, indices.reshape(flat).long(), values.reshape(flat))
    return total.view(*planes, *pooling.sizes)


define(WindowGroups())
