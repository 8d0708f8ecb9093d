"""Padding that repeats real elements, which is what a `padding_mode` asks for."""

from collections.abc import Callable
from typing import Any, NamedTuple

from flashpool._core.geometry import Index


class Border(NamedTuple):
    """How a padded tensor follows from the real one."""

    mode: str
    margins: tuple[tuple[Index, Index], ...]  # before and after each of the last few axes


def repeated(positions: Any, size: Index, mode: str, where: Callable[..., Any]) -> Any:
    """The real element at each of some positions, which are a tensor or a kernel's values.

    Position 0 is the first real element. For `a b c d`, with two of padding on each side:

        reflect    c b | a b c d | c b          replicate  a a | a b c d | d d
        symmetric  b a | a b c d | d c          circular   c d | a b c d | a b
    """
    if mode == "replicate":
        return where(positions < size, positions.clamp(min=0), size - 1)
    if mode == "circular":
        return where(positions < 0, positions + size, where(positions < size, positions, positions - size))
    twice = 1 if mode == "symmetric" else 0
    positions = where(positions < 0, -positions - twice, positions)
    return where(positions < size, positions, -positions + (2 * (size - 1) + twice))
