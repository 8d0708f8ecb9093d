"""Every operation on regions in PyTorch's own operators, on the operands' device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from flashpool._backends.aten import bins
from flashpool._core.contract import Plan
from flashpool._core.regions import RegionOperation, RegionPooling, RegionProblem

BOXES_AT_ONCE = 128
"""A maximum holds a copy of every pixel of every bin, so it takes the boxes a few at a time."""


def plan(operation: RegionOperation, problem: RegionProblem) -> Plan:
    pooling = problem.pooling
    count = len(problem.slots(operation)[0])

    def run(*tensors: Tensor) -> bool:
        first, boxes, *winners = (tensor.detach() for tensor in tensors[:count])
        result = tensors[count]
        if _has_no_image(pooling, boxes).any():
            return True
        if operation is RegionOperation.TAKE:
            result.copy_(bins.take(first, boxes, winners[0], first.new_zeros(())))
        elif operation is RegionOperation.BACKWARD:
            result.copy_((_route if winners else _spread)(pooling, first, boxes, *winners))
        elif pooling.reduction.selects:
            for some, *results in zip(
                *(it.split(BOXES_AT_ONCE) for it in (boxes, *tensors[2:])), strict=True
            ):
                found = bins.maxima(first, some, list(pooling.bins), pooling.scale)
                for result, value in zip(results, found, strict=False):
                    result.copy_(value)
        else:
            result.copy_(bins.means(first, boxes, *_sampling(pooling)))
        return False

    return Plan(f"aten.{pooling.reduction.value}.{operation.value}", run)


def objection(
    function: str, operation: RegionOperation, problem: RegionProblem, operands: Sequence[Tensor]
) -> Exception:
    boxes = operands[1].detach().cpu()
    row = int(_has_no_image(problem.pooling, boxes).nonzero()[0])
    return IndexError(
        f"{function}: row {row} of boxes is in image {float(boxes[row, 0]):g}, "
        f"but input has images 0 to {problem.pooling.shape[0] - 1}"
    )


def _has_no_image(pooling: RegionPooling, boxes: Tensor) -> Tensor:
    return ~((boxes[:, 0] >= 0) & (boxes[:, 0] < pooling.shape[0]))


def _sampling(pooling: RegionPooling) -> tuple[list[int], float, int, bool]:
    return list(pooling.bins), pooling.scale, pooling.samples, pooling.aligned


def _spread(pooling: RegionPooling, gradient: Tensor, boxes: Tensor) -> Tensor:
    """The same weighted sum as forward, sorted by pixel. Unlike a scatter it needs no atomics."""
    images, channels, *sizes = pooling.shape
    _, owner, pixels, weights = bins.weighted_pixels(list(pooling.shape), boxes, *_sampling(pooling))
    ordered, order = pixels.flatten().sort(stable=True)
    offsets = torch.searchsorted(ordered, torch.arange(images * math.prod(sizes) + 1, device=boxes.device))
    sums = functional.embedding_bag(
        owner[order // pixels.shape[1]],
        bins.pixel_rows(gradient, boxes.dtype),
        offsets,
        mode="sum",
        per_sample_weights=weights.flatten()[order],
    )
    return sums[:-1].view(images, *sizes, channels).movedim(-1, 1)


def _route(pooling: RegionPooling, gradient: Tensor, boxes: Tensor, winners: Tensor) -> Tensor:
    places, exists = bins.places_of(list(pooling.shape), boxes, winners)
    shares, total = (
        torch.where(exists, gradient.to(boxes.dtype), 0),
        boxes.new_zeros(math.prod(pooling.shape)),
    )
    return total.index_put_((places,), shares, accumulate=True).view(tuple(pooling.shape))
