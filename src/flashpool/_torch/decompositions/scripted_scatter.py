"""`fronts.scatter_steps` in the part of Python that TorchScript compiles, and in PyTorch's own operators.

Floats are reduced in float64, so that they round as the kernels' results do. Checks are left to the
operators.
"""

import math

import torch
from torch import Tensor


def check_tensors(function: str, src: Tensor, name: str, index: Tensor, out: Tensor | None) -> None:
    pass


def check_pointers(function: str, indptr: Tensor, count: int) -> None:
    pass


def known_ends(indptr: Tensor) -> list[int]:
    none: list[int] = []
    return none


def axis(function: str, src: Tensor, dim: int) -> int:
    return list(range(src.dim()))[dim]


def aligned(src: Tensor, index: Tensor, dim: int) -> Tensor:
    """The index with the source's dimensions. If it has one, that is `dim`. Several are the first."""
    shape = [1] * (dim if index.dim() == 1 else 0) + list(index.shape)
    return index.reshape(shape + [1] * (src.dim() - len(shape)))


def fitted(function: str, src: Tensor, index: Tensor, dim: int) -> Tensor:
    return aligned(src, index, dim).long().expand_as(src)


def resized(tensor: Tensor, dim: int, length: int) -> list[int]:
    shape = list(tensor.shape)
    shape[dim] = length
    return shape


def _widened(src: Tensor) -> Tensor:
    if src.is_floating_point():
        return src.float() if src.device.type == "mps" else src.double()
    return src if src.is_complex() else src.long()


def _scattered(
    items: Tensor, index: Tensor, dim: int, size: int | None, reduce: str, empty: int = 0
) -> Tensor:
    if size is None:
        size = int(index.max()) + 1 if index.numel() > 0 else 0
    start = items.new_full(resized(items, dim, size), empty)
    return start.scatter_reduce(dim, index, items, reduce, include_self=False)


def _powers(items: Tensor, index: Tensor, dim: int, size: int | None) -> tuple[Tensor, Tensor]:
    """The exponentials of the items less their segment's shift, and those shifts."""
    shift = _scattered(items.detach(), index, dim, size, "amax")
    shift = shift.masked_fill(shift.isinf(), 0)
    return (items - shift.gather(dim, index)).exp(), shift


def softmax(function: str, src: Tensor, index: Tensor, dim: int, size: int | None) -> Tensor:
    powers = _powers(_widened(src), index, dim, size)[0]
    total = _scattered(powers, index, dim, size, "sum")
    total = total.masked_fill(total == 0, 1).masked_fill(total == math.inf, math.nan)
    return (powers / total.gather(dim, index)).to(src.dtype)


def select(
    function: str, src: Tensor, index: Tensor, dim: int, size: int | None, reduce: str, is_csr: bool = False
) -> tuple[Tensor, Tensor]:
    count = src.size(dim)
    numbers = fitted(function, src, torch.arange(count, device=src.device), dim)
    best = _scattered(src.detach(), index, dim, size, "a" + reduce).gather(dim, index)
    first = _scattered(numbers.masked_fill(src != best, count), index, dim, size, "amin", count)
    last_nan = _scattered(numbers.masked_fill(src == src, -1), index, dim, size, "amax", -1)
    winners = torch.where(last_nan < 0, first, last_nan)
    return torch.cat([src, src.new_zeros(resized(src, dim, 1))], dim).gather(dim, winners), winners


def pool(
    function: str, src: Tensor, index: Tensor, dim: int, size: int | None, reduce: str, is_csr: bool = False,
    correction: int = 0, min_count: int = 0,
) -> Tensor:  # fmt: skip
    if reduce in ["min", "max"]:
        return select(function, src, index, dim, size, reduce)[0]
    items = _widened(src)
    if reduce in ["sum", "prod", "mean"]:
        pooled = _scattered(items, index, dim, size, reduce, int(reduce == "prod"))
        return pooled.to(src.dtype) if src.is_floating_point() else pooled
    count = _scattered(torch.ones_like(items), index, dim, size, "sum")
    if reduce == "logsumexp":
        powers, shift = _powers(items, index, dim, size)
        total = _scattered(powers, index, dim, size, "sum").masked_fill(count < min_count, 1)
        return (total.log() + shift).to(src.dtype)
    distances = items - _scattered(items, index, dim, size, "mean").gather(dim, index)
    variance = _scattered(distances * distances, index, dim, size, "sum") / (count - correction).clamp(min=1)
    return variance.masked_fill(variance == 0, 1).sqrt().masked_fill(variance == 0, 0).to(src.dtype)
