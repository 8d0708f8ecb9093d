"""Every task runs once, however the threads come."""

import ctypes

import pytest
import torch

from flashpool._core.dtypes import DType
from flashpool._jit import threads
from flashpool._jit.control import loop
from flashpool._jit.instruction_sets import sets_of_host
from flashpool._jit.launch import Launch, prepare
from flashpool._jit.memory import Buffer
from flashpool._torch import cpu

Body = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
ParallelFor = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, Body, ctypes.c_void_p)


def count(_, worker):
    counts = Buffer(worker.tensors[0], DType.int64)
    for task in loop(worker.first, worker.end):
        counts.store(task, counts.load(task) + 1)


def times_run(tasks, workers, parallel_for=None, work=2**40):
    """On PyTorch's pool, unless a `ParallelFor` is given."""
    address = ctypes.cast(parallel_for or cpu.host().threads.parallel_for(workers), ctypes.c_void_p).value
    counts = torch.zeros(tasks, dtype=torch.int64)
    pool = threads.ThreadPool(lambda: workers, lambda _: address)
    prepare(Launch(count, (), 1, tasks, work), sets_of_host()[0], pool)(counts.data_ptr())
    return counts.tolist()


@pytest.mark.parametrize("workers", [1, 2, 3, 7, 10_000])
@pytest.mark.parametrize("tasks", [1, 5, 64, 1001])
def test_each_task_runs_once(tasks, workers):
    assert times_run(tasks, workers) == [1] * tasks


@pytest.mark.parametrize(
    ("kilobytes", "pool", "wakes"),
    [(95, 2, False), (96, 2, True), (96, 64, False), (1000, 64, False), (1100, 64, True), (200, 8, True)],
)
def test_a_larger_pool_is_woken_only_for_more_work(kilobytes, pool, wakes):
    calls = []
    spy = ParallelFor(lambda *_: calls.append(True) or 0)
    counts = times_run(100, pool, spy, 1024 * kilobytes)
    assert bool(calls) == wakes == (sum(counts) == 0)


def test_a_worker_takes_what_its_neighbours_have_not_begun():
    @ParallelFor
    def last_worker_alone(begin, end, grain, body, frame):
        body(end - 1, end, frame)
        return 0

    assert times_run(600, 6, last_worker_alone) == [1] * 300 + [0] * 200 + [1] * 100
