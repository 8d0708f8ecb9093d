"""What each public function is: its parameters, how they are read, and what PyTorch has in its place.

A family is one function in all its ranks, such as `max_pool1d`, `max_pool2d` and `max_pool3d`.
torch.compile traces this module, and its integers may then be symbols.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashpool._core.arguments import Reader, axis_name, surely
from flashpool._core.geometry import Kind
from flashpool._core.pooling import Pooling
from flashpool._core.reductions import HALVES, INTEGERS, Reduction
from flashpool._core.tensors import check_rank
from flashpool._core.validation import is_global_mean

LONGEST_LISTING = 8
"""More entries than any argument may have, and enough to show in an error."""


class Reading(NamedTuple):
    """What a call asks for."""

    pooling: Pooling
    with_indices: bool = False
    of_magnitudes: bool = False  # the input's absolute values are pooled

    def converts(self, dtype: torch.dtype) -> bool:
        """Whether PyTorch's operators must turn the input into another tensor first."""
        return self.of_magnitudes or (self.pooling.reduction is Reduction.NORM and dtype in INTEGERS)

    def autocasts(self, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether PyTorch's autocast, when it is on, runs this call in float32."""
        kind = self.pooling.kind
        if dtype not in HALVES:
            return False
        if device.type != "cpu":
            return device.type in ("cuda", "xpu") and self.pooling.reduction is Reduction.NORM
        if kind in (Kind.FRACTIONAL, Kind.INDEXED):
            return True
        return self.pooling.rank == 3 and not (self.with_indices and kind is Kind.SLIDING)


def sliding(reader: Reader, reduction: Reduction, *window: Any, whole_axes: bool = False) -> Pooling:
    """With `whole_axes`, an entry of the kernel may be None, which is the size of its axis."""
    kernel_size, stride, padding, dilation, ceil_mode = window
    kernel, steps, gaps = reader.window(kernel_size, stride, dilation, whole_axes)
    extents = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, gaps, strict=True)]
    ceil = reader.flag("ceil_mode", ceil_mode)
    if isinstance(padding, str):
        amounts, ceil = reader.named_padding(padding, extents, steps), ceil and padding == "valid"
    else:
        amounts = reader.padding(padding, extents)
    windows = kernel, steps, amounts, gaps
    return Pooling(reader.function, reduction, Kind.SLIDING, *windows, ceil_mode=ceil, sizes=reader.sizes)


# The parameters of each family that are not tensors, in the order of its signature.


class ExtremeArguments(NamedTuple):
    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    ceil_mode: Any = False
    return_indices: Any = False

    def read(self, reader: Reader, reduction: Reduction) -> Reading:
        window = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return Reading(sliding(reader, reduction, *window), bool(self.return_indices))


class AverageArguments(NamedTuple):
    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    ceil_mode: Any = False
    count_include_pad: Any = True
    divisor_override: Any = None
    dilation: Any = 1

    def read(self, reader: Reader, reduction: Reduction) -> Reading:
        window = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        pooling, divisor = sliding(reader, reduction, *window), self.divisor_override
        if divisor is not None:
            divisor = reader.integer("divisor_override", divisor, divisor)
            if surely(divisor == 0) or surely(abs(divisor) >= 2**63):
                rule = "it must be a 64-bit integer other than 0"
                raise RuntimeError(reader.complaint("divisor_override", self.divisor_override, rule))
        count_padding = reader.flag("count_include_pad", self.count_include_pad)
        return Reading(pooling._replace(count_padding=count_padding, divisor=divisor))


class NormArguments(NamedTuple):
    norm_type: Any
    kernel_size: Any
    stride: Any = None
    ceil_mode: Any = False
    dilation: Any = 1

    def read(self, reader: Reader, reduction: Reduction) -> Reading:
        power = reader.real("norm_type", self.norm_type, self.norm_type)
        if not (power > 0 or power < 0):
            raise ValueError(
                reader.complaint("norm_type", self.norm_type, "it must be a number other than 0")
            )
        error = ValueError if reader.rank > 1 else RuntimeError
        reader.entries("kernel_size", self.kernel_size, exact=True, error=error)
        window = self.kernel_size, self.stride, 0, self.dilation, self.ceil_mode
        if abs(power) == math.inf:
            extreme = Reduction.MAX if power > 0 else Reduction.MIN
            return Reading(sliding(reader, extreme, *window), of_magnitudes=True)
        return Reading(sliding(reader, reduction, *window)._replace(power=power))


class AdaptiveArguments(NamedTuple):
    output_size: Any
    return_indices: Any = False

    def read(self, reader: Reader, reduction: Reduction) -> Reading:
        entries = reader.entries("output_size", self.output_size, exact=True)
        if isinstance(self.output_size, (tuple, list)):
            pairs = zip(entries, reader.sizes, strict=True)
            entries = tuple(size if entry is None else entry for entry, size in pairs)
        outputs = reader.counts(self.output_size, entries)
        pooling = Pooling(reader.function, reduction, Kind.ADAPTIVE, outputs=outputs, sizes=reader.sizes)
        return Reading(pooling, bool(self.return_indices))


