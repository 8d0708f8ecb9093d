"""Tells Inductor how to place flashpool's operators in its graphs. It is imported when Inductor is.

Inductor moves a network of 2-D convolutions to channels-last, after the graph was traced in the default
layout. An operator that kept to the traced layout would have its input transposed, and its result transposed
back. And any operator ends a fusion: the norm and activation before it must write out their result.

All that is used here is private to Inductor.
"""

import math
from functools import partial
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from flashpool._core.contract import AnyOperation, Operand, Role
from flashpool._core.normalized import NormalizedOperation
from flashpool._core.operations import Operation
from flashpool._core.pooling import Pooling
from flashpool._core.reductions import Reduction
from flashpool._models.rewrites.inductor_skips import is_global_mean, is_small_window
from flashpool._runtime.groups import OPERATORS, SCHEMAS

OPERATIONS = Operation.POOL, Operation.POOL_WITH_MASK, Operation.BACKWARD, *NormalizedOperation


def _is_images(operand: Any, settings: Any) -> bool:
    return len(settings.sizes) == 2 and len(operand.get_size()) == 4 and operand.get_device().type == "cpu"


def _has_channels_last(operand: Any) -> bool:
    """A backward graph is not told the layout, but what forward saved shows it."""
    strides = None if operand is None else operand.maybe_get_stride()
    return strides is not None and len(strides) >= 4 and strides[1] == 1 and strides[3] != 1


def _small_window(pooling: Pooling, input: Any) -> Any:
    """Inductor's own loop."""
    window = list(pooling.kernel), list(pooling.stride), list(pooling.padding[::2])
    if pooling.reduction is Reduction.MAX:
        maximum = lowering.lowerings[torch.ops.prims._low_memory_max_pool_with_offsets]
        return maximum(input, *window, [1, 1], pooling.ceil_mode)[0]
    options = pooling.ceil_mode, pooling.count_padding, pooling.divisor
    return lowering.lowerings[torch.ops.aten.avg_pool2d](input, *window, *options)


def _global_mean(operation: AnyOperation, pooling: Pooling, operand: Any) -> Any:
    """Inductor fuses this into the loop that makes its input, and its gradient into the one that reads it."""
    aten, by = torch.ops.aten, lowering.lowerings
    if operation is Operation.POOL:
        return by[aten.mean](operand, list(range(-pooling.rank, 0)), True)
    spread = by[aten.expand](operand, [*operand.get_size()[: -pooling.rank], *pooling.sizes])
    return by[aten.div.Tensor](spread, math.prod(pooling.sizes))


def _in_channels_last(operand: Operand, tensor: Any) -> Any:
    rank = 0 if tensor is None else len(tensor.get_size())
    if operand.role is Role.MASK and rank == 5:  # The last dimension holds the bytes of one entry.
        return ir.ExternKernel.require_stride_order(tensor, [4, 1, 3, 2, 0])
    return (
        ir.ExternKernel.require_channels_last(tensor) if operand.role is Role.DATA and rank == 4 else tensor
    )


def _as_traced(arguments: Any) -> Any:
    """With the very strides that were traced. Inductor can fail to put symbolic strides in order."""
    traced = torch.fx.node.map_arg(V.graph.current_node.args, lambda node: node.meta["val"])
    return lowering.constrain_to_fake_tensors(arguments, {}, traced, {})[0]


def _lower(operation: AnyOperation, *arguments: Any) -> Any:
    schema, call = SCHEMAS[operation], lowering.fallback_handler(OPERATORS[operation], False)
    settings, operands = schema.split(arguments)
    may_fuse = isinstance(settings, Pooling) and operands[0].get_dtype().is_floating_point
    if may_fuse and is_global_mean(settings):
        return _global_mean(operation, settings, operands[0])
    is_plain = _is_images(operands[0], settings) and not getattr(settings, "masked", False)
    if not (is_plain and (V.graph.layout_opt or any(map(_has_channels_last, operands)))):
        return call(*_as_traced(arguments))
    if may_fuse and operation is Operation.POOL and is_small_window(settings):
        return _small_window(settings, operands[0])
    operands = list(map(_in_channels_last, operation.operands, operands))
    return call(*schema.join(settings._replace(channels_last=True), operands))


def _lower_or_call(operation: AnyOperation, *arguments: Any) -> Any:
    """If a later Inductor lacks a name, only the placing is lost: the operators take any strides."""
    try:
        return _lower(operation, *arguments)
    except (AttributeError, KeyError):
        return lowering.fallback_handler(OPERATORS[operation], False)(*arguments)


def register() -> None:
    for operation in OPERATIONS:
        lower = partial(_lower_or_call, operation)
        lowering.register_lowering(OPERATORS[operation], type_promotion_kind=None)(lower)
