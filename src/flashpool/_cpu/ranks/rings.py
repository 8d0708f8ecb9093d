"""How `unrolled` cuts up a job, which networks it compiles in, and what that costs."""

import functools
import itertools
import math
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import Axis, ceil_divide, larger, smaller
from flashpool._core.replay import pinned
from flashpool._cpu.ranks.boxes import ROW_STEPS
from flashpool._cpu.ranks.job import DECLINED, Estimate, Footprint, RankJob, comparing, finishing
from flashpool._cpu.ranks.networks import Network, network
from flashpool._cpu.shared.costs import SECOND_CACHE_BYTES
from flashpool._cpu.shared.passes import SCRATCH_LIMIT
from flashpool._cpu.shared.prices import Prices
from flashpool._cpu.shared.walks import Blocks, lanes_for, round_up
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed
from flashpool._jit.values import Operand, Width

MOST_TAPS = 126
"""A lane of bytes holds a count of them, with its sign."""
MOST_TAPS_OF_A_FOOTPRINT = 32
"""A larger footprint gains too little here to be worth a compile of its own."""
UNROLLED_TAPS = 27
"""A larger box sorts its lines in a loop, and keeps them in memory."""
MOST_OPERATIONS = 4200
"""Of a kernel's networks together, which then take about a second to compile."""
LONGEST_STRIDE = 8
RING_BYTES = 20 * 1024
SORTED_BYTES = SECOND_CACHE_BYTES // 4
TASK_BYTES = 64 * 1024


class Shape(NamedTuple):
    """A window as its network sees it. A *line* is what one row of the input gives it, at all its levels.

    Elements are numbered by line, then by level and column, or in a line that is `presorted` by rank.
    """

    elements: tuple[int, ...]
    line: int  # the numbers that one takes up
    stride: int  # in lines
    presorted: bool

    @staticmethod
    def of(footprint: Footprint, height: Axis) -> "Shape":
        depth, rows, width = pinned(footprint.kernel)
        elements, line = footprint.offsets([width, height.dilation * depth * width, 1]), depth * width
        presorted = footprint.flags is None and min(rows, line) > 1 and rows * line > UNROLLED_TAPS
        return Shape(tuple(map(Fixed, elements)), Fixed(line), Fixed(height.stride), presorted)

    def corner(self, window: int) -> int:
        return window * self.stride * self.line

    @property
    def sorting(self) -> int:
        """The operations that one line takes before the network."""
        return _sorting(self.line) if self.presorted else 0


@functools.cache
def _sorting(count: int) -> int:
    return network(range(count), [0], range(count)).operations


@functools.lru_cache(64)
def network_of(shape: Shape, stacked: int, ranks: range) -> Network:
    corners = list(map(shape.corner, range(stacked)))
    return network(shape.elements, corners, ranks, presorted=shape.line * shape.presorted)


class Selector(NamedTuple):
    """A network, and what to take from it. It is all compiled in."""

    stacked: int  # the windows above each other that share it
    ranks: range
    # For the lower rank and any higher one: the least count that reaches each of `ranks` after the first.
    thresholds: tuple[tuple[int, ...], ...] | None = None  # None if the windows are whole

    @staticmethod
    def of(work: RankJob, stacked: int, is_whole: bool) -> "Selector":
        ranks = work.wanted_ranks(is_whole)
        if is_whole:
            return Selector(Fixed(stacked), ranks)
        wanted = [work.ranks_of(count) for count in range(1, work.taps + 1)]
        thresholds = tuple(
            tuple(Fixed(1 + sum(each[end] < rank for each in wanted)) for rank in ranks[1:])
            for end in (() if work.is_mode else (0, -1)[: 1 + work.interpolates])
        )
        return Selector(Fixed(stacked), ranks, thresholds)

    def operations(self, shape: Shape) -> float:
        """Of the network, for each window."""
        return network_of(shape, self.stacked, self.ranks).operations / self.stacked

    def picking(self, work: RankJob) -> int:
        """The operations that then find a window's result."""
        return len(self.ranks) * (7 if work.is_mode else 2 * len(self.thresholds or ()))

    def length(self, work: RankJob, shape: Shape) -> float:
        """Of its code, in operations of a network, which are the quickest to compile."""
        searching = 3 * work.taps * (work.entry is not None and not shape.presorted)
        return self.stacked * (self.operations(shape) + 2 * self.picking(work) + searching)


def _selectors(work: RankJob, shape: Shape, rows: int) -> tuple[Selector | None, Selector | None] | None:
    """For windows that are whole, and for the others: the quickest pair that is short enough to compile."""
    counts = [count for count in (1, 2, 4) if count <= rows]
    wholes = [None] if work.masked else [Selector.of(work, count, True) for count in counts]
    others = [Selector.of(work, count, False) for count in counts[:2]] if work.may_lack else [None]
    lacking, costs = 0.7 if work.skip_nan else 0.1, {}
    for whole, other in itertools.product(wholes, others):
        used = [(each, share) for each, share in ((whole, 1 - lacking), (other, lacking)) if each is not None]
        length = sum(each.length(work, shape) for each, _ in used)
        if length + shape.sorting <= MOST_OPERATIONS and used[0][0].stacked >= used[-1][0].stacked:
            costs[whole, other] = sum(each.operations(shape) * share for each, share in used)
    return min(costs, key=costs.__getitem__, default=None)


