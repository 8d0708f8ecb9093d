"""`pool`, with every reduction, edge and kind of mask. The oracle lists each window's elements in a table."""

import itertools
import math
import random
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import flashpool
from flashpool._core.windows.reading import PADDING_MODES
from support import draw, reference, statistics
from support.comparing import compare, refusal
from support.tensors import FILLS, VIEWS, memory_of, strided, values

WHOLE = (*draw.INTEGERS, "uint16")
FAMILIES = {"pool_median": WHOLE, "pool": WHOLE}
REDUCTIONS = {
    "pool_median": ("median",),
    "pool": ("max", "min", "sum", "mean", "var", "std", "prod", "logsumexp"),
}
CALLS_FOR_EACH_WINDOW = 50
FAULTS = {
    "reduce": ("mane", None, 2),
    "kernel_size": (3, (), (0,), (2.0,), (2**64,), (1, 1, 1, 1)),
    "padding_mode": ("wrap", True),
    "mask": (1, "all"),
    "skip_nan": (1, None),
    "empty": ("nan", 1j),
    "correction": (-1, math.inf),
}


def _windows(sizes, keywords):
    """For each window, a row of its elements' indices in the plane. Rows are filled out with -1."""
    table = np.zeros((1, 1), np.int64)
    counts = []
    for axis in draw.sliding_axes(sizes, keywords):
        windows = statistics.axis_windows(*axis, keywords["ceil_mode"], keywords["padding_mode"])
        inner = np.array(list(itertools.zip_longest(*windows, fillvalue=-1))).T[None, :, None, :]
        outer = table[:, None, :, None]
        table = np.where((outer < 0) | (inner < 0), -1, outer * axis[0] + inner)
        table = table.reshape(len(table) * len(windows), -1)
        counts.append(len(windows))
    return torch.from_numpy(table), counts


