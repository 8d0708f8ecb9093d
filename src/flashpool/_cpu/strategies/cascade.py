"""Large windows at a stride of 1, a whole row at a time. Lanes run along the width, or along the channels.

A row is copied to scratch memory, between its padding. Each pass over it then combines a few shifted loads of
the pass before, so the span that an element stands for is multiplied. For a window of 8:

    the row      a     b     c     d     e     f     g   ...
    spans of 3   a-c   b-d   c-e   d-f   e-g   f-h   g-i       from the row at 0, 1 and 2
    the window   a-h   b-i   c-j   d-k   e-l   f-m   g-n       from the spans at 0, 3 and 5

That counts f twice, which a maximum does not mind. A sum takes the spans at 0 and 3, and the row at 6 and 7.
Down, the rows of a window wait in a `_Queue`, whose cost is the same for any number of them.

No loop has a shuffle, a mask or a branch. The width goes first, so tags are combined in their own order.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide, smaller
from flashpool._cpu.reducers import Place, Reducer, State, join
from flashpool._cpu.shared.costs import Rates
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.passes import regions, tables
from flashpool._cpu.shared.pixels import Channels
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import Cuts, round_up
from flashpool._jit.control import Variable, both, loop, stepping, unravel, when
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Launch, Worker, unfixed
from flashpool._jit.memory import CACHE_LINE, Buffer, Table
from flashpool._jit.values import Operand, Value, Width, lane_numbers, typed, where

LONGEST_WINDOW = 127
QUEUE_BYTES = 32 * 1024
FEWEST_STEPS, MOST_STEPS = 8, 32
"""In a row of a tile. Short rows keep the queue in the first-level cache, and long ones repay their loops."""
WINDOWS_PER_TILE = 4
"""Along each axis, at least. A tile reads again what it shares with its neighbours."""
WANTED_TASKS = (16, 12), (4, WINDOWS_PER_TILE)
"""To have so many tasks for the threads, rows are cut into bands that are at least so many windows tall."""
ROWS_AHEAD = 2

Part: TypeAlias = tuple[int, int]
"""The number of a level, which is the row after that many passes, and the column at which it is loaded."""


class Tiling(NamedTuple):
    job: Job
    rows: Cuts
    columns: Cuts
    channels: Channels | None  # None if the lanes run along the width, through any channels
    vector: Width
    pitch: Operand  # of the rows in scratch memory

    @property
    def pixel(self) -> int:
        """How far apart two columns lie in scratch memory."""
        return unfixed(self.job.channels if self.channels is None else self.vector.total)

    @property
    def passes(self) -> list[list[Part]]:
        reducer = self.job.reducer
        # A pass costs its stores and its loop, which is about two plain combinations, or one with tags.
        overhead = 2 if len(reducer.members) == 1 else 0
        return _passes(unfixed(self.job.axes[2].axis.kernel), reducer.is_idempotent, overhead)

    @property
    def longest_chain(self) -> int:
        return self.job.axes[1].longest + sum(map(len, self.passes))


@functools.cache
def _passes(taps: int, overlaps: bool, overhead: int) -> list[list[Part]]:
    """What each pass combines, in the plan that takes the fewest loads. The last pass gives the window."""

    def plan(factors: Sequence[int]) -> list[list[Part]]:
        spans = list(itertools.accumulate(factors, operator.mul, initial=1))
        last, covered = [], 0
        while covered < taps:
            fitting = max(level for level, span in enumerate(spans) if span <= taps - covered)
            level = len(factors) if overlaps and spans[-1] <= taps else fitting
            last.append((level, min(covered, taps - spans[level])))
            covered += spans[level]
        earlier = [
            [(level, part * spans[level]) for part in range(factor)] for level, factor in enumerate(factors)
        ]
        return [*earlier, last]

    choices = (each for count in range(4) for each in itertools.product(range(2, 7), repeat=count))
    return min(map(plan, choices), key=lambda passes: sum(len(parts) + overhead for parts in passes))


def takes(job: Job, isa: InstructionSet) -> bool:
    depth, height, width = job.axes
    lanes = isa.lanes(job.reducer.lane)
    fills_row = not job.has_gaps and min(width.sources, width.targets) * job.channels >= lanes
    return (
        job.position is DType.int32
        and not (job.small or job.planar or job.reducer.is_costly)
        and depth.is_unit
        and all(
            each.slides
            and each.axis.stride == each.axis.dilation == 1
            and max(each.axis.before, each.axis.after) < each.axis.kernel <= LONGEST_WINDOW
            for each in (height, width)
        )
        and (job.channels >= lanes or fills_row)
    )


def launch(job: Job, isa: InstructionSet) -> Launch:
    job = job.with_images_as_rows() if job.channels < isa.lanes(job.reducer.lane) else job
    reducer, (depth, height, width) = job.reducer, job.axes
    height = height.fixing("stride", "kernel") if height.axis.kernel == 1 else height.fixing("stride")
    job = job._replace(axes=(depth, height, width.fixing("stride", "kernel")))
    lanes, members = isa.lanes(reducer.lane), len(reducer.members)
    registers = min(max(isa.registers // 4 // members, 1), 4)
    if job.channels >= lanes:
        channels = Channels.of(job, isa, registers, split=job.images < WANTED_TASKS[0][0])
        vector, pixel = channels.width, channels.width.total
    else:
        channels, pixel, job = None, job.channels, job._replace(channels=Fixed(job.channels))
        vector = Width(lanes, min(registers, min(width.sources, width.targets) * pixel // lanes))

    ring = min(height.axis.kernel, height.sources)
    steps = QUEUE_BYTES // (ring * sum(regions(reducer, vector.total)))
    wanted = ceil_divide(min(max(steps, FEWEST_STEPS), MOST_STEPS) * vector.total, pixel)
    columns = Cuts.of(width.targets, max(wanted, WINDOWS_PER_TILE * (width.axis.kernel - 1)))
    others = job.images * columns.number * (channels.blocks if channels else 1)
    bands = (
        max(height.targets // ceil_divide(tasks, others), windows * (height.axis.kernel - 1))
        for tasks, windows in WANTED_TASKS
    )
    rows = Cuts.of(height.targets, min(bands))

    widest = ceil_divide(width.targets, columns.number) + width.axis.kernel - 1
    # An odd number of cache lines keeps the rows of a column in different sets of the cache.
    line = CACHE_LINE // reducer.lane.itemsize
    pitch = (ceil_divide(round_up(widest * pixel, vector.total) + vector.total, line) | 1) * line
    tiling = Tiling(job, rows, columns, channels, vector, unfixed(pitch))
    scratch = regions(reducer, len(tiling.passes) * pitch, (ring + 2) * pitch)
    scratch += (pitch * reducer.lane.itemsize,) * len(Place._fields)
    return Launch(kernel, tiling, job.tensors, unfixed(others * rows.number), job.work, scratch)


def cost(tiling: Tiling, rates: Rates) -> float:
    job, rows, columns, channels, vector, pitch = tiling
    (_, height, width), registers, (*earlier, last) = job.axes, vector.registers, tiling.passes
    targets, band = ceil_divide(columns.total, columns.number), rows.total / rows.number
    read, written, padded = (
        ceil_divide(length * tiling.pixel, vector.total)
        for length in (width.reach(targets), targets, targets + width.axis.kernel - 1)
    )
    # The shifted loads of a pass along the width mostly straddle two lines of the cache.
    shifted = rates.scratch() * (2 if channels is None else 1) + rates.position + rates.combine
    jump = rates.jump * (channels is not None and channels.groups_in_all > 1)
    row = rates.loop + rates.jump + read * (rates.step + jump + registers * (rates.read + rates.scratch()))
    row += sum(rates.loop + padded * (rates.step + registers * len(parts) * shifted) for parts in earlier)
    row += rates.loop + written * (rates.step + registers * len(last) * shifted)
    line = rates.place(height) + written * (jump + registers * rates.write)
    if height.axis.kernel > 1:
        queued = rates.scratch(sum(regions(job.reducer, (height.longest + len(earlier) + 3) * pitch)))
        row += rates.loop + written * (rates.step + registers * (6 * queued + 2 * rates.combine))
        line += 2 * rates.prices.span + written * registers * (queued + rates.combine)
    sources = max(
        min(band + (height.axis.kernel - 1) * (1 - 1 / rows.number), height.sources),
        height.sources / rows.number,
    )
    groups, blocks = (1, 1) if channels is None else (channels.groups_in_all, channels.blocks)
    setup = blocks * (2 * padded * registers * rates.scratch() + written * registers * rates.place(width))
    return job.images * rows.number * columns.number * (setup + groups * (sources * row + band * line))


class _Queue:
    """The rows of a window that slides down, and their total, for three combinations a row.

    Each row before `pivot` is held combined with all that follow it up to the pivot. Later rows are held as
    they came, and so is their total. When the window's top reaches the pivot, those rows are combined from
    the bottom up, and the pivot moves to their end. Nothing is subtracted, so an infinity or a NaN stays in
    its own windows.
    """

    def __init__(self, tiling: Tiling, table: Table, length: Value) -> None:
        self._reducer, self._vector, self._pitch = tiling.job.reducer, tiling.vector, tiling.pitch
        self._table, self._length, self._ring = table, length, tiling.job.axes[1].axis.kernel
        self._pivot, self.end = Variable(0), Variable(0)
        # The table's first row stands for no rows at all, and its second is the total of the later rows.
        _fill(table, length, self._reducer, self._vector)

    def start(self, top: Value) -> None:
        self._pivot.value = self.end.value = top

    def _row(self, row: Value) -> Table:
        return self._table.at((row % self._ring + 2) * self._pitch)

    def recent(self) -> Table:
        """The total of the rows from the pivot on."""
        return self._table.at(where(self._pivot.value < self.end.value, self._pitch, 0))

    def pusher(self) -> Callable[[Value, State], State]:
        """Adds a row. What this returns must be given each of its vectors, and gives the new `recent`."""
        row, recent, total = self._row(self.end.value), self.recent(), self._table.at(self._pitch)
        self.end.value += 1

        def push(slot: Value, state: State) -> State:
            combined = self._reducer.combine(recent.load(slot, self._vector), state)
            row.store(slot, state)
            total.store(slot, combined)
            return combined

        return push

    def older(self, top: Value) -> Table:
        """The total of the rows from `top` up to the pivot."""
        reducer, vector = self._reducer, self._vector
        with when(top >= self._pivot.value):
            for row in loop(self.end.value - 2, top - 1, -1):
                above, below = self._row(row), self._row(row + 1)
                for slot in loop(0, self._length, vector.total):
                    above.store(slot, reducer.combine(above.load(slot, vector), below.load(slot, vector)))
            self._pivot.value = self.end.value
        return self._table.at(where(top < self._pivot.value, (top % self._ring + 2) * self._pitch, 0))


def _fill(table: Table, length: Operand, reducer: Reducer, vector: Width) -> None:
    for slot in loop(0, length, vector.total):
        table.store(slot, reducer.identity(vector))


class _Tile:
    """Writes the code for the columns from `first` up to `end`. Lengths count elements of scratch memory."""

    def __init__(
        self, tiling: Tiling, tensors: Tensors, scratch: list[str], first: Value, end: Value
    ) -> None:
        self.tiling, self.job, self.tensors, self.vector = tiling, tiling.job, tensors, tiling.vector
        self.reducer, width, pixel = self.job.reducer, self.job.axes[2], tiling.pixel
        self.first, (self.left, right) = first, width.hull(first, end)
        self.read, self.written = (right - self.left) * pixel, (end - first) * pixel
        self.margin = (self.left - first + width.lead) * pixel
        self.padded = self.written + (width.axis.kernel - 1) * pixel
        levels, queue = tables(self.reducer, scratch[: -len(Place._fields)])
        self.levels = [levels.at(tiling.pitch * number) for number in range(len(tiling.passes))]
        _fill(levels, self.padded + self.vector.total, self.reducer, self.vector)
        self.queue = _Queue(tiling, queue, self.written)
        self.places = self._tabulate_places(scratch[-len(Place._fields) :])

    def _steps(self, length: Value, pixel: Operand) -> Iterator[tuple[Value, Value, Value]]:
        """Yields each vector's slot, its start in the row, and its offset in a tensor of pixels so far apart.

        Along the width, the last vector steps back over the one before, so that every lane is real.
        """
        total = self.vector.total
        if self.tiling.channels is None:
            for slot in loop(0, length, total):
                start = smaller(slot, length - total)
                yield slot, start, start
        else:
            for _, slot, offset in stepping(0, length // total, (0, total), (0, pixel)):
                yield slot, slot, offset

    def _window_place(self, column: Value) -> Place:
        width = self.job.axes[2]
        if self.job.backward:
            return width.source_place(column)
        # Tags count from the window's own first column, which makes them constants.
        place, origin = width.target_place(column), width.source_place(column - width.lead).tag
        return Place(0 if width.by_tap else 0 - origin, place.first - origin, place.divisor)

    def _tabulate_places(self, pointers: list[str]) -> Callable[[Value], Place]:
        """Works out the place of each column's window once for all the rows. It is looked up by slot."""
        first, length = (self.left, self.read) if self.job.backward else (self.first, self.written)
        fields: list[Any] = []
        for slot, start, _ in self._steps(length, 0):
            place = self._window_place((lane_numbers(self.vector) + start) // self.tiling.pixel + first)
            for pointer, field in zip(pointers, place, strict=True):
                fields.append(Buffer(pointer, field.dtype) if isinstance(field, Value) else field)
                if isinstance(field, Value):
                    fields[-1].store(slot, typed(field, field.dtype, self.vector))
        return lambda slot: Place(
            *(field.load(slot, self.vector) if isinstance(field, Buffer) else field for field in fields)
        )

    def _copy_in(self, corner: Value, row: Value) -> list[Value | None]:
        """Returns the members that are the same constant in every state, and so need no memory."""
        job, vector, height = self.job, self.vector, self.job.axes[1]
        line, real = corner + job.source_offset(0, 0, row, self.left), self.levels[0].at(self.margin)
        ahead = vector.total if self.tiling.channels else job.source_offset(0, 0, ROWS_AHEAD, 0)
        row_place = height.source_place(row)
        for slot, start, offset in self._steps(self.read, job.source_offset(0, 0, 0, 1)):
            self.tensors.prefetch(line + offset + ahead, vector.total)
            state = self.tensors.read(line + offset, vector)
            self.tensors.watch(state)
            if job.backward:
                state = self.reducer.add_position(state, join(row_place, self.places(slot)), Place())
            pairs = zip(state, self.reducer.identity(vector), strict=True)
            constants = [member if member.names == nothing.names else None for member, nothing in pairs]
            for buffer, member, constant in zip(real.buffers, state, constants, strict=True):
                if constant is None:
                    buffer.store(start, member)
        return constants

    def _across(self, corner: Value, row: Value) -> Callable[[Value], State]:
        """Makes all passes over a row but the last, and returns that as a function of a vector's start."""
        reducer, vector, pixel = self.reducer, self.vector, self.tiling.pixel
        constants, tagged = self._copy_in(corner, row), reducer.needs.tag
        row_tag = self.job.axes[1].source_place(row).tag

        def load(level: int, column: int, start: Value) -> State:
            state = self.levels[level].load(start + column * pixel, vector)
            if level == 0:
                pairs = zip(state, constants, strict=True)
                state = tuple(member if constant is None else constant for member, constant in pairs)
            return reducer.add_position(state, Place(column), Place()) if tagged else state

        def combined(parts: list[Part], start: Value) -> State:
            return functools.reduce(reducer.combine, (load(*part, start) for part in parts))

        *earlier, last = self.tiling.passes
        length = self.padded
        for level, parts in enumerate(earlier, 1):
            length -= parts[-1][1] * pixel
            for start in loop(0, length, vector.total):
                self.levels[level].store(start, combined(parts, start))
        if tagged:
            return lambda start: reducer.add_position(combined(last, start), Place(row_tag), Place())
        return functools.partial(combined, last)

    def _results(self, corner: Value, row: Value) -> Iterator[tuple[Value, Value, Callable[[State], None]]]:
        """Loops over a row of targets, yielding each vector's slot, its start and what writes it."""
        job, vector = self.job, self.vector
        line, row_place = corner + job.target_offset(0, 0, row, self.first), job.axes[1].target_place(row)
        ahead = vector.total if self.tiling.channels else job.target_offset(0, 0, ROWS_AHEAD, 0)
        for slot, start, offset in self._steps(self.written, job.channels):
            self.tensors.prefetch_results(line + offset + ahead, vector.total)
            place = Place() if job.backward else join(row_place, self.places(slot))
            yield slot, start, functools.partial(self.tensors.write, line + offset, place=place)

    def walk(self, image: Value, channel: Operand, first: Value, end: Value) -> None:
        job, height, queue = self.job, self.job.axes[1], self.queue
        sources, targets = (at(image, 0, 0, 0) + channel for at in (job.source_offset, job.target_offset))
        if isinstance(height.axis.kernel, int):  # The windows are one row tall.
            for row in loop(first, end):
                across = self._across(sources, row)
                for _, start, write in self._results(targets, row):
                    write(across(start))
            return
        queue.start(height.hull(first, end)[0])
        for target in loop(first, end):
            top, bottom = height.hull(target, target + 1)
            for row in loop(queue.end.value, bottom - 1):
                across, push = self._across(sources, row), queue.pusher()
                for slot, start, _ in self._steps(self.written, 0):
                    push(slot, across(start))
            older = queue.older(top)
            # A window's last row joins the queue in the loop that writes it, so the stores hide behind work.
            for has_new_row in both(queue.end.value < bottom):
                if has_new_row:
                    across, push = self._across(sources, bottom - 1), queue.pusher()
                recent = queue.recent()
                for slot, start, write in self._results(targets, target):
                    later = push(slot, across(start)) if has_new_row else recent.load(slot, self.vector)
                    write(self.reducer.combine(older.load(slot, self.vector), later))


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    job, rows, columns, channels, vector, _ = tiling
    tensors = Tensors(job, worker.tensors, vector.lanes)
    for task in loop(worker.first, worker.end):
        image, band, run, block = unravel(
            task, rows.number, columns.number, channels.blocks if channels else 1
        )
        tile = _Tile(tiling, tensors, worker.scratch, *columns.bounds(run))
        for channel in channels.groups(*channels.bounds(block)) if channels else [0]:
            tile.walk(image, channel, *rows.bounds(band))
    return tensors.saw_nan
