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
    is_compile_thread = False


_this_thread = _Marker()
_turn = threading.RLock()
"""Held by the thread whose job is running."""
_starting = threading.RLock()
"""Held while the size of new stacks, which is a setting of the process, is changed for one thread."""

locks: list[Any] = [_turn, _starting]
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


def _run(job: Callable[[], Any], outcome: SimpleQueue[tuple[Any, BaseException | None]]) -> None:
    with _turn:
        # A collection would run the program's destructors on this thread, and some, such as Tk's, must run on
        # their own. A full one also takes longer than loading a kernel from the disk.
        was_collecting = gc.isenabled()
        try:
            gc.disable()
            _this_thread.is_compile_thread = True
            ending: tuple[Any, BaseException | None] = job(), None
        except BaseException as error:
            ending = None, error
        finally:
            _this_thread.is_compile_thread = False
            if was_collecting:
                gc.enable()
    outcome.put(ending)


def _start_with_a_large_stack(*arguments: Any) -> None:
    usual = threading.stack_size(STACK_BYTES)
    try:
        start_new_thread(_run, arguments)
    finally:
        threading.stack_size(usual)


def on_compile_thread(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        job = functools.partial(function, *arguments, **keywords)
        if _this_thread.is_compile_thread or sys.is_finalizing():
            return job()
        outcome: SimpleQueue[tuple[Result, BaseException | None]] = SimpleQueue()
        try:
            with _starting:
                _start_with_a_large_stack(job, outcome)
        except RuntimeError:  # The process is out of threads, or is running its exit handlers.
            _run(job, outcome)
        result, error = outcome.get()
        if error:
            raise error
        return result

    return call
