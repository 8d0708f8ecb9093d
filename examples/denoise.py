"""Removes salt-and-pepper noise from a photograph with a median, and saves a before-and-after picture."""

import argparse
from pathlib import Path

import cv2
import numpy as np
import scipy.ndimage
import skimage
from PIL import Image
from timing import milliseconds

from flashpool import ndimage

SIDE = 5
NOISY_SHARE = 0.25


def with_flashpool(pixels):
    """The (height, width, colours) array is read where it lies, and the result has the same layout."""
    return ndimage.median_filter(pixels, SIDE, mode="nearest", axes=(0, 1))


def with_opencv(pixels):
    return cv2.medianBlur(pixels, SIDE)


def with_scipy(pixels):
    return scipy.ndimage.median_filter(pixels, SIDE, mode="nearest", axes=(0, 1))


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
