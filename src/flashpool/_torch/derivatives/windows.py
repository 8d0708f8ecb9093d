"""The operations on windows as operators, with their derivatives of every order.

Each operation is linear in its first operand, once the winners are chosen. The exception is a reduction that
saves its input, whose Jacobian is stated in terms of linear operations.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashpool._core.call import Call
from flashpool._core.contract import Role
from flashpool._core.dtypes import DType
from flashpool._core.geometry import Kind
from flashpool._core.reductions import Reduction, Saves, Sum
from flashpool._core.windows.border import is_counted, with_margins
from flashpool._core.windows.operands import VALID
from flashpool._core.windows.operations import Operation
from flashpool._torch import bands, edges
from flashpool._torch.decompositions.geometry import window_of
from flashpool._torch.decompositions.pairs import WindowPairs
from flashpool._torch.decompositions.ranks import interpolated
from flashpool._torch.derivatives.jacobians import Linearization
from flashpool._torch.operators import apply, define
from flashpool._torch.rules import Operands, Rules, invoke
from flashpool._torch.schemas import as_tensor, map_constants
from flashpool._torch.tensors import DTYPES


def pool(call: Call, input: Tensor, starts: Tensor | None, with_indices: bool) -> Any:
    if not with_indices:
        return apply(Operation.POOL, call, input, starts)
    values, winners = apply(Operation.POOL_WITH_WINNERS, call, input, starts)
    return values, apply(Operation.LOCATE, call, winners, starts)


class WindowLinearization(Linearization):
    @property
    def size(self) -> float:
        return math.prod(self.call.groups.kernel, start=1.0)

    def reduce(self, reduction: Reduction, elements: Tensor, mask: Tensor | None = None) -> Any:
        return apply(Operation.POOL, self.call.of(reduction), elements, None, mask)

    def spread(self, reduction: Reduction, groups: Tensor, input: Tensor | None = None) -> Any:
        return apply(Operation.BACKWARD, self.call.of(reduction), groups, input)

    def pairs(self) -> WindowPairs:
        windows = map_constants(self.call, as_tensor).groups
        return WindowPairs(self.input, window_of(windows), windows.footprint)

    def count(self) -> Any:
        return self._total_of_valid(self.call)

    def elements(self) -> Any:
        return self._total_of_valid(self.call.over(weights=None))

    def _total_of_valid(self, call: Call) -> Any:
        sizes = call.groups.sizes
        valid = self.like.new_ones([1] * len(sizes), dtype=torch.bool) if self.valid is None else self.valid
        dtype = DType.int64 if call.groups.weights is None else DTYPES[self.dtype]
        counting = call.of(Sum(result_dtype=dtype)).over(channels_last=False)
        counting = counting.over(fill=int(is_counted(call.groups.fill, call.reduction)))
        return apply(Operation.POOL, counting, valid.expand(*valid.shape[: -len(sizes)], *sizes)).to(
            self.dtype
        )


def _between_neighbours(call: Call, input: Tensor, valid: Tensor | None) -> Tensor:
    """A quantile that lies between two elements, from the two calls that select them."""
    quantile: Any = call.reduction
    low, high = [apply(Operation.POOL, call.of(each), input, None, valid) for each in quantile.neighbours]
    count = WindowLinearization(call, input.detach(), valid, input).count()
    return interpolated(quantile, low, high, count).to(input.dtype)


class WindowRules(Rules):
    operations = Operation

    def independent_dimensions(self, operation: Operation, call: Call, operands: Operands) -> int:
        # A record of winners has one more dimension, for the bytes of an entry.
        return int(operands[0].ndim - call.groups.rank) - (operation.operands[0].role is Role.WINNERS)

    def batch(self, operation: Operation, call: Call, operands: Operands, mapped: Sequence[bool]) -> Any:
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
        return invoke(operation, call, expanded)

    def composed(self, operation: Operation, call: Call, operands: Operands) -> Any:
        reduction = call.reduction
        if operation is Operation.POOL and reduction.interpolates:
            return _between_neighbours(call, operands[0], operands[2])
        is_plain_sum = reduction.is_linear and not reduction.omits
        if operation is Operation.BACKWARD and not (reduction.selects or is_plain_sum):
            gradient, input, _, valid = operands
            on_padded = WindowLinearization(*edges.on_padded(call, input, valid), gradient)
            return edges.folded(on_padded.pull_back(gradient), with_margins(call.groups)[1])
        return None

    def in_pieces(self, operation: Operation, call: Call, operands: Operands) -> Any:
        has_border = operation is Operation.BACKWARD and call.groups.padding_modes
        return bands.backward(call, operands) if has_border else None

    def is_one_launch(self, operation: Operation, call: Call) -> bool:
        return super().is_one_launch(operation, call) and not call.groups.padding_modes

    def recorded(self, operation: Operation, call: Call) -> Operation:
        return (
            Operation.POOL_WITH_WINNERS
            if operation is Operation.POOL and call.reduction.selects
            else operation
        )

    def saves(self, operation: Operation, call: Call, operands: Operands, results: Sequence[Any]) -> Operands:
        first, *others = operands
        if operation not in (Operation.POOL, Operation.POOL_WITH_WINNERS):
            return others
        reduction, (starts, valid) = call.reduction, others
        if reduction.selects:
            return results[1], starts, None
        # The input also says where the NaNs are.
        return first if reduction.saves is Saves.INPUT or reduction.skip_nan else None, starts, valid

    def transpose(
        self,
        operation: Operation,
        call: Call,
        saved: Operands,
        gradient: Tensor,
        wanted: Sequence[bool],
    ) -> Operands:
        match operation:
            case Operation.POOL | Operation.POOL_WITH_WINNERS:
                return [apply(Operation.BACKWARD, call, gradient, *saved)]
            case Operation.BACKWARD if call.reduction.selects:
                return [_at_winners(call, gradient, *saved[:2])]
            case Operation.BACKWARD:
                return [apply(Operation.POOL, call.over(fill=0), gradient)]
            case Operation.UNPOOL:
                return [apply(Operation.TAKE, call, gradient, *saved)]
        return [_added_at(call, gradient, *saved)]

    def tangent(self, operation: Operation, call: Call, saved: Operands, tangents: Operands) -> Any:
        if operation not in (Operation.POOL, Operation.POOL_WITH_WINNERS):
            return apply(operation, call, tangents[0], *saved)
        kept, starts, valid = saved
        if call.reduction.selects:
            return _at_winners(call, tangents[0], kept, starts)
        if call.reduction.is_linear and not call.reduction.omits:
            return apply(operation, call.over(fill=0), tangents[0])
        _, tangent, _ = edges.on_padded(call.over(fill=0), tangents[0], None)
        return WindowLinearization(*edges.on_padded(call, kept, valid), tangent).push_forward(tangent)


def _at_winners(call: Call, large: Tensor, winners: Tensor, starts: Tensor | None) -> Any:
    """Zero for a window that has no winner."""
    call, large, _ = edges.on_padded(call.over(fill=0), large, None)
    indices, nothing = apply(Operation.LOCATE, call, winners, starts), None
    if not indices.numel():
        return indices.to(large.dtype)
    if call.reduction.omits or call.groups.footprint is not None:
        nothing = (winners == 255).all(-1)  # Every byte of `WinnerFormat.nothing` is 255.
        indices = indices.masked_fill(nothing, 0)
    by_index = call.over(kind=Kind.INDEXED, outputs=tuple(indices.shape[-call.groups.rank :]), footprint=None)
    taken = apply(Operation.TAKE, by_index, large, indices)
    return taken if nothing is None else taken.masked_fill(nothing, 0)


def _added_at(call: Call, values: Tensor, indices: Tensor) -> Tensor:
    """The transpose of TAKE. Its indices may repeat and lie anywhere, so no kernel for windows serves.

    Only three things come here: the third derivative of max pooling, reverse mode over its tangent, and the
    second derivative of unpooling.
    """
    planes = values.shape[: -call.groups.rank]
    zeros = values.new_zeros(*planes, math.prod(call.groups.sizes))
    flat = *planes, math.prod(values.shape[-call.groups.rank :])
    total = zeros.scatter_add(-1, indices.reshape(flat).long(), values.reshape(flat))
    return total.view(*planes, *call.groups.sizes)


define(WindowRules())
