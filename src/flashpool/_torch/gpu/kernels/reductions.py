"""Max, min, mean and norm as one interface, so that each strategy is written once.

The state of any set of elements is a pair (value, tag):

    max, min   the winner, and its entry if one is wanted
    mean       the sum and, if that can overflow, the sum of the elements over `SHRINKAGE`
    norm       the sum of (x / tag)^p, and the magnitude that dominates it, so that no power overflows

`tl.max` and a plain `tl.maximum` drop NaN, so the reductions handle it themselves.
"""

import triton
import triton.language as tl

from flashpool._torch.gpu.kernels.geometry import divisor_factor, first_label, spans_of
from flashpool._torch.gpu.kernels.lanes import Site

SHRINKAGE = tl.constexpr(2.0**64)  # more than the elements of any window


@triton.jit
def _raise_magnitude(magnitude: tl.tensor, power: tl.constexpr) -> tl.tensor:
    if power == 0:
        return tl.full(magnitude.shape, 1, magnitude.dtype)
    elif power == 1:
        return magnitude
    elif power == 0.5:
        return tl.sqrt(magnitude)
    elif power < 0:
        return _raise_magnitude(1 / magnitude, -power)
    elif power > 16 or power % 0.5 != 0:
        return tl.exp2(tl.log2(magnitude) * power)
    else:
        return magnitude * _raise_magnitude(magnitude, power - 1)


@triton.jit
def raise_to(base: tl.tensor, power: tl.constexpr) -> tl.tensor:
    """C's pow, which the portable part of Triton lacks."""
    result = _raise_magnitude(tl.abs(base), power)
    if power % 2 == 1:
        # The reciprocal shows the sign of a zero.
        result = tl.where((base < 0) | (1 / base < 0), result * -1, result)
    elif power % 1 != 0:
        result = tl.where((base < 0) & (base > float("-inf")), float("nan"), result)
    return result


@triton.jit
def begin(element: tl.tensor, style: tl.constexpr) -> tl.tuple:
    """The state of one element."""
    if style.scaled:
        magnitude = tl.abs(element)
        ordinary = (magnitude > 0) & (magnitude < float("inf"))
        return raise_to(tl.where(ordinary, tl.where(element < 0, -1, 1), element), style.power), magnitude
    elif style.guarded:
        return element, element * (1 / SHRINKAGE)
    else:
        return element, tl.full(element.shape, 0, style.index)


@triton.jit
def relabel(state: tl.tuple, label: tl.tensor, style: tl.constexpr) -> tl.tuple:
    return (state[0], state[1] + label) if style.tracks else state


@triton.jit
def _dominant(first: tl.tensor, second: tl.tensor, style: tl.constexpr) -> tl.tensor:
    return tl.maximum(first, second) if style.power > 0 else tl.minimum(first, second)


@triton.jit
def _rescaling(old: tl.tensor, new: tl.tensor, style: tl.constexpr) -> tl.tensor:
    """What a norm's sum is multiplied by when a more dominant magnitude takes over."""
    if style.power > 0:
        return tl.where(old == new, 1, _raise_magnitude(old / new, style.power))
    else:
        return tl.where(old == new, 1, _raise_magnitude(new / old, -style.power))


@triton.jit
def merge(earlier: tl.tuple, later: tl.tuple, style: tl.constexpr) -> tl.tuple:
    """The state of two sets, in row-major order. The first of equals wins, and the last NaN."""
    left, left_tag = earlier
    right, right_tag = later
    if style.tracks:
        wins = (right > left if style.reduction == "max" else right < left) | (right != right)
        return tl.where(wins, right, left), tl.where(wins, right_tag, left_tag)
    elif style.reduction == "max":
        return tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL), left_tag
    elif style.reduction == "min":
        return tl.minimum(left, right, propagate_nan=tl.PropagateNan.ALL), left_tag
    elif style.scaled:
        scale = _dominant(left_tag, right_tag, style)
        leads = left_tag == scale
        rescaling = _rescaling(tl.where(leads, right_tag, left_tag), scale, style)
        return tl.where(leads, left, right) + tl.where(leads, right, left) * rescaling, scale
    else:
        return left + right, left_tag + right_tag if style.guarded else left_tag


@triton.jit
def add_with_carry(total: tl.tensor, carry: tl.tensor, term: tl.tensor) -> tl.tuple:
    """Kahan's sum, whose error does not grow with its length. An infinite total has nothing to carry."""
    term += carry
    result = total + term
    return result, tl.where(tl.abs(result) < float("inf"), term - (result - total), 0)


