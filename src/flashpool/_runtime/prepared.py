"""The fast path: a call on plain tensors is read and planned once, and found again by one look-up."""

import functools
import marshal
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from flashpool._backends.aten import recording
from flashpool._core import private, standard
from flashpool._core.families import FUNCTIONS, Function, Reading
from flashpool._core.geometry import Kind
from flashpool._core.operations import INPUT, Operation
from flashpool._core.private import is_plain
from flashpool._core.tensors import check_operand, check_storage, span
from flashpool._core.validation import bind, resolve
from flashpool._runtime import dispatch, operators, windows
from flashpool._runtime.dispatch import Choice, backend_setting, isa_setting, opted_in
from flashpool._runtime.fractional import Spacing, samples_for, without_batch
from flashpool._runtime.launcher import Launcher
from flashpool._runtime.operators import apply


def key_of(arguments: tuple[Any, ...]) -> bytes | None:
    """Arguments as a cache's key, or None if one is not of a built-in type.

    They are marshalled because, as keys, True equals 1 and a list has no hash.
    """
    try:
        return marshal.dumps(arguments, 2)
    except ValueError:
        if torch.Size not in map(type, arguments):
            return None
    return key_of(tuple([tuple(each) if type(each) is torch.Size else each for each in arguments]))


def find(name: str, input: Tensor, arguments: tuple[Any, ...]) -> "Prepared | None":
    """For a plain input. None if the call has an unusual argument, or takes more than our own operations."""
    try:
        key = marshal.dumps(arguments, 2)  # The usual case of `key_of`, without the time of calling it.
    except ValueError:
        if not (key := key_of(arguments) or b""):
            return None
    return _prepare(
        name,
        key,
        input.shape,
        input.stride(),
        input.dtype,
        input.device,
        backend_setting(),
        isa_setting(),
        opted_in(),
    )


@dispatch.cached
def _prepare(
    name: str,
    key: bytes,
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    *settings: object,
) -> "Prepared | None":
    arguments = marshal.loads(key)
    if holds_bytes(arguments):
        return None
    function, form = FUNCTIONS[name], torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    arguments = function.name_arguments(arguments)
    reading = function.read(form, arguments)
    if reading.converts(dtype):
        return None
    if dispatch.is_left_to_pytorch(device) and _is_standard(function, arguments, reading, form):
        return _PreparedForPyTorch(reading, form, device, recording.bind_pytorch(function, arguments))
    return _PREPARED_BY_KIND.get(reading.pooling.kind, Prepared)(reading, form, device)


def _is_standard(function: Function, arguments: Any, reading: Reading, form: Tensor) -> bool:
    reading = reading._replace(pooling=bind(reading.pooling, form))
    return standard.has_standard_arguments(function, arguments) and standard.is_standard_input(reading, form)


def holds_bytes(value: Any) -> bool:
    """Marshalling turns a NumPy value into its bytes, so such a key cannot be read back."""
    return any(map(holds_bytes, value)) if isinstance(value, (tuple, list)) else isinstance(value, bytes)


class _Planned:
    """An attribute that plans an operation on first use. `cached_property` would compile under a lock."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation

    def __get__(self, prepared: "Prepared", owner: type) -> Launcher:
        problem, operation = prepared.problem, self.operation
        dtype = torch.float32 if operation is Operation.LOCATE else problem.dtype
        found = operators.launcher(operation, prepared.pooling, (problem.planes, dtype, problem.device))
        if operation.operands[0] == INPUT:
            found = found.reading(prepared.strides)
        setattr(prepared, operation.value, found)
        return found


class Prepared:
    """A validated call on plain tensors of one shape, strides, dtype and device."""

    def __init__(self, reading: Reading, form: Tensor, device: torch.device) -> None:
        self.pooling, self.with_indices = bind(reading.pooling, form), reading.with_indices
        planes = form.shape[: -self.pooling.rank]
        self.problem = resolve(Operation.POOL, self.pooling, planes, form.dtype, device)
        self.selects = self.pooling.reduction.selects
        self.saved_place = self.pooling.reduction.saves.pick(0, 1)  # among the input and the mask
        self.autocasts = reading.autocasts(form.dtype, device)
        self.strides, self.span = form.stride(), span(form)
        self._train = _direct_function(self.pooling.function).apply

    def run(self, input: Tensor, operand: Any = None) -> Any:
        if input.storage_offset() or input.untyped_storage().nbytes() < self.span:
            check_storage(self.pooling.function, "input", input)
        if input.requires_grad and is_grad_enabled():
            return self._train(input, self)
        if not self.with_indices:
            return self.pool.one(input)
        values, mask = self.pool_with_mask.two(input)
        return values, self.locate.one(mask)

    def is_ours(self, training: bool) -> bool:
        """Whether flashpool's own kernels take every operation of the call."""
        needed = [self.pool_with_mask if self.selects and (training or self.with_indices) else self.pool]
        needed += [self.locate] if self.with_indices else []
        needed += [self.backward] if training else []
        return all(launcher.choice.backend != "torch" for launcher in needed)

    pool = _Planned(Operation.POOL)
    pool_with_mask = _Planned(Operation.POOL_WITH_MASK)
    backward = _Planned(Operation.BACKWARD)
    locate = _Planned(Operation.LOCATE)
    unpool = _Planned(Operation.UNPOOL)


