"""Swaps a model's pooling modules for flashpool's, and back.

Only a module's class changes. Its identity, hooks, buffers and mode stay, and so does every reference to it.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from flashpool import nn
from flashpool._backends.aten.geometry import is_dilated, padding_is_native, read_window, rows
from flashpool._core.families import FUNCTIONS

Model = TypeVar("Model", bound=torch.nn.Module)

_OURS = {getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__ if hasattr(torch.nn, name)}
_PYTORCHS = {ours: pytorchs for pytorchs, ours in _OURS.items()}


def convert(model: Model) -> Model:
    """Swaps PyTorch's pooling modules in `model` for those of `flashpool.nn`, in place, and returns it.

    Only a module's class changes: its hooks, attributes and place in the state dict stay. Subclasses of
    PyTorch's modules are left alone, and so are functional calls, which `enable` reaches.

    Convert last, or use `enable`, which changes no class. Tools that look a layer up by its exact class do
    not find ours: Captum's LRP raises an error, its DeepLift silently gives other attributions, and
    torchvision's feature extractor renames the nodes and goes back to PyTorch's kernels. `revert` undoes it.

    Example:
        >>> model = flashpool.convert(torch.nn.Sequential(torch.nn.MaxPool2d(2)))
        >>> type(model[0])
        <class 'flashpool.nn.MaxPool2d'>
    """
    for module in _modules("convert", model):
        if is_convertible(module):
            module.__class__ = _OURS[type(module)]
    return model


def is_convertible(module: torch.nn.Module) -> bool:
    return type(module) in _OURS


def revert(model: Model) -> Model:
    """Swaps the modules of `flashpool.nn` in `model` for PyTorch's, in place, and returns it.

    A module stays if PyTorch's cannot express it, as with min pooling or uneven padding.

    Example:
        >>> type(flashpool.revert(flashpool.nn.MaxPool2d(2))) is torch.nn.MaxPool2d
        True
    """
    for module in _modules("revert", model):
        if type(module) in _PYTORCHS and (changes := _in_pytorchs_terms(module)) is not None:
            for name in module._added:
                vars(module).pop(name, None)
            vars(module).update(changes)
            module.__class__ = _PYTORCHS[type(module)]
    return model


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
    if isinstance(module, nn.LPPool1d):
        return {"kernel_size": window.kernel[0]}
    respelt = isinstance(padding, str) or any(len(row) == 2 for row in rows(padding))
    return {"padding": tuple(window.before)} if respelt else {}
