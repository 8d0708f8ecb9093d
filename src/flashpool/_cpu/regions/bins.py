"""Which pixels a bin reads, and what it makes of them. `Means` is `roi_align`, and `Maxima` is `roi_pool`.

Every rule acts on one axis. So a box needs only a short table for each axis, and a bin is the product of one
entry from each. Coordinates are rounded as torchvision rounds them, operation by operation, since the last
bit can decide whether a sample counts or a bin takes one more pixel.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from flashpool._core.dtypes import DType
from flashpool._core.geometry import larger, smaller
from flashpool._core.reductions import Max
from flashpool._core.regions import FARTHEST_CORNER, LOWEST_MAXIMUM
from flashpool._cpu.reducers import Place, Request, State, reducers_for
from flashpool._cpu.regions.job import Box, RegionJob, Side, offset_of, pitches_of
from flashpool._jit.control import Variable, loop, when
from flashpool._jit.floats import convert
from flashpool._jit.memory import Buffer
from flashpool._jit.values import Operand, Value, Width, constant, intrinsic, typed, where

SAMPLES_WORTH_A_SEARCH = 64

Read: TypeAlias = Callable[[Value], Value]
"""Gives some channels of the pixel at an offset, in the map's dtype."""


class AxisTable(NamedTuple):
    """Bin `b` has the taps from `firsts[b]` up to `ends[b]`. A maximum's taps are the pixels themselves."""

    firsts: Buffer
    ends: Buffer
    offsets: Buffer
    weights: Buffer


def _most_taps(job: RegionJob, axis: int) -> Operand:
    """Neighbouring bins share a few pixels, or more where coordinates are so large as to round coarsely."""
    return 2 * job.sizes[axis] + 4 * job.bins[axis] + 1024


def table_bytes(job: RegionJob) -> tuple[int, ...]:
    """The scratch memory that `bins_for` takes."""
    sizes: tuple[int, ...] = ()
    for axis, bins in enumerate(job.bins):
        taps = 0 if job.selects else min(_most_taps(job, axis), 2 * bins * (job.samples or 2**32))
        sizes += (8 * bins, 8 * bins, 8 * taps, job.lane.itemsize * taps)
    return sizes


def _ceiling(number: Value) -> Value:
    """SSE2 has no instruction for it, and LLVM would call the C library."""
    whole = number.to(DType.int64)
    return whole + (whole.to(number.dtype) < number).to(DType.int64)


def _nearest(number: Value) -> Value:
    """A half is rounded away from zero."""
    whole = number.to(DType.int64)
    rest = number - whole.to(number.dtype)
    return whole + (rest >= 0.5).to(DType.int64) - (rest <= -0.5).to(DType.int64)


def _leading(count: Value, holds: Callable[[Value], Value]) -> Value:
    """How many of `count` numbers from 0 on meet a condition that stays false once it is."""
    found = Variable(0)
    for bit in loop(33, -1, -1):
        more = found.value + (typed(1) << bit)
        found.value = where((more <= count) & holds(more - 1), more, found.value)
    return typed(found.value)


class Bins(ABC):
    """The bins of one box at a time, which `tabulate` names."""

    def __init__(self, job: RegionJob, scratch: Sequence[str]) -> None:
        self.job = job
        dtypes = (DType.int64, DType.int64, DType.int64, job.lane)
        self.tables = [
            AxisTable(*map(Buffer, scratch[start : start + 4], dtypes)) for start in range(0, len(scratch), 4)
        ]

    def side(self, axis: int, lower: Value, upper: Value) -> Side:
        """From the two corners as the caller gave them."""
        lower, upper = (corner * self.job.scale.to(corner.dtype) for corner in (lower, upper))
        is_sane = (abs(lower) <= FARTHEST_CORNER) & (abs(upper) <= FARTHEST_CORNER)
        side = self._side(axis, where(is_sane, lower, 0.0), where(is_sane, upper, 0.0))
        return side._replace(samples=where(is_sane, side.samples, 0))

    def tabulate(self, box: Box, origin: Sequence[Operand], pitches: Sequence[Operand]) -> None:
        """Offsets will count from the pixel `origin`, in memory that has these pitches."""
        self.origin, self.pitches = origin, pitches
        for axis, side in enumerate(box.sides):
            self._tabulate(axis, side)

    def taps(self, axis: int, bin: Value) -> tuple[Value, Value]:
        return self.tables[axis].firsts.load(bin), self.tables[axis].ends.load(bin)

    @abstractmethod
    def _side(self, axis: int, lower: Value, upper: Value) -> Side: ...

    @abstractmethod
    def _tabulate(self, axis: int, side: Side) -> None: ...

    @abstractmethod
    def reach(self, axis: int, side: Side) -> tuple[Value, Value]:
        """The first pixel that any bin reads, and the one after the last."""

    @abstractmethod
    def reads(self, box: Box) -> Value:
        """About how many pixels all the bins read between them."""

    @abstractmethod
    def offset(self, axis: int, tap: Value) -> Value:
        """A bin's taps come in the order of their offsets."""

    @abstractmethod
    def reduce(self, bin: Sequence[Value], read: Read, width: Width) -> State:
        """A bin's result, and then its winner if it has one."""


