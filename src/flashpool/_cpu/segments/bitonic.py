"""Sorts the columns of a matrix of integers by Batcher's bitonic network, for any number of rows.

A vector holds one or more whole rows. Runs of 1, 2, 4 and so on rows are merged in pairs: each row of one run
is compared with its mirror image in the other, and then rows at half the distance, down to neighbours. The
lesser always goes first, so rows past the end may be taken as infinite, and left out. For one column in 4
lanes:

    5 1 7 3 | 2 8 4 6     each vector by itself     1 3 5 7 | 2 4 6 8
                          mirror images             1 3 4 2 | 8 6 5 7
                          within each vector        1 2 3 4 | 5 6 7 8
"""

from collections.abc import Iterator

from flashpool._jit.control import Variable, as_long_as, loop
from flashpool._jit.memory import Buffer
from flashpool._jit.shuffles import pick
from flashpool._jit.values import Value, Width


def _powers(least: int, end: int) -> list[int]:
    return [1 << bit for bit in range(least.bit_length() - 1, end.bit_length() - 1)]


def _swapped(vector: Value, bits: int) -> Value:
    """Each lane takes from the one whose number differs in these bits."""
    return pick(vector, [lane ^ bits for lane in range(vector.lanes)]) if bits else vector


def _exchanged(vector: Value, bits: int) -> Value:
    other, lanes = _swapped(vector, bits), vector.lanes
    order = [lane if lane < lane ^ bits else lanes + lane for lane in range(lanes)]
    return pick(vector.clamp(max=other), order, vector.clamp(min=other))


def _halved(vector: Value, columns: int, lanes: int) -> Value:
    """Finishes the merging of runs of so many lanes."""
    for distance in reversed(_powers(columns, lanes)):
        vector = _exchanged(vector, distance)
    return vector


def _with_bit(bit: Value, end: Value) -> Iterator[Value]:
    """Loops over the numbers below `end` that have this bit set."""
    step = Variable(1)
    for number in loop(bit, end, step):
        yield number
        step.value = ((number + 1) | bit) - number


def sort(keys: Buffer, vectors: Value, columns: int, lanes: int) -> None:
    """`columns` is a power of two. The last vector must be filled up with the largest key."""
    width = Width(lanes)

    def compare(first: Value, second: Value, bits: int) -> None:
        one, other = keys.load(first * lanes, width), _swapped(keys.load(second * lanes, width), bits)
        keys.store(first * lanes, one.clamp(max=other))
        keys.store(second * lanes, one.clamp(min=other))

    for start in loop(0, vectors * lanes, lanes) if columns < lanes else ():
        vector = keys.load(start, width)
        for run in _powers(columns, lanes):
            vector = _halved(_exchanged(vector, 2 * run - columns), columns, run)
        keys.store(start, vector)
    length = Variable(1)
    for _ in as_long_as(lambda: length.value < vectors):
        for number in _with_bit(length.value, vectors):
            compare(number ^ (2 * length.value - 1), number, lanes - columns)
        distance = Variable(length.value >> 1)
        for _ in as_long_as(lambda: distance.value > 0):  # noqa: B023
            for number in _with_bit(distance.value, vectors):
                compare(number ^ distance.value, number, 0)
            distance.value >>= 1
        for start in loop(0, vectors * lanes, lanes) if columns < lanes else ():
            keys.store(start, _halved(keys.load(start, width), columns, lanes))
        length.value <<= 1
