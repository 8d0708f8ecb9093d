"""The functions that rewritten graphs call, besides the public ones. Inductor's tracer goes through them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from flashpool._core.messages.message import parse
from flashpool._core.reductions import Ties
from flashpool._torch import messages
from flashpool._torch.derivatives.batch_norm_pool import BatchNorm, fused_pool
from flashpool._torch.fronts.segments import pool_with_ties, sort_items
from flashpool._torch.models.rewrites.poolings import PoolCall, describe
from flashpool._torch.private import is_plain


def _spanning(input: Tensor, dimensions: Sequence[int]) -> PoolCall:
    """The max pooling whose windows span these dimensions, which come after a batch and channels."""
    kernel = [size if number in dimensions else 1 for number, size in enumerate(input.shape)][2:]
    return PoolCall(f"max_pool{len(kernel)}d", input, {"kernel_size": kernel})


def _as_reduced(pooled: Tensor, dimensions: Sequence[int], keep: bool) -> Tensor:
    """PyTorch's reductions answer in the default layout."""
    return (pooled if keep else pooled.squeeze(tuple(dimensions))).contiguous()


def _is_unusual_for_backward(tensor: Tensor, *others: Tensor | None) -> bool:
    """Whether gradients are wanted of something that is not finite. They are then left to PyTorch.

    Of several NaNs, `torch.max` gives the gradient to the first and a pool to the last. And a norm's backward
    multiplies the elements that did not win by 0, which an infinity turns into NaN.
    """
    is_wanted = any(each is not None and each.requires_grad for each in (tensor, *others))
    if not (is_wanted and torch.is_grad_enabled() and is_plain(tensor)):
        return False
    return not math.isfinite(tensor.detach().sum())


def maximum_along(input: Tensor, dimensions: Sequence[int], keep: bool) -> Tensor:
    """`torch.max(input, dimension)[0]`. The channels are pooled as one more axis of a single channel."""
    if 1 in dimensions:
        return maximum_along(input.unsqueeze(1), [each + 1 for each in dimensions], keep).squeeze(1)
    pool = _spanning(input, dimensions)
    pooled = pool.function(input, **pool.arguments)
    if _is_unusual_for_backward(pooled):
        return input.max(dimensions[0], keep).values
    # Autocast widens what 3-D pooling is given, but not what `torch.max` is.
    return _as_reduced(pooled.to(input.dtype), dimensions, keep)


def lose_to_margin(pooled: Tensor, margins: Sequence[Sequence[int]], strides: Sequence[int]) -> Tensor:
    """Stops the gradient of the windows that a margin of -inf would have won, by coming first in a tie."""
    is_lost = torch.zeros((), dtype=torch.bool, device=pooled.device)
    for size, (before, _), stride in zip(pooled.shape[-len(strides) :], margins, strides, strict=True):
        is_lost = is_lost[..., None] | (torch.arange(size, device=pooled.device) * stride < before)
    return torch.where((pooled == -math.inf) & is_lost, pooled.detach(), pooled)


def _apart(input: Tensor, norm: BatchNorm, rectified: bool) -> Tensor | None:
    """PyTorch's own norm and ReLU, where the fused ones would have other gradients.

    In training an element that is not finite spoils its whole channel, fused or not.
    """
    if norm.training or not _is_unusual_for_backward(input, norm.weight):
        return None
    large = functional.batch_norm(input, *norm)
    return large.relu() if rectified else large


def batch_norm_pool(
    input: Tensor, norm: Sequence[Any], rectified: bool, name: str, arguments: Mapping[str, Any]
) -> Any:
    """A batch norm, a ReLU if `rectified`, and the max pooling of that name."""
    if (large := _apart(input, BatchNorm(*norm), rectified)) is not None:
        return PoolCall(name, large, {}).function(large, **arguments).to(input.dtype)
    return fused_pool(input, BatchNorm(*norm), rectified, describe(name, input, arguments))


