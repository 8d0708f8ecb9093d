"""Calls of `segment_pool`, forward and backward, of which a few have a wrong entry."""

import math
from typing import NamedTuple

import torch

import flashpool
from support import segments

FAMILIES = {"segment_pool": ("uint8", "int16", "int32", "int64")}
WIDTHS = [(), (1,), (2,), (3,), (2, 2), (5,), (8,), (16,), (17,), (2, 3, 4), (64,), (100,), (300,)]


class Call(NamedTuple):
    dtype: str
    reduce: str
    rows: int
    row_shape: tuple
    items: int | None  # None is no gather
    size: int
    shape: str  # of the segments' sizes
    in_order: bool
    weighted: bool
    correction: float
    index_dtype: str
    fill: str
    strided: bool
    spoiled: bool
    seed: int

    def _numbers(self, generator, *shape):
        dtype = getattr(torch, self.dtype)
        if not dtype.is_floating_point:
            return torch.randint(-100 * dtype.is_signed, 100, shape, generator=generator).to(dtype)
        numbers = torch.randn(shape, generator=generator, dtype=torch.float64)
        if self.reduce == "prod":  # A long product must stay in range. Ties then hold zeros too.
            numbers = numbers.clamp(-1, 1) if self.fill == "ties" else numbers.sign() * (numbers / 64).exp()
        if self.fill == "special":
            for special in (math.nan, math.inf, -math.inf):
                numbers[torch.rand(shape, generator=generator) < 0.03] = special
        return (numbers.round() if self.fill == "ties" else numbers).to(dtype)

    def _refused(self, generator, input, guides):
        name = sorted(guides)[self.seed % len(guides)]
        at = int(torch.randint(len(guides[name]), (), generator=generator))
        guides[name][at] = (-1, 2**31 - 1, -(2**31))[self.seed % 3]
        try:
            flashpool.segment_pool(input, reduce=self.reduce, size=self.size, **guides)
        except IndexError as error:
            assert f"{name}[" in str(error), error
            return False
        raise AssertionError(f"{name}[{at}] was not refused")

    def check(self):
        generator, items = (
            torch.Generator().manual_seed(self.seed),
            self.rows if self.items is None else self.items,
        )
        input = self._numbers(generator, self.rows, 1 + self.strided, *self.row_shape)[:, 0]
        index = segments.draw_index(generator, items, self.size, self.shape)
        index = index.sort().values if self.in_order else index
        guides = {"offsets": segments.offsets_of(index, self.size)} if self.in_order else {"index": index}
        if self.items is not None:
            guides["gather"] = segments.draw_index(generator, items, self.rows, self.shape)
        guides = {name: guide.to(getattr(torch, self.index_dtype)) for name, guide in guides.items()}
        if self.spoiled and items:
            return self._refused(generator, input, guides)
        varying = [input, self._numbers(generator, items)] if self.weighted else [input]
        floats, selects = input.is_floating_point(), self.reduce in ("max", "min")
        ours = [each.requires_grad_(floats) for each in varying]
        wide = [
            each.detach().to(torch.float64 if floats else torch.int64).requires_grad_(floats)
            for each in varying
        ]

        def run(input, weights=None, **options):
            options |= {"size": self.size, "weights": weights, "correction": self.correction}
            return flashpool.segment_pool(input, reduce=self.reduce, **guides, **options)

        expected, winners = segments.segment_pool(
            wide[0],
            index,
            self.reduce,
            self.size,
            guides.get("gather"),
            *wide[1:],
            correction=self.correction,
        )
        pooled = run(*ours)
        assert pooled.dtype == (input.dtype if floats or selects else torch.int64)
        self._compare(pooled, expected, exact=selects or not floats)
        if selects:
            self._compare(run(input.detach()), expected, exact=True)
            assert torch.equal(run(input.detach(), return_indices=True)[1], winners)
        # Autograd makes NaN of an infinity times zero where the definition has none.
        if floats and expected.requires_grad and (selects or self.fill != "special"):
            upstream = torch.randn(pooled.shape, generator=generator).to(pooled.dtype)
            right = torch.autograd.grad(expected, wide, upstream.double())
            for pair in zip(torch.autograd.grad(pooled, ours, upstream), right, strict=True):
                self._compare(*pair, exact=False)
        return True

    def _compare(self, result, expected, exact):
        expected, rounding, slack = expected.detach(), 0, 0
        if not exact and expected.numel():
            largest = float(expected.nan_to_num(0, 0, 0).abs().max())
            rounding = torch.finfo(result.dtype).eps
            slack = (1e-11 if result.dtype is torch.float64 else 1e-5) * max(largest, 10)
        torch.testing.assert_close(
            result, expected.to(result.dtype), rtol=rounding, atol=slack, equal_nan=True
        )


def _draw(rng, dtype):
    floats = getattr(torch, dtype).is_floating_point
    reduce = rng.choice(segments.REDUCTIONS if floats else ("sum", "prod", "max", "min"))
    return Call(
        dtype,
        reduce,
        rows=rng.choice([1, 2, 7, 40, 400]),
        row_shape=rng.choice(WIDTHS),
        items=rng.choice([None, None, None, 0, 1, 50, 159, 160, 700]),
        size=rng.choice([1, 2, 9, 60]),
        shape=rng.choice(segments.SHAPES),
        in_order=rng.random() < 0.4,
        weighted=reduce in ("sum", "mean") and rng.random() < 0.5,
        correction=rng.choice([0, 1, 2.5]) if reduce in ("var", "std") else 0,
        index_dtype=rng.choice(["int32", "int64"]),
        fill=rng.choice(["normal", "normal", "ties", "special"]),
        strided=rng.random() < 0.2,
        spoiled=rng.random() < 0.08,
        seed=rng.randrange(2**31),
    )


def block(rng, family, dtype, count):
    return [_draw(rng, dtype) for _ in range(count)]
