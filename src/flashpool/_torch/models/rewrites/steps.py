"""What one node of a graph does. It is observed on fake tensors, and never looked up by the node's name."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from flashpool._torch.models.rewrites import forms, private
from flashpool._torch.models.rewrites.recording import Event, OperatorCall, Recording, record
from flashpool._torch.private import tensors_in

aten = torch.ops.aten


class Unanalysable(Exception):
    """The graph does something after which the observations would mislead."""


class Mode(NamedTuple):
    """The switches of PyTorch's that decide what an operator returns and saves."""

    gradients: bool
    inference: bool
    autocast: tuple[tuple[str, bool, torch.dtype], ...]  # for each type of device

    @classmethod
    def current(cls, devices: Sequence[str]) -> Self:
        autocast = [
            (each, torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in devices
        ]
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), tuple(autocast))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """With `no_grad` for inference mode, under which operators would not show what they are made of."""
        before = self.current([device for device, *_ in self.autocast])
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(self.gradients and not self.inference):
                self._set_autocast()
                yield
        finally:
            before._set_autocast()

    def _set_autocast(self) -> None:
        for device, is_enabled, dtype in self.autocast:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)


@dataclass(eq=False)
class Step:
    """A node and what it does. In the arguments of a call it stands for its result."""

    node: Node
    mode: Mode
    value: Any = None
    requires_grad: bool = False  # right after the step. A later write may change that of `value`
    calls: list[OperatorCall] = field(
        default_factory=list
    )  # as `Recording.calls` gives them, of steps and numbers
    reads: set["Step"] = field(default_factory=set)  # the inputs of which it needs more than the form
    tracked: set["Step"] = field(default_factory=set)  # the inputs that required grad when it ran
    is_random: bool = False
    is_opaque: bool = False  # it may do anything with its inputs
    # These hold storages, or a step for a result that has none.
    memory: list[Hashable] = field(default_factory=list)
    writes: list[Hashable] = field(default_factory=list)
    saves: list[Hashable] = field(default_factory=list)  # for backward
    may_share: list[tuple[Hashable, Hashable]] = field(default_factory=list)
    # For a step that a rewrite made: what the steps that it stands for saved.
    inherited_saves: list[Hashable] | None = None
    # Each of these is an input, if the result is:
    overwritten: "Step | None" = None  # that very tensor, with new elements
    viewed: "Step | None" = None  # that tensor or a view of it, through which gradients flow
    first_of: "Step | None" = None  # the first of its results
    # The inputs of a subclass that only handed the call on to one of its tensors, with that tensor's name.
    unwrapped: dict["Step", str] = field(default_factory=dict)

    @property
    def shape(self) -> Sequence[Any]:
        return self.value.shape  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype  # type: ignore[no-any-return]

    @property
    def has_effects(self) -> bool:
        """Whether it must run even if nothing reads its result."""
        if self.node.op == "get_attr" or self.node.is_impure():
            return True
        return self.is_opaque or self.is_random or bool(self.writes) or self.value is None

    def __lt__(self, other: "Step") -> bool:
        return self.node < other.node


def runs(step: Step, operators: tuple[Any, ...]) -> bool:
    """Unlike `Match.call`, it leaves the step out of any match."""
    return any(call.operator in operators for call in step.calls)


def observe(node: Node, mode: Mode, inputs: Mapping[Node, Step], values: Mapping[Node, Any]) -> Step:
    """Runs a node on `values`, which stand for the results of its `inputs`."""
    given = [tensor for each in values.values() for tensor in tensors_in(each)]
    before = [_layout(tensor) for tensor in given], [tensor.requires_grad for tensor in given]
    step = Step(node, mode)
    step.tracked = {inputs[each] for each, value in values.items() if requires_grad(value)}

    def note_saved(tensor: Tensor) -> None:
        step.saves += forms.storages(tensor)

    with mode.applied(), torch.autograd.graph.saved_tensors_hooks(note_saved, lambda _: torch.empty(0)):
        recording = record(run, (node, values), {})
    if [_layout(tensor) for tensor in given] != before[0]:
        raise Unanalysable(f"{node.name} changes the shape or the memory of a tensor in place")
    set_result(step, recording.result)
    _note_effects(step, recording, {inputs[each]: value for each, value in values.items()})
    for tensor, required in zip(given, before[1], strict=True):
        step.writes += forms.storages(tensor) if tensor.requires_grad != required else []
    return step


