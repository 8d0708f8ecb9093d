"""Chooses the back end for each operation, and runs its plan on tensors in the form that it expects."""

import inspect
import os
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import takewhile
from math import nan, prod
from operator import call
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from flashpool import _cpu, _fallback, _gpu, _private
from flashpool._arguments import Pooling
from flashpool._problem import Declined, Layout, Operation, Plan, Problem, Reduction, Slot
from flashpool._validation import check_storage, resolve

BACKENDS: dict[str, ModuleType] = {"cpu": _cpu, "triton": _gpu, "torch": _fallback}
CACHE_ENTRIES = 1024
# From this size on, a tensor's allocation is tried before a back end spends any time on its plan.
DOUBTFUL_BYTES = 2**32

# Both variables are part of every cache's key, so a change takes effect at the next call.
backend_setting = _private.environment_reader("FLASHPOOL_BACKEND")
isa_setting = _private.environment_reader("FLASHPOOL_ISA")

Cached = TypeVar("Cached", bound=Callable[..., Any])


class FallbackWarning(UserWarning):
    """No kernel of flashpool's takes a call, so PyTorch's operators ran it. Given once for each cause."""

    __module__ = "flashpool"


class ForcedBackendDeclined(RuntimeError):
    @classmethod
    def of(cls, function: str, backend: str | None, reason: str) -> "ForcedBackendDeclined":
        return cls(f"{function}: FLASHPOOL_BACKEND is {backend!r}, but it declines the call: {reason}")


class Choice(NamedTuple):
    operation: Operation
    backend: str
    kernel: str
    declined: dict[str, str]


class _Thread(threading.local):
    explained: list[Choice] | None = None


_thread = _Thread()
_listeners: list[Callable[[Choice], None]] = []
_caches: list[Any] = []


def cached(function: Cached) -> Cached:
    """A bounded, thread-safe cache that `forget` empties."""
    wrapper: Any = lru_cache(CACHE_ENTRIES)(function)
    _caches.append(wrapper)
    return wrapper  # type: ignore[no-any-return]


def forget() -> None:
    for cache in _caches:
        cache.cache_clear()


