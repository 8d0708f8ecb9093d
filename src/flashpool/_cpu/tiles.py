"""Cuts a problem into tiles that are staged in scratch memory, if no kernel can read its input where it lies.

That is so with a padding mode, and with strides that are not a `View`'s. A tile is a small dense problem of
its own, whose padding has been filled in. So any kernel serves it, and none needs to know of either.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from flashpool._core.dtypes import DType
from flashpool._core.forms import Layout
from flashpool._core.geometry import UNIT, Axis, Kind, ceil_divide, sliding
from flashpool._core.reductions.reading import lacks_empty
from flashpool._core.windows.border import Border
from flashpool._core.windows.operands import INPUT, VALID
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.problem import WindowProblem
from flashpool._core.windows.validation import has_habits_of_pytorch
from flashpool._core.windows.winners import MOST_TAPS_IN_A_BYTE
from flashpool._cpu import staging
from flashpool._cpu.recipes import Recipe, Step, Variant
from flashpool._cpu.staging import Cut, Result, Source
from flashpool._jit.launch import Fixed

TILE_BYTES, SMALLEST_TILE_BYTES, LARGEST_TILE_BYTES = 256 * 1024, 32 * 1024, 4 * 2**20
"""A tile should stay in the second-level cache. It grows beyond that rather than be mostly halo."""
FEWEST_TASKS = 8
ROW_BYTES = 256
"""Starting a row costs about as much as copying so many bytes of it."""


def recipe(
    operation: Operation, problem: WindowProblem, variant: Variant, on_tile: Callable[[WindowProblem], Recipe]
) -> Recipe | None:
    """None for the habits of PyTorch's functions that depend on where a window lies in its plane."""
    reduction, has_winners = problem.reduction, operation is Operation.POOL_WITH_WINNERS
    slides = all(axis.kind is Kind.SLIDING for axis in problem.axes)
    if not slides or has_habits_of_pytorch(reduction) or problem.result_layout is not problem.layout:
        return None
    channels = problem.channels if problem.layout is Layout.CHANNELS_LAST else 1
    images = problem.batch * problem.channels // channels
    axes = [_untouched(images), *problem.axes, _untouched(channels)]
    may_cut = _cuts_that_keep_winners(problem, axes) if has_winners else [True] * len(axes)
    counts = _tile_outputs(axes, may_cut, problem.dtype.itemsize + (problem.valid is not None))
    parts = [_part(axis, count) for axis, count in zip(axes, counts, strict=True)]
    # Padding that does not count lies differently in each tile, so there a mask stands for it.
    is_masked = problem.valid is not None or any(map(_loses_padding, axes, counts))
    planes, (_, depth, height, width, _) = (counts[0], counts[4]), parts
    tile = problem._replace(
        reduction=replace(reduction, masked=is_masked),
        axes=(depth, height, width),
        planes=planes,
        border=None,
        valid=(*planes, *(axis.size for axis in parts[4 - problem.rank : 4])) if is_masked else None,
    )
    if is_masked and lacks_empty(reduction, problem.dtype):  # Then no window is empty.
        tile = tile._replace(reduction=replace(tile.reduction, empty=0.0))
    inner, cuts = on_tile(tile.in_simplest_layout()), _cuts(axes, parts, problem.border)
    results = [Result(problem.pooled_dtype, problem.pooled_dtype)]
    results += [_winners(problem, tile)] if has_winners else []
    launch = staging.launch(inner, cuts, _sources(problem, variant, is_masked), results)
    return Recipe((Step(inner.name, launch),), has_exact_variant=inner.has_exact_variant)


def _cuts_that_keep_winners(problem: WindowProblem, axes: Sequence[Axis]) -> list[bool]:
    """Along which axes a tile's winners are the problem's, but for a number that is added to them all."""
    if problem.winners.by_tap:  # The mask that stands for padding takes up an entry.
        has_room = problem.may_be_empty or problem.taps < MOST_TAPS_IN_A_BYTE
        return [has_room or not axis.is_padded for axis in axes]
    outermost = next((number for number in (1, 2) if axes[number].size > 1), 3)
    return [number in (0, outermost, 4) for number in range(len(axes))]


