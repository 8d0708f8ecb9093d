"""Python threads, PyTorch's threads and other processes. Forcing the back end proves that our kernels ran."""

import faulthandler
import functools
import importlib.util
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import problems
from support.isolation import isolated
from support.marks import quick_first
from torch.utils.data import DataLoader

import flashpool
from flashpool._core.windows.operations import Operation
from flashpool._torch import cpu

USUAL_START = "fork" if sys.platform == "linux" else "spawn"
on_our_kernels = isolated(FLASHPOOL_BACKEND="cpu")
always_compiling = isolated(FLASHPOOL_BACKEND="cpu", FLASHPOOL_CACHE="off")


@pytest.fixture
def set_threads(monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", "cpu")
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def values_and_gradient(function, input, *arguments):
    input = input.detach().requires_grad_()
    values = function(input, *arguments)
    upstream = torch.randn(values.shape, generator=torch.Generator().manual_seed(1))
    return values.detach(), *torch.autograd.grad(values, input, upstream)


@always_compiling
def test_many_threads_call_at_once_from_the_first_compile():
    torch.set_num_threads(2)
    calls = [("max_pool2d", 3, 2, 1), ("avg_pool2d", 3, 1, 1), ("adaptive_max_pool2d", 5)] * 4
    start = threading.Barrier(len(calls))

    def work(number, name, *arguments):
        input = torch.randn(2, 8, 90 + number, 101, generator=torch.Generator().manual_seed(number))
        expected = values_and_gradient(getattr(F, name), input, *arguments)
        start.wait()
        for _ in range(10):
            torch.testing.assert_close(
                values_and_gradient(getattr(flashpool, name), input, *arguments), expected
            )

    with ThreadPoolExecutor(len(calls)) as threads:
        for future in [threads.submit(work, number, *call) for number, call in enumerate(calls)]:
            future.result()


def test_python_runs_while_a_kernel_does(set_threads):
    """Only a thread that runs during the kernel can see one end of the output written and the other not."""
    set_threads(1)
    input, output = torch.ones(16, 64, 112, 112), torch.empty(16, 64, 56, 56)
    plan = cpu.plan(Operation.POOL, problems.make_problem("max", input.shape, 3, 2, 1))
    ends, seen = output.view(-1).numpy(), set()
    with ThreadPoolExecutor(1) as thread:
        for _ in range(200):
            ends[[0, -1]] = 0
            running = thread.submit(plan.run, input, output)
            while not running.done():
                seen.add(ends[[0, -1]].sum())
                time.sleep(0)
            if 1 in seen:
                break
    assert 1 in seen


@pytest.mark.parametrize("memory_format", quick_first(1, [torch.contiguous_format, torch.channels_last]))
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("max_pool2d", (3, 2, 1)),
        ("avg_pool2d", (3, 1, 1)),
        ("avg_pool2d", (21, 1, 10)),
        ("lp_pool2d", (2, 3, 2)),
        ("adaptive_avg_pool2d", (1,)),
        ("adaptive_avg_pool2d", (6,)),
    ],
)
def test_results_do_not_depend_on_the_thread_count(name, arguments, memory_format, set_threads):
    torch.manual_seed(0)
    for shape in [(1, 2, 601, 517), (3, 37, 45, 59), (211, 19, 9, 8)]:
        input = torch.randn(shape).contiguous(memory_format=memory_format)
        results = []
        for count in (1, 2, 3, 7):
            set_threads(count)
            results.append(values_and_gradient(getattr(flashpool, name), input, *arguments))
        for other in results[1:]:
            torch.testing.assert_close(other, results[0], rtol=0, atol=0)


@on_our_kernels
def test_data_loader_workers_before_and_after_the_parent_pools():
    torch.set_num_threads(2)
    images = list(torch.randn(4, 16, 128, 128))
    expected = [F.max_pool2d(image, 3, 2, 1) for image in images]
    pool = functools.partial(flashpool.max_pool2d, kernel_size=3, stride=2, padding=1)

    def load(method, workers):
        options = {"num_workers": workers, "multiprocessing_context": method, "timeout": 120}
        return list(DataLoader(images, batch_size=None, collate_fn=pool, **options))

    for _ in ("the parent has not pooled", "it has"):
        torch.testing.assert_close([load(USUAL_START, 2), load("spawn", 1)], [expected] * 2)
        torch.testing.assert_close(pool(images[0]), expected[0])


@pytest.mark.skipif(USUAL_START != "fork", reason="needs fork")
@always_compiling
def test_a_fork_during_another_threads_compile_can_compile():
    input = torch.randn(1, 4, 64, 64)

    def pool(kernel):
        torch.set_num_threads(1)
        assert flashpool.max_pool2d(input, kernel, 1).equal(F.max_pool2d(input, kernel, 1))

    def pool_or_show_the_hang(kernel):
        faulthandler.dump_traceback_later(40, exit=True)
        pool(kernel)

    pool(2)
    children = [
        multiprocessing.get_context("fork").Process(target=pool_or_show_the_hang, args=(3,), daemon=True)
        for _ in range(4)
    ]
    with ThreadPoolExecutor(1) as thread:
        compiles = thread.map(pool, [(1, 2), (1, 3), (2, 1), (2, 3), (3, 1), (3, 2)])
        for child in children:
            time.sleep(0.02)
            child.start()
        list(compiles)
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0] * len(children)


@pytest.mark.skipif(not importlib.util.find_spec("numba"), reason="`make test-versions` installs Numba")
@always_compiling
def test_numba_compiles_in_the_same_llvm_meanwhile():
    import numba

    def shifted(shift):
        return numba.njit(lambda number: number + shift)(1)

    input = torch.randn(2, 8, 40, 40)
    with ThreadPoolExecutor(2) as others:
        sums = others.map(shifted, range(12))
        for kernel in range(2, 8):
            assert flashpool.max_pool2d(input, kernel).equal(F.max_pool2d(input, kernel))
        assert list(sums) == list(range(1, 13))
