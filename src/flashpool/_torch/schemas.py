"""The arguments of `torch.ops.flashpool`, and how a `Call` is laid out in them.

Saved graphs hold these by position, so none may change. A new one goes last, and has a default.
"""

import ast
import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import torch

from flashpool._core import reductions
from flashpool._core.batch_norm_pool import BatchNormMax, BatchNormPoolOperation
from flashpool._core.call import Call
from flashpool._core.contract import AnyOperation
from flashpool._core.dtypes import DType
from flashpool._core.geometry import Kind
from flashpool._core.regions import RegionOperation, Regions
from flashpool._core.segments.operations import SegmentOperation
from flashpool._core.segments.problem import Segments
from flashpool._core.windows.groups import Windows
from flashpool._core.windows.operations import Operation
from flashpool._torch.tensors import TORCH_DTYPES, dtype_of

_GEOMETRY = (
    "str kind, SymInt[] kernel, SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt[] outputs, "
    "bool ceil_mode"
)
_OPTIONS = "int min_count=0, float q=0.5, str interpolation='lower'"

# What follows an operation's operands. Each name is a field of the groups or of the reduction, or an operand.
_FIELDS: dict[type[AnyOperation], tuple[Any, str]] = {
    Operation: (
        Windows,
        f"str function, str reduction, {_GEOMETRY}, bool count_padding, SymInt? divisor, float power, "
        "SymInt[] sizes, bool channels_last, ScalarType index_dtype, ScalarType? result_dtype=None, "
        "float correction=0.0, float? empty=None, bool masked=False, bool skip_nan=False, "
        f"bool as_pytorch=True, Tensor? valid=None, {_OPTIONS}, Tensor? footprint=None, "
        "Tensor? weights=None, str padding_modes='', Scalar fill=0",
    ),
    SegmentOperation: (
        Segments,
        "str function, str reduction, SymInt segments, SymInt rows, float correction, str ties, "
        "ScalarType winner_dtype, ScalarType? result_dtype=None, float? empty=0.0, bool skip_nan=False, "
        f"{_OPTIONS}, Tensor? mask=None, int dim=0, int weighted_axes=0",
    ),
    RegionOperation: (
        Regions,
        "str function, str reduction, SymInt[] bins, float scale, SymInt samples, bool aligned, "
        "SymInt[] shape, bool channels_last",
    ),
    BatchNormPoolOperation: (
        Windows,
        f"str function, {_GEOMETRY}, SymInt[] sizes, bool channels_last, float epsilon, bool of_batch, "
        "bool rectified, bool shares_ties",
    ),
}

# What stands for a parameter that a reduction does not have.
_UNUSED = {
    **{"count_padding": True, "divisor": None, "power": 2.0, "correction": 0.0, "ties": "first"},
    **{"q": 0.5, "interpolation": "lower"},
}
_CONSTANTS = "footprint", "weights"
_ENUMERATIONS: dict[str, Any] = {"kind": Kind, "ties": reductions.Ties}


