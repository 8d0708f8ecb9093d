"""Checks a `Pooling` against its tensors, and turns it into the `Problem` that a back end is given."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from flashpool._core import geometry
from flashpool._core.arguments import LARGEST_ARGUMENT, axis_name, surely
from flashpool._core.geometry import UNIT, Axis, Kind
from flashpool._core.operations import Operation
from flashpool._core.pooling import Pooling
from flashpool._core.problem import Layout, Problem
from flashpool._core.reductions import FLOATS, INTEGERS, Reduction

LARGEST_PRODUCT = 2**62 - 1
"""Bounds each product of sizes, so that no sum of two of them wraps in 64 bits."""


class EmptyWindow(RuntimeError):
    """A window holds nothing but padding."""


def is_global_mean(pooling: Pooling) -> bool:
    ones = all(surely(count == 1) for count in pooling.outputs)
    return pooling.kind is Kind.ADAPTIVE and pooling.reduction is Reduction.MEAN and ones


def is_channels_last(tensor: Tensor, pooling: Pooling) -> bool:
    """Whether strides grow from the channels through the plane to the batch, as ATen judges it.

    So a slice of such a tensor counts, and where sizes of 1 leave a doubt the default layout wins.
    """
    shape, strides = tensor.shape, tensor.stride()
    channels = tensor.dim() - pooling.rank - 1
    if channels < 0 or (channels > 1 and pooling.as_pytorch) or strides[channels] == 0:
        return False
    # PyTorch's Lp pooling starts by making a dense tensor, which forgets strides that are never taken.
    forgets = pooling.reduction is Reduction.NORM and pooling.rank == 2
    reach = 0
    for dimension in (channels, *range(tensor.dim() - 1, channels, -1)):
        if forgets and dimension != channels and shape[dimension] == 1:
            continue
        if strides[dimension] < reach or shape[dimension] == 0:
            return False
        reach = strides[dimension] * shape[dimension]
    if reach == strides[channels]:
        return False
    if channels == 0 or strides[channels - 1] >= reach:
        return True
    return pooling.reduction is Reduction.NORM and (strides[0] == 0 or (forgets and shape[0] == 1))


def bind(pooling: Pooling, input: Tensor) -> Pooling:
    """Notes the input's layout. A trace leaves that to PyTorch's operators, when it runs."""
    if torch.jit.is_tracing() and not pooling.as_pytorch:  # type: ignore[attr-defined]
        return pooling
    return pooling._replace(channels_last=is_channels_last(input, pooling))


def resolve(
    operation: Operation,
    pooling: Pooling,
    planes: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    valid: tuple[int, ...] | None = None,
) -> Problem:
    """`planes` is the shape in front of the pooled axes, and `valid` that of the caller's mask."""
    rank = pooling.rank
    check_dtype(operation, pooling, dtype)
    if pooling.as_pytorch:
        _check_emptiness(operation, pooling, planes)
    if valid is not None:
        _check_broadcast(pooling, valid, (*planes, *pooling.sizes))
    axes = [_axis(pooling, axis) for axis in range(rank)]
    _check_limits(pooling, axes, planes)
    stays = pooling.channels_last and (
        not pooling.as_pytorch or _keeps_layout(operation, pooling, axes, planes, device)
    )
    depth, height, width = [UNIT] * (3 - rank) + axes
    return Problem(
        pooling.reduction,
        (depth, height, width),
        rank,
        tuple(planes),
        dtype,
        device,
        Layout.CHANNELS_LAST if pooling.channels_last else Layout.DEFAULT,
        Layout.CHANNELS_LAST if stays else Layout.DEFAULT,
        pooling.count_padding,
        pooling.divisor,
        pooling.power,
        pooling.index_dtype,
        pooling.result_dtype,
        pooling.correction,
        pooling.value_if_empty,
        pooling.omits,
        pooling.skip_nan,
        valid,
    )


