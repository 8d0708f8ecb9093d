"""Conversions between bytes and 32-bit lanes on Arm, where LLVM would convert each register by itself."""

from flashpool._core.dtypes import DType
from flashpool._jit.function import current
from flashpool._jit.shuffles import concatenate, pick
from flashpool._jit.values import Value, side_by_side

_LOOK_UP = "<16 x i8> @llvm.aarch64.neon.tbl1.v16i8"


def resize(value: Value, dtype: DType) -> Value:
    """As `value.to(dtype)`. The bytes of four registers are moved as one vector."""
    if current().isa.is_arm and value.lanes == 4:
        if (value.dtype, dtype) == (DType.uint8, DType.int32):
            return _widen(value.registers)
        if (value.dtype, dtype, len(value.names)) == (DType.int32, DType.uint8, 4):
            lowest_bytes = pick(concatenate(value.registers).view(DType.uint8), range(0, 64, 4))
            return side_by_side([pick(lowest_bytes, range(start, start + 4)) for start in range(0, 16, 4)])
    return value.to(dtype)


def _widen(registers: list[Value]) -> Value:
    """A table look-up takes one instruction for each register, where NEON's extensions take two."""
    current().declarations.add(f"declare {_LOOK_UP}(<16 x i8>, <16 x i8>)")
    names = []
    for first in range(0, len(registers), 4):
        group = registers[first : first + 4]
        table = concatenate(group + group[-1:] * (4 - len(group)))
        for start in range(0, 4 * len(group), 4):
            # A place outside the table gives zero.
            places = ", ".join(f"i8 {place}, i8 -1, i8 -1, i8 -1" for place in range(start, start + 4))
            names.append(current().compute(f"call {_LOOK_UP}({table}, <16 x i8> <{places}>)"))
    return Value(names, DType.uint8, 16).view(DType.int32)
