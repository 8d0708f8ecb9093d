"""Turns any operation into a plan. Each kind of problem has a module of its name, which picks the kernels.

That module's `recipe(operation, problem, variant)` returns a `Recipe`, or None if the variant has strides
that no kernel reads. Compiling, running again and all that touches an array are here.

If its kernels read their counts as they run, the module also has `size_class(problem)`. That returns a
problem that stands for all those of about this size, and this one's counts, whose address comes last.
"""

import array
import ctypes
import functools
import importlib
import math
import mmap
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from flashpool._core.contract import AnyOperation, AnyProblem, Plan, Run
from flashpool._core.forms import Array
from flashpool._core.replay import observed, opaque, pinned, replayed
from flashpool._cpu import overflow
from flashpool._cpu.host import Host
from flashpool._cpu.recipes import Runner, Variant, runner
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
    dense = _Order(operation, problem, Variant(chosen_set(), observed(host.threads.size)), host)
    compiled = _compile(dense)
    assert compiled is not None
    return Plan(compiled.name, _on_arrays(dense, compiled), dense.restrided)


class _Order(NamedTuple):
    """All that decides which kernels run."""

    operation: AnyOperation
    problem: AnyProblem
    variant: Variant
    host: Host

    def varied(self, **changes: Any) -> "_Order":
        return _Order(self.operation, self.problem, self.variant._replace(**changes), self.host)

    def restrided(self, strides: tuple[int, ...]) -> Run | None:
        return _run_of(self.varied(strides=strides))


class _Compiled(NamedTuple):
    name: str
    has_exact_variant: bool
    run: Runner


@functools.cache
@on_compile_thread
def module_of(kind: str) -> ModuleType:
    """An import must not be interrupted, so it runs on the compile thread."""
    return importlib.import_module(f"{__package__}.{kind}")


def _compile_one(order: _Order) -> _Compiled | None:
    operation, problem, variant, host = order
    recipe = module_of(problem.kind).recipe(operation, problem, variant)
    if recipe is None:
        return None
    return _Compiled(recipe.name, recipe.has_exact_variant, runner(recipe, variant.isa, host))


_compile_class: Any = opaque(functools.lru_cache(CACHED_SIZE_CLASSES)(_compile_one))


@opaque
def _words(*counts: int) -> Any:
    return array.array("q", counts)


def _compile(order: _Order) -> _Compiled | None:
    module, order = module_of(order.problem.kind), order.varied(isa=pinned(order.variant.isa))
    if not hasattr(module, "size_class"):
        return _compile_one(order)
    size_class, counts = module.size_class(order.problem)
    found = _compile_class(order._replace(problem=size_class))
    if found is None:
        return None
    words, runs, pool_size = _words(*counts), {order.variant.threads: found.run}, order.host.threads.size

    def run(*addresses: int) -> int:
        # Such kernels have a part for each thread, and their number may have changed since the plan was made.
        if (threads := pool_size()) not in runs:
            rounded = order._replace(problem=module.size_class(order.problem)[0])
            runs[threads] = _compile_class(rounded.varied(threads=threads)).run
        return runs[threads](*addresses, words.buffer_info()[0])

    return found._replace(run=run)


@replayed
def _run_of(order: _Order) -> Run | None:
    compiled = _compile(order)
    return compiled and _on_arrays(order, compiled)


@replayed
def _runner_of(order: _Order) -> Runner:
    return _compile(order).run  # type: ignore[union-attr]


def _on_arrays(order: _Order, compiled: _Compiled) -> Run:
    """If there is an exact variant, a report means that a NaN may have been dropped, so that runs too.

    To run the whole call again, and not only a tile, halves the code of the usual case.
    """
    address, huge = order.host.address, _huge_results(order.operation, order.problem)
    _, has_exact_variant, run = compiled
    others: dict[str, Runner] = {}  # These are compiled if they are ever needed.

    def run_on_arrays(*arrays: Array) -> bool:
        for number, size in huge:
            _ask_for_huge_pages(address(arrays[number]), size)
        outcome = run(*map(address, arrays))
        if not outcome:
            return False
        if outcome & REPORTED and has_exact_variant:
            if "exact" not in others:
                others["exact"] = _runner_of(order.varied(exact=True))
            outcome = others["exact"](*map(address, arrays))
        if outcome == OVERFLOWED and overflow.is_possible(order.problem):
            if "shrunken" not in others:
                shrunken = order._replace(problem=overflow.shrunken(order.problem))
                others["shrunken"] = _runner_of(shrunken.varied(strides=None))
            overflow.recover(order.operation, order.problem, others["shrunken"], order.host, arrays)
        return bool(outcome & REPORTED)

    return run_on_arrays


def _huge_results(operation: AnyOperation, problem: AnyProblem) -> tuple[tuple[int, int], ...]:
    """The place of each among the arrays, and its bytes."""
    operands, results = operation.slots(problem)
    sizes = enumerate([slot.nbytes for slot in results], len(operands))
    return tuple([(place, size) for place, size in sizes if size >= HUGE_RESULT])


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def _ask_for_huge_pages(address: int, size: int) -> None:
    """Faulting a fresh result in by small pages takes far longer than writing it. A refusal is harmless."""
    skipped = -address % mmap.PAGESIZE
    _madvise()(address + skipped, (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
