"""Regions: a grid of bins in each box. These are their settings, their operations and their problem."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashpool._core.arguments import Reader, describe, surely
from flashpool._core.contract import AnyOperation, Operand, Purpose, Role, Slot, Slots, fill_slots
from flashpool._core.problem import Layout, dense_strides
from flashpool._core.reductions import FLOATS, HALVES, Reduction
from flashpool._core.tensors import check_dense

FARTHEST_CORNER = 2.0**31
"""A box with a scaled corner that is farther from the origin, or is NaN, covers nothing."""
LOWEST_MAXIMUM = torch.finfo(torch.float32).min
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
    """Each objects to a box whose image is not in the batch."""

    POOL = "pool_regions", Purpose.FORWARD, (INPUT, BOXES), (POOLED,)
    POOL_WITH_WINNERS = "pool_regions_with_winners", Purpose.FORWARD, (INPUT, BOXES), (POOLED, WINNERS)
    BACKWARD = "regions_backward", Purpose.BACKWARD, (GRADIENT, BOXES, WINNERS), (INPUT_GRADIENT,)
    # The transpose of a maximum's BACKWARD. A winner outside the plane takes zero.
    TAKE = "take_winners", Purpose.AUXILIARY, (INPUT, BOXES, WINNERS), (POOLED,)


class RegionPooling(NamedTuple):
    """A call without its tensors. The fields are the arguments of the operators, in their order."""

    function: str
    reduction: Reduction  # the mean of interpolated samples, or the maximum of whole pixels
    bins: Sequence[int]
    scale: float
    samples: int  # along each axis of a bin. 0 is one for each pixel that the bin is long
    aligned: bool
    shape: Sequence[int]  # of the input
    channels_last: bool


class RegionProblem(NamedTuple):
    """The input and its gradient are dense in the pooling's layout, and all else in the default one."""

    pooling: RegionPooling
    boxes: int
    dtype: torch.dtype
    device: torch.device

    @property
    def groups(self) -> str:
        return "regions"

    def slots(self, operation: AnyOperation) -> Slots:
        return fill_slots(operation, self._slot)

    def filler(self, result: Slot) -> float:
        return -1 if result.operand == WINNERS else 0

    def _slot(self, operand: Operand) -> Slot | None:
        pooling, rank = self.pooling, len(self.pooling.bins)
        if operand is BOXES:
            columns = 1 + 2 * rank
            return Slot((self.boxes, columns), (columns, 1), coordinate_dtype(self.dtype), operand)
        if operand is INPUT or operand is INPUT_GRADIENT:
            shape = tuple(pooling.shape)
            layout = Layout.CHANNELS_LAST if pooling.channels_last else Layout.DEFAULT
            return Slot(shape, dense_strides(shape, layout, rank), self.dtype, operand)
        if operand is WINNERS and not pooling.reduction.selects:
            return None
        shape = (self.boxes, pooling.shape[1], *pooling.bins)
        dtype = torch.int32 if operand is WINNERS else self.dtype
        return Slot(shape, dense_strides(shape, Layout.DEFAULT, rank), dtype, operand)


def coordinate_dtype(dtype: torch.dtype) -> torch.dtype:
    """In 16 bits, the corners of a box beyond pixel 256 would be whole pixels off."""
    return torch.float32 if dtype in HALVES else dtype


def resolve(
    operation: RegionOperation,
    pooling: RegionPooling,
    boxes: int,
    dtype: torch.dtype,
    device: torch.device,
    has_winners: bool,
) -> RegionProblem:
    """Checks all that a kernel relies on, since a saved graph may hand an operator any settings."""
    function, shape, rank = pooling.function, tuple(pooling.shape), len(pooling.bins)
    _check_dtype(function, dtype)
    needs_winners = operation in (RegionOperation.POOL_WITH_WINNERS, RegionOperation.TAKE)
    if pooling.reduction not in ((Reduction.MAX,) if needs_winners else (Reduction.MAX, Reduction.MEAN)):
        raise ValueError(f"{function}: {operation.value} does not take {pooling.reduction.value!r}")
    if has_winners != (pooling.reduction.selects and WINNERS in operation.operands):
        raise ValueError(f"{function}: {operation.value} takes winners for a maximum, and for nothing else")
    ranks = (2,) if pooling.reduction.selects else (1, 2, 3)
    if rank not in ranks or len(shape) != rank + 2 or any(surely(n < 0) for n in (*shape, *pooling.bins)):
        raise RuntimeError(f"{function}: a map of shape {shape} cannot be cut into {pooling.bins} bins")
    if surely(pooling.samples < 0) or surely(pooling.samples > MOST_SAMPLES):
        raise RuntimeError(f"{function}: sampling_ratio is {pooling.samples}, but at most {MOST_SAMPLES} fit")
    _check_result(pooling, boxes, dtype)
    if pooling.reduction.selects and surely(math.prod(shape[2:]) > LARGEST_PLANE):
        raise RuntimeError(
            f"{function}: input has shape {shape}, but a plane may have at most {LARGEST_PLANE} pixels"
        )
    if surely(shape[0] == 0) and surely(boxes > 0):
        raise IndexError(f"{function}: row 0 of boxes names an image, but input has none")
    return RegionProblem(pooling, boxes, dtype, device)


