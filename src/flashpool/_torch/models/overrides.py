"""The kernels that `enable` puts over ATen's pooling operators.

An operator is overridden at two dispatch keys. At the device's autograd key, flashpool can save the winners
in place of the input and its indices. One key below autograd is all that inference mode reaches.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashpool._core.windows.families import FUNCTIONS, Family
from flashpool._core.windows.validation import EmptyWindow
from flashpool._engine.dispatch import CACHE_ENTRIES
from flashpool._engine.prepared import key_of
from flashpool._torch import switch
from flashpool._torch.fronts.families import PreparedFamily, find
from flashpool._torch.models import profitability, registration
from flashpool._torch.models.profitability import DEVICES, FEWEST_ELEMENTS, Device
from flashpool._torch.models.registration import Kernel, Registration
from flashpool._torch.private import hide_from_dynamo, is_checkpointing, is_plain, is_plain_dispatch

# What `find` raises for an invalid call. PyTorch's kernel then refuses it in its own words.
REFUSALS = (TypeError, ValueError, IndexError, RuntimeError)


class Override(NamedTuple):
    """The public function that serves one of ATen's operators. Both list their arguments in one order."""

    function: str
    defaults: Any

    def find(self, input: Tensor, given: tuple[Any, ...]) -> PreparedFamily | None:
        # The dispatcher leaves out trailing arguments that have their default.
        return find(self.function, input, given + self.defaults[len(given) :])


def _defaults(family: Family, with_indices: bool) -> Any:
    known = {**family.arguments._field_defaults, "return_indices": with_indices}
    return family.arguments(*map(known.get, family.arguments._fields))


OVERRIDES = {
    name + operator.suffix: Override(name, _defaults(family, operator.with_indices))
    for name, family, rank in FUNCTIONS.values()
    for operator in family.overridden
    if rank in operator.ranks
}


# Calls that were found too small. Turning one down again then takes a single look-up.
_too_small: set[tuple[Any, ...]] = set()


def _take(
    override: Override, input: Tensor, given: tuple[Any, ...], at_autograd: bool
) -> PreparedFamily | None:
    """The call as flashpool would run it, or None if it is to stay PyTorch's."""
    training = input.requires_grad and torch.is_grad_enabled()
    if training and is_checkpointing():
        # The rerun may come after `disable`, or under a mode, so PyTorch must choose what is saved.
        is_new, training = not at_autograd, False
    else:
        # Below autograd, a call that has not skipped it has been turned down once already.
        is_new = at_autograd or (not training and (torch.is_inference_mode_enabled() or input.is_inference()))
    if not is_new or ("cpu" if input.is_cpu else input.device.type) not in switch.devices():
        return None
    try:
        call = override, key_of(given), input.shape, input.stride(), input.dtype, input.is_cpu, training
        # What is not plain may be being traced, and a traced override would live on in caches on disk.
        if call in _too_small or not is_plain(input):
            return None
        prepared = override.find(input, given)
        if prepared is None or profitability.gains(prepared, training):
            return prepared
    except REFUSALS:
        return None
    if not profitability.is_large(prepared, training):
        if len(_too_small) >= CACHE_ENTRIES:
            _too_small.clear()
        _too_small.add(call)
    return None


def _refuse_empty_windows(override: Override, input: Tensor, given: tuple[Any, ...], at: int) -> None:
    """PyTorch's backward writes outside the gradient for them. Only dilation lets a window miss the input."""
    if input.requires_grad and torch.is_grad_enabled() and any(gap != 1 for gap in given[at]):
        try:
            override.find(input, given)
        except EmptyWindow:
            raise
        except REFUSALS:
            pass


def _kernel(name: str, key: str) -> Kernel:
    override, original, at_autograd = OVERRIDES[name], _original(name, key), key.startswith("Autograd")
    without_gradient = None if key == "CPU" else _shortcut(name, "CPU")
    with_gradient = _shortcut(name, "AutogradCPU") if at_autograd else None
    fields, is_on = override.defaults._fields, switch.devices
    dilation_at = fields.index("dilation") if at_autograd and "dilation" in fields else len(fields)

    def kernel(keys: Any, input: Tensor, *given: Any) -> Any:
        if is_on():
            if len(given) > dilation_at:
                _refuse_empty_windows(override, input, given, dilation_at)
            # While a graph is compiled this may be a symbol, which a comparison would fix.
            elements = input.numel()
            if type(elements) is int and elements >= FEWEST_ELEMENTS:
                prepared = _take(override, input, given, at_autograd)
                if prepared is not None:
                    return prepared.run(input if at_autograd else input.detach())
        shortcut = with_gradient if input.requires_grad else without_gradient
        if shortcut and input.is_cpu and is_plain_dispatch(keys):
            return shortcut(keys, input, *given)
        return original(keys, input, *given)

    # Between two compiled graphs, Dynamo would take the kernel for code of the user's.
    return hide_from_dynamo(kernel)


@functools.cache
def _original(name: str, key: str) -> Kernel:
    """PyTorch's own kernel. This must be asked for once before ours is registered, and is then remembered."""
    operator = getattr(torch.ops.aten, name).default
    if key == "BackendSelect":
        return lambda keys, *arguments: operator.redispatch(
            keys.remove(torch.DispatchKey.BackendSelect), *arguments
        )
    return torch.library.get_kernel(operator, key).call_boxed


def _has_kernel(name: str, key: str) -> bool:
    return bool(
        getattr(torch.ops.aten, name).default.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, key))
    )


def _shortcut(name: str, key: str) -> Kernel | None:
    """PyTorch's kernel at this key, of the operator in which a call ends.

    Each override on the way there costs some microseconds of Python, and a small call would meet up to three.
    """
    if f"{name}_with_indices" in OVERRIDES:
        with_indices = _original(f"{name}_with_indices", key)
        if key == "CPU":
            return lambda *arguments: with_indices(*arguments)[0]
        # An autograd kernel dispatches again, and that operator has nothing at this key.
        return lambda keys, *arguments: with_indices(
            keys.remove(torch.DispatchKey.BackendSelect), *arguments
        )[0]
    return _original(name, key) if key == "CPU" and _has_kernel(name, key) else None


def _keys_below_autograd(name: str, device: Device) -> list[str]:
    if _has_kernel(name, "CompositeImplicitAutograd"):
        # With a device's kernel, export would stop decomposing the operator, and ONNX export would fail.
        return ["BackendSelect"]
    return [device.key] if _has_kernel(name, device.key) else []


@functools.cache
def registrations(device_type: str) -> list[Registration]:
    """They are all made before any is registered, while the dispatcher still has PyTorch's own kernels."""
    device = DEVICES[device_type]
    with registration.registering:
        return [
            Registration(f"aten::{name}", key, _kernel(name, key))
            for name in OVERRIDES
            for key in (f"Autograd{device.key}", *_keys_below_autograd(name, device))
        ]


def install(device_type: str) -> None:
    registration.register_once(registrations(device_type))
