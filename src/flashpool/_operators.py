"""Each `Operation` as a differentiable function of tensors, which `apply` calls.

Plain tensors go straight to a kernel. All others go through an operator in `torch.ops.flashpool`, so
that torch.compile, torch.func, modes and tensor subclasses see it as they see one of ATen's.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flashpool import _dispatch, _private
from flashpool._arguments import Pooling
from flashpool._private import is_plain
from flashpool._problem import Operation
from flashpool._validation import resolve

Operands = Sequence[Tensor | None]

_TENSORS = {
    Operation.POOL: ("Tensor input", "Tensor? starts"),
    Operation.POOL_WITH_MASK: ("Tensor input", "Tensor? starts"),
    Operation.BACKWARD: ("Tensor gradient", "Tensor? saved", "Tensor? starts"),
    Operation.LOCATE: ("Tensor mask", "Tensor? starts"),
    Operation.CHECK_MASK: ("Tensor mask",),
    Operation.ENCODE: ("Tensor indices",),
    Operation.UNPOOL: ("Tensor values", "Tensor indices"),
    Operation.TAKE: ("Tensor large", "Tensor indices"),
}
_POOLING = (
    "str function, str reduction, str kind, SymInt[] kernel, SymInt[] stride, SymInt[] padding, "
    "SymInt[] dilation, SymInt[] outputs, bool ceil_mode, bool count_padding, SymInt? divisor, float power, "
    "SymInt[] sizes, bool channels_last, ScalarType index_dtype"
)
_ON_MASKS = (Operation.LOCATE, Operation.CHECK_MASK)
_WITHOUT_VALUES = (*_ON_MASKS, Operation.ENCODE)


def apply(operation: Operation, pooling: Pooling, first: Tensor, *others: Tensor | None) -> Any:
    """The operands are all those of the operator's schema, absent ones as None."""
    operands = first, *others
    if not (_private.MISSING or all(operand is None or is_plain(operand) for operand in operands)):
        if hasattr(first, "device_mesh"):
            import flashpool._sharding  # noqa: F401
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            # A trace's sizes are tensors, which it can record in the lists of ATen's operators alone.
            fields: Any = ([*map(int, field)] if isinstance(field, tuple) else field for field in pooling)
            return OPERATORS[operation](*operands, *fields)
        return OPERATORS[operation](*operands, *pooling)
    if not any(map(_wants_gradient, _varying(operation, pooling, operands))):
        return _launch(operation, pooling, operands)
    return _record(operation, pooling, operands, _launch)


def _describe(operation: Operation, pooling: Pooling, first: Any) -> tuple[Any, ...]:
    """What the first operand adds to a `Pooling`: the planes, the dtype and the device."""
    planes = tuple(first.shape[: -len(pooling.sizes) - (operation in _ON_MASKS)])
    return planes, torch.float32 if operation in _WITHOUT_VALUES else first.dtype, first.device


def launcher(operation: Operation, pooling: Pooling, first: Tensor | None) -> _dispatch.Launcher:
    return _dispatch.launcher(operation, pooling, *_describe(operation, pooling, first))


def _launch(operation: Operation, pooling: Pooling, operands: Operands) -> Any:
    present = [operand for operand in operands if operand is not None]
    if pooling.kind == "fractional" and present[-1].dim() == 2:
        present[-1] = present[-1][None]  # A kernel's starts have a batch even where its input has none.
    results = launcher(operation, pooling, present[0])(*present)
    if operation is Operation.CHECK_MASK:
        return operands[0]
    return results[0] if len(results) == 1 else tuple(results)


# Derivatives. Every operation is linear in its first operand, apart from the norm and the choice of winners.


def _varying(operation: Operation, pooling: Pooling, operands: Sequence[Any]) -> Sequence[Tensor]:
    """The operands that an operation has a derivative in."""
    if operation in _WITHOUT_VALUES:
        return ()
    return operands[: 2 if operation is Operation.BACKWARD and pooling.reduction == "norm" else 1]


def _wants_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _has_tangent(tensor: Tensor) -> bool:
    # There is only ever one level: torch.func nests by wrapping tensors.
    return _private.is_forward_grad_enabled() and forward_ad.unpack_dual(tensor, level=0).tangent is not None


