"""Windows of any size and kind. A lane loops over the real elements of its window, or over its windows."""

import triton
import triton.language as tl

from flashpool._torch.gpu.kernels.geometry import (
    RationalAxis,
    count_starts_below,
    covering,
    find_tables,
    label,
    listed_span,
    real_taps,
    reveal_axes,
    span,
    spans_of,
    tap_at,
    window_with_tap,
)
from flashpool._torch.gpu.kernels.lanes import (
    aligned,
    find_site,
    load_vector,
    offset_of,
    reveal,
    store_vector,
    widen,
)
from flashpool._torch.gpu.kernels.reductions import (
    accumulate,
    add_share,
    add_with_carry,
    average,
    begin,
    finish,
    fold,
    merge,
    relabel,
)


@triton.jit
def _step(axis: RationalAxis, bounds: tl.tuple, number: tl.tensor, style: tl.constexpr) -> tl.tuple:
    """How many real elements a span has from its `number`-th on, and that one's position and label."""
    first, end = real_taps(axis, bounds[0], bounds[1])
    position = bounds[0] + (first + number) * axis.dilation
    return end - first - number, position, label(axis, first + number, position, style)


@triton.jit
def _load_state(
    source: tl.tensor,
    tags: tl.tensor,
    offset: tl.tensor,
    length: tl.constexpr,
    step: tl.tensor,
    live: tl.tensor,
    style: tl.constexpr,
) -> tl.tuple:
    pointers = widen(source + offset, length, step)
    if tags is None:
        return begin(tl.load(pointers, live, style.neutral).to(style.work), style)
    else:
        tag = tl.load(widen(tags + offset, length, step), live, style.empty_tag)
        return tl.load(pointers, live, style.empty_value).to(style.work), tag.to(style.tag)


@triton.jit(do_not_specialize=["first_program"])
def pool_windows(
    source: tl.tensor,
    source_tags: tl.tensor,
    starts: tl.tensor,
    result: tl.tensor,
    result_tags: tl.tensor,
    first_program: tl.tensor,
    grid: tl.tuple,
    pass_axes: tl.tuple,
    whole_axes: tl.tuple,
    longest: tl.tuple,
    style: tl.constexpr,
    sweep: tl.constexpr,
) -> None:
    """In the default layout a tile's columns are neighbouring taps, folded together at the end."""
    site = find_site(first_program, grid, style)
    axes = reveal_axes(pass_axes, style)
    depth, height, width = axes
    sizes = depth.size, height.size, width.size
    layers, rows, columns = reveal(longest, style)
    spans = spans_of(axes, starts, site)
    taps = tl.arange(0, sweep.width)[None, :]
    tap_labels = label(width, taps, taps * width.dilation, style)
    # The taps of one access are all real or all absent, and the compiler must see that to make it one.
    runs = aligned(taps, sweep.run)
    step = 1 if sweep.width == 1 else width.dilation

    zero = tl.full((style.lanes, style.vector * sweep.width), 0, style.work)
    carries = zero, zero
    total = (
        tl.full(zero.shape, style.empty_value, style.work),
        tl.full(zero.shape, style.empty_tag, style.tag),
    )
    for layer in range(layers):
        layers_left, front, front_label = _step(depth, spans[0], layer, style)
        for row in range(0, rows, sweep.rows):
            for column in range(0, columns, sweep.columns * sweep.width):
                # Several loads are in flight before the first is needed.
                states: tl.tuple = ()
                for down in tl.static_range(tl.constexpr(sweep.rows)):
                    rows_left, top, top_label = _step(height, spans[1], row + down, style)
                    for across in tl.static_range(
                        0, tl.constexpr(sweep.columns * sweep.width), tl.constexpr(sweep.width)
                    ):
                        taps_left, left, left_label = _step(width, spans[2], column + across, style)
                        live = site.live & (layers_left > 0) & (rows_left > 0) & (runs < taps_left)
                        offset = aligned(offset_of(site, sizes, (front, top, left)), sweep.run)
                        state = _load_state(source, source_tags, offset, zero.shape[1], step, live, style)
                        states += (relabel(state, front_label + top_label + left_label + tap_labels, style),)
                part = states[0]
                for number in tl.static_range(1, len(states)):
                    part = merge(part, states[number], style)
                total, carries = accumulate(total, carries, part, style)
    if sweep.width > 1:
        total = fold(total, style)

    at = site.depth, site.row, site.column
    if not style.partial:
        if whole_axes is not None:
            axes = reveal_axes(whole_axes, style)
        total = finish(total, axes, starts, site, style)
    outputs = depth.outputs, height.outputs, width.outputs
    store_vector(result, site, outputs, at, total[0], style.transposed, style)
    if result_tags is not None:
        store_vector(result_tags, site, outputs, at, total[1], False, style)


@triton.jit
def _candidate(
    axis: RationalAxis,
    table: tl.tensor,
    first: tl.tensor,
    position: tl.tensor,
    number: tl.tensor,
    live: tl.tensor,
    leaps: tl.constexpr,
) -> tl.tuple:
    """The `number`-th window that may cover a position, and its span, which is empty past the last window."""
    window = window_with_tap(axis, position, number) if leaps else first + number
    start, end = span(axis, window) if table is None else listed_span(axis, table, window, live)
    return window, start, tl.where(window < axis.outputs, end, start)


