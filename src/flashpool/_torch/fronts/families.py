"""Takes a call of one of the functions that PyTorch has too, such as `max_pool2d`, to its result.

A call on plain tensors is found in the cache. Any other is read afresh, by the same reader. If a graph is
being saved it is then written in PyTorch's operators, and otherwise it goes to ours.
"""

import marshal
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from flashpool._core.call import Reading
from flashpool._core.dtypes import DType
from flashpool._core.geometry import Kind
from flashpool._core.reductions import Norm
from flashpool._core.windows.families import FUNCTIONS, Function, autocasts
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.validation import check_dtype, in_layout_of, resolve
from flashpool._engine import dispatch
from flashpool._engine.dispatch import Choice, backend_setting, isa_setting
from flashpool._engine.prepared import key_of, look_up, planned
from flashpool._torch import choosing, private, standard, tensors
from flashpool._torch.decompositions import recording
from flashpool._torch.derivatives import windows
from flashpool._torch.fronts import learned_norms
from flashpool._torch.fronts.fractional import Spacing, samples_for, without_batch
from flashpool._torch.operators import apply
from flashpool._torch.prepared import PreparedTensors, form_from, place
from flashpool._torch.private import is_plain
from flashpool._torch.tensors import check_operand, check_storage, form_of


def call(name: str, input: Tensor, arguments: tuple[Any, ...], operand: Any = None) -> Any:
    """`arguments` are those of the function's family, in order. `operand` is its second tensor, if any."""
    # `find` is not told of the operand, which decides the type of the error for too few dimensions.
    if is_plain(input) and (operand is None or (is_plain(operand) and input.dim() > FUNCTIONS[name].rank)):
        prepared = find(name, input, arguments)
        if prepared and not (prepared.autocasts and torch.is_autocast_enabled(input.device.type)):
            return prepared.run(input) if operand is None else prepared.run(input, (operand,))
    function = FUNCTIONS[name]
    return _call_afresh(function, input, function.name_arguments(arguments), operand)


def find(name: str, input: Tensor, arguments: tuple[Any, ...]) -> "PreparedFamily | None":
    """For a plain input. None if the call has an unusual argument, or takes more than our own operations."""
    try:
        key = marshal.dumps(arguments, 2)  # The usual case of `key_of`, without the time of calling it.
    except ValueError:
        if not (key := key_of(arguments) or b""):
            return None
    return look_up(
        _prepare, name, key, input.shape, input.stride(), input.dtype, input.is_cpu or place(input),
        backend_setting(), isa_setting(),
    )  # fmt: skip


def _prepare(name: str, arguments: Any, *signature: Any) -> "PreparedFamily | None":
    function, form = FUNCTIONS[name], form_from(name, signature[:4])
    arguments = function.name_arguments(arguments)
    reading = function.read(form, arguments)
    if reading.converts:
        return None
    if choosing.is_left_to_pytorch(form.device) and standard.is_standard(function, arguments, reading):
        return _PreparedForPyTorch(reading, recording.bind_pytorch(function, arguments))
    return _PREPARED_BY_KIND.get(reading.call.groups.kind, PreparedFamily)(reading)


class PreparedFamily(PreparedTensors):
    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self.autocasts = autocasts(reading, self.input)


class _PreparedFractional(PreparedFamily):
    @planned
    def _spacing(self) -> Spacing:
        return Spacing.of(self.call.groups, tensors.TORCH_DTYPES[self.input.dtype], self.input.device)

    def run(self, input: Tensor, others: tuple[Tensor, ...] = ()) -> Any:
        starts = self._spacing.starts(samples_for(self.call, input, *others or [None]))
        return super().run(input, (without_batch(starts, self.call.groups, input),))


class _PreparedUnpool(PreparedFamily):
    def run(self, input: Tensor, others: tuple[Any, ...] = ()) -> Any:
        indices: Any = others[0] if others else None
        is_right = isinstance(indices, Tensor) and indices.dtype is torch.int64
        if not (is_right and indices.shape == input.shape and indices.device == input.device):
            check_operand(self.call.function, "indices", indices, input.shape, [torch.int64], input.device)
        return super().run(input, others)


class _PreparedForPyTorch(PreparedFamily):
    """A call that PyTorch has too, on a device that is left to PyTorch. It adds only the look-up."""

    def __init__(self, reading: Reading, pytorchs: Callable[..., Any]) -> None:
        super().__init__(reading)
        name, self._pytorchs = self.call.function, pytorchs
        self._choice = Choice(
            name, Operation.POOL, "torch", f"aten.{name}", choosing.untested(self.input.device)
        )

    def run(self, input: Tensor, others: tuple[Tensor, ...] = ()) -> Any:
        if input.storage_offset() or input.untyped_storage().nbytes() < self._bytes:
            check_storage(self.call.function, "input", input)
        if dispatch.listeners:
            dispatch.announce(self._choice)
        return self._pytorchs(input, others[0] if others else None)


