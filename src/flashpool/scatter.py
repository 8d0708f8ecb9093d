"""torch_scatter's functions, with its signatures. Nothing has to be compiled for a version of PyTorch.

Replace `import torch_scatter` with `import flashpool.scatter as torch_scatter`. A broadcast index is never
expanded. Of equal extremes the first wins, a NaN is its segment's result, and a wrong index is an error.
"""

from torch import Tensor

from flashpool._torch.fronts import scatter as _front

__all__ = [
    "gather_coo",
    "gather_csr",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
]


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduces the elements of `src` that `index` sends to the same place along `dim`.

    The result has the dtype of `src`, so a mean of integers is rounded down. An empty segment gives 0, or 1
    for a product.

    Args:
        src: the elements.
        index: the segment of each, in any order. If it has one dimension, that is `dim`. Otherwise its
            dimensions are the first of `src`, and a size of 1 is broadcast.
        dim: the axis to reduce.
        out: a tensor to reduce into, which is then returned. What it holds takes part, but a mean does not
            count it.
        dim_size: the number of segments, unless `out` gives it. The default is the largest index plus one.
        reduce: `"sum"`, `"add"`, `"mul"`, `"mean"`, `"min"` or `"max"`.

    Example:
        >>> scatter.scatter(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 2]), reduce="max")
        tensor([3., 0., 5.])
    """
    name = _front.reduction("scatter", reduce, ["sum", "add", "mul", "mean", "min", "max"])
    return _front.by_index("scatter", src, index, dim, out, dim_size, name)[0]


def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The sum of each segment.

    `src`, `index`, `dim`, `out` and `dim_size` are as for `scatter`.

    Example:
        >>> scatter.scatter_sum(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 2]))
        tensor([4., 0., 5.])
    """
    return _front.by_index("scatter_sum", src, index, dim, out, dim_size, "sum")[0]


def scatter_add(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Another name for `scatter_sum`.

    `src`, `index`, `dim`, `out` and `dim_size` are as for `scatter`.

    Example:
        >>> scatter.scatter_add(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 2]))
        tensor([4., 0., 5.])
    """
    return _front.by_index("scatter_add", src, index, dim, out, dim_size, "sum")[0]


def scatter_mul(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The product of each segment.

    `src`, `index`, `dim`, `out` and `dim_size` are as for `scatter`.

    Example:
        >>> scatter.scatter_mul(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 2]))
        tensor([3., 1., 5.])
    """
    return _front.by_index("scatter_mul", src, index, dim, out, dim_size, "prod")[0]


def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The mean of each segment.

    `src`, `index`, `dim`, `out` and `dim_size` are as for `scatter`.

    Example:
        >>> scatter.scatter_mean(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 2]))
        tensor([2., 0., 5.])
    """
    return _front.by_index("scatter_mean", src, index, dim, out, dim_size, "mean")[0]


def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The minimum of each segment, and where along the axis it first occurs.

    `src`, `index`, `dim`, `out` and `dim_size` are as for `scatter`. For a segment without a winner, the
    place is the length of the axis.

    Example:
        >>> scatter.scatter_min(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 2]))
        (tensor([1., 0., 5.]), tensor([0, 3, 2]))
    """
    return _front.by_index("scatter_min", src, index, dim, out, dim_size, "min", True)


def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The maximum of each segment, and where along the axis it first occurs.

    `src`, `index`, `dim`, `out` and `dim_size` are as for `scatter`. For a segment without a winner, the
    place is the length of the axis.

    Example:
        >>> scatter.scatter_max(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 2]))
        (tensor([3., 0., 5.]), tensor([1, 3, 2]))
    """
    return _front.by_index("scatter_max", src, index, dim, out, dim_size, "max", True)


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """The standard deviation of each segment, or 0 if it has fewer than two elements.

    `src`, `index`, `dim` and `dim_size` are as for `scatter`, but `out` is overwritten. With `unbiased`, the
    variance is divided by one less than the count.

    Example:
        >>> scatter.scatter_std(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 2]), unbiased=False)
        tensor([1., 0., 0.])
    """
    return _front.deviation(src, index, dim, out, dim_size, unbiased)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """The logarithm of the sum of each segment's exponentials. An empty segment gives 0.

    `src`, `index`, `dim`, `out` and `dim_size` are as for `scatter`. No `eps` is needed, so it is ignored.

    Example:
        >>> scatter.scatter_logsumexp(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 2]))
        tensor([3.1269, 0.0000, 5.0000])
    """
    return _front.logsumexp(src, index, dim, out, dim_size)


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    """The softmax within each segment, in the shape of `src`. A segment that is all `-inf` gives zeros.

    `src`, `index`, `dim` and `dim_size` are as for `scatter`.

    Example:
        >>> scatter.scatter_softmax(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 2]))
        tensor([0.1192, 0.8808, 1.0000])
    """
    return _front.softmax(src, index, dim, dim_size)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of `scatter_softmax`.

    `src`, `index`, `dim` and `dim_size` are as for `scatter`. No `eps` is needed, so it is ignored.

    Example:
        >>> scatter.scatter_log_softmax(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 2]))
        tensor([-2.1269, -0.1269,  0.0000])
    """
    return _front.log_softmax(src, index, dim, dim_size)


