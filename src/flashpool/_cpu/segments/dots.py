"""The gradient of the weights: for each item, the product of its row with its segment's gradient."""

from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._cpu.segments.arguments import Numbers, Stored, Tasks, sum_of_lanes
from flashpool._cpu.segments.sorting import Bounds
from flashpool._jit.control import Variable, loop
from flashpool._jit.floats import convert
from flashpool._jit.memory import first_lanes
from flashpool._jit.values import Operand, Value, Width, constant, intrinsic, where

ITEMS_AHEAD = 8


class DotJob(NamedTuple):
    lane: DType
    vector: Width  # no longer than a row
    width: Operand
    items: Operand
    gradient: Stored
    segments: Numbers
    input: Stored
    gather: Numbers | None
    divisors: Bounds | None  # for a mean
    result: Stored


def dot(job: DotJob, tasks: Tasks) -> None:
    vector, lists, tensors = job.vector, (job.segments, job.gather), (job.gradient, job.input)
    last = job.width - vector.lanes
    # The last vector ends with the row, so some of its lanes have been counted already.
    counted = first_lanes(vector, (0 - job.width) & (vector.lanes - 1)) if vector.lanes > 1 else False

    def factors(rows: list[Stored], coming: list[Stored], column: Operand) -> list[Value]:
        for row in coming:
            row.prefetch(column, 1, level=1)
        return [convert(row.load(column, vector), job.lane) for row in rows]

    for item in loop(*tasks.share_of(job.items)):
        ahead = (item + ITEMS_AHEAD).clamp(max=job.items - 1)
        numbers = [item if each is None else each.read(item) for each in lists]
        later = [ahead if each is None else each.unchecked(ahead) for each in lists]
        rows, coming = (
            [tensor.at(number * job.width) for tensor, number in zip(tensors, which, strict=True)]
            for which in (numbers, later)
        )
        left, right = factors(rows, coming, last)
        total = Variable(where(counted, constant(0, job.lane, vector), left * right))
        for column in loop(0, last, vector.lanes):
            total.value = intrinsic("fmuladd", *factors(rows, coming, column), total.value)
        product = sum_of_lanes(total.value)
        if job.divisors is not None:
            product /= job.divisors.length(numbers[0]).to(job.lane)
        job.result.store(item, convert(product, job.result.dtype))
