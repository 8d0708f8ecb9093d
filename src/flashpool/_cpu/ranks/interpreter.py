"""Windows of middling size, by a selection network that is data, so that no new size needs a compile.

The network finds the ranks of a tile of windows, with a tile in each lane. It works on blocks of four
vectors, so that an instruction repays its loads and stores. One kind sorts four elements into a block,
and the other merges two blocks:

    1 4 6 9   and   2 3 7 8   ->   1 2 3 4   and   6 7 8 9

A tile in which some lane lacks an element runs a longer program, which keeps every rank that could be wanted.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.replay import pinned
from flashpool._cpu.ranks.boxes import Cut, cheapest_box
from flashpool._cpu.ranks.job import DECLINED, Estimate, Footprint, RankJob, comparing, table
from flashpool._cpu.ranks.lanes import Lanes, Layout
from flashpool._cpu.ranks.networks import exchange, in_order, merged
from flashpool._cpu.ranks.programs import BLOCK, BOTH, INSTRUCTION, LOW, Header, program
from flashpool._cpu.ranks.results import Streak
from flashpool._cpu.shared.prices import Prices
from flashpool._cpu.shared.walks import round_up
from flashpool._jit.control import Variable, both, loop
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import Buffer, Table
from flashpool._jit.values import Operand, Value, Width, typed, where

MOST_TAPS = 2048
MOST_WINDOWS = 64
MOST_KERNEL = 2**16 - 2


class Tiling(NamedTuple):
    tile: tuple[Operand, ...]  # its windows along each axis
    elements: Operand  # a table of those that they hold
    count: Operand  # of these
    whole: Operand  # the program for a tile that has them all
    lacking: Operand


def _halvings(work: RankJob, footprint: Footprint) -> list[tuple[int, int]]:
    """From a window up to a tile: the axis of each doubling, and the elements that it leaves unshared."""
    cuts, tile, halvings, own = list(map(Cut.of, work.job.geometry)), [1, 1, 1], [], 0
    entering = [footprint.entering(axis, cut.advance) for axis, cut in enumerate(cuts)]
    while math.prod(tile) < MOST_WINDOWS:
        growing = [axis for axis, cut in enumerate(cuts) if 2 * tile[axis] <= cut.boxes]
        added, axis = min(((tile[axis] * entering[axis], axis) for axis in growing), default=(work.taps, 0))
        # A larger tile would share too little to repay its longer program.
        if own + added > 0.95 * work.taps:
            break
        tile[axis], own = 2 * tile[axis], own + added
        halvings.append((axis, added))
    return halvings


def _instructions(work: RankJob, halvings: Sequence[tuple[int, int]], ranks: int) -> float:
    """An estimate for one window, which saves building programs that will not run."""

    def sorting(count: float) -> float:
        blocks = count / BLOCK + 0.4
        return blocks * (1 + math.log2(blocks + 1) ** 2 / 5)

    total, own = 0.0, 0
    for level, (_, added) in enumerate(halvings):
        kept = min(own + added + ranks, work.taps - own)
        merging = (kept + added) / BLOCK * math.log2(added / BLOCK + 2) / 2
        total, own = total + (merging + sorting(added) / 2) / 2**level, own + added
    return total + sorting(work.taps - own) / 2 ** len(halvings)


def _cost_of_windows(
    work: RankJob, halvings: Sequence[tuple[int, int]], isa: InstructionSet, prices: Prices
) -> float:
    """Of one vector of them. A tile's lanes lie far apart, and one at an edge slows them all."""
    instruction = 16 * comparing(work.key, isa, prices) + 11 * prices.scratch
    tap = prices.scratch + 2 * prices.operation

    def cost(is_whole: bool) -> float:
        ranks = len(work.wanted_ranks(is_whole))
        picked = (ranks + BLOCK) * (4 if work.is_mode else (not is_whole) * (1 + work.interpolates))
        taps = work.taps * ((not is_whole) + (work.entry is not None))
        return _instructions(work, halvings, ranks) * instruction + (taps + picked) * tap + 12 * prices.loop

    lacking = min(4 * work.lacking(_tile(halvings)), 1)
    return lacking * cost(False) + (1 - lacking) * cost(True)


