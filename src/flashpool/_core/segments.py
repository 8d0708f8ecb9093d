"""Segments: the rows of a tensor that share a number. Their operations, their problem and its validation.

An *item* is a row of the input, perhaps chosen by `gather` and scaled by `weights`. It belongs to the segment
that `index` names, or to the one between whose `offsets` it lies.
"""

import math
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import torch

from flashpool._core.arguments import surely
from flashpool._core.contract import AnyOperation, Operand, Purpose, Role, Slot, Slots, fill_slots
from flashpool._core.problem import Layout, dense_strides
from flashpool._core.reductions import FLOATS, INTEGERS, Reduction, Saves

REDUCTIONS = (Reduction.SUM, Reduction.MEAN, Reduction.MAX, Reduction.MIN, Reduction.VAR, Reduction.STD)
INDEX_DTYPES = (torch.int32, torch.int64)
MOST_NARROW = 2**31 - 1
"""Up to so many items, rows or segments are numbered in 32 bits."""
MOST_SEGMENTS = 2**56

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
"""Stands for the winners, the input or nothing, as `Segmenting.saves` says."""
GUIDES = INDEX, OFFSETS, GATHER


class SegmentOperation(AnyOperation):
    """Each objects to an index or a gather entry out of range, and to offsets that fall or miss an end."""

    POOL = "segment_pool", Purpose.FORWARD, (INPUT, WEIGHTS, *GUIDES), (POOLED,)
    SELECT = "segment_select", Purpose.FORWARD, (INPUT, *GUIDES), (POOLED, WINNERS)
    BACKWARD = "segment_backward", Purpose.BACKWARD, (GRADIENT, WEIGHTS, SAVED, *GUIDES), (INPUT_GRADIENT,)
    # The product of each item's row with its segment's gradient, which is the gradient of its weight.
    DOT = "segment_dot", Purpose.BACKWARD, (GRADIENT, INPUT, *GUIDES), (WEIGHTS_GRADIENT,)
    # The offsets and the gather of the same items in order, for calls that would each sort them.
    SORT = "segment_sort", Purpose.AUXILIARY, (INDEX, GATHER), (BOUNDS, SOURCES)


class Ties(Enum):
    """Which of the items that equal a maximum or a minimum get its gradient."""

    FIRST = "first"
    SHARED = "shared"
    # As `scatter_reduce` into zeros, where the 0 that a segment starts from takes a share too if it ties.
    SHARED_WITH_ZERO = "shared_with_zero"


class Segmenting(NamedTuple):
    """A call without its tensors. The fields are the arguments of the operators, in their order."""

    function: str  # as errors name it
    reduction: Reduction
    segments: int
    rows: int  # of the input
    correction: float = 0.0
    ties: Ties = Ties.FIRST
    winner_dtype: torch.dtype = torch.int32
    result_dtype: torch.dtype | None = None  # if it is not the input's

    @property
    def saves(self) -> Saves:
        """No single winner can stand for items that share a gradient, so backward finds them again."""
        return self.reduction.saves if self.ties is Ties.FIRST else Saves.INPUT


class Form(NamedTuple):
    """What validation needs to know of a tensor."""

    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device


class SegmentProblem(NamedTuple):
    """Every tensor is contiguous. A guide that the call lacks has None for its dtype."""

    reduction: Reduction
    rows: int
    items: int
    segments: int
    row_shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    index_dtype: torch.dtype | None = torch.int64
    offsets_dtype: torch.dtype | None = None
    gather_dtype: torch.dtype | None = None
    weighted: bool = False
    correction: float = 0.0
    ties: Ties = Ties.FIRST
    winner_dtype: torch.dtype = torch.int32
    result_dtype: torch.dtype | None = None  # if it is not the input's

    @property
    def groups(self) -> str:
        return "segments"

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)

    @property
    def pooled_dtype(self) -> torch.dtype:
        return self.result_dtype or self.reduction.result_dtype(self.dtype)

    @property
    def saves(self) -> Saves:
        return self.reduction.saves if self.ties is Ties.FIRST else Saves.INPUT

    def slots(self, operation: AnyOperation) -> Slots:
        return fill_slots(operation, self.slot)

    def slot(self, operand: Operand) -> Slot | None:
        if operand is SAVED:
            saved = self.saves.pick(INPUT, WINNERS)
            slot = None if saved is None else self.slot(saved)
            return None if slot is None else slot._replace(operand=SAVED._replace(role=slot.operand.role))
        shape, dtype = self._form(operand.name)
        return None if dtype is None else Slot(shape, dense_strides(shape, Layout.DEFAULT, 0), dtype, operand)

    def _form(self, name: str) -> tuple[tuple[int, ...], torch.dtype | None]:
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
        return self.items if result.operand is WINNERS else 0


def check_guide(function: str, name: str, guide: Form, device: torch.device) -> None:
    if guide.dtype not in INDEX_DTYPES:
        raise RuntimeError(f"{function}: {name} has dtype {guide.dtype}, but it must be int32 or int64")
    _check_list(function, name, guide, device)


def _check_list(function: str, name: str, form: Form, device: torch.device) -> None:
    if len(form.shape) != 1:
        raise RuntimeError(f"{function}: {name} has shape {tuple(form.shape)}, but it must have 1 dimension")
    if form.device != device:
        raise RuntimeError(f"{function}: {name} is on {form.device}, but it must be on {device}")


