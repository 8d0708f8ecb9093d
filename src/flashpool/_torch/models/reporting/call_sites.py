"""Recognises a call that pools, and says how to run it again: as PyTorch does, and as flashpool would."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashpool._core.contract import Purpose
from flashpool._core.windows.families import FUNCTIONS
from flashpool._torch.models.rewrites import poolings, replacements
from flashpool._torch.models.rewrites.poolings import Gather, Scatter
from flashpool._torch.models.rewrites.recording import OperatorCall
from flashpool._torch.private import tensors_in
from flashpool._torch.rules import OPERATORS

aten = torch.ops.aten


class Seen(NamedTuple):
    """A call of one of PyTorch's functions, and the operator that it came down to."""

    function: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any
    calls: Sequence[OperatorCall]

    def call_of(self, *operators: Any) -> OperatorCall | None:
        fitting = (call for call in self.calls if call.operator in operators)
        return next((call for call in fitting if all(map(_is_dense, tensors_in(call.arguments)))), None)

    def again(self, input: Tensor) -> Callable[..., Any]:
        """The call as a function of its input alone. It holds the other tensors apart from their graph."""
        function, stand_in = self.function, object()

        def held(each: Any) -> Any:
            return stand_in if each is input else each.detach() if isinstance(each, Tensor) else each

        args, kwargs = list(map(held, self.args)), {name: held(each) for name, each in self.kwargs.items()}

        def call(given: Tensor) -> Any:
            named = {name: given if each is stand_in else each for name, each in kwargs.items()}
            return function(*[given if each is stand_in else each for each in args], **named)

        return call


class PoolingCall(NamedTuple):
    """A call that pools. `pytorch` and `flashpool` take the `operands`, of which the first is the input."""

    call: str
    operands: Sequence[Any]
    pytorch: Callable[..., Any] | None
    flashpool: Callable[..., Any] | None
    # Why the back end would leave such a call alone. None for a pooling function, which it always takes.
    obstacle: str | None = None
    is_overridden: bool = False  # whether `enable` looks at such a call


@dataclass
class CallSite:
    """The calls that one module makes with arguments of the same form."""

    path: str
    module: torch.nn.Module
    pooling: PoolingCall
    result: tuple[int, ...]  # the shape of the first result
    count: int = 0


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def _written(name: str, arguments: Mapping[str, Any]) -> str:
    """A call without its tensors, and without the options at the end that are off."""
    shown = [each for each in arguments.values() if not tensors_in(each)]
    while shown and (shown[-1] is None or shown[-1] is False):
        shown.pop()
    return f"{name}({', '.join(map(str, shown))})"


def _on_kernel(pool: poolings.PoolCall) -> Callable[..., Any]:
    held = {
        name: each.detach() if isinstance(each, Tensor) else each for name, each in pool.arguments.items()
    }
    function = pool.function
    return lambda input: function(input, **held)


def _own(seen: Seen) -> PoolingCall | None:
    """One of flashpool's operators, which a converted model or a direct call has come down to."""
    operation = next((each for each, operator in OPERATORS.items() if operator is seen.function), None)
    if operation is None or operation.purpose is not Purpose.FORWARD or not seen.calls:
        return None
    input = tensors_in(seen.args)[0]
    return PoolingCall(f"flashpool.{seen.calls[0]['function']}", [input], None, seen.again(input))


def _windows(seen: Seen) -> PoolingCall | None:
    is_pair = isinstance(seen.result, (tuple, list))
    pool = poolings.read_pool(seen.function, seen.args, seen.kwargs, seen.calls, is_pair)
    if pool is None or not _is_dense(pool.input):
        return None
    return PoolingCall(
        _written(pool.name, pool.arguments),
        [pool.input],
        seen.again(pool.input),
        _on_kernel(pool),
        is_overridden=bool(FUNCTIONS[pool.name].family.overridden) or pool.family == "lp_pool",
    )


