"""Pooling over rows that share a number: a node's neighbours, a point cloud's cells, a ragged batch."""

from typing import Literal, overload

from flashpool._core.pickling import public
from flashpool._engine import segments
from flashpool._functions.annotations import Array, SegmentStatistic
from flashpool._functions.libraries import defer, library_of


@overload
def segment_pool(
    input: Array, index: Array | None = None, reduce: SegmentStatistic = "mean", *,
    offsets: Array | None = None, size: int | None = None, gather: Array | None = None,
    weights: Array | None = None, skip_nan: bool = False, empty: float = 0, correction: float = 0,
    return_indices: Literal[False] = False,
) -> Array: ...  # fmt: skip
@overload
def segment_pool(
    input: Array, index: Array | None = None, reduce: SegmentStatistic = "mean", *,
    offsets: Array | None = None, size: int | None = None, gather: Array | None = None,
    weights: Array | None = None, skip_nan: bool = False, empty: float = 0, correction: float = 0,
    return_indices: Literal[True],
) -> tuple[Array, Array]: ...  # fmt: skip
@overload
def segment_pool(
    input: Array, index: Array | None = None, reduce: SegmentStatistic = "mean", *,
    offsets: Array | None = None, size: int | None = None, gather: Array | None = None,
    weights: Array | None = None, skip_nan: bool = False, empty: float = 0, correction: float = 0,
    return_indices: bool,
) -> Array | tuple[Array, Array]: ...  # fmt: skip
@public
def segment_pool(
    input: Array,
    index: Array | None = None,
    reduce: SegmentStatistic = "mean",
    *,
    offsets: Array | None = None,
    size: int | None = None,
    gather: Array | None = None,
    weights: Array | None = None,
    skip_nan: bool = False,
    empty: float = 0,
    correction: float = 0,
    return_indices: bool = False,
) -> Array | tuple[Array, Array]:
    """Reduces the items of each segment. Item `i` is the row `input[gather[i]]` times `weights[i]`.

    Args:
        input: a tensor or a NumPy array, of shape `(rows, ...)`.
        index: the segment of each item, in any order. Like `offsets` and `gather`, it is int32 or int64.
        reduce: `"sum"`, `"mean"`, `"max"`, `"min"`, `"var"`, `"std"`, `"prod"` or `"logsumexp"`.
        offsets: in place of `index`, for items that are in order: where each segment starts, and last the
            number of items.
        size: the number of segments. The default is the largest index plus one, or one fewer than `offsets`.
        gather: the row of each item. Without it, the items are the rows themselves.
        weights: a factor for each item of a sum or a mean, in the input's dtype. A mean still divides by the
            number of items.
        skip_nan: whether to leave out each element that is NaN. Otherwise a NaN is its segment's result.
        empty: the result of a segment in which nothing counts. A sum gives 0, a product 1 and
            logsumexp -inf.
        correction: what a variance takes off its count: 0 for a population, 1 for a sample.
        return_indices: whether to return the item that won each maximum or minimum too. A tie goes to the
            first item, and a NaN wins.

    Returns:
        A tensor or an array, as the input is, of shape `(size, ...)`. With `return_indices`, also one of
        int64 with that shape, which for an empty segment is the number of items. A sum of integers is int64,
        and their mean or variance has the default float type, which for an array is float64.

    Example:
        >>> nodes = torch.tensor([[1.0], [2.0], [6.0]])
        >>> source, target = torch.tensor([[1, 2, 0], [0, 0, 1]])
        >>> flashpool.segment_pool(nodes, target, "mean", gather=source, size=3)
        tensor([[4.],
                [1.],
                [0.]])
    """
    if (library := library_of("segment_pool", input)) is None:
        return defer(  # type: ignore[return-value]
            segment_pool, input, index, reduce, offsets=offsets, size=size, gather=gather, weights=weights,
            skip_nan=skip_nan, empty=empty, correction=correction, return_indices=return_indices,
        )  # fmt: skip
    arguments = return_indices, "first", reduce, skip_nan, empty, correction
    return segments.segment_pool(library, (input, weights, index, offsets, gather), size, arguments)  # type: ignore[no-any-return]
