"""Sends PyTorch's own pooling calls to flashpool, by registering kernels over ATen's.

Each operator is overridden at two dispatch keys: the device's autograd key, where flashpool can save a mask
in place of the input and its indices, and one below autograd, which is all that inference mode reaches.
"""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import DispatchKey, Tensor

from flashpool._core.families import FUNCTIONS, Family
from flashpool._core.private import hide_from_dynamo, is_checkpointing, is_plain
from flashpool._core.validation import EmptyWindow
from flashpool._runtime.prepared import Prepared, find

Kernel = Callable[..., Any]


class Device(NamedTuple):
    key: str
    smallest: int  # the fewest elements of an input that gains


# On the CPU, this is where every family has overtaken PyTorch in the default layout, in training too.
# The others are estimates: a launch from Python takes about as long as reading that much.
DEVICES = {"cpu": Device("CPU", 2**15), "cuda": Device("CUDA", 2**22), "npu": Device("PrivateUse1", 2**22)}
PROVEN_ON_HARDWARE = ("cpu",)
# Planning a new shape takes about a millisecond, which only a large input repays in one call. A program
# whose modest inputs keep changing shape, as crops do, would never stop paying, so their number is capped.
REPAYS_ITS_PLAN = 2**20
MODEST_SHAPES = 256


