"""Pooling as one or more passes. Each but the last leaves states in scratch memory for the next."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from flashpool._core.contract import Plan
from flashpool._core.dtypes import WIDE_RANGED, DType
from flashpool._core.geometry import UNIT, Axis, Kind, ceil_divide
from flashpool._core.reductions import Mean
from flashpool._core.windows.problem import WindowProblem
from flashpool._torch.gpu.kernels.patches import pool_patches
from flashpool._torch.gpu.kernels.windows import pool_windows
from flashpool._torch.gpu.launch import (
    Constants,
    Grid,
    GridPass,
    Style,
    Volume,
    flattened,
    floor_power_of_two,
    hide,
    lanes_for,
    style_of,
    work_dtype,
)
from flashpool._torch.gpu.schedules import forward_patch

# Enough threads to keep the memory of a large GPU busy. As a constant, it gives every GPU the same sums.
FULL_DEVICE = 2**17
# Above this many windows on each element, a pass for each axis is worth its scratch memory.
MOST_OVERLAP = 32
LONG_SUM = 64  # terms in one accumulator
SHARING_THREADS = (1, 4, 8, 32)  # in one window: few choices, since each is a compile

Tensor: TypeAlias = torch.Tensor | None
PassRunner: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]


@dataclass(frozen=True)
class Sweep(Constants):
    """How `pool_windows` moves: a tile is `width` taps in accesses of `run`, unrolled `rows` by `columns`."""

    width: int
    run: int
    rows: int
    columns: int


def plan(problem: WindowProblem, with_winners: bool) -> Plan:
    """The plan takes (input, starts, values, winners). It rounds values to whatever dtype they have."""
    volume = Volume.of(problem)
    style = replace(
        style_of(problem),
        tracks=with_winners,
        refined=problem.dtype is DType.float32 and isinstance(problem.reduction, Mean),
        guarded=problem.dtype in WIDE_RANGED and isinstance(problem.reduction, Mean),
    )
    transposed = volume.channels > 1 and problem.result_layout is not problem.layout
    if axes := flattened(problem):
        # Here a tap is an index, so both kinds of winner's entry are the same.
        style = replace(style, by_tap=False)
        whole = GridPass.over(axes, by_tap=False)
        passes = _split(whole, volume)
        name = "split-planes" if len(passes) > 1 else "planes"
    else:
        whole = GridPass.over(problem.axes, style.by_tap)
        passes = [whole] if problem.fractional else _separate(whole, volume)
        name = "separable" if len(passes) > 1 else ""

    partial, last = replace(style, partial=True), replace(style, transposed=transposed)
    steps = [_step(each, whole, volume, partial, patches=axes is None)[1] for each in passes[:-1]]
    strategy, finish = _step(passes[-1], whole, volume, last, patches=axes is None)
    value_dtype = problem.dtype if style.selects else work_dtype(problem.dtype)
    tag_dtype = (
        problem.winners.dtype if with_winners else value_dtype if style.scaled or style.guarded else None
    )

    earlier = [
        (
            step,
            volume.scratch(each.outputs, value_dtype),
            tag_dtype and volume.scratch(each.outputs, tag_dtype),
        )
        for each, step in zip(passes, steps, strict=False)
    ]

    def run(source: Tensor, starts: Tensor, values: Tensor, winners: Tensor) -> None:
        tags = None
        for step, new_states, new_tags in earlier:
            states, state_tags = new_states(), new_tags() if new_tags else None
            step(source, tags, None, states, state_tags)
            source, tags = states, state_tags
        finish(source, tags, starts, values, winners)

    return Plan(name or strategy, run)


def _separate(whole: GridPass, volume: Volume) -> list[GridPass]:
    """One axis at a time, if that saves work or gives an idle device more of it. The width must go first."""
    pooled = [number for number in (2, 1, 0) if whole.axes[number].kernel > 1]
    taps = math.prod(axis.longest for axis in whole.axes)
    starved = taps > SHARING_THREADS[-1] * LONG_SUM and volume.planes * math.prod(whole.outputs) < FULL_DEVICE
    if len(pooled) < 2 or not (starved or whole.overlap > MOST_OVERLAP):
        return [whole]
    # An axis with one tap may still have a stride, so it joins the first pass.
    groups = [
        [number for number in range(3) if number not in pooled[1:]],
        *([number] for number in pooled[1:]),
    ]
    done = [[number for group in groups[:count] for number in group] for count in range(len(groups))]
    return list(map(whole.only, groups, done))


def _split(whole: GridPass, volume: Volume) -> list[GridPass]:
    """Cuts planes into parts until there are enough to fill the device, then reduces the parts likewise."""
    passes: list[GridPass] = []
    rest = whole
    while True:
        size = rest.axes[2].size
        sweep = _sweep(rest, volume, tracks=False)
        threads = volume.planes // volume.vector * sweep.width // sweep.run
        steps = ceil_divide(size, sweep.width)
        if steps <= LONG_SUM or 2 * threads > FULL_DEVICE:
            return [*passes, rest]
        part = max(ceil_divide(steps * threads, FULL_DEVICE * 4), 4) * 4 * sweep.width
        parts = ceil_divide(size, part)
        passes.append(GridPass((UNIT, UNIT, Axis(Kind.SLIDING, size, parts, part, part)), rest.weights))
        # The tags already say where each part's winner is.
        rest = GridPass((UNIT, UNIT, Axis(Kind.SLIDING, parts, 1, parts, parts)), (0, 0, 0))


def _sweep(each: GridPass, volume: Volume, tracks: bool) -> Sweep:
    _, height, width = each.axes
    threads, run = 1, 1
    if volume.channels == 1 and width.kind is not Kind.FRACTIONAL:
        if width.kind is Kind.SLIDING and width.dilation == 1:
            run = volume.run(width.size, width.kernel, width.stride, width.before)
        # Threads share a window when the next one is far away, as long as each keeps a few loads to itself.
        spacing = min(width.longest, ceil_divide(width.size, width.outputs))
        taps = math.prod(axis.longest for axis in each.axes)
        most = min(spacing // run, taps // (6 * run))
        threads = max(count for count in SHARING_THREADS if count <= max(most, 1))
    columns = min(ceil_divide(width.longest, threads * run), 4)
    # Unrolling rows around a loop over columns would merge out of row-major order.
    whole_rows = columns * threads * run >= width.longest
    loads = min(8, (16 if tracks else 32) // run)
    rows = floor_power_of_two(min(loads // columns, height.longest, 4)) if whole_rows else 1
    return Sweep(threads * run, run, rows, columns)


def _step(
    each: GridPass, whole: GridPass, volume: Volume, style: Style, patches: bool
) -> tuple[str, PassRunner]:
    """The strategy of a pass, and its launch, which takes (source, its tags, starts, result, its tags)."""
    finishes = each is not whole and not style.partial
    whole_numbers = whole.numbers(style) if finishes else None
    if patches and (patch := forward_patch(each.axes, volume, style)):
        numbers = each.numbers(style, unrolled=True), whole_numbers
        launch = Grid(
            pool_patches, volume, patch.counts, (each, whole), numbers, patch.style, *patch.constants
        )
        return "patches", lambda source, tags, _, *results: launch(source, tags, *results)

    sweep = _sweep(each, volume, style.tracks)
    longest = [axis.longest for axis in each.axes]
    # Fractional windows differ from channel to channel.
    vector = 1 if each.axes[2].kind is Kind.FRACTIONAL else volume.vector
    states = sweep.rows * sweep.columns * sweep.run * vector
    style = replace(
        style,
        vector=vector,
        lanes=lanes_for(states * (2 if style.tracks else 1), volume, sweep.width // sweep.run),
        compensated=not style.selects
        and math.prod(longest) > LONG_SUM * sweep.width * sweep.rows * sweep.columns,
    )
    limits = tuple(hide(count, axis == UNIT) for count, axis in zip(longest, each.axes, strict=True))
    launch = Grid(
        pool_windows,
        volume,
        each.outputs,
        (each, whole),
        (each.numbers(style), whole_numbers, limits),
        style,
        sweep,
    )
    return "windows", launch