def run(node: Node, values: Mapping[Node, Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def requires_grad(value: Any) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(value))


def set_result(step: Step, value: Any) -> None:
    tensors = tensors_in(value)
    step.value, step.requires_grad = value, requires_grad(value)
    step.memory = [*forms.storages(value), *([] if all(map(forms.is_dense, tensors)) else [step])]


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    numbers = *tensor.shape, *tensor.stride(), tensor.storage_offset()
    plain = [private.expression_of(each) if isinstance(each, forms.SYMBOLS) else each for each in numbers]
    return *plain, *map(id, forms.storages(tensor))


def _asks_only_form(call: OperatorCall) -> bool:
    """ATen names its factories so."""
    name: str = call.overload.overloadpacket.__name__
    return bool(call.overload.namespace == "aten") and (name.startswith("new_") or name.endswith("_like"))


def _may_be_skipped(copy: Event, within: Event) -> bool:
    """Whether a copy depends on strides, as that of `reshape` does. Real ones may differ from fake ones."""
    is_copy = copy.call.operator in (aten.clone, aten._to_copy) and within.call.operator is not aten.clone
    return is_copy and copy.result.dtype is copy.call["self"].dtype


def _note_effects(step: Step, recording: Recording, inputs: Mapping[Step, Any]) -> None:
    read: list[Hashable] = [*step.memory]
    for event in recording.events:
        for primitive in event.within:
            call = primitive.call
            read += [] if _asks_only_form(call) else forms.storages(call.arguments)
            step.is_random |= torch.Tag.nondeterministic_seeded in call.overload.tags
            for name in private.written_arguments(call.overload, call.arguments):
                step.writes += forms.storages(call[name])
            if _may_be_skipped(primitive, event):
                step.may_share += zip(
                    forms.storages(call["self"]), forms.storages(primitive.result), strict=True
                )
    step.reads = {source for source, value in inputs.items() if set(forms.storages(value)) & set(read)}
    for source in step.reads:
        _note_relation(step, source, inputs[source])
    steps = {id(value): source for source, value in inputs.items() if isinstance(value, Tensor)}
    calls = recording.calls()
    has_wrapper = any(private.is_wrapper(type(value)) for value in inputs.values())
    if has_wrapper and len(calls) == 2 and calls[0].overload is calls[1].overload:
        step.unwrapped = _unwrapped(calls[0], calls[1], steps)
    for call in calls:
        if all(id(tensor) in steps for tensor in tensors_in(call.arguments)):
            step.calls.append(call.mapped(lambda each: steps[id(each)] if isinstance(each, Tensor) else each))


def _note_relation(step: Step, source: Step, given: Any) -> None:
    result = step.value
    if not isinstance(result, Tensor):
        return
    if isinstance(given, (tuple, list)):
        step.first_of = source if given and result is given[0] else None
    elif step.writes:
        step.overwritten = source if result is given else step.overwritten
    elif len(step.reads) == 1 and step.memory == forms.storages(given):
        step.viewed = source if result is given or private.is_view(result) else None


def _unwrapped(outer: OperatorCall, inner: OperatorCall, steps: Mapping[int, Step]) -> dict[Step, str]:
    """Empty unless the inner call is the outer one, with one of its own tensors for each subclass."""
    names = {}
    for ours, theirs in zip(outer.arguments.values(), inner.arguments.values(), strict=True):
        for given, passed in zip(_listed(ours), _listed(theirs), strict=False):
            if private.is_wrapper(type(given)) and id(given) in steps:
                own = [name for name, each in private.inner_tensors(given).items() if each is passed]
                if not own:
                    return {}
                names[steps[id(given)]] = own[0]
            elif given is not passed and (isinstance(given, Tensor) or repr(given) != repr(passed)):
                return {}
    return names


def _listed(argument: Any) -> Sequence[Any]:
    return argument if isinstance(argument, (tuple, list)) else [argument]
