"""Reads and edits the nodes of Dynamo's graph.

That graph is the program as it was written: methods and functions, some of them in place, with a fake tensor
on each node that shows its result.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from flashpool._core import private

_PYTORCHS = {"torch", "torch._C._nn", "torch.nn.functional", "torch._ops.aten", "_operator"}
_EXAMPLE = "example_value"


def name_of_function(function: Any) -> str:
    """A function of PyTorch's by its name alone, which all its spellings share. Empty for any other."""
    is_known = getattr(function, "__module__", None) in _PYTORCHS
    return getattr(function, "__name__", "").partition(".")[0] if is_known else ""


def name_of(node: Any) -> str:
    if not isinstance(node, Node):
        return ""
    return str(node.target) if node.op == "call_method" else name_of_function(node.target)


def bind(args: Sequence[Any], kwargs: dict[str, Any], **parameters: Any) -> list[Any] | None:
    """A call's arguments in the order of `parameters`, which holds their defaults. None if it has others."""
    names = list(parameters)
    if len(args) > len(names) or not kwargs.keys() <= set(names[len(args) :]):
        return None
    return list((parameters | dict(zip(names, args, strict=False)) | kwargs).values())


def arguments_of(node: Node, **parameters: Any) -> list[Any] | None:
    return bind(node.args, node.kwargs, **parameters)


def example(argument: Any) -> Any:
    """An argument with each node's fake result in the node's place. Sizes and floats may be symbols."""
    return map_arg(argument, lambda node: node.meta.get(_EXAMPLE))


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(example(node), Tensor)


def is_ordinary(node: Any) -> bool:
    """Whether a node is a dense tensor that has elements, and no subclass, whose operators may differ."""
    if not is_tensor(node):
        return False
    tensor = example(node)
    is_dense = private.is_plain_fake(tensor) and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and not tensor.is_quantized and all(holds(size > 0) for size in tensor.shape)


def is_on_cpu(node: Any) -> bool:
    """Only there have our kernels run on hardware, so only there does a rule bring them in."""
    return is_ordinary(node) and example(node).device.type == "cpu"


def holds(condition: Any) -> bool:
    """On symbols this adds a guard, so the graph is compiled again if the answer changes."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return bool(guard_or_false(condition))


def asks_only_form(reader: Node, tensor: Node) -> bool:
    """Whether a reader needs a tensor's shape, dtype and device at most."""
    name, (first, *others) = name_of(reader), reader.args or [None]
    if name in ("expand_as", "view_as", "reshape_as", "type_as"):
        return first is not tensor
    is_query = name in ("size", "dim", "numel", "new_zeros", "new_ones", "new_empty", "new_full")
    return is_query and tensor not in others and tensor not in reader.kwargs.values()


def is_read_only_by(tensor: Node, reader: Node) -> bool:
    return all(user is reader or asks_only_form(user, tensor) for user in tensor.users)


def insert(before: Node, like: Node, target: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Node:
    """Adds a call of a function, or of a method by its name, whose result is like that of another node."""
    with before.graph.inserting_before(before):
        node = before.graph.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
        )
    node.meta = dict(like.meta)
    return node


def replace_in_layout(
    old: Node, input: Node, function: Callable[..., Any], *arguments: Any, before: Node | None = None
) -> None:
    """Has a call whose result follows the layout of `input` stand for `old`, in the layout that `old` had."""
    new = insert(before or old, old, function, *arguments)
    # A step that is now skipped may have copied the input to the default layout, which a view relies on.
    if example(old).is_contiguous() and not example(input).is_contiguous():
        new = insert(before or old, old, "contiguous", new)
    old.replace_all_uses_with(new)


def erase(nodes: Iterable[Node]) -> None:
    """Removes those that nothing reads any longer. Readers must come first.

    torch.fx's own removal of dead code will not do: it takes methods that write in place for pure.
    """
    for node in dict.fromkeys(nodes):
        if not node.users:
            node.graph.erase_node(node)


def bypass(node: Node, source: Node) -> None:
    """Removes a node, whose readers get `source` instead."""
    node.replace_all_uses_with(source)
    erase([node])
