"""The types of device for which `enable` is in force."""

from collections.abc import Iterator
from contextlib import contextmanager


class _Layer:
    def __init__(self, devices: tuple[str, ...]) -> None:
        self.turn_to(devices)

    def turn_to(self, devices: tuple[str, ...]) -> None:
        self.devices, self.accelerators = devices, tuple([name for name in devices if name != "cpu"])


# The first is for the process, and each open `enabled` block has another. The last one holds. Every change is
# one operation on the list, so neither another thread nor an interrupt finds it half done.
_layers = [_Layer(())]


def devices() -> tuple[str, ...]:
    """The types of device for which the switch is on."""
    return _layers[-1].devices


def accelerators() -> tuple[str, ...]:
    """Those of them for which the user has so asked for the Triton kernels, proven or not."""
    return _layers[-1].accelerators


def turn_to(devices: tuple[str, ...]) -> None:
    _layers[-1].turn_to(devices)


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