class AdaptiveAverageArguments(NamedTuple):
    output_size: Any

    def read(self, reader: Reader, reduction: Reduction) -> Reading:
        return AdaptiveArguments(self.output_size).read(reader, reduction)


class FractionalArguments(NamedTuple):
    kernel_size: Any
    output_size: Any = None
    output_ratio: Any = None
    return_indices: Any = False

    def read(self, reader: Reader, reduction: Reduction) -> Reading:
        reader.entries("kernel_size", self.kernel_size, exact=True)
        kernel, outputs = reader.positive("kernel_size", self.kernel_size), self._outputs(reader)
        pooling = Pooling(reader.function, reduction, Kind.FRACTIONAL, kernel, outputs=outputs)
        return Reading(pooling._replace(sizes=reader.sizes), bool(self.return_indices))

    def _outputs(self, reader: Reader) -> tuple[int, ...]:
        if self.output_size is not None:
            return reader.counts(
                self.output_size, reader.entries("output_size", self.output_size, exact=True)
            )
        if self.output_ratio is None:
            raise ValueError(
                f"{reader.function}: output_size and output_ratio are both None, but one is needed"
            )
        entries = reader.entries("output_ratio", self.output_ratio, error=ValueError)
        ratios = [reader.real("output_ratio", self.output_ratio, entry) for entry in entries]
        if not all(0 <= ratio < 2**31 for ratio in ratios):
            raise RuntimeError(reader.complaint("output_ratio", self.output_ratio, "it must be from 0 to 1"))
        return tuple(torch.sym_int(size * ratio) for size, ratio in zip(reader.sizes, ratios, strict=True))


class UnpoolArguments(NamedTuple):
    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    output_size: Any = None
    dilation: Any = 1

    def read(self, reader: Reader, reduction: Reduction) -> Reading:
        """Here the reader's sizes are those of the pooled planes."""
        kernel, steps, gaps = reader.window(self.kernel_size, self.stride, self.dilation)
        amounts = reader.padding(self.padding, None)
        sizes = tuple(
            (count - 1) * steps[axis] + (kernel[axis] - 1) * gaps[axis] + 1
            - amounts[2 * axis] - amounts[2 * axis + 1]
            for axis, count in enumerate(reader.sizes)
        )  # fmt: skip
        if self.output_size is not None:
            sizes = self._chosen_sizes(reader, sizes, steps)
        if any(surely(size < 0) for size in sizes):
            shown = self.output_size or sizes
            raise ValueError(reader.complaint("output_size", shown, "a size cannot be negative"))
        return Reading(Pooling(reader.function, reduction, Kind.INDEXED, outputs=reader.sizes, sizes=sizes))

    def _chosen_sizes(self, reader: Reader, natural: Sequence[int], steps: Sequence[int]) -> tuple[int, ...]:
        value, rank = self.output_size, reader.rank
        if not isinstance(value, (tuple, list)):
            raise TypeError(reader.complaint("output_size", value, "it must be a sequence of sizes"))
        if len(value) not in (rank, rank + 2):
            rule = f"it must list {rank} sizes, or {rank + 2} with the batch and channels"
            raise ValueError(reader.complaint("output_size", value, rule))
        sizes = tuple(reader.integer("output_size", value, entry) for entry in value[-rank:])
        for axis, (size, middle, step) in enumerate(zip(sizes, natural, steps, strict=True)):
            if surely(abs(size - middle) >= step):
                rule = f"the {axis_name(axis, rank)} must be from {middle - step + 1} to {middle + step - 1}"
                raise ValueError(reader.complaint("output_size", value, rule))
        return sizes


# How each family checks the number of its input's dimensions. The types of the exceptions are PyTorch's,
# which differ with where its code first trips.


def _usual_rank(function: "Function", input: Tensor, arguments: Any, operand: Any) -> None:
    check_rank(function.name, input, function.rank)


def _average_rank(function: "Function", input: Tensor, arguments: Any, operand: Any) -> None:
    error = IndexError if input.dim() <= function.rank == 2 else RuntimeError
    check_rank(function.name, input, function.rank, error)


def _norm_rank(function: "Function", input: Tensor, arguments: Any, operand: Any) -> None:
    is_infinite = isinstance(arguments.norm_type, float) and abs(arguments.norm_type) == math.inf
    (_usual_rank if is_infinite else _average_rank)(function, input, arguments, operand)


def _fractional_rank(function: "Function", input: Tensor, arguments: Any, operand: Any) -> None:
    error = IndexError if input.dim() <= function.rank and operand is None else RuntimeError
    check_rank(function.name, input, function.rank, error)


