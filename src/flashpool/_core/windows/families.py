"""What each public function is: its parameters, how they are read, and what PyTorch has in its place.

A family is one function in all its ranks, such as `max_pool1d`, `max_pool2d` and `max_pool3d`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flashpool._core.arguments import Reader, axis_name, listed
from flashpool._core.call import Call, Reading
from flashpool._core.dtypes import HALVES, INTEGERS
from flashpool._core.forms import Form, check_rank
from flashpool._core.geometry import Kind, statically_true
from flashpool._core.reductions import Max, Mean, Min, Norm, Reduction
from flashpool._core.windows.groups import Windows
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.validation import in_layout_of, is_global_mean


def autocasts(reading: Reading, input: Form) -> bool:
    """Whether PyTorch's autocast, when it is on, runs this call in float32."""
    windows = reading.call.groups
    if input.dtype not in HALVES:
        return False
    if input.device.type != "cpu":
        return input.device.type in ("cuda", "xpu") and isinstance(reading.call.reduction, Norm)
    if windows.kind in (Kind.FRACTIONAL, Kind.INDEXED):
        return True
    return windows.rank == 3 and not (reading.with_indices and windows.kind is Kind.SLIDING)


def sliding(reader: Reader, *window: Any, whole_axes: bool = False) -> Windows:
    """With `whole_axes`, an entry of the kernel may be None, which is the size of its axis."""
    kernel_size, stride, padding, dilation, ceil_mode = window
    kernel, steps, gaps = reader.window(kernel_size, stride, dilation, whole_axes)
    extents = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, gaps, strict=True)]
    ceil = reader.flag("ceil_mode", ceil_mode)
    if isinstance(padding, str):
        amounts, ceil = reader.named_padding(padding, extents, steps), ceil and padding.lower() == "valid"
    else:
        amounts = reader.padding(padding, extents)
    return Windows(Kind.SLIDING, reader.sizes, kernel, steps, amounts, gaps, ceil_mode=ceil)


def _reading(reader: Reader, windows: Windows, reduction: Reduction, return_indices: Any = False) -> Reading:
    operation = Operation.POOL_WITH_WINNERS if return_indices else Operation.POOL
    return Reading(Call(reader.function, windows, reduction), operation, bool(return_indices))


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
        return _reading(reader, sliding(reader, *window), reduction, self.return_indices)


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
        windows, divisor = sliding(reader, *window), self.divisor_override
        if divisor is not None:
            divisor = reader.integer("divisor_override", divisor, divisor)
            if statically_true(divisor == 0) or statically_true(abs(divisor) >= 2**63):
                rule = "it must be a 64-bit integer other than 0"
                raise RuntimeError(reader.complaint("divisor_override", self.divisor_override, rule))
        count_padding = reader.flag("count_include_pad", self.count_include_pad)
        return _reading(reader, windows, Mean(count_padding=count_padding, divisor=divisor))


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
        windows = sliding(reader, *window)
        if abs(power) == math.inf:
            # What is pooled is the input's magnitudes.
            return _reading(reader, windows, Max() if power > 0 else Min())._replace(converts=True)
        return _reading(reader, windows, Norm(power=power))


class AdaptiveArguments(NamedTuple):
    output_size: Any
    return_indices: Any = False

    def read(self, reader: Reader, reduction: Reduction) -> Reading:
        entries = reader.entries("output_size", self.output_size, exact=True)
        if isinstance(self.output_size, (tuple, list)):
            pairs = zip(entries, reader.sizes, strict=True)
            entries = tuple(size if entry is None else entry for entry, size in pairs)
        outputs = reader.counts(self.output_size, entries)
        windows = Windows(Kind.ADAPTIVE, reader.sizes, outputs=outputs)
        return _reading(reader, windows, reduction, self.return_indices)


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
        windows = Windows(Kind.FRACTIONAL, reader.sizes, kernel, outputs=outputs)
        return _reading(reader, windows, reduction, self.return_indices)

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
        return tuple(math.trunc(size * ratio) for size, ratio in zip(reader.sizes, ratios, strict=True))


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
        if any(statically_true(size < 0) for size in sizes):
            shown = self.output_size or sizes
            raise ValueError(reader.complaint("output_size", shown, "a size cannot be negative"))
        windows = Windows(Kind.INDEXED, sizes, outputs=reader.sizes)
        return Reading(Call(reader.function, windows, reduction), Operation.UNPOOL)

    def _chosen_sizes(self, reader: Reader, natural: Sequence[int], steps: Sequence[int]) -> tuple[int, ...]:
        value, rank = self.output_size, reader.rank
        if not isinstance(value, (tuple, list)):
            raise TypeError(reader.complaint("output_size", value, "it must be a sequence of sizes"))
        if len(value) not in (rank, rank + 2):
            rule = f"it must list {rank} sizes, or {rank + 2} with the batch and channels"
            raise ValueError(reader.complaint("output_size", value, rule))
        sizes = tuple(reader.integer("output_size", value, entry) for entry in value[-rank:])
        for axis, (size, middle, step) in enumerate(zip(sizes, natural, steps, strict=True)):
            if statically_true(abs(size - middle) >= step):
                rule = f"the {axis_name(axis, rank)} must be from {middle - step + 1} to {middle + step - 1}"
                raise ValueError(reader.complaint("output_size", value, rule))
        return sizes


