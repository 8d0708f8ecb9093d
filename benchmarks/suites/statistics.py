"""Medians, rolling deviations and means with gaps, beside what people use for them today."""

import math
import warnings

import numpy as np
import torch
import torch.nn.functional as F

import flashpool
from benchmarks.judging import OVER_FLOOR, Target, against, at_least, at_most
from benchmarks.kit import Benchmark, Lineup, contest
from flashpool._bench.results import OURS, Setting
from flashpool._bench.suites import grid

INFERENCE, TRAINING = Setting(), Setting(mode="training")


def distinct(*shape):
    """Noise in which no two elements are equal, since engines differ in which of them gets the gradient."""
    count = math.prod(shape)
    return (torch.randperm(count) / count - 0.5).view(shape)


def image_median(side):
    """The edge is repeated, which is OpenCV's only rule. OpenCV is given its own layout, (H, W, C)."""

    def unfolded(image):
        padded = F.pad(image, [side // 2] * 4, mode="replicate")
        return padded.unfold(1, side, 1).unfold(2, side, 1).flatten(3).median(-1).values

    def ours(image):
        return flashpool.pool(image, "median", (side, side), 1, "same", padding_mode="replicate")

    def lineup(setting):
        image, engines = distinct(3, 512, 512), {OURS: ours, "unfolding": unfolded}
        if setting.mode == "inference":
            import cv2

            pixels = image.permute(1, 2, 0).contiguous().numpy()
            engines["OpenCV"] = lambda _: torch.from_numpy(cv2.medianBlur(pixels, side)).permute(2, 0, 1)
        return Lineup([image], engines)

    return contest(f"median-{side}x{side}", f"{side}x{side} median of 3x512x512", lineup)


def rolling(reduce, length, shape, unfolded):
    """bottleneck also gives a result where the window is still filling, which is cut off."""

    def lineup(setting):
        engines = {
            OURS: lambda signal: flashpool.pool(signal, reduce, (length,), 1),
            "unfolding": lambda signal: unfolded(signal.unfold(-1, length, 1)),
        }
        if setting.mode == "inference":
            import bottleneck

            moving = getattr(bottleneck, f"move_{reduce}")
            engines["bottleneck"] = lambda x: torch.from_numpy(moving(x.numpy(), length))[..., length - 1 :]
        return Lineup([distinct(*shape)], engines)

    return contest(f"{reduce}-{length}", f"{reduce} of {length} along {'x'.join(map(str, shape))}", lineup)


def block_mean(name, gaps, mask_shape=None):
    """30% of the elements are NaN, or else are left out by a mask of this shape."""

    def in_numpy(grid, mask=None):
        blocks = grid.numpy().reshape(8, 180, 4, 360, 4)
        with warnings.catch_warnings(action="ignore"):  # Some block may have nothing left.
            if mask is None:
                return torch.from_numpy(np.nanmean(blocks, (2, 4)))
            return torch.from_numpy(blocks.mean((2, 4), where=mask.numpy().reshape(-1, *blocks.shape[1:])))

    def ours(grid, mask=None):
        return flashpool.pool(grid, "mean", (4, 4), mask=mask, skip_nan=mask is None)

    def lineup(setting):
        grid = torch.randn(8, 720, 1440)
        kept = torch.rand(mask_shape or grid.shape) >= 0.3
        operands = [grid, kept] if mask_shape else [grid.masked_fill(~kept, math.nan)]
        return Lineup(operands, {OURS: ours, "NumPy": in_numpy})

    return contest(name, f"4x4 block mean of 8x720x1440, {gaps}", lineup)


IMAGES = [image_median(3), image_median(5)]
SIGNAL = rolling("median", 7, (10, 100, 1500), lambda windows: windows.median(-1).values)
DEVIATION = rolling("std", 20, (500, 4000), lambda windows: windows.std(-1, correction=0))
BLOCKS = [
    block_mean("mean-skip-nan", "30% NaN"),
    block_mean("mean-masked", "30% masked", (8, 720, 1440)),
    block_mean("mean-shared-mask", "one mask for all planes", (720, 1440)),
]

BENCHMARK = Benchmark(
    "medians, rolling deviations and block means with gaps, beside OpenCV, bottleneck and unfolding",
    targets=[
        Target("3x3 and 5x5 median", grid(IMAGES, INFERENCE), each={against("OpenCV"): at_least(1.5)}),
        Target("median of 7", grid([SIGNAL], INFERENCE), each={against("bottleneck"): at_least(10)}),
        Target("median", grid([*IMAGES, SIGNAL], TRAINING), each={against("unfolding"): at_least(30)}),
        Target("rolling deviation", grid([DEVIATION], INFERENCE), each={against("bottleneck"): at_least(2)}),
        Target("block mean with gaps", grid(BLOCKS, INFERENCE), each={OVER_FLOOR: at_most(1.5)}),
    ],
)