def _winners(problem: WindowProblem, tile: WindowProblem) -> Result:
    whole = problem.winners
    return Result(whole.dtype, tile.winners.dtype, None if whole.by_tap else whole.weights)


def _untouched(size: int) -> Axis:
    return UNIT._replace(size=size, outputs=size)


def _loses_padding(axis: Axis, count: int) -> bool:
    return count < axis.outputs and axis.is_padded


def _part(axis: Axis, count: int) -> Axis:
    """The axis of a tile that has so many of its windows."""
    if count == axis.outputs:
        return axis
    return sliding(
        (count - 1) * axis.stride + axis.extent, axis.kernel, axis.stride, 0, 0, axis.dilation, False
    )


def _tile_outputs(axes: Sequence[Axis], may_cut: Sequence[bool], itemsize: int) -> list[int]:
    """Halves the axis that costs least to halve, for as long as the tile is too large."""

    def measure(counts: Sequence[int]) -> tuple[int, float]:
        """The bytes of a tile, and what it costs to stage all the tiles."""
        sizes = [_part(axis, count).size for axis, count in zip(axes, counts, strict=True)]
        tiles = math.prod(
            [ceil_divide(axis.outputs, count) for axis, count in zip(axes, counts, strict=True)]
        )
        run = sizes[4] * itemsize * (sizes[3] if counts[4] == axes[4].outputs else 1)
        size = math.prod(sizes) * itemsize
        return size, tiles * size * (1 + ROW_BYTES / run) * (
            2 if any(map(_loses_padding, axes, counts)) else 1
        )

    counts = [axis.outputs for axis in axes]
    whole, least = measure(counts)
    size = whole
    while size > TILE_BYTES or (size > SMALLEST_TILE_BYTES and size * FEWEST_TASKS > whole):
        halves = [
            [*counts[:number], ceil_divide(count, 2), *counts[number + 1 :]]
            for number, count in enumerate(counts)
            if count > 1 and may_cut[number]
        ]
        best = min(halves, key=lambda half: measure(half)[1], default=None)
        if best is None:
            break
        smaller_size, cost = measure(best)
        if cost > least * (1.15 if size <= TILE_BYTES else 1.6 if size <= LARGEST_TILE_BYTES else 6):
            break
        counts, size = best, smaller_size
    return counts


def _cuts(axes: Sequence[Axis], parts: Sequence[Axis], border: Border | None) -> tuple[Cut, ...]:
    modes, margins = ((), ()) if border is None else border[:2]
    missing = 4 - len(modes)
    borders = zip([*[None] * missing, *modes, None], [*[(0, 0)] * missing, *margins, (0, 0)], strict=True)
    return tuple(
        Cut.of(axis, part, mode, *pair) for axis, part, (mode, pair) in zip(axes, parts, borders, strict=True)
    )


def _sources(problem: WindowProblem, variant: Variant, is_masked: bool) -> list[Source]:
    shape, dense, *_ = problem.form(INPUT)
    strides = [variant.strides or dense]
    if problem.valid is not None:
        own = problem.form(VALID).strides
        strides.append(tuple(0 if size == 1 else each for size, each in zip(problem.valid, own, strict=True)))
    fill = 0 if problem.border is None else problem.border.fill
    kinds = (DType.uint8 if problem.dtype is DType.bool else problem.dtype, fill), (DType.uint8, Fixed(1))
    sources = [_source(problem, shape, each, *kind) for each, kind in zip(strides, kinds, strict=False)]
    return sources + [Source(DType.uint8, Fixed(1))] * (is_masked and problem.valid is None)


def _source(
    problem: WindowProblem, shape: Sequence[int], strides: Sequence[int], dtype: DType, fill: float
) -> Source:
    dimensions = list(zip(shape, strides, strict=True))
    images, plane = dimensions[: len(problem.planes)], dimensions[len(problem.planes) :]
    channels = images.pop() if problem.layout is Layout.CHANNELS_LAST else (1, 0)
    return Source.of(dtype, fill, images, [*[(1, 0)] * (3 - problem.rank), *plane, channels])
