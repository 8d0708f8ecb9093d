"""One axis at a time, at a cost that does not grow with the window: what both separable strategies share."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from flashpool._core.geometry import ceil_divide, smaller
from flashpool._cpu.reducers import Place, Reducer, State, join
from flashpool._cpu.shared.axes import AxisWindows, Span
from flashpool._cpu.shared.costs import Rates, mean_taps
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.walks import fold
from flashpool._jit.control import Variable, as_long_as, loop, stepping, when
from flashpool._jit.function import current
from flashpool._jit.launch import Fixed, unfixed
from flashpool._jit.memory import Buffer, Table
from flashpool._jit.values import Operand, Value, Width

SCRATCH_LIMIT = 8 * 2**20
"""The most scratch memory that one thread is given."""
SCANNED_OVERLAP = 4
BLOCK = 32


class AxisPass(NamedTuple):
    """A pass along one axis. If its windows overlap much, `group` of them share one pair of scans.

    Dilated windows share sources only with those a multiple of `phases` away, so each phase has its own pair.
    """

    windows: AxisWindows
    group: Operand
    blocked: bool = False
    phases: Operand = Fixed(1)
    step: Operand = Fixed(1)  # from one source of a target to the next

    @staticmethod
    def along(windows: AxisWindows, job: Job) -> "AxisPass":
        axis, plain = windows.axis, AxisPass(windows, Fixed(1))
        if job.small or not windows.slides or windows.overlap < SCANNED_OVERLAP:
            return plain
        phases: int = Fixed(1)
        step: int = Fixed(1)
        advance = axis.stride
        if axis.dilation > 1:
            common = math.gcd(axis.stride, axis.dilation)
            phases, step, advance = axis.dilation // common, unfixed(axis.dilation), axis.stride // common
            # Backward, a common factor would leave some phases without any source.
            if axis.kernel < SCANNED_OVERLAP * advance or (windows.backward and common > 1):
                return plain
        # The last window of a group starts no later than the first one ends.
        group = (axis.kernel + 1 if windows.backward else axis.kernel // advance + 1) * phases
        windows = windows.fixing("stride") if axis.stride == 1 else windows
        blocked = job.reducer.rounds and windows.longest > 2 * BLOCK
        return AxisPass(windows, smaller(group, windows.targets), blocked, phases, step)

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
        groups = min(ceil_divide(targets, self.group) * self.phases, targets)
        advance = windows.sources / windows.targets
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
            stop = smaller(start + along.group, end)
            for line in lines:
                for phase in loop(0, along.phases):
                    with when(isinstance(phase, int) or start + phase < stop):
                        _scan(along, start + phase, stop, line, table, reducer, width, outer, ordered)
        else:
            spans = [*outer, windows.span(start)]
            for line in lines:
                line.finish(start, fold(reducer, width, spans, line.element, ordered))


class _Running:
    """A scan's total. A `blocked` one is two totals, so that no term of a sum goes through many additions."""

    def __init__(self, along: AxisPass, reducer: Reducer, width: Width, ordered: bool) -> None:
        self._combine = functools.partial(reducer.combine, ordered=ordered)
        self._identity, self._step = reducer.identity(width), along.step
        self._recent = Variable(self._identity)
        self._older = Variable(self._identity) if along.blocked else None

    def extend(self, position: Value, state: State, leftward: bool = False) -> None:
        self._recent.value = self._combine(
            *((state, self._recent.value) if leftward else (self._recent.value, state))
        )
        if self._older is not None:
            with when(position // self._step % BLOCK == 0):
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
    windows, phases, step = along.windows, along.phases, along.step
    creeps = windows.backward or isinstance(windows.axis.stride, int)  # an edge moves by one source at most
    suffix, prefix = (_Running(along, reducer, width, ordered) for _ in range(2))
    later = (end - 1 - first) // phases
    last = first + later * phases
    pivot = smaller(windows.hull(last, last + 1)[0], windows.sources)
    if not isinstance(step, int):
        pivot += (windows.span(last).first - pivot) % step
    reached = Variable(pivot)

    def element(position: Value) -> State:
        return fold(reducer, width, outer, lambda *others: line.element(*others, position))

    def repeating(condition: Callable[[], Value], at_most_once: bool) -> Iterator[None]:
        if at_most_once:
            with when(condition()):
                yield
        else:
            yield from as_long_as(condition)

    def leftward(edge: Value) -> None:
        for _ in repeating(lambda: reached.value - step >= edge, creeps):
            reached.value -= step
            suffix.extend(reached.value, element(reached.value), leftward=True)

    def rightward(edge: Value, at_most_once: bool) -> None:
        for _ in repeating(lambda: reached.value < edge, at_most_once):
            prefix.extend(reached.value, element(reached.value))
            reached.value += step

    for _, target in stepping(0, later + 1, (last, 0 - phases)):
        leftward(windows.hull(target, target + 1)[0])
        table.store(line.slot(target), suffix.value)
    reached.value = pivot
    rightward(windows.hull(first, first + 1)[1], at_most_once=False)
    for target in loop(first, end, phases):
        rightward(windows.hull(target, target + 1)[1], creeps)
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
