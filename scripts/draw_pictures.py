"""Draws the manual's pictures of windows and filters. What they show is worked out by flashpool."""

from pathlib import Path

import numpy as np
import skimage
from matplotlib import rcParams
from matplotlib.figure import Figure

from flashpool import ndimage, pool

PICTURES = Path(__file__).resolve().parent.parent / "docs" / "pictures"
PALE, BLUE = np.array([232, 232, 232]), np.array([0, 114, 178])


def cells(panel, title, shades, letters=()):
    """A grid whose shades run from 0 to 1."""
    colours = PALE + np.multiply.outer(shades, BLUE - PALE)
    panel.pcolormesh(colours / 255, edgecolors="white", linewidth=1.5)
    for (row, column), letter in np.ndenumerate(letters):
        colour = "white" if shades[row, column] else "black"
        panel.text(column + 0.5, row + 0.5, letter, ha="center", va="center", color=colour)
    panel.set(aspect="equal", title=title, ylim=(len(shades), 0))
    panel.set_axis_off()


def windows(figure):
    """A row for each window, with its elements in blue."""
    calls = {
        "(3,)": {},
        "(3,), stride=1": {"stride": 1},
        "(3,), stride=2, dilation=2": {"stride": 2, "dilation": 2},
    }
    figure.suptitle("Windows along 9 elements, one in each row", weight="bold")
    for panel, (title, options) in zip(figure.subplots(1, 3), calls.items(), strict=True):
        cells(panel, title, pool(np.eye(9), "sum", (3,), **options).T)
        panel.set_anchor("N")


def padding(figure):
    modes = "constant", "replicate", "reflect", "symmetric", "circular"
    figure.suptitle("padding_mode, with two elements on each side", weight="bold")
    for panel, mode in zip(figure.subplots(1, len(modes)), modes, strict=True):
        padded = pool(np.arange(1, 5), "max", (1,), 1, ((2, 2),), padding_mode=mode)
        cells(panel, mode, np.pad(np.ones((1, 4)), ((0, 0), (2, 2))), np.array(list("0abcd"))[padded[None]])


def stencils(figure):
    taps, point = np.arange(-3, 4), np.pad(np.ones((1, 1)), 4)
    bell = np.exp(-(taps**2) / 4)
    calls = {
        "kernel_size=(7, 7)": {"kernel_size": (7, 7)},
        "footprint=disk": {"footprint": taps**2 + taps[:, None] ** 2 <= 10},
        "weights=(bell, bell)": {"weights": (bell, bell)},
    }
    figure.suptitle("The taps of one window", weight="bold")
    for panel, (title, options) in zip(figure.subplots(1, 3), calls.items(), strict=True):
        cells(panel, title, pool(point, "sum", stride=1, padding="same", **options))


def draw_windows():
    figure = Figure(figsize=(8, 5.6), layout="constrained")
    parts = figure.subfigures(3, 1, height_ratios=(2.4, 1, 2.4))
    for draw, part in zip((windows, padding, stencils), parts, strict=True):
        draw(part)
    figure.savefig(PICTURES / "windows.svg", metadata={"Date": None, "Creator": None})


def draw_filters():
    coins, taps = skimage.data.coins(), np.arange(-35, 36)
    chance = np.random.default_rng(0).random(coins.shape)
    noisy = np.where(chance < 0.2, np.uint8(255) * (chance < 0.1), coins)
    cleaned = ndimage.median_filter(noisy, 5)
    stages = {
        "noise and uneven light": noisy,
        "after median_filter": cleaned,
        "after white_tophat": ndimage.white_tophat(cleaned, footprint=taps**2 + taps[:, None] ** 2 <= 35**2),
    }
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    for panel, (title, image) in zip(figure.subplots(1, 3), stages.items(), strict=True):
        panel.imshow(image, "gray")
        panel.set_title(title)
        panel.set_axis_off()
    figure.savefig(PICTURES / "filters.jpg", dpi=110)


if __name__ == "__main__":
    rcParams.update(
        {"font.size": 9, "axes.titlesize": 9, "svg.fonttype": "none", "svg.hashsalt": "flashpool"}
    )
    draw_windows()
    draw_filters()
