"""Numbers that write down what is done with them."""

import functools
import hashlib
import math
import operator
from collections.abc import Callable, Hashable
from contextvars import ContextVar, copy_context
from dataclasses import is_dataclass
from enum import Enum
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
Tree = TypeVar("Tree")

REMEMBERED_RESULTS = 256
"""Of an `opaque` function, at one place in a trace."""


class Guard(NamedTuple):
    """Both are Python expressions."""

    fails: str
    found: str = "None"  # tells the ways of failing apart


class Recording:
    """The steps of one run, as expressions in the names of earlier steps and of constants."""

    def __init__(self) -> None:
        self.steps: dict[str, str] = {}
        self.constants: dict[str, Any] = {}
        self.guards: dict[Hashable, Guard] = {}  # by the fact that each establishes, in order

    def step(self, expression: str) -> str:
        """The name follows from the expression, so a step has the same one in every recording."""
        name = "v" + hashlib.blake2b(expression.encode(), digest_size=8).hexdigest()
        self.steps[name] = expression
        return name

    def text(self, value: object) -> str:
        if type(value) is Symbol:
            return value.name
        if value is None or type(value) in (int, bool) or (type(value) is float and math.isfinite(value)):
            return f"({value!r})"
        return self.constant(value)

    def constant(self, value: object) -> str:
        self.constants[name := f"c{id(value)}"] = value
        return name

    def call(self, function: object, *arguments: object) -> str:
        return f"{self.text(function)}({', '.join(map(self.text, arguments))})"

    def require(self, condition: str, outcome: bool) -> bool:
        self.guards.setdefault((condition, outcome), Guard(f"not {condition}" if outcome else condition))
        return outcome


current: ContextVar[Recording | None] = ContextVar("recording", default=None)


def _is_symbol(number: Any) -> bool:
    """A symbol tells `isinstance` that it is a number."""
    return type(number) is Symbol


def _least_of_product(left: float, right: float) -> float:
    return left * right if min(left, right) >= 0 else -math.inf


def _arithmetic(
    sign: str,
    function: Callable[[Any, Any], Any],
    neutral: int | None = None,
    least: Callable[[float, float], float] = lambda *_: -math.inf,
) -> tuple[Any, Any]:
    """An operator and its reflection. `least` bounds the result, given a lower bound of each operand."""

    def apply(symbol: "Symbol", left: Any, right: Any) -> Any:
        if not (isinstance(left, (int, float)) and isinstance(right, (int, float))):
            return NotImplemented
        if function in (operator.add, operator.mul) and not _is_symbol(left):
            left, right = right, left
        if type(right) is int and right == neutral and type(left.value) is int:
            return left
        if function in (operator.floordiv, operator.truediv, operator.mod) and right == 0:
            raise ZeroDivisionError  # The guard keeps this error in a trace that has no use for the quotient.
        texts = (symbol.recording.text(each if type(each) is Symbol else +each) for each in (left, right))
        value = function(_value(left), _value(right))
        return symbol.derived(value, f" {sign} ".join(texts), least(_least(left), _least(right)))

    return (lambda self, other: apply(self, self, other)), (lambda self, other: apply(self, other, self))


def _comparison(sign: str, function: Callable[[Any, Any], bool]) -> Any:
    def compare(self: "Symbol", other: Any) -> Any:
        if not isinstance(self.value, (int, float)):
            return function(self.pin(), pinned(other))
        if not isinstance(other, (int, float)):
            return NotImplemented
        outcome = function(self.value, _value(other))
        if not _is_symbol(other) and (other := +other) < self.least:
            return outcome
        return self.recording.require(f"{self.name} {sign} {self.recording.text(other)}", outcome)

    return compare


def _unary(function: Callable[..., Any]) -> Any:
    def apply(self: "Symbol", *others: Any) -> "Symbol":
        others = pinned(others)
        return self.derived(function(self.value, *others), self.recording.call(function, self, *others))

    return apply


