"""Pooling in graphs that are saved: TorchScript, traces, torch.fx, torch.export and ONNX.

Such a graph holds PyTorch's own operators, so that it loads where flashpool is not installed. `functions`,
and what it calls, is written in the part of Python that TorchScript compiles. It does not branch on a size,
so the graph also serves sizes other than those it was recorded at. For both reasons it works from a call's
arguments and not from a problem, and so repeats a little of the geometry.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import functional

from flashpool._core.windows.families import Function
from flashpool._torch import private
from flashpool._torch.decompositions import recorded_regions
from flashpool._torch.decompositions.functions import DECOMPOSITIONS

_SIZES = ("kernel_size", "stride", "output_size")


def record(function: Function, input: Tensor, arguments: Any, operand: Any, standard: bool) -> Any:
    """Runs a public function's call in PyTorch's operators. If `standard`, PyTorch has that very call."""
    if not torch.onnx.is_in_onnx_export():
        # PyTorch's unpooling fails under its own tracer.
        standard = standard and not (function.family.operand == "indices" and torch.jit.is_tracing())  # type: ignore[attr-defined]
        return (call_pytorch if standard else _call_decomposition)(function, input, arguments, operand)
    # The decompositions know where PyTorch's ONNX exporters go wrong. ONNX's pooling also needs a batch.
    if input.dim() != function.rank + 1:
        return _call_decomposition(function, input, arguments, operand)
    operand = operand.unsqueeze(0) if function.family.operand == "indices" else operand
    results = _call_decomposition(function, input.unsqueeze(0), arguments, operand)
    return (
        tuple(result.squeeze(0) for result in results) if isinstance(results, tuple) else results.squeeze(0)
    )


def call_pytorch(function: Function, input: Tensor, arguments: Any, operand: Any) -> Any:
    return bind_pytorch(function, arguments)(input, operand)


def bind_pytorch(function: Function, arguments: Any) -> Callable[[Tensor, Any], Any]:
    """The function of the same name in `torch.nn.functional`, called by position as its modules do."""
    pairs, pool = zip(arguments._fields, arguments, strict=True), getattr(functional, function.name)
    standard = [value for name, value in pairs if name not in function.added]
    if function.family.operand is None:
        return lambda input, _: pool(input, *standard)
    if function.family.operand == "indices":
        return lambda input, indices: pool(input, indices, *standard)
    return lambda input, samples: pool(input, *standard, samples)


def _call_decomposition(function: Function, input: Tensor, arguments: Any, operand: Any) -> Any:
    decompositions, keywords = DECOMPOSITIONS[function.name], _keywords(function, arguments, operand)
    for name in _SIZES:
        if isinstance(keywords.get(name), Proxy):
            keywords[name] = _for_each_axis(keywords[name], function.rank)
    return (decompositions.with_indices if keywords.get("return_indices") else decompositions.values)(
        input, **keywords
    )  # type: ignore[misc]


def _for_each_axis(sizes: Proxy, rank: int) -> list[Proxy]:
    """While torch.fx traces, nothing says whether a value such as `x.shape[2:]` is a number or several."""
    numbers: Any = sizes.tracer.create_proxy("call_function", torch.as_tensor, (sizes,), {})
    listed = numbers.reshape(-1)[-rank:].expand(rank).tolist()
    return [listed[axis] for axis in range(rank)]


def _keywords(function: Function, arguments: Any, operand: Any) -> dict[str, Any]:
    keywords = dict(zip(arguments._fields, arguments, strict=True))
    return keywords if function.family.operand is None else {**keywords, function.family.operand: operand}


def make_scriptable(functions: ModuleType) -> None:
    """Has TorchScript compile a public function's decomposition wherever it meets the function.

    The same hook would not do on a module, since `torch.jit.script` writes its result into the user's model.
    """
    functions.roi_align.__prepare_scriptable__ = lambda: recorded_regions.roi_align
    functions.roi_pool.__prepare_scriptable__ = lambda: recorded_regions.roi_pool
    for name, decompositions in DECOMPOSITIONS.items():
        function = getattr(functions, name)
        function.__prepare_scriptable__ = lambda decompositions=decompositions: decompositions.values
        if decompositions.with_indices is not None:
            private.script_by_flag(
                function,
                "return_indices",
                decompositions.flag,
                decompositions.with_indices,
                decompositions.values,
            )
