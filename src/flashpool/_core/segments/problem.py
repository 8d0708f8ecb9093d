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
SHARES = Operand("shares", Role.DATA)
VALID = Operand("valid", Role.GUIDE, optional=True)  # the elements that a NumPy masked array does not mask

# A row for each segment
POOLED = Operand("pooled", Role.DATA)
GRADIENT = Operand("gradient", Role.DATA)
WINNERS = Operand("winners", Role.GUIDE)  # the number of the item that won

# Some numbers for each item
WEIGHTS = Operand("weights", Role.DATA, optional=True)
WEIGHTS_GRADIENT = Operand("weights_gradient", Role.DATA)
MASK = Operand("mask", Role.GUIDE, optional=True)
INDEX = Operand("index", Role.GUIDE, optional=True)
GATHER = Operand("gather", Role.GUIDE, optional=True)

OFFSETS = Operand("offsets", Role.GUIDE, optional=True)
BOUNDS, SOURCES = Operand("bounds", Role.GUIDE), Operand("sources", Role.GUIDE)
SAVED = Operand("saved", Role.DATA, optional=True)
"""Stands for the winners, the input or nothing, as `saves` says."""
GUIDES = INDEX, OFFSETS, GATHER, MASK


def saves(reduction: Reduction) -> Saves:
    """The input also says what counted."""
    return Saves.INPUT if reduction.is_linear and reduction.omits else reduction.saves


class Segments(NamedTuple):
    segments: int
    rows: int  # of the input
    winner_dtype: DType = DType.int32
    dim: int = 0
    weighted_axes: int = 0  # the first so many axes of a row have weights of their own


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
    dim: int = 0
    weighted_axes: int = 0
    has_mask: bool = False
    # For an index with the input's dimensions, its sizes along a row. Each is the row's own, or 1.
    index_shape: tuple[int, ...] | None = None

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
            saved = saves(self.reduction)
            slot = None if saved is Saves.NOTHING else self.slot(INPUT if saved is Saves.INPUT else WINNERS)
            return None if slot is None else slot._replace(operand=SAVED._replace(role=slot.operand.role))
        shape, dtype = self._form(operand.name)
        return None if dtype is None else Slot(shape, dense_strides(shape), dtype, operand)

    def _shape(self, rows: int, row_shape: tuple[int, ...] | None = None) -> tuple[int, ...]:
        row_shape = self.row_shape if row_shape is None else row_shape
        return *row_shape[: self.dim], rows, *row_shape[self.dim :]

    def _form(self, name: str) -> tuple[tuple[int, ...], DType | None]:
        match name:
            case "input" | "input_gradient" | "shares":
                return self._shape(self.rows), self.dtype
            case "valid":
                return self._shape(self.rows), DType.bool if self.reduction.masked else None
            case "pooled" | "gradient":
                return self._shape(self.segments), self.pooled_dtype
            case "winners":
                return self._shape(self.segments), self.winner_dtype
            case "weights" | "weights_gradient":
                return (
                    self.items,
                    *self.row_shape[: self.weighted_axes],
                ), self.dtype if self.weighted else None
            case "mask":
                return (self.items,), DType.bool if self.has_mask else None
            case "index":
                shape = self._shape(self.items, self.index_shape) if self.index_shape else (self.items,)
                return shape, self.index_dtype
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
