"""One line of the catalogue."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from flashpool._core.contract import AnyOperation
from flashpool._cpu import choosing, planner
from flashpool._cpu.recipes import Variant
from flashpool._torch import cpu
from support import contract
from support.oracle import Oracle


def forced_plan(kernel, operation, problem):
    """A plan with this kernel, as are those that it makes later: for an input with NaN, or for a view."""

    def forced(function):
        return function and choosing.forcing(kernel)(function)

    plan = forced(cpu.plan)(operation, problem)
    assert plan.kernel == kernel, problem
    return plan._replace(
        run=forced(plan.run), restride=lambda strides: forced(forced(plan.restride)(strides))
    )


class Entry(NamedTuple):
    kernel: str  # as `explain` names it
    operation: AnyOperation
    name: str
    problem: Callable  # of a size, which goes along the lanes, and the dtype
    dtype: torch.dtype = torch.float32
    oracle: Callable = Oracle  # `contract.check` says what it must offer
    sizes: tuple[int, ...] | None = None  # in place of those around the ends of vectors
    scalar_steps: tuple[str, ...] = ()  # the steps that are not vector code by design, such as a sort

    def __str__(self):
        return f"{self.kernel}-{self.operation.value}-{self.name}"

    def sizes_around(self, lanes):
        edges = 1, lanes - 1, lanes, lanes + 1, 2 * lanes, 3 * lanes, 4 * lanes + 3, 8 * lanes, 24 * lanes - 1
        return self.sizes or edges

    def steps(self, isa):
        """The launches of a large problem, for any instruction set."""
        problem = self.problem(max(self.sizes or [300]), self.dtype)
        with choosing.forcing(self.kernel):
            return (
                planner.module_of(problem.kind).recipe(self.operation, problem, Variant(isa, threads=2)).steps
            )

    def checker(self, size):
        """Plans the problem of this size, and returns a function that takes `contract.check`'s options."""
        problem = self.problem(size, self.dtype)
        plan = forced_plan(self.kernel, self.operation, problem)
        return partial(contract.check, plan, self.operation, problem, size, oracle=self.oracle)
