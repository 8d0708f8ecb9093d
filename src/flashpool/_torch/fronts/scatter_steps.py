"""The checks and kernels of `flashpool.scatter`. TorchScript compiles `scripted_scatter` in their place."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from flashpool._core.geometry import statically_true
from flashpool._core.segments.operations import check_guide
from flashpool._core.segments.reading import read_dim
from flashpool._engine import segments
from flashpool._torch import private
from flashpool._torch.decompositions import scripted_scatter
from flashpool._torch.library import TENSORS

Function = TypeVar("Function", bound=Callable[..., Any])


def _scriptable(function: Function) -> Function:
    scripted = getattr(scripted_scatter, function.__name__)
    function.__prepare_scriptable__ = lambda: scripted  # type: ignore[attr-defined]
    return function


@_scriptable
def check_tensors(function: str, src: Tensor, name: str, index: Tensor, out: Tensor | None) -> None:
    for each, tensor in (("src", src), (name, index), ("out", src if out is None else out)):
        if not isinstance(tensor, Tensor):
            TENSORS.accept(function, each, tensor)
    if index.dtype is not torch.int64:
        check_guide(function, name, TENSORS.form(index), src.device, index.ndim)
    if not 0 < index.ndim <= src.ndim:
        raise RuntimeError(
            f"{function}: {name} has {index.ndim} dimensions, but it must have from 1 to {src.ndim}"
        )
    if out is not None and (out.dtype, out.ndim) != (src.dtype, src.ndim):
        raise RuntimeError(
            f"{function}: out is {out.dtype} in {out.ndim} dimensions, but src is {src.dtype} in {src.ndim}"
        )


@_scriptable
def check_pointers(function: str, indptr: Tensor, count: int) -> None:
    if not TENSORS.can_look_at(indptr):
        return
    wrong = (indptr < 0) | (indptr > count)
    wrong[..., 1:] |= indptr[..., 1:] < indptr[..., :-1]
    if wrong.any():
        at = wrong.nonzero()[0].tolist()
        rule = f"its entries must be from 0 to {count}, and never fall"
        raise IndexError(f"{function}: indptr{at} is {int(indptr[tuple(at)])}, but {rule}")


@_scriptable
def known_ends(indptr: Tensor) -> list[int]:
    """The first and the last of a single list of pointers, if they can be read now."""
    is_known = TENSORS.can_look_at(indptr) and indptr.numel() == indptr.shape[-1]
    return [int(indptr[..., 0]), int(indptr[..., -1])] if is_known else []


@_scriptable
def axis(function: str, src: Tensor, dim: int) -> int:
    return read_dim(function, dim, src.ndim)


@_scriptable
def fitted(function: str, src: Tensor, index: Tensor, dim: int) -> Tensor:
    """The index as the kernels take it: never expanded along a row, and a list if all of a row shares it."""
    if index.ndim == 1 and not statically_true(index.shape[0] == 1):
        return index
    given, index = tuple(index.shape), scripted_scatter.aligned(src, index, dim)
    if any([own not in (1, size) for own, size in zip(index.shape, src.shape, strict=True)]):
        raise RuntimeError(
            f"{function}: index has shape {given}, which does not broadcast to {tuple(src.shape)}"
        )
    if 0 in index.stride() and not private.is_saving_graph():
        index = index[tuple([slice(None if stride else 1) for stride in index.stride()])]
    if index.shape[dim] != src.shape[dim]:
        index = index.expand(scripted_scatter.resized(index, dim, src.shape[dim]))
    row = *index.shape[:dim], *index.shape[dim + 1 :]
    return index.flatten() if all([size == 1 for size in row]) else index


def _run(function: str, src: Tensor, index: Tensor, is_csr: bool, size: Any, *arguments: Any) -> Any:
    dim, with_indices, reduce, correction, min_count = arguments
    arrays = src, None, None if is_csr else index, index if is_csr else None, None, None
    statistic = reduce, False, 0, correction, TENSORS.default_float(), None, None, min_count
    return segments.segment_pool(TENSORS, arrays, size, (dim, with_indices, "first", *statistic), function)


@_scriptable
def pool(
    function: str, src: Tensor, index: Tensor, dim: int, size: int | None, reduce: str, is_csr: bool = False,
    correction: int = 0, min_count: int = 0,
) -> Tensor:  # fmt: skip
    """The index is `fitted`, or with `is_csr` it is offsets."""
    return _run(function, src, index, is_csr, size, dim, False, reduce, correction, min_count)  # type: ignore[no-any-return]


@_scriptable
def select(
    function: str, src: Tensor, index: Tensor, dim: int, size: int | None, reduce: str, is_csr: bool = False
) -> tuple[Tensor, Tensor]:
    return _run(function, src, index, is_csr, size, dim, True, reduce, 0, 0)  # type: ignore[no-any-return]


@_scriptable
def softmax(function: str, src: Tensor, index: Tensor, dim: int, size: int | None) -> Tensor:
    return segments.segment_softmax(TENSORS, function, (src, index, None), size, dim)  # type: ignore[no-any-return]
