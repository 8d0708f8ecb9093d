"""The fast path: a call is read and planned once, and found again by one look-up."""

import marshal
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from flashpool._core.call import Call, Reading
from flashpool._core.contract import AnyOperation
from flashpool._core.forms import Array, Form
from flashpool._core.replay import replayed
from flashpool._engine import dispatch
from flashpool._engine.launcher import Launcher

Found = TypeVar("Found")


def key_of(arguments: tuple[Any, ...]) -> bytes | None:
    """Arguments as a cache's key, or None if one is not of a built-in type.

    They are marshalled because, as keys, True equals 1 and a list has no hash.
    """
    try:
        return marshal.dumps(arguments, 2)
    except ValueError:
        # A shape of PyTorch's is a tuple of another type.
        plain = tuple([tuple(each) if isinstance(each, tuple) else each for each in arguments])
    return key_of(plain) if list(map(type, plain)) != list(map(type, arguments)) else None


@dispatch.cached
def look_up(prepare: Callable[..., Found], subject: object, key: bytes, *signature: object) -> Found | None:
    """The one cache of calls. `signature` is a library's own description of the arrays and the settings."""
    return _prepared(prepare, subject, marshal.loads(key), signature)


@replayed
def _prepared(prepare: Callable[..., Found], subject: object, arguments: Any, signature: Any) -> Found | None:
    return None if _holds_bytes(arguments) else prepare(subject, arguments, *signature)


def _holds_bytes(value: Any) -> bool:
    """Marshalling turns a NumPy value into its bytes, so such a key cannot be read back."""
    return any(map(_holds_bytes, value)) if isinstance(value, (tuple, list)) else isinstance(value, bytes)


class planned(Generic[Found]):
    """An attribute that is worked out on first use. `cached_property` would compile under a lock."""

    def __init__(self, method: Callable[[Any], Found]) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type) -> Found:
        vars(instance)[self._method.__name__] = found = self._method(instance)
        return found


@replayed
def plan_part(
    kind: type[Launcher], operation: AnyOperation, asked: AnyOperation, call: Call, in_place: bool
) -> Launcher:
    """The launcher of one of the operations that a call of the `asked` one needs.

    `in_place`, and if the input is its only operand, its shortcuts take that as it lies.
    """
    problem, input = asked.resolve(call), call.forms[0]
    slots = map(problem.slot, operation.operands)
    forms = [slot and Form(slot.shape, slot.dtype, problem.device) for slot in slots]
    launcher = kind(operation, call.on(*forms))
    if in_place and input is not None and len(launcher.operand_slots) == 1:
        return launcher.reading(tuple(input.strides))
    return launcher


class Prepared:
    """A validated call on arrays of one form. Each of its operations is planned when it is first needed."""

    def __init__(self, reading: Reading, launcher_type: type[Launcher]) -> None:
        self.reading, self.call, self._launcher_type = reading, reading.call, launcher_type
        self.problem = reading.operation.resolve(reading.call)
        self.input: Form = reading.call.forms[0]  # type: ignore[assignment]

    @planned
    def forward(self) -> Launcher:
        return plan_part(self._launcher_type, self.reading.operation, self.reading.operation, self.call, True)

    def run(self, input: Array, others: tuple[Array, ...] = ()) -> Any:
        """`others` are the further operands that the call has, in order."""
        if not others:
            return self.forward.one(input)
        results = self.forward(input, *others)
        return results[0] if len(results) == 1 else tuple(results)
