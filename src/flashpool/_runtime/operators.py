"""Every operation as a differentiable function of tensors, which `apply` calls.

Plain tensors go straight to a kernel. All others go through an operator in `torch.ops.flashpool`, so that
torch.compile, torch.func, modes and tensor subclasses see it as they see one of ATen's.

Nothing here knows what is pooled. Each kind of group has a subclass of `Groups`, which it hands to `define`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flashpool._core import private
from flashpool._core.contract import AnyOperation, Role
from flashpool._core.private import is_plain
from flashpool._runtime import dispatch
from flashpool._runtime.dispatch import backend_setting, isa_setting, opted_in
from flashpool._runtime.groups import GROUPS, OPERATORS, SCHEMAS, Groups, Operands, invoke
from flashpool._runtime.launcher import Launcher
from flashpool._runtime.schemas import Schema


def apply(operation: AnyOperation, settings: Any, *operands: Tensor | None) -> Any:
    """An operation's result, or a tuple if it has several. Absent operands at the end may be left out."""
    operands += (None,) * (len(operation.operands) - len(operands))
    if not (private.MISSING or all(operand is None or is_plain(operand) for operand in operands)):
        if hasattr(operands[0], "device_mesh"):
            import flashpool._runtime.sharding  # noqa: F401
        return invoke(operation, settings, operands)
    if not any(map(_wants_gradient, _varying(operation, operands))):
        return _launch(operation, settings, operands)
    return GROUPS[operation].record(operation, settings, operands, partial(_derivable, _launch))


def launcher(operation: AnyOperation, settings: Any, description: tuple[Any, ...]) -> Launcher:
    return _launcher(operation, settings, description, backend_setting(), isa_setting(), opted_in())


@dispatch.cached
def _launcher(operation: AnyOperation, settings: Any, description: tuple[Any, ...], *_: object) -> Launcher:
    return Launcher(
        settings.function, operation, GROUPS[operation].resolve(operation, settings, *description)
    )


def launcher_for(operation: AnyOperation, settings: Any, operands: Operands) -> Launcher:
    return launcher(operation, settings, GROUPS[operation].describe(operation, settings, operands))


def _launch(operation: AnyOperation, settings: Any, operands: Operands) -> Any:
    results = launcher_for(operation, settings, operands)(*[each for each in operands if each is not None])
    # An operation that only checks its operand returns it, since graphs drop a call without a result.
    return operands[0] if not results else results[0] if len(results) == 1 else tuple(results)


# Derivatives


def _varying(operation: AnyOperation, operands: Operands) -> list[Tensor]:
    pairs = zip(operation.operands, operands, strict=True)
    return [tensor for operand, tensor in pairs if operand.role is Role.DATA and tensor is not None]


def _wants_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _has_tangent(tensor: Tensor) -> bool:
    # There is only ever one level: torch.func nests by wrapping tensors.
    return private.is_forward_grad_enabled() and forward_ad.unpack_dual(tensor, level=0).tangent is not None


def _derivable(
    compute: Callable[..., Any], operation: AnyOperation, settings: Any, operands: Operands
) -> Any:
    return FlashPool.apply((operation, settings, compute), *operands)


class FlashPool(private.SingleLevelFunction):
    """Hands autograd the derivatives of any operation."""

    @staticmethod
    def forward(ctx: Any, call: tuple[AnyOperation, Any, Callable[..., Any]], *operands: Any) -> Any:
        operation, settings, compute = call
        ctx.operation, ctx.settings = operation, settings
        ctx.set_materialize_grads(False)
        results = compute(operation, settings, operands)
        saved = GROUPS[operation].saves(operation, settings, operands, results)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        return results

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        operation, wanted = ctx.operation, ctx.needs_input_grad[1:]
        found: Operands = ()
        if gradient is not None:
            found = GROUPS[operation].transpose(operation, ctx.settings, ctx.saved_tensors, gradient, wanted)
        return None, *found, *[None] * (len(wanted) - len(found))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        operation = ctx.operation
        # Autograd turns this off, which would hide the tangent's own tangents from an enclosing jvp.
        with private.set_forward_grad(True):
            saved = [each if each is None else _primal(each) for each in ctx.saved_tensors]
            tangent = GROUPS[operation].tangent(operation, ctx.settings, saved, tangents)
        return tangent if len(operation.results) == 1 else (tangent, *[None] * (len(operation.results) - 1))


