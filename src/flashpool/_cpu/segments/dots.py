"""The gradient of the weights: for each one, the product of its part of a row with its segment's gradient."""

from collections.abc import Iterator
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._cpu.segments.arguments import Numbers, Tasks, sum_of_lanes
from flashpool._cpu.segments.sheets import Rows, Sheets
from flashpool._cpu.segments.sorting import Bounds
from flashpool._jit.control import Variable, loop
from flashpool._jit.floats import convert
from flashpool._jit.memory import first_lanes
from flashpool._jit.values import Operand, Value, Width, constant, intrinsic, where

ITEMS_AHEAD = 8


class DotJob(NamedTuple):
    """The sheets that one weight covers follow each other."""

    lane: DType
    vector: Width  # no longer than a row
    width: Operand
    sheets: Sheets
    covered: Operand  # the sheets of each weight
    items: Operand
    gradient: Rows
    segments: Numbers
    input: Rows
    gather: Numbers | None
    divisors: Bounds | None  # for a mean
    skip_nan: bool
    result: Rows

    def each_item(self, tasks: Tasks) -> Iterator["_Item"]:
        lists = self.segments, self.gather
        for item in loop(*tasks.share_of(self.items)):
            ahead = (item + ITEMS_AHEAD).clamp(max=self.items - 1)
            rows = [item if each is None else each.read(item) for each in lists]
            yield _Item(
                self, item, rows, [ahead if each is None else each.unchecked(ahead) for each in lists]
            )


class _Item(NamedTuple):
    job: DotJob
    number: Value
    rows: list[Value]  # of the gradient and of the input
    coming: list[Value]  # those of a later item

    def factors(self, sheet: Operand, column: Operand) -> list[Value]:
        job, factors = self.job, []
        for tensor, row, coming in zip(
            job.sheets.select(sheet, (job.gradient, job.input)), *self[2:], strict=True
        ):
            tensor.at(coming, column).prefetch(0, 1, level=1)
            factors.append(convert(tensor.load(row, column, [0], job.vector.lanes), job.lane))
        return [where(factors[1] == factors[1], each, 0.0) for each in factors] if job.skip_nan else factors

    def write(self, sheet: Operand, column: Operand, product: Value) -> None:
        job, result = self.job, self.job.sheets.select(sheet, self.job.result)
        if job.divisors is not None:
            product /= job.divisors.length(self.rows[0]).to(job.lane)
        product = where(job.segments.counts(self.number), product, 0.0)
        result.store(self.number, column, [0], convert(product, result.dtype))


def dot(job: DotJob, tasks: Tasks) -> None:
    vector, last = job.vector, job.width - job.vector.lanes
    # The last vector ends with the row, so some of its lanes have been counted already.
    counted = first_lanes(vector, (0 - job.width) & (vector.lanes - 1)) if vector.lanes > 1 else False
    for item in job.each_item(tasks):
        for first in loop(0, job.sheets.number, job.covered):
            total = Variable(constant(-0.0, job.lane, vector))
            for sheet in loop(0, job.covered):
                left, right = item.factors(first + sheet, last)
                total.value += where(counted, constant(0, job.lane, vector), left * right)
                for column in loop(0, last, vector.lanes):
                    total.value = intrinsic("fmuladd", *item.factors(first + sheet, column), total.value)
            item.write(first, 0, sum_of_lanes(total.value))


def multiply(job: DotJob, tasks: Tasks) -> None:
    """Each element has a weight of its own, so there is nothing to add up."""
    for item in job.each_item(tasks):
        for sheet in loop(0, job.sheets.number):
            for start in loop(0, job.width, job.vector.lanes):
                column = start.clamp(max=job.width - job.vector.lanes)
                left, right = item.factors(sheet, column)
                item.write(sheet, column, left * right)
