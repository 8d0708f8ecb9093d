"""A counting sort of the items, and the kernels that read the caller's offsets.

The items are cut into parts, one for each thread. `tally` counts each part's items for every key. `scan`
turns those counts into the place where each part's first item of a key goes, and `place` writes the items
there. Items with equal keys keep their order, so the result is the same for any number of parts.

Items that a mask leaves out go last. If `tally` finds that the keys never fall, `place` has nothing to move.
"""

from collections.abc import Iterator
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._cpu.segments.arguments import Numbers, Stored, Tasks, sum_of_lanes
from flashpool._jit.control import Variable, as_long_as, both, loop, when
from flashpool._jit.function import current
from flashpool._jit.memory import Buffer
from flashpool._jit.values import SCALAR, Operand, Value, Width, constant, lane_numbers, where

BLOCK_MULTIPLE = 16
"""A block of keys is a whole number of vectors, on every instruction set."""
PLACE_BATCH = 256


class Sort(NamedTuple):
    keys: Numbers
    items: Operand
    parts: Operand
    blocks: Operand  # the keys are cut into so many, which are scanned apart
    block: Operand  # the keys in each
    cursors: Stored  # for each part, a number for each key
    totals: Stored  # for each block, the items that each part has in it
    falls: Stored | None = None  # for each part, whether a key in it is less than the one before

    def part(self, number: Value) -> tuple[Value, Value, Stored]:
        first, end = Tasks(number, number + 1, self.parts).share_of(self.items)
        return first, end, self.cursors.at(number * self.blocks * self.block)


def _falls(keys: Numbers, first: Value, end: Value) -> Value:
    """Stops at the first fall, so keys in no order cost next to nothing."""
    vector, position = Width(current().isa.lanes(keys.memory.dtype)), Variable(first.clamp(min=1))
    falls = Variable(constant(False, DType.bool))
    for width in (vector, SCALAR):
        for _ in as_long_as(lambda: ~falls.value & (position.value + width.total <= end)):  # noqa: B023
            at = position.value
            falls.value = (keys.memory.load(at, width) < keys.memory.load(at - 1, width)).any()
            position.value = at + width.total
    verdict: Value = falls.value
    return verdict


def _count(keys: Numbers, counts: Stored, first: Value, end: Value) -> None:
    for shared, start, stop in keys.runs(first, end):
        if shared is not None:
            counts.store(shared, counts.load(shared) + (stop - start).to(counts.dtype))
            continue
        for item in loop(start, stop):
            key = keys.read(item)
            counts.store(key, counts.load(key) + 1)


def _count_in_order(keys: Numbers, counts: Stored, first: Value, end: Value) -> None:
    """Notes where each key ends, so no store waits for another, and then takes the differences."""
    with when(first < end):
        for item in loop(first, end):
            counts.store(keys.read(item), (item + 1).to(counts.dtype))
        start = Variable(first.to(counts.dtype))
        for key in loop(keys.read(first), keys.read(end - 1) + 1):
            stop = counts.load(key).clamp(min=start.value)
            counts.store(key, stop - start.value)
            start.value = stop


def tally(sort: Sort, tasks: Tasks) -> None:
    vector = Width(current().isa.lanes(sort.cursors.dtype))
    for part in loop(tasks.first, tasks.end):
        first, end, counts = sort.part(part)
        counts.fill(sort.blocks * sort.block, constant(0, counts.dtype))
        falls: Operand = True
        if sort.falls is not None:
            falls = _falls(sort.keys, first, end)
            sort.falls.store(part, falls.to(sort.falls.dtype))
        for is_in_any_order in both(falls):
            (_count if is_in_any_order else _count_in_order)(sort.keys, counts, first, end)
        for block in loop(0, sort.blocks):
            total = Variable(constant(0, counts.dtype, vector))
            for key in loop(block * sort.block, (block + 1) * sort.block, vector.lanes):
                total.value += counts.load(key, vector)
            sort.totals.store(block * sort.parts + part, sum_of_lanes(total.value))


def scan(arguments: tuple[Sort, Stored], tasks: Tasks) -> None:
    """Also writes where each key's items start, and after the last key the number of items."""
    sort, bounds = arguments
    position = Variable(constant(0, bounds.dtype))
    for number in loop(0, tasks.first * sort.parts):
        position.value += sort.totals.load(number)
    pitch = sort.blocks * sort.block
    for key in loop(tasks.first * sort.block, (tasks.end * sort.block).clamp(max=sort.keys.limit + 1)):
        bounds.store(key, position.value)
        for part in loop(0, sort.parts):
            count = sort.cursors.load(part * pitch + key)
            sort.cursors.store(part * pitch + key, position.value)
            position.value += count