def _selected(reduce, taps, counted):
    """The winners' values, and each tap's share of the gradient."""
    highest = math.inf if taps.is_floating_point() else torch.iinfo(taps.dtype).max
    is_nan, last = counted & taps.isnan(), (counted.sum(-1, keepdim=True) - 1).clamp(min=0)
    rank = {"min": 0 * last, "median": last // 2, "max": last}[reduce]
    wanted = taps.masked_fill(~counted, highest).sort().values.gather(-1, rank)
    winner = (counted & (taps == wanted)).int().argmax(-1, keepdim=True)
    # The median takes the first NaN, as `torch.median` does, and the others the last, as max pooling does.
    nans = is_nan.cumsum(-1) if reduce != "median" else is_nan.int()
    winner = torch.where(is_nan.any(-1, keepdim=True), nans.argmax(-1, keepdim=True), winner)
    return taps.gather(-1, winner), counted & (torch.arange(taps.shape[-1]) == winner), None


def _added(reduce, taps, counted, correction):
    """The results, each tap's share of the gradient, and the size of the terms that a result adds up."""
    count, terms = counted.sum(-1, keepdim=True), taps.masked_fill(~counted, 0)
    if reduce == "sum":
        return terms.sum(-1, keepdim=True), counted, terms.abs().sum(-1, keepdim=True)
    if reduce == "prod":
        factors = taps.masked_fill(~counted, 1)
        ones = torch.ones_like(factors[..., :1])
        before, after = (
            torch.cat([ones, each[..., :-1]], -1).cumprod(-1) for each in (factors, factors.flip(-1))
        )
        product = factors.prod(-1, keepdim=True)
        return product, before * after.flip(-1), product.abs()
    if reduce == "logsumexp":
        exponents = taps.double().masked_fill(~counted, -math.inf)
        total, largest = exponents.logsumexp(-1, keepdim=True), exponents.amax(-1, keepdim=True)
        shifted = exponents - largest
        shares = (shifted - shifted.nan_to_num(0, 0, -math.inf).logsumexp(-1, keepdim=True)).exp()
        return total, shares, 1 + total.abs()
    terms, count = terms.double(), count.double()
    if reduce == "mean":
        return terms.sum(-1, keepdim=True) / count, 1 / count, terms.abs().sum(-1, keepdim=True) / count
    pivots = terms.gather(-1, counted.int().argmax(-1, keepdim=True))
    distances = (terms - pivots).masked_fill(~counted, 0)
    distances = (distances - distances.sum(-1, keepdim=True) / count).masked_fill(~counted, 0)
    variance = distances.square().sum(-1, keepdim=True) / (count - correction)
    distances = distances.masked_fill(variance.isnan(), math.nan)
    if reduce == "var":
        return variance, 2 * distances / (count - correction), variance
    slopes = (distances / (count - correction) / variance.sqrt()).masked_fill(variance == 0, 0)
    return variance.sqrt(), slopes, variance.sqrt()


def _near_one(numbers):
    """Zeros and signs stay."""
    numbers = numbers.nan_to_num(0, 1, -1)
    return numbers.sign() * (numbers.double().sin() / 64).exp().to(numbers.dtype)


class Call(NamedTuple):
    shape: tuple
    dtype: str
    keywords: dict
    mask: tuple | None = None  # its shape
    view: str = "default"
    fill: str = "normal"
    seed: int = 0
    fault: tuple | None = None

    def check(self):
        rng, dtype, keywords = random.Random(self.seed), getattr(torch, self.dtype), self.keywords
        selects = keywords["reduce"] in ("max", "min", "median")
        fill = partial(values, dtype=dtype, fill=self.fill, rng=rng, extremes=selects)
        input, mask = strided(self.shape, self.view, rng, fill), None
        if keywords["reduce"] == "prod" and dtype.is_floating_point:
            # Whether a product leaves the range of floats on its way depends on the order of its factors.
            input = strided(self.shape, self.view, rng, lambda count: _near_one(fill(count)))
        if self.mask is not None:
            flags = partial(values, dtype=torch.bool, fill="normal", rng=rng)
            mask = strided(self.mask, rng.choice(VIEWS), rng, flags)
        if self.fault:
            refusal(flashpool.pool, {"input": input, **keywords, "mask": mask} | dict([self.fault]))
            return False
        memory, leaf = memory_of(input), input.detach().requires_grad_(dtype.is_floating_point)
        with torch.set_grad_enabled(rng.random() < 0.6):
            result = flashpool.pool(leaf, **keywords, mask=mask)
        self._compare(leaf, mask, result, selects)
        assert memory_of(input).equal(memory), "the input was changed"
        return True

    def _compare(self, leaf, mask, result, selects):
        keywords, rank = self.keywords, len(self.keywords["kernel_size"])
        table, counts = _windows(self.shape[-rank:], keywords)
        wide = leaf.detach().to(torch.float64 if leaf.is_floating_point() else torch.int64).flatten(-rank)
        valid = torch.ones(self.shape, dtype=torch.bool) if mask is None else mask.expand(self.shape)
        valid = valid.flatten(-rank) & ~(wide.isnan() & keywords["skip_nan"])
        taps, counted = wide[..., table], valid[..., table] & (table >= 0)
        reduce = _selected if selects else partial(_added, correction=keywords["correction"])
        expected, shares, size = reduce(keywords["reduce"], taps, counted)
        is_empty = counted.sum(-1, keepdim=True) <= keywords["correction"]
        expected = expected.masked_fill(
            is_empty, statistics.NEUTRAL.get(keywords["reduce"], keywords["empty"])
        )

        shape = (*self.shape[:-rank], *counts)
        of_integers = torch.int64 if keywords["reduce"] in ("sum", "prod") else torch.float32
        dtype = leaf.dtype if selects or leaf.is_floating_point() else of_integers
        error = 1e-11 if dtype == torch.float64 else 1e-5
        slack = error * size.reshape(shape) if dtype.is_floating_point and not selects else 0
        compare("values", result, expected.reshape(shape).to(dtype), slack)
        if not result.requires_grad:
            return

        # Small whole numbers keep the sums of a selection's gradient exact, in the padding as well.
        generator = torch.Generator().manual_seed(self.seed)
        upstream = torch.randint(2, shape, generator=generator).mul(2).sub(1).to(dtype)
        (gradient,) = torch.autograd.grad(result, leaf, upstream)
        flows = (shares != 0 if selects else counted) & ~is_empty
        terms = (shares * upstream.double().reshape(is_empty.shape)).masked_fill(~flows.expand(taps.shape), 0)
        total, size = (
            torch.zeros_like(wide).index_add(-1, table.clamp(min=0).flatten(), each.flatten(-2))
            for each in (terms.expand(taps.shape), terms.expand(taps.shape).abs())
        )
        # A padded copy's gradient is rounded before it is added up.
        error = max(error, torch.finfo(dtype).eps) if keywords["padding_mode"] else error
        slack = error * (size + (not selects)).view(self.shape)
        compare("gradient", gradient, total.view(self.shape).to(dtype), slack)


def _is_valid(sizes, keywords):
    axes = draw.sliding_axes(sizes, keywords)
    try:
        for axis in axes:
            reference.sliding_windows(*axis, keywords["ceil_mode"])
    except reference.Refused:
        return False
    reaches = ((taps - 1) * gap < size for size, taps, _, _, gap in axes)
    return keywords["padding_mode"] in (None, "replicate") or all(reaches)


def _options(rng, family):
    """What kernels are specialised on besides the window, and whether there is a mask."""
    reduce = rng.choice(REDUCTIONS[family])
    options = {"reduce": reduce, "skip_nan": rng.random() < 0.3}
    return options | {"correction": rng.choice((0, 1)) if reduce in ("var", "std") else 0}, rng.random() < 0.4


def _call(rng, dtype, window, options, masked, elements):
    rank, keywords = window
    geometry = draw.fit(rng, "max", rank, keywords, elements)
    if not geometry or 0 in geometry[0]:
        return None
    shape, keywords = geometry[0], geometry[1] | options
    keywords["padding_mode"] = rng.choice((None,) * 8 + PADDING_MODES[1:])
    keywords["empty"] = rng.choice((math.nan, -7.0)) if "float" in dtype else 1
    if not _is_valid(shape[-rank:], keywords):
        return None
    if rng.random() < 0.2:
        shape = (math.prod(shape[:-rank]), *shape[-rank:]) if rng.random() < 0.5 else (1, *shape)
    mask = tuple(rng.choice((size, size, 1)) for size in shape)[rng.choice((0, 0, 1)) :] if masked else None
    name = rng.choice(list(FAULTS))
    fault = (name, rng.choice(FAULTS[name])) if rng.random() < draw.FAULT_SHARE else None
    view, fill = rng.choice(VIEWS[:2] * 4 + VIEWS), rng.choice(FILLS[:4] * 4 + FILLS)
    return Call(shape, dtype, keywords, mask, view, fill, rng.getrandbits(24), fault)


def block(rng, family, dtype, count):
    calls = []
    while len(calls) < count:
        options, shared = _options(rng, family), draw.window(rng, "max")
        end = min(count, len(calls) + CALLS_FOR_EACH_WINDOW)
        while len(calls) < end:
            large = rng.random() < draw.LARGE_SHARE
            window, elements = (shared, draw.LARGE) if large else (draw.window(rng, "max"), draw.SMALL)
            calls += filter(None, [_call(rng, dtype, window, *options, elements)])
    return calls
