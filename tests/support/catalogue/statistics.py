"""The variance, the product and logsumexp, and masks of each form."""

import dataclasses
import math

import torch

from flashpool._core.dtypes import DType
from flashpool._core.windows.operands import INPUT, VALID
from flashpool._core.windows.operations import Operation
from flashpool._torch import decompositions as aten
from support.catalogue.entry import Entry
from support.catalogue.windows import last, rows, stack
from support.oracle import Expected
from support.problems import make_problem, torch_slots

POOL, MASK, BACKWARD = Operation.POOL, Operation.POOL_WITH_WINNERS, Operation.BACKWARD


class Composed:
    """The oracle is our composition of PyTorch's operators in float64. Other tests hold it to loops."""

    def __init__(self, problem, generator, special):
        self.problem, self.generator, self.special = problem, generator, special

    def _draw(self, slot):
        chance = torch.rand(slot.shape, generator=self.generator)
        if slot.operand == VALID:
            return chance < 0.6
        values = torch.randint(-20, 21, slot.shape, generator=self.generator).div(4)
        if slot.operand == INPUT and self.special:
            values = values.masked_fill(chance < 0.05, math.nan).masked_fill(chance > 0.97, -math.inf)
        return values.double()

    def case(self, operation):
        wide = self.problem._replace(dtype=DType.float64)
        operand_slots, result_slots = torch_slots(operation, wide)
        self.special &= operation is not BACKWARD
        operands = list(map(self._draw, operand_slots))
        results = [torch.empty(slot.shape, dtype=slot.dtype) for slot in result_slots]
        aten.plan(operation, wide).run(*operands, *results)
        values, *masks = results
        tolerance = None if wide.reduction.selects else 1e-5 * (1 + values.abs().nan_to_num(0, 0))
        return operands, [Expected(values, tolerance), *map(Expected, masks)]

    def objectionable(self, operation, operands):
        return []


def omitting(make, broadcast=None, skip_nan=False):
    """`broadcast` lists the dimensions along which the mask has size 1. None means that there is no mask."""

    def problem(size, dtype):
        plain = make(size, dtype)
        options = {"masked": broadcast is not None, "skip_nan": skip_nan, "empty": -3.0}
        plain = plain._replace(reduction=dataclasses.replace(plain.reduction, **options))
        if broadcast is None:
            return plain
        shape = plain.form(INPUT).shape
        return plain._replace(valid=tuple(1 if at in broadcast else each for at, each in enumerate(shape)))

    return problem


def whole(reduction, planes, length):
    return lambda size, dtype: make_problem(reduction, (*planes, length + size), length + size, dtype=dtype)


def signals(reduction, *window, **options):
    return lambda size, dtype: make_problem(
        reduction, (1, 11, 2 * size + 40), *window, dtype=dtype, **options
    )


def entry(kernel, operation, name, problem, dtype=torch.float32, **options):
    return Entry(kernel, operation, name, problem, dtype, oracle=Composed, **options)


ENTRIES = [
    entry("direct", POOL, "variance", rows("var", 3, 1, 1, correction=1.0)),
    entry(
        "separable", POOL, "deviation", rows("std", (3, 20), 1, (1, 10), height=9, extra=20), torch.bfloat16
    ),
    entry("channels+channels", BACKWARD, "deviation", last("std", (5, 6), 3, 2, 1)),
    entry("planes", POOL, "variance", omitting(stack("var", 9, 1, 4), (), skip_nan=True)),
    entry("direct", POOL, "masked_rows", omitting(rows("mean", 3, 2, 1), (1, 2), skip_nan=True)),
    entry("direct", MASK, "masked_columns", omitting(rows("max", 3, 1, 1), (3,)), torch.float16),
    entry("separable", MASK, "masked", omitting(rows("min", 16, (1, 2), 8, height=18), (1,))),
    entry("doubling", MASK, "masked", omitting(rows("min", 9, 1, 4, height=11), (1,)), torch.float16),
    entry("channels", POOL, "masked_pixels", omitting(last("max", (5, 7), 2, 2), (1,)), torch.bfloat16),
    entry("separable_channels", POOL, "masked", omitting(last("sum", (7, 8), 5, 1, 2), (0, 3))),
    entry("blocks", POOL, "gaps", omitting(rows("mean", 4, 4, height=9, extra=64), skip_nan=True)),
    entry(
        "blocks",
        POOL,
        "shared_mask",
        omitting(rows("max", (3, 2), (3, 2), 1, 1, True, height=7, extra=70), (1,)),
    ),
    entry(
        "blocks", POOL, "masked_rows", omitting(rows("var", (2, 3), (2, 3), extra=48), (3,)), torch.bfloat16
    ),
    entry("rolling", POOL, "deviation", signals("std", 20, 1, correction=1.0)),
    entry("rolling", POOL, "masked", omitting(signals("var", 40, 1, 17), (1,), skip_nan=True), torch.float16),
    entry("rolling+rolling", BACKWARD, "variance", signals("var", 35, 1, 9), torch.float64),
    entry("direct", POOL, "product", rows("prod", 3, 1, 1)),
    entry("channels+channels", BACKWARD, "product", last("prod", (5, 6), 2, 1, 1)),
    entry("channels", POOL, "logsumexp", omitting(last("logsumexp", (5, 6), 3, 2, 1), (1,))),
    entry("channels+channels", BACKWARD, "logsumexp", last("logsumexp", (5, 6), 3, 2, 1)),
    entry("contiguous_reduce", POOL, "masked", omitting(whole("mean", (3, 7), 70), (1,))),
    entry(
        "contiguous_reduce+contiguous_reduce",
        POOL,
        "masked",
        omitting(whole("std", (1, 2), 2**18), (1,)),
        sizes=(1,),
    ),
]
