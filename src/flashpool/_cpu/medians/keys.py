"""What the median's kernels share: the input as integer keys, and the results as made from a key.

Keys are in the order of the values, so one method serves every dtype, in lanes no wider than the elements.
Both zeros have one key. NaN has the lowest, so a window that holds one answers with its rank 0. An element
that is absent, because it is padding or is masked, has the highest, and leaves the ranks of the others alone.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.windows.border import Border, repeated
from flashpool._core.windows.winners import WinnerFormat
from flashpool._cpu.reducers import State
from flashpool._cpu.shared.axes import Span
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.validity import Validity
from flashpool._cpu.shared.walks import positions
from flashpool._jit.control import loop, unravel
from flashpool._jit.floats import convert
from flashpool._jit.memory import Buffer, Flag, first_lanes
from flashpool._jit.values import Operand, Value, Width, lane_numbers, side_by_side, typed, where


class Median(NamedTuple):
    """A job whose reducer only names the input's dtype, and as its lane that of a key."""

    job: Job
    masked: bool  # a second tensor says which elements count
    skip_nan: bool
    empty: Operand
    entry: DType | None  # of the winners, if they are recorded
    border: Border | None = None  # what the job's input has around the tensor that the kernel is given

    @property
    def sizes(self) -> list[Operand]:
        """Of the tensor that the kernel is given."""
        margins = self.border.margins if self.border else [()] * 3
        return [axis.size - sum(pair) for axis, pair in zip(self.job.geometry, margins, strict=True)]

    @property
    def dtype(self) -> DType:
        return self.job.reducer.dtype

    @property
    def key(self) -> DType:
        return self.job.reducer.lane

    @property
    def members(self) -> int:
        """The length of an element's state. Any key may be an integer's, so a 1 or 0 says if it is there."""
        return 1 if self.dtype.is_floating_point else 2

    @property
    def tensors(self) -> int:
        return 2 + self.masked + (self.entry is not None)

    @property
    def spreads_nan(self) -> bool:
        return self.dtype.is_floating_point and not self.skip_nan

    @property
    def taps(self) -> int:
        """On the host, a bound on the real elements of a window."""
        return math.prod(int(windows.axis.longest) for windows in self.job.axes)

    @property
    def lanes_along(self) -> int:
        """On the host, the last axis along which a window has several elements."""
        return max((number for number in range(3) if self.job.axes[number].axis.longest > 1), default=2)


_INFINITY = {DType.float16: 0x7C00, DType.bfloat16: 0x7F80}
"""The bits of infinity in the floats that a processor cannot compare."""