@triton.jit
def accumulate(total: tl.tuple, carries: tl.tuple, part: tl.tuple, style: tl.constexpr) -> tl.tuple:
    """`merge` for a loop of any length. Returns the new total, and the carries of its value and its tag."""
    carry, tag_carry = carries
    if style.selects or not style.compensated:
        return merge(total, part, style), carries
    elif style.scaled:
        scale = _dominant(total[1], part[1], style)
        shrink = _rescaling(total[1], scale, style)
        value, carry = add_with_carry(
            total[0] * shrink, carry * shrink, part[0] * _rescaling(part[1], scale, style)
        )
        return (value, scale), (carry, tag_carry)
    else:
        value, carry = add_with_carry(total[0], carry, part[0])
        tag = total[1]
        if style.guarded:
            tag, tag_carry = add_with_carry(tag, tag_carry, part[1])
        return (value, tag), (carry, tag_carry)


@triton.jit
def _extreme(tile: tl.tensor, largest: tl.constexpr) -> tl.tensor:
    return tl.max(tile, 1, keep_dims=True) if largest else tl.min(tile, 1, keep_dims=True)


@triton.jit
def fold(state: tl.tuple, style: tl.constexpr) -> tl.tuple:
    """Merges the columns of a tile. Their elements interleave, so the tags decide ties."""
    value, tag = state
    if style.selects:
        nan = value != value
        best = _extreme(tl.where(nan, style.neutral, value), style.reduction == "max")
        # The lowest rank is the last NaN, or else the first of the best.
        rank = _extreme(tl.where(nan, -1 - tag, tl.where(value == best, tag, style.largest_index)), False)
        if value.dtype.is_floating():
            best = tl.where(rank < 0, float("nan"), best)
        return best, tl.where(rank < 0, -1 - rank, rank)
    elif style.scaled:
        scale = _extreme(tag, style.power > 0)
        return tl.sum(value * _rescaling(tag, scale, style), 1, keep_dims=True), scale
    elif style.guarded:
        return tl.sum(value, 1, keep_dims=True), tl.sum(tag, 1, keep_dims=True)
    else:
        total = tl.sum(value, 1, keep_dims=True)
        return total, tl.full(total.shape, 0, style.index)


@triton.jit
def average(total: tl.tensor, axes: tl.tuple, window: tl.tuple, style: tl.constexpr) -> tl.tensor:
    """Divides by each axis's factor. A patch shares their reciprocals along its rows and columns."""
    if style.divisor is None:
        factors: tl.tuple = ()
        for number in tl.static_range(3):
            factors += (divisor_factor(axes[number], window[number], style),)
    else:
        one = tl.full((1, 1), 1, style.work)
        factors = one, one, tl.full((1, 1), style.divisor, style.work)
    divisor = factors[0] * factors[1] * factors[2]
    if not total.dtype.is_floating():
        return total // divisor
    elif total.dtype == tl.float64:
        return total / divisor
    else:
        reciprocal = (1 / factors[0]) * (1 / factors[1]) * (1 / factors[2])
        quotient = total * reciprocal
        if style.refined:
            # One step of Newton's method, without which the mean of nine ones need not be 1.
            better = tl.fma(tl.fma(quotient, divisor * -1, total), reciprocal, quotient)
            quotient = tl.where(tl.abs(better) < float("inf"), better, quotient)
        return quotient


@triton.jit
def finish(state: tl.tuple, axes: tl.tuple, starts: tl.tensor, site: Site, style: tl.constexpr) -> tl.tuple:
    """The result and the winner's entry of the window at a site."""
    value, tag = state
    if style.tracks:
        # Padding reads as the neutral value, so it can have won only if every real element ties with it.
        spans = spans_of(axes, starts, site)
        first = first_label(axes[0], spans[0][0], style) + first_label(axes[1], spans[1][0], style)
        tag = tl.where(value == style.neutral, first + first_label(axes[2], spans[2][0], style), tag)
    elif style.scaled:
        value = tag * raise_to(
            average(value, axes, (site.depth, site.row, site.column), style), 1 / style.power
        )
    elif not style.selects:
        # A sum starts from zero, so that of negative zeros is a positive one.
        value = value + 0
        if style.guarded:
            fits = tl.abs(value) < float("inf")
            value = tl.where(fits, value, tag)
        value = average(value, axes, (site.depth, site.row, site.column), style)
        if style.guarded:
            value = tl.where(fits, value, value * SHRINKAGE)
    return value, tag


@triton.jit
def add_share(
    total: tl.tensor,
    gradient: tl.tensor,
    witness: tl.tensor,
    entry: tl.tensor,
    element: tl.tensor,
    style: tl.constexpr,
) -> tl.tensor:
    """Adds what an element gets of a window's gradient, which is already divided by any count.

    The witness is the entry of the window's winner, or its norm. `entry` is the one that names this element.
    """
    if style.selects:
        return tl.where(witness == entry, total + gradient, total)
    elif style.reduction == "norm":
        # The norm is neutral where the sum of powers is zero.
        return tl.where(
            witness == style.neutral, total, total + gradient * raise_to(element / witness, style.power - 1)
        )
    else:
        return total + gradient
