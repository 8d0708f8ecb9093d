"""The gradient of max pooling where windows overlap much, so that one element wins many of them.

Lanes run along a row of windows, and walk down the rows. While a lane's winner stays the same, it adds up the
gradients in a register. Only when the winner changes does it list the sum for `scatter`'s scalar loop:

    row   winner   gradient   the lane holds   listed
     0      17        a            a
     1      17        b            a+b
     2      17        c            a+b+c
     3      52        d            d           (17, a+b+c)

In random data, a window that is k tall gets a new winner about twice in k + 1 rows. The result is right for
any mask, and if every window has its own winner this costs little more than `scatter` does.
"""

import math
from typing import NamedTuple

import torch

from flashpool._backends.cpu.jit.control import Variable, loop, unravel, when
from flashpool._backends.cpu.jit.floats import convert
from flashpool._backends.cpu.jit.instruction_sets import InstructionSet
from flashpool._backends.cpu.jit.launch import Launch, Worker
from flashpool._backends.cpu.jit.memory import Buffer, Held, first_lanes
from flashpool._backends.cpu.jit.shuffles import compress
from flashpool._backends.cpu.jit.values import Operand, Value, Width, constant, lane_numbers, typed, where
from flashpool._backends.cpu.shared.job import Job
from flashpool._backends.cpu.shared.walks import registers_for
from flashpool._backends.cpu.strategies import scatter
from flashpool._core.geometry import ceil_divide

SHORTEST_STREAK = 3
"""The fewest windows, one below the other, that must hold an element."""
FEWEST_WINDOWS = 12
"""If fewer hold an element in all, it costs less to ask each of them whether it won."""
WIDEST_STRIP = 4


class Tiling(NamedTuple):
    tiles: scatter.Tiling
    vector: Width
    # For depth and height, 2^16 over what a step along the axis adds to a mask's entry, rounded up.
    reciprocals: tuple[Operand, ...]


def takes(job: Job, isa: InstructionSet) -> bool:
    _, height, width = job.axes
    lanes = isa.lanes(job.reducer.lane)
    covering = [ceil_divide(windows.axis.longest, windows.axis.stride) for windows in job.axes]
    return (
        not job.small
        and job.position is torch.int32
        and all(windows.slides for windows in job.axes)
        and height.axis.dilation == 1
        and min(covering[1], height.targets) >= SHORTEST_STREAK
        and math.prod(covering) >= FEWEST_WINDOWS
        and 2 * width.targets * job.channels > lanes >= 4
    )


def launch(job: Job, isa: InstructionSet, entry: torch.dtype) -> Launch:
    plain, lanes = scatter.launch(job, isa, entry, unpools=False), isa.lanes(job.reducer.lane)
    _, height, width = job.axes
    vectors = ceil_divide(width.targets * job.channels, lanes)
    vector = Width(lanes, registers_for(vectors, min(WIDEST_STRIP, isa.registers // 8)))
    weights = height.axis.kernel * width.axis.kernel, width.axis.kernel
    tiling = Tiling(
        plain.arguments._replace(crowded=True), vector, tuple(ceil_divide(2**16, w) for w in weights)
    )
    return plain._replace(generator=kernel, arguments=tiling)


class _Strip:
    """Writes the code for some columns of windows. With channels last, a column is one channel of a pixel."""

    def __init__(self, tiling: Tiling, tile: scatter.Tile, start: Value, listed: Variable) -> None:
        self.tiling, self.job, self.tile, self.listed = tiling, tiling.tiles.job, tile, listed
        job, vector, width = self.job, tiling.vector, self.job.axes[2]
        column, channel = unravel(lane_numbers(vector) + start, job.channels)
        self.corner = typed(channel, torch.int32, vector)
        if tiling.tiles.entry is torch.uint8:
            self.corner += width.axis.start(column) * job.channels
        self.real = Held(first_lanes(vector, width.targets * job.channels - start), torch.int32)
        self.winners = Variable(constant(-1, torch.int32, vector))
        self.sums = Variable(constant(0, tile.values.dtype, vector))

    def _load(self, pointer: str, dtype: torch.dtype, offset: Value) -> Value:
        job, vector = self.job, self.tiling.vector
        tensor = Buffer(pointer, dtype, job.images * job.channels * job.target_plane)
        tensor.prefetch(offset + self._ahead(), vector.total)
        return tensor.near(offset, vector.total).load(0, vector)

    def _ahead(self) -> Operand:
        pitch = self.job.axes[2].targets * self.job.channels
        return where(pitch > self.tiling.vector.total, typed(self.tiling.vector.total), scatter.TILE_ELEMENTS)

    def _winners(self, line: Value, offset: Value) -> Value:
        """Where in the tile each window's winner lies. A bad entry may give any number."""
        job, (depth, height, width) = self.job, self.job.axes
        entry = self._load(self.tile.entries, self.tiling.tiles.entry, offset).to(torch.int32)
        image, level, row = unravel(line, depth.targets, height.targets)
        if self.tiling.tiles.entry is not torch.uint8:
            return entry * job.channels + self.corner + (job.source_offset(image, 0, 0, 0) - self.tile.start)
        origin = (
            job.source_offset(image, depth.axis.start(level), height.axis.start(row), 0) - self.tile.start
        )
        # The entry is (down + deep * rows) * columns + across. Taking all of it as a distance across is
        # wrong by a fixed amount for each row of taps above the winner, and by another for each level.
        across = width.axis.dilation * job.channels
        down, deep = job.source_offset(0, 0, 1, 0), job.source_offset(0, depth.axis.dilation, 0, 0)
        levels, rows = (entry * reciprocal >> 16 for reciprocal in self.tiling.reciprocals)
        winners = entry * across + rows * (down - width.axis.kernel * across) + self.corner + origin
        return (
            winners
            if isinstance(depth.axis.kernel, int)
            else winners + levels * (deep - height.axis.kernel * down)
        )

    def list_sums(self, ended: Value) -> None:
        winners, tile = self.winners.value, self.tile
        ended &= self.real.condition & winners.within(tile.length)
        for flags, *members in zip(
            ended.registers, winners.registers, self.sums.value.registers, strict=True
        ):
            count, offsets, sums = compress(flags, *members)
            tile.offsets.store(self.listed.value, offsets)
            tile.values.store(self.listed.value, sums)
            self.listed.value += count

    def step(self, line: Value, offset: Value) -> None:
        winners = self._winners(line, offset)
        gradients = convert(
            self._load(self.tile.sources, self.job.reducer.dtype, offset), self.tile.values.dtype
        )
        changed = winners != self.winners.value
        self.list_sums(changed)
        self.winners.value, self.sums.value = winners, where(changed, gradients, self.sums.value + gradients)


def kernel(tiling: Tiling, worker: Worker) -> None:
    job, vector = tiling.tiles.job, tiling.vector
    pitch = job.axes[2].targets * job.channels
    for tile, first, end in scatter.tiles(tiling.tiles, worker):
        tile.zero_up_to(tile.length)
        listed = Variable(0)
        for start in loop(0, pitch, vector.total):
            strip = _Strip(tiling, tile, start, listed)
            for line in loop(first // pitch, end // pitch):
                strip.step(line, line * pitch + start)
                # There must be room for the next row, and for what the lanes hold after it.
                with when(listed.value > scatter.CHUNK - 3 * vector.total - scatter.UNROLLED, rarely=True):
                    tile.deliver(listed.value, checked=False)
                    listed.value = 0
            strip.list_sums(constant(1, torch.bool, vector))
        tile.deliver(listed.value, checked=False)
        tile.finish()
