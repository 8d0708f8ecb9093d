"""The padded copy that a `padding_mode` calls for in a graph, and the gradient of padding."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from flashpool._core.geometry import statically_true
from flashpool._core.windows.border import Border, repeated
from flashpool._torch.private import is_plain

_PADDED_BY_PYTORCH = (torch.float32, torch.float64, torch.uint8, torch.int8, torch.int16, torch.int32)
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def padded(tensor: Tensor, border: Border, channels_last: bool) -> Tensor:
    """A copy with a margin before and after each of the last few dimensions."""
    if tensor.dtype in _SIGNED:  # PyTorch can only move their bits as another type's.
        half = 2 ** (8 * tensor.itemsize - 1)
        signed = border._replace(fill=(border.fill + half) % (2 * half) - half)
        return padded(tensor.view(_SIGNED[tensor.dtype]), signed, channels_last).view(tensor.dtype)
    if not channels_last and _takes_one_pass(tensor, border):
        return _in_one_pass(tensor, border)
    rank = len(border.modes)
    tensor = tensor.movedim(-rank - 1, -1) if channels_last and tensor.dim() > rank else tensor
    first = tensor.dim() - rank - (channels_last and tensor.dim() > rank)
    for axis, (mode, (before, after)) in enumerate(zip(border.modes, border.margins, strict=True)):
        if not statically_true(before + after == 0):
            tensor = _along(tensor, first + axis, before, after, mode, border.fill)
    return tensor.movedim(-1, -rank - 1) if channels_last and tensor.dim() > rank else tensor


def folded(gradient: Tensor, border: Border) -> Tensor:
    """The real elements' gradient, given the padded input's, which this may overwrite."""
    gradient = gradient.clone() if torch.is_grad_enabled() or not is_plain(gradient) else gradient
    for dimension, mode, (before, after) in zip(range(-len(border.modes), 0), *border[:2], strict=True):
        size = gradient.size(dimension) - before - after
        ends = gradient.narrow(dimension, 0, before), gradient.narrow(dimension, before + size, after)
        gradient = gradient.narrow(dimension, before, size)
        if mode not in (None, "constant"):
            positions = torch.cat([torch.arange(-before, 0), torch.arange(size, size + after)])
            sources = repeated(positions.to(gradient.device), size, mode, torch.where)
            gradient.index_add_(dimension, sources, torch.cat(ends, dimension))
    return gradient


def _along(tensor: Tensor, dimension: int, before: int, after: int, mode: str | None, fill: float) -> Tensor:
    size = tensor.size(dimension)

    def beside(guide: Tensor) -> Tensor:
        if not hasattr(tensor, "device_mesh"):
            return guide
        from flashpool._torch.sharding import replicated

        return replicated(guide, tensor.device_mesh)

    # One gather of the whole axis: a margin by itself may have 0 or 1 elements, which a graph would fix.
    positions = torch.arange(-before, size + after, device=tensor.device)
    whole = tensor.index_select(dimension, beside(repeated(positions, size, mode, torch.where)))
    if mode != "constant":
        return whole
    is_margin = ((positions < 0) | (positions >= size)).view(-1, *[1] * (tensor.dim() - 1 - dimension))
    return whole.masked_fill(beside(is_margin), fill)


def _takes_one_pass(tensor: Tensor, border: Border) -> bool:
    """PyTorch has one kernel for two modes, and one for their gradient. They mirror an axis at most once."""
    modes = {mode for mode in border.modes if mode is not None}
    if not is_plain(tensor) or tensor.dtype not in _PADDED_BY_PYTORCH or not tensor.numel():
        return False
    along = zip(tensor.shape[-len(border.margins) :], border.margins, strict=True)
    return modes == {"replicate"} or (modes == {"reflect"} and all(max(pair) < size for size, pair in along))


def _in_one_pass(tensor: Tensor, border: Border) -> Tensor:
    amounts, mode = (
        [amount for pair in reversed(border.margins) for amount in pair],
        max(filter(None, border.modes)),
    )
    planes, sizes = tensor.shape[: -len(border.margins)], tensor.shape[-len(border.margins) :]
    whole = functional.pad(tensor.reshape(math.prod(planes), 1, *sizes), amounts, mode)
    return whole.view(*planes, *whole.shape[2:])
