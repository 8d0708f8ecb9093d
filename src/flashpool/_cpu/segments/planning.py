"""Which kernels an operation on segments takes, and the temporaries that pass between them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from flashpool._core.contract import Purpose
from flashpool._core.dtypes import DType, in_dtype
from flashpool._core.geometry import ceil_divide
from flashpool._core.reductions import Mean, Sum
from flashpool._core.segments.operations import SegmentOperation
from flashpool._cpu.recipes import Recipe
from flashpool._cpu.reducers import Reducer, Request, reducers_for, softmax
from flashpool._cpu.segments import dots, lists, powers, ranks, singles, tables
from flashpool._cpu.segments.arguments import Count, Scratch
from flashpool._cpu.segments.columns import MOST_STREAMS, Columns
from flashpool._cpu.segments.grouping import ITEM_WORK, ITEMS_PER_PART, MOST_TASKS
from flashpool._cpu.segments.job import Entries, RowJob
from flashpool._cpu.segments.layouts import Layouts
from flashpool._cpu.segments.lists import PIECE, Lists
from flashpool._cpu.segments.sheets import NARROW, Frame, Rows, Strided
from flashpool._cpu.segments.sorting import Bounds
from flashpool._cpu.segments.tables import Tables
from flashpool._jit.launch import Fixed
from flashpool._jit.values import Operand, Width

MOST_TABLES = 32
ITEMS_PER_RECORD = 8
LISTS_PER_THREAD = 4


class Pass(NamedTuple):
    """One of a reduction's passes over the items."""

    stage: int  # the number of its reducer
    backward: bool  # the targets are the rows of the input, and not the segments
    sources: Sequence[Strided]
    companions: Sequence[Strided]
    results: Sequence[Strided]
    weights: Strided | None