class Symbol:
    """A size, or something worked out from sizes. It has the value that it takes in the recorded run."""

    __slots__ = ("least", "name", "recording", "value")

    def __init__(self, recording: Recording, name: str, value: Any, least: float = -math.inf) -> None:
        self.recording, self.name, self.value = recording, name, value
        self.least = least  # in any run. It spares most guards against 0 and 1

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` goes by."""
        return type(self.value)

    def derived(self, value: Any, expression: str, least: float = -math.inf) -> "Symbol":
        return Symbol(self.recording, self.recording.step(expression), value, least)

    def pin(self) -> Any:
        """The value, to which the trace is then tied."""
        guard = Guard(f"{self.name} != {self.recording.text(self.value)}", self.name)
        self.recording.guards.setdefault((self.name, "is", self.value), guard)
        return self.value

    __add__, __radd__ = _arithmetic("+", operator.add, 0, operator.add)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, 1, _least_of_product)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv, 1)
    _minus, __rsub__ = _arithmetic("-", operator.sub)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(">>", operator.rshift)
    __and__, __rand__ = _arithmetic("&", operator.and_)
    __or__, __ror__ = _arithmetic("|", operator.or_)

    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __hash__ = None  # type: ignore[assignment]

    __neg__, __abs__, bit_length = _unary(operator.neg), _unary(abs), _unary(int.bit_length)
    __floor__, __ceil__, __trunc__ = _unary(math.floor), _unary(math.ceil), _unary(math.trunc)
    __round__ = _unary(round)

    def __sub__(self, other: Any) -> Any:
        return self + -other if type(other) is int else self._minus(other)

    def __pos__(self) -> "Symbol":
        return self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __pow__(self, *others: Any) -> Any:
        return pow(self.pin(), *pinned(others))

    def __rpow__(self, base: Any) -> Any:
        return base ** self.pin()

    def __bool__(self) -> bool:
        return self.least > 0 or self.recording.require(self.name, bool(self.value))

    def __index__(self) -> int:
        return operator.index(self.pin())

    def __int__(self) -> int:
        return int(self.pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __repr__(self) -> str:
        return repr(self.pin())

    def __format__(self, specification: str) -> str:
        return format(self.pin(), specification)


def _value(number: Any) -> Any:
    return number.value if type(number) is Symbol else number


def _least(number: Any) -> Any:
    return number.least if type(number) is Symbol else number


def extreme(pick: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """`max` or `min` of a symbol and a number. It needs no guard, so one trace serves both outcomes."""
    if not type(_value(left)) is type(_value(right)) is int:
        return pick(left, right)
    symbol, other = (left, right) if type(left) is Symbol else (right, left)
    if type(other) is int and other <= symbol.least:
        return symbol if pick is max else other
    one, two = symbol.name, symbol.recording.text(other)
    expression = f"{one} if {one} {'>' if pick is max else '<'} {two} else {two}"
    return symbol.derived(pick(symbol.value, _value(other)), expression, pick(symbol.least, _least(other)))


def _map_symbols(function: Callable[[Symbol], Any], tree: Any) -> Any:
    if type(tree) is Symbol:
        return function(tree)
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), [_map_symbols(function, each) for each in tree])
    if is_dataclass(type(tree)):
        copy = object.__new__(type(tree))
        vars(copy).update({name: _map_symbols(function, each) for name, each in vars(tree).items()})
        return copy
    return tree


def pinned(tree: Tree) -> Tree:
    """Nested tuples and dataclasses without symbols. The trace is tied to their values."""
    return tree if current.get() is None else cast(Tree, _map_symbols(Symbol.pin, tree))


def example(tree: Tree) -> Tree:
    """As `pinned`, but the trace is not tied. So the values must make no difference to what is planned."""
    return tree if current.get() is None else cast(Tree, _map_symbols(_value, tree))


def opaque(function: Function) -> Function:
    """Has a trace call a pure function, in place of repeating its steps. It may then be a cache.

    The trace is tied to the types in the result, and to its flags, names and choices, but not to its numbers.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if (recording := current.get()) is None:
            return function(*arguments)
        sizes: list[Symbol] = []
        _map_symbols(sizes.append, arguments)
        value = _without_recording(function, *example(arguments))
        if not sizes:
            return value
        if not any(isinstance(each, tuple) or is_dataclass(each) for each in arguments):
            return _traced(recording, recording.call(function, *arguments), value)

        # To build and hash nested arguments would take longer than all the rest of a trace.
        @functools.lru_cache(REMEMBERED_RESULTS)
        def by_sizes(*numbers: Any) -> Any:
            remaining = iter(numbers)
            return function(*_map_symbols(lambda _: next(remaining), arguments))

        return _traced(recording, recording.call(by_sizes, *sizes), value)

    return cast(Function, call)


def _without_recording(function: Callable[..., Any], *arguments: Any) -> Any:
    context = copy_context()
    context.run(current.set, None)
    return context.run(function, *arguments)


def _traced(recording: Recording, expression: str, value: Any) -> Any:
    symbol = Symbol(recording, recording.step(expression), value)
    symbol.derived(type(value), f"type({symbol.name})").pin()
    if value is None or isinstance(value, (bool, str, Enum, ModuleType)):
        return symbol.pin()
    if not isinstance(value, tuple):
        return symbol
    symbol.derived(len(value), f"len({symbol.name})").pin()
    items = [_traced(recording, f"{symbol.name}[{place}]", item) for place, item in enumerate(value)]
    return tuple.__new__(type(value), items)


def observed(read: Callable[[], Tree]) -> Tree:
    """The value of a setting. A trace reads it again, and holds only while it is the same."""
    value = read()
    if (recording := current.get()) is not None:
        Symbol(recording, recording.step(recording.call(read)), value).pin()
    return value
