"""Every operation on windows in PyTorch's own operators, on the operands' device.

Pooling itself is the composition that saved graphs hold. The rest is arithmetic on tensors of indices.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flashpool._core.call import Call
from flashpool._core.contract import Declined, Plan
from flashpool._core.geometry import Axis, Kind, sliding
from flashpool._core.reductions import Max, Mean, Reduction
from flashpool._core.windows.operands import VALID
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.problem import WindowProblem
from flashpool._core.windows.winners import WinnerFormat, plane_indices
from flashpool._torch import edges
from flashpool._torch.decompositions import geometry, pools
from flashpool._torch.decompositions.geometry import Window
from flashpool._torch.decompositions.pairs import PAIRWISE
from flashpool._torch.decompositions.reductions import COMPOSITIONS, Found, Task, compose
from flashpool._torch.schemas import as_tensor
from flashpool._torch.tensors import TORCH_DTYPES


def plan(operation: Operation, problem: WindowProblem) -> Plan:
    if problem.border is not None:
        return edges.plan_on_padded(plan, operation, problem)
    if type(problem.reduction) not in COMPOSITIONS | PAIRWISE:
        raise Declined(f"there is no composition for the reduction {problem.reduction.name}")
    if _is_adaptive(problem) and not isinstance(problem.reduction, (Max, Mean)):
        raise Declined(f"there is no composition for an adaptive {problem.reduction.name}")
    names = [slot.operand for slot in operation.slots(problem)[0]]
    count, compute = len(names), partial(_OPERATIONS[operation], problem)
    checked = operation in (Operation.CHECK_WINNERS, Operation.ENCODE, Operation.UNPOOL)

    def run(*tensors: Tensor) -> bool:
        operands = [tensor.detach() for tensor in tensors[:count]]
        if checked and wrong_entries(operation, problem, operands[-1])[1].any():
            return True
        keywords = {"valid": operands.pop()} if VALID in names else {}
        for result, value in zip(tensors[count:], compute(*operands, **keywords), strict=True):
            result.copy_(value.reshape(result.shape))
        return False

    return Plan(f"aten.{problem.reduction.name}.{operation.value}", run)


def record(operation: Operation, call: Call, input: Tensor, _: None, valid: Tensor | None) -> Tensor:
    """A call of `pool`, which may have any number of dimensions before its planes."""
    if not torch.jit.is_tracing():  # type: ignore[attr-defined]
        Operation.resolve(operation, call)  # As a bound method, Dynamo could not call it in torch 2.11.
    call, input, valid = edges.on_padded(call, input, valid)
    rank, result_dtype = call.groups.rank, call.reduction.result_dtype
    shape = [-1, 1, *geometry.sizes_of(input, rank)]
    valid = None if valid is None else valid.expand_as(input).reshape(shape)
    values = compose(
        input.reshape(shape), _task(geometry.window_of(call.groups), call.groups, call.reduction, valid)
    )[0]
    values = values.reshape(*input.shape[:-rank], *values.shape[2:])
    return values.to(input.dtype if result_dtype is None else TORCH_DTYPES[result_dtype])


def _task(
    window: Window, taps: Any, reduction: Reduction, valid: Tensor | None, with_indices: bool = False
) -> Task:
    """`taps` has the footprint and the weights."""
    footprint, weights = [
        None if each is None else as_tensor(each) for each in (taps.footprint, taps.weights)
    ]
    return Task(window, reduction, valid, with_indices, footprint, weights)


def index_error(
    function: str, operation: Operation, problem: WindowProblem, operands: Sequence[Tensor]
) -> Exception:
    entries, wrong = wrong_entries(operation, problem, operands[-1].cpu())
    place = tuple(wrong.nonzero()[0].tolist())
    rule = {
        Operation.CHECK_WINNERS: "a mask entry must point at a real element of its window",
        Operation.ENCODE: "an index must lie in its own window",
        Operation.UNPOOL: f"an index must lie in the plane of {problem.input_plane} elements",
    }[operation]
    return RuntimeError(f"{function}: indices holds {int(entries[place])} at {place}, but {rule}")


# Windows. From here on a tensor is (batch, channels, *spatial), with the problem's own rank.


def _axes(problem: WindowProblem) -> tuple[Axis, ...]:
    return problem.axes[-problem.rank :]


def _batched(problem: WindowProblem, tensor: Tensor) -> Tensor:
    return tensor.reshape(problem.batch, problem.channels, *tensor.shape[len(problem.planes) :])


def _window(problem: WindowProblem) -> Window:
    _, _, _, kernel, stride, before, after, dilation = map(list, zip(*_axes(problem), strict=True))
    ceil_mode = any(axis != sliding(axis.size, *axis[3:], False) for axis in _axes(problem))
    return Window(kernel, stride, before, after, dilation, "", ceil_mode)


def _is_adaptive(problem: WindowProblem) -> bool:
    return any(axis.kind is Kind.ADAPTIVE for axis in problem.axes)


def _numbers(problem: WindowProblem, device: torch.device) -> list[Tensor]:
    """Each window's number along each axis, shaped to broadcast over the output."""
    ranges = [torch.arange(axis.outputs, device=device) for axis in _axes(problem)]
    return [numbers.view(-1, *[1] * (problem.rank - 1 - axis)) for axis, numbers in enumerate(ranges)]


