"""`segment_pool` with all its arguments by its definition, in NumPy, and calls to hold against it."""

import math
import os
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

import flashpool
from support.windows_in_numpy import NEUTRAL, reduce_rows

REDUCTIONS = ("sum", "mean", "max", "min", "var", "std", "prod", "logsumexp", "median", "quantile", "mode")
INTERPOLATIONS = ("linear", "lower", "higher", "nearest", "midpoint")
INTEGERS = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")


@np.errstate(all="ignore")
def segment_pool(
    input, index, reduce, *, size, dim=0, gather=None, weights=None, q=None, interpolation=None, mask=None,
    skip_nan=False, min_count=None, empty=0, correction=0,
):  # fmt: skip
    """An array of objects, so that no integer is rounded, and the first item that equals each of them."""
    valid, input = np.moveaxis(~np.ma.getmaskarray(input), dim, 0), np.moveaxis(np.ma.getdata(input), dim, 0)
    results, winners = (
        np.empty((size, *input.shape[1:]), object),
        np.full((size, *input.shape[1:]), len(index)),
    )
    for segment in range(size):
        items = np.flatnonzero((index == segment) & (True if mask is None else mask))
        rows = items if gather is None else gather[items]
        for place in np.ndindex(input.shape[1:]):
            elements = input[(rows, *place)]
            counts = valid[(rows, *place)] & ((elements == elements) | (not skip_nan))
            if counts.sum() < (min_count or 0) or not (counts.any() or reduce in NEUTRAL):
                results[(segment, *place)] = empty
                continue
            elements = elements[counts]
            if weights is not None:
                elements = elements.astype(float) * weights[(items[counts], *place[: weights.ndim - 1])]
            (result,) = reduce_rows(reduce, elements[None], None, q, interpolation, correction, empty)
            results[(segment, *place)] = result
            equal = np.flatnonzero((elements == result) | (elements != elements))
            if len(equal):
                is_last = result != result and reduce in ("max", "min")
                winners[(segment, *place)] = items[counts][equal[-1 if is_last else 0]]
    return np.moveaxis(results, 0, dim), np.moveaxis(winners, 0, dim)


class Case(NamedTuple):
    reduce: str = "mean"
    shape: tuple = (60, 19)
    dim: int = 0
    size: int = 7
    dtype: str = "float32"
    layout: str = "dense"  # or "gaps", "reversed" (Fortran's order), "backwards" or "broadcast"
    order: str = "any"  # or "sorted", or "offsets"
    index_dtype: str = "int64"
    items: int | None = None  # None is no gather
    weighted_axes: int | None = None
    masked: bool = False
    masked_array: bool = False
    nans: bool = False
    options: tuple = ()  # pairs of a keyword and its value
    seed: int = 0

    def _numbers(self, generator, shape):
        if self.dtype == "bool":
            return generator.random(shape) < 0.7
        if self.dtype in INTEGERS:
            limits, small = np.iinfo(self.dtype), self.reduce in ("prod", "logsumexp")
            choices = generator.integers(*((0, 3) if small else (limits.min, limits.max)), 9, self.dtype)
            return generator.choice(choices, shape)
        numbers = generator.normal(size=shape)
        if self.reduce == "prod":
            numbers = np.sign(numbers) * np.exp(numbers / 64)
        numbers = (numbers * 2).round() if self.reduce == "mode" or self.seed % 3 == 1 else numbers
        return (np.sign(numbers) if self.reduce == "prod" and self.seed % 3 == 1 else numbers).astype(
            self.dtype
        )

    def _input(self, generator):
        input = self._numbers(generator, self.shape)
        if self.nans:
            input[generator.random(self.shape) < 0.1] = math.nan
        if self.layout == "gaps":
            room = np.zeros([2 * size + 1 for size in self.shape], self.dtype)
            view = room[tuple(slice(1, 1 + size * step, step) for size, step in self._steps(generator))]
            view[...] = input
            return view
        if self.layout == "broadcast":
            return np.broadcast_to(input[..., :1], self.shape)
        return {"reversed": np.asfortranarray(input), "backwards": np.flip(input)}.get(self.layout, input)

    def _steps(self, generator):
        return zip(self.shape, generator.integers(1, 3, len(self.shape)), strict=True)

    def draw(self):
        """The input, the index, and the keywords."""
        generator, rows = np.random.default_rng(self.seed), self.shape[self.dim]
        input, items = self._input(generator), rows if self.items is None else self.items
        index = (generator.random(items) ** 3 * self.size).astype(int)
        index = index if self.order == "any" else np.sort(index)
        keywords = {"size": self.size, "dim": self.dim, **dict(self.options)}
        if self.items is not None:
            keywords["gather"] = generator.integers(rows, size=items)
        if self.weighted_axes is not None:
            row = np.delete(self.shape, self.dim)[: self.weighted_axes]
            keywords["weights"] = generator.normal(size=(items, *row)).astype(self.dtype)
        if self.masked:
            keywords["mask"] = mask = generator.random(items) < 0.7
            for name in keywords.keys() & {"gather", "weights"}:
                keywords[name][~mask] = -1 if name == "gather" else math.nan
            index = index if self.order == "offsets" else np.where(mask, index, -1)
        if self.masked_array:
            input = np.ma.MaskedArray(input, generator.random(self.shape) < 0.3)
        return input, index, keywords

    def guides(self, index):
        if self.order == "offsets":
            return {"offsets": np.searchsorted(index, np.arange(self.size + 1)).astype(self.index_dtype)}
        return {"index": index.astype(self.index_dtype)}

    @property
    def selects(self):
        default = "linear" if self.reduce == "quantile" else "lower"
        is_element = dict(self.options).get("interpolation", default) not in ("linear", "midpoint")
        return self.reduce in ("max", "min", "median", "quantile", "mode") and is_element

    def _compare(self, found, expected):
        found = np.asarray(found.detach() if torch.is_tensor(found) else found)
        assert found.shape == expected.shape
        if self.selects or found.dtype.kind != "f":
            np.testing.assert_array_equal(found, expected.astype(found.dtype))
            return
        with np.errstate(over="ignore"):
            expected = expected.astype(float).astype(found.dtype)
        scale = float(np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(initial=1))
        tolerance = max(16 * np.finfo(found.dtype).eps, 1e-12)  # Nothing wider holds a long sum of float64.
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)

    def check(self):
        """On an array, and on a tensor by our kernels and by PyTorch's, whose gradients must then agree."""
        input, index, keywords = self.draw()
        expected, winners = segment_pool(input, index, self.reduce, **keywords)
        keywords |= self.guides(index) | {"reduce": self.reduce}
        self._compare(flashpool.segment_pool(input, **keywords), expected)
        if self.masked_array or self.layout == "backwards":
            if self.selects:
                assert (flashpool.segment_pool(input, **keywords, return_indices=True)[1] == winners).all()
            return
        ours = self._on_tensors(input, keywords, expected, winners)
        with mock.patch.dict(os.environ, FLASHPOOL_BACKEND="torch"):
            theirs = self._on_tensors(input, keywords, expected, winners)
        for one, other in zip(ours, theirs, strict=True):
            tolerance = 64 * torch.finfo(one.dtype).eps * float(other.nan_to_num(0, 0, 0).abs().max() + 1)
            torch.testing.assert_close(one, other, rtol=0, atol=tolerance, equal_nan=True)

    def _on_tensors(self, input, keywords, expected, winners):
        if self.layout == "broadcast":
            input = torch.from_numpy(input[..., :1].copy()).expand(self.shape)
        keywords = {
            name: torch.from_numpy(each) if isinstance(each, np.ndarray) else each
            for name, each in (keywords | {"input": input}).items()
        }
        varying = [keywords[name] for name in ("input", "weights") if name in keywords]
        varying = [each.requires_grad_() for each in varying if each.is_floating_point()]
        pooled = flashpool.segment_pool(**keywords, return_indices=self.selects)
        if self.selects:
            pooled, found = pooled
            np.testing.assert_array_equal(found, winners)
        self._compare(pooled, expected)
        # Beside a NaN that counts, which other elements get NaN is not defined.
        if not varying or (self.nans and not keywords.get("skip_nan") and not self.selects):
            return ()
        upstream = torch.randn(pooled.shape, generator=torch.Generator().manual_seed(0)).to(pooled.dtype)
        return torch.autograd.grad(pooled, varying, upstream)


