"""One store for each output, into a zeroed tile that one thread owns: unpooling, and max pooling's gradient
where many windows cover an element or few elements win.

Vector code works out where a chunk of outputs goes, and a short scalar loop takes them there.
"""

import math
from typing import NamedTuple

import torch

from flashpool._cpu.jit.control import loop, unravel, when
from flashpool._cpu.jit.floats import convert
from flashpool._cpu.jit.launch import Fixed, Launch, Worker
from flashpool._cpu.jit.memory import Buffer, Flag, Part
from flashpool._cpu.jit.target import Target
from flashpool._cpu.jit.values import Operand, Value, Width, constant, where
from flashpool._cpu.job import Job
from flashpool._cpu.kernels.indices import in_plane
from flashpool._cpu.kernels.outputs import Outputs, vectors
from flashpool._cpu.kernels.walks import Blocks
from flashpool._geometry import ceil_divide, smaller

TILE_ELEMENTS = 4096
LARGEST_STAGED_TILE = 2**20
CHUNK = 512
STREAMS = 8
"""Neighbours among overlapping windows often share a winner, and each addition to it waits for the one
before. Taking turns among parts of the chunk hides that wait."""


class Tiling(NamedTuple):
    """A tile is some whole images, or one part of the memory of an image."""

    job: Job
    images: Blocks
    parts: Blocks
    lanes: int
    entry: torch.dtype  # of the mask, or of the indices
    unpools: bool
    local: bool  # geometry says which outputs can reach a part, along `axis`
    axis: int
    streams: int


def launch(job: Job, target: Target, entry: torch.dtype, unpools: bool) -> Launch:
    size, staged = job.source_plane * job.channels, job.reducer.lane is not job.reducer.dtype
    local = not (unpools or job.is_fractional or job.small)
    axis = next((number for number, windows in enumerate(job.axes) if not windows.is_unit), 2) if local else 0
    if local:
        # A part looks again at the windows that reach into it from outside, so it is several windows long.
        outer = job.axes[axis].axis
        shared = outer.extent - outer.stride if job.axes[axis].slides else outer.kernel
        part = (
            max(TILE_ELEMENTS, size // outer.size * max(8 * shared, outer.stride))
            // (size // outer.size)
            * (size // outer.size)
        )
        part = max(min(part, size // ceil_divide(4, job.images)), TILE_ELEMENTS)
    else:
        # Every part looks at all the outputs of its image, so only a lack of images is a reason for parts.
        part = max(ceil_divide(size, ceil_divide(2, job.images)), TILE_ELEMENTS)
    parts = Blocks.of(size, min(part, LARGEST_STAGED_TILE) if staged else part)
    images = Blocks.of(job.images, TILE_ELEMENTS // max(size, job.target_plane * job.channels))
    crowded = local and job.channels == 1 and math.prod(windows.overlap for windows in job.axes) > 4
    tiling = Tiling(
        job,
        images,
        parts,
        Fixed(target.lanes(job.position)),
        entry,
        unpools,
        local,
        Fixed(axis),
        Fixed(STREAMS if crowded else 1),
    )
    scratch = (
        (images.size * parts.size * job.reducer.lane.itemsize + target.vector_bytes * 2,) if staged else ()
    )
    return Launch(kernel, tiling, 3 + job.is_fractional, images.number * parts.number, job.work, scratch)


def _reaching(tiling: Tiling, low: Value, high: Value) -> tuple[Operand, Operand]:
    """The range of an image's outputs that can reach the part from `low` up to `high`."""
    job = tiling.job
    if not tiling.local:
        return 0, job.target_plane * job.channels
    axis, inner = job.axes[tiling.axis].axis, job.axes[tiling.axis + 1 :]
    inputs = math.prod(windows.sources for windows in inner) * job.channels
    outputs = math.prod(windows.targets for windows in inner) * job.channels
    return axis.covering(low // inputs)[0] * outputs, axis.covering((high - 1) // inputs)[1] * outputs


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    job, images, parts, lanes, entry, unpools, _, _, streams = tiling
    (sources, entries, *starts, result), dtype, lane = worker.tensors, job.reducer.dtype, job.reducer.lane
    offsets, values = Buffer.on_stack(job.position, CHUNK), Buffer.on_stack(lane, CHUNK)
    objection, image_outputs = Flag(lanes, job.position), job.target_plane * job.channels

    def destination(outputs: Outputs) -> tuple[Value, Value]:
        """Whether each output goes anywhere, and where, from the start of image `outputs.base`."""
        if not unpools:
            return outputs.real, outputs.input_offset(outputs.decode(outputs.load(entries, entry), *starts))
        inside, index = in_plane(job, outputs.load(entries, entry))
        objection.note(~inside & outputs.real)
        planar = (outputs.image * job.channels + outputs.channel) * job.source_plane + index
        return inside & outputs.real, planar if job.planar else outputs.input_offset(index)

    def scatter_chunk(first: Value, end: Value, tile: Buffer, tile_start: Value, length: Value) -> None:
        share = end - first if streams == 1 else CHUNK // streams
        for outputs in vectors(job, first, end, lanes):
            goes, offset = destination(outputs)
            offsets.store(
                outputs.offset - first, where(goes, offset + (outputs.base * parts.total - tile_start), -1)
            )
            values.store(outputs.offset - first, convert(outputs.load(sources, dtype), lane))
        if streams > 1:
            offsets.at(end - first).fill(CHUNK - (end - first), constant(-1, job.position))
        for turn in loop(0, share):
            for number in (turn + stream * share for stream in range(streams)):
                offset = offsets.load(number).to(torch.int64)
                with when(offset.within(length)):
                    tile.store(
                        offset, values.load(number) if unpools else tile.load(offset) + values.load(number)
                    )

    for task in loop(worker.first, worker.end):
        group, part = unravel(task, parts.number)
        (first_image, end_image), (low, high) = images.bounds(group), parts.bounds(part)
        start = first_image * parts.total + low
        length = (end_image - 1) * parts.total + high - start
        finished = Buffer(result, dtype).at(start)
        tile = Buffer(worker.scratch[0], lane) if worker.scratch else finished
        tile.fill(length, constant(0, lane))
        first, end = _reaching(tiling, low, high)
        end += (end_image - 1) * image_outputs
        for chunk in loop(first_image * image_outputs + first, end, CHUNK):
            scatter_chunk(chunk, smaller(chunk + CHUNK, end), tile, start, length)
        if worker.scratch:
            for offset in loop(0, length, lanes):
                finished.store(
                    offset,
                    convert(tile.load(offset, Width(lanes)), dtype),
                    Part(Width(lanes), length - offset),
                )
    return objection.raised if unpools else None
