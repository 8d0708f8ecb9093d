"""Padding that counts, in PyTorch's own operators: a padded copy, and its gradient.

The CPU kernels need neither for a result. These serve saved graphs, other devices, tangents and higher
derivatives, and the bands of a backward pass. A negative margin cuts real elements off.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from flashpool._core.call import Call
from flashpool._core.contract import Plan
from flashpool._core.geometry import larger, smaller, statically_true
from flashpool._core.windows.border import Border, repeated, with_margins
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.problem import WindowProblem
from flashpool._torch.private import is_plain

_PADDED_BY_PYTORCH = (torch.float32, torch.float64, torch.uint8, torch.int8, torch.int16, torch.int32)
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def on_padded(call: Call, input: Any, valid: Tensor | None) -> tuple[Call, Any, Tensor | None]:
    """The same call without its padding modes, and copies of the input and the mask that make up for them."""
    windows, border = with_margins(call.groups)
    if border is None:
        return call, input, valid
    return (
        Call(call.function, windows, call.reduction),
        None if input is None else padded(input, border, windows.channels_last),
        None if valid is None else padded_mask(valid, call.groups.sizes, border, windows.channels_last),
    )


def plan_on_padded(
    planner: Callable[[Operation, WindowProblem], Plan], operation: Operation, problem: WindowProblem
) -> Plan:
    """The plan of a forward operation, from a planner whose kernels know of no border."""
    border, sizes = problem.border, tuple([axis.size for axis in problem.axes[-problem.rank :]])
    assert border is not None
    valid = problem.valid and (*problem.valid[: -problem.rank], *sizes)
    plain = problem._replace(border=None, valid=valid)
    inner, slots = planner(operation, plain), operation.slots(plain)[0]

    def run(input: Tensor, *others: Tensor) -> bool | None:
        real = input.shape[-problem.rank :]
        operands = [padded(input.detach(), border, channels_last=False)]
        operands += [padded_mask(mask, real, border, False) for mask in others[: len(slots) - 1]]
        fitted = [
            each if (each.shape, each.stride()) == slot[:2] else each.new_empty_strided(*slot[:2]).copy_(each)
            for each, slot in zip(operands, slots, strict=True)
        ]
        return inner.run(*fitted, *others[len(slots) - 1 :])

    return Plan(inner.kernel, run)


def padded_mask(valid: Tensor, sizes: Sequence[int], border: Border, channels_last: bool) -> Tensor:
    """Along an axis where a mask is broadcast, it serves as it is for a margin that repeats elements."""
    along = zip(valid.shape[-len(sizes) :], border.modes, strict=True)
    serves = [mode != "constant" and statically_true(own == 1) for own, mode in along]
    margins = [(0, 0) if is_kept else pair for is_kept, pair in zip(serves, border.margins, strict=True)]
    real = [1 if is_kept else size for is_kept, size in zip(serves, sizes, strict=True)]
    expanded = valid.expand(*valid.shape[: -len(sizes)], *real)
    return padded(expanded, Border(border.modes, tuple(margins), True), channels_last)


def padded(tensor: Tensor, border: Border, channels_last: bool) -> Tensor:
    """A copy with a margin before and after each of the last few dimensions."""
    if tensor.dtype in _SIGNED:  # PyTorch can only move their bits as another type's.
        half = 2 ** (8 * tensor.itemsize - 1)
        signed = border._replace(fill=(border.fill + half) % (2 * half) - half)
        return padded(tensor.view(_SIGNED[tensor.dtype]), signed, channels_last).view(tensor.dtype)
    tensor, border = _cropped(tensor, border)
    if not channels_last and _takes_one_pass(tensor, border):
        return _in_one_pass(tensor, border)
    rank = len(border.modes)
    tensor = tensor.movedim(-rank - 1, -1) if channels_last and tensor.dim() > rank else tensor
    first = tensor.dim() - rank - (channels_last and tensor.dim() > rank)
    for axis, (mode, (before, after)) in enumerate(zip(border.modes, border.margins, strict=True)):
        if mode is not None:
            tensor = _along(tensor, first + axis, before, after, mode, border.fill)
    return tensor.movedim(-1, -rank - 1) if channels_last and tensor.dim() > rank else tensor


def _cropped(tensor: Tensor, border: Border) -> tuple[Tensor, Border]:
    """An axis that gains no element needs no copy."""
    modes, margins = list(border.modes), list(border.margins)
    for axis, (before, after) in enumerate(border.margins):
        if statically_true(before <= 0) and statically_true(after <= 0):
            dimension, modes[axis], margins[axis] = axis - len(modes), None, (0, 0)
            if before + after:
                tensor = tensor.narrow(dimension, -before, tensor.size(dimension) + before + after)
    return tensor, Border(tuple(modes), tuple(margins), border.fill)


def folded(gradient: Tensor, border: Border | None) -> Tensor:
    """The real elements' gradient, given the padded input's, which this may overwrite."""
    if border is None:
        return gradient
    gradient = gradient.clone() if torch.is_grad_enabled() or not is_plain(gradient) else gradient
    for dimension, mode, (before, after) in zip(range(-len(border.modes), 0), *border[:2], strict=True):
        real = gradient.narrow(dimension, before, gradient.size(dimension) - before - after)
        add_margins(real, gradient, dimension, mode, -before)
        gradient = real
    return gradient


def add_margins(real: Tensor, stretch: Tensor, dimension: int, mode: str | None, first: int) -> None:
    """Adds the margins of a stretch that starts at position `first` to the real elements that they repeat."""
    if mode in (None, "constant"):
        return
    size, length = real.size(dimension), stretch.size(dimension)
    before, after = smaller(larger(-first, 0), length), smaller(larger(first + length - size, 0), length)
    ends = stretch.narrow(dimension, 0, before), stretch.narrow(dimension, length - after, after)
    positions = torch.cat([torch.arange(before), torch.arange(length - after, length)]) + first
    sources = repeated(positions.to(real.device), size, mode, torch.where)
    real.index_add_(dimension, sources, torch.cat(ends, dimension))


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
    if any(min(pair) < 0 for pair in border.margins):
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
