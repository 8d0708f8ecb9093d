"""Every task runs once, however the threads come."""

import ctypes

import pytest
import torch

from flashpool._backends.cpu.jit import threads
from flashpool._backends.cpu.jit.control import loop
from flashpool._backends.cpu.jit.instruction_sets import sets_of_host
from flashpool._backends.cpu.jit.launch import Launch, prepare
from flashpool._backends.cpu.jit.memory import Buffer

Body = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
ParallelFor = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, Body, ctypes.c_void_p)


def count(_, worker):
    counts = Buffer(worker.tensors[0], torch.int64)
    for task in loop(worker.first, worker.end):
        counts.store(task, counts.load(task) + 1)


def times_run(monkeypatch, tasks, workers):
    monkeypatch.setattr(torch, "get_num_threads", lambda: workers)
    counts = torch.zeros(tasks, dtype=torch.int64)
    prepare(Launch(count, (), 1, tasks, work=2**40), sets_of_host()[0])(counts.data_ptr())
    return counts.tolist()


@pytest.mark.parametrize("workers", [1, 2, 3, 7, 10_000])
@pytest.mark.parametrize("tasks", [1, 5, 64, 1001])
def test_each_task_runs_once(monkeypatch, tasks, workers):
    assert times_run(monkeypatch, tasks, workers) == [1] * tasks


@pytest.mark.parametrize(
    ("kilobytes", "pool", "wakes"),
    [(95, 2, False), (96, 2, True), (96, 64, False), (1000, 64, False), (1100, 64, True), (200, 8, True)],
)
def test_a_larger_pool_is_woken_only_for_more_work(monkeypatch, kilobytes, pool, wakes):
    calls = []
    spy = ParallelFor(lambda *_: calls.append(True) or 0)
    monkeypatch.setattr(threads, "parallel_for_address", lambda: ctypes.cast(spy, ctypes.c_void_p).value)
    monkeypatch.setattr(torch, "get_num_threads", lambda: pool)
    counts = torch.zeros(100, dtype=torch.int64)
    prepare(Launch(count, (), 1, len(counts), 1024 * kilobytes), sets_of_host()[0])(counts.data_ptr())
    assert bool(calls) == wakes == (counts.sum() == 0)


def test_a_worker_takes_what_its_neighbours_have_not_begun(monkeypatch):
    @ParallelFor
    def last_worker_alone(begin, end, grain, body, frame):
        body(end - 1, end, frame)
        return 0

    address = ctypes.cast(last_worker_alone, ctypes.c_void_p).value
    monkeypatch.setattr(threads, "parallel_for_address", lambda: address)
    assert times_run(monkeypatch, 600, 6) == [1] * 300 + [0] * 200 + [1] * 100
