"""Copies a tile of the input into scratch memory, padding and all, and runs another kernel on that.

Lanes run along the rows, as they do in any copy. With a reflected margin of 1, and two tiles of windows of 3:

    the row    a b c d
    tile 0     b a b c      gives two results
    tile 1     b c d c      and so does this

A tile's results go straight to their place if that is one run of memory, or else by way of scratch memory.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import Axis, ceil_divide, larger, smaller
from flashpool._core.windows.border import PADDING_MODES, repeated
from flashpool._cpu.recipes import Recipe
from flashpool._cpu.shared.costs import Rates
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.views import merged
from flashpool._cpu.shared.walks import Blocks
from flashpool._cpu.strategies.pieces import Nested
from flashpool._jit.control import Variable, both, loop, unravel, when
from flashpool._jit.floats import convert
from flashpool._jit.function import current
from flashpool._jit.launch import Fixed, Launch, Worker
from flashpool._jit.memory import CACHE_LINE, Buffer, Part
from flashpool._jit.shuffles import pick
from flashpool._jit.values import Operand, Value, Width, constant, typed, where

HALO = 1.2
"""About how much more the tiles hold than the input, since they overlap."""
FILLED, ABSENT = -1, -2
"""What a position has in the place of a real element. Where two axes differ, the lower holds."""


class Cut(NamedTuple):
    """An axis in tiles. Positions count from its first real element."""

    outputs: Blocks
    length: Operand  # of a tile's input
    start: Operand  # of the first tile
    advance: Operand
    size: Operand  # the real elements
    end: Operand  # of the margin after them. What ceil mode adds beyond it is absent
    mode: Operand  # its number among `PADDING_MODES`, or ABSENT
    margin: Operand  # before the real elements

    @staticmethod
    def of(axis: Axis, part: Axis, mode: str | None, before: int, after: int) -> "Cut":
        """`axis` includes the margins."""
        tiles = Blocks(axis.outputs, part.outputs, ceil_divide(axis.outputs, part.outputs))
        start, advance = part.before - axis.before - before, part.outputs * axis.stride
        number = ABSENT if mode is None else PADDING_MODES.index(mode)
        end = axis.size - before
        return Cut(tiles, part.size, start, advance, end - after, end, number, before)

    def element_at(self, position: Value) -> Value:
        found = Variable(position)
        with when(~position.within(self.size), rarely=True):
            found.value = ABSENT
            for number, mode in enumerate(PADDING_MODES):
                with when((self.mode == number) & (position < self.end)):
                    found.value = FILLED if mode == "constant" else repeated(position, self.size, mode, where)
        return found.value


class Source(NamedTuple):
    """Where the elements of the input or the mask lie. A mask that only marks padding has no `strides`."""

    dtype: DType
    fill: Operand
    strides: tuple[Operand, ...] | None = None  # along depth, height, width and the channels
    images: tuple[tuple[Operand, Operand], ...] = ()  # the size and stride of each dimension that counts them
    lowest: Operand = 0  # the offset of the element that comes first in memory
    length: Operand = 0

    @staticmethod
    def of(
        dtype: DType, fill: float, images: list[tuple[int, int]], others: list[tuple[int, int]]
    ) -> "Source":
        reaches = [(size - 1) * stride for size, stride in images + others]
        lowest = sum(smaller(reach, 0) for reach in reaches)
        strides = [stride if size > 1 else 0 for size, stride in others]
        inner = 3 if others[3][0] > 1 else 2
        if strides[inner] in (-1, 0, 1):  # Each has a loop of its own.
            strides[inner] = Fixed(strides[inner])
        fill = float(fill) if dtype.is_floating_point else fill
        return Source(dtype, fill, tuple(strides), tuple(merged(images)), lowest, sum(map(abs, reaches)) + 1)


class Result(NamedTuple):
    dtype: DType
    staged: DType  # as a tile's kernel writes it
    # If it holds positions in the plane, which a tile counts from its own corner: `WinnerFormat.weights`.
    weights: tuple[Operand, ...] | None = None


class Tiling(NamedTuple):
    recipe: Nested
    cuts: tuple[Cut, ...]  # of the images, depth, height, width and channels
    sources: tuple[Source, ...]
    results: tuple[Result, ...]
    has_channels: bool
    is_run: Operand  # 1 if the results of a whole tile follow each other in memory


def launch(
    recipe: Recipe, cuts: tuple[Cut, ...], sources: Sequence[Source], results: Sequence[Result]
) -> Launch:
    nested, inner_scratch = Nested.of(recipe)
    read, written = math.prod(cut.length for cut in cuts), math.prod(cut.outputs.size for cut in cuts)
    # Copies write whole vectors, and so may pass the end of a tile.
    scratch = [read * source.dtype.itemsize + CACHE_LINE for source in sources]
    scratch += [written * result.staged.itemsize + CACHE_LINE for result in results]
    width = cuts[3]
    margins = larger(-width.start, 0) + larger(
        width.start + (width.outputs.number - 1) * width.advance + width.length - width.size, 0
    )
    outermost = next((number for number, cut in enumerate(cuts) if cut.outputs.size > 1), 4)
    is_run = all(cut.outputs.number == 1 for cut in cuts[outermost + 1 :])
    tiling = Tiling(nested, cuts, tuple(sources), tuple(results), bool(cuts[4].size > 1), int(is_run))
    tasks = math.prod(cut.outputs.number for cut in cuts)
    tensors = sum(source.strides is not None for source in sources) + len(results)
    work = tasks * (scratch[0] + sum(step.launch.work for step in recipe.steps))
    return Launch(
        kernel,
        tiling,
        tensors,
        tasks,
        work,
        (*scratch, 8 * smaller(margins, width.length) + 8, *inner_scratch),
    )


def cost(job: Job, dense: float, rates: Rates) -> float:
    """To stage a job's view in tiles, if the same job would cost `dense` without the view."""
    width, prices = job.axes[2], rates.prices
    runs, length = (width.sources, job.channels) if job.has_gaps else (1, width.sources * job.channels)
    vectors = ceil_divide(length, rates.isa.lanes(job.reducer.dtype))
    row = 4 * rates.loop + runs * (
        2 * rates.loop + prices.span + vectors * (rates.step + prices.load + prices.scratch)
    )
    copying = job.images * job.axes[0].sources * job.axes[1].sources * row
    # Padding becomes a mask, which is staged and read as well.
    return (copying + dense) * HALO * (2 if any(windows.axis.is_padded for windows in job.axes) else 1)


