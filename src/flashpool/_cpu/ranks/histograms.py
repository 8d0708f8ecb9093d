"""Very large windows, one at a time and with no copy of their elements.

For a quantile, each pass over a window settles one byte of its key, from the highest. It counts the values of
that byte among the keys that agree with the bytes before, and passes over vectors that have no such key.
With decimal digits for bytes, and the keys 41 17 48 93 45, whose median has 2 keys below it:

    pass   keys counted     digits       the median so far
     1     41 17 48 93 45   1 4 4 4 9    4_, with 1 more key to pass among the forties
     2     41    48    45   1 5 8        45

For a mode, one pass counts whole keys in a hash table. If too many differ, each of several passes takes those
with a range of hashes, so the table stays smaller than a long window.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import larger, smaller
from flashpool._cpu.ranks.job import DECLINED, Estimate, Footprint, RankJob
from flashpool._cpu.ranks.keys import Keys
from flashpool._cpu.ranks.results import Found, Results
from flashpool._cpu.reducers import State
from flashpool._cpu.shared.axes import Span
from flashpool._cpu.shared.prices import Prices
from flashpool._cpu.shared.walks import positions
from flashpool._jit.control import Variable, as_long_as, loop, unravel, when
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Launch, Worker
from flashpool._jit.memory import Buffer, Flag, first_lanes
from flashpool._jit.shuffles import highest
from flashpool._jit.values import SCALAR, Operand, Value, Width, lane_numbers, typed, where

BINS = 256
COPIES = 4
"""Neighbours often fall in one bin. They count in different copies of it, so that none waits for another."""
PITCH = BINS + 8
"""The keys that do not agree are counted after the bins, and never looked at."""
GOLDEN_RATIO = 0x9E3779B97F4A7C15
"""Times 2^64. Its multiples of consecutive keys lie far apart."""

HASH_BITS = 62
FEWEST_HASHED_KEYS, ELEMENTS_PER_HASHED_KEY = 2**16, 32


class Walk(NamedTuple):
    work: RankJob
    along: int  # the last axis along which a window has several elements
    is_contiguous: bool  # along that
    vector: Width
    hash_bits: Operand


def _walk(work: RankJob, isa: InstructionSet) -> tuple[Walk, int]:
    """And a bound on the real elements of a window."""
    job, longest = work.job, [axis.longest for axis in work.job.geometry]
    along = max((axis for axis in range(3) if longest[axis] > 1), default=2)
    step = (job.geometry[axis].dilation if axis == along else 0 for axis in range(3))
    is_contiguous = job.channels == 1 and job.source_offset(0, *step) == 1
    is_contiguous = is_contiguous and all(axis.size == 1 for axis in job.geometry[along + 1 :])
    elements = math.prod(longest)
    room = larger(elements // ELEMENTS_PER_HASHED_KEY, FEWEST_HASHED_KEYS)
    distinct = smaller(smaller(elements, room), 256**work.key.itemsize)
    walk = Walk(
        work, Fixed(along), is_contiguous, Width(isa.lanes(DType.int32)), (2 * distinct - 1).bit_length()
    )
    return walk, elements


def estimate(work: RankJob, footprint: Footprint, isa: InstructionSet, prices: Prices) -> Estimate:
    if footprint.flags is not None:
        return DECLINED
    walk, elements = _walk(work, isa)
    lines = elements / work.job.geometry[walk.along].longest
    reading = 12 * lines + elements * (0.3 if walk.is_contiguous else 3)
    passes = 1 if work.is_mode else work.key.itemsize + work.interpolates
    counting = 8 * elements if work.is_mode else 4 * elements + 1200 * (1 + work.key.itemsize)
    return Estimate(work.windows * (counting + (passes + (work.entry is not None)) * reading) * prices.lane)


def launch(work: RankJob, footprint: Footprint, isa: InstructionSet, windows: Sequence[int]) -> Launch:
    walk, elements = _walk(work, isa)
    slots = 1 << walk.hash_bits
    scratch = (8 * slots, work.key.itemsize * slots) if work.is_mode else (8 * COPIES * PITCH,)
    return Launch(kernel, walk, work.tensors, work.windows, 16 * work.windows * elements, scratch)


class _Window:
    """Writes the code for one window."""

    def __init__(self, walk: Walk, worker: Worker, number: Value) -> None:
        self.walk, self.work, job = walk, walk.work, walk.work.job
        self.keys, self.results = Keys(self.work, worker.tensors), Results(self.work, worker.tensors)
        self.counts, self.hashed = (
            Buffer(worker.scratch[0], DType.int64),
            Buffer(worker.scratch[-1], self.work.key),
        )
        self.image, *self.output, self.channel = unravel(
            number, *(axis.targets for axis in job.axes), job.channels
        )
        self.spans: list[Span] = [axis.span(at) for axis, at in zip(job.axes, self.output, strict=True)]

    def _elements(self, width: Width) -> Iterator[tuple[Value, State, Value]]:
        """Loops over vectors: how many elements precede each in row-major order, and which lanes count."""
        spans, along = self.spans, self.walk.along
        length = spans[along].length
        for taps in positions(
            [Span(0, 1 if axis == along else span.length) for axis, span in enumerate(spans)]
        ):
            corner = [span.first + tap * span.step for span, tap in zip(spans, taps, strict=True)]
            before = ((taps[0] * spans[1].length + taps[1]) * spans[2].length) + taps[2]
            for first in loop(0, length, width.lanes):
                is_run = self.walk.is_contiguous or width == SCALAR
                numbers = (
                    first if is_run else (lane_numbers(width, DType.int64) + first).clamp(max=length - 1)
                )
                place = [
                    at + numbers * spans[along].step if axis == along else at
                    for axis, at in enumerate(corner)
                ]
                if is_run:
                    state = self.keys.read(self.image, place, self.channel, width)
                else:
                    state = self.keys.gather(self.image, place, self.channel)
                counts = self.keys.present(state)
                yield (
                    typed(before + first),
                    state,
                    counts if width == SCALAR else counts & first_lanes(width, length - first),
                )

    def _count_bytes(self, known: Value, shift: Operand, saw_nan: Flag) -> None:
        """`known` has the bytes above `shift` of a key whose sign is flipped, which puts bytes in order."""
        keys, vector = self.keys, self.walk.vector
        lanes, bins = lane_numbers(vector), Buffer.on_stack(DType.int32, vector.lanes)
        settled = (typed(-BINS) << shift).to(known.dtype)
        self.counts.fill(COPIES * PITCH, typed(0))
        for _, state, counts in self._elements(vector):
            saw_nan.note(counts & (state[0] == keys.nan))
            flipped = state[0] ^ keys.lowest
            agrees = counts & ((flipped & settled) == known)
            with when(agrees.any()):
                byte = (flipped >> shift).to(DType.int32) & (BINS - 1)
                bins.store(0, where(agrees, byte, BINS + lanes // COPIES) + lanes % COPIES * PITCH)
                for lane in range(vector.lanes):
                    count = self.counts.at(bins.load(lane))
                    count.store(0, count.load(0) + 1)

    def _in_bin(self, number: Operand) -> Operand:
        return sum(self.counts.load(copy * PITCH + number) for copy in range(COPIES))

    def _bin_of_rank(self, rank: Operand) -> tuple[Value, Value]:
        """The bin that holds a rank, and how many keys lie in the bins before it."""
        total, chosen, before = Variable(0), Variable(0), Variable(0)
        for number in loop(0, BINS):
            total.value += self._in_bin(number)
            is_passed = total.value <= rank
            chosen.value += is_passed.to(DType.int64)
            before.value = where(is_passed, total.value, before.value)
        return chosen.value, before.value

    def _key_after(self, key: Value) -> Value:
        """Complementing reverses the order of keys."""
        complement = Variable(typed(self.keys.lowest, key.dtype, self.walk.vector))
        for _, (other, *_), counts in self._elements(self.walk.vector):
            complement.value = where(
                counts & (other > key), (~other).clamp(min=complement.value), complement.value
            )
        return ~highest(complement.value)

    def quantile(self) -> Found:
        work, highest_byte = self.work, 8 * self.work.key.itemsize - 8
        known, count, ties = Variable(typed(0, work.key)), Variable(0), Variable(0)
        ranks = Variable((0, 0))  # among the keys that agree
        for shift in loop(highest_byte, -8, -8):
            saw_nan = Flag(self.walk.vector.lanes, work.key)
            self._count_bytes(known.value, shift, saw_nan)
            with when(shift == highest_byte):
                count.value = self._bin_of_rank(2**62)[1]
                wanted = [
                    where(work.spreads_nan and saw_nan.raised, 0, rank) for rank in work.ranks(count.value)
                ]
                ranks.value = wanted[0], wanted[-1]
            byte, before = self._bin_of_rank(ranks.value[0])
            known.value |= byte.to(work.key) << shift
            ranks.value, ties.value = tuple(rank - before for rank in ranks.value), self._in_bin(byte)
        key = known.value ^ self.keys.lowest
        higher = Variable(key)
        if work.interpolates:
            with when(ranks.value[1] >= ties.value):
                higher.value = self._key_after(key)
        return Found(key, higher.value, count.value)

    def _slot(self, key: Value, hashed: Value) -> Value:
        """The one that has this key, or else is free for it."""
        bits = self.walk.hash_bits
        slot = Variable(typed((hashed.to(DType.uint64) * GOLDEN_RATIO) >> (64 - bits)))
        for _ in as_long_as(
            lambda: (self.counts.load(slot.value) != 0) & (self.hashed.load(slot.value) != key)
        ):
            slot.value = (slot.value + 1) & ((typed(1) << bits) - 1)
        return slot.value

    def _tally(self, first: Value, length: Value, leader: Variable) -> tuple[Value, Value]:
        """Takes the keys with a range of hashes. Returns the window's count, and if they all had room."""
        slots = typed(1) << self.walk.hash_bits
        count, room = Variable(0), Variable(slots >> 1)
        self.counts.fill(slots, typed(0))
        for _, (key, *_), counts in self._elements(SCALAR):
            count.value += typed(counts)
            hashed = typed((key.to(DType.uint64) * GOLDEN_RATIO) >> (64 - HASH_BITS))
            with when(counts & (hashed - first).within(length) & (room.value >= 0)):
                slot, (mode, frequency) = self._slot(key, hashed), leader.value
                tally = self.counts.load(slot) + 1
                room.value -= typed(tally == 1)
                self.counts.store(slot, tally)
                self.hashed.store(slot, key)
                tally = where(self.work.spreads_nan and key == self.keys.nan, 2**62, tally)
                leads = (tally > frequency) | ((tally == frequency) & (key < mode))
                leader.value = where(leads, key, mode), where(leads, tally, frequency)
        return count.value, room.value >= 0

    def mode(self) -> Found:
        """A pass that runs out of room counts no key too often, so the leader that it leaves can stay."""
        leader, count = Variable((typed(0, self.work.key), 0)), Variable(0)
        first, length = Variable(0), Variable(2**HASH_BITS)
        for _ in as_long_as(lambda: first.value < 2**HASH_BITS):
            count.value, had_room = self._tally(first.value, length.value, leader)
            first.value += where(had_room, length.value, 0)
            length.value = where(had_room, length.value, length.value >> 1)
        return Found(leader.value[0], None, count.value)

    def entry(self, key: Value) -> Operand:
        job, vector = self.work.job, self.walk.vector
        first = Variable(typed(job.position.max, job.position, vector))
        for before, state, counts in self._elements(vector):
            numbers = (lane_numbers(vector, job.position) + before).clamp(max=first.value)
            first.value = where(counts & (state[0] == key), numbers, first.value)
        # An empty window has no winner, but its lengths must still be fit to divide by.
        lengths = [typed(span.length).clamp(min=1) for span in self.spans[1:]]
        reals = unravel(-highest(-first.value).to(DType.int64), *lengths)
        along = zip(job.geometry, self.output, reals, strict=True)
        return self.results.entry_at(self.output, [axis.real_taps(at)[0] + real for axis, at, real in along])


def kernel(walk: Walk, worker: Worker) -> None:
    for number in loop(worker.first, worker.end):
        window = _Window(walk, worker, number)
        found = window.mode() if walk.work.is_mode else window.quantile()
        window.results.write(number, window.results.of(found, walk.work.entry and window.entry(found.lower)))
