"""Pooling in graphs that are saved: TorchScript, traces, torch.fx, torch.export and ONNX.

Such a graph holds PyTorch's own operators, so that it loads where flashpool is not installed. `twins`, and
what it calls, is written in the part of Python that TorchScript compiles. It does not branch on a size, so
the graph also serves sizes other than those it was recorded at.
"""

from types import ModuleType
from typing import Any

from torch import Tensor
from torch.nn import functional

from flashpool._backends.aten.twins import TWINS
from flashpool._core import private
from flashpool._core.families import Function


def record(function: Function, input: Tensor, arguments: Any, operand: Any) -> Any:
    """Runs a public function's call in PyTorch's operators."""
    twins, keywords = TWINS[function.name], _keywords(function, arguments, operand)
    return (twins.with_indices if keywords.get("return_indices") else twins.values)(input, **keywords)  # type: ignore[misc]


def call_pytorch(function: Function, input: Tensor, arguments: Any, operand: Any) -> Any:
    """Calls the function of the same name in `torch.nn.functional`."""
    keywords = _keywords(function, arguments, operand)
    standard = {name: value for name, value in keywords.items() if name not in function.added}
    return getattr(functional, function.name)(input, *standard.values())


def _keywords(function: Function, arguments: Any, operand: Any) -> dict[str, Any]:
    keywords = dict(zip(arguments._fields, arguments, strict=True))
    return keywords if function.family.operand is None else {**keywords, function.family.operand: operand}


def make_scriptable(functions: ModuleType) -> None:
    """Has TorchScript compile a public function's twin wherever it meets the function."""
    for name, twins in TWINS.items():
        function = getattr(functions, name)
        function.__prepare_scriptable__ = lambda twins=twins: twins.values
        if twins.with_indices is not None:
            private.script_by_flag(function, "return_indices", twins.flag, twins.with_indices, twins.values)
