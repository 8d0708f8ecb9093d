"""Regions: a grid of bins in each box. Here are their value, their operations and their problem."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from flashpool._core.arguments import Reader
from flashpool._core.call import Call, Reading
from flashpool._core.contract import AnyOperation, Operand, Purpose, Role, Slot
from flashpool._core.dtypes import FLOATS, HALVES, DType
from flashpool._core.forms import Device, Form, Layout, check_dtype, dense_strides
from flashpool._core.geometry import statically_true
from flashpool._core.reductions import Max, Mean, Reduction

FARTHEST_CORNER = 2.0**31
"""A box with a scaled corner that is farther from the origin, or is NaN, covers nothing."""
LOWEST_MAXIMUM = DType.float32.min
"""Where a bin's maximum starts, as in torchvision. An element must exceed it to win."""
MOST_SAMPLES = 2**16
MOST_BINS = 2**24
"""Along one axis. Beyond it float32 cannot tell one bin from the next, and their tables take gigabytes."""
MOST_BYTES = 2**63 - 1
"""Of a result, for PyTorch to work out its strides and size."""
LARGEST_PLANE = 2**31 - 1
"""A winner is an int32."""

INPUT = Operand("input", Role.DATA)
INPUT_GRADIENT = Operand("input_gradient", Role.DATA)
BOXES = Operand("boxes", Role.GUIDE)
POOLED = Operand("pooled", Role.DATA)
GRADIENT = Operand("gradient", Role.DATA)
WINNERS = Operand("winners", Role.GUIDE, optional=True)
"""For each maximum, its place in its plane, or -1 if there is none. A mean has no winners."""


class RegionOperation(AnyOperation):
    """Each reports a box whose image is not in the batch."""

    POOL = "pool_regions", Purpose.FORWARD, (INPUT, BOXES), (POOLED,)
    POOL_WITH_WINNERS = "pool_regions_with_winners", Purpose.FORWARD, (INPUT, BOXES), (POOLED, WINNERS)
    BACKWARD = "regions_backward", Purpose.BACKWARD, (GRADIENT, BOXES, WINNERS), (INPUT_GRADIENT,)
    # The transpose of a maximum's BACKWARD. A winner outside the plane takes zero.
    TAKE = "take_winners", Purpose.AUXILIARY, (INPUT, BOXES, WINNERS), (POOLED,)

    def resolve(self, call: Call) -> "RegionProblem":
        return resolve(self, call)


class Regions(NamedTuple):
    """Their reduction is the mean of interpolated samples, or the maximum of whole pixels."""

    bins: Sequence[int]
    scale: float
    samples: int  # along each axis of a bin. 0 is one for each pixel that the bin is long
    aligned: bool
    shape: Sequence[int]  # of the input
    channels_last: bool


class RegionProblem(NamedTuple):
    """The input and its gradient are dense in the regions' layout, and all else in the default one."""

    regions: Regions
    reduction: Reduction
    boxes: int
    dtype: DType
    device: Device

    @property
    def kind(self) -> str:
        return "regions"

    def filler(self, result: Slot) -> float:
        return -1 if result.operand == WINNERS else 0

    def slot(self, operand: Operand) -> Slot | None:
        regions, rank = self.regions, len(self.regions.bins)
        if operand is BOXES:
            columns = 1 + 2 * rank
            return Slot((self.boxes, columns), (columns, 1), coordinate_dtype(self.dtype), operand)
        if operand is INPUT or operand is INPUT_GRADIENT:
            shape = tuple(regions.shape)
            layout = Layout.CHANNELS_LAST if regions.channels_last else Layout.DEFAULT
            return Slot(shape, dense_strides(shape, layout, rank), self.dtype, operand)
        if operand is WINNERS and not self.reduction.selects:
            return None
        shape = (self.boxes, regions.shape[1], *regions.bins)
        dtype = DType.int32 if operand is WINNERS else self.dtype
        return Slot(shape, dense_strides(shape, Layout.DEFAULT, rank), dtype, operand)


def coordinate_dtype(dtype: DType) -> DType:
    """In 16 bits, the corners of a box beyond pixel 256 would be whole pixels off."""
    return DType.float32 if dtype in HALVES else dtype


