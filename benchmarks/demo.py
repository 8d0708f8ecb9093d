"""`make demo`: a max pool beside PyTorch's, and a median filter beside SciPy's. Each is checked and timed."""

import time

import numpy as np
import scipy.ndimage

from flashpool import ndimage
from flashpool._bench import machine
from flashpool._bench.cases import WORKLOADS
from flashpool._bench.display import milliseconds, number
from flashpool._bench.results import OURS, PYTORCH, Setting


def max_pool() -> None:
    case = WORKLOADS["resnet-stem"]
    print(f"{case.call} in float32 on {machine.summary(machine.describe())}\n", flush=True)
    inference, training = (case.measure(Setting(mode=mode), "cpu", ()) for mode in ("inference", "training"))

    def line(label: str, ours: str, theirs: str, gain: str, kernel: str = "") -> None:
        print(f"{label:<22}{ours:>14}{theirs:>15}{gain:>8}   {kernel}".rstrip())

    line("", OURS, PYTORCH, "gain", "kernel")
    for label, row in (("forward", inference), ("forward and backward", training)):
        ours, theirs = (f"{milliseconds(row, engine)} ms" for engine in (OURS, PYTORCH))
        line(label, ours, theirs, number(row.speedup(), "x"), row.kernel)
    ours_kept, theirs_kept = training.bytes_kept[OURS], training.bytes_kept[PYTORCH]
    line("kept for backward", f"{ours_kept:,} B", f"{theirs_kept:,} B", number(theirs_kept / ours_kept, "x"))
    print("\nThe values equal PyTorch's exactly, and the gradients within rounding.")


def median_filter() -> None:
    image = np.random.default_rng(0).integers(0, 4096, (1024, 1024), np.uint16)
    print("median_filter(1024x1024, size=5) of a NumPy array in uint16\n", flush=True)
    ndimage.median_filter(image, 5)  # The first call compiles.
    results, seconds = [], []
    for module in ndimage, scipy.ndimage:
        start = time.perf_counter()
        results.append(module.median_filter(image, 5))
        seconds.append(time.perf_counter() - start)
    np.testing.assert_array_equal(*results)
    ours, theirs = (number(each * 1000, " ms") for each in seconds)
    print(f"flashpool takes {ours} and SciPy {theirs}, a gain of {number(seconds[1] / seconds[0], 'x')}.")
    print("The values equal SciPy's exactly.")


def main() -> None:
    max_pool()
    print()
    median_filter()


if __name__ == "__main__":
    main()
