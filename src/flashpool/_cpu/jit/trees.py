"""Nested tuples and dataclasses of values: a kernel's arguments, and the state that its loops carry."""

from collections.abc import Callable
from typing import Any

from flashpool._cpu.jit.values import Width


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of the same form, holding `function` of the matching leaves. A `Width` is a leaf."""
    if isinstance(tree, tuple) and type(tree) is not Width:
        items = [map_leaves(function, *branches) for branches in zip(tree, *others, strict=True)]
        return tuple.__new__(type(tree), items)
    if hasattr(tree, "__dataclass_fields__"):
        return type(tree)(*map_leaves(function, *(tuple(vars(each).values()) for each in (tree, *others))))
    return function(tree, *others)