class _PreparedFractional(Prepared):
    _spacing: Spacing | None = None

    def run(self, input: Tensor, operand: Any = None) -> Any:
        samples = samples_for(self.pooling, input, operand)
        if self._spacing is None:
            self._spacing = Spacing.of(self.pooling, input.dtype, input.device)
        starts = without_batch(self._spacing.starts(samples), self.pooling, input)
        if self.with_indices or (input.requires_grad and is_grad_enabled()):
            return windows.pool(self.pooling, input, starts, self.with_indices)
        return self.pool(input, starts)[0]


class _PreparedUnpool(Prepared):
    def run(self, input: Tensor, operand: Any = None) -> Any:
        is_right = isinstance(operand, Tensor) and operand.dtype is torch.int64
        if not (is_right and operand.shape == input.shape and operand.device == input.device):
            check_operand(self.pooling.function, "indices", operand, input.shape, [torch.int64], input.device)
        if input.requires_grad and is_grad_enabled():
            return apply(Operation.UNPOOL, self.pooling, input, operand)
        return self.unpool(input, operand)[0]


class _PreparedForPyTorch(Prepared):
    """A call that PyTorch has too, on a device that is left to PyTorch. It adds only the look-up."""

    def __init__(
        self, reading: Reading, form: Tensor, device: torch.device, call: Callable[..., Any]
    ) -> None:
        super().__init__(reading, form, device)
        name, self._call = self.pooling.function, call
        self._choice = Choice(name, Operation.POOL, "torch", f"aten.{name}", dispatch.untested(device))

    def run(self, input: Tensor, operand: Any = None) -> Any:
        if input.storage_offset() or input.untyped_storage().nbytes() < self.span:
            check_storage(self.pooling.function, "input", input)
        if dispatch.listeners:
            dispatch.announce(self._choice)
        return self._call(input, operand)


_PREPARED_BY_KIND = {Kind.FRACTIONAL: _PreparedFractional, Kind.INDEXED: _PreparedUnpool}


class _Direct(private.SingleLevelFunction):
    """A training step without a look-up. Anything beyond a plain first derivative goes to `apply`."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, prepared: Prepared) -> Any:
        ctx.prepared = prepared
        values, mask = (
            prepared.pool_with_mask.two(input) if prepared.selects else (prepared.pool.one(input), None)
        )
        if prepared.saved_place is not None:
            ctx.save_for_backward((input, mask)[prepared.saved_place])
        if mask is None or not prepared.with_indices:
            return values
        ctx.set_materialize_grads(False)
        return values, prepared.locate.one(mask)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None = None) -> tuple[Tensor | None, None]:
        prepared, saved = ctx.prepared, ctx.saved_tensors
        if gradient is None:
            return None, None
        if is_grad_enabled() or not is_plain(gradient) or (saved and not is_plain(saved[0])):
            return apply(Operation.BACKWARD, prepared.pooling, gradient, *saved), None
        backward, operands = prepared.backward, (gradient, *saved)
        return backward.one(*operands) if backward.are_ready(operands) else backward(*operands)[0], None


@functools.cache
def _direct_function(name: str) -> Any:
    """A `grad_fn` and its events in a profile are named after the class, so each function has its own."""
    return type("Flash" + "".join(map(str.capitalize, name.split("_"))), (_Direct,), {})
