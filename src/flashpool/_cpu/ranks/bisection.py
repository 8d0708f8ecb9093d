"""Quantiles of large windows that overlap little, with a window in each lane.

The quantile's key is settled bit by bit, from the highest: a bit is set if no more than the quantile's rank
of keys lie below the number that it would make. For the keys 6 1 5 3 7, whose median has 2 keys below it:

    trial   keys below it   the median so far
    100          2                100
    110          3                100
    101          2                101, which is 5
"""

import math
from collections.abc import Sequence

from flashpool._cpu.ranks.boxes import cheapest_box
from flashpool._cpu.ranks.job import DECLINED, Estimate, Footprint, RankJob
from flashpool._cpu.ranks.lanes import Lanes, Layout
from flashpool._cpu.shared.prices import Prices
from flashpool._jit.control import Variable, loop
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import Table
from flashpool._jit.values import Value, typed, where

MOST_TAPS = 2**15


def _layout(work: RankJob, footprint: Footprint, isa: InstructionSet, windows: Sequence[int]) -> Layout:
    return Layout.of(work, isa, math.prod(footprint.kernel) + 1, windows)


def estimate(work: RankJob, footprint: Footprint, isa: InstructionSet, prices: Prices) -> Estimate:
    if work.is_mode or math.prod(footprint.kernel) > MOST_TAPS:
        return DECLINED
    passes = 8 * work.key.itemsize + 1 + work.interpolates + (work.entry is not None)
    cost = passes * (work.taps * (1.5 * prices.scratch + 3 * prices.operation) + 6 * prices.loop)
    return cheapest_box(work, lambda box: _layout(work, footprint, isa, box).cost(cost, isa, prices))


def launch(work: RankJob, footprint: Footprint, isa: InstructionSet, windows: Sequence[int]) -> Launch:
    return _layout(work, footprint, isa, windows).launch(kernel, footprint, ())


def _key_of_rank(lanes: Lanes, window: Table, rank: Value) -> Value:
    found = Variable(typed(lanes.keys.lowest, lanes.layout.lane, lanes.vector))
    for bit in loop(8 * lanes.work.key.itemsize - 1, -1, -1):
        trial, below = found.value + (typed(1) << bit), Variable(typed(0, rank.dtype, rank.width))
        for _, state in lanes.taps(window):
            below.value += (state[0] < trial).to(rank.dtype)
        found.value = where(below.value <= rank, trial, found.value)
    return found.value


def _key_after(lanes: Lanes, window: Table, key: Value, rank: Value) -> Value:
    """The key of a rank that is at most one above that of `key`."""
    reached = Variable(typed(0, rank.dtype, rank.width))
    following = Variable(typed(lanes.keys.absent, key.dtype, key.width))
    for _, (other, *_) in lanes.taps(window):
        reached.value += (other <= key).to(rank.dtype)
        following.value = where(other <= key, following.value, other.clamp(max=following.value))
    return where(reached.value > rank, key, following.value)


def kernel(arguments: tuple[Layout, object], worker: Worker) -> None:
    lanes = Lanes(arguments[0], worker)
    for _ in lanes.tasks():
        for window, slot in lanes.tiles():
            count, has_nan = lanes.survey(window)
            rank, *higher = (where(has_nan, 0, rank) for rank in lanes.work.ranks(count))
            key = _key_of_rank(lanes, window, rank)
            lanes.record(
                window, slot, [key, *(_key_after(lanes, window, key, rank) for rank in higher)], count
            )
