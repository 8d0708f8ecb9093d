"""The rules for pooling over windows. Each looks at one node, and returns whether it changed the graph."""

import math
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from flashpool._core.families import FUNCTIONS
from flashpool._core.geometry import Kind
from flashpool._core.reductions import FLOATS, Reduction
from flashpool._models.rewrites import replacements
from flashpool._models.rewrites.effects import is_in_place, is_private, is_undisturbed, may_be_overwritten
from flashpool._models.rewrites.nodes import (
    arguments_of,
    bypass,
    erase,
    example,
    holds,
    insert,
    is_on_cpu,
    is_ordinary,
    is_read_only_by,
    name_of,
    replace_in_layout,
)
from flashpool._models.rewrites.spellings import (
    AlongAxes,
    Maximum,
    PoolCall,
    activation_at,
    maximum_at,
    pool_at,
)
from flashpool._runtime import calls
from flashpool._runtime.normalized import BatchNorm

_MAXIMA = replacements.batch_norm_pool, replacements.batch_norm_maximum, replacements.maximum_along


def idle_dropout(node: Node) -> bool:
    """A dropout that drops nothing returns its input. Without it, the rules see what it stood between."""
    if not name_of(node).startswith("dropout") or node.target is not getattr(functional, name_of(node), None):
        return False
    given = arguments_of(node, input=None, p=0.5, training=True, inplace=False)
    if given is None or not is_ordinary(given[0]) or not (given[2] is False or given[1] == 0):
        return False
    bypass(node, given[0])
    return True


def _is_neutral(value: Any, pad: Node, source: Node, reduction: Reduction) -> bool:
    """Whether a pool gives the same for a margin that holds this value as for its own padding."""
    if reduction is Reduction.MEAN or value != 0:
        return bool(value == (0 if reduction is Reduction.MEAN else -math.inf))
    # After a ReLU a 0 can only tie with elements whose gradient the ReLU stops.
    # Whoever else gets the ReLU's result can ask for its gradient, which comes before that.
    is_hidden = is_read_only_by(source, pad) or not example(source).requires_grad
    is_hidden = is_hidden and not (is_in_place(source) and not is_private(source, pad))
    return name_of(source) in ("relu", "relu_") and is_hidden and is_undisturbed([source], pad)


