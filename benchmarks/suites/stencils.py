"""Footprints and weights, on one thread, beside OpenCV, DIPlib and pytorch-msssim."""

import numpy as np
import torch

import flashpool
from benchmarks.judging import Quantity, Target, against, at_least, at_most
from benchmarks.kit import Benchmark, Lineup, contest
from flashpool._bench.results import OURS, Setting
from flashpool._bench.suites import grid

ONE_THREAD = Setting(one_thread=True)
FILTER = {"stride": 1, "padding": "same", "padding_mode": "symmetric"}
KEPT = Quantity("kept, over the peer's", lambda row: row.bytes_kept[OURS] / row.bytes_kept[row.baseline])


def ball(radius, rank):
    return sum(each**2 for each in np.ix_(*[np.arange(-radius, radius + 1)] * rank)) <= radius**2


def opencv():
    import cv2

    cv2.setNumThreads(1)
    return cv2


def on_arrays(name, call, dtype, draw, ours, peer_name, make_peer):
    """Every engine is given a NumPy array, and returns one."""

    def lineup(_):
        flashpool.set_num_threads(1)
        engines = {
            who: lambda tensor, engine=engine: torch.from_numpy(engine(tensor.numpy()))
            for who, engine in ((OURS, ours), (peer_name, make_peer()))
        }
        return Lineup([torch.from_numpy(draw(np.random.default_rng(0)))], engines)

    return grid([contest(name, call, lineup)], ONE_THREAD._replace(dtype=dtype))


def top_hat(radius, dtype):
    disk = ball(radius, 2)

    def ours(image):
        eroded = flashpool.pool(image, "min", footprint=disk, **FILTER)
        return image - flashpool.pool(eroded, "max", footprint=disk, **FILTER)

    def peer():
        cv2, shape = opencv(), disk.astype(np.uint8)
        return lambda image: cv2.morphologyEx(image, cv2.MORPH_TOPHAT, shape, borderType=cv2.BORDER_REFLECT)

    def draw(rng):
        return rng.integers(0, 256, (1024, 1024)).astype(dtype)

    call = f"top-hat, disk of radius {radius}, 1024x1024"
    return on_arrays(f"top-hat-{radius}", call, dtype, draw, ours, "OpenCV", peer)


def dilation():
    shape = ball(5, 3)

    def ours(volume):
        return flashpool.pool(volume, "max", footprint=shape, stride=1, padding="same")

    def peer():
        import diplib

        diplib.SetNumberOfThreads(1)
        element = diplib.SE(diplib.Image(shape))
        return lambda volume: np.asarray(diplib.Dilation(diplib.Image(volume), element))

    def draw(rng):
        return rng.random((32, 256, 256)) < 0.001

    return on_arrays("ball", "dilation, ball of radius 5, 32x256x256", "bool", draw, ours, "DIPlib", peer)


def gaussian(sigma, *shape):
    taps = np.exp(-(np.arange(-4 * sigma, 4 * sigma + 1) ** 2) / (2 * sigma**2))
    taps /= taps.sum()

    def ours(array):
        return flashpool.pool(array, "sum", weights=[taps] * len(shape), **FILTER)

    def peer():
        cv2 = opencv()

        def blur(image, into=None):
            return cv2.GaussianBlur(image, (len(taps), len(taps)), sigma, into, borderType=cv2.BORDER_REFLECT)

        def blur_volume(volume):
            planes = np.empty_like(volume)
            for plane, into in zip(volume, planes, strict=True):
                blur(plane, into)
            rows = planes.reshape(len(planes), -1)
            return cv2.sepFilter2D(rows, -1, np.ones(1), taps, borderType=cv2.BORDER_REFLECT).reshape(shape)

        return blur if len(shape) == 2 else blur_volume

    call = f"Gaussian of sigma {sigma}, {'x'.join(map(str, shape))}"
    name = f"gaussian-{sigma}-{len(shape)}d"
    return on_arrays(name, call, "float32", lambda rng: rng.random(shape, np.float32), ours, "OpenCV", peer)


def ssim(name, function):
    def lineup(_):
        import pytorch_msssim

        from examples import ssim as example

        target = torch.rand(1, 3, 540, 960)
        engines = {
            OURS: lambda *pair: getattr(example, function)(*pair).view(1),
            "pytorch-msssim": lambda *pair: pytorch_msssim.ssim(*pair, data_range=1).view(1),
        }
        return Lineup([target + 0.1 * torch.randn_like(target), target], engines, tolerance=1e-3)

    call = f"SSIM under an 11-tap Gaussian, 3x540x960, by the example's {function}"
    return grid([contest(name, call, lineup)], ONE_THREAD._replace(mode="training"))


BENCHMARK = Benchmark(
    "footprints and weights on one thread, beside OpenCV, DIPlib and pytorch-msssim",
    entries=[
        *top_hat(3, "uint8"),
        *top_hat(7, "float32"),
        *gaussian(1, 2048, 2048),
        *gaussian(8, 2048, 2048),
        *ssim("ssim-by-autograd", "ssim"),
    ],
    targets=[
        Target("top-hat", top_hat(15, "uint16"), each={against("OpenCV"): at_least(4)}),
        Target("dilation by a ball", dilation(), each={against("DIPlib"): at_least(20)}),
        Target(
            "Gaussian",
            gaussian(2, 2048, 2048) + gaussian(2, 32, 512, 512),
            each={against("OpenCV"): at_least(1.5)},
        ),
        Target(
            "SSIM",
            ssim("ssim", "fast_ssim"),
            each={against("pytorch-msssim"): at_least(5), KEPT: at_most(0.5)},
        ),
    ],
)
