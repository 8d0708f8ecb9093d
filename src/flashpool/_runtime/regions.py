"""The operations on regions as operators, with their derivatives of every order.

Once the boxes and the winners are given, every operation is linear in its first operand.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from flashpool._core import regions
from flashpool._core.regions import RegionOperation, RegionPooling, RegionProblem
from flashpool._runtime.groups import Groups, Operands
from flashpool._runtime.operators import apply, define


def pool(pooling: RegionPooling, input: Tensor, boxes: Tensor, winners: Tensor | None = None) -> Tensor:
    """Given the winners of another map, it takes this one's elements in their places."""
    if winners is None:
        return apply(RegionOperation.POOL, pooling, input, boxes)  # type: ignore[no-any-return]
    return apply(RegionOperation.TAKE, pooling, input, boxes, winners)  # type: ignore[no-any-return]


class RegionGroups(Groups):
    operations, settings = RegionOperation, RegionPooling

    def describe(self, operation: RegionOperation, pooling: RegionPooling, operands: Operands) -> Any:
        has_winners = len(operands) > 2 and operands[2] is not None
        return operands[1].shape[0], operands[0].dtype, operands[0].device, has_winners

    def resolve(self, operation: RegionOperation, pooling: RegionPooling, *description: Any) -> RegionProblem:
        return regions.resolve(operation, pooling, *description)

    def record(
        self,
        operation: RegionOperation,
        pooling: RegionPooling,
        operands: Operands,
        derivable: Callable[..., Any],
    ) -> Any:
        if operation is RegionOperation.POOL and pooling.reduction.selects:
            return derivable(RegionOperation.POOL_WITH_WINNERS, pooling, operands)[0]
        return derivable(operation, pooling, operands)

    def saves(
        self, operation: RegionOperation, pooling: RegionPooling, operands: Operands, results: Any
    ) -> Operands:
        has_new_winners = operation is RegionOperation.POOL_WITH_WINNERS
        return (operands[1], results[1]) if has_new_winners else operands[1:]

    def transpose(
        self,
        operation: RegionOperation,
        pooling: RegionPooling,
        saved: Operands,
        gradient: Tensor,
        wanted: Sequence[bool],
    ) -> Operands:
        if operation is RegionOperation.BACKWARD:
            return [pool(pooling, gradient, *saved)]
        return [apply(RegionOperation.BACKWARD, pooling, gradient, *saved)]

    def tangent(
        self, operation: RegionOperation, pooling: RegionPooling, saved: Operands, tangents: Operands
    ) -> Any:
        if operation is RegionOperation.BACKWARD:
            return apply(operation, pooling, tangents[0], *saved)
        return pool(pooling, tangents[0], *saved)


define(RegionGroups())