def pad_into_pool(node: Node) -> bool:
    """pool(pad(x)) -> pool(x, padding), which spares a copy of `x`."""
    pool = pool_at(node)
    if pool is None or pool.function.family.stem not in ("max_pool", "avg_pool"):
        return False
    pad, pooling, rank = pool.input, pool.pooling(), pool.function.rank
    given = name_of(pad) == "pad" and arguments_of(pad, input=None, pad=(), mode="constant", value=None)
    if not given or pooling is None or getattr(pool.arguments, "return_indices", False):
        return False
    source, amounts, mode, value = given
    if not (
        is_on_cpu(source)
        and example(source).dtype in FLOATS
        and list(pad.users) == [node]
        and mode == "constant"
        and isinstance(amounts, (tuple, list))
        and len(amounts) <= 2 * rank
        and _is_neutral(value or 0, pad, source, pooling.reduction)
        # Ceil mode starts no window in a pool's own padding, but it does in a margin.
        and not pooling.ceil_mode
        and all(holds(amount == 0) for amount in pooling.padding)
        and all(holds(gap == 1) for gap in pooling.dilation)
        and is_undisturbed([pad], node)
    ):
        return False
    amounts = [*amounts, *[0] * (2 * rank - len(amounts))]
    pairs = tuple(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    # A negative margin crops, and one as long as the window makes a window without a real element.
    sides = [
        (amount, taps) for pair, taps in zip(example(pairs), pooling.kernel, strict=True) for amount in pair
    ]
    if not all(holds(amount >= 0) and holds(amount < taps) for amount, taps in sides):
        return False
    counted = {"count_include_pad": True} if pooling.reduction is Reduction.MEAN else {}
    befores = [before for before, _ in example(pairs)]
    if value == -math.inf and example(node).requires_grad and not all(holds(each == 0) for each in befores):
        counts = [-(-int(before) // step) for before, step in zip(befores, pooling.stride, strict=True)]
        readers, stopped = (
            list(node.users),
            insert(node.next, node, replacements.lose_to_margin, node, counts),
        )
        for reader in readers:
            reader.replace_input_with(node, stopped)
    replace_in_layout(
        node, source, calls.call, *pool._replace(input=source).changed(padding=pairs, **counted).for_call
    )
    erase([node, pad])
    return True


def _negated(node: Any) -> Node | None:
    is_negation = name_of(node) in ("neg", "negative") and len(node.args) == 1 and not node.kwargs
    return node.args[0] if is_negation else None


def negations_into_min(node: Node) -> bool:
    """-max_pool(-x) -> min_pool(x)"""
    maximum = maximum_at(node)
    if maximum is None or not isinstance(maximum.call, PoolCall) or len(maximum.values.users) != 1:
        return False
    (outer,), inner, pooling = maximum.values.users, maximum.input, maximum.call.pooling()
    source = _negated(inner)
    if not (_negated(outer) and source and is_on_cpu(source) and pooling and pooling.kind is Kind.SLIDING):
        return False
    if not is_undisturbed([inner, *maximum.nodes], outer):
        return False
    minimum = maximum.call._replace(function=FUNCTIONS[f"min_pool{pooling.rank}d"], input=source)
    replace_in_layout(outer, source, calls.call, *minimum.for_call)
    own = maximum.nodes
    erase([outer, *own, inner])
    return True


def activation_after_maximum(node: Node) -> bool:
    """max(f(x)) -> f(max(x)), if `f` never falls. It then runs on the small tensor, and keeps only that."""
    maximum = maximum_at(node)
    activation = None if maximum is None else activation_at(maximum.input)
    if maximum is None or activation is None:
        return False
    large, values, source = maximum.input, maximum.values, activation.input
    needs_gradient = example(values).requires_grad
    # Next to a NaN, `amax` gives every element a NaN for a gradient, which a flat activation stops at some.
    # A maximum with one winner gives the others 0, which a smooth activation turns into NaN at a NaN.
    shares_ties = isinstance(maximum.call, AlongAxes) and maximum.call.shares_ties
    differing = ("relu", "relu6", "hardtanh", "hardsigmoid") if shares_ties else ("sigmoid", "tanh")
    if needs_gradient and activation.name in differing:
        return False
    if not (is_read_only_by(large, node) and is_undisturbed([large, *maximum.nodes], values)):
        return False
    if is_in_place(large):
        if not is_private(source, large):
            return False
    elif needs_gradient and may_be_overwritten(source, outside=False):
        return False  # PyTorch's maxima keep their input, and backward would find it changed.
    # An activation may keep its result. A pool does not, so the model is free to write over that.
    needs_copy = needs_gradient and may_be_overwritten(values, outside=True)
    readers, after = list(values.users), values.next
    small = insert(after, values, activation.function, values, *activation.arguments)
    small = insert(after, values, "clone", small) if needs_copy else small
    for reader in readers:
        reader.replace_input_with(values, small)
    bypass(large, source)
    return True


def _fused_call(maximum: Maximum, rank: int) -> tuple[Any, ...] | None:
    """The function that fuses this maximum with a norm, and its last arguments.

    None unless the maximum stays within each channel of each sample.
    """
    call = maximum.call
    if isinstance(call, AlongAxes):
        is_spatial = call.dimensions[0] >= 2 and rank <= 3
        return (replacements.batch_norm_maximum, *call[1:]) if is_spatial else None
    is_spatial = call.function.rank == rank and call.pooling() is not None
    return (replacements.batch_norm_pool, call.function.name, tuple(call.arguments)) if is_spatial else None


def norm_into_maximum(node: Node) -> bool:
    """max(relu(batch_norm(x))), with or without the ReLU -> one operator, which keeps only `x` and a mask."""
    if (maximum := maximum_at(node)) is None:
        return False
    activation = activation_at(maximum.input)
    rectified = activation is not None and activation.name == "relu"
    chain = [node, maximum.input, *([activation.input] if activation and rectified else [])]
    if chain[-1].target is not functional.batch_norm:
        return False
    defaults = dict.fromkeys(BatchNorm._fields) | BatchNorm._field_defaults
    input, *norm = arguments_of(chain[-1], input=None, **defaults) or [None]
    values, tensors = maximum.values, [input, *filter(None, norm[:4])]
    if not (
        all(is_on_cpu(tensor) and example(tensor).dtype in FLOATS for tensor in tensors)
        and (fused := _fused_call(maximum, example(input).dim() - 2))
        and all(map(is_read_only_by, chain[1:], chain))
        and is_undisturbed([*chain, *maximum.nodes], values)
    ):
        return False
    own, new = maximum.nodes, insert(values, values, fused[0], input, tuple(norm), rectified, *fused[1:])
    if example(values).dtype is not example(input).dtype:  # Autocast widens what 3-D pooling is given.
        new = insert(values, values, "to", new, example(values).dtype)
    values.replace_all_uses_with(new)
    erase(own)
    for large in chain[1:]:
        bypass(large, input)
    return True


def maximum_as_pool(node: Node) -> bool:
    """torch.max(x, dim)[0] -> max pooling with one window, which finds no indices.

    `amax` finds none either, and already reads its input at the speed of memory.
    """
    maximum = maximum_at(node)
    if maximum is None or not isinstance(maximum.call, AlongAxes) or not is_on_cpu(maximum.input):
        return False
    (dimension, *_), input = maximum.call.dimensions, example(maximum.input)
    fits = dimension > 0 and 3 <= input.dim() <= (4 if dimension == 1 else 5) and input.dtype in FLOATS
    # Any other order in memory would have to be copied first.
    is_dense = input.is_contiguous() or (dimension > 1 and input.movedim(1, -1).is_contiguous())
    if maximum.call.shares_ties or not (fits and is_dense):
        return False
    own = maximum.nodes
    new = insert(node, maximum.values, replacements.maximum_along, *maximum.call[:3])
    maximum.values.replace_all_uses_with(new)
    erase(own)
    return True


def _is_all(option: Any, value: int) -> bool:
    return all(each == value for each in (option if isinstance(option, (tuple, list)) else [option]))


def convolution_as_product(node: Node) -> bool:
    """A convolution with one tap, whose result only a maximum reads -> a matrix product for each sample.

    PyTorch's convolution writes that large tensor in a layout of its own and then copies it, and does the
    same with its gradient. Once the rules above have fired, those copies are much of what is left.
    """
    if node.target not in _MAXIMA or name_of(large := node.args[0]) not in ("conv1d", "conv2d", "conv3d"):
        return False
    assert isinstance(large, Node)
    given = arguments_of(large, input=None, weight=None, bias=None, stride=1, padding=0, dilation=1, groups=1)
    if given is None or not is_read_only_by(large, node):
        return False
    input, weight, bias, stride, padding, _, groups = given
    if not all(is_on_cpu(each) and example(each).is_contiguous() for each in (input, weight, large)):
        return False
    (made, channels, *taps), points = example(weight).shape, example(input).shape[2:]
    if not (
        example(large).dtype in (torch.float32, torch.float64)
        and len(points) == len(taps)
        and all(holds(each == 1) for each in taps)
        and _is_all(stride, 1)
        and _is_all(padding, 0)
        and groups == 1
        and holds(made >= channels)
        # Backward makes a gradient of the weights for each sample. These must be small beside the result.
        and holds(math.prod(points) >= 4 * channels)
    ):
        return False
    bypass(large, insert(large, large, replacements.pointwise_convolution, input, weight, bias))
    return True


def pool_on_kernel(node: Node) -> bool:
    """Any pooling call -> flashpool's function of the same name."""
    pool = pool_at(node)
    if pool is None or node.target is calls.call or not is_on_cpu(pool.input) or pool.pooling() is None:
        return False
    if not (example(pool.input).dtype in FLOATS or pool.function.family.reduction.selects):
        return False
    maximum = maximum_at(node)  # It needs no indices that nothing reads.
    old, own = (maximum.values, maximum.nodes) if maximum else (node, [node])
    call = maximum.call if maximum and isinstance(maximum.call, PoolCall) else pool
    old.replace_all_uses_with(insert(node, old, calls.call, *call.for_call))
    erase(own)
    return True
