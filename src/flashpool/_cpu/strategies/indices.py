"""Between winners and indices, and taking elements by index. Lanes run along the outputs, each on its own.

For 2x2 windows at a stride of 2 on a plane that is 6 wide:

    a window's corner   0  2  4
    its entry           3  0  2     `locate` goes down from here, and `encode` comes back up
    the index           7  2  10    `take` loads the element that it names
"""

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.windows.winners import WinnerFormat, plane_indices
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.outputs import Outputs, task_size, vectors
from flashpool._cpu.shared.walks import Blocks
from flashpool._jit.control import loop
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Generator, Launch, Worker
from flashpool._jit.memory import Buffer, Flag
from flashpool._jit.values import Value, where

TAKE_AHEAD = 1024
"""Indices that pooling made move steadily through the plane, so what lies this far on is prefetched."""


class Tiling(NamedTuple):
    job: Job
    outputs: Blocks
    lanes: int
    winners: DType
    indices: DType

    def vectors(self, worker: Worker, planar: bool = False) -> Iterator[Outputs]:
        for task in loop(worker.first, worker.end):
            yield from vectors(self.job, *self.outputs.bounds(task), self.lanes, planar)


def launch(
    kernel: Generator, job: Job, isa: InstructionSet, tensors: int, winners: DType, index: DType
) -> Launch:
    outputs = Blocks.of(job.images * job.channels * job.target_plane, task_size(job))
    tiling = Tiling(job, outputs, Fixed(isa.lanes(job.position)), winners, index)
    return Launch(kernel, tiling, tensors, outputs.number, 16 * outputs.total)


def locate(tiling: Tiling, worker: Worker) -> None:
    job, (records, *starts, indices) = tiling.job, worker.tensors
    for outputs in tiling.vectors(worker, job.planar):
        if job.planar:
            level, row, column = outputs.position
            pixel = (level * job.axes[1].targets + row) * job.axes[2].targets + column
            images = Buffer(records, tiling.winners).at(outputs.base * job.target_plane * job.channels)
            winners = images.gather(
                (outputs.image * job.target_plane + pixel) * job.channels + outputs.channel
            )
        else:
            winners = outputs.load(records, tiling.winners)
        outputs.store(indices, outputs.decode(winners, *starts).to(tiling.indices))


def _are_real(outputs: Outputs, taps: list[Any]) -> Value:
    ranges = (
        windows.axis.real_taps(at) for windows, at in zip(outputs.job.axes, outputs.position, strict=True)
    )
    tests = ((tap >= first) & (tap < end) for tap, (first, end) in zip(taps, ranges, strict=True))
    return functools.reduce(operator.and_, tests)


def in_plane(job: Job, index: Value) -> tuple[Value, Value]:
    """Whether each index lies in the plane, and the index in lanes for positions, or else 0."""
    inside = index.to(DType.int64 if job.position is DType.int64 else index.dtype).within(job.source_plane)
    return inside, where(inside, index.to(job.position), 0)


def _find(outputs: Outputs, index: Value) -> tuple[Value, list[Any]]:
    """Whether each index is an element of its window, and which tap of it."""
    axes = outputs.job.geometry
    found, index = in_plane(outputs.job, index)
    taps = []
    for axis, coordinate, start in zip(
        axes, plane_indices(axes).digits(index), outputs.starts(), strict=True
    ):
        distance = index * 0 + coordinate - start
        taps.append(distance.clamp(min=0) // axis.dilation)
        found &= taps[-1] * axis.dilation == distance
    return found & _are_real(outputs, taps), taps


def check_winners(tiling: Tiling, worker: Worker) -> Value:
    index_error = Flag(tiling.lanes, tiling.job.position)
    for outputs in tiling.vectors(worker):
        winners = outputs.load(worker.tensors[0], tiling.winners)
        valid = (
            _are_real(outputs, outputs.taps(winners))
            if tiling.winners is DType.uint8
            else _find(outputs, winners)[0]
        )
        index_error.note(~valid & outputs.real)
    return index_error.raised


def encode(tiling: Tiling, worker: Worker) -> Value:
    (indices, records), form = worker.tensors, WinnerFormat.stored_as(tiling.job.geometry, tiling.winners)
    index_error = Flag(tiling.lanes, tiling.job.position)
    for outputs in tiling.vectors(worker):
        entry = outputs.load(indices, tiling.indices)
        valid, taps = _find(outputs, entry)
        index_error.note(~valid & outputs.real)
        outputs.store(records, (form.entry(taps) if form.by_tap else entry).to(tiling.winners))
    return index_error.raised


def take(tiling: Tiling, worker: Worker) -> None:
    job, (source, indices, values) = tiling.job, worker.tensors
    for outputs in tiling.vectors(worker):
        inside, index = in_plane(job, outputs.load(indices, tiling.indices))
        images = Buffer(source, job.reducer.dtype).at(outputs.base * job.source_plane * job.channels)
        outputs.store(
            values, where(inside, images.gather(outputs.input_offset(index, job.planar), TAKE_AHEAD), 0)
        )
