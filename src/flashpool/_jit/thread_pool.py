"""A pool of native threads, for array libraries that have none.

The caller is thread 0. It offers each other thread its share, does its own, and then takes back every offer
that is still open. So it never waits for a thread to wake, and a thread that is late or missing costs only
its help. The caller wakes one thread, and each thread wakes two more.

No thread of the pool runs Python, and a call is one step for the interpreter, so an interrupt cannot leave
the pool half way. Threads and locks come from Python's stable C interface, which every system has.
"""

import ctypes
import functools
import os
import struct
from string import Template

from flashpool._jit.compile_thread import on_compile_thread
from flashpool._jit.compiler import Code
from flashpool._jit.instruction_sets import InstructionSet, sets_of_host
from flashpool._jit.threads import MOST_THREADS

SPINS = 2000
"""How often a thread looks before it sleeps. It is some 50 µs, in which a loop makes its next call."""

_IMPORTS = "allocate_lock", "acquire_lock", "release_lock", "start_new_thread"
_STATES = {"IDLE": 0, "OFFERED": 1, "RUNNING": 2, "AWAITED": 3}

# A thread's mode holds its rounding, and whether it flushes subnormals. Each share runs in the caller's.
_X86 = """
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
declare void @llvm.x86.sse2.pause()

define internal void @save_mode() nounwind {
  call void @llvm.x86.sse.stmxcsr(ptr @mode)
  ret void
}

define internal void @adopt_mode() nounwind {
  call void @llvm.x86.sse.ldmxcsr(ptr @mode)
  ret void
}

define internal void @pause() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}
"""

_ARM = """
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
declare void @llvm.aarch64.isb(i32)

define internal void @save_mode() nounwind {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  store i64 %mode, ptr @mode
  ret void
}

define internal void @adopt_mode() nounwind {
  %mode = load i64, ptr @mode
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}

define internal void @pause() nounwind {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}
"""

