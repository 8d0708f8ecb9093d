"""How a kernel's pieces are shared among the threads of a pool that the caller provides.

Each worker owns a run of pieces, so that it meets the same memory from one operator to the next. It then
takes what the next three workers have not begun, since cores differ in speed, by design or by their load.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

WORK_PER_THREAD = 48 * 1024
"""Bytes of traffic that repay giving work to one more of OpenMP's threads."""
WORK_PER_PIECE = 128 * 1024
MOST_PIECES = 32
MOST_THREADS = 1024
"""Of flashpool's own pool."""


class ThreadPool(NamedTuple):
    size: Callable[[], int]
    # For some workers, the address of `int32 f(int64 first, int64 end, int64 grain, work, void *data)`, which
    # shares a range among them as calls of `void work(int64 first, int64 end, void *data)`, and returns 0.
    # It may run any split on any thread, or all on the caller's, as PyTorch's does when nested. So the range
    # counts workers, and a worker finds its scratch memory from the range, never from a thread's number.
    parallel_for: Callable[[int], int]
    work_per_thread: int = WORK_PER_THREAD
    wakes_all: bool = True  # however few of them get work


THIS_THREAD = ThreadPool(lambda: 1, lambda workers: 0)

# `entry` takes a record of 64-bit words. It starts with the number of workers, the pieces of each, the
# address of `parallel_for` and that of the counts. The frame holds the record and the outcome.
ENTRY = """
define internal void @share(i64 %first, i64 %end, ptr %frame) nounwind {
start:
  %record = load ptr, ptr %frame
  %workers = load i64, ptr %record, align 1
  %second = getelementptr i64, ptr %record, i64 1
  %pieces = load i64, ptr %second, align 1
  %fourth = getelementptr i64, ptr %record, i64 3
  %counts = load ptr, ptr %fourth, align 1
  %last = add i64 %end, 2
  br label %visit
visit:
  %turn = phi i64 [%first, %start], [%following, %leave]
  %owner = urem i64 %turn, %workers
  %count = getelementptr [16 x i64], ptr %counts, i64 %owner
  %base = mul i64 %owner, %pieces
  br label %claim
claim:
  %number = atomicrmw add ptr %count, i64 1 monotonic
  %free = icmp ult i64 %number, %pieces
  br i1 %free, label %run, label %leave
run:
  %piece = add i64 %base, %number
  call void @watch(i64 %piece, i64 %first, ptr %frame)
  br label %claim
leave:
  %following = add i64 %turn, 1
  %more = icmp ult i64 %turn, %last
  br i1 %more, label %visit, label %done
done:
  ret void
}

define i64 @entry(ptr %record) nounwind {
start:
  %frame = alloca [2 x i64]
  %outcome = getelementptr i64, ptr %frame, i64 1
  store ptr %record, ptr %frame
  store i64 0, ptr %outcome
  %workers = load i64, ptr %record, align 1
  %alone = icmp eq i64 %workers, 1
  br i1 %alone, label %here, label %shared
here:
  call void @watch(i64 0, i64 0, ptr %frame)
  br label %done
shared:
  %address = getelementptr i64, ptr %record, i64 2
  %parallel_for = load ptr, ptr %address, align 1
  %error = call i32 %parallel_for(i64 0, i64 %workers, i64 1, ptr @share, ptr %frame)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %failure, label %done
failure:
  ret i64 -1
done:
  %flags = load i64, ptr %outcome
  ret i64 %flags
}
"""


@functools.cache
def counts_for(workers: int) -> type[ctypes.Array[ctypes.c_int64]]:
    """The type of the counts of each worker's claimed pieces. They start at 0, two cache lines apart."""
    return ctypes.c_int64 * (16 * workers)


def largest_pool(work: int) -> int:
    """The most threads that a pool may have, for this much work to repay waking them.

    OpenMP wakes its whole pool however few of them get work. Two threads need `WORK_PER_THREAD` each. One
    more is reckoned at a third of that, since most of the first cost is the loop's own. Only the figure for
    two was measured.
    """
    return 2 + 3 * (work - 2 * WORK_PER_THREAD) // WORK_PER_THREAD
