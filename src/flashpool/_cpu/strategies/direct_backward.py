"""The gradient of small sliding windows in the default layout. Each element gathers from its windows.

The input is cut into cells of one stride. A tap always falls on the same element of a cell, its phase, and a
fixed number of cells from its window. So lanes run along the cells, with a register for each phase. For
windows A, B, C of 3 at a stride of 2, where A0 is what A gives to its tap 0:

    cell      0     1        2
    phase 0   A0    B0+A2    C0+B2
    phase 1   A1    B1       C1

The phases are interleaved to be stored. A strip walks down the rows as it does in `direct`.
"""

import functools
import itertools
from collections.abc import Callable
from typing import TypeAlias

from flashpool._core.geometry import Axis, ceil_divide
from flashpool._cpu.reducers import Place, State, join
from flashpool._cpu.reducers.extremes import Route
from flashpool._cpu.shared.costs import Rates, mean_taps
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.taps import Taps
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.strategies import direct
from flashpool._cpu.strategies.direct import Ahead, Tiling
from flashpool._jit.control import Variable, both, loop, stepping, unravel, when
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker, unfixed
from flashpool._jit.memory import Part
from flashpool._jit.shuffles import interleave
from flashpool._jit.values import Operand, Value, Width

_Sums: TypeAlias = dict[tuple[int, int, int], State]
"""Partial gradients by cell row, counted from the current row of windows, and by phase down and across."""


def takes(job: Job, isa: InstructionSet) -> bool:
    return job.backward and direct.is_short(job) and job.axes[0].axis.dilation == 1


def launch(job: Job, isa: InstructionSet) -> Launch:
    job = job.with_images_as_rows().fixing("kernel", "stride", "dilation", "before")
    rows, columns = (ceil_divide(windows.axis.size, windows.axis.stride) for windows in job.axes[1:])
    _, height, width = job.axes
    sums = height.most * height.axis.stride * width.axis.stride
    tiling, tasks = direct.tile(job, isa, unfixed(rows), unfixed(columns), held=sums + width.most)
    return Launch(kernel, tiling, job.tensors, tasks, job.work)


def cost(tiling: Tiling, rates: Rates) -> float:
    job, _, rows, _, (_, registers) = tiling
    depth, height, width = job.axes
    down, across, edges = height.axis, width.axis, min(2 / tiling.strips, 1)
    shifts, phases = len(dict(_shifts_and_phases(across))), min(across.kernel, across.stride)
    row = rates.step + (registers + (shifts > 1)) * (rates.read + edges * rates.keep)
    row += registers * (shifts - 1) * len(job.reducer.signature.sources) * rates.prices.shuffle
    if isinstance(job.reducer, Route):
        tap = rates.position - rates.prices.operation + rates.combine  # Its tag is a constant.
        row += registers * down.kernel * across.kernel * tap
    else:
        row += (registers + (shifts > 1)) * rates.position + rates.place(height)
        row += registers * (across.kernel - phases + (down.kernel - 1) * phases) * rates.combine
    stored = rates.write + edges * rates.partial + (across.stride - 1) * rates.shuffle
    written = down.stride * (rates.step + registers * across.stride * stored)
    band, shared = rows.total / rows.number, (down.extent - 1) // down.stride * (1 - 1 / rows.number)
    ends = rates.at_an_end(Width(tiling.vector.lanes, registers + 1), width.sources)
    reading = (band + shared) * mean_taps(depth) * row
    return ends + tiling.walks * (tiling.setup(rates) + reading + band * written)


def _shifts_and_phases(axis: Axis) -> list[tuple[int, int]]:
    return [divmod(tap * axis.dilation - axis.before, axis.stride) for tap in range(axis.kernel)]


