"""What PyTorch must be told of a kind of operation: its derivatives, and how vmap and DTensor treat it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from flashpool._core.call import Call
from flashpool._core.contract import AnyOperation
from flashpool._torch.schemas import Schema

Operands: TypeAlias = Sequence[Any]
"""A tensor for each of an operation's operands, or None for one that is absent."""


class Rules(ABC):
    operations: ClassVar[type[AnyOperation]]

    def composed(self, operation: Any, call: Call, operands: Operands) -> Any:
        """If an operation has no derivatives of its own for this call, its result from others that have."""
        return None

    def in_pieces(self, operation: Any, call: Call, operands: Operands) -> Any:
        """If no kernel takes this call whole, its result on plain tensors from calls that one does take."""
        return None

    def recorded(self, operation: Any, call: Call) -> AnyOperation:
        """What runs in an operation's place when a derivative is wanted. Its first result is the same."""
        return operation  # type: ignore[no-any-return]

    @abstractmethod
    def saves(self, operation: Any, call: Call, operands: Operands, results: Sequence[Any]) -> Operands:
        """The tensors to keep for `transpose` and `tangent`. It only picks among its arguments.

        If only the first operand wants a gradient, those that are not None follow it in `BACKWARD`.
        """

    def is_one_launch(self, operation: Any, call: Call) -> bool:
        """Whether the first operand's gradient is `BACKWARD` of the result's and of what was saved."""
        return not call.reduction.omits  # Backward from winners takes no mask, though it has a slot for one.

    @abstractmethod
    def transpose(
        self, operation: Any, call: Call, saved: Operands, gradient: Tensor, wanted: Sequence[bool]
    ) -> Operands:
        """The gradients of the first few operands, given that of the first result."""

    @abstractmethod
    def tangent(self, operation: Any, call: Call, saved: Operands, tangents: Operands) -> Any:
        """The tangent of the first result, given those of the operands, of which any may be None."""

    def batch(self, operation: Any, call: Call, operands: Operands, mapped: Sequence[bool]) -> Any:
        """The results under vmap. They and the `mapped` operands have the mapped dimension first."""
        count = next(len(operand) for operand, has in zip(operands, mapped, strict=True) if has)
        pairs = list(zip(operands, mapped, strict=True))
        rows = [
            invoke(operation, call, [operand[row] if has else operand for operand, has in pairs])
            for row in range(count)
        ]
        is_pair = len(operation.results) > 1
        return tuple(map(torch.stack, zip(*rows, strict=True))) if is_pair else torch.stack(rows)

    def independent_dimensions(self, operation: Any, call: Call, operands: Operands) -> int:
        """How many first dimensions all the tensors share, such that DTensor may shard along any of them."""
        return 0


# `operators.define` fills these.
RULES: dict[AnyOperation, Rules] = {}
SCHEMAS: dict[AnyOperation, Schema] = {}
OPERATORS: dict[AnyOperation, Any] = {}


def invoke(operation: AnyOperation, call: Call, operands: Operands) -> Any:
    """Calls an operation through PyTorch's dispatcher."""
    return OPERATORS[operation](*SCHEMAS[operation].join(call, operands))