@contextmanager
def _listening(listener: Callable[[Choice], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def recording() -> Iterator[list[Choice]]:
    """Lists the kernels that run on any thread, since autograd has threads of its own."""
    ran: list[Choice] = []
    with _listening(lambda choice: ran.append(choice)):
        yield ran


@contextmanager
def explaining() -> Iterator[list[Choice]]:
    """Lists the kernels that run on this thread, and keeps it from warning."""
    ran: list[Choice] = []
    outer, _thread.explained = _thread.explained, ran
    try:
        with _listening(lambda choice: ran.append(choice) if _thread.explained is ran else None):
            yield ran
    finally:
        _thread.explained = outer


def _announce(choice: Choice) -> None:
    for listener in tuple(_listeners):
        listener(choice)


def _warn(reasons: Mapping[str, str]) -> None:
    if reasons and _thread.explained is None:
        _warn_once("; ".join(f"{name}: {reason}" for name, reason in reasons.items()))


@cached
def _warn_once(cause: str) -> None:
    # The warning belongs to the first line outside this package.
    paths = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    level = 1 + sum(1 for _ in takewhile(lambda path: path.startswith(os.path.dirname(__file__)), paths))
    warnings.warn(f"flashpool is using PyTorch's operators ({cause})", FallbackWarning, stacklevel=level)


def leave_to_pytorch(function: str, cause: str) -> None:
    """Accounts for a call that no back end can even be asked about."""
    forced = forced_backend()
    if forced not in (None, "torch"):
        raise ForcedBackendDeclined.of(function, forced, cause)
    declined = {} if forced else {name: cause for name in BACKENDS if name != "torch"}
    _warn(declined)
    _announce(Choice(Operation.POOL, "torch", f"aten.{function}", declined))


def forced_backend() -> str | None:
    name = os.environ.get("FLASHPOOL_BACKEND") or None
    if name is not None and name not in BACKENDS:
        raise ValueError(f"FLASHPOOL_BACKEND is {name!r}, but it must be one of {', '.join(BACKENDS)}")
    return name


def _choose(function: str, operation: Operation, problem: Problem) -> tuple[Choice, Plan]:
    if problem.channels == 1:
        # The layouts are then the same memory, and the default one leaves a kernel more to fill vectors with.
        problem = problem._replace(layout=Layout.DEFAULT, result_layout=Layout.DEFAULT)
    forced = forced_backend()
    declined: dict[str, str] = {}
    for name in [forced] if forced else BACKENDS:
        try:
            if name != "torch" and (_private.MISSING or problem.dtype.is_complex):
                raise Declined(_private.MISSING or "the kernels take no complex numbers")
            plan = BACKENDS[name].plan(operation, problem)
        except Declined as reason:
            declined[name] = str(reason)
        else:
            return Choice(operation, name, plan.kernel, declined), plan
    raise ForcedBackendDeclined.of(function, name, declined[name])


def fits(tensor: Tensor, slot: Slot) -> bool:
    """Whether a tensor of the slot's shape and dtype lies in memory as the slot does."""
    steps = zip(slot.shape, slot.strides, tensor.stride(), strict=True)
    in_order = all(size == 1 or wanted == actual for size, wanted, actual in steps)
    return in_order and tensor.storage_offset() % _entry_length(slot) == 0


def _entry_length(slot: Slot) -> int:
    """A wide mask entry is read as one integer, which must be aligned."""
    return slot.shape[-1] if slot.dtype is torch.uint8 and slot.shape[-1] in (4, 8) else 1


class Launcher:
    """One operation on one problem, planned and ready to run."""

    def __init__(self, function: str, operation: Operation, problem: Problem) -> None:
        self.function, self.operation, self.problem, self.device = (
            function,
            operation,
            problem,
            problem.device,
        )
        self.operand_slots, self.result_slots = problem.slots(operation)
        self.allocators = [self._allocator(slot) for slot in self.result_slots]
        lengths = {slot: prod(slot.shape) for slot in self.operand_slots + self.result_slots}
        self.run: Callable[..., bool | None]
        if 0 in lengths.values():
            self.choice, self.run = Choice(operation, forced_backend() or "none", "empty", {}), self._fill
            return
        for slot, length in lengths.items():
            if slot in self.result_slots and length * slot.dtype.itemsize >= DOUBTFUL_BYTES:
                self._try_allocating(slot, length * slot.dtype.itemsize)
        self.choice, plan = _choose(function, operation, problem)
        self.run = partial(self._fall_back, plan) if self.choice.backend == "torch" else plan.run

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        return self.write(operands, list(map(call, self.allocators)))

    def write(self, operands: Sequence[Tensor], results: list[Tensor]) -> list[Tensor]:
        """`results` must fit their slots."""
        operands = list(map(self.conform, operands, self.operand_slots))
        if _listeners:
            _announce(self.choice)
        if self.run(*operands, *results):
            raise RuntimeError(self._objection(operands[-1]))
        return results

    # Two shortcuts, for operands that are known to fit their slots and that no kernel objects to.

    def one(self, *operands: Tensor) -> Tensor:
        result = self.allocators[0]()
        if _listeners:
            _announce(self.choice)
        self.run(*operands, result)
        return result

    def two(self, operand: Tensor) -> tuple[Tensor, Tensor]:
        first, second = self.allocators[0](), self.allocators[1]()
        if _listeners:
            _announce(self.choice)
        self.run(operand, first, second)
        return first, second

    def conform(self, tensor: Tensor, slot: Slot) -> Tensor:
        shape, strides, dtype = slot
        # Callers are checked earlier, but a hook may have replaced a saved tensor since.
        if tensor.shape != shape or tensor.dtype is not dtype or tensor.device != self.device:
            raise RuntimeError(
                f"{self.function}: an operand is {tensor.dtype} of shape {tuple(tensor.shape)} on "
                f"{tensor.device}, but it must be {dtype} of shape {shape} on {self.device}"
            )
        if (
            tensor.stride() == strides
            and not tensor.storage_offset()
            and tensor.nbytes <= tensor.untyped_storage().nbytes()
        ):
            return tensor
        check_storage(self.function, "an operand", tensor)
        return tensor if fits(tensor, slot) else self._allocator(slot)().copy_(tensor.detach())

    def _allocator(self, slot: Slot) -> Callable[[], Tensor]:
        if self.device.type == "cpu" and not _private.MISSING:
            return partial(_private.empty_on_cpu, *slot)
        return partial(torch.empty_strided, *slot[:2], dtype=slot.dtype, device=self.device)

    def _try_allocating(self, slot: Slot, length: int) -> None:
        try:
            torch.UntypedStorage(length, device=self.device)
        except RuntimeError as error:
            message = f"a result of shape {slot.shape} needs {length:,} bytes, which cannot be allocated"
            raise type(error)(f"{self.function}: {message}") from error

    def _fill(self, *tensors: Tensor) -> None:
        mean_of_nothing = self.operation is Operation.POOL and self.problem.reduction is Reduction.MEAN
        for result in tensors[len(self.operand_slots) :]:
            result.fill_(nan if mean_of_nothing and result.is_floating_point() else 0)

    def _fall_back(self, plan: Plan, *tensors: Tensor) -> bool | None:
        _warn(self.choice.declined)
        device = self.device
        try:
            return plan.run(*tensors)
        except (NotImplementedError, TypeError):  # TypeError is how MPS refuses float64.
            if device.type == "cpu":
                raise
        _warn(
            {device.type: f"it lacks an operator for {self.problem.dtype}, so calls are copied to the host"}
        )
        on_host = [tensor.cpu() for tensor in tensors]
        objected = plan.run(*on_host)
        for index in range(len(self.operand_slots), len(tensors)):
            tensors[index].copy_(on_host[index])
        return objected

    def _objection(self, operand: Tensor) -> str:
        entries, wrong = _fallback.wrong_entries(self.operation, self.problem, operand.cpu())
        place = tuple(wrong.nonzero()[0].tolist())
        rule = {
            Operation.CHECK_MASK: "a mask entry must point at a real element of its window",
            Operation.ENCODE: "an index must lie in its own window",
            Operation.UNPOOL: f"an index must lie in the plane of {self.problem.input_plane} elements",
        }[self.operation]
        return f"{self.function}: indices holds {int(entries[place])} at {place}, but {rule}"


def launcher(
    operation: Operation, pooling: Pooling, planes: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Launcher:
    return _launcher(operation, pooling, planes, dtype, device, backend_setting(), isa_setting())


@cached
def _launcher(
    operation: Operation,
    pooling: Pooling,
    planes: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    *settings: object,
) -> Launcher:
    return Launcher(pooling.function, operation, resolve(operation, pooling, planes, dtype, device))
