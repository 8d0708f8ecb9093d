"""Lanes along the channels: each target's window is reduced whole, in registers.

Geometry is the same in every lane, so this takes any window, in either direction.
"""

import functools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from flashpool._cpu.jit.control import both, loop, stepping, unravel
from flashpool._cpu.jit.launch import Fixed, Launch, Worker
from flashpool._cpu.jit.target import Target
from flashpool._cpu.jit.values import Operand, Value, typed, where
from flashpool._cpu.job import Job
from flashpool._cpu.kernels.pixels import Channels, Pixels
from flashpool._cpu.kernels.tensors import Tensors
from flashpool._cpu.kernels.walks import Blocks, fold
from flashpool._cpu.reducers import State
from flashpool._cpu.windows import Span, Steady, join
from flashpool._geometry import ceil_divide, smaller

UNROLLED_TAPS = 27
ELEMENTS_PER_TASK = 8 * 1024
FEWEST_TASKS = 64
PREFETCH_BYTES = 2048


class Tiling(NamedTuple):
    job: Job
    columns: Blocks
    channels: Channels
    steady: Steady
    unrolled: bool


def launch(job: Job, target: Target) -> Launch:
    reducer, taps = job.reducer, math.prod(windows.most for windows in job.axes)
    unrolled = (
        taps <= UNROLLED_TAPS
        and not (job.small or reducer.is_costly)
        and all(windows.slides for windows in job.axes)
    )
    if unrolled:
        job = job.fixing("kernel", "stride", "dilation")
        job = job._replace(axes=tuple(windows._replace(radix=Fixed(windows.radix)) for windows in job.axes))
    width, rows = job.axes[-1], job.images * job.axes[0].targets * job.axes[1].targets
    pixels = ELEMENTS_PER_TASK // job.channels * width.targets // max(width.sources, width.targets)
    if job.planar:
        columns = Blocks.of(width.targets, pixels, target.lanes(reducer.dtype))
    else:
        columns = Blocks.of(width.targets, max(pixels, min(32, rows * width.targets // FEWEST_TASKS)))
    # A long window is read in as few passes as the registers allow, since each pass skips through memory.
    registers = 4 if taps <= UNROLLED_TAPS else target.registers // 2 // len(reducer.members)
    channels = Channels.of(job, target, registers, split=rows * width.targets < FEWEST_TASKS)
    tiling = Tiling(job, columns, channels, width.steady, unrolled)
    if job.small:
        tiling = tiling._replace(steady=Steady(*map(Fixed, (0, 0, 1, 0))))
    staging = Pixels.staging_bytes(job, target, columns.size, channels.widest_block)
    return Launch(kernel, tiling, job.tensors, rows * columns.number * channels.blocks, job.work, (staging,))


def _alike(steady: Steady, first: Value, end: Value) -> Iterator[tuple[Value, Operand]]:
    """Loops over the columns in sets that share their geometry, yielding the first and their number."""
    low = typed(steady.first).clamp(first, end)
    high = typed(steady.end).clamp(low, end)
    leaders = smaller(low + steady.period, high)
    for number in loop(first, end - (high - leaders)):
        column = where(number < leaders, number, number + (high - leaders))
        yield column, where((column >= low) & (column < high), ceil_divide(high - column, steady.period), 1)


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    job, columns, channels, steady, unrolled = tiling
    reducer, vector, (depth, height, width) = job.reducer, channels.width, job.axes
    tensors, ahead = Tensors(job, worker.tensors, vector.lanes), PREFETCH_BYTES // reducer.dtype.itemsize

    def is_new(taps: tuple[Operand, ...]) -> bool:
        """Whether a window that is not the first on any axis is the first to hold a tap."""
        axes = [windows.axis for windows in job.axes]
        return job.backward or all(
            axis.dilation > 1 or tap >= axis.kernel - axis.stride
            for tap, axis in zip(taps, axes, strict=True)
        )

    def reduce_columns(
        pixels: Pixels, target: tuple[Operand, ...], spans: list[Span], count: Operand, ordinary: bool
    ) -> None:
        place = join(*(windows.target_place(at) for windows, at in zip(job.axes, target, strict=True)))

        def element(start: Value, *taps: Operand) -> State:
            steps = [tap * span.step for tap, span in zip(taps, spans, strict=True)]
            offset = start + job.source_offset(0, *steps)
            state = tensors.read(offset, vector)
            if not ordinary or is_new(taps):
                tensors.watch(state)
                tensors.prefetch(offset + ahead, vector.total)
            places = (
                windows.source_place(span.first + step)
                for windows, span, step in zip(job.axes, spans, steps, strict=True)
            )
            return reducer.mark(state, join(*places), place)

        box = [Span(0, span.length) for span in spans]
        corners = (
            job.source_offset(pixels.image, *(span.first for span in spans)),
            steady.advance * job.channels,
        )
        first_pixel = (target[0] * height.targets + target[1]) * width.targets + target[2]
        for _, corner, pixel in stepping(0, count, corners, (first_pixel, steady.period)):
            for channel in channels.groups(*pixels.channels):
                pixels.write(
                    pixel,
                    channel,
                    fold(reducer, vector, box, functools.partial(element, corner + channel)),
                    place,
                )

    for task in loop(worker.first, worker.end):
        image, level, row, run, block = unravel(
            task, depth.targets, height.targets, columns.number, channels.blocks
        )
        first, end = columns.bounds(run)
        line = (level * height.targets + row) * width.targets
        pixels = Pixels(
            job, tensors, worker.scratch[0], image, (line + first, line + end), channels.bounds(block)
        )
        outer = [depth.span(level), height.span(row)]
        for column, count in _alike(steady, first, end):
            target, spans = (level, row, column), [*outer, width.span(column)]
            whole = [
                span._replace(length=windows.most) for span, windows in zip(spans, job.axes, strict=True)
            ]
            for inside in both(unrolled and _is_ordinary(job, target, spans)):
                reduce_columns(pixels, target, whole if inside else spans, count, inside)
        pixels.flush()
    return tensors.saw_nan


def _is_ordinary(job: Job, target: tuple[Operand, ...], spans: list[Span]) -> Operand:
    """Whether a target has all the sources that any has, and is not the first of windows that overlap."""
    tests = [span.length == windows.most for span, windows in zip(spans, job.axes, strict=True)]
    if job.reducer.misses_nan:
        tests += [
            at > 0
            for at, windows in zip(target, job.axes, strict=True)
            if windows.axis.kernel > windows.axis.stride
        ]
    return functools.reduce(operator.and_, tests)
