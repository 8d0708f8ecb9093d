"""The threads of calls on arrays. Nothing here imports torch."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.isolation import isolated, run_python

import flashpool
from flashpool import get_num_threads, pool, segment_pool, set_num_threads
from flashpool._jit import compiler, instruction_sets, thread_pool

IMAGE = np.random.default_rng(0).normal(size=(2, 700, 701)).astype(np.float32)
Work = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
ParallelFor = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, Work, ctypes.c_void_p)


@pytest.fixture(autouse=True)
def restore_the_count(monkeypatch):
    monkeypatch.setattr(flashpool._arrays.threads, "_chosen", None)


def smooth():
    return pool(IMAGE, "mean", (3, 2), 1)


def run_shares(count, work):
    ParallelFor(thread_pool.parallel_for(count))(0, count, 1, Work(lambda first, end, _: work(first)), None)


def meet(count):
    """Returns the threads that were in the pool's shares all at once. Each waits for the others."""
    barrier, met = threading.Barrier(count, timeout=30), set()
    run_shares(count, lambda _: (barrier.wait(), met.add(threading.get_ident())))
    return met


def test_every_thread_takes_a_share_whether_it_slept_or_not():
    for count, pause in (2, 0), (7, 0), (7, 0.05), (3, 0):
        time.sleep(pause)
        met = meet(count)
        assert len(met) == count and threading.get_ident() in met


def test_each_share_runs_once_whoever_takes_it():
    for _ in range(300):
        ran = []
        run_shares(9, ran.append)
        assert sorted(ran) == list(range(9))


def test_only_a_large_call_asks_for_threads(monkeypatch):
    asked, parallel_for = [], thread_pool.parallel_for
    monkeypatch.setattr(thread_pool, "parallel_for", lambda count: asked.append(count) or parallel_for(count))
    set_num_threads(3)
    smooth()
    pool(IMAGE[0, :64, :64].copy(), "mean", (3, 2), 1)
    assert asked == [3]


def test_results_do_not_depend_on_the_count():
    rows = IMAGE.reshape(-1, 20)
    index, results = np.arange(len(rows)) * 7 % 1001, []
    for count in 1, 2, 3, 7:
        set_num_threads(count)
        results.append((smooth(), pool(IMAGE.ravel(), "sum", (None,)), segment_pool(rows, index, "sum")))
    for others in results[1:]:
        for found, expected in zip(others, results[0], strict=True):
            assert_array_equal(found, expected)


def test_many_callers_at_once():
    set_num_threads(1)
    expected = smooth()
    set_num_threads(4)
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(lambda _: np.array_equal(smooth(), expected), range(40)))


@pytest.mark.parametrize(
    ("count", "error"), [(0, ValueError), (-1, ValueError), (10**6, ValueError), (2.0, TypeError)]
)
def test_a_bad_count_changes_nothing(count, error):
    set_num_threads(np.int8(5))
    with pytest.raises(error, match=r"^set_num_threads: n is"):
        set_num_threads(count)
    assert get_num_threads() == 5


@pytest.mark.parametrize(("value", "count"), [("3", 3), (" 5,2", 5), ("", None), ("0", None), ("all", None)])
def test_the_default_count(value, count, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(11)), raising=False)
    assert flashpool._arrays.threads._default_count.__wrapped__() == (count or 11)


def test_the_pool_compiles_for_the_other_architecture():
    for triple, pause in ("aarch64-unknown-linux-gnu", "isb"), ("x86_64-pc-windows-msvc", "pause"):
        (isa,) = instruction_sets.sets_for(triple, set())
        assert pause in compiler.assembly(thread_pool.text_for(isa), isa)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@isolated()
def test_a_child_that_is_forked_in_mid_call_has_threads_of_its_own():
    set_num_threads(3)
    expected, is_inside, may_leave = smooth(), threading.Event(), threading.Event()
    holder = threading.Thread(target=run_shares, args=(3, lambda _: (is_inside.set(), may_leave.wait())))
    holder.start()
    is_inside.wait()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(len(meet(3)) != 3 or not np.array_equal(smooth(), expected))
    )
    child.start()
    child.join(60)
    may_leave.set()
    holder.join()
    assert child.exitcode == 0 and len(meet(3)) == 3


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
@isolated()
def test_interrupts_leave_the_pool_whole():
    set_num_threads(1)
    expected = smooth()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for turn in range(100):
        set_num_threads(2 + turn // 10)
        with suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 1e-5 * (1 + turn * 7 % 100))
            while True:
                smooth()
        assert_array_equal(smooth(), expected)
    assert len(meet(11)) == 11


@pytest.mark.slow
def test_a_process_exits_while_the_threads_spin():
    script = "import numpy, flashpool; print(flashpool.pool(numpy.ones((900, 900)), 'sum', (2, 2)).max())"
    assert run_python("-c", script, OMP_NUM_THREADS="8") == "4.0\n"