class _Copier:
    """Writes the code that stages one source. It goes from left to right, and overwrites what it overruns."""

    def __init__(self, source: Source, pointer: str, tile: str) -> None:
        self.source, self.tile = source, Buffer(tile, source.dtype)
        self._memory = Buffer(
            Buffer(pointer, source.dtype).at(source.lowest).pointer, source.dtype, source.length
        )
        self._vector = Width(current().isa.lanes(source.dtype))

    def image_start(self, image: Value) -> Any:
        sizes, strides = zip(*self.source.images or [(1, 0)], strict=True)
        digits = unravel(image, *sizes[1:])
        return sum(digit * stride for digit, stride in zip(digits, strides, strict=True)) - self.source.lowest

    def fill(self, slot: Operand, count: Operand, mark: Operand) -> None:
        """With what stands for FILLED or for ABSENT."""
        fill = self.source.fill
        fill = (
            convert(fill, self.source.dtype) if isinstance(fill, Value) else constant(fill, self.source.dtype)
        )
        self._repeat(slot, count, where(mark == FILLED, fill, constant(0, fill.dtype)))

    def _repeat(self, slot: Operand, count: Operand, element: Value) -> None:
        for number in loop(0, count, self._vector.total):
            self.tile.store(slot + number, element.broadcast(self._vector))

    def copy(self, slot: Operand, offset: Operand, count: Operand, step: Operand) -> None:
        lanes, memory = self._vector.lanes, self._memory
        if self.source.strides is None:
            self.fill(slot, count, FILLED)
        elif isinstance(step, Value) or (isinstance(count, int) and count == 1):
            for number in loop(0, count):
                self.tile.store(slot + number, memory.load(offset + number * step))
        elif step == 0:
            self._repeat(slot, count, memory.load(offset))
        else:
            whole = count // lanes * lanes
            for first, end, is_inside in (0, whole, True), (whole, count, False):
                for number in loop(first, end, lanes):
                    start = offset + number if step == 1 else offset - number - (lanes - 1)
                    vector = (memory.at(start) if is_inside else memory.near(start, lanes)).load(
                        0, self._vector
                    )
                    self.tile.store(slot + number, vector if step == 1 else pick(vector, range(lanes)[::-1]))