def draw_case(rng):
    reduce = rng.choice(REDUCTIONS)
    dtype = rng.choice(["float32", "float32", "float64", "float16", rng.choice([*INTEGERS, "bool"])])
    row = rng.choice([(), (), (3,), (4,), (7,), (16,), (37,), (2, 8), (3, 5), (2, 3, 4), (2, 1, 2), (4, 16)])
    dim, is_float = rng.randint(0, len(row)), dtype.startswith("float")
    rows = rng.choice([1, 9, 70, 70, 500, 500, 9000 if len(row) < 2 else 100])
    options = {"skip_nan": True} if rng.random() < 0.3 else {}
    options |= {"min_count": rng.choice([1, 3, 20])} if rng.random() < 0.25 else {}
    options |= {"empty": 1} if rng.random() < 0.3 else {}
    options |= {"q": rng.choice([0, 0.1, 0.5, 0.75, 1])} if reduce == "quantile" else {}
    if reduce in ("quantile", "median"):
        options["interpolation"] = rng.choice(INTERPOLATIONS[1:4] if dtype == "bool" else INTERPOLATIONS)
    options |= {"correction": 1} if reduce in ("var", "std") and rng.random() < 0.5 else {}
    order, masked = rng.choice(["any", "any", "sorted", "offsets"]), rng.random() < 0.3
    is_weighted = is_float and reduce in ("sum", "mean") and rng.random() < 0.7
    return Case(
        reduce,
        (*row[:dim], rows, *row[dim:]),
        dim - rng.choice([0, len(row) + 1]),
        rng.choice([1, 3, 20, 100]),
        dtype,
        rng.choice(["dense", "dense", "dense", "gaps", "gaps", "reversed", "backwards", "broadcast"]),
        order,
        rng.choice(["int64", "int64", rng.choice(INTEGERS[2 * (order == "offsets") :])]),
        rng.choice([None, None, 5, 400]),
        rng.randint(0, len(row)) if is_weighted else None,
        masked,
        rng.random() < 0.1,
        is_float and rng.random() < (0.9 if "skip_nan" in options else 0.2),
        tuple(options.items()),
        rng.randrange(2**31),
    )
