"""Takes a call of `pool` to its result, through the operation that every other function on windows uses."""

import marshal
from typing import Any

import torch
from torch import Tensor

from flashpool._backends.aten import reductions
from flashpool._core import private
from flashpool._core.border import Border
from flashpool._core.families import Reading
from flashpool._core.operations import Operation
from flashpool._core.pooling import Pooling
from flashpool._core.private import is_plain
from flashpool._core.problem import Layout, dense_strides
from flashpool._core.reductions import Reduction
from flashpool._core.statistics import StatisticArguments, margins, read_mask
from flashpool._core.tensors import check_dense, check_storage, outside_trace
from flashpool._core.validation import bind, resolve
from flashpool._runtime import dispatch, edges, jacobians, operators, prepared, windows
from flashpool._runtime.dispatch import backend_setting, isa_setting, opted_in
from flashpool._runtime.launcher import Launcher


def pool(input: Tensor, arguments: tuple[Any, ...], mask: Tensor | None) -> Tensor:
    check_dense("pool", "input", input)
    check_storage("pool", "input", input)
    named = StatisticArguments(*arguments)
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        # Checks pass over sizes that are being traced, so they run first on numbers.
        with outside_trace(input) as form:
            _check_windows(named.read(form, False), form, named.padding_mode)
    if is_plain(input) and (key := prepared.key_of(arguments)):
        pooling = _read(
            key, input.shape, input.stride(), input.dtype, mask is not None, torch.get_default_dtype()
        )
    else:
        pooling = None
    wants_gradient = input.requires_grad and torch.is_grad_enabled()
    if pooling and named.padding_mode and mask is None and not (wants_gradient or private.MISSING):
        launcher = _without_copy(pooling, named.padding_mode, *_form_and_settings(input))
        if launcher is not None:
            return launcher.one(input)
    pooling = pooling or named.read(input, mask is not None)
    valid = None if mask is None else _collapsed(read_mask(mask, input), input)
    if named.padding_mode is not None:
        pooling, input, valid = _padded(pooling, input, valid, named.padding_mode)
    if input.is_complex():
        return _pool_complex(pooling, input, valid)
    return _pool_real(pooling, input, valid)


@dispatch.cached
def _read(key: bytes, shape: torch.Size, strides: Any, dtype: Any, masked: bool, _: object) -> Pooling | None:
    arguments = marshal.loads(key)
    if prepared.holds_bytes(arguments):
        return None
    form = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return StatisticArguments(*arguments).read(form, masked)


def _form_and_settings(input: Tensor) -> tuple[Any, ...]:
    """All that a plan depends on, besides the call's arguments."""
    return (
        input.shape,
        input.stride(),
        input.dtype,
        input.device,
        backend_setting(),
        isa_setting(),
        opted_in(),
    )


@dispatch.cached
def _prepare(
    pooling: Pooling, shape: torch.Size, strides: Any, dtype: Any, device: torch.device, *settings: object
) -> prepared.Prepared:
    form = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return prepared.Prepared(Reading(pooling), form, device)


@dispatch.cached
def _without_copy(
    pooling: Pooling, mode: str, shape: torch.Size, strides: Any, dtype: Any, device: torch.device, *_: object
) -> Launcher | None:
    """A launcher that makes up the padding as it reads the input, if a kernel can."""
    layout = Layout.CHANNELS_LAST if pooling.channels_last else Layout.DEFAULT
    steps = zip(shape, strides, dense_strides(shape, layout, pooling.rank), strict=True)
    if dtype.is_complex or any(size > 1 and stride != dense for size, stride, dense in steps):
        return None
    border = Border(mode, tuple(margins(pooling)))
    description = tuple(shape[: -pooling.rank]), dtype, device
    sizes = [size + sum(pair) for size, pair in zip(pooling.sizes, border.margins, strict=True)]
    padded = pooling._replace(sizes=tuple(sizes), padding=(0, 0) * pooling.rank)
    return operators.launcher(Operation.POOL, padded, description).unpadded(border)


