"""Recognises poolings, maxima and activations, however a model spells them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.nn import functional

from flashpool._core.families import FUNCTIONS, Function
from flashpool._core.geometry import Kind
from flashpool._core.operations import Operation
from flashpool._core.pooling import Pooling
from flashpool._core.reductions import Reduction
from flashpool._core.validation import resolve
from flashpool._models.overrides import REFUSALS
from flashpool._models.rewrites.nodes import (
    arguments_of,
    bind,
    example,
    holds,
    is_ordinary,
    name_of,
    name_of_function,
)
from flashpool._runtime import calls
from flashpool._runtime.groups import OPERATORS, SCHEMAS

_NUMPYS_NAMES = {"axis": "dim", "keepdims": "keepdim"}


class PoolCall(NamedTuple):
    """A call of one of the public functions. Its arguments are a graph's nodes, or real values."""

    function: Function
    input: Any
    arguments: Any  # the record of the function's family
    operand: Any = None

    @property
    def for_call(self) -> tuple[Any, ...]:
        """The arguments of `calls.call`."""
        return self.function.name, self.input, tuple(self.arguments), self.operand

    def changed(self, **arguments: Any) -> "PoolCall":
        return self._replace(arguments=self.arguments._replace(**arguments))

    def pooling(self) -> Pooling | None:
        """For a call in a graph. None if flashpool would refuse it."""
        input, arguments = example(self.input), self.function.name_arguments(example(tuple(self.arguments)))
        try:
            pooling = self.function.read(input, arguments, example(self.operand)).pooling
            resolve(Operation.POOL, pooling, input.shape[: -pooling.rank], input.dtype, input.device)
        except REFUSALS:
            return None
        return pooling


def read_pool(target: Any, args: Sequence[Any], kwargs: dict[str, Any], is_pair: bool) -> PoolCall | None:
    """`is_pair` says whether the call returns indices too, which some spellings do unasked."""
    if target is calls.call:
        function = FUNCTIONS[args[0]]
        return PoolCall(function, args[1], function.family.arguments(*args[2]), args[3])
    if target is OPERATORS[Operation.POOL]:
        return _converted(*SCHEMAS[Operation.POOL].split(args))
    name = name_of_function(target).removesuffix("_with_indices")
    if name not in FUNCTIONS:
        return None
    family = FUNCTIONS[name].family
    # Below `torch.nn.functional`, the functions that take a second tensor have other parameters.
    if family.operand is not None and target.__module__ != functional.__name__:
        return None
    own = {field: family.arguments._field_defaults.get(field) for field in family.arguments._fields}
    operand = {family.operand or "": None}
    parameters = {"input": None} | (operand | own if family.operand == "indices" else own | operand)
    if (values := bind(args, kwargs, **parameters)) is None:
        return None
    given = dict(zip(parameters, values, strict=True)) | {"return_indices": is_pair}
    arguments = family.arguments(*map(given.get, own))
    return PoolCall(FUNCTIONS[name], given["input"], arguments, given[family.operand or ""])


def _converted(pooling: Pooling, operands: Sequence[Any]) -> PoolCall | None:
    """Dynamo traces a converted model's pooling down to our operator. This gives a maximum its call back."""
    function = FUNCTIONS.get(pooling.function)
    if function is None or function.family.stem not in ("max_pool", "adaptive_max_pool"):
        return None
    if pooling.kind is Kind.ADAPTIVE:
        return PoolCall(function, operands[0], function.family.arguments(pooling.outputs))
    pairs = tuple(zip(pooling.padding[::2], pooling.padding[1::2], strict=True))
    window = pooling.kernel, pooling.stride, pairs, pooling.dilation, pooling.ceil_mode
    return PoolCall(function, operands[0], function.family.arguments(*window))


def pool_at(node: Node) -> PoolCall | None:
    if node.op != "call_function":
        return None
    pool = read_pool(node.target, node.args, node.kwargs, isinstance(example(node), (tuple, list)))
    return pool if pool is not None and is_ordinary(pool.input) else None


class AlongAxes(NamedTuple):
    """`torch.max(input, dim)` or `torch.amax`."""

    input: Any
    dimensions: tuple[int, ...]
    keep: bool
    shares_ties: bool


