"""Windows that hold long runs of memory, as global pooling's do: lanes run along the window itself.

A vector's worth of windows is then reduced across its lanes together, for about three operations a window.
"""

import functools
import math
from typing import Any, NamedTuple

from flashpool._backends.cpu.jit.control import Variable, loop, unravel, when
from flashpool._backends.cpu.jit.instruction_sets import InstructionSet
from flashpool._backends.cpu.jit.launch import Launch, Worker
from flashpool._backends.cpu.jit.memory import Buffer, Part, Table, first_lanes
from flashpool._backends.cpu.jit.shuffles import evens_and_odds
from flashpool._backends.cpu.jit.values import Operand, Value, Width, integer_like, lane_numbers
from flashpool._backends.cpu.reducers import Place, Reducer, State, join
from flashpool._backends.cpu.shared.job import Job
from flashpool._backends.cpu.shared.tensors import Tensors
from flashpool._backends.cpu.shared.walks import Blocks, positions

ELEMENTS_PER_TASK = 64 * 1024
PREFETCH_BYTES = 8192


class Tiling(NamedTuple):
    job: Job
    windows: Blocks
    stride: Width  # what the main loop takes at a time


def takes(job: Job) -> bool:
    return job.channels == 1 and not job.backward and job.axes[-1].axis.dilation == 1


def launch(job: Job, isa: InstructionSet) -> Launch:
    lanes, width = isa.lanes(job.reducer.lane), job.axes[-1]
    registers = 4 if width.longest >= 8 * lanes and not job.reducer.is_costly else 1
    job = job.with_windows_as_images() if job.is_tiled else job
    if job.target_plane == 1:
        job = job.fixing("outputs")
    fitting = ELEMENTS_PER_TASK // math.prod(axis.longest for axis in job.axes)
    size = max(min(lanes, fitting), 1)
    total = int(job.images * job.target_plane)
    windows = Blocks(total, size, -(-total // size))
    return Launch(
        kernel,
        Tiling(job, windows, Width(lanes, registers)),
        job.tensors,
        windows.number,
        job.work,
    )


def _across_lanes(reducer: Reducer, staged: Table, vector: Width) -> State:
    """Reduces each of the staged vectors to one lane, by halving their number."""
    for level in range(vector.lanes.bit_length() - 1):
        for pair in loop(0, vector.lanes >> (level + 1)):
            left, right = (staged.load((2 * pair + side) * vector.lanes, vector) for side in (0, 1))
            evens, odds = zip(
                *(evens_and_odds(*members, level) for members in zip(left, right, strict=True)), strict=True
            )
            staged.store(pair * vector.lanes, reducer.combine(evens, odds, ordered=False))
    return staged.load(0, vector)


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    job, windows, stride = tiling
    reducer, vector, (depth, height, width) = job.reducer, Width(stride.lanes), job.axes
    tensors, counts = Tensors(job, worker.tensors, vector.lanes), [axis.targets for axis in job.axes]

    def reduce_window(image: Value, *target: Any) -> State:
        *outer, (first, length, _) = (axis.span(at) for axis, at in zip(job.axes, target, strict=True))
        totals = {size: Variable(reducer.identity(size)) for size in (stride, vector)}
        for level, row in positions(outer):
            offset = ((image * depth.sources + level) * height.sources + row) * width.sources + first
            place = join(depth.source_place(level), height.source_place(row), width.source_place(first))

            def add(start: Value, state: State, place: Place = place) -> None:
                size = state[0].width
                tensors.watch(state)
                tags = lane_numbers(size, integer_like(reducer.lane)) + start + place.tag
                totals[size].value = reducer.combine(
                    totals[size].value, reducer.mark(state, Place(tags), Place())
                )

            done: Operand = 0
            for size in totals:
                end = length // size.total * size.total
                for start in loop(done, end, size.total):
                    tensors.prefetch(offset + start + PREFETCH_BYTES // reducer.dtype.itemsize, size.total)
                    add(start, tensors.read(offset + start, size))
                done = end
            with when(done < length):
                add(
                    done,
                    reducer.keep(
                        first_lanes(vector, length - done), tensors.read_near(offset + done, vector)
                    ),
                )
        registers = [
            state
            for total in totals.values()
            for state in zip(*(member.registers for member in total.value), strict=True)
        ]
        return functools.reduce(functools.partial(reducer.combine, ordered=False), registers)

    staged = Table(Buffer.on_stack(member, vector.lanes**2) for member in reducer.members)
    for number in loop(0, vector.lanes):
        staged.store(number * vector.lanes, reducer.identity(vector))
    for task in loop(worker.first, worker.end):
        first, end = windows.bounds(task)
        for window in loop(first, end):
            staged.store((window - first) * vector.lanes, reduce_window(*unravel(window, *counts)))
        _, *target = unravel(lane_numbers(vector, job.position) + first % job.target_plane, *counts)
        place = join(*(axis.target_place(at) for axis, at in zip(job.axes, target, strict=True)))
        tensors.write(first, _across_lanes(reducer, staged, vector), place, Part(vector, end - first))
    return tensors.saw_nan
