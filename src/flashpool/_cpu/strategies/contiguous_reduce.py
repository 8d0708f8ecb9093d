"""Windows that are long runs of memory, as global pooling's are. Lanes run along the window itself.

A window is first reduced to one vector. Reducing that to one number would take several shuffles, so as many
windows as there are lanes wait, and are halved together. With four lanes:

    window a   a0 a1 a2 a3 \\
    window b   b0 b1 b2 b3 /  a01 a23 b01 b23 \\
    window c   c0 c1 c2 c3 \\                    a b c d
    window d   d0 d1 d2 d3 /  c01 c23 d01 d23 /

With a few channels last, the run holds them in turn, as in r g b r g b. After a period of some vectors, each
lane meets the same channel again. So a period is reduced at a time, and the channels are parted at the end.
The gaps in a view, such as `x[:, :3]` of r g b a, are reduced as channels too, and then dropped.
"""

import functools
import math
from typing import Any, NamedTuple

from flashpool._core.geometry import ceil_divide, larger, smaller
from flashpool._cpu.reducers import Place, Reducer, State, join
from flashpool._cpu.reducers.base import choose
from flashpool._cpu.shared.costs import Rates, mean_taps
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import BLOCKED_TERMS, Blocks, chain_of_blocks, fold_in_blocks, positions
from flashpool._jit.control import Variable, loop, unravel, when
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Launch, Worker, unfixed
from flashpool._jit.memory import Buffer, Part, Table, first_lanes
from flashpool._jit.shuffles import evens_and_odds
from flashpool._jit.values import Operand, Value, Width, integer_like, lane_numbers, side_by_side

ELEMENTS_PER_TASK = 64 * 1024
PREFETCH_BYTES = 8192
MOST_CHANNELS = 8
REGISTERS = 4


class Tiling(NamedTuple):
    job: Job
    windows: Blocks
    stride: Width  # what the main loop takes at a time
    period: Width  # after which each lane holds the same channel again
    blocked: bool
    images_ahead: Operand | None  # in a view of small planes, how far on the image to prefetch is

    @property
    def longest_chain(self) -> int:
        depth, height, width = (windows.longest for windows in self.job.axes)
        strides = width * self.job.pixel // self.stride.total
        along = chain_of_blocks(strides) if self.blocked else strides
        return unfixed(depth * height * (along + self.stride.registers) + self.period.registers + 8)


