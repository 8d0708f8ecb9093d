"""How a kernel's pieces are shared among PyTorch's threads.

Each worker owns a run of pieces, so that it meets the same memory from one operator to the next. It then
takes what the next three workers have not begun, since cores differ in speed, by design or by their load.
"""

import ctypes
import functools

import torch

from flashpool._cpu.jit.instruction_sets import Unsupported

WORK_PER_THREAD = 48 * 1024
"""Bytes of traffic that repay waking one more thread."""
WORK_PER_PIECE = 128 * 1024
MOST_PIECES = 32
MOST_WORKERS = 512
"""Their counts take 64 KB of the caller's stack."""

# The record starts with the number of workers, the pieces of each, and the address of torch_parallel_for.
# The frame holds the record, the report, and each worker's count of claimed pieces, two cache lines apart.
ENTRY = """
define internal void @share(i64 %first, i64 %end, ptr %frame) nounwind {
start:
  %record = load ptr, ptr %frame
  %workers = load i64, ptr %record, align 1
  %second = getelementptr i64, ptr %record, i64 1
  %pieces = load i64, ptr %second, align 1
  %third = getelementptr i64, ptr %frame, i64 2
  %counts = load ptr, ptr %third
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
  call void @work(i64 %piece, i64 %first, ptr %frame)
  br label %claim
leave:
  %following = add i64 %turn, 1
  %more = icmp ult i64 %turn, %last
  br i1 %more, label %visit, label %done
done:
  ret void
}

define i64 @entry(ptr %record) nounwind "no-builtins" "probe-stack"="inline-asm" {
start:
  %frame = alloca [3 x i64]
  %report = getelementptr i64, ptr %frame, i64 1
  store ptr %record, ptr %frame
  store i64 0, ptr %report
  %workers = load i64, ptr %record, align 1
  %alone = icmp eq i64 %workers, 1
  br i1 %alone, label %here, label %shared
here:
  call void @work(i64 0, i64 0, ptr %frame)
  br label %done
shared:
  %counts = alloca [16 x i64], i64 %workers
  %third = getelementptr i64, ptr %frame, i64 2
  store ptr %counts, ptr %third
  br label %clear
clear:
  %worker = phi i64 [0, %shared], [%following, %clear]
  %count = getelementptr [16 x i64], ptr %counts, i64 %worker
  store i64 0, ptr %count
  %following = add i64 %worker, 1
  %more = icmp ult i64 %following, %workers
  br i1 %more, label %clear, label %fork
fork:
  %address = getelementptr i64, ptr %record, i64 2
  %parallel_for = load ptr, ptr %address, align 1
  %error = call i32 %parallel_for(i64 0, i64 %workers, i64 1, ptr @share, ptr %frame)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %failure, label %done
failure:
  ret i64 -1
done:
  %reported = load i64, ptr %report
  ret i64 %reported
}
"""


@functools.cache
def parallel_for_address() -> int:
    # A library's handle also finds the symbols of those that it depends on, such as libtorch_cpu.
    try:
        function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    except AttributeError as error:
        raise Unsupported("this build of PyTorch does not export torch_parallel_for") from error
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)
