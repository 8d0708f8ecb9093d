"""Removes salt-and-pepper noise from a photograph with a median, and saves a before-and-after picture."""

import argparse
from pathlib import Path

import cv2
import numpy as np
import skimage
import torch
from PIL import Image
from scipy import ndimage
from timing import milliseconds

import flashpool

SIDE = 5
NOISY_SHARE = 0.25


def with_flashpool(pixels):
    """The (height, width, colours) array is read where it lies, and the result has the same layout."""
    planes = torch.from_numpy(pixels).permute(2, 0, 1)
    median = flashpool.pool(planes, "median", (SIDE, SIDE), 1, "same", padding_mode="replicate")
    return median.permute(1, 2, 0).numpy()


def with_opencv(pixels):
    return cv2.medianBlur(pixels, SIDE)


def with_scipy(pixels):
    return ndimage.median_filter(pixels, (SIDE, SIDE, 1), mode="nearest")


def add_noise(pixels):
    chance = np.random.default_rng(0).random((*pixels.shape[:2], 1))
    return np.where(chance < NOISY_SHARE, np.uint8(255) * (chance < NOISY_SHARE / 2), pixels)


def decibels(pixels, original):
    """The peak signal-to-noise ratio."""
    return 10 * np.log10(255**2 / np.mean((pixels.astype(float) - original) ** 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, default=Path(skimage.data_dir, "astronaut.png"))
    parser.add_argument("--output", type=Path, default=Path("denoise.png"))
    arguments = parser.parse_args()
    try:
        original = np.asarray(Image.open(arguments.image).convert("RGB"))
    except OSError as error:
        parser.error(str(error))

    noisy = add_noise(original)
    cleaned = with_flashpool(noisy)
    Image.fromarray(np.hstack([noisy, cleaned])).save(arguments.output)
    height, width, _ = original.shape
    print(f"Took the {SIDE}x{SIDE} median of a noisy {height}x{width} photograph: see {arguments.output}")
    before, after = decibels(noisy, original), decibels(cleaned, original)
    print(f"Signal over noise: {before:.1f} dB before, {after:.1f} dB after")

    ways = {"flashpool": with_flashpool, "OpenCV": with_opencv, "SciPy": with_scipy}
    times = milliseconds(*(lambda way=way: way(noisy) for way in ways.values()))
    for (name, way), time in zip(ways.items(), times, strict=True):
        print(f"{name:10}{time:8.2f} ms   {int((way(noisy) != cleaned).sum())} values differ")


if __name__ == "__main__":
    main()
