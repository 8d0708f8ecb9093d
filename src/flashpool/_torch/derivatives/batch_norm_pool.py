"""The fused batch norm and pool as operators, and the call that the compile back end makes of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashpool._core.batch_norm_pool import BatchNormMax, BatchNormPoolOperation
from flashpool._core.call import Call
from flashpool._core.reductions import Max
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.validation import is_channels_last
from flashpool._torch.decompositions.batch_norm_pool import Linearized, by_channel, moments
from flashpool._torch.operators import apply, define, on_operands
from flashpool._torch.rules import Operands, Rules
from flashpool._torch.tensors import form_of


class BatchNorm(NamedTuple):
    """The arguments of `torch.nn.functional.batch_norm` after its input."""

    running_mean: Any
    running_var: Any
    weight: Any = None
    bias: Any = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


def fused_pool(
    input: Tensor, norm: BatchNorm, rectified: bool, maximum: Call, shares_ties: bool = False
) -> Any:
    """The call `maximum` on the normalized input. It updates the running statistics."""
    # PyTorch's norm answers a signal in the default layout, whichever it was given.
    channels_last = maximum.groups.rank > 1 and is_channels_last(form_of(maximum.function, input), maximum)
    fused = BatchNormMax(
        epsilon=float(norm.eps), of_batch=norm.training, rectified=rectified, shares_ties=shares_ties
    )
    call = Call(f"batch_norm_{maximum.function}", maximum.groups._replace(channels_last=channels_last), fused)
    dtype = torch.promote_types(input.dtype, torch.float32)
    if norm.training:
        mean, variance = apply(BatchNormPoolOperation.MOMENTS, call, input.detach())
        count = input.numel() // input.shape[1]
        _update(norm.running_mean, mean, norm.momentum)
        _update(norm.running_var, variance * (count / (count - 1)), norm.momentum)
    else:
        mean, variance = norm.running_mean.to(dtype), norm.running_var.to(dtype)
    weight = torch.ones_like(mean) if norm.weight is None else norm.weight.to(dtype)
    bias = torch.zeros_like(mean) if norm.bias is None else norm.bias.to(dtype)
    return apply(BatchNormPoolOperation.POOL, call, input, mean, variance, weight, bias)


def _update(running: Tensor | None, current: Tensor, momentum: float) -> None:
    # As PyTorch's norm does, this hides the write from autograd. An earlier call of the same module may have
    # saved the buffer, and its backward would refuse to run.
    if running is not None:
        running.data.copy_(torch.lerp(running.data.to(current.dtype), current, momentum))


class BatchNormPoolRules(Rules):
    """Only the pool is differentiated: its moments come from a detached input, and `transpose` turns to
    PyTorch's operators when a gradient is to be differentiated again."""

    operations = BatchNormPoolOperation

    def recorded(self, operation: Any, call: Any) -> Any:
        if operation in (BatchNormPoolOperation.MOMENTS, BatchNormPoolOperation.BACKWARD):
            raise RuntimeError(f"{call.function}: the operator {operation.value} has no derivative")
        needs_winners = operation is BatchNormPoolOperation.POOL and not call.reduction.shares_ties
        return BatchNormPoolOperation.POOL_WITH_WINNERS if needs_winners else operation

    def saves(self, operation: Any, call: Any, operands: Operands, results: Sequence[Any]) -> Operands:
        return *operands, results[1] if operation is BatchNormPoolOperation.POOL_WITH_WINNERS else None

    def _linearized(self, call: Any, saved: Operands) -> Linearized:
        input, mean, variance, weight, bias, _ = saved
        problem = BatchNormPoolOperation.POOL.resolve(on_operands(call, saved))
        return Linearized.at(
            problem, input, *(moments(input) if call.reduction.of_batch else (mean, variance)), weight, bias
        )

    def transpose(
        self,
        operation: Any,
        call: Any,
        saved: Operands,
        gradient: Tensor,
        wanted: Sequence[bool],
    ) -> Operands:
        if not torch.is_grad_enabled():
            found = apply(BatchNormPoolOperation.BACKWARD, call, gradient, *saved)
        elif call.reduction.shares_ties:
            norm = self._linearized(call, saved)
            found = norm.gradients(gradient * norm.shares)
        else:
            routed = apply(Operation.BACKWARD, call.of(Max()), gradient, saved[-1])
            found = self._linearized(call, saved).gradients(routed)
        return found[0], None, None, *found[1:]

    def tangent(self, operation: Any, call: Any, saved: Operands, tangents: Operands) -> Any:
        norm, input = self._linearized(call, saved), saved[0]
        of_input, _, _, of_weight, of_bias = (
            torch.zeros_like(primal) if tangent is None else tangent
            for primal, tangent in zip(saved, tangents, strict=False)
        )
        large = norm.through_norm(of_input.to(of_bias.dtype))
        large = norm.through_relu(
            large + norm.standard * by_channel(of_weight, input) + by_channel(of_bias, input)
        )
        if call.reduction.shares_ties:
            return (large * norm.shares).sum(norm.spanned, keepdim=True).to(input.dtype)
        winners = apply(Operation.LOCATE, call.of(Max()), saved[-1])
        return large.flatten(2).gather(2, winners.flatten(2)).view(winners.shape).to(input.dtype)


define(BatchNormPoolRules())
