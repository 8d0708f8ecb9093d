"""The shape of a lane's patch, and the tables that `kernels/patches.py` unrolls."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from flashpool._core.geometry import UNIT, Axis, Kind, ceil_divide
from flashpool._torch.gpu.launch import Axes, Constants, Style, Volume, lanes_for

# Larger strides are mostly adaptive pooling that happens to divide evenly, a new window for each image size.
LONGEST_STRIDE = 4
LONGEST_EXTENT = 32
MOST_STEPS = 220  # loads and merges in one kernel, which bounds the time to compile it
MOST_REGISTERS = 112  # for the states of a patch
# Rough counts of instructions, for comparing patches.
SETUP_COST, LOAD_COST = 60, 8


@dataclass(frozen=True)
class PatchRow(Constants):
    """A row of cells as aligned runs, by first column and length. The first `skipped` cells are spare."""

    alignment: int
    columns: tuple[int, ...]
    lengths: tuple[int, ...]
    skipped: int


@dataclass(frozen=True)
class Slide(Constants):
    """`count` windows over `cells` states. Each step appends the merge of two states to the list."""

    count: int
    cells: int
    stride: int
    dilation: int
    earlier: tuple[int, ...]
    later: tuple[int, ...]
    results: tuple[int, ...]


@dataclass(frozen=True)
class Cover(Constants):
    """`count` strides of elements, and the windows from `low` to `high` that hold any of them.

    `taps[cell][window - low]` is the tap of a window that falls on a cell, or -1.
    """

    count: int
    cells: int
    low: int
    high: int
    taps: tuple[tuple[int, ...], ...]


class Patch(NamedTuple):
    cost: float  # for one result
    counts: tuple[int, int, int]
    style: Style
    constants: tuple[object, ...]


def row(low: int, high: int, alignment: int) -> PatchRow:
    """Covers columns with one run in each aligned block, as short as it can be."""
    columns, lengths = [], []
    for block in range(low // alignment * alignment, high, alignment):
        first, last = max(low, block), min(high, block + alignment) - 1
        length = 1 << (first ^ last).bit_length()
        columns.append(first // length * length)
        lengths.append(length)
    return PatchRow(alignment, tuple(columns), tuple(lengths), low - columns[0])


def slide(axis: Axis, count: int) -> Slide:
    """Splits every window at its most aligned cell, so that overlapping windows meet in the same parts."""
    cells = (count - 1) * axis.stride + axis.extent
    earlier: list[int] = []
    later: list[int] = []

    @functools.cache
    def state(taps: range) -> int:
        if len(taps) == 1:
            return taps[0]
        cut = max(range(1, len(taps)), key=lambda tap: _alignment(taps[tap] // axis.dilation))
        left, right = state(taps[:cut]), state(taps[cut:])
        earlier.append(left)
        later.append(right)
        return int(cells + len(later) - 1)

    starts = range(0, count * axis.stride, axis.stride)
    results = tuple(state(range(start, start + axis.extent, axis.dilation)) for start in starts)
    return Slide(count, cells, axis.stride, axis.dilation, tuple(earlier), tuple(later), results)


def _alignment(number: int) -> int:
    return number & -number


def cover(axis: Axis, count: int) -> Cover:
    cells = count * axis.stride
    low, high = (
        -((axis.extent - 1 - axis.before) // axis.stride),
        (cells - 1 + axis.before) // axis.stride + 1,
    )
    spans = [
        range(axis.start(window), axis.start(window) + axis.extent, axis.dilation)
        for window in range(low, high)
    ]
    taps = tuple(tuple(span.index(cell) if cell in span else -1 for span in spans) for cell in range(cells))
    return Cover(count, cells, low, high, taps)


def forward_patch(axes: Axes, volume: Volume, style: Style) -> Patch | None:
    """The patch of outputs that costs least, if any is small enough."""
    depth, height, width = axes
    words = (2 if style.tracks or style.scaled or style.guarded else 1) * style.work.primitive_bitwidth // 32
    merge_cost = 20 if style.scaled else 4 if style.tracks else 1
    patches = []
    for rows, columns, vector, run in _shapes(axes, volume):
        deep, down, across = slide(depth, 1), slide(height, rows), slide(width, columns)
        read = row(-width.before, across.cells - width.before, run)
        written = row(0, columns, volume.run(columns, width.outputs))
        loads = deep.cells * down.cells * len(read.columns)
        merges = deep.cells * (down.cells * len(across.later) + columns * len(down.later))
        merges += rows * columns * len(deep.later)
        registers = (down.cells * columns + across.cells + (deep.cells - 1) * rows * columns) * vector * words
        if loads + merges * _step_size(style) <= MOST_STEPS and registers <= MOST_REGISTERS:
            cost = SETUP_COST + LOAD_COST * loads + merge_cost * merges * vector
            counts = depth.outputs, ceil_divide(height.outputs, rows), ceil_divide(width.outputs, columns)
            elements = deep.cells * down.cells * across.cells * vector
            shaped = replace(style, vector=vector, lanes=lanes_for(elements, volume))
            patches.append(
                Patch(cost / (rows * columns * vector), counts, shaped, (deep, down, across, read, written))
            )
    return min(patches, key=lambda patch: patch.cost, default=None)


def backward_patch(axes: Axes, volume: Volume, style: Style) -> Patch | None:
    """The patch of input elements that costs least, if any is small enough."""
    depth, height, width = axes
    layers = ceil_divide(depth.extent, depth.stride)
    tensors = 1 if style.reduction == "mean" else 2
    patches = []
    for rows, columns, vector, run in _shapes(axes, volume):
        down, across = cover(height, rows), cover(width, columns)
        read = row(across.low, across.high, volume.run(columns, width.outputs))
        loads = layers * (down.high - down.low) * len(read.columns) * tensors
        terms = layers * rows * height.kernel * columns * width.kernel
        elements = down.cells * across.cells * vector
        # The sums, one row of windows in use and the next on its way.
        windows = min(down.high - down.low, 2) * (across.high - across.low)
        held = elements * (2 if style.reduction == "norm" else 1) + windows * vector * tensors
        registers = held * style.work.primitive_bitwidth // 32
        if loads + terms * _step_size(style) <= MOST_STEPS and registers <= MOST_REGISTERS:
            cost = SETUP_COST + LOAD_COST * loads + tensors * terms * vector
            counts = depth.size, ceil_divide(height.size, down.cells), ceil_divide(width.size, across.cells)
            constants = layers, down, across, read, row(0, across.cells, run)
            shaped = replace(style, vector=vector, lanes=lanes_for(max(elements, loads * vector), volume))
            patches.append(Patch(cost / elements, counts, shaped, constants))
    return min(patches, key=lambda patch: patch.cost, default=None)


def _shapes(axes: Axes, volume: Volume) -> Iterator[tuple[int, int, int, int]]:
    """Candidates: windows down and across, channels, and columns in one access to the input-sized tensor."""
    if any(
        axis.kind is not Kind.SLIDING or axis.stride > LONGEST_STRIDE or axis.extent > LONGEST_EXTENT
        for axis in axes
    ):
        return
    _, height, width = axes
    if height == UNIT:
        heights: tuple[int, ...] = (1,)
    else:
        # More rows than a window spans save little, and waste lanes on short images.
        heights = (
            (1, 2) if height.extent <= height.stride else (1, 2, 4) if height.extent <= 8 else (1, 2, 4, 8)
        )
    if volume.channels > 1:
        widths: tuple[int, ...] = (1, 2, 4) if width.extent > width.stride else (1,)
        yield from itertools.product(heights, widths, _halvings(volume.vector), (1,))
        return
    for run in _halvings(volume.run(width.size)):
        # A lane starts where its neighbour's access ends, unless sharing a long window is worth the gaps.
        columns = run // math.gcd(run, width.stride)
        widths = (columns, max(columns, 2)) if width.extent > 4 * width.stride else (columns,)
        yield from itertools.product(heights, widths, (1,), (run,))


def _step_size(style: Style) -> int:
    return 3 if style.scaled else 1


def _halvings(length: int) -> list[int]:
    """A shorter access leaves registers for a larger patch."""
    return [length >> shift for shift in range(length.bit_length())]
