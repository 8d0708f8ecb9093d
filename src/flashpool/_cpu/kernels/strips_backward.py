"""The gradient of small sliding windows in the default layout, gathered strip by strip.

The input is cut into cells of one stride. A tap always falls on the same phase of a cell, a fixed number of
cells from its window. So lanes run along cells, each phase has a register, and phases are interleaved to store.
"""

import functools
from collections.abc import Iterator
from typing import TypeAlias

from flashpool._cpu.jit.control import Variable, loop, unravel, when
from flashpool._cpu.jit.launch import Launch, Worker
from flashpool._cpu.jit.shuffles import interleave
from flashpool._cpu.jit.target import Target
from flashpool._cpu.jit.values import Operand, Value, Width, lane_numbers, side_by_side, typed
from flashpool._cpu.job import Job
from flashpool._cpu.kernels import strips
from flashpool._cpu.kernels.strips import Tiling
from flashpool._cpu.kernels.tensors import Tensors
from flashpool._cpu.reducers import Route, State
from flashpool._cpu.windows import Place, join
from flashpool._geometry import Axis, ceil_divide

_Sums: TypeAlias = dict[tuple[int, int, int], State]
"""Partial gradients by cell row, counted from the current row of windows, and by phase down and across."""


def takes(job: Job) -> bool:
    return strips.takes(job) and job.axes[0].axis.dilation == 1


def launch(job: Job, target: Target) -> Launch:
    job = job.with_images_as_rows().fixing("kernel", "stride", "dilation", "before")
    rows, columns = (ceil_divide(windows.axis.size, windows.axis.stride) for windows in job.axes[1:])
    tiling, tasks = strips.tile(job, target, int(rows), int(columns))
    return Launch(kernel, tiling, job.tensors, tasks, job.work)


def _cells_and_phases(axis: Axis) -> list[tuple[int, int]]:
    return [divmod(tap * axis.dilation - axis.before, axis.stride) for tap in range(axis.kernel)]


class _Strip:
    """Writes the code for `lanes` cells of each row."""

    def __init__(self, tiling: Tiling, tensors: Tensors, cell: Value) -> None:
        self.tiling, self.tensors, self.cell = tiling, tensors, cell
        self.reducer, self.vector = tiling.job.reducer, Width(tiling.lanes)
        _, height, width = tiling.job.axes
        self.down, self.across = _cells_and_phases(height.axis), _cells_and_phases(width.axis)
        windows = {shift: lane_numbers(self.vector) + (cell - shift) for shift, _ in self.across}
        self.real = {shift: window.within(width.sources) for shift, window in windows.items()}
        self.places = {
            shift: width.source_place(window.clamp(0, width.sources - 1)) for shift, window in windows.items()
        }

    def _terms(
        self, image: Value, level: Operand, row: Value, real: Operand, first_tap: Operand
    ) -> Iterator[tuple[int, int, State]]:
        """What one row of windows gives to each tap down and phase across, in the order of the windows."""
        reducer, (depth, height, width) = self.reducer, self.tiling.job.axes
        real, row = row.within(height.sources) & real, row.clamp(0, height.sources - 1)
        lowest, highest = self.across[0][0], self.across[-1][0]
        offset = (
            ((image * depth.sources + level) * height.sources + row) * width.sources + self.cell - highest
        )
        self.tensors.prefetch(offset + self.tiling.ahead * width.sources, self.tiling.lanes)
        rows = [source.near(offset, self.tiling.lanes + highest - lowest) for source in self.tensors.sources]
        entered = {
            shift: reducer.keep(
                lanes & real, reducer.enter(*(row.load(highest - shift, self.vector) for row in rows))
            )
            for shift, lanes in self.real.items()
        }
        taps = list(enumerate(self.across))[::-1]
        if isinstance(reducer, Route):
            for down in range(len(self.down)):
                for tap, (shift, phase) in taps:
                    yield (
                        down,
                        phase,
                        reducer.mark(entered[shift], Place(), Place(first_tap + down * len(taps) + tap)),
                    )
            return
        # Every tap of a window gets the same, so the sums across serve each tap down.
        place = join(depth.source_place(level), height.source_place(row))
        shares = {
            shift: reducer.mark(state, join(place, self.places[shift]), Place())
            for shift, state in entered.items()
        }
        for phase in {phase for _, phase in self.across}:
            total = functools.reduce(
                reducer.combine, (shares[shift] for _, (shift, its) in taps if its == phase)
            )
            yield from ((down, phase, total) for down in range(len(self.down)))

    def _emit(self, image: Value, level: Operand, cell_row: Value, sums: _Sums) -> None:
        depth, height, width = self.tiling.job.axes
        identity, column = self.reducer.identity(self.vector), self.cell * width.axis.stride
        for down in range(height.axis.stride):
            row = cell_row * height.axis.stride + down
            phases = [sums.get((0, down, across), identity) for across in range(width.axis.stride)]
            state = tuple(side_by_side(interleave(member)) for member in zip(*phases, strict=True))
            offset = ((image * depth.targets + level) * height.targets + row) * width.targets + column
            with when(down == 0 or row < height.targets):
                self.tensors.prefetch_results(
                    offset + self.tiling.ahead * height.axis.stride * width.targets, state[0].width.total
                )
                self.tensors.write(offset, state, Place(), width.targets - column)

    def walk(self, image: Value, level: Operand, first: Value, end: Value) -> None:
        reducer, depth = self.reducer, self.tiling.job.axes[0]
        lowest, highest = self.down[0][0], self.down[-1][0]
        identity, levels = reducer.identity(self.vector), depth.span(level)
        pending = {
            (above, down, across): Variable(identity)
            for shift, down in self.down
            for above in range(shift - lowest)
            for _, across in self.across
        }
        for row in loop(first - highest, end - lowest):
            sums: _Sums = {key: variable.value for key, variable in pending.items()}
            for number in range(depth.most):
                source = typed(levels.first + number).clamp(max=depth.sources - 1)
                first_tap = (level - depth.axis.start(source)) * len(self.down) * len(self.across)
                for tap, across, term in self._terms(image, source, row, number < levels.length, first_tap):
                    key = (self.down[tap][0] - lowest, self.down[tap][1], across)
                    sums[key] = reducer.combine(sums[key], term) if key in sums else term
            for (above, down, across), variable in pending.items():
                variable.value = sums.get((above + 1, down, across), identity)
            with when(lowest == highest or row + lowest >= first):
                self._emit(image, level, row + lowest, sums)


def kernel(tiling: Tiling, worker: Worker) -> None:
    job, images, rows, columns, lanes, _ = tiling
    tensors = Tensors(job, worker.tensors, lanes)
    for task in loop(worker.first, worker.end):
        group, level, band, run = unravel(task, job.axes[0].targets, rows.number, columns.number)
        for cell in loop(*columns.bounds(run), lanes):
            strip = _Strip(tiling, tensors, cell)
            for image in loop(*images.bounds(group)):
                strip.walk(image, level, *rows.bounds(band))
