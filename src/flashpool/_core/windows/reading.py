"""Reads the arguments of `pool`, which has one reader for every reduction and rank."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from flashpool._core import dtypes
from flashpool._core.arguments import Reader, listed
from flashpool._core.call import Call, Reading
from flashpool._core.dtypes import INTEGERS, DType
from flashpool._core.forms import Form
from flashpool._core.geometry import Kind, statically_true
from flashpool._core.reductions import Extreme, Reduction
from flashpool._core.reductions.reading import STATISTICS, ReductionArguments, lacks_empty
from flashpool._core.windows import taps
from flashpool._core.windows.arrangement import arrange
from flashpool._core.windows.border import PADDING_MODES, with_margins
from flashpool._core.windows.families import sliding
from flashpool._core.windows.groups import Windows
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.taps import TapArguments
from flashpool._core.windows.validation import OTHER_AXES, in_layout_of


class WindowArguments(NamedTuple):
    kernel_size: Any
    stride: Any
    padding: Any
    dilation: Any
    ceil_mode: Any
    dim: Any
    padding_mode: Any
    fill: Any

    def dims(self, input: Form) -> list[int]:
        """The axis of each entry of the kernel."""
        kernel, reader = self.kernel_size, Reader("pool")
        entries = [self.dim] if self.dim is not None and not isinstance(self.dim, (tuple, list)) else self.dim
        if entries is None:
            rule = "it must be a sequence with an entry for each of the last 1 to 3 axes, such as (3, 3)"
            if not isinstance(kernel, (tuple, list)):
                raise TypeError(reader.complaint("kernel_size", kernel, rule))
            if not 1 <= len(kernel) <= 3:
                raise ValueError(reader.complaint("kernel_size", kernel, f"{rule}. {OTHER_AXES}"))
            if len(kernel) > input.ndim:
                rule = f"the input of shape {tuple(input.shape)} has fewer axes than that"
                raise ValueError(reader.complaint("kernel_size", kernel, rule))
            return list(range(input.ndim - len(kernel), input.ndim))
        dims = [reader.integer("dim", self.dim, entry) for entry in entries]
        if not all(-input.ndim <= dim < input.ndim for dim in dims):
            raise IndexError(reader.complaint("dim", self.dim, f"the input has shape {tuple(input.shape)}"))
        # Indexing makes a compiler fix an axis that it holds as a symbol, which `in` would never find.
        dims = [list(range(input.ndim))[dim] for dim in dims]
        if not 1 <= len(dims) <= 3 or len(set(dims)) < len(dims):
            raise ValueError(reader.complaint("dim", self.dim, "it must name 1 to 3 different axes"))
        if isinstance(kernel, (tuple, list)) and len(kernel) not in (1, len(dims)):
            raise ValueError(reader.complaint("dim", self.dim, f"the windows have {len(kernel)} axes"))
        return dims

    def modes(self, reader: Reader) -> list[str | None]:
        given = reader.entries("padding_mode", self.padding_mode, error=ValueError)
        return [
            None if each is None else reader.choice("padding_mode", each, PADDING_MODES) for each in given
        ]

    def constant(self, reader: Reader, modes: Sequence[str | None], dtype: DType) -> float:
        """The fill, which is an int if the input holds integers."""
        fill = reader.real("fill", self.fill, self.fill)
        if fill != 0 and "constant" not in modes:
            raise ValueError(reader.complaint("fill", self.fill, "it goes with the padding_mode 'constant'"))
        if dtype not in INTEGERS:
            if dtype.max * (1 + dtype.eps / 4) < abs(fill) < math.inf:
                raise ValueError(reader.complaint("fill", self.fill, f"it is too large for {dtype.name}"))
            return fill if fill == fill else math.nan  # As part of a key, a NaN equals only its own self.
        if not dtypes.holds(dtype, fill) or not dtype.min <= int(self.fill) <= dtype.max:
            raise ValueError(
                reader.complaint("fill", self.fill, f"the input is {dtype.name}, which lacks it")
            )
        return int(self.fill)


def read(arguments: tuple[Any, ...], input: Form, valid: Form | None) -> Reading:
    """`arguments` are the fields of `WindowArguments`, those of `TapArguments`, whether a derivative may be
    wanted, and the fields of `ReductionArguments`."""
    window, dims, asked = as_asked(arguments, input)
    given_taps, may_derive = TapArguments(*arguments[8:11]), arguments[11]
    reader = Reader("pool", asked.sizes)
    reduction = _reduction(reader, ReductionArguments(*arguments[12:]), given_taps, input.dtype, valid)
    modes = window.modes(reader)
    given_taps.check_sizes(reader, asked.kernel)
    fill = window.constant(reader, modes, input.dtype)

    pooled = [
        dim
        for axis, dim in enumerate(dims)
        if _is_pooled(asked, axis, input, window.padding)
        or (given_taps.is_weighted(axis) and not statically_true(input.shape[dim] == 0))
    ]
    picks = reduction.selects or not reduction.is_associative
    arrangement = arrange(input, valid, pooled, keeps_order=may_derive and picks)
    input, valid = arrangement.view(input), None if valid is None else arrangement.view(valid)
    axes = [dims.index(group[0]) if group[0] in pooled else None for group in arrangement.groups]
    axes = axes[-arrangement.rank :]
    windows = _along(asked, axes, input.shape[-len(axes) :], given_taps)
    modes = [None if axis is None else modes[axis] for axis in axes]
    if isinstance(reduction, Extreme) and not (may_derive or reduction.min_count):
        modes = [_if_it_matters(mode, windows, axis) for axis, mode in enumerate(modes)]

    call = in_layout_of(Call("pool", _with_modes(windows, modes, fill), reduction), input, None, valid)
    converts = input.dtype.is_complex or (lacks_empty(reduction, input.dtype) and _may_be_empty(call))
    return Reading(
        call,
        Operation.POOL,
        converts=converts,
        arrangement=None if arrangement.changes_nothing else arrangement,
    )


def as_asked(arguments: tuple[Any, ...], input: Form) -> tuple[WindowArguments, list[int], Windows]:
    """The pooled axes and their windows in the caller's order, from the arguments of `read`."""
    window = WindowArguments(*([listed(each, least=1) for each in arguments[:7]] + [arguments[7]]))
    kernel_size = TapArguments(*arguments[8:11]).kernel_size(Reader("pool"), window.kernel_size)
    window = window._replace(kernel_size=kernel_size)
    dims = window.dims(input)
    reader = Reader("pool", [input.shape[dim] for dim in dims])
    return window, dims, sliding(reader, *window[:5], whole_axes=True)


