"""Runs a model's pooling modules on flashpool's kernels, and undoes that.

A module keeps its class, since tools look a layer up by it. It gets a `forward` of its own, which hides the
class's. That is a bound method, which TorchScript and Dynamo both understand. A copy of the attributes would
leave it bound to the original, so the module also gets the two methods by which it is copied.
"""

from collections.abc import Sequence
from types import MethodType
from typing import Any, TypeVar

import torch

from flashpool._core.pickling import public
from flashpool._core.windows.families import FUNCTIONS
from flashpool._torch.decompositions.geometry import is_dilated, padding_is_native, read_window, rows
from flashpool._torch.models.forwards import FORWARDS

Model = TypeVar("Model", bound=torch.nn.Module)


@public
def convert(model: Model) -> Model:
    """Has PyTorch's pooling modules in `model` run on flashpool's kernels, in place, and returns it.

    Each keeps its class, hooks, attributes and place in the state dict, and its copies and pickles are
    converted too. Subclasses of PyTorch's modules are left alone, as is a module whose `forward` has been
    replaced. So are functional calls, which `enable` reaches. `revert` undoes it.

    Example:
        >>> model = flashpool.convert(torch.nn.Sequential(torch.nn.MaxPool2d(2)))
        >>> type(model[0]) is torch.nn.MaxPool2d
        True
        >>> flashpool.explain(model, torch.randn(1, 3, 8, 8)).backend
        'cpu'
    """
    for module in _modules("convert", model):
        if is_convertible(module):
            module.forward = MethodType(FORWARDS[type(module)], module)
            module.__reduce_ex__ = MethodType(_reduce, module)
            module._replicate_for_data_parallel = MethodType(_replicate, module)
    return model


def is_convertible(module: torch.nn.Module) -> bool:
    return type(module) in FORWARDS and "forward" not in vars(module)


def _is_forward(value: object) -> bool:
    return isinstance(value, MethodType) and value.__func__ in FORWARDS.values()


def _without_conversion(attributes: dict[str, Any]) -> dict[str, Any]:
    """Another library's `forward` stays, even if it calls ours."""
    added = {"__reduce_ex__", "_replicate_for_data_parallel"}
    added |= {"forward"} if _is_forward(attributes.get("forward")) else set()
    return {name: value for name, value in attributes.items() if name not in added}


def _reduce(module: torch.nn.Module, protocol: int) -> tuple[Any, ...]:
    """`copy` and `pickle` convert an empty module of the same class, and then give it the attributes.

    Users' pickles hold that call, so `convert` must never read a module's settings.
    """
    empty = object.__new__(type(module))
    torch.nn.Module.__init__(empty)
    return convert, (empty,), _without_conversion(module.__getstate__())


def _replicate(module: torch.nn.Module) -> torch.nn.Module:
    """`DataParallel` copies the attributes, so its replicas would all run the original, on its buffers."""
    replica: torch.nn.Module = type(module)._replicate_for_data_parallel(module)
    replica.__dict__ = _without_conversion(vars(replica))
    return convert(replica)


@public
def revert(model: Model) -> Model:
    """Undoes `convert`, and swaps the modules of `flashpool.nn` for PyTorch's, in place. Returns `model`.

    A module stays if PyTorch's cannot express it, as with min pooling or uneven padding.

    Example:
        >>> type(flashpool.revert(flashpool.nn.MaxPool2d(2))) is torch.nn.MaxPool2d
        True
    """
    for module in _modules("revert", model):
        if "__reduce_ex__" in vars(module):
            _unconvert(module)
        pytorchs = _counterpart(type(module))
        if pytorchs and (changes := _in_pytorchs_terms(module)) is not None:
            for name in module._added:
                vars(module).pop(name, None)
            vars(module).update(changes)
            module.__class__ = pytorchs
    return model


def _counterpart(kind: type) -> type[torch.nn.Module] | None:
    """PyTorch's class that one of `flashpool.nn` extends. A user's subclass has none."""
    is_ours = kind.__module__ == "flashpool.nn"
    return next((base for base in kind.__bases__ if is_ours and base in FORWARDS), None)


def _unconvert(module: torch.nn.Module) -> None:
    attributes = vars(module)
    for name in attributes.keys() - _without_conversion(attributes):
        del attributes[name]
    # A library that wraps `forward` keeps the one that it found under another name.
    for name, value in attributes.items():
        if _is_forward(value):
            attributes[name] = MethodType(type(module).forward, module)


def _modules(function: str, model: object) -> list[Any]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, not {type(model).__name__}")
    return list(model.modules())


def _in_pytorchs_terms(module: Any) -> dict[str, Any] | None:
    """The attributes to change for PyTorch's class to pool in the same way, or None if it cannot."""
    if "divisor_override" in module._added and module.divisor_override is not None:
        return None
    rank = FUNCTIONS[module._function.__name__].rank
    if not hasattr(module, "dilation"):
        keeps_length = rank == 1 and isinstance(module.output_size, Sequence) and None in module.output_size
        return None if keeps_length else {}
    padding = getattr(module, "padding", 0)
    window = read_window(rank, module.kernel_size, module.stride, padding, module.dilation, False)
    if not padding_is_native(window) or ("dilation" in module._added and is_dilated(window)):
        return None
    if isinstance(module, torch.nn.LPPool1d):
        return {"kernel_size": window.kernel[0]}
    respelt = isinstance(padding, str) or any(len(row) == 2 for row in rows(padding))
    return {"padding": tuple(window.before)} if respelt else {}
