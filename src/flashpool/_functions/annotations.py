"""The types of the public functions' arguments that do not need PyTorch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, Union

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

Array = TypeVar("Array", "Tensor", "NDArray[Any]")
"""A function returns the kind of array that it is given."""
Sizes: TypeAlias = int | Sequence[int]
Ratios: TypeAlias = float | Sequence[float]
Axes: TypeAlias = Sequence[int | None]
OutputSize: TypeAlias = int | Axes
Margins: TypeAlias = int | Sequence[int | Sequence[int]]
Padding: TypeAlias = Margins | Literal["valid", "same", "same_lower"]
PaddingMode: TypeAlias = Literal["constant", "reflect", "replicate", "circular", "symmetric"]
PaddingModes: TypeAlias = PaddingMode | Sequence[PaddingMode | None]
Constant: TypeAlias = Union["Tensor", "NDArray[Any]", Sequence[Any]]
"""Numbers that get no gradient, and so may be of any kind whatever the input is."""
Interpolation: TypeAlias = Literal["linear", "lower", "higher", "nearest", "midpoint"]
Statistic: TypeAlias = Literal[
    "max", "min", "sum", "mean", "var", "std", "prod", "logsumexp", "median", "quantile", "mode"
]
