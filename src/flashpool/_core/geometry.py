"""Windows along one axis: where they lie, what they hold and which of them cover an element.

The formulas use integer arithmetic and `clamp` alone, and never divide a negative number. So one
definition serves Python integers, tensors of positions, and the values of a kernel being generated.
"""

from enum import Enum
from typing import Any, NamedTuple, TypeAlias

from flashpool._core.replay import Symbol, extreme

Index: TypeAlias = Any
"""An int, or anything that has an int's arithmetic and a tensor's `clamp`."""


# A size in a graph that is being compiled is a symbol. Dynamo presents it as an int. Elsewhere it is an
# object without a `clamp`, whose own maximum adds no guard to the graph.


def larger(left: Index, right: Index) -> Index:
    if type(left) is Symbol or type(right) is Symbol:
        return extreme(max, left, right)
    if isinstance(left, int):
        return max(left, right) if isinstance(right, int) else larger(right, left)
    if hasattr(left, "clamp"):
        return left.clamp(min=right)
    return right.clamp(min=left) if hasattr(right, "clamp") else left.__sym_max__(right)


def smaller(left: Index, right: Index) -> Index:
    if type(left) is Symbol or type(right) is Symbol:
        return extreme(min, left, right)
    if isinstance(left, int):
        return min(left, right) if isinstance(right, int) else smaller(right, left)
    if hasattr(left, "clamp"):
        return left.clamp(max=right)
    return right.clamp(max=left) if hasattr(right, "clamp") else left.__sym_min__(right)


def statically_true(condition: Any) -> bool:
    """False for a condition on symbols, which is checked when the graph runs rather than guarded on."""
    return condition is True


def ceil_divide(numerator: Index, denominator: Index) -> Index:
    return (numerator + denominator - 1) // denominator


class Kind(Enum):
    SLIDING = "sliding"
    ADAPTIVE = "adaptive"
    FRACTIONAL = "fractional"
    INDEXED = "unpool"  # no windows at all: a tensor of indices says where each output lies


class Axis(NamedTuple):
    """`outputs` windows over `size` elements. A window's taps are `start + tap * dilation`.

    An adaptive axis has its longest window in `kernel`. A fractional one has starts that differ from
    plane to plane: see `Spacing`.
    """

    kind: Kind
    size: Index
    outputs: Index
    kernel: Index
    stride: Index = 1
    before: Index = 0
    after: Index = 0
    dilation: Index = 1

    @property
    def extent(self) -> Index:
        """The distance that a whole window spans."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def longest(self) -> Index:
        """A bound on the real elements of one window, however much padding it spans."""
        return smaller(self.kernel, ceil_divide(self.size, self.dilation))

    @property
    def is_padded(self) -> bool:
        """On the host, whether a sliding window reaches beyond the real elements."""
        return bool(self.before > 0 or self.start(self.outputs - 1) + self.extent > self.size)

    def start(self, output: Index) -> Index:
        """The position of a window's tap 0, negative where that is padding."""
        if self.kind is Kind.ADAPTIVE:
            return output * self.size // self.outputs
        return output * self.stride - self.before

    def real_taps(self, output: Index) -> tuple[Index, Index]:
        """The half-open range of a window's taps that fall on real elements."""
        start = self.start(output)
        if self.kind is Kind.ADAPTIVE:
            return 0, ceil_divide((output + 1) * self.size, self.outputs) - start
        return (
            ceil_divide(larger(-start, 0), self.dilation),
            smaller(ceil_divide(larger(self.size - start, 0), self.dilation), self.kernel),
        )

    def divisor(self, output: Index, count_padding: bool) -> Index:
        """This axis's factor in a mean's divisor. What ceil mode adds past the padding never counts."""
        if count_padding and self.kind is Kind.SLIDING:
            room = larger(self.size + self.after - self.start(output), 0)
            return smaller(ceil_divide(room, self.dilation), self.kernel)
        first, end = self.real_taps(output)
        return end - first

    def covering(self, position: Index) -> tuple[Index, Index]:
        """The half-open range of windows that span a position. Dilated ones may still step over it."""
        if self.kind is Kind.ADAPTIVE:
            return position * self.outputs // self.size, ceil_divide((position + 1) * self.outputs, self.size)
        padded = position + self.before
        return (
            ceil_divide(larger(padded - self.extent + 1, 0), self.stride),
            smaller(padded // self.stride + 1, self.outputs),
        )


UNIT = Axis(Kind.SLIDING, size=1, outputs=1, kernel=1)
"""The axis that a 1-D or 2-D problem has in place of those it lacks."""


def sliding(
    size: int, kernel: int, stride: int, before: int, after: int, dilation: int, ceil_mode: bool
) -> Axis:
    """A sliding axis. Its `outputs` is below 1 if the window does not fit."""
    room = size + before + after - (kernel - 1) * dilation - 1
    outputs = (room + (stride - 1 if ceil_mode else 0)) // stride + 1
    if ceil_mode:
        # Ceil mode may not add a window that starts past the last real element.
        outputs = smaller(outputs, larger(ceil_divide(size + before, stride), room // stride + 1))
    return Axis(Kind.SLIDING, size, outputs, kernel, stride, before, after, dilation)


def same_padding(size: int, extent: int, stride: int) -> int:
    """The padding, both sides together, that leaves `ceil(size / stride)` windows."""
    if type(stride) is int and stride == 1:  # A graph that is being traced then holds a constant.
        return extent - 1
    return larger(extent - 1 - (size - 1) % stride, 0)  # type: ignore[no-any-return]


def adaptive(size: int, outputs: int) -> Axis:
    """An adaptive axis, which is a sliding one when the sizes are known to divide evenly.

    It does not branch on a symbol, so one compiled graph serves every size. The only guard that such an axis
    adds is on the width of a winner's entry.
    """
    count = larger(outputs, 1)
    whole, remainder = size // count, size % count
    if statically_true(size > 0) and statically_true(outputs > 0) and statically_true(remainder == 0):
        return Axis(Kind.SLIDING, size, outputs, kernel=whole, stride=whole)
    # A window straddles two boundaries only if both its ends can be fractional.
    straddles = smaller(count % larger(remainder, 1), 1)
    return Axis(Kind.ADAPTIVE, size, outputs, whole + smaller(remainder, 1) + straddles)