def _adaptive_rank(function: "Function", input: Tensor, arguments: Any, operand: Any) -> None:
    name, family, rank = function
    listed = rank > 1 and isinstance(arguments.output_size, (tuple, list))
    # PyTorch's global average in 2-D and 3-D takes any number of leading dimensions.
    unusual = rank > 1 and (input.dim() > rank + 2 or (input.dim() == rank and not listed))
    if unusual and family.reduction is Reduction.MEAN:
        reading = arguments.read(Reader(name, input.shape[-rank:]), family.reduction)
        if is_global_mean(reading.pooling):
            return
    check_rank(name, input, rank, ValueError if listed and input.dim() <= rank else RuntimeError)
    if listed and len(arguments.output_size) >= input.dim():
        Reader(name, input.shape[-rank:]).entries(
            "output_size", arguments.output_size, exact=True, error=ValueError
        )


class Overridden(NamedTuple):
    """ATen's operators that `enable` takes over. Most 1-D ones call the 2-D one, and are reached there."""

    suffix: str = ""  # what follows the function's name
    with_indices: bool = False
    ranks: tuple[int, ...] = (2, 3)


class Family(NamedTuple):
    stem: str  # the name without its rank
    arguments: Any  # one of the classes above
    reduction: Reduction
    check_rank: Callable[["Function", Tensor, Any, Any], None] = _usual_rank
    ranks: tuple[int, ...] = (1, 2, 3)
    operand: str | None = None  # the name of a second tensor that it takes
    iterated: tuple[str, ...] = ()  # parameters that PyTorch loops over, so that a range or an array serves
    in_pytorch: bool = True  # whether `torch.nn.functional` has a function of the same name
    added: tuple[str, ...] = ()  # parameters that PyTorch's function lacks
    added_in_1d: tuple[str, ...] = ()
    overridden: tuple[Overridden, ...] = ()


EXTREME_OPERATORS = Overridden(ranks=(1, 2, 3)), Overridden("_with_indices", with_indices=True)

FAMILIES = (
    Family("max_pool", ExtremeArguments, Reduction.MAX, overridden=EXTREME_OPERATORS),
    Family("min_pool", ExtremeArguments, Reduction.MIN, in_pytorch=False),
    Family(
        "avg_pool", AverageArguments, Reduction.MEAN, _average_rank,
        added=("dilation",), added_in_1d=("divisor_override",), overridden=(Overridden(),),
    ),
    Family("lp_pool", NormArguments, Reduction.NORM, _norm_rank, added=("dilation",)),
    Family(
        "adaptive_max_pool", AdaptiveArguments, Reduction.MAX, _adaptive_rank,
        iterated=("output_size",), overridden=(Overridden(with_indices=True),),
    ),
    Family(
        "adaptive_avg_pool", AdaptiveAverageArguments, Reduction.MEAN, _adaptive_rank,
        iterated=("output_size",), overridden=(Overridden(),),
    ),
    Family(
        "fractional_max_pool", FractionalArguments, Reduction.MAX, _fractional_rank, ranks=(2, 3),
        operand="_random_samples", iterated=("kernel_size", "output_size", "output_ratio"),
    ),
    Family("max_unpool", UnpoolArguments, Reduction.MAX, operand="indices", added=("dilation",)),
)  # fmt: skip


class Function(NamedTuple):
    """One public function: a family in one rank."""

    name: str
    family: Family
    rank: int

    @property
    def added(self) -> tuple[str, ...]:
        """The parameters that PyTorch's function lacks."""
        return (*(self.family.added_in_1d if self.rank == 1 else ()), *self.family.added)

    def name_arguments(self, arguments: Sequence[Any]) -> Any:
        """The arguments, given in order, as the family's record of them."""
        family = self.family
        pairs = zip(family.arguments._fields, arguments, strict=True)
        return family.arguments(
            *[_listed(value) if name in family.iterated else value for name, value in pairs]
        )

    def read(self, input: Tensor, arguments: Any, operand: Any = None) -> Reading:
        """The one reader of every call. Of the input it needs only the shape."""
        self.family.check_rank(self, input, arguments, operand)
        reader = Reader(self.name, input.shape[-self.rank :])
        return arguments.read(reader, self.family.reduction)  # type: ignore[no-any-return]


def _listed(value: Any) -> Any:
    """A range or an array as a list. One that is too long to be right is cut short, to be refused at once."""
    if isinstance(value, range):
        return list(value[:LONGEST_LISTING])
    is_array = isinstance(value, Tensor) or type(value).__name__ == "ndarray"
    return value[:LONGEST_LISTING].tolist() if is_array and value.ndim == 1 and len(value) > 1 else value


FUNCTIONS = {
    f"{family.stem}{rank}d": Function(f"{family.stem}{rank}d", family, rank)
    for family in FAMILIES
    for rank in family.ranks
}
