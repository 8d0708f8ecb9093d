"""From the keys that a kernel found to what the results hold."""

from collections.abc import Sequence
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.reductions.quantiles import interpolate
from flashpool._core.windows.winners import WinnerFormat
from flashpool._cpu.ranks.job import RankJob
from flashpool._cpu.ranks.keys import element_of
from flashpool._jit.control import unravel
from flashpool._jit.floats import convert
from flashpool._jit.memory import Buffer, Part
from flashpool._jit.values import Operand, Value, typed, where


class Found(NamedTuple):
    """What a kernel knows of some windows."""

    lower: Operand  # the key of the mode, or of the quantile's lower neighbour
    higher: Operand = None  # None if it is the same
    count: Operand = None  # None if the windows are whole
    tap: Operand = None  # the first one that holds `lower`, if winners are recorded


class Streak(NamedTuple):
    """The search for the mode among keys in ascending order."""

    key: Value
    length: Value
    mode: Value
    frequency: Value

    @staticmethod
    def start(key: Value, zero: Value) -> "Streak":
        return Streak(key, zero, key, zero)

    def after(self, key: Value, is_present: Operand = True) -> "Streak":
        length = where(key == self.key, self.length + 1, 1)
        is_longest = length > self.frequency
        is_longest = is_longest if is_present is True else is_longest & is_present
        return Streak(
            key, length, where(is_longest, key, self.mode), where(is_longest, length, self.frequency)
        )


class Results:
    def __init__(self, work: RankJob, pointers: Sequence[str]) -> None:
        self._work, self._pointers = work, pointers[1 + work.masked : work.tensors]

    def entry_at(self, outputs: Sequence[Operand], taps: Sequence[Operand]) -> Operand:
        """The winner's entry for the tap with these digits, in the window that has these numbers."""
        assert self._work.entry is not None
        form = WinnerFormat.stored_as(self._work.job.geometry, self._work.entry)
        along = zip(form.axes, outputs, taps, strict=True)
        return form.entry(
            taps if form.by_tap else [axis.start(at) + tap * axis.dilation for axis, at, tap in along]
        )

    def entry(self, outputs: Sequence[Operand], tap: Operand) -> Operand:
        if tap is None or self._work.entry is DType.uint8:
            return tap
        job = self._work.job
        taps = unravel(tap.to(DType.int32), *(axis.kernel for axis in job.geometry[1:]))
        return self.entry_at(
            *([typed(number, job.position, tap.width) for number in numbers] for numbers in (outputs, taps))
        )

    def of(self, found: Found, entry: Operand = None) -> list[Value]:
        """The values, and the winners if there are any."""
        work, count = self._work, typed(self._work.taps) if found.count is None else found.count
        value = element_of(found.lower, work.dtype)
        if work.interpolates:
            value = convert(value, DType.float64)
            if found.higher is not None:
                higher = convert(element_of(found.higher, work.dtype), DType.float64)
                value = interpolate(value, higher, work.position(count).share, where)
            value = convert(value, work.result)
        is_empty = work.may_lack and count < work.min_count
        values = [where(is_empty, convert(work.empty, work.result), value)]
        if work.entry is not None:
            # -1 is `WinnerFormat.nothing`, in an entry of any width.
            values.append(where(is_empty, -1, typed(entry, work.entry, value.width)))
        return values

    def prefetch(self, offset: Operand, count: int) -> None:
        Buffer(self._pointers[0], self._work.result).prefetch(offset, count)

    def write(self, offset: Operand, values: Sequence[Value], part: Part | None = None) -> None:
        for pointer, value in zip(self._pointers, values, strict=True):
            Buffer(pointer, value.dtype).store(offset, value, part)