class Override(NamedTuple):
    """The public function that serves one of ATen's operators."""

    function: str
    # The function's arguments where the operator's call has none. The two list theirs in the same order.
    defaults: Any

    def arguments(self, given: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher leaves out trailing arguments that have their default."""
        return given + self.defaults[len(given) :]  # type: ignore[no-any-return]


def _defaults(family: Family, with_indices: bool) -> Any:
    known = {**family.arguments._field_defaults, "return_indices": with_indices}
    return family.arguments(*map(known.get, family.arguments._fields))


OVERRIDES = {
    name + suffix: Override(name, _defaults(family, with_indices))
    for name, family, _ in FUNCTIONS.values()
    for suffix, with_indices in family.overridden
}

# What `find` raises for an invalid call. PyTorch's kernel then refuses it in its own words.
REFUSALS = (TypeError, ValueError, IndexError, RuntimeError)


def _refuse_empty_windows(target: Override, input: Tensor, given: tuple[Any, ...]) -> None:
    """PyTorch's backward writes outside the gradient for them. Only dilation lets a window miss the input."""
    if target.function.startswith("max_pool") and len(given) > 3 and any(gap != 1 for gap in given[3]):
        try:
            find(target.function, input, target.arguments(given))
        except EmptyWindow:
            raise
        except REFUSALS:
            pass


class Gate:
    """Says which inputs gain. It never changes its mind, so a rerun rounds as the first run did."""

    def __init__(self) -> None:
        self._modest_shapes: set[torch.Size] = set()

    def admits(self, input: Tensor) -> bool:
        elements, device = input.numel(), input.device.type
        if device not in _layers[-1].devices or elements < DEVICES[device].smallest:
            return False
        if elements >= REPAYS_ITS_PLAN:
            return True
        if len(self._modest_shapes) < MODEST_SHAPES:
            self._modest_shapes.add(input.shape)
        return input.shape in self._modest_shapes


def _accept(target: Override, input: Tensor, given: tuple[Any, ...], training: bool) -> Prepared | None:
    with suppress(*REFUSALS):
        prepared = find(target.function, input, target.arguments(given))
        if prepared and prepared.is_ours(training):
            return prepared
    return None


def _override(target: Override, original: Kernel, gate: Gate, at_autograd: bool) -> Kernel:
    def kernel(keys: Any, input: Tensor, *given: Any) -> Any:
        if not _layers[-1].devices:
            return original(keys, input, *given)
        training = input.requires_grad and torch.is_grad_enabled()
        if at_autograd and training:
            _refuse_empty_windows(target, input, given)
        if training and is_checkpointing():
            # The rerun may come after `disable`, or under a mode, so PyTorch must choose what is saved.
            fresh, training = not at_autograd, False
        else:
            # Below autograd, a call that has not skipped it has been turned down once already.
            fresh = at_autograd or (
                not training and (torch.is_inference_mode_enabled() or input.is_inference())
            )
        # What is not plain may be being traced, and a traced override would live on in caches on disk.
        if fresh and is_plain(input) and gate.admits(input):
            prepared = _accept(target, input, given, training)
            if prepared is not None:
                return prepared.run(input if at_autograd else input.detach())
        return original(keys, input, *given)

    # Between two compiled graphs, Dynamo would take the kernel for code of the user's.
    hide_from_dynamo(kernel)
    return kernel


def _below_autograd(operator: Any, devices: dict[str, Device]) -> dict[str, Kernel]:
    """The keys at which to meet inference mode, each with the way on to PyTorch's kernel."""
    if operator.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
        # With a device's kernel, export would stop decomposing the operator, and ONNX export would fail.
        key = DispatchKey.BackendSelect
        return {key.name: lambda keys, *arguments: operator.redispatch(keys.remove(key), *arguments)}
    keys = [device.key for device in devices.values()]
    present = [key for key in keys if operator.has_kernel_for_dispatch_key(getattr(DispatchKey, key))]
    return {key: torch.library.get_kernel(operator, key).call_boxed for key in present}


_library = torch.library.Library("aten", "IMPL")
_originals: dict[tuple[str, str], Kernel] = {}
_installed: set[tuple[str, str]] = set()
_installing = threading.RLock()


def _install(device: Device) -> None:
    """Registers a device's overrides, for good. If it is interrupted, the next call does the rest."""
    autograd = f"Autograd{device.key}"
    with _installing:
        for name, target in OVERRIDES.items():
            operator = getattr(torch.ops.aten, name).default
            if (name, autograd) in _installed:
                continue
            found = _below_autograd(operator, {"": device})
            found[autograd] = torch.library.get_kernel(operator, autograd).call_boxed
            for key, kernel in found.items():
                if (name, key) not in _installed:
                    override = _override(
                        target, _originals.setdefault((name, key), kernel), _gate, key == autograd
                    )
                    with warnings.catch_warnings(action="ignore"):
                        _library.impl(name, override, key, with_keyset=True, allow_override=True)
                    _installed.add((name, key))


class _Layer:
    def __init__(self, devices: tuple[str, ...]) -> None:
        self.devices = devices


_layers = [_Layer(())]
_gate = Gate()


def _read(function: str, devices: Iterable[str] | None) -> tuple[str, ...]:
    devices = PROVEN_ON_HARDWARE if devices is None else devices
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise TypeError(f"{function}: devices is {devices!r}, but it must be a list such as ['cpu', 'cuda']")
    names = tuple(map(str, devices))
    for name in names:
        if name not in DEVICES:
            raise ValueError(f"{function}: devices holds {name!r}, but the types are {', '.join(DEVICES)}")
    for name in names:
        _install(DEVICES[name])
    return names


def enable(devices: Iterable[str] | None = None) -> None:
    """Sends PyTorch's own pooling calls to flashpool's kernels, for the whole process.

    `devices` lists device types, and replaces those of an earlier call. None means those on which the
    kernels are proven on hardware: the CPU. A call that flashpool declines, that is invalid or that is too
    small to gain goes to PyTorch in silence.
    """
    names = _read("enable", devices)
    _layers[-1].devices = names


def disable() -> None:
    """Undoes `enable`, however many times it was called."""
    _layers[-1].devices = ()


@contextmanager
def enabled(devices: Iterable[str] | None = None) -> Iterator[None]:
    """As `enable`, for a block. Leaving the block restores the state that it found."""
    layer = _Layer(_read("enabled", devices))
    try:
        _layers.append(layer)
        yield
    finally:
        if layer in _layers:
            _layers.remove(layer)
