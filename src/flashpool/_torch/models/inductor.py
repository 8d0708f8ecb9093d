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

from flashpool._core.batch_norm_pool import BatchNormPoolOperation
from flashpool._core.call import Call
from flashpool._core.contract import AnyOperation, Operand, Role
from flashpool._core.reductions import Mean
from flashpool._core.windows.operations import Operation
from flashpool._torch.models.rewrites.inductor_skips import is_global_mean, is_small_window
from flashpool._torch.rules import OPERATORS, SCHEMAS

OPERATIONS = Operation.POOL, Operation.POOL_WITH_WINNERS, Operation.BACKWARD, *BatchNormPoolOperation


def _is_images(operand: Any, call: Call) -> bool:
    return call.groups.rank == 2 and len(operand.get_size()) == 4 and operand.get_device().type == "cpu"


def _has_channels_last(operand: Any) -> bool:
    """A backward graph is not told the layout, but what forward saved shows it."""
    strides = None if operand is None else operand.maybe_get_stride()
    return strides is not None and len(strides) >= 4 and strides[1] == 1 and strides[3] != 1


def _small_window(call: Call, input: Any) -> Any:
    """Inductor's own loop."""
    windows, reduction = call.groups, call.reduction
    window = list(windows.kernel), list(windows.stride), list(windows.padding[::2])
    if isinstance(reduction, Mean):
        options = windows.ceil_mode, reduction.count_padding, reduction.divisor
        return lowering.lowerings[torch.ops.aten.avg_pool2d](input, *window, *options)
    maximum = lowering.lowerings[torch.ops.prims._low_memory_max_pool_with_offsets]
    return maximum(input, *window, [1, 1], windows.ceil_mode)[0]


def _global_mean(operation: AnyOperation, call: Call, operand: Any) -> Any:
    """Inductor fuses this into the loop that makes its input, and its gradient into the one that reads it."""
    aten, by, windows = torch.ops.aten, lowering.lowerings, call.groups
    if operation is Operation.POOL:
        return by[aten.mean](operand, list(range(-windows.rank, 0)), True)
    spread = by[aten.expand](operand, [*operand.get_size()[: -windows.rank], *windows.sizes])
    return by[aten.div.Tensor](spread, math.prod(windows.sizes))


def _in_channels_last(operand: Operand, tensor: Any) -> Any:
    rank = 0 if tensor is None else len(tensor.get_size())
    if operand.role is Role.WINNERS and rank == 5:  # The last dimension holds the bytes of one entry.
        return ir.ExternKernel.require_stride_order(tensor, [4, 1, 3, 2, 0])
    return (
        ir.ExternKernel.require_channels_last(tensor) if operand.role is Role.DATA and rank == 4 else tensor
    )


def _as_traced(arguments: Any) -> Any:
    """With the very strides that were traced. Inductor can fail to put symbolic strides in order."""
    traced = torch.fx.node.map_arg(V.graph.current_node.args, lambda node: node.meta["val"])
    return lowering.constrain_to_fake_tensors(arguments, {}, traced, {})[0]


def _lower(operation: AnyOperation, *arguments: Any) -> Any:
    schema, operator = SCHEMAS[operation], lowering.fallback_handler(OPERATORS[operation], False)
    call, operands = schema.split(arguments)
    may_fuse = isinstance(operation, Operation) and operands[0].get_dtype().is_floating_point
    if may_fuse and is_global_mean(call):
        return _global_mean(operation, call, operands[0])
    is_plain = _is_images(operands[0], call) and not call.reduction.masked
    if not (is_plain and (V.graph.layout_opt or any(map(_has_channels_last, operands)))):
        return operator(*_as_traced(arguments))
    if may_fuse and operation is Operation.POOL and is_small_window(call):
        return _small_window(call, operands[0])
    operands = list(map(_in_channels_last, operation.operands, operands))
    return operator(*schema.join(call.over(channels_last=True), operands))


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
