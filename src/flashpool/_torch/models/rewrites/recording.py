"""Runs a function, and notes the operators that it comes down to. That is how every spelling is read."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from flashpool._torch.models.rewrites import private
from flashpool._torch.private import DispatchMode, tensors_in


@dataclass(frozen=True)
class OperatorCall:
    """A call of an operator, with every argument under the name that its schema gives it."""

    overload: Any
    arguments: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def operator(self) -> Any:
        """The same for all overloads, and for the form that works in place: `aten.relu` for `relu_`."""
        return _out_of_place(self.overload)

    @property
    def out_of_place(self) -> Any:
        return getattr(self.operator, private.overload_of(self.overload))

    def mapped(self, function: Callable[[Any], Any]) -> "OperatorCall":
        return OperatorCall(self.overload, dict(map_aggregate(self.arguments, function)))


@functools.cache
def _out_of_place(overload: Any) -> Any:
    packet = overload.overloadpacket
    if "self" not in private.written_arguments(overload, {}):
        return packet
    return getattr(getattr(torch.ops, overload.namespace), packet.__name__.removesuffix("_"), packet)


class Event(NamedTuple):
    """A call that has returned. `within` holds the calls that autograd's layer made of it."""

    call: OperatorCall
    result: Any
    within: Sequence["Event"] = ()


def _bind(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OperatorCall:
    defaults = {each.name: each.default_value for each in private.schema_of(operator).arguments}
    return OperatorCall(operator, defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs))


def _is_listed(operator: Any) -> bool:
    """Fake tensors answer questions about their form through operators of their own."""
    return private.schema_of(operator) is not None and operator.namespace != "prim"


class _Inner(DispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if any(map(private.is_wrapper, types)):
            return (
                NotImplemented  # The subclass takes over, and what it does with its tensors comes back here.
            )
        result = func(*args, **(kwargs or {}))
        if _is_listed(func):
            self.events.append(Event(_bind(func, args, kwargs or {}), result))
        return result


class _Outer(DispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, with_autograd: Callable[[], Any]) -> None:
        super().__init__()
        self.with_autograd, self.gradients = with_autograd, torch.is_grad_enabled()
        self.switches_gradients = False
        self.events: list[Event] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not _is_listed(func):
            with self.with_autograd():
                return func(*args, **(kwargs or {}))
        self.switches_gradients |= torch.is_grad_enabled() != self.gradients
        with self.with_autograd(), _Inner() as inner:
            result = func(*args, **(kwargs or {}))
        self.events.append(Event(_bind(func, args, kwargs or {}), result, inner.events))
        return result


class Recording(NamedTuple):
    result: Any
    events: Sequence[Event]
    # An autograd function does so. Its gradient need not be that of the operators that it calls.
    switches_gradients: bool

    @property
    def primitives(self) -> list[Event]:
        return [inner for event in self.events for inner in event.within]

    def calls(self) -> list[OperatorCall]:
        """The function as one operator, if it is one: as it was called, and as what that stands for.

        So `relu6` gives both `aten.relu6` and `aten.hardtanh`, and a rule need know only the second.
        """
        found = None if self.switches_gradients else _only_call(self.events, self.result)
        calls = [found, _only_call(self.primitives, self.result)] if found else []
        return [call for call in calls if call is not None]


def record(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Recording:
    """Not within a transform of torch.func's, whose layers of the dispatcher would be entered twice."""
    with private.below_autograd() as with_autograd, _Outer(with_autograd) as outer:
        result = function(*args, **kwargs)
    return Recording(result, outer.events, outer.switches_gradients)


def _only_call(events: Sequence[Event], result: Any) -> OperatorCall | None:
    sources: dict[int, Any] = {}  # for the result of each event that changes nothing, what it stands for

    def source_of(each: Any) -> Any:
        return sources.get(id(each), each)

    real: list[Event] = []
    for event in events:
        if _changes_nothing(event, is_first=not real):
            sources[id(event.result)] = source_of(event.call["self"])
        else:
            real.append(event)
    if len(real) != 1:
        return None
    returned, made = list(map(source_of, tensors_in(result))), tensors_in(real[0].result)
    is_returned = returned and list(map(id, returned)) == list(map(id, made[: len(returned)]))
    return real[0].call.mapped(source_of) if is_returned else None


def _changes_nothing(event: Event, is_first: bool) -> bool:
    """As the `:` of `x[index, :]`, or the `detach` with which `torch.zeros_like` ends."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    aten, operator = torch.ops.aten, event.call.operator
    if operator is aten.detach:
        return not is_first and not event.call["self"].requires_grad
    is_view = operator in (aten.alias, aten.slice)
    return is_view and statically_known_true(
        sym_eq(tuple(event.call["self"].shape), tuple(event.result.shape))
    )
