"""The rule for pooling over regions."""

from torch import Tensor

from flashpool._torch.models.rewrites.matching import Match, New
from flashpool._torch.models.rewrites.poolings import read_regions


def regions_on_kernel(match: Match) -> New | None:
    """torchvision's `roi_align` and `roi_pool` -> flashpool's."""
    step = match.root.first_of or match.root
    call = read_regions(step.node.target, *match.program.arguments_of(step))
    if call is None or not isinstance(match.root.value, Tensor):
        return None
    match.take(match.root)
    return New(call.function, call.input, **call.arguments)
