"""What the kernels for quantiles and modes are asked for."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide
from flashpool._core.reductions import quantiles
from flashpool._core.replay import pinned
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.prices import Prices
from flashpool._jit.floats import floor
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.values import Operand, Value


class Edge(NamedTuple):
    """What the job's input has along one axis, around the tensor that the kernel is given.

    It is all read at run time, so one kernel serves every padding mode, and none.
    """

    before: Operand = 0
    after: Operand = 0
    mode: Operand = 0  # its place among `PADDING_MODES`


class RankJob(NamedTuple):
    """A job whose reducer only names the input's dtype, and as its lane that of a key."""

    job: Job
    interpolation: str | None  # None asks for the mode
    q: Operand
    taps: Operand  # the elements of a whole window
    may_lack: bool  # a window may have fewer than that, or than `min_count`, so its elements are counted
    min_count: Operand  # at least 1
    masked: bool  # a second tensor says which elements count
    skip_nan: bool
    empty: Operand
    result: DType
    entry: DType | None  # of the winners, if they are recorded
    edges: tuple[Edge | None, ...]  # None for an axis that never has margins
    fill: Operand  # what a constant margin holds
    has_gaps: bool  # between the pixels of a row

    @property
    def sizes(self) -> list[Operand]:
        """Of the tensor that the kernel is given."""
        along = zip(self.job.geometry, self.edges, strict=True)
        return [axis.size if edge is None else axis.size - edge.before - edge.after for axis, edge in along]

    @property
    def dtype(self) -> DType:
        return self.job.reducer.dtype

    @property
    def key(self) -> DType:
        return self.job.reducer.lane

    @property
    def members(self) -> int:
        """The length of an element's state. Any key may be an integer's, so a 1 or 0 says if it is there."""
        return 2 if self.may_lack and not self.dtype.is_floating_point else 1

    @property
    def tensors(self) -> int:
        return 2 + self.masked + (self.entry is not None)

    @property
    def is_mode(self) -> bool:
        return self.interpolation is None

    @property
    def interpolates(self) -> bool:
        return self.interpolation in ("linear", "midpoint")

    @property
    def spreads_nan(self) -> bool:
        return self.dtype.is_floating_point and not self.skip_nan

    def position(self, count: Value) -> quantiles.Ranks:
        """In a kernel, where the quantile lies among so many elements. Among none it is at 0."""
        assert self.interpolation is not None
        count = count.to(DType.int32) if count.dtype.itemsize < 4 else count
        return quantiles.ranks(count.clamp(min=1).to(DType.float64), self.q, self.interpolation, floor)

    def ranks(self, count: Value) -> list[Value]:
        """The one or two ranks that make the quantile, in the count's dtype."""
        whole = DType.int64 if count.lanes == 1 else DType.int32
        return [rank.to(whole).to(count.dtype) for rank in self.position(count)[: 1 + self.interpolates]]

    # On the host

    @property
    def windows(self) -> int:
        windows: int = self.job.images * self.job.channels * self.job.target_plane
        return windows

    @property
    def can_be_whole(self) -> bool:
        return bool(self.min_count <= self.taps)

    def lacking(self, together: Sequence[int]) -> float:
        """The share of the windows that go with one that lacks an element, if so many go together."""
        if self.masked or self.skip_nan or not self.can_be_whole:
            return 1
        whole = 1.0
        for axis, count in zip(self.job.geometry, together, strict=True):
            overhangs = axis.before, max(axis.start(axis.outputs - 1) + axis.extent - axis.size, 0)
            edges = sum(ceil_divide(length, axis.stride * count) for length in overhangs)
            whole *= max(1 - edges / ceil_divide(axis.outputs, count), 0)
        return 1 - whole

    def ranks_of(self, count: int) -> range:
        """Those that the result is made from, among so many elements."""
        if self.interpolation is None:
            return range(count)
        lower, higher, _ = quantiles.ranks(count, self.q, self.interpolation)
        return range(int(lower), int(higher) + 1)

    def wanted_ranks(self, is_whole: bool) -> range:
        """Those that a network must find. Absent elements come last, so they only lower a rank."""
        ranks = self.ranks_of(self.taps)
        if is_whole:
            return ranks
        return range(self.ranks_of(min(self.min_count, self.taps)).start, ranks.stop)


class Footprint(NamedTuple):
    """The taps of a window. It stays on the host, which makes tables of it."""

    kernel: tuple[int, ...]
    flags: bytes | None  # a 0 or 1 for each tap of the kernel, row by row. None if all count

    @property
    def taps(self) -> int:
        return math.prod(self.kernel) if self.flags is None else self.flags.count(1)

    @property
    def array(self) -> Any:
        if self.flags is None:
            return np.ones(pinned(self.kernel), bool)
        return np.frombuffer(self.flags, bool).reshape(pinned(self.kernel))

    def offsets(self, pitches: Sequence[int]) -> Any:
        """Where each tap lies, in row-major order, if a step along each axis is so long."""
        return np.argwhere(self.array) @ np.array(pinned(tuple(pitches)))

    @property
    def numbers(self) -> Any:
        """Each tap's number in the whole kernel."""
        return np.flatnonzero(self.array)

    def entering(self, axis: int, advance: int) -> int:
        """How many elements are new when the window moves on by so many taps."""
        if self.flags is None or advance >= self.kernel[axis]:
            return self.taps * min(advance, self.kernel[axis]) // self.kernel[axis]
        taps = np.moveaxis(self.array, axis, 0)
        return self.taps - int(np.count_nonzero(taps[advance:] & taps[:-advance]))


class Estimate(NamedTuple):
    """What a kernel reckons that a job would cost, and how it would cut it up."""

    cost: float  # in the unit of `Prices`
    windows: tuple[int, ...] = ()  # of a box, along each axis


DECLINED = Estimate(math.inf)


def comparing(lane: DType, isa: InstructionSet, prices: Prices) -> float:
    """The price of a minimum or a maximum. Only AVX-512 has an instruction for that of 64 bits."""
    return prices.operation + 1.5 * prices.select * (lane.itemsize == 8 and not isa.has_masks)


def finishing(work: RankJob, lanes: int, isa: InstructionSet, prices: Prices) -> float:
    """To turn a vector of keys into results. A quantile that interpolates does so in float64."""
    wide = ceil_divide(lanes, isa.lanes(DType.float64))
    return prices.store + (4 + work.interpolates * wide * (16 + 10 * work.may_lack)) * prices.operation


def table(*columns: Any) -> bytes:
    """Some lists of integers as one array of int32, row by row."""
    return np.column_stack(columns).astype(np.int32).tobytes()
