"""Chooses the back end for each operation, and tells whoever is listening which one ran."""

import inspect
import os
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from itertools import takewhile
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch

from flashpool._backends import aten, cpu, gpu
from flashpool._core import private
from flashpool._core.contract import AnyOperation, AnyProblem, Declined, Plan
from flashpool._core.operations import Operation
from flashpool._runtime import switch

BACKENDS: dict[str, ModuleType] = {"cpu": cpu, "triton": gpu, "torch": aten}
CACHE_ENTRIES = 1024
_PACKAGE = os.path.dirname(os.path.dirname(__file__))

# These are part of every cache's key, so a change takes effect at the next call.
backend_setting = private.environment_reader("FLASHPOOL_BACKEND")
isa_setting = private.environment_reader("FLASHPOOL_ISA")
opted_in = switch.accelerators

Cached = TypeVar("Cached", bound=Callable[..., Any])


class FallbackWarning(UserWarning):
    """No kernel of flashpool's takes a call, so PyTorch's operators ran it. Given once for each cause."""

    __module__ = "flashpool"


class ForcedBackendDeclined(RuntimeError):
    @classmethod
    def of(cls, function: str, backend: str | None, reason: str) -> "ForcedBackendDeclined":
        return cls(f"{function}: FLASHPOOL_BACKEND is {backend!r}, but it declines the call: {reason}")


class Choice(NamedTuple):
    """What runs an operation of a public function, and why the back ends before it declined."""

    function: str
    operation: AnyOperation
    backend: str
    kernel: str
    declined: dict[str, str]
    warns: bool = True  # if it is the fallback


class _Thread(threading.local):
    explained: list[Choice] | None = None


_thread = _Thread()
listeners: list[Callable[[Choice], None]] = []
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
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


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


def announce(choice: Choice) -> None:
    for listener in tuple(listeners):
        listener(choice)


def warn(reasons: Mapping[str, str]) -> None:
    if reasons and _thread.explained is None:
        _warn_once("; ".join(f"{name}: {reason}" for name, reason in reasons.items()))


@cached
def _warn_once(cause: str) -> None:
    # The warning belongs to the first line outside this package.
    paths = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    level = 1 + sum(1 for _ in takewhile(lambda path: path.startswith(_PACKAGE), paths))
    warnings.warn(f"flashpool is using PyTorch's operators ({cause})", FallbackWarning, stacklevel=level)


def leave_to_pytorch(function: str, cause: str) -> None:
    """Accounts for a call that no back end can even be asked about."""
    forced = forced_backend()
    if forced not in (None, "torch"):
        raise ForcedBackendDeclined.of(function, forced, cause)
    declined = {} if forced else {name: cause for name in BACKENDS if name != "torch"}
    warn(declined)
    announce(Choice(function, Operation.POOL, "torch", f"aten.{function}", declined))


def forced_backend() -> str | None:
    name = os.environ.get("FLASHPOOL_BACKEND") or None
    if name is not None and name not in BACKENDS:
        raise ValueError(f"FLASHPOOL_BACKEND is {name!r}, but it must be one of {', '.join(BACKENDS)}")
    return name


def is_left_to_pytorch(device: torch.device) -> bool:
    """Whether no kernel of ours has been tested on this kind of device, and the user has asked for none."""
    if device.type in ("cpu", "meta"):
        return False
    return not (forced_backend() or device.type in opted_in() or gpu.is_proven(device))


def untested(device: torch.device) -> dict[str, str]:
    """The reasons of a `Choice` on a device that `is_left_to_pytorch`."""
    return {"triton": f"the kernels have not been tested on this kind of {device.type} device"}


def choose(
    function: str, operation: AnyOperation, problem: AnyProblem, refusals: Mapping[str, str] = {}
) -> tuple[Choice, Plan]:
    """`refusals` are the reasons of back ends that gave a plan, and then declined when it first ran."""
    if is_left_to_pytorch(problem.device):
        plan = aten.plan(operation, problem)
        return Choice(function, operation, "torch", plan.kernel, untested(problem.device), warns=False), plan
    forced = forced_backend()
    declined: dict[str, str] = {}
    for name in [forced] if forced else BACKENDS:
        try:
            if name in refusals:
                raise Declined(refusals[name])
            if name != "torch" and private.MISSING:
                raise Declined(private.MISSING)
            plan = BACKENDS[name].plan(operation, problem)
        except Declined as reason:
            declined[name] = str(reason)
        else:
            return Choice(function, operation, name, plan.kernel, declined), plan
    raise ForcedBackendDeclined.of(function, name, declined[name])
