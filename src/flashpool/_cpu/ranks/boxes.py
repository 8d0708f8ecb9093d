"""Boxes of windows. A kernel copies a box's keys into scratch memory, with all its padding, and works there.

Every box has the same shape, so a tap is a fixed offset, and any footprint is a table of offsets. The last
box of an axis starts early instead of being short, and writes only its own windows.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import Axis, ceil_divide, larger, smaller
from flashpool._cpu.ranks.job import Estimate, RankJob, finishing
from flashpool._cpu.ranks.keys import Keys
from flashpool._cpu.ranks.results import Found, Results
from flashpool._cpu.reducers import State
from flashpool._cpu.shared.axes import Span
from flashpool._cpu.shared.costs import SECOND_CACHE_BYTES
from flashpool._cpu.shared.prices import Prices
from flashpool._cpu.shared.walks import Blocks, positions
from flashpool._jit.control import loop, unravel
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, unfixed
from flashpool._jit.memory import Buffer, Flag, Part, Table
from flashpool._jit.values import SCALAR, Operand, Width, lane_numbers, typed

ROW_STEPS = 14
"""To start on a row of a box, in reading or in writing."""


class Cut(NamedTuple):
    """An axis in boxes. Dilated windows share elements only with those a multiple of `period` away."""

    period: Operand
    advance: Operand  # in taps, from one such window to the next
    series: Operand  # of such windows
    boxes: Operand  # of one series
    windows: Operand  # of one box
    length: Operand  # the elements of one box

    @staticmethod
    def of(axis: Axis, windows: int = 1) -> "Cut":
        common = math.gcd(axis.stride, axis.dilation)
        period, advance = axis.dilation // common, axis.stride // common
        boxes, length = ceil_divide(axis.outputs, period * windows), (windows - 1) * advance + axis.kernel
        return Cut(period, advance, unfixed(smaller(period, axis.outputs)), boxes, windows, length)


class Boxes(NamedTuple):
    cuts: tuple[Cut, ...]
    channels: Operand  # of one box
    groups: Operand  # of so many channels
    has_whole_pixels: bool
    number: Operand

    @staticmethod
    def of(work: RankJob, windows: Sequence[int], channels: int | None = 1) -> "Boxes":
        """`channels` is None for all of them."""
        job, cuts = work.job, tuple(map(Cut.of, work.job.geometry, windows))
        if channels is None or job.channels == 1:
            channels, groups = job.channels, Fixed(1)
        else:
            channels, groups = Fixed(channels), ceil_divide(job.channels, channels)
        number = job.images * groups * math.prod(cut.series * cut.boxes for cut in cuts)
        return Boxes(cuts, channels, groups, channels is job.channels, number)

    def fixing_units(self, work: RankJob) -> "Boxes":
        """With the ones that shorten a kernel compiled in."""
        cuts = list(self.cuts)
        for axis in 0, 1:
            if work.job.axes[axis].is_unit and not work.job.small:
                cuts[axis] = Cut(*[Fixed(1)] * len(Cut._fields))
        if type(work.job.geometry[2].dilation) is Fixed:
            cuts[2] = cuts[2]._replace(period=Fixed(1), series=Fixed(1))
        return self._replace(cuts=tuple(cuts))

    @property
    def elements(self) -> Operand:
        return self.cuts[0].length * self.pitches[0]

    @property
    def windows(self) -> Operand:
        return self.cuts[0].windows * self.window_pitches[0]

    @property
    def pitches(self) -> list[Operand]:
        """From an element of a box to the next, along each axis."""
        return [math.prod(cut.length for cut in self.cuts[axis + 1 :]) * self.channels for axis in range(3)]

    @property
    def window_pitches(self) -> list[Operand]:
        return [math.prod(cut.windows for cut in self.cuts[axis + 1 :]) * self.channels for axis in range(3)]

    def corner(self, window: Sequence[Operand]) -> Operand:
        """The element at a window's tap 0."""
        return sum(
            at * (cut.advance * pitch) for at, cut, pitch in zip(window, self.cuts, self.pitches, strict=True)
        )

    def slot(self, window: Sequence[Operand]) -> Operand:
        """The number of a window in its box."""
        return sum(at * pitch for at, pitch in zip(window, self.window_pitches, strict=True))

    def traffic(self, work: RankJob, lanes: int, isa: InstructionSet, prices: Prices) -> float:
        """The cost of reading one box and of writing its results."""
        width = self.cuts[2]
        is_run = self.has_whole_pixels and work.job.geometry[2].dilation == 1 and not work.has_gaps

        def moving(count: int, columns: int, vector: float) -> float:
            runs, length = (1, columns * self.channels) if is_run else (columns, self.channels)
            jump = prices.jump * (work.job.work > SECOND_CACHE_BYTES)
            row = ROW_STEPS * prices.lane + runs * (jump + ceil_divide(length, lanes) * vector)
            return float(count / (columns * self.channels) * row)

        reading = (1 + work.masked) * (prices.load + 2 * prices.scratch)
        writing = (
            finishing(work, lanes if is_run or self.channels > 1 else 1, isa, prices) + 3 * prices.scratch
        )
        return moving(self.elements, width.length, reading) + moving(self.windows, width.windows, writing)


