"""The kernels of the fused batch norm and pool. The size goes along the lanes: the width, or the channels."""

import math

import torch

from flashpool._core.batch_norm_pool import BatchNormMax, BatchNormPoolOperation, BatchNormPoolProblem
from flashpool._core.dtypes import DType
from flashpool._torch.decompositions import batch_norm_pool as composition
from support.catalogue.entry import Entry
from support.oracle import Expected
from support.problems import make_problem, torch_slots

MOMENTS, POOL, WITH_MASK, BACKWARD = BatchNormPoolOperation


class NormOracle:
    """PyTorch's operators in float64. The norm of small integers is exact, so both see the same ties."""

    def __init__(self, problem, generator, special):
        self.problem = problem._replace(windows=problem.windows._replace(dtype=DType.float64))
        self.generator, self.special = generator, special

    def _results(self, operation, operands):
        results = [
            torch.empty(slot.shape, dtype=slot.dtype) for slot in torch_slots(operation, self.problem)[1]
        ]
        composition.plan(operation, self.problem).run(*operands, *results)
        return results

    def _draw(self, slot):
        numbers = torch.randint(-3, 4, slot.shape, generator=self.generator).double()
        return 4 ** numbers.clamp(0, 1) if slot.operand.name == "variance" else numbers

    def case(self, operation):
        operands = list(map(self._draw, operation.slots(self.problem)[0]))
        if operation is BACKWARD and not self.problem.reduction.shares_ties:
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
    """In `kernel`, "map" and "end" stand for the two passes over channels."""

    def problem(size, dtype):
        reduction = BatchNormMax(epsilon=0.0, of_batch=True, rectified=True, shares_ties=shares_ties)
        return BatchNormPoolProblem(windows(size, dtype), reduction)

    kernel = kernel.replace("map", "channel_map_reduce").replace("end", "channel_finalize")
    return Entry(
        kernel, operation, name, problem, dtype, NormOracle, sizes, ("channel_finalize", "take", "locate")
    )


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
    entry("end+map+end", MOMENTS, "rows", rows, (33, 67)),
    entry("end+map+end", MOMENTS, "channels-last", pixels, (17, 35), torch.bfloat16),
    entry("end+pieces(map+direct)", POOL, "pieces", planes, (65, 71)),
    entry("end+map+channels", WITH_MASK, "channels-last", pixels, (17, 35)),
    entry(
        "end+pieces(locate+take+map)+end+pieces(direct_backward+map)",
        BACKWARD,
        "pieces",
        planes,
        (65, 71),
    ),
    entry("end+locate+take+map+end+channels+map", BACKWARD, "channels-last", pixels, (17, 35)),
    entry(
        "end+map+contiguous_reduce+broadcast+map+end+map+contiguous_reduce+broadcast+map",
        BACKWARD,
        "shared-ties",
        signals,
        (65, 131),
        shares_ties=True,
    ),
]
