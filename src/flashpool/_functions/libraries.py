"""Finds the library of a function's input."""

import importlib

from flashpool._arrays.chunked import is_lazy
from flashpool._arrays.library import ARRAYS, is_array_like
from flashpool._core.arguments import describe
from flashpool._engine.library import LIBRARIES, Library


def library_of(function: str, input: object) -> Library | None:
    """None for an object that stands in for a tensor, such as a proxy of torch.fx's."""
    for library in (*LIBRARIES, ARRAYS):
        if isinstance(input, library.array_type):
            return library
    if is_lazy(input):
        from flashpool._arrays.chunked.library import CHUNKED

        return CHUNKED
    if hasattr(type(input), "__torch_function__"):
        importlib.import_module("flashpool._torch")  # If PyTorch's side could not load, this says why.
        return None
    if is_array_like(input):
        return ARRAYS
    raise TypeError(f"{function}: input is {describe(input)}, but it must be a tensor or an array")


def defer(function: object, input: object, *arguments: object, **keywords: object) -> object:
    """Leaves a call to such an object, which has no dtype or rank to choose PyTorch's operators by."""
    from torch.overrides import handle_torch_function

    return handle_torch_function(function, (input,), input, *arguments, **keywords)  # type: ignore[arg-type]
