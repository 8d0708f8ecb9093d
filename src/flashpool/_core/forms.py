"""The form of an array: all that reading a call needs to know of it."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

from flashpool._core.dtypes import DType
from flashpool._core.geometry import larger

Array: TypeAlias = Any
"""A tensor or a NumPy array."""
Device: TypeAlias = Any
"""A `torch.device`, or `CPU`. The core reads only its `type`."""


class _Cpu(NamedTuple):
    type: str = "cpu"


CPU = _Cpu()


class Form(NamedTuple):
    shape: Sequence[int]
    dtype: DType
    device: Device
    strides: Sequence[int] = ()  # in elements. Left out where the layout is settled, or cannot be known

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Layout(Enum):
    DEFAULT = "default"
    CHANNELS_LAST = "channels_last"


def dense_strides(shape: Sequence[int], layout: Layout = Layout.DEFAULT, rank: int = 0) -> tuple[int, ...]:
    """The strides of an array without gaps, whose last `rank` dimensions are a plane."""
    innermost_first = list(range(len(shape) - 1, -1, -1))
    if layout is Layout.CHANNELS_LAST:
        innermost_first = [innermost_first[rank], *innermost_first[:rank], *innermost_first[rank + 1 :]]
    strides, stride = [0] * len(shape), 1
    for dimension in innermost_first:
        strides[dimension] = stride
        stride = stride * larger(shape[dimension], 1)
    return tuple(strides)


def same_places(shape: Sequence[int], strides: Sequence[int], others: Sequence[int]) -> bool:
    """Whether two sets of strides put each element in the same place."""
    return all(size == 1 or one == other for size, one, other in zip(shape, strides, others, strict=True))


def check_rank(
    function: str, input: Form, rank: int, error: type[Exception] = RuntimeError, name: str = "input"
) -> None:
    if input.ndim not in (rank + 1, rank + 2):
        raise error(
            f"{function}: {name} has shape {tuple(input.shape)}, but it must have {rank + 2} dimensions, "
            f"or {rank + 1} without a batch"
        )


def check_dtype(function: str, dtype: DType, allowed: Sequence[DType]) -> None:
    if dtype not in allowed:
        names = ", ".join([each.name for each in allowed])
        raise NotImplementedError(f"{function}: input has dtype {dtype.name}, but it must be one of {names}")
