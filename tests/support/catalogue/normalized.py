"""The kernels of the fused batch norm and pool. The size goes along the lanes: the width, or the channels."""

import math

import torch

from flashpool._backends.aten import normalized as composition
from flashpool._core.normalized import NormalizedOperation, NormalizedProblem
from support.catalogue.entry import Entry
from support.oracle import Expected
from support.problems import make_problem

MOMENTS, POOL, WITH_MASK, BACKWARD = NormalizedOperation


class NormOracle:
    """PyTorch's operators in float64. The norm of small integers is exact, so both see the same ties."""

    def __init__(self, problem, generator, special):
        self.problem = problem._replace(windows=problem.windows._replace(dtype=torch.float64))
        self.generator, self.special = generator, special

    def _results(self, operation, operands):
        results = [torch.empty(slot.shape, dtype=slot.dtype) for slot in self.problem.slots(operation)[1]]
        composition.plan(operation, self.problem).run(*operands, *results)
        return results

    def _draw(self, slot):
        numbers = torch.randint(-3, 4, slot.shape, generator=self.generator).double()
        return 4 ** numbers.clamp(0, 1) if slot.operand.name == "variance" else numbers

    def case(self, operation):
        operands = list(map(self._draw, self.problem.slots(operation)[0]))
        if operation is BACKWARD and not self.problem.shares_ties:
            operands[-1] = self._results(WITH_MASK, operands[1:-1])[1]
        if self.special and operation is POOL:
            operands[0].view(-1)[::7] = math.nan
        rounds = operation in (MOMENTS, BACKWARD)
        return operands, [
            Expected(result, 1e-5 * (1 + result.abs().max()).expand(result.shape) if rounds else None)
            for result in self._results(operation, operands)
        ]

    def objectionable(self, operation, operands):
        return ()


def entry(kernel, operation, name, windows, sizes, dtype=torch.float32, shares_ties=False):
    def problem(size, dtype):
        return NormalizedProblem(windows(size, dtype), 0.0, True, True, shares_ties)

    return Entry(kernel, operation, name, problem, dtype, NormOracle, sizes, ("tally", "take", "locate"))


def rows(size, dtype):
    return make_problem("max", (1, 2, 5, size), 3, 2, 1, dtype=dtype)


def pixels(size, dtype):
    return make_problem("max", (2, size, 4, 5), 2, dtype=dtype, layout="channels_last")


def planes(size, dtype):
    """So large that they are taken a piece at a time."""
    return make_problem("max", (2, 2, 300, size), 2, dtype=dtype)


def signals(size, dtype):
    return make_problem("max", (1, 17, size), size, dtype=dtype)


ENTRIES = [
    entry("tally+sweep+tally", MOMENTS, "rows", rows, (33, 67)),
    entry("tally+sweep+tally", MOMENTS, "channels-last", pixels, (17, 35), torch.bfloat16),
    entry("tally+pieces(sweep+strips)", POOL, "pieces", planes, (65, 71)),
    entry("tally+sweep+channels", WITH_MASK, "channels-last", pixels, (17, 35)),
    entry(
        "tally+pieces(locate+take+sweep)+tally+pieces(strips_backward+sweep)",
        BACKWARD,
        "pieces",
        planes,
        (65, 71),
    ),
    entry("tally+locate+take+sweep+tally+channels+sweep", BACKWARD, "channels-last", pixels, (17, 35)),
    entry(
        "tally+sweep+runs+broadcast+sweep+tally+sweep+runs+broadcast+sweep",
        BACKWARD,
        "shared-ties",
        signals,
        (65, 131),
        shares_ties=True,
    ),
]
