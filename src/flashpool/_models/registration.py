"""Registers the kernels of `enable` with PyTorch's dispatcher.

PyTorch does not lock its dispatcher against calls that are running, so a kernel is never taken out of it.
Each is registered once, and hands its calls on to the original for as long as the switch is off.
"""

import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

Kernel: TypeAlias = Callable[..., Any]
"""Takes the dispatcher's keys, and then an operator's arguments."""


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
