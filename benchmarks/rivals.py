"""Times the kernels that could carry out an operation against each other, on one thread."""

import functools
import math
import time
from typing import NamedTuple
from unittest import mock

import numpy

from flashpool._arrays.launcher import HOST
from flashpool._core.contract import Plan, Role
from flashpool._core.dtypes import DType
from flashpool._core.forms import Array
from flashpool._core.windows.operands import WINNERS
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.problem import WindowProblem
from flashpool._cpu import choosing, planner, recipes, windows
from flashpool._cpu.shared.prices import BY_VECTOR_BYTES
from flashpool._engine import dispatch
from flashpool._jit.threads import THIS_THREAD

HOPELESS = 3.5
"""A kernel that is reckoned to take so many times as long as the best is not worth its compile."""
NANOSECONDS_PER_BYTE = 0.01
ROUNDS, SLOW_ROUNDS, TURN_SECONDS, SLOW_SECONDS = 5, 2, 1e-4, 5e-3
COMPARED_ELEMENTS = 20_000
ONE_THREAD = HOST._replace(threads=THIS_THREAD)


class Planned(NamedTuple):
    recipe: recipes.Recipe
    choices: list[choosing.Choice]  # of those steps that are chosen by their cost

    @property
    def name(self):
        return "+".join(choice.strategy.name for choice in self.choices)

    def estimate(self, isa, prices):
        return sum(choice.strategy.estimate(choice.subject, isa, prices) for choice in self.choices)


class Task(NamedTuple):
    operation: Operation
    problem: WindowProblem
    strides: tuple[int, ...] | None = None  # of the input, if it is a view

    @property
    def traffic(self):
        return sum(slot.nbytes for slots in self.operation.slots(self.problem) for slot in slots)

    def plan(self, isa, kernel=""):
        with choosing.forcing(kernel) as choices:
            recipe = windows.recipe(self.operation, self.problem, recipes.Variant(isa, strides=self.strides))
        return Planned(
            recipe, [each for step in recipe.steps for each in choices if each.launch is step.launch]
        )

    def rivals(self, isa):
        """The plan that is chosen, and then each that has another kernel in one of its steps, by name."""
        chosen = self.plan(isa)
        plans, names = [chosen], chosen.name.split("+")
        for step, choice in enumerate(chosen.choices):
            for other in choice.strategies:
                if other.plan(choice.subject, isa):
                    plans.append(self.plan(isa, "+".join([*names[:step], other.name, *names[step + 1 :]])))
        prices, floor = BY_VECTOR_BYTES[isa.vector_bytes], NANOSECONDS_PER_BYTE * self.traffic
        limit = HOPELESS * (chosen.estimate(isa, prices) + floor)
        rivals = {plan.name: plan for plan in plans if plan.estimate(isa, prices) + floor <= limit}
        return rivals | {chosen.name: chosen}


def tasks_of(call):
    """What a function asks of the kernels for windows. None of them is compiled or run."""
    tasks = []

    def plan(operation, problem, host):
        def reading(strides):
            task = Task(operation, problem, strides)
            can_read = windows.recipe(
                operation, problem, recipes.Variant(planner.chosen_set(), strides=strides)
            )
            return can_read and (lambda *arrays: tasks.append(task))

        return Plan("", reading(None), restride=reading)

    dispatch.forget()
    with mock.patch.object(planner, "plan", plan):
        call()
    dispatch.forget()
    return tasks


def _aligned(size):
    memory = numpy.zeros(size + 64, numpy.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


@functools.cache
def _noise(dtype: DType, length: int) -> Array:
    """The bytes of random elements."""
    values = numpy.random.default_rng(0).random(length, numpy.float32)
    if dtype is DType.bfloat16:
        values = (values.view(numpy.uint32) >> 16).astype(numpy.uint16)
    elif dtype is DType.bool:
        values = values < 0.7
    else:
        values = (values if dtype.is_floating_point else values * 127).astype(dtype.name)
    memory = _aligned(values.nbytes)
    memory[:] = values.view(numpy.uint8)
    return memory


def _operands(task, isa):
    operands = []
    for slot in task.operation.slots(task.problem)[0]:
        if slot.operand is WINNERS:
            forward = Task(Operation.POOL_WITH_WINNERS, task.problem)
            results = _results(forward)
            _runner(forward.plan(isa), isa, _operands(forward, isa) + results)()
            operands.append(results[1])
            continue
        strides = task.strides if task.strides and slot.operand.role is Role.DATA else slot.strides
        length = 1 + sum((size - 1) * stride for size, stride in zip(slot.shape, strides, strict=True))
        operands.append(_noise(slot.dtype, 2 ** max(length.bit_length(), 22)))
    return operands


def _results(task):
    return [_aligned(slot.nbytes) for slot in task.operation.slots(task.problem)[1]]


def _runner(plan, isa, arrays):
    run = recipes.runner(plan.recipe, isa, ONE_THREAD)
    return functools.partial(run, *(array.ctypes.data for array in arrays))


def _sample(memory, dtype):
    """Some of a result's elements, as floats."""
    elements = memory.view("uint16" if dtype is DType.bfloat16 else dtype.name)
    elements = elements[:: len(elements) // COMPARED_ELEMENTS | 1]
    if dtype is DType.bfloat16:
        elements = (elements.astype(numpy.uint32) << 16).view(numpy.float32)
    return elements.astype(float)


def race(task, plans, isa):
    """The seconds of each plan. They take turns, and only this thread's time counts. They must agree."""
    operands, results, slots = _operands(task, isa), _results(task), task.operation.slots(task.problem)[1]
    runs, expected = {name: _runner(plan, isa, operands + results) for name, plan in plans.items()}, None
    for name, run in runs.items():
        for result in results:
            result.fill(1)
        run()
        samples = [_sample(result, slot.dtype) for result, slot in zip(results, slots, strict=True)]
        expected = expected or samples
        for sample, right, slot in zip(samples, expected, slots, strict=True):
            error = (1e-4 + 2 * slot.dtype.eps) * abs(right).max() if slot.dtype.is_floating_point else 0
            if not numpy.allclose(sample, right, rtol=0, atol=error, equal_nan=True):
                raise AssertionError(f"{name} differs from {next(iter(runs))} on {task}")
    best = dict.fromkeys(runs, math.inf)
    for round in range(ROUNDS):
        for name, run in runs.items():
            if round < SLOW_ROUNDS or best[name] < min(SLOW_SECONDS, 2 * min(best.values()) + TURN_SECONDS):
                calls, start = math.ceil(TURN_SECONDS / best[name]) or 1, time.thread_time()
                for _ in range(calls):
                    run()
                best[name] = min(best[name], (time.thread_time() - start) / calls)
    return best