def _check_broadcast(pooling: Pooling, valid: Sequence[int], shape: Sequence[int]) -> None:
    """`pool` has checked this, but the operator may be called without it."""
    pairs = zip(valid, shape, strict=False)
    if (
        not pooling.masked
        or len(valid) != len(shape)
        or any(surely(a != 1) and surely(a != b) for a, b in pairs)
    ):
        raise RuntimeError(
            f"{pooling.function}: a mask of shape {valid} does not go with an input of {shape}"
        )


def _keeps_layout(
    operation: Operation, pooling: Pooling, axes: Sequence[Axis], planes: Sequence[int], device: torch.device
) -> bool:
    """Whether PyTorch answers channels-last input with a channels-last result."""
    rank, extreme = len(axes), pooling.kind is Kind.SLIDING and pooling.reduction.selects
    if rank == 3 and extreme:
        return True
    if len(planes) == 1 or pooling.kind is Kind.FRACTIONAL:
        return False
    if pooling.kind is Kind.INDEXED:
        return rank == 2
    if rank == 3:
        return is_global_mean(pooling)
    if pooling.reduction is Reduction.NORM:
        # It ends with elementwise operators, which prefer the default strides where both describe a tensor.
        return not surely(planes[1] == 1) and not all(surely(axis.outputs == 1) for axis in axes)
    return not (rank == 1 and extreme and operation is Operation.POOL and device.type == "cpu")


def check_dtype(operation: Operation, pooling: Pooling, dtype: torch.dtype) -> None:
    allowed: tuple[torch.dtype, ...] = FLOATS
    if is_global_mean(pooling):
        allowed += (torch.complex64, torch.complex128)
    elif operation is not Operation.BACKWARD and pooling.kind is not Kind.FRACTIONAL:
        if pooling.reduction.selects or pooling.result_dtype is not None:
            allowed += INTEGERS
        elif pooling.reduction.is_linear and pooling.kind is Kind.SLIDING:
            allowed += (torch.int64,)
    if dtype not in allowed:
        names = ", ".join(str(name).removeprefix("torch.") for name in allowed)
        raise NotImplementedError(
            f"{pooling.function}: input has dtype {dtype}, but it must be one of {names}"
        )


def _check_emptiness(operation: Operation, pooling: Pooling, planes: Sequence[int]) -> None:
    """A batch may always be empty. The other dimensions may where PyTorch lets them."""
    if is_global_mean(pooling):
        return
    adaptive, backward = pooling.kind is Kind.ADAPTIVE, operation is Operation.BACKWARD
    sizes = pooling.outputs if pooling.kind is Kind.INDEXED else pooling.sizes
    if len(planes) == 1:
        needs_channels = pooling.kind is Kind.SLIDING
    else:
        needs_channels = backward or not (adaptive and pooling.reduction is Reduction.MEAN and len(sizes) < 3)
    if any(surely(size == 0) for size in sizes) or (
        needs_channels and any(surely(size == 0) for size in planes[-1:])
    ):
        shape = (*planes, *sizes)
        raise RuntimeError(f"{pooling.function}: input has shape {shape}, but only the batch may be empty")
    if adaptive and backward and any(surely(count == 0) for count in pooling.outputs):
        raise RuntimeError(
            f"{pooling.function}: output_size is {tuple(pooling.outputs)}, but backward needs an output"
        )


def _check_limits(pooling: Pooling, axes: Sequence[Axis], planes: Sequence[int]) -> None:
    function, sizes, outputs = pooling.function, tuple(pooling.sizes), tuple(axis.outputs for axis in axes)
    for shape in (*planes, *sizes), (*planes, *outputs):
        # An index takes 8 bytes, however narrow the values are.
        if surely(math.prod([geometry.larger(size, 1) for size in shape]) * 8 > LARGEST_PRODUCT):
            raise RuntimeError(f"{function}: the call has a tensor of shape {shape}, past 2^59 elements")
    if any(surely(axis.size * axis.outputs > LARGEST_PRODUCT) for axis in axes):
        raise RuntimeError(
            f"{function}: the input's sizes are {sizes} and the output's {outputs}, "
            "but along each axis their product must be under 2^62"
        )
    if surely(math.prod([axis.kernel for axis in axes]) > LARGEST_PRODUCT):
        kernel = tuple(pooling.kernel)
        raise RuntimeError(f"{function}: kernel_size is {kernel}, but its product must be under 2^62")
    if pooling.index_dtype == torch.int32 and surely(math.prod(sizes) > 2**31):
        raise RuntimeError(
            f"{function}: the indices are int32, but a plane of sizes {sizes} has more than 2^31 elements"
        )


