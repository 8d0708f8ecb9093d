"""Reads the arguments of `pool`, which has one reader for every reduction and rank."""

import math
from typing import Any, NamedTuple

from flashpool._core import geometry
from flashpool._core.arguments import Reader, axis_name, listed
from flashpool._core.call import Call, Reading
from flashpool._core.dtypes import DType
from flashpool._core.forms import Form
from flashpool._core.geometry import statically_true
from flashpool._core.reductions.reading import STATISTICS, ReductionArguments, lacks_empty
from flashpool._core.windows.border import Border
from flashpool._core.windows.families import sliding
from flashpool._core.windows.groups import Windows
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.validation import in_layout_of

PADDING_MODES = ("reflect", "replicate", "circular", "symmetric")


def read(arguments: tuple[Any, ...], input: Form, valid: Form | None) -> Reading:
    """`arguments` are the fields of a `WindowArguments`, and then those of a `ReductionArguments`."""
    window, statistic = (
        WindowArguments(*[listed(each, least=1) for each in arguments[:6]]),
        ReductionArguments(*arguments[6:]),
    )
    reader = Reader("pool", input.shape[-window.rank(input) :])
    reduction = statistic.read(reader, STATISTICS, input.dtype, masked=valid is not None)
    windows, border = window.read(reader)
    if border is not None and valid is not None:
        pairs = zip(valid.shape[-windows.rank :], windows.sizes, strict=True)
        sizes = [own if statically_true(own == 1) else padded for own, padded in pairs]
        valid = Form((*valid.shape[: -windows.rank], *sizes), valid.dtype, valid.device)
    call = in_layout_of(Call("pool", windows, reduction), input, None, valid)
    converts = input.dtype.is_complex or (valid is not None and lacks_empty(reduction, input.dtype))
    return Reading(call, Operation.POOL, converts=converts, border=border)


class WindowArguments(NamedTuple):
    kernel_size: Any
    stride: Any
    padding: Any
    dilation: Any
    ceil_mode: Any
    padding_mode: Any

    def read(self, reader: Reader) -> tuple[Windows, Border | None]:
        """With a border, the windows are those of the padded input."""
        mode = self.padding_mode
        if mode is not None and not (isinstance(mode, str) and mode in PADDING_MODES):
            rule = f"it must be None or one of {', '.join(PADDING_MODES)}"
            raise ValueError(reader.complaint("padding_mode", mode, rule))
        windows = sliding(reader, *self[:5], whole_axes=True)._replace(as_pytorch=False)
        if mode is None:
            return windows, None
        self._check_reach(reader, windows)
        margins = _margins(windows)
        sizes = tuple([size + pair[0] + pair[1] for size, pair in zip(windows.sizes, margins, strict=True)])
        return windows._replace(sizes=sizes, padding=(0, 0) * windows.rank), Border(mode, margins)

    def rank(self, input: Form) -> int:
        value, reader = self.kernel_size, Reader("pool")
        rule = "it must be a sequence with an entry for each of the last 1 to 3 axes, such as (3, 3)"
        if not isinstance(value, (tuple, list)):
            raise TypeError(reader.complaint("kernel_size", value, rule))
        if not 1 <= len(value) <= 3:
            raise ValueError(reader.complaint("kernel_size", value, rule))
        if len(value) > input.ndim:
            rule = f"the input of shape {tuple(input.shape)} has fewer axes than that"
            raise ValueError(reader.complaint("kernel_size", value, rule))
        if any(statically_true(size == 0) for size in input.shape[-len(value) :]):
            raise RuntimeError(f"pool: input has shape {tuple(input.shape)}, but no pooled axis may be empty")
        return len(value)

    def _check_reach(self, reader: Reader, windows: Windows) -> None:
        """Padding may mirror or wrap an axis once. Reflection leaves out the element at the edge."""
        sizes = [
            size + sum(windows.padding[2 * axis : 2 * axis + 2]) for axis, size in enumerate(reader.sizes)
        ]
        if statically_true(math.prod(sizes) >= 2**48):
            raise RuntimeError(
                reader.complaint("padding", self.padding, "no memory holds a copy with so much")
            )
        for axis, size in enumerate(reader.sizes if self.padding_mode != "replicate" else ()):
            most = size - 1 if self.padding_mode == "reflect" else size
            if any(statically_true(amount > most) for amount in windows.padding[2 * axis : 2 * axis + 2]):
                rule = (
                    f"with padding_mode {self.padding_mode!r} it may be at most {most} "
                    f"along the {axis_name(axis, reader.rank)} of {size}"
                )
                raise RuntimeError(reader.complaint("padding", self.padding, rule))


def _margins(windows: Windows) -> tuple[tuple[int, int], ...]:
    """How much of the padding a padded copy must hold, for its windows to be those of the call."""
    found = []
    for axis, size in enumerate(windows.sizes):
        before, after = windows.padding[2 * axis], windows.padding[2 * axis + 1]
        if windows.ceil_mode:
            # Ceil mode would otherwise add a window that starts in the padding.
            steps = windows.kernel[axis], windows.stride[axis], before, after, windows.dilation[axis]
            along = geometry.sliding(size, *steps, True)
            reach = along.start(along.outputs - 1) + along.extent
            after = geometry.smaller(after, geometry.larger(reach - size, 0))
        found.append((before, after))
    return tuple(found)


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
