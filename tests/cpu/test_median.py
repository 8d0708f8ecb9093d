"""The median's networks, and each of its strategies through `pool`."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import ndimage
from support.fuzz.kinds.statistics import Call
from support.marks import quick_first
from support.pages import guarded_memory

from flashpool import explain, pool
from flashpool._core.contract import Slot
from flashpool._core.windows.operands import INPUT
from flashpool._core.windows.reading import PADDING_MODES
from flashpool._cpu.medians.networks import network
from flashpool._engine import dispatch


@pytest.mark.parametrize(
    ("height", "length", "stacked", "stride"),
    [(1, 7, 1, 1), (1, 16, 1, 1), (3, 3, 4, 1), (2, 4, 2, 1), (5, 2, 4, 1), (3, 3, 2, 2), (4, 3, 2, 1)],
)
@pytest.mark.parametrize("lower_half", [False, True])
def test_a_network_selects_from_every_input_of_zeros_and_ones(height, length, stacked, stride, lower_half):
    """By the zero-one principle it then selects from any numbers."""
    windows = tuple(range(top, top + height) for top in range(0, stacked * stride, stride))
    middle, count = (height * length - 1) // 2, windows[-1].stop * length
    ranks = range(0 if lower_half else middle, middle + 1)
    bits = (
        (np.arange(2**count) >> np.arange(count)[:, None] & 1).astype(np.int8).reshape(-1, length, 2**count)
    )
    operations = {"min": np.minimum, "max": np.maximum}
    found = network(windows, length, ranks).run(
        lambda line, element: bits[line, element], lambda kind, *pair: operations[kind](*pair)
    )
    for lines, wires in zip(windows, found, strict=True):
        zeros = (1 - bits[lines.start : lines.stop]).sum((0, 1))
        assert np.array_equal(wires, [zeros <= rank for rank in ranks])


def test_windows_above_each_other_share_more_than_half_their_work():
    alone, shared = (
        network(tuple(range(top, top + 5) for top in range(count)), 5, range(12, 13)) for count in (1, 4)
    )
    assert shared.operations / 4 < alone.operations / 2


WINDOWS = [
    ("median_network", (2, 37, 70), (3, 3), 1),
    ("median_ranks", (2, 60, 70), (9, 12), 1),
    ("median_bisection", (2, 60, 70), (11, 8), 7),
    ("median_histograms", (2, 60, 70), (60, 70), 1),
    ("median_network", (2, 37, 70), (7, 7), 1),
    ("median_network", (1, 250, 270), (9, 8), 1),
    ("median_network", (3, 9, 11, 40), (3, 3, 3), 2),
    ("median_network", (5, 3000), (31,), 1),
    ("median_network", (2, 9, 11, 40), (3, 5, 5), 1),
    ("median_ranks", (2, 5000), (101,), 1),
    ("median_ranks", (300, 20), (101, 1), 1),
    ("median_ranks", (14, 18, 20), (5, 5, 5), 1),
]
DTYPES = "float32", "uint8", "float64", "bfloat16", "float16", "int64", "uint16", "int32", "int8", "bool"
CASES = [*itertools.product(DTYPES[:1], WINDOWS), *itertools.product(DTYPES[1:], WINDOWS[:4])]


@pytest.mark.parametrize("case", quick_first(4, CASES), ids=str)
def test_a_strategy_finds_the_first_lower_middle(case):
    """The fuzzer's oracle judges values and gradients, with ties, NaN, infinities and extreme integers."""
    dtype, (kernel, shape, size, stride) = case
    keywords = {"reduce": "median", "kernel_size": size, "stride": stride, "ceil_mode": False}
    keywords |= {"padding": "same" if size != shape[1:] else 0, "padding_mode": None}
    keywords |= {"skip_nan": False, "empty": 1, "correction": 0}
    with dispatch.recording() as ran:
        for seed, (fill, mask) in enumerate(itertools.product(("ties", "rare", "special"), (None, shape))):
            assert Call(shape, dtype, keywords, mask, fill=fill, seed=seed).check()
    assert {choice.kernel for choice in ran if choice.operation.value.startswith("pool")} == {kernel}


def test_agrees_with_scipy_across_the_tiles_of_a_large_image():
    image = torch.randint(256, (150, 3000), dtype=torch.uint8).float()
    expected = ndimage.median_filter(image.numpy(), 3, mode="reflect")
    assert np.array_equal(pool(image, "median", (3, 3), 1, "same", padding_mode="symmetric"), expected)


def test_a_whole_axis_is_torchs_median():
    signals = torch.randn(3, 100_000)
    signals[1, 77] = math.nan
    assert explain(pool, signals, "median", (None,)).kernel == "median_histograms"
    for skip_nan, median in (False, torch.median), (True, torch.nanmedian):
        found = pool(signals, "median", (None,), skip_nan=skip_nan)
        torch.testing.assert_close(found, median(signals, 1, True).values, rtol=0, atol=0, equal_nan=True)


def test_the_two_zeros_are_equal():
    input = torch.tensor([0.0, -0.0, -0.0, 1.0, 2.0], requires_grad=True)
    assert torch.autograd.grad(pool(input, "median", (None,)), input)[0].tolist() == [1, 0, 0, 0, 0]


BORDERED = [
    ((2, 37, 70), (3, 3), 1, "float32", False),
    ((31, 50, 3), (5, 4), 2, "uint8", True),
    ((3, 1500), (8,), 3, "bfloat16", False),
    ((2, 9, 11, 40), (3, 2, 3), 1, "float64", False),
    ((700, 5), (3, 7), 1, "bool", False),
]


@pytest.mark.parametrize(
    "case", quick_first(1, list(itertools.product(BORDERED, PADDING_MODES[1:]))), ids=str
)
def test_the_network_pads_as_it_reads(case):
    """It gives what it gives on a padded copy, makes none, and stays inside the tensor."""
    (shape, size, stride, dtype, is_pixels), mode = case
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(0)).mul(200).floor()
    noise = noise.masked_fill(noise == 7, math.nan) if "float" in dtype else noise * (noise < 100)
    padding = [(taps - 1, taps // 2) if taps < 6 else (2, 4) for taps in size]

    def median(input):
        input = input.permute(2, 0, 1) if is_pixels else input
        return pool(input, "median", size, stride, padding, ceil_mode=True, padding_mode=mode)

    # A view with gaps is copied.
    expected = median(torch.stack([noise, noise], -1).to(getattr(torch, dtype))[..., 0])
    for at_end in (False, True):
        with guarded_memory(at_end) as allocate:
            input = allocate(Slot(shape, noise.stride(), expected.dtype, INPUT)).copy_(noise)
            with torch.profiler.profile(profile_memory=True) as profile:
                found = median(input)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) <= found.nbytes
