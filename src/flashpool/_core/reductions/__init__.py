"""The reductions, each with its meaning and its derivative. Defining one enters it in `BY_NAME`."""

from flashpool._core.reductions.base import BY_NAME, Reduction, Saves, Ties
from flashpool._core.reductions.logsumexp import LogSumExp
from flashpool._core.reductions.norms import Norm
from flashpool._core.reductions.product import Product
from flashpool._core.reductions.quantiles import Median, Quantile
from flashpool._core.reductions.selections import Extreme, Max, Min, Mode
from flashpool._core.reductions.sums import Mean, Sum
from flashpool._core.reductions.variances import Deviation, Variance

__all__ = [
    "BY_NAME",
    "Deviation",
    "Extreme",
    "LogSumExp",
    "Max",
    "Mean",
    "Median",
    "Min",
    "Mode",
    "Norm",
    "Product",
    "Quantile",
    "Reduction",
    "Saves",
    "Sum",
    "Ties",
    "Variance",
]
