"""The operations on segments, and the checks on a call of one."""

from dataclasses import replace

from flashpool._core.call import Call
from flashpool._core.contract import AnyOperation, Purpose
from flashpool._core.dtypes import FLOATS, INDEX_DTYPES, INTEGERS, DType
from flashpool._core.forms import Array, Device, Form
from flashpool._core.geometry import statically_true
from flashpool._core.reductions import Saves
from flashpool._core.reductions.reading import ASSOCIATIVE_STATISTICS
from flashpool._core.segments.problem import (
    BOUNDS,
    GATHER,
    GRADIENT,
    GUIDES,
    INDEX,
    INPUT,
    INPUT_GRADIENT,
    MOST_NARROW,
    POOLED,
    SAVED,
    SOURCES,
    WEIGHTS,
    WEIGHTS_GRADIENT,
    WINNERS,
    SegmentProblem,
)

MOST_SEGMENTS = 2**56


class SegmentOperation(AnyOperation):
    """Each reports an index or a gather entry out of range, and offsets that fall or miss an end."""

    POOL = "segment_pool", Purpose.FORWARD, (INPUT, WEIGHTS, *GUIDES), (POOLED,)
    SELECT = "segment_select", Purpose.FORWARD, (INPUT, *GUIDES), (POOLED, WINNERS)
    BACKWARD = "segment_backward", Purpose.BACKWARD, (GRADIENT, WEIGHTS, SAVED, *GUIDES), (INPUT_GRADIENT,)
    # The product of each item's row with its segment's gradient, which is the gradient of its weight.
    DOT = "segment_dot", Purpose.BACKWARD, (GRADIENT, INPUT, *GUIDES), (WEIGHTS_GRADIENT,)
    # The offsets and the gather of the same items in order, for calls that would each sort them.
    SORT = "segment_sort", Purpose.AUXILIARY, (INDEX, GATHER), (BOUNDS, SOURCES)

    def resolve(self, call: Call) -> SegmentProblem:
        return resolve(self, call)


def check_guide(function: str, name: str, guide: Form, device: Device) -> None:
    if guide.dtype not in INDEX_DTYPES:
        raise RuntimeError(f"{function}: {name} has dtype {guide.dtype}, but it must be int32 or int64")
    _check_list(function, name, guide, device)


def _check_list(function: str, name: str, form: Form, device: Device) -> None:
    if len(form.shape) != 1:
        raise RuntimeError(f"{function}: {name} has shape {tuple(form.shape)}, but it must have 1 dimension")
    if form.device != device:
        raise RuntimeError(f"{function}: {name} is on {form.device}, but it must be on {device}")


def check_grouping(function: str, has_index: bool, has_offsets: bool) -> None:
    if has_index == has_offsets:
        given = "both index and offsets are" if has_index else "neither index nor offsets is"
        raise ValueError(f"{function}: {given} given, but exactly one of them must say what the segments are")


def _check_reduction(operation: SegmentOperation, call: Call, dtype: DType) -> None:
    function, reduction = call.function, call.reduction
    needs_winner = operation is SegmentOperation.SELECT
    if reduction.name not in ASSOCIATIVE_STATISTICS or (needs_winner and not reduction.selects):
        raise ValueError(f"{function}: {operation.value} does not take the reduction {reduction.name!r}")
    has_result = reduction.selects or reduction.keeps_integers or reduction.result_dtype is not None
    if dtype not in FLOATS and not (
        operation.purpose is Purpose.FORWARD and dtype in INTEGERS and has_result
    ):
        raise NotImplementedError(
            f"{function}: input has dtype {dtype.name}, which has no {reduction.name} here"
        )


def _check_sizes(call: Call, items: int, has_gather: bool) -> None:
    function, segments = call.function, call.groups.segments
    if (
        statically_true(segments < 0)
        or statically_true(segments > MOST_SEGMENTS)
        or statically_true(call.groups.rows < 0)
    ):
        cause = (
            "is negative" if statically_true(segments < 0) else "is too large for a result to be allocated"
        )
        raise RuntimeError(f"{function}: size is {segments}, which {cause}")
    if statically_true(items > 0) and statically_true(segments == 0):
        raise IndexError(f"{function}: there are {items} items, but a size of 0 leaves no segment for item 0")
    if has_gather and statically_true(items > 0) and statically_true(call.groups.rows == 0):
        raise IndexError(f"{function}: gather has {items} entries, but input has no row for entry 0 to name")


