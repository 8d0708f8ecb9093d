"""torch_scatter's conventions over segments: broadcast indices, `out`, and pointers that leave rows out.

Its functions can be scripted, so this is written in the part of Python that TorchScript compiles. A function
that returns two tensors gives the winners as the second if they are asked for, and else the values again.
"""

import math

import torch
from torch import Tensor

from flashpool._torch.decompositions.scripted_scatter import aligned, resized
from flashpool._torch.fronts import scatter_steps as steps


def reduction(function: str, reduce: str, names: list[str]) -> str:
    """Our name for one of torch_scatter's."""
    name = reduce.lower() if isinstance(reduce, str) else ""
    if name not in names:
        raise ValueError(f"{function}: reduce is '{reduce}', but it must be one of " + ", ".join(names))
    return "sum" if name == "add" else "prod" if name == "mul" else name


def _last_axis(function: str, src: Tensor, name: str, index: Tensor, out: Tensor | None) -> int:
    steps.check_tensors(function, src, name, index, out)
    return index.dim() - 1


def _check_out(function: str, out: Tensor, shape: list[int]) -> None:
    if list(out.shape) != shape:
        raise RuntimeError(f"{function}: out has shape {list(out.shape)}, but the result has {shape}")


def _read(
    function: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None
) -> tuple[Tensor, int, int | None]:
    """The index, the axis and the number of segments."""
    steps.check_tensors(function, src, "index", index, out)
    dim = steps.axis(function, src, dim)
    if out is not None:
        _check_out(function, out, resized(src, dim, out.size(dim)))
        size = out.size(dim)
    return steps.fitted(function, src, index, dim), dim, size


def _counts(function: str, total: Tensor, index: Tensor, dim: int, is_csr: bool) -> Tensor:
    """The items of each segment, in a shape that broadcasts against their total."""
    if is_csr:
        return aligned(total, index.diff(), dim)
    ones = torch.ones(1, dtype=torch.int32, device=index.device).expand_as(index)
    counts = steps.pool(function, ones, index, 0 if index.dim() == 1 else dim, total.size(dim), "sum")
    return aligned(total, counts, dim)


def _mean(
    function: str, src: Tensor, index: Tensor, dim: int, start: Tensor | None, size: int | None, is_csr: bool
) -> Tensor:
    """`start` is added to the sum. A mean of integers is rounded down."""
    is_whole = not (src.is_floating_point() or src.is_complex())
    if index.dim() == 1 and start is None and not is_whole:
        return steps.pool(function, src, index, dim, size, "mean", is_csr)
    items = src.float() if src.dtype in [torch.float16, torch.bfloat16] else src
    total = steps.pool(function, items, index, dim, size, "sum", is_csr)
    counts = _counts(function, total, index, dim, is_csr).clamp(min=1)
    if start is not None:
        total = total + start
    return total.div(counts, rounding_mode="floor") if is_whole else total / counts.to(total.dtype)


