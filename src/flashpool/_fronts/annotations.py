"""The types of SciPy's arguments."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from numpy.typing import DTypeLike, NDArray

Mode: TypeAlias = Literal[
    "reflect", "constant", "nearest", "mirror", "wrap", "grid-mirror", "grid-constant", "grid-wrap"
]
Modes: TypeAlias = Mode | Sequence[Mode]
Output: TypeAlias = NDArray[Any] | DTypeLike | None
