"""Region pooling as plain loops over boxes, bins and samples, and seeded boxes of every awkward kind.

Coordinates are NumPy scalars of the boxes' precision, since torchvision's rounding is part of the rules.
"""

import itertools
import math
import random

import numpy
import torch

from flashpool._core.reductions import BY_NAME
from flashpool._core.regions import RegionOperation, RegionProblem, Regions
from flashpool._torch.fronts.regions import coordinate_dtype
from flashpool._torch.tensors import DTYPES, TORCH_DTYPES
from support.oracle import Expected
from support.tensors import values

LOWEST = torch.finfo(torch.float32).min
KINDS = ("inside", "overhanging", "whole", "halves", "tiny", "reversed", "outside", "wild")


def draw_boxes(rng, count, shape, scale=1.0, kinds=KINDS, dtype=torch.float32):
    """Rows for a map of this shape, each of one of the kinds."""

    def side(kind, size):
        if kind in ("whole", "halves"):
            parts = 1 if kind == "whole" else 2
            return sorted(rng.randint(-2 * parts, (size + 1) * parts) / parts for _ in range(2))
        margin = 0 if kind == "inside" else size / 2 + 2
        lower, upper = sorted(rng.uniform(-margin, size + margin) for _ in range(2))
        if kind == "tiny":
            return lower, lower + rng.choice((0, 0.01, 0.6))
        if kind == "outside":
            return rng.choice(((size + 2, size + 9), (-9, -2), (lower, upper)))
        if kind == "wild":
            return rng.sample([math.nan, math.inf, -math.inf, 1e30, -1e30, lower, upper], 2)
        return (upper, lower) if kind == "reversed" and rng.random() < 0.7 else (lower, upper)

    rows = []
    for _ in range(count):
        kind = rng.choice(kinds)
        lower, upper = zip(*(side(kind, size) for size in reversed(shape[2:])), strict=True)
        rows.append([rng.randrange(shape[0]), *(corner / scale for corner in lower + upper)])
    return torch.tensor(rows, dtype=torch.float64).reshape(count, 2 * len(shape) - 3).to(dtype)


def _scaled(boxes, scale):
    """Yields the row, the image and each axis's two corners, of each box that can cover anything."""
    rank = boxes.shape[1] // 2
    for row, (image, *corners) in enumerate(boxes.detach().to(coordinate_dtype(boxes.dtype)).numpy()):
        with numpy.errstate(all="ignore"):
            corners = [corner * type(corner)(scale) for corner in corners]
        if all(abs(corner) <= 2**31 for corner in corners):
            yield row, int(image), list(zip(corners[:rank], corners[rank:], strict=True))[::-1]


def _taps(lower, upper, size, bins, ratio, aligned):
    """For each bin along an axis, the pixel and the weight on either side of each sample."""
    real = type(lower)
    shift = real(0.5 if aligned else 0)
    length = (upper - shift) - (lower - shift)
    step = (length if aligned else max(length, real(1))) / real(bins)
    samples = ratio if ratio > 0 else math.ceil(step)
    for bin in range(bins):
        taps = []
        for sample in range(samples):
            position = float(lower - shift + real(bin) * step + real(sample + 0.5) * step / real(samples))
            if -1 <= position <= size:
                position = min(max(position, 0), size - 1)
                low = int(position)
                taps.append((low, (1 - (position - low)) / samples))
                taps.append((min(low + 1, size - 1), (position - low) / samples))
        yield taps


class Sampling:
    """`roi_align` as a list of terms, each a weight that joins a pixel to a bin. It computes in float64."""

    def __init__(self, shape, boxes, bins, scale=1.0, ratio=-1, aligned=False):
        self.shape, self.pooled_shape = tuple(shape), (len(boxes), shape[1], *bins)
        targets, sources, weights = [], [], []
        for row, image, corners in _scaled(boxes, scale):
            axes = zip(corners, shape[2:], bins, strict=True)
            tables = [list(_taps(*pair, size, count, ratio, aligned)) for pair, size, count in axes]
            for bin, taps_by_axis in enumerate(itertools.product(*tables)):
                for taps in itertools.product(*taps_by_axis):
                    pixel, weight = image, 1.0
                    for (index, share), size in zip(taps, shape[2:], strict=True):
                        pixel, weight = pixel * size + index, weight * share
                    targets.append(row * math.prod(bins) + bin)
                    sources.append(pixel)
                    weights.append(weight)
        self.bins, self.pixels = (torch.tensor(it, dtype=torch.int64) for it in (targets, sources))
        self.weights = torch.tensor(weights, dtype=torch.float64)[:, None]

    def _apply(self, tensor, sources, targets, shape):
        terms = tensor.detach().double().movedim(1, -1).flatten(0, -2)[sources] * self.weights
        total = torch.zeros(shape[0], *shape[2:], shape[1], dtype=torch.float64)
        total.flatten(0, -2).index_add_(0, targets, terms)
        return total.movedim(-1, 1)

    def forward(self, input):
        return self._apply(input, self.pixels, self.bins, self.pooled_shape)

    def backward(self, gradient):
        return self._apply(gradient, self.bins, self.pixels, self.shape)


