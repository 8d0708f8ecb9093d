"""Turns graphs into the functions that `torch.compile` calls."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph, GraphModule

from flashpool._torch.models.rewrites import private


def eagerly(module: GraphModule) -> Callable[..., Any]:
    for part in module.modules():
        if isinstance(part, GraphModule):
            _keep_names_bound(part)
    # Dynamo's module writes its code when asked. Until then `forward` is a stub, which is slow at every call.
    _ = module.code
    return module.forward


def _call_operator(name: str, left: Any, right: Any) -> Any:
    return getattr(operator, name)(left, right)


def _keep_names_bound(module: GraphModule) -> None:
    """torch.fx writes `operator.imatmul(a, b)` as `a @= b`, so that later nodes read the result for `a`.

    That is wrong whenever the result is a new object, as it is for `@=` and for numbers.
    """
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", "")
        is_augmented = name.startswith("i") and hasattr(operator, f"__{name[1:]}__")
        if is_augmented and node.target is getattr(operator, name, None):
            node.target, node.args = _call_operator, (name, *node.args)
    module.recompile()


def unless_overlapping(
    pairs: Sequence[tuple[int, int]], rewritten: Callable[..., Any], module: GraphModule, original: Graph
) -> Callable[..., Any]:
    """Runs the original graph for a call in which the inputs at one of these pairs of places share memory."""
    places = sorted({place for pair in pairs for place in pair})
    as_it_was = functools.cache(lambda: eagerly(GraphModule(module, original)))

    def run(*inputs: Any) -> Any:
        spans = {place: _spans(inputs[place]) for place in places}
        for left, right in pairs:
            for start, end in spans[left]:
                for other_start, other_end in spans[right]:
                    if start < other_end and other_start < end:
                        return as_it_was()(*inputs)
        return rewritten(*inputs)

    return run


def _spans(tensor: Any) -> list[tuple[int, int]]:
    """The addresses at which a tensor's storages start and end."""
    if private.is_wrapper(type(tensor)):
        return [span for inner in private.inner_tensors(tensor).values() for span in _spans(inner)]
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    return [(start, start + storage.nbytes())]
