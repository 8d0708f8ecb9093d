"""Every operation on regions in PyTorch's own operators, on the operands' device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from flashpool._core.call import Call
from flashpool._core.contract import Plan
from flashpool._core.regions import RegionOperation, RegionProblem, Regions
from flashpool._torch.decompositions import bins, recorded_regions

BOXES_AT_ONCE = 128
"""A maximum lists every pixel of every bin, so it takes the boxes a few at a time."""


def plan(operation: RegionOperation, problem: RegionProblem) -> Plan:
    regions = problem.regions
    count = len(operation.slots(problem)[0])

    def run(*tensors: Tensor) -> bool:
        first, boxes, *winners = (tensor.detach() for tensor in tensors[:count])
        result = tensors[count]
        if _has_no_image(regions, boxes).any():
            return True
        if operation is RegionOperation.TAKE:
            result.copy_(bins.take(first, boxes, winners[0], first.new_zeros(())))
        elif operation is RegionOperation.BACKWARD:
            result.copy_((_route if winners else _spread)(regions, first, boxes, *winners))
        elif problem.reduction.selects:
            for some, *results in zip(
                *(it.split(BOXES_AT_ONCE) for it in (boxes, *tensors[2:])), strict=True
            ):
                found = bins.maxima(first, some, list(regions.bins), regions.scale)
                for result, value in zip(results, found, strict=False):
                    result.copy_(value)
        else:
            result.copy_(bins.means(first, boxes, *_sampling(regions)))
        return False

    return Plan(f"aten.{problem.reduction.name}.{operation.value}", run)


def record(operation: RegionOperation, call: Call, input: Tensor, boxes: Tensor) -> Tensor:
    return recorded_regions.record(call, input, boxes)


def index_error(
    function: str, operation: RegionOperation, problem: RegionProblem, operands: Sequence[Tensor]
) -> Exception:
    boxes = operands[1].detach().cpu()
    row = int(_has_no_image(problem.regions, boxes).nonzero()[0])
    return IndexError(
        f"{function}: row {row} of boxes is in image {float(boxes[row, 0]):g}, "
        f"but input has images 0 to {problem.regions.shape[0] - 1}"
    )


def _has_no_image(regions: Regions, boxes: Tensor) -> Tensor:
    return ~((boxes[:, 0] >= 0) & (boxes[:, 0] < regions.shape[0]))


def _sampling(regions: Regions) -> tuple[list[int], float, int, bool]:
    return list(regions.bins), regions.scale, regions.samples, regions.aligned


def _spread(regions: Regions, gradient: Tensor, boxes: Tensor) -> Tensor:
    """The same weighted sum as forward, sorted by pixel. Unlike a scatter it needs no atomics."""
    images, channels, *sizes = regions.shape
    _, owner, pixels, weights = bins.weighted_pixels(list(regions.shape), boxes, *_sampling(regions))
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


def _route(regions: Regions, gradient: Tensor, boxes: Tensor, winners: Tensor) -> Tensor:
    places, exists = bins.places_of(list(regions.shape), boxes, winners)
    shares, total = (
        torch.where(exists, gradient.to(boxes.dtype), 0),
        boxes.new_zeros(math.prod(regions.shape)),
    )
    return total.index_put_((places,), shares, accumulate=True).view(tuple(regions.shape))
