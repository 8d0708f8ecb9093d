"""`pool` and `segment_pool` as the fronts call them: on arrays only, and with a say in the result's dtype."""

import math
from typing import Any, NamedTuple

from flashpool._core.forms import Array
from flashpool._engine import segments, windows
from flashpool._functions.libraries import library_of


class Statistic(NamedTuple):
    """The fields of `ReductionArguments`, with the defaults of `pool`."""

    reduce: str
    skip_nan: bool = False
    empty: float = math.nan
    correction: float = 0
    default_float: str = "float64"
    q: float | None = None
    interpolation: str | None = None
    min_count: int | None = None
    result: str | None = None


def pool(input: Array, valid: Array | None, window: tuple[Any, ...], statistic: Statistic) -> Array:
    library: Any = library_of("pool", input)
    return windows.pool(library, input, valid, window, statistic)


def segment_pool(
    function: str, input: Array, index: Array, size: int, statistic: Statistic, mask: Any = None
) -> Array:
    arrays, arguments = (input, None, index, None, None, mask), (0, False, "first", *statistic)
    library: Any = library_of("segment_pool", input)
    return segments.segment_pool(library, arrays, size, arguments, function)
