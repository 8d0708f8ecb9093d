"""Lanes along the outputs in memory order, each with its own window: for kernels that work on indices."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import Kind
from flashpool._core.windows.winners import WinnerFormat
from flashpool._cpu.shared.job import Job
from flashpool._jit.control import loop, unravel
from flashpool._jit.launch import unfixed
from flashpool._jit.memory import Buffer, Part, first_lanes
from flashpool._jit.values import Value, Width, lane_numbers, typed

OUTPUTS_PER_TASK = 2048
MOST_GATHERED_LANES = 16
"""Each lane is a load of its own, so more would only lengthen the compile."""


class Outputs(NamedTuple):
    """One vector of outputs. Lanes past the end repeat the last one, so all that they look up is there."""

    job: Job
    offset: Value
    remaining: Value
    base: Value  # the image that lanes count theirs from, which keeps them within 32 bits
    image: Value
    position: list[Any]
    channel: Any

    @property
    def real(self) -> Value:
        return first_lanes(self.image.width, self.remaining)

    def load(self, pointer: str, dtype: DType) -> Value:
        length = self.job.images * self.job.channels * self.job.target_plane
        tensor = Buffer(pointer, dtype, length)
        tensor.prefetch(self.offset + OUTPUTS_PER_TASK // 2, self.image.lanes)
        return tensor.near(self.offset, self.image.lanes).load(0, self.image.width)

    def store(self, pointer: str, value: Value) -> None:
        Buffer(pointer, value.dtype).store(self.offset, value, Part(value.width, self.remaining))

    def input_offset(self, index: Value, planar: bool = False) -> Value:
        """Where the element with this index in its plane lies, counted from the start of image `base`."""
        if planar:
            return (self.image * self.job.channels + self.channel) * self.job.source_plane + index
        return (self.image * self.job.source_plane + index) * self.job.channels + self.channel

    def source_offsets(self, position: list[Any]) -> tuple[Any, Any]:
        """Where the sources at this position lie: an offset for all lanes, and each lane's from there."""
        job, view = self.job, self.job.view
        if view is None:
            return self.base * job.source_plane * job.channels, self.input_offset(self.plane_index(position))
        group, image = unravel(self.image + self.base, view.group)
        terms = zip((group, image, *position, self.channel), (*view[1:6], 1), strict=True)
        return 0, sum(typed(number) * stride for number, stride in terms)

    def starts(self, table: str | None = None) -> list[Any]:
        """Where tap 0 lies on each axis. Fractional windows have that in `table`, which is not trusted."""
        job, axes = self.job, [windows.axis for windows in self.job.axes]
        if table is None:
            return [axis.start(at) for axis, at in zip(axes, self.position, strict=True)]
        count = sum(axis.outputs for axis in axes)
        rows = Buffer(table, DType.int64).at(self.base * job.channels * count)
        entry, starts = (self.image.to(DType.int64) * job.channels + self.channel) * count, []
        for axis, at in zip(axes, self.position, strict=True):
            start = rows.gather(entry + at).to(job.position) if axis.kind is Kind.FRACTIONAL else 0
            starts.append(typed(start, job.position).clamp(0, axis.size - axis.kernel))
            entry += axis.outputs
        return starts

    def taps(self, winners: Value) -> list[Any]:
        """The tap on each axis that a one-byte winner names."""
        axes, entry = self.job.geometry, winners.to(self.job.position)
        if isinstance(axes[0].kernel, int):  # There is no depth, which saves a division.
            return [0, *WinnerFormat(axes[1:], by_tap=True).digits(entry)]
        return WinnerFormat(axes, by_tap=True).digits(entry)

    def plane_index(self, coordinates: list[Any]) -> Value:
        level, row, column = coordinates
        return (level * self.job.axes[1].sources + row) * self.job.axes[2].sources + column

    def decode(self, winners: Value, table: str | None = None) -> Value:
        """The index in its plane of the element that a winner's entry names."""
        if winners.dtype is not DType.uint8:
            return winners.to(self.job.position)
        steps = zip(self.starts(table), self.taps(winners), self.job.axes, strict=True)
        return self.plane_index([start + tap * windows.axis.dilation for start, tap, windows in steps])


def vectors(job: Job, first: Value, end: Value, lanes: int, planar: bool = False) -> Iterator[Outputs]:
    """Loops over a short range of the outputs, which are in the default layout if `planar`."""
    counts = [windows.targets for windows in job.axes]
    base = first // (job.channels * job.target_plane)
    origin = base * job.channels * job.target_plane
    for offset in loop(first, end, lanes):
        number = (lane_numbers(Width(lanes), job.position) + (offset - origin)).clamp(max=end - 1 - origin)
        if planar:
            image, channel, *position = unravel(number, job.channels, *counts)
        else:
            image, *position, channel = unravel(number, *counts, job.channels)
        yield Outputs(job, offset, end - offset, base, image, position, channel)


def task_size(job: Job) -> int:
    """So many outputs span few enough images that offsets into the input fit their lanes."""
    images = (
        max(2**29 // (job.source_plane * job.channels) - 1, 1)
        if job.position is DType.int32
        else OUTPUTS_PER_TASK
    )
    return unfixed(min(OUTPUTS_PER_TASK, images * job.target_plane * job.channels))
