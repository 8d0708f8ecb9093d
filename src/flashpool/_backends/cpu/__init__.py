"""The CPU back end: kernels that Python writes and LLVM compiles. llvmlite loads with the first plan."""

import functools
import importlib
from types import ModuleType

from flashpool._backends.cpu.jit.aside import aside
from flashpool._core.contract import AnyOperation, AnyProblem, Declined, Plan


@functools.cache
@aside
def _obstacle() -> str | None:
    """Why no kernel can run in this process, if none can."""
    try:
        from flashpool._backends.cpu.jit import compiler, instruction_sets, threads
    except (ImportError, OSError) as error:
        return f"the compiler does not load: {error}"
    try:
        compiler.start()
        threads.parallel_for_address()
        instruction_sets.sets_of_host()
    except instruction_sets.Unsupported as error:
        return str(error)
    return None


@functools.cache
@aside
def _planner(groups: str) -> ModuleType:
    """The module that plans a kind of group. An import must not be interrupted, so it runs aside."""
    return importlib.import_module(f"{__name__}.{groups}")


def plan(operation: AnyOperation, problem: AnyProblem) -> Plan:
    if problem.device.type != "cpu":
        raise Declined(f"the tensor is on {problem.device.type}")
    if obstacle := _obstacle():
        raise Declined(obstacle)
    return _planner(problem.groups).plan(operation, problem)


def describe() -> dict[str, str]:
    if obstacle := _obstacle():
        return {"status": f"unusable: {obstacle}"}
    from flashpool._backends.cpu import recipes
    from flashpool._backends.cpu.jit import disk_cache
    from flashpool._backends.cpu.jit.instruction_sets import sets_of_host

    return {
        "status": "usable",
        "instruction set": recipes.chosen_set().name,
        "instruction sets of this processor": ", ".join(isa.name for isa in sets_of_host()),
        "kernel cache": disk_cache.describe(),
    }
