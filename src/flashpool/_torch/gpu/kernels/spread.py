"""Gradients that are constant over large parts of a plane, so that the work is little more than storing.

In the default layout a row of odd length starts off the vector boundary, and a lane that kept to one row
could store only one element at a time. So these lanes take `style.run` neighbours in memory, wherever rows
end. A row is at least that long, so a lane meets at most two.
"""

import triton
import triton.language as tl

from flashpool._torch.gpu.kernels.geometry import RationalAxis, covering, reveal_axes
from flashpool._torch.gpu.kernels.lanes import (
    Site,
    aligned,
    divide,
    find_site,
    first_elements,
    load_vector,
    offset_of,
    reveal,
    site_of,
    widen,
)
from flashpool._torch.gpu.kernels.reductions import add_share, average


@triton.jit
def _store_run(
    result: tl.tensor, first: tl.tensor, values: tl.tensor, last: Site, grid: tl.tuple, style: tl.constexpr
) -> None:
    """Only the tensor's very last lane may be cut short, and it alone stores its elements one by one."""
    pointers, values = widen(result + first, style.run), values.to(result.dtype.element_ty)
    tl.store(pointers, values, last.live)
    if style.run > 1:  # noqa: SIM102 (one test is static, the other is not)
        if tl.program_id(0) == tl.num_programs(0) - 1:
            counts = [reveal(count, style)[0] for count in grid]
            total = counts[0] * counts[1] * counts[2] * counts[3]
            tl.store(pointers, values, ~last.live & (widen(first, style.run) < total))


@triton.jit
def _plane_share(
    gradient: tl.tensor, witnesses: tl.tensor, site: Site, axes: tl.tuple, style: tl.constexpr
) -> tl.tuple:
    """The gradient of a site's plane, divided by any count, and its winner's entry or its norm."""
    plane = offset_of(site, (1, 1, 1), (0, 0, 0))
    portion = load_vector(gradient + plane, site.live, 0, style).to(style.work)
    if not style.selects:
        portion = average(portion, axes, (site.depth, site.row, site.row), style)
    if witnesses is None:
        return portion, portion
    else:
        return portion, load_vector(witnesses + plane, site.live, 0, style).to(style.tag)


@triton.jit(do_not_specialize=["first_program"])
def spread_planes(
    gradient: tl.tensor,
    witnesses: tl.tensor,
    input: tl.tensor,
    result: tl.tensor,
    first_program: tl.tensor,
    grid: tl.tuple,
    pass_axes: tl.tuple,
    style: tl.constexpr,
    straddles: tl.constexpr,
) -> None:
    """The backward of a window that is its whole plane, flattened to the width: one broadcast pass."""
    first = first_elements(first_program, style)
    site, axes = site_of(first, grid, style), reveal_axes(pass_axes, style)
    portion, witness = _plane_share(gradient, witnesses, site, axes, style)
    entry, zero = widen(site.column, style.run), tl.full((1, 1), 0, style.work)
    if straddles:
        last, size = site_of(first + (style.run - 1), grid, style), axes[2].size
        next_portion, next_witness = _plane_share(gradient, witnesses, last, axes, style)
        here = add_share(zero, portion, witness, entry, portion, style)
        beyond = add_share(zero, next_portion, next_witness, entry - size, portion, style)
        _store_run(result, first, tl.where(entry < size, here, beyond), last, grid, style)
    else:
        offset = aligned(offset_of(site, (1, 1, axes[2].size), (0, 0, site.column)), style.run)
        element = portion
        if input is not None:
            element = tl.load(widen(input + offset, style.run * style.vector), site.live, 0).to(style.work)
        total = add_share(zero, portion, witness, entry, element, style).to(result.dtype.element_ty)
        tl.store(widen(result + offset, style.run * style.vector), total, site.live)


# Along an adaptive axis, an element is in one window or in two neighbours. That cuts the axis into cells.
# Cell 2i is what window i has to itself, and cell 2i + 1 what it shares with the next. The mean's gradient is
# constant in each cell of a plane, so one kernel works it out for each cell and another copies it from there.


@triton.jit(do_not_specialize=["first_program"])
def sum_cells(
    gradient: tl.tensor,
    cells: tl.tensor,
    first_program: tl.tensor,
    grid: tl.tuple,
    pass_axes: tl.tuple,
    style: tl.constexpr,
    most: tl.constexpr,
) -> None:
    """`most` is how many windows a cell may be in along each axis."""
    site, axes = find_site(first_program, grid, style), reveal_axes(pass_axes, style)
    outputs = axes[0].outputs, axes[1].outputs, axes[2].outputs
    total = tl.full((style.lanes, 1), 0, style.work)
    for i in tl.static_range(tl.constexpr(most[0])):
        for j in tl.static_range(tl.constexpr(most[1])):
            for k in tl.static_range(tl.constexpr(most[2])):
                window = (site.depth >> 1) + i, (site.row >> 1) + j, (site.column >> 1) + k
                live = site.live & ((site.depth & i) == i) & ((site.row & j) == j) & ((site.column & k) == k)
                portion = tl.load(gradient + offset_of(site, outputs, window), live, 0).to(style.work)
                total += average(portion, axes, window, style)
    tl.store(cells + first_elements(first_program, style), total.to(cells.dtype.element_ty), site.live)


@triton.jit
def _cell(axis: RationalAxis, position: tl.tensor) -> tl.tensor:
    first, end = covering(axis, position, position)
    return first + end - 1


@triton.jit
def _row_of_cells(site: Site, axes: tl.tuple) -> tl.tensor:
    counts = 2 * axes[0].outputs - 1, 2 * axes[1].outputs - 1, 2 * axes[2].outputs - 1
    return offset_of(site, counts, (_cell(axes[0], site.depth), _cell(axes[1], site.row), 0))


@triton.jit(do_not_specialize=["first_program"])
def spread_cells(
    cells: tl.tensor,
    result: tl.tensor,
    first_program: tl.tensor,
    grid: tl.tuple,
    pass_axes: tl.tuple,
    style: tl.constexpr,
) -> None:
    """A run is no longer than a window, so it meets at most three cells."""
    first = first_elements(first_program, style)
    site, last = site_of(first, grid, style), site_of(first + (style.run - 1), grid, style)
    axes = reveal_axes(pass_axes, style)
    size, outputs = axes[2].step.number, axes[2].scale.number
    # On a scale where each element is `outputs` long, each window is `size` long.
    window = divide(site.column * outputs, axes[2].step)
    room = (window + 1) * size - site.column * outputs
    own_cell, has_next = _row_of_cells(site, axes) + 2 * window, window + 1 < outputs
    own = tl.load(cells + own_cell, site.live)
    shared = tl.load(cells + own_cell + 1, site.live & has_next)
    next_cell = tl.where(has_next, own_cell + 2, _row_of_cells(last, axes))
    following = tl.load(cells + next_cell, tl.where(has_next, site.live, last.live))
    starts = tl.arange(0, style.run)[None, :] * outputs
    values = tl.where(starts + outputs <= room, own, tl.where(starts < room, shared, following))
    _store_run(result, first, values, last, grid, style)
