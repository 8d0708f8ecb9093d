"""Registers the kernels of `enable` with PyTorch's dispatcher.

PyTorch does not lock its dispatcher against calls that are running, so switching does not touch it. A kernel
is registered once, and hands its calls on to the original for as long as the switch is off.
"""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import torch

Kernel: TypeAlias = Callable[..., Any]
"""Takes the dispatcher's keys, and then an operator's arguments."""


class Registration(NamedTuple):
    """A kernel to put over that of an operator such as "aten::max_pool2d", at one dispatch key."""

    operator: str
    key: str
    kernel: Kernel

    def register(self) -> torch.library.Library:
        """The kernel stays in the dispatcher for as long as the library is held."""
        namespace, _, name = self.operator.partition("::")
        library = torch.library.Library(namespace, "IMPL")
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns of every override.
            library.impl(name, self.kernel, self.key, with_keyset=True, allow_override=True)
        return library


registering = threading.RLock()
_permanent: dict[tuple[str, str], torch.library.Library] = {}
_withdrawn: deque[list[Any]] = deque(maxlen=8)
"""Handles to the kernels last taken out. Another thread may have picked one, and be waiting for the GIL."""


def register_once(registrations: Iterable[Registration]) -> None:
    """For good. If it is interrupted, the next call does the rest."""
    with registering:
        for each in registrations:
            if (each.operator, each.key) not in _permanent:
                _permanent[each.operator, each.key] = each.register()


@contextmanager
def registered(registrations: Iterable[Registration]) -> Iterator[None]:
    """For a block, after which the dispatcher is as it was. The operators must have been defined."""
    libraries, handles = [], []
    try:
        with registering:
            for each in registrations:
                if (each.operator, each.key) not in _permanent:
                    libraries.append(each.register())
                    handles.append(torch.library.get_kernel(each.operator, each.key))
        yield
    finally:
        with registering:
            _withdrawn.append(handles)
            libraries.clear()
