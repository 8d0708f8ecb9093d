"""Fits the strategies' plans to the contract of `flashpool._core.contract`."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from flashpool._backends.gpu import backward, forward, indexing
from flashpool._backends.gpu.kernels.lanes import reveal
from flashpool._backends.gpu.launch import TRITON_TYPES
from flashpool._core.contract import Operand, Plan
from flashpool._core.operations import (
    GRADIENT,
    INPUT,
    INPUT_GRADIENT,
    LOCATED,
    MASK,
    POOLED,
    STARTS,
    Operation,
)
from flashpool._core.problem import Problem

# Triton decides this for its own library when it is imported, and for ours when we are.
INTERPRETED = not any(isinstance(function, triton.JITFunction) for function in (tl.sum, reveal))


def plan(operation: Operation, problem: Problem) -> Plan:
    # A strategy has a parameter for each tensor that any problem may have, and is given None for the rest.
    parameters: tuple[Operand, ...] | None
    match operation:
        case Operation.POOL | Operation.POOL_WITH_MASK:
            strategy, run, *_ = forward.plan(problem, operation is Operation.POOL_WITH_MASK)
            parameters = INPUT, STARTS, POOLED, MASK
        case Operation.BACKWARD:
            strategy, run, *_ = backward.plan(problem)
            parameters = GRADIENT, MASK, INPUT, STARTS, INPUT_GRADIENT
        case _:
            strategy, run = "indices", indexing.plan(operation, problem)
            parameters = (MASK, STARTS, LOCATED) if operation is Operation.LOCATE else None
    return Plan(strategy, _adapt(run, parameters or (), operation, problem))


def _adapt(
    run: Callable[..., bool | None], parameters: tuple[Operand, ...], operation: Operation, problem: Problem
) -> Callable[..., bool | None]:
    operands, results = problem.slots(operation)
    given = [slot.operand for slot in operands + results]
    mask_at = given.index(MASK) if MASK in given and not problem.mask.by_tap else None
    absent = [place for place, parameter in enumerate(parameters) if parameter not in given]
    switches = problem.device.index is not None and torch.accelerator.device_count() > 1

    def adapted(*tensors: torch.Tensor) -> bool | None:
        arguments: list[Any] = list(tensors)
        if mask_at is not None:
            arguments[mask_at] = triton.reinterpret(tensors[mask_at], TRITON_TYPES[problem.mask.dtype])
        for place in absent:
            arguments.insert(place, None)
        if not switches:
            return run(*arguments)
        # Triton launches on the current device, and on that device's current stream.
        with torch.accelerator.device_index(problem.device.index):
            return run(*arguments)

    return adapted
