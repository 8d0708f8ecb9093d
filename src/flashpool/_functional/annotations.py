"""The types of the public functions' arguments."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from torch import Tensor

Sizes: TypeAlias = int | Sequence[int]
Ratios: TypeAlias = float | Sequence[float]
Axes: TypeAlias = Sequence[int | None]
OutputSize: TypeAlias = int | Axes
Margins: TypeAlias = int | Sequence[int | Sequence[int]]
Padding: TypeAlias = Margins | Literal["valid", "same", "same_lower"]
PaddingMode: TypeAlias = Literal["reflect", "replicate", "circular", "symmetric"]
Statistic: TypeAlias = Literal["max", "min", "sum", "mean", "var", "std", "median"]
SegmentStatistic: TypeAlias = Literal["max", "min", "sum", "mean", "var", "std"]
Pair: TypeAlias = tuple[Tensor, Tensor]
