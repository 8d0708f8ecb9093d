"""The CPU back end: kernels that Python writes and LLVM compiles. llvmlite loads with the first plan."""

import functools

import torch

from flashpool._cpu.jit.aside import aside
from flashpool._problem import Declined, Operation, Plan, Problem

_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_DTYPES |= {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


@functools.cache
@aside
def _obstacle() -> str | None:
    """Why no kernel can run in this process, if none can. It also imports all that planning needs."""
    try:
        from flashpool._cpu import planning  # noqa: F401
        from flashpool._cpu.jit import compiler, instruction_sets, threads
    except (ImportError, OSError) as error:
        return f"the compiler does not load: {error}"
    try:
        compiler.start()
        threads.parallel_for_address()
        instruction_sets.sets_of_host()
    except instruction_sets.Unsupported as error:
        return str(error)
    return None


def plan(operation: Operation, problem: Problem) -> Plan:
    if problem.device.type != "cpu":
        raise Declined(f"the tensor is on {problem.device.type}")
    if problem.dtype not in _DTYPES:
        raise Declined(f"there is no kernel for {problem.dtype}")
    if obstacle := _obstacle():
        raise Declined(obstacle)
    from flashpool._cpu import planning

    return planning.plan(operation, problem)


def describe() -> dict[str, str]:
    if obstacle := _obstacle():
        return {"status": f"unusable: {obstacle}"}
    from flashpool._cpu import planning
    from flashpool._cpu.jit import disk_cache
    from flashpool._cpu.jit.instruction_sets import sets_of_host

    return {
        "status": "usable",
        "instruction set": planning.chosen_set().name,
        "instruction sets of this processor": ", ".join(isa.name for isa in sets_of_host()),
        "kernel cache": disk_cache.describe(),
    }
