"""Windows of any shape that overlap little, with a window in each lane.

The lanes gather their windows' keys, and then settle the median's key bit by bit, from the highest: a bit is
set if no more than the median's rank of keys lie below the number that it would make. For the keys
6 1 5 3 7, whose median has 2 keys below it:

    trial   keys below it   the median so far
    100          2                100
    110          3                100
    101          2                101, which is 5
"""

import functools
import math
import operator
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide
from flashpool._cpu.medians.keys import Keys, Median
from flashpool._cpu.shared.axes import Span
from flashpool._cpu.shared.outputs import Outputs, task_size, vectors
from flashpool._cpu.shared.walks import Blocks, positions
from flashpool._jit.control import Variable, loop, unravel
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Launch, Worker
from flashpool._jit.memory import Buffer, Part, Table
from flashpool._jit.values import Operand, Value, Width, typed, where

TASK_ELEMENTS = 64 * 1024


class Tiling(NamedTuple):
    median: Median
    outputs: Blocks
    longest: tuple[Operand, ...]  # the real taps that a window can have along each axis
    lane: DType  # holds a key or a count
    vector: Width


def launch(median: Median, isa: InstructionSet) -> Launch:
    job, lane = median.job, DType.int64 if median.key.itemsize == 8 else DType.int32
    lanes, windows = isa.lanes(lane), job.images * job.channels * job.target_plane
    size = min(ceil_divide(TASK_ELEMENTS, median.taps * lanes) * lanes, task_size(job))
    outputs = Blocks(windows, size, ceil_divide(windows, size))
    longest = tuple(
        Fixed(1) if axis.is_unit and not job.small else int(axis.axis.longest) for axis in job.axes
    )
    scratch = (median.taps * isa.vector_bytes,) * median.members
    tiling = Tiling(median, outputs, longest, lane, Width(lanes))
    return Launch(kernel, tiling, median.tensors, outputs.number, 16 * windows * median.taps, scratch)


def _gather(
    tiling: Tiling, keys: Keys, outputs: Outputs, spans: list[Span], table: Table
) -> tuple[Value, Value]:
    """Fills the table, and returns the count and the lowest key of each window."""
    job, vector = tiling.median.job, tiling.vector
    count, lowest = (Variable(typed(first, tiling.lane, vector)) for first in (0, keys.absent))
    slot, base = Variable(0), outputs.base * job.channels * job.source_plane
    for taps in positions([Span(0, length) for length in tiling.longest]):
        pairs = list(zip(spans, taps, strict=True))
        inside = functools.reduce(
            operator.and_, (typed(span.length, job.position) > tap for span, tap in pairs)
        )
        offsets = outputs.input_offset(
            outputs.plane_index([span.first + tap * span.step for span, tap in pairs])
        )
        state = keys.keep(inside, keys.gather(base, where(inside, offsets, 0)))
        state = tuple(member.to(tiling.lane) for member in state)
        table.store(slot.value, state)
        slot.value += vector.lanes
        count.value += keys.present(state).to(tiling.lane)
        lowest.value = state[0].clamp(max=lowest.value)
    return count.value, lowest.value


def _key_of_rank(tiling: Tiling, keys: Keys, table: Table, rank: Value) -> Value:
    vector, found = tiling.vector, Variable(typed(keys.lowest, tiling.lane, tiling.vector))
    for bit in loop(8 * tiling.median.key.itemsize - 1, -1, -1):
        trial, below = found.value + (typed(1) << bit), Variable(typed(0, tiling.lane, vector))
        for slot in loop(0, math.prod(tiling.longest) * vector.lanes, vector.lanes):
            below.value += (table.load(slot, vector)[0] < trial).to(tiling.lane)
        found.value = where(below.value <= rank, trial, found.value)
    return found.value


def _first_holder(tiling: Tiling, keys: Keys, table: Table, key: Value) -> list[Operand]:
    """Which of its window's real taps, along each axis, is the first with this key."""
    first = Variable(typed(0, tiling.lane, tiling.vector))
    for number in loop(math.prod(tiling.longest) - 1, -1, -1):
        state = table.load(number * tiling.vector.lanes, tiling.vector)
        first.value = where(keys.matches(state, key), number, first.value)
    return unravel(first.value.to(tiling.median.job.position), *tiling.longest[1:])


def kernel(tiling: Tiling, worker: Worker) -> None:
    median, job, keys = tiling.median, tiling.median.job, Keys(tiling.median, worker.tensors)
    table = Table(Buffer(pointer, tiling.lane) for pointer in worker.scratch)
    for task in loop(worker.first, worker.end):
        for outputs in vectors(job, *tiling.outputs.bounds(task), tiling.vector.lanes):
            spans = [windows.span(number) for windows, number in zip(job.axes, outputs.position, strict=True)]
            count, lowest = _gather(tiling, keys, outputs, spans, table)
            rank = (count - 1) >> 1
            rank = where(lowest == keys.nan, 0, rank) if median.spreads_nan else rank
            key, entry = _key_of_rank(tiling, keys, table, rank), None
            if median.entry is not None:
                taps = _first_holder(tiling, keys, table, key)
                place = [span.first + tap * span.step for span, tap in zip(spans, taps, strict=True)]
                entry = keys.entry(outputs.position, place)
            keys.write(
                outputs.offset, keys.results(key, entry, count == 0), Part(tiling.vector, outputs.remaining)
            )
