"""Takes a call of `roi_align` or `roi_pool` to its result.

A call on plain tensors is read once, and found again by one look-up. Any other call is read afresh.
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


class _PreparedRegions:
    """A validated call on plain tensors of one form. It plans each operation on first use."""

    def __init__(self, pooling: RegionPooling, boxes: int, dtype: torch.dtype, device: torch.device) -> None:
        self.pooling, self._description = pooling, (boxes, dtype, device)
        self._launchers: dict[RegionOperation, Launcher] = {}

    def launcher(self, operation: RegionOperation) -> Launcher:
        if operation not in self._launchers:
            has_winners = operation is RegionOperation.BACKWARD and self.pooling.reduction.selects
            description = *self._description, has_winners
            self._launchers[operation] = operators.launcher(operation, self.pooling, description)
        return self._launchers[operation]


class FlashRegions(private.SingleLevelFunction):
    """A training step without a look-up. Anything beyond a plain first derivative goes to the operators."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, boxes: Tensor, prepared: _PreparedRegions) -> Tensor:
        selects, ctx.prepared = prepared.pooling.reduction.selects, prepared
        operation = RegionOperation.POOL_WITH_WINNERS if selects else RegionOperation.POOL
        pooled, *winners = prepared.launcher(operation)(input, boxes)
        ctx.save_for_backward(boxes, *winners)
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        prepared, operands = ctx.prepared, (gradient, *ctx.saved_tensors)
        if torch.is_grad_enabled() or not all(map(is_plain, operands)):
            return operators.apply(RegionOperation.BACKWARD, prepared.pooling, *operands), None, None
        return prepared.launcher(RegionOperation.BACKWARD)(*operands)[0], None, None


def call(function: str, input: Tensor, boxes: Any, arguments: tuple[Any, ...]) -> Tensor:
    """`arguments` are those of `regions.read`."""
    if is_plain(input) and is_plain(boxes) and (prepared := _find(function, input, boxes, arguments)):
        if input.requires_grad and torch.is_grad_enabled():
            return FlashRegions.apply(input, boxes.detach() if boxes.requires_grad else boxes, prepared)  # type: ignore[no-any-return]
        return prepared.launcher(RegionOperation.POOL)(input, boxes)[0]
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


def _find(function: str, input: Tensor, boxes: Tensor, arguments: tuple[Any, ...]) -> _PreparedRegions | None:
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
) -> _PreparedRegions | None:
    arguments = marshal.loads(key)
    if holds_bytes(arguments):
        return None
    form = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    pooling = read(function, form, form.new_empty(boxes, dtype=regions.coordinate_dtype(dtype)), arguments)
    return _PreparedRegions(pooling, boxes[0], dtype, device)
