"""Absurd sizes get a clear error at once, and a window costs only what its real elements cost."""

import sys
import time
from contextlib import contextmanager

import pytest
import torch
from support.isolation import isolated

import flashpool
from flashpool import ops

HUGE, LARGEST = 2**62, 2**31 - 1


def cap_memory():
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (8 * 10**9, 8 * 10**9))


@contextmanager
def within(seconds, what):
    """Counts this process's own time, which other work on the machine does not stretch."""
    start = time.process_time()
    yield
    assert time.process_time() - start < seconds, what


@isolated(FLASHPOOL_BACKEND="cpu", OMP_NUM_THREADS="1")
def test_absurd_sizes_are_refused_at_once():
    cap_memory()
    image, volume = torch.zeros(1, 1, 8, 8), torch.zeros(1, 1, 4, 4, 4)
    indices = torch.zeros(1, 1, 8, 8, dtype=torch.int64)
    endless = torch.zeros(()).expand(1, 1, 2**30, 2**30)
    names = {"flashpool": flashpool, "ops": ops, "HUGE": HUGE, "LARGEST": LARGEST} | locals()
    # Loading LLVM is no part of any refusal.
    flashpool.max_pool2d(image, 2)
    for call in [
        "flashpool.max_pool2d(image, HUGE, 1, HUGE // 2)",
        "flashpool.max_pool2d(image, 2, HUGE)",
        "flashpool.max_pool2d(image, 2, 1, 0, HUGE)",
        "flashpool.max_pool2d(image, 2**64)",
        "flashpool.min_pool2d(image, 2, 1, ((HUGE, HUGE), (0, 0)))",
        "flashpool.max_pool2d(image, LARGEST, 1, ((LARGEST - 1, LARGEST - 1),) * 2)",
        "flashpool.max_pool2d(image, LARGEST, 1, 'same', LARGEST - 1, return_indices=True)",
        "flashpool.max_pool2d(image, 2, 1, 2**30 - 1, LARGEST - 1)",
        "flashpool.avg_pool2d(image, 200_001, 1, ((200_000, 200_000),) * 2)",
        "flashpool.avg_pool2d(image, 2, divisor_override=2**64)",
        "flashpool.avg_pool3d(volume, 2**22 + 1, 1, 2**21)",
        "flashpool.lp_pool2d(image, 2, HUGE)",
        "flashpool.adaptive_avg_pool2d(image, HUGE)",
        "flashpool.adaptive_avg_pool2d(image, 200_000)",
        "flashpool.adaptive_max_pool2d(image, (LARGEST, LARGEST))",
        "flashpool.adaptive_max_pool3d(volume, (2**22, 2**21, 2**21))",
        "flashpool.adaptive_avg_pool3d(volume, LARGEST)",
        "flashpool.fractional_max_pool2d(image, 2, HUGE)",
        "flashpool.max_unpool2d(image, indices, HUGE)",
        "flashpool.max_unpool2d(image, indices, 2, 2**29)",
        "flashpool.max_unpool2d(image, indices, 2, 50_000)",
        "flashpool.max_pool2d(endless, 2)",
        "ops.adaptive_avg_pool2d_backward(image, endless.to('meta'))",
        "ops.adaptive_max_pool2d(endless, 1, index_dtype=torch.int32)",
    ]:
        with within(1, call), pytest.raises((RuntimeError, TypeError, ValueError)) as caught:
            eval(call, names | {"torch": torch})
            pytest.fail(f"{call} was accepted")
        function = call.partition("(")[0].partition(".")[2]
        assert function in str(caught.value) or "allocate" in str(caught.value), (call, caught.value)


@isolated(FLASHPOOL_BACKEND="cpu", OMP_NUM_THREADS="1")
def test_cost_follows_the_real_elements():
    cap_memory()
    torch.manual_seed(0)
    for memory_format in (torch.contiguous_format, torch.channels_last):
        image = torch.randn(1, 3, 8, 8).contiguous(memory_format=memory_format).requires_grad_()
        wholes = {
            flashpool.max_pool2d: lambda _, image=image: image.amax((2, 3), keepdim=True),
            flashpool.avg_pool2d: lambda kernel, image=image: (
                image.sum((2, 3), keepdim=True) / float(kernel**2)
            ),
        }
        for kernel in (100_001, LARGEST):
            for pool, whole in wholes.items():
                with within(3, f"{pool.__name__} with kernel {kernel}"):
                    values = pool(image, kernel, 1, kernel // 2)
                    gradient = torch.autograd.grad(values.sum(), image)
                expected = whole(kernel).expand_as(image)
                torch.testing.assert_close(
                    (values, gradient),
                    (expected, torch.autograd.grad(expected.sum(), image)),
                    rtol=1e-4,
                    atol=0,
                )


def test_arithmetic_at_the_ends_of_int64_neither_traps_nor_wraps(monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", "cpu")
    lowest = torch.full((1, 1, 1), -(2**63))
    assert flashpool.avg_pool1d(lowest, 1, divisor_override=-1).equal(lowest)
    # The divisor is near 2^60, and the factor of each axis overflows 32 bits when multiplied by another.
    kernel = 2**20 + 1
    for dtype, expected in ((torch.float64, HUGE / kernel**3), (torch.int64, HUGE // kernel**3)):
        mean = flashpool.avg_pool3d(torch.full((1, 1, 1, 1, 1), HUGE, dtype=dtype), kernel, 1, kernel // 2)
        assert mean.item() == pytest.approx(expected)
