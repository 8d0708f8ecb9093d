"""Rewrites Dynamo's graph around its poolings, by rules that each do one thing.

A rule may change a graph only if nothing can tell, beyond rounding: see `effects`. When in doubt it does not.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from torch.fx import GraphModule, Node

from flashpool._models.rewrites import regions, segments, windows
from flashpool._models.rewrites.effects import follow_writes, reshapes_in_place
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
    windows.convolution_as_product,
    windows.pool_on_kernel,
    regions.regions_on_kernel,
    segments.scatter_as_segments,
    segments.count_into_mean,
    segments.one_sort_for_a_graph,
)
"""In the order in which they go over a graph."""


class Rewrite(NamedTuple):
    """A rule that fired, and where."""

    rule: str
    # The shape of the pooling's first result, with None for a size that varies.
    result: tuple[int | None, ...]
    # The id and the class of the module that made the call, if Dynamo says.
    module: int | None
    kind: type | None


def _site(node: Node) -> tuple[tuple[int | None, ...], int | None, type | None]:
    result = next(filter(is_tensor, [node, *node.users]), None)
    shape = tuple(size if type(size) is int else None for size in example(result).shape) if result else ()
    # Dynamo keys this by a module's id, and marks a second call of the same module with a suffix.
    key, (_, kind) = next(reversed((node.meta.get("nn_module_stack") or {}).items()), ("", ("", None)))
    module = key.partition("@")[0]
    return shape, int(module) if module.isdigit() else None, kind


def rewrite(module: GraphModule, is_spared: Callable[[Node], bool] = lambda node: False) -> list[Rewrite]:
    """Changes a graph in place."""
    graph, done = module.graph, []
    if reshapes_in_place(graph):
        return []
    follow_writes(graph)
    for rule in RULES:
        for node in graph.nodes:
            if node.op in ("call_function", "call_method") and not is_spared(node):
                site = _site(node)
                if rule(node):
                    done.append(Rewrite(rule.__name__, *site))
    graph.lint()
    module.recompile()
    return done
