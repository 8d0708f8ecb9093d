"""Nested tuples and dataclasses of values: a kernel's arguments, and the state that its loops carry."""

import dataclasses
from collections.abc import Callable
from typing import Any

from flashpool._cpu.jit.values import Width


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of the same form, holding `function` of the matching leaves. A `Width` is a leaf."""
    if isinstance(tree, tuple) and not isinstance(tree, Width):
        items = [map_leaves(function, *branches) for branches in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = (tuple(vars(each).values()) for each in (tree, *others))
        return type(tree)(*map_leaves(function, *fields))
    return function(tree, *others)
