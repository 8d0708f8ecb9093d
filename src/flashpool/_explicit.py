"""What `flashpool.ops` does, for any rank: forward and backward as separate calls, with `out=`."""

import math
from typing import Any

import torch
from torch import Tensor

from flashpool import _ascend_mask, _calls, _out, _private
from flashpool._arguments import Pooling, Reader
from flashpool._operators import apply
from flashpool._problem import Operation, Problem, Slot
from flashpool._validation import bind, check_dense, check_operand, check_rank, resolve

INDEX_DTYPES = (torch.int64, torch.int32)


def _reader(function: str, rank: int, input: Tensor) -> Reader:
    check_dense(function, "input", input)
    check_rank(function, input, rank)
    return Reader(function, input.shape[-rank:])


def sliding(function: str, rank: int, input: Tensor, *window: Any) -> Pooling:
    return bind(_reader(function, rank, input).sliding("max", *window), input)


def average(function: str, rank: int, input: Tensor, *window: Any) -> Pooling:
    return bind(_reader(function, rank, input).average(*window, 1), input)  # type: ignore[call-arg]


def adaptive(function: str, rank: int, input: Tensor, output_size: Any, reduction: str = "max") -> Pooling:
    return bind(_reader(function, rank, input).adaptive(reduction, output_size), input)


def adaptive_of(function: str, rank: int, input: Tensor, gradient: Tensor, reduction: str = "max") -> Pooling:
    """The adaptive pooling whose output has the gradient's sizes."""
    check_dense(function, "grad_output", gradient)
    if gradient.dim() < rank:
        shape = tuple(gradient.shape)
        raise RuntimeError(f"{function}: grad_output has shape {shape}, but it must have the input's rank")
    return adaptive(function, rank, input, gradient.shape[-rank:], reduction)


def _problem(operation: Operation, pooling: Pooling, input: Tensor) -> Problem:
    return resolve(operation, pooling, tuple(input.shape[: -len(pooling.sizes)]), input.dtype, input.device)


def with_indices(pooling: Pooling, input: Tensor, index_dtype: torch.dtype | None, out: Any) -> Any:
    targets = None if out is None else _out.unpack(pooling.function, out, 2)
    name = "index_dtype" if index_dtype is not None else "the dtype of the indices in out"
    if index_dtype is None:
        index_dtype = torch.int64 if targets is None else targets[1].dtype
    if index_dtype not in INDEX_DTYPES:
        error = RuntimeError if isinstance(index_dtype, torch.dtype) else TypeError
        raise error(
            f"{pooling.function}: {name} is {index_dtype!r}, but it must be torch.int64 or torch.int32"
        )
    pooling = pooling._replace(index_dtype=index_dtype)
    if targets is None and (_private.is_exporting() or torch.jit.is_tracing()):  # type: ignore[attr-defined]
        values, indices = _as_public_call(pooling, input)
        return values, indices.to(index_dtype)
    if targets is None:
        return _calls.pool(pooling, input, None, with_indices=True)
    problem = _problem(Operation.POOL_WITH_MASK, pooling, input)
    slots = [problem.output_slot(problem.result_layout, dtype) for dtype in (input.dtype, index_dtype)]
    _out.check(pooling.function, targets, slots, input=input)
    values, mask = _out.apply_into([targets[0], None], Operation.POOL_WITH_MASK, pooling, input, None)
    return values, *_out.apply_into([targets[1]], Operation.LOCATE, pooling, mask, None)


def _as_public_call(pooling: Pooling, input: Tensor) -> Any:
    """For a saved graph, which the public functions fill with PyTorch's own operators."""
    rank = len(pooling.sizes)
    if pooling.kind == "adaptive":
        return _calls.call(f"adaptive_max_pool{rank}d", input, (pooling.outputs, True))
    pairs = tuple(zip(pooling.padding[::2], pooling.padding[1::2], strict=True))
    window = pooling.kernel, pooling.stride, pairs, pooling.dilation, pooling.ceil_mode
    return _calls.call(f"max_pool{rank}d", input, (*window, True))


def with_mask(pooling: Pooling, input: Tensor, out: Any) -> Any:
    operation = Operation.POOL_WITH_MASK
    if out is None:
        return apply(operation, pooling, input, None)
    targets = _out.unpack(pooling.function, out, 2)
    _out.check(
        pooling.function, targets, _problem(operation, pooling, input).slots(operation)[1], input=input
    )
    return tuple(_out.apply_into(targets, operation, pooling, input, None))


def backward(pooling: Pooling, gradient: Tensor, input: Tensor, indices: Any, out: Tensor | None) -> Any:
    function, problem = pooling.function, _problem(Operation.BACKWARD, pooling, input)
    (small, *_), slots = problem.slots(Operation.BACKWARD)
    check_dense(function, "grad_output", gradient)
    check_operand(function, "grad_output", gradient, small.shape, [small.dtype], gradient.device)
    inputs, mask = {"grad_output": gradient, "input": input}, None
    if problem.reduction.selects:
        inputs["indices"], mask = indices, _as_mask(pooling, problem, indices, gradient)
    if out is None:
        return apply(Operation.BACKWARD, pooling, gradient, mask, None)
    _out.check(function, _out.unpack(function, out, 1), slots, **inputs)
    return _out.apply_into([out], Operation.BACKWARD, pooling, gradient, mask, None)[0]


def _as_mask(pooling: Pooling, problem: Problem, indices: Tensor, gradient: Tensor) -> Any:
    """Our mask, with every entry checked, from whichever record of the winners the caller has."""
    function, device = pooling.function, gradient.device
    check_dense(function, "indices", indices)
    allowed: tuple[torch.dtype, ...] = INDEX_DTYPES
    if pooling.kind == "sliding":
        allowed += (torch.uint8, torch.int8) if problem.rank == 2 else (torch.uint8,)
    check_operand(function, "indices", indices, indices.shape, allowed, device)
    if indices.dtype == torch.uint8:
        check_operand(function, "indices", indices, problem.mask_slot.shape, allowed, device)
        return apply(Operation.CHECK_MASK, pooling, indices)
    if indices.dtype == torch.int8:
        indices = _ascend_mask.read(function, "indices", indices, gradient.shape, problem.taps)
    check_operand(function, "indices", indices, gradient.shape, allowed, device)
    return apply(Operation.ENCODE, pooling._replace(index_dtype=indices.dtype), indices)


def adaptive_average_backward(function: str, rank: int, gradient: Tensor, input: Tensor, out: Any) -> Any:
    check_dense(function, "input", input)
    check_dense(function, "grad_output", gradient)
    shape = input.shape
    if input.dim() in (rank + 1, rank + 2) or gradient.shape != (*shape[:-rank], *[1] * rank):
        return backward(adaptive_of(function, rank, input, gradient, "mean"), gradient, input, None, out)
    # A global average takes any number of leading dimensions, which are all one batch to a kernel.
    planes = math.prod(shape[:-rank])
    form = input.new_empty((planes, *shape[-rank:]), device="meta")
    if out is not None:
        slot = Slot(tuple(shape), form.view(shape).stride(), input.dtype)
        _out.check(function, _out.unpack(function, out, 1), [slot], grad_output=gradient, input=input)
    result = adaptive_average_backward(function, rank, gradient.reshape(planes, *[1] * rank), form, None)
    return _out.deliver(out, result.view(shape))
