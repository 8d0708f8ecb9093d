"""The steps that say which items belong together, and the recipe that all steps are added to."""

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide
from flashpool._core.segments.operations import SegmentOperation
from flashpool._core.segments.problem import MOST_NARROW, SegmentProblem
from flashpool._cpu.recipes import Step
from flashpool._cpu.segments import sorting
from flashpool._cpu.segments.arguments import Count, Kernel, Memory, Numbers, step
from flashpool._cpu.segments.job import Entries
from flashpool._cpu.segments.sorting import BLOCK_MULTIPLE, Bounds, Sort
from flashpool._jit.launch import Fixed

MOST_TASKS = 4096
ITEMS_PER_PART = 16 * 1024
KEYS_PER_BLOCK = 16 * 1024
MOST_BLOCKS = 256
ITEM_WORK = 32
"""What a scalar step for one item or key counts as, in bytes of traffic, when threads are given work."""


class Grouping:
    """The problem's counts are upper bounds: a kernel reads the real ones as it runs."""

    def __init__(self, operation: SegmentOperation, problem: SegmentProblem, threads: int) -> None:
        self.operation, self.problem, self.threads = operation, problem, threads
        operands, results = operation.slots(problem)
        self.tensors = {
            slot.operand.name: Memory(number, DType.uint8 if slot.dtype is DType.bool else slot.dtype)
            for number, slot in enumerate(operands + results)
        }
        self.counts = Memory(len(self.tensors), DType.int64)
        self.most = {Count.ROWS: problem.rows, Count.ITEMS: problem.items, Count.SEGMENTS: problem.segments}
        self.position = DType.int32 if max(self.most.values()) <= MOST_NARROW else DType.int64
        if operation is SegmentOperation.SORT:
            self.position = problem.winner_dtype
        self.steps: list[Step] = []
        self.temporaries: list[int] = []
        self.mask = self.tensors.get("mask")
        self.gather = self._numbers("gather", Count.ROWS)
        self.index = self._numbers("index", Count.SEGMENTS)
        self.bounds = None if self.index else Bounds(self.tensors["offsets"], Count.SEGMENTS, Count.ITEMS)
        if self.bounds is not None:
            self._add("check_offsets", sorting.check_offsets, self.bounds, problem.segments * 8)
            if self.mask is not None:  # The offsets count items that are left out, too.
                self.index, self.bounds = self._segment_of_each(), None

    def _numbers(self, name: str, limit: Count) -> Numbers | None:
        return Numbers(self.tensors[name], limit, mask=self.mask) if name in self.tensors else None

    def _temporary(self, dtype: DType, length: int) -> Memory:
        self.temporaries.append(length * dtype.itemsize)
        return Memory(self.counts.number + len(self.temporaries), dtype)

    def _add(self, name: str, kernel: Kernel, arguments: object, work: int, tasks: int = MOST_TASKS) -> None:
        self.steps.append(step(name, kernel, arguments, self.counts, tasks, work))

    def _counted(self, keys: Numbers) -> tuple[Sort, Bounds]:
        items, groups = self.problem.items, self.most[keys.limit]
        # Every part has a counter for every key, so their number is held to a few for each item.
        parts = max(min(self.threads, items // ITEMS_PER_PART, 4 * items // groups), 1)
        blocks = min(ceil_divide((groups + 1) * parts, KEYS_PER_BLOCK), MOST_BLOCKS)
        block = ceil_divide(groups + 1, blocks * BLOCK_MULTIPLE) * BLOCK_MULTIPLE
        cursors, totals = (self._temporary(self.position, parts * blocks * each) for each in (block, 1))
        falls = self._temporary(DType.uint8, parts) if keys.mask is None else None
        sort = Sort(keys.as_keys(), Count.ITEMS, parts, blocks, block, cursors, totals, falls)
        bounds = self.tensors.get("bounds") or self._temporary(self.position, groups + 1)
        self._add("tally", sorting.tally, sort, items * ITEM_WORK, parts)
        self._add("scan", sorting.scan, (sort, bounds), groups * parts * 8, blocks)
        return sort, Bounds(bounds, keys.limit, Count.ITEMS)

    def _sorted(self, keys: Numbers, sources: Numbers | None, with_items: bool) -> tuple[Bounds, Entries]:
        """A list for each key, of the sources of the items that have it."""
        sort, bounds = self._counted(keys)
        fields = (None,) if sources is None else (sources, None) if with_items else (sources,)
        records = self.tensors.get("sources") or self._temporary(
            self.position, self.problem.items * len(fields)
        )
        self._add("place", sorting.place, (sort, records, fields), self.problem.items * ITEM_WORK, sort.parts)
        numbers = [
            Numbers(records, Count.ITEMS if field is None else field.limit, Fixed(len(fields)), Fixed(number))
            for number, field in enumerate(fields)
        ]
        return bounds, Entries(Count.ITEMS, numbers[0], numbers[-1] if with_items else None)

    def _lists(self, with_items: bool) -> tuple[Bounds, Entries]:
        """The rows of each segment."""
        if self.index is not None:
            return self._sorted(self.index, self.gather, with_items)
        assert self.bounds is not None
        return self.bounds, Entries(Count.ITEMS, self.gather, None)

    def _segment_of_each(self) -> Numbers:
        if self.index is not None:
            return self.index
        numbers = self._temporary(self.position, self.problem.items)
        self._add(
            "expand", sorting.expand, (self.bounds, numbers), (self.problem.items + self.problem.segments) * 8
        )
        return Numbers(numbers, Count.SEGMENTS, mask=self.mask)

    def _lengths(self) -> Bounds | None:
        """Bounds that say how many items each segment has."""
        return self.bounds if self.index is None else self._counted(self.index)[1]