def place(arguments: tuple[Sort, Stored, tuple[Numbers | None, ...]], tasks: Tasks) -> None:
    """Writes a record for each item. A field is the item's entry in a list, or with None its own number."""
    (sort, records, fields), positions = arguments, Buffer.on_stack(DType.int64, PLACE_BATCH)

    def write(item: Value, position: Value) -> None:
        for number, field in enumerate(fields):
            records.store(position + number, (item if field is None else field.read(item)).to(records.dtype))

    for part in loop(tasks.first, tasks.end):
        first, end, cursors = sort.part(part)
        for is_in_order in both(_is_in_order(sort)):
            if is_in_order:
                for item in loop(_numbered(records, first, end) if fields == (None,) else first, end):
                    write(item, item * len(fields))
                continue
            for start in loop(first, end, PLACE_BATCH):
                stop = (start + PLACE_BATCH).clamp(max=end)
                # A batch's places are all found, and asked of the cache, before any is written.
                for item in loop(start, stop):
                    position = _next_place(sort, cursors, item) * len(fields)
                    positions.store(item - start, position)
                    records.prefetch(position, 1, level=1)
                for item in loop(start, stop):
                    write(item, positions.load(item - start))


def _numbered(records: Stored, first: Value, end: Value) -> Value:
    """Writes their own numbers into whole vectors of records, and returns where those end."""
    vector = Width(current().isa.lanes(records.dtype))
    whole = end - ((end - first) & (vector.lanes - 1))
    for item in loop(first, whole, vector.lanes):
        records.store(item, lane_numbers(vector, records.dtype) + item)
    return whole


def _is_in_order(sort: Sort) -> Operand:
    if sort.falls is None:
        return False
    falls = Variable(constant(0, sort.falls.dtype))
    for part in loop(0, sort.parts):
        falls.value |= sort.falls.load(part)
    return falls.value == 0


def _next_place(sort: Sort, cursors: Stored, item: Value) -> Value:
    key = sort.keys.read(item)
    cursor = cursors.load(key)
    cursors.store(key, cursor + 1)
    # Another thread of the caller's may have changed the keys since they were counted.
    position = cursor.to(DType.int64)
    return where(position.within(sort.items), position, 0)


class Bounds(NamedTuple):
    """Where the items of each group start, and after the last group where they end. It may be wrong."""

    memory: Stored
    groups: Operand
    items: Operand

    def at(self, group: Operand, least: Operand = 0) -> Value:
        bound: Value = self.memory.load(group).to(DType.int64)
        return bound.clamp(least, self.items)

    def length(self, group: Operand) -> Value:
        count: Value = self.memory.load(group + 1) - self.memory.load(group)
        return count if count.dtype.itemsize >= 4 else count.to(DType.int32)

    def reached_by(self, effort: Value) -> Value:
        """The group that is under way after this much work, if each group and each item counts as one."""
        low, high = Variable(0), Variable(self.groups)
        for _ in loop(0, 64, step := Variable(1)):
            middle = (low.value + high.value) >> 1
            is_before = self.at(middle) + middle <= effort
            low.value, high.value = where(is_before, middle, low.value), where(is_before, high.value, middle)
            step.value = where(high.value - low.value > 1, constant(1, DType.int64), 64)
        found: Value = low.value
        return found

    def spans(self, low: Value, high: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Loops over the groups that the work from `low` up to `high` touches, with their spans of items.

        The spans follow each other whatever the bounds hold, so wrong ones cannot make the work quadratic.
        """
        with when(low < high):
            group = self.reached_by(low)
            start = Variable(self.at(group))
            for number in loop(group, self.reached_by(high - 1) + 1):
                first = start.value
                start.value = end = self.at(number + 1, first)
                yield number, first, end


def check_offsets(bounds: Bounds, tasks: Tasks) -> Value:
    offsets = bounds.memory
    is_right = Variable(
        (offsets.load(0) == 0) & (offsets.load(bounds.groups).to(DType.int64) == bounds.items)
    )
    for group in loop(*tasks.share_of(bounds.groups)):
        is_right.value &= offsets.load(group) <= offsets.load(group + 1)
    verdict: Value = is_right.value
    return verdict


def expand(arguments: tuple[Bounds, Stored], tasks: Tasks) -> None:
    """Writes the number of each item's group."""
    bounds, numbers = arguments
    low, high = tasks.share_of(bounds.items + bounds.groups)
    for group, first, end in bounds.spans(low, high):
        for item in loop(first.clamp(min=low - group), end.clamp(max=high - group)):
            numbers.store(item, group.to(numbers.dtype))
