"""Medians, quantiles and modes on one thread, beside OpenCV, DIPlib, SciPy and tinybrain."""

import functools
import time

import numpy as np
import torch

import flashpool
from benchmarks.judging import Target, against, at_least, at_most
from benchmarks.kit import Benchmark, Custom
from benchmarks.suites.stencils import FILTER, ONE_THREAD, ball, opencv
from flashpool._bench import rows, timing
from flashpool._bench.results import FLOOR, OURS, Figure
from flashpool._bench.suites import grid
from flashpool._bench.trial import Trial, WrongResult

SLOW_SECONDS = 0.3
"""A peer that takes longer is timed only once."""
DTYPES = "uint8", "uint16", "float16", "int32", "float32", "int64", "float64"


def picture(shape, dtype):
    """Smooth, with shot noise, as some peers take longer the more a median changes."""
    waves = (np.sin(axis / (13 + 7 * number)) for number, axis in enumerate(np.ix_(*map(np.arange, shape))))
    light = np.random.default_rng(0).poisson(100 + 60 / len(shape) * sum(waves)) / 256
    is_integer = np.issubdtype(dtype, np.integer)
    return (light.clip(0, 0.99) * (np.iinfo(dtype).max if is_integer else 1)).astype(dtype)


def beside(name, call, dtype, draw, ours, peers, margin=0, unchecked=()):
    """`peers` gives each one as a function of an array. Within `margin` of an edge they may pad otherwise."""

    def row(setting):
        flashpool.set_num_threads(1)
        array, engines = draw(dtype), peers()
        trial = Trial(call, setting, [torch.from_numpy(array)], lambda _: torch.from_numpy(ours(array)))
        found, inside = ours(array), (slice(margin, -margin or None),) * array.ndim
        measured, racing = rows.start_row(name, trial, next(iter(engines))), {OURS: lambda: ours(array)}
        measured.excused.clear()
        for who, engine in engines.items():
            start = time.perf_counter()
            theirs = engine(array)
            measured.seconds[who] = time.perf_counter() - start
            if who not in unchecked and not np.array_equal(found[inside], theirs[inside]):
                raise WrongResult(f"flashpool differs from {who} on {call}")
            if measured.seconds[who] < SLOW_SECONDS:
                racing[who] = functools.partial(engine, array)
        measured.seconds |= timing.race(racing | {FLOOR: timing.host_floor(trial)})
        return measured

    return grid([Custom(name, row)], ONE_THREAD._replace(dtype=dtype))


def image(dtype):
    return picture((1024, 1024), dtype)


def square_median(side, array):
    return flashpool.pool(array, "median", (side, side), 1, "same", padding_mode="replicate")


def median_of_bytes(side):
    def peers():
        return {"OpenCV": functools.partial(opencv().medianBlur, ksize=side)}

    ours = functools.partial(square_median, side)
    return beside(f"median-{side}", f"{side}x{side} median, 1024x1024", "uint8", image, ours, peers)


def percentile(name, what, dtype, percent, footprint):
    def ours(array):
        quantile = {"q": percent / 100, "interpolation": "nearest"}
        return flashpool.pool(array, "quantile", footprint=footprint, **quantile, **FILTER)

    def peers():
        import diplib
        from scipy import ndimage

        diplib.SetNumberOfThreads(1)
        kernel = diplib.Kernel(diplib.Image(footprint))
        return {
            "SciPy": lambda array: ndimage.percentile_filter(array, percent, footprint=footprint),
            "DIPlib": lambda array: np.asarray(diplib.PercentileFilter(diplib.Image(array), percent, kernel)),
        }

    return beside(name, f"{what}, 1024x1024", dtype, image, ours, peers, margin=len(footprint) // 2)


def rolling_quantile():
    def ours(signal):
        return flashpool.pool(signal, "quantile", (101,), q=0.9, interpolation="nearest", **FILTER)

    def peers():
        from scipy import ndimage

        return {"SciPy": lambda signal: ndimage.percentile_filter(signal, 90, 101)}

    def draw(dtype):
        return np.random.default_rng(0).standard_normal(2_000_000, dtype)

    return beside("rolling", "rolling 0.9 quantile of 101, 2M", "float64", draw, ours, peers)


def mode_of_labels():
    """In Fortran's order, which tinybrain needs. It breaks ties in a way of its own."""

    def peers():
        import tinybrain
        from scipy import stats

        def in_scipy(labels):
            return stats.mode(labels.reshape(32, 2, 128, 2, 128, 2), axis=(1, 3, 5)).mode

        return {
            "SciPy": in_scipy,
            "tinybrain": lambda labels: tinybrain.downsample_segmentation(labels, (2, 2, 2))[0],
        }

    def draw(dtype):
        coarse = np.random.default_rng(0).integers(2**32, size=(10, 37, 37), dtype=dtype)
        return np.asfortranarray(coarse[np.ix_(*(np.arange(size) // 7 for size in (64, 256, 256)))])

    ours = functools.partial(flashpool.pool, reduce="mode", kernel_size=(2, 2, 2))
    return beside("mode", "mode of 2x2x2, 64x256x256", "uint32", draw, ours, peers, unchecked=["tinybrain"])


def growth():
    flashpool.set_num_threads(1)
    for dtype in DTYPES:
        array = image(dtype)
        seconds = timing.race({side: functools.partial(square_median, side, array) for side in (9, 11)})
        yield Figure(f"median of {dtype}", "11x11 over 9x9", seconds[11] / seconds[9], at_most(2.5))


BENCHMARK = Benchmark(
    "medians, quantiles and modes on one thread, beside OpenCV, DIPlib, SciPy and tinybrain",
    probes=[growth],
    targets=[
        Target(
            "medians of every odd size from 3 to 61",
            [entry for side in range(3, 62, 2) for entry in median_of_bytes(side)],
            each={against("OpenCV"): at_least(1)},
        ),
        Target(
            "median of a disk",
            percentile("disk", "median, disk of radius 7", "uint16", 50, ball(7, 2)),
            each={against("DIPlib"): at_least(20)},
        ),
        Target(
            "10th percentile",
            percentile("percentile", "10th percentile of 15x15", "float32", 10, np.ones((15, 15), bool)),
            each={against("DIPlib"): at_least(50)},
        ),
        # Twice the gain of sliding a set of ranks through a box, which was 72 on Zen 3 and 90 on Zen 5.
        Target(
            "median of 31x31",
            percentile("large-median", "31x31 median", "float32", 50, np.ones((31, 31), bool)),
            each={against("SciPy"): at_least(180)},
        ),
        Target("rolling quantile", rolling_quantile(), each={against("SciPy"): at_least(1.5)}),
        Target("mode", mode_of_labels(), each={against("tinybrain"): at_least(2)}),
    ],
)
