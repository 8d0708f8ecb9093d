"""The record of winners: which element won each window. It is all that backward needs of a selection.

For a window of up to 256 taps, an entry is one byte: the winner's tap, counted row by row over the whole
kernel, padding included. In a 3x3 window that is

    0 1 2
    3 4 5
    6 7 8

For a larger window it is the winner's index in its plane, in 4 or 8 bytes. That stays small however much
padding the window spans. Either way the array's dtype is uint8, with a last dimension for an entry's bytes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import Axis, Index

MOST_TAPS_IN_A_BYTE = 256


class WinnerFormat(NamedTuple):
    """An entry is a number with one digit for each axis. Like `Axis`, this serves tensors and kernels too."""

    axes: Sequence[Axis]
    by_tap: bool  # a digit is a tap of the window, not a position in the plane

    @staticmethod
    def of(axes: Sequence[Axis], may_be_empty: bool = False) -> "WinnerFormat":
        """If a window `may_be_empty`, one entry must be left over for `nothing`."""
        entries = math.prod([axis.kernel for axis in axes]) + may_be_empty
        return WinnerFormat(axes, bool(entries <= MOST_TAPS_IN_A_BYTE))

    @staticmethod
    def stored_as(axes: Sequence[Axis], dtype: DType) -> "WinnerFormat":
        return WinnerFormat(axes, dtype is DType.uint8)

    @property
    def dtype(self) -> DType:
        """What the bytes of one entry are read as."""
        if self.by_tap:
            return DType.uint8
        return DType.int32 if math.prod(self._bases) <= 2**31 else DType.int64

    @property
    def nothing(self) -> int:
        """The entry of a window in which no element counts. All its bits are set."""
        return 255 if self.by_tap else -1

    @property
    def _bases(self) -> list[Index]:
        return [axis.kernel if self.by_tap else axis.size for axis in self.axes]

    @property
    def weights(self) -> tuple[Index, ...]:
        """What a step along each axis adds to an entry."""
        return tuple(math.prod(self._bases[axis + 1 :]) for axis in range(len(self.axes)))

    def entry(self, digits: Sequence[Index]) -> Index:
        number = digits[0]
        for digit, base in zip(digits[1:], self._bases[1:], strict=True):
            number = number * base + digit
        return number

    def digits(self, entry: Index) -> list[Index]:
        """Undoes `entry`. The first digit takes whatever is out of range."""
        digits: list[Index] = []
        for base in reversed(self._bases[1:]):
            rest = entry // base
            entry, digits = rest, [entry - rest * base, *digits]
        return [entry, *digits]


def plane_indices(axes: Sequence[Axis]) -> WinnerFormat:
    """PyTorch's indices are numbered as the entries of a large window are."""
    return WinnerFormat(axes, by_tap=False)
