"""Takes a call on segments to its result."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from flashpool._core.arguments import Reader
from flashpool._core.call import Call, Read, Reading
from flashpool._core.dtypes import DType
from flashpool._core.forms import Array
from flashpool._core.geometry import statically_true
from flashpool._core.segments.operations import (
    SegmentOperation,
    check_grouping,
    check_guide,
    check_length,
    index_error,
)
from flashpool._core.segments.problem import MOST_NARROW
from flashpool._core.segments.reading import FUNCTION, read, read_dim, read_softmax
from flashpool._engine.library import Library, pool_complex

_NAMES = "input", "weights", "index", "offsets", "gather", "mask", "the input's mask"
_TAKE_LISTS = FUNCTION, "segment_softmax"
"""The index of any other function may have the input's dimensions."""


def segment_pool(
    library: Library, arrays: tuple[Any, ...], size: Any, arguments: tuple[Any, ...], function: str = FUNCTION
) -> Any:
    """`arrays` are the first six of `_NAMES`. `arguments` are those of `read` after the size."""
    if library.lazy is not None:
        return library.lazy.segment_pool(library, arrays, size, arguments, function)
    input, valid = library.masked(arrays[0], None, function)
    arrays = accepted(library, function, (input, *arrays[1:], valid))
    if (order := library.order_to_keep(arrays[0])) is None:
        return _with_size(library, read, function, arrays, size, arguments)
    return _in_order(library, function, order, arrays, size, arguments)


def segment_softmax(library: Library, function: str, arrays: tuple[Any, ...], size: Any, dim: Any) -> Any:
    """`arrays` are the input, the index and the offsets."""
    arrays = accepted(library, function, (arrays[0], None, *arrays[1:], None, None, None))
    return _with_size(library, read_softmax, function, arrays, size, (dim,))


