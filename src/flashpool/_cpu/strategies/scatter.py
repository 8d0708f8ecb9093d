"""One store for each output: unpooling, and max pooling's gradient where few elements win.

A thread owns a tile of the result, and zeroes it. With lanes along the outputs, vector code works out where
in the tile a chunk of them goes. A short scalar loop then takes them there:

    values     a  b  c  d
    offsets    1  1  4 -1         -1 lies in another tile
    the tile   0  a+b  0  0  c    unpooling would keep b alone
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide, larger, smaller
from flashpool._cpu.shared.axes import AxisWindows
from flashpool._cpu.shared.costs import Rates
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.outputs import Outputs, vectors
from flashpool._cpu.shared.walks import Blocks
from flashpool._cpu.strategies.indices import in_plane
from flashpool._jit.control import Variable, loop, unravel, when
from flashpool._jit.floats import convert
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Launch, Worker
from flashpool._jit.memory import Buffer, Flag, Part
from flashpool._jit.shuffles import highest
from flashpool._jit.values import Operand, Value, Width, constant, where

TILE_ELEMENTS = 4096
FEWEST_TASKS = 4
LARGEST_STAGED_TILE = 2**20
CHUNK = 8 * 368  # no power of two, so that streams do not walk down the same columns
UNROLLED = 8


class Routing(NamedTuple):
    """The gradient of a reduction that selects, as the strategies that gather it and that scatter it need."""

    job: Job  # backward, with the reducer `Route`
    forward: Job
    entry: DType  # of the winners
    threads: int


class Tiling(NamedTuple):
    """A tile is some whole images, or one part of the memory of an image."""

    job: Job
    images: Blocks
    parts: Blocks
    lanes: int
    entry: DType  # of the winners, or of the indices
    unpools: bool
    axis: int | None  # along which geometry says what outputs can reach a part, if it does
    crowded: bool
    """Neighbours among overlapping windows often share a winner, and each addition to it waits for the one
    before. Taking turns among parts of the chunk hides that wait."""


def _local_part(job: Job, windows: AxisWindows) -> int:
    """A part looks again at the windows that reach into it from outside, so it is several windows long."""
    axis, size = windows.axis, job.source_plane * job.channels
    shared, slab = axis.extent - axis.stride if windows.slides else axis.kernel, size // axis.size
    part = slab * max(TILE_ELEMENTS // slab, 8 * shared, axis.stride)
    return smaller(part, size // ceil_divide(FEWEST_TASKS, job.images))


def needs_staging(job: Job) -> bool:
    """Whether 16-bit gradients can add up, which they must do in float32."""
    apart = all(windows.slides and windows.axis.extent <= windows.axis.stride for windows in job.axes)
    return job.reducer.lane is not job.reducer.dtype and not apart


def launch(job: Job, isa: InstructionSet, threads: int, entry: DType, unpools: bool) -> Launch:
    size, reducer = job.source_plane * job.channels, job.reducer
    if unpools or job.is_fractional or job.small:
        # Every part looks at all the outputs of its image, so only idle threads are a reason for parts.
        # Outputs are taken in order, which makes the result the same for any number of parts.
        axis, crowded, part = None, False, ceil_divide(size, ceil_divide(threads, job.images))
    else:
        axis = Fixed(next((number for number, windows in enumerate(job.axes) if not windows.is_unit), 2))
        crowded = job.channels == 1 and math.prod(windows.overlap for windows in job.axes) > 4
        part = _local_part(job, job.axes[axis])
    staged = needs_staging(job)
    parts = Blocks.of(size, smaller(larger(part, TILE_ELEMENTS), LARGEST_STAGED_TILE if staged else size))
    images = Blocks.of(job.images, TILE_ELEMENTS // larger(size, job.target_plane * job.channels))
    lanes = isa.lanes(job.position)
    tiling = Tiling(job, images, parts, Fixed(lanes), entry, unpools, axis, crowded)
    scratch = ((images.size * parts.size + lanes) * reducer.lane.itemsize,) if staged else ()
    return Launch(kernel, tiling, 3 + job.is_fractional, images.number * parts.number, job.work, scratch)


def route(routing: Routing, isa: InstructionSet) -> Launch:
    return launch(routing.forward, isa, routing.threads, routing.entry, unpools=False)


def cost_of_tiles(tiling: Tiling, rates: Rates) -> float:
    """To zero them, and to convert those that are staged."""
    job, prices = tiling.job, rates.prices
    vectors = job.images * job.channels * job.source_plane / rates.isa.lanes(job.reducer.lane)
    if not needs_staging(job):
        return vectors * job.reducer.dtype.itemsize / job.reducer.lane.itemsize * prices.store
    staged = prices.scratch + rates.spill(tiling.parts.size * job.reducer.lane.itemsize)
    return vectors * (2 * staged + rates.step + rates.write)


def visited(tiling: Tiling) -> float:
    """The outputs that all the parts look at. Some windows reach into two."""
    job, parts = tiling.job, tiling.parts.number
    outputs = job.images * job.channels * job.target_plane
    if tiling.axis is None:
        return outputs * parts
    axis = job.axes[tiling.axis].axis
    return outputs * min(1 + (parts - 1) * (axis.extent - 1) / axis.size, parts)


def cost(tiling: Tiling, rates: Rates) -> float:
    job, prices = tiling.job, rates.prices
    pooled = [windows for windows in job.axes if not windows.is_unit]
    # Each lane divides its number to find its window, and its winner's entry to find the tap.
    digits = len(pooled) + (job.channels > 1)
    if tiling.entry is DType.uint8:
        digits += len(pooled) - 1 + sum(not windows.slides for windows in pooled)
    vector = rates.step + rates.read + 2 * prices.scratch + (digits + 1) * 2 * prices.span
    element = (
        2 * prices.lane + 2 * prices.scratch + rates.spill(tiling.parts.size * job.reducer.lane.itemsize)
    )
    return cost_of_tiles(tiling, rates) + visited(tiling) * (vector / tiling.lanes + element)


def _reaching(tiling: Tiling, low: Value, high: Value) -> tuple[Operand, Operand]:
    """The range of an image's outputs that can reach the part from `low` up to `high`."""
    job = tiling.job
    if tiling.axis is None:
        return 0, job.target_plane * job.channels
    axis, inner = job.axes[tiling.axis].axis, job.axes[tiling.axis + 1 :]
    inputs = math.prod(windows.sources for windows in inner) * job.channels
    outputs = math.prod(windows.targets for windows in inner) * job.channels
    return axis.covering(low // inputs)[0] * outputs, axis.covering((high - 1) // inputs)[1] * outputs


class Tile:
    """Writes the code for one task. Zeroing keeps just ahead of the outputs, so the tile stays in cache."""

    def __init__(self, tiling: Tiling, worker: Worker, start: Value, length: Value) -> None:
        self.tiling, self.job, self.start, self.length = tiling, tiling.job, start, length
        self.sources, self.entries, *self.starts, result = worker.tensors
        position, lane = (
            self.job.position,
            self.job.reducer.lane if worker.scratch else self.job.reducer.dtype,
        )
        self.result = Buffer(result, self.job.reducer.dtype).at(start)
        self.memory, self.zeroed = (
            Buffer(worker.scratch[0], lane) if worker.scratch else self.result,
            Variable(0),
        )
        # The values lie a fixed distance from their offsets, so that one register finds both.
        self.offsets = Buffer.on_stack(
            position, CHUNK + ceil_divide(CHUNK * lane.itemsize, position.itemsize)
        )
        self.values = Buffer(self.offsets.at(CHUNK).pointer, lane)

    def zero_up_to(self, end: Value) -> None:
        with when(self.zeroed.value < end):
            self.memory.at(self.zeroed.value).fill(end - self.zeroed.value, constant(0, self.memory.dtype))
            self.zeroed.value = end

    def _offsets(self, outputs: Outputs, index_error: Flag) -> Value:
        """Where in the tile each output goes, or -1."""
        job, entries = self.job, outputs.load(self.entries, self.tiling.entry)
        if self.tiling.unpools:
            inside, index = in_plane(job, entries)
            index_error.note(~inside & outputs.real)
            goes, offset = inside & outputs.real, outputs.input_offset(index, job.planar)
        else:
            goes, offset = outputs.real, outputs.input_offset(outputs.decode(entries, *self.starts))
            goes = goes & (entries != -1) if job.may_be_empty else goes
        offset += outputs.base * self.tiling.parts.total - self.start
        return where(goes & offset.within(self.length), offset, -1)

    def scatter(self, first: Value, end: Value, index_error: Flag) -> None:
        job, lanes = self.job, self.tiling.lanes
        farthest = Variable(constant(-1, job.position, Width(lanes)))
        for outputs in vectors(job, first, end, lanes):
            offsets, values = (
                self._offsets(outputs, index_error),
                outputs.load(self.sources, job.reducer.dtype),
            )
            farthest.value = offsets.clamp(min=farthest.value)
            self.offsets.store(outputs.offset - first, offsets)
            self.values.store(outputs.offset - first, convert(values, self.values.dtype))
        reach = highest(farthest.value).to(DType.int64) + 1
        self.zero_up_to(reach)
        self.deliver(where(reach > 0, end - first, 0), checked=True)

    def deliver(self, count: Value, checked: bool) -> None:
        """Takes the first `count` values to their offsets. If `checked`, it skips an offset of -1."""
        share = ceil_divide(count, UNROLLED)
        # The list is filled up to whole turns with entries that are skipped, or that add zero.
        for number in loop(count, share * UNROLLED):
            self.offsets.store(number, constant(-1 if checked else 0, self.job.position))
            self.values.store(number, constant(0, self.values.dtype))
        for turn in loop(0, share):
            for step in range(UNROLLED):
                number = turn + step * share if self.tiling.crowded else turn * UNROLLED + step
                offset, value = self.offsets.load(number).to(DType.int64), self.values.load(number)
                with when(not checked or offset >= 0):
                    adds = not self.tiling.unpools and value.dtype is self.job.reducer.lane
                    self.memory.store(offset, self.memory.load(offset) + value if adds else value)

    def finish(self) -> None:
        self.zero_up_to(self.length)
        if self.memory is self.result:
            return
        vector = Width(self.tiling.lanes)
        whole = self.length // vector.lanes * vector.lanes
        for offset in loop(0, whole, vector.lanes):
            self.result.prefetch(offset + TILE_ELEMENTS, vector.lanes)
            self.result.store(offset, convert(self.memory.load(offset, vector), self.result.dtype))
        rest = convert(self.memory.load(whole, vector), self.result.dtype)
        self.result.store(whole, rest, Part(vector, self.length - whole))


def tiles(tiling: Tiling, worker: Worker) -> Iterator[tuple[Tile, Value, Value]]:
    """Loops over a worker's tiles, each with the range of outputs that can reach it."""
    job, images, parts = tiling[:3]
    image_outputs = job.target_plane * job.channels
    for task in loop(worker.first, worker.end):
        group, part = unravel(task, parts.number)
        (first_image, end_image), (low, high) = images.bounds(group), parts.bounds(part)
        start = first_image * parts.total + low
        tile = Tile(tiling, worker, start, (end_image - 1) * parts.total + high - start)
        first, end = _reaching(tiling, low, high)
        yield tile, first_image * image_outputs + first, (end_image - 1) * image_outputs + end


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    index_error = Flag(tiling.lanes, tiling.job.position)
    for tile, first, end in tiles(tiling, worker):
        for chunk in loop(first, end, CHUNK):
            tile.scatter(chunk, smaller(chunk + CHUNK, end), index_error)
        tile.finish()
    return index_error.raised if tiling.unpools else None
