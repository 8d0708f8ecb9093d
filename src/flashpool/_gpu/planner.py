"""Fits the strategies' plans to the contract of `flashpool._problem`."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from flashpool._gpu import backward, forward, indexing
from flashpool._gpu.kernels.lanes import reveal
from flashpool._gpu.launch import TRITON_TYPES
from flashpool._problem import Operation, Plan, Problem, Reduction

# Triton decides this for its own library when it is imported, and for ours when we are.
INTERPRETED = not any(isinstance(function, triton.JITFunction) for function in (tl.sum, reveal))


def plan(operation: Operation, problem: Problem) -> Plan:
    # The tensors that a plan takes, each True if this problem has it.
    starts, selects = problem.fractional, problem.reduction.selects
    present: tuple[bool, ...]
    match operation:
        case Operation.POOL | Operation.POOL_WITH_MASK:
            with_mask = operation is Operation.POOL_WITH_MASK
            strategy, run = forward.plan(problem, with_mask)
            present = True, starts, True, with_mask
        case Operation.BACKWARD:
            strategy, run = backward.plan(problem)
            present = True, selects, problem.reduction is Reduction.NORM, starts, True
        case _:
            strategy, run = "indices", indexing.plan(operation, problem)
            present = (True, starts, True) if operation is Operation.LOCATE else ()
    return Plan(strategy, _adapt(run, present, operation, problem))


def _adapt(
    run: Callable[..., bool | None], present: tuple[bool, ...], operation: Operation, problem: Problem
) -> Callable[..., bool | None]:
    operands, results = problem.slots(operation)
    slots = (*operands, *results)
    wide_mask = problem.mask_dtype is not torch.uint8 and problem.mask_slot in slots
    mask_at = slots.index(problem.mask_slot) if wide_mask else None
    absent = [place for place, there in enumerate(present) if not there]

    def adapted(*tensors: torch.Tensor) -> bool | None:
        arguments: list[Any] = list(tensors)
        if mask_at is not None:
            arguments[mask_at] = triton.reinterpret(tensors[mask_at], TRITON_TYPES[problem.mask_dtype])
        for place in absent:
            arguments.insert(place, None)
        # Triton launches on the current device, and on that device's current stream.
        with torch.accelerator.device_index(problem.device.index):
            return run(*arguments)

    return adapted