def accepted(library: Library, function: str, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
    pairs = zip(_NAMES, arrays, strict=True)
    return tuple([each if each is None else library.accept(function, name, each) for name, each in pairs])


def _in_order(
    library: Library, function: str, order: Sequence[int], arrays: Any, size: Any, arguments: tuple[Any, ...]
) -> Any:
    """Pools a view whose axes are in this order, and so leaves the result's in it."""
    input, weights, *guides, valid = arrays
    dim = read_dim(function, arguments[0], input.ndim)
    if weights is not None and weights.ndim > 1:
        as_given = function, 1 if guides[1] is None else guides[1].size - 1, *arguments
        reading = library.read(read, as_given, *arrays)
        if not reading.converts:
            reading.operation.resolve(reading.call)  # An error must speak of the caller's shapes.
        along_row = [axis + (axis < dim) for axis in order if axis != dim]
        weights = library.permuted(weights[(..., *[None] * (input.ndim - weights.ndim))], (0, *along_row))
        weights = library.broadcast(weights, (len(weights), *[input.shape[at] for at in order if at != dim]))
    input, valid = [each if each is None else library.permuted(each, order) for each in (input, valid)]
    arrays, arguments = (input, weights, *guides, valid), (order.index(dim), *arguments[1:])
    results, back = (
        _with_size(library, read, function, arrays, size, arguments),
        [*map(order.index, sorted(order))],
    )
    if isinstance(results, tuple):
        return tuple([library.permuted(each, back) for each in results])
    return library.permuted(results, back)


def _with_size(
    library: Library, reader: Read, function: str, arrays: Any, size: Any, arguments: tuple[Any, ...]
) -> Any:
    index, offsets = arrays[2:4]
    check_grouping(function, index is not None, offsets is not None)
    if index is not None and index.ndim != 1 and function in _TAKE_LISTS:
        check_guide(function, "index", library.form(index), library.form(arrays[0]).device)
    segments = size if type(size) is int else size_of(library, function, size, arrays)
    arguments = (function, segments, *arguments)
    if size is None and index is not None and statically_true(segments > MOST_NARROW):
        # A stray entry is the likely cause of a result that cannot be allocated.
        try:
            return _run(library, reader, arrays, arguments)
        except (RuntimeError, MemoryError) as error:
            cause = f"{function}: {str(error).removeprefix(function + ': ')}"
            at = int(((index == segments - 1) * 1).argmax())
            raise RuntimeError(f"{cause}. The size is one more than index[{at}]") from None
    return _run(library, reader, arrays, arguments)


def size_of(library: Library, function: str, size: Any, arrays: tuple[Any, ...]) -> Any:
    input, _, index, offsets, _, mask, _ = arrays
    if size is not None:
        # While a trace is recorded, a size that was read from a shape is a tensor, and must stay one.
        is_traced = isinstance(size, library.array_type) and not library.can_look_at(size)
        return size if is_traced else Reader(function).integer("size", size, size)
    device = library.form(input).device
    if offsets is not None:
        check_guide(function, "offsets", library.form(offsets), device)
        if statically_true(offsets.shape[0] == 0):
            raise RuntimeError(f"{function}: offsets is empty, but it must hold at least the first bound, 0")
        return offsets.shape[0] - 1
    check_guide(function, "index", library.form(index), device, index.ndim)
    if mask is not None:
        check_guide(function, "mask", library.form(mask), device)
        check_length(function, "mask", mask.shape[0], index.shape[0], "entry of index")
    return 0 if _is_empty(index) else library.segments_in(index, mask)


def _is_empty(array: Array) -> bool:
    return any([statically_true(count == 0) for count in array.shape])


def _run(library: Library, reader: Read, arrays: tuple[Any, ...], arguments: tuple[Any, ...]) -> Any:
    input, weights, *guides = arrays
    prepared = library.find(reader, arguments, *arrays)
    reading = library.read(reader, arguments, *arrays) if prepared is None else prepared.reading
    if reading.converts:
        return _converted(library, reading, input, weights, guides)
    if prepared is None:
        return _compute(library, reading.operation, reading.call, input, weights, guides)
    problem: Any = prepared.problem
    if 0 in (problem.rows, problem.items, problem.segments, *problem.row_shape):
        _check_without_kernel(library, reading.call.function, problem, guides)
    return prepared.run(input, tuple([array for array in arrays[1:] if array is not None]))


def _compute(
    library: Library, operation: SegmentOperation, call: Call, input: Array, weights: Any, guides: list[Any]
) -> Any:
    operands = [input, weights, *guides] if operation is SegmentOperation.POOL else [input, *guides]
    operands = operands[: len(operation.operands)]
    is_empty = _is_empty(input) or (guides[2] is not None and _is_empty(guides[2]))
    if (is_empty or statically_true(call.groups.segments == 0)) and library.can_look_at(input):
        forms = [None if each is None else library.form(each) for each in operands]
        _check_without_kernel(library, call.function, operation.resolve(call.on(*forms)), guides)
    return library.compute(operation, call, *operands)


def _check_without_kernel(library: Library, function: str, problem: Any, guides: list[Any]) -> None:
    """It is the kernels that find a wrong entry, and none runs if an array is empty."""
    index, offsets, gather = [
        each if each is None else library.cast(each, DType.int64) for each in guides[:3]
    ]
    if error := index_error(function, problem, index, offsets, gather, guides[3]):
        raise error


def _converted(library: Library, reading: Reading, input: Array, weights: Any, guides: list[Any]) -> Array:
    """A kernel takes real rows, and weights of the same dtype. It refuses any others that are left."""
    call, form = reading.call, library.form(input)

    def pool(call: Call, rows: Array, factors: Any = weights) -> Array:
        index, *others, valid = guides
        if rows.ndim > input.ndim:  # The two parts of a complex number go together.
            index = index if index is None or index.ndim == 1 else index[..., None]
            valid = valid if valid is None else library.broadcast(valid[..., None], rows.shape)
        return _compute(library, SegmentOperation.POOL, call, rows, factors, [index, *others, valid])

    if form.dtype.is_complex:
        return pool_complex(library, call, input, pool)
    result_dtype = call.reduction.result_dtype
    if result_dtype is None or not result_dtype.is_floating_point:
        dtype = result_dtype = library.promoted(input, weights)
    elif library.form(weights).dtype in (form.dtype, result_dtype):
        dtype = DType.float64 if form.dtype.itemsize > 2 and form.device.type == "cpu" else result_dtype
    else:
        dtype = None
    if dtype is None:
        return pool(call, input)
    of_floats = call.of(replace(call.reduction, result_dtype=None))
    return library.cast(
        pool(of_floats, library.cast(input, dtype), library.cast(weights, dtype)), result_dtype or dtype
    )
