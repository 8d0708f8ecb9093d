"""Segments as a value, and a call on them as kernels are given it."""

import math
from typing import NamedTuple

from flashpool._core.contract import Operand, Role, Slot
from flashpool._core.dtypes import DType, in_dtype
from flashpool._core.forms import Device, dense_strides
from flashpool._core.reductions import Reduction, Saves

MOST_NARROW = 2**31 - 1
"""Up to so many items, rows or segments are numbered in 32 bits."""

# A row for each row of the input
INPUT = Operand("input", Role.DATA)
INPUT_GRADIENT = Operand("input_gradient", Role.DATA)

# A row for each segment
POOLED = Operand("pooled", Role.DATA)
GRADIENT = Operand("gradient", Role.DATA)
WINNERS = Operand("winners", Role.GUIDE)  # the number of the item that won

# A number for each item
WEIGHTS = Operand("weights", Role.DATA, optional=True)
WEIGHTS_GRADIENT = Operand("weights_gradient", Role.DATA)
INDEX = Operand("index", Role.GUIDE, optional=True)
GATHER = Operand("gather", Role.GUIDE, optional=True)

OFFSETS = Operand("offsets", Role.GUIDE, optional=True)
BOUNDS, SOURCES = Operand("bounds", Role.GUIDE), Operand("sources", Role.GUIDE)
SAVED = Operand("saved", Role.DATA, optional=True)
"""Stands for the winners, the input or nothing, as the reduction's `saves` says."""
GUIDES = INDEX, OFFSETS, GATHER


class Segments(NamedTuple):
    segments: int
    rows: int  # of the input
    winner_dtype: DType = DType.int32


class SegmentProblem(NamedTuple):
    """Every array is contiguous. A guide that the call lacks has None for its dtype."""

    reduction: Reduction
    rows: int
    items: int
    segments: int
    row_shape: tuple[int, ...]
    dtype: DType
    device: Device
    index_dtype: DType | None = DType.int64
    offsets_dtype: DType | None = None
    gather_dtype: DType | None = None
    weighted: bool = False
    winner_dtype: DType = DType.int32

    @property
    def kind(self) -> str:
        return "segments"

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)

    @property
    def pooled_dtype(self) -> DType:
        return self.reduction.result_dtype or self.dtype

    def slot(self, operand: Operand) -> Slot | None:
        if operand is SAVED:
            saves = self.reduction.saves
            slot = None if saves is Saves.NOTHING else self.slot(INPUT if saves is Saves.INPUT else WINNERS)
            return None if slot is None else slot._replace(operand=SAVED._replace(role=slot.operand.role))
        shape, dtype = self._form(operand.name)
        return None if dtype is None else Slot(shape, dense_strides(shape), dtype, operand)

    def _form(self, name: str) -> tuple[tuple[int, ...], DType | None]:
        match name:
            case "input" | "input_gradient":
                return (self.rows, *self.row_shape), self.dtype
            case "pooled" | "gradient":
                return (self.segments, *self.row_shape), self.pooled_dtype
            case "winners":
                return (self.segments, *self.row_shape), self.winner_dtype
            case "weights" | "weights_gradient":
                return (self.items,), self.dtype if self.weighted else None
            case "index":
                return (self.items,), self.index_dtype
            case "gather":
                return (self.items,), self.gather_dtype
            case "offsets":
                return (self.segments + 1,), self.offsets_dtype
            case "bounds" | "sources":
                return (self.segments + 1 if name == "bounds" else self.items,), self.winner_dtype
        raise ValueError(f"a problem of segments has no tensor named {name}")

    def filler(self, result: Slot) -> float:
        if result.operand is POOLED:
            return in_dtype(self.reduction.value_if_empty, result.dtype)
        return self.items if result.operand is WINNERS else 0
