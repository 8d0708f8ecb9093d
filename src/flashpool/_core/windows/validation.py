"""Checks a call on windows against its arrays, and turns it into the problem that kernels are given."""

import math
from collections.abc import Sequence

from flashpool._core import forms, geometry
from flashpool._core.arguments import LARGEST_ARGUMENT, axis_name
from flashpool._core.call import Call
from flashpool._core.dtypes import COMPLEX, FLOATS, INTEGERS, WIDE_UNSIGNED, DType, holds, in_dtype
from flashpool._core.forms import Device, Form, Layout
from flashpool._core.geometry import UNIT, Axis, Kind, statically_true
from flashpool._core.reductions import Mean, Norm, Reduction
from flashpool._core.reductions.reading import empty_error, lacks_empty
from flashpool._core.windows import taps
from flashpool._core.windows.border import PADDING_MODES, Border, with_margins
from flashpool._core.windows.problem import WindowProblem

LARGEST_PRODUCT = 2**62 - 1
"""Bounds each product of sizes, so that no sum of two of them wraps in 64 bits."""
LARGEST_PADDED_PLANE = 2**48

OTHER_AXES = "To pool other axes than the last, name them in dim="


class EmptyWindow(RuntimeError):
    """A window holds nothing but padding."""


def is_global_mean(call: Call) -> bool:
    ones = all(statically_true(count == 1) for count in call.groups.outputs)
    return call.groups.kind is Kind.ADAPTIVE and isinstance(call.reduction, Mean) and ones


def is_channels_last(input: Form, call: Call) -> bool:
    """Whether strides grow from the channels through the plane to the batch, as ATen judges it.

    So a slice of such a tensor counts, and where sizes of 1 leave a doubt the default layout wins.
    """
    shape, strides = input.shape, [abs(stride) for stride in input.strides]
    channels = input.ndim - call.groups.rank - 1
    if not strides or channels < 0 or (channels > 1 and call.groups.as_pytorch) or strides[channels] == 0:
        return False
    # PyTorch's Lp pooling starts by making a dense tensor, which forgets strides that are never taken.
    forgets = isinstance(call.reduction, Norm) and call.groups.rank == 2
    reach = 0
    for dimension in (channels, *range(input.ndim - 1, channels, -1)):
        if forgets and dimension != channels and shape[dimension] == 1:
            continue
        if strides[dimension] < reach or shape[dimension] == 0:
            return False
        reach = strides[dimension] * shape[dimension]
    if reach == strides[channels]:
        return False
    if channels == 0 or strides[channels - 1] >= reach:
        return True
    return isinstance(call.reduction, Norm) and (strides[0] == 0 or (forgets and shape[0] == 1))


def in_layout_of(call: Call, input: Form, *others: Form | None) -> Call:
    """The call on these arrays, with the input's layout noted in its windows."""
    return call.over(channels_last=is_channels_last(input, call)).on(input, *others)


def resolve(
    call: Call, first: Form, valid: Form | None = None, backward: bool = False, keeps_winners: bool = False
) -> WindowProblem:
    """Of the `first` operand this needs the dtype, the device and the shape in front of the pooled axes."""
    windows = call.groups
    rank, planes = windows.rank, tuple(first.shape[: first.ndim - windows.rank])
    check_dtype(call, first.dtype, backward)
    if windows.as_pytorch:
        _check_emptiness(call, planes, backward)
    if valid is not None:
        _check_broadcast(call, tuple(valid.shape), (*planes, *windows.sizes))
    call, border = _bordered(call, first.dtype) if windows.padding_modes else (call, None)
    axes = [_axis(call, axis) for axis in range(rank)]
    _check_limits(call, axes, planes)
    if windows.footprint is not None or windows.weights is not None:
        _check_taps(call, axes, first.dtype)
    stays = windows.channels_last and (
        not windows.as_pytorch or _keeps_layout(call, axes, planes, first.device, keeps_winners)
    )
    depth, height, width = [UNIT] * (3 - rank) + axes
    return WindowProblem(
        call.reduction,
        (depth, height, width),
        rank,
        planes,
        first.dtype,
        first.device,
        Layout.CHANNELS_LAST if windows.channels_last else Layout.DEFAULT,
        Layout.CHANNELS_LAST if stays else Layout.DEFAULT,
        windows.index_dtype,
        None if valid is None else tuple(valid.shape),
        windows.footprint,
        windows.weights,
        border,
    )