def _as_mean(pooling: Pooling) -> Pooling:
    return pooling._replace(reduction="mean", count_padding=False)


def _norm_derivative(pooling: Pooling, input: Tensor) -> tuple[Tensor, Tensor]:
    """A norm's derivative is a mean between these two factors, of which autograd can take any derivative."""
    wide = input.to(torch.float32 if input.device.type in ("mps", "npu") else torch.float64)
    norms = apply(Operation.POOL, pooling, wide, None)
    volume = 1.0
    for taps in pooling.kernel:
        volume *= taps
    # No gradient flows from a window whose sum is zero.
    stopped = norms == 0 if pooling.power > 0 else norms.isinf()
    weights = norms.masked_fill(stopped, 1).pow(1 - pooling.power).masked_fill(stopped, 0)
    return wide.pow(pooling.power - 1), weights * volume


def _at_winners(pooling: Pooling, large: Tensor, mask: Tensor | None, starts: Tensor | None) -> Any:
    assert mask is not None
    indices = apply(Operation.LOCATE, pooling, mask, starts)
    sizes_alone = pooling._replace(kind="unpool", outputs=tuple(indices.shape[-len(pooling.sizes) :]))
    return apply(Operation.TAKE, sizes_alone, large, indices) if indices.numel() else indices.to(large.dtype)


class FlashPool(_private.SingleLevelFunction):
    """The derivatives of every operation. `compute` runs it under autograd."""

    @staticmethod
    def forward(ctx: Any, operation: Operation, pooling: Pooling, compute: Any, *operands: Any) -> Any:
        ctx.operation, ctx.pooling, ctx.inputs = operation, pooling, 3 + len(operands)
        ctx.set_materialize_grads(False)
        results = compute(operation, pooling, operands)
        first, *saved = operands
        if operation is Operation.POOL_WITH_MASK:
            saved = [results[1], *saved]
        elif operation is Operation.POOL:
            saved = [first if pooling.reduction == "norm" else None, None]
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        return results

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = [None] * ctx.inputs
        if gradient is not None:
            gradients[3] = _transpose(ctx.operation, ctx.pooling, gradient, *ctx.saved_tensors)
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        operation, pooling, tangent, saved = ctx.operation, ctx.pooling, tangents[3], ctx.saved_tensors
        # Autograd turns this off, which would hide the tangent's own tangents from an enclosing jvp.
        with _private.set_forward_grad(True):
            if operation is Operation.POOL_WITH_MASK:
                return _at_winners(pooling, tangent, *saved), None
            if operation is not Operation.POOL:
                return apply(operation, pooling, tangent, *saved)
            if pooling.reduction == "mean":
                return apply(operation, pooling, tangent, None)
            slopes, weights = _norm_derivative(pooling, forward_ad.unpack_dual(saved[0], level=0).primal)
            return (weights * apply(operation, _as_mean(pooling), slopes * tangent, None)).to(tangent.dtype)


def _transpose(operation: Operation, pooling: Pooling, gradient: Tensor, *saved: Any) -> Any:
    match operation:
        case Operation.POOL | Operation.POOL_WITH_MASK:
            return apply(Operation.BACKWARD, pooling, gradient, *saved)
        case Operation.BACKWARD if pooling.reduction == "mean":
            return apply(Operation.POOL, pooling, gradient, None)
        case Operation.BACKWARD:
            return _at_winners(pooling, gradient, *saved)
        case Operation.UNPOOL:
            return apply(Operation.TAKE, pooling, gradient, *saved)
    # Indices that may repeat and lie anywhere have no windows for a kernel to gather from.
    rank = len(pooling.sizes)
    planes = gradient.shape[:-rank]
    zeros = gradient.new_zeros(*planes, math.prod(pooling.sizes))
    flat = *planes, math.prod(gradient.shape[-rank:])
    total = zeros.scatter_add(-1, saved[0].reshape(flat).long(), gradient.reshape(flat))
    return total.view(*planes, *pooling.sizes)


