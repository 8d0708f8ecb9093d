"""Reads a call's arguments into a `Pooling`, and refuses those that are wrong for any input.

torch.compile traces this module, and its integers may then be symbols.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsFloat, SupportsIndex

import torch

from flashpool._export.windows import at_least_zero

LARGEST_ARGUMENT = 2**31 - 1
AXIS_NAMES = ("depth", "height", "width")
PADDING_NAMES = ("valid", "same", "same_lower")


class Pooling(NamedTuple):
    """A call without its tensors, in the types that an operator's schema can hold.

    Nothing here depends on the batch or the channels, so those can be folded or sharded freely.
    """

    function: str  # as errors name it
    reduction: str  # a value of `Reduction`
    kind: str  # a value of `Kind`, or "unpool"
    kernel: Sequence[int] = ()
    stride: Sequence[int] = ()
    padding: Sequence[int] = ()  # before and after the first axis, then the second...
    dilation: Sequence[int] = ()
    outputs: Sequence[int] = ()  # unless the windows slide
    ceil_mode: bool = False
    count_padding: bool = True
    divisor: int | None = None
    power: float = 2.0
    sizes: Sequence[int] = ()  # of a plane before pooling, or after unpooling
    channels_last: bool = False
    index_dtype: torch.dtype = torch.int64


def surely(condition: Any) -> bool:
    """False for a condition on symbols, which is checked when the graph runs rather than guarded on."""
    return condition is True


def axis_name(axis: int, rank: int) -> str:
    return "length" if rank == 1 else AXIS_NAMES[axis - rank]


def describe(value: Any) -> str:
    """A value for an error message, which a tensor's contents would swamp."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"a {type(value).__name__} of shape {tuple(value.shape)} and dtype {value.dtype}"
    return repr(value)


