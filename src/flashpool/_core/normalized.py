"""A batch norm, a ReLU or none, and a maximum over windows, as one operation.

The normalized tensor is as large as the input. Done apart, the three would write it twice, and keep it for
backward. Done together, it exists only a piece at a time.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from flashpool._core import operations
from flashpool._core.contract import AnyOperation, Operand, Purpose, Role, Slot, Slots, fill_slots
from flashpool._core.geometry import Kind
from flashpool._core.operations import GRADIENT, INPUT, INPUT_GRADIENT, MASK, POOLED, Operation
from flashpool._core.pooling import Pooling
from flashpool._core.problem import Problem
from flashpool._core.reductions import FLOATS, Reduction
from flashpool._core.validation import resolve as resolve_windows

# Each of these has an entry for each channel. The first two are not differentiated: where they are the
# batch's own, what flows through them is part of the input's gradient.
MEAN, VARIANCE = Operand("mean", Role.GUIDE), Operand("variance", Role.GUIDE)
WEIGHT, BIAS = Operand("weight", Role.DATA), Operand("bias", Role.DATA)
WEIGHT_GRADIENT, BIAS_GRADIENT = Operand("weight_gradient", Role.DATA), Operand("bias_gradient", Role.DATA)
NORM = MEAN, VARIANCE, WEIGHT, BIAS

WINNERS = Operand("winners", Role.MASK, optional=True)
"""The mask, which is absent if tied elements share the gradient."""


class NormalizedOperation(AnyOperation):
    MOMENTS = "batch_moments", Purpose.AUXILIARY, (INPUT,), (MEAN, VARIANCE)
    POOL = "normalized_pool", Purpose.FORWARD, (INPUT, *NORM), (POOLED,)
    POOL_WITH_MASK = "normalized_pool_with_mask", Purpose.FORWARD, (INPUT, *NORM), (POOLED, MASK)
    BACKWARD = (
        "normalized_backward",
        Purpose.BACKWARD,
        (GRADIENT, INPUT, *NORM, WINNERS),
        (INPUT_GRADIENT, WEIGHT_GRADIENT, BIAS_GRADIENT),
    )


WINDOW_FIELDS = "kind", "kernel", "stride", "padding", "dilation", "outputs", "ceil_mode", "sizes"


class NormalizedPooling(NamedTuple):
    """A call without its tensors. The fields from `kind` to `channels_last` are those of a `Pooling`."""

    function: str
    kind: Kind
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    outputs: Sequence[int]
    ceil_mode: bool
    sizes: Sequence[int]
    channels_last: bool
    epsilon: float
    of_batch: bool  # the mean and variance are the input's own, as in training
    rectified: bool  # a ReLU follows the norm
    shares_ties: bool  # as `amax` does. Each window must then span an axis whole, or not at all

    @property
    def pooling(self) -> Pooling:
        windows = {name: getattr(self, name) for name in WINDOW_FIELDS}
        return Pooling(self.function, Reduction.MAX, channels_last=self.channels_last, **windows)


class NormalizedProblem(NamedTuple):
    windows: Problem  # whose planes are a batch and its channels
    epsilon: float
    of_batch: bool
    rectified: bool
    shares_ties: bool

    @property
    def groups(self) -> str:
        return "normalized"

    @property
    def dtype(self) -> torch.dtype:
        return self.windows.dtype

    @property
    def device(self) -> torch.device:
        return self.windows.device

    def slots(self, operation: AnyOperation) -> Slots:
        return fill_slots(operation, self._slot)

    def _slot(self, operand: Operand) -> Slot | None:
        if operand in (*NORM, WEIGHT_GRADIENT, BIAS_GRADIENT):
            return Slot((self.windows.channels,), (1,), channel_dtype(self.dtype), operand)
        if operand == WINNERS:
            return None if self.shares_ties else self.windows.form(operations.MASK)
        return self.windows.form(operand)

    def filler(self, result: Slot) -> float:
        return math.nan if result.operand in (MEAN, VARIANCE) else 0


def channel_dtype(dtype: torch.dtype) -> torch.dtype:
    """What the norm of such an input is computed in, and the dtype of its parameters."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def resolve(
    settings: NormalizedPooling, planes: Sequence[int], dtype: torch.dtype, device: torch.device
) -> NormalizedProblem:
    function = settings.function
    if dtype not in FLOATS or len(planes) != 2:
        raise RuntimeError(
            f"{function}: input is {dtype} with {len(planes)} dimensions before its planes, "
            "but it must hold floats and have a batch and channels"
        )
    windows = resolve_windows(Operation.POOL_WITH_MASK, settings.pooling, planes, dtype, device)
    return NormalizedProblem(
        windows, settings.epsilon, settings.of_batch, settings.rectified, settings.shares_ties
    )