def _reduced(
    function: str, src: Tensor, index: Tensor, dim: int, size: int | None, reduce: str, with_winners: bool,
    is_csr: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if with_winners:
        return steps.select(function, src, index, dim, size, reduce, is_csr)
    if reduce == "mean":
        pooled = _mean(function, src, index, dim, None, size, is_csr)
    else:
        pooled = steps.pool(function, src, index, dim, size, reduce, is_csr)
    pooled = pooled if pooled.dtype == src.dtype else pooled.to(src.dtype)
    return pooled, pooled


def by_index(
    function: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None, reduce: str,
    with_winners: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """What `out` holds takes part, but is not counted by a mean, and is no winner."""
    index, dim, size = _read(function, src, index, dim, out, size)
    if out is None:
        return _reduced(function, src, index, dim, size, reduce, with_winners, False)
    if reduce == "mean":
        return out.copy_(_mean(function, src, index, dim, out, size, False)), out
    pooled, winners = _reduced(function, src, index, dim, size, reduce, reduce in ["min", "max"], False)
    if reduce in ["sum", "prod"]:
        return out.add_(pooled) if reduce == "sum" else out.mul_(pooled), out
    beats = (pooled > out if reduce == "max" else pooled < out) | (pooled != pooled)
    wins = beats & (winners < src.size(dim))
    return out.copy_(torch.where(wins, pooled, out)), winners.masked_fill(~wins, src.size(dim))


def by_last_axis(
    function: str, src: Tensor, index: Tensor, out: Tensor | None, size: int | None, reduce: str,
    with_winners: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    dim = _last_axis(function, src, "index", index, out)
    return by_index(function, src, index, dim, out, size, reduce, with_winners)


def _pointers(indptr: Tensor) -> Tensor:
    """No pointer at all means no segment."""
    return (
        indptr.long() if indptr.size(-1) > 0 else indptr.new_zeros(resized(indptr, -1, 1), dtype=torch.int64)
    )


def _pointers_passed(function: str, indptr: Tensor, count: int) -> Tensor:
    """For each of so many rows, the pointers that are not beyond it. That is one more than its segment."""
    steps.check_pointers(function, indptr, count)
    marks = indptr.new_zeros(resized(indptr, -1, count + 1)).scatter_add(-1, indptr, torch.ones_like(indptr))
    return marks.narrow(-1, 0, count).cumsum(-1)


def by_pointers(
    function: str, src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str, with_winners: bool = False
) -> tuple[Tensor, Tensor]:
    """`out` is overwritten."""
    dim, indptr = _last_axis(function, src, "indptr", indptr, out), _pointers(indptr)
    count, size, ends = src.size(dim), indptr.size(-1) - 1, steps.known_ends(indptr)
    if ends == [0, count]:
        pooled, winners = _reduced(function, src, indptr.flatten(), dim, size, reduce, with_winners, True)
    elif len(ends) > 0:
        steps.check_pointers(function, indptr, count)
        rows, offsets = src.narrow(dim, ends[0], ends[1] - ends[0]), indptr.flatten() - ends[0]
        pooled, winners = _reduced(function, rows, offsets, dim, size, reduce, with_winners, True)
        if with_winners:
            winners = torch.where(winners < rows.size(dim), winners + ends[0], count)
    else:  # Two more segments take the rows before the first pointer, and those after the last.
        index = steps.fitted(function, src, _pointers_passed(function, indptr, count), dim)
        pooled, winners = _reduced(function, src, index, dim, size + 2, reduce, with_winners, False)
        pooled = pooled.narrow(dim, 1, size).contiguous()
        winners = winners.narrow(dim, 1, size).contiguous() if with_winners else pooled
    if out is None:
        return pooled, winners
    _check_out(function, out, list(pooled.shape))
    return out.copy_(pooled), winners


def _of_segments(rows: Tensor, index: Tensor, dim: int) -> Tensor:
    """For each entry of the index, its row."""
    if index.dim() == 1:
        return rows.index_select(dim, index.long())
    index = aligned(rows, index, dim).long()
    return rows.gather(dim, index.expand(resized(rows, dim, index.size(dim))))


def gather_by_index(src: Tensor, index: Tensor, out: Tensor | None) -> Tensor:
    gathered = _of_segments(src, index, _last_axis("gather_coo", src, "index", index, out))
    if out is None:
        return gathered
    _check_out("gather_coo", out, list(gathered.shape))
    return out.copy_(gathered)


def gather_by_pointers(src: Tensor, indptr: Tensor, out: Tensor | None) -> Tensor:
    dim, indptr = _last_axis("gather_csr", src, "indptr", indptr, out), _pointers(indptr)
    size = src.size(dim)
    if indptr.size(-1) != size + 1:
        raise RuntimeError(f"gather_csr: indptr has {indptr.size(-1)} entries, but src has {size} segments")
    if out is None:
        count = max(int(indptr.max()), 0) if indptr.numel() > 0 else 0
    else:
        count = out.size(dim)
        _check_out("gather_csr", out, resized(src, dim, count))
    index, zeros = _pointers_passed("gather_csr", indptr, count), src.new_zeros(resized(src, dim, 1))
    gathered = _of_segments(torch.cat([zeros, src, zeros], dim), index, dim)
    if out is None:
        return gathered
    return out.copy_(torch.where(aligned(out, (index > 0) & (index <= size), dim), gathered, out))


def deviation(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None, unbiased: bool
) -> Tensor:
    index, dim, size = _read("scatter_std", src, index, dim, out, size)
    pooled = steps.pool("scatter_std", src, index, dim, size, "std", False, int(unbiased))
    return pooled if out is None else out.copy_(pooled)


def logsumexp(src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None) -> Tensor:
    index, dim, size = _read("scatter_logsumexp", src, index, dim, out, size)
    pooled = steps.pool("scatter_logsumexp", src, index, dim, size, "logsumexp", False, 0, int(out is None))
    return pooled if out is None else out.copy_(torch.logaddexp(out.clone(), pooled))


def softmax(src: Tensor, index: Tensor, dim: int, size: int | None) -> Tensor:
    index, dim, size = _read("scatter_softmax", src, index, dim, None, size)
    return steps.softmax("scatter_softmax", src, index, dim, size)


def log_softmax(src: Tensor, index: Tensor, dim: int, size: int | None) -> Tensor:
    """The largest item is taken off first. Beside a large one, a logarithm would lose its low bits."""
    function = "scatter_log_softmax"
    index, dim, size = _read(function, src, index, dim, None, size)
    largest = steps.pool(function, src.detach(), index, dim, size, "max")
    is_void = largest == -math.inf
    shifted = src - _of_segments(largest.masked_fill(is_void, 0), index, dim)
    total = steps.pool(function, shifted, index, dim, largest.size(dim), "logsumexp")
    return shifted - _of_segments(total.masked_fill(is_void, 0), index, dim)