def _starts(problem: WindowProblem, device: torch.device, starts: Tensor | None) -> list[Tensor]:
    """Each window's start along each axis, shaped likewise."""
    numbered = zip(_axes(problem), _numbers(problem, device), strict=True)
    if starts is None:
        return [axis.start(numbers) for axis, numbers in numbered]
    parts = _batched(problem, starts).split([axis.outputs for axis in problem.axes], -1)[-problem.rank :]
    return [
        part.clamp(0, axis.size - axis.kernel).view(
            *part.shape[:2], *[1] * (problem.rank - numbers.dim()), *numbers.shape
        )
        for part, (axis, numbers) in zip(parts, numbered, strict=True)
    ]


# Winners and indices


def unpack(form: WinnerFormat, winners: Tensor) -> Tensor:
    """The entries of a record of winners, as int64 in the shape of the output."""
    return winners.flatten().view(TORCH_DTYPES[form.dtype]).view(winners.shape[:-1]).long()


def pack(form: WinnerFormat, entries: Tensor) -> Tensor:
    return (
        entries.to(TORCH_DTYPES[form.dtype])
        .flatten()
        .view(torch.uint8)
        .view(*entries.shape, form.dtype.itemsize)
    )


def _format(problem: WindowProblem) -> WinnerFormat:
    return problem.winners._replace(axes=_axes(problem))


def _offsets(form: WinnerFormat, entries: Tensor, starts: list[Tensor]) -> list[Tensor]:
    """How far each entry lies from its window's start, along each axis."""
    along = zip(form.digits(entries), form.axes, starts, strict=True)
    return [digit * axis.dilation if form.by_tap else digit - start for digit, axis, start in along]


def wrong_entries(operation: Operation, problem: WindowProblem, operand: Tensor) -> tuple[Tensor, Tensor]:
    """The entries of a caller's winners or indices, and which of them the operation objects to."""
    is_record = operation is Operation.CHECK_WINNERS
    entries = unpack(problem.winners, operand) if is_record else operand.long()
    if operation is Operation.UNPOOL:
        return entries, (entries < 0) | (entries >= problem.input_plane)
    form = _format(problem) if is_record else plane_indices(_axes(problem))
    offsets = _offsets(form, entries, _starts(problem, entries.device, None))
    wrong = torch.zeros_like(entries, dtype=torch.bool)
    for axis, numbers, offset in zip(_axes(problem), _numbers(problem, entries.device), offsets, strict=True):
        first, end = axis.real_taps(numbers)
        tap = offset // axis.dilation
        wrong |= (offset % axis.dilation != 0) | (tap < first) | (tap >= end)
    return entries, wrong


