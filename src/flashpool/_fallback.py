"""The back end of last resort: every operation in PyTorch's own operators, on the operands' device.

Pooling itself is the composition that saved graphs hold. The rest is arithmetic on tensors of indices.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from flashpool._export import pools
from flashpool._export.windows import Window
from flashpool._geometry import Axis, Kind, sliding
from flashpool._problem import Operation, Plan, Problem, Reduction


def describe() -> dict[str, str]:
    return {"status": "usable", "version": torch.__version__}


def plan(operation: Operation, problem: Problem) -> Plan:
    count = len(problem.slots(operation)[0])
    compute = partial(_OPERATIONS[operation], problem)
    checked = operation in (Operation.CHECK_MASK, Operation.ENCODE, Operation.UNPOOL)

    def run(*tensors: Tensor) -> bool:
        operands = [tensor.detach() for tensor in tensors[:count]]
        if checked and wrong_entries(operation, problem, operands[-1])[1].any():
            return True
        for result, value in zip(tensors[count:], compute(*operands), strict=True):
            result.copy_(value.reshape(result.shape))
        return False

    return Plan(f"aten.{problem.reduction.value}.{operation.value}", run)


# Windows. From here on a tensor is (batch, channels, *spatial), with the problem's own rank.


def _axes(problem: Problem) -> tuple[Axis, ...]:
    return problem.axes[-problem.rank :]


def _batched(problem: Problem, tensor: Tensor) -> Tensor:
    return tensor if problem.batched else tensor[None]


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
    parts = starts.split([axis.outputs for axis in problem.axes], -1)[-problem.rank :]
    return [
        part.clamp(0, axis.size - axis.kernel).view(
            *part.shape[:2], *[1] * (problem.rank - numbers.dim()), *numbers.shape
        )
        for part, (axis, numbers) in zip(parts, numbered, strict=True)
    ]


def _digits(number: Tensor, bases: list[int]) -> list[Tensor]:
    """Undoes row-major counting. The first digit takes whatever is out of range."""
    digits: list[Tensor] = []
    for base in reversed(bases[1:]):
        number, digits = number // base, [number % base, *digits]
    return [number, *digits]


def _number(digits: list[Tensor], bases: list[int]) -> Tensor:
    number = digits[0]
    for digit, base in zip(digits[1:], bases[1:], strict=True):
        number = number * base + digit
    return number


# Masks and indices


def _offsets(problem: Problem, entries: Tensor, are_taps: bool, starts: list[Tensor]) -> list[Tensor]:
    """How far each entry lies from its window's start, along each axis."""
    axes = _axes(problem)
    if are_taps:
        taps = _digits(entries, [axis.kernel for axis in axes])
        return [tap * axis.dilation for tap, axis in zip(taps, axes, strict=True)]
    positions = _digits(entries, [axis.size for axis in axes])
    return [position - start for position, start in zip(positions, starts, strict=True)]


def _entries(problem: Problem, mask: Tensor) -> Tensor:
    return mask.flatten().view(problem.mask_dtype).view(mask.shape[:-1]).long()


def wrong_entries(operation: Operation, problem: Problem, operand: Tensor) -> tuple[Tensor, Tensor]:
    """The entries of a caller's mask or indices, and which of them the operation objects to."""
    is_mask = operation is Operation.CHECK_MASK
    entries = _entries(problem, operand) if is_mask else operand.long()
    if operation is Operation.UNPOOL:
        return entries, (entries < 0) | (entries >= problem.input_plane)
    are_taps = is_mask and problem.mask_dtype is torch.uint8
    offsets = _offsets(problem, entries, are_taps, _starts(problem, entries.device, None))
    wrong = torch.zeros_like(entries, dtype=torch.bool)
    for axis, numbers, offset in zip(_axes(problem), _numbers(problem, entries.device), offsets, strict=True):
        first, end = axis.real_taps(numbers)
        tap = offset // axis.dilation
        wrong |= (offset % axis.dilation != 0) | (tap < first) | (tap >= end)
    return entries, wrong