class _Tile:
    """Writes the code for one task."""

    def __init__(self, tiling: Tiling, margins: Buffer, task: Value) -> None:
        self.tiling, self.cuts, self.margins = tiling, tiling.cuts, margins
        self.numbers = unravel(task, *(cut.outputs.number for cut in self.cuts[1:]))
        self.firsts = [
            cut.start + cut.advance * number for cut, number in zip(self.cuts, self.numbers, strict=True)
        ]
        width, left = self.cuts[3], self.firsts[3]
        self.channels = self.cuts[4].length if tiling.has_channels else 1
        # The columns from `low` up to `high` are real. What the others hold is listed once for all rows.
        self.low, self.high = ((edge - left).clamp(0, width.length) for edge in (typed(0), width.size))
        for number in loop(0, width.length - (self.high - self.low)):
            margins.store(
                number,
                width.element_at(left + where(number < self.low, number, number + self.high - self.low)),
            )

    def stage(self, copiers: list[_Copier]) -> None:
        images, depth, height, width, _ = self.cuts
        for image in loop(0, images.length):
            # A last tile may reach past the last image, and then repeats it.
            starts = [
                copier.image_start(smaller(self.firsts[0] + image, images.size - 1)) for copier in copiers
            ]
            for level in loop(0, depth.length):
                real_level = depth.element_at(self.firsts[1] + level)
                for row in loop(0, height.length):
                    real_row = height.element_at(self.firsts[2] + row)
                    slot = (
                        ((image * depth.length + level) * height.length + row) * width.length * self.channels
                    )
                    for copier, start in zip(copiers, starts, strict=True):
                        strides = copier.source.strides or (0,) * 4
                        offset = start + real_level * strides[0] + real_row * strides[1]
                        self._row(copier, slot, offset, smaller(smaller(real_level, real_row), 0))

    def _row(self, copier: _Copier, slot: Value, offset: Value, mark: Value) -> None:
        """`mark` is 0 if the row is real."""
        width, channels, count = self.cuts[3], self.channels, self.high - self.low
        _, _, across, inward = copier.source.strides or (0,) * 4
        offset += self.firsts[4] * inward
        real_channels = (
            smaller(self.cuts[4].size - self.firsts[4], channels) if self.tiling.has_channels else 1
        )

        def pixel(column: Value, element: Value) -> None:
            own = smaller(element, mark)
            for is_real in both(own == 0):
                if is_real:
                    copier.copy(slot + column * channels, offset + element * across, real_channels, inward)
                else:
                    copier.fill(slot + column * channels, channels, own)

        for number in loop(0, self.low):
            pixel(number, self.margins.load(number))
        first, left = slot + self.low * channels, self.firsts[3] + self.low
        for is_real in both((mark == 0) & (count > 0)):
            if not is_real:
                copier.fill(first, count * channels, mark)
            elif not self.tiling.has_channels:
                copier.copy(first, offset + left * across, count, across)
            else:
                for adjoin in both((real_channels == channels) & (channels * inward == across)):
                    for column in [0] if adjoin else loop(0, count):
                        length = count * channels if adjoin else real_channels
                        copier.copy(
                            first + column * channels, offset + (left + column) * across, length, inward
                        )
        for number in loop(self.low, width.length - count):
            pixel(number + count, self.margins.load(number))

    def corner(self) -> Any:
        """The offset of the tile's first result."""
        return self._result_offset([0] * 5)

    def origin(self, weights: Sequence[Operand]) -> Any:
        """The position of the tile's first element in the plane, with its margins."""
        along = zip(self.firsts[1:4], self.cuts[1:4], weights, strict=True)
        return sum((first + cut.margin) * weight for first, cut, weight in along)

    def _result_offset(self, place: Sequence[Operand]) -> Any:
        offset: Any = 0
        for cut, number, at in zip(self.cuts, self.numbers, place, strict=True):
            offset = offset * cut.outputs.total + (number * cut.outputs.size + at)
        return offset

    @property
    def counts(self) -> list[Any]:
        """The real results along each axis."""
        bounds = (cut.outputs.bounds(number) for cut, number in zip(self.cuts, self.numbers, strict=True))
        return [end - first for first, end in bounds]

    def result_runs(self) -> Iterator[tuple[Any, Any, Any]]:
        """Loops over the runs of real results. It yields each one's slot in the tile, offset and length."""
        counts, sizes = self.counts, [cut.outputs.size for cut in self.cuts]
        by_pixel = self.cuts[4].outputs.number > 1
        length = where(by_pixel, counts[4], counts[3] * counts[4])
        for image in loop(0, counts[0]):
            for level in loop(0, counts[1]):
                for row in loop(0, counts[2]):
                    for column in loop(0, where(by_pixel, counts[3], 1)):
                        slot = (((image * sizes[1] + level) * sizes[2] + row) * sizes[3] + column) * sizes[4]
                        yield slot, self._result_offset([image, level, row, column, 0]), length


