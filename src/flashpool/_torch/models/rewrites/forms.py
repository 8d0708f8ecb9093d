"""The form of a fake tensor: its dtype, device, shape and strides. Sizes may be symbols."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashpool._torch.models.rewrites import private
from flashpool._torch.private import is_plain_fake, tensors_in

SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool


def holds(condition: Any) -> bool:
    """On symbols this adds a guard, so the graph is compiled again if the answer changes."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return bool(guard_or_false(condition))


def are_equal(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(holds(a == b) for a, b in zip(left, right, strict=True))


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements lie in storages that can be told apart, as a sparse tensor's do not."""
    if private.is_wrapper(type(tensor)):
        return not tensor.is_nested and all(map(is_dense, private.inner_tensors(tensor).values()))
    is_usual = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized
    return is_usual and private.has_storage(tensor)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is dense, has elements, and is of no subclass, whose operators may differ."""
    return is_plain_fake(tensor) and is_dense(tensor) and not any(holds(size == 0) for size in tensor.shape)


def storages(nest: Any) -> list[torch.UntypedStorage]:
    """Those of all the dense tensors in a nest of containers."""
    found = []
    for tensor in [nest] if isinstance(nest, Tensor) else tensors_in(nest):
        if private.is_wrapper(type(tensor)):
            found += storages(private.inner_tensors(tensor))
        elif is_dense(tensor):
            found.append(tensor.untyped_storage())
    return found


def have_same_shape(left: Tensor, right: Tensor) -> bool:
    """And the same dtype and device."""
    return left.dtype is right.dtype and left.device == right.device and are_equal(left.shape, right.shape)


def have_same_strides(left: Tensor, right: Tensor) -> bool:
    """No step is taken along an axis of size 1, but its stride can decide the layout of a later result."""
    strides = zip(left.shape, left.stride(), right.stride(), strict=True)
    if not all(holds(ours == theirs) or holds(size == 1) for size, ours, theirs in strides):
        return False
    is_exact = are_equal(left.stride(), right.stride())
    return is_exact or private.memory_format_of(left) == private.memory_format_of(right)


def have_same_form(left: Any, right: Any) -> bool:
    """For any results of two nodes. Numbers must be equal."""
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return have_same_shape(left, right) and have_same_strides(left, right)
    if isinstance(left, (tuple, list)) and isinstance(right, (tuple, list)):
        return len(left) == len(right) and all(map(have_same_form, left, right))
    return not (tensors_in(left) or tensors_in(right)) and holds(left == right)


def blank(like: Tensor, requires_grad: bool) -> Tensor:
    """A tensor of the same form, in memory of its own."""
    if not is_dense(like):
        return like
    with private.outside_transforms():
        if private.is_wrapper(type(like)):
            new = private.map_inner_tensors(lambda inner: blank(inner, False), like)
        else:
            new = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        return private.with_history(new) if requires_grad else new
