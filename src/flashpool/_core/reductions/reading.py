"""Reads the arguments that say what a reduction is, which are the same for windows and for segments."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from flashpool._core import dtypes
from flashpool._core.arguments import Reader
from flashpool._core.dtypes import INTEGERS, DType
from flashpool._core.reductions import BY_NAME, Reduction, Variance

STATISTICS = tuple(name for name, kind in BY_NAME.items() if kind.is_statistic)
ASSOCIATIVE_STATISTICS = tuple(name for name in STATISTICS if BY_NAME[name].is_associative)


class ReductionArguments(NamedTuple):
    reduce: Any
    skip_nan: Any
    empty: Any
    correction: Any
    default_float: str  # the name of the dtype that a mean of integers has

    def read(self, reader: Reader, names: Sequence[str], dtype: DType, **others: Any) -> Reduction:
        """`names` are those that the function offers, and `others` are fields of the reduction."""
        if not isinstance(self.reduce, str) or self.reduce not in names:
            raise ValueError(reader.complaint("reduce", self.reduce, f"it must be one of {', '.join(names)}"))
        kind = BY_NAME[self.reduce]
        if dtype not in kind.dtypes:
            allowed = ", ".join([each.name for each in kind.dtypes])
            raise NotImplementedError(
                f"{reader.function}: input has dtype {dtype.name}, but {self.reduce} takes only {allowed}"
            )
        result_dtype = kind.dtype_of_result(dtype, dtypes.BY_NAME[self.default_float])
        empty = reader.real("empty", self.empty, self.empty)
        if kind.neutral is None:
            self._check_empty(reader, empty, result_dtype)
        if correction := self._correction(reader, kind):
            others["correction"] = correction
        return kind(
            skip_nan=reader.flag("skip_nan", self.skip_nan) and dtype not in INTEGERS,
            empty=None if empty != empty else empty,
            result_dtype=None if result_dtype is dtype else result_dtype,
            **others,
        )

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
        if abs(empty) == 2**63 and not -(2**63) <= given < 2**63:
            raise ValueError(
                reader.complaint("empty", self.empty, f"the result is {dtype.name}, which lacks it")
            )
        # The largest int64 is recovered from the float that it rounds to.
        if isinstance(given, int) and given not in (int(empty), 2**63 - 1):
            raise ValueError(reader.complaint("empty", self.empty, "a float64 must hold it exactly"))

    def _correction(self, reader: Reader, kind: type[Reduction]) -> float:
        correction = reader.real("correction", self.correction, self.correction)
        if not 0 <= correction < math.inf:
            raise ValueError(
                reader.complaint("correction", self.correction, "it must be finite and at least 0")
            )
        if correction and not issubclass(kind, Variance):
            raise ValueError(reader.complaint("correction", self.correction, "only var and std take one"))
        return correction


def lacks_empty(reduction: Reduction, dtype: DType) -> bool:
    """Whether the result is of an integer type that has no value for an empty group."""
    return reduction.selects and dtype in INTEGERS and not dtypes.holds(dtype, reduction.value_if_empty)


def empty_error(function: str, reduction: Reduction, dtype: DType, cause: str) -> ValueError:
    return ValueError(
        f"{function}: empty is {reduction.value_if_empty}, but {cause}, and the result is {dtype.name}. "
        f"Pass an integer from {dtype.min} to {dtype.max} as empty, or convert the input to floats"
    )