def _bordered(call: Call, dtype: DType) -> tuple[Call, Border | None]:
    """The call on the padded input, and its border. The operator may be called without `pool`'s checks."""
    function, windows, reduction = call.function, call.groups, call.reduction
    modes, fill = windows.padding_modes, windows.fill
    if windows.as_pytorch or windows.kind is not Kind.SLIDING or has_habits_of_pytorch(reduction):
        raise ValueError(f"{function}: only the windows and reductions of pool take a padding_mode")
    if len(modes) != windows.rank or any(mode is not None and mode not in PADDING_MODES for mode in modes):
        raise ValueError(f"{function}: {modes} does not give a padding_mode for each axis")
    if any(statically_true(amount < 0) for amount in windows.padding):
        raise ValueError(f"{function}: padding is {tuple(windows.padding)}, but none may be negative")
    if dtype in INTEGERS:
        # A graph holds no integer from 2^63 on, so there it has wrapped around.
        fill = fill + 2**64 if dtype is DType.uint64 and fill < 0 else fill
        if not holds(dtype, fill):
            raise ValueError(f"{function}: fill is {fill}, but the input is {dtype.name}, which lacks it")
    padded, border = with_margins(windows._replace(fill=in_dtype(fill, dtype) if dtype in INTEGERS else fill))
    if statically_true(math.prod(padded.sizes) >= LARGEST_PADDED_PLANE):
        raise RuntimeError(f"{function}: padding is {tuple(windows.padding)}, but no memory holds so much")
    return Call(function, padded, reduction, call.forms), border


def has_habits_of_pytorch(reduction: Reduction) -> bool:
    """Whether a result may depend on more than the elements that count in its window."""
    is_own_mean = isinstance(reduction, Mean) and (reduction.count_padding or reduction.divisor is not None)
    return is_own_mean or not reduction.is_statistic


def _check_taps(call: Call, axes: Sequence[Axis], dtype: DType) -> None:
    function, windows, reduction = call.function, call.groups, call.reduction
    if windows.as_pytorch or windows.kind is not Kind.SLIDING:
        raise ValueError(f"{function}: only the windows of pool take a footprint or weights")
    taps.check_values(function, reduction, windows.kernel, windows.footprint, windows.weights)
    if (
        windows.weights is not None
        and (reduction.result_dtype or dtype) in INTEGERS
        and not reduction.to_nearest
    ):
        raise ValueError(f"{function}: a result with weights must have a float type")
    is_known = taps.is_known(windows.footprint)
    if is_known and lacks_empty(reduction, dtype) and taps.may_miss(axes, windows.footprint):
        raise empty_error(function, reduction, dtype, "the footprint may leave a window with no element")


def _check_broadcast(call: Call, valid: Sequence[int], shape: Sequence[int]) -> None:
    """`pool` has checked this, but the operator may be called without it."""
    pairs = zip(valid, shape, strict=False)
    if (
        not call.reduction.masked
        or len(valid) != len(shape)
        or any(statically_true(a != 1) and statically_true(a != b) for a, b in pairs)
    ):
        raise RuntimeError(f"{call.function}: a mask of shape {valid} does not go with an input of {shape}")


def _keeps_layout(
    call: Call, axes: Sequence[Axis], planes: Sequence[int], device: Device, keeps_winners: bool
) -> bool:
    """Whether PyTorch answers channels-last input with a channels-last result."""
    rank, extreme = len(axes), call.groups.kind is Kind.SLIDING and call.reduction.selects
    if rank == 3 and extreme:
        return True
    if len(planes) == 1 or call.groups.kind is Kind.FRACTIONAL:
        return False
    if call.groups.kind is Kind.INDEXED:
        return rank == 2
    if rank == 3:
        return is_global_mean(call)
    if isinstance(call.reduction, Norm):
        # It ends with elementwise operators, which prefer the default strides where both describe a tensor.
        return not statically_true(planes[1] == 1) and not all(
            statically_true(axis.outputs == 1) for axis in axes
        )
    return not (rank == 1 and extreme and not keeps_winners and device.type == "cpu")


def check_dtype(call: Call, dtype: DType, backward: bool = False) -> None:
    allowed: tuple[DType, ...] = FLOATS
    if is_global_mean(call):
        allowed += COMPLEX
    elif not backward and call.groups.kind is not Kind.FRACTIONAL:
        if call.reduction.selects or call.reduction.result_dtype is not None:
            allowed += tuple([each for each in INTEGERS if each not in WIDE_UNSIGNED])
        elif call.groups.kind is Kind.SLIDING and (call.reduction.is_linear or call.reduction.keeps_integers):
            allowed += (DType.int64,)
        if not call.groups.as_pytorch:
            allowed += WIDE_UNSIGNED
    forms.check_dtype(call.function, dtype, allowed)


