"""The formulas of `_core.geometry`, which a Triton kernel cannot call. A test holds the two together.

Sliding and adaptive axes are one kind here. Window `i` runs from `i * step` to `i * step + reach`, both
divided by `scale` and rounded outwards, less the padding. A sliding axis has a scale of 1, at no cost.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashpool._torch.gpu.kernels.lanes import Divisor, Site, divide, reveal


class RationalAxis(NamedTuple):
    step: Divisor
    scale: Divisor
    size: tl.tensor
    outputs: tl.tensor
    reach: tl.tensor
    before: tl.tensor
    after: tl.tensor
    dilation: tl.tensor
    weight: tl.tensor  # of this axis in a winner's entry


@triton.jit
def reveal_axes(axes: tl.tuple, style: tl.constexpr) -> tl.tuple:
    return [
        RationalAxis(
            Divisor(*reveal(axis[0], style)), Divisor(*reveal(axis[1], style)), *reveal(axis[2], style)
        )
        for axis in axes
    ]


@triton.jit
def span(axis: RationalAxis, window: tl.tensor) -> tl.tuple:
    """The half-open range of positions from a window's first tap to its last, padding included."""
    scaled = window * axis.step.number
    end = divide(scaled + axis.reach + axis.scale.number - 1, axis.scale)
    return divide(scaled, axis.scale) - axis.before, end - axis.before


@triton.jit
def _taps_within(axis: RationalAxis, distance: tl.tensor) -> tl.tensor:
    return (tl.maximum(distance, 0) + axis.dilation - 1) // axis.dilation


@triton.jit
def real_taps(axis: RationalAxis, start: tl.tensor, end: tl.tensor) -> tl.tuple:
    """The half-open range of a span's taps that fall on real elements."""
    return _taps_within(axis, -start), _taps_within(axis, tl.minimum(end, axis.size) - start)


@triton.jit
def tap_at(axis: RationalAxis, start: tl.tensor, end: tl.tensor, position: tl.tensor) -> tl.tuple:
    """Whether a span has a tap at a position, and which."""
    tap = (position - start) // axis.dilation
    return (start <= position) & (position < end) & (start + tap * axis.dilation == position), tap


@triton.jit
def label(axis: RationalAxis, tap: tl.tensor, position: tl.tensor, style: tl.constexpr) -> tl.tensor:
    """This axis's term in the winner's entry that names an element."""
    return (tap if style.by_tap else position) * axis.weight


@triton.jit
def first_label(axis: RationalAxis, start: tl.tensor, style: tl.constexpr) -> tl.tensor:
    """The label of a window's first real element."""
    tap = _taps_within(axis, -start)
    return label(axis, tap, start + tap * axis.dilation, style)


@triton.jit
def divisor_factor(axis: RationalAxis, window: tl.tensor, style: tl.constexpr) -> tl.tensor:
    """This axis's factor in what a sum is divided by. It is never zero, even past the last window."""
    start, end = span(axis, window)
    if style.count_padding:
        count = _taps_within(axis, tl.minimum(end, axis.size + axis.after) - start)
    else:
        first, last = real_taps(axis, start, end)
        count = last - first
    factor = tl.maximum(count, 1).to(style.work)
    if style.reduction == "norm":
        # A partial window is inflated to a whole one.
        kernel = _taps_within(axis, axis.reach)
        factor = tl.where(count == kernel, 1, factor / kernel.to(style.work))
    return factor


@triton.jit
def covering(axis: RationalAxis, first: tl.tensor, last: tl.tensor) -> tl.tuple:
    """The half-open range of windows that span any position from `first` to `last`."""
    lowest = (first + axis.before) * axis.scale.number - axis.reach + axis.step.number
    highest = (last + axis.before + 1) * axis.scale.number + axis.step.number - 1
    return divide(tl.maximum(lowest, 0), axis.step), tl.minimum(divide(highest, axis.step), axis.outputs)


@triton.jit
def window_with_tap(axis: RationalAxis, position: tl.tensor, number: tl.tensor) -> tl.tensor:
    """The only window that can hold a position as its `number`-th tap, counting down from the last possible.

    Where the dilation exceeds the stride this skips the windows that step over the position.
    """
    padded = position + axis.before
    tap = tl.minimum(padded, axis.reach - 1) // axis.dilation - number
    return divide(padded - tap * axis.dilation + axis.step.number - 1, axis.step)


# Fractional windows. `tables` is None for the other kinds.


@triton.jit
def find_tables(starts: tl.tensor, axes: tl.tuple, site: Site) -> tl.tuple:
    """For each axis, where the starts of a lane's plane are."""
    plane = site.outer * site.channels + site.channel
    table = starts + plane * (axes[0].outputs + axes[1].outputs + axes[2].outputs)
    return table, table + axes[0].outputs, table + axes[0].outputs + axes[1].outputs


@triton.jit
def listed_span(axis: RationalAxis, table: tl.tensor, window: tl.tensor, live: tl.tensor) -> tl.tuple:
    """A fractional window's span, which lies within the axis whatever the table holds."""
    start = tl.load(table + window, live & (window < axis.outputs), 0).to(window.dtype)
    start = tl.minimum(tl.maximum(start, 0), axis.size - axis.reach)
    return start, start + axis.reach


@triton.jit
def count_starts_below(axis: RationalAxis, table: tl.tensor, limit: tl.tensor, live: tl.tensor) -> tl.tensor:
    """A binary search, since starts never decrease."""
    count = limit * 0
    remaining = axis.outputs
    while remaining > 0:
        probe = count + (remaining + 1) // 2
        count = tl.where(tl.load(table + probe - 1, live, 0) < limit, probe, count)
        remaining = remaining // 2
    return count


@triton.jit
def spans_of(axes: tl.tuple, starts: tl.tensor, site: Site) -> tl.tuple:
    """Along each axis, the span of the window at a site."""
    at = site.depth, site.row, site.column
    spans: tl.tuple = ()
    for number in tl.static_range(3):
        if starts is None:
            spans += (span(axes[number], at[number]),)
        else:
            spans += (
                listed_span(axes[number], find_tables(starts, axes, site)[number], at[number], site.live),
            )
    return spans
