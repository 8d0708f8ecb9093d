"""Where a lane works, and where that is in memory.

Every tensor is seen as (outer, depth, height, width, channels). In the default layout the channels are part
of `outer` and there is one channel. A tile has a row for each lane; its columns are neighbours in memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Divisor(NamedTuple):
    """Dividing by `number` is multiplying by `multiplier` and shifting right, for anything below 2^31."""

    number: tl.tensor
    multiplier: tl.tensor
    shift: tl.tensor


class Site(NamedTuple):
    """Each lane's coordinates. `row` and `column` may count patches; `channel` starts a vector."""

    live: tl.tensor
    outer: tl.tensor
    depth: tl.tensor
    row: tl.tensor
    column: tl.tensor
    channel: tl.tensor
    channels: tl.tensor


@triton.jit
def reveal(numbers: tl.tuple, style: tl.constexpr) -> tl.tuple:
    """Undoes `launch.hide`."""
    return [tl.cast((number >> 1) & ((1 << 61) - 1), style.index) for number in numbers]


@triton.jit
def _as_unsigned(number: tl.tensor) -> tl.tensor:
    """The 32 bits of a number, in an int64. Ascend's A2 and A3 have no unsigned type wider than a byte."""
    return number.to(tl.int64) & tl.full((), 0xFFFFFFFF, tl.int64)


@triton.jit
def divide(dividend: tl.tensor, divisor: Divisor) -> tl.tensor:
    """Floor division of a number that is not negative. A GPU has no instruction for it."""
    if dividend.dtype == tl.int64:
        return dividend // divisor.number
    else:
        product = _as_unsigned(dividend) * _as_unsigned(divisor.multiplier)
        return (product >> _as_unsigned(divisor.shift)).to(tl.int32)


@triton.jit
def _peel(number: tl.tensor, radix: Divisor) -> tl.tuple:
    rest = divide(number, radix)
    return rest, number - rest * radix.number


@triton.jit
def first_elements(first_program: tl.tensor, style: tl.constexpr) -> tl.tensor:
    """Lanes are numbered in memory order, so a warp's accesses are adjacent however short the rows are."""
    program = (first_program + tl.program_id(0)).to(style.index)
    return (program * style.lanes + tl.arange(0, style.lanes)[:, None]) * style.run


@triton.jit
def find_site(first_program: tl.tensor, grid: tl.tuple, style: tl.constexpr) -> Site:
    return site_of(first_elements(first_program, style), grid, style)  # type: ignore[no-any-return]


@triton.jit
def site_of(number: tl.tensor, grid: tl.tuple, style: tl.constexpr) -> Site:
    outers, depths, rows, columns, vectors = [Divisor(*reveal(count, style)) for count in grid]
    rest, vector = _peel(number, vectors)
    rest, column = _peel(rest, columns)
    rest, row = _peel(rest, rows)
    outer, depth = _peel(rest, depths)
    channel, channels = vector * style.vector, vectors.number * style.vector
    return Site(outer < outers.number, outer, depth, row, column, channel, channels)


@triton.jit
def offset_of(site: Site, sizes: tl.tuple, at: tl.tuple, transposed: tl.constexpr = False) -> tl.tensor:
    """The offset of a site's channel at a position. `transposed` puts the channels before the positions."""
    outer = site.outer * site.channels + site.channel if transposed else site.outer
    position = ((outer * sizes[0] + at[0]) * sizes[1] + at[1]) * sizes[2] + at[2]
    return position if transposed else position * site.channels + site.channel


@triton.jit
def aligned(offset: tl.tensor, alignment: tl.constexpr) -> tl.tensor:
    """Leaves a multiple of `alignment` as it is, in a way that shows the compiler that it is one.

    The kernels give the compiler no hints instead, since a wrong one faults.
    """
    return offset if alignment == 1 else offset // alignment * alignment


@triton.jit
def widen(first: tl.tensor, length: tl.constexpr, step: tl.tensor = 1) -> tl.tensor:
    """Each lane's pointer and those that follow it.

    This comes last in an address. Triton lays out wide arithmetic across threads differently from a wide
    access, and would move the pointers between them through shared memory.
    """
    return first if length == 1 else first + tl.arange(0, length)[None, :] * step


@triton.jit
def load_vector(pointer: tl.tensor, live: tl.tensor, other: tl.constexpr, style: tl.constexpr) -> tl.tensor:
    return tl.load(widen(pointer, style.vector), live, other)


@triton.jit
def store_vector(
    tensor: tl.tensor,
    site: Site,
    sizes: tl.tuple,
    at: tl.tuple,
    values: tl.tensor,
    transposed: tl.constexpr,
    style: tl.constexpr,
) -> None:
    """Stores a lane's channels at a position, unless that is past the last row."""
    step = sizes[0] * sizes[1] * sizes[2] if transposed else 1
    pointers = widen(tensor + offset_of(site, sizes, at, transposed), style.vector, step)
    tl.store(pointers, values.to(tensor.dtype.element_ty), site.live & (at[1] < sizes[1]))
