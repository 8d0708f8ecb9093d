"""Where the names that users hold are defined today.

A pickle names a function or a class by its module. Public names give `flashpool` as theirs, and the few
others that a pickle can hold give this one. So a definition can move, and only the table here changes.
"""

import importlib
import importlib.util
import sys
from typing import Any

from flashpool._core.windows.families import FUNCTIONS

_PLACES = {
    **dict.fromkeys([*FUNCTIONS, "roi_align", "roi_pool"], "_torch.functional"),
    "pool": "_functions.windows",
    **dict.fromkeys(["segment_pool", "segment_softmax"], "_functions.segments"),
    **dict.fromkeys(["get_num_threads", "set_num_threads"], "_arrays.threads"),
    **dict.fromkeys(["convert", "revert"], "_torch.models.convert"),
    **dict.fromkeys(["enable", "enabled", "disable"], "_torch.models.enable"),
    **dict.fromkeys(["explain", "Explanation"], "_torch.explain"),
    "report": "_torch.models.report",
    **dict.fromkeys(["Report", "PoolingRow", "WayRow"], "_torch.models.reporting.record"),
    **dict.fromkeys(["flashpool", "flashpool_inductor"], "_torch.models.compiling"),
}

# The modules that pickles of format versions 1 and 2 name, with their packages.
_STORED_MODULES = (
    *("_functional", "_convert", "_enable", "_explain", "_runtime", "_runtime.explain"),
    *("_models", "_models.convert", "_models.enable", "_models.report", "_models.compiling"),
    *("_models.reporting", "_models.reporting.record"),
)
sys.modules.update({f"flashpool.{name}": sys.modules[__name__] for name in _STORED_MODULES})


def __getattr__(name: str) -> Any:
    if name in ("ascend", "moving", "ndimage", "nn", "ops", "scatter"):
        return importlib.import_module(f"flashpool.{name}")
    if name not in _PLACES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"flashpool.{_PLACES[name]}"), name)


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None
