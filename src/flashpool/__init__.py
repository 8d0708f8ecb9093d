"""Exact pooling operators for PyTorch, at the speed of memory."""

import sys as _sys

from flashpool import _functional, ascend, nn, ops
from flashpool._backends.aten import recording as _recording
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
    pool,
    roi_align,
    roi_pool,
    segment_pool,
)
from flashpool._models import compiling as _compiling
from flashpool._models.convert import convert, revert
from flashpool._models.enable import disable, enable, enabled
from flashpool._models.report import report
from flashpool._runtime.dispatch import FallbackWarning
from flashpool._runtime.explain import explain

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
    "pool",
    "report",
    "revert",
    "roi_align",
    "roi_pool",
    "segment_pool",
]

_recording.make_scriptable(_functional)
_compiling.register()

# A pickle names a function by its module, and those of release 0.1.0 name these.
_sys.modules["flashpool._convert"] = _sys.modules[convert.__module__]
_sys.modules["flashpool._enable"] = _sys.modules[enable.__module__]
_sys.modules["flashpool._explain"] = _sys.modules[explain.__module__]
