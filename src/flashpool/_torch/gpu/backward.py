"""Gradients by gathering: each element is written once, by one lane, from the windows that can cover it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import triton.language as tl

from flashpool._core.contract import Plan
from flashpool._core.geometry import UNIT, Axis, Kind, ceil_divide
from flashpool._core.reductions import Mean, Norm
from flashpool._core.windows.problem import WindowProblem
from flashpool._torch.gpu import forward
from flashpool._torch.gpu.forward import LONG_SUM, MOST_OVERLAP, Tensor
from flashpool._torch.gpu.kernels.patches import gather_patches
from flashpool._torch.gpu.kernels.spread import spread_cells, spread_planes, sum_cells
from flashpool._torch.gpu.kernels.windows import gather_windows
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
from flashpool._torch.gpu.schedules import backward_patch

STRIP_SUMS = 32  # in a thread
LEAST_CELL = 4  # the elements for each cell that repay writing the cells and reading them back


@dataclass(frozen=True)
class Strip(Constants):
    """How `gather_windows` moves: the rows of a lane, and the axes along which it goes from tap to tap."""

    rows: int
    leaps: tuple[bool, ...]


def plan(problem: WindowProblem) -> Plan:
    """The plan takes (gradient, winners, input, starts, result)."""
    gather = _gather(problem)
    if not isinstance(problem.reduction, Norm):
        return gather
    # Only the input was kept, so the norms are computed again, and this time not rounded.
    pool = forward.plan(problem._replace(result_layout=problem.layout), with_winners=False).run
    new_norms = Volume.of(problem).scratch([axis.outputs for axis in problem.axes], work_dtype(problem.dtype))

    def run(gradient: Tensor, _: Tensor, input: Tensor, starts: Tensor, result: Tensor) -> None:
        norms = new_norms()
        pool(input, starts, norms, None)
        gather.run(gradient, norms, input, starts, result)

    return Plan(gather.kernel, run)


def _gather(problem: WindowProblem) -> Plan:
    volume, style = Volume.of(problem), style_of(problem)
    if axes := flattened(problem):
        return _spread(GridPass.over(axes, by_tap=False), volume, replace(style, by_tap=False))
    whole = GridPass.over(problem.axes, style.by_tap)
    if cells := _cells(problem, volume, style):
        return cells
    upper, across = whole.only((0, 1), done=(2,)), whole.only((2,), done=())
    # An element's share of a norm does not factor into axes.
    if not isinstance(problem.reduction, Norm) and whole.overlap > max(
        MOST_OVERLAP, upper.overlap, across.overlap
    ):
        return _separable(problem, whole, upper, across, volume, style)
    return _direct(whole, whole, volume, style)


def _spread(whole: GridPass, volume: Volume, style: Style) -> Plan:
    plane = whole.sizes[2]
    run = volume.run(plane)
    # A norm's gradient reads the input, and so keeps to runs that end with their plane.
    straddles = volume.channels == 1 and run < volume.widest <= plane and style.reduction != "norm"
    run = volume.widest if straddles else run
    style = replace(style, vector=volume.vector, run=run, lanes=lanes_for(run * volume.vector, volume))
    launch = Grid(spread_planes, volume, whole.sizes, (whole,), (whole.numbers(style),), style, straddles)
    return Plan(
        "planes", lambda gradient, witnesses, input, _, result: launch(gradient, witnesses, input, result)
    )


def _cells(problem: WindowProblem, volume: Volume, style: Style) -> Plan | None:
    """For a mean whose windows are large, and share out each axis as adaptive ones do."""
    counts = [2 * axis.outputs - 1 for axis in problem.axes]
    run = min(volume.widest, floor_power_of_two(problem.axes[2].size // problem.axes[2].outputs))
    if not (
        isinstance(problem.reduction, Mean)
        and volume.channels == 1
        and all(map(_shares_out, problem.axes))
        and LEAST_CELL * math.prod(counts) <= problem.input_plane
        and run > 1
        and not backward_patch(problem.axes, volume, style)
    ):
        return None
    depth, height, width = (
        axis if axis == UNIT else Axis(Kind.ADAPTIVE, axis.size, axis.outputs, axis.kernel)
        for axis in problem.axes
    )
    whole = GridPass.over((depth, height, width), by_tap=False)
    numbers, most = (whole.numbers(style),), tl.constexpr(tuple(1 + (axis != UNIT) for axis in whole.axes))
    style = replace(style, lanes=lanes_for(run, volume))
    add_up = Grid(sum_cells, volume, counts, (whole,), numbers, style, most)
    spread = Grid(spread_cells, volume, whole.sizes, (whole,), numbers, replace(style, run=run))
    new_cells = volume.scratch(counts, problem.dtype)

    def launch(gradient: Tensor, _: Tensor, __: Tensor, ___: Tensor, result: Tensor) -> None:
        cells = new_cells()
        add_up(gradient, cells)
        spread(cells, result)

    return Plan("cells", launch)


def _shares_out(axis: Axis) -> bool:
    """Whether the windows are those of adaptive pooling, and no more than the elements."""
    if axis.kind is Kind.SLIDING:
        is_tiled = (axis.before, axis.dilation, axis.outputs * axis.kernel) == (0, 1, axis.size)
        return is_tiled and (axis.stride == axis.kernel or axis.outputs == 1)
    return axis.kind is Kind.ADAPTIVE and axis.outputs <= axis.size


def _separable(
    problem: WindowProblem, whole: GridPass, upper: GridPass, across: GridPass, volume: Volume, style: Style
) -> Plan:
    """Gathers along depth and height, then along the width. See `gather_windows` for max and min."""
    first = _windows(upper, whole, volume, style)
    # An overriding divisor is applied once.
    second = _direct(across, whole, volume, replace(style, divisor=style.divisor and 1)).run
    again = _windows(whole, whole, volume, style)
    new_sums = volume.scratch(upper.sizes, work_dtype(problem.dtype))
    new_columns = volume.scratch(upper.sizes, problem.winners.dtype)

    def run(gradient: Tensor, winners: Tensor, _: Tensor, __: Tensor, result: Tensor) -> None:
        sums = new_sums()
        columns = None if winners is None else new_columns()
        conflict = None if winners is None else volume.flag()
        first(gradient, winners, None, None, sums, columns, conflict)
        second(sums, columns, None, None, result)
        if winners is not None:
            # The device reads the flag, so the host does not wait for it.
            again(gradient, winners, None, None, result, None, conflict)

    return Plan("separable", run)


def _direct(each: GridPass, whole: GridPass, volume: Volume, style: Style) -> Plan:
    if patch := backward_patch(each.axes, volume, style):
        numbers = (each.numbers(style, unrolled=True),)
        launch = Grid(
            gather_patches, volume, patch.counts, (each, whole), numbers, patch.style, *patch.constants
        )
        return Plan(
            "patches",
            lambda gradient, witnesses, input, _, result: launch(gradient, witnesses, input, result),
        )
    windows = _windows(each, whole, volume, style)
    return Plan("windows", lambda *tensors: windows(*tensors, None, None))


def _windows(each: GridPass, whole: GridPass, volume: Volume, style: Style) -> Callable[..., None]:
    depth, height, width = each.axes
    vector = 1 if width.kind is Kind.FRACTIONAL else volume.vector
    leaps = tuple(axis.dilation > axis.stride for axis in each.axes)
    # A partial pass holds two registers for each sum.
    sums = STRIP_SUMS if each is whole else STRIP_SUMS // 2
    # Rows that share no window gain only a cheaper start, which a long loop outweighs.
    alone = leaps[1] or height == UNIT or (height.kernel == 1 and each.overlap > 2)
    rows = 1 if alone else min(sums // vector, 8)
    most = [_most_windows(*pair) for pair in zip(each.axes, (1, rows, 1), strict=True)]
    style = replace(style, vector=vector, compensated=math.prod(most) > 2 * LONG_SUM)
    limits = tuple(hide(count, axis == UNIT) for count, axis in zip(most, each.axes, strict=True))
    counts = depth.size, ceil_divide(height.size, rows), width.size
    numbers = each.numbers(style), limits
    return Grid(gather_windows, volume, counts, (each, whole), numbers, style, Strip(rows, leaps))


def _most_windows(axis: Axis, length: int) -> int:
    """A bound on the candidates for `length` neighbouring elements."""
    if axis.kind is Kind.ADAPTIVE:
        most = ceil_divide(length * axis.outputs + axis.size - math.gcd(axis.size, axis.outputs), axis.size)
    elif axis.kind is Kind.FRACTIONAL:
        # The kernel finds the true count.
        most = axis.kernel + length - 1
    elif axis.dilation > axis.stride:
        return int(min(axis.kernel, ceil_divide(axis.size + axis.before, axis.dilation)))
    else:
        most = ceil_divide(axis.extent + length - 1, axis.stride)
    return int(min(most, axis.outputs))
