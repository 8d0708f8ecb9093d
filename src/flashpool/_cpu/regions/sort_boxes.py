"""The first step of every operation: checks the boxes, measures them and sorts them by where they lie.

It leaves a box table, and later steps never look at the caller's boxes again. In the box table's order, boxes
that follow each other read the same rows of the map, and a pixel's gradient is added up in that order too.
The boxes' results and gradients then lie scattered, so the kernels prefetch them.
"""

from collections.abc import Iterator

from flashpool._core.dtypes import DType
from flashpool._core.geometry import larger
from flashpool._cpu.regions.bins import bins_for
from flashpool._cpu.regions.job import Box, Footprint, RegionJob, Side
from flashpool._jit.control import Variable, as_long_as, loop
from flashpool._jit.launch import Launch, Worker, unfixed
from flashpool._jit.memory import Buffer
from flashpool._jit.values import Operand, Value, constant, typed, where

WORDS_PER_AXIS = 5
ROWS_AHEAD = 8


def _words_per_box(job: RegionJob) -> int:
    return 2 + WORDS_PER_AXIS * len(job.sizes)


def box_table_bytes(job: RegionJob) -> int:
    return unfixed(8 * (job.boxes * (1 + _words_per_box(job)) + job.images * job.heights * job.bands + 1))


class BoxTable:
    """A record for each box in their sorted order, each row's band, and where each band starts."""

    def __init__(self, job: RegionJob, pointer: str) -> None:
        self._job, self._records = job, Buffer(pointer, DType.int64)
        self.bands = self._records.at(job.boxes * _words_per_box(job))
        self.starts = self.bands.at(job.boxes)

    def write(self, place: Value, box: Box) -> None:
        words = [box.row, box.image]
        for side, low, high in zip(box.sides, *box.footprint, strict=True):
            reals = (real.to(DType.float64).view(DType.int64) for real in (side.start, side.bin_length))
            words += [*reals, side.samples, low, high]
        for number, word in enumerate(words):
            self._records.store(place * len(words) + number, word)

    def prefetch(self, place: Value) -> None:
        self._records.prefetch(place * _words_per_box(self._job), _words_per_box(self._job), level=1)

    def box(self, place: Value) -> Box:
        job = self._job
        record = self._records.at(place * _words_per_box(job))
        row, image, *words = (record.load(number) for number in range(_words_per_box(job)))
        starts, lengths, samples, low, high = (words[at::WORDS_PER_AXIS] for at in range(WORDS_PER_AXIS))
        starts, lengths = ([word.view(DType.float64).to(job.lane) for word in it] for it in (starts, lengths))
        return Box(row, image, tuple(map(Side, starts, lengths, samples)), Footprint(tuple(low), tuple(high)))

    def band(self, image: Operand, height: Operand, row: Value) -> Value:
        """That of the boxes of a class of height that start in a row."""
        job = self._job
        return (image * job.heights + height) * job.bands + row * job.bands // job.sizes[0]

    def places_near(self, image: Value, first_row: Value, last_row: Value) -> Iterator[Value]:
        """Loops in order over the boxes that may reach some rows. They must be sorted by height.

        A low box must start near the rows. So a few tall ones do not make each search visit every box.
        """
        for height in loop(0, self._job.heights):
            highest = larger(first_row - (typed(1) << height) + 1, 0)
            first, last = (self.band(image, height, row) for row in (highest, last_row))
            yield from loop(self.starts.load(first), self.starts.load(last + 1))


def _class_of_height(job: RegionJob, rows: Value) -> Value:
    height = Variable(0)
    for _ in as_long_as(lambda: (height.value < job.heights - 1) & (typed(1) << height.value < rows)):
        height.value += 1
    return typed(height.value)


def launch(job: RegionJob) -> Launch:
    """Its tensors are the boxes and the box table."""
    return Launch(kernel, job, 2, 1, 0)


def _measured(job: RegionJob, boxes: Buffer, row: Value) -> tuple[Box, Value]:
    """A box, and whether its image is in the batch. If not, it is an empty box of the first image."""
    rank, bins = len(job.sizes), bins_for(job)
    given = boxes.at(row * (1 + 2 * rank))
    number = given.load(0).to(DType.float64)
    exists = (number >= 0.0) & (number < job.images.to(DType.float64))
    # A row has its last axis first.
    sides = [bins.side(axis, given.load(rank - axis), given.load(2 * rank - axis)) for axis in range(rank)]
    footprint = Footprint(*zip(*map(bins.reach, range(rank), sides), strict=True))
    covers = exists & (footprint.area > 0)
    box = Box(
        row,
        where(exists, number, 0.0).to(DType.int64),
        tuple(side._replace(samples=where(covers, side.samples, 0)) for side in sides),
        footprint.unless(~covers, Footprint(*[(typed(0),) * rank] * 2)),
    )
    return box, exists


def kernel(job: RegionJob, worker: Worker) -> Value:
    """A counting sort. It reports a box whose image is not in the batch."""
    boxes, box_table = Buffer(worker.tensors[0], job.lane), BoxTable(job, worker.tensors[1])
    bands, objects = job.images * job.heights * job.bands, Variable(constant(0, DType.bool))
    box_table.starts.fill(bands + 1, typed(0))
    for row in loop(0, job.boxes):
        box, exists = _measured(job, boxes, row)
        objects.value |= ~exists
        band = box_table.band(
            box.image, _class_of_height(job, box.footprint.lengths[0]), box.footprint.low[0]
        )
        box_table.bands.store(row, band)
        box_table.starts.store(band, box_table.starts.load(band) + 1)
    # Each band's count becomes its end, which steps back to its start as the band is filled.
    for band in loop(0, bands):
        box_table.starts.store(band + 1, box_table.starts.load(band + 1) + box_table.starts.load(band))
    # To measure a box again costs less than a record that is out of order, which misses the cache.
    for row in loop(job.boxes - 1, -1, -1):
        box_table.prefetch(box_table.starts.load(box_table.bands.load(larger(row - ROWS_AHEAD, 0))) - 1)
        band = box_table.bands.load(row)
        place = box_table.starts.load(band) - 1
        box_table.starts.store(band, place)
        box_table.write(place, _measured(job, boxes, row)[0])
    return typed(objects.value, DType.bool)
