"""Nested tuples and dataclasses of values: a kernel's arguments, and the state that its loops carry."""

import functools
from collections.abc import Callable
from typing import Any

from flashpool._jit.values import Width


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of the same form, holding `function` of the matching leaves. A `Width` is a leaf."""
    if isinstance(tree, tuple) and type(tree) is not Width:
        items = [map_leaves(function, *branches) for branches in zip(tree, *others, strict=True)]
        return tuple.__new__(type(tree), items)
    if hasattr(tree, "__dataclass_fields__"):
        return type(tree)(*map_leaves(function, *(tuple(vars(each).values()) for each in (tree, *others))))
    return function(tree, *others)


def flatten(tree: Any) -> list[Any]:
    """The leaves in the order of `map_leaves`, with each branch's between its type and an `Ellipsis`."""
    items: list[Any] = []
    _flatten((tree,), items)
    return items


def _flatten(branches: Any, items: list[Any]) -> None:
    for branch in branches:
        kind: type = type(branch)
        if kind is int or not _branches(kind):
            items.append(branch)
        else:
            items.append(kind)
            _flatten(branch if isinstance(branch, tuple) else vars(branch).values(), items)
            items.append(...)


@functools.cache
def _branches(kind: type) -> bool:
    return (issubclass(kind, tuple) and kind is not Width) or hasattr(kind, "__dataclass_fields__")
