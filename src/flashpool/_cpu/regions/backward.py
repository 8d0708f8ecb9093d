"""The map's gradient. A task owns a stretch of pixels in one image, for a block of channels.

It adds up the shares of every box that reaches the stretch in a stage, in the box table's order, and then
writes the stretch once. So no two threads add to one element, and no sum depends on how the map was cut.
A maximum's shares are single elements, so unless they must be rounded they go straight into the planes.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide, larger, smaller
from flashpool._cpu.regions.bins import Means, bins_for, table_bytes
from flashpool._cpu.regions.job import Box, Footprint, RegionJob, offset_of, pitches_of
from flashpool._cpu.regions.sort_boxes import BoxTable
from flashpool._cpu.regions.transposes import STAGE_MARGIN, give_out, take_in, width_for
from flashpool._cpu.shared.walks import Blocks
from flashpool._jit.control import Variable, both, loop, unravel, when
from flashpool._jit.floats import convert
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import MEMSET, Buffer
from flashpool._jit.values import SCALAR, Operand, Value, Width, constant, intrinsic, where

PIXEL_BYTES, MOST_REGISTERS = 128, 4
STAGE_BYTES, LARGEST_STAGE_BYTES = 768 * 1024, 4 * 2**20
FEWEST_ROWS = 16
"""A box is tabulated for each stretch that it reaches, so a wide map takes a larger stage."""
BINS_PER_TILE = 64
FEWEST_TASKS = 8


class BackwardLayout(NamedTuple):
    job: RegionJob
    width: Width
    channels_last: Operand
    stretches: Blocks  # of a plane's pixels, in row-major order
    blocks: Operand  # of channels
    memset: Operand = MEMSET


class Stretch(NamedTuple):
    """Pixels of a plane, numbered in row-major order."""

    first: Value
    end: Value

    @property
    def length(self) -> Value:
        return self.end - self.first

    def meets(self, other: "Stretch") -> Value:
        return larger(self.first, other.first) < smaller(self.end, other.end)

    def hull(self, sizes: tuple[Operand, ...]) -> Footprint:
        """The smallest block that holds it. It must not be empty."""
        low, high, wraps = [], [], constant(False, DType.bool)
        for first, last, size in zip(
            *(unravel(at, *sizes[1:]) for at in (self.first, self.end - 1)), sizes, strict=True
        ):
            low.append(where(wraps, 0, first))
            high.append(where(wraps, size, last + 1))
            wraps |= first != last
        return Footprint(tuple(low), tuple(high))


def launch(job: RegionJob, channels_last: bool, isa: InstructionSet) -> Launch:
    """Its tensors are the bins' gradient, the box table, the winners if there are any, and the result."""
    width = width_for(job.channels, job.lane, isa, min(PIXEL_BYTES // isa.vector_bytes, MOST_REGISTERS))
    width = SCALAR if width.lanes == 1 else width
    blocks, pixel_bytes = ceil_divide(job.channels, width.total), width.total * job.lane.itemsize
    fewest = ceil_divide(FEWEST_TASKS, job.images * blocks)
    rows_bytes = FEWEST_ROWS * math.prod(job.sizes[1:]) * pixel_bytes
    stage_bytes = min(max(rows_bytes, STAGE_BYTES), LARGEST_STAGE_BYTES)
    stretches = Blocks.of(job.plane, min(stage_bytes // pixel_bytes, ceil_divide(job.plane, fewest)))
    elements = job.channels * (job.images * job.plane + job.boxes * job.grid * 2 ** (len(job.bins) + 1))
    return Launch(
        kernel,
        BackwardLayout(job, width, int(channels_last), stretches, blocks),
        3 + job.selects,
        job.images * stretches.number * blocks,
        elements * job.dtype.itemsize,
        ((stretches.size + STAGE_MARGIN) * pixel_bytes, BINS_PER_TILE * pixel_bytes, *table_bytes(job)),
    )


def kernel(layout: BackwardLayout, worker: Worker) -> None:
    job, width, writer = layout.job, layout.width, BackwardWriter(layout, worker)
    stretches, blocks = layout.stretches.number, layout.blocks
    for task in loop(worker.first, worker.end):
        # Tasks follow each other as their results do in memory.
        by_pixels, by_planes = unravel(task, stretches, blocks), unravel(task, blocks, stretches)
        number, block = (where(layout.channels_last != 0, by_pixels[at], by_planes[-at]) for at in (1, 2))
        # The last block steps back, and writes a few channels' results a second time.
        image, channel = by_pixels[0], smaller(block * width.total, job.channels - width.total)
        owned = Stretch(*layout.stretches.bounds(number))
        for in_place in both(job.selects and job.dtype is job.lane and layout.channels_last == 0):
            if in_place:
                first = block * width.total
                writer.route(image, first, smaller(job.channels - first, width.total), owned)
                continue
            staged = writer.reached(image, owned)
            writer.stage.fill((staged.length + 1) * width.total, constant(0.0, job.lane))
            for place, box in writer.boxes_over(image, owned):
                writer.add(box, writer.row_after(place), channel, staged)
            writer.write(image, channel, owned, staged)


class BackwardWriter:
    def __init__(self, layout: BackwardLayout, worker: Worker) -> None:
        job = self.job = layout.job
        self.layout, self.width, self.pitches = layout, layout.width, pitches_of(job.sizes)
        self.gradient, self.box_table = Buffer(worker.tensors[0], job.dtype), BoxTable(job, worker.tensors[1])
        self.winners, self.result = (
            Buffer(worker.tensors[2], DType.int32),
            Buffer(worker.tensors[-1], job.dtype),
        )
        self.stage, self.tile = Buffer(worker.scratch[0], job.lane), Buffer(worker.scratch[1], job.dtype)
        self.bins = bins_for(job, worker.scratch[2:])

    def extent(self, box: Box) -> Stretch:
        last = offset_of(tuple(high - 1 for high in box.footprint.high), self.pitches)
        return Stretch(offset_of(box.footprint.low, self.pitches), last + 1)

    def boxes_over(self, image: Value, stretch: Stretch) -> Iterator[tuple[Value, Box]]:
        """Loops over the boxes that may read pixels of a stretch, with their places in the box table."""
        hull = stretch.hull(self.job.sizes)
        for place in self.box_table.places_near(image, hull.low[0], hull.high[0] - 1):
            box = self.box_table.box(place)
            with when(box.footprint.meets(hull) & self.extent(box).meets(stretch)):
                yield place, box

    def row_after(self, place: Value) -> Value:
        """Sorted boxes lie anywhere in the gradient, so the processor cannot foresee the next one's."""
        return self.box_table.box(smaller(place + 1, self.job.boxes - 1)).row

    def route(self, image: Value, channel: Value, count: Value, owned: Stretch) -> None:
        """Writes a stretch of some planes of a maximum's gradient, with no stage."""
        job = self.job
        planes = self.result.at((image * job.channels + channel) * job.plane + owned.first)
        for plane in loop(0, count):
            planes.at(plane * job.plane).clear(owned.length, self.layout.memset)
        for place, box in self.boxes_over(image, owned):
            self.bins.tabulate(box, [0] * len(job.sizes), self.pitches)
            start, following = (
                (row * job.channels + channel) * job.grid for row in (box.row, self.row_after(place))
            )
            for bin in loop(*self._bins_that_reach(owned)):
                for tensor in (self.gradient, self.winners):
                    tensor.prefetch(following + bin * self.width.total, self.width.total)
                for plane in loop(0, count):
                    at = start + plane * job.grid + bin
                    pixel = self.winners.load(at).to(DType.int64) - owned.first
                    total = self.stage.unless(
                        pixel.within(owned.length), planes.at(plane * job.plane + pixel)
                    )
                    total.store(0, total.load(0) + self.gradient.load(at))

    def reached(self, image: Value, owned: Stretch) -> Stretch:
        """The part of a stretch outside which the gradient is zero."""
        found = Variable(Stretch(owned.end, owned.first))
        for _, box in self.boxes_over(image, owned):
            extent, (first, end) = self.extent(box), found.value
            found.value = Stretch(smaller(first, extent.first), larger(end, extent.end))
        first = larger(found.value.first, owned.first)
        return Stretch(first, found.value.end.clamp(first, owned.end))

    def add(self, box: Box, next_row: Value, channel: Value, staged: Stretch) -> None:
        job, width, bins = self.job, self.width, self.bins
        bins.tabulate(box, [0] * len(job.sizes), self.pitches)
        start, (first, end) = (box.row * job.channels + channel) * job.grid, self._bins_that_reach(staged)
        following = (next_row * job.channels + channel) * job.grid

        def total_at(pixel: Value) -> Buffer:
            """What falls outside the stretch is added to a spare pixel after it, which saves a branch."""
            pixel -= staged.first
            return self.stage.at(where(pixel.within(staged.length), pixel, staged.length) * width.total)

        if not isinstance(bins, Means):
            for bin in loop(first, end):
                for tensor in (self.gradient, self.winners):
                    tensor.prefetch(following + bin * width.total, width.total)
                for plane in loop(0, width.total):
                    at = start + plane * job.grid + bin
                    total = total_at(self.winners.load(at).to(DType.int64))
                    total.store(plane, total.load(plane) + convert(self.gradient.load(at), job.lane))
            return
        for tile in loop(first, end, BINS_PER_TILE):
            count = smaller(end - tile, BINS_PER_TILE)
            take_in(self.gradient.at(start + tile), job.grid, count, self.tile, width)
            for number in loop(0, count):
                self.gradient.prefetch(following + (tile + number) * width.total, width.total)
                gradient = convert(self.tile.load(number * width.total, width), job.lane)
                for pixel, part, weight in bins.shares(unravel(tile + number, *job.bins[1:]), gradient):
                    total = total_at(pixel)
                    total.store(0, intrinsic("fmuladd", part, weight, total.load(0, width)))

    def _bins_that_reach(self, staged: Stretch) -> tuple[Value, Value]:
        """A range of bins in row-major order, judged by the first axis alone."""
        outer, *inner = self.job.bins
        first, end = Variable(outer), Variable(0)
        for bin in loop(0, outer):
            first_tap, end_tap = self.bins.taps(0, bin)
            with when(first_tap < end_tap):
                low, high = self.bins.offset(0, first_tap), self.bins.offset(0, end_tap - 1)
                with when(Stretch(low, high + self.pitches[0]).meets(staged)):
                    first.value, end.value = smaller(first.value, bin), bin + 1
        return first.value * math.prod(inner), end.value * math.prod(inner)

    def write(self, image: Value, channel: Value, owned: Stretch, staged: Stretch) -> None:
        job, width, zero = self.job, self.width, constant(0, self.job.dtype)
        result = self.result.at(image * job.channels * job.plane)
        untouched = Stretch(owned.first, staged.first), Stretch(staged.end, owned.end)
        for channels_last in both(self.layout.channels_last != 0):
            if channels_last:
                for stretch in untouched:
                    for pixel in loop(*stretch):
                        result.store(pixel * job.channels + channel, zero.broadcast(width))
                for pixel in loop(*staged):
                    total = self.stage.load((pixel - staged.first) * width.total, width)
                    result.store(pixel * job.channels + channel, convert(total, job.dtype))
                continue
            planes = result.at(channel * job.plane)
            for plane in loop(0, width.total):
                for stretch in untouched:
                    planes.at(plane * job.plane + stretch.first).clear(stretch.length, self.layout.memset)
            give_out(self.stage, staged.length, planes.at(staged.first), job.plane, width)
