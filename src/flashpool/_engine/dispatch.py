"""The settings that choose kernels, the caches that they key, and telling listeners which kernel ran."""

import inspect
import os
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from flashpool._core.contract import AnyOperation
from flashpool._core.replay import forget_traces, observed

CACHE_ENTRIES = 1024
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def _environment_reader(name: str) -> Callable[[], object]:
    """Returns a function whose result changes with the variable, in a tenth of `os.environ.get`'s time."""
    try:
        return partial(os.environ._data.get, os.environ.encodekey(name))  # type: ignore[attr-defined]
    except AttributeError:
        return partial(os.getenv, name)


# These are part of every cache's key, so a change takes effect at the next call.
backend_setting = _environment_reader("FLASHPOOL_BACKEND")
isa_setting = _environment_reader("FLASHPOOL_ISA")

Cached = TypeVar("Cached", bound=Callable[..., Any])


class FallbackWarning(UserWarning):
    """No kernel of flashpool's takes a call, so PyTorch's operators ran it. Given once for each cause."""

    __module__ = "flashpool"


class Choice(NamedTuple):
    """What runs an operation of a public function, and why the sets of kernels before it declined."""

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
    forget_traces()


def observe_settings() -> None:
    """Ties a plan that is being recorded to the settings."""
    observed(backend_setting)
    observed(isa_setting)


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
