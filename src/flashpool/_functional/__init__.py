"""The public functions: their signatures and their help. Each hands its arguments to the runtime."""

from flashpool._functional.adaptive import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
)
from flashpool._functional.averages import avg_pool1d, avg_pool2d, avg_pool3d, lp_pool1d, lp_pool2d, lp_pool3d
from flashpool._functional.fractional import fractional_max_pool2d, fractional_max_pool3d
from flashpool._functional.maxima import max_pool1d, max_pool2d, max_pool3d
from flashpool._functional.minima import min_pool1d, min_pool2d, min_pool3d
from flashpool._functional.regions import roi_align, roi_pool
from flashpool._functional.segments import segment_pool
from flashpool._functional.statistics import pool
from flashpool._functional.unpooling import max_unpool1d, max_unpool2d, max_unpool3d

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "fractional_max_pool2d",
    "fractional_max_pool3d",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "min_pool1d",
    "min_pool2d",
    "min_pool3d",
    "pool",
    "roi_align",
    "roi_pool",
    "segment_pool",
]

# A pickle names a function by its module. This one stays, whichever file holds the function.
for _name in __all__:
    globals()[_name].__module__ = __name__
