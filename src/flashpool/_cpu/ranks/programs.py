"""A selection network on blocks, as the table of instructions that `interpreter` runs.

A block is a few vectors of scratch memory, which is used again once its last reader has run.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flashpool._cpu.ranks.networks import Network, network

BLOCK = 4
INSTRUCTION = BLOCK + 1
"""The words of an instruction. Offsets count elements, and an element of a block is a vector.

    a sort    where the block goes, then each element's offset from the tile's corner, or -1 for none
    a merge   the halves that it keeps, the two blocks that it reads, then where those halves go
"""
LOW, HIGH, BOTH = -1, -2, -3
INTERLEAVED_WINDOWS = 8
"""More would no longer find their blocks in the first-level cache."""


class Header(NamedTuple):
    """One window's part of a program. The offsets of its blocks follow, and then its instructions."""

    corner: int  # from the tile's
    slot: int  # of its findings, from the tile's
    rank: int  # of the first element of its blocks
    instructions: int  # where they start, in words from the program's start
    end: int  # where they end, and the next window's header starts


class Program(NamedTuple):
    words: bytes
    blocks: int  # of scratch memory


def _halves(network: Network, number: int) -> int:
    return LOW * (2 * number in network.needed) + HIGH * (2 * number + 1 in network.needed)


def _schedule(network: Network) -> Iterator[list[int]]:
    """The steps to take before each window is read.

    Those of a few windows go level by level, so that a step seldom waits for the stores of the one before.
    """
    start = 0
    for first in range(0, len(network.ends), INTERLEAVED_WINDOWS):
        ends, levels = network.ends[first : first + INTERLEAVED_WINDOWS], dict[int, int]()
        for number in filter(network.steps.__contains__, range(start, ends[-1])):
            merges, operands = network.steps[number]
            levels[number] = merges and 1 + max(levels.get(wire // 2, 0) for wire in operands)
        yield sorted(levels, key=lambda number: (levels[number], _halves(network, number)))
        yield from [[]] * (len(ends) - 1)
        start = ends[-1]


@functools.lru_cache(32)
def program(taps: tuple[int, ...], windows: tuple[tuple[int, int], ...], ranks: range, lanes: int) -> Program:
    """For a tile whose windows each have a corner and a slot."""
    whole = network(taps, [corner for corner, _ in windows], ranks, BLOCK)
    readers = Counter(wire for step in whole.steps.values() if step.merges for wire in step.operands)
    readers.update(wire for output in whole.outputs for wire in output.wires)
    places, free, blocks, words = dict[int, int](), list[int](), 0, list[int]()

    def read(wire: int) -> int:
        readers[wire] -= 1
        if not readers[wire]:
            free.append(places[wire])
        return places[wire]

    for window, output, numbers in zip(windows, whole.outputs, _schedule(whole), strict=True):
        code: list[int] = []
        for number in numbers:
            merges, operands = whole.steps[number]
            instruction = [_halves(whole, number), *map(read, operands)] if merges else []
            for wire in filter(whole.needed.__contains__, (2 * number, 2 * number + 1)):
                places[wire], blocks = (free.pop(), blocks) if free else (blocks * BLOCK * lanes, blocks + 1)
                instruction.append(places[wire])
            instruction += () if merges else operands
            code += *instruction, *[-1] * (INSTRUCTION - len(instruction))
        first = len(words) + len(Header._fields) + len(output.wires)
        words += *Header(*window, output.first, first, first + len(code)), *map(read, output.wires), *code
    return Program(np.array(words, np.int32).tobytes(), blocks)
