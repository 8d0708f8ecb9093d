"""Which kernels an operation on segments takes, and the temporaries that pass between them."""

import dataclasses

from flashpool._core.contract import Purpose
from flashpool._core.dtypes import DType, in_dtype
from flashpool._core.geometry import ceil_divide
from flashpool._core.reductions import Mean, Saves, Sum
from flashpool._core.segments.operations import SegmentOperation
from flashpool._core.segments.problem import MOST_NARROW, SegmentProblem
from flashpool._cpu.recipes import Recipe, Step
from flashpool._cpu.reducers import Reducer, Request, reducers_for
from flashpool._cpu.segments import dots, lists, sorting, tables
from flashpool._cpu.segments.arguments import Count, Kernel, Memory, Numbers, step
from flashpool._cpu.segments.columns import Columns
from flashpool._cpu.segments.job import Entries, RowJob
from flashpool._cpu.segments.lists import PIECE, Lists
from flashpool._cpu.segments.sorting import BLOCK_MULTIPLE, Bounds, Sort
from flashpool._cpu.segments.tables import Tables
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed
from flashpool._jit.values import Operand, Width

MOST_TASKS = 4096
ITEMS_PER_PART = 16 * 1024
KEYS_PER_BLOCK = 16 * 1024
MOST_BLOCKS = 256
MOST_TABLES = 32
ITEMS_PER_RECORD = 8
ITEM_WORK = 32
"""What a scalar step for one item or key counts as, in bytes of traffic, when threads are given work."""


