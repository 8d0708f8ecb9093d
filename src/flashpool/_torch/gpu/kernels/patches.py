"""Small sliding windows. A lane holds a patch of rows and columns in registers, and every loop is unrolled.

A cell is one position of a patch, for every lane and for a vector of channels. In the default layout a lane
loads neighbouring columns as one vector and takes it apart, which costs no instruction.
`schedules.py` works out the patch's shape and the tables that these kernels follow.
"""

import triton
import triton.language as tl

from flashpool._torch.gpu.kernels.geometry import RationalAxis, covering, label, reveal_axes, span, tap_at
from flashpool._torch.gpu.kernels.lanes import Site, aligned, find_site, offset_of, widen
from flashpool._torch.gpu.kernels.reductions import add_share, average, begin, finish, merge, relabel


@triton.jit
def _take_apart(tile: tl.tensor, length: tl.constexpr) -> tl.tuple:
    if length == 1:
        return (tile,)
    else:
        even, odd = tl.split(tl.reshape(tile, (tile.shape[0], length // 2, 2)))
        evens, odds = _take_apart(even, length // 2), _take_apart(odd, length // 2)
        cells: tl.tuple = ()
        for pair in tl.static_range(length // 2):
            cells += (evens[pair], odds[pair])
        return cells


@triton.jit
def _put_together(
    cells: tl.tuple, first: tl.constexpr, length: tl.constexpr, step: tl.constexpr = 1
) -> tl.tensor:
    if length == 1:
        return cells[first]
    else:
        even = _put_together(cells, first, length // 2, 2 * step)
        odd = _put_together(cells, first + step, length // 2, 2 * step)
        return tl.reshape(tl.join(even, odd), (even.shape[0], length))


@triton.jit
def _inside(position: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (position >= 0) & (position < size)


@triton.jit
def _load_row(
    tensor: tl.tensor,
    site: Site,
    sizes: tl.tuple,
    at: tl.tuple,
    other: tl.constexpr,
    dtype: tl.constexpr,
    style: tl.constexpr,
    row: tl.constexpr,
) -> tl.tuple:
    """The cells of a row. A run is aligned and the width is a multiple of it, so none straddles an edge."""
    live = site.live & _inside(at[0], sizes[0]) & _inside(at[1], sizes[1])
    origin = tensor + aligned(offset_of(site, sizes, at), row.alignment)
    cells: tl.tuple = ()
    for run in tl.static_range(len(row.columns)):
        pointers = widen(origin + row.columns[run] * site.channels, row.lengths[run] * style.vector)
        tile = tl.load(pointers, live & _inside(at[2] + row.columns[run], sizes[2]), other)
        cells += _take_apart(tile.to(dtype), row.lengths[run])
    return cells


@triton.jit
def _store_row(
    tensor: tl.tensor,
    site: Site,
    sizes: tl.tuple,
    at: tl.tuple,
    cells: tl.tuple,
    transposed: tl.constexpr,
    style: tl.constexpr,
    row: tl.constexpr,
) -> None:
    step = sizes[0] * sizes[1] * sizes[2] if transposed else 1
    origin = tensor + aligned(offset_of(site, sizes, at, transposed), row.alignment)
    for column in tl.static_range(0, len(cells), tl.constexpr(row.alignment)):
        first = origin + (column if transposed else column * site.channels)
        tl.store(
            widen(first, row.alignment * style.vector, step),
            _put_together(cells, column, row.alignment).to(tensor.dtype.element_ty),
            site.live & (at[1] < sizes[1]) & (at[2] + column < sizes[2]),
        )


@triton.jit
def _slide(
    cells: tl.tuple, axis: RationalAxis, start: tl.tensor, style: tl.constexpr, plan: tl.constexpr
) -> tl.tuple:
    """The states of a lane's windows along one axis, from the states of its cells, the first at `start`."""
    states: tl.tuple = ()
    for cell in tl.static_range(len(cells)):
        # Windows share partial results, so a tap is counted from the patch's start and corrected below.
        states += (relabel(cells[cell], label(axis, cell // plan.dilation, start + cell, style), style),)
    for step in tl.static_range(len(plan.earlier)):
        states += (merge(states[plan.earlier[step]], states[plan.later[step]], style),)
    results: tl.tuple = ()
    for window in tl.static_range(tl.constexpr(plan.count)):
        correction = label(axis, -(window * plan.stride // plan.dilation), 0, style)
        results += (relabel(states[plan.results[window]], correction, style),)
    return results


@triton.jit
def _load_states(
    source: tl.tensor,
    tags: tl.tensor,
    site: Site,
    sizes: tl.tuple,
    at: tl.tuple,
    style: tl.constexpr,
    row: tl.constexpr,
) -> tl.tuple:
    if tags is None:
        return [
            begin(cell, style)
            for cell in _load_row(source, site, sizes, at, style.neutral, style.work, style, row)
        ]
    else:
        values = _load_row(source, site, sizes, at, style.empty_value, style.work, style, row)
        labels = _load_row(tags, site, sizes, at, style.empty_tag, style.tag, style, row)
        states: tl.tuple = ()
        for cell in tl.static_range(len(values)):
            states += ((values[cell], labels[cell]),)
        return states


@triton.jit(do_not_specialize=["first_program"])
def pool_patches(
    source: tl.tensor,
    source_tags: tl.tensor,
    result: tl.tensor,
    result_tags: tl.tensor,
    first_program: tl.tensor,
    grid: tl.tuple,
    pass_axes: tl.tuple,
    whole_axes: tl.tuple,
    style: tl.constexpr,
    deep: tl.constexpr,
    down: tl.constexpr,
    across: tl.constexpr,
    read: tl.constexpr,
    written: tl.constexpr,
) -> None:
    """Reduces along the width, then the height, then the depth, which keeps the first maximum first."""
    site = find_site(first_program, grid, style)
    axes = reveal_axes(pass_axes, style)
    depth, height, width = axes
    sizes = depth.size, height.size, width.size
    top, left = site.row * down.count, site.column * across.count
    front_start, top_start, left_start = (
        span(depth, site.depth)[0],
        span(height, top)[0],
        span(width, left)[0],
    )

    layers: tl.tuple = ()
    for layer in tl.static_range(tl.constexpr(deep.cells)):
        rows: tl.tuple = ()
        for row in tl.static_range(tl.constexpr(down.cells)):
            at = front_start + layer, top_start + row, left * across.stride
            cells = _load_states(source, source_tags, site, sizes, at, style, read)
            rows += (
                _slide(cells[read.skipped : read.skipped + across.cells], width, left_start, style, across),
            )
        columns: tl.tuple = ()
        for column in tl.static_range(tl.constexpr(across.count)):
            columns += (_slide([states[column] for states in rows], height, top_start, style, down),)
        layers += (columns,)

    if whole_axes is not None:
        axes = reveal_axes(whole_axes, style)
    outputs = depth.outputs, height.outputs, width.outputs
    for row in tl.static_range(tl.constexpr(down.count)):
        results: tl.tuple = ()
        for column in tl.static_range(tl.constexpr(across.count)):
            state = _slide([states[column][row] for states in layers], depth, front_start, style, deep)[0]
            if not style.partial:
                window = Site(
                    site.live, site.outer, site.depth, top + row, left + column, site.channel, site.channels
                )
                state = finish(state, axes, None, window, style)
            results += (state,)
        at = site.depth, top + row, left
        _store_row(result, site, outputs, at, [pair[0] for pair in results], style.transposed, style, written)
        if result_tags is not None:
            _store_row(result_tags, site, outputs, at, [pair[1] for pair in results], False, style, written)


@triton.jit
def _load_windows(
    gradient: tl.tensor,
    witnesses: tl.tensor,
    site: Site,
    axes: tl.tuple,
    at: tl.tuple,
    style: tl.constexpr,
    row: tl.constexpr,
) -> tl.tuple:
    """The (gradient, witness) of each window in a row. One that does not exist gives nothing."""
    outputs = axes[0].outputs, axes[1].outputs, axes[2].outputs
    gradients = _load_row(gradient, site, outputs, at, 0, style.work, style, row)
    seen = gradients
    if witnesses is not None:
        seen = _load_row(witnesses, site, outputs, at, style.empty_tag, style.tag, style, row)
    windows: tl.tuple = ()
    for cell in tl.static_range(tl.constexpr(row.skipped), len(gradients)):
        portion = gradients[cell]
        if not style.selects:
            portion = average(portion, axes, (at[0], at[1], at[2] + row.columns[0] + cell), style)
        windows += ((portion, seen[cell]),)
    return windows


@triton.jit
def _add_row(
    totals: tl.tuple,
    windows: tl.tuple,
    elements: tl.tuple,
    entry: tl.tensor,
    width: RationalAxis,
    left: tl.tensor,
    style: tl.constexpr,
    across: tl.constexpr,
) -> tl.tuple:
    """Adds to each cell of a row its shares of a row of windows."""
    updated: tl.tuple = ()
    for column in tl.static_range(len(totals)):
        total = totals[column]
        for side in tl.static_range(len(across.taps[column])):
            if across.taps[column][side] >= 0:
                portion, witness = windows[side]
                own = entry + label(width, across.taps[column][side], left + column, style)
                total = add_share(total, portion, witness, own, elements[column], style)
        updated += (total,)
    return updated


@triton.jit(do_not_specialize=["first_program"])
def gather_patches(
    gradient: tl.tensor,
    witnesses: tl.tensor,
    input: tl.tensor,
    result: tl.tensor,
    first_program: tl.tensor,
    grid: tl.tuple,
    pass_axes: tl.tuple,
    style: tl.constexpr,
    layers: tl.constexpr,
    down: tl.constexpr,
    across: tl.constexpr,
    read: tl.constexpr,
    written: tl.constexpr,
) -> None:
    """A patch spans whole strides, so which tap of which window falls on each of its cells is a constant."""
    site = find_site(first_program, grid, style)
    axes = reveal_axes(pass_axes, style)
    depth, height, width = axes
    sizes = depth.size, height.size, width.size
    top, left = site.row * down.cells, site.column * across.cells

    zeros: tl.tuple = ()
    for _ in tl.static_range(tl.constexpr(across.cells)):
        zeros += (tl.full((style.lanes, style.vector), 0, style.work),)
    totals: tl.tuple = ()
    elements: tl.tuple = ()
    for row in tl.static_range(tl.constexpr(down.cells)):
        totals += (zeros,)
        at = site.depth, top + row, left
        elements += (
            zeros if input is None else _load_row(input, site, sizes, at, 0, style.work, style, written),
        )

    first_window = covering(depth, site.depth, site.depth)[0]
    for layer in tl.static_range(layers):
        start, end = span(depth, first_window + layer)
        covers, tap = tap_at(depth, start, end, site.depth)
        # No window has the number -1, so its loads are masked.
        front = tl.where(covers, first_window + layer, -1)
        for upper in tl.static_range(len(down.taps[0])):
            at = front, site.row * down.count + down.low + upper, site.column * across.count
            windows = _load_windows(gradient, witnesses, site, axes, at, style, read)
            updated: tl.tuple = ()
            for row in tl.static_range(len(totals)):
                sums = totals[row]
                if down.taps[row][upper] >= 0:
                    entry = label(depth, tap, site.depth, style) + label(
                        height, down.taps[row][upper], top + row, style
                    )
                    sums = _add_row(sums, windows, elements[row], entry, width, left, style, across)
                updated += (sums,)
            totals = updated

    for row in tl.static_range(len(totals)):
        _store_row(result, site, sizes, (site.depth, top + row, left), totals[row], False, style, written)
