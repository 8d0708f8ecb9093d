"""Kinds of call that a kernel chosen for the usual shapes handles badly, so that PyTorch could win."""

import functools

import torch
import torch.nn.functional as F

import flashpool
from benchmarks.judging import Target, at_most
from benchmarks.kit import Benchmark
from benchmarks.targets import WITHIN_A_TWENTIETH
from flashpool._bench import timing
from flashpool._bench.cases import Case
from flashpool._bench.probes import checked, time_over
from flashpool._bench.results import Figure, Setting

INFERENCE, TRAINING = Setting(), Setting(mode="training")
LAST, LAST_TRAINING = Setting(layout="channels_last"), Setting(layout="channels_last", mode="training")

KINDS = {
    "one long signal": {
        "avg_pool1d(1x1x2097152, 400, 160)": [INFERENCE, TRAINING],
        "avg_pool1d(1x1x2097152, 8)": [INFERENCE, TRAINING],
        "avg_pool1d(1x1x2097152, 10)": [INFERENCE, TRAINING],
        "max_pool1d(1x1x2097152, 8)": [INFERENCE, TRAINING],
    },
    "gaps between windows": {"max_pool1d(1x1x2097152, 1, 16)": [INFERENCE, TRAINING]},
    "views": {
        "adaptive_avg_pool2d(8x128x56x56[:, :64], 1)": [INFERENCE, LAST],
        "adaptive_avg_pool2d(8x128x56x56.transpose(2, 3), 1)": [INFERENCE],
        "adaptive_avg_pool2d(8x128x56x56.transpose(0, 1), 1)": [INFERENCE],
        "adaptive_avg_pool2d(1x128x56x56.expand(8, -1, -1, -1), 1)": [INFERENCE],
    },
    "few channels": {
        "adaptive_avg_pool2d(4x2x256x256, 1)": [LAST],
        "adaptive_avg_pool2d(4x3x256x256, 1)": [LAST],
    },
    "planes of one element": {
        "adaptive_avg_pool2d(64x8192x1x1, 1)": [TRAINING],
        "adaptive_max_pool2d(64x8192x1x1, 1)": [TRAINING],
        "avg_pool2d(256x2048x1x1, 1)": [TRAINING, LAST_TRAINING],
    },
    "high powers": {"lp_pool2d(8x512x14x14, 10, 14)": [INFERENCE, LAST]},
    "64-bit channels-last": {
        "avg_pool2d(8x64x56x56, 2)": [LAST._replace(dtype="int64")],
        "avg_pool2d(8x64x56x56, 3, 2, 1)": [LAST._replace(dtype="int64")],
        "adaptive_max_pool2d(8x256x56x56, 1)": [
            each._replace(dtype="float64") for each in (LAST, LAST_TRAINING)
        ],
    },
    "global means of a few MB": {
        "adaptive_avg_pool2d(4x64x56x56, 1)": [INFERENCE, LAST],
        "adaptive_avg_pool2d(8x512x14x14, 1)": [INFERENCE, LAST],
        "adaptive_avg_pool1d(8x512x301, 1)": [INFERENCE],
    },
    "modest calls": {
        "max_pool1d(8x17x1694, 1)": [INFERENCE],
        "adaptive_avg_pool1d(32x64x20, 2)": [LAST_TRAINING],
        "adaptive_avg_pool2d(1x8x190x35, (7, 1))": [LAST_TRAINING],
        "max_pool2d(8x8x51x7, 4)": [LAST_TRAINING],
        "adaptive_max_pool2d(3x100x14x21, (1, 7))": [LAST_TRAINING],
        "avg_pool2d(2x100x6x35, (2, 3), (2, 3), (0, 1))": [LAST_TRAINING],
        "adaptive_avg_pool1d(1x17x1560, 7)": [LAST_TRAINING],
        "max_pool2d(2x64x9x250, (2, 5), (2, 5), (0, 2))": [LAST_TRAINING],
        "avg_pool2d(8x8x40x17, (11, 4), (11, 4), (5, 0))": [TRAINING],
        "adaptive_avg_pool2d(2x32x44x17, (9, 1))": [TRAINING],
    },
}


def on_one_thread(calls):
    return [
        (Case.parse(call), each._replace(one_thread=True))
        for call, settings in calls.items()
        for each in settings
    ]


def long_windows():
    """A window that is too long for a worker's scratch memory must cost no more than one that fits."""

    def moving_mean(taps, setting):
        def from_prefix_sums(input):
            sums = F.pad(input.double().cumsum(-1), (1, 0))
            return ((sums[..., taps:] - sums[..., :-taps]) / taps).to(torch.float32)

        return checked(Case.parse(f"avg_pool1d(1x1x200000, {taps}, 1)"), setting, from_prefix_sums)

    for setting in (INFERENCE, TRAINING):
        fitting = moving_mean(3500, setting)
        for taps in (4000, 48000):
            ratio = time_over(moving_mean(taps, setting), fitting)
            subject = f"avg_pool1d of 200,000 samples: {setting.mode}"
            yield Figure(subject, f"window of {taps:,} over 3,500", ratio, at_most(2))


def growing_windows():
    """A mean must not cost much more for a longer window, whichever axis that lies along."""
    image, cube = torch.randn(1024, 1024), torch.randn(160, 128, 128)
    kinds = {
        "a dilated signal": (image.view(-1), lambda taps: (taps,), 3),
        "a dilated image": (image, lambda taps: (taps, taps), 2),
        "the first of three axes": (cube, lambda taps: (taps, 3, 3), 1),
        "a cube": (cube, lambda taps: (taps,) * 3, 1),
    }
    for subject, (input, kernel, dilation) in kinds.items():
        mean = functools.partial(flashpool.pool, input, "mean", stride=1, padding="same", dilation=dilation)
        seconds = timing.race({taps: functools.partial(mean, kernel(taps)) for taps in (11, 101)})
        yield Figure(f"mean along {subject}", "101 taps over 11", seconds[101] / seconds[11], at_most(2))


BENCHMARK = Benchmark(
    "long signals, views, few channels and other shapes far from the workloads, on one thread",
    probes=[long_windows, growing_windows],
    targets=[Target(kind, on_one_thread(calls), each=WITHIN_A_TWENTIETH) for kind, calls in KINDS.items()],
)
