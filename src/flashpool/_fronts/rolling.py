"""bottleneck's moving windows as calls of `pool`. An error has the type that bottleneck's has."""

import math
from functools import partial
from typing import Any

import numpy
from numpy.exceptions import AxisError

from flashpool._core.arguments import Reader
from flashpool._core.forms import Array
from flashpool._fronts.arrays import real
from flashpool._fronts.calls import Statistic, pool
from flashpool._fronts.tiles import Halo, computed

_FLOAT64 = numpy.dtype(float)


def move(
    function: str, reduce: str, a: Any, window: Any, min_count: Any, axis: Any, ddof: Any = 0, q: Any = None
) -> Array:
    a, reader = real(function, "a", a), Reader(function)
    window, axis = reader.integer("window", window, window), reader.integer("axis", axis, axis)
    least = window if min_count is None else reader.integer("min_count", min_count, min_count)
    if not -a.ndim <= axis < a.ndim:
        raise AxisError(reader.complaint("axis", axis, f"the array has shape {a.shape}"))
    if not 1 <= window <= a.shape[axis]:
        rule = f"it must be from 1 to the length of the axis, {a.shape[axis]}"
        raise ValueError(reader.complaint("window", window, rule))
    if not 1 <= least <= window:
        raise ValueError(
            reader.complaint("min_count", min_count, f"it must be from 1 to the window, {window}")
        )
    if (ddof := reader.integer("ddof", ddof, ddof)) < 0:
        raise ValueError(reader.complaint("ddof", ddof, "it cannot be negative"))
    if reduce == "quantile" and not 0 <= (q := reader.real("q", q, q)) <= 1:
        raise ValueError(reader.complaint("q", q, "it must be from 0 to 1"))

    interpolation, is_float = "midpoint" if reduce == "median" else None, a.dtype.kind == "f"
    result = "float64" if reduce == "sum" and not is_float else None
    statistic = Statistic(reduce, correction=ddof, q=q, interpolation=interpolation, result=result)
    roll = partial(_roll, statistic, window, least, axis % a.ndim)
    if is_float or reduce not in ("min", "max"):
        return roll(a)
    # These would keep the dtype, which has no NaN for a window with too few elements.
    halos = [Halo(window - 1 if each == axis % a.ndim else 0) for each in range(a.ndim)]
    return computed(function, lambda tile: roll(tile.astype(float)), [a], halos.copy, _FLOAT64)


def _roll(statistic: Statistic, window: int, least: int, axis: int, array: Array) -> Array:
    trailing = (window,), 1, ((window - 1, 0),), 1, False, (axis,), None, 0, None, None
    if type(array) is not numpy.ndarray or (least < window and array.dtype.kind == "f"):
        return pool(array, None, trailing, statistic._replace(skip_nan=True, min_count=least))
    # Counting would double the work. If every element must count, a NaN may as well be its windows' result.
    result = pool(array, None, trailing, statistic)
    result[(slice(None),) * axis + (slice(least - 1),)] = math.nan
    return result