def _check_result(pooling: RegionPooling, boxes: int, dtype: torch.dtype) -> None:
    function, bins = pooling.function, tuple(pooling.bins)
    if any(surely(count > MOST_BINS) for count in bins):
        raise RuntimeError(
            f"{function}: output_size is {bins}, but an axis may have at most {MOST_BINS} bins"
        )
    shape = (boxes, pooling.shape[1], *bins)
    # Even an empty result has strides. A winner takes 4 bytes, however narrow its element.
    if surely(math.prod([size for size in shape if surely(size > 0)]) * max(dtype.itemsize, 4) > MOST_BYTES):
        raise RuntimeError(f"{function}: a result of shape {shape} is too large, and cannot be allocated")


def _check_dtype(function: str, dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        allowed = ", ".join(map(str, FLOATS))
        raise NotImplementedError(f"{function}: input has dtype {dtype}, but it must be one of {allowed}")


# Reading a public function's arguments. torch.compile traces this, and sizes may then be symbols.


def read(function: str, input: Tensor, arguments: tuple[Any, ...]) -> RegionPooling:
    """`arguments` are the output size, the scale, the sampling ratio and whether corners are aligned."""
    output_size, spatial_scale, sampling_ratio, aligned = arguments
    reduction = Reduction.MAX if function == "roi_pool" else Reduction.MEAN
    check_dense(function, "input", input)
    if input.dim() not in ((4,) if reduction.selects else (3, 4, 5)):
        forms = "(N, C, H, W)" if reduction.selects else "(N, C, L), (N, C, H, W) or (N, C, D, H, W)"
        raise RuntimeError(f"{function}: input has shape {tuple(input.shape)}, but it must be {forms}")
    _check_dtype(function, input.dtype)
    reader = Reader(function, input.shape[2:])
    scale = reader.real("spatial_scale", spatial_scale, spatial_scale)
    if not -math.inf < scale < math.inf:
        raise ValueError(reader.complaint("spatial_scale", spatial_scale, "it must be finite"))
    bins = enumerate(reader.entries("output_size", output_size))
    return RegionPooling(
        function,
        reduction,
        tuple([reader.bounded("output_size", output_size, count, axis, 0) for axis, count in bins]),
        scale,
        max(reader.integer("sampling_ratio", sampling_ratio, sampling_ratio), 0),
        reader.flag("aligned", aligned),
        tuple(input.shape),
        bool(input.stride(1) == 1 and input.stride(-1) != 1),
    )


def check_boxes(function: str, input: Tensor, boxes: Any) -> None:
    """Checks their form. What they hold is for the back end to check."""
    corners = 2 * (input.dim() - 2)
    if isinstance(boxes, Tensor):
        _check_rows(function, "boxes", boxes, input, 1 + corners)
        return
    if not isinstance(boxes, (list, tuple)):
        raise TypeError(f"{function}: boxes is {describe(boxes)}, but it must be a tensor or a list of them")
    for image, rows in enumerate(boxes):
        _check_rows(function, f"boxes[{image}]", rows, input, corners)
        if surely(image >= input.shape[0]) and surely(rows.shape[0] > 0):
            raise IndexError(
                f"{function}: row 0 of boxes[{image}] is a box in image {image}, "
                f"but input has a batch of {input.shape[0]}"
            )


def _check_rows(function: str, name: str, rows: Tensor, input: Tensor, columns: int) -> None:
    check_dense(function, name, rows)
    if rows.dim() != 2 or rows.shape[1] != columns:
        corners = [f"{axis}{corner}" for corner in "12" for axis in "xyz"[: columns // 2]]
        fields = ", ".join(["image"] * (columns % 2) + corners)
        raise RuntimeError(
            f"{function}: {name} has shape {tuple(rows.shape)}, but it must be (K, {columns}): "
            f"each row, from row 0 on, is ({fields})"
        )
    if rows.device != input.device:
        raise RuntimeError(f"{function}: {name} is on {rows.device}, but input is on {input.device}")
    wanted = coordinate_dtype(input.dtype)
    # Under autocast, the layer that made the boxes chose their dtype.
    if rows.dtype not in (input.dtype, wanted) and not (
        coordinate_dtype(rows.dtype) == wanted and torch.is_autocast_enabled(input.device.type)
    ):
        allowed = str(wanted) if wanted == input.dtype else f"{input.dtype} or {wanted}"
        raise RuntimeError(
            f"{function}: {name} has dtype {rows.dtype}, but with input of {input.dtype} it must be {allowed}"
        )
