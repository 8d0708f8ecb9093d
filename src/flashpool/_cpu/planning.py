"""A recipe as a plan that runs on tensors."""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable

import torch

from flashpool._cpu.jit import launch
from flashpool._cpu.jit.target import Target, host_targets
from flashpool._cpu.recipes import Recipe, recipe
from flashpool._problem import Operation, Plan, Problem

INSTRUCTION_SETS = ("avx512", "avx2", "baseline")
HUGE_RESULT = 4 * 2**20


def chosen_target() -> Target:
    """The widest instruction set that this processor has and FLASHPOOL_ISA allows."""
    cap = os.environ.get("FLASHPOOL_ISA") or INSTRUCTION_SETS[0]
    if cap not in INSTRUCTION_SETS:
        raise ValueError(f"FLASHPOOL_ISA is {cap!r}, but must be one of {', '.join(INSTRUCTION_SETS)}")
    allowed = INSTRUCTION_SETS[INSTRUCTION_SETS.index(cap) :]
    return next(target for target in host_targets() if target.name in allowed)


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


def _runner(steps: Recipe, target: Target) -> Callable[..., bool]:
    """A function of the tensors' addresses."""
    runs = [(launch.prepare(step.choice.launch, target), step.tensors) for step in steps.steps]
    if not steps.temporaries:
        return runs[0][0]

    def run(*addresses: int) -> bool:
        temporaries = [_temporary(size) for size in steps.temporaries]
        addresses += tuple(temporary.data_ptr() for temporary in temporaries)
        return any([step(*(addresses[number] for number in numbers)) for step, numbers in runs])

    return run


def plan(operation: Operation, problem: Problem) -> Plan:
    target = chosen_target()
    steps = recipe(operation, problem, target)
    fast, address = _runner(steps, target), torch.Tensor.data_ptr
    exact = functools.cache(lambda: _runner(recipe(operation, problem, target, exact=True), target))
    pools = operation in (Operation.POOL, Operation.POOL_WITH_MASK)
    operands, results = problem.slots(operation)
    sizes = [torch.Size(slot.shape).numel() * slot.dtype.itemsize for slot in results]
    huge = [
        number
        for number, size in enumerate(sizes, len(operands))
        if size >= HUGE_RESULT and hasattr(mmap, "MADV_HUGEPAGE")
    ]

    def run(*tensors: torch.Tensor) -> bool:
        for number in huge:
            _ask_for_huge_pages(tensors[number])
        reported = fast(*map(address, tensors))
        # What a pooling kernel reports is a NaN that it may have dropped.
        return exact()(*map(address, tensors)) if reported and pools else reported

    return Plan("+".join(step.choice.strategy for step in steps.steps), run)
