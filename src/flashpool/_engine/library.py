"""What the engine needs of an array library. It meets one only at the two ends of a call."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from flashpool._core.call import Call, Read, Reading
from flashpool._core.contract import AnyOperation
from flashpool._core.dtypes import DType
from flashpool._core.forms import Array, Form
from flashpool._engine.prepared import Prepared


class Library(ABC):
    array_type: ClassVar[type]
    # If its arrays are graphs: what has a `pool` and a `segment_pool` that take the place of the engine's.
    lazy: ClassVar[Any] = None

    @abstractmethod
    def accept(self, function: str, name: str, value: object) -> Array:
        """An argument as an array that the other methods take, or an error that says why it is none."""

    def masked(self, input: Array, mask: Array | None, function: str = "pool") -> tuple[Array, Array | None]:
        """The input without any mask of its own, and which of its elements count."""
        return input, mask

    @abstractmethod
    def form(self, array: Array) -> Form: ...

    @abstractmethod
    def default_float(self) -> str:
        """The name of the dtype that a mean of integers has."""

    @abstractmethod
    def find(self, read: Read, arguments: tuple[Any, ...], *arrays: Array | None) -> Prepared | None:
        """The call from the cache. None if it must be read afresh, or if its input must be converted."""

    def read(self, read: Read, arguments: tuple[Any, ...], *arrays: Array | None) -> Reading:
        return read(arguments, *[None if array is None else self.form(array) for array in arrays])

    @abstractmethod
    def compute(self, operation: AnyOperation, call: Call, *operands: Array | None) -> Any:
        """An operation's result, or a tuple if it has several. The call's own forms are not looked at."""

    # What a library does to arrays before and after

    def can_look_at(self, array: Array) -> bool:
        """Whether its elements are known now, and not only when a graph runs."""
        return True

    def may_derive(self, array: Array) -> bool:
        """Whether a derivative by this array may be asked for."""
        return False

    def traced_constants(self, values: Sequence[Any]) -> list[Array | None] | None:
        """Arguments that get no gradient as arrays of a graph, unless all their values can be read now."""
        return None

    def promoted(self, first: Array, second: Array) -> DType | None:
        """The dtype in which the library multiplies arrays of two dtypes, if it does so unasked."""
        return None

    def segments_in(self, index: Array, mask: Array | None) -> Any:
        """The largest entry that counts, plus one. If that is negative it is 1, so that a kernel meets it."""
        if mask is None:
            return max(int(index.max()), 0) + 1
        return int((index * mask).max(initial=0)) + 1 if mask.any() else 0

    def order_to_keep(self, input: Array) -> Sequence[int] | None:
        """The axes from the outermost in memory, if a result over segments has them so and not as given."""
        return None

    @abstractmethod
    def cast(self, array: Array, dtype: DType) -> Array: ...

    @abstractmethod
    def filled(self, array: Array, where: Array, value: float) -> Array: ...

    @abstractmethod
    def moved(self, array: Array, source: int, destination: int) -> Array: ...

    @abstractmethod
    def broadcast(self, array: Array, shape: Sequence[int]) -> Array: ...

    @abstractmethod
    def permuted(self, array: Array, order: Sequence[int]) -> Array: ...

    @abstractmethod
    def trues(self, beside: Array, shape: Sequence[int]) -> Array:
        """On the device of another array."""

    @abstractmethod
    def as_pairs(self, array: Array) -> Array:
        """Complex numbers as real ones, with a last dimension for the two parts."""

    @abstractmethod
    def from_pairs(self, array: Array) -> Array: ...


LIBRARIES: list[Library] = []
"""Those besides NumPy. PyTorch's enters itself when torch is imported."""


def pool_complex(
    library: Library, call: Call, input: Array, pool_pairs: Callable[[Call, Array], Array]
) -> Array:
    """A linear reduction of complex numbers is that of their real and imaginary parts."""
    reduction, pairs = call.reduction, library.as_pairs(input)
    if reduction.skip_nan:
        pairs = library.filled(pairs, (input != input)[..., None], math.nan)
    pooled = pool_pairs(call, pairs)
    if reduction.empty and reduction.value_if_empty:  # It is the real part alone.
        pooled[..., 1] = pool_pairs(call.of(replace(reduction, empty=0.0)), pairs)[..., 1]
    return library.from_pairs(pooled)
