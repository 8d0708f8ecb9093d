"""Small sliding windows in the default layout. Lanes run along the width, with one window in each.

A strip is a few vectors of windows, which walks down the rows. Each row is loaded once and reduced across.
For windows of 3 at a stride of 2, that combines three vectors:

    the row   a b c d e f g h i
    tap 0     a c e g
    tap 1     b d f h
    tap 2     c e g i       which is tap 0, shifted by one lane

The result goes into every window above that is still open. Those stay in registers until they are complete.
"""

import functools
from typing import NamedTuple

from flashpool._core.geometry import Axis, ceil_divide, larger, smaller
from flashpool._cpu.reducers import Place, State, join
from flashpool._cpu.shared.costs import Rates, mean_taps
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.lookahead import Lookahead
from flashpool._cpu.shared.taps import Taps
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import Blocks, fold, lanes_for, registers_for
from flashpool._jit.control import Variable, both, loop, stepping, unravel, when
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Launch, Worker
from flashpool._jit.memory import Part
from flashpool._jit.values import Operand, Value, Width, lane_numbers

LONGEST_STRIDE = 4
LONGEST_WINDOW = 7
COSTLY_COPIES = 10
"""A step down the rows holds a copy of `combine` for each tap of each new row, and for each open window."""
TILE_BYTES = 24 * 1024
"""A tile stays in the first-level cache while the strips cross it, and the next is prefetched meanwhile."""
COLUMNS_PER_TILE = 1024
SHORT_ROW = 32
"""Prefetching cannot afford to test for the end of a row of so few windows."""
WIDEST_STRIP, LONGEST_RUN = 4, 8
"""In vectors of windows, and of elements. A wide strip reads memory more nearly in order."""


class Ahead(NamedTuple):
    elements: Lookahead
    windows: Lookahead


