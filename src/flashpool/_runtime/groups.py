"""What a kind of group (windows, segments, regions) must provide for its operations to become operators."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from flashpool._core.contract import AnyOperation, AnyProblem
from flashpool._runtime.schemas import Schema

Operands: TypeAlias = Sequence[Any]
"""A tensor for each of an operation's operands, or None for one that is absent."""


class Groups(ABC):
    """What the operators need to know of one kind of group.

    A call's `settings` are all its arguments but the tensors: a NamedTuple whose first field, `function`, is
    the name that errors give. The fields become the operators' arguments.
    """

    operations: ClassVar[type[AnyOperation]]
    settings: ClassVar[type[Any]]
    # Fields and operands that came after the operators were released, oldest first. See `Schema`.
    added: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def describe(self, operation: Any, settings: Any, operands: Operands) -> tuple[Any, ...]:
        """The shapes, dtypes and device that `resolve` needs besides the settings. They key the plan."""

    @abstractmethod
    def resolve(self, operation: Any, settings: Any, *description: Any) -> AnyProblem:
        """Validates a call. While a graph is compiled, sizes may be symbols."""

    def record(self, operation: Any, settings: Any, operands: Operands, derivable: Callable[..., Any]) -> Any:
        """Runs an operation whose derivative is wanted. This may put others in its place.

        `derivable(operation, settings, operands)` runs one, with the three methods below as its derivatives.
        """
        return derivable(operation, settings, operands)

    @abstractmethod
    def saves(self, operation: Any, settings: Any, operands: Operands, results: Any) -> Operands:
        """The tensors to keep for `transpose` and `tangent`."""

    @abstractmethod
    def transpose(
        self, operation: Any, settings: Any, saved: Operands, gradient: Tensor, wanted: Sequence[bool]
    ) -> Operands:
        """The gradients of the first few operands, given that of the first result."""

    @abstractmethod
    def tangent(self, operation: Any, settings: Any, saved: Operands, tangents: Operands) -> Any:
        """The tangent of the first result, given those of the operands, of which any may be None."""

    def batch(self, operation: Any, settings: Any, operands: Operands, mapped: Sequence[bool]) -> Any:
        """The results under vmap. They and the `mapped` operands have the mapped dimension first."""
        count = next(len(operand) for operand, has in zip(operands, mapped, strict=True) if has)
        pairs = list(zip(operands, mapped, strict=True))
        rows = [
            invoke(operation, settings, [operand[row] if has else operand for operand, has in pairs])
            for row in range(count)
        ]
        is_pair = len(operation.results) > 1
        return tuple(map(torch.stack, zip(*rows, strict=True))) if is_pair else torch.stack(rows)

    def independent_dimensions(self, operation: Any, settings: Any, operands: Operands) -> int:
        """How many first dimensions all the tensors share, such that DTensor may shard along any of them."""
        return 0


# `define` fills these.
GROUPS: dict[AnyOperation, Groups] = {}
SCHEMAS: dict[AnyOperation, Schema] = {}
OPERATORS: dict[AnyOperation, Any] = {}


def invoke(operation: AnyOperation, settings: Any, operands: Operands) -> Any:
    """Calls an operation through PyTorch's dispatcher."""
    return OPERATORS[operation](*SCHEMAS[operation].join(settings, operands))
