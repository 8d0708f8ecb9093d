"""Rewrites Dynamo's graph around its poolings, by rules that each do one thing.

A rule may change a graph only if nothing can tell, beyond rounding: see `effects`. When in doubt it does not.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from torch.fx import GraphModule, Node

from flashpool._models.rewrites import windows
from flashpool._models.rewrites.effects import follow_writes
from flashpool._models.rewrites.nodes import example, is_tensor

Rule: TypeAlias = Callable[[Node], bool]

RULES: tuple[Rule, ...] = (
    windows.idle_dropout,
    windows.pad_into_pool,
    windows.negations_into_min,
    windows.norm_into_maximum,
    windows.activation_after_maximum,
    # Again, for a norm that another activation than a ReLU had parted from its maximum.
    windows.norm_into_maximum,
    windows.maximum_as_pool,
    windows.pool_on_kernel,
)
"""In the order in which they go over a graph."""


class Rewrite(NamedTuple):
    """A rule that fired, and where."""

    rule: str
    result: tuple[
        int | None, ...
    ]  # the shape of the pooling's first result, with None for a size that varies
    module: int | None  # the id of the module that made the call, if Dynamo says


def _site(node: Node) -> tuple[tuple[int | None, ...], int | None]:
    result = next(filter(is_tensor, [node, *node.users]), None)
    shape = () if result is None else example(result).shape
    # Dynamo keys this by a module's id, and marks a second call of the same module with a suffix.
    module = next(reversed(node.meta.get("nn_module_stack") or {}), "").partition("@")[0]
    return tuple(size if type(size) is int else None for size in shape), int(
        module
    ) if module.isdigit() else None


def rewrite(module: GraphModule, rules: Sequence[Rule]) -> list[Rewrite]:
    """Changes a graph in place."""
    graph, done = module.graph, []
    follow_writes(graph)
    for rule in rules:
        for node in graph.nodes:
            if node.op in ("call_function", "call_method"):
                site = _site(node)
                if rule(node):
                    done.append(Rewrite(rule.__name__, *site))
    graph.lint()
    module.recompile()
    return done
