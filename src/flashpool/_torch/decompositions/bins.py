"""Region pooling in PyTorch's own operators, for the fallback and for saved graphs.

Boxes differ in size, so every bin's samples or pixels are listed end to end in one tensor, and the cost
follows what the boxes cover. This is written in the part of Python that TorchScript compiles, which cannot
read a module's constants, so they come as default arguments.
"""

import torch
from torch import Tensor
from torch.nn import functional

from flashpool._core.regions import FARTHEST_CORNER, LOWEST_MAXIMUM


def as_rows(boxes: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Joins the boxes of each image, and puts the image's number in front of each."""
    return torch.cat([functional.pad(rows.to(dtype), [1, 0], value=float(n)) for n, rows in enumerate(boxes)])


def pixel_rows(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A row of channels for each pixel or bin, of all images or boxes."""
    return tensor.flatten(2).transpose(1, 2).flatten(0, 1).to(dtype)


def _planes(rows: Tensor, boxes: Tensor, bins: list[int]) -> Tensor:
    """Undoes `pixel_rows` for a result."""
    return rows.view([boxes.size(0)] + bins + [rows.size(1)]).movedim(-1, 1).contiguous()  # noqa: RUF005


def _corners(boxes: Tensor, scale: float, farthest: float = FARTHEST_CORNER) -> tuple[Tensor, Tensor, Tensor]:
    """The lower and upper corners in the order of the axes, and whether a box can cover anything."""
    scaled = boxes.detach()[:, 1:] * scale
    is_sane = (scaled.abs() <= farthest).all(1)
    upper, lower = torch.where(is_sane[:, None], scaled, 0.0).flip(1).chunk(2, 1)
    return lower, upper, is_sane


def _divide(lengths: Tensor, bins: int) -> Tensor:
    """On a GPU, dividing by a number multiplies by its reciprocal, and the last bit can move a bin's edge."""
    return lengths / torch.full_like(lengths, bins)


def _list_items(
    firsts: list[Tensor], counts: list[Tensor], bins: list[int]
) -> tuple[Tensor, Tensor, Tensor, list[Tensor], list[Tensor]]:
    """Lists the items of every bin, given a range of them for each axis, box and bin along that axis.

    It gives each bin's count, and for each item its bin, its box, and along each axis its bin and its number.
    """
    totals = counts[0]
    for count in counts[1:]:
        totals = (totals[:, :, None] * count[:, None, :]).flatten(1)
    totals = totals.flatten()
    owner = torch.repeat_interleave(totals)
    number = torch.arange(owner.size(0), device=owner.device) - (totals.cumsum(0) - totals)[owner]
    box = owner
    places: list[Tensor] = []
    for axis in range(len(bins) - 1, -1, -1):
        places.insert(0, box % bins[axis])
        box = box // bins[axis]
    numbers: list[Tensor] = []
    for axis in range(len(bins) - 1, -1, -1):
        count = counts[axis][box, places[axis]]
        numbers.insert(0, firsts[axis][box, places[axis]] + number % count)
        number = number // count
    return totals, owner, box, places, numbers


def weighted_pixels(
    shape: list[int], boxes: Tensor, bins: list[int], scale: float, ratio: int, aligned: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each bin's count of samples, and each sample's bin, pixels and their weights.

    Pixels are numbered as `pixel_rows` has them. A sample off the map names the pixel after the last.
    """
    lower, upper, is_sane = _corners(boxes, scale)
    shift = 0.5 if aligned else 0.0
    starts, lengths = lower - shift, (upper - shift) - (lower - shift)
    lengths = lengths if aligned else lengths.clamp(min=1.0)
    bin_lengths, samples, edges, firsts, counts = [], [], [], [], []
    for axis, along in enumerate(bins):
        bin_length = _divide(lengths[:, axis, None], along)
        wanted = torch.full_like(bin_length, ratio) if ratio > 0 else bin_length.ceil().clamp(min=0.0)
        edge = starts[:, axis, None] + torch.arange(along, device=boxes.device) * bin_length
        first, end = torch.zeros_like(edge), torch.where(is_sane[:, None], wanted, 0.0).expand_as(edge)
        if ratio <= 0:
            # A vast box has billions of samples. Only those near the map are listed.
            step, margin = (bin_length / wanted.clamp(min=1.0)).clamp(min=0.5), 2 + edge.abs() / 2**20
            first = torch.minimum(((-1 - edge) / step - margin).clamp(min=0.0), end)
            end = torch.minimum(torch.maximum((shape[2 + axis] - edge) / step + margin, first), end)
        bin_lengths.append(bin_length[:, 0])
        samples.append(wanted[:, 0])
        edges.append(edge)
        firsts.append(first.long())
        counts.append(end.long() - first.long())
    totals, owner, box, places, numbers = _list_items(firsts, counts, bins)
    pixels, outside = boxes[:, :1].long()[box], shape[0]
    weights, is_inside = torch.ones_like(pixels, dtype=boxes.dtype), torch.ones_like(box, dtype=torch.bool)
    for axis in range(len(bins)):
        size, count = shape[2 + axis], samples[axis][box]
        within = (numbers[axis].to(boxes.dtype) + 0.5) * bin_lengths[axis][box] / count
        position = edges[axis][box, places[axis]] + within
        is_inside = is_inside & (position >= -1) & (position <= size)
        position = position.clamp(min=0.0).clamp(max=size - 1)
        low = position.long().clamp(max=size - 1)
        pair = torch.stack([low, (low + 1).clamp(max=size - 1)], 1)
        shares = torch.stack([1 - (position - low), position - low], 1) / count[:, None]
        pixels, outside = (pixels[:, :, None] * size + pair[:, None, :]).flatten(1), outside * size
        weights = (weights[:, :, None] * shares[:, None, :]).flatten(1)
    return totals, owner, pixels.masked_fill(~is_inside[:, None], outside), weights


def means(input: Tensor, boxes: Tensor, bins: list[int], scale: float, ratio: int, aligned: bool) -> Tensor:
    """`embedding_bag` gathers, weighs and adds in one pass."""
    totals, _, pixels, weights = weighted_pixels(list(input.shape), boxes, bins, scale, ratio, aligned)
    rows = functional.pad(pixel_rows(input, boxes.dtype), [0, 0, 0, 1])
    offsets = (totals.cumsum(0) - totals) * pixels.size(1)
    sums = torch.embedding_bag(rows, pixels.flatten(), offsets, per_sample_weights=weights.flatten())[0]
    return _planes(sums.to(input.dtype), boxes, bins)


def _nearest(numbers: Tensor) -> Tensor:
    """A half is rounded away from zero, where `torch.round` goes to the even neighbour."""
    whole = numbers.trunc()
    return whole.long() + (2 * (numbers - whole)).long()


def maxima(
    input: Tensor, boxes: Tensor, bins: list[int], scale: float, lowest: float = LOWEST_MAXIMUM
) -> tuple[Tensor, Tensor]:
    """The values and the winners."""
    lower, upper, is_sane = _corners(boxes, scale)
    starts = _nearest(lower)
    lengths = (_nearest(upper) - starts + 1).clamp(min=1).to(boxes.dtype)
    firsts, counts = [], []
    for axis, along in enumerate(bins):
        bin_length = _divide(lengths[:, axis, None], along)
        edges, start = torch.arange(along + 1, device=boxes.device) * bin_length, starts[:, axis, None]
        first = (start + edges[:, :-1].floor().long()).clamp(min=0).clamp(max=input.size(2 + axis))
        end = (start + edges[:, 1:].ceil().long()).clamp(min=0).clamp(max=input.size(2 + axis))
        firsts.append(first)
        counts.append((end - first) * is_sane[:, None])
    totals, _, box, _, numbers = _list_items(firsts, counts, bins)
    plane = input.size(2) * input.size(3)
    pixels = boxes[:, 0].long()[box] * plane + numbers[0] * input.size(3) + numbers[1]
    rows = pixel_rows(input.detach(), boxes.dtype)
    # `embedding_bag` finds the first maximum of each channel, and makes no copy of a bin's pixels.
    best, _, _, found = torch.embedding_bag(
        torch.where(rows > lowest, rows, lowest), pixels, totals.cumsum(0) - totals, mode=2
    )
    has_pixels = (totals > 0)[:, None]
    winners = _planes(found.remainder(plane).masked_fill(~(has_pixels & (best > lowest)), -1), boxes, bins)
    floors = (has_pixels.to(boxes.dtype) * lowest + 0.0).expand(-1, input.size(1))
    return take(input, boxes, winners, _planes(floors, boxes, bins).to(input.dtype)), winners


def places_of(shape: list[int], boxes: Tensor, winners: Tensor) -> tuple[Tensor, Tensor]:
    """Where each winner lies among all the map's elements, and whether it is in its plane at all."""
    plane, channels = shape[2] * shape[3], torch.arange(shape[1], device=boxes.device)
    exists = (winners >= 0) & (winners < plane)
    planes = boxes[:, :1].long() * shape[1] + channels
    return planes[:, :, None, None] * plane + winners * exists, exists


def take(input: Tensor, boxes: Tensor, winners: Tensor, otherwise: Tensor) -> Tensor:
    places, exists = places_of(list(input.shape), boxes, winners)
    return torch.where(exists, input.flatten()[places], otherwise)