def _check_numbering(operation: SegmentOperation, call: Call, items: int) -> None:
    function, dtype, sorts = call.function, call.groups.winner_dtype, operation is SegmentOperation.SORT
    if dtype not in INDEX_DTYPES:
        raise RuntimeError(f"{function}: items cannot be numbered in {dtype}")
    for count in (items, call.groups.rows) if sorts else (items,) if call.reduction.selects else ():
        if dtype is DType.int32 and statically_true(count > MOST_NARROW):
            raise RuntimeError(f"{function}: {count} cannot be counted in the int32 of this compiled graph")


def resolve(operation: SegmentOperation, call: Call) -> SegmentProblem:
    """Validates a call, whose forms are those of the operation's operands."""
    function, _, reduction, forms = call
    first = forms[0]
    given = {
        each.name: form for each, form in zip(operation.operands, forms, strict=True) if form is not None
    }
    if first is None or not first.shape:
        raise RuntimeError(f"{function}: input has no dimensions, but its first one must count its rows")
    if operation is not SegmentOperation.SORT:
        _check_reduction(operation, call, first.dtype)
    check_grouping(function, "index" in given, "offsets" in given)
    for guide in GUIDES:
        if guide.name in given:
            check_guide(function, guide.name, given[guide.name], first.device)
    weighted = "weights" in given or operation is SegmentOperation.DOT
    if weighted and not call.reduction.is_linear:
        raise ValueError(f"{function}: weights go with 'sum' and 'mean', not {call.reduction.name!r}")
    if "weights" in given:
        _check_list(function, "weights", given["weights"], first.device)
    items = given["gather"].shape[0] if "gather" in given else call.groups.rows
    _check_sizes(call, items, "gather" in given)
    _check_numbering(operation, call, items)
    index, offsets, gather = [given[each.name].dtype if each.name in given else None for each in GUIDES]
    if reduction.keeps_integers and first.dtype in INTEGERS:  # A stored graph may leave this unsaid.
        reduction = replace(reduction, result_dtype=DType.int64)
    problem = SegmentProblem(
        reduction,
        call.groups.rows,
        items,
        call.groups.segments,
        tuple(first.shape[1:]),
        first.dtype,
        first.device,
        index,
        offsets,
        gather,
        weighted,
        call.groups.winner_dtype,
    )
    _check_agreement(function, operation, problem, given)
    return problem


def _check_agreement(
    function: str, operation: SegmentOperation, problem: SegmentProblem, given: dict[str, Form]
) -> None:
    """Only the lists that a caller writes. The launcher holds every other operand to its slot."""
    for name in ("index", "weights"):
        if name in given and statically_true(given[name].shape[0] != problem.items):
            items = "entry of gather" if "gather" in given else "row of input"
            raise RuntimeError(
                f"{function}: {name} has {given[name].shape[0]} entries, but it must have {problem.items}, "
                f"one for each {items}"
            )
    if "offsets" in given and statically_true(given["offsets"].shape[0] != problem.segments + 1):
        raise RuntimeError(
            f"{function}: offsets has {given['offsets'].shape[0]} entries, but a size of {problem.segments} "
            f"takes {problem.segments + 1}"
        )
    if "weights" in given and given["weights"].dtype != problem.dtype:
        raise RuntimeError(
            f"{function}: weights has dtype {given['weights'].dtype}, but it must be the input's, "
            f"{problem.dtype}"
        )
    if SAVED in operation.operands and ("saved" in given) != (problem.reduction.saves is not Saves.NOTHING):
        raise RuntimeError(
            f"{function}: the gradient of {problem.reduction.name} saves {problem.reduction.saves.value}"
        )


def index_error(
    function: str, problem: SegmentProblem, index: Array, offsets: Array, gather: Array
) -> IndexError | None:
    """The error for the first wrong entry of the guides, if any. A kernel only says that there is one."""
    for name, entries, dtype, limit, counted in (
        ("index", index, problem.index_dtype, problem.segments, "the number of segments"),
        ("gather", gather, problem.gather_dtype, problem.rows, "the number of rows"),
    ):
        if dtype is not None and (wrong := (entries < 0) | (entries > min(limit - 1, dtype.max))).any():
            at = _first(wrong)
            rule = f"it must be at least 0 and less than {limit}, {counted}"
            return IndexError(f"{function}: {name}[{at}] is {int(entries[at])}, but {rule}")
    if offsets is None:
        return None
    if int(offsets[0]) != 0:
        at, rule = 0, "the first offset must be 0"
    elif (falls := offsets[1:] < offsets[:-1]).any():
        at = _first(falls) + 1
        rule = f"it must be at least the one before it, {int(offsets[at - 1])}"
    elif int(offsets[-1]) != problem.items:
        at, rule = problem.segments, f"the last offset must be {problem.items}, the number of items"
    else:
        return None
    return IndexError(f"{function}: offsets[{at}] is {int(offsets[at])}, but {rule}")


def _first(flags: Array) -> int:
    return int((flags * 1).argmax())