def check_grouping(function: str, has_index: bool, has_offsets: bool) -> None:
    if has_index == has_offsets:
        given = "both index and offsets are" if has_index else "neither index nor offsets is"
        raise ValueError(f"{function}: {given} given, but exactly one of them must say what the segments are")


def _check_reduction(operation: SegmentOperation, settings: Segmenting, dtype: torch.dtype) -> None:
    function, reduction = settings.function, settings.reduction
    selects = operation is SegmentOperation.SELECT or settings.ties is not Ties.FIRST
    if reduction not in REDUCTIONS or (selects and not reduction.selects):
        raise ValueError(f"{function}: {operation.value} does not take the reduction {reduction.value!r}")
    if dtype not in FLOATS and not (operation.purpose is Purpose.FORWARD and dtype in INTEGERS):
        raise NotImplementedError(f"{function}: input has dtype {dtype}, which has no {reduction.value} here")


def _check_sizes(settings: Segmenting, items: int, has_gather: bool) -> None:
    function, segments = settings.function, settings.segments
    if surely(segments < 0) or surely(segments > MOST_SEGMENTS) or surely(settings.rows < 0):
        cause = "is negative" if surely(segments < 0) else "is too large for a result to be allocated"
        raise RuntimeError(f"{function}: size is {segments}, which {cause}")
    if surely(items > 0) and surely(segments == 0):
        raise IndexError(f"{function}: there are {items} items, but a size of 0 leaves no segment for item 0")
    if has_gather and surely(items > 0) and surely(settings.rows == 0):
        raise IndexError(f"{function}: gather has {items} entries, but input has no row for entry 0 to name")


def _check_numbering(operation: SegmentOperation, settings: Segmenting, items: int) -> None:
    function, dtype, sorts = settings.function, settings.winner_dtype, operation is SegmentOperation.SORT
    if dtype not in INDEX_DTYPES:
        raise RuntimeError(f"{function}: items cannot be numbered in {dtype}")
    for count in (items, settings.rows) if sorts else (items,) if settings.reduction.selects else ():
        if dtype is torch.int32 and surely(count > MOST_NARROW):
            raise RuntimeError(f"{function}: {count} cannot be counted in the int32 of this compiled graph")


def resolve(operation: SegmentOperation, settings: Segmenting, *forms: Form | None) -> SegmentProblem:
    """Validates a call, given the form of each of the operation's operands, or None for one it lacks."""
    function, first = settings.function, forms[0]
    given = {
        each.name: form for each, form in zip(operation.operands, forms, strict=True) if form is not None
    }
    if first is None or not first.shape:
        raise RuntimeError(f"{function}: input has no dimensions, but its first one must count its rows")
    if operation is not SegmentOperation.SORT:
        _check_reduction(operation, settings, first.dtype)
    check_grouping(function, "index" in given, "offsets" in given)
    for guide in GUIDES:
        if guide.name in given:
            check_guide(function, guide.name, given[guide.name], first.device)
    weighted = "weights" in given or operation is SegmentOperation.DOT
    if weighted and not settings.reduction.is_linear:
        raise ValueError(f"{function}: weights go with 'sum' and 'mean', not {settings.reduction.value!r}")
    if "weights" in given:
        _check_list(function, "weights", given["weights"], first.device)
    items = given["gather"].shape[0] if "gather" in given else settings.rows
    _check_sizes(settings, items, "gather" in given)
    _check_numbering(operation, settings, items)
    index, offsets, gather = [given[each.name].dtype if each.name in given else None for each in GUIDES]
    problem = SegmentProblem(
        settings.reduction,
        settings.rows,
        items,
        settings.segments,
        tuple(first.shape[1:]),
        first.dtype,
        first.device,
        index,
        offsets,
        gather,
        weighted,
        settings.correction,
        settings.ties,
        settings.winner_dtype,
        settings.result_dtype,
    )
    _check_agreement(function, operation, problem, given)
    return problem


def _check_agreement(
    function: str, operation: SegmentOperation, problem: SegmentProblem, given: dict[str, Form]
) -> None:
    """Only the lists that a caller writes. The launcher holds every other operand to its slot."""
    for name in ("index", "weights"):
        if name in given and surely(given[name].shape[0] != problem.items):
            items = "entry of gather" if "gather" in given else "row of input"
            raise RuntimeError(
                f"{function}: {name} has {given[name].shape[0]} entries, but it must have {problem.items}, "
                f"one for each {items}"
            )
    if "offsets" in given and surely(given["offsets"].shape[0] != problem.segments + 1):
        raise RuntimeError(
            f"{function}: offsets has {given['offsets'].shape[0]} entries, but a size of {problem.segments} "
            f"takes {problem.segments + 1}"
        )
    if "weights" in given and given["weights"].dtype != problem.dtype:
        raise RuntimeError(
            f"{function}: weights has dtype {given['weights'].dtype}, but it must be the input's, "
            f"{problem.dtype}"
        )
    if SAVED in operation.operands and ("saved" in given) != (problem.saves is not Saves.NOTHING):
        raise RuntimeError(
            f"{function}: the gradient of {problem.reduction.value} saves {problem.saves.value}"
        )
