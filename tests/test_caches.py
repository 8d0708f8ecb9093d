"""Plans and kernels are kept within bounds, and may be dropped at any time."""

import gc
import mmap
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.isolation import isolated

import flashpool
from flashpool._core.replay import traces
from flashpool._engine import dispatch
from flashpool._jit import compiler, launch

alone_on_our_kernels = isolated(FLASHPOOL_BACKEND="cpu", OMP_NUM_THREADS="1")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads resident memory from /proc")


def evict_everything():
    dispatch.forget()
    launch._compile.cache_clear()


def kernels_alive():
    gc.collect()
    return sum(type(thing) is compiler.Code for thing in gc.get_objects())


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


@alone_on_our_kernels
def test_a_running_kernel_survives_eviction_and_is_freed_after():
    input = torch.randn(16, 64, 112, 112)
    expected, overlapped = flashpool.max_pool2d(input, 5, 1, 2), 0
    with ThreadPoolExecutor(1) as thread:
        while overlapped < 3:
            with dispatch.recording() as begun:
                running = thread.submit(flashpool.max_pool2d, input, 5, 1, 2)
                while not begun and not running.done():
                    time.sleep(0.001)
            evict_everything()
            overlapped += not running.done()
            assert running.result().equal(expected)
    assert kernels_alive() == 0


@needs_proc
@pytest.mark.parametrize("calls", [3000, pytest.param(100_000, marks=pytest.mark.large)])
@alone_on_our_kernels
def test_memory_stays_flat_as_shapes_change(calls):
    rng, storage = random.Random(0), torch.randn(4 * 8 * 100 * 100)

    def pool(count):
        for _ in range(count):
            shape = torch.Size(rng.randint(*ends) for ends in [(1, 4), (1, 8), (3, 100), (3, 100)])
            input = storage[: shape.numel()].view(shape).requires_grad_(rng.random() < 0.1)
            values = flashpool.max_pool2d(input, 3, 2, 1)
            if values.requires_grad:
                values.backward(values)

    traces.MOST_TRACES = 32  # Filling the trees would take many thousands of calls.
    pool(5 * dispatch.CACHE_ENTRIES)  # By then the rare shapes have compiled their kernels too.
    full = resident_megabytes()
    pool(calls)
    # A plan that stayed would hold several kilobytes.
    assert resident_megabytes() - full < 8


@needs_proc
@isolated(FLASHPOOL_BACKEND="cpu", OMP_NUM_THREADS="1", FLASHPOOL_CACHE="off", MALLOC_ARENA_MAX="1")
def test_an_evicted_kernel_leaves_no_memory_behind():
    """With more arenas, a compile's thread now and then gets a fresh one, which would look like a leak."""
    input = torch.zeros(4, 4096)

    def compile_and_evict(count):
        for _ in range(count):
            flashpool.avg_pool1d(input, 2)
            evict_everything()
        return resident_megabytes()

    settled = compile_and_evict(10)
    # llvmlite keeps 100 KB of each compile unless its pass manager is disposed of by hand.
    assert compile_and_evict(40) - settled < 2


def test_the_kernel_cache_is_bounded():
    assert launch._compile.cache_info().maxsize == launch.CACHED_KERNELS