class _Strip:
    """Writes the code for one strip of cells, which may all lie `inside` the row."""

    def __init__(self, tiling: Tiling, tensors: Tensors, cell: Value, inside: bool, ahead: Ahead) -> None:
        self.job, self.tensors, self.cell, self.ahead = tiling.job, tensors, cell, ahead
        self.reducer, self.vector = tiling.job.reducer, tiling.vector
        _, height, width = self.job.axes
        self.down, self.across = _shifts_and_phases(height.axis), _shifts_and_phases(width.axis)
        (lanes, registers), highest = self.vector, self.across[-1][0]
        self.shifts = list(dict(self.across))
        self.taps = Taps(self.reducer, [highest - shift for shift in self.shifts], 1, self.vector)
        windows = self.taps.columns(cell - highest)
        self.places = [width.source_place(at.clamp(0, width.sources - 1)) for at in windows]
        self.real = [] if inside else self.taps.masks(cell - highest, width.sources)
        self.column, self.stored = cell * width.axis.stride, Width(lanes, registers * width.axis.stride)
        self.part = None if inside else Part(self.stored, width.targets - self.column)

    def _at_each_shift(self, loads: list[State]) -> dict[int, State]:
        return dict(zip(self.shifts, self.taps.of(loads), strict=True))

    def _route(self, sums: _Sums, loads: list[State], first_tap: Operand) -> None:
        """Windows go from left to right, which adds in PyTorch's order."""
        lifted = self._at_each_shift(loads)
        for down, (rows, phase_down) in enumerate(self.down):
            for across, (shift, phase) in reversed(list(enumerate(self.across))):
                key, tap = (rows, phase_down, phase), Place(first_tap + down * len(self.across) + across)
                if key in sums:
                    sums[key] = self.reducer.absorb(sums[key], lifted[shift], Place(), tap)
                else:
                    sums[key] = self.reducer.add_position(lifted[shift], Place(), tap)

    def _spread(self, sums: _Sums, loads: list[State], place: Place) -> None:
        """Every tap of a window gets the same, so one sum across serves each tap down."""
        reducer = self.reducer
        shares = self._at_each_shift(
            [
                reducer.add_position(state, join(place, own), Place())
                for state, own in zip(loads, self.places, strict=True)
            ]
        )
        for phase in {phase for _, phase in self.across}:
            total = functools.reduce(
                reducer.combine, (shares[shift] for shift, its in self.across if its == phase)
            )
            for key in ((rows, phase_down, phase) for rows, phase_down in self.down):
                sums[key] = reducer.combine(sums[key], total) if key in sums else total

    def _write(self, start: Value, cell_row: Value, phases: Callable[[int, int], State]) -> None:
        _, height, width = self.job.axes
        for down in range(height.axis.stride):
            row = cell_row * height.axis.stride + down
            members = zip(*(phases(down, across) for across in range(width.axis.stride)), strict=True)
            state = tuple(interleave(member) for member in members)
            offset = start + down * width.targets
            with when(down == 0 or row < height.targets):
                self.tensors.prefetch_results(self.ahead.elements.step(self.stored.total), self.stored.total)
                self.tensors.write(offset, state, Place(), self.part)

    def walk(self, image: Value, level: Operand, first: Value, end: Value) -> None:
        depth, height, width = self.job.axes
        lowest, highest = self.down[0][0], self.down[-1][0]
        identity, levels = self.reducer.identity(self.vector), depth.span(level)
        keys = itertools.product(
            range(lowest, highest + 1), range(height.axis.stride), range(width.axis.stride)
        )
        variables = {key: Variable(identity) for key in keys}
        carried = {
            (rows, down, across)
            for own, down in self.down
            for rows in range(lowest, own)
            for _, across in self.across
        }
        top, stride = first - highest, height.axis.stride
        sources = self.job.source_offset(image, 0, top, self.cell - self.across[-1][0]), width.sources
        targets = (
            self.job.target_offset(image, level, (top + lowest) * stride, self.column),
            stride * width.targets,
        )
        for row, reading, writing in stepping(top, end - lowest, sources, targets):
            soon = self.ahead.windows.step(self.vector.total)
            for number in range(depth.most):
                source = levels.first + number
                with when(row.within(height.sources) & (number < levels.length)):
                    sums = {key: variables[key].value for key in (variables if number else carried)}
                    offset = reading + self.job.source_offset(0, source, 0, 0)
                    deeper = self.job.source_offset(0, source - level // depth.axis.stride, 0, 0)
                    self.tensors.prefetch(soon + deeper, self.vector.total)
                    loads = self.taps.read(self.tensors, offset, self.real)
                    if isinstance(self.reducer, Route):
                        self._route(
                            sums,
                            loads,
                            (level - depth.axis.start(source)) * len(self.down) * len(self.across),
                        )
                    else:
                        self._spread(sums, loads, join(depth.source_place(source), height.source_place(row)))
                    for key, state in sums.items():
                        variables[key].value = state
            with when(lowest == highest or row + lowest >= first):
                self._write(writing, row + lowest, lambda down, across: variables[lowest, down, across].value)
            for (rows, down, across), variable in variables.items():
                variable.value = (
                    variables[rows + 1, down, across].value if (rows, down, across) in carried else identity
                )


def kernel(tiling: Tiling, worker: Worker) -> None:
    job, images, rows, columns, vector = tiling
    tensors, (depth, _, width) = Tensors(job, worker.tensors, vector.lanes), job.axes
    shifts = [shift for shift, _ in _shifts_and_phases(width.axis)]
    for task in loop(worker.first, worker.end):
        group, level, band, run = unravel(task, depth.targets, rows.number, columns.number)
        ahead = tiling.ahead(task)
        for cell in loop(*columns.bounds(run), vector.total):
            has_windows = (cell >= shifts[-1]) & (cell + vector.total - shifts[0] <= width.sources)
            for inside in both(has_windows & ((cell + vector.total) * width.axis.stride <= width.targets)):
                strip = _Strip(tiling, tensors, cell, inside, ahead)
                for image in loop(*images.bounds(group)):
                    strip.walk(image, level, *rows.bounds(band))
