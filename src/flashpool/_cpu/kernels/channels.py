"""Lanes along the channels: each target's window is reduced whole, in registers.

Geometry is the same in every lane, so this takes any window in either direction, and needs no scratch memory.
"""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from flashpool._cpu.jit.control import both, loop, unravel
from flashpool._cpu.jit.launch import Fixed, Launch, Worker
from flashpool._cpu.jit.target import Target
from flashpool._cpu.jit.values import Operand, Value, Width, where
from flashpool._cpu.job import Job
from flashpool._cpu.kernels.tensors import Tensors
from flashpool._cpu.kernels.walks import Blocks, fold
from flashpool._cpu.reducers import State
from flashpool._cpu.windows import Span, join
from flashpool._geometry import ceil_divide, smaller

UNROLLED_TAPS = 27
ELEMENTS_PER_TASK = 32 * 1024


class ChannelGroups(NamedTuple):
    """Channels in groups of `width`. The last group steps back over the one before, so every lane is real."""

    width: Width
    channels: Operand
    size: Operand  # the channels of a block; the last block also takes the rest, so no two blocks overlap
    blocks: Operand

    @staticmethod
    def of(job: Job, target: Target, registers: int, split: bool) -> "ChannelGroups":
        channels = int(job.channels)
        lanes = min(target.lanes(job.reducer.lane), 1 << (channels.bit_length() - 1))
        if job.small:
            lanes, registers = lanes if lanes == target.lanes(job.reducer.lane) else 1, 1
        # Each group costs its registers, and about as much as one more for its addresses and loops.
        counts = range(min(registers, channels // lanes), 0, -1)
        registers = min(counts, key=lambda count: ceil_divide(channels, count * lanes) * (count + 1))
        size = lanes * registers if split else channels
        return ChannelGroups(Width(lanes, registers), channels, size, channels // size)

    def of_block(self, block: Value) -> Iterator[Any]:
        first = block * self.size
        end = where(block == self.blocks - 1, self.channels, first + self.size)
        for channel in loop(first, end, self.width.total):
            yield smaller(channel, end - self.width.total)


class Tiling(NamedTuple):
    job: Job
    columns: Blocks
    groups: ChannelGroups
    unrolled: bool


def launch(job: Job, target: Target) -> Launch:
    width, taps = job.axes[-1], math.prod(axis.longest for axis in job.axes)
    unrolled = not job.small and all(axis.slides for axis in job.axes)
    unrolled &= (
        math.prod(axis.most for axis in job.axes) <= UNROLLED_TAPS
        and len(job.reducer.members) * job.reducer.lane.itemsize <= 16
    )
    if unrolled:
        job = job.fixing("kernel", "stride", "dilation")
    registers = 2 if unrolled else target.registers // 2 // len(job.reducer.members)
    if job.reducer.is_costly:
        registers = 1
    columns = Blocks.of(width.targets, ELEMENTS_PER_TASK // (job.channels * taps))
    pixel_blocks = job.images * (job.target_plane // width.targets) * columns.number
    groups = ChannelGroups.of(job, target, registers, split=pixel_blocks < 64 and columns.size == 1)
    tiling = Tiling(job, columns, groups, unrolled and not job.reducer.is_costly)
    return Launch(kernel, tiling, job.tensors, pixel_blocks * groups.blocks, job.work)


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    job, columns, groups, unrolled = tiling
    reducer, (depth, height, width) = job.reducer, job.axes
    tensors = Tensors(job, worker.tensors, groups.width.lanes)
    row_stride = width.sources * job.channels
    strides = (height.sources * row_stride, row_stride, job.channels)

    def reduce_pixel(image: Value, block: Value, target: tuple[Any, ...], spans: list[Span]) -> None:
        place = join(*(axis.target_place(at) for axis, at in zip(job.axes, target, strict=True)))
        pixel = (target[0] * height.targets + target[1]) * width.targets + target[2]
        for channel in groups.of_block(block):
            start = image * depth.sources * strides[0] + channel

            def element(*source: Operand, start: Value = start) -> State:
                state = tensors.read(start + sum(map(operator.mul, source, strides)), groups.width)
                tensors.watch(state)
                source_place = join(
                    *(axis.source_place(at) for axis, at in zip(job.axes, source, strict=True))
                )
                return reducer.mark(state, source_place, place)

            tensors.write_channels(image, pixel, channel, fold(reducer, groups.width, spans, element), place)

    for task in loop(worker.first, worker.end):
        image, level, row, run, block = unravel(
            task, depth.targets, height.targets, columns.number, groups.blocks
        )
        outer = [depth.span(level), height.span(row)]
        for column in loop(*columns.bounds(run)):
            spans = [*outer, width.span(column)]
            full = [span._replace(length=axis.most) for span, axis in zip(spans, job.axes, strict=True)]
            is_full = unrolled and functools.reduce(
                operator.and_, (a.length == b.length for a, b in zip(spans, full, strict=True))
            )
            for inside in both(is_full):
                reduce_pixel(image, block, (level, row, column), full if inside else spans)
    return tensors.saw_nan
