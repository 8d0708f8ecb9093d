"""Dynamo's graph, with what each node was seen to do and which results may share memory."""

import logging
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from flashpool._torch.models.rewrites import forms, private
from flashpool._torch.models.rewrites.steps import Mode, Step, Unanalysable, observe, run, set_result
from flashpool._torch.private import is_plain_fake, map_tensors, tensors_in

log = logging.getLogger("flashpool")

_TRUSTED_PACKAGES = "torch", "_operator", "builtins", "math"
"""Their functions do nothing to a tensor but through operators. A user's own may keep it, or add a hook."""


class Memories:
    """Joins storages into sets, within each of which any two may be the same on real tensors."""

    def __init__(self) -> None:
        self._leaders: dict[Hashable, Hashable] = {}

    def of(self, storages: Iterable[Hashable]) -> set[Hashable]:
        """The sets that hold these storages, each by one of its members."""
        return set(map(self._leader, storages))

    def join(self, storages: Iterable[Hashable]) -> None:
        leaders = list(self.of(storages))
        self._leaders.update(dict.fromkeys(leaders[1:], *leaders[:1]))

    def _leader(self, storage: Hashable) -> Hashable:
        while storage in self._leaders:
            storage = self._leaders[storage]
        return storage


class Program:
    """It must be made and used under `private.faking`. All edits of the graph go through it.

    Each input is taken to have memory of its own. Dynamo does not guard that, so `safety` says where
    it matters.
    """

    def __init__(self, graph: Graph, inputs: Sequence[Any] | None, mode: Mode | None) -> None:
        """A subgraph has no real `inputs`, and starts in the `mode` of the node that calls it."""
        self.graph, self.memories = graph, Memories()
        self._steps: dict[Node, Step] = {}
        devices = {each.device.type for node in graph.nodes for each in tensors_in(private.example_of(node))}
        self._devices = sorted(filter(torch.amp.is_autocast_available, devices))
        self._real = dict(zip(graph.find_nodes(op="placeholder"), inputs or (), strict=False))
        with (mode or Mode.current(self._devices)).applied():
            self._observe_all()
        self._follow_writes()
        self._unwrap_indices()
        for step in reversed(list(self)):
            if any(isinstance(each.value, (tuple, list)) for each in step.reads) and not step.calls:
                self.erase_unused([step], spread=False)  # Dynamo takes a tuple apart, needed or not.

    def __iter__(self) -> Iterator[Step]:
        return (self._steps[node] for node in self.graph.nodes)

    def __contains__(self, step: Step) -> bool:
        return self._steps.get(step.node) is step

    def is_real_input(self, step: Step) -> bool:
        """Whether it is a tensor that the compiled function is handed, and so can look at."""
        return isinstance(self._real.get(step.node), Tensor)

    def must_vary(self, size: Any) -> bool:
        """Whether the caller has forbidden a guard that fixes this size."""
        if not isinstance(size, torch.SymInt):
            return False
        marked = [
            self._steps[node].shape[axis]
            for node, real in self._real.items()
            for axis in private.dynamic_axes(real)
        ]
        symbols = private.expression_of(size).free_symbols
        return any(
            isinstance(each, torch.SymInt) and private.expression_of(each) in symbols for each in marked
        )

    def inputs_of(self, step: Step) -> list[Step]:
        return [self._steps[node] for node in step.node.all_input_nodes]

    def users_of(self, step: Step) -> list[Step]:
        return [self._steps[node] for node in step.node.users]

    def readers_of(self, step: Step) -> list[Step]:
        return [user for user in self.users_of(step) if step in user.reads]

    def after(self, first: Step, last: Step | None = None) -> Iterator[Step]:
        """The steps between two, or to the end."""
        node = first.node.next
        while node in self._steps and (last is None or node < last.node):
            yield self._steps[node]
            node = node.next

    def arguments_of(self, step: Step) -> Any:
        """A node's `args` and `kwargs` as they were written, of steps and numbers."""

        def resolve(node: Node) -> Any:
            return self._steps[node] if self._steps[node].memory else self._steps[node].value

        return map_arg((step.node.args, step.node.kwargs), resolve)

    def memory_of(self, steps: Iterable[Step]) -> set[Hashable]:
        return self.memories.of(storage for step in steps for storage in step.memory)

    def outside_memory(self) -> dict[Hashable, list[Step]]:
        """What code outside the graph may hold from the start, with the steps through which it does."""
        found: dict[Hashable, list[Step]] = {}
        for step in self:
            if step.node.op in ("placeholder", "get_attr") or step.is_opaque:
                for memory in self.memory_of([step, *step.reads]):
                    found.setdefault(memory, []).append(step)
        return found

    # Edits

    def add(self, before: Step, mode: Mode, target: Any, args: Any, kwargs: Any, tracked: Set[Step]) -> Step:
        """Adds a call of a function, or of a method by its name. Its `tracked` inputs require grad there."""
        with self.graph.inserting_before(before.node):
            op = "call_method" if isinstance(target, str) else "call_function"
            node = self.graph.create_node(op, target, tuple(args), dict(kwargs))
        try:
            step = self.rerun(Step(node, mode, tracked=set(tracked)))
        except BaseException:
            self.graph.erase_node(node)
            raise
        private.annotate(node, before.node, step.value)
        step.inherited_saves = []
        return self._keep(step)

    def rerun(self, step: Step, given: Mapping[Step, Any] | None = None) -> Step:
        """Observes a step again, on the `given` values for some of its inputs."""
        inputs = {each.node: each for each in self.inputs_of(step)}
        values = {
            node: given[each] if given and each in given else self._renew(each.value, each in step.tracked)
            for node, each in inputs.items()
        }
        return observe(step.node, step.mode, inputs, values)

    def _renew(self, value: Any, requires_grad: bool) -> Any:
        """New tensors in the place of old ones, since later writes may have given those a gradient."""

        def renew(old: Tensor) -> Tensor:
            new = forms.blank(old, requires_grad and old.is_floating_point())
            for pair in zip(forms.storages(old), forms.storages(new), strict=True):
                self.memories.join(pair)
            return new

        return map_tensors(renew, value)

    def redirect(self, users: Iterable[Step], old: Step, new: Step) -> None:
        """Has some of a step's users take another's result."""
        for user in users:
            user.node.replace_input_with(old.node, new.node)
            user.reads = {new if each is old else each for each in user.reads}
            user.tracked = {new if each is old else each for each in user.tracked}
            user.calls = [call.mapped(lambda each: new if each is old else each) for call in user.calls]
            user.unwrapped = {new if each is old else each: name for each, name in user.unwrapped.items()}
            for relation in "overwritten", "viewed", "first_of":
                if getattr(user, relation) is old:
                    setattr(user, relation, new)

    def erase(self, step: Step) -> None:
        self.graph.erase_node(step.node)
        del self._steps[step.node]

    def erase_unused(self, steps: Iterable[Step], spread: bool = True) -> None:
        """Removes those that do nothing that is needed. With `spread`, then the inputs that they leave so."""
        pending = list(steps)
        while pending:
            step = pending.pop()
            if step in self and not step.node.users and not step.has_effects:
                pending += self.inputs_of(step) if spread else []
                self.erase(step)

    # The first run

    def _keep(self, step: Step) -> Step:
        self._steps[step.node] = step
        for pair in step.may_share:
            self.memories.join(pair)
        return step

    def _observe_all(self) -> None:
        """It goes on past an error, so that every context that the graph enters is left again."""
        errors = []
        for node in self.graph.nodes:
            try:
                self._keep(self._observe(node, self._real.get(node)))
            except Exception as error:
                errors.append(error)
                self._steps[node] = Step(node, Mode.current(self._devices), private.example_of(node))
        if errors:
            raise errors[0]

    def _observe(self, node: Node, real: Any) -> Step:
        mode, example = Mode.current(self._devices), private.example_of(node)
        inputs = {each: self._steps[each] for each in node.all_input_nodes}
        values = {each: source.value for each, source in inputs.items()}
        step, tensors = Step(node, mode), tensors_in([example, *values.values()])
        if node.op in ("placeholder", "get_attr"):
            # A write may since have given Dynamo's example a gradient.
            is_real = isinstance(real, Tensor)
            set_result(step, forms.blank(example, real.requires_grad) if is_real else _blanks(example))
        elif node.op == "output":
            step.reads = set(inputs.values())
        elif node.target == "item" and isinstance(example, torch.SymFloat):
            # So Dynamo reads a float that may vary. A fake tensor has no number to give.
            step.value, step.reads = example, set(inputs.values())
        elif not tensors and (example is not None or not _is_trusted(node)):
            step.value, step.is_opaque = example, not _is_trusted(node)
        elif not tensors:
            step.value = run(node, values)  # It may enter or leave a context, such as `no_grad`.
        else:
            return self._try_observing(node, mode, inputs, values) or self._opaque(step, inputs.values())
        return step

    def _try_observing(self, node: Node, mode: Mode, inputs: Any, values: Any) -> Step | None:
        example = private.example_of(node)
        is_dense = all(map(forms.is_dense, tensors_in([example, *values.values()])))
        if not (is_dense and _is_trusted(node)) or private.is_transforming():
            return None
        try:
            step = observe(node, mode, inputs, values)
        except (Unanalysable, AttributeError, ImportError):  # The last two are for private names.
            raise
        except Exception:
            log.debug("%s could not be run on fake tensors", node.name, exc_info=True)
            return None
        if not step.memory and example is not None:
            step.value = example  # A number that depends on data must keep the symbol that Dynamo gave it.
        elif private.has_data_dependent_sizes(node):
            made, step.calls = step.memory, []
            set_result(step, _blanks(example))
            self.memories.join([*made, *step.memory])
        # What neither returns nor writes anything is there for an effect that no operator shows.
        return step if step.value is not None or step.writes else None

    def _opaque(self, step: Step, inputs: Iterable[Step]) -> Step:
        set_result(step, _blanks(private.example_of(step.node)))
        step.is_opaque, step.reads = True, {each for each in inputs if each.memory}
        step.writes = [storage for each in step.reads for storage in each.memory]
        step.memory.append(step)  # Its result may hold tensors that Dynamo's example does not show.
        self.memories.join([*step.memory, *step.writes])
        return step

    def _follow_writes(self) -> None:
        """After `x.relu_()` Dynamo goes on naming `x`, which hides that the ReLU comes between."""
        latest: dict[Step, Step] = {}
        names: dict[Step, list[Step]] = {}  # the earlier steps whose result is the same tensor
        for step in self:
            for source in self.inputs_of(step):
                if source in latest:
                    self.redirect([step], source, latest[source])
            if (target := step.overwritten) is not None and is_plain_fake(private.example_of(target.node)):
                names[step] = [*names.pop(target, []), target]
                latest.update(dict.fromkeys(names[step], step))

    def _unwrap_indices(self) -> None:
        """Lets the rules see through a subclass that holds integers, wherever it only hands a call on."""
        for step in list(self):
            if step.unwrapped and step.memory and all(map(is_plain_fake, tensors_in(step.value))):
                for wrapper, name in step.unwrapped.items():
                    if not (wrapper.dtype.is_floating_point or wrapper.dtype.is_complex):
                        inner = self.add(step, step.mode, getattr, (wrapper.node, name), {}, set())
                        set_result(inner, getattr(wrapper.value, name))
                        self.redirect([step], wrapper, inner)
                        step.viewed = inner if inner.memory == step.memory else step.viewed


def _blanks(example: Any) -> Any:
    return map_tensors(lambda tensor: forms.blank(tensor, tensor.requires_grad), example)


def _is_trusted(node: Node) -> bool:
    if node.op == "call_method":
        return True
    package = str(getattr(node.target, "__module__", "")).partition(".")[0]
    takes_code = any(
        private.example_of(each) is None and each.op == "get_attr" for each in node.all_input_nodes
    )
    return node.op == "call_function" and package in _TRUSTED_PACKAGES and not takes_code
