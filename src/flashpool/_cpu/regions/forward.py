"""Pools boxes with the channels in the lanes, and transposes each box's bins on the way out.

A channels-last map is read where it lies. In the default layout the pixels are first transposed to a stage in
scratch memory, and there are three ways, between which the kernel chooses as it meets the boxes:

- boxes that crowd the same rows share one staged footprint;
- a box that is on its own has its own footprint staged;
- a box that reads only a few of the pixels that it spans is pooled in place, some planes at a time.

All three do the same arithmetic in the same order.
"""

import math
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide, smaller
from flashpool._cpu.regions.bins import bins_for, table_bytes
from flashpool._cpu.regions.job import Box, Footprint, RegionJob, offset_of, pitches_of
from flashpool._cpu.regions.sort_boxes import BoxTable
from flashpool._cpu.regions.transposes import STAGE_MARGIN, give_out, take_in, width_for
from flashpool._cpu.shared.axes import Span
from flashpool._cpu.shared.walks import Blocks, positions
from flashpool._jit.control import Variable, both, loop, unravel, when
from flashpool._jit.floats import convert
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import Buffer
from flashpool._jit.values import Operand, Value, Width, integer_like, side_by_side, typed, where

REGISTERS = 4
STAGE_BYTES = 4 * 2**20
BINS_PER_TILE = 64
PLANES_IN_STEP = 8
STAGED_PER_READ = 3
"""About this many pixels can be staged in the time that it takes to read one in place."""
FEWEST_TASKS, MOST_TASKS = 8, 256


class ForwardLayout(NamedTuple):
    job: RegionJob
    with_winners: bool
    width: Width
    strides: tuple[Operand, ...]  # of the map
    runs: Blocks  # of boxes, in the box table's order
    parts: Blocks  # of the blocks of channels
    tiles: Blocks  # of a box's bins
    capacity: Operand  # of the stage, in pixels