def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """As `scatter`, along the last dimension of `index`.

    Args:
        src: the elements.
        index: the segment of each. Its dimensions are the first of `src`, and a size of 1 is broadcast. It is
            quickest if sorted, but need not be.
        out: a tensor to reduce into, which is then returned.
        dim_size: the number of segments, unless `out` gives it. The default is the largest index plus one.
        reduce: `"sum"`, `"add"`, `"mean"`, `"min"` or `"max"`.

    Example:
        >>> scatter.segment_coo(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 2]))
        tensor([4., 0., 5.])
    """
    name = _front.reduction("segment_coo", reduce, ["sum", "add", "mean", "min", "max"])
    return _front.by_last_axis("segment_coo", src, index, out, dim_size, name)[0]


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The sum of each segment.

    `src`, `index`, `out` and `dim_size` are as for `segment_coo`.

    Example:
        >>> scatter.segment_sum_coo(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 2]))
        tensor([4., 0., 5.])
    """
    return _front.by_last_axis("segment_sum_coo", src, index, out, dim_size, "sum")[0]


def segment_add_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Another name for `segment_sum_coo`.

    `src`, `index`, `out` and `dim_size` are as for `segment_coo`.

    Example:
        >>> scatter.segment_add_coo(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 2]))
        tensor([4., 0., 5.])
    """
    return _front.by_last_axis("segment_add_coo", src, index, out, dim_size, "sum")[0]


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The mean of each segment.

    `src`, `index`, `out` and `dim_size` are as for `segment_coo`.

    Example:
        >>> scatter.segment_mean_coo(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 2]))
        tensor([2., 0., 5.])
    """
    return _front.by_last_axis("segment_mean_coo", src, index, out, dim_size, "mean")[0]


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The minimum of each segment, and where along the axis it first occurs.

    `src`, `index`, `out` and `dim_size` are as for `segment_coo`. For a segment without a winner, the place
    is the length of the axis.

    Example:
        >>> scatter.segment_min_coo(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 2]))
        (tensor([1., 0., 5.]), tensor([0, 3, 2]))
    """
    return _front.by_last_axis("segment_min_coo", src, index, out, dim_size, "min", True)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The maximum of each segment, and where along the axis it first occurs.

    `src`, `index`, `out` and `dim_size` are as for `segment_coo`. For a segment without a winner, the place
    is the length of the axis.

    Example:
        >>> scatter.segment_max_coo(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 2]))
        (tensor([3., 0., 5.]), tensor([1, 3, 2]))
    """
    return _front.by_last_axis("segment_max_coo", src, index, out, dim_size, "max", True)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """For each entry of `index`, the part of `src` that it names along the last dimension of `index`.

    This is the transpose of `segment_sum_coo`. `out` is overwritten.

    Example:
        >>> scatter.gather_coo(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 2]))
        tensor([1., 1., 5.])
    """
    return _front.gather_by_index(src, index, out)


def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """Reduces `src` from each pointer up to the next, along the last dimension of `indptr`.

    Args:
        src: the elements. Those before the first pointer, and from the last on, are in no segment.
        indptr: pointers that never fall, one more than there are segments. Its other dimensions are the first
            of `src`, and a size of 1 is broadcast.
        out: a tensor to overwrite, which is then returned.
        reduce: `"sum"`, `"add"`, `"mean"`, `"min"` or `"max"`.

    Example:
        >>> scatter.segment_csr(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 2, 2, 3]))
        tensor([4., 0., 5.])
    """
    name = _front.reduction("segment_csr", reduce, ["sum", "add", "mean", "min", "max"])
    return _front.by_pointers("segment_csr", src, indptr, out, name)[0]


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The sum of each segment.

    `src`, `indptr` and `out` are as for `segment_csr`.

    Example:
        >>> scatter.segment_sum_csr(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 2, 2, 3]))
        tensor([4., 0., 5.])
    """
    return _front.by_pointers("segment_sum_csr", src, indptr, out, "sum")[0]


def segment_add_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Another name for `segment_sum_csr`.

    `src`, `indptr` and `out` are as for `segment_csr`.

    Example:
        >>> scatter.segment_add_csr(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 2, 2, 3]))
        tensor([4., 0., 5.])
    """
    return _front.by_pointers("segment_add_csr", src, indptr, out, "sum")[0]


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The mean of each segment.

    `src`, `indptr` and `out` are as for `segment_csr`.

    Example:
        >>> scatter.segment_mean_csr(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 2, 2, 3]))
        tensor([2., 0., 5.])
    """
    return _front.by_pointers("segment_mean_csr", src, indptr, out, "mean")[0]


def segment_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The minimum of each segment, and where along the axis it first occurs.

    `src`, `indptr` and `out` are as for `segment_csr`. For a segment without a winner, the place is the
    length of the axis.

    Example:
        >>> scatter.segment_min_csr(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 2, 2, 3]))
        (tensor([1., 0., 5.]), tensor([0, 3, 2]))
    """
    return _front.by_pointers("segment_min_csr", src, indptr, out, "min", True)


def segment_max_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The maximum of each segment, and where along the axis it first occurs.

    `src`, `indptr` and `out` are as for `segment_csr`. For a segment without a winner, the place is the
    length of the axis.

    Example:
        >>> scatter.segment_max_csr(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 2, 2, 3]))
        (tensor([3., 0., 5.]), tensor([1, 3, 2]))
    """
    return _front.by_pointers("segment_max_csr", src, indptr, out, "max", True)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeats each segment's part of `src` from its pointer in `indptr` up to the next.

    This is the transpose of `segment_sum_csr`. A place in no segment is 0, or keeps what `out` holds.

    Example:
        >>> scatter.gather_csr(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 2, 2, 3]))
        tensor([1., 1., 5.])
    """
    return _front.gather_by_pointers(src, indptr, out)
