"""Sends PyTorch's own pooling calls to flashpool, by registering kernels over ATen's.

Each operator is overridden at two dispatch keys: the device's autograd key, where flashpool can save a mask
in place of the input and its indices, and the device's own, which is all that inference mode reaches.
"""

import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashpool._calls import Prepared, prepare
from flashpool._private import is_plain
from flashpool._validation import EmptyWindow


class Device(NamedTuple):
    key: str
    smallest: int  # the fewest elements of an input that gains


DEVICES = {"cpu": Device("CPU", 2**15), "cuda": Device("CUDA", 2**22), "npu": Device("PrivateUse1", 2**22)}
PROVEN_ON_HARDWARE = ("cpu",)


class Target(NamedTuple):
    """The public function that serves an operator, and its arguments where the operator's call has none."""

    function: str
    defaults: tuple[Any, ...]

    def arguments(self, given: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher leaves out trailing arguments that have their default."""
        return given + self.defaults[len(given) :]


TARGETS = {
    f"{family}{rank}d{suffix}": Target(f"{family}{rank}d", defaults)
    for family, suffix, defaults in [
        ("max_pool", "", (None, None, 0, 1, False, False)),
        ("max_pool", "_with_indices", (None, None, 0, 1, False, True)),
        ("avg_pool", "", (None, None, 0, False, True, None, 1)),
        ("adaptive_max_pool", "", (None, True)),
        ("adaptive_avg_pool", "", (None,)),
    ]
    for rank in (1, 2, 3)
}

# What `prepare` raises for an invalid call. PyTorch's kernel then refuses it in its own words.
REFUSALS = (TypeError, ValueError, IndexError, RuntimeError)


def _refuse_empty_windows(target: Target, input: Tensor, given: tuple[Any, ...]) -> None:
    """PyTorch's backward writes outside the gradient for them. Only dilation lets a window miss the input."""
    if target.function.startswith("max_pool") and len(given) > 3 and any(gap != 1 for gap in given[3]):
        try:
            prepare(target.function, input, target.arguments(given))
        except EmptyWindow:
            raise
        except REFUSALS:
            pass


def _accept(target: Target, input: Tensor, given: tuple[Any, ...], training: bool) -> Prepared | None:
    with suppress(*REFUSALS):
        prepared = prepare(target.function, input, target.arguments(given))
        if prepared.is_ours(training):
            return prepared
    return None


def _override(target: Target, original: Any, smallest: int, at_autograd: bool) -> Any:
    def kernel(keys: Any, input: Tensor, *given: Any) -> Any:
        training = input.requires_grad and torch.is_grad_enabled()
        if at_autograd and training:
            _refuse_empty_windows(target, input, given)
        # Any other call that reaches the device's key has been turned down at the autograd key already.
        first_sight = at_autograd or (
            not training and (torch.is_inference_mode_enabled() or input.is_inference())
        )
        # What is not plain may be being traced, and a traced override would live on in caches on disk.
        if first_sight and is_plain(input) and input.numel() >= smallest:
            prepared = _accept(target, input, given, training)
            if prepared is not None:
                return prepared(input)
        return original.call_boxed(keys, input, *given)

    return kernel


def _register(device: Device) -> torch.library.Library:
    """The overrides last for as long as the library that this returns."""
    library = torch.library.Library("aten", "IMPL")
    keys = {device.key: False, f"Autograd{device.key}": True}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, target in TARGETS.items():
            try:
                # Both are fetched first, since registering one can change which kernel the other key has.
                originals = {key: torch.library.get_kernel(f"aten::{name}", key) for key in keys}
            except RuntimeError:
                continue  # This build of PyTorch does not have the operator on this device.
            for key, at_autograd in keys.items():
                kernel = _override(target, originals[key], device.smallest, at_autograd)
                library.impl(name, kernel, key, with_keyset=True, allow_override=True)
    return library


_libraries: dict[str, torch.library.Library] = {}
_lock = threading.Lock()


def _switch(devices: Iterable[str]) -> tuple[str, ...]:
    """Overrides pooling on exactly these devices, and returns those on which it was overridden before."""
    wanted = set(devices)
    with _lock:
        before = tuple(_libraries)
        for name in set(before) - wanted:
            del _libraries[name]
        for name in wanted - set(before):
            _libraries[name] = _register(DEVICES[name])
        return before


def _read(function: str, devices: Iterable[str] | None) -> tuple[str, ...]:
    if devices is None:
        return PROVEN_ON_HARDWARE
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise TypeError(f"{function}: devices is {devices!r}, but it must be a list such as ['cpu', 'cuda']")
    names = tuple(map(str, devices))
    for name in names:
        if name not in DEVICES:
            raise ValueError(f"{function}: devices holds {name!r}, but the types are {', '.join(DEVICES)}")
    return names


def enable(devices: Iterable[str] | None = None) -> None:
    """Sends PyTorch's own pooling calls to flashpool's kernels, for the whole process.

    `devices` lists device types, and replaces those of an earlier call. None means those on which the
    kernels are proven on hardware: the CPU. A call that flashpool declines, that is invalid or that is too
    small to gain goes to PyTorch in silence.
    """
    _switch(_read("enable", devices))


def disable() -> None:
    """Undoes `enable`, however many times it was called."""
    _switch(())


@contextmanager
def enabled(devices: Iterable[str] | None = None) -> Iterator[None]:
    """As `enable`, for a block. Leaving the block restores the state that it found."""
    before = _switch(_read("enabled", devices))
    try:
        yield
    finally:
        _switch(before)
