"""A recipe is the kernels that carry out an operation, in order. This turns one into a function."""

import ctypes
import functools
import math
import mmap
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from flashpool._backends.cpu.jit import launch
from flashpool._backends.cpu.jit.instruction_sets import InstructionSet, sets_of_host
from flashpool._backends.cpu.jit.outcomes import OVERFLOWED, REPORTED
from flashpool._core.contract import Slots
from flashpool._core.private import address_to_read, empty_on_cpu

INSTRUCTION_SETS = ("avx512", "avx2", "baseline")
HUGE_RESULT = 4 * 2**20 if hasattr(mmap, "MADV_HUGEPAGE") else math.inf

Runner: TypeAlias = Callable[..., int]
"""A function of the tensors' addresses, which returns the bits of `jit.outcomes`."""


class Step(NamedTuple):
    strategy: str  # the name that `explain` shows
    launch: launch.Launch
    # Numbered over the operands, the results and then the temporaries. None is all of them, in that order.
    tensors: Sequence[int] | None = None

    def on(self, *tensors: int) -> "Step":
        return self._replace(tensors=tensors)


class Recipe(NamedTuple):
    steps: tuple[Step, ...]
    temporaries: tuple[int, ...] = ()  # the bytes of each tensor that only the steps see

    @property
    def name(self) -> str:
        return "+".join(step.strategy for step in self.steps)


def chosen_set() -> InstructionSet:
    """The widest instruction set that this processor has and FLASHPOOL_ISA allows."""
    cap = os.environ.get("FLASHPOOL_ISA") or INSTRUCTION_SETS[0]
    if cap not in INSTRUCTION_SETS:
        raise ValueError(f"FLASHPOOL_ISA is {cap!r}, but must be one of {', '.join(INSTRUCTION_SETS)}")
    allowed = INSTRUCTION_SETS[INSTRUCTION_SETS.index(cap) :]
    return next(isa for isa in sets_of_host() if isa.name in allowed)


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def _ask_for_huge_pages(tensor: torch.Tensor) -> None:
    """Faulting a fresh result in by small pages takes far longer than writing it. A refusal is harmless."""
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    length = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    _madvise()(tensor.data_ptr() + skipped, length, mmap.MADV_HUGEPAGE)


def _temporary(size: int) -> torch.Tensor:
    return empty_on_cpu((size,), (1,), torch.uint8)


def runner(recipe: Recipe, isa: InstructionSet) -> Runner:
    """Compiles the steps."""
    runs = [(launch.prepare(step.launch, isa), step.tensors) for step in recipe.steps]
    if len(runs) == 1 and runs[0][1] is None and not recipe.temporaries:
        return runs[0][0]

    def run(*addresses: int) -> int:
        temporaries = list(map(_temporary, recipe.temporaries))
        addresses += tuple(map(torch.Tensor.data_ptr, temporaries))
        outcome = 0
        for step, numbers in runs:
            outcome |= step(*(addresses if numbers is None else map(addresses.__getitem__, numbers)))
        return outcome

    return run


def sizes_in_bytes(slots: Slots) -> list[int]:
    return [math.prod(slot.shape) * slot.dtype.itemsize for slot in slots[0] + slots[1]]


def on_tensors(
    run: Runner,
    slots: Slots,
    exact: Callable[[], Runner] | None = None,
    recover: Callable[..., None] | None = None,
) -> Callable[..., bool]:
    """A plan's `run`, which takes tensors where a runner takes their addresses.

    With `exact`, a report is no objection. It means that `run` may have dropped a NaN or overflowed, so the
    call runs again on the slower kernels that `exact` compiles. `recover` is given the tensors if a float has
    overflowed.
    """
    compiled = functools.cache(exact) if exact else None
    sizes = sizes_in_bytes(slots)
    huge = [number for number in range(len(slots[0]), len(sizes)) if sizes[number] >= HUGE_RESULT]

    def run_on_tensors(*tensors: torch.Tensor) -> bool:
        for number in huge:
            _ask_for_huge_pages(tensors[number])
        outcome = run(*map(address_to_read, tensors))
        if not outcome:
            return False
        if outcome & REPORTED and compiled:
            outcome = compiled()(*map(address_to_read, tensors))
        if outcome == OVERFLOWED and recover:
            recover(*tensors)
        return bool(outcome & REPORTED)

    return run_on_tensors