def _period(job: Job, lanes: int) -> Width:
    return Width(lanes, job.pixel // math.gcd(job.pixel, lanes))


def takes(job: Job, isa: InstructionSet) -> bool:
    is_run = job.axes[-1].axis.dilation == 1
    few_channels = job.channels <= job.pixel <= min(MOST_CHANNELS, isa.lanes(job.reducer.lane))
    return is_run and few_channels and not (job.backward or job.planar or job.small)


def launch(job: Job, isa: InstructionSet) -> Launch:
    job = job.with_rows_joined()
    lanes, length = isa.lanes(job.reducer.lane), job.axes[-1].longest * job.pixel
    cycle = _period(job, lanes)
    is_long = length >= 8 * lanes and not job.reducer.is_costly
    stride = Width(lanes, max(REGISTERS // cycle.registers if is_long else 1, 1) * cycle.registers)
    job = job._replace(
        channels=Fixed(job.channels), view=job.view and job.view._replace(pixel=Fixed(job.pixel))
    )
    job = job.with_windows_as_images() if job.is_tiled else job
    if job.target_plane == 1:
        job = job.fixing("outputs")
    size = larger(smaller(lanes, ELEMENTS_PER_TASK // job.longest_window) // job.channels, 1)
    total = unfixed(job.images * job.target_plane)
    windows = Blocks(total, size, -(-total // size))
    blocked = job.reducer.rounds and length // stride.total > 2 * BLOCKED_TERMS
    plane = job.source_plane * job.pixel * job.reducer.dtype.itemsize
    ahead = ceil_divide(PREFETCH_BYTES, plane) if job.view and plane <= 8 * PREFETCH_BYTES else None
    tiling = Tiling(job, windows, stride, cycle, blocked, ahead)
    return Launch(kernel, tiling, job.tensors, windows.number, job.work)


def cost(tiling: Tiling, rates: Rates) -> float:
    job, windows, stride, period = tiling[:4]
    depth, height, width = job.axes
    strides, rest = divmod(round(mean_taps(width)) * job.pixel, stride.total)
    periods, rest = divmod(rest, period.total)
    element = rates.read + rates.position * (1 + (job.pixel > 1))
    run = (
        rates.folding(strides, stride.registers, element)
        + (depth.longest * height.longest > 1) * rates.prices.walk
    )
    run += (
        rates.folding(periods + (rest > 0), period.registers, element)
        + (rest > 0) * period.registers * rates.keep
    )
    parted = (job.pixel > 1) * period.registers * rates.keep + (period.registers - 1) * rates.unordered
    window = (
        mean_taps(depth) * mean_taps(height) * run + (stride.registers - period.registers) * rates.unordered
    )
    window += job.channels * (rates.step + parted + rates.scratch())
    window += sum(rates.span(each) + (each.targets > 1) * rates.prices.span for each in job.axes)
    window += 3 * rates.locating(job)  # Two of these say what to prefetch.
    halving = (stride.lanes - 1) * (rates.step + 3 * rates.scratch() + 2 * rates.shuffle + rates.unordered)
    written = sum(map(rates.place, job.axes)) + rates.write + rates.partial
    return windows.total * window + windows.number * (halving + written)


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


def _merged(reducer: Reducer, states: list[State], registers: int) -> State:
    """Cuts the states into parts of this many registers, and combines them all."""
    parts = [
        tuple(side_by_side(member.registers[start : start + registers]) for member in state)
        for state in states
        for start in range(0, state[0].width.registers, registers)
    ]
    return functools.reduce(functools.partial(reducer.combine, ordered=False), parts)


class _Window:
    """Writes the code that reduces one window to one period of vectors."""

    def __init__(self, tiling: Tiling, tensors: Tensors) -> None:
        self.tiling, self.job, self.reducer, self.tensors = tiling, tiling.job, tiling.job.reducer, tensors
        self.totals = {size: Variable(self.reducer.identity(size)) for size in (tiling.stride, tiling.period)}

    def _marked(self, state: State, start: Value, place: Place) -> State:
        self.tensors.watch(state)
        if not isinstance(self.job.axes[2].radix, Value):  # There are no tags.
            return self.reducer.add_position(state, Place(), Place())
        columns = lane_numbers(state[0].width, integer_like(self.reducer.lane)) // self.job.pixel
        return self.reducer.add_position(state, Place(columns + start // self.job.pixel + place.tag), Place())

    def _add(self, state: State) -> None:
        total = self.totals[state[0].width]
        total.value = self.reducer.combine(total.value, state)

    def add_run(self, offset: Value, length: Value, place: Place, ahead: Operand) -> None:
        """Takes whole strides, then whole periods, then what is left."""
        tensors = self.tensors

        def element(size: Width, start: Value) -> State:
            if self.job.uncached or self.job.view is not None:  # They would slow a plain read of the cache.
                tensors.prefetch(offset + start + ahead, size.total)
            return self._marked(tensors.read(offset + start, size), start, place)

        def stride(number: Value) -> State:
            return element(self.tiling.stride, number * self.tiling.stride.total)

        done: Operand = 0
        for size in self.totals:
            count = length // size.total
            if self.tiling.blocked and size == self.tiling.stride:
                self._add(fold_in_blocks(self.reducer, size, count, stride))
            else:
                for start in loop(done, count * size.total, size.total):
                    self._add(element(size, start))
            done = count * size.total
        with when(done < length):
            rest, real = tensors.read_near(offset + done, size), first_lanes(size, length - done)
            self._add(self._marked(self.reducer.keep(real, rest), done, place))

    def reduce(self, image: Value, *target: Any) -> State:
        job, ahead = self.job, PREFETCH_BYTES // self.reducer.dtype.itemsize
        if self.tiling.images_ahead is not None:
            ahead = job.source_offset(image + self.tiling.images_ahead, 0, 0, 0) - job.source_offset(
                image, 0, 0, 0
            )
        *outer, (first, length, _) = (axis.span(at) for axis, at in zip(job.axes, target, strict=True))
        for position in ((level, row, first) for level, row in positions(outer)):
            place = join(*(axis.source_place(at) for axis, at in zip(job.axes, position, strict=True)))
            elements = length * job.pixel - (job.pixel - job.channels)
            self.add_run(job.source_offset(image, *position), elements, place, ahead)
        totals = [total.value for total in self.totals.values()]
        return _merged(self.reducer, totals, self.tiling.period.registers)


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    job, windows, _, cycle = tiling[:4]
    reducer, vector, channels = job.reducer, Width(cycle.lanes), job.channels
    tensors, counts = Tensors(job, worker.tensors, vector.lanes), [axis.targets for axis in job.axes]
    staged = Table(Buffer.on_stack(member, vector.lanes**2) for member in reducer.members)
    for number in loop(0, vector.lanes):
        staged.store(number * vector.lanes, reducer.identity(vector))
    for task in loop(worker.first, worker.end):
        first, end = windows.bounds(task)
        for window in loop(first, end):
            state = _Window(tiling, tensors).reduce(*unravel(window, *counts))
            for channel in loop(0, channels):
                own = job.pixel == 1 or lane_numbers(cycle) % job.pixel == channel
                alone = _merged(reducer, [choose(own, state, reducer.identity(cycle))], 1)
                staged.store(((window - first) * channels + channel) * vector.lanes, alone)
        numbers = lane_numbers(vector, job.position) // channels + first % job.target_plane
        _, *target = unravel(numbers, *counts)
        place = join(*(axis.target_place(at) for axis, at in zip(job.axes, target, strict=True)))
        results = _across_lanes(reducer, staged, vector)
        tensors.write(first * channels, results, place, Part(vector, (end - first) * channels))
    return tensors.saw_nan
