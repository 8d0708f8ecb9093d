"""The operations on segments, and the checks on a call of one."""

from dataclasses import replace

import numpy

from flashpool._core.call import Call
from flashpool._core.contract import AnyOperation, Purpose
from flashpool._core.dtypes import FLOATS, INDEX_DTYPES, INTEGERS, DType
from flashpool._core.forms import Array, Device, Form, check_dtype
from flashpool._core.geometry import statically_true
from flashpool._core.reductions import LogSumExp, Mean, Saves
from flashpool._core.reductions.reading import STATISTICS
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
    SHARES,
    SOURCES,
    VALID,
    WEIGHTS,
    WEIGHTS_GRADIENT,
    WINNERS,
    SegmentProblem,
    saves,
)

MOST_SEGMENTS = 2**56


class SegmentOperation(AnyOperation):
    """Each reports an index or a gather entry out of range, and offsets that fall or miss an end.

    The index may also have the input's dimensions, and so differ within a row, as that of `scatter` does.
    """

    POOL = "segment_pool", Purpose.FORWARD, (INPUT, WEIGHTS, *GUIDES, VALID), (POOLED,)
    SELECT = "segment_select", Purpose.FORWARD, (INPUT, *GUIDES, VALID), (POOLED, WINNERS)
    BACKWARD = "segment_backward", Purpose.BACKWARD, (GRADIENT, WEIGHTS, SAVED, *GUIDES), (INPUT_GRADIENT,)
    # The product of each item's row with its segment's gradient, which is the gradient of its weight.
    DOT = "segment_dot", Purpose.BACKWARD, (GRADIENT, INPUT, *GUIDES), (WEIGHTS_GRADIENT,)
    # The offsets and the gather of the same items in order, for calls that would each sort them.
    SORT = "segment_sort", Purpose.AUXILIARY, (INDEX, GATHER), (BOUNDS, SOURCES)
    # The gradient of logsumexp, but 0 throughout a segment that is all -inf.
    SOFTMAX = "segment_softmax", Purpose.FORWARD, (INPUT, *GUIDES), (SHARES,)

    def resolve(self, call: Call) -> SegmentProblem:
        return resolve(self, call)


def check_guide(function: str, name: str, guide: Form, device: Device, ndim: int = 1) -> None:
    if (guide.dtype is DType.bool) != (name == "mask") or guide.dtype not in INTEGERS:
        wanted = "bool" if name == "mask" else "that of an integer"
        raise RuntimeError(f"{function}: {name} has dtype {guide.dtype}, but it must be {wanted}")
    if len(guide.shape) not in (1, ndim):
        raise RuntimeError(f"{function}: {name} has shape {tuple(guide.shape)}, but it must have 1 dimension")
    _check_device(function, name, guide, device)


def _check_device(function: str, name: str, form: Form, device: Device) -> None:
    if form.device != device:
        raise RuntimeError(f"{function}: {name} is on {form.device}, but it must be on {device}")


def check_grouping(function: str, has_index: bool, has_offsets: bool) -> None:
    if has_index == has_offsets:
        given = "both index and offsets are" if has_index else "neither index nor offsets is"
        raise ValueError(f"{function}: {given} given, but exactly one of them must say what the segments are")


def check_length(function: str, name: str, length: int, items: int, item: str) -> None:
    if statically_true(length != items):
        raise RuntimeError(
            f"{function}: {name} has {length} entries, but it must have {items}, one for each {item}"
        )


def _check_reduction(operation: SegmentOperation, call: Call, dtype: DType) -> None:
    function, reduction = call.function, call.reduction
    if operation is SegmentOperation.SOFTMAX:
        check_dtype(function, dtype, FLOATS)
        if reduction != LogSumExp():
            raise ValueError(f"{function}: {operation.value} takes only a plain logsumexp")
    needs_winner = operation is SegmentOperation.SELECT
    lacks_gradient = (
        operation.purpose is Purpose.BACKWARD and reduction.interpolates
    )  # Its neighbours have one.
    if reduction.name not in STATISTICS or (needs_winner and not reduction.selects) or lacks_gradient:
        raise ValueError(f"{function}: {operation.value} does not take the reduction {reduction.name!r}")
    has_result = reduction.selects or reduction.keeps_integers or reduction.result_dtype is not None
    if dtype not in FLOATS and not (
        operation.purpose is Purpose.FORWARD and dtype in INTEGERS and has_result
    ):
        raise NotImplementedError(
            f"{function}: input has dtype {dtype.name}, which has no {reduction.name} here"
        )


