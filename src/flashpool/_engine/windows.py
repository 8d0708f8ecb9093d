"""Takes a call of `pool` to its result."""

from dataclasses import replace
from typing import Any

from flashpool._core.call import Call
from flashpool._core.dtypes import DType
from flashpool._core.forms import Array
from flashpool._core.reductions import Sum
from flashpool._core.reductions.reading import empty_error, lacks_empty
from flashpool._core.windows.border import Border
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.reading import check_mask, read
from flashpool._core.windows.validation import in_layout_of
from flashpool._engine.library import Library, pool_complex


def pool(library: Library, input: Array, mask: Array | None, arguments: tuple[Any, ...]) -> Array:
    input, mask = library.masked(input, mask)
    input = library.accept("pool", "input", input)
    valid = None if mask is None else _valid(library, library.accept("pool", "mask", mask), input)
    arguments = (*arguments, library.default_float())
    prepared = library.find(read, arguments, input, valid)
    if prepared is not None:
        if prepared.reading.border is None:
            return prepared.run(input) if valid is None else prepared.run(input, (valid,))
        if valid is None and not library.wants_gradient(input) and prepared.unpadded is not None:
            return prepared.unpadded.one(input)
    reading = library.read(read, arguments, input, valid) if prepared is None else prepared.reading
    call = reading.call
    if reading.border is not None:
        input, valid = _padded(library, call, reading.border, input, valid)
        if prepared is not None:  # The call on the padded copy is in the cache too.
            windows = call.groups
            unpadded = (
                windows.kernel,
                windows.stride,
                0,
                windows.dilation,
                windows.ceil_mode,
                None,
                *arguments[6:],
            )
            if prepared := library.find(read, unpadded, input, valid):
                return prepared.run(input, () if valid is None else (valid,))
    dtype = library.form(input).dtype
    if dtype.is_complex:
        return _pool_complex(library, call, input, valid)
    if valid is not None and lacks_empty(call.reduction, dtype):
        call = _without_empty(library, call, dtype, valid)
    return _compute(library, call, input, valid)


def counts(library: Library, call: Call, valid: Array) -> Array:
    """How many valid elements each window has, in a shape that broadcasts against the result."""
    counting = call.of(Sum(result_dtype=DType.int64)).over(channels_last=False)
    planes = library.broadcast(valid, (*valid.shape[: -call.groups.rank], *call.groups.sizes))
    return library.compute(Operation.POOL, counting, planes, None, None)


def _compute(library: Library, call: Call, input: Array, valid: Array | None) -> Array:
    return library.compute(Operation.POOL, in_layout_of(call, library.form(input)), input, None, valid)


def _valid(library: Library, mask: Array, input: Array) -> Array:
    """The mask with the input's number of dimensions, and back at its own size if it has been expanded."""
    form = library.form(mask)
    check_mask(form, library.form(input))
    if library.can_look_at(mask) and 0 in form.strides:
        mask = mask[tuple([slice(None if stride else 1) for stride in form.strides])]
    return mask if mask.ndim == input.ndim else mask[(None,) * (input.ndim - mask.ndim)]


def _padded(
    library: Library, call: Call, border: Border, input: Array, valid: Array | None
) -> tuple[Array, Any]:
    mode, margins = border
    if valid is not None:
        # Along an axis where the mask is broadcast, it serves the padding as it is.
        own = [
            (0, 0) if size == 1 else pair
            for size, pair in zip(valid.shape[-len(margins) :], margins, strict=True)
        ]
        valid = library.padded(valid, own, mode, call.groups.channels_last)
    return library.padded(input, margins, mode, call.groups.channels_last), valid


def _pool_complex(library: Library, call: Call, input: Array, valid: Array | None) -> Array:
    """The two parts of a number lie in memory as two channels do in the channels-last layout."""
    rank = call.groups.rank
    valid = None if valid is None else library.moved(valid[..., None], -1, -rank - 1)

    def pool_pairs(call: Call, pairs: Array) -> Array:
        return library.moved(
            _compute(library, call, library.moved(pairs, -1, -rank - 1), valid), -rank - 1, -1
        )

    return pool_complex(library, call, input, pool_pairs)


def _without_empty(library: Library, call: Call, dtype: DType, valid: Array) -> Call:
    """An `empty` that the dtype cannot hold is an error, unless the mask is seen to leave no window empty."""
    if library.can_look_at(valid) and bool(counts(library, call, valid).all()):
        return call.of(replace(call.reduction, empty=0.0))
    raise empty_error("pool", call.reduction, dtype, "the mask may leave a window with no element")
