"""Running a kernel: its arguments, its cache, its scratch memory and its share of PyTorch's threads."""

import ctypes
import functools
import itertools
import struct
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from flashpool._cpu.jit.compiler import Code
from flashpool._cpu.jit.control import when
from flashpool._cpu.jit.function import writing
from flashpool._cpu.jit.memory import CACHE_LINE, Buffer
from flashpool._cpu.jit.target import Target, Unsupported
from flashpool._cpu.jit.trees import map_leaves
from flashpool._cpu.jit.values import Parameter, Value, typed

CACHED_KERNELS = 512
WORK_PER_THREAD = 48 * 1024
"""Bytes of traffic that repay waking one more thread."""


class Fixed(int):
    """An integer to compile into a kernel. A plain int or float among its arguments is read at run time."""


class Worker(NamedTuple):
    """What one thread is given: the tasks from `first` up to `end`, and untyped pointers."""

    first: Value
    end: Value
    tensors: list[str]
    scratch: list[str]


Generator = Callable[[Any, Worker], Value | None]
"""Writes a kernel from its arguments. It may return a condition to report."""


class Launch(NamedTuple):
    """Tasks write apart from each other, and their results do not depend on which worker runs them."""

    generator: Generator
    arguments: Any
    tensors: int
    tasks: int
    work: int
    scratch: tuple[int, ...] = ()  # the bytes of each region that a worker needs


class _Source(NamedTuple):
    """All that a kernel's text depends on. `int` and `float` stand in `arguments` for run-time numbers."""

    generator: Generator
    arguments: Any
    tensors: int
    regions: int
    target: Target


def _split(launch: Launch, target: Target) -> tuple[_Source, bytes]:
    record = bytearray()

    def take(leaf: Any) -> Any:
        if type(leaf) is int:
            record.extend(struct.pack("3Q", *Parameter.words(leaf)))
        elif type(leaf) is float:
            record.extend(struct.pack("d", leaf))
        else:
            return int(leaf) if type(leaf) is Fixed else leaf
        return type(leaf)

    arguments = map_leaves(take, launch.arguments)
    return _Source(launch.generator, arguments, launch.tensors, len(launch.scratch), target), bytes(record)


_MODULE = """
target triple = "{triple}"
{declarations}

define internal void @work(i64 %first, i64 %end, ptr %frame) nounwind noinline "no-builtins"
    "probe-stack"="inline-asm" "min-legal-vector-width"="512" "prefer-vector-width"="{bits}" {{
{body}
ret void
}}

; The record starts with the number of workers and the address of torch_parallel_for.
define i64 @entry(ptr %record) nounwind {{
  %frame = alloca [2 x i64]
  %report = getelementptr i64, ptr %frame, i64 1
  store ptr %record, ptr %frame
  store i64 0, ptr %report
  %workers = load i64, ptr %record, align 1
  %alone = icmp eq i64 %workers, 1
  br i1 %alone, label %here, label %shared
here:
  call void @work(i64 0, i64 1, ptr %frame)
  br label %done
shared:
  %second = getelementptr i64, ptr %record, i64 1
  %parallel_for = load ptr, ptr %second, align 1
  %error = call i32 %parallel_for(i64 0, i64 %workers, i64 1, ptr @work, ptr %frame)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %failure, label %done
failure:
  ret i64 -1
done:
  %reported = load i64, ptr %report
  ret i64 %reported
}}
"""


def _text(source: _Source) -> str:
    with writing(source.target) as function:
        record = Buffer(function.compute("load ptr, ptr %frame"), torch.int64)
        words = (record.load(number) for number in itertools.count())

        def pointer(address: Value) -> str:
            return function.compute(f"inttoptr {address} to ptr")

        def bind(leaf: Any) -> Any:
            if leaf is int:
                return Parameter(next(words), next(words), next(words))
            return next(words).view(torch.float64) if leaf is float else leaf

        workers, _, block = next(words), next(words), next(words)
        tensors = [pointer(next(words)) for _ in range(source.tensors)]
        tasks, share = next(words), next(words)
        # A thread may be handed several workers' tasks. It uses the scratch of the first.
        first, end = Value(["%first"], torch.int64), Value(["%end"], torch.int64)
        scratch = [pointer(block + first * share + next(words)) for _ in range(source.regions)]
        worker = Worker(tasks * first // workers, tasks * end // workers, tensors, scratch)
        report = source.generator(map_leaves(bind, source.arguments), worker)
        if report is not None:
            with when(report, rarely=True):
                slot = Buffer("%frame", torch.int64).at(1).pointer
                function.do(f"store atomic {typed(1)}, ptr {slot} monotonic, align 8")
    return _MODULE.format(
        triple=source.target.triple,
        declarations="\n".join(sorted(function.declarations)),
        bits=8 * source.target.vector_bytes,
        body=function.text,
    )


def text_of(launch: Launch, target: Target) -> str:
    return _text(_split(launch, target)[0])


@functools.lru_cache(CACHED_KERNELS)
def _compile(source: _Source) -> Code:
    return Code(_text(source), source.target)


@functools.cache
def parallel_for_address() -> int:
    # A library's handle also finds the symbols of those that it depends on, such as libtorch_cpu.
    try:
        function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    except AttributeError as error:
        raise Unsupported("this build of PyTorch does not export torch_parallel_for") from error
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)


class _Scratch(threading.local):
    """One block for each calling thread, which grows to the most that a launch has asked for."""

    size = 0
    address = 0

    def take(self, size: int) -> int:
        if size > self.size:
            self._block = ctypes.create_string_buffer(size + CACHE_LINE)
            self.size, self.address = size, -(-ctypes.addressof(self._block) // CACHE_LINE) * CACHE_LINE
        return self.address


scratch = _Scratch()


def prepare(launch: Launch, target: Target) -> Callable[..., bool]:
    """A function of the tensors' addresses that runs the launch, and returns whether a worker reported."""
    source, arguments = _split(launch, target)
    code, parallel_for = _compile(source), parallel_for_address()
    sizes = [-(-size // CACHE_LINE) * CACHE_LINE for size in launch.scratch]
    *offsets, share = itertools.accumulate(sizes, initial=0)
    tail = struct.pack(f"{2 + len(offsets)}Q", launch.tasks, share, *offsets) + arguments
    pack = struct.Struct(f"{3 + launch.tensors}Q{len(tail)}s").pack
    most_workers = max(1, min(launch.tasks, launch.work // WORK_PER_THREAD))

    def run(*addresses: int) -> bool:
        workers = most_workers if most_workers == 1 else min(most_workers, torch.get_num_threads())
        block = scratch.take(share * workers) if share else 0
        # The closure holds `code`, so a kernel that leaves the cache stays mapped while it runs.
        outcome: int = code.entry(pack(workers, parallel_for, block, *addresses, tail))
        if outcome < 0:
            raise RuntimeError("flashpool: PyTorch could not run a kernel on its threads")
        return outcome > 0

    return run
