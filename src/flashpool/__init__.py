"""Exact pooling operators for PyTorch, at the speed of memory."""

from flashpool import _export, _functional, ascend, nn, ops
from flashpool._convert import convert, revert
from flashpool._dispatch import FallbackWarning
from flashpool._enable import disable, enable, enabled
from flashpool._explain import explain
from flashpool._functional import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    fractional_max_pool2d,
    fractional_max_pool3d,
    lp_pool1d,
    lp_pool2d,
    lp_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    max_unpool1d,
    max_unpool2d,
    max_unpool3d,
    min_pool1d,
    min_pool2d,
    min_pool3d,
)

__all__ = [
    "FallbackWarning",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "ascend",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "convert",
    "disable",
    "enable",
    "enabled",
    "explain",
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
    "nn",
    "ops",
    "revert",
]

_export.make_scriptable(_functional)
