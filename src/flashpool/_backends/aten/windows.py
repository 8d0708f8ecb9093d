"""Every operation on windows in PyTorch's own operators, on the operands' device.

Pooling itself is the composition that saved graphs hold. The rest is arithmetic on tensors of indices.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from flashpool._backends.aten import pools
from flashpool._backends.aten.geometry import Window
from flashpool._backends.aten.reductions import COMPOSITIONS, Found, Task, compose
from flashpool._core.contract import Declined, Plan
from flashpool._core.geometry import Axis, Kind, sliding
from flashpool._core.mask import MaskFormat, plane_indices
from flashpool._core.operations import VALID, Operation
from flashpool._core.problem import Problem
from flashpool._core.reductions import HALVES, Reduction


def plan(operation: Operation, problem: Problem) -> Plan:
    if problem.reduction not in COMPOSITIONS:
        raise Declined(f"there is no composition for the reduction {problem.reduction.value}")
    if _is_adaptive(problem) and problem.reduction not in (Reduction.MAX, Reduction.MEAN):
        raise Declined(f"there is no composition for an adaptive {problem.reduction.value}")
    names = [slot.operand for slot in problem.slots(operation)[0]]
    count, compute = len(names), partial(_OPERATIONS[operation], problem)
    checked = operation in (Operation.CHECK_MASK, Operation.ENCODE, Operation.UNPOOL)

    def run(*tensors: Tensor) -> bool:
        operands = [tensor.detach() for tensor in tensors[:count]]
        if checked and wrong_entries(operation, problem, operands[-1])[1].any():
            return True
        keywords = {"valid": operands.pop()} if VALID in names else {}
        for result, value in zip(tensors[count:], compute(*operands, **keywords), strict=True):
            result.copy_(value.reshape(result.shape))
        return False

    return Plan(f"aten.{problem.reduction.value}.{operation.value}", run)


def objection(function: str, operation: Operation, problem: Problem, operands: Sequence[Tensor]) -> Exception:
    entries, wrong = wrong_entries(operation, problem, operands[-1].cpu())
    place = tuple(wrong.nonzero()[0].tolist())
    rule = {
        Operation.CHECK_MASK: "a mask entry must point at a real element of its window",
        Operation.ENCODE: "an index must lie in its own window",
        Operation.UNPOOL: f"an index must lie in the plane of {problem.input_plane} elements",
    }[operation]
    return RuntimeError(f"{function}: indices holds {int(entries[place])} at {place}, but {rule}")


# Windows. From here on a tensor is (batch, channels, *spatial), with the problem's own rank.


def _axes(problem: Problem) -> tuple[Axis, ...]:
    return problem.axes[-problem.rank :]


def _batched(problem: Problem, tensor: Tensor) -> Tensor:
    return tensor.reshape(problem.batch, problem.channels, *tensor.shape[len(problem.planes) :])


def _window(problem: Problem) -> Window:
    _, _, _, kernel, stride, before, after, dilation = map(list, zip(*_axes(problem), strict=True))
    ceil_mode = any(axis != sliding(axis.size, *axis[3:], False) for axis in _axes(problem))
    return Window(kernel, stride, before, after, dilation, "", ceil_mode)


def _is_adaptive(problem: Problem) -> bool:
    return any(axis.kind is Kind.ADAPTIVE for axis in problem.axes)


def _numbers(problem: Problem, device: torch.device) -> list[Tensor]:
    """Each window's number along each axis, shaped to broadcast over the output."""
    ranges = [torch.arange(axis.outputs, device=device) for axis in _axes(problem)]
    return [numbers.view(-1, *[1] * (problem.rank - 1 - axis)) for axis, numbers in enumerate(ranges)]


def _starts(problem: Problem, device: torch.device, starts: Tensor | None) -> list[Tensor]:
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


# Masks and indices


def _format(problem: Problem) -> MaskFormat:
    return problem.mask._replace(axes=_axes(problem))


def _offsets(form: MaskFormat, entries: Tensor, starts: list[Tensor]) -> list[Tensor]:
    """How far each entry lies from its window's start, along each axis."""
    along = zip(form.digits(entries), form.axes, starts, strict=True)
    return [digit * axis.dilation if form.by_tap else digit - start for digit, axis, start in along]


def wrong_entries(operation: Operation, problem: Problem, operand: Tensor) -> tuple[Tensor, Tensor]:
    """The entries of a caller's mask or indices, and which of them the operation objects to."""
    is_mask = operation is Operation.CHECK_MASK
    entries = problem.mask.unpack(operand) if is_mask else operand.long()
    if operation is Operation.UNPOOL:
        return entries, (entries < 0) | (entries >= problem.input_plane)
    form = _format(problem) if is_mask else plane_indices(_axes(problem))
    offsets = _offsets(form, entries, _starts(problem, entries.device, None))
    wrong = torch.zeros_like(entries, dtype=torch.bool)
    for axis, numbers, offset in zip(_axes(problem), _numbers(problem, entries.device), offsets, strict=True):
        first, end = axis.real_taps(numbers)
        tap = offset // axis.dilation
        wrong |= (offset % axis.dilation != 0) | (tap < first) | (tap >= end)
    return entries, wrong


