"""A recipe as a plan that runs on tensors."""

import ctypes
import functools
import math
import mmap
import os
from collections.abc import Callable
from typing import TypeAlias

import torch

from flashpool._cpu.jit import launch
from flashpool._cpu.jit.instruction_sets import InstructionSet, sets_of_host
from flashpool._cpu.recipes import Recipe, recipe
from flashpool._problem import Operation, Plan, Problem

INSTRUCTION_SETS = ("avx512", "avx2", "baseline")
HUGE_RESULT = 4 * 2**20 if hasattr(mmap, "MADV_HUGEPAGE") else math.inf
TEMPORARY_BYTES = 8 * 2**20

Runner: TypeAlias = Callable[..., bool]
"""A function of the tensors' addresses, which returns whether a kernel reported."""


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
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _chain(steps: Recipe, isa: InstructionSet) -> Runner:
    runs = [(launch.prepare(step.choice.launch, isa), step.tensors) for step in steps.steps]
    if not steps.temporaries:
        return runs[0][0]

    def run(*addresses: int) -> bool:
        temporaries = [_temporary(size) for size in steps.temporaries]
        addresses += tuple(temporary.data_ptr() for temporary in temporaries)
        reports = [step(*(addresses[number] for number in numbers)) for step, numbers in runs]
        return any(reports)

    return run


def _runner(
    operation: Operation, problem: Problem, isa: InstructionSet, sizes: list[int], exact: bool = False
) -> tuple[str, Runner]:
    """A batch goes in pieces if its temporaries would be large. `sizes` are the bytes of each tensor."""
    steps = recipe(operation, problem, isa, exact)
    name = "+".join(step.choice.strategy for step in steps.steps)
    piece = max(problem.batch * TEMPORARY_BYTES // (sum(steps.temporaries) or 1), 1)
    if piece >= problem.batch:
        return name, _chain(steps, isa)
    runs = {
        count: _chain(recipe(operation, problem._replace(batch=count), isa, exact), isa)
        for count in {piece, problem.batch % piece} - {0}
    }

    def run(*addresses: int) -> bool:
        reported = False
        for first in range(0, problem.batch, piece):
            starts = (
                address + size // problem.batch * first
                for address, size in zip(addresses, sizes, strict=True)
            )
            reported |= runs[min(piece, problem.batch - first)](*starts)
        return reported

    return name, run


def plan(operation: Operation, problem: Problem) -> Plan:
    isa, address = chosen_set(), torch.Tensor.data_ptr
    operands, results = problem.slots(operation)
    sizes = [math.prod(slot.shape) * slot.dtype.itemsize for slot in operands + results]
    huge = [number for number in range(len(operands), len(sizes)) if sizes[number] >= HUGE_RESULT]
    name, fast = _runner(operation, problem, isa, sizes)
    exact = functools.cache(lambda: _runner(operation, problem, isa, sizes, exact=True)[1])
    pools = operation in (Operation.POOL, Operation.POOL_WITH_MASK)

    def run(*tensors: torch.Tensor) -> bool:
        for number in huge:
            _ask_for_huge_pages(tensors[number])
        reported = fast(*map(address, tensors))
        # What a pooling kernel reports is a NaN that it may have dropped.
        return exact()(*map(address, tensors)) if reported and pools else reported

    return Plan(name, run)
