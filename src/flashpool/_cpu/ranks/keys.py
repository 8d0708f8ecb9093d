"""Elements as integer keys, and the input as read into them.

Keys are in the order of the values, so one method serves every dtype, in lanes no wider than the elements.
Both zeros have one key. NaN has the lowest, so it is found first. An element that is absent, because it is
padding or is masked, has the highest, and leaves the ranks of the others alone.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide, larger, smaller
from flashpool._core.windows.border import PADDING_MODES, repeated
from flashpool._cpu.ranks.job import RankJob
from flashpool._cpu.reducers import State
from flashpool._cpu.shared.axes import Span
from flashpool._cpu.shared.validity import Validity
from flashpool._jit.control import Variable, both, loop, when
from flashpool._jit.floats import convert
from flashpool._jit.memory import Buffer, Flag
from flashpool._jit.values import SCALAR, Operand, Value, Width, integer_like, typed, where

_INFINITY = {DType.float16: 0x7C00, DType.bfloat16: 0x7F80}
"""The bits of infinity in the floats that a processor cannot compare."""


def _reflected(bits: Value, dtype: DType) -> Value:
    """From an element's bits to its key, or back."""
    if dtype.is_floating_point:
        return where(bits < 0, bits.dtype.min - bits, bits)
    return bits if dtype.is_signed else bits ^ bits.dtype.min


def key_of(elements: Value) -> Value:
    """For elements that are not NaN."""
    return _reflected(elements.view(integer_like(elements.dtype)), elements.dtype)


def element_of(key: Value, dtype: DType) -> Value:
    return _reflected(key.to(integer_like(dtype)), dtype).view(dtype)


def is_nan(elements: Value) -> Value:
    if elements.dtype not in _INFINITY:
        return elements != elements
    return (elements.view(DType.int16) & DType.int16.max) > _INFINITY[elements.dtype]


class _Place(NamedTuple):
    """A position of the job's input, on one axis or several."""

    real: list[Operand]  # where the tensor has its element, or else any position of the tensor
    is_stored: Operand
    is_inside: Operand  # if it is not stored, it then holds the job's `fill`

    def then(self, other: "_Place") -> "_Place":
        return _Place(
            self.real + other.real, other.is_stored & self.is_stored, other.is_inside & self.is_inside
        )