class Schema:
    def __init__(self, operation: AnyOperation) -> None:
        self._groups, text = _FIELDS[type(operation)]
        self._operands = [operand.name for operand in operation.operands]
        fields = {_name(each): each for each in text.split(", ")}
        parameters = [
            f"Tensor{'?' * operand.optional} {operand.name}"
            for operand in operation.operands
            if operand.name not in (*fields, "valid")  # Over segments, only NumPy has a mask of elements.
        ]
        parameters += [
            each
            for name, each in fields.items()
            if "Tensor" not in each or name in self._operands or name in self._groups._fields
        ]
        self._names = [_name(each) for each in parameters]
        self._defaults = [ast.literal_eval(each.partition("=")[2] or "None") for each in parameters]
        results = ", ".join(["Tensor"] * max(len(operation.results), 1))
        self.text = f"{operation.value}({', '.join(parameters)}) -> ({results})"

    def join(self, call: Call, operands: Sequence[Any]) -> list[Any]:
        call = map_constants(call, as_tensor)
        return [
            operands[self._operands.index(name)]
            if name in self._operands
            else _stored(name, self._field(call, name))
            for name in self._names
        ]

    def _field(self, call: Call, name: str) -> Any:
        if name in ("function", "reduction"):
            return call.function if name == "function" else call.reduction.name
        if name in self._groups._fields:
            return getattr(call.groups, name)
        return getattr(call.reduction, name, _UNUSED.get(name))

    def split(self, arguments: Sequence[Any]) -> tuple[Call, list[Any]]:
        """Undoes `join`. The dispatcher leaves out trailing arguments that have their default."""
        values = dict(zip(self._names, (*arguments, *self._defaults[len(arguments) :]), strict=True))
        function, name = values["function"], values.get("reduction")
        if name is not None and name not in reductions.BY_NAME:
            raise ValueError(f"{function}: there is no reduction named {name!r}")
        kind = BatchNormMax if name is None else reductions.BY_NAME[name]

        def restored(fields: Any) -> dict[str, Any]:
            return {name: _restored(function, name, values[name]) for name in fields if name in values}

        groups, reduction = (
            self._groups(**restored(self._groups._fields)),
            kind(**restored(kind.__dataclass_fields__)),
        )
        return Call(function, groups, reduction), [values.get(name) for name in self._operands]

    def of_operands(self, entries: Sequence[Any]) -> list[Any]:
        """Of an entry for each argument that was given, those that belong to the operands."""
        named = dict(zip(self._names, entries, strict=False))
        return [named.get(name) for name in self._operands]

    def of_constants(self, entries: Sequence[Any]) -> list[Any]:
        """Likewise those of a footprint and of weights, unless they are None."""
        pairs = zip(self._names, entries, strict=False)
        return [
            entry
            for name, entry in pairs
            if name in _CONSTANTS and name in self._groups._fields and entry is not None
        ]


def map_constants(call: Call, function: Callable[[Any], Any]) -> Call:
    """With a function applied to a footprint and to weights: tuples to kernels, and tensors to operators."""
    windows = call.groups
    if not isinstance(windows, Windows) or (windows.footprint is None and windows.weights is None):
        return call
    footprint, weights = [
        None if each is None else function(each) for each in (windows.footprint, windows.weights)
    ]
    return call.over(footprint=footprint, weights=weights)


def as_tensor(constant: Any) -> torch.Tensor:
    return torch.tensor(constant, dtype=torch.float64) if isinstance(constant, tuple) else constant


def as_tuple(constant: Any) -> tuple[float, ...]:
    return constant if isinstance(constant, tuple) else tuple(constant.reshape(-1).tolist())


def _name(parameter: str) -> str:
    return parameter.split()[1].partition("=")[0]


def _stored(name: str, value: Any) -> Any:
    if name == "padding_modes":
        return ",".join([mode or "none" for mode in value])
    if name == "fill":  # A Scalar has 64 bits and a sign.
        return value - 2**64 if isinstance(value, int) and value >= 2**63 else value
    if isinstance(value, DType):
        return TORCH_DTYPES[value]
    if isinstance(value, tuple) and torch.jit.is_tracing():  # type: ignore[attr-defined]
        # A trace's sizes are tensors, which it can record in the lists of ATen's operators alone.
        return [*map(int, value)]
    return value.value if isinstance(value, Enum) else value


def _restored(function: str, name: str, value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return dtype_of(function, value)
    if name == "padding_modes":
        return tuple([None if mode == "none" else mode for mode in value.split(",") if mode])
    if name == "fill" and value != value:
        return math.nan  # As part of a key, a NaN equals only its own self.
    if name in _ENUMERATIONS:
        return _ENUMERATIONS[name](value)
    return tuple(value) if isinstance(value, list) else value
