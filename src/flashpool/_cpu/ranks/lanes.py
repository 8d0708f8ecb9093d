"""A box of windows in each lane, so that all lanes take the same steps on whole vectors of scratch memory.

Each lane's box is read as a row of a matrix, which is then transposed:

    lane 0   a b c d          element 0   a e i
    lane 1   e f g h    ->    element 1   b f j
    lane 2   i j k l          ...

If there are enough channels last, they are the lanes, and nothing is transposed. The results go back the same
way. `interpreter` and `bisection` do the work between.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from flashpool._core.dtypes import BY_NAME, DType
from flashpool._core.geometry import ceil_divide, smaller
from flashpool._cpu.ranks.boxes import Box, Boxes, Findings
from flashpool._cpu.ranks.job import Footprint, RankJob, table
from flashpool._cpu.ranks.keys import Keys
from flashpool._cpu.ranks.results import Found, Results
from flashpool._cpu.reducers import State
from flashpool._cpu.shared.passes import SCRATCH_LIMIT
from flashpool._cpu.shared.prices import Prices
from flashpool._jit.control import Variable, loop
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import CACHE_LINE, Buffer, Flag, Table
from flashpool._jit.values import Operand, Value, Width, typed, where

CACHED_VECTORS = 4096
"""A box and its transposition then stay in the second-level cache."""
MOST_INTERLEAVED_CHANNELS = 4


def unsigned(lane: DType) -> DType:
    return BY_NAME[f"u{lane.name}"]


class Layout(NamedTuple):
    work: RankJob
    boxes: Boxes
    lane: DType  # holds a key, and without its sign any count or tap that is needed
    vector: Width
    transposes: bool
    taps: Operand = b""  # a table of the offset and the number of each

    @staticmethod
    def of(work: RankJob, isa: InstructionSet, largest: int, windows: Sequence[int]) -> "Layout":
        """`largest` bounds the numbers that a lane must hold besides keys."""
        lanes = DType.int8, DType.int16, DType.int32, DType.int64
        lane = next(lane for lane in lanes[lanes.index(work.key) :] if largest <= unsigned(lane).max)
        channels, vector = work.job.channels, Width(isa.lanes(lane))
        transposes = channels == 1 or 2 * channels <= vector.lanes
        own = (None if channels <= MOST_INTERLEAVED_CHANNELS else 1) if transposes else vector.lanes
        return Layout(work, Boxes.of(work, windows, own), lane, vector, transposes)

    @property
    def spread(self) -> int:
        """From an element's number in its box to its offset in scratch memory."""
        return self.vector.lanes if self.transposes else 1

    @property
    def tasks(self) -> Operand:
        return ceil_divide(self.boxes.number, self.spread)

    @property
    def planes(self) -> tuple[Operand, Operand]:
        """The room for one member of a box's states, and of its findings.

        An odd number of cache lines keeps the rows of a matrix from competing for the cache's sets.
        """
        line = CACHE_LINE // self.lane.itemsize
        states, findings = (
            (ceil_divide(count + self.vector.lanes, line) | 1) * line
            for count in (self.boxes.elements, self.boxes.windows)
        )
        return states, findings

    @property
    def scratch(self) -> list[int]:
        sizes = self.planes[0] * self.work.members, self.planes[1] * sum(Findings.kept(self.work))
        return [size * self.spread * self.lane.itemsize for size in (*sizes, max(sizes) * self.transposes)]

    def cost(self, windows: float, isa: InstructionSet, prices: Prices) -> float:
        """Given what it costs to find the ranks of a vector of windows."""
        boxes, lanes = self.boxes, self.vector.lanes
        if sum(self.scratch) > SCRATCH_LIMIT:
            return math.inf
        spilling = max(boxes.elements * self.spread / lanes / CACHED_VECTORS, 1) ** 0.25
        transposed = boxes.elements * self.work.members + boxes.windows * sum(Findings.kept(self.work))
        moving = boxes.traffic(self.work, lanes, isa, prices) * self.spread
        moving += transposed * self.transposes * 4 * (prices.scratch + prices.shuffle)
        task = prices.task + moving + boxes.windows * self.spread / lanes * windows
        return float(task * spilling * self.tasks)

    def offsets(self, footprint: Footprint) -> list[int]:
        """Where each tap lies in scratch memory."""
        return (footprint.offsets(self.boxes.pitches) * self.spread).tolist()

    def launch(self, kernel: Callable[..., None], footprint: Footprint, own: object, *scratch: int) -> Launch:
        """The kernel is given this layout and its `own` arguments."""
        work, taps = self.work, table(self.offsets(footprint), footprint.numbers)
        layout = self._replace(boxes=self.boxes.fixing_units(work), taps=taps)
        traffic = work.job.work + work.windows * work.taps
        return Launch(kernel, (layout, own), work.tensors, self.tasks, traffic, (*self.scratch, *scratch))