def resolve(operation: RegionOperation, call: Call) -> RegionProblem:
    """Checks all that a kernel relies on, since a saved graph may hand an operator any settings."""
    function, regions, reduction, (first, rows, *winners) = call
    assert first is not None and rows is not None
    shape, rank, boxes, dtype = tuple(regions.shape), len(regions.bins), rows.shape[0], first.dtype
    has_winners = any(each is not None for each in winners)
    check_dtype(function, dtype, FLOATS)
    needs_winners = operation in (RegionOperation.POOL_WITH_WINNERS, RegionOperation.TAKE)
    if not isinstance(reduction, Max if needs_winners else (Max, Mean)):
        raise ValueError(f"{function}: {operation.value} does not take {reduction.name!r}")
    if has_winners != (reduction.selects and WINNERS in operation.operands):
        raise ValueError(f"{function}: {operation.value} takes winners for a maximum, and for nothing else")
    ranks = (2,) if reduction.selects else (1, 2, 3)
    if (
        rank not in ranks
        or len(shape) != rank + 2
        or any(statically_true(n < 0) for n in (*shape, *regions.bins))
    ):
        raise RuntimeError(f"{function}: a map of shape {shape} cannot be cut into {regions.bins} bins")
    if statically_true(regions.samples < 0) or statically_true(regions.samples > MOST_SAMPLES):
        raise RuntimeError(f"{function}: sampling_ratio is {regions.samples}, but at most {MOST_SAMPLES} fit")
    _check_result(function, regions, boxes, dtype)
    if reduction.selects and statically_true(math.prod(shape[2:]) > LARGEST_PLANE):
        raise RuntimeError(
            f"{function}: input has shape {shape}, but a plane may have at most {LARGEST_PLANE} pixels"
        )
    if statically_true(shape[0] == 0) and statically_true(boxes > 0):
        raise IndexError(f"{function}: row 0 of boxes names an image, but input has none")
    return RegionProblem(regions, reduction, boxes, dtype, first.device)


def _check_result(function: str, regions: Regions, boxes: int, dtype: DType) -> None:
    bins = tuple(regions.bins)
    if any(statically_true(count > MOST_BINS) for count in bins):
        raise RuntimeError(
            f"{function}: output_size is {bins}, but an axis may have at most {MOST_BINS} bins"
        )
    shape = (boxes, regions.shape[1], *bins)
    # Even an empty result has strides. A winner takes 4 bytes, however narrow its element.
    if statically_true(
        math.prod([size for size in shape if statically_true(size > 0)]) * max(dtype.itemsize, 4) > MOST_BYTES
    ):
        raise RuntimeError(f"{function}: a result of shape {shape} is too large, and cannot be allocated")


def read(arguments: tuple[Any, ...], input: Form, boxes: Form | None = None) -> Reading:
    """`arguments` are the function, the output size, the scale, the sampling ratio and `aligned`."""
    function, output_size, spatial_scale, sampling_ratio, aligned = arguments
    reduction = Max() if function == "roi_pool" else Mean()
    if input.ndim not in ((4,) if reduction.selects else (3, 4, 5)):
        forms = "(N, C, H, W)" if reduction.selects else "(N, C, L), (N, C, H, W) or (N, C, D, H, W)"
        raise RuntimeError(f"{function}: input has shape {tuple(input.shape)}, but it must be {forms}")
    check_dtype(function, input.dtype, FLOATS)
    reader = Reader(function, input.shape[2:])
    scale = reader.real("spatial_scale", spatial_scale, spatial_scale)
    if not -math.inf < scale < math.inf:
        raise ValueError(reader.complaint("spatial_scale", spatial_scale, "it must be finite"))
    bins = enumerate(reader.entries("output_size", output_size))
    regions = Regions(
        tuple([reader.bounded("output_size", output_size, count, axis, 0) for axis, count in bins]),
        scale,
        max(reader.integer("sampling_ratio", sampling_ratio, sampling_ratio), 0),
        reader.flag("aligned", aligned),
        tuple(input.shape),
        bool(input.strides and input.strides[1] == 1 and input.strides[-1] != 1),
    )
    if boxes is not None:
        check_rows(function, "boxes", boxes, 2 * input.ndim - 3)
    return Reading(Call(function, regions, reduction, (input, boxes)), RegionOperation.POOL)


def check_rows(function: str, name: str, rows: Form, columns: int) -> None:
    """Checks the shape of some boxes. What they hold is for the kernels to check."""
    if rows.ndim != 2 or rows.shape[1] != columns:
        corners = [f"{axis}{corner}" for corner in "12" for axis in "xyz"[: columns // 2]]
        fields = ", ".join(["image"] * (columns % 2) + corners)
        raise RuntimeError(
            f"{function}: {name} has shape {tuple(rows.shape)}, but it must be (K, {columns}): "
            f"each row, from row 0 on, is ({fields})"
        )
