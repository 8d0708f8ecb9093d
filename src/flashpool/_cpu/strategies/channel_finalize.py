"""Works out a few numbers for each channel, from others and from the partial sums of `channel_map_reduce`.

There is so little to do that this uses no lanes. A task is one channel, and is computed in float64:

    partial sums   a0 a1 a2   b0 b1 b2      three for each of the channels a and b
    weights        v          w
    results        compute(a0+a1+a2, v)   compute(b0+b1+b2, w)
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flashpool._core.dtypes import DType
from flashpool._jit.control import Variable, loop
from flashpool._jit.floats import convert
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import Buffer
from flashpool._jit.values import Operand, Value, constant


class Column(NamedTuple):
    """A tensor that gives each channel one number: the sum of some rows and parts, or a single entry."""

    dtype: DType
    step: Operand = 1  # from one channel to the next
    sums: tuple[tuple[Operand, Operand], ...] = ()  # the count and the step of each dimension that is summed


class Finalizer(NamedTuple):
    compute: Callable[..., Sequence[Value]]  # of the options and each column's number, in float64
    options: Any
    columns: tuple[Column, ...]
    results: tuple[DType, ...]


def launch(finalizer: Finalizer, channels: int) -> Launch:
    terms = math.prod(count for count, _ in finalizer.columns[0].sums)
    return Launch(
        kernel, finalizer, len(finalizer.columns) + len(finalizer.results), channels, 16 * channels * terms
    )


def _total(entries: Buffer, sums: Sequence[tuple[Operand, Operand]]) -> Value:
    if not sums:
        return convert(entries.load(0), DType.float64)
    (count, step), total = sums[0], Variable(constant(0, DType.float64))
    for number in loop(0, count):
        total.value += _total(entries.at(number * step), sums[1:])
    return total.value


def kernel(finalizer: Finalizer, worker: Worker) -> None:
    for channel in loop(worker.first, worker.end):
        pointers = iter(worker.tensors)
        numbers = [
            _total(Buffer(next(pointers), column.dtype).at(channel * column.step), column.sums)
            for column in finalizer.columns
        ]
        for pointer, dtype, value in zip(
            pointers, finalizer.results, finalizer.compute(finalizer.options, *numbers), strict=True
        ):
            Buffer(pointer, dtype).store(channel, value.to(dtype))
