"""Very large windows, one at a time and with no copy of their elements.

Each pass over a window settles one byte of the median's key, from the highest. It counts the values of that
byte among the keys that agree with the bytes before, and passes over vectors that have no such key.
With decimal digits for bytes, and the keys 41 17 48 93 45, whose median has 2 keys below it:

    pass   keys counted     digits       the median so far
     1     41 17 48 93 45   1 4 4 4 9    4_, with 1 more key to pass among the forties
     2     41    48    45   1 5 8        45
"""

from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._cpu.medians.keys import Keys, Median
from flashpool._cpu.shared.axes import Span
from flashpool._jit.control import Variable, loop, unravel, when
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Launch, Worker
from flashpool._jit.memory import Buffer, Flag
from flashpool._jit.shuffles import highest
from flashpool._jit.values import Operand, Value, Width, lane_numbers, typed, where

BINS = 256
COPIES = 4
"""Neighbours often fall in one bin. They count in different copies of it, so that none waits for another."""
PITCH = BINS + 8
"""The keys that do not agree are counted after the bins, and never looked at."""


class Walk(NamedTuple):
    median: Median
    along: int
    vector: Width


def launch(median: Median, isa: InstructionSet) -> Launch:
    job = median.job
    walk = Walk(median, Fixed(median.lanes_along), Width(isa.lanes(DType.int32)))
    windows = job.images * job.channels * job.target_plane
    return Launch(kernel, walk, median.tensors, windows, 16 * windows * median.taps, (8 * COPIES * PITCH,))


class _Window:
    """Writes the code for one window."""

    def __init__(self, walk: Walk, keys: Keys, counts: Buffer, number: Value) -> None:
        job = walk.median.job
        self.walk, self.keys, self.counts = walk, keys, counts
        image, *self.output, channel = unravel(number, *(axis.targets for axis in job.axes), job.channels)
        self.spans: list[Span] = [axis.span(at) for axis, at in zip(job.axes, self.output, strict=True)]
        self._box = image, channel, self.spans, walk.along, walk.vector.lanes

    def _count_bytes(self, known: Value, shift: Operand, saw_nan: Flag) -> None:
        """`known` has the bytes above `shift` of a key whose sign is flipped, which puts bytes in order."""
        keys, vector = self.keys, self.walk.vector
        lanes, bins = lane_numbers(vector), Buffer.on_stack(DType.int32, vector.lanes)
        settled = (typed(-BINS) << shift).to(known.dtype)
        self.counts.fill(COPIES * PITCH, typed(0))
        for _, state in keys.box(*self._box):
            saw_nan.note(state[0] == keys.nan)
            flipped = state[0] ^ keys.lowest
            agrees = keys.present(state) & ((flipped & settled) == known)
            with when(agrees.any()):
                byte = (flipped >> shift).to(DType.int32) & (BINS - 1)
                bins.store(0, where(agrees, byte, BINS + lanes // COPIES) + lanes % COPIES * PITCH)
                for lane in range(vector.lanes):
                    count = self.counts.at(bins.load(lane))
                    count.store(0, count.load(0) + 1)

    def _bin_of_rank(self, rank: Operand) -> tuple[Value, Value]:
        """The bin that holds a rank, and how many keys lie in the bins before it."""
        total, chosen, before = Variable(0), Variable(0), Variable(0)
        for number in loop(0, BINS):
            total.value += sum(self.counts.load(copy * PITCH + number) for copy in range(COPIES))
            is_passed = total.value <= rank
            chosen.value += is_passed.to(DType.int64)
            before.value = where(is_passed, total.value, before.value)
        return chosen.value, before.value

    def median(self) -> tuple[Value, Value]:
        """The key, and whether the window is empty."""
        median, highest_byte = self.walk.median, 8 * self.walk.median.key.itemsize - 8
        known, rank, count = Variable(typed(0, median.key)), Variable(0), Variable(0)
        for shift in loop(highest_byte, -8, -8):
            saw_nan = Flag(self.walk.vector.lanes, median.key)
            self._count_bytes(known.value, shift, saw_nan)
            with when(shift == highest_byte):
                count.value = self._bin_of_rank(2**62)[1]
                rank.value = where(median.spreads_nan and saw_nan.raised, 0, (count.value - 1) >> 1)
            byte, before = self._bin_of_rank(rank.value)
            known.value |= byte.to(median.key) << shift
            rank.value -= before
        return known.value ^ self.keys.lowest, count.value == 0

    def entry(self, key: Value) -> Operand:
        position, vector = self.walk.median.job.position, self.walk.vector
        first = Variable(typed(position.max, position, vector))
        for before, state in self.keys.box(*self._box):
            numbers = (lane_numbers(vector, position) + before).clamp(max=first.value)
            first.value = where(self.keys.matches(state, key), numbers, first.value)
        # An empty window has no winner, but its lengths must still be fit to divide by.
        lengths = [typed(span.length).clamp(min=1) for span in self.spans[1:]]
        taps = unravel(-highest(-first.value).to(DType.int64), *lengths)
        place = [span.first + tap * span.step for span, tap in zip(self.spans, taps, strict=True)]
        return self.keys.entry(self.output, place)


def kernel(walk: Walk, worker: Worker) -> None:
    keys = Keys(walk.median, worker.tensors)
    for number in loop(worker.first, worker.end):
        window = _Window(walk, keys, Buffer(worker.scratch[0], DType.int64), number)
        key, is_empty = window.median()
        keys.write(number, keys.results(key, walk.median.entry and window.entry(key), is_empty))