class Means(Bins):
    """A bin is the mean of a grid of samples, each interpolated between two pixels along each axis.

    The samples are merged into a few weights for each axis. Those sums nest, so no shared reducer serves.
    """

    def _side(self, axis: int, lower: Value, upper: Value) -> Side:
        job = self.job
        shift = where(job.aligned != 0, constant(0.5, job.lane), 0.0)
        length = (upper - shift) - (lower - shift)
        bin_length = where(job.aligned != 0, length, length.clamp(min=1.0)) / job.bins[axis].to(job.lane)
        samples = where(job.samples > 0, job.samples, _ceiling(bin_length).clamp(min=0))
        return Side(lower - shift, bin_length, samples)

    def _position(self, side: Side, bin: Operand, sample: Operand) -> Value:
        """It never falls as `sample` rises, even in a box whose corners are the wrong way round."""
        lane = self.job.lane
        sample = where(side.bin_length < 0.0, side.samples - 1 - sample, sample)
        within = (sample.to(lane) + 0.5) * side.bin_length / side.samples.clamp(min=1).to(lane)
        return side.start + typed(bin).to(lane) * side.bin_length + within

    def _pixels(self, axis: int, position: Value) -> tuple[Value, Value, Value]:
        """The two pixels around a position, and the share of the second."""
        last, position = self.job.sizes[axis] - 1, position.clamp(min=0.0)
        low = smaller(position.to(DType.int64), last)
        return low, smaller(low + 1, last), where(low < last, position - low.to(position.dtype), 0.0)

    def reach(self, axis: int, side: Side) -> tuple[Value, Value]:
        last_bin, is_reversed = self.job.bins[axis] - 1, side.bin_length < 0.0
        first = self._position(side, where(is_reversed, last_bin, 0), 0)
        last = self._position(side, where(is_reversed, 0, last_bin), side.samples - 1)
        low, high = self._pixels(axis, first)[0], self._pixels(axis, last)[1] + 1
        meets = (side.samples > 0) & (last >= -1.0) & (first <= self.job.sizes[axis].to(first.dtype))
        return low, where(meets, high, low)

    def reads(self, box: Box) -> Value:
        count = typed(1)
        for bins, side, length in zip(self.job.bins, box.sides, box.footprint.lengths, strict=True):
            count *= smaller(2 * side.samples * bins, length + 3 * bins // 2)
        return count

    def _tabulate(self, axis: int, side: Side) -> None:
        """Samples that share a pixel are merged, so that a bin reads each of its pixels once."""
        job, table = self.job, self.tables[axis]
        size, share = job.sizes[axis].to(job.lane), 1.0 / side.samples.to(DType.float64)
        count, zero = Variable(0), constant(0.0, DType.float64)
        for bin in loop(0, job.bins[axis]):
            table.firsts.store(bin, count.value)
            latest = Variable((typed(-2), zero, zero))
            for position in self._samples_near_map(side, bin, size):
                with when((position >= -1.0) & (position <= size)):
                    low, high, fraction = self._pixels(axis, position)
                    # The last two taps are those of the sample before. This one moves on by 0, 1 or 2 taps.
                    previous, first, second = latest.value
                    moved, fraction = (low - previous).clamp(0, 2), fraction.to(DType.float64)
                    first = where(moved == 0, first, where(moved == 1, second, 0.0)) + (1.0 - fraction)
                    second = where(moved == 0, second, 0.0) + fraction
                    latest.value = low, first, second
                    count.value = smaller(count.value + moved, _most_taps(job, axis))
                    for back, pixel, weight in ((2, low, first), (1, high, second)):
                        offset = (pixel - self.origin[axis]) * self.pitches[axis]
                        table.offsets.store(count.value - back, offset)
                        table.weights.store(count.value - back, (weight * share).to(job.lane))
            table.ends.store(bin, count.value)

    def _samples_near_map(self, side: Side, bin: Value, size: Value) -> Iterator[Value]:
        """A vast box has billions of samples, of which only those on the map may cost any time."""
        bounds = Variable((typed(0), side.samples))
        with when(side.samples > SAMPLES_WORTH_A_SEARCH, rarely=True):
            bounds.value = (
                _leading(side.samples, lambda sample: self._position(side, bin, sample) < -1.0),
                _leading(side.samples, lambda sample: self._position(side, bin, sample) <= size),
            )
        for sample in loop(*bounds.value):
            yield self._position(side, bin, sample)

    def offset(self, axis: int, tap: Value) -> Value:
        return self.tables[axis].offsets.load(tap)

    def reduce(self, bin: Sequence[Value], read: Read, width: Width) -> State:
        taps = [self.taps(axis, number) for axis, number in enumerate(bin)]

        def weighted_sum(axes: Sequence[int], offset: Operand) -> Value:
            if not axes:
                return convert(read(offset), self.job.lane)
            axis, total = axes[0], Variable(constant(0.0, self.job.lane, width))
            for tap in loop(*taps[axis]):
                term = weighted_sum(axes[1:], offset + self.offset(axis, tap))
                total.value = intrinsic("fmuladd", term, self.tables[axis].weights.load(tap), total.value)
            return typed(total.value, self.job.lane)

        return (weighted_sum(range(len(bin)), 0),)

    def shares(self, bin: Sequence[Value], gradient: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Loops over a bin's pixels. It yields an offset, and two factors of that pixel's gradient."""
        taps = [self.taps(axis, number) for axis, number in enumerate(bin)]

        def along(axis: int, offset: Operand, part: Value) -> Iterator[tuple[Value, Value, Value]]:
            for tap in loop(*taps[axis]):
                moved, weight = offset + self.offset(axis, tap), self.tables[axis].weights.load(tap)
                if axis + 1 == len(bin):
                    yield moved, part, weight
                else:
                    yield from along(axis + 1, moved, part * weight)

        return along(0, 0, gradient)


class Maxima(Bins):
    """A bin is the first maximum of a block of whole pixels."""

    def _side(self, axis: int, lower: Value, upper: Value) -> Side:
        lane, start = self.job.lane, _nearest(lower)
        length = larger(_nearest(upper) - start + 1, 1)
        return Side(start.to(lane), length.to(lane) / self.job.bins[axis].to(lane), typed(1))

    def _pixels(self, axis: int, side: Side, bin: Operand) -> tuple[Value, Value]:
        start, size = side.start.to(DType.int64), where(side.samples > 0, self.job.sizes[axis], 0)
        first, end = (typed(edge).to(self.job.lane) * side.bin_length for edge in (bin, bin + 1))
        return (start + first.to(DType.int64)).clamp(0, size), (start + _ceiling(end)).clamp(0, size)

    def reach(self, axis: int, side: Side) -> tuple[Value, Value]:
        return self._pixels(axis, side, 0)[0], self._pixels(axis, side, self.job.bins[axis] - 1)[1]

    def reads(self, box: Box) -> Value:
        count = typed(1)
        for bins, length in zip(self.job.bins, box.footprint.lengths, strict=True):
            count *= length + bins
        return count

    def _tabulate(self, axis: int, side: Side) -> None:
        for bin in loop(0, self.job.bins[axis]):
            first, end = self._pixels(axis, side, bin)
            self.tables[axis].firsts.store(bin, first)
            self.tables[axis].ends.store(bin, end)

    def offset(self, axis: int, tap: Value) -> Value:
        return (tap - self.origin[axis]) * self.pitches[axis]

    def reduce(self, bin: Sequence[Value], read: Read, width: Width) -> State:
        # Unless it is asked to be exact, the reducer passes over NaN, which is the rule here. LLVM drops
        # the winner's instructions from a kernel that does not store it.
        job = self.job
        (reducer,) = reducers_for(Request(Max(), job.dtype, winners=DType.int32))
        (top, bottom), (left, right) = (self.taps(axis, number) for axis, number in enumerate(bin))
        start = where((top < bottom) & (left < right), constant(LOWEST_MAXIMUM, job.lane), 0.0)
        best = Variable((start.broadcast(width), constant(-1, reducer.members[1], width)))
        for row in loop(top, bottom):
            for column in loop(left, right):
                lifted = reducer.lift(read(self.offset(0, row) + self.offset(1, column)))
                place = Place(offset_of((row, column), pitches_of(job.sizes)))
                best.value = reducer.absorb(best.value, lifted, place, Place())
        return tuple(best.value)


def bins_for(job: RegionJob, scratch: Sequence[str] = ()) -> Bins:
    return (Maxima if job.selects else Means)(job, scratch)