class Reader:
    """Reads the arguments of one call on planes of the given sizes."""

    def __init__(self, function: str, sizes: Sequence[int]) -> None:
        self.function, self.sizes, self.rank = function, tuple(sizes), len(sizes)

    def complaint(self, name: str, value: Any, rule: str) -> str:
        return f"{self.function}: {name} is {describe(value)}, but {rule}"

    def flag(self, name: str, value: Any) -> bool:
        if not isinstance(value, bool):
            raise TypeError(self.complaint(name, value, "it must be True or False"))
        return value

    def integer(self, name: str, whole: Any, value: Any) -> Any:
        """Reads `value`, which is the argument `whole` or one of its entries."""
        if type(value) is int or isinstance(value, torch.SymInt):
            return value
        if isinstance(value, SupportsIndex) and not isinstance(value, bool):
            try:
                return operator.index(value)
            except TypeError:
                pass  # Arrays and tensors have the method whatever they hold.
        raise TypeError(self.complaint(name, whole, "it takes integers only"))

    def real(self, name: str, whole: Any, value: Any) -> float:
        if isinstance(value, (int, float, SupportsFloat)):
            try:
                return float(value)
            except (TypeError, ValueError):
                pass  # An array or a tensor of several numbers.
        raise TypeError(self.complaint(name, whole, "it takes real numbers only"))

    def entries(
        self, name: str, value: Any, *, exact: bool = False, error: type[Exception] = RuntimeError
    ) -> tuple[Any, ...]:
        """An entry for each axis. Unless `exact`, a sequence of one serves every axis, as a scalar does."""
        if not isinstance(value, (tuple, list)):
            return (value,) * self.rank
        if len(value) != self.rank and (exact or len(value) != 1):
            rule = f"it must be a single number or have {self.rank}, one for each axis"
            raise error(self.complaint(name, value, rule))
        return tuple(value) * (self.rank // len(value))

    def bounded(self, name: str, whole: Any, value: Any, axis: int, least: int) -> Any:
        number = self.integer(name, whole, value)
        if surely(number < least) or surely(number > LARGEST_ARGUMENT):
            rule = f"along the {axis_name(axis, self.rank)} it must be from {least} to {LARGEST_ARGUMENT}"
            raise RuntimeError(self.complaint(name, whole, rule))
        return number

    def positive(self, name: str, value: Any) -> tuple[int, ...]:
        return tuple(
            self.bounded(name, value, e, axis, 1) for axis, e in enumerate(self.entries(name, value))
        )

    def counts(self, value: Any, entries: Sequence[Any]) -> tuple[int, ...]:
        counts = tuple(self.integer("output_size", value, entry) for entry in entries)
        if any(surely(count < 0) for count in counts):
            raise RuntimeError(self.complaint("output_size", value, "a size cannot be negative"))
        return counts

    def window(self, kernel_size: Any, stride: Any, dilation: Any) -> tuple[tuple[int, ...], ...]:
        kernel = self.positive("kernel_size", kernel_size)
        absent = stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0)
        steps = kernel if absent else self.positive("stride", stride)
        return kernel, steps, self.positive("dilation", dilation)

    def named_padding(self, name: str, extents: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
        if name not in PADDING_NAMES:
            rule = f"the names are {', '.join(PADDING_NAMES)}, and one of them stands for every axis"
            raise TypeError(self.complaint("padding", name, rule))
        padding: tuple[int, ...] = ()
        for size, extent, stride in zip(self.sizes, extents, strides, strict=True):
            total = 0 if name == "valid" else at_least_zero(extent - 1 - (size - 1) % stride)
            less, more = total // 2, total - total // 2
            padding += (less, more) if name == "same" else (more, less)
        return padding

    def padding(self, value: Any, extents: Sequence[int] | None) -> tuple[int, ...]:
        """Reads integers and pairs. Given `extents`, an integer may reach only half of its window's."""
        padding: tuple[int, ...] = ()
        for axis, entry in enumerate(self.entries("padding", value)):
            along = f"along the {axis_name(axis, self.rank)}"
            paired = isinstance(entry, (tuple, list))
            if paired and len(entry) != 2:
                raise RuntimeError(self.complaint("padding", value, f"{along} it must be (before, after)"))
            pair = entry if paired else (entry, entry)
            padding += tuple(self.bounded("padding", value, amount, axis, 0) for amount in pair)
            if not paired and extents is not None and surely(padding[-1] > extents[axis] // 2):
                rule = f"{along} it may reach half the dilated kernel, {extents[axis] // 2}"
                raise RuntimeError(self.complaint("padding", value, f"{rule}; a pair may go further"))
        return padding

    # One method for each family, which takes the public function's arguments in its order.

    def sliding(
        self, reduction: str, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
    ) -> Pooling:
        kernel, steps, gaps = self.window(kernel_size, stride, dilation)
        extents = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, gaps, strict=True)]
        ceil = self.flag("ceil_mode", ceil_mode)
        if isinstance(padding, str):
            amounts, ceil = self.named_padding(padding, extents, steps), ceil and padding == "valid"
        else:
            amounts = self.padding(padding, extents)
        window = kernel, steps, amounts, gaps
        return Pooling(self.function, reduction, "sliding", *window, ceil_mode=ceil, sizes=self.sizes)

    def average(
        self,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        ceil_mode: Any,
        count_include_pad: Any,
        divisor_override: Any,
        dilation: Any,
    ) -> Pooling:
        pooling = self.sliding("mean", kernel_size, stride, padding, dilation, ceil_mode)
        divisor = None
        if divisor_override is not None:
            divisor = self.integer("divisor_override", divisor_override, divisor_override)
            if surely(divisor == 0) or surely(abs(divisor) >= 2**63):
                rule = "it must be a 64-bit integer other than 0"
                raise RuntimeError(self.complaint("divisor_override", divisor_override, rule))
        return pooling._replace(
            count_padding=self.flag("count_include_pad", count_include_pad), divisor=divisor
        )

    def norm(self, norm_type: Any, kernel_size: Any, stride: Any, ceil_mode: Any, dilation: Any) -> Pooling:
        power = self.real("norm_type", norm_type, norm_type)
        if not (power > 0 or power < 0):
            raise ValueError(self.complaint("norm_type", norm_type, "it must be a number other than 0"))
        error = ValueError if len(self.sizes) > 1 else RuntimeError
        self.entries("kernel_size", kernel_size, exact=True, error=error)
        return self.sliding("norm", kernel_size, stride, 0, dilation, ceil_mode)._replace(power=power)

    def adaptive(self, reduction: str, output_size: Any) -> Pooling:
        entries = self.entries("output_size", output_size, exact=True)
        if isinstance(output_size, (tuple, list)):
            entries = tuple(size if e is None else e for e, size in zip(entries, self.sizes, strict=True))
        outputs = self.counts(output_size, entries)
        return Pooling(self.function, reduction, "adaptive", outputs=outputs, sizes=self.sizes)

    def fractional(self, kernel_size: Any, output_size: Any, output_ratio: Any) -> Pooling:
        self.entries("kernel_size", kernel_size, exact=True)
        kernel = self.positive("kernel_size", kernel_size)
        if output_size is not None:
            outputs = self.counts(output_size, self.entries("output_size", output_size, exact=True))
        elif output_ratio is None:
            raise ValueError(
                f"{self.function}: output_size and output_ratio are both None, but one is needed"
            )
        else:
            entries = self.entries("output_ratio", output_ratio, error=ValueError)
            ratios = [self.real("output_ratio", output_ratio, entry) for entry in entries]
            if not all(0 <= ratio < 2**31 for ratio in ratios):
                raise RuntimeError(self.complaint("output_ratio", output_ratio, "it must be from 0 to 1"))
            outputs = tuple(torch.sym_int(n * ratio) for n, ratio in zip(self.sizes, ratios, strict=True))
        return Pooling(self.function, "max", "fractional", kernel, outputs=outputs, sizes=self.sizes)

    def unpool(self, kernel_size: Any, stride: Any, padding: Any, output_size: Any, dilation: Any) -> Pooling:
        """Here the reader's sizes are those of the pooled planes."""
        kernel, steps, gaps = self.window(kernel_size, stride, dilation)
        amounts = self.padding(padding, None)
        natural = tuple(
            (count - 1) * steps[axis] + (kernel[axis] - 1) * gaps[axis] + 1
            - amounts[2 * axis] - amounts[2 * axis + 1]
            for axis, count in enumerate(self.sizes)
        )  # fmt: skip
        sizes = natural if output_size is None else self.unpooled_sizes(output_size, natural, steps)
        if any(surely(size < 0) for size in sizes):
            raise ValueError(self.complaint("output_size", output_size or sizes, "a size cannot be negative"))
        return Pooling(self.function, "max", "unpool", outputs=self.sizes, sizes=sizes)

    def unpooled_sizes(self, value: Any, natural: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
        if not isinstance(value, (tuple, list)):
            raise TypeError(self.complaint("output_size", value, "it must be a sequence of sizes"))
        if len(value) not in (self.rank, self.rank + 2):
            rule = f"it must list {self.rank} sizes, or {self.rank + 2} with the batch and channels"
            raise ValueError(self.complaint("output_size", value, rule))
        sizes = tuple(self.integer("output_size", value, entry) for entry in value[-self.rank :])
        for axis, (size, middle, stride) in enumerate(zip(sizes, natural, strides, strict=True)):
            if surely(abs(size - middle) >= stride):
                span = f"from {middle - stride + 1} to {middle + stride - 1}"
                rule = f"the {axis_name(axis, self.rank)} must be {span}"
                raise ValueError(self.complaint("output_size", value, rule))
        return sizes
