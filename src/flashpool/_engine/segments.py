"""Takes a call of `segment_pool` to its result."""

from dataclasses import replace
from typing import Any

from flashpool._core.arguments import Reader
from flashpool._core.call import Call, Reading
from flashpool._core.dtypes import DType
from flashpool._core.forms import Array
from flashpool._core.geometry import statically_true
from flashpool._core.segments.operations import SegmentOperation, check_grouping, check_guide, index_error
from flashpool._core.segments.problem import MOST_NARROW
from flashpool._core.segments.reading import FUNCTION, read
from flashpool._engine.library import Library, pool_complex

_NAMES = "input", "weights", "index", "offsets", "gather"


def segment_pool(library: Library, arrays: tuple[Any, ...], size: Any, arguments: tuple[Any, ...]) -> Any:
    """`arrays` are those of `_NAMES`. `arguments` are those of `read` between the size and the dtype."""
    pairs = zip(_NAMES, arrays, strict=True)
    arrays = tuple([each if each is None else library.accept(FUNCTION, name, each) for name, each in pairs])
    input, _, index, offsets, _ = arrays
    if input.ndim == 0:
        raise RuntimeError(f"{FUNCTION}: input has no dimensions, but its first one must count its rows")
    check_grouping(FUNCTION, index is not None, offsets is not None)
    segments = size if type(size) is int else _size(library, size, arrays)
    arguments = (segments, *arguments, library.default_float())
    if size is None and index is not None and statically_true(segments > MOST_NARROW):
        # A stray entry is the likely cause of a result that cannot be allocated.
        try:
            return _pool(library, arrays, arguments)
        except (RuntimeError, MemoryError) as error:
            cause = f"{FUNCTION}: {str(error).removeprefix(FUNCTION + ': ')}"
            raise RuntimeError(f"{cause}. The size is one more than index[{int(index.argmax())}]") from None
    return _pool(library, arrays, arguments)


def _size(library: Library, size: Any, arrays: tuple[Any, ...]) -> Any:
    input, _, index, offsets, _ = arrays
    if size is not None:
        # While a trace is recorded, a size that was read from a shape is a tensor, and must stay one.
        is_traced = isinstance(size, library.array_type) and not library.can_look_at(size)
        return size if is_traced else Reader(FUNCTION).integer("size", size, size)
    name, guide = ("index", index) if offsets is None else ("offsets", offsets)
    check_guide(FUNCTION, name, library.form(guide), library.form(input).device)
    if offsets is None:
        return 0 if statically_true(index.shape[0] == 0) else library.segments_in(index)
    if statically_true(offsets.shape[0] == 0):
        raise RuntimeError(f"{FUNCTION}: offsets is empty, but it must hold at least the first bound, 0")
    return offsets.shape[0] - 1


def _pool(library: Library, arrays: tuple[Any, ...], arguments: tuple[Any, ...]) -> Any:
    input, weights, *guides = arrays
    prepared = library.find(read, arguments, *arrays)
    reading = library.read(read, arguments, *arrays) if prepared is None else prepared.reading
    if reading.converts:
        return _converted(library, reading, input, weights, guides)
    if prepared is None:
        return _compute(library, reading.operation, reading.call, input, weights, guides)
    if prepared.forward.plan.kernel == "empty":
        _check_without_kernel(prepared.problem, guides)
    return prepared.run(input, tuple([array for array in arrays[1:] if array is not None]))


def _compute(
    library: Library, operation: SegmentOperation, call: Call, input: Array, weights: Any, guides: list[Any]
) -> Any:
    operands = [input, *guides] if operation is SegmentOperation.SELECT else [input, weights, *guides]
    counted = [*input.shape, *([] if guides[-1] is None else guides[-1].shape)]
    if any(statically_true(count == 0) for count in counted) and library.can_look_at(input):
        forms = [None if each is None else library.form(each) for each in operands]
        _check_without_kernel(operation.resolve(call.on(*forms)), guides)
    return library.compute(operation, call, *operands)


def _check_without_kernel(problem: Any, guides: list[Any]) -> None:
    """It is the kernels that find a wrong entry, and none runs if an array is empty."""
    if error := index_error(FUNCTION, problem, *guides):
        raise error


def _converted(library: Library, reading: Reading, input: Array, weights: Any, guides: list[Any]) -> Array:
    """A kernel takes real rows, and weights of the same dtype. It refuses any others that are left."""
    call, form = reading.call, library.form(input)

    def pool(call: Call, rows: Array, factors: Any = weights) -> Array:
        return _compute(library, SegmentOperation.POOL, call, rows, factors, guides)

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