def _layout(work: RankJob, footprint: Footprint, isa: InstructionSet, windows: Sequence[int]) -> Layout:
    counted = work.taps + 1 if work.may_lack or work.is_mode else 0
    return Layout.of(work, isa, max(counted, math.prod(footprint.kernel) if work.entry else 0), windows)


def _tile(halvings: Sequence[tuple[int, int]]) -> list[int]:
    return [2 ** sum(along == axis for along, _ in halvings) for axis in range(3)]


def estimate(work: RankJob, footprint: Footprint, isa: InstructionSet, prices: Prices) -> Estimate:
    if work.taps > MOST_TAPS or math.prod(footprint.kernel) > MOST_KERNEL:
        return DECLINED
    halvings = _halvings(work, footprint)
    cost = _cost_of_windows(work, halvings, isa, prices)
    return cheapest_box(
        work, lambda box: _layout(work, footprint, isa, box).cost(cost, isa, prices), _tile(halvings)
    )


def launch(work: RankJob, footprint: Footprint, isa: InstructionSet, box: Sequence[int]) -> Launch:
    halvings = _halvings(work, footprint)
    layout = _layout(work, footprint, isa, list(map(round_up, box, _tile(halvings))))
    boxes, tile, numbers = layout.boxes, [1, 1, 1], [[0, 0, 0]]
    for axis, _ in halvings:
        numbers += [[at + tile[axis] * (axis == along) for along, at in enumerate(each)] for each in numbers]
        tile[axis] *= 2
    windows = pinned(
        tuple((boxes.corner(at) * layout.spread, boxes.slot(at) * layout.spread) for at in numbers)
    )
    taps = tuple(layout.offsets(footprint))
    elements = sorted({corner + tap for corner, _ in windows for tap in taps})
    programs = [
        program(taps, windows, work.wanted_ranks(is_whole), layout.vector.lanes)
        for is_whole in (True, not work.may_lack)
    ]
    tiling = Tiling(tuple(tile), table(elements), len(elements), *(each.words for each in programs))
    blocks = max(each.blocks for each in programs) * BLOCK * isa.vector_bytes
    return layout.launch(kernel, footprint, tiling, blocks)