def _check_sizes(call: Call, items: int, given: dict[str, Form]) -> None:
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
    if "mask" in given:  # It may leave no item.
        return
    if statically_true(items > 0) and statically_true(segments == 0):
        raise IndexError(f"{function}: there are {items} items, but a size of 0 leaves no segment for item 0")
    if "gather" in given and statically_true(items > 0) and statically_true(call.groups.rows == 0):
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
    function, groups, reduction, forms = call
    first, dim = forms[0], groups.dim
    given = {
        each.name: form for each, form in zip(operation.operands, forms, strict=False) if form is not None
    }
    if first is None or not 0 <= dim < len(first.shape):
        raise RuntimeError(f"{function}: input has no dimension {dim} to count its rows")
    if operation is not SegmentOperation.SORT:
        _check_reduction(operation, call, first.dtype)
    check_grouping(function, "index" in given, "offsets" in given)
    for name in [guide.name for guide in GUIDES if guide.name in given]:
        is_free = name == "index" and operation is not SegmentOperation.SORT
        check_guide(function, name, given[name], first.device, len(first.shape) if is_free else 1)
    weighted = "weights" in given or operation is SegmentOperation.DOT
    if weighted and not call.reduction.is_linear:
        raise ValueError(f"{function}: weights go with 'sum' and 'mean', not {call.reduction.name!r}")
    items = given["gather"].shape[0] if "gather" in given else groups.rows
    _check_sizes(call, items, given)
    _check_numbering(operation, call, items)
    index, offsets, gather = [given[each.name].dtype if each.name in given else None for each in GUIDES[:3]]
    if reduction.keeps_integers and first.dtype in INTEGERS and first.dtype is not DType.uint64:
        # A stored graph may leave this unsaid.
        reduction = replace(reduction, result_dtype=reduction.result_dtype or DType.int64)
    problem = SegmentProblem(
        reduction,
        groups.rows,
        items,
        groups.segments,
        _row_of(first, dim),
        first.dtype,
        first.device,
        index,
        offsets,
        gather,
        weighted,
        groups.winner_dtype,
        dim,
        groups.weighted_axes if weighted else 0,
        "mask" in given,
        _row_of(given["index"], dim) if index and len(given["index"].shape) > 1 else None,
    )
    _check_agreement(function, operation, problem, given)
    if problem.index_shape is not None:
        _check_varying_index(function, operation, problem)
    return problem


def _row_of(form: Form, dim: int) -> tuple[int, ...]:
    return *form.shape[:dim], *form.shape[dim + 1 :]


def _check_agreement(
    function: str, operation: SegmentOperation, problem: SegmentProblem, given: dict[str, Form]
) -> None:
    """Only the lists that a caller writes. The launcher holds every other operand to its slot."""
    if "weights" in given:
        _check_weights(function, problem, given["weights"])
    for name in [name for name in ("index", "weights", "mask") if name in given]:
        length = given[name].shape[problem.dim if name == "index" and problem.index_shape else 0]
        item = "entry of gather" if "gather" in given else f"row along dim {problem.dim}"
        hint = ". To pool some rows, such as the sources of edges, pass gather"
        is_unhinted = "gather" in given or function != "segment_pool"
        check_length(function, name, length, problem.items, item if is_unhinted else item + hint)
    if "offsets" in given and statically_true(given["offsets"].shape[0] != problem.segments + 1):
        raise RuntimeError(
            f"{function}: offsets has {given['offsets'].shape[0]} entries, but a size of {problem.segments} "
            f"takes {problem.segments + 1}"
        )
    if SAVED in operation.operands and ("saved" in given) != (saves(problem.reduction) is not Saves.NOTHING):
        raise RuntimeError(
            f"{function}: the gradient of {problem.reduction.name} saves {saves(problem.reduction).value}"
        )


def _check_weights(function: str, problem: SegmentProblem, weights: Form) -> None:
    _check_device(function, "weights", weights, problem.device)
    own, wanted = tuple(weights.shape[1:]), problem.row_shape[: problem.weighted_axes]
    differs = any([statically_true(left != right) for left, right in zip(own, wanted, strict=False)])
    if differs or len(own) != len(wanted) or not weights.shape:
        shapes = [(problem.items, *problem.row_shape[:axes]) for axes in range(len(problem.row_shape) + 1)]
        raise RuntimeError(
            f"{function}: weights has shape {tuple(weights.shape)}, but it must be "
            + " or ".join(map(str, shapes))
        )
    if weights.dtype != problem.dtype:
        raise RuntimeError(
            f"{function}: weights has dtype {weights.dtype}, but it must be the input's, {problem.dtype}"
        )


def _check_varying_index(function: str, operation: SegmentOperation, problem: SegmentProblem) -> None:
    """Such an index is never sorted, which leaves out all that needs a segment's list of items."""
    reduction = problem.reduction
    for own, size in zip(problem.index_shape or (), problem.row_shape, strict=True):
        if statically_true(own != 1) and statically_true(own != size):
            raise RuntimeError(f"{function}: index has a size of {own} where the input has {size}")
    has_lists = problem.gather_dtype or problem.weighted or problem.has_mask
    divides = operation is SegmentOperation.BACKWARD and isinstance(reduction, Mean) and not reduction.omits
    if has_lists or divides or not reduction.is_associative:
        raise RuntimeError(f"{function}: this call of {operation.value} needs an index of 1 dimension")


def index_error(
    function: str, problem: SegmentProblem, index: Array, offsets: Array, gather: Array, mask: Array = None,
    *, start: int = 0,
) -> IndexError | None:  # fmt: skip
    """The error for the first wrong entry of the guides, if any. A kernel only says that there is one.

    `start` is the number of the first item, if the index and the gather are parts of longer ones.
    """
    for name, entries, dtype, limit, counted in (
        ("index", index, problem.index_dtype, problem.segments, "the number of segments"),
        ("gather", gather, problem.gather_dtype, problem.rows, "the number of rows"),
    ):
        if dtype is None:
            continue
        wrong = (entries < 0) | (entries > min(max(limit - 1, 0), dtype.max)) | (limit == 0)
        if (wrong := wrong if mask is None else wrong & mask).any():
            place = [int(each) for each in numpy.unravel_index(_first(wrong), tuple(wrong.shape))]
            rule = f"it must be at least 0 and less than {limit}, {counted}"
            entry = int(entries[tuple(place)])
            entry = entry if dtype.is_signed else entry % 2**64  # PyTorch compares it as an int64.
            return IndexError(f"{function}: {name}{[start + place[0], *place[1:]]} is {entry}, but {rule}")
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