class Planner(Layouts):
    """Writes one recipe."""

    def recipe(self) -> Recipe:
        operation, reduction = self.operation, self.problem.reduction
        if operation is SegmentOperation.DOT:
            self._dot()
        elif operation is SegmentOperation.BACKWARD:
            self._backward()
        elif operation is SegmentOperation.SORT:
            self._lists(False)
        elif operation is SegmentOperation.SOFTMAX:
            self._softmax()
        else:
            sources, results = self._arrays("input", "valid"), self._arrays("pooled", "winners")
            if reduction.is_associative:
                self._reduce(Pass(0, False, sources, (), results, self._weights("weights")))
            else:
                self._select(sources, results)
        return Recipe(tuple(self.steps), tuple(self.temporaries))

    def _reducers(self, wide_sums: bool = False, exact: bool = True) -> tuple[Reducer, ...]:
        if self.operation is SegmentOperation.SOFTMAX:
            return (softmax.stepwise if self._has_few_lanes else softmax.online)(self.problem.dtype)
        problem, backward = self.problem, self.operation.purpose is Purpose.BACKWARD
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

    def _empty(self, dtype: DType) -> Operand:
        value = self.problem.reduction.value_if_empty if "pooled" in self.tensors else 0
        return float(in_dtype(value, dtype)) if dtype.is_floating_point else in_dtype(value, dtype)

    def _divisors(self) -> Bounds | None:
        """What a derivative of the mean divides by, unless an earlier pass has done so."""
        reduction = self.problem.reduction
        return self._lengths() if isinstance(reduction, Mean) and not reduction.omits else None

    def _job(self, step: Pass, reducer: Reducer) -> tuple[Frame, RowJob]:
        """All but its entries."""
        arrays = [*step.sources, *step.companions, *step.results]
        arrays = arrays[::-1] if step.backward else arrays  # The one with the input's shape leads.
        frame, weights = self._frame(arrays), None
        shared = math.prod(self.problem.row_shape[self.problem.weighted_axes :])
        is_one_matrix = not frame.sheets.sizes and frame.rows(arrays[0]).is_dense
        if step.weights is not None and is_one_matrix and shared < frame.width and shared % NARROW == 0:
            # Each vector lies within one head, so the heads need not be sheets.
            weights = Rows(step.weights.memory, step.weights.pitch, repeats=shared)
        else:
            frame = self._frame([*arrays, step.weights])
            weights, shared = step.weights and frame.rows(step.weights), 0
        empty = self._empty(step.results[0].memory.dtype)
        return frame, RowJob(
            reducer,
            Columns.of(frame.width, reducer, self.isa, shared & -shared or None),
            frame.sheets,
            Entries(Count.ITEMS, self._segments_on(frame) if step.backward else self.gather, None),
            step.backward,
            tuple(map(frame.rows, step.sources)),
            tuple(map(frame.rows, step.companions)),
            tuple(map(frame.rows, step.results)),
            weights,
            self._divisors() if step.backward else None,
            Fixed(0) if empty == 0 else empty,  # The usual one is compiled in.
            self.operation is SegmentOperation.SELECT and self.problem.reduction.omits,
        )

    def _reduce(self, step: Pass) -> None:
        reducer = self._reducers()[step.stage]
        # Tables add long chains, and so does the step that finishes long lists.
        wide = self._reducers(wide_sums=True)[step.stage] if reducer.rounds else reducer
        if step.backward and self._routes:
            # A winner is compared in a lane of the gradient's size, which must hold the number of any item.
            wide = dataclasses.replace(reducer, lane=DType.float64)
            reducer = wide if self.position is DType.int64 else reducer
        frame, job = self._job(step, reducer)
        rows, is_narrow = job.entries.sources, job.columns.is_narrow
        if rows is not None:
            job = job._replace(sources=self._packed(frame, job.sources, rows.limit))
        # Rows whose columns lie apart cost several cache lines each, so they are best read in order.
        is_far = job.sources[0].has_gaps if self.index is not None else job.sources[0].is_transposed
        is_far = is_far and rows is None and not is_narrow
        if step.backward and self.gather is None:
            job = job._replace(columns=self._columns(frame, job, reducer, job.results))
            self._add("singles", singles.spread, job, 2 * self.problem.items * self._row_work(job))
        elif step.backward and is_narrow:
            self._by_tables(frame, job, wide, self.gather)
        elif is_far or self.problem.index_shape or (is_narrow and self.index is not None):
            self._by_tables(frame, job, wide, self._segments_on(frame))
        else:
            with_items = job.weights is not None or reducer.needs.tag
            bounds, entries = (
                self._sorted(self.gather, rows, with_items)
                if step.backward and self.gather
                else self._lists(with_items)
            )
            self._by_lists(frame, job._replace(entries=entries), wide, bounds)

    def _columns(self, frame: Frame, job: RowJob, reducer: Reducer, in_order: Sequence[Rows]) -> Columns:
        """For a kernel that takes the rows of these arrays one after the other."""
        columns = Columns.of(frame.width, reducer, self.isa, job.columns.vectors.lanes)
        if columns.is_narrow or not any(each.is_transposed for each in in_order):
            return columns
        # Large states would push a wider tile's table out of the cache.
        streams = MOST_STREAMS // 2 if len(reducer.members) > 2 else MOST_STREAMS
        return Columns.in_tiles_of(streams, frame.width, columns.vectors.lanes)

    def _row_work(self, job: RowJob) -> int:
        work: int = self.problem.width * job.reducer.lane.itemsize + job.sheets.number * ITEM_WORK
        return work

    def _by_lists(self, frame: Frame, job: RowJob, finisher: Reducer, bounds: Bounds) -> None:
        items, targets, work = self.problem.items, self.most[bounds.groups], self._row_work(job)
        pieces = items // PIECE + 1
        states = tuple(
            frame.temporary(self._temporary(member, pieces * self.problem.width), pieces)
            for member in job.reducer.members
        )
        results, is_wide = job.results, frame.width > MOST_STREAMS
        copies = [
            self._copy_of(frame, each, bounds.groups) for each in results if is_wide and each.is_transposed
        ]
        job, hasty = job._replace(results=tuple(copies or results)), self._reducers(exact=False)[0]
        arguments = Lists(job, bounds, states, hasty if hasty.misses_nan else None)
        self._add("lists", lists.reduce, arguments, (items + targets) * work)
        # Without what it does not read, one finishing kernel serves more kinds of call.
        job = job._replace(reducer=finisher, columns=Columns.of(frame.width, finisher, self.isa), sources=())
        job = job._replace(entries=job.entries._replace(sources=None), weights=None, divisors=None)
        work = job.sheets.number * targets * 8 + items // PIECE * work
        self._add("finish", lists.finish, Lists(job, bounds, states), work)
        for copy, result in zip(copies, results, strict=False):
            self._pack(frame, copy, result, bounds.groups)

    def _needs_witness(self, reducer: Reducer) -> bool:
        """Whether the state of a target without entries would give a wrong result that is then used."""
        reduction = self.problem.reduction
        return "pooled" in self.tensors and not (
            reduction.omits or reducer.counts or reduction.neutral is not None
        )

    def _by_tables(self, frame: Frame, job: RowJob, reducer: Reducer, targets: Any) -> None:
        columns = self._columns(frame, job, reducer, (*job.sources, *job.results))
        job = job._replace(reducer=reducer, columns=columns)
        witness = (self.position,) if self._needs_witness(reducer) else ()
        whole = Tables(job, targets.as_keys(), Fixed(1), witness, Fixed(columns.vectors.total))
        items, groups, work = self.problem.items, self.most[targets.limit], self._row_work(job)
        together, size = job.sheets.together, whole.table_bytes(groups)
        batches = ceil_divide(whole.tiles, together)
        # Clearing and merging the tables must stay a small share of the work. A power of two splits evenly.
        least = 2 if items >= groups // 2 and batches == 1 else 1
        affordable = min(max(items // (ITEMS_PER_RECORD * groups), least), items // ITEMS_PER_PART)
        parts = 1 << max(min(affordable, MOST_TABLES // batches).bit_length() - 1, 0)
        if parts == 1 and batches > 1:
            whole = whole._replace(memory=Scratch(together * size))
            self._add("tiles", tables.accumulate, whole, (items + groups) * work, batches)
            return
        whole = whole._replace(parts=parts, memory=self._temporary(DType.uint8, whole.tiles * parts * size))
        self._add("tables", tables.accumulate, whole, (items + parts * groups) * work, batches * parts)
        self._add("merge", tables.merge, whole, parts * groups * work)

    def _select(self, sources: Sequence[Strided], results: Sequence[Strided]) -> None:
        problem, reduction = self.problem, self.problem.reduction
        frame = self._frame([*sources, *results])
        key = DType.int64 if problem.dtype.itemsize == 8 else self.position
        lanes = self.isa.lanes(key)
        columns = Columns.in_tiles_of(lanes, frame.width, lanes)
        tiles = frame.sheets.number * columns.number
        copies = max(min(tiles, self.threads, LISTS_PER_THREAD * self.threads // problem.segments), 1)
        bounds, entries = self._lists(with_items=len(results) > 1)
        rows = tuple(map(frame.rows, sources))
        job = ranks.RankJob(
            getattr(reduction, "interpolation", None),
            float(getattr(reduction, "q", 0)),
            problem.dtype is DType.bool,
            reduction.skip_nan,
            max(reduction.min_count, 1),
            self._empty(results[0].memory.dtype),
            columns,
            frame.sheets,
            copies,
            entries,
            bounds,
            self._packed(frame, rows, Count.ROWS) if rows[0].is_transposed else rows,
            tuple(map(frame.rows, results)),
            self._temporary(key, copies * problem.items * columns.span + MOST_TASKS * lanes),
        )
        self._add("ranks", ranks.select, job, (problem.items + problem.segments) * tiles * 4 * ITEM_WORK)

    def _weigh(self, input: Sequence[Strided], stage: int = 0) -> list[Strided]:
        """A pass that looks at the input, and leaves a state for each segment."""
        length = self.problem.segments * self.problem.width
        dtypes = self._reducers()[stage].signature.results
        states = [self._dense(self._temporary(dtype, length), Count.SEGMENTS) for dtype in dtypes]
        self._reduce(Pass(stage, False, input, self._arrays("gradient"), states, None))
        return states

    @property
    def _has_few_lanes(self) -> bool:
        return self._frame(self._arrays("input", "shares")).width <= NARROW

    def _softmax(self) -> None:
        problem, input, shares = self.problem, self._arrays("input"), self._arrays("shares")
        if not self._has_few_lanes:
            self._reduce(Pass(1, True, self._weigh(input), input, shares, None))
            return
        memory = self._temporary(softmax.WIDE, problem.rows * problem.width + powers.BLOCK)
        exponents = [self._dense(memory, Count.ROWS)]
        self._reduce(Pass(1, True, self._weigh(input), input, exponents, None))
        job = powers.Powers(memory, Count.ROWS, problem.width, problem.dtype)
        self._add("powers", powers.exponentiate, job, problem.rows * problem.width * ITEM_WORK)
        self._reduce(Pass(3, True, self._weigh(exponents, 2), exponents, shares, None))

    def _backward(self) -> None:
        saved, results = self._arrays("saved"), self._arrays("input_gradient")
        weights = self._weights("weights")
        if not saved or self._routes:
            self._reduce(Pass(0, True, self._arrays("gradient", "saved"), (), results, weights))
        elif len(self._reducers()) == 1:
            self._reduce(Pass(0, True, self._arrays("gradient"), saved, results, weights))
        else:
            self._reduce(Pass(1, True, self._weigh(saved), saved, results, weights))

    def _dot(self) -> None:
        problem, (gradient, input) = self.problem, self._arrays("gradient", "input")
        if len(self._reducers()) > 1:
            (gradient,) = self._weigh([input])
        result: Any = self._weights("weights_gradient")
        frame = self._frame([gradient, input, result])
        count = math.prod(problem.row_shape[: problem.weighted_axes])
        is_long = problem.width // count > 2 * PIECE * self.isa.lanes(DType.float32)
        lane = Request(Sum(), problem.dtype, wide=is_long).sum_lane
        covered = max(frame.sheets.number // count, 1)
        is_elementwise = count == problem.width > 1
        job = dots.DotJob(
            lane,
            Width(min(self.isa.lanes(lane), 1 << (frame.width.bit_length() - 1))),
            frame.width,
            frame.sheets,
            Fixed(1) if covered == 1 else covered,
            Count.ITEMS,
            frame.rows(gradient),
            self._segment_of_each(),
            frame.rows(input),
            self.gather,
            self._divisors(),
            problem.reduction.skip_nan,
            frame.rows(result),
        )
        work = problem.items * (2 * problem.width * problem.dtype.itemsize + frame.sheets.number * ITEM_WORK)
        self._add("dot", dots.multiply if is_elementwise else dots.dot, job, work)
