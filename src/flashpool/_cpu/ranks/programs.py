"""A selection network on blocks, as the table of instructions that `interpreter` runs.

A block is a few vectors of scratch memory, which is used again once its last reader has run.
"""

import functools
from collections import Counter
from typing import NamedTuple

import numpy as np

from flashpool._cpu.ranks.networks import network

BLOCK = 4
INSTRUCTION = BLOCK + 1
"""The words of an instruction. Offsets count elements, and an element of a block is a vector.

    a sort    where the block goes, then each element's offset from the tile's corner, or -1 for none
    a merge   -1, the two blocks that it reads, then where the low one goes and the high one
"""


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


@functools.lru_cache(32)
def program(taps: tuple[int, ...], windows: tuple[tuple[int, int], ...], ranks: range, lanes: int) -> Program:
    """For a tile whose windows each have a corner and a slot."""
    steps, needed, outputs, ends = network(taps, [corner for corner, _ in windows], ranks, BLOCK)
    readers = Counter(wire for step in steps.values() if step.merges for wire in step.operands)
    readers.update(wire for output in outputs for wire in output.wires)
    # Nothing reads block 0, which takes the halves that are not needed.
    places, free, blocks, size = dict[int, int](), list[int](), 1, BLOCK * lanes
    words, start = list[int](), 0

    def read(wire: int) -> int:
        readers[wire] -= 1
        if not readers[wire]:
            free.append(places[wire])
        return places[wire]

    for window, output, end in zip(windows, outputs, ends, strict=True):
        code: list[int] = []
        for number in filter(steps.__contains__, range(start, end)):
            merges, operands = steps[number]
            sources = list(map(read, operands)) if merges else operands
            for wire in filter(needed.__contains__, (2 * number, 2 * number + 1)):
                places[wire], blocks = (free.pop(), blocks) if free else (blocks * size, blocks + 1)
            if merges:
                code += -1, *sources, places.get(2 * number, 0)
                code += places.get(2 * number + 1, 0), *[0] * (BLOCK - 4)
            else:
                code += places[2 * number], *sources, *[-1] * (BLOCK - len(sources))
        first = len(words) + len(Header._fields) + len(output.wires)
        words += *Header(*window, output.first, first, first + len(code)), *map(read, output.wires)
        words += code
        start = end
    return Program(np.array(words, np.int32).tobytes(), blocks)
