"""Sends torchvision's `roi_align` and `roi_pool` to flashpool, without importing torchvision.

The dispatcher takes a kernel for an operator that is not yet defined, so it does not matter which package is
imported first. torchvision registers at the keys `CPU` and `Autograd`, and would replace a kernel of ours
there. So ours are at two keys that it leaves alone: `AutogradCPU`, which takes precedence over `Autograd`,
and `BackendSelect`, which inference mode passes through too.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from flashpool._core.call import Call
from flashpool._core.reductions import Max, Mean
from flashpool._core.regions import RegionOperation, Regions
from flashpool._torch import operators, switch
from flashpool._torch.fronts import regions
from flashpool._torch.models import registration
from flashpool._torch.models.overrides import REFUSALS
from flashpool._torch.private import hide_from_dynamo, is_checkpointing, is_plain

Translation = tuple[RegionOperation, Call, tuple[Tensor | None, ...]]
"""One of torchvision's calls, as an operation of ours with its call and operands."""


def _align(input: Tensor, boxes: Tensor, scale: float, *others: Any) -> Translation:
    height, width, ratio, aligned = others
    call = regions.read("roi_align", input, boxes, ((height, width), scale, ratio, aligned))
    return RegionOperation.POOL, call, (input, regions.as_rows(input, boxes))


def _pool(input: Tensor, boxes: Tensor, scale: float, *bins: int) -> Translation:
    call = regions.read("roi_pool", input, boxes, (bins, scale, 0, False))
    return RegionOperation.POOL_WITH_WINNERS, call, (input, regions.as_rows(input, boxes))


def _align_backward(gradient: Tensor, boxes: Tensor, scale: float, *others: Any) -> Translation:
    bins, shape, (ratio, aligned) = others[:2], others[2:6], others[6:]
    regions.check_boxes("roi_align", gradient, boxes)
    call = Call("roi_align", Regions(bins, scale, max(ratio, 0), aligned, shape, False), Mean())
    return RegionOperation.BACKWARD, call, (gradient, regions.as_rows(gradient, boxes), None)


def _pool_backward(
    gradient: Tensor, boxes: Tensor, winners: Tensor, scale: float, *sizes: int
) -> Translation:
    regions.check_boxes("roi_pool", gradient, boxes)
    call = Call("roi_pool", Regions(sizes[:2], scale, 0, False, sizes[2:], False), Max())
    return RegionOperation.BACKWARD, call, (gradient, regions.as_rows(gradient, boxes), winners)


# Eager training never reaches the last two, but a compiled graph and a checkpoint call them by name.
TRANSLATORS: dict[str, Callable[..., Translation]] = {
    "roi_align": _align,
    "roi_pool": _pool,
    "_roi_align_backward": _align_backward,
    "_roi_pool_backward": _pool_backward,
}


def _accept(name: str, arguments: tuple[Any, ...]) -> Translation | None:
    """None for a call that is left to torchvision, which then refuses an invalid one in its own words."""
    if "cpu" not in switch.devices():
        return None
    # What is not plain may be being traced, and a traced override would live on in caches on disk.
    if all(is_plain(each) and each.is_cpu for each in arguments[:3] if isinstance(each, Tensor)):
        with suppress(*REFUSALS):
            operation, call, operands = translation = TRANSLATORS[name](*arguments)
            if operators.launcher_for(operation, call, operands).choice.backend != "torch":
                return translation
    return None


@functools.cache
def _operator(name: str) -> Any:
    return getattr(torch.ops.torchvision, name).default


@functools.cache
def _original_autograd(name: str) -> registration.Kernel:
    """Ours hides it for the CPU, but torchvision has the same kernel for every device."""
    return torch.library.get_kernel(_operator(name), "AutogradMeta").call_boxed


def _needs_torchvisions_autograd(input: Tensor, boxes: Tensor) -> bool:
    """Ours does not record a call for the sake of its boxes alone.

    And a checkpoint's rerun may come after `disable`, so torchvision must choose what is saved.
    """
    return (boxes.requires_grad and not input.requires_grad) or is_checkpointing()


def _at_autograd(name: str) -> registration.Kernel:
    def kernel(keys: Any, *arguments: Any) -> Any:
        input, boxes = arguments[:2]
        is_open = switch.devices() and not _needs_torchvisions_autograd(input, boxes)
        if is_open and (translation := _accept(name, arguments)):
            operation, call, (_, rows) = translation
            # The boxes get no gradient, but backward must reach them: DDP waits for what made them.
            return operators.apply(operation, call, input, boxes.to(rows))
        return _original_autograd(name)(keys, *arguments)

    return kernel


def _below_autograd(name: str) -> registration.Kernel:
    def kernel(keys: Any, *arguments: Any) -> Any:
        if translation := _accept(name, arguments):
            operation, call, (first, *others) = translation
            return operators.apply(operation, call, first.detach(), *others)  # type: ignore[union-attr]
        return _operator(name).redispatch(keys.remove(torch.DispatchKey.BackendSelect), *arguments)

    return kernel


@functools.cache
def registrations() -> list[registration.Registration]:
    kernels = [(name, "BackendSelect", _below_autograd(name)) for name in TRANSLATORS]
    kernels += [(name, "AutogradCPU", _at_autograd(name)) for name in ("roi_align", "roi_pool")]
    # Between two compiled graphs, Dynamo would take a kernel for code of the user's.
    return [
        registration.Registration(f"torchvision::{name}", key, hide_from_dynamo(kernel))
        for name, key, kernel in kernels
    ]


def install() -> None:
    registration.register_once(registrations())