def _ranges(lower, upper, size, bins):
    real = type(lower)
    start, end = (int(math.copysign(math.floor(abs(float(it)) + 0.5), it)) for it in (lower, upper))
    step = real(max(end - start + 1, 1)) / real(bins)
    for bin in range(bins):
        first, stop = math.floor(real(bin) * step), math.ceil(real(bin + 1) * step)
        yield range(max(start + first, 0), min(start + stop, size))


class Selection:
    """`roi_pool` of one map: its `values` and `winners`, and the linear operations that follow from them."""

    def __init__(self, input, boxes, bins, scale=1.0):
        self.shape, self.images = tuple(input.shape), boxes[:, 0].long()
        (_, channels, height, width), elements = self.shape, input.detach().double().numpy()
        best = numpy.zeros((len(boxes), channels, *bins))
        winners = numpy.full(best.shape, -1)
        for row, image, (down, across) in _scaled(boxes, scale):
            for i, ys in enumerate(_ranges(*down, height, bins[0])):
                for j, xs in enumerate(_ranges(*across, width, bins[1])):
                    best[row, :, i, j] = LOWEST if ys and xs else 0
                    for y, x in itertools.product(ys, xs):
                        wins = elements[image, :, y, x] > best[row, :, i, j]
                        best[row, wins, i, j] = elements[image, wins, y, x]
                        winners[row, wins, i, j] = y * width + x
        self.values, self.winners = torch.from_numpy(best), torch.from_numpy(winners)

    def forward(self, other):
        taken = other.double().flatten(2)[self.images].gather(2, self.winners.flatten(2).clamp(min=0))
        return torch.where(self.winners >= 0, taken.view(self.winners.shape), 0)

    def backward(self, gradient):
        total = torch.zeros(self.shape, dtype=torch.float64)
        shares = torch.where(self.winners >= 0, gradient.double(), 0)
        for image, winners, share in zip(self.images, self.winners.clamp(min=0), shares, strict=True):
            total[image].flatten(1).scatter_add_(1, winners.flatten(1), share.flatten(1))
        return total


def summed(linear, tensor):
    """What a sum must come to. Which infinity or NaN it gives depends on how its terms are grouped."""
    value, relative = linear(tensor), 1e-13 if tensor.dtype is torch.float64 else 1e-5
    return Expected(value, torch.where(value.isfinite(), relative * linear(tensor.abs()), math.inf))


def assert_summed(actual, linear, tensor):
    value, tolerance, *_ = summed(linear, tensor)
    assert (actual.shape, actual.dtype) == (value.shape, tensor.dtype)
    low, high = (value - tolerance).to(actual.dtype), (value + tolerance).to(actual.dtype)
    is_right = torch.where(value.isfinite(), (low <= actual) & (actual <= high), ~actual.isfinite())
    if not is_right.all():
        at = tuple((~is_right).nonzero()[0].tolist())
        raise AssertionError(f"{int((~is_right).sum())} wrong; at {at} {actual[at]}, not {value[at]}")


def make_problem(reduce, shape, boxes, bins, dtype, ratio=2, channels_last=False):
    regions = Regions(bins, 0.5, ratio, ratio == 0, shape, channels_last)
    return RegionProblem(regions, BY_NAME[reduce](), boxes, DTYPES[dtype], torch.device("cpu"))


class RegionOracle:
    """For `contract.check`."""

    def __init__(self, problem, generator, special):
        self.problem, self.fill = problem, "special" if special else "normal"
        self.rng = random.Random(generator.initial_seed())

    def _tensor(self, shape):
        return values(
            math.prod(shape), TORCH_DTYPES[self.problem.dtype], self.fill, self.rng, extremes=False
        ).view(shape)

    def case(self, operation):
        regions, reduction, count, *_ = self.problem
        dtype = TORCH_DTYPES[self.problem.dtype]
        shape, bins, scale = regions.shape, regions.bins, regions.scale
        boxes = draw_boxes(self.rng, count, shape, scale, dtype=coordinate_dtype(dtype))
        # The first and last boxes reach the two ends of the map's memory.
        everything = torch.tensor([0] * len(bins) + [size / scale for size in reversed(shape[2:])])
        boxes[0, 0], boxes[-1, 0], boxes[0, 1:], boxes[-1, 1:] = 0, shape[0] - 1, everything, everything
        input, gradient = self._tensor(shape), self._tensor((count, shape[1], *bins))
        if not reduction.selects:
            sampling = Sampling(shape, boxes, bins, scale, regions.samples, regions.aligned)
            if operation is RegionOperation.POOL:
                return [input, boxes], [summed(sampling.forward, input)]
            return [gradient, boxes], [summed(sampling.backward, gradient)]
        selection = Selection(input, boxes, bins, scale)
        winners = selection.winners.int()
        if operation is RegionOperation.BACKWARD:
            return [gradient, boxes, winners], [summed(selection.backward, gradient)]
        if operation is RegionOperation.TAKE:
            other = self._tensor(shape)
            return [other, boxes, winners], [Expected(selection.forward(other).to(dtype))]
        return [input, boxes], [Expected(selection.values.to(dtype)), Expected(winners)][
            : len(operation.results)
        ]

    def objectionable(self, operation, operands):
        for image in (-1, self.problem.regions.shape[0], 1e30, math.nan):
            boxes = operands[1].clone()
            boxes[-1, 0] = image
            yield [operands[0], boxes, *operands[2:]]
