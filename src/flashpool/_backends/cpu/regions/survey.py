"""The first step of every operation: checks the boxes, measures them and sorts them by where they lie.

It leaves a ledger, and later steps never look at the caller's boxes again. In the ledger's order, boxes that
follow each other read the same rows of the map, and a pixel's gradient is added up in that order too.
"""

import torch

from flashpool._backends.cpu.jit.control import Variable, loop
from flashpool._backends.cpu.jit.launch import Launch, Worker
from flashpool._backends.cpu.jit.memory import Buffer
from flashpool._backends.cpu.jit.values import Operand, Value, constant, typed, where
from flashpool._backends.cpu.regions.bins import bins_for
from flashpool._backends.cpu.regions.job import Box, Footprint, RegionJob, Side

WORDS_PER_AXIS = 5


def _words_per_box(job: RegionJob) -> int:
    return 2 + WORDS_PER_AXIS * len(job.sizes)


def ledger_bytes(job: RegionJob) -> int:
    return int(8 * (job.boxes * (1 + _words_per_box(job)) + job.images * job.bands + 1))


class Ledger:
    """A record for each box, the boxes' sorted order, and where each band starts in that order."""

    def __init__(self, job: RegionJob, pointer: str) -> None:
        self._job, self._records = job, Buffer(pointer, torch.int64)
        self.order = self._records.at(job.boxes * _words_per_box(job))
        self.starts = self.order.at(job.boxes)

    def write(self, box: Box, band: Value) -> None:
        words = [band, box.image]
        for side, low, high in zip(box.sides, *box.footprint, strict=True):
            reals = (real.to(torch.float64).view(torch.int64) for real in (side.start, side.bin_length))
            words += [*reals, side.samples, low, high]
        for number, word in enumerate(words):
            self._records.store(box.row * len(words) + number, word)

    def band_of(self, row: Value) -> Value:
        return self._records.load(row * _words_per_box(self._job))

    def box(self, place: Value) -> Box:
        """The box at a place in the sorted order."""
        job, row = self._job, self.order.load(place)
        record = self._records.at(row * _words_per_box(job))
        image, *words = (record.load(number) for number in range(1, _words_per_box(job)))
        starts, lengths, samples, low, high = (words[at::WORDS_PER_AXIS] for at in range(WORDS_PER_AXIS))
        starts, lengths = ([word.view(torch.float64).to(job.lane) for word in it] for it in (starts, lengths))
        return Box(row, image, tuple(map(Side, starts, lengths, samples)), Footprint(tuple(low), tuple(high)))

    def places_of(self, image: Operand) -> tuple[Value, Value]:
        return self.starts.load(image * self._job.bands), self.starts.load((image + 1) * self._job.bands)


def launch(job: RegionJob) -> Launch:
    """Its tensors are the boxes and the ledger."""
    return Launch(kernel, job, 2, 1, 0)


def kernel(job: RegionJob, worker: Worker) -> Value:
    """Reports a box whose image is not in the batch, and enters it as an empty box of the first image."""
    rank, bins, ledger = len(job.sizes), bins_for(job), Ledger(job, worker.tensors[1])
    bands, objects = job.images * job.bands, Variable(constant(0, torch.bool))
    ledger.starts.fill(bands + 1, typed(0))
    for row in loop(0, job.boxes):
        given = Buffer(worker.tensors[0], job.lane).at(row * (1 + 2 * rank))
        number = given.load(0).to(torch.float64)
        exists = (number >= 0.0) & (number < job.images.to(torch.float64))
        objects.value |= ~exists
        # A row has its last axis first.
        sides = [
            bins.side(axis, given.load(rank - axis), given.load(2 * rank - axis)) for axis in range(rank)
        ]
        footprint = Footprint(*zip(*map(bins.reach, range(rank), sides), strict=True))
        covers = exists & (footprint.area > 0)
        box = Box(
            row,
            where(exists, number, 0.0).to(torch.int64),
            tuple(side._replace(samples=where(covers, side.samples, 0)) for side in sides),
            footprint.unless(~covers, Footprint(*[(typed(0),) * rank] * 2)),
        )
        band = box.image * job.bands + box.footprint.low[0] * job.bands // job.sizes[0]
        ledger.write(box, band)
        ledger.starts.store(band, ledger.starts.load(band) + 1)
    # A counting sort. Each band's count becomes its end, which steps back to its start as the band is filled.
    for band in loop(0, bands):
        ledger.starts.store(band + 1, ledger.starts.load(band + 1) + ledger.starts.load(band))
    for row in loop(job.boxes - 1, -1, -1):
        band = ledger.band_of(row)
        place = ledger.starts.load(band) - 1
        ledger.starts.store(band, place)
        ledger.order.store(place, row)
    return typed(objects.value, torch.bool)