def _regions(seen: Seen) -> PoolingCall | None:
    if (pool := poolings.read_regions(seen.function, seen.args, seen.kwargs)) is None:
        return None
    call = f"{pool.name}({len(pool.arguments['boxes'])} boxes, {pool.arguments['output_size']})"
    return PoolingCall(call, [pool.input], seen.again(pool.input), _on_kernel(pool))


def _along_axes(seen: Seen) -> PoolingCall | None:
    """A maximum within each sample of a batch of signals or more, or a mean over all of an image's plane."""
    reduction = seen.call_of(aten.max, aten.amax, aten.mean)
    if reduction is None or (found := poolings.read_along_axes(reduction)) is None:
        return None
    (input, dimensions, keep, _), name = found, reduction.operator.__name__
    if input.dim() < 3 or dimensions[0] == 0:
        return None
    if name == "mean" and (len(dimensions) < 2 or dimensions != tuple(range(2, input.dim()))):
        return None
    call = f"{name}(dim={dimensions[0] if len(dimensions) == 1 else dimensions})"
    if name != "max":
        obstacle = f"leaves {name} alone, which reads at the speed of memory"
        return PoolingCall(call, [input], seen.again(input), None, obstacle)
    return PoolingCall(
        call,
        [input],
        seen.again(input),
        lambda input: replacements.maximum_along(input, dimensions, keep),
        "needs a dense float input, and that nothing reads the indices",
    )


def gather_in(seen: Seen) -> Gather | None:
    """For a call that picks whole rows by a list of their numbers."""
    call = seen.call_of(*poolings.GATHERS)
    if call is None or (gather := poolings.read_gather(call)) is None:
        return None
    return gather if gather.index.dim() == 1 and gather.index.dtype in (torch.int32, torch.int64) else None


def _segment_of_each(scatter: Scatter) -> Tensor | None:
    """None unless whole rows are scattered."""
    base, rows = (each.movedim(scatter.axis, 0) for each in (scatter.base, scatter.rows))
    index = scatter.index.movedim(scatter.axis, 0) if scatter.index.dim() > 1 else scatter.index
    if (
        base.shape[1:] != rows.shape[1:]
        or not rows.numel()
        or index.shape not in (rows.shape, rows.shape[:1])
    ):
        return None
    table = index.reshape(len(index), -1)
    return table[:, 0].contiguous() if (table == table[:, :1]).all() else None


def _segments(seen: Seen, gather_behind: Callable[[Tensor], Gather | None]) -> PoolingCall | None:
    call = seen.call_of(*poolings.SCATTERS)
    # A scatter of single numbers counts or normalises, as a node's degree does.
    if call is None or (scatter := poolings.read_scatter(call)) is None or scatter.rows.dim() < 2:
        return None
    shape, axis, index, reduce = scatter.base.shape, scatter.axis, scatter.index, scatter.reduce
    name, segments, gather = call.operator.__name__, _segment_of_each(scatter), gather_behind(scatter.rows)
    options = {key: call[key] for key in ("reduce", "include_self") if key in call.arguments}
    gather = gather if gather and gather.axis == axis else None

    def pytorch(source: Tensor, picks: Tensor | None = None) -> Any:
        rows = source if picks is None else source.index_select(axis, picks)
        return getattr(rows.new_zeros(shape), f"{name}_")(axis, index, rows, **options)

    def flashpool(source: Tensor, picks: Tensor | None = None) -> Any:
        return replacements.scattered(source, segments, reduce, shape[axis], picks, axis=axis)  # type: ignore[arg-type]

    return PoolingCall(
        f"{name}({reduce} of {scatter.rows.shape[axis]} {'gathered ' * bool(gather)}rows)",
        [gather.source, gather.index % gather.source.shape[axis]] if gather else [scatter.rows],
        pytorch,
        None if segments is None else flashpool,
        "needs whole rows of floats to be scattered into new zeros",
    )


def pooling_in(seen: Seen, gather_behind: Callable[[Tensor], Gather | None]) -> PoolingCall | None:
    """`gather_behind` says which gather made a tensor, if one did. A scatter is timed with its gather."""
    for read in (_own, _windows, _regions, _along_axes):
        if (pooling := read(seen)) is not None:
            return pooling
    return _segments(seen, gather_behind)
