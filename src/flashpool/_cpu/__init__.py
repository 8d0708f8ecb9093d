"""The CPU kernels, which Python writes and LLVM compiles. llvmlite loads with the first plan."""

import functools
from types import ModuleType

from flashpool._core.contract import AnyOperation, AnyProblem, Declined, Plan
from flashpool._cpu.host import Host
from flashpool._jit.compile_thread import on_compile_thread


@functools.cache
@on_compile_thread
def _planner() -> ModuleType | str:
    """Or else why no kernel can run in this process."""
    try:
        from flashpool._cpu import planner
        from flashpool._jit import compiler, instruction_sets
    except (ImportError, OSError) as error:
        return f"the compiler does not load: {error}"
    try:
        compiler.start()
        instruction_sets.sets_of_host()
    except instruction_sets.Unsupported as error:
        return str(error)
    return planner


def plan(operation: AnyOperation, problem: AnyProblem, host: Host) -> Plan:
    if problem.device.type != "cpu":
        raise Declined(f"the tensor is on {problem.device.type}")
    if problem.dtype.is_complex:
        raise Declined("there is no kernel for complex numbers")
    if isinstance(planner := _planner(), str):
        raise Declined(planner)
    return planner.plan(operation, problem, host)


def describe() -> dict[str, str]:
    if isinstance(planner := _planner(), str):
        return {"status": f"unusable: {planner}"}
    from flashpool._jit import disk_cache
    from flashpool._jit.instruction_sets import sets_of_host

    return {
        "status": "usable",
        "instruction set": planner.chosen_set().name,
        "instruction sets of this processor": ", ".join(isa.name for isa in sets_of_host()),
        "kernel cache": disk_cache.describe(),
    }
