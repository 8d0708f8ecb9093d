"""Takes a call of `roi_align` or `roi_pool` to its result.

Inference on plain tensors is read once, and found again by one look-up. Any other call is read afresh.
"""

import marshal
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from flashpool._backends.aten import bins, recorded_regions
from flashpool._core import private, regions
from flashpool._core.private import is_plain
from flashpool._core.regions import RegionOperation, RegionPooling
from flashpool._core.tensors import check_storage
from flashpool._runtime import dispatch, operators
from flashpool._runtime.dispatch import backend_setting, isa_setting
from flashpool._runtime.launcher import Launcher
from flashpool._runtime.prepared import holds_bytes, key_of
from flashpool._runtime.regions import pool


def call(function: str, input: Tensor, boxes: Any, arguments: tuple[Any, ...]) -> Tensor:
    """`arguments` are those of `regions.read`."""
    if is_plain(input) and is_plain(boxes) and not (input.requires_grad and torch.is_grad_enabled()):
        launcher = _find(function, input, boxes, arguments)
        if launcher is not None:
            return launcher(input, boxes)[0]
    with private.paused_trace() if torch.jit.is_tracing() else nullcontext():  # type: ignore[attr-defined]
        pooling = read(function, input, boxes, arguments)
    rows = as_rows(input, boxes)
    if private.MISSING:
        dispatch.leave_to_pytorch(function, private.MISSING)
    if private.is_saving_graph() or private.MISSING:
        return recorded_regions.record(pooling, input, rows)
    return pool(pooling, input, rows)


def read(function: str, input: Tensor, boxes: Any, arguments: tuple[Any, ...]) -> RegionPooling:
    pooling = regions.read(function, input, arguments)
    regions.check_boxes(function, input, boxes)
    check_storage(function, "input", input)
    for rows in [boxes] if isinstance(boxes, Tensor) else boxes:
        check_storage(function, "boxes", rows)
    return pooling


def as_rows(input: Tensor, boxes: Any) -> Tensor:
    """The boxes as the operators take them."""
    dtype = regions.coordinate_dtype(input.dtype)
    if isinstance(boxes, Tensor):
        return boxes.detach().to(dtype)
    if not boxes:
        return input.new_empty((0, 2 * input.dim() - 3), dtype=dtype)
    return bins.as_rows(list(boxes), dtype).detach()


def _find(function: str, input: Tensor, boxes: Tensor, arguments: tuple[Any, ...]) -> Launcher | None:
    """None if the call has an unusual argument, or its boxes need converting or refusing."""
    key, dtype, device = key_of(arguments), input.dtype, input.device
    if key is None or boxes.dtype is not regions.coordinate_dtype(dtype) or boxes.device != device:
        return None
    environment = backend_setting(), isa_setting()
    return _prepare(function, key, input.shape, input.stride(), boxes.shape, dtype, device, environment)


@dispatch.cached
def _prepare(
    function: str,
    key: bytes,
    shape: torch.Size,
    strides: tuple[int, ...],
    boxes: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    environment: object,
) -> Launcher | None:
    arguments = marshal.loads(key)
    if holds_bytes(arguments):
        return None
    form = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    pooling = read(function, form, form.new_empty(boxes, dtype=regions.coordinate_dtype(dtype)), arguments)
    return operators.launcher(RegionOperation.POOL, pooling, (boxes[0], dtype, device, False))
