"""Runs a plan: allocates the results, and hands over the operands in the form that its kernels expect."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import call as make
from typing import Self, TypeVar

from flashpool._core.call import Call
from flashpool._core.contract import AnyOperation, Plan, Role, Run, Slot
from flashpool._core.forms import Array, same_places
from flashpool._core.replay import replayed
from flashpool._engine import dispatch
from flashpool._engine.dispatch import Choice, listeners

Kind = TypeVar("Kind", bound="Launcher")


class Launcher(ABC):
    """One operation of one call, planned and ready to run. An array library fills in the abstract methods."""

    is_profiling: Callable[[], object] = bool

    def __init__(self, operation: AnyOperation, call: Call) -> None:
        dispatch.observe_settings()
        self.function, self.operation, self.problem = call.function, operation, operation.resolve(call)
        self.operand_slots, self.result_slots = operation.slots(self.problem)
        self.allocators = [self.allocator(slot) for slot in self.result_slots]
        is_empty = any(0 in slot.shape for slot in self.operand_slots + self.result_slots)
        self.choice, self.plan = self.without_kernel() if is_empty else self.choose()
        self.run: Run = self.plan.run

    @abstractmethod
    def choose(self) -> tuple[Choice, Plan]: ...

    @abstractmethod
    def allocator(self, slot: Slot) -> Callable[[], Array]: ...

    @abstractmethod
    def copy(self, array: Array, slot: Slot) -> Array: ...

    @abstractmethod
    def checked_strides(self, array: Array, slot: Slot) -> tuple[int, ...] | None:
        """Raises unless the array has the slot's shape and dtype. None if no kernel can read it in place."""

    @abstractmethod
    def index_error(self, operands: Sequence[Array]) -> Exception:
        """The error for operands in which a kernel has found a wrong index."""

    def are_ready(self, operands: Sequence[Array]) -> bool:
        """A quick test that each is exactly as its slot says. It may say no when in doubt."""
        return False

    def without_kernel(self) -> tuple[Choice, Plan]:
        def fill(*arrays: Array) -> None:
            for result, slot in zip(arrays[len(self.operand_slots) :], self.result_slots, strict=True):
                result[...] = self.problem.filler(slot)

        return Choice(self.function, self.operation, "none", "empty", {}), Plan("empty", fill)

    def __call__(self, *operands: Array) -> list[Array]:
        return self.write(operands, [*map(make, self.allocators)])

    def write(self, operands: Sequence[Array], results: list[Array]) -> list[Array]:
        """Takes operands with any strides. The results must fit their slots."""
        run = self.run
        if not self.are_ready(operands):
            run, operands = self._conform(operands)
        try:
            if listeners or self.is_profiling():
                has_wrong_index = self.watched(run, *operands, *results)
            else:
                has_wrong_index = run(*operands, *results)
        except MemoryError as error:  # The tables of a region's bins can need far more than its result.
            raise RuntimeError(f"{self.function}: the call's scratch memory cannot be allocated") from error
        if has_wrong_index:
            raise self.index_error(operands)
        return results

    # Two shortcuts, for operands that are known to be in the right form and to hold no wrong index.

    def one(self, *operands: Array) -> Array:
        result = self.allocators[0]()
        if listeners or self.is_profiling():
            self.watched(self.run, *operands, result)
        else:
            self.run(*operands, result)
        return result

    def two(self, *operands: Array) -> tuple[Array, Array]:
        first, second = self.allocators[0](), self.allocators[1]()
        if listeners or self.is_profiling():
            self.watched(self.run, *operands, first, second)
        else:
            self.run(*operands, first, second)
        return first, second

    def watched(self, run: Run, *arrays: Array) -> bool | None:
        dispatch.announce(self.choice)
        return run(*arrays)

    def reading(self, strides: tuple[int, ...]) -> Self:
        """A launcher whose shortcuts take a first operand with these strides, in place if a kernel can."""
        slot = self.operand_slots[0]
        if same_places(slot.shape, slot.strides, strides):
            return self

        def copy_and_run(first: Array, *others: Array) -> bool | None:
            return self.run(self.copy(first, slot), *others)

        other = copy.copy(self)
        other.run = (self.plan.restride and self.plan.restride(strides)) or copy_and_run
        return other

    _reading_again = dispatch.cached(reading)

    def _conform(self, operands: Sequence[Array]) -> tuple[Run, list[Array]]:
        """Copies the operands that do not fit their slots, except a first one that is read where it lies."""
        run = self.run
        conformed: list[Array] = []
        for array, slot in zip(operands, self.operand_slots, strict=True):
            strides = self.checked_strides(array, slot)
            if strides is not None and not conformed and slot.operand.role is Role.DATA:
                run = self._reading_again(strides).run
            elif strides is None or not same_places(slot.shape, slot.strides, strides):
                array = self.copy(array, slot)
            conformed.append(array)
        return run, conformed


@replayed
def new_launcher(kind: type[Kind], operation: AnyOperation, call: Call) -> Kind:
    return kind(operation, call)
