"""How many threads a call on arrays may use."""

import functools
import os
import sys
from types import FrameType, ModuleType

from flashpool._core.arguments import Reader
from flashpool._core.pickling import public
from flashpool._jit.compile_thread import on_compile_thread
from flashpool._jit.threads import MOST_THREADS, ThreadPool

WORK_PER_THREAD = 256 * 1024
"""Bytes of traffic that repay waking a thread that sleeps."""
_TASK_RUNNERS = frozenset({"dask.local", "distributed.worker"})

_chosen: int | None = None


@public
def set_num_threads(n: int) -> None:
    """Sets how many threads a call on arrays may use, in the whole process. Tensors follow PyTorch's setting.

    A result never depends on the number. A small call uses fewer threads, and a call inside a dask task one.

    Args:
        n: from 1 to 1024. The calling thread is one of them.

    Example:
        >>> before = flashpool.get_num_threads()
        >>> flashpool.set_num_threads(1)
        >>> flashpool.get_num_threads()
        1
        >>> flashpool.set_num_threads(before)
    """
    global _chosen
    count = Reader("set_num_threads").integer("n", n, n)
    if not 1 <= count <= MOST_THREADS:
        raise ValueError(f"set_num_threads: n is {count}, but it must be from 1 to {MOST_THREADS}")
    _chosen = count


@public
def get_num_threads() -> int:
    """Returns how many threads a call on arrays may use.

    That is the number given to `set_num_threads`, or else `OMP_NUM_THREADS`, or else the number of cores that
    the process may run on. Those two are read once, when first needed. Inside a dask task it is 1, since
    dask's own threads fill the cores.

    Example:
        >>> flashpool.get_num_threads() >= 1
        True
    """
    count = _chosen or _default_count()
    return 1 if count > 1 and "dask" in sys.modules and _is_in_dask_task() else count


@functools.cache
def _default_count() -> int:
    # The variable may list a number for each level of nesting. As in OpenMP, any other value is ignored.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min((outermost.isdecimal() and int(outermost)) or cores or 1, MOST_THREADS)


def _is_in_dask_task() -> bool:
    """dask's local schedulers leave no mark on their threads. This also finds a task of the user's own."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in _TASK_RUNNERS:
        frame = frame.f_back
    return frame is not None


@functools.cache
@on_compile_thread
def _thread_pool() -> ModuleType:
    """It loads llvmlite, so only a call that wants a second thread imports it."""
    from flashpool._jit import thread_pool

    return thread_pool


POOL = ThreadPool(get_num_threads, lambda count: _thread_pool().parallel_for(count), WORK_PER_THREAD, False)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_default_count.cache_clear)  # A worker may be given its own cores.
