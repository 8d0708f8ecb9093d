"""One pass over tensors of the same form, with a few numbers for each channel: the passes of a batch norm.

A pass is cut into strips, in which each lane keeps to one channel, so those numbers stay in registers. In
the default layout a strip runs along a plane. With channels last it is one vector of channels, down the
pixels. With four lanes, and a letter for each channel:

    default layout   a a a a   a a a a   b b b b   b b b b      the strips are a and b
    channels last    a b c d   e f g h   a b c d   e f g h      the strips are a-d and e-h
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from flashpool._core.dtypes import DType
from flashpool._cpu.shared.walks import Blocks
from flashpool._jit.control import Variable, both, loop, unravel, when
from flashpool._jit.floats import convert
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, Launch, Worker
from flashpool._jit.memory import Buffer, Part, first_lanes
from flashpool._jit.shuffles import pick
from flashpool._jit.values import Operand, Value, Width, constant, where

ELEMENTS_PER_TASK = 8 * 1024
FEWEST_PIXELS = 64
"""With channels last, a part leaves two sums for each channel. They must be few beside its elements."""
PREFETCH_BYTES = 8192


class Stack(NamedTuple):
    """The form of the tensors: `batch` by `channels` planes of `plane` elements."""

    batch: Operand
    channels: Operand
    plane: Operand
    channels_last: bool

    @property
    def parts(self) -> Blocks:
        """The parts of a plane that are summed apart. They depend on neither the batch nor the threads."""
        if self.channels_last:
            return Blocks.of(self.plane, max(ELEMENTS_PER_TASK // self.channels, FEWEST_PIXELS))
        return Blocks.of(self.plane, ELEMENTS_PER_TASK, multiple=64)


class Formula(NamedTuple):
    """`compute(options, *elements, *numbers)` is given an element of each source and its channel's numbers.

    It returns either the result's element, or if the formula `sums`, two terms in float64.
    """

    compute: Callable[..., Any]
    options: Any
    sources: int
    tables: int
    sums: bool = False


class Tiling(NamedTuple):
    formula: Formula
    stack: Stack
    images: Blocks  # which are single planes, unless the channels are last
    parts: Blocks
    dtype: DType
    lane: DType
    vector: Width


def launch(formula: Formula, stack: Stack, dtype: DType, lane: DType, isa: InstructionSet) -> Launch:
    """Its tensors are the sources, the tables, and then the result or the two tensors of partial sums.

    The sums are laid out as a stack whose planes have an element for each part. A result may be a source.
    """
    elements = stack.batch * stack.channels * stack.plane
    count = stack.batch * (1 if stack.channels_last else stack.channels)
    images, parts = Blocks.of(count, ELEMENTS_PER_TASK * count // elements), stack.parts
    fixed = formula._replace(sources=Fixed(formula.sources), tables=Fixed(formula.tables))
    tiling = Tiling(fixed, stack, images, parts, dtype, lane, Width(isa.lanes(lane)))
    tensors = formula.sources + formula.tables + 1 + formula.sums
    work = elements * dtype.itemsize * (formula.sources + 1)
    return Launch(kernel, tiling, tensors, images.number * parts.number, work)


class _Vector(NamedTuple):
    offset: Value
    lanes: Value | None  # how many are real, if not all
    ahead: Value  # what to prefetch


class _Strip(NamedTuple):
    numbers: list[Value]
    vectors: Iterator[_Vector]
    store_sum: Callable[[Buffer, Value], None]


def _load(buffer: Buffer, offset: Operand, width: Width, is_whole: bool) -> Value:
    return buffer.load(offset, width) if is_whole else buffer.near(offset, width.total).load(0, width)


def _along_plane(tiling: Tiling, tables: Sequence[Buffer], image: Value, part: Value) -> Iterator[_Strip]:
    stack, vector = tiling.stack, tiling.vector
    first, end = (image * stack.plane + bound for bound in tiling.parts.bounds(part))
    whole, distance = end - (end - first) % vector.lanes, PREFETCH_BYTES // tiling.dtype.itemsize

    def vectors() -> Iterator[_Vector]:
        for offset in loop(first, whole, vector.lanes):
            yield _Vector(offset, None, offset + distance)
        with when(whole < end):
            yield _Vector(whole, end - whole, whole + distance)

    def store_sum(sums: Buffer, total: Value) -> None:
        while total.lanes > 1:
            half = total.lanes // 2
            total = pick(total, range(half)) + pick(total, range(half, total.lanes))
        sums.store(image * tiling.parts.number + part, total)

    channel = image % stack.channels
    yield _Strip([table.load(channel).broadcast(vector) for table in tables], vectors(), store_sum)


def _down_pixels(tiling: Tiling, tables: Sequence[Buffer], image: Value, part: Value) -> Iterator[_Strip]:
    channels, vector = tiling.stack.channels, tiling.vector
    first, end = (image * tiling.stack.plane + bound for bound in tiling.parts.bounds(part))

    def strip(channel: Value, lanes: Value | None) -> _Strip:
        def vectors() -> Iterator[_Vector]:
            # The strips cross this part out of order, and meanwhile prefetch the next one in order.
            following = end * channels + channel * (end - first)
            for pixel in loop(first, end):
                yield _Vector(pixel * channels + channel, lanes, following + (pixel - first) * vector.lanes)

        def store_sum(sums: Buffer, total: Value) -> None:
            offset = (image * tiling.parts.number + part) * channels + channel
            sums.store(offset, total, None if lanes is None else Part(vector, lanes))

        return _Strip(
            [_load(table, channel, vector, lanes is None) for table in tables], vectors(), store_sum
        )

    for channel in loop(0, channels, vector.lanes):
        for is_whole in both(channel + vector.lanes <= channels):
            yield strip(channel, None if is_whole else channels - channel)


def kernel(tiling: Tiling, worker: Worker) -> None:
    formula, stack, images, parts, dtype, lane, vector = tiling
    pointers, length = iter(worker.tensors), stack.batch * stack.channels * stack.plane
    sources = [Buffer(next(pointers), dtype, length) for _ in range(formula.sources)]
    tables = [Buffer(next(pointers), lane, stack.channels) for _ in range(formula.tables)]
    results = [Buffer(pointer, DType.float64 if formula.sums else dtype) for pointer in pointers]

    def compute(at: _Vector, numbers: list[Value]) -> Any:
        for source in sources:
            source.prefetch(at.ahead, vector.lanes)
        elements = [convert(_load(source, at.offset, vector, at.lanes is None), lane) for source in sources]
        return formula.compute(formula.options, *elements, *numbers)

    def write(strip: _Strip) -> None:
        for at in strip.vectors:
            part = None if at.lanes is None else Part(vector, at.lanes)
            results[0].store(at.offset, convert(compute(at, strip.numbers), dtype), part)

    def add_up(strip: _Strip) -> None:
        totals = [Variable(constant(0, DType.float64, vector)) for _ in results]
        for at in strip.vectors:
            for total, term in zip(totals, compute(at, strip.numbers), strict=True):
                total.value += term if at.lanes is None else where(first_lanes(vector, at.lanes), term, 0.0)
        for sums, total in zip(results, totals, strict=True):
            strip.store_sum(sums, total.value)

    for task in loop(worker.first, worker.end):
        group, part = unravel(task, parts.number)
        for image in loop(*images.bounds(group)):
            for strip in (_down_pixels if stack.channels_last else _along_plane)(tiling, tables, image, part):
                (add_up if formula.sums else write)(strip)
