"""Reads the arguments that say what a reduction is, which are the same for windows and for segments."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from flashpool._core import dtypes
from flashpool._core.arguments import LARGEST_ARGUMENT, Reader
from flashpool._core.dtypes import INTEGERS, DType
from flashpool._core.reductions import BY_NAME, Median, Quantile, Reduction, Variance
from flashpool._core.reductions.quantiles import INTERPOLATIONS

STATISTICS = tuple(name for name, kind in BY_NAME.items() if kind.is_statistic)


class ReductionArguments(NamedTuple):
    reduce: Any
    skip_nan: Any
    empty: Any
    correction: Any
    default_float: str  # the name of the dtype that a mean of integers has
    q: Any = None
    interpolation: Any = None
    min_count: Any = None
    result: str | None = None  # the name of the result's dtype, for a reduction that computes it in floats

    def read(self, reader: Reader, names: Sequence[str], dtype: DType, **others: Any) -> Reduction:
        """`names` are those that the function offers, and `others` are fields of the reduction."""
        kind = BY_NAME[reader.choice("reduce", self.reduce, names)]
        if dtype not in kind.dtypes:
            allowed = ", ".join([each.name for each in kind.dtypes])
            raise NotImplementedError(
                f"{reader.function}: input has dtype {dtype.name}, but {kind.name} takes only {allowed}"
            )
        empty = reader.real("empty", self.empty, self.empty)
        reduction = kind(
            skip_nan=reader.flag("skip_nan", self.skip_nan) and dtype not in INTEGERS,
            min_count=self._min_count(reader),
            empty=None if empty != empty else empty,
            **self._correction(reader, kind),
            **self._quantile(reader, kind),
            **others,
        )
        result_dtype = reduction.dtype_of_result(dtype, dtypes.BY_NAME[self.default_float])
        if self.result is not None:
            result_dtype = dtypes.BY_NAME[self.result]
            reduction = replace(reduction, to_nearest=result_dtype in INTEGERS)
        if kind.neutral is None or reduction.min_count:
            self._check_empty(reader, empty, result_dtype)
        is_plain = result_dtype is dtype and not reduction.to_nearest
        return reduction if is_plain else replace(reduction, result_dtype=result_dtype)

    def _check_empty(self, reader: Reader, empty: float, dtype: DType) -> None:
        """It is carried as a float. Whether a narrow integer holds it matters only if a group is empty."""
        if empty != empty or abs(empty) == math.inf:
            return
        if dtype not in INTEGERS:
            if abs(empty) > dtype.max * (1 + dtype.eps / 4):
                rule = f"the result is {dtype.name}, whose largest finite value is {dtype.max:g}"
                raise ValueError(reader.complaint("empty", self.empty, rule))
            return
        given = (
            self.empty
            if isinstance(self.empty, (int, float))
            else getattr(self.empty, "item", lambda: empty)()
        )
        widest = DType.uint64 if dtype is DType.uint64 else DType.int64
        if abs(empty) == widest.max + 1 and not widest.min <= given <= widest.max:
            raise ValueError(
                reader.complaint("empty", self.empty, f"the result is {dtype.name}, which lacks it")
            )
        # The largest integer is recovered from the float that it rounds to.
        if isinstance(given, int) and given not in (int(empty), widest.max):
            raise ValueError(reader.complaint("empty", self.empty, "a float64 must hold it exactly"))

    def _min_count(self, reader: Reader) -> int:
        count = 0 if self.min_count is None else reader.integer("min_count", self.min_count, self.min_count)
        if not 0 <= count <= LARGEST_ARGUMENT:
            rule = f"it must be from 0 to {LARGEST_ARGUMENT}"
            raise ValueError(reader.complaint("min_count", self.min_count, rule))
        return int(count)

    def _correction(self, reader: Reader, kind: type[Reduction]) -> dict[str, Any]:
        correction = reader.real("correction", self.correction, self.correction)
        if not 0 <= correction < math.inf:
            raise ValueError(
                reader.complaint("correction", self.correction, "it must be finite and at least 0")
            )
        if correction and not issubclass(kind, Variance):
            raise ValueError(reader.complaint("correction", self.correction, "only var and std take one"))
        return {"correction": correction} if correction else {}

    def _quantile(self, reader: Reader, kind: type[Reduction]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if kind is Quantile:
            fields["q"] = math.nan if self.q is None else reader.real("q", self.q, self.q)
            if not 0 <= fields["q"] <= 1:
                raise ValueError(reader.complaint("q", self.q, "a quantile needs a number from 0 to 1"))
        elif self.q is not None:
            raise ValueError(reader.complaint("q", self.q, f"it goes with 'quantile', not {kind.name!r}"))
        if self.interpolation is not None:
            if kind is not Quantile and kind is not Median:
                rule = f"it goes with 'quantile' and 'median', not {kind.name!r}"
                raise ValueError(reader.complaint("interpolation", self.interpolation, rule))
            fields["interpolation"] = reader.choice("interpolation", self.interpolation, INTERPOLATIONS)
        return fields


def lacks_empty(reduction: Reduction, dtype: DType) -> bool:
    """Whether the result for this input is of an integer type that has no value for an empty group."""
    dtype = reduction.result_dtype or dtype
    return dtype in INTEGERS and not dtypes.holds(dtype, reduction.value_if_empty)


def empty_error(function: str, reduction: Reduction, dtype: DType, cause: str) -> ValueError:
    dtype = reduction.result_dtype or dtype
    advice = f"Pass an integer from {dtype.min} to {dtype.max} as empty"
    if reduction.empty is None:  # NaN is the default, so the caller may never have heard of the argument.
        return ValueError(
            f"{function}: {cause}, and the result is {dtype.name}, which has no NaN to give there. "
            f"{advice}, such as empty=0, or convert the input to floats"
        )
    return ValueError(
        f"{function}: empty is {reduction.value_if_empty}, but {cause}, and the result is {dtype.name}. "
        f"{advice}, or convert the input to floats"
    )