class Keys:
    """A kernel's tensors."""

    def __init__(self, median: Median, pointers: Sequence[str]) -> None:
        self.median, self.job = median, median.job
        job, self._results = median.job, pointers[1 + median.masked :]
        self.source = Buffer(pointers[0], median.dtype, job.images * job.channels * math.prod(median.sizes))
        self._valid: Buffer | Validity = Buffer(pointers[1], DType.uint8, self.source.length)
        if job.broadcasting is not None:
            self._valid = Validity(pointers[1], job.broadcasting)
        self.lowest, self.absent = median.key.min, median.key.max
        self.nan = -self.absent

    def _reflected(self, bits: Value) -> Value:
        """From an element's bits to its key, or back."""
        if self.median.dtype.is_floating_point:
            return where(bits < 0, self.lowest - bits, bits)
        return bits if self.median.dtype.is_signed else bits ^ self.lowest

    def _enter(self, elements: Value, saw_nan: Flag | None = None) -> State:
        bits = elements.view(self.median.key)
        key = self._reflected(bits)
        if not self.median.dtype.is_floating_point:
            return key, typed(1, key.dtype, key.width)
        infinity = _INFINITY.get(self.median.dtype)
        is_nan = elements != elements if infinity is None else (bits & self.absent) > infinity
        if saw_nan is not None:
            saw_nan.note(is_nan)
        return (where(is_nan, self.absent if self.median.skip_nan else self.nan, key),)

    def read(self, offset: Operand, width: Width, inside: bool = False, saw_nan: Flag | None = None) -> State:
        """Elements that follow each other. Unless they lie `inside` the tensor, lanes may pass its ends."""
        memory = self.source.at(offset) if inside else self.source.near(offset, width.total)
        state = self._enter(memory.load(0, width), saw_nan)
        if not self.median.masked:
            return state
        return self.keep(self._valid.near(offset, width.total).load(0, width) != 0, state)

    def gather(self, base: Operand, offsets: Value) -> State:
        state = self._enter(self.source.at(base).gather(offsets))
        if not self.median.masked:
            return state
        return self.keep(self._valid.gather(offsets.to(DType.int64) + base) != 0, state)

    def _repeated(self, axis: int, position: Value) -> Value:
        """Where the tensor has what lies at a position of the job's input. Any position gives a real one."""
        border, size = self.median.border, self.median.sizes[axis]
        if border is None:
            return position
        return repeated(position - border.margins[axis][0], size, border.modes[axis], where).clamp(
            0, size - 1
        )

    def row(self, image: Value, level: Value, row: Value) -> Value:
        """The offset of a row's first real element."""
        depth, height, width = self.median.sizes
        line = (image * depth + self._repeated(0, level)) * height + self._repeated(1, row)
        return line * (width * self.job.channels)

    def read_border(self, row: Value, first: Value, width: Width, saw_nan: Flag) -> State:
        """Elements from `first` on of a row with its border, each from where the tensor has it."""
        channels, registers = self.job.channels, []
        for numbers in (lane_numbers(width) + first).registers:
            column, channel = unravel(numbers, channels)
            registers.append(self.source.at(row).gather(self._repeated(2, column) * channels + channel))
        return self._enter(side_by_side(registers), saw_nan)

    def keep(self, condition: Operand, state: State) -> State:
        """Makes the other lanes absent."""
        return tuple(where(condition, *pair) for pair in zip(state, (self.absent, 0), strict=False))

    def present(self, state: State) -> Value:
        return state[0] != self.absent if len(state) == 1 else state[1] != 0

    def matches(self, state: State, key: Value) -> Value:
        return state[0] == key if len(state) == 1 else (state[0] == key) & self.present(state)

    def box(
        self, image: Value, channel: Operand, spans: Sequence[Span], along: int, lanes: int
    ) -> Iterator[tuple[Value, State]]:
        """Loops over a box of one plane, which is one element long on the axes after `along`.

        It yields how many elements precede a vector in row-major order, and the vector's state.
        """
        job, width, (_, length, step) = self.job, Width(lanes), spans[along]
        pitch = job.source_offset(0, *(step if axis == along else 0 for axis in range(3)))
        lines = [span._replace(length=1) if axis == along else span for axis, span in enumerate(spans)]
        for taps in positions([Span(0, span.length) for span in lines]):
            corner = [span.first + tap * span.step for span, tap in zip(spans, taps, strict=True)]
            start = job.source_offset(image, *corner) + channel
            before = ((taps[0] * spans[1].length + taps[1]) * spans[2].length) + taps[2]
            for first in loop(0, length, lanes):
                if isinstance(pitch, int) and pitch == 1:
                    state = self.read(start + first, width)
                else:
                    numbers = (lane_numbers(width, job.position) + first).clamp(max=length - 1)
                    state = self.gather(start, numbers * pitch)
                yield typed(before + first), self.keep(first_lanes(width, length - first), state)

    def entry(self, outputs: Sequence[Operand], place: Sequence[Operand]) -> Any:
        """The winner's entry for the element at `place`, in the window that has these numbers."""
        assert self.median.entry is not None
        form = WinnerFormat.stored_as(self.job.geometry, self.median.entry)
        along = zip(form.axes, outputs, place, strict=True)
        taps = [(position - axis.start(output)) // axis.dilation for axis, output, position in along]
        return form.entry(taps if form.by_tap else place)

    def results(self, key: Value, entry: Operand, is_empty: Operand = False) -> list[Value]:
        """What the values hold, and the winners if there are any."""
        median = self.median
        value = self._reflected(key.to(median.key)).view(median.dtype)
        if is_empty is not False:
            value = where(is_empty, convert(median.empty, median.dtype), value)
        if median.entry is None:
            return [value]
        # -1 is `WinnerFormat.nothing`, in an entry of any width.
        return [value, where(is_empty, -1, typed(entry, median.entry, key.width))]

    def write(self, offset: Operand, results: Sequence[Value], part: Any = None) -> None:
        for pointer, result in zip(self._results, results, strict=True):
            Buffer(pointer, result.dtype).store(offset, result, part)
