"""Cleans a thresholded photograph by closing and then opening it, and saves a before-and-after picture."""

import argparse
from pathlib import Path

import cv2
import numpy as np
import skimage
import torch
from PIL import Image
from timing import milliseconds
from torch.nn import functional

import flashpool

SIDE = 7
SQUARE = np.ones((SIDE, SIDE), np.uint8)


def with_flashpool(mask):
    def dilate(mask):
        return flashpool.max_pool2d(mask, SIDE, stride=1, padding="same")

    def erode(mask):
        return flashpool.min_pool2d(mask, SIDE, stride=1, padding="same")

    closed = erode(dilate(mask))
    return dilate(erode(closed))


def with_pytorch(mask):
    """PyTorch pools neither bools nor minima."""

    def dilate(mask):
        return functional.max_pool2d(mask, SIDE, stride=1, padding=SIDE // 2)

    closed = -dilate(-dilate(mask.float()))
    return dilate(-dilate(-closed)).bool()


def with_opencv(mask):
    closed = cv2.morphologyEx(mask[0].numpy().view(np.uint8), cv2.MORPH_CLOSE, SQUARE)
    return torch.from_numpy(cv2.morphologyEx(closed, cv2.MORPH_OPEN, SQUARE).view(bool))[None]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, default=Path(skimage.data_dir, "coins.png"))
    parser.add_argument("--output", type=Path, default=Path("morphology.png"))
    arguments = parser.parse_args()
    try:
        grey = np.asarray(Image.open(arguments.image).convert("L"))
    except OSError as error:
        parser.error(str(error))

    mask = torch.from_numpy(grey > skimage.filters.threshold_otsu(grey))[None]
    cleaned = with_flashpool(mask)
    Image.fromarray(torch.cat([mask[0], cleaned[0]], dim=1).numpy()).save(arguments.output)
    height, width = grey.shape
    print(f"Closed and opened a {height}x{width} mask with a {SIDE}x{SIDE} square: see {arguments.output}")

    ways = {"flashpool": with_flashpool, "OpenCV": with_opencv, "PyTorch": with_pytorch}
    times = milliseconds(*(lambda way=way: way(mask) for way in ways.values()))
    for (name, way), time in zip(ways.items(), times, strict=True):
        differing = int((way(mask) != cleaned).sum())
        print(f"{name:10}{time:8.2f} ms   {differing} pixels differ")


if __name__ == "__main__":
    main()
