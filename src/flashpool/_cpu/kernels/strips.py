"""Lanes along the width, for small sliding windows in the default layout.

A strip is one vector of output columns, walked down the rows. Each input row is reduced along the width once,
and goes into the windows still open above it, which stay in registers.
"""

import functools
import itertools
import operator
from typing import NamedTuple

import torch

from flashpool._cpu.jit.control import Variable, both, loop, stepping, unravel, when
from flashpool._cpu.jit.launch import Launch, Worker
from flashpool._cpu.jit.memory import Buffer, Held, Part
from flashpool._cpu.jit.shuffles import pick
from flashpool._cpu.jit.target import Target
from flashpool._cpu.jit.values import Operand, Value, Width, lane_numbers
from flashpool._cpu.job import Job
from flashpool._cpu.kernels.tensors import Tensors
from flashpool._cpu.kernels.walks import Blocks, fold, lanes_for
from flashpool._cpu.reducers import State
from flashpool._cpu.windows import Place, join
from flashpool._geometry import Axis, ceil_divide, larger

LONGEST_STRIDE = 4
LONGEST_WINDOW = 7
TILE_BYTES = 12 * 1024
"""A tile and the next, which is being prefetched, stay in the first-level cache while the strips cross it."""
COLUMNS_PER_TILE = 1024


