"""Writes the last steps of a trace, which build the planner's result around the numbers that it worked out.

The result of the run on symbols is walked in step with that of a plain run on the same sizes. That checks the
recording, and it finds the parts that hold no size, which every replay then shares with the plain result.
"""

from collections.abc import Sequence
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from flashpool._core.replay.symbols import Recording, Symbol


class Diverged(Exception):
    """The two runs gave different results, or one that cannot be built again."""


def _instance(kind: type, attributes: dict[str, Any]) -> Any:
    instance: Any = object.__new__(kind)
    object.__setattr__(instance, "__dict__", attributes)
    return instance


class Rebuilder:
    def __init__(self, recording: Recording, arguments: dict[tuple[int, int], str]) -> None:
        """`arguments` names the tuples and lists that the runs were given, by the `id` that each run saw."""
        self._recording = recording
        self._names: dict[tuple[int, int], str | None] = {**arguments}

    def name(self, traced: Any, plain: Any) -> str:
        """What a trace calls the object. A constant's name does not start with "v", as a step's does."""
        if type(traced) is Symbol:
            if type(traced.value) is not type(plain) or traced.value != plain:
                raise Diverged(f"{traced.value!r} is not {plain!r}")
            return traced.name
        if traced is plain:
            return self._recording.text(plain)
        if (pair := (id(traced), id(plain))) not in self._names:
            self._names[pair] = None
            if expression := self._expression(traced, plain):
                # The comment keeps two objects with the same contents apart.
                self._names[pair] = self._recording.step(f"{expression}  # {id(traced)}")
            else:
                self._names[pair] = self._recording.text(plain)
        if (name := self._names[pair]) is None:
            raise Diverged(f"a {type(plain).__name__} holds itself")
        return name

    def _each(self, traced: Sequence[Any], plain: Sequence[Any]) -> list[str]:
        return [self.name(*pair) for pair in zip(traced, plain, strict=True)]

    def _entries(self, traced: dict[Any, Any], plain: dict[Any, Any]) -> list[str]:
        keys, values = self._each([*traced], [*plain]), self._each([*traced.values()], [*plain.values()])
        return [f"{key}: {value}" for key, value in zip(keys, values, strict=True)]

    def _expression(self, traced: Any, plain: Any) -> str | None:
        """None if the plain object serves every size. One that can be changed never does."""
        kind, text = type(traced), self._recording.text
        if kind is not type(plain) and not (kind is tuple and isinstance(plain, tuple)):
            raise Diverged(f"a {kind.__name__} is not a {type(plain).__name__}")
        if isinstance(traced, tuple):
            items = self._each(traced, plain)
            listed = _tuple(items)
            return _if_any(
                items, listed if kind is tuple else f"{text(tuple.__new__)}({text(kind)}, {listed})"
            )
        if kind is list:
            return f"[{', '.join(self._each(traced, plain))}]"
        if kind is dict:
            return f"{{{', '.join(self._entries(traced, plain))}}}"
        if kind is CellType:
            contents = self.name(traced.cell_contents, plain.cell_contents)
            return _if_any([contents], f"{text(CellType)}({contents})")
        if kind is MethodType:
            items = self._each((traced.__func__, traced.__self__), (plain.__func__, plain.__self__))
            return _if_any(items, f"{text(MethodType)}{_tuple(items)}")
        if kind is partial:
            items = self._each((traced.func, *traced.args), (plain.func, *plain.args))
            keywords = self._each([*traced.keywords.values()], [*plain.keywords.values()])
            named = [f"{key}={value}" for key, value in zip(plain.keywords, keywords, strict=True)]
            return _if_any(items + keywords, f"{text(partial)}({', '.join(items + named)})")
        if kind is FunctionType:
            has_more = plain.__defaults__ or plain.__kwdefaults__ or vars(plain)
            if has_more or traced.__code__ is not plain.__code__:
                raise Diverged(f"{plain.__qualname__} is more than a closure")
            cells = self._each(traced.__closure__ or (), plain.__closure__ or ())
            parts = text(plain.__code__), text(plain.__globals__), "None", "None", _tuple(cells)
            return _if_any(cells, f"{text(FunctionType)}({', '.join(parts)})")
        if kind.__new__ is object.__new__ and hasattr(plain, "__dict__"):  # type: ignore[comparison-overlap]
            entries = self._entries(vars(traced), vars(plain))
            expression = f"{text(_instance)}({text(kind)}, {{{', '.join(entries)}}})"
            is_frozen = hasattr(kind, "__dataclass_params__") and kind.__dataclass_params__.frozen
            return _if_any([each.split(": ")[1] for each in entries], expression) if is_frozen else expression
        if traced != plain and not (traced != traced and plain != plain):
            raise Diverged(f"a {kind.__name__} differs between the runs")
        return None


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(item + ', ' for item in items)})"


def _if_any(names: Sequence[str], expression: str) -> str | None:
    return expression if any(name.startswith("v") for name in names) else None
