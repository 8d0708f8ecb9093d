"""Padding that counts, which is what a `padding_mode` asks for."""

from collections.abc import Callable
from typing import Any, NamedTuple

from flashpool._core.geometry import Index, larger

PADDING_MODES = ("constant", "reflect", "replicate", "circular", "symmetric")


class Border(NamedTuple):
    """How a padded array follows from the real one, along each of its last few axes."""

    modes: tuple[str | None, ...]  # None for an axis that has no margins
    margins: tuple[tuple[Index, Index], ...]  # before and after
    fill: float = 0  # what a constant margin holds. It counts, whatever a mask says of the real elements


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
