"""The fused batch norm and pool as operators, and the call that the compile back end makes of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashpool._backends.aten.normalized import Linearized, by_channel, moments
from flashpool._core import normalized
from flashpool._core.normalized import (
    WINDOW_FIELDS,
    NormalizedOperation,
    NormalizedPooling,
    NormalizedProblem,
    channel_dtype,
)
from flashpool._core.operations import Operation
from flashpool._core.pooling import Pooling
from flashpool._core.validation import is_channels_last
from flashpool._runtime.groups import Groups, Operands
from flashpool._runtime.operators import apply, define


class BatchNorm(NamedTuple):
    """The arguments of `torch.nn.functional.batch_norm` after its input."""

    running_mean: Any
    running_var: Any
    weight: Any = None
    bias: Any = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


def normalized_pool(
    input: Tensor, norm: BatchNorm, rectified: bool, pooling: Pooling, shares_ties: bool = False
) -> Any:
    """The maxima over `pooling`'s windows of the normalized input. It updates the running statistics."""
    # PyTorch's norm answers a signal in the default layout, whichever it was given.
    channels_last = pooling.rank > 1 and is_channels_last(input, pooling)
    windows = [getattr(pooling, name) for name in WINDOW_FIELDS]
    options = float(norm.eps), norm.training, rectified, shares_ties
    settings = NormalizedPooling(f"batch_norm_{pooling.function}", *windows, channels_last, *options)  # type: ignore[call-arg]
    dtype = channel_dtype(input.dtype)
    if norm.training:
        mean, variance = apply(NormalizedOperation.MOMENTS, settings, input.detach())
        count = input.numel() // input.shape[1]
        _update(norm.running_mean, mean, norm.momentum)
        _update(norm.running_var, variance * (count / (count - 1)), norm.momentum)
    else:
        mean, variance = norm.running_mean.to(dtype), norm.running_var.to(dtype)
    weight = torch.ones_like(mean) if norm.weight is None else norm.weight.to(dtype)
    bias = torch.zeros_like(mean) if norm.bias is None else norm.bias.to(dtype)
    return apply(NormalizedOperation.POOL, settings, input, mean, variance, weight, bias)


def _update(running: Tensor | None, current: Tensor, momentum: float) -> None:
    # As PyTorch's norm does, this hides the write from autograd. An earlier call of the same module may have
    # saved the buffer, and its backward would refuse to run.
    if running is not None:
        running.data.copy_(torch.lerp(running.data.to(current.dtype), current, momentum))


class NormalizedGroups(Groups):
    """Only the pool is differentiated: its moments come from a detached input, and `transpose` turns to
    PyTorch's operators when a gradient is to be differentiated again."""

    operations, settings = NormalizedOperation, NormalizedPooling

    def describe(self, operation: Any, settings: NormalizedPooling, operands: Operands) -> tuple[Any, ...]:
        first = operands[0]
        return tuple(first.shape[: -len(settings.sizes)]), first.dtype, first.device

    def resolve(self, operation: Any, settings: NormalizedPooling, *description: Any) -> NormalizedProblem:
        return normalized.resolve(settings, *description)

    def record(
        self, operation: Any, settings: NormalizedPooling, operands: Operands, derivable: Callable[..., Any]
    ) -> Any:
        if operation in (NormalizedOperation.MOMENTS, NormalizedOperation.BACKWARD):
            raise RuntimeError(f"{settings.function}: the operator {operation.value} has no derivative")
        if operation is NormalizedOperation.POOL and not settings.shares_ties:
            return derivable(NormalizedOperation.POOL_WITH_MASK, settings, operands)[0]
        return derivable(operation, settings, operands)

    def saves(self, operation: Any, settings: Any, operands: Operands, results: Any) -> Operands:
        return *operands, results[1] if operation is NormalizedOperation.POOL_WITH_MASK else None

    def _linearized(self, settings: NormalizedPooling, saved: Operands) -> Linearized:
        input, mean, variance, weight, bias, _ = saved
        problem = self.resolve(None, settings, *self.describe(None, settings, saved))
        return Linearized.at(
            problem, input, *(moments(input) if settings.of_batch else (mean, variance)), weight, bias
        )

    def transpose(
        self,
        operation: Any,
        settings: NormalizedPooling,
        saved: Operands,
        gradient: Tensor,
        wanted: Sequence[bool],
    ) -> Operands:
        if not torch.is_grad_enabled():
            found = apply(NormalizedOperation.BACKWARD, settings, gradient, *saved)
        elif settings.shares_ties:
            norm = self._linearized(settings, saved)
            found = norm.gradients(gradient * norm.shares)
        else:
            routed = apply(Operation.BACKWARD, settings.pooling, gradient, saved[-1])
            found = self._linearized(settings, saved).gradients(routed)
        return found[0], None, None, *found[1:]

    def tangent(
        self, operation: Any, settings: NormalizedPooling, saved: Operands, tangents: Operands
    ) -> Any:
        norm, input = self._linearized(settings, saved), saved[0]
        of_input, _, _, of_weight, of_bias = (
            torch.zeros_like(primal) if tangent is None else tangent
            for primal, tangent in zip(saved, tangents, strict=False)
        )
        large = norm.through_norm(of_input.to(of_bias.dtype))
        large = norm.through_relu(
            large + norm.standard * by_channel(of_weight, input) + by_channel(of_bias, input)
        )
        if settings.shares_ties:
            return (large * norm.shares).sum(norm.spanned, keepdim=True).to(input.dtype)
        winners = apply(Operation.LOCATE, settings.pooling, saved[-1])
        return large.flatten(2).gather(2, winners.flatten(2)).view(winners.shape).to(input.dtype)


define(NormalizedGroups())