class Tiling(NamedTuple):
    """Rows and columns count windows. Backward they count cells: see `direct_backward`."""

    job: Job
    images: Blocks
    rows: Blocks
    columns: Blocks
    vector: Width

    @property
    def longest_chain(self) -> int:
        return self.job.longest_window

    @property
    def strips(self) -> int:
        """Across the whole width."""
        return int(ceil_divide(self.columns.total, self.vector.total))

    @property
    def walks(self) -> int:
        """Down a strip of one band."""
        return int(self.job.images * self.job.axes[0].targets * self.rows.number * self.strips)

    def setup(self, rates: Rates) -> float:
        """What each walk costs before its first row. The images of a tile share most of that."""
        depth, _, width = self.job.axes
        strip = rates.prices.walk + rates.prices.span + self.vector.registers * rates.place(width)
        return rates.loop + rates.span(depth) + rates.locating(self.job) + strip / self.images.size

    def corner(self, task: Value) -> tuple[Operand, Operand]:
        """Where a task's tile starts among the elements and among the windows."""
        depth, height, width = (windows.axis for windows in self.job.axes)
        group, level, band, run = unravel(
            task, self.job.axes[0].targets, self.rows.number, self.columns.number
        )
        image, row, column = group * self.images.size, band * self.rows.size, run * self.columns.size
        levels = (level, level // depth.stride) if self.job.backward else (level * depth.stride, level)
        elements = ((image * depth.size + levels[0]) * height.size + row * height.stride) * width.size
        if self.job.view is not None:
            elements = self.job.source_offset(image, levels[0], row * height.stride, 0)
        windows = ((image * depth.outputs + levels[1]) * height.outputs + row) * width.outputs
        return elements + column * width.stride, windows + column

    def ahead(self, task: Value) -> Ahead:
        """For prefetching the next task's tile."""
        job, width, (elements, windows) = self.job, self.job.axes[2].axis, self.corner(task + 1)
        pitch, length = width.size if job.backward else job.source_offset(0, 0, 1, 0), self.columns.size
        if isinstance(self.columns.number, int):
            steps = (ceil_divide(each, length // self.vector.total) for each in (pitch, width.outputs))
            return Ahead(*map(Lookahead, (elements, windows), steps))
        return Ahead(
            Lookahead(elements, pitch, smaller(length * width.stride, width.size)),
            Lookahead(windows, width.outputs, smaller(length, width.outputs)),
        )


def is_short(job: Job) -> bool:
    """Whether the windows are short enough to be unrolled."""
    depth, height, width = (windows.axis for windows in job.axes)
    return (
        job.has_plain_rows
        and all(windows.slides for windows in job.axes)
        and max(height.stride, width.stride) <= LONGEST_STRIDE
        and max(height.kernel, width.kernel) <= LONGEST_WINDOW
        and max(height.extent, width.extent) <= 2 * LONGEST_WINDOW
        and depth.kernel <= 3
        and not (job.reducer.is_costly and height.kernel + height.stride * width.kernel > COSTLY_COPIES)
    )


def takes(job: Job, isa: InstructionSet) -> bool:
    return not job.backward and is_short(job)


def _open_windows(axis: Axis) -> int:
    """How many windows below a row of windows have begun when it is complete."""
    return ceil_divide(axis.extent, axis.stride) - 1


def tile(job: Job, isa: InstructionSet, rows: int, columns: int, held: int) -> tuple[Tiling, int]:
    """Cuts `rows` by `columns` for each level of each image into tiles, and counts them.

    Each vector of a strip occupies `held` registers while a row is worked on.
    """
    depth, height, width = (windows.axis for windows in job.axes)
    lanes = lanes_for(columns, isa.lanes(job.reducer.lane))
    most = min(WIDEST_STRIP, LONGEST_RUN // width.stride, isa.registers * 3 // 4 // larger(held, 1))
    vector = Width(lanes, 1 if job.reducer.is_costly else registers_for(ceil_divide(columns, lanes), most))
    runs = Blocks.of(columns, COLUMNS_PER_TILE // width.stride, vector.total)
    if columns <= SHORT_ROW and runs.number == 1:
        runs = runs._replace(number=Fixed(1))
    row_bytes = smaller(runs.size, columns) * width.stride * height.stride * job.reducer.dtype.itemsize
    # A band reads again the rows that it shares with the band above, so it is several times as tall as those.
    band = max(TILE_BYTES // row_bytes, 4 * _open_windows(height), 2)
    bands = Blocks.of(rows, band)
    images = Blocks.of(job.images, band // rows if depth.size == 1 else 1)
    tasks = images.number * job.axes[0].targets * bands.number * runs.number
    return Tiling(job, images, bands, runs, vector), tasks


def launch(job: Job, isa: InstructionSet) -> Launch:
    job = job.with_images_as_rows().fixing("kernel", "stride", "dilation")
    _, height, width = job.axes
    held = _open_windows(height.axis) * len(job.reducer.members)
    tiling, tasks = tile(job, isa, height.targets, width.targets, held)
    return Launch(kernel, tiling, job.tensors, tasks, job.work)


def _picks(stride: int, itemsize: int, isa: InstructionSet) -> float:
    """The shuffles that pick one phase from `stride` registers."""
    if isa.vector_bytes == 32:  # Few of AVX2's shuffles cross the middle of a register.
        return (stride - 1) * (1.5 if stride == 4 or (stride == 3 and itemsize <= 2) else 1)
    return (stride - 1) * (3 if stride == 3 and itemsize == 1 else 1)


def cost(tiling: Tiling, rates: Rates) -> float:
    job, _, rows, _, (_, registers) = tiling
    depth, height, width = job.axes
    down, across, edges = height.axis, width.axis, min(2 / tiling.strips, 1)
    phases, loaded = min(across.kernel, across.stride), registers + (across.extent > across.stride)
    picks = _picks(across.stride, job.reducer.dtype.itemsize, rates.isa)
    lifting = rates.lift + picks * rates.prices.shuffle + edges * (not width.whole) * rates.keep
    row = rates.step + loaded * (across.stride * rates.load + phases * lifting)
    row += registers * ((across.kernel - phases) * rates.shuffle + across.kernel * rates.position)
    row += registers * (across.kernel - 1) * rates.combine
    if not depth.is_untouched:
        row = mean_taps(depth) * (row + registers * rates.unordered)
    combine = rates.combine if depth.axis.kernel == 1 else rates.unordered
    step = min(down.kernel, down.stride) * row + registers * (down.kernel - 1) * combine
    written = rates.step + registers * (rates.write + edges * rates.partial) + rates.place(height)
    band, shared = rows.total / rows.number, _open_windows(down) * (1 - 1 / rows.number / 2)
    ends = rates.at_an_end(Width(tiling.vector.lanes, loaded * across.stride), width.sources)
    return ends + tiling.walks * (tiling.setup(rates) + (band + shared) * step + band * written)


class _Strip:
    """Writes the code for the windows of one strip of columns, which may all lie `inside` the row."""

    def __init__(self, tiling: Tiling, tensors: Tensors, column: Value, inside: bool, ahead: Ahead) -> None:
        self.job, self.tensors, self.column, self.ahead = tiling.job, tensors, column, ahead
        self.reducer, self.vector = tiling.job.reducer, tiling.vector
        width = self.job.axes[2]
        axis, columns = width.axis, lane_numbers(self.vector) + column
        self.taps = Taps(self.reducer, range(0, axis.extent, axis.dilation), axis.stride, self.vector)
        self.real = [] if inside or width.whole else self.taps.masks(axis.start(column), axis.size)
        self.part = None if inside else Part(self.vector, width.targets - column)
        # Tags count from the window's own first column, which makes them constants.
        place = width.target_place(columns)
        self.place = Place(0, place.first - place.tag, place.divisor)

    def _reduce_row(self, offset: Value, soon: Value, row: Value, level: Operand) -> State:
        reducer, (depth, height, width) = self.reducer, self.job.axes
        offset, soon = (each + self.job.source_offset(0, level, 0, 0) for each in (offset, soon))
        self.tensors.prefetch(soon, self.vector.total * width.axis.stride)
        taps = self.taps.of(self.taps.read(self.tensors, offset, self.real))
        placed = (reducer.add_position(state, Place(tap), Place()) for tap, state in enumerate(taps))
        place = join(depth.source_place(level), height.source_place(row))
        return reducer.add_position(functools.reduce(reducer.combine, placed), place, Place())

    def _write(self, offset: Value, level: Operand, row: Value, state: State) -> None:
        depth, height, _ = self.job.axes
        place = join(depth.target_place(level), height.target_place(row), self.place)
        self.tensors.prefetch_results(self.ahead.windows.step(self.vector.total), self.vector.total)
        self.tensors.write(offset, state, place, self.part)

    def walk(self, image: Value, level: Operand, first: Value, end: Value) -> None:
        reducer, (depth, height, width) = self.reducer, self.job.axes
        axis, levels, identity = height.axis, depth.span(level), reducer.identity(self.vector)
        taps, top = range(0, axis.extent, axis.dilation), larger(axis.start(first), 0)
        overlap = _open_windows(axis)
        pending = [Variable(identity) for _ in range(overlap)]
        reading = self.job.source_offset(image, 0, axis.start(first - overlap), width.axis.start(self.column))
        writing = self.job.target_offset(image, level, first - overlap, self.column)
        pitch = self.job.source_offset(0, 0, 1, 0)
        above = self.job.source_offset(0, level * depth.axis.stride, 0, 0)
        steps = (reading, axis.stride * pitch), (writing, width.targets)
        for output, source, target in stepping(first - overlap, end, *steps):
            # Each step reads the rows that complete one window, and adds them to the windows below it too.
            totals = {below: window.value for below, window in enumerate(pending)}
            for line in range(max(axis.extent - axis.stride, 0), axis.extent):
                readers = [below for below in range(overlap + 1) if line - below * axis.stride in taps]
                if not readers:
                    continue
                row, reduced = axis.start(output) + line, Variable(identity)
                with when((height.whole and not overlap) or (row - top).within(axis.size - top)):
                    soon = self.ahead.elements.step(self.vector.total * width.axis.stride) - above
                    reduce_row = functools.partial(self._reduce_row, source + line * pitch, soon, row)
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
    job, images, rows, columns, vector = tiling
    depth, _, width = job.axes
    axis, tensors = width.axis, Tensors(job, worker.tensors, vector.lanes)
    for task in loop(worker.first, worker.end):
        group, level, band, run = unravel(task, depth.targets, rows.number, columns.number)
        ahead = tiling.ahead(task)
        for column in loop(*columns.bounds(run), vector.total):
            last = column + vector.total - 1
            for inside in both((axis.start(column) >= 0) & (axis.start(last) + axis.extent <= axis.size)):
                strip = _Strip(tiling, tensors, column, inside, ahead)
                for image in loop(*images.bounds(group)):
                    strip.walk(image, level, *rows.bounds(band))
    return tensors.saw_nan
