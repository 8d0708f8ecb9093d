"""Pooling in graphs that are saved: TorchScript, traces, torch.fx, torch.export and ONNX.

Such a graph holds PyTorch's own operators, so that it loads where flashpool is not installed. This package
is written in the part of Python that TorchScript compiles, and does not branch on a size, so the graph also
serves sizes other than those it was recorded at.
"""

from types import ModuleType
from typing import Any

from torch import Tensor

from flashpool import _private
from flashpool._export.calls import TWINS


def record(name: str, input: Tensor, arguments: tuple[Any, ...]) -> Any:
    """Runs a public function's call in PyTorch's operators."""
    twins = TWINS[name]
    if twins.with_indices is not None and arguments[twins.flag - 1]:
        return twins.with_indices(input, *arguments)
    return twins.values(input, *arguments)


def make_scriptable(functions: ModuleType) -> None:
    """Has TorchScript compile a public function's twin wherever it meets the function."""
    for name, twins in TWINS.items():
        function = getattr(functions, name)
        function.__prepare_scriptable__ = lambda twins=twins: twins.values
        if twins.with_indices is not None:
            _private.script_by_flag(function, "return_indices", twins.flag, twins.with_indices, twins.values)
