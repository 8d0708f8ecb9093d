"""Windows with a vector of weights for each axis, such as a Gaussian's. Lanes run along the width.

Each row is reduced over the depth as it is read, then across, and kept in a ring. A row of results is the
ring reduced down. For the weights u v across, and s t down:

    the rows   a b c      the ring   ua+vb  ub+vc      the result   s(ua+vb) + t(ud+ve)   ...
               d e f                 ud+ve  ue+vf

The weights and their number are data, so one kernel serves them all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from flashpool._core.dtypes import DType
from flashpool._cpu.reducers import State
from flashpool._cpu.shared.costs import Rates
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.passes import regions, tables
from flashpool._cpu.shared.ring import Read, Ring, Tile, along_rows
from flashpool._cpu.shared.stencils import Stencil
from flashpool._cpu.shared.tensors import Tensors
from flashpool._jit.control import Variable, both, loop, when
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import Buffer, Table
from flashpool._jit.values import Operand, Value, Width, where

REGISTERS = 8
"""So many sums must be under way at once, or each multiplication would wait for the one before."""


class Tiling(NamedTuple):
    ring: Ring
    vectors: tuple[Any, ...]  # a table for each axis, or None if it has one tap whose weight is 1

    @property
    def longest_chain(self) -> int:
        return sum(windows.axis.kernel for windows in self.ring.job.axes)


def takes(job: Job, stencil: Stencil) -> bool:
    return stencil.footprint is None


def launch(job: Job, stencil: Stencil, isa: InstructionSet) -> Launch:
    job, stencil = along_rows(job, stencil, isa)
    ring, lane = Ring.of(job, stencil, isa, 1, REGISTERS), job.reducer.lane
    assert stencil.vectors is not None
    depth, height, width = stencil.vectors
    is_plain = [vector.tolist() == [1] for vector in (depth, width)]
    along = zip((depth, height, width), (is_plain[0], False, is_plain[1]), strict=True)
    tiling = Tiling(
        ring, tuple(None if skips else vector.astype(lane.name).tobytes() for vector, skips in along)
    )
    scratch = *regions(job.reducer, ring.length, ring.pitch), 8 * job.axes[0].axis.kernel, 8 * len(height)
    return Launch(
        kernel, tiling, job.tensors, ring.tasks, job.work * (1 + tiling.longest_chain // 8), scratch
    )


def cost(tiling: Tiling, rates: Rates) -> float:
    ring = tiling.ring
    depth, height, width = (windows.axis.kernel for windows in ring.job.axes)
    tap = (rates.step + rates.wait) / ring.vector.registers + rates.combine
    held = rates.scratch(sum(regions(ring.job.reducer, ring.length)))
    source = depth * (rates.read + rates.position + rates.step + rates.combine) + rates.scratch()
    goes_across = tiling.vectors[2] is not None or ring.job.axes[2].axis.stride > 1
    across = goes_across * (width * (ring.loading(rates) + tap) + held)
    return ring.cost(rates, source, across, height * (held + tap))


class _Tile(Tile):
    def __init__(self, tiling: Tiling, tensors: Tensors, scratch: list[str], task: Value) -> None:
        super().__init__(tiling.ring, tensors, task)
        self.reducer = self.job.reducer
        # Memory limits reading, and a line is seldom a whole number of wide vectors.
        self.read = Width(self.vector.lanes, min(self.vector.registers, 2))
        self.weights = [pointer and Buffer(pointer, self.reducer.lane) for pointer in tiling.vectors]
        self.held, self.line = tables(self.reducer, scratch[:-2])
        self.levels, self.starts = (Buffer(pointer, DType.int64) for pointer in scratch[-2:])
        for tap in loop(0, self.job.axes[0].axis.kernel):
            level, is_real = self.level_of(tap)
            self.levels.store(tap, where(is_real, level, -1))

    def _along(self, axis: int, element: Callable[[Operand], State]) -> State:
        vector = self.vector if axis else self.read
        total, weights = Variable(self.reducer.identity(vector)), self.weights[axis]
        for tap in loop(0, self.job.axes[axis].axis.kernel):
            with when(axis > 0 or self.levels.load(tap) >= 0):
                if weights is None:
                    total.value = element(tap)
                else:
                    total.value = self.reducer.add_weighted(total.value, element(tap), weights.load(tap))
        return total.value

    def _deep(self, read: Read, row: Value) -> State:
        return self._along(0, lambda tap: read(self.levels.load(tap), row))

    def _across(self, load: Callable[[Table], State]) -> State:
        gap = self.job.axes[2].axis.dilation * self.job.channels
        return self._along(2, lambda tap: load(self.line.at(tap * gap)))

    def _down(self, column: Table) -> State:
        return self._along(1, lambda tap: column.at(self.starts.load(tap)).load(0, self.vector))

    def take(self, position: Value) -> None:
        kept, (row, is_real) = self.held.at(self.row_start(position)), self.row_at(position)
        goes_across = self.weights[2] is not None or self.is_strided
        for real in both(is_real):
            if not real:
                for slot in loop(0, self.written, self.vector.total):
                    kept.store(slot, self.reducer.identity(self.vector))
                continue
            self.fill(self.line if goes_across else kept, self.read, lambda read: self._deep(read, row))
            for slot, load in self.targets() if goes_across else ():
                kept.store(slot, self._across(load))

    def finish(self, row: Value, top: Value) -> None:
        height = self.job.axes[1].axis
        for tap in loop(0, height.kernel):
            self.starts.store(tap, self.row_start(top, tap))
        for slot in loop(0, self.written, self.vector.total):
            self.write(row, slot, self._down(self.held.at(slot)))


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    tensors = Tensors(tiling.ring.job, worker.tensors, tiling.ring.vector.lanes)
    for task in loop(worker.first, worker.end):
        tile = _Tile(tiling, tensors, worker.scratch, task)
        tile.walk(tile.take, tile.finish)
    return tensors.saw_nan
