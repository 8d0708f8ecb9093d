"""Reads single arguments, and refuses those that are wrong for any input."""

import operator
import reprlib
from collections.abc import Sequence
from typing import Any, SupportsFloat, SupportsIndex

from flashpool._core.geometry import same_padding, statically_true

LARGEST_ARGUMENT = 2**31 - 1
LONGEST_LISTING = 8
"""More entries than any argument may have, and enough to show in an error."""
AXIS_NAMES = ("depth", "height", "width")
PADDING_NAMES = ("valid", "same", "same_lower")


def axis_name(axis: int, rank: int) -> str:
    return "length" if rank == 1 else AXIS_NAMES[axis - rank]


def describe(value: Any) -> str:
    """A value for an error message, which a tensor's contents would swamp."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"a {type(value).__name__} of shape {tuple(value.shape)} and dtype {value.dtype}"
    return reprlib.repr(value) if isinstance(value, (tuple, list)) else repr(value)


def listed(value: Any, least: int = 2) -> Any:
    """A range, or an array of at least so many numbers, as a list.

    One that is too long to be right is cut short, to be refused at once.
    """
    if isinstance(value, range):
        return list(value[:LONGEST_LISTING])
    # In torch 2.11, Dynamo cannot ask a built-in type for an attribute.
    is_builtin = value is None or isinstance(value, (int, float, str, tuple, list))
    is_array = not is_builtin and hasattr(type(value), "tolist")
    return value[:LONGEST_LISTING].tolist() if is_array and value.ndim == 1 and len(value) >= least else value


class Reader:
    """Reads the arguments of one call on planes of the given sizes."""

    def __init__(self, function: str, sizes: Sequence[int] = ()) -> None:
        self.function, self.sizes, self.rank = function, tuple(sizes), len(sizes)

    def complaint(self, name: str, value: Any, rule: str) -> str:
        return f"{self.function}: {name} is {describe(value)}, but {rule}"

    def flag(self, name: str, value: Any) -> bool:
        # NumPy's own bool is no subclass of Python's.
        if not isinstance(value, bool) and type(value).__name__ not in ("bool", "bool_"):
            raise TypeError(self.complaint(name, value, "it must be True or False"))
        return bool(value)

    def choice(self, name: str, value: Any, names: Sequence[str]) -> str:
        """One of some names, in any letter case."""
        if not isinstance(value, str) or value.lower() not in names:
            raise ValueError(self.complaint(name, value, f"it must be one of {', '.join(sorted(names))}"))
        return str(value).lower()

    def integer(self, name: str, whole: Any, value: Any) -> Any:
        """Reads `value`, which is the argument `whole` or one of its entries."""
        if type(value) is int or type(value).__name__ == "SymInt":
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
            except OverflowError:
                raise ValueError(f"{self.function}: {name} is an integer too large for a float64") from None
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
        if statically_true(number < least) or statically_true(number > LARGEST_ARGUMENT):
            rule = f"along the {axis_name(axis, self.rank)} it must be from {least} to {LARGEST_ARGUMENT}"
            raise RuntimeError(self.complaint(name, whole, rule))
        return number

    def positive(self, name: str, value: Any) -> tuple[int, ...]:
        return tuple(
            self.bounded(name, value, e, axis, 1) for axis, e in enumerate(self.entries(name, value))
        )

    def counts(self, value: Any, entries: Sequence[Any]) -> tuple[int, ...]:
        counts = tuple(self.integer("output_size", value, entry) for entry in entries)
        if any(statically_true(count < 0) for count in counts):
            raise RuntimeError(self.complaint("output_size", value, "a size cannot be negative"))
        return counts

    def window(
        self, kernel_size: Any, stride: Any, dilation: Any, whole_axes: bool = False
    ) -> tuple[tuple[int, ...], ...]:
        entries = enumerate(self.entries("kernel_size", kernel_size))
        kernel = tuple(
            self.sizes[axis]
            if whole_axes and entry is None
            else self.bounded("kernel_size", kernel_size, entry, axis, 1)
            for axis, entry in entries
        )
        absent = stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0)
        steps = kernel if absent else self.positive("stride", stride)
        return kernel, steps, self.positive("dilation", dilation)

    def named_padding(self, name: str, extents: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
        name = name.lower()
        if name not in PADDING_NAMES:
            rule = f"the names are {', '.join(PADDING_NAMES)}, and one of them stands for every axis"
            raise TypeError(self.complaint("padding", name, rule))
        padding: tuple[int, ...] = ()
        for size, extent, stride in zip(self.sizes, extents, strides, strict=True):
            total = 0 if name == "valid" else same_padding(size, extent, stride)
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
            if not paired and extents is not None and statically_true(padding[-1] > extents[axis] // 2):
                rule = f"{along} it may reach half the dilated kernel, {extents[axis] // 2}"
                raise RuntimeError(self.complaint("padding", value, f"{rule}; a pair may go further"))
        return padding