def _check_emptiness(call: Call, planes: Sequence[int], backward: bool) -> None:
    """A batch may always be empty. The other dimensions may where PyTorch lets them."""
    if is_global_mean(call):
        return
    adaptive = call.groups.kind is Kind.ADAPTIVE
    sizes = call.groups.outputs if call.groups.kind is Kind.INDEXED else call.groups.sizes
    if len(planes) == 1:
        needs_channels = call.groups.kind is Kind.SLIDING
    else:
        needs_channels = backward or not (adaptive and isinstance(call.reduction, Mean) and len(sizes) < 3)
    if any(statically_true(size == 0) for size in sizes) or (
        needs_channels and any(statically_true(size == 0) for size in planes[-1:])
    ):
        shape = (*planes, *sizes)
        raise RuntimeError(f"{call.function}: input has shape {shape}, but only the batch may be empty")
    if adaptive and backward and any(statically_true(count == 0) for count in call.groups.outputs):
        raise RuntimeError(
            f"{call.function}: output_size is {tuple(call.groups.outputs)}, but backward needs an output"
        )


def _check_limits(call: Call, axes: Sequence[Axis], planes: Sequence[int]) -> None:
    function, sizes, outputs = call.function, tuple(call.groups.sizes), tuple(axis.outputs for axis in axes)
    for shape in (*planes, *sizes), (*planes, *outputs):
        # An index takes 8 bytes, however narrow the values are.
        if statically_true(math.prod([geometry.larger(size, 1) for size in shape]) * 8 > LARGEST_PRODUCT):
            raise RuntimeError(f"{function}: the call has a tensor of shape {shape}, past 2^59 elements")
    if any(statically_true(axis.size * axis.outputs > LARGEST_PRODUCT) for axis in axes):
        raise RuntimeError(
            f"{function}: the input's sizes are {sizes} and the output's {outputs}, "
            "but along each axis their product must be under 2^62"
        )
    if statically_true(math.prod([axis.kernel for axis in axes]) > LARGEST_PRODUCT):
        kernel = tuple(call.groups.kernel)
        raise RuntimeError(f"{function}: kernel_size is {kernel}, but its product must be under 2^62")
    if call.groups.index_dtype == DType.int32 and statically_true(math.prod(sizes) > 2**31):
        raise RuntimeError(
            f"{function}: the indices are int32, but a plane of sizes {sizes} has more than 2^31 elements"
        )


def _axis(call: Call, axis: int) -> Axis:
    if call.groups.kind is Kind.SLIDING:
        return _sliding_axis(call, axis)
    size, outputs = call.groups.sizes[axis], call.groups.outputs[axis]
    if call.groups.kind is Kind.ADAPTIVE:
        return geometry.adaptive(size, outputs)
    if call.groups.kind is Kind.INDEXED:
        return Axis(Kind.INDEXED, size, outputs, kernel=1)
    kernel = call.groups.kernel[axis]
    if statically_true(outputs + kernel - 1 > size):
        raise RuntimeError(
            f"{call.function}: output_size is {tuple(call.groups.outputs)} and kernel_size "
            f"{tuple(call.groups.kernel)}, but the {axis_name(axis, call.groups.rank)} of {size} has room "
            f"for only {max(size - kernel + 1, 0)} such windows"
        )
    return Axis(Kind.FRACTIONAL, size, outputs, kernel)


def _sliding_axis(call: Call, axis: int) -> Axis:
    before, after = call.groups.padding[2 * axis], call.groups.padding[2 * axis + 1]
    size, kernel, stride = call.groups.sizes[axis], call.groups.kernel[axis], call.groups.stride[axis]
    windows: Axis = call.groups.sliding_axis(axis)

    def complaint(rule: str) -> str:
        return (
            f"{call.function}: along the {axis_name(axis, call.groups.rank)} of {size}, kernel_size is "
            f"{kernel}, stride {stride}, padding {(before, after)} and dilation {windows.dilation}, "
            f"but {rule}"
        )

    if statically_true(before > LARGEST_ARGUMENT) or statically_true(after > LARGEST_ARGUMENT):
        raise RuntimeError(complaint(f"padding may be at most {LARGEST_ARGUMENT}"))
    if statically_true(size == 0) and statically_true(
        windows.outputs == 0
    ):  # PyTorch's calls never get here.
        return windows
    if statically_true(windows.outputs < 1):
        rule = f"a window spans {windows.extent} and must fit in the padded input"
        raise RuntimeError(complaint(f"{rule}. {OTHER_AXES}" if call.function == "pool" else rule))
    if _has_empty_window(windows):
        raise EmptyWindow(complaint("every window must hold a real element, and one holds only padding"))
    return windows


def _has_empty_window(axis: Axis) -> bool:
    """Decides without visiting the windows, of which there may be billions."""
    if statically_true(axis.before >= axis.extent) or statically_true(
        axis.start(axis.outputs - 1) >= axis.size
    ):
        return True
    if not statically_true(axis.dilation > axis.size):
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
