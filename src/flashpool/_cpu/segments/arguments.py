"""The arguments of the kernels for segments: tensors and counts by name, and lists that are not trusted.

The planner builds a kernel's arguments with `Memory` and `Count` among their leaves. The kernel sees a
`Buffer` and a `Value` in their places. Counts are read from memory, and are no part of a launch, because
mini-batches change them at every call: one prepared launch then serves every count of about the same size.
"""

import functools
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide
from flashpool._cpu.recipes import Step
from flashpool._jit.control import Variable, as_long_as, both, loop, when
from flashpool._jit.function import current
from flashpool._jit.launch import Fixed, Launch, Worker
from flashpool._jit.memory import Buffer
from flashpool._jit.shuffles import as_bits, pick
from flashpool._jit.trees import map_leaves
from flashpool._jit.values import Operand, Value, Width, constant, intrinsic, where

Stored: TypeAlias = Any
"""A `Memory` to the planner, and a `Buffer` to the kernel."""
BLOCK, SHORTEST_RUN = 32, 8
"""Equal entries are looked for a block at a time. A run of them fills the rows that go abreast."""
LONGEST_SKIP = 256
"""The longer no run has been found, the more entries pass before the next look."""


class Count(Enum):
    """A member's value is its place in the tensor of counts."""

    ROWS = 0
    ITEMS = 1
    SEGMENTS = 2


class Memory:
    """One of a recipe's tensors."""

    def __init__(self, number: int, dtype: DType) -> None:
        self.number, self.dtype = number, dtype


class Scratch:
    """Bytes that each thread has to itself."""

    def __init__(self, size: int) -> None:
        self.size = size


class _IndexError:
    """Stands for the flag that a kernel raises if an entry is wrong."""


class Numbers(NamedTuple):
    """A list whose entries should be from 0 up to `limit`. It may be one field of a list of records."""

    memory: Stored
    limit: Operand
    fields: Operand = Fixed(1)
    field: int = Fixed(0)
    index_error: Any = _IndexError
    mask: Stored | None = None  # an entry whose byte here is 0 is not looked at
    are_keys: bool = False  # such an entry then reads as `limit`, which is a spare group, and not as 0
    strides: tuple[Any, ...] = ()  # if each sheet has a list of its own

    def unchecked(self, position: Operand) -> Value:
        entry: Value = self.memory.load(position * self.fields + self.field)
        return entry.to(DType.int64)

    def read(self, position: Operand) -> Value:
        """A wrong entry is objected to and reads as 0, so that what follows stays inside its tensors."""
        entry = self.unchecked(position)
        is_right, counts = entry.within(self.limit), self.counts(position)
        if self.mask is None:  # A branch that is never taken is one instruction, where a selection is four.
            safe = Variable(entry)
            with when(~is_right, rarely=True):
                self.index_error.value, safe.value = False, 0
            return safe.value
        self.index_error.value &= is_right | ~counts
        return where(is_right & counts, entry, self.limit if self.are_keys else 0)

    def counts(self, position: Operand) -> Operand:
        return True if self.mask is None else self.mask.load(position) != 0

    def as_keys(self) -> "Numbers":
        return self._replace(are_keys=self.mask is not None)

    def _repeats(self, entry: Value, position: Value, end: Value) -> Value:
        """How many of the block's entries from `position` on are that one. 0 if no whole block is left."""
        lanes = min(current().isa.lanes(self.memory.dtype), BLOCK)
        block, repeats = Width(lanes, BLOCK // lanes), Variable(0)
        with when(position + BLOCK <= end):
            differs = self.memory.load(position, block) != entry
            if self.mask is not None:
                counts = self.mask.load(position, block) != 0
                differs = where(entry == self.limit, counts, differs | ~counts)
            bits = sum(as_bits(each) << lanes * number for number, each in enumerate(differs.registers))
            repeats.value = intrinsic("ctpop", (bits - 1) & ~bits & (2**BLOCK - 1))
        count: Value = repeats.value
        return count

    def runs(self, first: Value, end: Value) -> Iterator[tuple[Value | None, Value, Value]]:
        """Loops over spans of a list of keys. Yields the entry that all of a span hold, or else None.

        A kernel that updates a table for each of many equal entries would wait for its own last store.
        """
        if not (isinstance(self.fields, int) and self.fields == 1):
            yield None, first, end
            return
        stop, stride, found = Variable(first), Variable(0), Variable(0)
        skip = Variable(SHORTEST_RUN)
        for start in loop(first, end, stride):
            entry, stop.value, found.value = self.read(start), start, BLOCK
            for _ in as_long_as(lambda: found.value == BLOCK):
                found.value = self._repeats(entry, stop.value, end)
                stop.value += found.value
            for is_run in both(stop.value >= start + SHORTEST_RUN):
                stop.value = stop.value if is_run else (start + skip.value).clamp(max=end)
                skip.value = SHORTEST_RUN if is_run else (2 * skip.value).clamp(max=LONGEST_SKIP)
                yield entry if is_run else None, start, stop.value
            stride.value = stop.value - start


class Tasks(NamedTuple):
    """A thread's share of the tasks. How much a task covers is settled only when the counts are read."""

    first: Value
    end: Value
    number: Operand

    def share_of(self, total: Operand) -> tuple[Value, Value]:
        size = ceil_divide(total, self.number)
        return (self.first * size).clamp(max=total), (self.end * size).clamp(max=total)


Kernel: TypeAlias = Callable[[Any, Tasks], Value | None]
"""It may return whether all was right, besides what its `Numbers` find."""


@functools.cache
def _unnumbered(dtype: DType) -> Memory:
    """Which of a recipe's tensors a kernel is given is no part of its text."""
    return Memory(-1, dtype)


_SCRATCH = Scratch(0)


def _bound(arguments: tuple[Kernel, Any, Operand], worker: Worker) -> Value:
    kernel, tree, tasks = arguments
    pointers, is_right = iter(worker.tensors), Variable(constant(True, DType.bool))
    counts, regions = Buffer(next(pointers), DType.int64), iter(worker.scratch)

    def bind(leaf: Any) -> Any:
        if isinstance(leaf, Memory):
            return Buffer(next(pointers), leaf.dtype)
        if leaf is _SCRATCH:
            return Buffer(next(regions), DType.uint8)
        if isinstance(leaf, Count):
            return counts.load(leaf.value)
        return is_right if leaf is _IndexError else leaf

    verdict = kernel(map_leaves(bind, tree), Tasks(worker.first, worker.end, tasks))
    return ~(is_right.value if verdict is None else is_right.value & verdict)


def step(name: str, kernel: Kernel, arguments: Any, counts: Memory, tasks: int, work: int) -> Step:
    numbers, scratch = [counts.number], []

    def note(leaf: Any) -> Any:
        if isinstance(leaf, Scratch):
            scratch.append(leaf.size)
            return _SCRATCH
        if not isinstance(leaf, Memory):
            return leaf
        numbers.append(leaf.number)
        return _unnumbered(leaf.dtype)

    tree = map_leaves(note, arguments)
    return Step(
        name, Launch(_bound, (kernel, tree, tasks), len(numbers), tasks, work, tuple(scratch)), numbers
    )


def sum_of_lanes(vector: Value) -> Value:
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = pick(vector, range(half)) + pick(vector, range(half, vector.lanes))
    return vector
