"""Running a kernel: its arguments, its cache and its scratch memory."""

import ctypes
import functools
import itertools
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import smaller
from flashpool._core.replay import example, opaque, pinned
from flashpool._jit import outcomes, threads
from flashpool._jit.compile_thread import on_compile_thread
from flashpool._jit.compiler import Code
from flashpool._jit.control import when
from flashpool._jit.function import writing
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.memory import CACHE_LINE, Buffer
from flashpool._jit.trees import flatten, map_leaves
from flashpool._jit.values import Parameter, Value, typed

CACHED_KERNELS = 512
CACHED_TABLES = 64
SCRATCH_GAP = 16 * 1024
"""Prefetches run on past a worker's scratch memory, and would take lines that the next worker is writing."""
SCRATCH_KEPT_PER_THREAD = 32 * 2**20
"""A larger block is freed after its call, so that one unusual call does not hold memory for good."""


class Fixed(int):
    """An integer to compile into a kernel. A plain int or float among its arguments is read at run time.

    So are `bytes`, which are a table: the kernel is given a pointer to them.
    """


def unfixed(number: int) -> int:
    """The number as one that is read at run time. Unlike `int`, it leaves a plan valid for other sizes."""
    return +number


class Worker(NamedTuple):
    """What a thread is given at a time: the tasks from `first` up to `end`, and untyped pointers."""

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


@dataclass(frozen=True)
class _Source:
    """A launch, which equals any other that has the same text."""

    form: tuple[Any, ...]  # all that the text depends on. `int` and `float` stand for run-time numbers
    isa: InstructionSet
    launch: Launch = field(compare=False)


@opaque
@functools.lru_cache(4096)
def _packed_integer(number: int) -> bytes:
    return struct.pack("3Q", *Parameter.words(number))


@opaque
def _packed_float(number: float) -> bytes:
    return struct.pack("d", number)


@opaque
def _packed_words(*numbers: int) -> bytes:
    return struct.pack(f"{len(numbers)}Q", *numbers)


@opaque
def _joined(*parts: bytes) -> bytes:
    return b"".join(parts)


@functools.cache
def _header(tensors: int) -> Callable[..., bytes]:
    """Packs the words of a record that differ from one run to the next."""
    return struct.Struct(f"{5 + tensors}Q").pack


@opaque
@functools.lru_cache(CACHED_TABLES)
def _table(contents: bytes) -> bytes:
    """One object for equal contents, so that plans for many sizes share it."""
    return contents


@opaque
def _address(table: bytes) -> bytes:
    return bytes(ctypes.c_char_p(table))


def _split(launch: Launch, isa: InstructionSet) -> tuple[_Source, list[bytes], list[bytes]]:
    """What is compiled in, the record of what is read at run time, and the tables that this points to."""
    form, record, tables = flatten(launch.arguments), [], []
    for place, item in enumerate(form):
        if item.__class__ is int:  # as a `Symbol` says too
            form[place] = int
            record.append(_packed_integer(item))
        elif item.__class__ is float:
            form[place] = float
            record.append(_packed_float(item))
        elif item.__class__ is bytes:
            form[place] = bytes
            tables.append(_table(item))
            record.append(_address(tables[-1]))
    compiled_in = pinned((launch.generator, launch.tensors, len(launch.scratch), *form))
    return _Source(compiled_in, isa, example(launch)), record, tables


_MODULE = """
target triple = "{triple}"
{declarations}

define internal void @work(i64 %piece, i64 %worker, ptr %frame) nounwind noinline "no-builtins"
    {probes} "min-legal-vector-width"="512" "prefer-vector-width"="{bits}" {{
{body}
ret void
}}

{entry}
"""


def text_of(launch: Launch, isa: InstructionSet) -> str:
    return _write(launch, isa)[0]