_PREPARED_BY_KIND = {Kind.FRACTIONAL: _PreparedFractional, Kind.INDEXED: _PreparedUnpool}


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
    check_storage(function.name, "input", input)
    if isinstance(function.family.reduction, Norm) and learned_norms.is_learned(arguments.norm_type, input):
        reading, is_standard = _check(function, input, arguments._replace(norm_type=2))
        if is_standard and (private.is_saving_graph() or _is_left_to_pytorch(input)):
            return recording.call_pytorch(function, input, arguments, None)
        return learned_norms.pool(reading.call, input, arguments.norm_type)
    if private.is_saving_graph() or private.MISSING:
        # A composition of PyTorch's operators is not cast as the one operator is.
        input, operand = _autocast(_check(function, input, arguments, operand)[0], input, operand)
        is_standard = _check(function, input, arguments, operand)[1]
        if private.MISSING:
            choosing.leave_to_pytorch(function.name, private.MISSING)
        return recording.record(function, input, arguments, operand, is_standard and not private.MISSING)
    if _is_left_to_pytorch(input) and _check(function, input, arguments, operand)[1]:
        return recording.call_pytorch(function, input, arguments, operand)
    return _compute(function.read(form_of(function.name, input), arguments, operand), input, operand)


def _is_left_to_pytorch(input: Tensor) -> bool:
    # PyTorch cannot shard all of its pooling operators.
    return choosing.is_left_to_pytorch(input.device) and not hasattr(input, "device_mesh")


def _check(function: Function, input: Tensor, arguments: Any, operand: Any = None) -> tuple[Reading, bool]:
    """Refuses a wrong call in our own words. Also returns whether PyTorch's function takes a right one."""
    with private.paused_trace() if torch.jit.is_tracing() else nullcontext():  # type: ignore[attr-defined]
        reading = function.read(form_of(function.name, input), arguments, operand)
        _resolve(reading)
        return reading, standard.is_standard(function, arguments, reading)


def _resolve(reading: Reading) -> None:
    form: Any = reading.call.forms[0]
    resolve(reading.call, form._replace(dtype=DType.float32) if reading.converts else form)


def _autocast(reading: Reading, input: Tensor, operand: Any) -> tuple[Tensor, Any]:
    form: Any = reading.call.forms[0]
    if not (autocasts(reading, form) and torch.is_autocast_enabled(input.device.type)):
        return input, operand
    has_samples = reading.call.groups.kind is Kind.FRACTIONAL and operand is not None
    return input.float(), operand.float() if has_samples else operand


def _pool_in_own_format(function: Function, input: Tensor, arguments: Any) -> Any:
    """PyTorch pools quantized and oneDNN tensors, but has little else to build the added features from."""
    is_known = function.family.overridden and (input.is_quantized or input.is_mkldnn)
    if not is_known or standard.uses_additions(function, arguments):
        tensors.check_dense(function.name, "input", input)
    _check(function, input, arguments)
    choosing.leave_to_pytorch(function.name, "the input is quantized or in oneDNN's format")
    return recording.call_pytorch(function, input, arguments, None)


def _compute(reading: Reading, input: Tensor, operand: Any) -> Any:
    call, kind = reading.call, reading.call.groups.kind
    if kind is Kind.FRACTIONAL:
        # A call that is refused should neither use up random numbers nor allocate its starts.
        _resolve(reading)
        operand = samples_for(call, input, operand)
    input, operand = _autocast(reading, input, operand)
    if reading.converts and call.reduction.selects:  # an infinite p
        check_dtype(call, DType.float32 if input.is_complex() else tensors.DTYPES[input.dtype])
        input = input.abs() if input.dtype.is_signed else input
    elif reading.converts:
        input = input.to(torch.get_default_dtype())
    call = in_layout_of(call, form_of(call.function, input))
    if kind is Kind.INDEXED:
        check_operand(call.function, "indices", operand, input.shape, [torch.int64], input.device)
        return apply(Operation.UNPOOL, call, input, operand)
    if kind is Kind.FRACTIONAL:
        starts = _starts(Spacing.of(call.groups, operand.dtype, operand.device), operand, input)
        operand = without_batch(starts, call.groups, input)
    return windows.pool(call, input, operand, reading.with_indices)


def _starts(spacing: Spacing, samples: Tensor, input: Tensor) -> Tensor:
    if not hasattr(input, "device_mesh"):
        return spacing.starts(samples)
    from flashpool._torch.sharding import for_each_plane

    return for_each_plane(spacing.starts, samples, input.device_mesh)
