"""An operator's arguments, worked out from its operation's operands and the fields of its settings."""

from collections.abc import Sequence
from enum import Enum, EnumType
from typing import Any

import torch

from flashpool._core.contract import AnyOperation

_TYPE_NAMES: dict[Any, str] = {
    str: "str",
    bool: "bool",
    int: "SymInt",
    float: "float",
    torch.dtype: "ScalarType",
    Sequence[int]: "SymInt[]",
    int | None: "SymInt?",
    float | None: "float?",
    torch.dtype | None: "ScalarType?",
}


class Schema:
    """The operands come first, and then the fields. A member of an enumeration is passed as its value.

    Saved graphs hold an operator's arguments by position. So whatever was `added` since its release comes
    last, and has a default.
    """

    def __init__(self, operation: AnyOperation, settings: Any, added: Sequence[str]) -> None:
        self._settings, self._operands = settings, len(operation.operands)
        types = {operand.name: "Tensor?" if operand.optional else "Tensor" for operand in operation.operands}
        self._enumerations = [kind if isinstance(kind, EnumType) else None for kind in _annotations(settings)]
        for name, kind in zip(settings._fields, _annotations(settings), strict=True):
            types[name] = "str" if isinstance(kind, EnumType) else _TYPE_NAMES[kind]
        names = [name for name in types if name not in added] + [name for name in added if name in types]
        self._to_schema = tuple(list(types).index(name) for name in names)
        self._from_schema = tuple(names.index(name) for name in types)
        self._defaults = tuple(settings._field_defaults.get(name) for name in names)
        parameters = [
            f"{types[name]} {name}" + (f"={default}" if name in added else "")
            for name, default in zip(names, self._defaults, strict=True)
        ]
        results = ", ".join(["Tensor"] * max(len(operation.results), 1))
        self.text = f"{operation.value}({', '.join(parameters)}) -> ({results})"

    def join(self, settings: Any, operands: Sequence[Any]) -> list[Any]:
        fields = [field.value if isinstance(field, Enum) else field for field in settings]
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            # A trace's sizes are tensors, which it can record in the lists of ATen's operators alone.
            fields = [[*map(int, field)] if isinstance(field, tuple) else field for field in fields]
        values = [*operands, *fields]
        return [values[place] for place in self._to_schema]

    def split(self, arguments: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Undoes `join`. The dispatcher leaves out trailing arguments that have their default."""
        arguments = (*arguments, *self._defaults[len(arguments) :])
        values = [arguments[place] for place in self._from_schema]
        fields = (
            enumeration(value) if enumeration else tuple(value) if isinstance(value, list) else value
            for enumeration, value in zip(self._enumerations, values[self._operands :], strict=True)
        )
        return self._settings(*fields), values[: self._operands]

    def of_operands(self, entries: Sequence[Any]) -> list[Any]:
        """Of an entry for each argument that was given, those that belong to the operands."""
        return [entries[at] if at < len(entries) else None for at in self._from_schema[: self._operands]]


def _annotations(settings: Any) -> list[Any]:
    return [settings.__annotations__[name] for name in settings._fields]