class Lanes:
    """Writes the code that is the same whichever way the ranks are found."""

    def __init__(self, layout: Layout, worker: Worker) -> None:
        self.layout, self.work, self.vector = layout, layout.work, layout.vector
        self.keys, self._results = Keys(self.work, worker.tensors), Results(self.work, worker.tensors)
        self._worker, self.counter = worker, unsigned(layout.lane)
        self._taps = Buffer(layout.taps, DType.int32)
        self._staged, self._found, self._matrix, *self.scratch = (
            Buffer(pointer, layout.lane) for pointer in worker.scratch
        )
        self.states = self._states_in(self._staged, layout.spread)
        self.findings = self._findings_in(self._found, layout.spread)

    def _states_in(self, memory: Buffer, spread: int) -> Table:
        return Table(
            memory.at(member * spread * self.layout.planes[0]) for member in range(self.work.members)
        )

    def _findings_in(self, memory: Buffer, spread: int) -> Findings:
        dtypes, plane = (
            Findings.dtypes(self.work, self.layout.lane, self.counter),
            self.layout.planes[1] * spread,
        )
        return Findings(
            self.work,
            [memory.at(member * plane)._replace(dtype=dtype) for member, dtype in enumerate(dtypes)],
        )

    def tasks(self) -> Iterator[Value]:
        """Yields whether each task may hold NaN. The loop's body goes from `states` to `findings`."""
        layout, work, boxes, lanes = self.layout, self.work, self.layout.boxes, self.vector.lanes
        for task in loop(self._worker.first, self._worker.end):
            saw_nan = Flag(lanes, work.key)
            if not layout.transposes:
                box = Box(work, boxes, task)
                box.read(self.keys, self.states, self.vector, saw_nan)
                yield saw_nan.raised
                box.write(self._results, self.findings, self.vector)
                continue
            first, pitch = task * lanes, layout.planes[0] * work.members
            for lane in loop(0, lanes):
                box = Box(work, boxes, smaller(first + lane, boxes.number - 1))
                box.read(self.keys, self._states_in(self._matrix.at(lane * pitch), 1), self.vector, saw_nan)
            for element, _, vector in self._matrix.columns(pitch, lanes, pitch, lanes):
                self._staged.store(element * lanes, vector)
            yield saw_nan.raised
            pitch = layout.planes[1] * sum(Findings.kept(work))
            for lane, slot, vector in self._found.columns(lanes, pitch, lanes, lanes):
                self._matrix.store(lane * pitch + slot, vector)
            for lane in loop(0, smaller(boxes.number - first, lanes)):
                findings = self._findings_in(self._matrix.at(lane * pitch), 1)
                Box(work, boxes, first + lane).write(self._results, findings, self.vector)

    def tiles(self, tile: Sequence[Operand] = (1, 1, 1)) -> Iterator[tuple[Table, Operand]]:
        """Loops over a box's tiles of windows. It yields their states, and the offset of their findings."""
        boxes, spread = self.layout.boxes, self.layout.spread
        for level in loop(0, boxes.cuts[0].windows, tile[0]):
            for row in loop(0, boxes.cuts[1].windows, tile[1]):
                for column in loop(0, boxes.cuts[2].windows, tile[2]):
                    for channel in loop(0, boxes.channels if self.layout.transposes else 1):
                        corner, slot = (place([level, row, column]) for place in (boxes.corner, boxes.slot))
                        yield self.states.at((corner + channel) * spread), (slot + channel) * spread

    def taps(self, window: Table, backward: bool = False) -> Iterator[tuple[Value, State]]:
        """Loops over the number and the state of each tap."""
        end = 2 * self.work.taps
        for row in loop(end - 2, -2, -2) if backward else loop(0, end, 2):
            yield self._taps.load(row + 1), window.load(self._taps.load(row), self.vector)

    def survey(self, window: Table) -> tuple[Value, Operand]:
        """How many elements count, and whether a NaN is among them."""
        count = Variable(typed(0, self.counter, self.vector))
        lowest = Variable(typed(self.keys.absent, self.layout.lane, self.vector))
        for _, state in self.taps(window):
            count.value += self.keys.present(state).to(self.counter)
            lowest.value = state[0].clamp(max=lowest.value)
        return count.value, self.work.spreads_nan and lowest.value == self.keys.nan

    def record(self, window: Table, slot: Operand, keys: Sequence[Value], count: Operand) -> None:
        """`keys` has the lower one, and the higher one if there is any."""
        tap = Variable(typed(0, self.counter, self.vector))
        for number, state in self.taps(window, backward=True) if self.work.entry else ():
            tap.value = where(self.keys.matches(state, keys[0]), number, tap.value)
        self.findings.store(slot, Found(keys[0], keys[-1], count, tap.value))
