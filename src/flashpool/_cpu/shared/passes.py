"""One axis at a time, at a cost that does not grow with the window: what both separable strategies share."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from flashpool._core.geometry import ceil_divide, smaller
from flashpool._cpu.reducers import Place, Reducer, State, join
from flashpool._cpu.shared.axes import AxisWindows, Span
from flashpool._cpu.shared.costs import Rates, mean_taps
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.walks import fold
from flashpool._jit.control import Variable, at_most_once, loop, when
from flashpool._jit.function import current
from flashpool._jit.launch import Fixed
from flashpool._jit.memory import Buffer, Table
from flashpool._jit.values import Operand, Value, Width

SCRATCH_LIMIT = 8 * 2**20
"""The most scratch memory that one thread is given."""
SCANNED_OVERLAP = 4
BLOCK = 32


class AxisPass(NamedTuple):
    """A pass along one axis. If its windows overlap much, `group` of them share one pair of scans."""

    windows: AxisWindows
    group: Operand
    blocked: bool = False

    @staticmethod
    def along(windows: AxisWindows, job: Job) -> "AxisPass":
        axis = windows.axis
        if job.small or not windows.slides or axis.dilation > 1 or windows.overlap < SCANNED_OVERLAP:
            return AxisPass(windows, Fixed(1))
        # The last window of a group starts no later than the first one ends.
        group = axis.kernel + 1 if windows.backward else axis.kernel // axis.stride + 1
        windows = windows.fixing("stride") if axis.stride == 1 else windows
        blocked = job.reducer.rounds and windows.longest > 2 * BLOCK
        return AxisPass(windows, min(group, windows.targets), blocked)

    @property
    def longest_chain(self) -> int:
        return BLOCK + self.windows.longest // BLOCK + 3 if self.blocked else self.windows.longest + 1

    @property
    def scans(self) -> bool:
        return not isinstance(self.group, int) or self.group > 1

    def cost(self, rates: Rates, targets: int, registers: int, element: float, ordered: bool = True) -> float:
        """To reduce so many targets of one line, if `element` is what it costs to come by one source."""
        windows = self.windows
        if not self.scans:
            return targets * rates.folding(mean_taps(windows), registers, element, ordered)
        groups, advance = ceil_divide(targets, self.group), windows.sources / windows.targets
        reads = (targets - groups) * min(advance, windows.axis.stride) + groups * min(
            windows.most, windows.sources
        )
        creeps = windows.backward or windows.axis.stride == 1
        combine = (rates.combine if ordered else rates.unordered) * (1 + self.blocked)
        edges = 2 * (rates.prices.span + (rates.step if creeps else rates.loop))
        joining = targets * (edges + registers * (2 * rates.scratch() + combine))
        return 2 * groups * rates.loop + rates.folding(reads, registers, element, ordered) + joining


class Line(NamedTuple):
    """Vectors that a pass reduces together: how to read one, where a target's state may wait, and its end."""

    element: Callable[..., State]  # of the outer positions, if any, and the position along the pass
    slot: Callable[[Value], Operand]
    finish: Callable[[Value, State], None]


def reduce_along(
    along: AxisPass,
    bounds: tuple[Operand, Operand],
    lines: Iterable[Line],
    table: Table,
    reducer: Reducer,
    width: Width,
    outer: tuple[Span, ...] = (),
    ordered: bool = True,
) -> None:
    """Reduces the targets within `bounds` on every line, over the `outer` spans too."""
    windows, (first, end) = along.windows, bounds
    for start in loop(first, end, along.group):
        if along.scans:
            for line in lines:
                _scan(
                    along,
                    start,
                    smaller(start + along.group, end),
                    line,
                    table,
                    reducer,
                    width,
                    outer,
                    ordered,
                )
        else:
            spans = [*outer, windows.span(start)]
            for line in lines:
                line.finish(start, fold(reducer, width, spans, line.element, ordered))


class _Running:
    """A scan's total. A `blocked` one is two totals, so that no term of a sum goes through many additions."""

    def __init__(self, reducer: Reducer, width: Width, blocked: bool, ordered: bool) -> None:
        self._combine = functools.partial(reducer.combine, ordered=ordered)
        self._identity = reducer.identity(width)
        self._recent, self._older = Variable(self._identity), Variable(self._identity) if blocked else None

    def extend(self, position: Value, state: State, leftward: bool = False) -> None:
        self._recent.value = self._combine(
            *((state, self._recent.value) if leftward else (self._recent.value, state))
        )
        if self._older is not None:
            with when(position % BLOCK == 0):
                self._older.value, self._recent.value = self.value, self._identity

    @property
    def value(self) -> State:
        return (
            self._recent.value
            if self._older is None
            else self._combine(self._older.value, self._recent.value)
        )


def _scan(
    along: AxisPass,
    first: Value,
    end: Value,
    line: Line,
    table: Table,
    reducer: Reducer,
    width: Width,
    outer: tuple[Span, ...],
    ordered: bool,
) -> None:
    """Van Herk's, and Gil and Werman's, method for windows that all reach one pivot.

    Each window is a suffix of what lies before the pivot, combined with a prefix of what lies from it on.
    Nothing is subtracted, so an infinity or a NaN stays in its own windows.
    """
    ordered = ordered and all(isinstance(span.length, int) and span.length == 1 for span in outer)
    windows = along.windows
    creeps = windows.backward or isinstance(windows.axis.stride, int)  # an edge moves by one source at most
    suffix, prefix = (_Running(reducer, width, along.blocked, ordered) for _ in range(2))
    pivot = windows.hull(end - 1, end)[0]
    reached = Variable(pivot)

    def element(position: Value) -> State:
        return fold(reducer, width, outer, lambda *others: line.element(*others, position))

    for target in loop(end - 1, first - 1, -1):
        edge = windows.hull(target, target + 1)[0]
        for position in (
            at_most_once(edge, reached.value) if creeps else loop(reached.value - 1, edge - 1, -1)
        ):
            suffix.extend(position, element(position), leftward=True)
        reached.value = edge
        table.store(line.slot(target), suffix.value)
    reached.value = windows.hull(first, first + 1)[1]
    for position in loop(pivot, reached.value):
        prefix.extend(position, element(position))
    for target in loop(first, end):
        edge = windows.hull(target, target + 1)[1]
        for position in (at_most_once if creeps else loop)(reached.value, edge):
            prefix.extend(position, element(position))
        reached.value = edge
        line.finish(target, reducer.combine(table.load(line.slot(target), width), prefix.value, ordered))


def transpose_table(
    source: Table, pitch: Operand, shape: tuple[Value, Value], result: Table, result_pitch: Operand
) -> None:
    for origin, destination in zip(source.buffers, result.buffers, strict=True):
        for column, row, vector in origin.columns(pitch, *shape, current().isa.lanes(origin.dtype)):
            destination.store(column * result_pitch + row, vector)


def tables(reducer: Reducer, pointers: Iterable[str]) -> Iterator[Table]:
    """Scratch regions as tables of states: one region for each member of each."""
    regions = list(pointers)
    for start in range(0, len(regions), len(reducer.members)):
        yield Table(map(Buffer, regions[start:], reducer.members))


def regions(reducer: Reducer, *lengths: int) -> tuple[int, ...]:
    return tuple(length * member.itemsize for length in lengths for member in reducer.members)


def with_positions(job: Job, state: State, level: Any, row: Any) -> State:
    depth, height, _ = job.axes
    return job.reducer.add_position(state, join(depth.source_place(level), height.source_place(row)), Place())
