"""The fused batch norm and pool in PyTorch's operators: the fallback, and the higher derivatives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from flashpool._core.batch_norm_pool import BatchNormPoolOperation, BatchNormPoolProblem
from flashpool._core.contract import Plan
from flashpool._core.windows.operations import Operation
from flashpool._torch.decompositions import windows
from flashpool._torch.tensors import TORCH_DTYPES


def _all_but_channels(tensor: Tensor) -> tuple[int, ...]:
    return 0, *range(2, tensor.dim())


def moments(input: Tensor) -> tuple[Tensor, Tensor]:
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, _all_but_channels(input), correction=0)
    return mean, variance


def by_channel(entries: Tensor, like: Tensor) -> Tensor:
    return entries.reshape(-1, *[1] * (like.dim() - 2))


class Linearized(NamedTuple):
    """The norm and its ReLU at one input. Autograd can differentiate all of this to any order."""

    problem: BatchNormPoolProblem
    standard: Tensor  # the input with a mean of 0 and a variance of 1
    scale: Tensor
    values: Tensor  # what is pooled

    @staticmethod
    def at(problem: BatchNormPoolProblem, input: Tensor, *norm: Tensor) -> "Linearized":
        mean, variance, weight, bias = (by_channel(entries, input) for entries in norm)
        inverse = (variance + problem.reduction.epsilon).rsqrt()
        standard = (input - mean) * inverse
        values = (standard * weight + bias).to(input.dtype)
        return Linearized(
            problem, standard, weight * inverse, values.relu() if problem.reduction.rectified else values
        )

    def through_relu(self, large: Tensor) -> Tensor:
        return large.masked_fill(self.values <= 0, 0) if self.problem.reduction.rectified else large

    def through_norm(self, large: Tensor) -> Tensor:
        """Multiplies by the norm's Jacobian, which is symmetric, so this serves gradients and tangents."""
        if self.problem.reduction.of_batch:
            mean = partial(torch.mean, dim=_all_but_channels(large), keepdim=True)
            large = large - mean(large) - self.standard * mean(large * self.standard)
        return large * self.scale

    @property
    def spanned(self) -> list[int]:
        """The dimensions that a window spans, if ties are shared. Any other has a window for each element."""
        axes = self.problem.windows.axes[-self.problem.windows.rank :]
        return [2 + number for number, axis in enumerate(axes) if axis.outputs == 1]

    @property
    def shares(self) -> Tensor:
        """Each element's part of its window's gradient, if ties are shared."""
        values = self.values.detach()
        wins = (values == values.amax(self.spanned, keepdim=True)).to(self.standard.dtype)
        return wins / wins.sum(self.spanned, keepdim=True)

    def gradients(self, routed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Those of the input, the weight and the bias, given that of the values."""
        routed, dimensions = self.through_relu(routed.to(self.standard.dtype)), _all_but_channels(routed)
        of_input = self.through_norm(routed).to(self.values.dtype)
        return of_input, (routed * self.standard).sum(dimensions), routed.sum(dimensions)


def _on_windows(operation: Operation, problem: BatchNormPoolProblem, *operands: Tensor) -> list[Tensor]:
    slots = operation.slots(problem.windows)[1]
    results = [operands[0].new_empty(slot.shape, dtype=TORCH_DTYPES[slot.dtype]) for slot in slots]
    windows.plan(operation, problem.windows).run(*operands, *results)
    return results


def _pool(operation: Operation, problem: BatchNormPoolProblem, *operands: Tensor) -> list[Tensor]:
    return _on_windows(operation, problem, Linearized.at(problem, *operands).values)


def _backward(problem: BatchNormPoolProblem, gradient: Tensor, *operands: Tensor) -> Sequence[Tensor]:
    norm = Linearized.at(problem, *operands[:5])
    if problem.reduction.shares_ties:
        return norm.gradients(gradient * norm.shares)
    return norm.gradients(*_on_windows(Operation.BACKWARD, problem, gradient, operands[5]))


_COMPOSITIONS: dict[BatchNormPoolOperation, Callable[..., Sequence[Tensor]]] = {
    BatchNormPoolOperation.MOMENTS: lambda problem, input: moments(input),
    BatchNormPoolOperation.POOL: partial(_pool, Operation.POOL),
    BatchNormPoolOperation.POOL_WITH_WINNERS: partial(_pool, Operation.POOL_WITH_WINNERS),
    BatchNormPoolOperation.BACKWARD: _backward,
}


def plan(operation: BatchNormPoolOperation, problem: BatchNormPoolProblem) -> Plan:
    count = len(operation.slots(problem)[0])

    def run(*tensors: Tensor) -> None:
        values = _COMPOSITIONS[operation](problem, *[tensor.detach() for tensor in tensors[:count]])
        for result, value in zip(tensors[count:], values, strict=True):
            result.copy_(value)

    return Plan(f"aten.{operation.value}", run)