def _encode(problem: Problem, indices: Tensor, starts: Tensor | None = None) -> tuple[Tensor]:
    entries, axes = indices.long(), _axes(problem)
    if problem.mask_dtype is torch.uint8:
        offsets = _offsets(problem, entries, False, _starts(problem, indices.device, starts))
        taps = [offset // axis.dilation for offset, axis in zip(offsets, axes, strict=True)]
        entries = _number(taps, [axis.kernel for axis in axes])
    return (entries.to(problem.mask_dtype).flatten().view(torch.uint8),)


def _locate(problem: Problem, mask: Tensor, starts: Tensor | None = None) -> tuple[Tensor]:
    entries = _entries(problem, _batched(problem, mask))
    if problem.mask_dtype is not torch.uint8:
        return (entries,)
    firsts = _starts(problem, mask.device, starts)
    offsets = _offsets(problem, entries, True, firsts)
    positions = [first + offset for first, offset in zip(firsts, offsets, strict=True)]
    return (_number(positions, [axis.size for axis in _axes(problem)]),)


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
    return (_planes(problem, values).gather(2, last.clamp(min=0)).masked_fill(last < 0, 0),)


# Pooling


def _fractional_maximum(problem: Problem, input: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    axes = _axes(problem)
    taps = _digits(torch.arange(problem.taps, device=input.device), [axis.kernel for axis in axes])
    firsts = _starts(problem, input.device, starts)
    positions = [first[..., None] + tap for first, tap in zip(firsts, taps, strict=True)]
    indices = _number(positions, [axis.size for axis in axes])
    windows = _planes(problem, input).gather(2, indices.flatten(2))
    values, winners = torch.max_pool1d_with_indices(windows, [problem.taps])
    return values, indices.flatten(2).gather(2, winners).view(indices.shape[:-1])


def _select(problem: Problem, input: Tensor, starts: Tensor | None, with_indices: bool) -> tuple[Tensor, ...]:
    # PyTorch's channels-last kernels give wrong indices in 3-D, and refuse narrow integers.
    # With one channel, `contiguous` would leave the strides that choose them.
    input = _batched(problem, input)
    input = input.flatten().view(input.shape)
    if starts is not None:
        found: tuple[Tensor, Tensor | None] = _fractional_maximum(problem, input, starts)
    elif _is_adaptive(problem):
        found = pools.adaptive_maximum(input, [axis.outputs for axis in _axes(problem)], with_indices)
    else:
        found = pools.extreme(input, _window(problem), problem.reduction is Reduction.MIN, with_indices)
    values, indices = found
    return (values, *_encode(problem, indices, starts)) if with_indices and indices is not None else (values,)


def _mean(problem: Problem, input: Tensor) -> Tensor:
    if input.is_complex():
        return input.mean(tuple(range(2, input.dim())))
    if _is_adaptive(problem):
        return pools.adaptive_mean(input, [axis.outputs for axis in _axes(problem)])
    return pools.mean(input, _window(problem), problem.count_padding, problem.divisor)


def _reduce(problem: Problem, input: Tensor) -> Tensor:
    if problem.reduction is Reduction.MEAN:
        return _mean(problem, input)
    return pools.norm(input, _window(problem), problem.power)


def _summed_as(problem: Problem) -> torch.dtype:
    if problem.reduction is Reduction.NORM:
        return torch.float64
    return torch.float32 if problem.dtype in (torch.float16, torch.bfloat16) else problem.dtype


def _pool(problem: Problem, input: Tensor, starts: Tensor | None = None) -> tuple[Tensor, ...]:
    if problem.reduction.selects:
        return _select(problem, input, starts, with_indices=False)
    return (_reduce(problem, _batched(problem, input).to(_summed_as(problem))),)


def _pool_with_mask(problem: Problem, input: Tensor, starts: Tensor | None = None) -> tuple[Tensor, ...]:
    return _select(problem, input, starts, with_indices=True)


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
        input = (input if saved is None else input.copy_(saved)).requires_grad_()
        output = _reduce(problem, input)
        (result,) = torch.autograd.grad(output, input, gradient.reshape(output.shape).to(output.dtype))
        if saved is None:
            return (result,)
        # An element in no window has no gradient, even where its power has no derivative.
        (coverage,) = torch.autograd.grad(_mean(problem, input).sum(), input)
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
