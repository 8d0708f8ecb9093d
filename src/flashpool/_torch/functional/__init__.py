"""The public functions that take only tensors: their signatures and their help."""

from flashpool._core.pickling import public
from flashpool._torch.functional.adaptive import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
)
from flashpool._torch.functional.averages import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    lp_pool1d,
    lp_pool2d,
    lp_pool3d,
)
from flashpool._torch.functional.fractional import fractional_max_pool2d, fractional_max_pool3d
from flashpool._torch.functional.maxima import max_pool1d, max_pool2d, max_pool3d
from flashpool._torch.functional.minima import min_pool1d, min_pool2d, min_pool3d
from flashpool._torch.functional.regions import roi_align, roi_pool
from flashpool._torch.functional.unpooling import max_unpool1d, max_unpool2d, max_unpool3d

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
    "roi_align",
    "roi_pool",
]

for _name in __all__:
    public(globals()[_name])
