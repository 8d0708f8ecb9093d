"""The gradient of max pooling where windows overlap much, so that one element wins many of them.

Lanes run along a row of windows, and walk down the rows. While a lane's winner stays the same, it adds up the
gradients in a register. Only when the winner changes does it list the sum for `scatter`'s scalar loop:

    row   winner   gradient   the lane holds   listed
     0      17        a            a
     1      17        b            a+b
     2      17        c            a+b+c
     3      52        d            d           (17, a+b+c)

In random data, a window that is k tall gets a new winner about twice in k + 1 rows. The result is right for
any winners, and if every window has its own winner this costs little more than `scatter` does.
"""

from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide
from flashpool._cpu.shared.costs import Rates
from flashpool._cpu.shared.walks import registers_for
from flashpool._cpu.strategies import scatter
from flashpool._jit.control import Variable, hopping, loop, stepping, unravel, when
from flashpool._jit.floats import convert
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import Buffer, Table
from flashpool._jit.shuffles import as_bits, compress
from flashpool._jit.values import Value, Width, constant, lane_numbers, typed, where

WIDEST_STRIP = 4
LARGEST_PREFETCHED_TILE = 16 * 1024


class Tiling(NamedTuple):
    tiles: scatter.Tiling
    vector: Width


def takes(routing: scatter.Routing, isa: InstructionSet) -> bool:
    job = routing.forward
    _, height, width = job.axes
    lanes = isa.lanes(job.reducer.lane)
    return (
        not job.small
        and job.position is DType.int32
        and all(windows.slides for windows in job.axes)
        and height.axis.dilation == 1
        and height.targets > 1
        # Sums need float32 or better, and a 16-bit tile is staged in that only if its windows overlap.
        and (job.reducer.dtype is job.reducer.lane or scatter.needs_staging(job))
        and 2 * width.targets * job.channels > lanes >= 4
    )


