"""Takes the rules over a graph. A graph that cannot be analysed is left as it was."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node

from flashpool._torch.models.rewrites import Rewrite, messages, private, regions, segments, windows
from flashpool._torch.models.rewrites.matching import Match, Replacement, Rule, rule
from flashpool._torch.models.rewrites.program import Program, log
from flashpool._torch.models.rewrites.replacing import copy_exposed_saves, replace
from flashpool._torch.models.rewrites.safety import Pairs, Unsafe
from flashpool._torch.models.rewrites.steps import Mode, Step, Unanalysable
from flashpool._torch.private import MISSING, tensors_in

RULES = (
    rule(windows.idle_dropout, needs_kernel=False),
    rule(windows.pad_into_pool),
    rule(windows.negations_into_min),
    rule(windows.norm_into_maximum),
    rule(windows.activation_after_maximum, needs_kernel=False),
    # Again, for a norm that another activation than a ReLU had parted from its maximum.
    rule(windows.norm_into_maximum),
    rule(windows.maximum_as_pool),
    rule(windows.convolution_as_product),
    # First the calls whose indices nothing reads, and then those that return both.
    Rule("pool_on_kernel", [windows.values_on_kernel]),
    rule(windows.pool_on_kernel),
    rule(regions.regions_on_kernel),
    rule(messages.dropout_as_product),
    Rule("fuse_message", messages.PATTERNS, from_the_end=True),
    Rule("scatter_as_segments", segments.SCATTER_PATTERNS),
    rule(segments.count_into_mean),
    rule(messages.segments_without_sort),
    Rule("one_sort_for_a_graph", [segments.earlier_sort, segments.first_sort]),
)
"""In the order in which they go over a graph."""

Skips = Callable[[Program], Callable[[Match, Replacement], bool]]
"""For a program, tells of each match whether it is to stay as it is."""


class Outcome(NamedTuple):
    original: Graph
    rewrites: Sequence[Rewrite] = ()
    # The new graph is right only if the inputs at these pairs of places do not overlap in memory.
    apart: Sequence[tuple[int, int]] = ()


def rewrite(module: GraphModule, inputs: Sequence[Any], skips: Skips | None = None) -> Outcome:
    """Changes a graph in place. Without `skips`, those of its checkpoints and branches too."""
    return Outcome(module.graph) if MISSING else _rewrite(module, inputs, None, skips)


def _rewrite(module: GraphModule, inputs: Any, mode: Mode | None, skips: Skips | None) -> Outcome:
    original = _copy(module.graph)
    try:
        with private.faking(module.graph):
            program = Program(module.graph, inputs, mode)
            done, pairs = _apply_rules(program, skips)
            copy_exposed_saves(program)
        module.graph.lint()
    except Exception as error:
        level = log.debug if isinstance(error, Unanalysable) else log.warning
        level("flashpool leaves a graph as it is, since it could not rewrite it", exc_info=True)
        module.graph = original
        return Outcome(original)
    module.recompile()
    for step in program if skips is None else ():
        part = module.get_submodule(step.node.target) if _is_subgraph(module, step.node) else None  # type: ignore[arg-type]
        if isinstance(part, GraphModule) and len(callers := program.users_of(step)) == 1:
            done += _rewrite(part, None, callers[0].mode, None).rewrites
    places = {node: place for place, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    return Outcome(original, done, sorted((places[a.node], places[b.node]) for a, b in pairs))


def _is_subgraph(module: GraphModule, node: Node) -> bool:
    return node.op == "get_attr" and isinstance(getattr(module, str(node.target), None), GraphModule)


def _copy(graph: Graph) -> Graph:
    copy, nodes = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        nodes[node] = copy.node_copy(node, nodes.__getitem__)
        # Dynamo leaves attributes on the inputs, which Inductor reads.
        vars(nodes[node]).update(
            {key: each for key, each in vars(node).items() if key not in vars(nodes[node])}
        )
    return copy


def _apply_rules(program: Program, skips: Skips | None) -> tuple[list[Rewrite], Pairs]:
    done, pairs, is_skipped = [], Pairs(), skips and skips(program)
    for name, patterns, needs_kernel, from_the_end in RULES:
        steps = [step for step in program if step.memory and not step.is_opaque]
        for step in reversed(steps) if from_the_end else steps:
            for pattern in patterns:
                match = Match(program, step)
                if step not in program or (replacement := pattern(match)) is None:
                    continue
                if is_skipped and is_skipped(match, replacement):
                    continue
                try:
                    pairs |= replace(match, replacement, needs_kernel)
                except Unsafe as reason:
                    log.debug("%s leaves %s, since %s", name, step.node, reason)
                else:
                    done.append(_describe(name, match.site, match.inner_sites))
    return done, pairs


def _describe(name: str, site: Step, inner: Sequence[Step] = ()) -> Rewrite:
    shape = tuple(size if type(size) is int else None for size in tensors_in(site.value)[0].shape)
    return Rewrite(name, shape, *private.module_of(site.node), tuple(_describe(name, each) for each in inner))