def _reduction(
    reader: Reader, statistic: ReductionArguments, given_taps: TapArguments, dtype: DType, valid: Form | None
) -> Reduction:
    reduction = statistic.read(reader, STATISTICS, dtype, masked=valid is not None)
    if given_taps.weights is None:
        return reduction
    taps.check_reduction(reader.function, reduction)
    is_weighted = any(vector is not None for vector in given_taps.weights)
    if is_weighted and dtype in INTEGERS and statistic.result is None:
        return replace(reduction, result_dtype=dtypes.BY_NAME[statistic.default_float])
    return reduction


def _is_pooled(windows: Windows, axis: int, input: Form, padding: Any) -> bool:
    """An axis whose windows are its elements is not, and nor is an empty one that is to keep its length."""
    margins = windows.padding[2 * axis] + windows.padding[2 * axis + 1]
    if statically_true(windows.sizes[axis] == 0):
        is_same = isinstance(padding, str) and padding.lower() != "valid"
        if windows.kernel[axis] and (
            is_same or margins == (windows.kernel[axis] - 1) * windows.dilation[axis]
        ):
            return False
        raise RuntimeError(
            f"pool: input has shape {tuple(input.shape)}, but no pooled axis may be empty "
            "unless the padding is 'same' or 'same_lower'"
        )
    ones = windows.kernel[axis], windows.stride[axis], margins + 1
    return not all(statically_true(each == 1) for each in ones)


def _along(asked: Windows, axes: Sequence[int | None], sizes: Sequence[int], given: TapArguments) -> Windows:
    """The windows of an arranged view. `axes` has each axis's number among those that were asked for."""

    def each(values: Sequence[int], otherwise: int) -> tuple[int, ...]:
        return tuple([otherwise if axis is None else values[axis] for axis in axes])

    sides = zip(each(asked.padding[::2], 0), each(asked.padding[1::2], 0), strict=True)
    return Windows(
        Kind.SLIDING,
        tuple(sizes),
        each(asked.kernel, 1),
        each(asked.stride, 1),
        tuple([amount for pair in sides for amount in pair]),
        each(asked.dilation, 1),
        ceil_mode=asked.ceil_mode,
        as_pytorch=False,
        footprint=given.footprint_along(axes),
        weights=given.weights_along(axes, each(asked.kernel, 1)),
    )


def _if_it_matters(mode: str | None, windows: Windows, axis: int) -> str | None:
    """A maximum is the same without padding that only repeats elements of its own window."""
    if (
        mode not in ("replicate", "symmetric", "reflect")
        or windows.footprint is not None
        or windows.ceil_mode
    ):
        return mode
    kernel = windows.kernel[axis]
    most = kernel - 1 if mode == "replicate" else (kernel - (mode == "reflect")) // 2
    stays_inside = all(statically_true(amount <= most) for amount in windows.padding[2 * axis : 2 * axis + 2])
    return None if stays_inside and statically_true(windows.dilation[axis] == 1) else mode


def _with_modes(windows: Windows, modes: Sequence[str | None], fill: float) -> Windows:
    """Modes that pad nothing are dropped."""
    moded = windows._replace(padding_modes=tuple(modes), fill=fill)
    padded, border = with_margins(moded)
    return padded if border is None else moded


def _may_be_empty(call: Call) -> bool:
    windows, _ = with_margins(call.groups)
    if call.reduction.omits or not taps.is_known(windows.footprint):
        return call.reduction.omits
    return taps.may_miss([windows.sliding_axis(axis) for axis in range(windows.rank)], windows.footprint)


def check_mask(mask: Form, input: Form) -> None:
    if mask.dtype is not DType.bool:
        raise TypeError(
            f"pool: mask has dtype {mask.dtype.name}, but it must be bool, True where an element counts"
        )
    pairs = zip(reversed(mask.shape), reversed(input.shape), strict=False)
    if mask.ndim > input.ndim or any(
        statically_true(own != 1) and statically_true(own != size) for own, size in pairs
    ):
        raise RuntimeError(
            f"pool: mask has shape {tuple(mask.shape)}, but it must broadcast to the input's, "
            f"{tuple(input.shape)}"
        )
    if mask.device != input.device:
        raise RuntimeError(f"pool: mask is on {mask.device}, but it must be on {input.device}")