class Keys:
    """A kernel's input and its mask. A *state* is a key, and for integers that may be absent a 1 or 0."""

    def __init__(self, work: RankJob, pointers: Sequence[str]) -> None:
        self.work, job = work, work.job
        assert job.view is not None
        self._source = Buffer(pointers[0], work.dtype, job.view.length)
        length = job.images * job.channels * math.prod(work.sizes)
        self._valid: Buffer | Validity = Buffer(pointers[1], DType.uint8, length)
        if job.broadcasting is not None:
            self._valid = Validity(pointers[1], job.broadcasting)
        self.lowest, self.absent = work.key.min, work.key.max
        self.nan = -self.absent

    def keep(self, condition: Operand, state: State) -> State:
        """Makes the other lanes absent."""
        return tuple(where(condition, *pair) for pair in zip(state, (self.absent, 0), strict=False))

    def present(self, state: State) -> Value:
        if self.work.dtype.is_floating_point:
            return state[0] != self.absent
        return state[1] != 0 if len(state) == 2 else typed(1, DType.bool, state[0].width)

    def matches(self, state: State, key: Value) -> Value:
        return state[0] == key if len(state) == 1 else (state[0] == key) & self.present(state)

    def _enter(self, elements: Value, saw_nan: Flag | None) -> State:
        key = key_of(elements)
        if not elements.dtype.is_floating_point:
            return (key, typed(1, key.dtype, key.width))[: self.work.members]
        if saw_nan is not None:
            saw_nan.note(is_nan(elements))
        return (where(is_nan(elements), self.absent if self.work.skip_nan else self.nan, key),)

    def _offsets(self, image: Operand, position: Sequence[Operand], channel: Operand) -> list[Operand]:
        """Of an element of the tensor, and of its flag in the mask."""
        job, (depth, height, width), (level, row, column) = self.work.job, self.work.sizes, position
        dense = (((image * depth + level) * height + row) * width + column) * job.channels
        return [job.source_offset(image, *position) + channel, dense + channel]

    def read(
        self,
        image: Operand,
        position: Sequence[Operand],
        channel: Operand,
        width: Width,
        saw_nan: Flag | None = None,
    ) -> State:
        """An element of the tensor and those that follow it in memory. Spare lanes may pass its end."""
        source, flag = self._offsets(image, position, channel)
        elements = self._source.at(source) if width == SCALAR else self._source.near(source, width.total)
        state = self._enter(elements.load(0, width), saw_nan)
        if not self.work.masked:
            return state
        flags = self._valid if width == SCALAR else self._valid.near(flag, width.total)
        return self.keep(flags.load(flag if width == SCALAR else 0, width) != 0, state)

    def gather(self, image: Operand, position: Sequence[Operand], channel: Operand) -> State:
        """The elements at a position that differs from lane to lane, in int64."""
        source, flag = self._offsets(image, position, channel)
        state = self._enter(self._source.gather(source), None)
        return self.keep(self._valid.gather(flag) != 0, state) if self.work.masked else state

    def _find(self, axis: int, position: Operand) -> _Place:
        edge, size, position = self.work.edges[axis], self.work.sizes[axis], typed(position)
        is_inside = position.within(self.work.job.geometry[axis].size)
        if edge is None:
            return _Place([where(is_inside, position, 0)], is_inside, is_inside)
        position -= edge.before
        real, is_stored = Variable(position), Variable(typed(1, DType.bool))
        with when(~position.within(size)):
            real.value, is_stored.value = 0, 0
            for number, mode in enumerate(PADDING_MODES):
                with when(mode != "constant" and is_inside & (edge.mode == number)):
                    real.value, is_stored.value = repeated(position, size, mode, where), 1
        return _Place([real.value], is_stored.value, is_inside)

    def _unstored(self, place: _Place, width: Width, saw_nan: Flag | None) -> State:
        fill = convert(self.work.fill, self.work.dtype).broadcast(width)
        return self.keep(place.is_inside, self._enter(fill, saw_nan))

    def stage(
        self,
        image: Operand,
        level: Operand,
        row: Operand,
        columns: Span,
        channels: Span | None,
        vector: Width,
        store: Callable[[Operand, State], None],
        saw_nan: Flag | None = None,
        ahead: Operand = None,
    ) -> None:
        """Hands `store` a row of the job's input, with the number of each state's first element.

        The row may lie in the padding, wholly or in part. `channels` is None for all of them. A state may
        have spare lanes, which the next one overwrites. The row that lies `ahead` rows on is prefetched.
        """
        work, line = self.work, self._find(0, level).then(self._find(1, row))
        channel, depth, _ = channels or Span(0, work.job.channels)
        pixel = SCALAR if isinstance(depth, int) and depth == 1 else vector
        start = columns.first - (work.edges[2].before if work.edges[2] else 0)
        low, high = (
            smaller(ceil_divide(larger(typed(edge - start), 0), columns.step), columns.length)
            for edge in (0, work.sizes[2])
        )

        def margin(first: Operand, end: Operand) -> None:
            for number in loop(first, end):
                place = line.then(self._find(2, columns.first + number * columns.step))
                for step in loop(0, depth, pixel.total):
                    state = self._unstored(place, pixel, saw_nan)
                    if work.edges[2] is not None:
                        stored = self.read(image, place.real, channel + step, pixel, saw_nan)
                        state = tuple(
                            where(place.is_stored, *pair) for pair in zip(stored, state, strict=True)
                        )
                    store(number * depth + step, state)

        margin(0, low)
        is_run = (
            channels is None and not work.has_gaps and isinstance(columns.step, int) and columns.step == 1
        )
        for is_stored in both(line.is_stored):
            whole = is_run or not is_stored
            length, width = ((high - low) * depth, vector) if whole else (depth, pixel)
            for number in [low] if whole else loop(low, high):
                position = [*line.real, start + number * columns.step]
                for step in loop(0, length, width.total):
                    if not is_stored:
                        store(number * depth + step, self._unstored(line, width, saw_nan))
                        continue
                    if ahead is not None:
                        later = [position[0], position[1] + ahead, position[2]]
                        self._source.prefetch(self._offsets(image, later, channel + step)[0], width.total)
                    store(number * depth + step, self.read(image, position, channel + step, width, saw_nan))
        margin(high, columns.length)
