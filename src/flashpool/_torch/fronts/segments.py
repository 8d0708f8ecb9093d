"""What the compile back end needs of segments beyond `segment_pool`."""

from typing import Any

from torch import Tensor

from flashpool._core.call import Call
from flashpool._core.dtypes import DType
from flashpool._core.geometry import statically_true
from flashpool._core.reductions import Sum, Ties
from flashpool._core.segments.operations import SegmentOperation
from flashpool._core.segments.problem import MOST_NARROW, Segments
from flashpool._core.segments.reading import FUNCTION
from flashpool._engine import segments
from flashpool._torch.library import TENSORS
from flashpool._torch.operators import apply


def pool_with_ties(
    input: Tensor,
    index: Tensor | None,
    reduce: str,
    ties: Ties,
    *,
    dim: int = 0,
    offsets: Tensor | None = None,
    size: int | None = None,
    gather: Tensor | None = None,
    weights: Tensor | None = None,
) -> Any:
    """`segment_pool`, with a choice of which tied items get the gradient."""
    arguments = dim, False, ties.value, reduce, False, 0, 0, TENSORS.default_float()
    return segments.segment_pool(TENSORS, (input, weights, index, offsets, gather, None), size, arguments)


def sort_items(index: Tensor, gather: Tensor, size: int, rows: int) -> tuple[Tensor, Tensor]:
    """`offsets` and a `gather` that stand for this index and gather, so that several calls share one sort."""
    is_wide = statically_true(gather.numel() > MOST_NARROW) or statically_true(rows > MOST_NARROW)
    call = Call(FUNCTION, Segments(size, rows, DType.int64 if is_wide else DType.int32), Sum())
    offsets, ordered = apply(SegmentOperation.SORT, call, index, gather)
    return offsets, ordered