# How each family checks the number of its input's dimensions. The types of the exceptions are PyTorch's,
# which differ with where its code first trips.


def _usual_rank(function: "Function", input: Form, arguments: Any, operand: Any) -> None:
    check_rank(function.name, input, function.rank)


def _average_rank(function: "Function", input: Form, arguments: Any, operand: Any) -> None:
    error = IndexError if input.ndim <= function.rank == 2 else RuntimeError
    check_rank(function.name, input, function.rank, error)


def _norm_rank(function: "Function", input: Form, arguments: Any, operand: Any) -> None:
    is_infinite = isinstance(arguments.norm_type, float) and abs(arguments.norm_type) == math.inf
    (_usual_rank if is_infinite else _average_rank)(function, input, arguments, operand)


def _fractional_rank(function: "Function", input: Form, arguments: Any, operand: Any) -> None:
    error = IndexError if input.ndim <= function.rank and operand is None else RuntimeError
    check_rank(function.name, input, function.rank, error)


def _adaptive_rank(function: "Function", input: Form, arguments: Any, operand: Any) -> None:
    name, family, rank = function
    listed = rank > 1 and isinstance(arguments.output_size, (tuple, list))
    # PyTorch's global average in 2-D and 3-D takes any number of leading dimensions.
    unusual = rank > 1 and (input.ndim > rank + 2 or (input.ndim == rank and not listed))
    if unusual and isinstance(family.reduction, Mean):
        reading = arguments.read(Reader(name, input.shape[-rank:]), family.reduction)
        if is_global_mean(reading.call):
            return
    check_rank(name, input, rank, ValueError if listed and input.ndim <= rank else RuntimeError)
    if listed and len(arguments.output_size) >= input.ndim:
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
    check_rank: Callable[["Function", Form, Any, Any], None] = _usual_rank
    ranks: tuple[int, ...] = (1, 2, 3)
    operand: str | None = None  # the name of a second tensor that it takes
    iterated: tuple[str, ...] = ()  # parameters that PyTorch loops over, so that a range or an array serves
    in_pytorch: bool = True  # whether `torch.nn.functional` has a function of the same name
    added: tuple[str, ...] = ()  # parameters that PyTorch's function lacks
    added_in_1d: tuple[str, ...] = ()
    overridden: tuple[Overridden, ...] = ()


_PYTORCHS_MEAN = Mean(count_padding=True)
EXTREME_OPERATORS = Overridden(ranks=(1, 2, 3)), Overridden("_with_indices", with_indices=True)

FAMILIES = (
    Family("max_pool", ExtremeArguments, Max(), overridden=EXTREME_OPERATORS),
    Family("min_pool", ExtremeArguments, Min(), in_pytorch=False),
    Family(
        "avg_pool", AverageArguments, _PYTORCHS_MEAN, _average_rank,
        added=("dilation",), added_in_1d=("divisor_override",), overridden=(Overridden(),),
    ),
    Family("lp_pool", NormArguments, Norm(), _norm_rank, added=("dilation",)),
    Family(
        "adaptive_max_pool", AdaptiveArguments, Max(), _adaptive_rank,
        iterated=("output_size",), overridden=(Overridden(with_indices=True),),
    ),
    Family(
        "adaptive_avg_pool", AdaptiveAverageArguments, _PYTORCHS_MEAN, _adaptive_rank,
        iterated=("output_size",), overridden=(Overridden(),),
    ),
    Family(
        "fractional_max_pool", FractionalArguments, Max(), _fractional_rank, ranks=(2, 3),
        operand="_random_samples", iterated=("kernel_size", "output_size", "output_ratio"),
    ),
    Family("max_unpool", UnpoolArguments, Max(), operand="indices", added=("dilation",)),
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
            *[listed(value) if name in family.iterated else value for name, value in pairs]
        )

    def read(self, input: Form, arguments: Any, operand: Any = None) -> Reading:
        """The one reader of every call. Of the second tensor, it matters only whether there is one."""
        self.family.check_rank(self, input, arguments, operand)
        reading: Reading = arguments.read(Reader(self.name, input.shape[-self.rank :]), self.family.reduction)
        converts = reading.converts or (isinstance(reading.call.reduction, Norm) and input.dtype in INTEGERS)
        return reading._replace(call=in_layout_of(reading.call, input), converts=converts)


FUNCTIONS = {
    f"{family.stem}{rank}d": Function(f"{family.stem}{rank}d", family, rank)
    for family in FAMILIES
    for rank in family.ranks
}
