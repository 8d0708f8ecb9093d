"""bottleneck's moving windows, with its signatures.

Replace `import bottleneck as bn` with `from flashpool import moving as bn`. Each window ends at its element.
NaN does not count, and nor does a masked element. No error is carried from one window to the next, so
nothing drifts, and an infinity reaches only the windows that hold it. A dask array gives a lazy result.
"""

from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from flashpool._core.forms import Array
from flashpool._fronts.rolling import move

__all__ = [
    "move_max",
    "move_mean",
    "move_median",
    "move_min",
    "move_quantile",
    "move_std",
    "move_sum",
    "move_var",
]

if not TYPE_CHECKING:  # A type checker would take any name for defined.

    def __getattr__(name):
        raise AttributeError(
            f"module {__name__!r} has no attribute {name!r}. Of the functions of bottleneck it has only "
            f"some, so take any other from there, as in bottleneck.{name}"
        )


def move_sum(a: ArrayLike, window: int, min_count: int | None = None, axis: int = -1) -> Array:
    """Returns the sum of the window that ends at each element.

    Args:
        a: an array of real numbers, or anything that NumPy can read as one.
        window: how many elements a window has, from 1 to the length of the axis.
        min_count: a window in which fewer elements count gives NaN. The default is `window`.
        axis: the axis along which the window moves.

    Returns:
        An array of the same shape. Floats keep their dtype, and integers give float64.

    Example:
        >>> moving.move_sum([1, 3, 7], 2)
        array([nan,  4., 10.])
    """
    return move("move_sum", "sum", a, window, min_count, axis)


def move_mean(a: ArrayLike, window: int, min_count: int | None = None, axis: int = -1) -> Array:
    """Returns the mean of the window that ends at each element.

    `a`, `window`, `min_count` and `axis` are as in `move_sum`, and so is the result's dtype.

    Example:
        >>> moving.move_mean([1, 3, 7], 2)
        array([nan,  2.,  5.])
    """
    return move("move_mean", "mean", a, window, min_count, axis)


def move_var(a: ArrayLike, window: int, min_count: int | None = None, axis: int = -1, ddof: int = 0) -> Array:
    """Returns the variance of the window that ends at each element.

    `a`, `window`, `min_count` and `axis` are as in `move_sum`, and so is the result's dtype.

    Args:
        ddof: what is taken off the count: 0 for a population, 1 for a sample.

    Example:
        >>> moving.move_var([1, 3, 7], 2)
        array([nan,  1.,  4.])
    """
    return move("move_var", "var", a, window, min_count, axis, ddof)


def move_std(a: ArrayLike, window: int, min_count: int | None = None, axis: int = -1, ddof: int = 0) -> Array:
    """Returns the standard deviation of the window that ends at each element.

    `a`, `window`, `min_count` and `axis` are as in `move_sum`, and so is the result's dtype.

    Args:
        ddof: what is taken off the count: 0 for a population, 1 for a sample.

    Example:
        >>> moving.move_std([1, 3, 7], 2)
        array([nan,  1.,  2.])
    """
    return move("move_std", "std", a, window, min_count, axis, ddof)


def move_min(a: ArrayLike, window: int, min_count: int | None = None, axis: int = -1) -> Array:
    """Returns the smallest element of the window that ends at each element.

    `a`, `window`, `min_count` and `axis` are as in `move_sum`, and so is the result's dtype.

    Example:
        >>> moving.move_min([1, 3, 7], 2)
        array([nan,  1.,  3.])
    """
    return move("move_min", "min", a, window, min_count, axis)


def move_max(a: ArrayLike, window: int, min_count: int | None = None, axis: int = -1) -> Array:
    """Returns the largest element of the window that ends at each element.

    `a`, `window`, `min_count` and `axis` are as in `move_sum`, and so is the result's dtype.

    Example:
        >>> moving.move_max([1, 3, 7], 2)
        array([nan,  3.,  7.])
    """
    return move("move_max", "max", a, window, min_count, axis)


def move_median(a: ArrayLike, window: int, min_count: int | None = None, axis: int = -1) -> Array:
    """Returns the median of the window that ends at each element. Two middle elements are averaged.

    `a`, `window`, `min_count` and `axis` are as in `move_sum`, and so is the result's dtype.

    Example:
        >>> moving.move_median([1, 3, 7], 2)
        array([nan,  2.,  5.])
    """
    return move("move_median", "median", a, window, min_count, axis)


def move_quantile(a: ArrayLike, window: int, q: float, min_count: int | None = None, axis: int = -1) -> Array:
    """Returns the quantile `q` of the window that ends at each element.

    `a`, `window`, `min_count` and `axis` are as in `move_sum`, and so is the result's dtype.

    Args:
        q: from 0 to 1. Between two elements, the result is interpolated linearly.

    Example:
        >>> moving.move_quantile([1, 3, 7], 2, 0.75)
        array([nan, 2.5, 6. ])
    """
    return move("move_quantile", "quantile", a, window, min_count, axis, q=q)