def _encode(problem: Problem, indices: Tensor, starts: Tensor | None = None) -> tuple[Tensor]:
    entries, axes = indices.long(), _axes(problem)
    if problem.mask.by_tap:
        offsets = _offsets(plane_indices(axes), entries, _starts(problem, indices.device, starts))
        taps = [offset // axis.dilation for offset, axis in zip(offsets, axes, strict=True)]
        entries = _format(problem).entry(taps)
    return (problem.mask.pack(entries),)


def _locate(problem: Problem, mask: Tensor, starts: Tensor | None = None) -> tuple[Tensor]:
    entries = problem.mask.unpack(_batched(problem, mask))
    if not problem.mask.by_tap:
        return (entries,)
    firsts = _starts(problem, mask.device, starts)
    offsets = _offsets(_format(problem), entries, firsts)
    positions = [first + offset for first, offset in zip(firsts, offsets, strict=True)]
    return (plane_indices(_axes(problem)).entry(positions),)


def _planes(problem: Problem, tensor: Tensor) -> Tensor:
    return tensor.reshape(problem.batch, problem.channels, -1)


def _take(problem: Problem, large: Tensor, indices: Tensor) -> tuple[Tensor]:
    wanted = _planes(problem, indices).long()
    inside = wanted.clamp(0, problem.input_plane - 1)
    return (_planes(problem, large).gather(2, inside).masked_fill(inside != wanted, 0),)


def _unpool(problem: Problem, values: Tensor, indices: Tensor) -> tuple[Tensor]:
    # A scatter of the values would leave the winner at a repeated index to chance.
    indices = _planes(problem, indices).long()
    order = torch.arange(problem.output_plane, device=indices.device).expand_as(indices)
    last = indices.new_full((*indices.shape[:2], problem.input_plane), -1)
    last.scatter_reduce_(2, indices, order, "amax")
    values = values.int() if values.dtype == torch.uint16 else values  # PyTorch cannot gather that.
    return (_planes(problem, values).gather(2, last.clamp(min=0)).masked_fill(last < 0, 0),)


# Pooling


def _fractional_maximum(problem: Problem, input: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    axes = _axes(problem)
    taps = MaskFormat(axes, by_tap=True).digits(torch.arange(problem.taps, device=input.device))
    firsts = _starts(problem, input.device, starts)
    positions = [first[..., None] + tap for first, tap in zip(firsts, taps, strict=True)]
    indices = plane_indices(axes).entry(positions)
    windows = _planes(problem, input).gather(2, indices.flatten(2))
    values, winners = torch.max_pool1d_with_indices(windows, [problem.taps])
    return values, indices.flatten(2).gather(2, winners).view(indices.shape[:-1])


def _compose(
    problem: Problem, input: Tensor, starts: Tensor | None, valid: Tensor | None, with_indices: bool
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
        return compose(input, Task(_window(problem), problem, valid, with_indices))
    counts = [axis.outputs for axis in _axes(problem)]
    if problem.reduction is Reduction.MAX:
        return pools.adaptive_maximum(input, counts, with_indices)
    return pools.adaptive_mean(input.to(_summed_as(problem)), counts), None


def _summed_as(problem: Problem) -> torch.dtype:
    return torch.float32 if problem.dtype in HALVES else problem.dtype


def _pool(
    problem: Problem, input: Tensor, starts: Tensor | None = None, valid: Tensor | None = None
) -> tuple[Tensor, ...]:
    return (_compose(problem, input, starts, valid, with_indices=False)[0],)


def _pool_with_mask(
    problem: Problem, input: Tensor, starts: Tensor | None = None, valid: Tensor | None = None
) -> tuple[Tensor, ...]:
    values, indices = _compose(problem, input, starts, valid, with_indices=True)
    assert indices is not None
    (mask,) = _encode(problem, indices, starts)
    return values, mask.masked_fill(indices[..., None] < 0, 255) if problem.omits else mask


def _backward(
    problem: Problem, gradient: Tensor, saved: Tensor | None = None, starts: Tensor | None = None
) -> tuple[Tensor, ...]:
    shape = (problem.batch, problem.channels, *(axis.size for axis in _axes(problem)))
    if problem.reduction.selects and saved is not None:
        indices = _planes(problem, *_locate(problem, saved, starts)).clamp(0, problem.input_plane - 1)
        total = gradient.new_zeros(shape, dtype=_summed_as(problem)).flatten(2)
        return (total.scatter_add_(2, indices, _planes(problem, gradient).to(total.dtype)),)
    # Leaving inference mode also turns autograd back on inside an operator, where it is off.
    with torch.inference_mode(False), torch.enable_grad():
        input = torch.zeros(shape, dtype=_summed_as(problem), device=gradient.device)
        input = (input if saved is None else input.copy_(_batched(problem, saved))).requires_grad_()
        problem = problem._replace(planes=shape[:2])
        (output,) = _pool(problem, input)
        (result,) = torch.autograd.grad(output, input, gradient.reshape(output.shape).to(output.dtype))
        if saved is None:
            return (result,)
        # An element in no window has no gradient, even where its power has no derivative.
        (coverage,) = torch.autograd.grad(
            _pool(problem._replace(reduction=Reduction.MEAN), input)[0].sum(), input
        )
        return (result.masked_fill(coverage == 0, 0),)


_OPERATIONS: dict[Operation, Callable[..., tuple[Tensor, ...]]] = {
    Operation.POOL: _pool,
    Operation.POOL_WITH_MASK: _pool_with_mask,
    Operation.BACKWARD: _backward,
    Operation.LOCATE: _locate,
    Operation.CHECK_MASK: lambda problem, mask: (),
    Operation.ENCODE: _encode,
    Operation.UNPOOL: _unpool,
    Operation.TAKE: _take,
}