def _primal(tensor: Tensor) -> Tensor:
    return forward_ad.unpack_dual(tensor, level=0).primal if tensor.is_floating_point() else tensor


# The kernels of the operators, which take the schema's arguments.


def _device_kernel(operation: AnyOperation, *arguments: Any) -> Any:
    result = _launch(operation, *SCHEMAS[operation].split(arguments))
    return result if operation.results else result.clone()  # An operator may not return its operand.


def _fake_kernel(operation: AnyOperation, *arguments: Any) -> Any:
    (settings, operands), groups = SCHEMAS[operation].split(arguments), GROUPS[operation]
    first = operands[0]
    if not operation.results:
        return torch.empty_like(first)
    problem = groups.resolve(operation, settings, *groups.describe(operation, settings, operands))
    results = [first.new_empty_strided(*slot[:2], dtype=slot.dtype) for slot in problem.slots(operation)[1]]
    return results[0] if len(results) == 1 else tuple(results)


def _autograd_kernel(operation: AnyOperation, keys: Any, *arguments: Any) -> Any:
    """Written by hand because `register_autograd` gives torch.func.jvp zeros without a word."""
    settings, operands = SCHEMAS[operation].split(arguments)
    if not any(_wants_gradient(each) or _has_tangent(each) for each in _varying(operation, operands)):
        return private.redispatch(OPERATORS[operation], keys, *arguments)
    modes = torch.is_grad_enabled(), private.is_forward_grad_enabled()

    def compute(operation: AnyOperation, settings: Any, operands: Operands) -> Any:
        # An autograd function turns both modes off, but enclosing transforms have yet to record the call.
        with private.grad_modes(*modes):
            return private.redispatch(
                OPERATORS[operation], keys, *SCHEMAS[operation].join(settings, operands)
            )

    with private.allow_single_level():
        return GROUPS[operation].record(operation, settings, operands, partial(_derivable, compute))


def _vmap_kernel(operation: AnyOperation, info: Any, dimensions: Sequence[Any], *arguments: Any) -> Any:
    schema = SCHEMAS[operation]
    (settings, operands), dimensions = schema.split(arguments), schema.of_operands(dimensions)
    pairs = zip(operands, dimensions, strict=True)
    moved = [tensor if dimension is None else tensor.movedim(dimension, 0) for tensor, dimension in pairs]
    results = GROUPS[operation].batch(operation, settings, moved, [each is not None for each in dimensions])
    return results, (0,) * len(results) if isinstance(results, tuple) else 0


_library = torch.library.Library("flashpool", "DEF")


def define(groups: Groups) -> None:
    """Registers an operator for each operation of a kind of group."""
    for operation in groups.operations:
        name, schema = operation.value, Schema(operation, groups.settings, groups.added)
        # A tag for strides would overrule `_models/inductor.py`. Without one, Inductor keeps those it traced.
        _library.define(schema.text, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, partial(_device_kernel, operation), "CompositeExplicitAutograd")
        _library.impl(name, partial(_autograd_kernel, operation), "Autograd", with_keyset=True)
        operator = getattr(torch.ops.flashpool, name).default
        torch.library.register_fake(operator, partial(_fake_kernel, operation), lib=_library)
        torch.library.register_vmap(operator, partial(_vmap_kernel, operation), lib=_library)
        GROUPS[operation], SCHEMAS[operation], OPERATORS[operation] = groups, schema, operator
