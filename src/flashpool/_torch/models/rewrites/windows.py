"""The rules for pooling over windows."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flashpool._core.call import Call
from flashpool._torch.models.overrides import REFUSALS
from flashpool._torch.models.rewrites import replacements
from flashpool._torch.models.rewrites.forms import holds
from flashpool._torch.models.rewrites.matching import Match, New
from flashpool._torch.models.rewrites.poolings import (
    AlongAxes,
    PoolCall,
    describe,
    read_along_axes,
    read_pool,
)
from flashpool._torch.models.rewrites.recording import OperatorCall
from flashpool._torch.models.rewrites.steps import Step
from flashpool._torch.tensors import FLOATS

aten = torch.ops.aten


def pool_at(match: Match, step: Any) -> PoolCall | None:
    """The pooling that gives a step's result: its values, or the pair of its values and indices."""
    if not isinstance(step, Step) or (maker := step.first_of or step).is_opaque:
        return None
    (args, kwargs), is_pair = match.program.arguments_of(maker), not isinstance(step.value, Tensor)
    pool = read_pool(maker.node.target, args, kwargs, maker.calls, is_pair)
    if pool is not None:
        match.take(step)
    return pool


def call_of(pool: PoolCall) -> Call | None:
    """None if flashpool would refuse the call."""
    try:
        return describe(pool.name, pool.input.value, pool.arguments)
    except REFUSALS:
        return None


def _maximum_at(match: Match, step: Any) -> PoolCall | AlongAxes | None:
    """For the values of a maximum of floats, over windows or along axes."""
    if not (isinstance(step, Step) and isinstance(step.value, Tensor) and step.dtype in FLOATS):
        return None
    if call := match.call(step, aten.max, aten.amax):
        return read_along_axes(call)
    pool = pool_at(match, step)
    return pool if pool and pool.family in ("max_pool", "adaptive_max_pool") else None


def _on_kernel(pool: PoolCall) -> New:
    return New(pool.function, pool.input, **pool.arguments)


def idle_dropout(match: Match) -> Step | None:
    """A dropout that drops nothing -> its input. Without it, the rules see what it stood between."""
    call = match.call(match.root, aten.dropout, aten.feature_dropout)
    return next(iter(call.arguments.values())) if call and (not call["train"] or call["p"] == 0) else None


