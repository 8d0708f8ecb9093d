"""The rule for pooling over regions."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from flashpool._core.reductions import FLOATS
from flashpool._models.rewrites.nodes import erase, example, is_on_cpu, replace_in_layout
from flashpool._models.rewrites.spellings import values_of
from flashpool._runtime import region_calls


def read_regions(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """For a call of one of torchvision's two operators, the arguments of `region_calls.call`."""
    if getattr(target, "__module__", None) != "torch._ops.torchvision" or kwargs:
        return None
    name = target.__name__.partition(".")[0]
    if name not in ("roi_align", "roi_pool"):
        return None
    input, boxes, scale, height, width, *sampling = args
    return name, input, boxes, ((height, width), scale, *(sampling or (0, False)))


def regions_on_kernel(node: Node) -> bool:
    """torchvision's `roi_align` and `roi_pool` -> flashpool's."""
    call = read_regions(node.target, node.args, node.kwargs)
    if call is None or not all(is_on_cpu(each) and example(each).dtype in FLOATS for each in call[1:3]):
        return False
    if (values := values_of(node)) is None or not is_on_cpu(values):
        return False
    own = [node] if values is node else [*node.users, node]
    replace_in_layout(values, call[1], region_calls.call, *call, before=node)
    erase(own)
    return True
