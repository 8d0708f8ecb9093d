"""Records a planner's traces, and keeps them as a tree: each hangs on an exit of its parent."""

import functools
import logging
import operator
import re
from collections import Counter
from collections.abc import Callable, Hashable
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple, cast

from flashpool._core.replay import symbols
from flashpool._core.replay.rebuilding import Rebuilder
from flashpool._core.replay.symbols import Function, Guard, Recording, Symbol

SMALLEST_SIZE = 8
"""Smaller integers are constants of a trace. They are mostly windows and strides, which seldom change."""
LONGEST_SEQUENCE = 32
"""A longer tuple holds no sizes, and is compared whole."""
MISSES_BEFORE_RECORDING = 4
"""A recording costs as much as about ten plain runs, which a program with few sizes should not pay."""
MOST_TRACES = 384
"""Of one planner, at about 75 KB each. The commonest plans come first, so a full tree stays useful."""
MOST_MISSES_COUNTED = 4096
MISSES_OF_A_FULL_TREE = 20_000
"""Then it starts afresh, since the program may have moved on to other calls."""

_STEP = re.compile(r"\bv[0-9a-f]{16}\b")
_is_planning = ContextVar("is_planning", default=False)


class Trace(NamedTuple):
    run: Callable[[tuple[Any, ...]], tuple[Any, Any]]  # returns a result and None, or None and an exit
    facts: tuple[Hashable, ...]  # that its guards establish, in order. An exit starts with a guard's number
    exits: dict[Hashable, "Trace"]


def _is_size(value: Any) -> bool:
    return type(value) is int and value >= SMALLEST_SIZE


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) <= LONGEST_SEQUENCE


def _kind(value: Any) -> Any:
    """What one trace is tied to in an argument. It tells 1 from True, and 0.0 from -0.0."""
    if _is_size(value):
        return int
    if _is_sequence(value):
        return type(value), len(value)
    try:
        hash(value)
    except TypeError:
        return object()  # It equals nothing, so no trace is recorded for it.
    return type(value), value.hex() if type(value) is float else value


def _kinds(value: Any) -> Hashable:
    return tuple(map(_kinds, value)) if _is_sequence(value) else _kind(value)


def _with_symbols(recording: Recording, name: str, value: Any, sequences: dict[tuple[int, int], str]) -> Any:
    """An argument as the recorded run gets it. Notes the names of the copies of its tuples and lists."""
    text, kind = recording.text, _kind(value)
    found = f"{text(_kind)}({name})"
    if _is_size(value):
        recording.guards[name, kind] = Guard(f"type({name}) is not int or {name} < {SMALLEST_SIZE}", found)
        return Symbol(recording, name, value, SMALLEST_SIZE)
    if not _is_sequence(value):
        recording.guards[name, kind] = Guard(
            f"{name} is not {recording.constant(value)} and {found} != {text(kind)}", found
        )
        return value
    differs = f"type({name}) is not {text(type(value))} or len({name}) != {len(value)}"
    recording.guards[name, kind] = Guard(differs, found)
    items = [
        _with_symbols(recording, recording.step(f"{name}[{place}]"), item, sequences)
        for place, item in enumerate(value)
    ]
    if isinstance(value, tuple) and all(map(operator.is_, items, value)):
        return value
    # A tensor's shape is a tuple that would turn its entries into integers.
    copy = items if type(value) is list else value._make(items) if hasattr(value, "_make") else tuple(items)
    sequences[id(copy), id(value)] = name
    return copy


def _record(
    planner: Callable[..., Any], arguments: tuple[Any, ...], plain: Any, known: set[Hashable]
) -> Trace:
    """`plain` is the planner's result. The trace has no guard for the `known` facts."""
    recording, sequences = Recording(), dict[tuple[int, int], str]()
    symbols.current.set(recording)
    given = _with_symbols(recording, "arguments", arguments, sequences)
    result = Rebuilder(recording, sequences).name(planner(*given), plain)
    guards = {fact: guard for fact, guard in recording.guards.items() if fact not in known}
    lines = ["def trace(arguments):"]

    def write(line: str) -> None:
        """A step is written where it is first needed, so a run that fails a guard has wasted little."""
        for name in _STEP.findall(line):
            if expression := recording.steps.pop(name, None):
                write(f"{name} = {expression}")
        lines.append(line)

    for number, guard in enumerate(guards.values()):
        write(f"if {guard.fails}: return None, ({number}, {guard.found})")
    write(f"return {result}, None")
    exec(
        compile("\n    ".join(lines), f"<trace of {planner.__qualname__}>", "exec", dont_inherit=True),
        recording.constants,
    )
    return Trace(recording.constants["trace"], tuple(guards), {})


class _Tree:
    def __init__(self, planner: Callable[..., Any]) -> None:
        self._planner = planner
        self.clear()

    def clear(self) -> None:
        self.roots: dict[Hashable, Trace] = {}
        self._misses, self._traces, self._misses_when_full = Counter[Hashable](), 0, 0

    def plan(self, arguments: tuple[Any, ...], path: list[tuple[Trace, Any]]) -> Any:
        """Runs the planner itself, after the traces of `path` have each given up at an exit."""
        _is_planning.set(True)
        result = self._planner(*arguments)
        if self._traces >= MOST_TRACES:
            self._misses_when_full += 1
            if self._misses_when_full > MISSES_OF_A_FULL_TREE:
                self.clear()
            return result
        exits, last = (path[-1][0].exits, path[-1][1]) if path else (self.roots, None)
        self._misses[miss := (id(exits), last, _kinds(arguments))] += 1
        if self._misses[miss] == MISSES_BEFORE_RECORDING:
            known = {fact for trace, (number, _) in path for fact in trace.facts[:number]}
            try:
                exits[last] = _record(self._planner, arguments, result, known)
            except Exception:
                logging.getLogger("flashpool").debug("a plan could not be recorded", exc_info=True)
            self._traces += 1
        if len(self._misses) > MOST_MISSES_COUNTED:
            self._misses = Counter()
        return result


_trees: list[_Tree] = []


def replayed(planner: Function) -> Function:
    """Speeds up a pure function of nested tuples and hashable leaves, for calls that differ in sizes alone.

    Its result may be made of tuples, lists, dicts, partials, closures and plain instances, without cycles.
    Closures must not rebind their variables. If it is anything else, or raises, the function just runs.
    """
    _trees.append(tree := _Tree(planner))

    @functools.wraps(planner)
    def replay(*arguments: Any) -> Any:
        if _is_planning.get():  # An outer planner's trace takes in this one's steps.
            return planner(*arguments)
        trace, path = tree.roots.get(None), []
        while trace is not None:
            result, exit = trace.run(arguments)
            if exit is None:
                return result
            path.append((trace, exit))
            trace = trace.exits.get(exit)
        # In a copy of the context, no interrupt can leave a variable set.
        return copy_context().run(tree.plan, arguments, path)

    return cast(Function, replay)


def forget_traces() -> None:
    for tree in _trees:
        tree.clear()
