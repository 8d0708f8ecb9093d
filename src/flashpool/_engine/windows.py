"""Takes a call of `pool` to its result."""

from dataclasses import replace
from typing import Any

from flashpool._core.call import Call, Reading
from flashpool._core.dtypes import DType
from flashpool._core.forms import Array
from flashpool._core.reductions import Sum
from flashpool._core.reductions.reading import empty_error
from flashpool._core.windows.border import is_counted
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.reading import check_mask, read
from flashpool._core.windows.validation import in_layout_of
from flashpool._engine.library import Library, pool_complex
from flashpool._engine.prepared import Prepared
from flashpool._engine.taps import NO_TAPS, tap_arguments


def pool(
    library: Library, input: Array, mask: Array | None, window: tuple[Any, ...], statistic: tuple[Any, ...]
) -> Array:
    """`window` has the fields of `WindowArguments`, and then the footprint and the weights.

    `statistic` has those of `ReductionArguments`.
    """
    if library.lazy is not None:
        return library.lazy.pool(library, input, mask, window, statistic)
    input, mask = library.masked(input, mask)
    input = library.accept("pool", "input", input)
    valid = None if mask is None else fitted_mask(library, library.accept("pool", "mask", mask), input)
    taps = NO_TAPS if window[8] is None and window[9] is None else tap_arguments(library, *window[8:])
    arguments = (*window[:8], *taps, library.may_derive(input), *statistic)
    prepared = library.find(read, arguments, input, valid)
    reading = library.read(read, arguments, input, valid) if prepared is None else prepared.reading
    arrangement = reading.arrangement
    if arrangement is None:
        return _run(library, reading, prepared, input, valid)

    def view(array: Array) -> Array:
        permuted = library.permuted(array, arrangement.order)
        return (
            permuted.reshape(arrangement.view(library.form(array)).shape) if arrangement.merges else permuted
        )

    pooled = _run(library, reading, prepared, view(input), None if valid is None else view(valid))
    if arrangement.merges:
        pooled = pooled.reshape(arrangement.unmerged(pooled.shape, input.shape))
    return library.permuted(pooled, arrangement.inverse)


def _run(library: Library, reading: Reading, prepared: Prepared | None, input: Array, valid: Any) -> Array:
    if prepared is not None:
        return prepared.run(input, () if valid is None else (valid,))
    call = reading.call
    if not reading.converts:
        return _compute(library, call, input, valid)
    if library.form(input).dtype.is_complex:
        return _pool_complex(library, call, input, valid)
    return _compute(library, _without_empty(library, call, input, valid), input, valid)


def counts(library: Library, call: Call, valid: Array) -> Array:
    """How many valid elements each window has, in a shape that broadcasts against the result."""
    counting = call.of(Sum(result_dtype=DType.int64)).over(channels_last=False, weights=None, fill=1)
    planes = library.broadcast(valid, (*valid.shape[: -call.groups.rank], *call.groups.sizes))
    return library.compute(Operation.POOL, counting, planes, None, None)


def _compute(library: Library, call: Call, input: Array, valid: Array | None) -> Array:
    return library.compute(Operation.POOL, in_layout_of(call, library.form(input)), input, None, valid)


def fitted_mask(library: Library, mask: Array, input: Array) -> Array:
    """The mask with the input's number of dimensions, and back at its own size if it has been expanded."""
    form = library.form(mask)
    check_mask(form, library.form(input))
    if library.can_look_at(mask) and 0 in form.strides:
        mask = mask[tuple([slice(None if stride else 1) for stride in form.strides])]
    return mask if mask.ndim == input.ndim else mask[(None,) * (input.ndim - mask.ndim)]


def _pool_complex(library: Library, call: Call, input: Array, valid: Array | None) -> Array:
    """The two parts of a number lie in memory as two channels do in the channels-last layout."""
    rank, fill = call.groups.rank, call.groups.fill
    valid = None if valid is None else library.moved(valid[..., None], -1, -rank - 1)

    def as_channels(call: Call, pairs: Array) -> Array:
        return library.moved(
            _compute(library, call, library.moved(pairs, -1, -rank - 1), valid), -rank - 1, -1
        )

    def pool_pairs(call: Call, pairs: Array) -> Array:
        pooled = as_channels(call, pairs)
        if fill != 0 and is_counted(fill, call.reduction):  # It is the real part alone.
            pooled[..., 1:] = as_channels(call.over(fill=0), pairs[..., 1:])
        return pooled

    return pool_complex(library, call, input, pool_pairs)


def _without_empty(library: Library, call: Call, input: Array, valid: Array | None) -> Call:
    """An `empty` that the dtype cannot hold is an error, unless no window is seen to be empty."""
    reduction = call.reduction
    if valid is None:
        valid = library.trues(input, (1,) * call.groups.rank)
    if library.can_look_at(valid) and bool(
        (counts(library, call, valid) >= max(reduction.min_count, 1)).all()
    ):
        return call.of(replace(reduction, empty=0.0))
    few = "fewer elements than min_count" if reduction.min_count else "no element"
    cause = f"the mask may leave a window with {few}" if reduction.masked else f"a window may have {few}"
    raise empty_error("pool", reduction, library.form(input).dtype, cause)
