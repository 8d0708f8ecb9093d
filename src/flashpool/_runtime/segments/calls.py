"""Takes a call of `segment_pool` to its result."""

import math
from typing import Any

import torch
from torch import Tensor

import flashpool._runtime.segments.derivatives  # noqa: F401
from flashpool._backends.aten import segments as composition
from flashpool._core import private
from flashpool._core.arguments import Reader, surely
from flashpool._core.reductions import Reduction
from flashpool._core.segments import (
    MOST_NARROW,
    REDUCTIONS,
    Form,
    Segmenting,
    SegmentOperation,
    Ties,
    check_grouping,
    check_guide,
    resolve,
)
from flashpool._core.tensors import check_dense, check_storage, widest_float
from flashpool._runtime import dispatch
from flashpool._runtime.operators import apply

FUNCTION = "segment_pool"
_BY_NAME = {reduction.value: reduction for reduction in REDUCTIONS}


def pool_segments(
    input: Tensor,
    index: Tensor | None = None,
    reduce: str = "mean",
    *,
    offsets: Tensor | None = None,
    size: int | None = None,
    gather: Tensor | None = None,
    weights: Tensor | None = None,
    correction: float = 0,
    return_indices: bool = False,
    ties: Ties = Ties.FIRST,
) -> Any:
    """`flashpool.segment_pool`, with the choice of `ties` that a rewrite of `scatter_reduce` needs."""
    reduction, correction = _read(reduce, correction, return_indices)
    _check_tensors(input, index=index, offsets=offsets, gather=gather, weights=weights)
    check_grouping(FUNCTION, index is not None, offsets is not None)
    if input.is_complex() and reduction.is_linear:
        pairs = torch.view_as_real(input.resolve_conj())
        guides: dict[str, Any] = {"offsets": offsets, "size": size, "gather": gather, "weights": weights}
        return torch.view_as_complex(pool_segments(pairs, index, reduce, **guides))
    result_dtype = reduction.result_dtype(input.dtype)
    if (
        weights is not None
        and reduction.is_linear
        and (dtype := _product_dtype(input, weights, result_dtype))
    ):
        guides = {"offsets": offsets, "size": size, "gather": gather, "weights": weights.to(dtype)}
        pooled = pool_segments(input.to(dtype), index, reduce, correction=correction, **guides)
        return pooled if input.is_floating_point() else pooled.to(result_dtype)
    items = input.shape[0] if gather is None else gather.numel()
    winner_dtype = torch.int64 if return_indices or surely(items > MOST_NARROW) else torch.int32
    segments = _size(size, index, offsets, input.device)
    settings = Segmenting(FUNCTION, reduction, segments, input.shape[0], correction, ties, winner_dtype)
    if result_dtype != input.dtype:
        settings = settings._replace(result_dtype=result_dtype)
    operands = input, weights, index, offsets, gather
    if size is None and index is not None and surely(segments > MOST_NARROW):
        # A stray entry is the likely cause of a result that cannot be allocated.
        try:
            return _pool(settings, operands, items, return_indices)
        except RuntimeError as error:
            raise type(error)(f"{error}. The size is one more than index[{int(index.argmax())}]") from None
    return _pool(settings, operands, items, return_indices)


def _product_dtype(input: Tensor, weights: Tensor, result_dtype: torch.dtype) -> torch.dtype | None:
    """What rows and weights must both be converted to, if anything. A kernel takes them in one dtype."""
    if not input.is_floating_point():
        is_float_mean = result_dtype.is_floating_point and weights.dtype in (input.dtype, result_dtype)
        return (widest_float(input.device) if input.itemsize > 2 else result_dtype) if is_float_mean else None
    # Autocast leaves a model with floats of several widths, and their product has the wider.
    is_mixed = weights.dtype != input.dtype and weights.is_floating_point()
    if is_mixed and torch.is_autocast_enabled(input.device.type):
        return torch.promote_types(input.dtype, weights.dtype)
    return None


def _pool(settings: Segmenting, operands: Any, items: int, return_indices: bool) -> Any:
    input, weights, index, offsets, gather = operands
    if private.is_saving_graph() or private.MISSING:
        return _recorded(settings, operands, return_indices)
    if surely(items == 0) or surely(input.numel() == 0):
        _check_without_kernel(settings, operands)
    if not return_indices:
        return apply(SegmentOperation.POOL, settings, *operands)
    if weights is not None:
        _resolve(settings, operands)
    return apply(SegmentOperation.SELECT, settings, input, index, offsets, gather)


