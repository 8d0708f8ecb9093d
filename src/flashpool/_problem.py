"""What a back end is asked to do: an operation on a problem that has already been validated."""

import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

import torch

from flashpool._geometry import Axis, Kind, larger

BYTE_MASK_TAPS = 256


class Reduction(Enum):
    MAX = "max"
    MIN = "min"
    MEAN = "mean"
    NORM = "norm"

    @property
    def selects(self) -> bool:
        """Whether one element of each window wins."""
        return self in (Reduction.MAX, Reduction.MIN)


class Layout(Enum):
    DEFAULT = "default"
    CHANNELS_LAST = "channels_last"


class Operation(Enum):
    """Each comment gives the operands and the results. `starts` is there for fractional windows alone."""

    POOL = "pool"  # input, starts -> values
    POOL_WITH_MASK = "pool_with_mask"  # input, starts -> values, mask
    # Max and min: gradient, mask, starts. Mean: gradient. Norm: gradient, input. -> the input's gradient
    BACKWARD = "backward"
    LOCATE = "locate"  # mask, starts -> indices
    CHECK_MASK = "check_mask"  # mask -> nothing; objects to an entry that names no real element of its window
    ENCODE = "encode"  # indices -> mask; objects to an index outside its own window
    UNPOOL = "unpool"  # values, indices -> an input-sized tensor; objects to an index outside the plane
    TAKE = "take"  # an input-sized tensor, indices -> values; an index outside the plane takes zero


class Slot(NamedTuple):
    """The form in which a kernel takes one dense tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Problem(NamedTuple):
    """A pooling of `batch * channels` planes, always over three axes: depth, height and width.

    Every operand is dense in `layout`, as are masks, gradients and what TAKE returns. Values, indices and
    an unpooled tensor are written in `result_layout`, which is either `layout` or the default. TAKE reads
    that layout too, since it is given an unpooled tensor's gradient.

    Unpooling is described by the pooling that it undoes, of which only the sizes matter.
    """

    reduction: Reduction
    axes: tuple[Axis, Axis, Axis]
    rank: int
    batched: bool
    batch: int
    channels: int
    dtype: torch.dtype
    device: torch.device
    layout: Layout = Layout.DEFAULT
    result_layout: Layout = Layout.DEFAULT
    count_padding: bool = True
    divisor: int | None = None
    power: float = 2.0  # finite and not zero
    index_dtype: torch.dtype = torch.int64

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
    def mask_dtype(self) -> torch.dtype:
        """What the bytes of one mask entry are read as.

        A single byte is the winner's tap, counted row-major over the axes' kernels, padding included.
        A larger window's entry is the winner's index in its plane, which stays small however much
        padding the window spans.
        """
        if self.taps <= BYTE_MASK_TAPS:
            return torch.uint8
        return torch.int32 if self.input_plane <= 2**31 else torch.int64

    def input_slot(self, layout: Layout) -> Slot:
        return self._slot([axis.size for axis in self.axes], layout, self.dtype)

    def output_slot(self, layout: Layout, dtype: torch.dtype) -> Slot:
        return self._slot([axis.outputs for axis in self.axes], layout, dtype)

    @property
    def mask_slot(self) -> Slot:
        """The output's shape, then the bytes of one entry."""
        shape, strides, _ = self.output_slot(self.layout, torch.uint8)
        width = self.mask_dtype.itemsize
        return Slot((*shape, width), (*(stride * width for stride in strides), 1), torch.uint8)

    @property
    def starts_slot(self) -> Slot:
        """For each plane, the start of every window along depth, then along height, then along width."""
        count = sum(axis.outputs for axis in self.axes)
        return Slot((self.batch, self.channels, count), (self.channels * count, count, 1), torch.int64)

    def slots(self, operation: Operation) -> tuple[tuple[Slot, ...], tuple[Slot, ...]]:
        """The operands and the results of an operation."""
        starts = (self.starts_slot,) if self.fractional else ()
        # Each slot is made only where it is needed, since every new shape comes this way.
        large, small, layout, dtype = self.input_slot, self.output_slot, self.layout, self.dtype
        match operation:
            case Operation.POOL:
                return (large(layout), *starts), (small(self.result_layout, dtype),)
            case Operation.POOL_WITH_MASK:
                return (large(layout), *starts), (small(self.result_layout, dtype), self.mask_slot)
            case Operation.BACKWARD if self.reduction.selects:
                return (small(layout, dtype), self.mask_slot, *starts), (large(layout),)
            case Operation.BACKWARD if self.reduction is Reduction.NORM:
                return (small(layout, dtype), large(layout)), (large(layout),)
            case Operation.BACKWARD:
                return (small(layout, dtype),), (large(layout),)
            case Operation.LOCATE:
                return (self.mask_slot, *starts), (small(self.result_layout, self.index_dtype),)
            case Operation.CHECK_MASK:
                return (self.mask_slot,), ()
            case Operation.ENCODE:
                return (small(layout, self.index_dtype),), (self.mask_slot,)
            case Operation.UNPOOL:
                return (small(layout, dtype), small(layout, self.index_dtype)), (large(self.result_layout),)
            case Operation.TAKE:
                return (self.input_slot(self.result_layout), small(layout, self.index_dtype)), (
                    small(layout, dtype),
                )

    def _slot(self, sizes: Sequence[int], layout: Layout, dtype: torch.dtype) -> Slot:
        shape = (self.batch, self.channels, *sizes[3 - self.rank :])
        strides = dense_strides(shape, layout)
        return Slot(shape, strides, dtype) if self.batched else Slot(shape[1:], strides[1:], dtype)


def dense_strides(shape: Sequence[int], layout: Layout) -> tuple[int, ...]:
    """The strides of a batched tensor without gaps."""
    spatial = range(len(shape) - 1, 1, -1)
    innermost_first = (1, *spatial, 0) if layout is Layout.CHANNELS_LAST else (*spatial, 1, 0)
    strides, stride = [0] * len(shape), 1
    for dimension in innermost_first:
        strides[dimension] = stride
        stride = stride * larger(shape[dimension], 1)
    return tuple(strides)


class Plan(NamedTuple):
    """A back end's answer to a problem that it accepts.

    `run` takes the operands and then the results, each in the form of its slot and none empty. It writes
    every element of the results, and returns True if it objects to an index or a mask entry. Whatever the
    operands hold, it touches no memory outside them.
    """

    kernel: str
    run: Callable[..., bool | None]


class Declined(Exception):
    """Raised by a back end's `plan(operation, problem)` for a valid problem that it does not take."""
