"""Segment pooling on the CPU: rows are sorted into `lists` and reduced, or if narrow go into `tables`."""

import ctypes
import functools

import torch

from flashpool._backends.cpu import overflow
from flashpool._backends.cpu.jit.instruction_sets import InstructionSet
from flashpool._backends.cpu.recipes import Recipe, Runner, chosen_set, on_tensors, runner
from flashpool._backends.cpu.segments.planning import Planner
from flashpool._core.contract import Plan
from flashpool._core.segments import MOST_NARROW, SegmentOperation, SegmentProblem

CACHED_RECIPES = 256


def _rounded_up(count: int) -> int:
    """By at most a quarter, and never past what 32 bits can number."""
    spare = max(count.bit_length() - 3, 0)
    rounded = -(-count >> spare) << spare
    return min(rounded, MOST_NARROW) if count <= MOST_NARROW else rounded


def _size_class(problem: SegmentProblem) -> SegmentProblem:
    rows, items, segments = map(_rounded_up, (problem.rows, problem.items, problem.segments))
    return problem._replace(rows=rows, items=items, segments=segments, row_shape=(problem.width,))


def recipe(operation: SegmentOperation, problem: SegmentProblem, isa: InstructionSet) -> Recipe:
    """Between the results and the temporaries, its steps take the counts of rows, items and segments."""
    return Planner(operation, problem, isa, torch.get_num_threads()).recipe()


@functools.lru_cache(CACHED_RECIPES)
def _runner(
    operation: SegmentOperation, problem: SegmentProblem, isa: InstructionSet, threads: int
) -> tuple[str, Runner]:
    steps = recipe(operation, problem, isa)
    return steps.name, runner(steps, isa)


def plan(operation: SegmentOperation, problem: SegmentProblem) -> Plan:
    for_threads = functools.partial(_runner, operation, _size_class(problem), chosen_set())
    counts = (ctypes.c_int64 * 3)(problem.rows, problem.items, problem.segments)

    def run(*addresses: int) -> int:
        # The sort has a part for each thread, and their number may have changed since the plan was made.
        return for_threads(torch.get_num_threads())[1](*addresses, ctypes.addressof(counts))

    slots = problem.slots(operation)
    recover = overflow.recovery(operation, problem.reduction, slots, run)
    return Plan(for_threads(torch.get_num_threads())[0], on_tensors(run, slots, recover=recover))