class Tiling(NamedTuple):
    """With one channel, a row of the ring holds the columns of each phase of the stride apart."""

    work: RankJob
    shape: Shape
    whole: Selector | None
    lacking: Selector | None
    stacked: int  # of the first of these
    rows: Blocks
    columns: Blocks
    adjoining: Operand  # how many columns of windows have their taps side by side, to share a vector
    phases: int
    pitch: Operand  # of one phase
    vector: Width
    kept: Operand = 0  # from one vector's sorted lines to the next one's. 0 if there is room for only one's

    @property
    def lines(self) -> int:
        """In the ring."""
        return span(self.work.job.geometry[1], self.stacked)

    @property
    def sorted_line(self) -> int:
        """Its room. If elements may be absent, their count follows them."""
        return (self.shape.line + self.work.may_lack) * self.vector.lanes * self.shape.presorted

    def vectors(self, columns: Operand) -> Operand:
        adjoined = ceil_divide(self.adjoining * self.work.job.channels, self.vector.lanes)
        return ceil_divide(columns, self.adjoining) * adjoined

    @property
    def scratch(self) -> tuple[int, ...]:
        """The sorted lines, and the ring of each member of a state."""
        ring = self.lines * self.work.job.geometry[0].kernel * self.phases * self.pitch
        lines = self.lines * self.sorted_line + self.kept * (self.vectors(self.columns.size) - 1)
        return tuple(size * self.work.key.itemsize for size in (lines, *[ring] * self.work.members))


def span(axis: Axis, windows: Operand) -> Operand:
    """The distance that some neighbouring windows cover."""
    return (windows - 1) * axis.stride + axis.extent


def tiling_of(work: RankJob, footprint: Footprint, isa: InstructionSet) -> Tiling | None:
    job = work.job.with_images_as_rows()
    _, height, width = job.geometry
    work, shape = work._replace(job=job.fixing("kernel", "stride", "dilation")), Shape.of(footprint, height)
    if (selectors := _selectors(work, shape, smaller(height.outputs, 4))) is None:
        return None
    stacked = next(filter(None, selectors)).stacked
    phases = width.stride if job.channels == 1 else 1
    adjoins = phases == width.stride
    lanes = lanes_for(job.channels * (width.outputs if adjoins else 1), isa.lanes(work.key))
    pixel_bytes = job.channels * work.key.itemsize
    column_bytes = span(height, stacked) * footprint.kernel[0] * pixel_bytes
    fitting = RING_BYTES // (column_bytes * work.members)
    if shape.presorted:
        fitting = SORTED_BYTES // (column_bytes * width.kernel)
    # A run of columns reads again those that it shares with the run before, so it is several times as long.
    fitting = larger(fitting, 4 * width.extent) // width.stride
    columns = Blocks.of(width.outputs, fitting, lanes // math.gcd(lanes, job.channels) if adjoins else 1)
    pitch = round_up(ceil_divide(span(width, columns.size) * job.channels, phases), lanes) + 2 * lanes
    band = larger(TASK_BYTES // (columns.size * pixel_bytes), 8 * height.extent)
    rows, adjoining = Blocks.of(height.outputs, band, stacked), columns.size if adjoins else Fixed(1)
    tiling = Tiling(
        work, shape, *selectors, stacked, rows, columns, adjoining, Fixed(phases), pitch, Width(lanes)
    )
    keeping = tiling._replace(kept=tiling.lines * tiling.sorted_line)
    return keeping if keeping.scratch[0] <= SECOND_CACHE_BYTES else tiling


def estimate(work: RankJob, footprint: Footprint, isa: InstructionSet, prices: Prices) -> Estimate:
    """It declines windows that lie so far apart that few of the keys would be used."""
    too_large = work.taps > (MOST_TAPS if footprint.flags is None else MOST_TAPS_OF_A_FOOTPRINT)
    too_large |= work.entry not in (None, DType.uint8) or work.job.position is not DType.int32
    if work.job.small or too_large or work.job.geometry[2].stride > LONGEST_STRIDE:
        return DECLINED
    tiling = tiling_of(work, footprint, isa)
    if tiling is None or sum(tiling.scratch) > SCRATCH_LIMIT:
        return DECLINED
    job, lanes, shape = tiling.work.job, tiling.vector.lanes, tiling.shape
    (depth, height, width), compare = job.geometry, comparing(work.key, isa, prices)

    def cost(selector: Selector | None) -> float:
        """The longer a network is, the more of its values spill from the registers."""
        if selector is None:
            return 0
        operations, loads = selector.operations(shape), work.taps / selector.stacked
        others = selector.picking(work) + 2 * work.taps * (work.entry is not None)
        others += 2 * loads * (selector is tiling.lacking and not shape.presorted)
        spills = operations * min(work.taps / isa.registers / 10, 0.5)
        return float(operations * compare + others * prices.operation + (loads + spills) * prices.scratch)

    lacking = work.lacking([1, tiling.stacked, min(ceil_divide(lanes, job.channels), tiling.adjoining)])
    vector = (
        lacking * cost(tiling.lacking)
        + (1 - lacking) * cost(tiling.whole)
        + finishing(work, lanes, isa, prices)
    )
    if shape.presorted:
        sorted_lines = height.stride if tiling.kept else tiling.lines / tiling.stacked
        vector += sorted_lines * (shape.sorting * compare + 3 * shape.line * prices.scratch)
    row = width.size * job.channels / lanes * (1 + work.masked) * (prices.load + 2 * prices.scratch)
    row += (ROW_STEPS * tiling.columns.number + 4 * (width.before + width.after)) * prices.lane
    return Estimate(job.lines * (tiling.vectors(width.outputs) * vector + depth.kernel * height.stride * row))