class _Machine:
    def __init__(self, lanes: Lanes, tiling: Tiling) -> None:
        self.lanes, self.tiling, self.work, self.vector = lanes, tiling, lanes.work, lanes.vector
        self.blocks, self.block = lanes.scratch[0], Width(lanes.vector.lanes, BLOCK)
        self.highest = Buffer.on_stack(lanes.layout.lane, self.vector.lanes)
        self.highest.store(0, typed(lanes.keys.absent, lanes.layout.lane, self.vector))

    def _store(self, place: Value, keys: Sequence[Value]) -> None:
        for number, key in enumerate(keys):
            self.blocks.at(place).store(number * self.vector.lanes, key)

    def _merge(self, halves: Value, places: Sequence[Value]) -> None:
        left, right = (self.blocks.at(place).load(0, self.block).registers for place in places[:2])
        for keeps_both in both(halves == BOTH):
            for keeps_low in both(keeps_both or halves == LOW):
                ordered = merged(left, right, exchange)
                self._store(places[2], ordered[:BLOCK] if keeps_low else ordered[BLOCK:])
                if keeps_both:
                    self._store(places[3], ordered[BLOCK:])

    def _execute(self, instruction: Buffer, keys: Buffer) -> None:
        first, *operands = (instruction.load(word) for word in range(INSTRUCTION))
        for merges in both(first < 0):
            if merges:
                self._merge(first, operands)
            else:
                sources = (keys.at(offset).unless(offset < 0, self.highest) for offset in operands)
                self._store(first, in_order([source.load(0, self.vector) for source in sources]))

    def _irregularities(self, tile: Table, saw_nan: Value) -> tuple[Operand, Operand]:
        """Whether some lane of a tile lacks an element, and whether one has a NaN that counts."""
        work, keys, elements = self.work, self.lanes.keys, Buffer(self.tiling.elements, DType.int32)
        if not (work.may_lack or work.spreads_nan):
            return False, False
        first = tile.load(elements.load(0), self.vector)
        lowest, highest = Variable(first[-1]), Variable(first[0])
        for number in loop(1, self.tiling.count if work.may_lack else where(saw_nan, self.tiling.count, 1)):
            state = tile.load(elements.load(number), self.vector)
            lowest.value, highest.value = state[-1].clamp(max=lowest.value), state[0].clamp(min=highest.value)
        lacks = work.may_lack and (~keys.present((highest.value, lowest.value)[: work.members])).any()
        return lacks, work.spreads_nan and (lowest.value == keys.nan).any()

    def _ranked(self, code: Buffer, places: Value, header: Header) -> Iterator[tuple[Value, Value]]:
        """Loops over the ranks that a window's blocks hold, with their keys."""
        for word in loop(places, header.instructions):
            first = (word - places) * BLOCK + header.rank
            for number, key in enumerate(self.blocks.at(code.load(word)).load(0, self.block).registers):
                yield first + number, key

    def _mode(self, ranked: Iterator[tuple[Value, Value]], count: Value) -> list[Value]:
        lanes = self.lanes
        zero = typed(0, lanes.counter, self.vector)
        streak = Variable(Streak.start(zero.to(lanes.layout.lane), zero))
        for rank, key in ranked:
            streak.value = streak.value.after(key, count > rank.clamp(max=self.work.taps))
        return [streak.value.mode]

    def _quantile(self, ranked: Iterator[tuple[Value, Value]], count: Value) -> list[Value]:
        wanted = self.work.ranks(count)
        found = [Variable(typed(0, self.lanes.layout.lane, self.vector)) for _ in wanted]
        for rank, key in ranked:
            for each, variable in zip(wanted, found, strict=True):
                variable.value = where(each == rank.clamp(max=self.work.taps), key, variable.value)
        return [variable.value for variable in found]

    def _whole_quantile(self, code: Buffer, places: Value, header: Header) -> list[Value]:
        numbers = (rank - header.rank for rank in self.work.ranks(typed(self.work.taps)))
        return [
            self.blocks.at(code.load(places + number // BLOCK)).load(
                number % BLOCK * self.vector.lanes, self.vector
            )
            for number in numbers
        ]

    def run(self, tile: Table, slot: Operand, saw_nan: Value) -> None:
        lanes, work, (lacks, has_nan) = self.lanes, self.work, self._irregularities(tile, saw_nan)
        code = Buffer(self.tiling.whole, DType.int32)
        code = code.unless(lacks, Buffer(self.tiling.lacking, DType.int32)) if work.may_lack else code
        start = Variable(0)
        for _ in loop(0, math.prod(self.tiling.tile)):
            fields = range(len(Header._fields))
            header = Header(*(typed(code.load(start.value + field)) for field in fields))  # type: ignore[arg-type]
            places, start.value, window = start.value + len(fields), header.end, tile.at(header.corner)
            for word in loop(header.instructions, header.end, INSTRUCTION):
                self._execute(code.at(word), tile.buffers[0])
            for is_surveyed in both(has_nan | lacks if lacks is not False else has_nan):
                count, is_nan = (
                    lanes.survey(window)
                    if is_surveyed
                    else (typed(work.taps, lanes.counter, self.vector), False)
                )
                if work.is_mode:
                    keys = self._mode(self._ranked(code, places, header), count)
                elif is_surveyed and work.may_lack:
                    keys = self._quantile(self._ranked(code, places, header), count)
                else:
                    keys = self._whole_quantile(code, places, header)
                keys = [where(is_nan, lanes.keys.nan, key) for key in keys]
                lanes.record(window, slot + header.slot, keys, count)


def kernel(arguments: tuple[Layout, Tiling], worker: Worker) -> None:
    layout, tiling = arguments
    lanes = Lanes(layout, worker)
    machine = _Machine(lanes, tiling)
    for saw_nan in lanes.tasks():
        for tile, slot in lanes.tiles(tiling.tile):
            machine.run(tile, slot, saw_nan)
