"""Moving lanes within and between single registers."""

import functools
from collections.abc import Iterable, Sequence

from flashpool._core.dtypes import DType
from flashpool._jit.function import current
from flashpool._jit.values import Value, intrinsic, side_by_side, suffix

BLOCK_BYTES = 16
"""Shuffles that stay inside blocks of this size are the cheap ones on every instruction set."""


def pick(value: Value, lanes: Iterable[int], second: Value | None = None) -> Value:
    """The given lanes of a value. Those of `second` are numbered after its own."""
    lanes = list(lanes)
    if len(lanes) == 1:
        return Value([current().compute(f"extractelement {value}, i32 {lanes[0]}")], value.dtype)
    other = f"{value.type} poison" if second is None else second
    numbers = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
    return Value([current().compute(f"shufflevector {value}, {other}, {numbers}")], value.dtype, len(lanes))


def concatenate(values: Sequence[Value]) -> Value:
    """One vector that starts with all of these. Their number is rounded up to a power of two."""
    while len(values) > 1:
        values = [*values, values[-1]]
        pairs = zip(values[:-1:2], values[1::2], strict=True)
        values = [pick(left, range(2 * left.lanes), right) for left, right in pairs]
    return values[0]


def interleave(values: Sequence[Value]) -> Value:
    """Lane 0 of each value, then lane 1 of each, and so on."""
    count, lanes = len(values), values[0].lanes
    order = [number * lanes + lane for lane in range(lanes) for number in range(count)]
    joined = map(concatenate, zip(*(value.registers for value in values), strict=True))
    starts = range(0, count * lanes, lanes)
    return side_by_side([pick(whole, order[start : start + lanes]) for whole in joined for start in starts])


def shifted(value: Value, start: int, count: int) -> Value:
    """`count` registers that hold the lanes of a longer value from `start` on."""
    skipped, lane = divmod(start, value.lanes)
    registers = value.registers[skipped:]
    if lane:
        order = range(lane, lane + value.lanes)
        registers = [pick(registers[number], order, registers[number + 1]) for number in range(count)]
    return side_by_side(registers[:count])


def evens_and_odds(left: Value, right: Value, level: int) -> tuple[Value, Value]:
    """One level of a reduction across lanes: neighbours within blocks while there are any, then blocks."""
    lanes, size = left.lanes, min(BLOCK_BYTES // left.dtype.itemsize, left.lanes)
    if 2**level < size:
        evens = [
            start + side + lane
            for start in range(0, lanes, size)
            for side in (0, lanes)
            for lane in range(0, size, 2)
        ]
        return pick(left, evens, right), pick(left, [lane + 1 for lane in evens], right)
    evens = [start + lane for start in range(0, 2 * lanes, 2 * size) for lane in range(size)]
    return pick(left, evens, right), pick(left, [lane + size for lane in evens], right)


def highest(value: Value) -> Value:
    """The largest of a register's integers."""
    while value.lanes > 1:
        half = value.lanes // 2
        value = pick(value, range(half)).clamp(min=pick(value, range(half, value.lanes)))
    return value


@functools.cache
def _compressing_orders(lanes: int) -> str:
    """A table with a row for each set of lanes, written as bits. The row lists the set's lanes first."""
    rows = (sorted(range(lanes), key=lambda lane: ~bits >> lane & 1) for bits in range(2**lanes))
    text = "".join(f"\\{lane:02x}" for row in rows for lane in row)
    return f'@orders{lanes} = private constant [{lanes << lanes} x i8] c"{text}"'


def as_bits(flags: Value) -> Value:
    """An integer with a bit for each lane of one register of conditions."""
    bits = current().compute(f"bitcast {flags} to i{flags.lanes}")
    wide = bits if flags.lanes == 64 else current().compute(f"zext i{flags.lanes} {bits} to i64")
    return Value([wide], DType.int64)


def compress(number: Value, *values: Value) -> list[Value]:
    """How many of the number's bits are set, then each value with those lanes moved to the front."""
    function, lanes = current(), values[0].lanes
    if function.isa.has_masks:
        bits = function.compute(f"trunc {number} to i{lanes}")
        flags = Value([function.compute(f"bitcast i{lanes} {bits} to <{lanes} x i1>")], DType.bool, lanes)

        def moved(value: Value) -> str:
            callee = f"{value.type} @llvm.x86.avx512.mask.compress.{suffix(value.dtype, lanes)}"
            function.declarations.add(f"declare {callee}({value.type}, {value.type}, {flags.type})")
            return function.compute(f"call {callee}({value}, {value}, {flags})")

    else:
        function.declarations.add(_compressing_orders(lanes))
        row = function.compute(f"getelementptr [{lanes} x i8], ptr @orders{lanes}, {number}")
        order = Value([function.compute(f"load <{lanes} x i8>, ptr {row}, align 1")], DType.uint8, lanes)
        order = order.to(DType.int32)

        def moved(value: Value) -> str:
            # LLVM recognises these instructions as one permutation.
            result = "poison"
            for lane in range(lanes):
                element = Value(
                    [function.compute(f"extractelement {value}, {pick(order, [lane])}")], value.dtype
                )
                result = function.compute(f"insertelement {value.type} {result}, {element}, i32 {lane}")
            return result

    return [intrinsic("ctpop", number), *(Value([moved(value)], value.dtype, lanes) for value in values)]


def transpose(blocks: Sequence[Value]) -> list[Value]:
    """The columns of a matrix whose rows are these blocks.

    Loads put each block in its place, which leaves only shuffles inside blocks.
    """
    lanes, size = len(blocks), blocks[0].lanes
    vectors = [concatenate(blocks[row::size]) for row in range(size)]
    half = size // 2
    zipped = [
        start + lane + side for start in range(0, lanes, size) for lane in range(half) for side in (0, lanes)
    ]
    for _ in range(size.bit_length() - 1):
        vectors = [
            pick(vectors[row], [lane + shift for lane in zipped], vectors[row + half])
            for row in range(half)
            for shift in (0, half)
        ]
    return vectors
