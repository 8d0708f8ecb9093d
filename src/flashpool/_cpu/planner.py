"""Turns any operation into a plan. Each kind of problem has a module of its name, which picks the kernels.

That module's `recipe(operation, problem, variant)` returns a `Recipe`, or None if the variant has strides or
a border that no kernel reads. Compiling, running again and all that touches an array are here.

If its kernels read their counts as they run, the module also has `size_class(problem)`. That returns a
problem that stands for all those of about this size, and this one's counts, whose address comes last.
"""

import ctypes
import functools
import importlib
import math
import mmap
import os
from collections.abc import Callable
from types import ModuleType

from flashpool._core.contract import AnyOperation, AnyProblem, Plan, Run
from flashpool._core.forms import Array
from flashpool._cpu import overflow
from flashpool._cpu.host import Host
from flashpool._cpu.recipes import Recipe, Runner, Variant, runner
from flashpool._jit.compile_thread import on_compile_thread
from flashpool._jit.instruction_sets import InstructionSet, sets_of_host
from flashpool._jit.outcomes import OVERFLOWED, REPORTED

INSTRUCTION_SETS = ("avx512", "avx2", "baseline")
HUGE_RESULT = 4 * 2**20 if hasattr(mmap, "MADV_HUGEPAGE") else math.inf
CACHED_SIZE_CLASSES = 256


def chosen_set() -> InstructionSet:
    """The widest instruction set that this processor has and FLASHPOOL_ISA allows."""
    cap = os.environ.get("FLASHPOOL_ISA") or INSTRUCTION_SETS[0]
    if cap not in INSTRUCTION_SETS:
        raise ValueError(f"FLASHPOOL_ISA is {cap!r}, but must be one of {', '.join(INSTRUCTION_SETS)}")
    allowed = INSTRUCTION_SETS[INSTRUCTION_SETS.index(cap) :]
    return next(isa for isa in sets_of_host() if isa.name in allowed)


def plan(operation: AnyOperation, problem: AnyProblem, host: Host) -> Plan:
    dense = Variant(chosen_set(), host.threads.size())
    compiled = _compile(operation, problem, dense, host)
    assert compiled is not None
    recover = overflow.recovery(operation, problem, compiled[1], host)

    def on_arrays(variant: Variant, recipe: Recipe, run: Runner) -> Run:
        @functools.cache
        def exact() -> Runner:
            found = _compile(operation, problem, variant._replace(exact=True), host)
            assert found is not None
            return found[1]

        return _on_arrays(
            run, _huge_results(operation, problem), exact if recipe.has_exact_variant else None, recover, host
        )

    def reading(variant: Variant) -> Run | None:
        found = _compile(operation, problem, variant, host)
        return found and on_arrays(variant, *found)

    return Plan(
        compiled[0].name,
        on_arrays(dense, *compiled),
        restride=lambda strides: reading(dense._replace(strides=strides)),
        unpadded=lambda border: reading(dense._replace(border=border)),
    )


@functools.cache
@on_compile_thread
def module_of(kind: str) -> ModuleType:
    """An import must not be interrupted, so it runs on the compile thread."""
    return importlib.import_module(f"{__package__}.{kind}")


def _compile_one(
    operation: AnyOperation, problem: AnyProblem, variant: Variant, host: Host
) -> tuple[Recipe, Runner] | None:
    recipe = module_of(problem.kind).recipe(operation, problem, variant)
    return None if recipe is None else (recipe, runner(recipe, variant.isa, host))


_compile_class = functools.lru_cache(CACHED_SIZE_CLASSES)(_compile_one)


def _compile(
    operation: AnyOperation, problem: AnyProblem, variant: Variant, host: Host
) -> tuple[Recipe, Runner] | None:
    module = module_of(problem.kind)
    if not hasattr(module, "size_class"):
        return _compile_one(operation, problem, variant, host)
    size_class, counts = module.size_class(problem)
    found = _compile_class(operation, size_class, variant, host)
    if found is None:
        return None
    words, runs = (ctypes.c_int64 * len(counts))(*counts), {variant.threads: found[1]}

    def run(*addresses: int) -> int:
        # Such kernels have a part for each thread, and their number may have changed since the plan was made.
        if (threads := host.threads.size()) not in runs:
            runs[threads] = _compile_class(operation, size_class, variant._replace(threads=threads), host)[1]  # type: ignore[index]
        return runs[threads](*addresses, ctypes.addressof(words))

    return found[0], run


def _on_arrays(
    run: Runner,
    huge: dict[int, int],
    exact: Callable[[], Runner] | None,
    recover: Callable[..., None] | None,
    host: Host,
) -> Run:
    """With `exact`, a report means that `run` may have dropped a NaN, so the call runs again on that."""
    address = host.address

    def run_on_arrays(*arrays: Array) -> bool:
        for number in huge:
            _ask_for_huge_pages(address(arrays[number]), huge[number])
        outcome = run(*map(address, arrays))
        if not outcome:
            return False
        if outcome & REPORTED and exact:
            outcome = exact()(*map(address, arrays))
        if outcome == OVERFLOWED and recover:
            recover(*arrays)
        return bool(outcome & REPORTED)

    return run_on_arrays


def _huge_results(operation: AnyOperation, problem: AnyProblem) -> dict[int, int]:
    """The bytes of each, by its place among the arrays."""
    operands, results = operation.slots(problem)
    return {
        place: slot.nbytes for place, slot in enumerate(results, len(operands)) if slot.nbytes >= HUGE_RESULT
    }


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def _ask_for_huge_pages(address: int, size: int) -> None:
    """Faulting a fresh result in by small pages takes far longer than writing it. A refusal is harmless."""
    skipped = -address % mmap.PAGESIZE
    _madvise()(address + skipped, (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
