"""A prepared call on plain tensors, with its training step."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from flashpool._core.call import Reading
from flashpool._core.contract import AnyOperation, Role
from flashpool._core.forms import Form
from flashpool._core.replay import replayed
from flashpool._core.windows.operations import Operation
from flashpool._engine.launcher import Launcher
from flashpool._engine.prepared import Prepared, plan_part, planned
from flashpool._torch.autograd import Step, in_places, recorder, records_gradients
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


class _Sequel:
    """What follows a call's first launch. Each operation is planned when it is first needed.

    A step refers to this and not to its prepared call. With such a cycle, every plan that left the cache
    would wait for the garbage collector, which costs more than planning does.
    """

    def __init__(self, reading: Reading) -> None:
        self._reading = reading

    def _plan(self, operation: AnyOperation) -> Launcher:
        return plan_part(TensorLauncher, operation, self._reading.operation, self._reading.call, False)

    @planned
    def locate(self) -> Launcher:
        return self._plan(Operation.LOCATE)

    @planned
    def backward(self) -> Launcher:
        operations: Any = type(self._reading.operation)
        return self._plan(
            Operation.TAKE if self._reading.operation is Operation.UNPOOL else operations.BACKWARD
        )

    def pair(self, results: Sequence[Tensor], others: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return results[0], self.locate.one(results[1], *others) if self._reading.with_indices else results[1]

    def gradient_of_input(self, *operands: Tensor) -> Any:
        """For a call whose input is its only operand."""
        backward = self.backward
        return backward.one(*operands) if backward.are_ready(operands) else backward(*operands)[0]

    def gradient_of_first(self, *operands: Tensor) -> Any:
        return self.backward(*operands)[0]


def _is_single(reading: Reading) -> bool:
    return len(reading.operation.results) == 1 and not reading.with_indices


@replayed
def _training(reading: Reading) -> tuple[Step, Launcher, _Sequel]:
    """The step that autograd records, and what it launches."""
    call, rules, sequel, is_single = (
        reading.call,
        RULES[reading.operation],
        _Sequel(reading),
        _is_single(reading),
    )
    operation = rules.recorded(reading.operation, call)
    launcher = plan_part(TensorLauncher, operation, reading.operation, call, True)
    count = len(launcher.operand_slots)
    launch: Callable[..., Any] = launcher.two if count == 1 and len(operation.results) == 2 else launcher
    # `saves` only picks among its arguments, so given their numbers it says once which ones to keep.
    numbers = in_places(
        [launcher.problem.slot(each) is not None for each in operation.operands], range(count)
    )
    places = rules.saves(operation, call, numbers, (count, count + 1))
    kept = tuple([at for at in places if at is not None])

    def compute(*operands: Tensor) -> tuple[Any, Iterable[Tensor]]:
        if count == 1 and not kept:
            return launcher.one(*operands), ()
        results = launch(*operands)
        saved = map((*operands, *results).__getitem__, kept)
        return results[0] if is_single else sequel.pair(results, operands[1:]), saved

    gradient = sequel.gradient_of_input if count == 1 else sequel.gradient_of_first
    present, shortcut = (
        tuple([at is not None for at in places]),
        gradient if rules.is_one_launch(operation, call) else None,
    )
    return Step(operation, call, compute, present, shortcut), launcher, sequel


class PreparedTensors(Prepared):
    def __init__(self, reading: Reading) -> None:
        super().__init__(reading, TensorLauncher)
        self._bytes = span(self.input.shape, self.input.strides) * self.input.dtype.itemsize
        self._record, self._sequel = recorder(self.call.function), _Sequel(reading)
        self._present = tuple([self.problem.slot(each) is not None for each in reading.operation.operands])
        others = zip(reading.operation.operands[1:], self._present[1:], strict=True)
        self._has_weights = any(is_present and each.role is Role.DATA for each, is_present in others)
        self._is_composed, self._is_single = self.call.reduction.interpolates, _is_single(reading)

    def run(self, input: Tensor, others: tuple[Tensor, ...] = ()) -> Any:
        if not others:  # With others, the launcher checks every operand.
            if input.storage_offset() or input.untyped_storage().nbytes() < self._bytes:
                check_storage(self.call.function, "input", input)
        elif self._has_weights:  # They may want a gradient too.
            return self._apply(input, others)
        if input.requires_grad and records_gradients():
            if self._is_composed:
                return self._apply(input, others)
            return self._record(self._trained[0], input, *others)
        if self._is_single:
            return self.forward(input, *others)[0] if others else self.forward.one(input)
        return self._sequel.pair(self.forward(input, *others) if others else self.forward.two(input), others)

    def uses_own_kernels(self, training: bool) -> bool:
        """Whether flashpool's kernels take every operation of the call. Asking compiles them."""
        first, sequel = self._trained[1:] if training else (self.forward, self._sequel)
        needed = [first, sequel.backward] if training else [first]
        needed += [sequel.locate] if self.reading.with_indices else []
        return all(launcher.choice.backend != "torch" for launcher in needed)

    def _apply(self, input: Tensor, others: Sequence[Tensor]) -> Any:
        return apply(self.reading.operation, self.call, *in_places(self._present, (input, *others)))

    @planned
    def _trained(self) -> tuple[Step, Launcher, _Sequel]:
        return _training(self.reading)
