"""Fits the strategies' plans to the contract of `flashpool._core.contract`.

Strategies and tiles come from rules, with no autotuning. By their instruction counts, these should fall
furthest short of a plain copy's speed: windows of 5 and more at a stride of 1, and in the default layout the
gradient of adaptive max pooling and 16-bit tensors of odd width. A long window that is not a whole plane gets
at most 32 threads, so a few of those leave a device idle.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from flashpool._core.contract import Operand, Plan
from flashpool._core.windows.operands import GRADIENT, INPUT, INPUT_GRADIENT, LOCATED, POOLED, STARTS, WINNERS
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.problem import WindowProblem
from flashpool._torch.gpu import backward, forward, indexing
from flashpool._torch.gpu.kernels.lanes import reveal
from flashpool._torch.gpu.launch import TRITON_TYPES

# Triton decides this for its own library when it is imported, and for ours when we are.
INTERPRETED = not any(isinstance(function, triton.JITFunction) for function in (tl.sum, reveal))


def plan(operation: Operation, problem: WindowProblem) -> Plan:
    # A strategy has a parameter for each tensor that any problem may have, and is given None for the rest.
    parameters: tuple[Operand, ...] | None
    match operation:
        case Operation.POOL | Operation.POOL_WITH_WINNERS:
            strategy, run, *_ = forward.plan(problem, operation is Operation.POOL_WITH_WINNERS)
            parameters = INPUT, STARTS, POOLED, WINNERS
        case Operation.BACKWARD:
            strategy, run, *_ = backward.plan(problem)
            parameters = GRADIENT, WINNERS, INPUT, STARTS, INPUT_GRADIENT
        case _:
            strategy, run = "indices", indexing.plan(operation, problem)
            parameters = (WINNERS, STARTS, LOCATED) if operation is Operation.LOCATE else None
    return Plan(strategy, _adapt(run, parameters or (), operation, problem))


def _adapt(
    run: Callable[..., bool | None],
    parameters: tuple[Operand, ...],
    operation: Operation,
    problem: WindowProblem,
) -> Callable[..., bool | None]:
    operands, results = operation.slots(problem)
    given = [slot.operand for slot in operands + results]
    winners_at = given.index(WINNERS) if WINNERS in given and not problem.winners.by_tap else None
    absent = [place for place, parameter in enumerate(parameters) if parameter not in given]
    switches = problem.device.index is not None and torch.accelerator.device_count() > 1

    def adapted(*tensors: torch.Tensor) -> bool | None:
        arguments: list[Any] = list(tensors)
        if winners_at is not None:
            arguments[winners_at] = triton.reinterpret(
                tensors[winners_at], TRITON_TYPES[problem.winners.dtype]
            )
        for place in absent:
            arguments.insert(place, None)
        if not switches:
            return run(*arguments)
        # Triton launches on the current device, and on that device's current stream.
        with torch.accelerator.device_index(problem.device.index):
            return run(*arguments)

    return adapted
