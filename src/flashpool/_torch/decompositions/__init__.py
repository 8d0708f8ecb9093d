"""Pooling composed of PyTorch's own operators: the last resort, and what saved graphs hold.

Each kind of problem has a module of its name, with a `plan`, an `index_error` and a `record`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashpool._core.call import Call
from flashpool._core.contract import AnyOperation, AnyProblem, Plan
from flashpool._core.regions import Regions
from flashpool._core.segments.problem import Segments
from flashpool._core.windows.groups import Windows
from flashpool._torch.decompositions import batch_norm_pool, messages, regions, segments, windows

_MODULES: dict[str, Any] = {
    "windows": windows,
    "segments": segments,
    "regions": regions,
    "batch_norm_pool": batch_norm_pool,
    "messages": messages,
}
_KINDS = {Windows: "windows", Segments: "segments", Regions: "regions"}


def describe() -> dict[str, str]:
    return {"status": "usable", "version": torch.__version__}


def plan(operation: AnyOperation, problem: AnyProblem) -> Plan:
    return _MODULES[problem.kind].plan(operation, problem)  # type: ignore[no-any-return]


def index_error(
    function: str, operation: AnyOperation, problem: AnyProblem, operands: Sequence[Tensor]
) -> Exception:
    """The error for operands in which a plan has found a wrong index. A kernel does not say which."""
    return _MODULES[problem.kind].index_error(function, operation, problem, operands)  # type: ignore[no-any-return]


def record(operation: AnyOperation, call: Call, operands: Sequence[Tensor | None]) -> Any:
    """The results of a forward operation, for a graph that is being saved."""
    return _MODULES[_KINDS[type(call.groups)]].record(operation, call, *operands)
