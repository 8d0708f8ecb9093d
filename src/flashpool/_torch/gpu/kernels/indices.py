"""Between winners' entries and indices, and moving values by index. A lane has one element."""

import triton
import triton.language as tl

from flashpool._torch.gpu.kernels.geometry import label, real_taps, reveal_axes, spans_of, tap_at
from flashpool._torch.gpu.kernels.lanes import Site, find_site, offset_of, reveal


@triton.jit
def _digits(number: tl.tensor, depth_weight: tl.tensor, height_weight: tl.tensor) -> tl.tuple:
    rest = number % depth_weight
    return number // depth_weight, rest // height_weight, rest % height_weight


@triton.jit
def _own_offset(site: Site, axes: tl.tuple, transposed: tl.constexpr = False) -> tl.tensor:
    outputs = axes[0].outputs, axes[1].outputs, axes[2].outputs
    return offset_of(site, outputs, (site.depth, site.row, site.column), transposed)


@triton.jit
def _load_index(pointers: tl.tensor, site: Site, plane: tl.tensor) -> tl.tuple:
    """An index and whether it lies in a plane. It is narrowed only once that is known."""
    index = tl.load(pointers, site.live, 0).to(tl.int64)
    valid = (index >= 0) & (index < plane)
    return tl.where(valid, index, 0).to(plane.dtype), valid


@triton.jit
def _object(flag: tl.tensor, site: Site, valid: tl.tensor) -> None:
    # Lanes that race here write the same value.
    tl.store(flag + site.outer * 0, 1, site.live & ~valid)


@triton.jit(do_not_specialize=["first_program"])
def decode(
    winners: tl.tensor,
    starts: tl.tensor,
    indices: tl.tensor,
    flag: tl.tensor,
    first_program: tl.tensor,
    grid: tl.tuple,
    pass_axes: tl.tuple,
    style: tl.constexpr,
) -> None:
    """Writes the index that each winner's entry names, or objects to an entry that names none."""
    site = find_site(first_program, grid, style)
    axes = reveal_axes(pass_axes, style)
    spans = spans_of(axes, starts, site)
    pointers = winners + _own_offset(site, axes)
    if style.by_tap:
        taps = _digits(tl.load(pointers, site.live, 0).to(style.index), axes[0].weight, axes[1].weight)
        index, valid = 0, site.live
        for number in tl.static_range(3):
            axis = axes[number]
            first, end = real_taps(axis, *spans[number])
            valid &= (first <= taps[number]) & (taps[number] < end)
            index = index * axis.size + spans[number][0] + taps[number] * axis.dilation
    else:
        index, valid, _ = _check_index(pointers, site, axes, spans, style)
    if indices is not None:
        tl.store(indices + _own_offset(site, axes, style.transposed), index, site.live)
    else:
        _object(flag, site, valid)


@triton.jit
def _check_index(
    pointers: tl.tensor, site: Site, axes: tl.tuple, spans: tl.tuple, style: tl.constexpr
) -> tl.tuple:
    """An index, whether it lies in its own window, and its winner's entry."""
    layer = axes[1].size * axes[2].size
    index, valid = _load_index(pointers, site, axes[0].size * layer)
    at = _digits(index, layer, axes[2].size)
    entry = 0
    for number in tl.static_range(3):
        covers, tap = tap_at(axes[number], spans[number][0], spans[number][1], at[number])
        valid &= covers
        entry += label(axes[number], tap, at[number], style)
    return index, valid, entry


@triton.jit(do_not_specialize=["first_program"])
def encode(
    indices: tl.tensor,
    winners: tl.tensor,
    flag: tl.tensor,
    first_program: tl.tensor,
    grid: tl.tuple,
    pass_axes: tl.tuple,
    style: tl.constexpr,
) -> None:
    site = find_site(first_program, grid, style)
    axes = reveal_axes(pass_axes, style)
    offsets = _own_offset(site, axes)
    _, valid, entry = _check_index(indices + offsets, site, axes, spans_of(axes, None, site), style)
    tl.store(winners + offsets, entry.to(winners.dtype.element_ty), site.live)
    _object(flag, site, valid)


@triton.jit(do_not_specialize=["first_program"])
def claim(
    indices: tl.tensor,
    claims: tl.tensor,
    flag: tl.tensor,
    first_program: tl.tensor,
    grid: tl.tuple,
    planes: tl.tuple,
    style: tl.constexpr,
    ordering: tl.constexpr,
) -> None:
    """Each place gets the position of the last index that names it. A maximum is the same in any order."""
    site = find_site(first_program, grid, style)
    own, other = reveal(planes, style)
    index, valid = _load_index(indices + offset_of(site, (1, 1, own), (0, 0, site.column)), site, other)
    pointers = claims + offset_of(site, (1, 1, other), (0, 0, index))
    tl.atomic_max(pointers, site.column.to(claims.dtype.element_ty), site.live & valid, sem=ordering)
    _object(flag, site, valid)


@triton.jit(do_not_specialize=["first_program"])
def take(
    source: tl.tensor,
    indices: tl.tensor,
    result: tl.tensor,
    first_program: tl.tensor,
    grid: tl.tuple,
    planes: tl.tuple,
    style: tl.constexpr,
) -> None:
    """An index outside the source's plane takes zero."""
    site = find_site(first_program, grid, style)
    own, other = reveal(planes, style)
    index, valid = _load_index(indices + offset_of(site, (1, 1, own), (0, 0, site.column)), site, other)
    offset = offset_of(site, (1, 1, other), (0, 0, index), style.source_transposed)
    value = tl.load(source + offset, site.live & valid, 0)
    tl.store(result + offset_of(site, (1, 1, own), (0, 0, site.column), style.transposed), value, site.live)
