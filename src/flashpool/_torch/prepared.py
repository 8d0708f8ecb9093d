"""A prepared call on plain tensors, with its training step."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from flashpool._core.call import Reading
from flashpool._core.contract import Role
from flashpool._core.forms import Form
from flashpool._core.windows.operations import Operation
from flashpool._engine.launcher import Launcher
from flashpool._engine.prepared import Prepared, planned
from flashpool._torch.autograd import Step, recorder, records_gradients
from flashpool._torch.launcher import TensorLauncher
from flashpool._torch.operators import apply
from flashpool._torch.rules import RULES
from flashpool._torch.switch import accelerators
from flashpool._torch.tensors import check_storage, dtype_of, span

Signature = tuple[Any, ...]
"""A tensor's shape, strides, dtype and `place`, as PyTorch gives them: quicker to get than its `Form`."""

_CPU = torch.device("cpu")


def place(tensor: Tensor) -> tuple[torch.device, tuple[str, ...]]:
    """Where a tensor is, unless `tensor.is_cpu` stands for this, and what decides its kernels there."""
    return tensor.device, accelerators()


def form_from(function: str, signature: Signature) -> Form:
    shape, strides, dtype, where = signature
    return Form(shape, dtype_of(function, dtype), _CPU if where is True else where[0], strides)


class PreparedTensors(Prepared):
    def __init__(self, reading: Reading) -> None:
        super().__init__(reading, TensorLauncher)
        self.rules, self.with_indices = RULES[reading.operation], reading.with_indices
        self._bytes = span(self.input.shape, self.input.strides) * self.input.dtype.itemsize
        self._record = recorder(self.call.function)
        present = [each for each in reading.operation.operands if self.problem.slot(each)]
        self._present = frozenset([each.name for each in present])
        self._has_weights = any(each.role is Role.DATA for each in present[1:])
        self._is_composed = self.call.reduction.interpolates
        self._is_single = len(reading.operation.results) == 1 and not self.with_indices

    def run(self, input: Tensor, others: tuple[Tensor, ...] = ()) -> Any:
        if not others:  # With others, the launcher checks every operand.
            if input.storage_offset() or input.untyped_storage().nbytes() < self._bytes:
                check_storage(self.call.function, "input", input)
        elif self._has_weights:  # They may want a gradient too.
            return self._apply(input, others)
        if input.requires_grad and records_gradients():
            if self._is_composed:
                return self._apply(input, others)
            return self._record(self._step, input, *others)
        if self._is_single:
            return self.forward(input, *others)[0] if others else self.forward.one(input)
        return self._both(self.forward(input, *others) if others else self.forward.two(input), others)

    def uses_own_kernels(self, training: bool) -> bool:
        """Whether flashpool's kernels take every operation of the call. Asking compiles them."""
        needed = [self._recorded, self._backward] if training else [self.forward]
        needed += [self._locate] if self.with_indices else []
        return all(launcher.choice.backend != "torch" for launcher in needed)

    def _apply(self, input: Tensor, others: Sequence[Tensor]) -> Any:
        operation = self.reading.operation
        return apply(operation, self.call, *self._in_places(operation, (input, *others)))

    def _both(self, results: Sequence[Tensor], others: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return results[0], self._locate.one(results[1], *others) if self.with_indices else results[1]

    def _in_places(self, operation: Any, present: Sequence[Any]) -> list[Any]:
        """The operands that the call has, with None for the operation's others."""
        remaining = iter(present)
        return [next(remaining) if each.name in self._present else None for each in operation.operands]

    @planned
    def _locate(self) -> Launcher:
        return self.launcher(Operation.LOCATE)

    @planned
    def _recorded(self) -> Launcher:
        return self.for_input(self.rules.recorded(self.reading.operation, self.call))

    @planned
    def _backward(self) -> Launcher:
        operations: Any = self.rules.operations
        return self.launcher(
            Operation.TAKE if self.reading.operation is Operation.UNPOOL else operations.BACKWARD
        )

    @planned
    def _step(self) -> Step:
        launcher = self._recorded
        operation, count, is_single = launcher.operation, len(launcher.operand_slots), self._is_single
        launch: Callable[..., Any] = launcher.two if count == 1 and len(operation.results) == 2 else launcher
        # `saves` only picks among its arguments, so given their numbers it says once which ones to keep.
        places = self.rules.saves(
            operation, self.call, self._in_places(operation, range(count)), (count, count + 1)
        )
        kept = [at for at in places if at is not None]

        def compute(*operands: Tensor) -> tuple[Any, Iterable[Tensor]]:
            if count == 1 and not kept:
                return launcher.one(*operands), ()
            results = launch(*operands)
            saved = map((*operands, *results).__getitem__, kept)
            return results[0] if is_single else self._both(results, operands[1:]), saved

        def gradient_of_input(*operands: Tensor) -> Any:
            backward = self._backward
            return (
                backward.one(*operands)
                if count == 1 and backward.are_ready(operands)
                else backward(*operands)[0]
            )

        shortcut = gradient_of_input if self.rules.is_one_launch(operation, self.call) else None
        return Step(operation, self.call, compute, [at is not None for at in places], shortcut)