def launch(job: RegionJob, strides: tuple[int, ...], with_winners: bool, isa: InstructionSet) -> Launch:
    """Its tensors are the map, the box table and the results."""
    width = width_for(job.channels, job.lane, isa, REGISTERS)
    blocks, pixel_bytes = ceil_divide(job.channels, width.total), width.total * job.dtype.itemsize
    stages = width.lanes > 1 and strides[1] != 1 and strides[-1] == 1
    capacity = min(job.plane, STAGE_BYTES // pixel_bytes) if stages else 0
    if stages:
        # Runs that meet in the map both stage the rows between them, so each must have rows or work to spare.
        spare = job.images * job.sizes[0] // (8 * job.bins[0]) + job.boxes * job.grid // (2 * job.plane)
        parts = Blocks.of(blocks, 1)
        count = max(ceil_divide(FEWEST_TASKS, blocks), min(spare, MOST_TASKS // blocks))
    else:
        parts, count = Blocks.of(blocks, job.boxes * blocks // FEWEST_TASKS), MOST_TASKS
    runs = Blocks.of(job.boxes, ceil_divide(job.boxes, count))
    tiles = Blocks.of(job.grid, BINS_PER_TILE, isa.lanes(job.lane))
    tile = (tiles.size + STAGE_MARGIN) * width.total * job.lane.itemsize
    return Launch(
        kernel,
        ForwardLayout(job, with_winners, width, strides, runs, parts, tiles, capacity),
        3 + with_winners,
        runs.number * parts.number,
        job.boxes * job.channels * job.grid * job.dtype.itemsize * 2 ** (len(job.bins) + 1),
        (capacity * pixel_bytes, tile, tile * with_winners, *table_bytes(job)),
    )


def kernel(layout: ForwardLayout, worker: Worker) -> None:
    writer = ForwardWriter(layout, worker)
    for task in loop(worker.first, worker.end):
        part, run = unravel(task, layout.runs.number)
        first, end = layout.runs.bounds(run)
        taken = Variable(0)
        for start in loop(first, end, taken):
            stop, shared, is_shared = writer.crowd(start, end)
            taken.value = stop - start
            for place in loop(start, stop):
                writer.pool(writer.box_table.box(place), part, shared, is_shared, place == start)


class ForwardWriter:
    def __init__(self, layout: ForwardLayout, worker: Worker) -> None:
        job = self.job = layout.job
        self.layout, self.width = layout, layout.width
        self.map, self.box_table = Buffer(worker.tensors[0], job.dtype), BoxTable(job, worker.tensors[1])
        self.results = list(map(Buffer, worker.tensors[2:], (job.dtype, DType.int32)))
        self.stage, self.bins = Buffer(worker.scratch[0], job.dtype), bins_for(job, worker.scratch[3:])
        tiles = map(Buffer, worker.scratch[1:3], (job.lane, integer_like(job.lane)))
        self.tiles = list(tiles)[: len(self.results)]

    def _cost(self, box: Box) -> Value:
        """Of the cheaper way to reach the pixels of a box on its own, in pixels staged."""
        return typed(smaller(box.footprint.area, STAGED_PER_READ * self.bins.reads(box)))

    def crowd(self, start: Value, end: Value) -> tuple[Value, Footprint, Value]:
        """Takes boxes while one stage holds them all. Gives their end and footprint, and if it repays."""
        first, capacity = self.box_table.box(start), self.layout.capacity
        found, step = Variable((start + 1, first.footprint, self._cost(first))), Variable(1)
        for place in loop(start + 1, where(capacity > 0, end, 0), step):
            box, (_, footprint, cost) = self.box_table.box(place), found.value
            grown = footprint.around(box.footprint)
            for joins in both((box.image == first.image) & (grown.area <= capacity)):
                if joins:
                    found.value = place + 1, grown, cost + self._cost(box)
                else:
                    step.value = end
        stop, footprint, cost = found.value
        return stop, footprint, (capacity > 0) & (footprint.area <= smaller(cost, capacity))

    def pool(self, box: Box, part: Value, shared: Footprint, is_shared: Value, is_first: Value) -> None:
        job, layout, width = self.job, self.layout, self.width
        image_stride, channel_stride, *strides = layout.strides
        repays = (layout.capacity > 0) & (box.footprint.area <= smaller(self._cost(box), layout.capacity))
        is_staged, footprint = is_shared | repays, box.footprint.unless(is_shared, shared)
        staged_pitches = pitches_of(footprint.lengths, width.total)
        self.bins.tabulate(
            box,
            [where(is_staged, low, 0) for low in footprint.low],
            [where(is_staged, *pair) for pair in zip(staged_pitches, strides, strict=True)],
        )
        for block in loop(*layout.parts.bounds(part)):
            # The last block steps back, and writes a few channels' results a second time.
            channel = smaller(block * width.total, job.channels - width.total)
            planes = self.map.at(box.image * image_stride + channel * channel_stride)
            results = [result.at((box.row * job.channels + channel) * job.grid) for result in self.results]
            for has_vectors in both(is_staged | (channel_stride == 1) if width.lanes > 1 else False):
                if not has_vectors:
                    self._pool_planes(planes, results)
                    continue
                with when(is_staged & (is_first | ~is_shared)):
                    self._stage(planes, footprint)
                self._pool_pixels(self.stage.unless(~is_staged, planes), results)

    def _stage(self, planes: Buffer, footprint: Footprint) -> None:
        _, channel_stride, *strides = self.layout.strides
        *rows, count = footprint.lengths
        corner = planes.at(offset_of(footprint.low, tuple(strides)))
        for row in positions([Span(0, length, 1) for length in rows]):
            source = corner.at(offset_of((*row, 0), tuple(strides)))
            target = self.stage.at(offset_of((*row, 0), pitches_of(footprint.lengths, self.width.total)))
            take_in(source, channel_stride, count, target, self.width)

    def _pool_pixels(self, pixels: Buffer, results: list[Buffer]) -> None:
        job, width, tiles = self.job, self.width, self.layout.tiles
        for number in loop(0, tiles.number):
            first, end = tiles.bounds(number)
            for bin in loop(first, end):
                # The results' memory is asked for while the bins are worked out, and is there for the stores.
                for result in results:
                    result.prefetch(bin * width.total, width.total, level=1)
                state = self.bins.reduce(
                    unravel(bin, *job.bins[1:]), lambda at: pixels.load(at, width), width
                )
                for tile, value in zip(self.tiles, state, strict=False):
                    tile.store((bin - first) * width.total, value)
            for tile, result in zip(self.tiles, results, strict=True):
                give_out(tile, end - first, result.at(first), job.grid, width)

    def _pool_planes(self, planes: Buffer, results: list[Buffer]) -> None:
        job, total, stride = self.job, self.width.total, self.layout.strides[1]
        width = Width(1, math.gcd(total, PLANES_IN_STEP) if self.width.lanes > 1 else total)
        for first in loop(0, total, width.total):
            sources = [planes.at((first + plane) * stride) for plane in range(width.total)]

            def read(offset: Value, sources: list[Buffer] = sources) -> Value:
                return side_by_side([source.load(offset) for source in sources])

            for bin in loop(0, job.grid):
                state = self.bins.reduce(unravel(bin, *job.bins[1:]), read, width)
                for result, values in zip(results, state, strict=False):
                    for plane, value in enumerate(values.registers):
                        result.store((first + plane) * job.grid + bin, convert(value, result.dtype))