def _give_out(tile: Buffer, result: Buffer, length: Value, origin: Value | None) -> None:
    vector = Width(current().isa.lanes(result.dtype))

    def load(number: Value) -> Value:
        own = tile.load(number, vector).to(result.dtype)
        # A negative entry is `WinnerFormat.nothing`.
        return own if origin is None else where(own < 0, own, own + origin.to(result.dtype))

    whole = length // vector.lanes * vector.lanes
    for number in loop(0, whole, vector.lanes):
        result.store(number, load(number))
    with when(whole < length):
        result.store(whole, load(whole), Part(vector, length - whole))


def kernel(tiling: Tiling, worker: Worker) -> Value:
    sources, count, reported = tiling.sources, len(tiling.results), Variable(constant(0, DType.bool))
    staging, (*held, margins) = worker.scratch[: len(sources)], worker.scratch[len(sources) :][: count + 1]
    copiers = list(map(_Copier, sources, worker.tensors, staging))
    owns = [Buffer(pointer, result.staged) for pointer, result in zip(held, tiling.results, strict=True)]
    places = list(map(Buffer, worker.tensors[-count:], (result.dtype for result in tiling.results)))
    has_positions = tiling.results[-1].weights is not None
    for task in loop(worker.first, worker.end):
        tile = _Tile(tiling, Buffer(margins, DType.int64), task)
        tile.stage(copiers)
        is_whole = math.prod(tile.counts) == math.prod(cut.outputs.size for cut in tiling.cuts)
        is_direct = (tiling.is_run == 1) & is_whole & (not has_positions)
        results = [
            own.unless(is_direct, place.at(tile.corner())).pointer
            for own, place in zip(owns, places, strict=True)
        ]
        tiling.recipe.run(staging + results, worker.scratch[len(sources) + count + 1 :], reported)
        with when(~is_direct):
            for slot, offset, length in tile.result_runs():
                for own, place, result in zip(owns, places, tiling.results, strict=True):
                    origin = None if result.weights is None else tile.origin(result.weights)
                    _give_out(own.at(slot), place.at(offset), length, origin)
    return reported.value
