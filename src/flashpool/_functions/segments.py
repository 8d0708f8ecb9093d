"""Pooling over rows that share a number: a node's neighbours, a point cloud's cells, a ragged batch."""

from typing import TYPE_CHECKING, Any, Literal, overload

from flashpool._core.arguments import describe
from flashpool._core.pickling import public
from flashpool._engine import segments
from flashpool._functions.annotations import Array, Interpolation, Statistic
from flashpool._functions.libraries import defer, library_of

if TYPE_CHECKING:
    from torch import Tensor


@overload
def segment_pool(
    input: Array, index: Array | None = None, reduce: Statistic = "mean", *, dim: int = 0,
    offsets: Array | None = None, size: int | None = None, gather: Array | None = None,
    weights: Array | None = None, q: float | None = None, interpolation: Interpolation | None = None,
    mask: Array | None = None, skip_nan: bool = False, min_count: int | None = None, empty: float = 0,
    correction: float = 0, return_indices: Literal[False] = False,
) -> Array: ...  # fmt: skip
@overload
def segment_pool(
    input: Array, index: Array | None = None, reduce: Statistic = "mean", *, dim: int = 0,
    offsets: Array | None = None, size: int | None = None, gather: Array | None = None,
    weights: Array | None = None, q: float | None = None, interpolation: Interpolation | None = None,
    mask: Array | None = None, skip_nan: bool = False, min_count: int | None = None, empty: float = 0,
    correction: float = 0, return_indices: Literal[True],
) -> tuple[Array, Array]: ...  # fmt: skip
@overload
def segment_pool(
    input: Array, index: Array | None = None, reduce: Statistic = "mean", *, dim: int = 0,
    offsets: Array | None = None, size: int | None = None, gather: Array | None = None,
    weights: Array | None = None, q: float | None = None, interpolation: Interpolation | None = None,
    mask: Array | None = None, skip_nan: bool = False, min_count: int | None = None, empty: float = 0,
    correction: float = 0, return_indices: bool,
) -> Array | tuple[Array, Array]: ...  # fmt: skip
@public
def segment_pool(
    input: Array,
    index: Array | None = None,
    reduce: Statistic = "mean",
    *,
    dim: int = 0,
    offsets: Array | None = None,
    size: int | None = None,
    gather: Array | None = None,
    weights: Array | None = None,
    return_indices: bool = False,
    q: float | None = None,
    interpolation: Interpolation | None = None,
    mask: Array | None = None,
    skip_nan: bool = False,
    min_count: int | None = None,
    empty: float = 0,
    correction: float = 0,
) -> Array | tuple[Array, Array]:
    """Reduces the items of each segment. Item `i` is the row `input[gather[i]]` times `weights[i]`.

    Args:
        input: a tensor, a NumPy array or a dask array, with any strides. The masked elements of a masked
            array do not count.
        index: the segment of each item, in any order. Like `offsets` and `gather`, it has any integer dtype.
        reduce: `"sum"`, `"mean"`, `"max"`, `"min"`, `"var"`, `"std"`, `"prod"`, `"logsumexp"`, `"median"`,
            `"quantile"` or `"mode"`, which is the smallest of the most frequent elements.
        dim: the axis that counts the rows. A row has all the other axes.
        offsets: in place of `index`, for items that are in order: where each segment starts, and last the
            number of items.
        size: the number of segments. The default is the largest index that counts plus one, or one fewer than
            `offsets`.
        gather: the row of each item. Without it, the items are the rows themselves.
        weights: factors for the items of a sum or a mean, in the input's dtype. Their shape is the number of
            items, and then any leading part of a row's: `(items,)`, `(items, heads)`, or all of it. A mean
            still divides by the number of items.
        return_indices: whether to return the item that each result came from too, if the reduction selects
            one. Of equal items it is the first, and a NaN wins.
        q: the quantile, from 0 to 1.
        interpolation: what a quantile or a median is if it lies between two elements: `"linear"`, `"lower"`,
            `"higher"`, `"nearest"` or `"midpoint"`. The default is `"linear"`, and `"lower"` for a median.
        mask: a bool for each item, which is True if it counts. Nothing else of an item that does not count is
            looked at, so its index may be -1.
        skip_nan: whether to leave out each element that is NaN. Otherwise a NaN is its segment's result.
        min_count: a segment in which fewer elements count gives `empty`, whatever the reduction.
        empty: the result of a segment in which nothing counts. Without `min_count` a sum gives 0, a product 1
            and logsumexp -inf.
        correction: what a variance takes off its count: 0 for a population, 1 for a sample.

    Returns:
        A tensor or an array, as the input is, whose axis `dim` has `size` rows. With `return_indices`, also
        one of int64 with that shape, which for an empty segment is the number of items. A sum of integers is
        int64, or uint64 for that dtype. Their mean or variance has the default float type, or float64 for an
        array. A dask array gives a lazy one, of unknown length if the index is lazy and there is no `size`.

    Notes:
        - Each reduction follows the rules of `pool`. Of equal items the first gets the whole gradient.
        - An index out of range, a negative one included, or offsets that fall or do not span the items,
          raise an `IndexError` that names the entry.
        - Any strides are read in place, except that a gather from rows whose columns lie apart, and a rank
          along the innermost axis, copy the input first.
        - `weights` get a gradient. Under autocast they may be another float than the input, and for arrays
          they promote as in NumPy.
        - On the CPU, results and gradients are the same to the bit for every number of threads, and new
          numbers of rows, items or segments compile nothing.
        - Under `torch.compile`, pass `size`, or the result's shape depends on the data.
        - For backward it keeps the indices and weights, and an int32 for each result that picks an item. It
          keeps the input only for a variance, a product, logsumexp, `skip_nan` or the weights' gradient.

    Example:
        >>> nodes = torch.tensor([[1.0], [2.0], [6.0]])
        >>> source, target = torch.tensor([[1, 2, 0], [0, 0, 1]])
        >>> flashpool.segment_pool(nodes, target, "mean", gather=source, size=3)
        tensor([[4.],
                [1.],
                [0.]])
    """
    if isinstance(index, str):
        raise TypeError(
            f"segment_pool: index is {index!r}, but the index comes before the reduction, as in "
            f"segment_pool(input, index, {index!r}). With offsets, pass reduce={index!r}"
        )
    if (library := library_of("segment_pool", input)) is None:
        return defer(  # type: ignore[return-value]
            segment_pool, input, index, reduce, dim=dim, offsets=offsets, size=size, gather=gather,
            weights=weights, return_indices=return_indices, q=q, interpolation=interpolation, mask=mask,
            skip_nan=skip_nan, min_count=min_count, empty=empty, correction=correction,
        )  # fmt: skip
    arguments: tuple[Any, ...] = dim, return_indices, "first"
    arguments += reduce, skip_nan, empty, correction, library.default_float(), q, interpolation, min_count
    return segments.segment_pool(library, (input, weights, index, offsets, gather, mask), size, arguments)  # type: ignore[no-any-return]


