"""Whether `enable` is in force, and the registration of the kernels that ask.

PyTorch does not lock its dispatcher against calls that are running, so a kernel is never taken out of it.
Each is registered once, and hands its calls on to the original for as long as the switch is off.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch

Kernel: TypeAlias = Callable[..., Any]
"""Takes the dispatcher's keys, and then an operator's arguments."""


class _Layer:
    def __init__(self, devices: tuple[str, ...]) -> None:
        self.devices = devices


# The first is for the process, and each open `enabled` block has another. The last one holds. Every change is
# one operation on the list, so neither another thread nor an interrupt finds it half done.
_layers = [_Layer(())]


def devices() -> tuple[str, ...]:
    """The types of device for which the switch is on."""
    return _layers[-1].devices


def turn_to(devices: tuple[str, ...]) -> None:
    _layers[-1].devices = devices


@contextmanager
def held_at(devices: tuple[str, ...]) -> Iterator[None]:
    """Blocks may end in any order, as those of two threads or tasks do."""
    layer = _Layer(devices)
    try:
        _layers.append(layer)
        yield
    finally:
        if layer in _layers:
            _layers.remove(layer)


_libraries: dict[str, torch.library.Library] = {}
_registered: set[tuple[str, str]] = set()
registering = threading.RLock()


def register_once(operator: str, key: str, kernel: Kernel) -> None:
    """Puts a kernel over that of an operator such as "aten::max_pool2d", at one dispatch key, for good."""
    namespace, _, name = operator.partition("::")
    with registering:
        if (operator, key) in _registered:
            return
        if namespace not in _libraries:
            _libraries[namespace] = torch.library.Library(namespace, "IMPL")
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns of every override.
            _libraries[namespace].impl(name, kernel, key, with_keyset=True, allow_override=True)
        _registered.add((operator, key))
