"""A pooling of windows as a back end is given it: validated, and with all its sizes."""

import math
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import torch

from flashpool._core import operations
from flashpool._core.contract import AnyOperation, Operand, Slot, Slots, fill_slots
from flashpool._core.geometry import Axis, Kind, larger
from flashpool._core.mask import MaskFormat
from flashpool._core.reductions import Reduction, Saves


class Layout(Enum):
    DEFAULT = "default"
    CHANNELS_LAST = "channels_last"


class Problem(NamedTuple):
    """A pooling of many planes alike, always over three axes: depth, height and width.

    `planes` is the shape in front of the pooled axes. Its last dimension counts as the channels, and all
    before that as one batch.

    Every operand is dense in `layout`, as are masks, gradients and what TAKE returns. Values, indices and
    an unpooled tensor are written in `result_layout`, which is either `layout` or the default. TAKE reads
    that layout too, since it is given an unpooled tensor's gradient.
    """

    reduction: Reduction
    axes: tuple[Axis, Axis, Axis]
    rank: int
    planes: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    layout: Layout = Layout.DEFAULT
    result_layout: Layout = Layout.DEFAULT
    count_padding: bool = True
    divisor: int | None = None
    power: float = 2.0  # finite and not zero
    index_dtype: torch.dtype = torch.int64
    result_dtype: torch.dtype | None = None  # if it is not the input's
    correction: float = 0.0  # what a variance takes off its count
    empty: float = math.nan  # the result of a window in which too few elements count, unless it is a sum
    omits: bool = False  # some real elements may not count, for either of the next two reasons
    skip_nan: bool = False
    valid: tuple[int, ...] | None = None  # the shape of the operand VALID, which is broadcast to the input's

    @property
    def groups(self) -> str:
        return "windows"

    @property
    def batch(self) -> int:
        return math.prod(self.planes[:-1])

    @property
    def channels(self) -> int:
        return self.planes[-1] if self.planes else 1

    @property
    def fractional(self) -> bool:
        return self.axes[-1].kind is Kind.FRACTIONAL

    @property
    def input_plane(self) -> int:
        return math.prod([axis.size for axis in self.axes])

    @property
    def output_plane(self) -> int:
        return math.prod([axis.outputs for axis in self.axes])

    @property
    def taps(self) -> int:
        return math.prod([axis.kernel for axis in self.axes])

    @property
    def mask(self) -> MaskFormat:
        return MaskFormat.of(self.axes, may_be_empty=self.omits)

    def in_simplest_layout(self) -> "Problem":
        """With one channel both layouts are the same memory, and the default one has longer rows."""
        if self.channels > 1:
            return self
        return self._replace(layout=Layout.DEFAULT, result_layout=Layout.DEFAULT)

    def slots(self, operation: AnyOperation) -> Slots:
        return fill_slots(operation, self.slot)

    def slot(self, operand: Operand) -> Slot | None:
        if operand == operations.SAVED:
            # In torch 2.11, Dynamo cannot trace a method that is bound to an enum's attribute.
            saved = Saves.pick(self.reduction.saves, operations.INPUT, operations.MASK)
            return None if saved is None else self.form(saved)
        if operand == operations.VALID and self.valid is None:
            return None
        return None if operand == operations.STARTS and not self.fractional else self.form(operand)

    def form(self, operand: Operand) -> Slot:
        """The slot of a tensor that the problem is known to have."""
        axes = self.axes[3 - self.rank :]
        large, small = [axis.size for axis in axes], [axis.outputs for axis in axes]
        match operand:
            case operations.INPUT | operations.INPUT_GRADIENT:
                return self._dense(operand, large, self.layout, self.dtype)
            case operations.UNPOOLED:
                return self._dense(operand, large, self.result_layout, self.dtype)
            case operations.POOLED:
                return self._dense(operand, small, self.result_layout, self.result_dtype or self.dtype)
            case operations.VALUES | operations.GRADIENT:
                return self._dense(operand, small, self.layout, self.dtype)
            case operations.INDICES:
                return self._dense(operand, small, self.layout, self.index_dtype)
            case operations.LOCATED:
                return self._dense(operand, small, self.result_layout, self.index_dtype)
            case operations.MASK:
                entries, width = (
                    self._dense(operand, small, self.layout, torch.uint8),
                    self.mask.dtype.itemsize,
                )
                strides = [stride * width for stride in entries.strides]
                return Slot((*entries.shape, width), (*strides, 1), torch.uint8, operand)
            case operations.VALID if self.valid is not None:
                return Slot(
                    self.valid, dense_strides(self.valid, self.layout, self.rank), torch.bool, operand
                )
            case operations.STARTS:
                # For each plane, the start of every window along depth, then height, then width.
                count = sum([axis.outputs for axis in self.axes])
                return self._dense(operand, [count], Layout.DEFAULT, torch.int64)
        raise ValueError(f"a problem of windows has no tensor named {operand.name}")

    def filler(self, result: Slot) -> float:
        has_windows = result.operand == operations.POOLED and result.dtype.is_floating_point
        return self.reduction.of_nothing if has_windows else 0

    def _dense(self, operand: Operand, sizes: Sequence[int], layout: Layout, dtype: torch.dtype) -> Slot:
        shape = (*self.planes, *sizes)
        return Slot(shape, dense_strides(shape, layout, len(sizes)), dtype, operand)


def dense_strides(shape: Sequence[int], layout: Layout, rank: int) -> tuple[int, ...]:
    """The strides of a tensor without gaps, whose last `rank` dimensions are a plane."""
    innermost_first = list(range(len(shape) - 1, -1, -1))
    if layout is Layout.CHANNELS_LAST:
        innermost_first = [innermost_first[rank], *innermost_first[:rank], *innermost_first[rank + 1 :]]
    strides, stride = [0] * len(shape), 1
    for dimension in innermost_first:
        strides[dimension] = stride
        stride = stride * larger(shape[dimension], 1)
    return tuple(strides)