def cheapest_box(
    work: RankJob, cost: Callable[[tuple[int, ...]], float], tile: Sequence[int] = (1, 1, 1)
) -> Estimate:
    """Starts from one tile of windows, and doubles the side that lowers the cost most."""
    totals = [Cut.of(axis).boxes for axis in work.job.geometry]

    def estimate(most: Sequence[int]) -> tuple[Estimate, Sequence[int]]:
        windows = tuple(Blocks.of(*side).size for side in zip(totals, most, tile, strict=True))
        return Estimate(cost(windows), windows), most

    best, most = estimate(tile)
    while True:
        growing = [axis for axis in range(3) if most[axis] < totals[axis]]
        trials = [estimate([*most[:axis], 2 * most[axis], *most[axis + 1 :]]) for axis in growing]
        if not trials or min(trials)[0].cost >= best.cost:
            return best
        best, most = min(trials)


class Findings:
    """A table of what was found for each window, with only the members that the results need."""

    def __init__(self, work: RankJob, buffers: Sequence[Buffer]) -> None:
        self._kept, self._table = self.kept(work), Table(buffers)

    @staticmethod
    def kept(work: RankJob) -> list[bool]:
        return [True, work.interpolates, work.may_lack, work.entry is not None]

    @staticmethod
    def dtypes(work: RankJob, key: DType, counter: DType) -> list[DType]:
        pairs = zip((key, key, counter, counter), Findings.kept(work), strict=True)
        return [dtype for dtype, is_kept in pairs if is_kept]

    def store(self, slot: Operand, found: Found) -> None:
        members = (member for member, is_kept in zip(found, self._kept, strict=True) if is_kept)
        along = zip(members, self._table.buffers, strict=True)
        self._table.store(
            slot, tuple(typed(member, buffer.dtype, found.lower.width) for member, buffer in along)
        )

    def load(self, slot: Operand, width: Width) -> Found:
        members = iter(self._table.load(slot, width))
        return Found(*(next(members) if is_kept else None for is_kept in self._kept))


class _Side:
    """One axis of a box."""

    def __init__(self, axis: Axis, cut: Cut, number: Operand) -> None:
        block, series = unravel(number, cut.series)
        total = ceil_divide(axis.outputs - series, cut.period)
        start = larger(smaller(block * cut.windows, total - cut.windows), 0)
        skipped = block * cut.windows - start
        self.own = Span(skipped, smaller(total - start, cut.windows) - skipped)
        self._first, self._period = series + start * cut.period, cut.period
        self.elements = Span(axis.start(self._first), cut.length, axis.dilation)

    def output(self, window: Operand) -> Operand:
        return window * self._period + self._first


class Box:
    """Writes the code that reads one box, and that writes its results."""

    def __init__(self, work: RankJob, boxes: Boxes, number: Operand) -> None:
        self.work, self.boxes = work, boxes
        counts = [cut.series * cut.boxes for cut in boxes.cuts]
        self._image, *numbers, group = unravel(number, *counts, boxes.groups)
        self._channel = group * boxes.channels
        self.sides = list(map(_Side, work.job.geometry, boxes.cuts, numbers))

    def read(self, keys: Keys, table: Table, vector: Width, saw_nan: Flag | None = None) -> None:
        """The table needs room for a vector more."""
        boxes, (levels, rows, columns) = self.boxes, (side.elements for side in self.sides)
        channels = None if boxes.has_whole_pixels else Span(self._channel, boxes.channels)
        for level, row in positions([Span(0, levels.length), Span(0, rows.length)]):
            line = table.at(level * boxes.pitches[0] + row * boxes.pitches[1])

            def store(number: Operand, state: State, line: Table = line) -> None:
                line.store(number, tuple(member.to(table.buffers[0].dtype) for member in state))

            position = levels.first + level * levels.step, rows.first + row * rows.step
            keys.stage(self._image, *position, columns, channels, vector, store, saw_nan)

    def _runs(self) -> Iterator[tuple[list[Operand], Operand]]:
        """Loops over the box's own results that follow each other in memory: the first, and their number."""
        boxes, (levels, rows, columns) = self.boxes, (side.own for side in self.sides)
        period, channels = boxes.cuts[2].period, self.work.job.channels
        if boxes.has_whole_pixels and isinstance(period, int):
            for line in positions([levels, rows]):
                yield [*line, columns.first], columns.length * channels
            return
        is_one = isinstance(boxes.channels, int) and boxes.channels == 1
        for window in positions([levels, rows, columns]):
            yield list(window), 1 if is_one else smaller(channels - self._channel, boxes.channels)

    def write(self, results: Results, findings: Findings, vector: Width) -> None:
        """The findings need room for a vector more."""
        job = self.work.job
        for window, length in self._runs():
            width = SCALAR if isinstance(length, int) and length == 1 else vector
            level, row, column = outputs = [
                side.output(at) for side, at in zip(self.sides, window, strict=True)
            ]
            offset, slot = job.target_offset(self._image, *outputs) + self._channel, self.boxes.slot(window)
            for step in loop(0, length, width.total):
                found, lanes = (
                    findings.load(slot + step, width),
                    0 if width == SCALAR else lane_numbers(width),
                )
                columns = typed((lanes + step) // job.channels, job.position) + column
                values = results.of(found, results.entry([level, row, columns], found.tap))
                results.write(offset + step, values, None if width == SCALAR else Part(width, length - step))
