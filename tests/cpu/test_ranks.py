"""The kernels for quantiles and modes, each through `pool` and window by window against NumPy's sort."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage
from support.marks import quick_first
from support.pages import guarded_memory
from support.ranks import Case, forced

from flashpool import explain, pool
from flashpool._core.contract import Slot
from flashpool._core.windows.operands import INPUT
from flashpool._core.windows.reading import PADDING_MODES
from flashpool._cpu.ranks.networks import network
from flashpool._engine import dispatch
from flashpool._jit import launch


@pytest.mark.parametrize(
    ("taps", "corners"),
    [
        (range(7), [0]),
        (range(16), [0]),
        (range(9), [0, 3, 6, 9]),
        (range(10), [0, 1, 2, 3, 4]),
        ([0, 1, 2, 4, 5, 6, 8, 9, 10], [0, 1, 4, 5]),
        ([1, 4, 5, 6, 9], [0, 1, 4, 5]),
    ],
)
@pytest.mark.parametrize("shares", [(0.5, 0.5), (0, 0.5), (0.8, 0.9), (0, 1)])
def test_a_network_selects_from_every_input_of_zeros_and_ones(taps, corners, shares):
    """By the zero-one principle it then selects from any numbers."""
    first, last = (int(share * (len(taps) - 1)) for share in shares)
    ranks, count = range(first, last + 1), max(taps) + max(corners) + 1
    bits = (np.arange(2**count) >> np.arange(count)[:, None] & 1).astype(np.int8)
    operations = {"smin": np.minimum, "smax": np.maximum}
    found = network(taps, corners, ranks).run(bits.__getitem__, lambda kind, *pair: operations[kind](*pair))
    for corner, wires in zip(corners, found, strict=True):
        zeros = (1 - bits[corner + np.array(taps)]).sum(0)
        assert np.array_equal(wires, [zeros <= rank for rank in ranks])


def test_windows_above_each_other_share_more_than_half_their_work():
    alone, shared = (network(range(25), range(0, 5 * count, 5), range(12, 13)) for count in (1, 4))
    assert shared.operations / 4 < alone.operations / 2


QUANTILE_KERNELS = "network", "interpreter", "pivots", "bisection", "histograms", "columns"
MODE_KERNELS = "network", "interpreter", "tallies", "histograms", "columns"
IMAGE = Case((2, 37, 70), (3, 4))
QUANTILES = [
    IMAGE,
    Case((45, 110), (4, 3), "float64", {"q": 0.3, "skip_nan": True, "min_count": 5}),
    Case((3, 9, 11, 20), (2, 3, 2), "uint8", {"q": 0.9, "interpolation": "higher"}, mask=(9, 1, 20)),
    Case((5, 1000), (9,), "uint64", {"q": 0.31, "interpolation": "nearest", "stride": 2, "dilation": 3}),
    Case((70, 8, 9), (3, 3), "bfloat16", {"padding_mode": "reflect"}, 0.6, form="channels_last"),
    Case((3, 41, 50), (2, 5), "uint32", {"interpolation": "midpoint", "stride": (3, 2)}, form="split"),
    Case((2, 37, 70), (3, 3), "int8", {"padding_mode": ("constant", "circular"), "fill": -5}, form="cropped"),
    Case((60, 75), (7, 1), "float16", {"q": 1, "interpolation": "lower", "dilation": 2}, mask=(60, 75)),
    Case((2, 37, 70), (3, 2), "bool", {"q": 0.6, "min_count": 4, "padding": 1}),
]
MODES = [
    replace(case, keywords={"reduce": "mode"} | windows, distinct=6)
    for case in QUANTILES
    for windows in [
        {name: each for name, each in case.keywords.items() if name not in ("q", "interpolation")}
    ]
]


def pairs(kernels, cases):
    """Neither kind of histogram takes a footprint, and those of columns take only bytes."""
    return [
        (kernel, case)
        for case, kernel in itertools.product(cases, kernels)
        if kernel not in ("histograms", "columns") or case.density == 1
        if kernel != "columns" or case.dtype in ("uint8", "int8", "bool")
    ]


@pytest.mark.parametrize("pair", quick_first(11, pairs(QUANTILE_KERNELS, QUANTILES)), ids=str)
def test_quantiles(pair):
    with forced(kernel := f"rank_{pair[0]}"):
        assert pair[1].check() == {kernel}


@pytest.mark.parametrize("pair", quick_first(5, pairs(MODE_KERNELS, MODES[2:] + MODES[:2])), ids=str)
def test_modes(pair):
    with forced(kernel := f"rank_{pair[0]}"):
        assert pair[1].check() == {kernel}


WITH_GRADIENTS = [
    *pairs(QUANTILE_KERNELS, [replace(IMAGE, keywords={"padding_mode": ("symmetric", None)}, distinct=12)]),
    *pairs(MODE_KERNELS, MODES[1:2]),
    *pairs(QUANTILE_KERNELS[1:3], [Case((30, 40), (17, 18), keywords={"padding_mode": "reflect"})]),
    *pairs(QUANTILE_KERNELS[1:], [Case((30, 40), (17, 18), "float32", {"skip_nan": True}, distinct=30)]),
    *pairs(MODE_KERNELS[1:3], [Case((30, 40), (17, 18), "float32", {"reduce": "mode"}, 0.5, (30, 40))]),
]


@pytest.mark.parametrize("pair", quick_first(5, WITH_GRADIENTS), ids=str)
def test_the_first_of_equal_elements_gets_the_gradient(pair):
    with forced(kernel := f"rank_{pair[0]}"):
        assert pair[1].check(with_gradient=True) == {kernel}


LARGE = [
    ("network", Case((60, 500), (6, 5), "float32", {"q": 0.7})),
    ("network", Case((9, 13, 40), (2, 4, 4), "int16", {"stride": (1, 2, 2)}, mask=(9, 13, 40))),
    ("network", Case((300, 9, 30), (6, 5), "float64", {"padding_mode": "reflect"}, form="channels_last")),
    ("interpreter", Case((70, 90), (15, 15), "uint16", {"padding_mode": "symmetric"}, 0.7)),
    ("interpreter", Case((3000,), (300,), "uint8", {"q": 0.9, "min_count": 280})),
    ("columns", Case((30, 700), (9, 13), "uint8", {"q": 0.25})),
    ("columns", Case((220, 200), (210, 190), "int8", {"q": 0.95, "padding": 2}, distinct=3)),
    ("columns", Case((150, 30), (127, 3), "uint8", {"reduce": "mode", "padding": 1}, distinct=3)),
    ("pivots", Case((190, 200), (185, 190), "int32", {"interpolation": "midpoint", "padding": 1})),
    ("pivots", Case((2000,), (300,), "float32", {"q": 0.2})),
    ("pivots", Case((140, 90), (25, 1), "float32", {"q": 0.97, "stride": (1, 2)}, mask=(1, 90))),
    ("pivots", Case((12, 20, 30), (5, 7, 9), "int16", {"padding_mode": "reflect"}, distinct=5000)),
    ("tallies", Case((4100, 1), (17,), keywords={"reduce": "mode"})),
    ("tallies", Case((60, 90), (13, 13), "uint32", {"reduce": "mode", "padding_mode": "circular"})),
]


@pytest.mark.parametrize("pair", quick_first(1, LARGE), ids=str)
def test_large_windows(pair):
    with forced(kernel := f"rank_{pair[0]}"):
        assert pair[1].check() == {kernel}


def test_a_new_radius_or_padding_mode_needs_no_compile():
    image = torch.rand(300, 300)

    def median(radius, mode):
        disk = np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius
        return pool(image[:, radius:], "median", None, 1, "same", footprint=disk, padding_mode=mode)

    median(5, "reflect")
    compiles = launch._compile.cache_info().misses
    for radius, mode in zip(range(4, 9), PADDING_MODES, strict=True):
        median(radius, mode)
    assert launch._compile.cache_info().misses == compiles


def test_agrees_with_scipy_across_the_tiles_of_a_large_image():
    image = torch.randint(256, (150, 3000), dtype=torch.uint8).float()
    expected = ndimage.median_filter(image.numpy(), 3, mode="reflect")
    assert np.array_equal(pool(image, "median", (3, 3), 1, "same", padding_mode="symmetric"), expected)


def test_a_whole_axis_is_torchs_median():
    signals = torch.randn(3, 100_000)
    signals[1, 77] = math.nan
    assert explain(pool, signals, "median", (None,)).kernel == "rank_histograms"
    for skip_nan, median in (False, torch.median), (True, torch.nanmedian):
        found = pool(signals, "median", (None,), skip_nan=skip_nan)
        torch.testing.assert_close(found, median(signals, 1, True).values, rtol=0, atol=0, equal_nan=True)


def test_a_mode_among_more_values_than_its_table_holds():
    labels = torch.randperm(300_000, generator=torch.Generator().manual_seed(0)).repeat(2, 1)
    labels[0, -1], labels[1, -2:] = labels[0, 5], labels[1, 1000:1002]
    with forced("rank_histograms"):
        assert explain(pool, labels, "mode", (None,)).kernel == "rank_histograms"
        found = pool(labels, "mode", (None,))
    assert found.flatten().tolist() == [labels[0, 5], labels[1, -2:].min()]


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


@pytest.mark.parametrize("place", [(0, 0), (131, 77), (299, 259)])
def test_the_interpreter_finds_a_single_nan_among_many_tasks(place):
    image = torch.rand(300, 260)
    image[place] = math.nan
    with forced("rank_interpreter"), dispatch.recording() as ran:
        found = pool(image, "median", (9, 9), 1)
    assert [choice.kernel for choice in ran] == ["rank_interpreter"]
    expected = image.unfold(0, 9, 1).unfold(1, 9, 1).flatten(2).median(2).values
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