def launch(routing: scatter.Routing, isa: InstructionSet) -> Launch:
    job, entry = routing.forward, routing.entry
    plain, lanes = scatter.route(routing, isa), isa.lanes(job.reducer.lane)
    vectors = ceil_divide(job.axes[2].targets * job.channels, lanes)
    vector = Width(lanes, registers_for(vectors, min(WIDEST_STRIP, isa.registers // 5)))
    # Dividing a byte by a constant takes a narrow multiplication, which is the quickest kind.
    job = job.fixing("kernel") if entry is DType.uint8 else job
    tiling = Tiling(plain.arguments._replace(job=job, crowded=True), vector)
    return plain._replace(generator=kernel, arguments=tiling)


def cost(tiling: Tiling, rates: Rates) -> float:
    (tiles, (lanes, registers)), job, prices = tiling, tiling.tiles.job, rates.prices
    _, height, width = job.axes
    pitch = width.targets * job.channels
    rows, strips = scatter.visited(tiles) / pitch, ceil_divide(pitch, lanes * registers)
    walks = job.images * max(job.axes[0].targets, tiles.parts.number)
    vector = rates.read + 12 * prices.operation + prices.select + 4 * prices.shuffle + 2 * prices.scratch
    # Without AVX-512, the order that compresses the lanes is looked up and widened.
    vector += (not rates.isa.has_masks) * (prices.load + 2 * prices.shuffle)
    walking = rows * (rates.step + 3 * rates.jump * (strips > 1) + registers * vector)
    walking += walks * (rates.loop + registers * 4 * prices.span)
    # In random data, this share of the windows have another winner than the one above them.
    changes = min(2 * height.axis.stride / (height.longest + height.axis.stride), 1)
    listed = pitch * min(rows * changes + walks, rows)
    # With channels last, the sums of one strip go to a few elements of each of many cache lines.
    accesses, tile_bytes = 3 + 2 * (job.channels > 1), tiles.parts.size * job.reducer.lane.itemsize
    delivering = listed * (accesses * prices.lane + prices.scratch + rates.spill(tile_bytes))
    return scatter.cost_of_tiles(tiles, rates) + strips * walking + delivering


class _Strip:
    """Writes the code for some columns of windows. With channels last, a column is one channel of a pixel."""

    def __init__(self, tiling: Tiling, tile: scatter.Tile, start: Value, listed: Variable) -> None:
        self.job, self.vector, self.tile, self.listed = tiling.tiles.job, tiling.vector, tile, listed
        job, vector, width = self.job, self.vector, self.job.axes[2]
        self.entry, self.start, self.pitch = tiling.tiles.entry, start, width.targets * job.channels
        column, channel = unravel(lane_numbers(vector) + start, job.channels)
        self.corner = typed(channel, DType.int32, vector)
        if self.entry is DType.uint8:
            self.corner += width.axis.start(column) * job.channels
        counts = (self.pitch - start - skipped for skipped in range(0, vector.total, vector.lanes))
        self.real = [(typed(1) << count.clamp(0, vector.lanes)) - 1 for count in counts]  # as bits
        self.winners = Variable(constant(-1, DType.int32, vector))
        self.sums = Variable(constant(0, tile.values.dtype, vector))

    def _load(self, pointer: str, dtype: DType, offset: Value, ahead: Value) -> Value:
        tensor = Buffer(pointer, dtype, self.job.images * self.job.channels * self.job.target_plane)
        tensor.prefetch(ahead, self.vector.total)
        return tensor.near(offset, self.vector.total).load(0, self.vector)

    def _distance(self, entry: Value) -> Value:
        """How far each winner lies from its lane's `corner`. A bad entry may give any number."""
        job, (depth, height, width) = self.job, self.job.geometry
        if self.entry is not DType.uint8:
            return entry * job.channels
        # The entry is (down + deep * rows) * columns + across. Taking all of it as a distance across is
        # wrong by a fixed amount for each row of taps above the winner, and by another for each level.
        across = width.dilation * job.channels
        down, deep = job.source_offset(0, 0, 1, 0), job.source_offset(0, depth.dilation, 0, 0)
        rows, levels = (
            entry * ceil_divide(2**16, taps) >> 16 for taps in (width.kernel, height.kernel * width.kernel)
        )
        distance = entry * across + rows * (down - width.kernel * across)
        return distance if depth.kernel == 1 else distance + levels * (deep - height.kernel * down)

    def list_sums(self, ended: Value) -> None:
        columns = zip(
            ended.registers, self.real, self.winners.value.registers, self.sums.value.registers, strict=True
        )
        for flags, real, *members in columns:
            count, offsets, sums = compress(as_bits(flags) & real, *members)
            self.tile.offsets.store(self.listed.value, offsets)
            self.tile.values.store(self.listed.value, sums)
            self.listed.value += count

    def walk(self, first: Value, end: Value, ahead: tuple[Value, Value]) -> None:
        """Takes the rows of windows from `first` up to `end`. Prefetches start and step as `ahead` says."""
        job, tile, total, (depth, height, _) = self.job, self.tile, self.vector.total, self.job.axes
        for low, high in hopping(first, end, lambda line: (line // height.targets + 1) * height.targets):
            image, level, row = unravel(low, depth.targets, height.targets)
            origin, step = job.source_offset(image, 0, 0, 0) - tile.start, 0
            if self.entry is DType.uint8:
                origin += job.source_offset(0, depth.axis.start(level), height.axis.start(row), 0)
                step = job.source_offset(0, 0, height.axis.stride, 0)
            offsets = low * self.pitch + self.start, self.pitch
            coming = ahead[0] + (low - first) * ahead[1], ahead[1]
            for _, corner, offset, soon in stepping(low, high, (origin, step), offsets, coming):
                tile.result.prefetch(soon - first * self.pitch, total)
                entries = self._load(tile.entries, self.entry, offset, soon).to(DType.int32)
                gradients = convert(
                    self._load(tile.sources, job.reducer.dtype, offset, soon), tile.values.dtype
                )
                if job.may_be_empty:
                    gradients = where(entries.to(self.entry) == -1, 0.0, gradients)
                winners = self._distance(entries) + self.corner + corner
                changed = winners != self.winners.value
                self.list_sums(changed)
                self.winners.value, self.sums.value = (
                    winners,
                    where(changed, 0.0, self.sums.value) + gradients,
                )
                # There must be room for the next row, and for what the lanes hold after it.
                with when(self.listed.value > scatter.CHUNK - 3 * total - scatter.UNROLLED, rarely=True):
                    _deliver(tile, self.listed, self.vector.lanes)
        self.list_sums(constant(1, DType.bool, self.vector))


def _deliver(tile: scatter.Tile, listed: Variable, lanes: int) -> None:
    """A sum for another tile adds zero to one of the first elements, which costs less than a branch would."""
    vector, entries = Width(lanes), Table((tile.offsets, tile.values))
    harmless = lane_numbers(vector).clamp(max=tile.length - 1)
    for number in loop(0, listed.value, lanes):
        offsets, sums = entries.load(number, vector)
        inside = offsets.within(tile.length)
        entries.store(number, (where(inside, offsets, harmless), where(inside, sums, 0.0)))
    tile.deliver(listed.value, checked=False)
    listed.value = 0


def kernel(tiling: Tiling, worker: Worker) -> None:
    job, vector = tiling.tiles.job, tiling.vector
    pitch = job.axes[2].targets * job.channels
    for tile, first, end in scatter.tiles(tiling.tiles, worker):
        tile.zero_up_to(tile.length)
        listed, top, bottom = Variable(0), first // pitch, end // pitch
        for start in loop(0, pitch, vector.total):
            # The strips cross a small tile out of order, and meanwhile prefetch the next one in order.
            # In a large one, each prefetches for its neighbour.
            is_small = end - first <= LARGEST_PREFETCHED_TILE
            ahead = where(is_small, end + start * (bottom - top), first + start + vector.total)
            _Strip(tiling, tile, start, listed).walk(
                top, bottom, (ahead, where(is_small, vector.total, pitch))
            )
        _deliver(tile, listed, vector.lanes)
        tile.finish()
