"""Calls of `roi_align` and `roi_pool`, against plain loops."""

import math
import random
from typing import NamedTuple

import torch

import flashpool
from flashpool._torch.fronts.regions import coordinate_dtype
from support import regions
from support.comparing import refusal
from support.tensors import FILLS, VIEWS, memory_of, strided, values

FAMILIES = {"roi_align": (), "roi_pool": ()}


class Call(NamedTuple):
    function: str
    dtype: str
    shape: tuple[int, ...]
    view: str
    fill: str
    boxes: int
    kinds: tuple[str, ...]
    arguments: tuple  # from the output size on
    bad_image: float | None
    seed: int

    def _tensor(self, shape, view, rng):
        dtype, is_sum = getattr(torch, self.dtype), self.function == "roi_align"
        return strided(shape, view, rng, lambda count: values(count, dtype, self.fill, rng, not is_sum))

    def check(self):
        rng, function = random.Random(self.seed), getattr(flashpool, self.function)
        input = self._tensor(self.shape, self.view, rng).requires_grad_()
        dtype, scale = coordinate_dtype(input.dtype), self.arguments[1]
        boxes = regions.draw_boxes(rng, self.boxes, self.shape, scale, self.kinds, dtype)
        if self.bad_image is not None and self.boxes:
            row = rng.randrange(self.boxes)
            boxes[row, 0] = self.bad_image
            assert f"row {row} " in str(refusal(lambda: function(input, boxes, *self.arguments), {}))
            return False
        before, pooled = memory_of(input.detach()), function(input, boxes, *self.arguments)
        assert pooled.is_contiguous()
        unrecorded = function(input.detach(), boxes, *self.arguments)
        torch.testing.assert_close(unrecorded, pooled, rtol=0, atol=0, equal_nan=True)
        if self.function == "roi_align":
            oracle = regions.Sampling(self.shape, boxes, *self.arguments)
            regions.assert_summed(pooled, oracle.forward, input)
        else:
            oracle = regions.Selection(input.resolve_neg(), boxes, *self.arguments)
            assert pooled.equal(oracle.values.to(input.dtype))
        upstream = self._replace(function="roi_align")._tensor(pooled.shape, rng.choice(VIEWS), rng)
        regions.assert_summed(torch.autograd.grad(pooled, input, upstream)[0], oracle.backward, upstream)
        assert memory_of(input.detach()).equal(before)
        return True


def block(rng, family, dtype, count):
    """The calls of a block share their rank and channels, and so their kernels."""
    rank = rng.choice((1, 2, 2, 3)) if family == "roi_align" else 2
    channels = rng.choice((1, 2, 3, 4, 7, 8, 16, 21, 32, 50, 64, 70, 131))
    largest, most_bins = ((300, 90), (24, 9), (7, 3))[rank - 1]

    def draw():
        sizes = [rng.choice((1, 2, *(rng.randint(1, largest) for _ in range(6)))) for _ in range(rank)]
        shape = (rng.randint(1, 3), channels, *sizes)
        arguments = tuple(rng.randint(1, most_bins) for _ in range(rank)), rng.choice((1.0, 0.25, 0.3, 2.0))
        if family == "roi_align":
            arguments += rng.choice((-1, 0, 0, 1, 2, 2, 3)), rng.random() < 0.5
        kinds = rng.choice((regions.KINDS, regions.KINDS, ("inside",), ("whole", "halves"), ("tiny",)))
        bad_image = (
            rng.choice((-1.0, float(shape[0]), 1e30, -math.ldexp(1, 40))) if rng.random() < 0.05 else None
        )
        view, fill, boxes = (
            rng.choice(VIEWS + VIEWS[:2] * 2),
            rng.choice(FILLS),
            rng.choice((0, 1, 2, 5, 5, 12)),
        )
        return Call(family, dtype, shape, view, fill, boxes, kinds, arguments, bad_image, rng.getrandbits(32))

    return [draw() for _ in range(count)]
