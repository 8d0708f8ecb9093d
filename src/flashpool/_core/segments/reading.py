"""Reads the arguments of `segment_pool`, and of the functions that are built on it."""

from typing import Any

from flashpool._core.arguments import Reader
from flashpool._core.call import Call, Reading
from flashpool._core.dtypes import DType
from flashpool._core.forms import Form
from flashpool._core.geometry import statically_true
from flashpool._core.reductions import LogSumExp, Ties
from flashpool._core.reductions.reading import STATISTICS, ReductionArguments, empty_error, lacks_empty
from flashpool._core.segments.operations import SegmentOperation
from flashpool._core.segments.problem import MOST_NARROW, Segments

FUNCTION = "segment_pool"


def read_dim(function: str, dim: Any, ndim: int) -> int:
    """Counted from the first axis."""
    if ndim == 0:
        raise RuntimeError(f"{function}: input has no dimensions, but one must count its rows")
    reader = Reader(function)
    axis = int(reader.integer("dim", dim, dim))
    if not -ndim <= axis < ndim:
        raise IndexError(
            reader.complaint("dim", dim, f"it must be from {-ndim} to {ndim - 1} for this input")
        )
    return axis % ndim


def read(arguments: tuple[Any, ...], input: Form, weights: Form | None, *guides: Form | None) -> Reading:
    """`arguments` are the function, the size, `dim`, `return_indices`, a value of `Ties`, and the fields of
    `ReductionArguments`. `guides` are the index, the offsets, the gather, the mask and the valid elements.
    """
    function, size, dim, return_indices, ties, *statistic = arguments
    reader, dim, gather = Reader(function), read_dim(function, dim, input.ndim), guides[2]
    others = {} if ties == "first" else {"ties": Ties(ties)}
    reduction = ReductionArguments(*statistic).read(
        reader, STATISTICS, input.dtype, masked=guides[4] is not None, **others
    )
    if lacks_empty(reduction, input.dtype):
        raise empty_error(function, reduction, input.dtype, "a segment may have no item")
    if weights is not None and not reduction.is_linear:
        raise ValueError(f"{function}: weights go with 'sum' and 'mean', not {reduction.name!r}")
    if reader.flag("return_indices", return_indices) and not reduction.selects:
        how = ", which interpolates here" if reduction.interpolates else ""
        raise ValueError(
            f"{function}: return_indices goes with a reduction whose result is one of the items, "
            f"not {reduction.name!r}{how}"
        )
    rows = input.shape[dim]
    items = rows if gather is None or gather.ndim != 1 else gather.shape[0]
    winner_dtype = DType.int64 if return_indices or statically_true(items > MOST_NARROW) else DType.int32
    weighted_axes = 0 if weights is None else max(weights.ndim - 1, 0)
    call = Call(function, Segments(size, rows, winner_dtype, dim, weighted_axes), reduction)
    if return_indices:
        return Reading(call.on(input, *guides), SegmentOperation.SELECT)
    converts = input.dtype.is_complex or (weights is not None and weights.dtype is not input.dtype)
    converts = converts or (
        weights is not None and not reduction.keeps_integers and reduction.result_dtype is not None
    )
    return Reading(call.on(input, weights, *guides), SegmentOperation.POOL, converts=converts)


def read_softmax(arguments: tuple[Any, ...], input: Form, _: None, *guides: Form | None) -> Reading:
    """As `read`, with only the first three arguments."""
    function, size, dim = arguments
    dim = read_dim(function, dim, input.ndim)
    call = Call(function, Segments(size, input.shape[dim], dim=dim), LogSumExp())
    return Reading(call.on(input, *guides[:4]), SegmentOperation.SOFTMAX)
