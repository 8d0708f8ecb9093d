"""Cleans a thresholded photograph by closing and then opening it, and saves a before-and-after picture."""

import argparse
from pathlib import Path

import cv2
import numpy as np
import scipy.ndimage
import skimage
from PIL import Image
from timing import milliseconds

from flashpool import ndimage

SIDE = 7
SQUARE = np.ones((SIDE, SIDE), np.uint8)


def with_flashpool(mask):
    """Grey morphology keeps bools. Unlike the binary kind, it does not erode what touches the edge."""
    return ndimage.grey_opening(ndimage.grey_closing(mask, SIDE), SIDE)


def with_scipy(mask):
    return scipy.ndimage.grey_opening(scipy.ndimage.grey_closing(mask, SIDE), SIDE)


def with_opencv(mask):
    closed = cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_CLOSE, SQUARE)
    return cv2.morphologyEx(closed, cv2.MORPH_OPEN, SQUARE).view(bool)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, default=Path(skimage.data_dir, "coins.png"))
    parser.add_argument("--output", type=Path, default=Path("morphology.png"))
    arguments = parser.parse_args()
    try:
        grey = np.asarray(Image.open(arguments.image).convert("L"))
    except OSError as error:
        parser.error(str(error))

    mask = grey > skimage.filters.threshold_otsu(grey)
    cleaned = with_flashpool(mask)
    Image.fromarray(np.hstack([mask, cleaned])).save(arguments.output)
    height, width = grey.shape
    print(f"Closed and opened a {height}x{width} mask with a {SIDE}x{SIDE} square: see {arguments.output}")

    ways = {"flashpool": with_flashpool, "OpenCV": with_opencv, "SciPy": with_scipy}
    times = milliseconds(*(lambda way=way: way(mask) for way in ways.values()))
    for (name, way), time in zip(ways.items(), times, strict=True):
        differing = int((way(mask) != cleaned).sum())
        print(f"{name:10}{time:8.2f} ms   {differing} pixels differ")


if __name__ == "__main__":
    main()