def _axis(pooling: Pooling, axis: int) -> Axis:
    if pooling.kind is Kind.SLIDING:
        return _sliding_axis(pooling, axis)
    size, outputs = pooling.sizes[axis], pooling.outputs[axis]
    if pooling.kind is Kind.ADAPTIVE:
        return geometry.adaptive(size, outputs)
    if pooling.kind is Kind.INDEXED:
        return Axis(Kind.INDEXED, size, outputs, kernel=1)
    kernel = pooling.kernel[axis]
    if surely(outputs + kernel - 1 > size):
        raise RuntimeError(
            f"{pooling.function}: output_size is {tuple(pooling.outputs)} and kernel_size "
            f"{tuple(pooling.kernel)}, but the {axis_name(axis, pooling.rank)} of {size} has room for "
            f"only {max(size - kernel + 1, 0)} such windows"
        )
    return Axis(Kind.FRACTIONAL, size, outputs, kernel)


def _sliding_axis(pooling: Pooling, axis: int) -> Axis:
    before, after = pooling.padding[2 * axis], pooling.padding[2 * axis + 1]
    size, kernel, stride = pooling.sizes[axis], pooling.kernel[axis], pooling.stride[axis]
    windows = geometry.sliding(size, kernel, stride, before, after, pooling.dilation[axis], pooling.ceil_mode)

    def complaint(rule: str) -> str:
        return (
            f"{pooling.function}: along the {axis_name(axis, pooling.rank)} of {size}, kernel_size is "
            f"{kernel}, stride {stride}, padding {(before, after)} and dilation {windows.dilation}, "
            f"but {rule}"
        )

    if surely(before > LARGEST_ARGUMENT) or surely(after > LARGEST_ARGUMENT):
        raise RuntimeError(complaint(f"padding may be at most {LARGEST_ARGUMENT}"))
    if surely(windows.outputs < 1):
        raise RuntimeError(complaint(f"a window spans {windows.extent} and must fit in the padded input"))
    if _has_empty_window(windows):
        raise EmptyWindow(complaint("every window must hold a real element, and one holds only padding"))
    return windows


def _has_empty_window(axis: Axis) -> bool:
    """Decides without visiting the windows, of which there may be billions."""
    if surely(axis.before >= axis.extent) or surely(axis.start(axis.outputs - 1) >= axis.size):
        return True
    if not surely(axis.dilation > axis.size):
        return False
    # Taps this far apart can step over the whole input. A window that starts in the padding has its first
    # chance at its start modulo the dilation, and misses if adding the gap carries that past a multiple.
    count = min(axis.outputs, geometry.ceil_divide(axis.before, axis.stride))
    first, gap = -axis.before % axis.dilation, axis.dilation - axis.size
    sums = [_sum_of_floors(count, axis.stride, offset, axis.dilation) for offset in (first, first + gap)]
    return sums[0] != sums[1]


def _sum_of_floors(count: int, step: int, offset: int, divisor: int) -> int:
    """The sum of `(offset + i * step) // divisor` for `i` below `count`, in Euclid's number of steps."""
    if count == 0:
        return 0
    whole = step // divisor * count * (count - 1) // 2 + offset // divisor * count
    step, offset = step % divisor, offset % divisor
    # What is left counts the lattice points under a line, and so does the sum with the axes swapped.
    end = offset + count * step
    return whole + _sum_of_floors(end // divisor, divisor, end % divisor, step)
