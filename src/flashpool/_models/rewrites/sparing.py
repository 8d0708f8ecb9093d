"""The poolings that Inductor does as well as flashpool, since it fuses them with their neighbours."""

import math
from collections.abc import Callable

import torch
from torch.fx import Graph, Node

from flashpool._core.geometry import Kind
from flashpool._core.pooling import Pooling
from flashpool._core.reductions import Reduction
from flashpool._models.rewrites.nodes import example, name_of
from flashpool._models.rewrites.spellings import pool_at

FUSED_TAPS = 9
"""Up to this many taps, and with channels last, Inductor's loop matches a kernel that it cannot fuse."""


def is_small_window(pooling: Pooling) -> bool:
    """A maximum or a mean in 2-D, of a few taps, that PyTorch could express."""
    numbers = [*pooling.kernel, *pooling.stride, *pooling.padding, *pooling.dilation]
    if pooling.kind is not Kind.SLIDING or not pooling.as_pytorch or any(type(n) is not int for n in numbers):
        return False
    before, after = pooling.padding[::2], pooling.padding[1::2]
    return (
        pooling.reduction in (Reduction.MAX, Reduction.MEAN)
        and len(pooling.kernel) == 2
        and math.prod(pooling.kernel) <= FUSED_TAPS
        and set(pooling.dilation) == {1}
        and before == after
        and all(2 * amount <= taps for amount, taps in zip(before, pooling.kernel, strict=True))
    )


def is_global_mean(pooling: Pooling) -> bool:
    is_adaptive_mean = pooling.kind is Kind.ADAPTIVE and pooling.reduction is Reduction.MEAN
    return is_adaptive_mean and pooling.as_pytorch and all(type(n) is int and n == 1 for n in pooling.outputs)


def left_to_inductor(graph: Graph) -> Callable[[Node], bool]:
    """Tells of a node of this graph whether no rule is to touch it."""
    # Inductor moves such a graph to channels-last.
    has_convolutions = any(name_of(node) == "conv2d" for node in graph.nodes)

    def is_left(node: Node) -> bool:
        if (pool := pool_at(node)) is None or (pooling := pool.pooling()) is None:
            return False
        input = example(pool.input)
        has_channels_last = has_convolutions or input.is_contiguous(memory_format=torch.channels_last)
        # Inductor's backward of a maximum is several times as slow as ours.
        trains_maximum = pooling.reduction.selects and input.requires_grad
        return is_global_mean(pooling) or (
            has_channels_last and is_small_window(pooling) and not trains_maximum
        )

    return is_left
