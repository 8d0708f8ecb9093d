"""Every operation as a differentiable function of tensors, which `apply` calls.

Plain tensors go straight to a kernel. All others go through an operator in `torch.ops.flashpool`, so that
torch.compile, torch.func, modes and tensor subclasses see it as they see one of ATen's.

Nothing here knows what is pooled. Each kind of operation hands a subclass of `Rules` to `define`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flashpool._core.call import Call
from flashpool._core.contract import AnyOperation, Role
from flashpool._core.forms import Form
from flashpool._torch import private
from flashpool._torch.autograd import Step, recorder, records_gradients
from flashpool._torch.launcher import TensorLauncher, launcher_of
from flashpool._torch.private import is_plain
from flashpool._torch.rules import OPERATORS, RULES, SCHEMAS, Operands, Rules, invoke
from flashpool._torch.schemas import Schema, as_tuple, map_constants
from flashpool._torch.tensors import TORCH_DTYPES, dtype_of


def apply(operation: AnyOperation, call: Call, *operands: Tensor | None) -> Any:
    """An operation's result, or a tuple if it has several. Absent operands at the end may be left out."""
    operands += (None,) * (len(operation.operands) - len(operands))
    if not (private.MISSING or all(operand is None or is_plain(operand) for operand in operands)):
        if hasattr(operands[0], "device_mesh"):
            import flashpool._torch.sharding  # noqa: F401
        return invoke(operation, call, operands)
    if not any(map(_wants_gradient, _varying(operation, operands))):
        return _launch(operation, call, operands)
    return _record(operation, call, operands, _launch)


def on_operands(call: Call, operands: Operands) -> Call:
    """The call with the forms of these tensors. Their strides are left out, since one plan takes any."""
    function = call.function
    return call.on(
        *[
            None if each is None else Form(each.shape, dtype_of(function, each.dtype), each.device)
            for each in operands
        ]
    )


def launcher_for(operation: AnyOperation, call: Call, operands: Operands) -> TensorLauncher:
    return launcher_of(operation, on_operands(map_constants(call, as_tuple), operands))


def _launch(operation: AnyOperation, call: Call, operands: Operands) -> Any:
    if (assembled := RULES[operation].in_pieces(operation, call, operands)) is not None:
        return assembled
    results = launcher_for(operation, call, operands)(*[each for each in operands if each is not None])
    # An operation that only checks its operand returns it, since graphs drop a call without a result.
    return operands[0] if not results else results[0] if len(results) == 1 else tuple(results)


# Derivatives


def _varying(operation: AnyOperation, operands: Operands) -> list[Tensor]:
    pairs = zip(operation.operands, operands, strict=True)
    return [tensor for operand, tensor in pairs if operand.role is Role.DATA and tensor is not None]


def _wants_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and records_gradients()


def _has_tangent(tensor: Tensor) -> bool:
    # There is only ever one level: torch.func nests by wrapping tensors.
    return private.is_forward_grad_enabled() and forward_ad.unpack_dual(tensor, level=0).tangent is not None


def _record(asked: AnyOperation, call: Call, operands: Operands, launch: Callable[..., Any]) -> Any:
    """Runs an operation whose derivative is wanted, by `launch(operation, call, operands)`."""
    rules = RULES[asked]
    if (composed := rules.composed(asked, call, operands)) is not None:
        return composed
    operation = rules.recorded(asked, call)
    named = {operand.name: tensor for operand, tensor in zip(asked.operands, operands, strict=True)}

    def compute(*operands: Any) -> tuple[Any, Operands]:
        results = launch(operation, call, operands)
        return results, rules.saves(
            operation, call, operands, results if isinstance(results, tuple) else [results]
        )

    results = recorder(call.function)(
        Step(operation, call, compute), *[named[each.name] for each in operation.operands]
    )
    return results if operation is asked else results[0]


# The kernels of the operators, which take the schema's arguments.


def _device_kernel(operation: AnyOperation, *arguments: Any) -> Any:
    result = _launch(operation, *SCHEMAS[operation].split(arguments))
    return result if operation.results else result.clone()  # An operator may not return its operand.


def _fake_kernel(operation: AnyOperation, *arguments: Any) -> Any:
    call, operands = SCHEMAS[operation].split(arguments)
    first = operands[0]
    if not operation.results:
        return torch.empty_like(first)
    _, slots = operation.slots(operation.resolve(on_operands(call, operands)))
    results = [first.new_empty_strided(*slot[:2], dtype=TORCH_DTYPES[slot.dtype]) for slot in slots]
    return results[0] if len(results) == 1 else tuple(results)


def _autograd_kernel(operation: AnyOperation, keys: Any, *arguments: Any) -> Any:
    """Written by hand because `register_autograd` gives torch.func.jvp zeros without a word."""
    call, operands = SCHEMAS[operation].split(arguments)
    if not any(_wants_gradient(each) or _has_tangent(each) for each in _varying(operation, operands)):
        return private.redispatch(OPERATORS[operation], keys, *arguments)
    modes = torch.is_grad_enabled(), private.is_forward_grad_enabled()

    def compute(operation: AnyOperation, call: Call, operands: Operands) -> Any:
        # An autograd function turns both modes off, but enclosing transforms have yet to record the call.
        with private.grad_modes(*modes):
            return private.redispatch(OPERATORS[operation], keys, *SCHEMAS[operation].join(call, operands))

    with private.allow_single_level():
        return _record(operation, call, operands, compute)


def _vmap_kernel(operation: AnyOperation, info: Any, dimensions: Sequence[Any], *arguments: Any) -> Any:
    schema = SCHEMAS[operation]
    if schema.of_constants(dimensions):  # Each entry has a footprint or weights of its own.
        return _one_by_one(operation, info.batch_size, dimensions, arguments)
    (call, operands), dimensions = schema.split(arguments), schema.of_operands(dimensions)
    pairs = zip(operands, dimensions, strict=True)
    moved = [tensor if dimension is None else tensor.movedim(dimension, 0) for tensor, dimension in pairs]
    results = RULES[operation].batch(operation, call, moved, [each is not None for each in dimensions])
    return results, (0,) * len(results) if isinstance(results, tuple) else 0


def _one_by_one(
    operation: AnyOperation, count: int, dimensions: Sequence[Any], arguments: Sequence[Any]
) -> Any:
    pairs = list(zip(arguments, dimensions, strict=True))
    rows = [
        OPERATORS[operation](*[each.select(at, row) if isinstance(at, int) else each for each, at in pairs])
        for row in range(count)
    ]
    if len(operation.results) == 1:
        return torch.stack(rows), 0
    return tuple(map(torch.stack, zip(*rows, strict=True))), (0,) * len(operation.results)


_library = torch.library.Library("flashpool", "DEF")


def define(rules: Rules) -> None:
    """Registers an operator for each operation of one kind."""
    for operation in rules.operations:
        name, schema = operation.value, Schema(operation)
        # A tag for strides would overrule `models/inductor.py`. Without one, Inductor keeps those it traced.
        _library.define(schema.text, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, partial(_device_kernel, operation), "CompositeExplicitAutograd")
        _library.impl(name, partial(_autograd_kernel, operation), "Autograd", with_keyset=True)
        operator = getattr(torch.ops.flashpool, name).default
        torch.library.register_fake(operator, partial(_fake_kernel, operation), lib=_library)
        torch.library.register_vmap(operator, partial(_vmap_kernel, operation), lib=_library)
        RULES[operation], SCHEMAS[operation], OPERATORS[operation] = rules, schema, operator
