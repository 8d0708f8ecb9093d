"""Windows with a vector of weights for each axis, such as a Gaussian's. Lanes run along the width.

Each row is reduced across, and kept in a ring. A row of results is the ring reduced down. For the weights
u v across, and s t down:

    the rows   a b c      the ring   ua+vb  ub+vc      the result   s(ua+vb) + t(ud+ve)   ...
               d e f                 ud+ve  ue+vf

In a volume, a row is first reduced over the depth, from a stack of its copies at each level. Levels often lie
a power of two apart, where they evict each other from every cache. So a task takes a slab of several levels,
which share one stack. The weights and their number are data, so one kernel serves them all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide, smaller
from flashpool._cpu.reducers import State
from flashpool._cpu.shared.costs import Rates
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.passes import regions, tables
from flashpool._cpu.shared.ring import Ring, Tile, along_rows, step_of
from flashpool._cpu.shared.stencils import Stencil
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import Blocks
from flashpool._jit.control import Variable, both, loop
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import Buffer, Table
from flashpool._jit.values import Operand, Value, Width

REGISTERS = 8
"""So many sums must be under way at once, or each multiplication would wait for the one before."""
MOST_LEVELS = 16
SLAB_BYTES = 2**20
"""The most that the rings of several levels take together."""


class Tiling(NamedTuple):
    ring: Ring
    vectors: tuple[Any, ...]  # a table for each axis, or None if it has one tap whose weight is 1

    @property
    def longest_chain(self) -> int:
        return sum(windows.axis.kernel for windows in self.ring.job.axes)


def takes(job: Job, stencil: Stencil) -> bool:
    return stencil.footprint is None


def _stacked(job: Job, levels: Operand) -> Any:
    """The levels of sources that so many levels of targets read."""
    return (levels - 1) * step_of(job.axes[0]) + job.axes[0].axis.kernel


def _in_slabs(ring: Ring) -> Ring:
    """Gives each level of a slab a line of its own in the ring."""
    depth, most = ring.job.axes[0], 1
    if depth.axis.dilation == 1 and step_of(depth) < depth.axis.kernel:
        most = smaller(SLAB_BYTES // sum(regions(ring.job.reducer, ring.length)), MOST_LEVELS)
    levels = Blocks.of(depth.targets, most).size
    return ring._replace(levels=levels, lines=levels)


def launch(job: Job, stencil: Stencil, isa: InstructionSet) -> Launch:
    job, stencil = along_rows(job, stencil, isa)
    assert stencil.vectors is not None
    (depth, height, width), lane = stencil.vectors, job.reducer.lane
    is_plain = [vector.tolist() == [1] for vector in (depth, width)]
    # If the stack has more rows than the ring, they are cut shorter, so that it too stays in the cache.
    ring = Ring.of(job, stencil, isa, ceil_divide(len(depth), len(height)), REGISTERS)._replace(lines=1)
    ring = ring if is_plain[0] else _in_slabs(ring)
    along = zip((depth, height, width), (is_plain[0], False, is_plain[1]), strict=True)
    tiling = Tiling(
        ring, tuple(None if skips else vector.astype(lane.name).tobytes() for vector, skips in along)
    )
    lines = 1 if is_plain[0] else 1 + _stacked(job, ring.levels)
    scratch = *regions(job.reducer, ring.length, lines * ring.pitch), 8 * len(height)
    return Launch(
        kernel, tiling, job.tensors, ring.tasks, job.work * (1 + tiling.longest_chain // 8), scratch
    )


def cost(tiling: Tiling, rates: Rates) -> float:
    ring = tiling.ring
    depth, height, width = (windows.axis.kernel for windows in ring.job.axes)
    tap = (rates.step + rates.wait) / ring.vector.registers + rates.combine
    held = rates.scratch(sum(regions(ring.job.reducer, ring.length)))
    source = rates.read + rates.position + rates.step + rates.scratch()
    if tiling.vectors[0] is not None:
        source *= _stacked(ring.job, ring.levels) / ring.levels
        source += depth * (rates.scratch() + tap) + rates.scratch()
    goes_across = tiling.vectors[2] is not None or ring.job.axes[2].axis.stride > 1
    across = goes_across * (width * (ring.loading(rates) + tap) + held)
    return ring.cost(rates, source, across, height * (held + tap))


class _Tile(Tile):
    def __init__(self, tiling: Tiling, tensors: Tensors, scratch: list[str], task: Value) -> None:
        super().__init__(tiling.ring, tensors, task)
        self.reducer, self.pitch = self.job.reducer, self.ring.pitch
        # Memory limits reading, and a line is seldom a whole number of wide vectors.
        self.read = Width(self.vector.lanes, min(self.vector.registers, 2))
        self.weights = [pointer and Buffer(pointer, self.reducer.lane) for pointer in tiling.vectors]
        self.held, self.line = tables(self.reducer, scratch[:-1])
        self.stack, self.starts = self.line.at(self.pitch), Buffer(scratch[-1], DType.int64)
        self.is_deep = self.weights[0] is not None
        self.levels = smaller(self.ring.levels, self.job.axes[0].targets - self.level) if self.is_deep else 1

    def _along(self, axis: int, element: Callable[[Operand], State]) -> State:
        total, weights = Variable(self.reducer.identity(self.vector)), self.weights[axis]
        for tap in loop(0, self.job.axes[axis].axis.kernel):
            if weights is None:
                total.value = element(tap)
            else:
                total.value = self.reducer.add_weighted(total.value, element(tap), weights.load(tap))
        return total.value

    def _deep(self, level: Operand, slot: Value) -> State:
        column = self.stack.at(level * step_of(self.job.axes[0]) * self.pitch + slot)
        return self._along(0, lambda tap: column.load(tap * self.pitch, self.vector))

    def _across(self, load: Callable[[Table], State]) -> State:
        gap = self.job.axes[2].axis.dilation * self.job.channels
        return self._along(2, lambda tap: load(self.line.at(tap * gap)))

    def _down(self, column: Table) -> State:
        return self._along(1, lambda tap: column.at(self.starts.load(tap)).load(0, self.vector))

    def _clear(self, line: Table, count: Operand) -> None:
        for slot in loop(0, count, self.read.total):
            line.store(slot, self.reducer.identity(self.read))

    def _read(self, line: Table, tap: Operand, row: Value) -> None:
        level, is_real = self.level_of(tap)
        for real in both(is_real):
            if real:
                self.fill(line, self.read, lambda read: read(level, row))
            else:
                self._clear(line, self.staged)

    def _reduce(self, row: Value, kept: Table) -> None:
        """Reduces a row over the depth and across, for each level of the slab."""
        goes_across = self.weights[2] is not None or self.is_strided
        for tap in loop(0, _stacked(self.job, self.levels)) if self.is_deep else ():
            self._read(self.stack.at(tap * self.pitch), tap, row)
        for level in loop(0, self.levels):
            line = self.line if goes_across else kept.at(level * self.pitch)
            if self.is_deep:
                for slot in loop(0, self.staged, self.vector.total):
                    line.store(slot, self._deep(level, slot))
            else:
                self._read(line, 0, row)
            for slot, load in self.targets() if goes_across else ():
                kept.store(level * self.pitch + slot, self._across(load))

    def take(self, position: Value) -> None:
        kept, (row, is_real) = self.held.at(self.row_start(position)), self.row_at(position)
        for real in both(is_real):
            if real:
                self._reduce(row, kept)
            else:
                self._clear(kept, (self.levels - 1) * self.pitch + self.written)

    def finish(self, row: Value, top: Value) -> None:
        for tap in loop(0, self.job.axes[1].axis.kernel):
            self.starts.store(tap, self.row_start(top, tap))
        for level in loop(0, self.levels):
            for slot in loop(0, self.written, self.vector.total):
                self.write(self.level + level, row, slot, self._down(self.held.at(level * self.pitch + slot)))


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    tensors = Tensors(tiling.ring.job, worker.tensors, tiling.ring.vector.lanes)
    for task in loop(worker.first, worker.end):
        tile = _Tile(tiling, tensors, worker.scratch, task)
        tile.walk(tile.take, tile.finish)
    return tensors.saw_nan
