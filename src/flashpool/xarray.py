"""xarray's `rolling` and `coarsen`. Importing this module adds `.flashpool` to every DataArray and Dataset.

The arguments, dtypes, coordinates, attributes and names are xarray's. Data in dask chunks stays lazy.

Example:
    >>> import xarray, flashpool.xarray
    >>> rain = xarray.DataArray([1.0, 3.0, float("nan"), 7.0], dims="time")
    >>> rain.flashpool.rolling(time=2, min_periods=1).mean().values
    array([1., 2., 3., 7.])
    >>> rain.flashpool.coarsen(time=2).max().values
    array([3., 7.])
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import numpy
import xarray
from xarray import DataArray, Dataset, Variable

from flashpool._core.arguments import Reader
from flashpool._functions.windows import pool

__all__: list[str] = []

_Labelled = TypeVar("_Labelled", DataArray, Dataset)
_Boundary: TypeAlias = Literal["exact", "trim", "pad"]
_Side: TypeAlias = Literal["left", "right"]
_CoordFunc: TypeAlias = str | Callable[..., Any]
_Method: TypeAlias = Literal["linear", "lower", "higher", "nearest", "midpoint"]

_SELECTIONS = "min", "max", "mode"


class _Windows(ABC, Generic[_Labelled]):
    """The statistics that rolling and coarsening share.

    Each takes `keep_attrs`, which defaults to xarray's option and else to True. NaN is left out unless
    `skipna` is False. A variable of a Dataset that has none of the windows' dimensions is kept as it is.
    """

    def __init__(self, labelled: Any, windows: Mapping[Any, int], missing: type[Exception]) -> None:
        self._labelled: _Labelled = labelled
        self._reader = Reader(type(self).__name__.lower())
        self._windows = {dim: self._count(f"the window along {dim!r}", windows[dim]) for dim in windows}
        if not windows:
            raise ValueError(f"{self._reader.function}: it needs a window, such as time=3")
        if unknown := [dim for dim in windows if dim not in labelled.dims]:
            raise missing(f"{self._reader.function}: {unknown} is not among the dims, {list(labelled.dims)}")

    def __repr__(self) -> str:
        return f"flashpool.xarray.{type(self).__name__}({self._windows})"

    def sum(
        self, keep_attrs: bool | None = None, *, skipna: bool | None = None, min_count: int | None = None
    ) -> _Labelled:
        """The sum of each window. If NaN is skipped, one with fewer than `min_count` numbers gives NaN."""
        return self._reduce("sum", keep_attrs, skipna, min_count=None if skipna is False else min_count)

    def mean(self, keep_attrs: bool | None = None, *, skipna: bool | None = None) -> _Labelled:
        """The mean of each window."""
        return self._reduce("mean", keep_attrs, skipna)

    def var(self, keep_attrs: bool | None = None, *, skipna: bool | None = None, ddof: int = 0) -> _Labelled:
        """The variance of each window, whose divisor is its count less `ddof`."""
        return self._reduce("var", keep_attrs, skipna, correction=ddof)

    def std(self, keep_attrs: bool | None = None, *, skipna: bool | None = None, ddof: int = 0) -> _Labelled:
        """The square root of `var`."""
        return self._reduce("std", keep_attrs, skipna, correction=ddof)

    def min(self, keep_attrs: bool | None = None, *, skipna: bool | None = None) -> _Labelled:
        """The smallest element of each window."""
        return self._reduce("min", keep_attrs, skipna)

    def max(self, keep_attrs: bool | None = None, *, skipna: bool | None = None) -> _Labelled:
        """The largest element of each window."""
        return self._reduce("max", keep_attrs, skipna)

    def median(self, keep_attrs: bool | None = None, *, skipna: bool | None = None) -> _Labelled:
        """The middle element of each window, or the mean of the two in the middle."""
        return self._reduce("median", keep_attrs, skipna, interpolation="midpoint")

    def quantile(
        self,
        q: float,
        keep_attrs: bool | None = None,
        *,
        method: _Method = "linear",
        skipna: bool | None = None,
    ) -> _Labelled:
        """The quantile of each window at `q`, a number from 0 to 1, by this `method` of `numpy.quantile`."""
        return self._reduce("quantile", keep_attrs, skipna, q=q, interpolation=method)

    def mode(self, keep_attrs: bool | None = None, *, skipna: bool | None = None) -> _Labelled:
        """The most frequent element of each window, and the smallest of several."""
        return self._reduce("mode", keep_attrs, skipna)

    def count(self, keep_attrs: bool | None = None) -> _Labelled:
        """How many elements of each window are not missing."""
        return self._reduce("count", keep_attrs, None)

    @abstractmethod
    def _pooled(
        self, variable: Variable, dims: list[Hashable], reduce: str, skipna: Any, **options: Any
    ) -> Any:
        """The data of one variable's result. `dims` are those of the windows that it has."""

    @abstractmethod
    def _coordinates(self, keep_attrs: bool, skipna: bool | None, result: Any) -> Mapping[Any, Any]:
        """`result` is the Variable that a DataArray gave, or None for a Dataset."""

    def _reduce(self, reduce: str, keep_attrs: bool | None, skipna: bool | None, **options: Any) -> _Labelled:
        labelled = self._labelled
        keeps = bool(xarray.get_options()["keep_attrs"] if keep_attrs is None else keep_attrs)

        def reduced(array: DataArray) -> Variable:
            variable, dims = array.variable, [dim for dim in array.dims if dim in self._windows]
            if dims and reduce != "count" and variable.dtype.kind not in "biufc":
                raise TypeError(
                    f"{self._reader.function}: {array.name or 'the array'} has dtype {variable.dtype}, which "
                    "cannot be pooled. Drop it, or make it a coordinate"
                )
            data = self._pooled(variable, dims, reduce, skipna, **options) if dims else variable.copy().data
            return Variable(variable.dims, data, variable.attrs if keeps else None)

        if isinstance(labelled, DataArray):
            result = reduced(labelled)
            return DataArray(result, self._coordinates(keeps, skipna, result), name=labelled.name)
        variables = {name: reduced(array) for name, array in labelled.data_vars.items()}
        return Dataset(variables, self._coordinates(keeps, skipna, None), labelled.attrs if keeps else None)

    def _count(self, name: str, value: Any) -> int:
        if (count := self._reader.integer(name, value, value)) < 1:
            raise ValueError(self._reader.complaint(name, value, "it must be at least 1"))
        return count  # type: ignore[no-any-return]

    def _along_each(self, name: str, value: Any, allowed: Sequence[Any]) -> dict[Hashable, Any]:
        """An option for each dimension, from one for all or a mapping. The first allowed is the default."""
        given = value if isinstance(value, Mapping) else dict.fromkeys(self._windows, value)
        options = {dim: given.get(dim, allowed[0]) for dim in self._windows}
        if any(option not in allowed for option in options.values()):
            raise ValueError(self._reader.complaint(name, value, f"it must be one of {allowed}"))
        return options

    def _pool(
        self, variable: Variable, dims: list[Hashable], reduce: Any, dtype: Any, **arguments: Any
    ) -> Any:
        """`pool` along these dimensions, for a result of this dtype."""
        data = variable.notnull().data if reduce == "count" else variable.data
        if reduce in ("sum", *_SELECTIONS) and dtype.kind == "f":
            data = data.astype(dtype, copy=False)  # Their results of integers could not hold NaN.
        kernel = [self._windows[dim] for dim in dims]
        axes = variable.get_axis_num(dims)
        result = pool(data, "sum" if reduce == "count" else reduce, kernel, dim=axes, **arguments)
        return result.astype(dtype, copy=False)