@public
def segment_softmax(
    input: "Tensor",
    index: "Tensor | None" = None,
    *,
    dim: int = 0,
    offsets: "Tensor | None" = None,
    size: int | None = None,
) -> "Tensor":
    """Each item's share of its segment: its exponential, over the sum of those of the segment's items.

    Args:
        input: a tensor of floats. Each element of a row has a softmax of its own, as heads of attention do.
        index: the segment of each row, in any order.
        dim: the axis that counts the rows.
        offsets: in place of `index`, for rows that are in order: where each segment starts, and last the
            number of rows.
        size: the number of segments. It changes no result, but saves looking for the largest index.

    Returns:
        A tensor of the input's shape and dtype. A segment that is all `-inf` gives zeros.

    Example:
        >>> scores = torch.tensor([3.0, 0.0, 3.0, -torch.inf])
        >>> flashpool.segment_softmax(scores, torch.tensor([0, 1, 0, 2]))
        tensor([0.5000, 1.0000, 0.5000, 0.0000])
    """
    if not hasattr(type(input), "__torch_function__"):
        raise TypeError(f"segment_softmax: input is {describe(input)}, but it must be a tensor")
    if (library := library_of("segment_softmax", input)) is None:
        return defer(segment_softmax, input, index, dim=dim, offsets=offsets, size=size)  # type: ignore[return-value]
    return segments.segment_softmax(library, "segment_softmax", (input, index, offsets), size, dim)  # type: ignore[no-any-return]