@triton.jit(do_not_specialize=["first_program"])
def gather_windows(
    gradient: tl.tensor,
    witnesses: tl.tensor,
    input: tl.tensor,
    starts: tl.tensor,
    result: tl.tensor,
    result_columns: tl.tensor,
    conflict: tl.tensor,
    first_program: tl.tensor,
    grid: tl.tuple,
    pass_axes: tl.tuple,
    most: tl.tuple,
    style: tl.constexpr,
    strip: tl.constexpr,
) -> None:
    """A lane owns a strip of rows in one column, and so loads and locates each window once for all of them.

    With `result_columns` this is the first half of a separable max or min. It sums the gradients of the
    windows whose winner is in a row, and records that winner's column. Windows over the same columns agree on
    it if the winners came from pooling. If they do not, `conflict` is set. Without `result_columns`, a
    `conflict` that is not set means that there is nothing to do.
    """
    if conflict is not None and result_columns is None:  # noqa: SIM102 (one test is static, the other is not)
        if tl.load(conflict) == 0:
            return
    site = find_site(first_program, grid, style)
    axes = reveal_axes(pass_axes, style)
    depth, height, width = axes
    sizes, outputs = (depth.size, height.size, width.size), (depth.outputs, height.outputs, width.outputs)
    top = site.row * strip.rows
    lowest, highest = (site.depth, top, site.column), (site.depth, top + (strip.rows - 1), site.column)

    tables = (None, None, None) if starts is None else find_tables(starts, axes, site)
    firsts: tl.tuple = ()
    counts: tl.tuple = ()
    for number in tl.static_range(3):
        if starts is None:
            firsts += (covering(axes[number], lowest[number], highest[number])[0],)
            counts += (reveal(most, style)[number],)
        else:
            first = count_starts_below(
                axes[number], tables[number], lowest[number] - axes[number].reach + 1, site.live
            )
            end = count_starts_below(axes[number], tables[number], highest[number] + 1, site.live)
            firsts += (first,)
            counts += (tl.max(tl.where(site.live, end - first, 0)),)

    zero = tl.full((style.lanes, style.vector), 0, style.work)
    clashes = zero != 0
    sums: tl.tuple = ()
    elements: tl.tuple = ()
    for row in tl.static_range(tl.constexpr(strip.rows)):
        sums += ((zero, zero, tl.full(zero.shape, -1, style.index)),)
        if input is None:
            elements += (zero,)
        else:
            pointer = input + offset_of(site, sizes, (site.depth, top + row, site.column))
            elements += (
                load_vector(pointer, site.live & (top + row < height.size), 0, style).to(style.work),
            )

    for i in range(counts[0]):
        front, start, end = _candidate(depth, tables[0], firsts[0], site.depth, i, site.live, strip.leaps[0])
        in_depth, tap = tap_at(depth, start, end, site.depth)
        front_label = label(depth, tap, site.depth, style)
        for j in range(counts[1]):
            upper, upper_start, upper_end = _candidate(
                height, tables[1], firsts[1], top, j, site.live, strip.leaps[1]
            )
            in_height = (upper_start < top + strip.rows) & (upper_start < upper_end)
            for k in range(counts[2]):
                side, side_start, side_end = _candidate(
                    width, tables[2], firsts[2], site.column, k, site.live, strip.leaps[2]
                )
                in_width, side_tap = tap_at(width, side_start, side_end, site.column)
                live = site.live & in_depth & in_height & in_width
                offset = offset_of(site, outputs, (front, upper, side))
                portion = load_vector(gradient + offset, live, 0, style).to(style.work)
                witness = portion
                if witnesses is not None:
                    witness = load_vector(witnesses + offset, live, style.empty_tag, style).to(style.tag)
                if not style.selects:
                    portion = average(portion, axes, (front, upper, side), style)
                # What is left of a winner's entry once the terms that the strip's rows share are taken away.
                entry = front_label + label(width, side_tap, site.column, style)
                rest = witness - entry if style.selects else witness
                updated: tl.tuple = ()
                for row in tl.static_range(tl.constexpr(strip.rows)):
                    total, carry, column = sums[row]
                    covers, row_tap = tap_at(height, upper_start, upper_end, top + row)
                    row_label = label(height, row_tap, top + row, style)
                    term = zero if style.compensated else total
                    if result_columns is None:
                        added = add_share(term, portion, rest, row_label, elements[row], style)
                        term = tl.where(covers, added, term)
                    else:
                        hit = live & covers & (rest >= row_label) & (rest < row_label + height.weight)
                        clashes |= hit & (column >= 0) & (column != rest - row_label)
                        term = tl.where(hit, term + portion, term)
                        column = tl.where(hit, rest - row_label, column)
                    total, carry = add_with_carry(total, carry, term) if style.compensated else (term, carry)
                    updated += ((total, carry, column),)
                sums = updated

    for row in tl.static_range(tl.constexpr(strip.rows)):
        at = site.depth, top + row, site.column
        store_vector(result, site, sizes, at, sums[row][0], False, style)
        if result_columns is not None:
            store_vector(result_columns, site, sizes, at, sums[row][2], False, style)
    if result_columns is not None:
        tl.store(conflict, 1, tl.max(clashes.to(tl.int32)) != 0)
