"""Runs a back end's plan: allocates the results, and hands over the operands in the form that it expects."""

import copy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from operator import call

import torch
from torch import Tensor

from flashpool._backends import aten
from flashpool._core import private
from flashpool._core.border import Border
from flashpool._core.contract import AnyOperation, AnyProblem, Declined, Plan, Purpose, Role, Run, Slot
from flashpool._core.private import is_profiling
from flashpool._core.tensors import check_storage
from flashpool._runtime import dispatch
from flashpool._runtime.dispatch import Choice, listeners

DOUBTFUL_BYTES = 2**32
"""From this size on, a result's allocation is tried before a back end spends any time on its plan."""


def fits(tensor: Tensor, slot: Slot) -> bool:
    """Whether a tensor of the slot's shape and dtype lies in memory as the slot does."""
    # A wide mask entry is read as one integer, which must be aligned.
    alignment = slot.shape[-1] if slot.operand.role is Role.MASK else 1
    return _in_order(tensor.stride(), slot) and tensor.storage_offset() % alignment == 0


def _in_order(strides: Sequence[int], slot: Slot) -> bool:
    steps = zip(slot.shape, slot.strides, strides, strict=True)
    return all(size == 1 or wanted == actual for size, wanted, actual in steps)


class Launcher:
    """One operation on one problem, planned and ready to run. `function` is the name that errors give."""

    def __init__(self, function: str, operation: AnyOperation, problem: AnyProblem) -> None:
        self.function, self.operation, self.problem = function, operation, problem
        self.device = problem.device
        self.operand_slots, self.result_slots = problem.slots(operation)
        self.allocators = [self._allocator(slot) for slot in self.result_slots]
        self.run: Run
        if any(0 in slot.shape for slot in self.operand_slots + self.result_slots):
            self.choice = Choice(function, operation, dispatch.forced_backend() or "none", "empty", {})
            self._plan = Plan("empty", self._fill)
        else:
            for slot in self.result_slots:
                self._try_allocating(slot)
            self.choice, self._plan = dispatch.choose(function, operation, problem)
        self.run = {"torch": self._fall_back, "triton": self._compile_and_run}.get(
            self.choice.backend, self._plan.run
        )

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        return self.write(operands, list(map(call, self.allocators)))

    def write(self, operands: Sequence[Tensor], results: list[Tensor]) -> list[Tensor]:
        """Takes operands with any strides. The results must fit their slots."""
        run = self.run
        if not self.are_ready(operands):
            run, operands = self._conform(operands)
        if listeners or is_profiling():
            objects = self._watched(run, *operands, *results)
        else:
            objects = run(*operands, *results)
        if objects:
            raise aten.objection(self.function, self.operation, self.problem, operands)
        return results

    def are_ready(self, operands: Sequence[Tensor]) -> bool:
        """Whether each is exactly as its slot says, at the start of a storage that is large enough."""
        for tensor, (shape, strides, dtype, _) in zip(operands, self.operand_slots):  # noqa: B905
            if not (
                tensor.shape == shape
                and tensor.stride() == strides
                and tensor.dtype is dtype
                and tensor.device == self.device
                and not tensor.storage_offset()
                and tensor.nbytes <= tensor.untyped_storage().nbytes()
            ):
                return False
        return True

    # Two shortcuts, for operands that are known to be in the right form and that no kernel objects to.

    def one(self, *operands: Tensor) -> Tensor:
        result = self.allocators[0]()
        if listeners or is_profiling():
            self._watched(self.run, *operands, result)
        else:
            self.run(*operands, result)
        return result

    def two(self, operand: Tensor) -> tuple[Tensor, Tensor]:
        first, second = self.allocators[0](), self.allocators[1]()
        if listeners or is_profiling():
            self._watched(self.run, operand, first, second)
        else:
            self.run(operand, first, second)
        return first, second

    @dispatch.cached
    def reading(self, strides: tuple[int, ...]) -> "Launcher":
        """A launcher whose `run` takes a first operand with these strides, in place if the back end can."""
        if _in_order(strides, self.operand_slots[0]):
            return self
        allocate, twin = self._allocator(self.operand_slots[0]), copy.copy(self)

        def copy_and_run(first: Tensor, *others: Tensor) -> bool | None:
            return self.run(allocate().copy_(first.detach()), *others)

        restride = self._plan.restride
        twin.run = (restride(strides) if restride else None) or copy_and_run
        return twin

    def unpadded(self, border: Border) -> "Launcher | None":
        """A launcher whose `one` takes the first operand without its border, if the back end can."""
        run = self._plan.unpadded(border) if self._plan.unpadded else None
        if run is None:
            return None
        twin = copy.copy(self)
        twin.run = run
        return twin

    def _watched(self, run: Run, *tensors: Tensor) -> bool | None:
        dispatch.announce(self.choice)
        suffix = {Purpose.FORWARD: "", Purpose.BACKWARD: "_backward"}.get(self.operation.purpose)
        suffix = f"_{self.operation.value}" if suffix is None else suffix
        with private.profiler_range(f"flashpool::{self.function.removesuffix(suffix)}{suffix}"):
            return run(*tensors)

    def _conform(self, operands: Sequence[Tensor]) -> tuple[Run, list[Tensor]]:
        """Copies the operands that do not fit their slots, except a first one that is read where it lies."""
        run = self.run
        conformed: list[Tensor] = []
        for tensor, slot in zip(operands, self.operand_slots, strict=True):
            # The caller's tensors were checked earlier, but a hook may have replaced a saved one since.
            if tensor.shape != slot.shape or tensor.dtype is not slot.dtype or tensor.device != self.device:
                raise RuntimeError(
                    f"{self.function}: an operand is {tensor.dtype} of shape {tuple(tensor.shape)} on "
                    f"{tensor.device}, but it must be {slot.dtype} of shape {slot.shape} on {self.device}"
                )
            check_storage(self.function, "an operand", tensor)
            if not conformed and slot.operand.role is Role.DATA:
                run = self.reading(tensor.stride()).run
            elif not fits(tensor, slot):
                tensor = self._allocator(slot)().copy_(tensor.detach())
            conformed.append(tensor)
        return run, conformed

    def _allocator(self, slot: Slot) -> Callable[[], Tensor]:
        if self.device.type == "cpu" and not private.MISSING:
            return partial(private.empty_on_cpu, slot.shape, slot.strides, slot.dtype)
        return partial(torch.empty_strided, slot.shape, slot.strides, dtype=slot.dtype, device=self.device)

    def _try_allocating(self, slot: Slot) -> None:
        length = prod(slot.shape) * slot.dtype.itemsize
        if length < DOUBTFUL_BYTES:
            return
        try:
            torch.UntypedStorage(min(length, sys.maxsize), device=self.device)
        except RuntimeError as error:
            message = f"a result of shape {slot.shape} needs {length:,} bytes, which cannot be allocated"
            raise type(error)(f"{self.function}: {message}") from error

    def _fill(self, *tensors: Tensor) -> None:
        for result, slot in zip(tensors[len(self.operand_slots) :], self.result_slots, strict=True):
            result.fill_(self.problem.filler(slot))

    def _compile_and_run(self, *tensors: Tensor) -> bool | None:
        """Triton compiles a kernel when it first meets its tensors, so only then can it decline."""
        try:
            return self._plan.run(*tensors)
        except Declined as reason:
            refusal = {self.choice.backend: str(reason)}
        self.choice, self._plan = dispatch.choose(self.function, self.operation, self.problem, refusal)
        self.run = self._fall_back
        dispatch.announce(self.choice)
        return self.run(*tensors)

    def _fall_back(self, *tensors: Tensor) -> bool | None:
        if self.choice.warns:
            dispatch.warn(self.choice.declined)
        try:
            return self._plan.run(*tensors)
        except (NotImplementedError, TypeError):  # TypeError is how MPS refuses float64.
            if self.device.type == "cpu":
                raise
        cause = f"it lacks an operator for {self.problem.dtype}, so calls are copied to the host"
        dispatch.warn({self.device.type: cause})
        on_host = [tensor.cpu() for tensor in tensors]
        objects = self._plan.run(*on_host)
        for index in range(len(self.operand_slots), len(tensors)):
            tensors[index].copy_(on_host[index])
        return objects