def pad_into_pool(match: Match) -> New | None:
    """pool(pad(x)) -> pool(x, padding), which spares a copy of `x`."""
    pool = pool_at(match, match.root)
    if pool is None or pool.family not in ("max_pool", "avg_pool") or pool.arguments.get("return_indices"):
        return None
    pad = match.call(pool.input, aten.constant_pad_nd)
    if pad is None or len(pad["pad"]) > 2 * pool.rank or pool.input.dtype not in FLOATS:
        return None
    if (call := call_of(pool)) is None:
        return None
    windows, source, value = call.groups, pad["self"], pad["value"]
    # Ceil mode starts no window in a pool's own padding, but it does in a margin.
    if windows.ceil_mode or not (_is_all(windows.padding, 0) and _is_all(windows.dilation, 1)):
        return None
    amounts = [*pad["pad"], *[0] * (2 * pool.rank - len(pad["pad"]))]
    pairs = tuple(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    # A negative margin crops, and one as long as the window makes a window without a real element.
    sides = [(amount, taps) for pair, taps in zip(pairs, windows.kernel, strict=True) for amount in pair]
    if not all(holds(amount >= 0) and holds(amount < taps) for amount, taps in sides):
        return None
    padded = pool._replace(input=source).changed(padding=pairs)
    if pool.family == "avg_pool":
        return _on_kernel(padded.changed(count_include_pad=True)) if value == 0 else None
    if value == 0:
        # After a ReLU a 0 can only tie with elements whose gradient the ReLU stops.
        return _on_kernel(padded) if match.call(source, aten.relu, shared=True) else None
    if value == -math.inf and match.root.requires_grad and not _is_all(amounts[::2], 0):
        return New(replacements.lose_to_margin, _on_kernel(padded), pairs, tuple(windows.stride))
    return _on_kernel(padded) if value == -math.inf else None


def _is_all(numbers: Any, value: int) -> bool:
    return all(holds(each == value) for each in numbers)


def negations_into_min(match: Match) -> New | None:
    """-max_pool(-x) -> min_pool(x)"""
    outer = match.call(match.root, aten.neg)
    pool = outer and _maximum_at(match, outer["self"])
    if not (outer and isinstance(pool, PoolCall) and pool.family == "max_pool"):
        return None
    match.site = outer["self"]
    inner = match.call(pool.input, aten.neg, shared=True)
    return _on_kernel(PoolCall(f"min_pool{pool.rank}d", inner["self"], pool.arguments)) if inner else None


# The activations that never fall, and for which arguments. A slope of 0 would turn -inf into NaN, which wins.
_RISING: dict[Any, Callable[[OperatorCall], Any]] = {
    aten.relu: lambda call: True,
    aten.sigmoid: lambda call: True,
    aten.tanh: lambda call: True,
    aten.hardsigmoid: lambda call: True,
    aten.hardtanh: lambda call: call["min_val"] < call["max_val"],
    aten.leaky_relu: lambda call: call["negative_slope"] > 0,
    aten.celu: lambda call: call["alpha"] > 0,
    aten.elu: lambda call: all(holds(call[name] > 0) for name in ("alpha", "scale", "input_scale")),
}


def _keeps_derivatives(activation: Any, maximum: PoolCall | AlongAxes) -> bool:
    """Whether they are the same in both orders, even at a tie or beside a NaN."""
    if isinstance(maximum, AlongAxes) and maximum.shares_ties:
        # Beside a NaN every element gets a NaN, which an activation stops where it is flat. And the second
        # derivative of one that is curved would reach all the tied elements, and not each by itself.
        return activation is aten.leaky_relu
    # The elements that lose get 0, which these turn into NaN at a NaN.
    return activation not in (aten.sigmoid, aten.tanh)


def activation_after_maximum(match: Match) -> New | None:
    """max(f(x)) -> f(max(x)), if `f` never falls. It then runs on the small tensor, and keeps only that."""
    maximum = _maximum_at(match, match.root)
    call = maximum and match.call(maximum.input, *_RISING)
    if not (maximum and call and "out" not in call.arguments and holds(_RISING[call.operator](call))):
        return None
    source, *parameters = call.arguments.values()
    if match.root.requires_grad and not _keeps_derivatives(call.operator, maximum):
        return None
    moved = New(call.out_of_place, match.again(match.root, maximum.input, source), *parameters)
    return moved if source.dtype is maximum.input.dtype else None


def norm_into_maximum(match: Match) -> New | None:
    """max(relu(batch_norm(x))), with or without the ReLU -> one operator that keeps `x` and the winners."""
    if (maximum := _maximum_at(match, match.root)) is None:
        return None
    relu = match.call(maximum.input, aten.relu)
    if (call := match.call(relu["self"] if relu else maximum.input, aten.batch_norm)) is None:
        return None
    names = "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"
    input, norm, rank = call["input"], tuple(call[name] for name in names), call["input"].ndim - 2
    # The maximum must stay within each channel of each sample.
    if isinstance(maximum, AlongAxes):
        is_spatial = maximum.dimensions[0] >= 2 and rank <= 3
        fused = New(replacements.batch_norm_maximum, input, norm, bool(relu), *maximum[1:])
    else:
        is_spatial = maximum.rank == rank
        fused = New(replacements.batch_norm_pool, input, norm, bool(relu), maximum.name, maximum.arguments)
    # Autocast widens what 3-D pooling is given.
    widened = fused if input.dtype is match.root.dtype else New("to", fused, match.root.dtype)
    return widened if is_spatial else None


def maximum_as_pool(match: Match) -> New | None:
    """torch.max(x, dim)[0] -> max pooling with one window, which finds no indices.

    `amax` finds none either, and already reads its input at the speed of memory.
    """
    maximum = _maximum_at(match, match.root)
    if not isinstance(maximum, AlongAxes) or maximum.shares_ties:
        return None
    (dimension,), input = maximum.dimensions, maximum.input.value
    if dimension == 0 or not 3 <= input.dim() <= (4 if dimension == 1 else 5):
        return None
    # Any other order in memory would have to be copied first.
    is_dense = input.is_contiguous() or (dimension > 1 and input.movedim(1, -1).is_contiguous())
    return New(replacements.maximum_along, *maximum[:3]) if is_dense else None


def convolution_as_product(match: Match) -> New | None:
    """A convolution with one tap, whose result only a maximum reads -> a matrix product for each sample.

    PyTorch's convolution writes that large tensor in a layout of its own and then copies it, and does the
    same with its gradient. Once the rules above have fired, those copies are much of what is left.
    """
    call, readers = match.call(match.root, aten.convolution), match.program.readers_of(match.root)
    maxima = replacements.batch_norm_pool, replacements.batch_norm_maximum, replacements.maximum_along
    if call is None or len(readers) != 1 or readers[0].node.target not in maxima:
        return None
    match.site, input, weight = readers[0], call["input"], call["weight"]
    (made, channels, *taps), points = weight.shape, input.shape[2:]
    is_pointwise = _is_all([*taps, *call["stride"], call["groups"]], 1) and _is_all(call["padding"], 0)
    is_faster = (
        match.root.dtype in (torch.float32, torch.float64)
        and all(each.value.is_contiguous() for each in (input, weight, match.root))
        and holds(made >= channels)
        # Backward makes a gradient of the weights for each sample. These must be small beside the result.
        and holds(math.prod(points) >= 4 * channels)
    )
    fits = is_pointwise and is_faster and not call["transposed"]
    return New(replacements.pointwise_convolution, input, weight, call["bias"]) if fits else None


def pool_on_kernel(match: Match) -> New | None:
    """Any pooling call -> flashpool's function of the same name."""
    pool = pool_at(match, match.root)
    if pool is None or (match.root.first_of or match.root).node.target is pool.function:
        return None
    return _on_kernel(pool) if pool.input.dtype in FLOATS or "max" in pool.family else None


def values_on_kernel(match: Match) -> New | None:
    """Likewise, and without the indices if nothing reads them."""
    return pool_on_kernel(match) if isinstance(match.root.value, Tensor) else None
