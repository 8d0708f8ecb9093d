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

from flashpool._core.contract import AnyOperation, Role
from flashpool._core.geometry import Kind
from flashpool._core.normalized import NormalizedOperation
from flashpool._core.operations import Operation
from flashpool._core.pooling import Pooling
from flashpool._core.reductions import Reduction
from flashpool._runtime.groups import OPERATORS, SCHEMAS

FUSED_TAPS = 9
"""Up to this many taps, and with channels last, Inductor's loop beats a kernel that it cannot fuse."""
OPERATIONS = Operation.POOL, Operation.POOL_WITH_MASK, Operation.BACKWARD, *NormalizedOperation


def _is_images(operand: Any, settings: Any) -> bool:
    return len(settings.sizes) == 2 and len(operand.get_size()) == 4 and operand.get_device().type == "cpu"


def _has_channels_last(operand: Any) -> bool:
    """A backward graph is not told the layout, but what forward saved shows it."""
    strides = None if operand is None else operand.maybe_get_stride()
    return strides is not None and len(strides) >= 4 and strides[1] == 1 and strides[3] != 1


def _by_inductor(pooling: Pooling, input: Any) -> Any:
    """Inductor's own loop for a small window that PyTorch could express. None for any other."""
    numbers = [*pooling.kernel, *pooling.stride, *pooling.padding, *pooling.dilation]
    if pooling.kind is not Kind.SLIDING or not pooling.as_pytorch or any(type(n) is not int for n in numbers):
        return None
    kernel, stride, padding = list(pooling.kernel), list(pooling.stride), list(pooling.padding[::2])
    is_usual = padding == list(pooling.padding[1::2]) and set(pooling.dilation) == {1}
    is_small = math.prod(kernel) <= FUSED_TAPS and all(
        2 * p <= k for p, k in zip(padding, kernel, strict=True)
    )
    if not (is_usual and is_small and input.get_dtype().is_floating_point):
        return None
    if pooling.reduction is Reduction.MAX:
        maximum = lowering.lowerings[torch.ops.prims._low_memory_max_pool_with_offsets]
        return maximum(input, kernel, stride, padding, [1, 1], pooling.ceil_mode)[0]
    if pooling.reduction is Reduction.MEAN:
        options = pooling.ceil_mode, pooling.count_padding, pooling.divisor
        return lowering.lowerings[torch.ops.aten.avg_pool2d](input, kernel, stride, padding, *options)
    return None


def _is_global_mean(pooling: Any) -> bool:
    is_adaptive_mean = pooling.kind is Kind.ADAPTIVE and getattr(pooling, "reduction", None) is Reduction.MEAN
    return is_adaptive_mean and pooling.as_pytorch and all(each == 1 for each in pooling.outputs)


def _global_mean(operation: AnyOperation, pooling: Pooling, operand: Any) -> Any:
    """Inductor fuses this into the loop that makes its input, and its gradient into the one that reads it."""
    aten, by = torch.ops.aten, lowering.lowerings
    if operation is Operation.POOL:
        return by[aten.mean](operand, list(range(-pooling.rank, 0)), True)
    spread = by[aten.expand](operand, [*operand.get_size()[: -pooling.rank], *pooling.sizes])
    return by[aten.div.Tensor](spread, math.prod(pooling.sizes))


def _lower(operation: AnyOperation, *arguments: Any, **keywords: Any) -> Any:
    schema, call = SCHEMAS[operation], lowering.fallback_handler(OPERATORS[operation], False)
    # Inductor passes by name those arguments that have a default.
    rest = OPERATORS[operation]._schema.arguments[len(arguments) :]
    given, arguments = (
        arguments,
        (*arguments, *(keywords.get(each.name, each.default_value) for each in rest)),
    )
    settings, operands = schema.split(arguments)
    if _is_global_mean(settings) and operands[0].get_dtype().is_floating_point:
        return _global_mean(operation, settings, operands[0])
    is_plain = _is_images(operands[0], settings) and not getattr(settings, "masked", False)
    if not (is_plain and (V.graph.layout_opt or any(map(_has_channels_last, operands)))):
        return call(*lowering.constrain_to_fx_strides(V.graph.current_node, *given)[0], **keywords)
    if operation is Operation.POOL and V.graph.layout_opt:
        fused = _by_inductor(settings, operands[0])
        if fused is not None:
            return fused
    operands = [
        ir.ExternKernel.require_channels_last(tensor)
        if tensor is not None and operand.role is Role.DATA and len(tensor.get_size()) == 4
        else tensor
        for operand, tensor in zip(operation.operands, operands, strict=True)
    ]
    return call(*schema.join(settings._replace(channels_last=True), operands))


def register() -> None:
    for operation in OPERATIONS:
        # The lowering chooses its operands' strides, in place of the operator's tag.
        lowering.add_layout_constraint(OPERATORS[operation], None)  # type: ignore[arg-type]
        lowering.register_lowering(OPERATORS[operation], type_promotion_kind=None)(partial(_lower, operation))