def sort_items(index: Tensor, gather: Tensor, size: int, rows: int) -> tuple[Tensor, Tensor]:
    """`offsets` and a `gather` that stand for this index and gather, so that several calls share one sort."""
    dtype = torch.int64 if surely(gather.numel() > MOST_NARROW) or surely(rows > MOST_NARROW) else torch.int32
    settings = Segmenting(FUNCTION, Reduction.SUM, size, rows, winner_dtype=dtype)
    offsets, ordered = apply(SegmentOperation.SORT, settings, index, gather)
    return offsets, ordered


def _read(reduce: Any, correction: Any, return_indices: Any) -> tuple[Reduction, float]:
    reader = Reader(FUNCTION)
    if not isinstance(reduce, str) or reduce not in _BY_NAME:
        names = ", ".join([repr(name) for name in _BY_NAME])
        raise ValueError(reader.complaint("reduce", reduce, f"it must be one of {names}"))
    reduction = _BY_NAME[reduce]
    if reader.flag("return_indices", return_indices) and not reduction.selects:
        raise ValueError(f"{FUNCTION}: return_indices goes with 'max' and 'min', not {reduce!r}")
    number = reader.real("correction", correction, correction)
    if not 0 <= number < math.inf:
        raise ValueError(reader.complaint("correction", correction, "it must be finite and not negative"))
    if number != 0 and reduction not in (Reduction.VAR, Reduction.STD):
        raise ValueError(f"{FUNCTION}: correction goes with 'var' and 'std', not {reduce!r}")
    return reduction, number


def _check_tensors(input: Tensor, **others: Tensor | None) -> None:
    check_dense(FUNCTION, "input", input)
    if input.dim() == 0:
        raise RuntimeError(f"{FUNCTION}: input has no dimensions, but its first one must count its rows")
    for name, tensor in others.items():
        if tensor is not None:
            check_dense(FUNCTION, name, tensor)


def _size(size: Any, index: Any, offsets: Tensor | None, device: torch.device) -> Any:
    if type(size) is int:
        return size
    if size is not None:
        # While a trace is recorded, a size that was read from a shape is a tensor, and must stay one.
        is_traced = torch.jit.is_tracing() and isinstance(size, Tensor)  # type: ignore[attr-defined]
        return size if is_traced else Reader(FUNCTION).integer("size", size, size)
    if offsets is not None:
        if surely(offsets.numel() == 0):
            raise RuntimeError(f"{FUNCTION}: offsets is empty, but it must hold at least the first bound, 0")
        return offsets.numel() - 1
    if surely(index.numel() == 0):
        return 0
    check_guide(FUNCTION, "index", Form(index.shape, index.dtype, index.device), device)
    check_storage(FUNCTION, "index", index)
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        return index.max() + 1
    # If every entry is negative, one segment lets the kernel get as far as objecting to the first.
    return torch.sym_max(index.max().item(), 0) + 1


def _resolve(settings: Segmenting, operands: Any) -> Any:
    forms = [None if each is None else Form(each.shape, each.dtype, each.device) for each in operands]
    return resolve(SegmentOperation.POOL, settings, *forms)


def _check_without_kernel(settings: Segmenting, operands: Any) -> None:
    """It is the kernels that find a wrong entry, and none runs if a tensor is empty."""
    if all(each is None or private.is_plain(each) for each in operands):
        problem = _resolve(settings, operands)
        for name, guide in zip(("index", "offsets", "gather"), operands[2:], strict=True):
            if guide is not None:
                check_storage(FUNCTION, name, guide)
        if error := composition.first_fault(FUNCTION, problem, composition.Guides(*operands[2:])):
            raise error


def _recorded(settings: Segmenting, operands: Any, return_indices: bool) -> Any:
    """The call in PyTorch's own operators, for a graph that is being saved."""
    _resolve(settings, operands)
    if private.MISSING:
        dispatch.leave_to_pytorch(FUNCTION, private.MISSING)
    input, weights, *guides = operands
    values, winners = composition.compose(settings, input, weights, composition.Guides(*guides))
    return (values, winners) if return_indices else values
