"""Quantiles and modes of windows by NumPy's sort, and a check of `pool` against them under one kernel."""

import math
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from flashpool import pool
from flashpool._cpu import choosing
from flashpool._engine import dispatch

NUMPY_MODES = {"replicate": "edge", "circular": "wrap"}


@contextmanager
def forced(kernel):
    dispatch.forget()
    try:
        with choosing.forcing(kernel):
            yield
    finally:
        dispatch.forget()


def noise(shape, dtype, generator, distinct):
    """With ties, both zeros, the ends of the dtype's range, and in floats a few NaNs."""
    if dtype == "bool":
        return generator.random(shape) < 0.5
    if "int" in dtype:
        limits = np.iinfo(dtype)
        palette = generator.integers(limits.min, limits.max, distinct, dtype, endpoint=True)
        palette[:2] = limits.min, limits.max
        return generator.choice(palette, shape)
    palette = generator.standard_normal(distinct)
    palette[:4] = 0.0, -0.0, math.inf, -math.inf
    values = torch.from_numpy(generator.choice(palette, shape)).to(getattr(torch, dtype))
    values = (values.float() if dtype == "bfloat16" else values).numpy()
    values.flat[generator.integers(values.size, size=2)] = math.nan
    return values


@dataclass
class Case:
    shape: tuple
    kernel: tuple
    dtype: str = "float32"
    keywords: dict = field(default_factory=dict)  # of `pool`, whose windows otherwise keep the shape
    density: float = 1  # of a random footprint
    mask: tuple | None = None  # its shape
    form: str = "dense"  # or "channels_last", "cropped" or "split", which is some of the channels last
    distinct: int = 200

    def _each(self, name, default):
        given = self.keywords.get(name, default)
        return given if isinstance(given, (tuple, list)) else (given,) * len(self.kernel)

    def _windows(self, array, fill, absent):
        """The taps of each window along the last axis."""
        rank, dilations = len(self.kernel), self._each("dilation", 1)
        extents = [(taps - 1) * dilation + 1 for taps, dilation in zip(self.kernel, dilations, strict=True)]
        modes = self._each("padding_mode", None)
        # Absent padding comes last, since a corner is absent if it is so along any axis.
        for axis in sorted(range(rank), key=lambda axis: modes[axis] is None):
            pair, mode = self.padding[axis], modes[axis]
            widths = [pair if each == array.ndim - rank + axis else (0, 0) for each in range(array.ndim)]
            if mode in (None, "constant"):
                array = np.pad(array, widths, constant_values=fill if mode else absent)
            else:
                array = np.pad(array, widths, NUMPY_MODES.get(mode, mode))
        windows = sliding_window_view(array, extents, tuple(range(-rank, 0)))
        windows = windows[..., *(slice(None, None, step) for step in (*self._each("stride", 1), *dilations))]
        return windows.reshape(*windows.shape[:-rank], -1)

    @property
    def padding(self):
        reaches = [
            (taps - 1) * step for taps, step in zip(self.kernel, self._each("dilation", 1), strict=True)
        ]
        same = [(reach // 2, reach - reach // 2) for reach in reaches]
        return [(each, each) if isinstance(each, int) else each for each in self._each("padding", same)]

    def _expected(self, values, valid, footprint):
        """The results, and the flat index of each one's winner or else -1."""
        keywords, fill = self.keywords, self.keywords.get("fill", 0)
        taps, counts = self._windows(values, fill, 0), self._windows(valid, True, False) & footprint.ravel()
        is_nan = counts & (taps != taps)
        counts = counts & ~is_nan if keywords.get("skip_nan") else counts
        count, is_nan = counts.sum(-1, keepdims=True), is_nan & counts
        ranked = np.take_along_axis(taps, np.lexsort((taps, ~counts)), -1)
        interpolation = keywords.get("interpolation", "linear" if "q" in keywords else "lower")
        position = (count.clip(1) - 1) * keywords.get("q", 0.5)
        if keywords.get("reduce") == "mode":
            ranks = np.arange(taps.shape[-1])
            starts = np.maximum.accumulate(np.where(ranked != np.roll(ranked, 1, -1), ranks, 0), -1)
            position = np.where(ranks < count, ranks - starts, -1).argmax(-1, keepdims=True)
        rounded = {"higher": np.ceil, "nearest": np.round}.get(interpolation, np.floor)
        result, higher = (
            np.take_along_axis(ranked, way(position).astype(int), -1) for way in (rounded, np.ceil)
        )
        is_winner = np.where(is_nan.any(-1, keepdims=True), is_nan, counts & (taps == result))
        if interpolation in ("linear", "midpoint"):
            lower, higher = result.astype(float), higher.astype(float)
            share = position % 1 if interpolation == "linear" else 0.5
            with np.errstate(invalid="ignore"):
                between = np.where(
                    np.isinf(lower) | np.isinf(higher), lower + higher, lower + (higher - lower) * share
                )
            result = np.where(lower == higher, lower, between)
        result = np.where(is_nan.any(-1, keepdims=True), math.nan, result) if is_nan.any() else result
        is_empty = count < keywords.get("min_count", 1)
        indices = self._windows(np.arange(values.size).reshape(values.shape), -1, -1)
        winners = np.take_along_axis(indices, is_winner.argmax(-1, keepdims=True), -1)
        return np.where(is_empty, result.dtype.type(1), result)[..., 0], np.where(is_empty, -1, winners)[
            ..., 0
        ]

    def _laid_out(self, tensor):
        channels = -len(self.kernel) - 1
        if self.form == "cropped":
            return torch.cat([tensor, tensor], -1)[..., : self.shape[-1]]
        if self.form == "dense":
            return tensor
        pixels = torch.cat([tensor.movedim(channels, -1)] * (1 + (self.form == "split")), -1).contiguous()
        return pixels[..., : self.shape[channels]].movedim(-1, channels)

    def check(self, seed=0, with_gradient=False):
        """Returns the names of the kernels that ran forward."""
        generator = np.random.default_rng(seed)
        values = noise(self.shape, self.dtype, generator, self.distinct)
        if self.keywords.get("skip_nan"):
            values[generator.random(self.shape) < 0.02] = math.nan
        mask = self.mask and generator.random(self.mask) < 0.7
        footprint = generator.random(self.kernel) < self.density
        footprint.flat[footprint.size // 2] = True
        valid = np.broadcast_to(True if mask is None else mask, self.shape)
        expected, winners = self._expected(values, valid, footprint)
        input = self._laid_out(torch.from_numpy(values).to(getattr(torch, self.dtype))).requires_grad_(
            with_gradient
        )
        keywords = {"reduce": "quantile" if "q" in self.keywords else "median", "stride": 1, "empty": 1}
        keywords |= self.keywords | {"padding": self.padding, "mask": self.mask and torch.from_numpy(mask)}
        with dispatch.recording() as ran:
            found = pool(input, kernel_size=self.kernel, footprint=torch.from_numpy(footprint), **keywords)
        rounded = torch.from_numpy(expected).to(found.dtype)
        torch.testing.assert_close(found.detach(), rounded, rtol=0, atol=0, equal_nan=True)
        if with_gradient:
            upstream = generator.integers(1, 4, expected.shape)
            (gradient,) = torch.autograd.grad(found, input, torch.from_numpy(upstream).to(found.dtype))
            routed = np.bincount(winners.ravel() + 1, upstream.ravel(), values.size + 1)[1:]
            assert np.array_equal(gradient.double().flatten(), routed)
        return {choice.kernel for choice in ran if choice.operation.value.startswith("pool")}
