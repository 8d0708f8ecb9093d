"""Which nodes may write to a tensor, and which tensors may share memory.

A rule moves work from one place in the graph to another, and stops making some tensors. These questions tell
it whether anything could notice. They are answered from the graph's structure, and err towards "it could".
The fake tensors would not do: where a real `reshape` or `dropout` returns its input, a fake one may copy.
"""

import inspect
from collections.abc import Iterable

from torch.fx import Graph, Node

from flashpool._models.rewrites.nodes import asks_only_form, example, is_read_only_by, is_tensor, name_of

_FRESH = frozenset(
    """conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear matmul mm bmm addmm
    batch_norm group_norm instance_norm layer_norm rms_norm embedding cat stack clone pad index_select
    add sub mul div truediv neg abs exp pow sum mean amax amin minimum maximum clamp where softmax
    relu relu6 leaky_relu elu gelu silu sigmoid tanh zeros ones full empty zeros_like ones_like
    new_zeros new_ones new_full new_empty max_pool1d max_pool2d max_pool3d
    avg_pool1d avg_pool2d avg_pool3d""".split()  # noqa: SIM905
)
"""Functions whose result is new memory, unless they are told to work in place."""
_AUGMENTED = frozenset(
    "iadd isub imul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift".split()  # noqa: SIM905
)
_RESHAPES = frozenset(
    """squeeze_ unsqueeze_ transpose_ t_ swapaxes_ swapdims_ resize_ resize_as_ as_strided_ set_""".split()  # noqa: SIM905
)
_KEEPS_STATE = "batch_norm", "instance_norm", "embedding", "embedding_bag"
"""These may write to running statistics or to a table, though their names do not say so."""


def is_in_place(node: Node) -> bool:
    """Whether a node writes its result over its first argument, and returns that."""
    name = name_of(node)
    if name in _AUGMENTED or (name.endswith("_") and not name.endswith("__")):
        # `operator.and_` is named so only because its name is a keyword.
        return name not in ("and_", "or_", "not_", "is_") and bool(node.args) and is_tensor(node.args[0])
    if not (name and inspect.isfunction(node.target)):
        return False
    given = dict(zip(inspect.signature(node.target).parameters, node.args, strict=False)) | node.kwargs
    return bool(given.get("inplace"))


def _is_ours(node: Node) -> bool:
    return str(getattr(node.target, "__module__", "")).startswith(("flashpool", "torch._ops.flashpool"))


def _is_fresh(node: Node) -> bool:
    return _is_ours(node) or (name_of(node) in _FRESH and not is_in_place(node) and "out" not in node.kwargs)


def _written(node: Node) -> list[Node]:
    name, inputs = name_of(node), node.all_input_nodes
    if is_in_place(node) or name in ("setitem", "__setitem__"):
        return inputs[:1]
    if name in _KEEPS_STATE or _is_ours(node):
        is_norm = getattr(node.target, "__name__", "").startswith("batch_norm")
        return inputs[1:] if name or is_norm else []
    return inputs if not name or name.startswith("_") or "out" in node.kwargs else []


def _viewed(node: Node) -> list[Node]:
    """The inputs whose memory a node's result may be."""
    if _is_fresh(node):
        return []
    is_usual = name_of(node) and is_tensor(node) and node.args and "out" not in node.kwargs
    return [node.args[0]] if is_usual and is_tensor(node.args[0]) else node.all_input_nodes  # type: ignore[list-item]


def _owners(nodes: Iterable[Node]) -> set[Node | None]:
    """The nodes that may have allocated the memory of these. None stands for all outside the graph."""
    seen, pending = set[Node | None](), list(nodes)
    while pending:
        node = pending.pop()
        if node not in seen and not isinstance(example(node), (int, float)):
            seen.add(None if node.op in ("placeholder", "get_attr") else node)
            pending += _viewed(node)
    return seen


def is_undisturbed(chain: Iterable[Node], last: Node) -> bool:
    """Whether the nodes of a chain would compute the same if they ran at the place of `last`."""
    members = {*chain, last}
    memory = _owners(source for node in members for source in node.all_input_nodes if is_tensor(source))
    stores = _owners(target for node in members if name_of(node) in _KEEPS_STATE for target in _written(node))
    node = min(members)
    while (node := node.next) < last:
        if node in members or node.op in ("placeholder", "get_attr"):
            continue
        # A node without a result is there for its effect, such as a switch of autocast or of gradients.
        switches = example(node) is None and name_of(node) != "setitem"
        inputs = filter(is_tensor, node.all_input_nodes)
        if switches or memory & _owners(_written(node)) or (stores and stores & _owners(inputs)):
            return False
    return True


def stays_unwritten(tensors: Iterable[Node], first: Node, last: Node) -> bool:
    """Whether nothing between two nodes may write to these tensors."""
    memory, node = _owners(tensors), first
    while (node := node.next) < last:
        if node.op not in ("placeholder", "get_attr") and memory & _owners(_written(node)):
            return False
    return True


def is_private(tensor: Node, reader: Node) -> bool:
    """Whether nothing but `reader` can see a tensor's memory, under this name or another."""
    if tensor.op in ("placeholder", "get_attr") or not (name_of(tensor) or _is_ours(tensor)):
        return False
    sources = filter(lambda source: not isinstance(example(source), (int, float)), _viewed(tensor))
    return is_read_only_by(tensor, reader) and all(is_private(source, tensor) for source in sources)


def may_be_overwritten(tensor: Node, *, outside: bool) -> bool:
    """Whether a later node may write to a tensor's memory. `outside` asks about the graph's caller too."""
    seen, pending = {tensor}, [tensor]
    while pending:
        alias = pending.pop()
        for user in alias.users:
            if user.op == "output":
                if outside:
                    return True
            elif alias in _written(user):
                return True
            elif user not in seen and alias in _viewed(user) and not asks_only_form(user, alias):
                seen.add(user)
                pending.append(user)
    return False


def reshapes_in_place(graph: Graph) -> bool:
    """`x.unsqueeze_(0)` changes the example of `x` too, which then misleads about every earlier use."""
    return any(name_of(node) in _RESHAPES for node in graph.nodes)


def follow_writes(graph: Graph) -> None:
    """Has whatever reads a tensor after a write in place read it from the node that wrote.

    After `x.relu_()` Dynamo goes on naming `x`, which hides that the ReLU comes between.
    """
    for node in graph.nodes:
        if is_in_place(node) and is_tensor(node) and node.args and is_tensor(target := node.args[0]):
            for user in [user for user in target.users if user > node]:
                user.replace_input_with(target, node)