def _encode(problem: WindowProblem, indices: Tensor, starts: Tensor | None = None) -> tuple[Tensor]:
    entries, axes = indices.long(), _axes(problem)
    if problem.winners.by_tap:
        offsets = _offsets(plane_indices(axes), entries, _starts(problem, indices.device, starts))
        taps = [offset // axis.dilation for offset, axis in zip(offsets, axes, strict=True)]
        entries = _format(problem).entry(taps)
    return (pack(problem.winners, entries),)


def _locate(problem: WindowProblem, winners: Tensor, starts: Tensor | None = None) -> tuple[Tensor]:
    entries = unpack(problem.winners, _batched(problem, winners))
    if not problem.winners.by_tap:
        return (entries,)
    firsts = _starts(problem, winners.device, starts)
    offsets = _offsets(_format(problem), entries, firsts)
    positions = [first + offset for first, offset in zip(firsts, offsets, strict=True)]
    return (plane_indices(_axes(problem)).entry(positions),)


def _planes(problem: WindowProblem, tensor: Tensor) -> Tensor:
    return tensor.reshape(problem.batch, problem.channels, -1)


def _take(problem: WindowProblem, large: Tensor, indices: Tensor) -> tuple[Tensor]:
    wanted = _planes(problem, indices).long()
    inside = wanted.clamp(0, problem.input_plane - 1)
    return (_planes(problem, large).gather(2, inside).masked_fill(inside != wanted, 0),)


def _unpool(problem: WindowProblem, values: Tensor, indices: Tensor) -> tuple[Tensor]:
    # A scatter of the values would leave the winner at a repeated index to chance.
    indices = _planes(problem, indices).long()
    order = torch.arange(problem.output_plane, device=indices.device).expand_as(indices)
    last = indices.new_full((*indices.shape[:2], problem.input_plane), -1)
    last.scatter_reduce_(2, indices, order, "amax")
    values = values.int() if values.dtype == torch.uint16 else values  # PyTorch cannot gather that.
    return (_planes(problem, values).gather(2, last.clamp(min=0)).masked_fill(last < 0, 0),)


# Pooling


def _fractional_maximum(problem: WindowProblem, input: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    axes = _axes(problem)
    taps = WinnerFormat(axes, by_tap=True).digits(torch.arange(problem.taps, device=input.device))
    firsts = _starts(problem, input.device, starts)
    positions = [first[..., None] + tap for first, tap in zip(firsts, taps, strict=True)]
    indices = plane_indices(axes).entry(positions)
    windows = _planes(problem, input).gather(2, indices.flatten(2))
    values, winners = torch.max_pool1d_with_indices(windows, [problem.taps])
    return values, indices.flatten(2).gather(2, winners).view(indices.shape[:-1])


def _compose(
    problem: WindowProblem, input: Tensor, starts: Tensor | None, valid: Tensor | None, with_indices: bool
) -> Found:
    valid = None if valid is None else _batched(problem, valid.expand_as(input))
    input = _batched(problem, input)
    if problem.reduction.selects:
        # PyTorch's channels-last kernels give wrong indices in 3-D, and refuse narrow integers.
        # With one channel, `contiguous` would leave the strides that choose them.
        input = input.flatten().view(input.shape)
    if starts is not None:
        return _fractional_maximum(problem, input, starts)
    if input.is_complex():
        return input.mean(tuple(range(2, input.dim()))), None
    if not _is_adaptive(problem):
        return compose(input, _task(_window(problem), problem, problem.reduction, valid, with_indices))
    counts = [axis.outputs for axis in _axes(problem)]
    if problem.reduction.selects:
        return pools.adaptive_maximum(input, counts, with_indices)
    return pools.adaptive_mean(input.to(_summed_as(problem)), counts), None


def _summed_as(problem: WindowProblem) -> torch.dtype:
    return torch.promote_types(TORCH_DTYPES[problem.dtype], torch.float32)


def _pool(
    problem: WindowProblem, input: Tensor, starts: Tensor | None = None, valid: Tensor | None = None
) -> tuple[Tensor, ...]:
    return (_compose(problem, input, starts, valid, with_indices=False)[0],)


def _pool_with_winners(
    problem: WindowProblem, input: Tensor, starts: Tensor | None = None, valid: Tensor | None = None
) -> tuple[Tensor, ...]:
    values, indices = _compose(problem, input, starts, valid, with_indices=True)
    assert indices is not None
    (winners,) = _encode(problem, indices, starts)
    return values, winners.masked_fill(indices[..., None] < 0, 255) if problem.may_be_empty else winners


def _backward(
    problem: WindowProblem,
    gradient: Tensor,
    saved: Tensor | None = None,
    starts: Tensor | None = None,
    valid: Tensor | None = None,
) -> tuple[Tensor, ...]:
    shape = (problem.batch, problem.channels, *(axis.size for axis in _axes(problem)))
    if problem.reduction.selects and saved is not None:
        if problem.may_be_empty:
            gradient = gradient.masked_fill((saved == 255).all(-1), 0)
        indices = _planes(problem, *_locate(problem, saved, starts)).clamp(0, problem.input_plane - 1)
        total = gradient.new_zeros(shape, dtype=_summed_as(problem)).flatten(2)
        return (total.scatter_add_(2, indices, _planes(problem, gradient).to(total.dtype)),)
    # Leaving inference mode also turns autograd back on inside an operator, where it is off.
    with torch.inference_mode(False), torch.enable_grad():
        input = torch.zeros(shape, dtype=_summed_as(problem), device=gradient.device)
        input = (input if saved is None else input.copy_(_batched(problem, saved))).requires_grad_()
        if valid is not None:
            valid = _batched(problem, valid.expand(*problem.planes, *shape[2:])).clone()
        problem = problem._replace(planes=shape[:2])
        (output,) = _pool(problem, input, None, valid)
        (result,) = torch.autograd.grad(output, input, gradient.reshape(output.shape).to(output.dtype))
        if saved is None:
            return (result,)
        # An element in no window has no gradient, even where its power has no derivative.
        (coverage,) = torch.autograd.grad(_pool(problem._replace(reduction=Mean()), input)[0].sum(), input)
        return (result.masked_fill(coverage == 0, 0),)


_OPERATIONS: dict[Operation, Callable[..., tuple[Tensor, ...]]] = {
    Operation.POOL: _pool,
    Operation.POOL_WITH_WINNERS: _pool_with_winners,
    Operation.BACKWARD: _backward,
    Operation.LOCATE: _locate,
    Operation.CHECK_WINNERS: lambda problem, winners: (),
    Operation.ENCODE: _encode,
    Operation.UNPOOL: _unpool,
    Operation.TAKE: _take,
}
