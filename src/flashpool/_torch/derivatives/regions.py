"""The operations on regions as operators, with their derivatives of every order.

Once the boxes and the winners are given, every operation is linear in its first operand.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from flashpool._core.call import Call
from flashpool._core.regions import RegionOperation
from flashpool._torch.operators import apply, define
from flashpool._torch.rules import Operands, Rules


def pool(call: Call, input: Tensor, boxes: Tensor, winners: Tensor | None = None) -> Tensor:
    """Given the winners of another map, it takes this one's elements in their places."""
    if winners is None:
        return apply(RegionOperation.POOL, call, input, boxes)  # type: ignore[no-any-return]
    return apply(RegionOperation.TAKE, call, input, boxes, winners)  # type: ignore[no-any-return]


class RegionRules(Rules):
    operations = RegionOperation

    def recorded(self, operation: RegionOperation, call: Call) -> RegionOperation:
        needs_winners = operation is RegionOperation.POOL and call.reduction.selects
        return RegionOperation.POOL_WITH_WINNERS if needs_winners else operation

    def saves(
        self, operation: RegionOperation, call: Call, operands: Operands, results: Sequence[Any]
    ) -> Operands:
        has_new_winners = operation is RegionOperation.POOL_WITH_WINNERS
        return (operands[1], results[1]) if has_new_winners else operands[1:]

    def transpose(
        self,
        operation: RegionOperation,
        call: Call,
        saved: Operands,
        gradient: Tensor,
        wanted: Sequence[bool],
    ) -> Operands:
        if operation is RegionOperation.BACKWARD:
            return [pool(call, gradient, *saved)]
        return [apply(RegionOperation.BACKWARD, call, gradient, *saved)]

    def tangent(self, operation: RegionOperation, call: Call, saved: Operands, tangents: Operands) -> Any:
        if operation is RegionOperation.BACKWARD:
            return apply(operation, call, tangents[0], *saved)
        return pool(call, tangents[0], *saved)


define(RegionRules())