def _record(operation: Operation, pooling: Pooling, operands: Any, compute: Callable[..., Any]) -> Any:
    if operation is Operation.BACKWARD and pooling.reduction == "norm":
        gradient, input, _ = operands
        slopes, weights = _norm_derivative(pooling, input)
        return (slopes * apply(operation, _as_mean(pooling), gradient * weights, None, None)).to(input.dtype)
    if operation is Operation.POOL and pooling.reduction in ("max", "min"):
        return FlashPool.apply(Operation.POOL_WITH_MASK, pooling, compute, *operands)[0]
    return FlashPool.apply(operation, pooling, compute, *operands)


# The kernels of the operators, which take the schema's arguments.


def _split(arguments: Sequence[Any]) -> tuple[Pooling, Any]:
    count = len(Pooling._fields)
    fields: Any = (tuple(field) if isinstance(field, list) else field for field in arguments[-count:])
    return Pooling(*fields), arguments[:-count]


def _device_kernel(operation: Operation, *arguments: Any) -> Any:
    result = _launch(operation, *_split(arguments))
    # An operator may not return its operand, and one that returned nothing would be dropped from graphs.
    return result.clone() if operation is Operation.CHECK_MASK else result


def _fake_kernel(operation: Operation, *arguments: Any) -> Any:
    pooling, (first, *_) = _split(arguments)
    if operation is Operation.CHECK_MASK:
        return torch.empty_like(first)
    slots = resolve(operation, pooling, *_describe(operation, pooling, first)).slots(operation)[1]
    results = tuple(first.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in slots)
    return results[0] if len(results) == 1 else results


def _autograd_kernel(operation: Operation, keys: Any, *arguments: Any) -> Any:
    """Written by hand because `register_autograd` gives torch.func.jvp zeros without a word."""
    pooling, operands = _split(arguments)
    if not any(
        _wants_gradient(each) or _has_tangent(each) for each in _varying(operation, pooling, operands)
    ):
        return _private.redispatch(OPERATORS[operation], keys, *arguments)
    modes = torch.is_grad_enabled(), _private.is_forward_grad_enabled()

    def compute(operation: Operation, pooling: Pooling, operands: Operands) -> Any:
        # An autograd function turns both modes off, but enclosing transforms have yet to record the call.
        with _private.grad_modes(*modes):
            return _private.redispatch(OPERATORS[operation], keys, *operands, *pooling)

    with _private.allow_single_level():
        return _record(operation, pooling, operands, compute)


def _vmap_kernel(operation: Operation, info: Any, dimensions: Sequence[Any], *arguments: Any) -> Any:
    """The mapped dimension joins the batch, or becomes the batch of a call that has none."""
    pooling, operands = _split(arguments)

    def mapped_first(tensor: Tensor, dimension: int | None) -> Tensor:
        return (
            tensor.expand(info.batch_size, *tensor.shape)
            if dimension is None
            else tensor.movedim(dimension, 0)
        )

    mapped = [None if t is None else mapped_first(t, d) for t, d in zip(operands, dimensions, strict=False)]
    outer = _describe(operation, pooling, mapped[0])[0][:-1]
    folded = [None if tensor is None else tensor.flatten(0, len(outer) - 1) for tensor in mapped]
    results = OPERATORS[operation](*folded, *pooling)
    if operation is Operation.POOL_WITH_MASK:
        return tuple(result.unflatten(0, outer) for result in results), (0, 0)
    return results.unflatten(0, outer), 0


def _define(operation: Operation) -> Any:
    name = operation.value
    results = "(Tensor, Tensor)" if operation is Operation.POOL_WITH_MASK else "Tensor"
    schema = f"{name}({', '.join(_TENSORS[operation])}, {_POOLING}) -> {results}"
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _library.impl(name, partial(_device_kernel, operation), "CompositeExplicitAutograd")
    _library.impl(name, partial(_autograd_kernel, operation), "Autograd", with_keyset=True)
    operator = getattr(torch.ops.flashpool, name).default
    torch.library.register_fake(operator, partial(_fake_kernel, operation), lib=_library)
    torch.library.register_vmap(operator, partial(_vmap_kernel, operation), lib=_library)
    return operator


_library = torch.library.Library("flashpool", "DEF")
OPERATORS: dict[Operation, Any] = {operation: _define(operation) for operation in Operation}
