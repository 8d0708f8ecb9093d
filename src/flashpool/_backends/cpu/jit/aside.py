"""Runs a function on a short-lived thread, out of reach of interrupts and of the caller's stack.

Python may raise `KeyboardInterrupt` on the main thread between any two steps. Neither llvmlite nor `import`
survives that: a string is freed twice, or a lock stays held. So all such work is done on another thread, one
job at a time. An interrupt ends only the caller's wait, and the job runs to its end. `threading.Thread` would
not do, because its `start` takes locks in Python on the caller's thread.
"""

import atexit
import functools
import gc
import os
import sys
import threading
from _thread import start_new_thread
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

STACK_BYTES = 8 * 2**20
"""What LLVM has when it runs as a program. A new thread's default is as little as 128 KB on some systems."""


class _Marker(threading.local):
    is_aside = False


_this_thread = _Marker()
_turn = threading.RLock()

locks: list[Any] = [_turn]
"""What `fork` waits for, since a child would inherit it as held by a thread that the child does not have."""


def _acquire_all() -> None:
    for lock in locks:
        lock.__enter__()


def _release_all() -> None:
    for lock in locks:
        lock.__exit__(None, None, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)


@atexit.register
def _finish() -> None:
    """An abandoned job must end before LLVM's own destructors run."""
    with _turn:
        pass


def _start(job: Callable[[], Result]) -> Callable[[], Result]:
    """Starts a thread, and returns the function that waits for its result."""
    outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def run() -> None:
        was_aside = _this_thread.is_aside
        try:
            _this_thread.is_aside = True
            outcome.put((job(), None))
        except BaseException as error:
            outcome.put((None, error))
        finally:
            _this_thread.is_aside = was_aside

    def wait() -> Result:
        result, error = outcome.get()
        if error:
            raise error
        return result

    try:
        start_new_thread(run, ())
    except RuntimeError:  # The process is out of threads, or is running its exit handlers.
        run()
    return wait


def _supervise(job: Callable[[], Result]) -> Result:
    """Runs the job on a second thread, with two settings of the process changed for it.

    This is itself run on a thread, so that no interrupt can keep the settings from being restored.
    """
    with _turn:
        # A collection would run the program's destructors on the job's thread, and some, such as Tk's, must
        # run on their own. A full one also takes longer than loading a kernel from the disk.
        collecting = gc.isenabled()
        gc.disable()
        try:
            usual = threading.stack_size(STACK_BYTES)
            wait = _start(job)
            threading.stack_size(usual)
            return wait()
        finally:
            if collecting:
                gc.enable()


def aside(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        job = functools.partial(function, *arguments, **keywords)
        if _this_thread.is_aside or sys.is_finalizing():
            return job()
        return _start(lambda: _supervise(job))()

    return call
