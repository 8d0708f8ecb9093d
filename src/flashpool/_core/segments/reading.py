"""Reads the arguments of `segment_pool`."""

from typing import Any

from flashpool._core.arguments import Reader
from flashpool._core.call import Call, Reading
from flashpool._core.dtypes import DType
from flashpool._core.forms import Form
from flashpool._core.geometry import statically_true
from flashpool._core.reductions import Ties
from flashpool._core.reductions.reading import (
    ASSOCIATIVE_STATISTICS,
    ReductionArguments,
    empty_error,
    lacks_empty,
)
from flashpool._core.segments.operations import SegmentOperation
from flashpool._core.segments.problem import MOST_NARROW, Segments

FUNCTION = "segment_pool"


def read(arguments: tuple[Any, ...], input: Form, weights: Form | None, *guides: Form | None) -> Reading:
    """`arguments` are the size, `return_indices`, a value of `Ties`, and `ReductionArguments`' fields."""
    size, return_indices, ties, *statistic = arguments
    reader, gather = Reader(FUNCTION), guides[-1]
    others = {} if ties == "first" else {"ties": Ties(ties)}
    reduction = ReductionArguments(*statistic).read(reader, ASSOCIATIVE_STATISTICS, input.dtype, **others)
    if lacks_empty(reduction, input.dtype):
        raise empty_error(FUNCTION, reduction, input.dtype, "a segment may have no item")
    if weights is not None and not reduction.is_linear:
        raise ValueError(f"{FUNCTION}: weights go with 'sum' and 'mean', not {reduction.name!r}")
    if reader.flag("return_indices", return_indices) and not reduction.selects:
        raise ValueError(f"{FUNCTION}: return_indices goes with 'max' and 'min', not {reduction.name!r}")
    items = input.shape[0] if gather is None or gather.ndim != 1 else gather.shape[0]
    is_wide = return_indices or statically_true(items > MOST_NARROW)
    call = Call(FUNCTION, Segments(size, input.shape[0], DType.int64 if is_wide else DType.int32), reduction)
    if return_indices:
        return Reading(call.on(input, *guides), SegmentOperation.SELECT)
    converts = input.dtype.is_complex or (weights is not None and weights.dtype is not input.dtype)
    converts = converts or (
        weights is not None and not reduction.keeps_integers and reduction.result_dtype is not None
    )
    return Reading(call.on(input, weights, *guides), SegmentOperation.POOL, converts=converts)
