"""The functions that rewritten graphs call, besides the public ones. Inductor's tracer goes through them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashpool._core.families import FUNCTIONS
from flashpool._core.segments import Ties
from flashpool._runtime import calls
from flashpool._runtime.normalized import BatchNorm, normalized_pool
from flashpool._runtime.segments.calls import pool_segments, sort_items


def _spanning(input: Tensor, dimensions: Sequence[int]) -> tuple[str, tuple[Any, ...]]:
    """The max pooling whose windows span these dimensions, which come after a batch and channels."""
    kernel = [size if number in dimensions else 1 for number, size in enumerate(input.shape)][2:]
    return f"max_pool{len(kernel)}d", (kernel, None, 0, 1, False, False)


def _as_reduced(pooled: Tensor, dimensions: Sequence[int], keep: bool) -> Tensor:
    """PyTorch's reductions answer in the default layout."""
    return (pooled if keep else pooled.squeeze(tuple(dimensions))).contiguous()


def maximum_along(input: Tensor, dimensions: Sequence[int], keep: bool) -> Tensor:
    """`torch.max(input, dimension)[0]`. The channels are pooled as one more axis of a single channel."""
    if 1 in dimensions:
        return maximum_along(input.unsqueeze(1), [each + 1 for each in dimensions], keep).squeeze(1)
    name, arguments = _spanning(input, dimensions)
    # Autocast widens what 3-D pooling is given, but not what `torch.max` is.
    return _as_reduced(calls.call(name, input, arguments).to(input.dtype), dimensions, keep)


def lose_to_margin(pooled: Tensor, counts: Sequence[int]) -> Tensor:
    """Stops the gradient of the windows that a margin of -inf would have won, by coming first in a tie.

    `counts` says for each of the last axes how many windows start in the margin.
    """
    starts_in_margin = pooled.new_zeros(pooled.shape[-len(counts) :], dtype=torch.bool)
    for axis, count in enumerate(counts):
        starts_in_margin[(*[slice(None)] * axis, slice(count))] = True
    return torch.where((pooled == -math.inf) & starts_in_margin, pooled.detach(), pooled)


def batch_norm_pool(
    input: Tensor,
    norm: Sequence[Any],
    rectified: bool,
    name: str,
    arguments: Sequence[Any],
    shares_ties: bool = False,
) -> Any:
    """A batch norm, a ReLU if `rectified`, and the max pooling of that name."""
    function = FUNCTIONS[name]
    pooling = function.read(input, function.name_arguments(arguments)).pooling
    return normalized_pool(input, BatchNorm(*norm), rectified, pooling, shares_ties)


def batch_norm_maximum(
    input: Tensor,
    norm: Sequence[Any],
    rectified: bool,
    dimensions: Sequence[int],
    keep: bool,
    shares_ties: bool,
) -> Tensor:
    """Likewise, for a maximum along some dimensions after the channels."""
    pooled = batch_norm_pool(input, norm, rectified, *_spanning(input, dimensions), shares_ties)
    return _as_reduced(pooled, dimensions, keep)


def pointwise_convolution(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # This setting makes products less precise, but not convolutions. It may change after a graph is compiled.
    if torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee"):  # type: ignore[attr-defined]
        return getattr(torch, f"conv{input.dim() - 2}d")(input, weight, bias)  # type: ignore[no-any-return]
    weights, points = weight.flatten(1).expand(input.shape[0], -1, -1), input.flatten(2)
    product = weights.bmm(points) if bias is None else bias[:, None].baddbmm(weights, points)
    return product.view(*product.shape[:2], *input.shape[2:])


def _ties(reduce: str) -> Ties:
    return Ties.SHARED_WITH_ZERO if reduce in ("max", "min") else Ties.FIRST


def _from_start(gather: Tensor, source: Tensor) -> Tensor:
    return torch.where(gather < 0, gather + source.shape[0], gather)


def scattered(
    source: Tensor,
    index: Tensor,
    reduce: str,
    size: int,
    gather: Tensor | None = None,
    weights: Tensor | None = None,
    wraps: bool = False,
) -> Any:
    """`segment_pool`, with the gradient that `scatter_reduce` into zeros gives to tied elements."""
    gather = _from_start(gather, source) if gather is not None and wraps else gather
    weights = None if weights is None else weights.reshape(-1)
    return pool_segments(
        source, index.reshape(-1), reduce, size=size, gather=gather, weights=weights, ties=_ties(reduce)
    )


def bounded_by_zero(pooled: Tensor, reduce: str) -> Tensor:
    """An extreme that counts a 0 too. `clamp` will not do, as its gradient at 0 depends on the version."""
    return torch.where(pooled < 0 if reduce == "max" else pooled > 0, 0, pooled)


def sorted_items(
    source: Tensor, index: Tensor, size: int, gather: Tensor, wraps: bool
) -> tuple[Tensor, Tensor]:
    return sort_items(
        index.reshape(-1), _from_start(gather, source) if wraps else gather, size, source.shape[0]
    )


def scattered_in_order(source: Tensor, items: tuple[Tensor, Tensor], reduce: str) -> Any:
    """As `scattered`, for the result of `sorted_items`."""
    return pool_segments(source, None, reduce, offsets=items[0], gather=items[1], ties=_ties(reduce))


def form_of_rows(source: Tensor, gather: Tensor | None) -> Tensor:
    """A tensor without memory, to answer for the shape and dtype of `source[gather]`."""
    return source.new_empty(()).expand((source if gather is None else gather).shape[0], *source.shape[1:])
