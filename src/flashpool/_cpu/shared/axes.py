"""One axis as a kernel walks it: which sources each target reduces, and what is known of either.

Forward, the sources are the input's elements and the targets are the windows. Backward they change places:
each element gathers from the windows that cover it, so the same kernels serve both directions.
"""

from enum import Enum
from typing import NamedTuple, Self

from flashpool._core.dtypes import DType
from flashpool._core.geometry import UNIT, Axis, Index, Kind, ceil_divide, larger, smaller
from flashpool._cpu.reducers import Place
from flashpool._jit.launch import Fixed, unfixed
from flashpool._jit.values import Value, integer_like, typed, where


class Span(NamedTuple):
    first: Index
    length: Index
    step: Index = 1


class Counting(Enum):
    """The taps that make up a divisor that differs from window to window."""

    PADDED = "padded"
    REAL = "real"


class Congruence(NamedTuple):
    """Dilated windows that hold one element come every `period`. The rest solves for the first of them."""

    common: int  # the greatest common divisor of stride and dilation
    period: int
    inverse: int  # of stride / common, modulo period


class Steady(NamedTuple):
    """Targets that no edge affects. Each is like the one `period` before, with sources `advance` on."""

    first: Index
    end: Index
    period: Index
    advance: Index


class AxisWindows(NamedTuple):
    axis: Axis
    lane: DType
    backward: bool = False
    whole: bool = False  # every tap of every window is real
    radix: Index = Fixed(0)  # what one step along this axis adds to a tag
    by_tap: bool = False  # a winner counts taps of a window, not elements of a plane
    divisor: Counting | Index = Fixed(1)
    reciprocal: bool = False  # places hold 1 / divisor
    congruence: Congruence | None = None

    @property
    def sources(self) -> Index:
        return self.axis.outputs if self.backward else self.axis.size

    @property
    def targets(self) -> Index:
        return self.axis.size if self.backward else self.axis.outputs

    @property
    def most(self) -> Index:
        """A bound on the sources of one target. Far from the ends of a sliding axis it is met."""
        axis = self.axis
        if not self.backward:
            return axis.kernel
        if axis.kind is Kind.ADAPTIVE:
            return ceil_divide(axis.outputs, axis.size) + 1
        return axis.kernel if self.congruence else ceil_divide(axis.kernel, axis.stride)

    @property
    def lead(self) -> Index:
        """At a stride of 1, how far before a target its first source lies, padding included."""
        return self.axis.extent - 1 - self.axis.before if self.backward else self.axis.before

    # On the host

    @property
    def is_unit(self) -> bool:
        return self.axis == UNIT

    @property
    def is_untouched(self) -> bool:
        """Whether each element is a window of its own."""
        return self.axis == UNIT._replace(size=self.axis.size, outputs=self.axis.size)

    @property
    def slides(self) -> bool:
        return self.axis.kind is Kind.SLIDING

    @property
    def longest(self) -> int:
        """As `most`, but never more than there are."""
        return unfixed(min(self.most, self.sources))

    @property
    def overlap(self) -> float:
        """The reads of a direct reduction, for each element on the larger side."""
        return self.longest * self.targets / max(self.sources, self.targets)

    @property
    def plateaus(self) -> int:
        """Backward, about how many stretches of elements there are that lie in the same windows."""
        edges_meet = self.slides and self.axis.extent % self.axis.stride == 0
        return int(min(self.sources * (1 if edges_meet else 2), self.targets))

    def reach(self, targets: int) -> int:
        """A bound on the length of the hull of this many targets."""
        axis = self.axis
        if axis.kind is Kind.ADAPTIVE:
            bound = ceil_divide(targets * self.sources, self.targets) + 2
        elif self.backward:
            bound = (targets + axis.extent) // axis.stride + 1
        else:
            bound = (targets - 1) * axis.stride + axis.extent
        return unfixed(min(bound, self.sources))

    @property
    def steady(self) -> Steady:
        axis = self.axis
        if not self.slides or (self.radix and not self.by_tap):
            return Steady(Fixed(0), Fixed(0), Fixed(1), Fixed(0))
        first, end = (
            ceil_divide(axis.before, axis.stride),
            (axis.size + axis.before - axis.extent) // axis.stride + 1,
        )
        if not self.backward:
            return Steady(max(first, 1), max(end, 1), Fixed(1), axis.stride)
        first, end = (first - 1) * axis.stride + axis.extent - axis.before, end * axis.stride - axis.before
        return Steady(max(first, 0), max(end, 0), axis.stride, Fixed(1))

    def fixing(self, *names: str) -> Self:
        """With these fields of the axis compiled into the kernel."""
        fixed: dict[str, Index] = {name: Fixed(getattr(self.axis, name)) for name in names}
        return self._replace(axis=self.axis._replace(**fixed))

    # In a kernel

    def span(self, target: Index) -> Span:
        axis = self.axis
        if all(isinstance(field, int) and field == 1 for field in (axis.kernel, axis.stride)) and self.whole:
            return Span(target, 1)
        if not self.backward:
            if self.whole:
                return Span(axis.start(target), axis.kernel, axis.dilation)
            if axis.kind is Kind.SLIDING and isinstance(axis.dilation, int) and axis.dilation == 1:
                low, high = self.hull(target, target + 1)
                return Span(low, high - low)
            first, end = axis.real_taps(target)
            return Span(axis.start(target) + first * axis.dilation, end - first, axis.dilation)
        first, end = axis.covering(target)
        if self.congruence is None:
            first = smaller(first, end)
            return Span(first, end - first)
        common, period, inverse = self.congruence
        padded = typed(target + axis.before)
        first += (padded // common % period * inverse + period - first % period) % period
        count = ceil_divide(larger(end - first, 0), period)
        return Span(first, where(padded % common == 0, count, 0), period)

    def hull(self, first: Index, end: Index) -> tuple[Index, Index]:
        """A half-open range that holds every source of the targets from `first` up to `end`."""
        axis = self.axis
        if self.backward:
            high = axis.covering(end - 1)[1]
            return smaller(axis.covering(first)[0], high), high
        return larger(axis.start(first), 0), smaller(axis.start(end - 1) + axis.extent, axis.size)

    def next_change(self, target: Index) -> Index:
        """Backward, the next element whose windows are not those of this one, if they are not dilated."""
        axis, (first, end) = self.axis, self.axis.covering(target)
        opens = where(end < axis.outputs, axis.start(end), axis.size)
        return where(first < end, smaller(opens, axis.start(first) + axis.real_taps(first)[1]), opens)

    def source_place(self, source: Index) -> Place:
        return self._window(source) if self.backward else Place(self._tag(source))

    def target_place(self, target: Index) -> Place:
        return Place(self._tag(target)) if self.backward else self._window(target)

    def _tag(self, position: Index) -> Index:
        if isinstance(self.radix, int) and self.radix == 0:
            return 0
        number = (position + self.axis.before) // self.axis.dilation if self.by_tap else position
        if isinstance(number, Value):
            number = number.to(integer_like(self.lane))
        return typed(number * self.radix, integer_like(self.lane))

    def _window(self, output: Index) -> Place:
        axis, divisor = self.axis, self.divisor
        if isinstance(divisor, Counting):
            divisor = axis.divisor(output, count_padding=divisor is Counting.PADDED)
        if isinstance(divisor, Value) or divisor != 1:
            divisor = typed(divisor, self.lane)
            divisor = 1.0 / divisor if self.reciprocal else divisor
        start = axis.start(output)
        first = start if self.whole else start + axis.real_taps(output)[0] * axis.dilation
        return Place(self._tag(start) if self.by_tap else 0, self._tag(first), divisor)
