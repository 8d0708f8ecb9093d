"""Reads a map at the winners of another, which a maximum's tangent and second derivative need."""

from flashpool._core.dtypes import DType
from flashpool._cpu.regions.job import RegionJob
from flashpool._cpu.regions.sort_boxes import BoxTable
from flashpool._jit.control import loop, unravel
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import CACHE_LINE, Buffer
from flashpool._jit.values import Operand, where


def launch(job: RegionJob, strides: tuple[int, ...]) -> Launch:
    """Its tensors are the map, which is dense, the box table, the winners and the result."""
    tasks = job.boxes * job.channels
    return Launch(kernel, (job, (*strides[:2], strides[-1])), 4, tasks, tasks * job.grid * CACHE_LINE)


def kernel(arguments: tuple[RegionJob, tuple[Operand, ...]], worker: Worker) -> None:
    job, (image_stride, channel_stride, pixel_stride) = arguments
    source, box_table = Buffer(worker.tensors[0], job.dtype), BoxTable(job, worker.tensors[1])
    winners, result = Buffer(worker.tensors[2], DType.int32), Buffer(worker.tensors[3], job.dtype)
    for task in loop(worker.first, worker.end):
        place, channel = unravel(task, job.channels)
        box = box_table.box(place)
        plane = source.at(box.image * image_stride + channel * channel_stride)
        first = (box.row * job.channels + channel) * job.grid
        for at in loop(first, first + job.grid):
            winner = winners.load(at).to(DType.int64)
            exists = winner.within(job.plane)
            result.store(at, where(exists, plane.load(where(exists, winner, 0) * pixel_stride), 0))