class Planner:
    """Writes one recipe. The problem's counts are upper bounds: a kernel reads the real ones as it runs."""

    def __init__(
        self, operation: SegmentOperation, problem: SegmentProblem, isa: InstructionSet, threads: int
    ) -> None:
        self.operation, self.problem, self.isa, self.threads = operation, problem, isa, threads
        operands, results = operation.slots(problem)
        self.tensors = {
            slot.operand.name: Memory(number, DType.uint8 if slot.dtype is DType.bool else slot.dtype)
            for number, slot in enumerate(operands + results)
        }
        self.results = tuple(self.tensors[slot.operand.name] for slot in results)
        self.counts = Memory(len(self.tensors), DType.int64)
        self.most = {Count.ROWS: problem.rows, Count.ITEMS: problem.items, Count.SEGMENTS: problem.segments}
        self.position = DType.int32 if max(self.most.values()) <= MOST_NARROW else DType.int64
        if operation is SegmentOperation.SORT:
            self.position = problem.winner_dtype
        self.steps: list[Step] = []
        self.temporaries: list[int] = []
        self.gather = Numbers(self.tensors["gather"], Count.ROWS) if problem.gather_dtype else None
        self.index = Numbers(self.tensors["index"], Count.SEGMENTS) if problem.index_dtype else None
        self.bounds = None if self.index else Bounds(self.tensors["offsets"], Count.SEGMENTS, Count.ITEMS)

    def recipe(self) -> Recipe:
        if self.bounds is not None:
            self._add("check_offsets", sorting.check_offsets, self.bounds, self.problem.segments * 8)
        if self.operation is SegmentOperation.DOT:
            self._dot()
        elif self.operation is SegmentOperation.BACKWARD:
            self._backward()
        elif self.operation is SegmentOperation.SORT:
            assert self.index is not None
            self._sorted(self.index, self.gather, False)
        else:
            self._reduce(0, False, (self.tensors["input"],), (), self.results)
        return Recipe(tuple(self.steps), tuple(self.temporaries))

    def _temporary(self, dtype: DType, length: int) -> Memory:
        self.temporaries.append(length * dtype.itemsize)
        return Memory(self.counts.number + len(self.temporaries), dtype)

    def _add(self, name: str, kernel: Kernel, arguments: object, work: int, tasks: int = MOST_TASKS) -> None:
        self.steps.append(step(name, kernel, arguments, self.counts, tasks, work))

    # The lists

    def _counted(self, keys: Numbers) -> tuple[Sort, Bounds]:
        items, groups = self.problem.items, self.most[keys.limit]
        # Every part has a counter for every key, so their number is held to a few for each item.
        parts = max(min(self.threads, items // ITEMS_PER_PART, 4 * items // groups), 1)
        blocks = min(ceil_divide((groups + 1) * parts, KEYS_PER_BLOCK), MOST_BLOCKS)
        block = ceil_divide(groups + 1, blocks * BLOCK_MULTIPLE) * BLOCK_MULTIPLE
        cursors, totals = (self._temporary(self.position, parts * blocks * each) for each in (block, 1))
        sort = Sort(keys, Count.ITEMS, parts, blocks, block, cursors, totals)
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

    def _segment_of_each(self) -> Numbers:
        if self.index is not None:
            return self.index
        numbers = self._temporary(self.position, self.problem.items)
        self._add(
            "expand", sorting.expand, (self.bounds, numbers), (self.problem.items + self.problem.segments) * 8
        )
        return Numbers(numbers, Count.SEGMENTS)

    def _divisors(self) -> Bounds | None:
        """What a derivative of the mean divides by."""
        if not isinstance(self.problem.reduction, Mean):
            return None
        return self.bounds if self.index is None else self._counted(self.index)[1]

    # The arithmetic

    def _reducers(self, wide_sums: bool = False, exact: bool = True) -> tuple[Reducer, ...]:
        problem, backward = self.problem, self.operation is SegmentOperation.BACKWARD
        has_winners = problem.reduction.selects and self.operation is not SegmentOperation.POOL
        request = Request(
            problem.reduction,
            problem.dtype,
            backward=backward,
            wide=wide_sums or (has_winners and self.position is DType.int64),
            exact=exact,
            winners=problem.winner_dtype if has_winners else None,
            overlapping=True,
        )
        return reducers_for(request)

    def _empty(self, backward: bool, results: tuple[Memory, ...]) -> Operand:
        """The result of a target without entries. The usual 0 is compiled in."""
        is_pooled = not backward and self.operation.purpose is Purpose.FORWARD
        value = in_dtype(self.problem.reduction.value_if_empty, results[0].dtype) if is_pooled else 0
        return Fixed(0) if value == 0 else float(value) if results[0].dtype.is_floating_point else value

    def _reduce(
        self,
        stage: int,
        backward: bool,
        sources: tuple[Memory, ...],
        companions: tuple[Memory, ...],
        results: tuple[Memory, ...],
    ) -> None:
        """Adds the steps of one of the reduction's passes."""
        problem, reducer = self.problem, self._reducers()[stage]
        # Tables add long chains, and so does the step that finishes long lists.
        wide = self._reducers(wide_sums=True)[stage] if reducer.rounds else reducer
        if backward and problem.reduction.saves is Saves.WINNERS:
            # A winner is compared in a lane of the gradient's size, which must hold the number of any item.
            wide = dataclasses.replace(reducer, lane=DType.float64)
            reducer = wide if self.position is DType.int64 else reducer
        targets, rows = (self.gather, self._segment_of_each()) if backward else (self.index, self.gather)
        job = RowJob(
            reducer,
            Columns.of(problem.width, reducer, self.isa),
            Entries(Count.ITEMS, rows, None),
            backward,
            sources,
            companions,
            results,
            self.tensors.get("weights"),
            self._divisors() if backward else None,
            self._empty(backward, results),
        )
        if targets is None and backward:
            self._add("singles", lists.singles, job, 2 * problem.items * self._row_work(job))
        elif targets is None:
            assert self.bounds is not None
            self._by_lists(job, wide, self.bounds)
        elif job.columns.is_narrow:
            self._by_tables(self._with(job, wide), targets)
        else:
            bounds, entries = self._sorted(targets, rows, problem.weighted or reducer.needs.tag)
            self._by_lists(job._replace(entries=entries), wide, bounds)

    def _with(self, job: RowJob, reducer: Reducer) -> RowJob:
        return job._replace(reducer=reducer, columns=Columns.of(self.problem.width, reducer, self.isa))

    def _row_work(self, job: RowJob) -> int:
        return self.problem.width * job.reducer.lane.itemsize + ITEM_WORK

    def _by_lists(self, job: RowJob, finisher: Reducer, bounds: Bounds) -> None:
        items, targets, work = self.problem.items, self.most[bounds.groups], self._row_work(job)
        length = (items // PIECE + 1) * self.problem.width
        states = tuple(self._temporary(member, length) for member in job.reducer.members)
        hasty = self._reducers(exact=False)[0]
        arguments = Lists(job, bounds, states, hasty if hasty.misses_nan else None)
        self._add("lists", lists.reduce, arguments, (items + targets) * work)
        # Without what it does not read, one finishing kernel serves more kinds of call.
        entries = job.entries._replace(sources=None)
        job = self._with(job, finisher)._replace(entries=entries, sources=(), weights=None, divisors=None)
        self._add("finish", lists.finish, Lists(job, bounds, states), targets * 8 + items // PIECE * work)

    def _by_tables(self, job: RowJob, targets: Numbers) -> None:
        items, groups, work = self.problem.items, self.most[targets.limit], self._row_work(job)
        # Clearing and merging the tables must stay a small share of the work. A power of two splits evenly.
        affordable = max(items // (ITEMS_PER_RECORD * groups), 2 if items >= groups // 2 else 1)
        parts = 1 << max(min(affordable, items // ITEMS_PER_PART, MOST_TABLES).bit_length() - 1, 0)
        memory = self._temporary(DType.uint8, parts * groups * tables.record_bytes(job, self.position))
        arguments = Tables(job, targets, parts, memory, self.position)
        self._add("tables", tables.accumulate, arguments, (items + parts * groups) * work, parts)
        self._add("merge", tables.merge, arguments, parts * groups * work)

    def _backward(self) -> None:
        gradient, saved = self.tensors["gradient"], self.tensors.get("saved")
        if saved is None or self.problem.reduction.saves is Saves.WINNERS:
            self._reduce(0, True, (gradient,) if saved is None else (gradient, saved), (), self.results)
            return
        length = self.problem.segments * self.problem.width
        states = tuple(self._temporary(dtype, length) for dtype in self._reducers()[0].signature.results)
        self._reduce(0, False, (saved,), (gradient,), states)
        self._reduce(1, True, states, (saved,), self.results)

    def _dot(self) -> None:
        problem, width = self.problem, self.problem.width
        is_long = width > 2 * PIECE * self.isa.lanes(DType.float32)
        lane = Request(Sum(), problem.dtype, wide=is_long).sum_lane
        vector = Width(min(self.isa.lanes(lane), 1 << (width.bit_length() - 1)))
        gradient, input, segments = self.tensors["gradient"], self.tensors["input"], self._segment_of_each()
        job = dots.DotJob(
            lane,
            vector,
            width,
            Count.ITEMS,
            gradient,
            segments,
            input,
            self.gather,
            self._divisors(),
            *self.results,
        )
        self._add("dot", dots.dot, job, problem.items * (2 * width * problem.dtype.itemsize + ITEM_WORK))
