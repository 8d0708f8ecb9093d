"""SciPy's filters, morphology and statistics of labelled regions, with its signatures.

Replace `from scipy import ndimage` with `from flashpool import ndimage`. An input may be anything that NumPy
can read as numbers. A dask array gives a lazy result. A masked array's masked elements do not count, and a
filter masks each result whose window holds no other. A window or region that holds a NaN gives NaN.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from flashpool._core.forms import Array
from flashpool._fronts import filters, morphology
from flashpool._fronts.annotations import Mode, Modes, Output
from flashpool._fronts.labels import measure
from flashpool._fronts.morphology import Grey
from flashpool._functions.annotations import Ratios, Sizes

__all__ = [
    "binary_closing",
    "binary_dilation",
    "binary_erosion",
    "binary_opening",
    "black_tophat",
    "gaussian_filter",
    "gaussian_filter1d",
    "grey_closing",
    "grey_dilation",
    "grey_erosion",
    "grey_opening",
    "maximum",
    "maximum_filter",
    "maximum_filter1d",
    "mean",
    "median",
    "median_filter",
    "minimum",
    "minimum_filter",
    "minimum_filter1d",
    "morphological_gradient",
    "percentile_filter",
    "rank_filter",
    "standard_deviation",
    "sum_labels",
    "uniform_filter",
    "uniform_filter1d",
    "variance",
    "white_tophat",
]

if not TYPE_CHECKING:  # A type checker would take any name for defined.

    def __getattr__(name):
        raise AttributeError(
            f"module {__name__!r} has no attribute {name!r}. Of the functions of scipy.ndimage it has only "
            f"some, so take any other from there, as in scipy.ndimage.{name}"
        )


def maximum_filter(
    input: ArrayLike, size: Sizes | None = None, footprint: ArrayLike | None = None, output: Output = None,
    mode: Modes = "reflect", cval: float = 0.0, origin: Sizes = 0, *, axes: Sizes | None = None,
) -> Array:  # fmt: skip
    """Returns the largest element of the window round each element.

    Args:
        input: an array of real numbers or bools, with any number of axes.
        size: the length of the window along all the filtered axes, or along each.
        footprint: in place of `size`, bools in the shape of the window. Only elements where it is True count.
        output: the dtype of the result, or an array to write it to, which may be the input. The default is a
            new array of the input's dtype. A result beyond a range of integers is that end of it. If a
            result is masked, an array without a mask gets NaN, and one of integers or bools is refused.
        mode: what lies beyond the edge of `a b c`, along all the axes or along each: `"reflect"` gives `c b
            a`, `"mirror"` `b a b`, `"nearest"` `c c c`, `"wrap"` `a b c`, and `"constant"` `cval`.
        cval: what lies beyond the edge if the mode is `"constant"`.
        origin: how far the window is moved from the centre towards lower indices, along all the axes or along
            each.
        axes: the axes to filter. The default is all of them.

    Example:
        >>> ndimage.maximum_filter([1, 3, 2, 0, 2], 3)
        array([3, 3, 3, 2, 2])
    """
    return filters.extreme_filter(
        "maximum_filter", "max", input, size, footprint, output, mode, cval, origin, axes
    )


def maximum_filter1d(
    input: ArrayLike, size: int, axis: int = -1, output: Output = None, mode: Mode = "reflect",
    cval: float = 0.0, origin: int = 0,
) -> Array:  # fmt: skip
    """`maximum_filter` along one `axis`.

    `input`, `size`, `output`, `mode`, `cval` and `origin` are as in `maximum_filter`.

    Example:
        >>> ndimage.maximum_filter1d([1, 3, 2, 0, 2], 3)
        array([3, 3, 3, 2, 2])
    """
    return filters.extreme_filter(
        "maximum_filter1d", "max", input, size, None, output, mode, cval, origin, (axis,), least=1
    )


def minimum_filter(
    input: ArrayLike, size: Sizes | None = None, footprint: ArrayLike | None = None, output: Output = None,
    mode: Modes = "reflect", cval: float = 0.0, origin: Sizes = 0, *, axes: Sizes | None = None,
) -> Array:  # fmt: skip
    """Returns the smallest element of the window round each element.

    `input`, `size`, `footprint`, `output`, `mode`, `cval`, `origin` and `axes` are as in `maximum_filter`.

    Example:
        >>> ndimage.minimum_filter([1, 3, 2, 0, 2], 3)
        array([1, 1, 0, 0, 0])
    """
    return filters.extreme_filter(
        "minimum_filter", "min", input, size, footprint, output, mode, cval, origin, axes
    )


def minimum_filter1d(
    input: ArrayLike, size: int, axis: int = -1, output: Output = None, mode: Mode = "reflect",
    cval: float = 0.0, origin: int = 0,
) -> Array:  # fmt: skip
    """`minimum_filter` along one `axis`.

    `input`, `size`, `output`, `mode`, `cval` and `origin` are as in `maximum_filter`.

    Example:
        >>> ndimage.minimum_filter1d([1, 3, 2, 0, 2], 3)
        array([1, 1, 0, 0, 0])
    """
    return filters.extreme_filter(
        "minimum_filter1d", "min", input, size, None, output, mode, cval, origin, (axis,), least=1
    )


def uniform_filter(
    input: ArrayLike, size: Sizes = 3, output: Output = None, mode: Modes = "reflect", cval: complex = 0.0,
    origin: Sizes = 0, *, axes: Sizes | None = None,
) -> Array:  # fmt: skip
    """Returns the mean of the window round each element.

    An integer result is rounded once, to the nearest value that its dtype has, and a half goes to the even
    side.

    `input`, `size`, `output`, `mode`, `cval`, `origin` and `axes` are as in `maximum_filter`. The input may
    also be complex.

    Example:
        >>> ndimage.uniform_filter([0, 0, 8, 0, 0], 3)
        array([0, 3, 3, 3, 0])
    """
    return filters.uniform_filter("uniform_filter", input, size, output, mode, cval, origin, axes)


def uniform_filter1d(
    input: ArrayLike, size: int, axis: int = -1, output: Output = None, mode: Mode = "reflect",
    cval: complex = 0.0, origin: int = 0,
) -> Array:  # fmt: skip
    """`uniform_filter` along one `axis`.

    `input`, `size`, `output`, `mode`, `cval` and `origin` are as in `uniform_filter`.

    Example:
        >>> ndimage.uniform_filter1d([0.0, 0.0, 6.0, 0.0], 3)
        array([0., 2., 2., 2.])
    """
    return filters.uniform_filter(
        "uniform_filter1d", input, size, output, mode, cval, origin, (axis,), least=1
    )


def gaussian_filter(
    input: ArrayLike, sigma: Ratios, order: Sizes = 0, output: Output = None, mode: Modes = "reflect",
    cval: complex = 0.0, truncate: float = 4.0, *, radius: int | Sequence[int | None] | None = None,
    axes: Sizes | None = None,
) -> Array:  # fmt: skip
    """Blurs with a Gaussian, or with one of its derivatives.

    `input`, `output`, `mode`, `cval` and `axes` are as in `uniform_filter`. So is the rounding of integers.

    Args:
        sigma: the standard deviation in elements, along all the filtered axes or along each. 0 leaves an axis
            as it is.
        order: which derivative to take, along all the axes or along each. A derivative has both signs, so
            unsigned integers need a float `output`.
        truncate: the window ends so many standard deviations from its centre.
        radius: in place of `truncate`, the window ends so many elements from its centre.

    Example:
        >>> ndimage.gaussian_filter([0, 0, 100, 0, 0], 1)
        array([ 6, 24, 40, 24,  6])
    """
    return filters.gaussian_filter(
        "gaussian_filter", input, sigma, order, output, mode, cval, truncate, radius, axes
    )


def gaussian_filter1d(
    input: ArrayLike, sigma: float, axis: int = -1, order: int = 0, output: Output = None,
    mode: Mode = "reflect", cval: complex = 0.0, truncate: float = 4.0, *, radius: int | None = None,
) -> Array:  # fmt: skip
    """`gaussian_filter` along one `axis`.

    `input`, `sigma`, `order`, `output`, `mode`, `cval`, `truncate` and `radius` are as in `gaussian_filter`.

    Example:
        >>> ndimage.gaussian_filter1d([0, 0, 100, 0, 0], 1, order=1)
        array([  9,  24,   0, -24,  -9])
    """
    return filters.gaussian_filter(
        "gaussian_filter1d", input, sigma, order, output, mode, cval, truncate, radius, (axis,)
    )


def median_filter(
    input: ArrayLike, size: Sizes | None = None, footprint: ArrayLike | None = None, output: Output = None,
    mode: Modes = "reflect", cval: float = 0.0, origin: Sizes = 0, *, axes: Sizes | None = None,
) -> Array:  # fmt: skip
    """Returns the median of the window round each element. Of two middle elements it is the higher.

    `input`, `size`, `footprint`, `output`, `mode`, `cval`, `origin` and `axes` are as in `maximum_filter`.
    The window may be longer than 1 along three axes at most.

    Example:
        >>> ndimage.median_filter([1, 1, 9, 2, 2], 3)
        array([1, 1, 2, 2, 2])
    """
    return filters.rank_filter(
        "median_filter", None, input, size, footprint, output, mode, cval, origin, axes
    )


def rank_filter(
    input: ArrayLike, rank: int, size: Sizes | None = None, footprint: ArrayLike | None = None,
    output: Output = None, mode: Modes = "reflect", cval: float = 0.0, origin: Sizes = 0, *,
    axes: Sizes | None = None,
) -> Array:  # fmt: skip
    """Returns the element of some rank in the window round each element.

    `input`, `size`, `footprint`, `output`, `mode`, `cval`, `origin` and `axes` are as in `maximum_filter`.
    The window may be longer than 1 along three axes at most.

    Args:
        rank: 0 is the smallest, and -1 the largest.

    Example:
        >>> ndimage.rank_filter([1, 5, 3, 2, 4], -2, 3)
        array([1, 3, 3, 3, 4])
    """
    rank_among = partial(filters.given_rank, rank)
    return filters.rank_filter(
        "rank_filter", rank_among, input, size, footprint, output, mode, cval, origin, axes
    )


def percentile_filter(
    input: ArrayLike, percentile: float, size: Sizes | None = None, footprint: ArrayLike | None = None,
    output: Output = None, mode: Modes = "reflect", cval: float = 0.0, origin: Sizes = 0, *,
    axes: Sizes | None = None,
) -> Array:  # fmt: skip
    """Returns a percentile of the window round each element. It is always one of the elements.

    `input`, `size`, `footprint`, `output`, `mode`, `cval`, `origin` and `axes` are as in `maximum_filter`.
    The window may be longer than 1 along three axes at most.

    Args:
        percentile: from 0 to 100, or from -100 to count from the top. Among `n` elements its rank is `int(n *
            percentile / 100)`.

    Example:
        >>> ndimage.percentile_filter([1, 5, 3, 2, 4], 20, 5)
        array([1, 1, 2, 3, 2])
    """
    rank_among = partial(filters.percentile_rank, percentile)
    return filters.rank_filter(
        "percentile_filter", rank_among, input, size, footprint, output, mode, cval, origin, axes
    )


def grey_erosion(
    input: ArrayLike, size: Sizes | None = None, footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None, output: Output = None, mode: Modes = "reflect", cval: float = 0.0,
    origin: Sizes = 0, *, axes: Sizes | None = None,
) -> Array:  # fmt: skip
    """Shrinks what is bright: the minimum of the window round each element.

    `input`, `size`, `footprint`, `output`, `mode`, `cval`, `origin` and `axes` are as in `maximum_filter`.

    Args:
        structure: heights in the shape of the window. Only a flat one, all 0, is supported.

    Example:
        >>> ndimage.grey_erosion([1, 9, 1, 1, 4, 4, 4], 3)
        array([1, 1, 1, 1, 1, 4, 4])
    """
    return morphology.grey(
        "grey_erosion", Grey.erosion, input, size, footprint, structure, output, mode, cval, origin, axes
    )


def grey_dilation(
    input: ArrayLike, size: Sizes | None = None, footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None, output: Output = None, mode: Modes = "reflect", cval: float = 0.0,
    origin: Sizes = 0, *, axes: Sizes | None = None,
) -> Array:  # fmt: skip
    """Grows what is bright: the maximum of the mirrored window round each element.

    `input`, `size`, `footprint`, `structure`, `output`, `mode`, `cval`, `origin` and `axes` are as in
    `grey_erosion`.

    Example:
        >>> ndimage.grey_dilation([1, 9, 1, 1, 4, 4, 4], 3)
        array([9, 9, 9, 4, 4, 4, 4])
    """
    return morphology.grey(
        "grey_dilation", Grey.dilation, input, size, footprint, structure, output, mode, cval, origin, axes
    )


def grey_opening(
    input: ArrayLike, size: Sizes | None = None, footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None, output: Output = None, mode: Modes = "reflect", cval: float = 0.0,
    origin: Sizes = 0, *, axes: Sizes | None = None,
) -> Array:  # fmt: skip
    """Removes bright details that the window does not fit into: an erosion, and then a dilation.

    `input`, `size`, `footprint`, `structure`, `output`, `mode`, `cval`, `origin` and `axes` are as in
    `grey_erosion`.

    Example:
        >>> ndimage.grey_opening([1, 9, 1, 1, 4, 4, 4], 3)
        array([1, 1, 1, 1, 4, 4, 4])
    """
    return morphology.grey(
        "grey_opening", Grey.opening, input, size, footprint, structure, output, mode, cval, origin, axes
    )


def grey_closing(
    input: ArrayLike, size: Sizes | None = None, footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None, output: Output = None, mode: Modes = "reflect", cval: float = 0.0,
    origin: Sizes = 0, *, axes: Sizes | None = None,
) -> Array:  # fmt: skip
    """Fills dark details that the window does not fit into: a dilation, and then an erosion.

    `input`, `size`, `footprint`, `structure`, `output`, `mode`, `cval`, `origin` and `axes` are as in
    `grey_erosion`.

    Example:
        >>> ndimage.grey_closing([1, 9, 1, 1, 4, 4, 4], 3)
        array([9, 9, 4, 4, 4, 4, 4])
    """
    return morphology.grey(
        "grey_closing", Grey.closing, input, size, footprint, structure, output, mode, cval, origin, axes
    )


def white_tophat(
    input: ArrayLike, size: Sizes | None = None, footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None, output: Output = None, mode: Modes = "reflect", cval: float = 0.0,
    origin: Sizes = 0, *, axes: Sizes | None = None,
) -> Array:  # fmt: skip
    """Returns the small bright details without their background: the input less its opening.

    `input`, `size`, `footprint`, `structure`, `output`, `mode`, `cval`, `origin` and `axes` are as in
    `grey_erosion`.

    Example:
        >>> ndimage.white_tophat([1, 9, 1, 1, 4, 4, 4], 3)
        array([0, 8, 0, 0, 0, 0, 0])
    """
    return morphology.grey(
        "white_tophat", Grey.white_tophat, input, size, footprint, structure, output, mode, cval, origin, axes
    )


def black_tophat(
    input: ArrayLike, size: Sizes | None = None, footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None, output: Output = None, mode: Modes = "reflect", cval: float = 0.0,
    origin: Sizes = 0, *, axes: Sizes | None = None,
) -> Array:  # fmt: skip
    """Returns the depth of the small dark details: the input's closing less the input.

    `input`, `size`, `footprint`, `structure`, `output`, `mode`, `cval`, `origin` and `axes` are as in
    `grey_erosion`.

    Example:
        >>> ndimage.black_tophat([1, 9, 1, 1, 4, 4, 4], 3)
        array([8, 0, 3, 3, 0, 0, 0])
    """
    return morphology.grey(
        "black_tophat", Grey.black_tophat, input, size, footprint, structure, output, mode, cval, origin, axes
    )


def morphological_gradient(
    input: ArrayLike, size: Sizes | None = None, footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None, output: Output = None, mode: Modes = "reflect", cval: float = 0.0,
    origin: Sizes = 0, *, axes: Sizes | None = None,
) -> Array:  # fmt: skip
    """Returns the outlines: the input's dilation less its erosion.

    `input`, `size`, `footprint`, `structure`, `output`, `mode`, `cval`, `origin` and `axes` are as in
    `grey_erosion`.

    Example:
        >>> ndimage.morphological_gradient([1, 9, 1, 1, 4, 4, 4], 3)
        array([8, 8, 8, 3, 3, 0, 0])
    """
    return morphology.grey(
        "morphological_gradient",
        Grey.gradient,
        input,
        size,
        footprint,
        structure,
        output,
        mode,
        cval,
        origin,
        axes,
    )


def binary_erosion(
    input: ArrayLike, structure: ArrayLike | None = None, iterations: int = 1, mask: ArrayLike | None = None,
    output: Output = None, border_value: int = 0, origin: Sizes = 0, brute_force: bool = False, *,
    axes: Sizes | None = None,
) -> Array:  # fmt: skip
    """Keeps the elements whose whole window is True.

    Args:
        input: an array in which all that is not 0 is True.
        structure: bools in the shape of the window. The default is an element and those that share a face
            with it.
        iterations: how often to do it. Below 1, it is done until nothing changes, which a dask array cannot
            be.
        mask: only the elements where this is True may change.
        output: an array to write the result to, which may be the input. The default is a new one of bools.
        border_value: what lies beyond the edge.
        origin: how far the window is moved from the centre towards lower indices.
        brute_force: it has no effect.
        axes: the axes that the structure spans. The default is all of them.

    Example:
        >>> ndimage.binary_erosion([0, 1, 0, 1, 1, 1, 0]).astype(int)
        array([0, 0, 0, 0, 1, 0, 0])
    """
    return morphology.binary(
        "binary_erosion", ("min",), input, structure, iterations, mask, output, border_value, origin, axes
    )


def binary_dilation(
    input: ArrayLike, structure: ArrayLike | None = None, iterations: int = 1, mask: ArrayLike | None = None,
    output: Output = None, border_value: int = 0, origin: Sizes = 0, brute_force: bool = False, *,
    axes: Sizes | None = None,
) -> Array:  # fmt: skip
    """Sets the elements whose mirrored window holds any True.

    `input`, `structure`, `iterations`, `mask`, `output`, `border_value`, `origin`, `brute_force` and `axes`
    are as in `binary_erosion`.

    Example:
        >>> ndimage.binary_dilation([0, 1, 0, 1, 1, 1, 0]).astype(int)
        array([1, 1, 1, 1, 1, 1, 1])
    """
    return morphology.binary(
        "binary_dilation", ("max",), input, structure, iterations, mask, output, border_value, origin, axes
    )


def binary_opening(
    input: ArrayLike, structure: ArrayLike | None = None, iterations: int = 1, output: Output = None,
    origin: Sizes = 0, mask: ArrayLike | None = None, border_value: int = 0, brute_force: bool = False, *,
    axes: Sizes | None = None,
) -> Array:  # fmt: skip
    """Removes specks that the window does not fit into: erosions, and then as many dilations.

    `input`, `structure`, `iterations`, `mask`, `output`, `border_value`, `origin`, `brute_force` and `axes`
    are as in `binary_erosion`.

    Example:
        >>> ndimage.binary_opening([0, 1, 0, 1, 1, 1, 0]).astype(int)
        array([0, 0, 0, 1, 1, 1, 0])
    """
    return morphology.binary(
        "binary_opening",
        ("min", "max"),
        input,
        structure,
        iterations,
        mask,
        output,
        border_value,
        origin,
        axes,
    )


def binary_closing(
    input: ArrayLike, structure: ArrayLike | None = None, iterations: int = 1, output: Output = None,
    origin: Sizes = 0, mask: ArrayLike | None = None, border_value: int = 0, brute_force: bool = False, *,
    axes: Sizes | None = None,
) -> Array:  # fmt: skip
    """Fills holes that the window does not fit into: dilations, and then as many erosions.

    `input`, `structure`, `iterations`, `mask`, `output`, `border_value`, `origin`, `brute_force` and `axes`
    are as in `binary_erosion`.

    Example:
        >>> ndimage.binary_closing([0, 1, 0, 1, 1, 1, 0]).astype(int)
        array([0, 1, 1, 1, 1, 1, 0])
    """
    return morphology.binary(
        "binary_closing",
        ("max", "min"),
        input,
        structure,
        iterations,
        mask,
        output,
        border_value,
        origin,
        axes,
    )


def sum_labels(input: ArrayLike, labels: ArrayLike | None = None, index: ArrayLike | None = None) -> Any:
    """Returns the sum of each labelled region.

    A label that is listed but that no element has gives 0.

    Args:
        input: an array of numbers.
        labels: the region of each element, in a shape that broadcasts with the input's. Without it, the whole
            input is one region.
        index: the label of a region, or an array of labels. Without it, all the positive labels are one
            region.

    Returns:
        A number, or an array in the shape of `index`.

    Example:
        >>> ndimage.sum_labels([1, 3, 2, 6], labels=[1, 1, 2, 2], index=[1, 2])
        array([4., 8.])
    """
    return measure("sum_labels", input, labels, index)


def mean(input: ArrayLike, labels: ArrayLike | None = None, index: ArrayLike | None = None) -> Any:
    """Returns the mean of each labelled region.

    `input`, `labels` and `index` are as in `sum_labels`. A label that is listed but that no element has gives
    NaN.

    Example:
        >>> ndimage.mean([1, 3, 2, 6], labels=[1, 1, 2, 2], index=[1, 2])
        array([2., 4.])
    """
    return measure("mean", input, labels, index)


def variance(input: ArrayLike, labels: ArrayLike | None = None, index: ArrayLike | None = None) -> Any:
    """Returns the variance of each labelled region. It divides by the number of elements.

    `input`, `labels` and `index` are as in `sum_labels`. A label that is listed but that no element has gives
    NaN.

    Example:
        >>> ndimage.variance([1, 3, 2, 6], labels=[1, 1, 2, 2], index=[1, 2])
        array([1., 4.])
    """
    return measure("variance", input, labels, index)


def standard_deviation(
    input: ArrayLike, labels: ArrayLike | None = None, index: ArrayLike | None = None,
) -> Any:  # fmt: skip
    """Returns the standard deviation of each labelled region.

    `input`, `labels` and `index` are as in `sum_labels`. A label that is listed but that no element has gives
    NaN.

    Example:
        >>> ndimage.standard_deviation([1, 3, 2, 6], labels=[1, 1, 2, 2], index=[1, 2])
        array([1., 2.])
    """
    return measure("standard_deviation", input, labels, index)


def minimum(input: ArrayLike, labels: ArrayLike | None = None, index: ArrayLike | None = None) -> Any:
    """Returns the smallest element of each labelled region.

    `input`, `labels` and `index` are as in `sum_labels`. A label that is listed but that no element has gives
    0.

    Example:
        >>> ndimage.minimum([1, 3, 2, 6], labels=[1, 1, 2, 2], index=[1, 2])
        array([1, 2])
    """
    return measure("minimum", input, labels, index)


def maximum(input: ArrayLike, labels: ArrayLike | None = None, index: ArrayLike | None = None) -> Any:
    """Returns the largest element of each labelled region.

    `input`, `labels` and `index` are as in `sum_labels`. A label that is listed but that no element has gives
    0.

    Example:
        >>> ndimage.maximum([1, 3, 2, 6], labels=[1, 1, 2, 2], index=[1, 2])
        array([3, 6])
    """
    return measure("maximum", input, labels, index)


def median(input: ArrayLike, labels: ArrayLike | None = None, index: ArrayLike | None = None) -> Any:
    """Returns the median of each labelled region. Two middle elements are averaged.

    `input`, `labels` and `index` are as in `sum_labels`. A label that is listed but that no element has gives
    NaN.

    Example:
        >>> ndimage.median([1, 3, 2, 6], labels=[1, 1, 2, 2], index=[1, 2])
        array([2., 4.])
    """
    return measure("median", input, labels, index)
