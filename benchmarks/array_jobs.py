"""Jobs on NumPy arrays from microscopy, remote sensing and climate work, and each tool's way to do them."""

import functools
import importlib
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

import flashpool
from flashpool import moving, ndimage

OURS = "flashpool"


class Library:
    """It loads when first used, so that the suites can be listed without it."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, name):
        return getattr(importlib.import_module(self._name), name)


bottleneck, cv2, dip, flox = map(Library, ("bottleneck", "cv2", "diplib", "flox"))
numbagg, pandas, polars, tinybrain = map(Library, ("numbagg", "pandas", "polars", "tinybrain"))
scipy, stats, skimage, xarray = map(Library, ("scipy.ndimage", "scipy.stats", "skimage", "xarray"))


class Job(NamedTuple):
    """The engines start with flashpool and the usual tool, whose results must be equal everywhere.

    A peer has its own rules at the edge, so it is checked only `margin` elements inside.
    """

    name: str
    work: str
    dtype: str
    shape: tuple[int, ...]
    make: Callable  # the operands, from the shape and the dtype
    engines: Mapping[str, Callable]
    margin: int = 0
    tolerance: float = 0
    unchecked: Collection[str] = ()

    @property
    def call(self):
        return f"{self.work}, {self.dtype} {'x'.join(map(str, self.shape))}"

    def operands(self, times=1):
        return self.make((self.shape[0] * times, *self.shape[1:]), self.dtype)


def micrograph(shape, dtype):
    """A photograph of tissue, repeated to this size, with shot noise."""
    tissue = skimage.data.immunohistochemistry().mean(-1)
    rows, columns = (np.arange(size) % own for size, own in zip(shape[-2:], tissue.shape, strict=True))
    photons = np.random.default_rng(0).poisson(tissue[np.ix_(rows, columns)] * 8, shape)
    if dtype == "bool":
        return [photons > 1900]
    return [(np.minimum(photons // 8, 255) if dtype == "uint8" else photons).astype(dtype)]


def with_gaps(make):
    def gapped(shape, dtype):
        (array,) = make(shape, dtype)
        array[np.random.default_rng(1).random(shape, np.float32) < 0.1] = np.nan
        return [array]

    return gapped


def noise(shape, dtype):
    return [np.random.default_rng(0).standard_normal(shape, dtype)]


def blocks(shape, side):
    """Numbers from 1 for the cubes of this side."""
    places = np.ix_(*[np.arange(size) // side for size in shape])
    return 1 + np.ravel_multi_index(places, [-(-size // side) for size in shape])


def segmentation(shape, dtype):
    return [blocks(shape, 11).astype(dtype)]


def zones(shape, dtype):
    labels = blocks(shape, 29).astype(np.int32)
    return [*micrograph(shape, dtype), labels, np.arange(1, labels.max() + 1)]


def two_images(shape, dtype):
    (image,) = micrograph(shape, dtype)
    return [image, image + 40 * noise(shape, dtype)[0]]


def ball(radius, rank):
    return ((np.indices([2 * radius + 1] * rank) - radius) ** 2).sum(0) <= radius**2


def of_scipy(function, *arguments, **keywords):
    def by(module):
        return lambda *operands: getattr(module, function)(*operands, *arguments, **keywords)

    return {OURS: by(ndimage), "SciPy": by(scipy)}


def diplib(function, *arguments):
    """A tuple of sizes is a box, and an array a footprint."""

    def window(kind, each):
        if isinstance(each, tuple):
            return kind(list(each), "rectangular")
        return kind(dip.Image(each, None)) if isinstance(each, np.ndarray) else each

    def run(array):
        kind = dip.Kernel if function in ("MedianFilter", "PercentileFilter", "Uniform") else dip.SE
        return np.asarray(
            getattr(dip, function)(dip.Image(array, None), *[window(kind, each) for each in arguments])
        )

    return {"DIPlib": run}


def opencv_median(side):
    return {"OpenCV": lambda image: cv2.medianBlur(image, side)}


def opencv_box(image, side):
    return cv2.blur(image, (side, side), borderType=cv2.BORDER_REFLECT)


def opencv_gaussian(image):
    return cv2.GaussianBlur(image, (17, 17), 2, borderType=cv2.BORDER_REFLECT)


def opencv_gaussian_of_volume(volume):
    planes = np.empty_like(volume)
    for plane, result in zip(volume, planes, strict=True):
        cv2.GaussianBlur(plane, (17, 17), 2, result, borderType=cv2.BORDER_REFLECT)
    down = cv2.getGaussianKernel(17, 2, cv2.CV_32F)
    return cv2.filter2D(planes.reshape(len(volume), -1), -1, down, borderType=cv2.BORDER_REFLECT).reshape(
        volume.shape
    )


def skipping_nan(reduce, side, **keywords):
    keywords |= {"padding_mode": "symmetric", "skip_nan": True}
    return lambda image: flashpool.pool(image, reduce, (side, side), 1, "same", **keywords)


def normalized(box):
    def mean(image):
        is_there = image == image
        return box(np.where(is_there, image, 0), 15) / box(is_there.astype(image.dtype), 15)

    return mean


def bottleneck_median(image):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 2, "symmetric"), (5, 5))
    return bottleneck.nanmedian(windows.reshape(*image.shape, 25), -1)


def labelled(work, accessor=False):
    """Of a cube with names. xarray is as it installs, without bottleneck, numbagg or flox behind it."""

    def run(cube):
        importlib.import_module("flashpool.xarray")
        array = xarray.DataArray(cube, dims=("time", "y", "x"))
        with xarray.set_options(use_bottleneck=False, use_numbagg=False, use_flox=False):
            return work(array.flashpool if accessor else array).values

    return run


def of_xarray(work):
    return {OURS: labelled(work, accessor=True), "xarray": labelled(work)}


def rolling(reduce, shape, axis):
    def by(module):
        return lambda array: getattr(module, f"move_{reduce}")(array, 31, 20, axis)

    engines = {OURS: by(moving), "bottleneck": by(bottleneck)}
    if reduce in ("mean", "std"):
        engines["numbagg"] = lambda array: getattr(numbagg, f"move_{reduce}")(
            array, window=31, min_count=20, axis=axis
        )
    if (reduce, axis) == ("mean", 0):
        engines = {
            OURS: by(moving),
            "xarray": labelled(lambda cube: cube.rolling(time=31, min_periods=20).mean()),
        } | engines
    place = "first" if axis == 0 else "last"
    work = f"rolling {reduce} of 31, at least 20, {place} axis"
    unchecked = ["numbagg"] * (reduce == "std")  # Its deviation is always that of a sample.
    return Job(
        f"rolling-{reduce}-{place}", work, "float32", shape, with_gaps(noise), engines, 0, 1e-4, unchecked
    )


def zonal(function, reduce, **others):
    def of_flox(image, labels, index):
        return flox.groupby_reduce(image, labels, func=reduce, expected_groups=index)[0]

    def of_numbagg(image, labels, index):
        return getattr(numbagg, f"group_nan{reduce}")(
            image.ravel(), labels.ravel(), num_labels=len(index) + 1
        )[1:]

    engines = of_scipy(function) | {"flox": of_flox, "numbagg": of_numbagg} | others
    return Job(f"zonal-{reduce}", f"{reduce} of 5,041 zones", "float32", LARGE, zones, engines, 0, 1e-5)


def bincount_mean(image, labels, index):
    return np.bincount(labels.ravel(), image.ravel())[index] / np.bincount(labels.ravel())[index]


@functools.cache
def months(days):
    return (np.datetime64("2001-01-01") + np.arange(days)).astype("datetime64[M]").astype(np.int64) % 12


def xarray_monthly(cube):
    return cube.assign_coords(month=("time", months(len(cube)))).groupby("month").mean()


def scipy_mode(volume):
    depth, height, width = (size // 2 for size in volume.shape)
    cubes = volume.reshape(depth, 2, height, 2, width, 2).transpose(0, 2, 4, 1, 3, 5)
    return stats.mode(cubes.reshape(depth, height, width, 8), -1).mode


def similarity(box):
    """The mean structural similarity of two images, with sample variances, away from the edge."""

    def mean(first, second):
        one, other = box(first, 7), box(second, 7)
        product, squares = one * other, one * one + other * other
        covariance = box(first * second, 7) - product
        variances = box(first * first + second * second, 7) - squares
        luminance, contrast = (0.01 * 2048) ** 2, (0.03 * 2048) ** 2 * 48 / 49
        ratio = (
            (2 * product + luminance)
            * (2 * covariance + contrast)
            / ((squares + luminance) * (variances + contrast))
        )
        return ratio[3:-3, 3:-3].mean(dtype=float)

    return mean


SMALL, LARGE, VOLUME, CUBE = (1024, 1024), (2048, 2048), (32, 512, 512), (730, 90, 180)
DISK_7, DISK_15, BALL_5 = ball(7, 2), ball(15, 2), ball(5, 3)

# fmt: off
JOBS = [
    Job("maximum-15", "maximum of 15x15", "uint16", LARGE, micrograph, of_scipy("maximum_filter", 15) | {
        "OpenCV": lambda image: cv2.dilate(image, np.ones((15, 15), np.uint8)),
    }),
    Job("top-hat", "top-hat, disk of radius 15", "uint16", SMALL, micrograph,
        of_scipy("white_tophat", footprint=DISK_15) | diplib("Tophat", DISK_15) | {
        "OpenCV": lambda image: cv2.morphologyEx(image, cv2.MORPH_TOPHAT, DISK_15.view(np.uint8)),
    }, 30),
    Job("dilation-ball", "dilation, ball of radius 5", "bool", (32, 256, 256), micrograph,
        of_scipy("binary_dilation", BALL_5) | diplib("Dilation", BALL_5), 5),
    Job("median-3", "median of 3x3", "uint8", LARGE, micrograph,
        of_scipy("median_filter", 3) | opencv_median(3), 1),
    Job("median-5", "median of 5x5", "float32", LARGE, micrograph,
        of_scipy("median_filter", 5) | opencv_median(5), 2),
    Job("median-3x3x3", "median of 3x3x3", "uint16", VOLUME, micrograph,
        of_scipy("median_filter", 3) | diplib("MedianFilter", (3, 3, 3)), 1),
    Job("median-31-uint8", "median of 31x31", "uint8", SMALL, micrograph,
        of_scipy("median_filter", 31) | opencv_median(31), 15),
    Job("median-31", "median of 31x31", "float32", SMALL, micrograph,
        of_scipy("median_filter", 31) | diplib("MedianFilter", (31, 31)), 15),
    Job("median-disk", "median, disk of radius 7", "uint16", SMALL, micrograph,
        of_scipy("median_filter", footprint=DISK_7) | diplib("MedianFilter", DISK_7), 7),
    Job("percentile-15", "10th percentile of 15x15", "float32", SMALL, micrograph,
        of_scipy("percentile_filter", 10, 15) | diplib("PercentileFilter", 10, (15, 15)), 7),
    Job("mean-15", "mean of 15x15", "float32", LARGE, micrograph,
        of_scipy("uniform_filter", 15) | {"OpenCV": lambda image: opencv_box(image, 15)}, 0, 1e-5),
    Job("mean-9x9x9", "mean of 9x9x9", "float32", VOLUME, micrograph,
        of_scipy("uniform_filter", 9) | diplib("Uniform", (9, 9, 9)), 4, 1e-5),
    Job("gaussian", "Gaussian, sigma 2", "float32", LARGE, micrograph,
        of_scipy("gaussian_filter", 2) | {"OpenCV": opencv_gaussian}, 0, 1e-5),
    Job("gaussian-volume", "Gaussian, sigma 2", "float32", VOLUME, micrograph,
        of_scipy("gaussian_filter", 2) | {"OpenCV": opencv_gaussian_of_volume}, 0, 1e-5),
    Job("mean-15-nan", "mean of 15x15, skipping NaN", "float32", SMALL, with_gaps(micrograph), {
        OURS: skipping_nan("mean", 15),
        "SciPy": normalized(lambda image, side: scipy.uniform_filter(image, side)),
        "OpenCV": normalized(opencv_box),
    }, 0, 1e-5),
    Job("median-5-nan", "median of 5x5, skipping NaN", "float32", SMALL, with_gaps(micrograph), {
        OURS: skipping_nan("median", 5, interpolation="midpoint"),
        "SciPy": lambda image: scipy.vectorized_filter(image, np.nanmedian, size=5, batch_memory=2**26),
        "bottleneck": bottleneck_median,
    }),
    *(rolling(reduce, shape, axis) for shape, axis in [(CUBE, 0), ((16200, 730), -1)]
      for reduce in ("mean", "std", "max", "median")),
    Job("rolling-quantile", "rolling 0.9 quantile of 101", "float64", (2_000_000,), noise, {
        OURS: lambda signal: moving.move_quantile(signal, 101, 0.9),
        "pandas": lambda signal: pandas.Series(signal).rolling(101).quantile(0.9).to_numpy(),
        "SciPy": lambda signal: scipy.percentile_filter(signal, 90, 101, origin=50),
        "polars": lambda signal: polars.Series(signal).rolling_quantile(0.9, "linear", 101).to_numpy(),
    }, 100, 1e-12),
    Job("axis-quantile", "0.9 quantile of the first axis, skipping NaN", "float32", (24, 128, 128),
        with_gaps(noise), {
        OURS: lambda cube: flashpool.pool(cube, "quantile", (None,), dim=0, q=0.9, skip_nan=True)[0],
        "xarray": labelled(lambda cube: cube.quantile(0.9, "time")),
        "numbagg": lambda cube: numbagg.nanquantile(cube, 0.9, axis=0),
    }, 0, 1e-5),
    Job("coarsen", "coarsen by 4x4, mean", "float32", (24, 720, 1440), with_gaps(noise),
        of_xarray(lambda cube: cube.coarsen(y=4, x=4).mean()), 0, 1e-5),
    Job("mode", "mode of 2x2x2", "uint32", (64, 256, 256), segmentation, {
        OURS: lambda volume: flashpool.pool(volume, "mode", (2, 2, 2)),
        "SciPy": scipy_mode,
        "tinybrain": lambda volume: tinybrain.downsample_segmentation(volume.T, (2, 2, 2))[0].T,
    }, unchecked=["tinybrain"]),  # Of several modes it takes the first.
    zonal("mean", "mean", bincount=bincount_mean),
    zonal("maximum", "max"),
    Job("monthly-mean", "monthly mean, skipping NaN", "float32", CUBE, with_gaps(noise), {
        OURS: lambda cube: flashpool.segment_pool(cube, months(len(cube)), "mean", skip_nan=True),
        "xarray": labelled(xarray_monthly),
        "flox": lambda cube: flox.groupby_reduce(cube.T, months(len(cube)), func="nanmean")[0].T,
    }, 0, 1e-5),
    Job("ssim", "SSIM under a 7x7 box", "float32", LARGE, two_images, {
        OURS: similarity(ndimage.uniform_filter),
        "scikit-image": lambda *images: skimage.metrics.structural_similarity(*images, data_range=2048),
        "OpenCV": similarity(opencv_box),
    }, 0, 1e-4),
]
# fmt: on