def _write(launch: Launch, isa: InstructionSet) -> tuple[str, int]:
    """The kernel's text, and the bytes of its annex, which starts each worker's scratch memory."""
    with writing(isa) as function:
        record = Buffer(function.compute("load ptr, ptr %frame"), DType.int64)
        words = (record.load(number) for number in itertools.count())

        def pointer(address: Value) -> str:
            return function.compute(f"inttoptr {address} to ptr")

        def bind(leaf: Any) -> Any:
            if type(leaf) is int:
                return Parameter(next(words), next(words), next(words))
            if type(leaf) is float:
                return next(words).view(DType.float64)
            if type(leaf) is bytes:
                return pointer(next(words))
            return int(leaf) if type(leaf) is Fixed else leaf

        workers, pieces, _, _, block = itertools.islice(words, 5)
        tensors = [pointer(next(words)) for _ in range(launch.tensors)]
        tasks, share = next(words), next(words)
        piece, number = Value(["%piece"], DType.int64), Value(["%worker"], DType.int64)
        own = block + number * share
        function.annex, scratch = pointer(own), [pointer(own + next(words)) for _ in launch.scratch]
        first, end = (tasks * edge // (workers * pieces) for edge in (piece, piece + 1))
        worker = Worker(first, end, tensors, scratch)
        report = launch.generator(map_leaves(bind, launch.arguments), worker)
        if report is not None:
            with when(report, rarely=True):
                slot = Buffer("%frame", DType.int64).at(1).pointer
                function.compute(f"atomicrmw or ptr {slot}, {typed(outcomes.REPORTED)} monotonic")
    text = _MODULE.format(
        triple=isa.triple,
        # A large frame touches each page in turn, lest it leap the stack's guard. On Windows it always does,
        # through `__chkstk`, and this attribute would become a call to a symbol that is missing.
        probes="" if isa.is_windows else '"probe-stack"="inline-asm"',
        declarations="\n".join(sorted(function.declarations)),
        bits=8 * isa.vector_bytes,
        body=function.text,
        entry=outcomes.watch(isa) + threads.ENTRY,
    )
    return text, function.annex_bytes


@functools.lru_cache(CACHED_KERNELS)
@on_compile_thread
def _compile(source: _Source) -> tuple[Code, int]:
    text, annex = _write(source.launch, source.isa)
    return Code(text, source.isa), annex


class _Scratch(threading.local):
    """One block for each calling thread, which grows as launches ask for more."""

    _block = ctypes.create_string_buffer(0)

    def take(self, size: int, workers: int) -> Any:
        """At least `size` bytes, which last as long as the caller holds them.

        The block is the only state, so an interrupt at any point leaves the old one or the new one.
        """
        if size <= len(self._block):
            return self._block
        memory = ctypes.create_string_buffer(size + CACHE_LINE)
        block = (ctypes.c_char * size).from_buffer(memory, -ctypes.addressof(memory) % CACHE_LINE)
        if size <= SCRATCH_KEPT_PER_THREAD * workers:
            self._block = block
        return block


scratch = _Scratch()


def prepare(launch: Launch, isa: InstructionSet, pool: threads.ThreadPool) -> Callable[..., int]:
    """A function of the tensors' addresses that runs the launch, and returns the bits of `outcomes`."""
    source, arguments, tables = _split(launch, isa)
    (code, annex), pool_size = _compile(source), pool.size
    sizes = [-(-size // CACHE_LINE) * CACHE_LINE for size in (annex, *launch.scratch)]
    *offsets, share = itertools.accumulate(sizes)
    gap = SCRATCH_GAP if share else 0
    tail = _joined(_packed_words(launch.tasks, share + gap, *offsets), *arguments)
    pack = _header(launch.tensors)
    most_workers = smaller(launch.tasks, launch.work // pool.work_per_thread)
    most_pieces = smaller(launch.tasks, launch.work // threads.WORK_PER_PIECE)
    largest_pool = threads.largest_pool(launch.work) if pool.wakes_all else threads.MOST_THREADS

    def run(*addresses: int) -> int:
        nonlocal tables  # The closure must hold them, since the record has only their addresses.
        workers, pieces, parallel_for, claims = 1, 1, 0, 0
        if most_workers > 1 and 1 < (available := pool_size()) <= largest_pool:
            workers = min(most_workers, available)
            pieces = min(most_pieces // workers, threads.MOST_PIECES) or 1
            counts = threads.counts_for(workers)()
            parallel_for, claims = pool.parallel_for(workers), ctypes.addressof(counts)
        block = scratch.take((share + gap) * workers - gap, workers) if share else None
        start = ctypes.addressof(block) if block is not None else 0
        # The closure holds `code`, so a kernel that leaves the cache stays mapped while it runs.
        outcome: int = code.entry(pack(workers, pieces, parallel_for, claims, start, *addresses) + tail)
        if outcome < 0:
            raise RuntimeError("flashpool: the thread pool could not run a kernel")
        return outcome

    return run
