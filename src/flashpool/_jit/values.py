"""Typed scalars and vectors whose operators write instructions.

A Python number takes the type of the value that it meets, and a scalar that of the vector. No instruction
carries a fast-math or no-overflow promise, so any bits are a valid operand.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from flashpool._core.dtypes import DType
from flashpool._jit.function import VEIL, current

Operand: TypeAlias = Any
"""A `Value` or a Python number."""


class Width(NamedTuple):
    """`registers` vectors of `lanes` each. Several in step hide the latency of a chain of operations."""

    lanes: int
    registers: int = 1

    @property
    def total(self) -> int:
        return self.lanes * self.registers


SCALAR = Width(1)


def integer_like(dtype: DType) -> DType:
    return {1: DType.int8, 2: DType.int16, 4: DType.int32, 8: DType.int64}[dtype.itemsize]


@functools.cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    """16-bit floats are held as their bits: see `floats`."""
    names = {DType.bool: "i1", DType.float32: "float", DType.float64: "double"}
    name = names.get(dtype, f"i{8 * dtype.itemsize}")
    return name if lanes == 1 else f"<{lanes} x {name}>"


class Value:
    def __init__(self, names: Sequence[str], dtype: DType, lanes: int = 1) -> None:
        self.names, self.dtype, self.lanes = tuple(names), dtype, lanes
        self.type = type_name(dtype, lanes)

    @property
    def width(self) -> Width:
        return Width(self.lanes, len(self.names))

    @property
    def registers(self) -> list[Value]:
        return [Value([name], self.dtype, self.lanes) for name in self.names]

    def __str__(self) -> str:
        (name,) = self.names
        return f"{self.type} {name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while the kernel is written: use `when` or `where`")

    def _pick(self, floating: str, signed: str, unsigned: str | None = None) -> str:
        if self.dtype.is_floating_point:
            return floating
        return signed if self.dtype.is_signed else unsigned or signed

    def _binary(self, opcode: str, other: Operand, neutral: int | None = None) -> Value:
        if neutral is not None and isinstance(other, int) and other == neutral:
            return self
        return apply(opcode + " {type} {0}, {1}", self, other)

    def _arithmetic(self, opcode: str, other: Operand, neutral: int | None = None) -> Value:
        left = align(self, other)[0] if isinstance(other, Value) else self
        return left._binary(left._pick("f" + opcode, opcode), other, neutral)

    def _compare(self, relation: str, other: Operand) -> Value:
        left, right = align(self, other)
        if relation in ("eq", "ne"):
            opcode = left._pick("fcmp oeq" if relation == "eq" else "fcmp une", f"icmp {relation}")
        else:
            opcode = left._pick(f"fcmp o{relation}", f"icmp s{relation}", f"icmp u{relation}")
        return apply(opcode + " {type} {0}, {1}", left, right, dtype=DType.bool)

    def __add__(self, other: Operand) -> Value:
        return self._arithmetic("add", other, neutral=0)

    def __sub__(self, other: Operand) -> Value:
        return self._arithmetic("sub", other, neutral=0)

    def __rsub__(self, other: Operand) -> Value:
        return constant(other, self.dtype) - self

    def __mul__(self, other: Operand) -> Value:
        return self._arithmetic("mul", other, neutral=1)

    def __truediv__(self, other: Operand) -> Value:
        """Integers truncate toward zero, and trap on a zero divisor or on overflow."""
        return self._binary(self._pick("fdiv", "sdiv"), other, neutral=1)

    def __rtruediv__(self, other: Operand) -> Value:
        return constant(other, self.dtype) / self

    def __floordiv__(self, other: Operand) -> Value:
        """For operands that are not negative."""
        if isinstance(other, Parameter):
            return other.__rfloordiv__(self)
        return self._binary("udiv", other, neutral=1)

    def __rfloordiv__(self, other: Operand) -> Value:
        return constant(other, self.dtype) // self

    def __mod__(self, other: Operand) -> Value:
        return self - self // other * other

    def __rmod__(self, other: Operand) -> Value:
        return constant(other, self.dtype) % self

    def __and__(self, other: Operand) -> Value:
        return self._binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self._binary("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self._binary("xor", other)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __lshift__(self, bits: Operand) -> Value:
        return self._binary("shl", bits)

    def __rshift__(self, bits: Operand) -> Value:
        return self._binary("ashr" if self.dtype.is_signed else "lshr", bits)

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return apply("fneg {type} {0}", self) if self.dtype.is_floating_point else 0 - self

    def __abs__(self) -> Value:
        return intrinsic("fabs", self)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._compare("eq", other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._compare("ne", other)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("lt", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("le", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare("gt", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare("ge", other)

    def within(self, length: Operand) -> Value:
        """`0 <= self < length`, in one comparison."""
        return apply("icmp ult {type} {0}, {1}", self, length, dtype=DType.bool)

    def clamp(self, min: Operand = None, max: Operand = None) -> Value:
        """A NaN stays."""
        value = self if min is None else where(self < min, min, self)
        return value if max is None else where(value > max, max, value)

    def any(self) -> Value:
        merged, *others = self.registers
        for other in others:
            merged |= other
        if self.lanes == 1:
            return merged
        bits = current().compute(f"bitcast {merged} to i{self.lanes}")
        return Value([current().compute(f"icmp ne i{self.lanes} {bits}, 0")], DType.bool)

    def view(self, dtype: DType) -> Value:
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        cast = apply("bitcast {type} {0} to " + type_name(dtype, lanes), self)
        return Value(cast.names, dtype, lanes)

    def to(self, dtype: DType) -> Value:
        """Converts between integers, float32 and float64. True becomes 1."""
        if type_name(dtype) == type_name(self.dtype):
            return Value(self.names, dtype, self.lanes)
        grows = self.dtype is DType.bool or dtype.itemsize > self.dtype.itemsize
        if dtype.is_floating_point:
            opcode = self._pick("fpext" if grows else "fptrunc", "sitofp", "uitofp")
        else:
            opcode = self._pick("fptosi", "sext", "zext") if grows else self._pick("fptosi", "trunc")
        return apply(opcode + " {type} {0} to " + type_name(dtype, self.lanes), self, dtype=dtype)

    def broadcast(self, width: Width) -> Value:
        names = self.names
        if self.lanes != width.lanes:
            vector = type_name(self.dtype, width.lanes)
            first = current().compute(f"insertelement {vector} poison, {self}, i32 0")
            everywhere = f"<{width.lanes} x i32> zeroinitializer"
            names = (current().compute(f"shufflevector {vector} {first}, {vector} poison, {everywhere}"),)
        return Value(names * (width.registers // len(names)), self.dtype, width.lanes)


class Parameter(Value):
    """An integer that comes with its reciprocal, so that dividing by it is a multiplication and a shift."""

    def __init__(self, value: Value, multiplier: Value, shift: Value) -> None:
        super().__init__(value.names, value.dtype)
        self._multiplier, self._shift = multiplier, shift

    @staticmethod
    def words(value: int) -> tuple[int, int, int]:
        """The rounded-up reciprocal is exact for every numerator below 2^63 (Granlund and Montgomery)."""
        divisor = max(value, 1)
        shift = (divisor - 1).bit_length()
        return value % 2**64, -(-(2 ** (63 + shift)) // divisor), shift

    def __rfloordiv__(self, numerator: Operand) -> Value:
        if isinstance(numerator, Value) and numerator.dtype is DType.int32:
            # Rounding the reciprocal up again gives the one for numerators below 2^31.
            multiplier = (((self._multiplier - 1).to(DType.uint64) >> 32) + 1).to(DType.uint32)
            return (
                _high_product((numerator << 1).to(DType.uint32), multiplier)
                .to(DType.int32)
                ._binary("lshr", self._shift)
            )
        doubled, multiplier = align(typed(numerator) << 1, self._multiplier)
        wide = doubled.type.replace("i64", "i128")
        left, right = (apply(f"zext {{type}} {{0}} to {wide}", factor) for factor in (doubled, multiplier))
        sixty_four = "64" if doubled.lanes == 1 else "splat (i128 64)"
        high = apply(f"lshr {wide} {{0}}, {sixty_four}", apply(f"mul {wide} {{0}}, {{1}}", left, right))
        return apply(f"trunc {wide} {{0}} to {{type}}", high)._binary("lshr", self._shift)


def _high_product(left: Value, right: Value) -> Value:
    """The upper half of a product of 32-bit lanes. Even and odd lanes are multiplied in place, as 64 bits."""
    factor = right.to(DType.uint64)
    if left.lanes <= 2:
        return (left.to(DType.uint64) * factor >> 32).to(DType.uint32)
    pairs = left.view(DType.uint64)
    factor = factor.broadcast(pairs.width) & 0xFFFFFFFF
    return ((pairs & 0xFFFFFFFF) * factor >> 32 | (pairs >> 32) * factor & ~0xFFFFFFFF).view(DType.uint32)


def _literal(number: float, dtype: DType) -> str:
    if dtype not in (DType.float32, DType.float64):
        half = 1 if dtype is DType.bool else 2 ** (8 * dtype.itemsize - 1)
        return str((int(number) + half) % (2 * half) - half)
    if dtype is DType.float32:
        (number,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", number).hex()


def constant(number: float, dtype: DType, width: Width = SCALAR) -> Value:
    text = _literal(number, dtype)
    text = text if width.lanes == 1 else f"splat ({type_name(dtype)} {text})"
    return Value([text] * width.registers, dtype, width.lanes)


def lane_numbers(width: Width, dtype: DType = DType.int32) -> Value:
    """0, 1, 2 and so on across all registers."""
    starts = range(0, width.total, width.lanes)
    rows = (
        ", ".join(f"{type_name(dtype)} {start + lane}" for lane in range(width.lanes)) for start in starts
    )
    return Value([f"<{row}>" for row in rows], dtype, width.lanes)


def typed(operand: Operand, dtype: DType = DType.int64, width: Width = SCALAR) -> Value:
    """An operand as a value of this type, and of at least this width."""
    if not isinstance(operand, Value):
        return constant(operand, dtype, width)
    if type(operand) is Value and operand.dtype is dtype and width <= (operand.lanes, len(operand.names)):
        return operand
    return operand.to(dtype).broadcast(max(width, operand.width))


def align(*operands: Operand) -> list[Value]:
    widest = max((operand for operand in operands if isinstance(operand, Value)), key=lambda it: it.width)
    return [typed(operand, widest.dtype, widest.width) for operand in operands]


def _emit(template: str, values: Sequence[Value], dtype: DType) -> Value:
    columns = zip(*(value.names for value in values), strict=True)
    names = [current().compute(template.format(*column, type=values[0].type)) for column in columns]
    return Value(names, dtype, values[0].lanes)


def apply(template: str, *operands: Operand, dtype: DType | None = None) -> Value:
    """One instruction for each register."""
    values = align(*operands)
    return _emit(template, values, dtype or values[0].dtype)


def suffix(dtype: DType, lanes: int) -> str:
    """How a type is spelled in the name of an intrinsic."""
    return (
        ("" if lanes == 1 else f"v{lanes}")
        + ("f" if dtype.is_floating_point else "i")
        + str(8 * dtype.itemsize)
    )


def intrinsic(name: str, *operands: Operand, is_veiled: bool = False) -> Value:
    """LLVM's optimiser takes one that `is_veiled` for an unknown function without effects.

    It would otherwise look several levels deep behind each step of a long network, and find nothing.
    """
    values = align(*operands)
    first = values[0]
    callee = f"{first.type} {VEIL if is_veiled else '@llvm.'}{name}.{suffix(first.dtype, first.lanes)}"
    attributes = " memory(none) nounwind willreturn" * is_veiled
    current().declarations.add(f"declare {callee}({', '.join([first.type] * len(values))}){attributes}")
    arguments = ", ".join(f"{{type}} {{{number}}}" for number in range(len(values)))
    return _emit(f"call {callee}({arguments})", values, first.dtype)


def where(condition: Operand, chosen: Operand, other: Operand) -> Value:
    if isinstance(condition, bool):
        return chosen if condition else other
    chosen, other = align(chosen, other)
    width = max(condition.width, chosen.width)
    chosen, other = chosen.broadcast(width), other.broadcast(width)
    condition = condition.broadcast(Width(condition.lanes, width.registers))
    return _emit(
        f"select {condition.type} {{2}}, {{type}} {{0}}, {{type}} {{1}}",
        [chosen, other, condition],
        chosen.dtype,
    )


def either_is_nan(left: Value, right: Value) -> Value:
    return apply("fcmp uno {type} {0}, {1}", left, right, dtype=DType.bool)


def side_by_side(registers: Sequence[Value]) -> Value:
    return Value(
        [name for value in registers for name in value.names], registers[0].dtype, registers[0].lanes
    )
