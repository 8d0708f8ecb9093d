"""Takes a call of a public function to its result.

A call on plain tensors takes the fast path in `prepared`. Any other is read afresh, by the same reader.
If a graph is being saved it is then written in PyTorch's operators, and otherwise it goes to ours.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from flashpool._backends.aten import recording
from flashpool._core import private, standard, tensors
from flashpool._core.families import FUNCTIONS, Function, Reading
from flashpool._core.geometry import Kind
from flashpool._core.operations import Operation
from flashpool._core.private import is_plain
from flashpool._core.reductions import Reduction
from flashpool._core.validation import bind, check_dtype, resolve
from flashpool._runtime import dispatch, learned_norms, windows
from flashpool._runtime.fractional import Spacing, samples_for, without_batch
from flashpool._runtime.operators import apply
from flashpool._runtime.prepared import find


def call(name: str, input: Tensor, arguments: tuple[Any, ...], operand: Any = None) -> Any:
    """`arguments` are those of the function's family, in order. `operand` is its second tensor, if any."""
    # `find` is not told of the operand, which decides the type of the error for too few dimensions.
    if is_plain(input) and (operand is None or (is_plain(operand) and input.dim() > FUNCTIONS[name].rank)):
        prepared = find(name, input, arguments)
        if prepared and not (prepared.autocasts and torch.is_autocast_enabled(input.device.type)):
            return prepared.run(input, operand)
    function = FUNCTIONS[name]
    return _call_afresh(function, input, function.name_arguments(arguments), operand)


def _stands_in(value: Any) -> bool:
    return not isinstance(value, Tensor) and has_torch_function_unary(value)


def _call_afresh(function: Function, input: Tensor, arguments: Any, operand: Any) -> Any:
    if _stands_in(input) or (function.family.operand == "indices" and _stands_in(operand)):
        # An object that stands in for a tensor knows PyTorch's functions. torch.fx's knows its methods too.
        is_standard = standard.has_standard_arguments(function, arguments)
        if is_standard or isinstance(input, torch.fx.Proxy):
            return recording.record(function, input, arguments, operand, is_standard)
    tensors.check_tensor(function.name, "input", input)
    if not tensors.is_dense(input):
        return _pool_in_own_format(function, input, arguments)
    tensors.check_storage(function.name, "input", input)
    if function.family.reduction is Reduction.NORM and learned_norms.is_learned(arguments.norm_type, input):
        with_number = arguments._replace(norm_type=2)
        if _check(function, input, with_number) and (private.is_saving_graph() or _is_left_to_pytorch(input)):
            return recording.call_pytorch(function, input, arguments, None)
        return learned_norms.pool(function.read(input, with_number).pooling, input, arguments.norm_type)
    if private.is_saving_graph() or private.MISSING:
        # A composition of PyTorch's operators is not cast as the one operator is.
        input, operand = _autocast(_read_checked(function, input, arguments, operand), input, operand)
        is_standard = _check(function, input, arguments, operand)
        if private.MISSING:
            dispatch.leave_to_pytorch(function.name, private.MISSING)
        return recording.record(function, input, arguments, operand, is_standard and not private.MISSING)
    if _is_left_to_pytorch(input) and _check(function, input, arguments, operand):
        return recording.call_pytorch(function, input, arguments, operand)
    return _compute(function.read(input, arguments, operand), input, operand)


def _is_left_to_pytorch(input: Tensor) -> bool:
    # PyTorch cannot shard all of its pooling operators.
    return dispatch.is_left_to_pytorch(input.device) and not hasattr(input, "device_mesh")


def _read_checked(function: Function, input: Tensor, arguments: Any, operand: Any) -> Reading:
    with tensors.outside_trace(input) if torch.jit.is_tracing() else nullcontext(input) as form:  # type: ignore[attr-defined]
        reading = function.read(form, arguments, operand)
        _resolve(reading, form)
        return reading._replace(pooling=bind(reading.pooling, form))


def _check(function: Function, input: Tensor, arguments: Any, operand: Any = None) -> bool:
    """Refuses a wrong call in our own words. Returns whether PyTorch's function takes a right one."""
    reading = _read_checked(function, input, arguments, operand)
    with private.paused_trace() if torch.jit.is_tracing() else nullcontext():  # type: ignore[attr-defined]
        return standard.has_standard_arguments(function, arguments) and standard.is_standard_input(
            reading, input
        )


def _autocast(reading: Reading, input: Tensor, operand: Any) -> tuple[Tensor, Any]:
    if not (reading.autocasts(input.dtype, input.device) and torch.is_autocast_enabled(input.device.type)):
        return input, operand
    has_samples = reading.pooling.kind is Kind.FRACTIONAL and operand is not None
    return input.float(), operand.float() if has_samples else operand


def _resolve(reading: Reading, input: Tensor) -> None:
    dtype = torch.float32 if input.is_quantized or reading.converts(input.dtype) else input.dtype
    resolve(Operation.POOL, reading.pooling, input.shape[: -reading.pooling.rank], dtype, input.device)


def _pool_in_own_format(function: Function, input: Tensor, arguments: Any) -> Any:
    """PyTorch pools quantized and oneDNN tensors, but has little else to build the added features from."""
    is_known = function.family.overridden and (input.is_quantized or input.is_mkldnn)
    if not is_known or standard.uses_additions(function, arguments):
        tensors.check_dense(function.name, "input", input)
    _check(function, input, arguments)
    dispatch.leave_to_pytorch(function.name, "the input is quantized or in oneDNN's format")
    return recording.call_pytorch(function, input, arguments, None)


def _compute(reading: Reading, input: Tensor, operand: Any) -> Any:
    pooling = reading.pooling
    if pooling.kind is Kind.FRACTIONAL:
        # A call that is refused should neither use up random numbers nor allocate its starts.
        _resolve(reading, input)
        operand = samples_for(pooling, input, operand)
    input, operand = _autocast(reading, input, operand)
    if reading.of_magnitudes:
        check_dtype(Operation.POOL, pooling, torch.float32 if input.is_complex() else input.dtype)
        input = input.abs() if input.dtype.is_signed else input
    elif reading.converts(input.dtype):
        input = input.to(torch.get_default_dtype())
    pooling = bind(pooling, input)
    if pooling.kind is Kind.INDEXED:
        tensors.check_operand(pooling.function, "indices", operand, input.shape, [torch.int64], input.device)
        return apply(Operation.UNPOOL, pooling, input, operand)
    if pooling.kind is Kind.FRACTIONAL:
        operand = without_batch(
            _starts(Spacing.of(pooling, operand.dtype, operand.device), operand, input), pooling, input
        )
    return windows.pool(pooling, input, operand, reading.with_indices)


def _starts(spacing: Spacing, samples: Tensor, input: Tensor) -> Tensor:
    if not hasattr(input, "device_mesh"):
        return spacing.starts(samples)
    from flashpool._runtime.sharding import for_each_plane

    return for_each_plane(spacing.starts, samples, input.device_mesh)
