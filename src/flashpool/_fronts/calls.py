"""`pool` and `segment_pool` as the fronts call them: on arrays only, and with a say in the result's dtype."""

import math
from typing import Any, NamedTuple

import numpy

from flashpool._core import dtypes
from flashpool._core.forms import Array
from flashpool._engine import segments, windows
from flashpool._functions.libraries import library_of

_NAMES = {code: numpy.dtype(code).name for code in numpy.typecodes["All"]}


class Statistic(NamedTuple):
    """The arguments of a reduction."""

    reduce: str
    skip_nan: bool = False
    empty: float = math.nan
    correction: float = 0
    q: float | None = None
    interpolation: str | None = None
    min_count: int | None = None
    result: str | None = None  # the character code of a dtype, which NumPy gives far faster than its name

    def fields(self) -> tuple[Any, ...]:
        """Those of `ReductionArguments`."""
        return *self[:4], dtypes.DType.float64.name, *self[4:7], self.result and _NAMES[self.result]


def pool(input: Array, valid: Array | None, window: tuple[Any, ...], statistic: Statistic) -> Array:
    return windows.pool(library_of("pool", input), input, valid, window, statistic.fields())


def segment_pool(input: Array, index: Array, size: int, statistic: Statistic) -> Array:
    arrays, arguments = (input, None, index, None, None), (False, "first", *statistic[:4])
    return segments.segment_pool(library_of("segment_pool", input), arrays, size, arguments)
