"""A row as each tap of a strip sees it: lane n holds the element that lies n strides past the tap."""

from collections.abc import Sequence

from flashpool._core.geometry import ceil_divide
from flashpool._cpu.reducers import Reducer, State
from flashpool._cpu.shared.tensors import Tensors
from flashpool._jit.memory import Buffer, Held
from flashpool._jit.shuffles import pick, shifted
from flashpool._jit.values import Operand, Value, Width, lane_numbers, side_by_side


class Taps:
    """Taps that are a whole number of strides apart share one load, each shifting it into place."""

    def __init__(self, reducer: Reducer, offsets: Sequence[int], stride: int, vector: Width) -> None:
        self._reducer, self._stride, self._vector = reducer, stride, vector
        self._taps = [divmod(offset, stride) for offset in offsets]
        self._loads = {
            phase: Width(vector.lanes, vector.registers + ceil_divide(shift, vector.lanes))
            for shift, phase in sorted(self._taps)
        }

    def columns(self, first: Operand) -> list[Value]:
        """The column in each lane of each load, if offsets count from `first`."""
        return [lane_numbers(width) * self._stride + (first + phase) for phase, width in self._loads.items()]

    def masks(self, first: Operand, size: Operand) -> list[Held]:
        """The lanes of each load that lie in the row."""
        return [Held(column.within(size), self._reducer.lane) for column in self.columns(first)]

    def _load(self, row: Buffer, phase: int, width: Width) -> Value:
        """Every phase reads the same memory, and LLVM merges the instructions."""
        stride = self._stride
        runs = row.load(0, Width(width.lanes * stride, width.registers))
        if stride == 1:
            return runs
        return side_by_side([pick(run, range(phase, run.lanes, stride)) for run in runs.registers])

    def read(self, tensors: Tensors, start: Value, masks: list[Held]) -> list[State]:
        """The lifted state of each load."""
        length = max(width.total for width in self._loads.values())
        rows = [source.near(start, length * self._stride) for source in tensors.sources]
        loads = [
            self._reducer.lift(*(self._load(row, *load) for row in rows)) for load in self._loads.items()
        ]
        tensors.watch(*loads)
        if not masks:
            return loads
        return [self._reducer.keep(mask.condition, state) for mask, state in zip(masks, loads, strict=True)]

    def of(self, loads: list[State]) -> list[State]:
        """The state of each tap."""
        states = dict(zip(self._loads, loads, strict=True))
        return [
            tuple(shifted(member, shift, self._vector.registers) for member in states[phase])
            for shift, phase in self._taps
        ]