class Rolling(_Windows[_Labelled]):
    """A window at every element. `.flashpool.rolling` makes one.

    Results are floats, with NaN where a window has fewer than `min_periods` elements that are not NaN. As in
    xarray, `sum`, `mean`, `min` and `max` skip NaN whatever `skipna` is.
    """

    def __init__(
        self,
        labelled: _Labelled,
        windows: Mapping[Any, int],
        min_periods: int | None,
        center: bool | Mapping[Any, bool],
    ) -> None:
        super().__init__(labelled, windows, KeyError)
        self._min_periods = None if min_periods is None else self._count("min_periods", min_periods)
        self._is_centered = self._along_each("center", center, (False, True, None))

    def _pooled(
        self, variable: Variable, dims: list[Hashable], reduce: str, skipna: Any, **options: Any
    ) -> Any:
        whole = math.prod(self._windows[dim] for dim in dims)
        least = max(self._min_periods or whole, options.pop("min_count", None) or 0)
        if skipna is False and reduce not in ("sum", "mean", "min", "max"):
            least = max(least, whole)
        is_wide = reduce == "count" or (reduce in ("sum", "mean") and variable.dtype.kind in "biu")
        dtype: Any = numpy.dtype(float) if is_wide else _with_nan(variable.dtype)
        if reduce in ("var", "std"):
            dtype = numpy.finfo(dtype).dtype
        if not variable.size:
            return numpy.empty_like(variable.data, dtype)
        options |= {"stride": 1, "padding": [self._margins(dim) for dim in dims]}
        if reduce == "count":
            counts = self._pool(variable, dims, reduce, dtype, **options)
            return numpy.where(counts >= least, counts, math.nan)
        return self._pool(variable, dims, reduce, dtype, skip_nan=True, min_count=least, **options)

    def _margins(self, dim: Hashable) -> tuple[int, int]:
        window = self._windows[dim]
        return (window // 2, (window - 1) // 2) if self._is_centered[dim] else (window - 1, 0)

    def _coordinates(self, keep_attrs: bool, skipna: bool | None, result: Any) -> Mapping[Any, Any]:
        return self._labelled.coords


class Coarsen(_Windows[_Labelled]):
    """Blocks that do not overlap. `.flashpool.coarsen` makes one.

    Results have the dtypes of NumPy's reductions. Integers become floats where a block is padded.
    """

    def __init__(
        self,
        labelled: _Labelled,
        windows: Mapping[Any, int],
        boundary: _Boundary | Mapping[Any, _Boundary],
        side: _Side | Mapping[Any, _Side],
        coord_func: _CoordFunc | Mapping[Any, _CoordFunc],
    ) -> None:
        super().__init__(labelled, windows, ValueError)
        self._boundaries = self._along_each("boundary", boundary, ("exact", "trim", "pad"))
        self._sides = self._along_each("side", side, ("left", "right"))
        is_mapping = isinstance(coord_func, Mapping)
        self._coord_funcs: Any = coord_func if is_mapping else dict.fromkeys(labelled.dims, coord_func)
        for dim, window in self._windows.items():
            if self._boundaries[dim] == "exact" and labelled.sizes[dim] % window:
                raise ValueError(
                    f"coarsen: {dim!r} has size {labelled.sizes[dim]}, which blocks of {window} do not "
                    "divide. Pass boundary='trim' or boundary='pad'"
                )

    def _pooled(
        self, variable: Variable, dims: list[Hashable], reduce: str, skipna: Any, **options: Any
    ) -> Any:
        variable = variable.isel({dim: self._kept(dim) for dim in dims})
        padding = [self._margins(dim, variable.sizes[dim]) for dim in dims]
        is_padded = any(map(any, padding))
        source = _with_nan(variable.dtype) if is_padded else variable.dtype
        if source.kind in "biu" and options.get("min_count") is not None:
            # xarray looks at the `min_count` of integers only when it is told to skip NaN.
            source, options = (numpy.dtype(float), options) if skipna else (source, {})
        dtype = _dtype_in_numpy(reduce, source)
        if not variable.size:
            sizes = [-(-size // self._windows.get(dim, 1)) for dim, size in variable.sizes.items()]
            return numpy.zeros_like(variable.data, dtype, shape=sizes)
        if skipna is False and is_padded:  # xarray's padding is NaN.
            options["min_count"] = math.prod(self._windows[dim] for dim in dims)
        options["skip_nan"] = skipna is not False
        return self._pool(variable, dims, reduce, dtype, padding=padding, **options)

    def _kept(self, dim: Hashable) -> slice:
        size = self._labelled.sizes[dim]
        excess = size % self._windows[dim] if self._boundaries[dim] == "trim" else 0
        return slice(0, size - excess) if self._sides[dim] == "left" else slice(excess, size)

    def _margins(self, dim: Hashable, size: int) -> tuple[int, int]:
        missing = -size % self._windows[dim]
        return (0, missing) if self._sides[dim] == "left" else (missing, 0)

    def _coordinates(self, keep_attrs: bool, skipna: bool | None, result: Any) -> Mapping[Any, Any]:
        """They may be dates, and `coord_func` any function, so xarray coarsens them."""

        def coarsened(name: Hashable, variable: Variable) -> Variable:
            if result is not None and name == self._labelled.name:
                return result  # type: ignore[no-any-return]
            if result is not None and not self._windows.keys() & set(variable.dims):
                return variable
            function = self._coord_funcs.get(name, "mean")
            options = {} if skipna is None or callable(function) else {"skipna": skipna}
            return variable.coarsen(  # type: ignore[no-any-return]
                self._windows, function, self._boundaries, self._sides, keep_attrs, **options
            )

        return {name: coarsened(name, each.variable) for name, each in self._labelled.coords.items()}


def _with_nan(dtype: Any) -> Any:
    """The dtype that xarray gives an array in order to put NaN in it."""
    return dtype if dtype.kind not in "biu" else numpy.dtype("float32" if dtype.itemsize <= 2 else "float64")


def _dtype_in_numpy(reduce: str, dtype: Any) -> Any:
    if reduce == "count":
        return numpy.dtype("int64")
    if reduce in _SELECTIONS:
        return dtype
    return getattr(numpy, reduce if reduce in ("sum", "var", "std") else "mean")(numpy.ones(1, dtype)).dtype


@xarray.register_dataarray_accessor("flashpool")
@xarray.register_dataset_accessor("flashpool")
class Accessor(Generic[_Labelled]):
    """What `.flashpool` is on a DataArray or a Dataset."""

    def __init__(self, labelled: _Labelled) -> None:
        self._labelled: _Labelled = labelled

    def rolling(
        self,
        dim: Mapping[Any, int] | None = None,
        min_periods: int | None = None,
        center: bool | Mapping[Any, bool] = False,
        **window_kwargs: int,
    ) -> Rolling[_Labelled]:
        """Windows that slide along one to three dimensions.

        Args:
            dim: the window's size along each dimension, in place of `window_kwargs`.
            min_periods: the fewest elements that are not NaN with which a window has a result. The default
                is the whole window.
            center: whether a result lies in the middle of its window and not at the end, for all dimensions
                or by name.
            **window_kwargs: the window's size along each dimension, such as `time=31`.

        Returns:
            An object with `sum`, `mean`, `var`, `std`, `min`, `max`, `median`, `quantile`, `mode`, `count`.
        """
        return Rolling(self._labelled, _either("rolling", dim, window_kwargs), min_periods, center)

    def coarsen(
        self,
        dim: Mapping[Any, int] | None = None,
        boundary: _Boundary | Mapping[Any, _Boundary] = "exact",
        side: _Side | Mapping[Any, _Side] = "left",
        coord_func: _CoordFunc | Mapping[Any, _CoordFunc] = "mean",
        **window_kwargs: int,
    ) -> Coarsen[_Labelled]:
        """Blocks that tile one to three dimensions.

        Args:
            dim: the block's size along each dimension, in place of `window_kwargs`.
            boundary: if blocks do not divide a dimension, `"exact"` raises, `"trim"` drops the rest, and
                `"pad"` makes a smaller block of it. For all dimensions, or by name.
            side: `"left"` starts the blocks at the first element, and `"right"` ends them at the last. For
                all dimensions, or by name.
            coord_func: how the dimensions' coordinates are coarsened, as a function or the name of one, or a
                mapping from any coordinate's name to that. Other coordinates get their mean.
            **window_kwargs: the block's size along each dimension, such as `lat=4, lon=4`.

        Returns:
            An object with `sum`, `mean`, `var`, `std`, `min`, `max`, `median`, `quantile`, `mode`, `count`.
        """
        return Coarsen(self._labelled, _either("coarsen", dim, window_kwargs), boundary, side, coord_func)


def _either(function: str, dim: Mapping[Any, int] | None, keywords: Mapping[str, int]) -> Mapping[Any, int]:
    if dim is not None and (keywords or not isinstance(dim, Mapping)):
        raise ValueError(f"{function}: give the windows either as a mapping or as keywords, such as time=3")
    return dim or keywords
