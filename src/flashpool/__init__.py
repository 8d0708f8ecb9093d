"""Exact pooling for PyTorch and NumPy, at the speed of memory."""

import importlib as _importlib
import typing as _typing

from flashpool import _names
from flashpool._arrays.threads import get_num_threads, set_num_threads
from flashpool._engine.dispatch import FallbackWarning
from flashpool._engine.importing import when_imported as _when_imported
from flashpool._functions.segments import segment_pool, segment_softmax
from flashpool._functions.windows import pool

if _typing.TYPE_CHECKING:
    from flashpool import ascend, moving, ndimage, nn, ops, scatter
    from flashpool._torch.explain import explain
    from flashpool._torch.functional import (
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
        roi_align,
        roi_pool,
    )
    from flashpool._torch.models.convert import convert, revert
    from flashpool._torch.models.enable import disable, enable, enabled
    from flashpool._torch.models.report import report
else:

    def __getattr__(name):
        """The names that need PyTorch load when they are first used."""
        if name not in __all__:
            raise AttributeError(f"module 'flashpool' has no attribute {name!r}")
        globals()[name] = found = getattr(_names, name)
        return found

    def __dir__():
        return sorted({*globals(), *(__all__ if _names.has_torch() else ())})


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
    "get_num_threads",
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
    "moving",
    "ndimage",
    "nn",
    "ops",
    "pool",
    "report",
    "revert",
    "roi_align",
    "roi_pool",
    "scatter",
    "segment_pool",
    "segment_softmax",
    "set_num_threads",
]

_when_imported("torch", lambda: _importlib.import_module("flashpool._torch"))
