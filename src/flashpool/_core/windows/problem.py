"""A call on windows as kernels are given it: validated, and with all its sizes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from flashpool._core.contract import Operand, Slot
from flashpool._core.dtypes import DType
from flashpool._core.forms import Device, Layout, dense_strides
from flashpool._core.geometry import Axis, Kind
from flashpool._core.reductions import Reduction, Saves
from flashpool._core.windows import operands
from flashpool._core.windows.border import Border
from flashpool._core.windows.winners import WinnerFormat


class WindowProblem(NamedTuple):
    """A pooling of many planes alike, always over three axes: depth, height and width.

    `planes` is the shape in front of the pooled axes. Its last dimension counts as the channels, and all
    before that as one batch.

    Every operand is dense in `layout`, as are winners, gradients and what TAKE returns. Values, indices and
    an unpooled tensor are written in `result_layout`, which is either `layout` or the default. TAKE reads
    that layout too, since it is given an unpooled tensor's gradient.
    """

    reduction: Reduction
    axes: tuple[Axis, Axis, Axis]
    rank: int
    planes: tuple[int, ...]
    dtype: DType
    device: Device
    layout: Layout = Layout.DEFAULT
    result_layout: Layout = Layout.DEFAULT
    index_dtype: DType = DType.int64
    valid: tuple[int, ...] | None = None  # the shape of the operand VALID, which is broadcast to the input's
    footprint: Any = None  # as in `Windows`. Kernels are given tuples
    weights: Any = None
    border: Border | None = None  # the axes include its margins, which the arrays lack

    @property
    def kind(self) -> str:
        return "windows"

    @property
    def pooled_dtype(self) -> DType:
        return self.reduction.result_dtype or self.dtype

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
    def is_box(self) -> bool:
        """Whether all the taps of a window count, and count alike."""
        return self.footprint is None and self.weights is None

    @property
    def may_be_empty(self) -> bool:
        """Whether the record of winners must have an entry for a window without one."""
        return self.reduction.omits or self.footprint is not None

    @property
    def winners(self) -> WinnerFormat:
        return WinnerFormat.of(self.axes, self.may_be_empty)

    def in_simplest_layout(self) -> "WindowProblem":
        """With one channel both layouts are the same memory, and the default one has longer rows."""
        if self.channels > 1:
            return self
        return self._replace(layout=Layout.DEFAULT, result_layout=Layout.DEFAULT)

    def slot(self, operand: Operand) -> Slot | None:
        if operand == operands.SAVED:
            saves = self.reduction.saves
            if saves is Saves.NOTHING and not self.reduction.skip_nan:  # The input says where the NaNs are.
                return None
            return self.form(operands.WINNERS if saves is Saves.WINNERS else operands.INPUT)
        if operand == operands.VALID and self.valid is None:
            return None
        return None if operand == operands.STARTS and not self.fractional else self.form(operand)

    def form(self, operand: Operand) -> Slot:
        """The slot of a tensor that the problem is known to have."""
        axes = self.axes[3 - self.rank :]
        large, small = [axis.size for axis in axes], [axis.outputs for axis in axes]
        if self.border is not None:
            large = [size - sum(pair) for size, pair in zip(large, self.border.margins, strict=True)]
        match operand:
            case operands.INPUT | operands.INPUT_GRADIENT:
                return self._dense(operand, large, self.layout, self.dtype)
            case operands.UNPOOLED:
                return self._dense(operand, large, self.result_layout, self.dtype)
            case operands.POOLED:
                return self._dense(operand, small, self.result_layout, self.pooled_dtype)
            case operands.VALUES | operands.GRADIENT:
                return self._dense(operand, small, self.layout, self.dtype)
            case operands.INDICES:
                return self._dense(operand, small, self.layout, self.index_dtype)
            case operands.LOCATED:
                return self._dense(operand, small, self.result_layout, self.index_dtype)
            case operands.WINNERS:
                entries, width = (
                    self._dense(operand, small, self.layout, DType.uint8),
                    self.winners.dtype.itemsize,
                )
                strides = [stride * width for stride in entries.strides]
                return Slot((*entries.shape, width), (*strides, 1), DType.uint8, operand)
            case operands.VALID if self.valid is not None:
                return Slot(
                    self.valid, dense_strides(self.valid, self.layout, self.rank), DType.bool, operand
                )
            case operands.STARTS:
                # For each plane, the start of every window along depth, then height, then width.
                count = sum([axis.outputs for axis in self.axes])
                return self._dense(operand, [count], Layout.DEFAULT, DType.int64)
        raise ValueError(f"a problem of windows has no tensor named {operand.name}")

    def filler(self, result: Slot) -> float:
        has_windows = result.operand == operands.POOLED and result.dtype.is_floating_point
        return self.reduction.value_if_empty if has_windows else 0

    def _dense(self, operand: Operand, sizes: Sequence[int], layout: Layout, dtype: DType) -> Slot:
        shape = (*self.planes, *sizes)
        return Slot(shape, dense_strides(shape, layout, len(sizes)), dtype, operand)
