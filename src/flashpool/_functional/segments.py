"""Pooling over rows that share a number: a node's neighbours, a point cloud's cells, a ragged batch."""

from typing import Literal, overload

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from flashpool._functional.annotations import Pair, SegmentStatistic
from flashpool._runtime.segments.calls import pool_segments


@overload
def segment_pool(
    input: Tensor, index: Tensor | None = None, reduce: SegmentStatistic = "mean", *,
    offsets: Tensor | None = None, size: int | None = None, gather: Tensor | None = None,
    weights: Tensor | None = None, correction: float = 0, return_indices: Literal[False] = False,
) -> Tensor: ...  # fmt: skip
@overload
def segment_pool(
    input: Tensor, index: Tensor | None = None, reduce: SegmentStatistic = "mean", *,
    offsets: Tensor | None = None, size: int | None = None, gather: Tensor | None = None,
    weights: Tensor | None = None, correction: float = 0, return_indices: Literal[True],
) -> Pair: ...  # fmt: skip
@overload
def segment_pool(
    input: Tensor, index: Tensor | None = None, reduce: SegmentStatistic = "mean", *,
    offsets: Tensor | None = None, size: int | None = None, gather: Tensor | None = None,
    weights: Tensor | None = None, correction: float = 0, return_indices: bool,
) -> Tensor | Pair: ...  # fmt: skip
def segment_pool(
    input: Tensor,
    index: Tensor | None = None,
    reduce: SegmentStatistic = "mean",
    *,
    offsets: Tensor | None = None,
    size: int | None = None,
    gather: Tensor | None = None,
    weights: Tensor | None = None,
    correction: float = 0,
    return_indices: bool = False,
) -> Tensor | Pair:
    """Reduces the items of each segment. Item `i` is the row `input[gather[i]]` times `weights[i]`.

    Args:
        input: a tensor of shape `(rows, ...)`.
        index: the segment of each item, in any order. Like `offsets` and `gather`, it is int32 or int64.
        reduce: `"sum"`, `"mean"`, `"max"`, `"min"`, `"var"` or `"std"`.
        offsets: in place of `index`, for items that are in order: where each segment starts, and last the
            number of items.
        size: the number of segments. The default is the largest index plus one, or one fewer than `offsets`.
        gather: the row of each item. Without it, the items are the rows themselves.
        weights: a factor for each item of a sum or a mean, in the input's dtype. A mean still divides by the
            number of items.
        correction: what a variance takes off its count: 0 for a population, 1 for a sample.
        return_indices: whether to return the item that won each maximum or minimum too. A tie goes to the
            first item, and a NaN wins.

    Returns:
        A tensor of shape `(size, ...)`, which is 0 for an empty segment. With `return_indices`, also an int64
        tensor of that shape, which for an empty segment is the number of items. A sum of integers is int64,
        and their mean or variance has the default float type.

    Example:
        >>> nodes = torch.tensor([[1.0], [2.0], [6.0]])
        >>> source, target = torch.tensor([[1, 2, 0], [0, 0, 1]])
        >>> flashpool.segment_pool(nodes, target, "mean", gather=source, size=3)
        tensor([[4.],
                [1.],
                [0.]])
    """
    if not isinstance(input, Tensor) and has_torch_function_unary(input):
        # Such as torch.fx's proxies, which have no dtype or rank to choose PyTorch's operators by.
        return handle_torch_function(
            segment_pool, (input,), input, index, reduce, offsets=offsets, size=size, gather=gather,
            weights=weights, correction=correction, return_indices=return_indices,
        )  # fmt: skip
    return pool_segments(  # type: ignore[no-any-return]
        input, index, reduce, offsets=offsets, size=size, gather=gather,
        weights=weights, correction=correction, return_indices=return_indices,
    )  # fmt: skip
