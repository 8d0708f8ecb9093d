"""A batch norm, a ReLU or none, and a maximum over windows, as one reduction with operations of its own.

The normalized tensor is as large as the input. Done apart, the three would write it twice, and keep it for
backward. Done together, it exists only a piece at a time.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from flashpool._core.call import Call
from flashpool._core.contract import AnyOperation, Operand, Purpose, Role, Slot
from flashpool._core.dtypes import FLOATS, DType
from flashpool._core.forms import Device
from flashpool._core.reductions import Max, Reduction
from flashpool._core.windows import validation
from flashpool._core.windows.operands import GRADIENT, INPUT, INPUT_GRADIENT, POOLED, WINNERS
from flashpool._core.windows.problem import WindowProblem

# Each of these has an entry for each channel. The first two are not differentiated: where they are the
# batch's own, what flows through them is part of the input's gradient.
MEAN, VARIANCE = Operand("mean", Role.GUIDE), Operand("variance", Role.GUIDE)
WEIGHT, BIAS = Operand("weight", Role.DATA), Operand("bias", Role.DATA)
WEIGHT_GRADIENT, BIAS_GRADIENT = Operand("weight_gradient", Role.DATA), Operand("bias_gradient", Role.DATA)
NORM = MEAN, VARIANCE, WEIGHT, BIAS

SAVED = Operand("winners", Role.WINNERS, optional=True)
"""The winners, which are absent if tied elements share the gradient."""


class BatchNormPoolOperation(AnyOperation):
    MOMENTS = "batch_moments", Purpose.AUXILIARY, (INPUT,), (MEAN, VARIANCE)
    POOL = "normalized_pool", Purpose.FORWARD, (INPUT, *NORM), (POOLED,)
    POOL_WITH_WINNERS = "normalized_pool_with_mask", Purpose.FORWARD, (INPUT, *NORM), (POOLED, WINNERS)
    BACKWARD = (
        "normalized_backward",
        Purpose.BACKWARD,
        (GRADIENT, INPUT, *NORM, SAVED),
        (INPUT_GRADIENT, WEIGHT_GRADIENT, BIAS_GRADIENT),
    )

    def resolve(self, call: Call) -> "BatchNormPoolProblem":
        first, reduction = call.forms[0], call.reduction
        assert first is not None and isinstance(reduction, BatchNormMax)
        if first.dtype not in FLOATS or first.ndim != call.groups.rank + 2:
            raise RuntimeError(
                f"{call.function}: input is {first.dtype} with {first.ndim - call.groups.rank} dimensions "
                "before its planes, but it must hold floats and have a batch and channels"
            )
        return BatchNormPoolProblem(validation.resolve(call.of(Max()), first, keeps_winners=True), reduction)


@dataclass(frozen=True, kw_only=True)
class BatchNormMax(Reduction):
    epsilon: float
    of_batch: bool  # the mean and variance are the input's own, as in training
    rectified: bool  # a ReLU follows the norm
    shares_ties: bool  # as `amax` does. Each window must then span an axis whole, or not at all


class BatchNormPoolProblem(NamedTuple):
    windows: WindowProblem  # the maximum alone, whose planes are a batch and its channels
    reduction: BatchNormMax

    @property
    def kind(self) -> str:
        return "batch_norm_pool"

    @property
    def dtype(self) -> DType:
        return self.windows.dtype

    @property
    def device(self) -> Device:
        return self.windows.device

    def slot(self, operand: Operand) -> Slot | None:
        if operand in (*NORM, WEIGHT_GRADIENT, BIAS_GRADIENT):
            return Slot((self.windows.channels,), (1,), channel_dtype(self.dtype), operand)
        if operand == SAVED:
            return None if self.reduction.shares_ties else self.windows.form(WINNERS)
        return self.windows.form(operand)

    def filler(self, result: Slot) -> float:
        return math.nan if result.operand in (MEAN, VARIANCE) else 0


def channel_dtype(dtype: DType) -> DType:
    """What the norm of such an input is computed in, and the dtype of its parameters."""
    return DType.float64 if dtype is DType.float64 else DType.float32