class Tiling(NamedTuple):
    """Rows and columns count windows. Backward they count cells: see `strips_backward`."""

    job: Job
    images: Blocks
    rows: Blocks
    columns: Blocks
    vector: Width

    def corner(self, task: Value) -> tuple[Operand, Operand]:
        """Where a task's tile starts among the elements and among the windows."""
        depth, height, width = (windows.axis for windows in self.job.axes)
        group, level, band, run = unravel(
            task, self.job.axes[0].targets, self.rows.number, self.columns.number
        )
        image, row, column = group * self.images.size, band * self.rows.size, run * self.columns.size
        levels = (level, level // depth.stride) if self.job.backward else (level * depth.stride, level)
        elements = ((image * depth.size + levels[0]) * height.size + row * height.stride) * width.size
        windows = ((image * depth.outputs + levels[1]) * height.outputs + row) * width.outputs
        return elements + column * width.stride, windows + column

    def ahead(self, task: Value) -> tuple[Operand, ...]:
        """How far on the next task's elements and windows lie, for prefetching."""
        return tuple(map(operator.sub, self.corner(task + 1), self.corner(task)))


def takes(job: Job) -> bool:
    depth, height, width = (windows.axis for windows in job.axes)
    return (
        job.channels == 1
        and job.position is torch.int32
        and all(windows.slides for windows in job.axes)
        and max(height.stride, width.stride) <= LONGEST_STRIDE
        and max(height.kernel, width.kernel) <= LONGEST_WINDOW
        and max(height.extent, width.extent) <= 2 * LONGEST_WINDOW
        and depth.kernel <= 3
    )


def tile(job: Job, target: Target, rows: int, columns: int) -> tuple[Tiling, int]:
    """Cuts `rows` by `columns` for each level of each image into tiles, and counts them."""
    depth, height, width = (windows.axis for windows in job.axes)
    lanes = lanes_for(columns, target.lanes(job.reducer.lane))
    runs = Blocks.of(columns, COLUMNS_PER_TILE // width.stride, lanes)
    row_bytes = min(runs.size, columns) * width.stride * height.stride * job.reducer.dtype.itemsize
    # A band reads again the rows that it shares with the band above, so it is several times as tall as those.
    band = max(TILE_BYTES // row_bytes, 4 * (ceil_divide(height.extent, height.stride) - 1), 2)
    bands = Blocks.of(rows, band)
    images = Blocks.of(job.images, band // rows if depth.size == 1 else 1)
    tasks = images.number * job.axes[0].targets * bands.number * runs.number
    return Tiling(job, images, bands, runs, Width(lanes)), tasks


def launch(job: Job, target: Target) -> Launch:
    job = job.with_images_as_rows().fixing("kernel", "stride", "dilation")
    tiling, tasks = tile(job, target, job.axes[1].targets, job.axes[2].targets)
    return Launch(kernel, tiling, job.tensors, tasks, job.work)


def _load_tap(row: Buffer, axis: Axis, tap: int, lanes: int) -> Value:
    """One tap of `lanes` windows. Taps that lie in the same run of strides share its loads."""
    strides, phase = divmod(tap * axis.dilation, axis.stride)
    run = row.load(strides * axis.stride, Width(lanes * axis.stride))
    return run if axis.stride == 1 else pick(run, range(phase, run.lanes, axis.stride))


def _watched_taps(axis: Axis, lanes: int) -> list[int]:
    """A few taps that between them read all that a strip's windows do."""
    seen: set[int] = set()
    taps = []
    for tap in (*range(min(axis.stride, axis.kernel)), *reversed(range(axis.kernel))):
        read = {lane * axis.stride + tap * axis.dilation for lane in range(lanes)}
        if not read <= seen:
            seen |= read
            taps.append(tap)
    return taps


class _Strip:
    """Writes the code for the windows of one vector of columns, which may all lie `inside` the row."""

    def __init__(
        self, tiling: Tiling, tensors: Tensors, column: Value, inside: bool, ahead: tuple[Operand, ...]
    ) -> None:
        self.job, self.tensors, self.column, self.ahead = tiling.job, tensors, column, ahead
        self.reducer, self.vector = tiling.job.reducer, tiling.vector
        width = self.job.axes[2]
        axis, columns = width.axis, lane_numbers(self.vector) + column
        starts = (axis.start(columns) + tap * axis.dilation for tap in range(axis.kernel))
        needs_masks = not inside and not width.whole
        self.real = [Held(start.within(axis.size), self.reducer.lane) for start in starts if needs_masks]
        self.part = None if inside else Part(self.vector, width.targets - column)
        # Tags count from the window's own first column, which makes them constants.
        place = width.target_place(columns)
        self.place = Place(0, place.first - place.tag, place.divisor)

    def _across(self, taps: list[State]) -> State:
        reducer = self.reducer
        states = [reducer.mark(state, Place(tap), Place()) for tap, state in enumerate(taps)]
        if self.real:
            states = [
                reducer.keep(real.condition, state) for real, state in zip(self.real, states, strict=True)
            ]
        return functools.reduce(reducer.combine, states)

    def _reduce_row(self, offset: Value, row: Value, level: Operand) -> State:
        depth, height, width = self.job.axes
        axis, lanes = width.axis, self.vector.lanes
        offset += self.job.source_offset(0, level, 0, 0)
        self.tensors.prefetch(offset + self.ahead[0], lanes * axis.stride)
        length = ((axis.extent - 1) // axis.stride + lanes) * axis.stride
        rows = [source.near(offset, length) for source in self.tensors.sources]
        loaded = ([_load_tap(memory, axis, tap, lanes) for memory in rows] for tap in range(axis.kernel))
        taps = list(itertools.starmap(self.reducer.enter, loaded))
        self.tensors.watch(*(taps[tap] for tap in _watched_taps(axis, lanes)))
        place = join(depth.source_place(level), height.source_place(row))
        return self.reducer.mark(self._across(taps), place, Place())

    def _write(self, offset: Value, level: Operand, row: Value, state: State) -> None:
        depth, height, _ = self.job.axes
        place = join(depth.target_place(level), height.target_place(row), self.place)
        self.tensors.prefetch_results(offset + self.ahead[1], self.vector.lanes)
        self.tensors.write(offset, state, place, self.part)

    def walk(self, image: Value, level: Operand, first: Value, end: Value) -> None:
        reducer, (depth, height, width) = self.reducer, self.job.axes
        axis, levels, identity = height.axis, depth.span(level), reducer.identity(self.vector)
        taps, top = range(0, axis.extent, axis.dilation), larger(axis.start(first), 0)
        overlap = ceil_divide(axis.extent, axis.stride) - 1
        pending = [Variable(identity) for _ in range(overlap)]
        reading = self.job.source_offset(image, 0, axis.start(first - overlap), width.axis.start(self.column))
        writing = self.job.target_offset(image, level, first - overlap, self.column)
        steps = (reading, axis.stride * width.sources), (writing, width.targets)
        for output, source, target in stepping(first - overlap, end, *steps):
            # Each step reads the rows that complete one window, and adds them to the windows below it too.
            totals = {below: window.value for below, window in enumerate(pending)}
            for line in range(max(axis.extent - axis.stride, 0), axis.extent):
                readers = [below for below in range(overlap + 1) if line - below * axis.stride in taps]
                if not readers:
                    continue
                row, reduced = axis.start(output) + line, Variable(identity)
                with when((height.whole and not overlap) or (row - top).within(axis.size - top)):
                    reduce_row = functools.partial(self._reduce_row, source + line * width.sources, row)
                    reduced.value = fold(reducer, self.vector, [levels], reduce_row)
                for below in readers:
                    state = reduced.value
                    if below in totals:
                        state = reducer.combine(totals[below], state, ordered=depth.axis.kernel == 1)
                    totals[below] = state
            for below, window in enumerate(pending, 1):
                window.value = totals.get(below, identity)
            with when(not overlap or output >= first):
                self._write(target, level, output, totals[0])


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    job, images, rows, columns, (lanes, _) = tiling
    depth, _, width = job.axes
    axis, tensors = width.axis, Tensors(job, worker.tensors, lanes)
    for task in loop(worker.first, worker.end):
        group, level, band, run = unravel(task, depth.targets, rows.number, columns.number)
        ahead = tiling.ahead(task)
        for column in loop(*columns.bounds(run), lanes):
            clear = (axis.start(column) >= 0) & (axis.start(column + lanes - 1) + axis.extent <= axis.size)
            for inside in both(clear):
                strip = _Strip(tiling, tensors, column, inside, ahead)
                for image in loop(*images.bounds(group)):
                    strip.walk(image, level, *rows.bounds(band))
    return tensors.saw_nan