def _check_windows(pooling: Pooling, input: Tensor, padding_mode: str | None = None) -> None:
    if padding_mode is not None:
        pooling, input, _ = _padded(pooling, input, None, padding_mode)
    if not input.is_complex():
        resolve(Operation.POOL, pooling, input.shape[: -pooling.rank], input.dtype, input.device)


def _collapsed(valid: Tensor, input: Tensor) -> Tensor:
    """A mask that the caller has expanded, back at its own size."""
    if hasattr(input, "device_mesh") and not hasattr(valid, "device_mesh"):
        from flashpool._runtime.sharding import replicated

        return replicated(valid, input.device_mesh)
    if not is_plain(valid) or 0 not in valid.stride():
        return valid
    return valid[tuple(slice(None if stride else 1) for stride in valid.stride())]


def _padded(pooling: Pooling, input: Tensor, valid: Tensor | None, mode: str) -> tuple[Pooling, Tensor, Any]:
    sides, rank = margins(pooling), pooling.rank
    if valid is not None:
        # Along an axis where the mask is broadcast, it serves the padding as it is.
        own = [(0, 0) if size == 1 else pair for size, pair in zip(valid.shape[-rank:], sides, strict=True)]
        valid = edges.padded(valid, own, mode, pooling.channels_last)
    input = edges.padded(input, sides, mode, pooling.channels_last)
    return (
        bind(pooling._replace(sizes=tuple(input.shape[-rank:]), padding=(0, 0) * rank), input),
        input,
        valid,
    )


def _pool_complex(pooling: Pooling, input: Tensor, valid: Tensor | None) -> Tensor:
    """The real and imaginary parts lie in memory as two channels do in the channels-last layout."""
    channels = -pooling.rank - 1
    if pooling.skip_nan:
        valid = ~input.isnan() if valid is None else valid & ~input.isnan()
        pooling = pooling._replace(skip_nan=False, masked=True)
    parts = torch.view_as_real(input.resolve_conj()).movedim(-1, channels)
    pooled = _pool_real(bind(pooling, parts), parts, None if valid is None else valid.unsqueeze(channels))
    result = torch.view_as_complex(pooled.movedim(channels, -1).contiguous())
    if valid is None or not pooling.empty or pooling.reduction is Reduction.SUM:
        return result
    return result.masked_fill(jacobians.counts(pooling, valid) == 0, pooling.empty)


def _pool_real(pooling: Pooling, input: Tensor, valid: Tensor | None) -> Tensor:
    if valid is not None and pooling.reduction.selects and not input.is_floating_point():
        pooling = _with_integer_for_empty(pooling, input.dtype, valid)
    # The gradient of a call that leaves elements out takes more than the one operation that is prepared.
    if valid is None and is_plain(input) and not (private.MISSING or (pooling.omits and input.requires_grad)):
        return _prepare(pooling, *_form_and_settings(input)).run(input)  # type: ignore[no-any-return]
    if not (private.is_saving_graph() or private.MISSING):
        return windows.pool(pooling, input, None, False, valid)  # type: ignore[no-any-return]
    if not torch.jit.is_tracing():  # type: ignore[attr-defined]
        _check_windows(pooling, input)
    if private.MISSING:
        dispatch.leave_to_pytorch("pool", private.MISSING)
    return reductions.record(pooling, input, valid)


def _with_integer_for_empty(pooling: Pooling, dtype: torch.dtype, valid: Tensor) -> Pooling:
    """An `empty` that the dtype cannot hold is an error, unless the mask is seen to leave no window empty."""
    least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    empty = pooling.value_if_empty
    if float(least) <= empty <= float(most) and empty == int(empty):
        return pooling
    if is_plain(valid) and bool(jacobians.counts(pooling, valid).all()):
        return pooling._replace(empty=0.0)
    raise ValueError(
        f"pool: empty is {empty}, but the mask may leave a window with no element, and the result is "
        f"{dtype}. Pass an integer from {least} to {most} as empty, or convert the input to floats"
    )
