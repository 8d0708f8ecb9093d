"""Takes a call of `roi_align` or `roi_pool` to its result."""

from typing import Any

import torch
from torch import Tensor

from flashpool._core import regions
from flashpool._core.arguments import describe
from flashpool._core.call import Call, Reading
from flashpool._core.forms import Form
from flashpool._core.geometry import statically_true
from flashpool._core.regions import RegionOperation
from flashpool._torch import private
from flashpool._torch.decompositions import bins
from flashpool._torch.library import TENSORS
from flashpool._torch.tensors import HALVES, check_dense, check_storage, form_of


def call(function: str, input: Tensor, boxes: Any, arguments: tuple[Any, ...]) -> Any:
    """`arguments` are the output size, the scale, the sampling ratio and whether corners are aligned."""
    is_pair = input is not None and boxes is not None
    if is_pair and (prepared := TENSORS.find(_read_rows, (function, *arguments), input, boxes)):
        return prepared.run(input, (boxes.detach() if boxes.requires_grad else boxes,))
    return TENSORS.compute(
        RegionOperation.POOL, read(function, input, boxes, arguments), input, as_rows(input, boxes)
    )


def _read_rows(arguments: tuple[Any, ...], input: Form, boxes: Form) -> Reading:
    """Boxes of another dtype or device are left for `read` to convert or refuse."""
    fits = boxes.dtype is regions.coordinate_dtype(input.dtype) and boxes.device == input.device
    return regions.read(arguments, input, boxes)._replace(converts=not fits)


def read(function: str, input: Tensor, boxes: Any, arguments: tuple[Any, ...]) -> Call:
    check_dense(function, "input", input)
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        with private.paused_trace():
            return read(function, input, boxes, arguments)
    reading = regions.read((function, *arguments), form_of(function, input))
    check_boxes(function, input, boxes)
    check_storage(function, "input", input)
    return reading.call


def coordinate_dtype(dtype: torch.dtype) -> torch.dtype:
    """As `regions.coordinate_dtype`."""
    return torch.float32 if dtype in HALVES else dtype


def as_rows(input: Tensor, boxes: Any) -> Tensor:
    """The boxes as the operators take them."""
    dtype = coordinate_dtype(input.dtype)
    if isinstance(boxes, Tensor):
        return boxes.detach().to(dtype)
    if not boxes:
        return input.new_empty((0, 2 * input.dim() - 3), dtype=dtype)
    return bins.as_rows(list(boxes), dtype).detach()


def check_boxes(function: str, input: Tensor, boxes: Any) -> None:
    """Checks their form. What they hold is for the kernels to check."""
    corners = 2 * (input.dim() - 2)
    if isinstance(boxes, Tensor):
        _check_rows(function, "boxes", boxes, input, 1 + corners)
        return
    if not isinstance(boxes, (list, tuple)):
        raise TypeError(f"{function}: boxes is {describe(boxes)}, but it must be a tensor or a list of them")
    for image, rows in enumerate(boxes):
        _check_rows(function, f"boxes[{image}]", rows, input, corners)
        if statically_true(image >= input.shape[0]) and statically_true(rows.shape[0] > 0):
            raise IndexError(
                f"{function}: row 0 of boxes[{image}] is a box in image {image}, "
                f"but input has a batch of {input.shape[0]}"
            )


def _check_rows(function: str, name: str, rows: Tensor, input: Tensor, columns: int) -> None:
    check_dense(function, name, rows)
    regions.check_rows(function, name, form_of(function, rows), columns)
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
    check_storage(function, "boxes", rows)
