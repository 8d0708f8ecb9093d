"""Ctrl-C may arrive between any two steps of a call. Every later call must still work.

A trace function raises `KeyboardInterrupt` at each point of a call in turn. A point is the start of a line,
or the entry to or exit from a Python function, the first time that the call reaches it.
"""

import faulthandler
import itertools
import multiprocessing
import signal
import sys
import threading
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from support.isolation import isolated

import flashpool
from flashpool._core.replay import forget_traces
from flashpool._engine import dispatch
from flashpool._jit import launch

alone_on_our_kernels = isolated(FLASHPOOL_BACKEND="cpu", OMP_NUM_THREADS="1")
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks a process for each point")


def trace(call, visit):
    def tracer(frame, event, _):
        visit((frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno, event))
        return tracer

    sys.settrace(tracer)
    try:
        call()
    finally:
        sys.settrace(None)


def points_of(call, *files):
    """The points that a call reaches, in the files whose paths hold any of these words."""
    reached = {}
    trace(call, reached.setdefault)
    return [point for point in reached if any(word in point[0] for word in files)]


def is_interrupted(call, point):
    def visit(reached):
        if reached == point:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        trace(call, visit)
        return False
    return True


def check_interrupts_of_a_new_shape(*files, replays=True):
    """Each call is wider than the last, so it fills the caches of plans, and needs more scratch memory."""
    narrow, widths = torch.randn(1, 1, 12, 400), itertools.count(1000, 16)
    expected = F.max_pool2d(narrow, (9, 50), 1)

    def pool(input):
        values = flashpool.max_pool2d(input, (9, 50), 1)
        return values, *torch.autograd.grad(values, input, torch.ones_like(values))

    def new_call():
        input = torch.randn(1, 1, 9, next(widths), requires_grad=True)
        vars(launch.scratch).clear()
        flashpool.max_pool2d(narrow, (9, 50), 1)
        if not replays:
            forget_traces()
        return input, lambda: pool(input)

    for _ in range(20):
        new_call()[1]()
    # Now and then a call also ranks the kernels, or records its plan.
    first, *others = (points_of(new_call()[1], *files) for _ in range(8))
    points, interrupted = [point for point in first if all(point in each for each in others)], 0
    assert any(name == "take" for _, name, _, _ in points)
    for point in points:
        input, call = new_call()
        interrupted += is_interrupted(call, point)
        assert flashpool.max_pool2d(narrow, (9, 50), 1).equal(expected), point
        values, gradient = call()
        across = F.max_pool1d(input.detach().amax(-2), 50, 1)
        assert values.flatten().equal(across.flatten()) and gradient.sum() == values.numel(), point
    assert interrupted > 0.9 * len(points)


@alone_on_our_kernels
def test_while_scratch_memory_grows():
    check_interrupts_of_a_new_shape("launch.py")


@pytest.mark.slow
@alone_on_our_kernels
def test_while_a_call_is_planned_and_run():
    check_interrupts_of_a_new_shape("", replays=False)
    check_interrupts_of_a_new_shape("")


@pytest.mark.slow
@alone_on_our_kernels
def test_while_segments_regions_and_medians_run():
    """The calls take turns, and each must find the scratch memory and the caches that the last one left."""
    rows, index = torch.randn(300, 16, requires_grad=True), torch.randint(20, (300,))
    image, boxes = torch.randn(1, 8, 30, 30, requires_grad=True), torch.tensor([[0, 2.0, 3.0, 20.0, 25.0]])

    def both_ways(function, input, *arguments):
        values = function(input, *arguments)
        return values, *torch.autograd.grad(values, input, torch.ones_like(values))

    calls = [
        lambda: both_ways(flashpool.segment_pool, rows, index, "max"),
        lambda: both_ways(flashpool.roi_align, image, boxes, 3),
        lambda: both_ways(flashpool.pool, image, "median", (3, 3), 1),
    ]
    expected = [call() for call in calls]
    for call in calls:
        vars(launch.scratch).clear()
        points, interrupted = points_of(call, "flashpool"), 0
        for point in points:
            vars(launch.scratch).clear()
            interrupted += is_interrupted(call, point)
            torch.testing.assert_close([each() for each in calls], expected, rtol=0, atol=0)
        assert interrupted > 0.9 * len(points) > 0


def in_a_child(function, *arguments):
    """Runs a function in a copy of this process, for what a process does only once."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def run():
        faulthandler.dump_traceback_later(40, exit=True)
        sender.send(function(*arguments))

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    sender.close()
    with suppress(EOFError):
        result = receiver.recv()
    child.join()
    assert child.exitcode == 0, arguments
    return result


def check_interrupts_of_a_first_time(call, check, *files):
    def interrupt_and_check(point):
        interrupted = is_interrupted(call, point)
        # A lock that the interrupt left held would stop only other threads.
        other = threading.Thread(target=check)
        other.start()
        other.join()
        check()
        return interrupted

    points = in_a_child(points_of, call, *files)
    assert sum(in_a_child(interrupt_and_check, point) for point in points) > 0.9 * len(points) > 0


def runs_on_our_kernels(function, input):
    with dispatch.recording() as ran:
        values = function(input, 2)
    assert values.equal(input.unfold(-1, 2, 2).amax(-1))
    return [choice.backend for choice in ran] == ["cpu"]


@needs_fork
@pytest.mark.slow
@isolated(OMP_NUM_THREADS="1")
def test_while_the_first_kernel_is_compiled_or_loaded():
    input = torch.randn(4, 64)

    def check():
        assert runs_on_our_kernels(flashpool.max_pool1d, input)

    # llvmlite does not survive an interrupt, so the caller's thread must never be inside it.
    assert not in_a_child(points_of, lambda: flashpool.max_pool1d(input, 2), "llvmlite")
    check_interrupts_of_a_first_time(lambda: flashpool.max_pool1d(input, 2), check, "compile_thread.py")


@needs_fork
@pytest.mark.slow
@isolated(OMP_NUM_THREADS="1")
def test_while_enable_switches():
    input = torch.randn(64, 4096)
    flashpool.max_pool1d(input, 2)

    def switch():
        flashpool.enable()
        flashpool.disable()
        with flashpool.enabled():
            F.max_pool1d(input, 2)

    def check():
        flashpool.disable()
        assert not runs_on_our_kernels(F.max_pool1d, input)
        with flashpool.enabled():
            assert runs_on_our_kernels(F.max_pool1d, input)
        assert not runs_on_our_kernels(F.max_pool1d, input)

    check_interrupts_of_a_first_time(switch, check, "models")


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
@isolated(FLASHPOOL_BACKEND="cpu", FLASHPOOL_CACHE="off", OMP_NUM_THREADS="1")
def test_real_signals_during_compiles():
    """The last compile is abandoned too, so the process must also exit cleanly while it runs."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    input, interrupted = torch.randn(4, 2048), 0
    for kernel in range(2, 8):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.002 * kernel)
            flashpool.max_pool1d(input, kernel)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            interrupted += 1
        if kernel % 2 == 0:
            assert flashpool.max_pool1d(input, kernel).equal(F.max_pool1d(input, kernel))
    assert interrupted