_POOL = Template("""
; A thread's state, whether it sleeps, and the lock that it sleeps on. They fill two cache lines.
%Thread = type { i64, i64, ptr, [13 x i64] }
; There is a spare one for each that the last threads would wake.
@threads = internal global [$RECORDS x %Thread] zeroinitializer, align 128
@started = internal global i64 0
@busy = internal global i64 0
@work = internal global ptr null
@context = internal global ptr null
@mode = internal global i64 0
@acquire_lock = internal global ptr null
@release_lock = internal global ptr null

define internal i1 @change(ptr %state, i64 %from, i64 %to) nounwind {
  %outcome = cmpxchg ptr %state, i64 %from, i64 %to seq_cst seq_cst
  %changed = extractvalue { i64, i1 } %outcome, 1
  ret i1 %changed
}

; Whether the state still has this value after a short wait.
define internal i1 @stays(ptr %state, i64 %value) nounwind {
start:
  br label %look
look:
  %spin = phi i64 [0, %start], [%next, %wait]
  %now = load atomic i64, ptr %state acquire, align 8
  %same = icmp eq i64 %now, %value
  %early = icmp ult i64 %spin, $SPINS
  %again = and i1 %same, %early
  br i1 %again, label %wait, label %done
wait:
  call void @pause()
  %next = add i64 %spin, 1
  br label %look
done:
  ret i1 %same
}

; Acquires or releases a thread's lock. Only the first reads its second argument, which says to wait.
define internal void @use_lock(ptr %import, i64 %number) nounwind {
  %slot = getelementptr %Thread, ptr @threads, i64 %number, i32 2
  %lock = load ptr, ptr %slot
  %function = load ptr, ptr %import
  call void %function(ptr %lock, i32 1)
  ret void
}

; If the thread has an offer and sleeps. Whoever clears the flag releases the lock, so that happens once.
define internal void @wake(i64 %number) nounwind {
start:
  %state = getelementptr %Thread, ptr @threads, i64 %number
  %now = load atomic i64, ptr %state seq_cst, align 8
  %offered = icmp eq i64 %now, $OFFERED
  br i1 %offered, label %ask, label %done
ask:
  %sleeps = getelementptr %Thread, ptr %state, i64 0, i32 1
  %slept = call i1 @change(ptr %sleeps, i64 1, i64 0)
  br i1 %slept, label %release, label %done
release:
  call void @use_lock(ptr @release_lock, i64 %number)
  br label %done
done:
  ret void
}

define internal void @run_share(i64 %number) nounwind {
  %work = load ptr, ptr @work
  %context = load ptr, ptr @context
  %end = add i64 %number, 1
  call void %work(i64 %number, i64 %end, ptr %context)
  ret void
}

define internal void @serve(i64 %number) nounwind {
start:
  %state = getelementptr %Thread, ptr @threads, i64 %number
  br label %wait
wait:
  %idle = call i1 @stays(ptr %state, i64 $IDLE)
  br i1 %idle, label %sleep, label %accept
sleep:
  %sleeps = getelementptr %Thread, ptr %state, i64 0, i32 1
  store atomic i64 1, ptr %sleeps seq_cst, align 8
  call void @wake(i64 %number)  ; An offer may have come just before the flag was set.
  call void @use_lock(ptr @acquire_lock, i64 %number)
  br label %wait
accept:
  %accepted = call i1 @change(ptr %state, i64 $OFFERED, i64 $RUNNING)
  br i1 %accepted, label %run, label %wait
run:
  %left = mul i64 %number, 2
  %right = add i64 %left, 1
  call void @wake(i64 %left)
  call void @wake(i64 %right)
  call void @adopt_mode()
  call void @run_share(i64 %number)
  %last = atomicrmw xchg ptr %state, i64 $IDLE seq_cst
  %awaited = icmp eq i64 %last, $AWAITED
  br i1 %awaited, label %tell, label %wait
tell:
  call void @use_lock(ptr @release_lock, i64 0)
  br label %wait
}

; Returns once this share is done, by its thread or else by the caller.
define internal void @finish(i64 %number) nounwind {
start:
  %state = getelementptr %Thread, ptr @threads, i64 %number
  %withdrawn = call i1 @change(ptr %state, i64 $OFFERED, i64 $IDLE)
  br i1 %withdrawn, label %run, label %wait
run:
  call void @run_share(i64 %number)
  br label %done
wait:
  call i1 @stays(ptr %state, i64 $RUNNING)
  %running = call i1 @change(ptr %state, i64 $RUNNING, i64 $AWAITED)
  br i1 %running, label %sleep, label %done
sleep:
  call void @use_lock(ptr @acquire_lock, i64 0)
  br label %done
done:
  ret void
}

; The range starts at 0, and has two shares or more. While one call has the pool, any other works alone.
define internal i32 @parallel_for(i64 %first, i64 %end, i64 %grain, ptr %work, ptr %context) nounwind {
start:
  %free = call i1 @change(ptr @busy, i64 0, i64 1)
  br i1 %free, label %publish, label %alone
alone:
  call void %work(i64 %first, i64 %end, ptr %context)
  ret i32 0
publish:
  store ptr %work, ptr @work
  store ptr %context, ptr @context
  call void @save_mode()
  br label %offer
offer:  ; From the last, so that a thread finds the offers of those that it wakes.
  %above = phi i64 [%end, %publish], [%number, %offer]
  %number = sub i64 %above, 1
  %state = getelementptr %Thread, ptr @threads, i64 %number
  store atomic i64 $OFFERED, ptr %state seq_cst, align 8
  %more = icmp ugt i64 %number, 1
  br i1 %more, label %offer, label %run
run:
  call void @wake(i64 1)
  call void @run_share(i64 0)
  br label %collect
collect:
  %share = phi i64 [1, %run], [%next, %collect]
  call void @finish(i64 %share)
  %next = add i64 %share, 1
  %rest = icmp ult i64 %next, %end
  br i1 %rest, label %collect, label %done
done:
  store atomic i64 0, ptr @busy release, align 8
  ret i32 0
}

; Takes the imports and a number of threads. Starts those that are missing, and returns `parallel_for`.
define ptr @entry(ptr %record) nounwind {
start:
  %fields = load { ptr, ptr, ptr, ptr, i64 }, ptr %record, align 1
  %allocate_lock = extractvalue { ptr, ptr, ptr, ptr, i64 } %fields, 0
  %acquire_lock = extractvalue { ptr, ptr, ptr, ptr, i64 } %fields, 1
  %release_lock = extractvalue { ptr, ptr, ptr, ptr, i64 } %fields, 2
  %start_new_thread = extractvalue { ptr, ptr, ptr, ptr, i64 } %fields, 3
  %wanted = extractvalue { ptr, ptr, ptr, ptr, i64 } %fields, 4
  store ptr %acquire_lock, ptr @acquire_lock
  store ptr %release_lock, ptr @release_lock
  br label %count
count:
  %number = load i64, ptr @started
  %missing = icmp ult i64 %number, %wanted
  br i1 %missing, label %allocate, label %done
allocate:
  %lock = call ptr %allocate_lock()
  %failed = icmp eq ptr %lock, null
  br i1 %failed, label %done, label %add
add:
  %slot = getelementptr %Thread, ptr @threads, i64 %number, i32 2
  store ptr %lock, ptr %slot
  call void @use_lock(ptr @acquire_lock, i64 %number)
  %next = add i64 %number, 1
  store i64 %next, ptr @started
  %is_caller = icmp eq i64 %number, 0
  br i1 %is_caller, label %count, label %thread
thread:
  call void %start_new_thread(ptr @serve, i64 %number)
  br label %count
done:
  ret ptr @parallel_for
}
""")


def text_for(isa: InstructionSet) -> str:
    pool = _POOL.substitute(_STATES, SPINS=SPINS, RECORDS=2 * MOST_THREADS)
    return f'target triple = "{isa.triple}"\n{_ARM if isa.is_arm else _X86}{pool}'


@functools.cache
def _code() -> Code:
    """Its globals are the pool's state, so they stay mapped for as long as the threads run."""
    baseline = sets_of_host()[-1]
    return Code(text_for(baseline), baseline)


@functools.cache
@on_compile_thread
def parallel_for(threads: int) -> int:
    """The address of the function that `ThreadPool` describes, once the pool has this many threads."""
    imports = [ctypes.cast(ctypes.pythonapi[f"PyThread_{name}"], ctypes.c_void_p).value for name in _IMPORTS]
    # Python reads the size of a new thread's stack from its interpreter, so this call keeps the GIL.
    entry = ctypes.cast(_code().entry, ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p))
    return entry(struct.pack("5Q", *imports, threads))


if hasattr(os, "register_at_fork"):
    # A child has none of the threads, and may have inherited the pool in mid-call. It makes its own.
    os.register_at_fork(after_in_child=_code.cache_clear)
    os.register_at_fork(after_in_child=parallel_for.cache_clear)
