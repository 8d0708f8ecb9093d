"""DTensor's rules for the registered operators: planes are independent, so batch and channels shard freely.

Importing DTensor is slow, so this module is imported only once an operator meets one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication, register_sharding

from flashpool._core.contract import AnyOperation
from flashpool._torch import private
from flashpool._torch.rules import OPERATORS, RULES, SCHEMAS

Rule = tuple[list[Placement], list[Placement | None]]


def _rules(operation: AnyOperation, *arguments: Any) -> list[Rule]:
    """Every operand and result begins with the same independent dimensions, so all are placed alike."""
    call, operands = SCHEMAS[operation].split(arguments)
    leading = RULES[operation].independent_dimensions(operation, call, operands)
    results = max(len(operation.results), 1)

    def rule(placement: Placement) -> Rule:
        placed = [None if each is None else place(each, placement) for each in operands]
        return [placement] * results, placed + [
            Replicate() for _ in SCHEMAS[operation].of_constants(arguments)
        ]

    def place(tensor: Any, placement: Placement) -> Placement:
        # An operand that is broadcast along the sharded dimension is needed whole everywhere.
        along = placement.dim if isinstance(placement, Shard) else None
        return (
            placement
            if along is not None and tensor.shape[along] == operands[0].shape[along]
            else Replicate()
        )

    return [rule(placement) for placement in (Replicate(), *map(Shard, range(leading)))]


def replicated(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    return DTensor.from_local(tensor, mesh)


def for_each_plane(function: Callable[[Tensor], Tensor], samples: Tensor, mesh: DeviceMesh) -> Tensor:
    """Applies a function that has plain tensors of its own. Plain samples count as replicated."""
    with implicit_replication():
        result = function(samples)
    return result if isinstance(result, DTensor) else replicated(result, mesh)


for _operation, _operator in OPERATORS.items():
    register_sharding(_operator)(partial(_rules, _operation))
    private.key_sharding_on_every_argument(_operator)
