"""SciPy's statistics of labelled regions, as calls of `segment_pool` or `pool`."""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy

from flashpool._core.forms import Array
from flashpool._fronts.arrays import elementwise, held, is_lazy, is_masked, lazily_broadcast, real, unmasked
from flashpool._fronts.calls import Statistic, pool, segment_pool

_STATISTICS = {
    "sum_labels": Statistic("sum", result="float64"),
    "mean": Statistic("mean", result="float64"),
    "variance": Statistic("var", result="float64"),
    "standard_deviation": Statistic("std", result="float64"),
    "minimum": Statistic("min", empty=0),
    "maximum": Statistic("max", empty=0),
    "median": Statistic("median", interpolation="midpoint"),
}
_WHOLE = (None,), None, 0, 1, False, None, None, 0, None, None


def measure(function: str, input: Any, labels: Any, index: Any) -> Any:
    statistic = _STATISTICS[function]
    input = (held if statistic.result else real)(function, "input", input)
    if input.dtype.kind == "c":
        return _of_complex(function, input, labels, index)
    if labels is not None:
        input, labels = _broadcast(function, input, real(function, "labels", labels))
    wanted = None if index is None or labels is None else numpy.asarray(real(function, "index", index))
    if wanted is None or not wanted.ndim:
        if statistic.reduce == "sum" and input.dtype.kind != "f":  # Only here does SciPy keep integers.
            statistic = Statistic("sum")
        if not is_lazy(input) and not is_lazy(labels):
            return _of_one_region(function, statistic, input, labels, wanted)
    labels = numpy.ones_like(input, bool) if labels is None else labels
    segments, places, size = _segments(input, labels, wanted)
    input, segments = _flat(unmasked(input)[0], segments)
    # One task would gather all of the last segment, which nobody wants and is often most of an image.
    counts = segments != size - 1 if statistic.reduce == "median" and is_lazy(segments) else None
    return segment_pool(function, input, segments, size, statistic, counts)[places]


def _of_one_region(function: str, statistic: Statistic, input: Array, labels: Any, wanted: Any) -> Any:
    """It is one window with a mask, which needs no index. On a dask array that would be one task."""
    input, valid = unmasked(input)
    if labels is not None:
        chosen = numpy.asarray(labels) > 0 if wanted is None else numpy.asarray(labels) == wanted
        valid = reduce(
            operator.and_, [each for each in (valid, unmasked(labels)[1]) if each is not None], chosen
        )
    if not input.size:
        input, valid = numpy.zeros(1, input.dtype), numpy.zeros(1, bool)
    if statistic.reduce in ("min", "max") and valid is not None and not valid.any():
        raise ValueError(f"{function}: the region holds no element")
    input, valid = _flat(input, valid)
    return pool(input, valid, _WHOLE, statistic)[0]


def _of_complex(function: str, input: Array, labels: Any, index: Any) -> Any:
    if function == "standard_deviation":
        return numpy.sqrt(_of_complex("variance", input, labels, index))
    of_real, of_imaginary = (measure(function, part, labels, index) for part in (input.real, input.imag))
    return of_real + of_imaginary * (1 if function == "variance" else 1j)


def _broadcast(function: str, input: Array, labels: Array) -> Sequence[Array]:
    is_chunked = is_lazy(input) or is_lazy(labels)
    if input.shape == labels.shape and not is_chunked:
        return input, labels
    try:
        shape = numpy.broadcast_shapes(input.shape, labels.shape)
    except ValueError:
        raise ValueError(
            f"{function}: labels has shape {labels.shape}, but it must broadcast with {input.shape}"
        ) from None
    if is_chunked:
        return lazily_broadcast((input, labels), shape or (1,))
    return _expanded(input, shape), _expanded(labels, shape)


def _expanded(array: Array, shape: tuple[int, ...]) -> Array:
    if not is_masked(array):
        return numpy.broadcast_to(array, shape)
    data, valid = (numpy.broadcast_to(each, shape) for each in unmasked(array))  # type: ignore[arg-type]
    return numpy.ma.MaskedArray(data, ~valid)


def _segments(input: Array, labels: Array, wanted: Any) -> tuple[Array, Any, int]:
    """The segment of each element, that of each wanted label, and how many segments there are."""
    if wanted is not None and wanted.ndim and (size := _size_as_segments(input, labels, wanted)):
        # The last segment has no element, and stands for each label that is not there.
        return labels, numpy.minimum(wanted.astype(numpy.uint64), size).view(numpy.int64), size + 1
    distinct: Any = wanted if wanted is None else numpy.unique(wanted) if wanted.ndim else wanted[None]
    # A chunk's numbers wait for the input's, or dask might make them all at once from labels that broadcast.
    segments = elementwise(partial(_numbered, distinct), labels, input)
    if wanted is None or not wanted.ndim:
        return segments, 0, 2
    return segments, distinct.searchsorted(wanted), len(distinct) + 1


def _size_as_segments(input: Array, labels: Array, wanted: Any) -> int:
    """How many segments there are if the labels can serve as their numbers, or else 0."""
    is_plain = type(input) is type(labels) is numpy.ndarray and labels.size
    if not is_plain or labels.dtype.kind not in "iu" or wanted.dtype.kind not in "iu":
        return 0
    # Read as unsigned, a negative label is larger than any other, so one pass finds both faults.
    largest = int(numpy.maximum.reduce(labels.view(labels.dtype.str.replace("i", "u")), None))
    is_negative = labels.dtype.kind == "i" and largest >> (8 * labels.itemsize - 1)
    return 0 if is_negative or largest > labels.size else largest + 1


def _numbered(distinct: Any, labels: Array, input: Array) -> Array:
    """Each label's place among the wanted ones, or their number if it is not wanted or is masked.

    If none are named, all the positive labels are one region.
    """
    data = numpy.asarray(labels)
    if distinct is None or len(distinct) == 1:
        rest, numbers = 1, ~(data > 0) if distinct is None else data != distinct[0]
        numbers = numpy.asarray(numbers).view(numpy.uint8)
    else:
        rest, numbers = len(distinct), distinct.searchsorted(data)
        if rest:
            numbers = numpy.where(distinct.take(numbers, mode="clip") == data, numbers, rest)
    for each in filter(is_masked, (labels, input)):
        numbers[numpy.ma.getmaskarray(each)] = rest
    return numbers


def _flat(input: Array, other: Array | None) -> list[Any]:
    """Two arrays of one shape along one axis, in whichever order is cheapest."""
    if is_lazy(other):
        chunked: Any = input, other
        return [numpy.concatenate([block.ravel() for block in each.blocks.ravel()]) for each in chunked]
    if input.flags.c_contiguous:
        return [input.reshape(-1), None if other is None else other.reshape(-1)]
    forwards = tuple([slice(None, None, -1 if stride < 0 else 1) for stride in input.strides])
    order = sorted(range(input.ndim), key=lambda axis: -abs(input.strides[axis]) or -math.inf)
    return [None if each is None else each[forwards].transpose(order).reshape(-1) for each in (input, other)]
