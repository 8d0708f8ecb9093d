"""Padding that counts, which is what a `padding_mode` asks for."""

from collections.abc import Callable
from typing import Any, NamedTuple

from flashpool._core.geometry import Index, larger, smaller, statically_true
from flashpool._core.reductions import Reduction
from flashpool._core.windows.groups import Windows

PADDING_MODES = ("constant", "reflect", "replicate", "circular", "symmetric")


class Border(NamedTuple):
    """How a padded array follows from the real one, along each of its last few axes."""

    modes: tuple[str | None, ...]  # None for an axis that has no margins
    margins: tuple[tuple[Index, Index], ...]  # before and after
    fill: float = 0  # what a constant margin holds. It counts, whatever a mask says of the real elements


def with_margins(windows: Windows) -> tuple[Windows, Border | None]:
    """The same windows on an input that has been given the padding that counts, and how it is given that."""
    if not windows.padding_modes:
        return windows, None
    modes, margins, sizes, padding = [], [], [], list(windows.padding)
    for axis, mode in enumerate(windows.padding_modes):
        before, after = (0, 0) if mode is None else (padding[2 * axis], padding[2 * axis + 1])
        if mode is not None:
            padding[2 * axis] = padding[2 * axis + 1] = 0
            if windows.ceil_mode:  # It would otherwise add a window that starts in the margin.
                along = windows.sliding_axis(axis)
                reach = along.start(along.outputs - 1) + along.extent
                after = smaller(after, larger(reach - along.size, 0))
        modes.append(None if statically_true(before + after == 0) else mode)
        margins.append((before, after))
        sizes.append(windows.sizes[axis] + before + after)
    padded = windows._replace(sizes=tuple(sizes), padding=tuple(padding), padding_modes=(), fill=0)
    has_none = all(mode is None for mode in modes)
    return padded, None if has_none else Border(tuple(modes), tuple(margins), windows.fill)


def is_counted(fill: float, reduction: Reduction) -> bool:
    return fill == fill or not reduction.skip_nan


def repeated(positions: Any, size: Index, mode: str | None, where: Callable[..., Any]) -> Any:
    """The real element at each of some positions, which are a tensor or a kernel's values.

    Position 0 is the first real element. For `a b c`, with four of padding on each side:

        reflect    a b c b | a b c | b a b c          replicate  a a a a | a b c | c c c c
        symmetric  c c b a | a b c | c b a a          circular   c a b c | a b c | a b c a

    Any other mode gives the nearest.
    """
    if mode not in ("reflect", "symmetric", "circular"):
        return where(positions < size, positions.clamp(min=0), size - 1)
    # Kernels divide only what is not negative, so positions before the start are mirrored first.
    mirrored = where(positions < 0, -positions - (0 if mode == "reflect" else 1), positions)
    if mode == "circular":
        return where(positions < 0, -(mirrored % size) + (size - 1), mirrored % size)
    period = larger(2 * size - 2, 1) if mode == "reflect" else 2 * size
    phase = mirrored % period
    return where(phase < size, phase, -phase + (period if mode == "reflect" else period - 1))