def read_maximum(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], rank_of: Callable[[Any], int]
) -> AlongAxes | None:
    kwargs = {_NUMPYS_NAMES.get(key, key): value for key, value in kwargs.items()}
    if name not in ("max", "amax") or not (given := bind(args, kwargs, input=None, dim=(), keepdim=False)):
        return None
    input, dim, keep = given
    listed = dim if isinstance(dim, (tuple, list)) else [dim]
    if not listed or any(type(each) is not int for each in listed) or not rank_of(input):
        return None
    return AlongAxes(input, tuple(sorted(each % rank_of(input) for each in listed)), keep, name == "amax")


class Maximum(NamedTuple):
    """A maximum over windows or along axes, of whose results only the values are read."""

    node: Node
    values: Node  # the same node, unless that returns indices too
    call: PoolCall | AlongAxes

    @property
    def input(self) -> Node:
        return self.call.input  # type: ignore[no-any-return]

    @property
    def nodes(self) -> list[Node]:
        """All that is the maximum's own, with readers first."""
        return [self.node] if self.values is self.node else [*self.node.users, self.node]


def maximum_at(node: Node) -> Maximum | None:
    call: PoolCall | AlongAxes | None = pool_at(node)
    if isinstance(call, PoolCall):
        family = call.function.family
        if family.reduction is not Reduction.MAX or family.operand is not None:
            return None
        call = call.changed(return_indices=False)
    else:
        call = read_maximum(
            name_of(node), node.args, node.kwargs, lambda input: is_ordinary(input) and example(input).dim()
        )
    if call is None or not example(call.input).is_floating_point():
        return None
    values = values_of(node)
    return None if values is None else Maximum(node, values, call)


def values_of(node: Node) -> Node | None:
    """The node that stands for a call's first result, if no other result is read."""
    if not isinstance(example(node), (tuple, list)):
        return node
    if any(name_of(user) != "getitem" for user in node.users):
        return None
    read = [user for user in node.users if user.users]
    return read[0] if len(read) == 1 and read[0].args[1] == 0 else None


def _always(*arguments: Any) -> bool:
    return True


# For each activation that never falls: its parameters after the input, and for which values that holds.
# A slope of 0 is left out because it turns -inf into NaN, which would win its window.
_RISING: dict[str, tuple[dict[str, Any], Callable[..., Any]]] = {
    "relu": ({}, _always),
    "relu6": ({}, _always),
    "sigmoid": ({}, _always),
    "tanh": ({}, _always),
    "selu": ({}, _always),
    "hardsigmoid": ({}, _always),
    "hardtanh": ({"min_val": -1.0, "max_val": 1.0}, lambda lowest, highest: lowest < highest),
    "leaky_relu": ({"negative_slope": 0.01}, lambda slope: slope > 0),
    "elu": ({"alpha": 1.0}, lambda alpha: alpha > 0),
    "celu": ({"alpha": 1.0}, lambda alpha: alpha > 0),
}


class Activation(NamedTuple):
    """An activation that never falls, so that it commutes with a maximum."""

    name: str
    input: Node
    arguments: Sequence[Any]

    @property
    def function(self) -> Callable[..., Any]:
        """It does not work in place."""
        return getattr(functional if self.name not in ("sigmoid", "tanh") else torch, self.name)  # type: ignore[no-any-return]


def activation_at(node: Node) -> Activation | None:
    name = name_of(node).removesuffix("_")
    if name not in _RISING:
        return None
    parameters, rises = _RISING[name]
    # What is a function's `inplace` is a further parameter of some of ATen's operators.
    flag = {"inplace": False} if getattr(node.target, "__module__", None) == functional.__name__ else {}
    if (given := arguments_of(node, input=None, **parameters, **flag)) is None or not is_ordinary(given[0]):
        return None
    input, *arguments = given[: 1 + len(parameters)]
    numbers = example(arguments)
    if example(input).dtype is not example(node).dtype or any(map(torch.is_tensor, numbers)):
        return None
    return Activation(name, input, arguments) if holds(rises(*numbers)) else None
