"""The kernels' own copy of the window formulas, and the arithmetic that the host prepares for them."""

import random

import torch
import triton
import triton.language as tl
from support.gpu import DEVICE, on_triton
from support.problems import make_problem

from flashpool._core.geometry import adaptive, sliding
from flashpool._torch.gpu import launch
from flashpool._torch.gpu.kernels.geometry import covering, divisor_factor, real_taps, reveal_axes, span
from flashpool._torch.gpu.kernels.lanes import Divisor, divide, reveal


@triton.jit
def tabulate(table, axes, padded: tl.constexpr, unpadded: tl.constexpr):
    axis = reveal_axes(axes, padded)[0]
    at = tl.arange(0, 64)
    start, end = span(axis, at)
    first, last = real_taps(axis, start, end)
    low, high = covering(axis, at, at)
    rows = start, first, last, divisor_factor(axis, at, padded), divisor_factor(axis, at, unpadded), low, high
    for row in tl.static_range(7):
        tl.store(table + row * 64 + at, rows[row])


@triton.jit
def divide_all(numbers, divisor, style: tl.constexpr):
    at = numbers + tl.arange(0, 64)
    tl.store(at, divide(tl.load(at), Divisor(*reveal(divisor, style))))


def mean_style(count_padding=True):
    return launch.style_of(make_problem("mean", (1, 1, 1), 1, count_padding=count_padding))


def test_windows_are_those_of_the_shared_geometry():
    rng = random.Random(0)
    axes = [adaptive(rng.randint(1, 64), rng.randint(1, 64)) for _ in range(15)]
    for _ in range(25):
        kernel, stride, dilation = rng.randint(1, 6), rng.randint(1, 5), rng.randint(1, 3)
        padding = rng.randrange(kernel), rng.randrange(kernel)
        axes.append(sliding(rng.randint(16, 50), kernel, stride, *padding, dilation, rng.random() < 0.5))
    table = torch.empty(7, 64, dtype=torch.int32, device=DEVICE)
    for axis in axes:
        with on_triton():
            tabulate[(1,)](
                table, launch.GridPass((axis,), (1,)).numbers(mean_style()), mean_style(), mean_style(False)
            )
        assert table[:5, : axis.outputs].T.tolist() == [
            [axis.start(at), *axis.real_taps(at), axis.divisor(at, True), axis.divisor(at, False)]
            for at in range(axis.outputs)
        ], axis
        assert table[5:, : axis.size].T.tolist() == [list(axis.covering(at)) for at in range(axis.size)], axis


def test_division_is_exact_up_to_the_largest_offset():
    rng, largest = random.Random(0), 2**31 - 1
    for divisor in (
        1,
        2,
        3,
        7,
        641,
        2**16 + 1,
        2**30,
        2**30 + 1,
        largest,
        *(rng.randint(1, 10**6) for _ in range(30)),
    ):
        last = largest // divisor * divisor
        numbers = [
            0,
            divisor - 1,
            divisor,
            last - 1,
            last,
            largest,
            *(rng.randint(0, largest) for _ in range(58)),
        ]
        quotients = torch.tensor(numbers, dtype=torch.int32, device=DEVICE)
        with on_triton():
            divide_all[(1,)](quotients, launch.divisor(divisor), mean_style())
        assert quotients.tolist() == [number // divisor for number in numbers]
