"""Reads the calls that pool. Their tensors are steps for the rules, and real ones for `report`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from flashpool._core.call import Call
from flashpool._core.windows.families import FUNCTIONS
from flashpool._torch import functional as _functional
from flashpool._torch.models.rewrites.recording import OperatorCall
from flashpool._torch.tensors import form_of

aten = torch.ops.aten

_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}


class PoolCall(NamedTuple):
    """A call of one of flashpool's functions for windows, which take the arguments of PyTorch's."""

    name: str
    input: Any
    arguments: dict[str, Any]

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(_functional, self.name)  # type: ignore[no-any-return]

    @property
    def family(self) -> str:
        """The name without its rank."""
        return self.name[:-2]

    @property
    def rank(self) -> int:
        return int(self.name[-2])

    def changed(self, **arguments: Any) -> "PoolCall":
        return self._replace(arguments=self.arguments | arguments)


def describe(name: str, input: torch.Tensor, arguments: Mapping[str, Any]) -> Call:
    """A call with no second tensor, whose windows have an entry for each axis."""
    function = FUNCTIONS[name]
    return function.read(form_of(name, input), function.family.arguments(**arguments)).call


def read_pool(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    calls: Sequence[OperatorCall],
    is_pair: bool,
) -> PoolCall | None:
    """`calls` are what the function was seen to do. `is_pair` says whether indices are returned too."""
    pool = _by_function(function, args, kwargs) or next(filter(None, map(_by_operator, calls)), None)
    has_flag = pool is not None and "return_indices" in inspect.signature(pool.function).parameters
    return pool.changed(return_indices=is_pair) if pool and has_flag else pool


def _name_of(function: Any) -> str:
    return str(getattr(function, "__name__", "")).removesuffix("_with_indices")


def _by_function(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PoolCall | None:
    """Some of PyTorch's functions, such as `lp_pool2d`, are no operator but several."""
    name = _name_of(function)
    if name not in FUNCTIONS:
        return None
    if not any(function is getattr(each, function.__name__, None) for each in (functional, _functional)):
        return None
    try:
        given = inspect.signature(getattr(_functional, name)).bind(*args, **kwargs)
    except TypeError:
        return None
    given.apply_defaults()
    return PoolCall(name, given.arguments.pop("input"), dict(given.arguments))


def _by_operator(call: OperatorCall) -> PoolCall | None:
    if call.operator is torch.ops.flashpool.pool:
        return _converted(call)
    name = _name_of(call.operator)
    if call.overload.namespace != "aten" or name not in FUNCTIONS or FUNCTIONS[name].family.operand:
        return None
    arguments = dict(call.arguments)
    if not arguments.keys() <= {"self", *inspect.signature(getattr(_functional, name)).parameters}:
        return None  # It writes to `out`.
    return PoolCall(name, arguments.pop("self"), arguments)


def _converted(call: OperatorCall) -> PoolCall | None:
    """Dynamo traces flashpool's own functions down to an operator. This gives a maximum its call back."""
    pool = PoolCall(call["function"], call["input"], {})
    if pool.family == "adaptive_max_pool":
        return pool.changed(output_size=call["outputs"])
    if pool.family != "max_pool":
        return None
    pairs = tuple(zip(call["padding"][::2], call["padding"][1::2], strict=True))
    window = {name: call[name] for name in ("stride", "dilation", "ceil_mode")}
    return pool.changed(kernel_size=call["kernel"], padding=pairs, **window)


def read_regions(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PoolCall | None:
    """A call of one of torchvision's two operators."""
    name = str(getattr(function, "__name__", "")).partition(".")[0]
    is_torchvisions = getattr(function, "__module__", None) == "torch._ops.torchvision"
    if not is_torchvisions or kwargs or name not in ("roi_align", "roi_pool"):
        return None
    input, boxes, scale, height, width, *others = args
    sampling = dict(zip(("sampling_ratio", "aligned"), others, strict=False))
    return PoolCall(
        name, input, dict(boxes=boxes, output_size=(height, width), spatial_scale=scale, **sampling)
    )


class AlongAxes(NamedTuple):
    """A reduction of some of a tensor's axes."""

    input: Any
    dimensions: tuple[int, ...]
    keep: bool
    shares_ties: bool  # as `amax` does


def read_along_axes(call: OperatorCall) -> AlongAxes | None:
    """For `max`, `amax` or `mean`."""
    dim, input = call.arguments.get("dim"), call["self"]
    listed = [dim] if isinstance(dim, int) else dim
    if not listed or not input.ndim or call.arguments.keys() & {"out", "max"}:
        return None
    dimensions = tuple(sorted(each % input.ndim for each in listed))
    return AlongAxes(input, dimensions, call["keepdim"], call.operator is aten.amax)


SCATTERS = aten.scatter_add, aten.index_add, aten.scatter_reduce
GATHERS = aten.index_select, aten.index, aten.gather, aten.embedding


class Scatter(NamedTuple):
    """Reduces the slices of `rows` along an axis into those of `base`."""

    base: Any
    axis: int
    index: Any
    rows: Any
    reduce: str
    includes_base: bool


def read_scatter(call: OperatorCall) -> Scatter | None:
    given: dict[str, Any] = {"reduce": "sum", "include_self": True, "alpha": 1} | call.arguments
    if "out" in given or given["alpha"] != 1 or given["reduce"] not in _REDUCTIONS or not call["self"].ndim:
        return None
    rows, reduce = given["src" if "src" in given else "source"], _REDUCTIONS[given["reduce"]]
    return Scatter(
        call["self"], call["dim"] % call["self"].ndim, call["index"], rows, reduce, given["include_self"]
    )


class Gather(NamedTuple):
    """Picks slices of `source` along an axis, by their numbers."""

    source: Any
    axis: int
    index: Any
    wraps: bool = False  # a negative number counts from the end


def read_gather(call: OperatorCall) -> Gather | None:
    if "out" in call.arguments or call.arguments.get("sparse_grad"):
        return None
    if call.operator is aten.embedding:
        is_plain = call["padding_idx"] == -1 and not call["scale_grad_by_freq"] and not call["sparse"]
        return Gather(call["weight"], 0, call["indices"]) if is_plain else None
    if call.operator is aten.index:
        given = [(axis, index) for axis, index in enumerate(call["indices"]) if index is not None]
        return Gather(call["self"], *given[0], wraps=True) if len(given) == 1 else None
    return Gather(call["self"], call["dim"] % call["self"].ndim, call["index"]) if call["self"].ndim else None