def batch_norm_maximum(
    input: Tensor,
    norm: Sequence[Any],
    rectified: bool,
    dimensions: Sequence[int],
    keep: bool,
    shares_ties: bool,
) -> Tensor:
    """Likewise, for a maximum along some dimensions after the channels."""
    if (large := _apart(input, BatchNorm(*norm), rectified)) is not None:
        # `amax` saves its result, which the fused operator leaves free to be overwritten.
        return large.amax([*dimensions], keep).clone() if shares_ties else large.max(dimensions[0], keep)[0]
    pooled = fused_pool(
        input, BatchNorm(*norm), rectified, describe(*_spanning(input, dimensions)), shares_ties
    )
    return _as_reduced(pooled, dimensions, keep)


def pointwise_convolution(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # This setting makes products less precise, but not convolutions. It may change after a graph is compiled.
    if torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee"):  # type: ignore[attr-defined]
        return getattr(torch, f"conv{input.dim() - 2}d")(input, weight, bias)  # type: ignore[no-any-return]
    weights, points = weight.flatten(1).expand(input.shape[0], -1, -1), input.flatten(2)
    product = weights.bmm(points) if bias is None else bias[:, None].baddbmm(weights, points)
    return product.view(*product.shape[:2], *input.shape[2:])


def _flat(vector: Tensor) -> Tensor:
    return vector if vector.dim() == 1 else vector.reshape(-1)


def _from_start(gather: Tensor, rows: int, wraps: bool) -> Tensor:
    return _flat(torch.where(gather < 0, gather + rows, gather) if wraps else gather)


def _along(axis: int, source: Tensor, index: Tensor | None, reduce: str, **options: Any) -> Any:
    """`segment_pool`, with the gradient that `scatter_reduce` into zeros gives to tied elements."""
    ties = Ties.SHARED_WITH_ZERO if reduce in ("max", "min") else Ties.FIRST
    return pool_with_ties(source, index, reduce, ties=ties, dim=axis, **options)


def scattered(
    source: Tensor,
    index: Tensor,
    reduce: str,
    size: int,
    gather: Tensor | None = None,
    weights: Tensor | None = None,
    wraps: bool = False,
    axis: int = 0,
) -> Any:
    """A scatter into zeros of `source[gather] * weights`. With `wraps`, `gather` may count from the end."""
    gather = None if gather is None else _from_start(gather, source.shape[axis], wraps)
    weights = None if weights is None else _flat(weights)
    return _along(axis, source, _flat(index), reduce, size=size, gather=gather, weights=weights)


def bounded_by_zero(pooled: Tensor, reduce: str) -> Tensor:
    """An extreme that counts a 0 too. Where the 0 wins, PyTorch multiplies the gradient by 0, even a NaN.

    `clamp` would drop that NaN, and its gradient at 0 depends on the version.
    """
    loses = pooled < 0 if reduce == "max" else pooled > 0
    bounded = pooled * ~loses
    with torch.no_grad():
        return bounded.masked_fill_(loses, 0)


def sorted_items(index: Tensor, gather: Tensor, wraps: bool, size: int, rows: int) -> tuple[Tensor, Tensor]:
    return sort_items(_flat(index), _from_start(gather, rows, wraps), size, rows)


def scattered_in_order(source: Tensor, items: tuple[Tensor, Tensor], reduce: str, axis: int) -> Any:
    """As `scattered`, for the result of `sorted_items`."""
    return _along(axis, source, None, reduce, offsets=items[0], gather=items[1])


def dropout_noise(like: Tensor, p: float) -> Tensor:
    """What a dropout on the CPU multiplies a contiguous tensor by, from the same random numbers."""
    return like.new_empty(like.shape).bernoulli_(1 - p).div_(1 - p)


def message(text: str, operands: Sequence[Tensor], indices: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    return messages.evaluate(parse(text), operands, indices, sizes)[0]
