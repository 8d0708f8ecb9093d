"""What `flashpool.ops` does, for any rank: forward and backward as separate calls, with `out=`."""

from typing import Any

import torch
from torch import Tensor

from flashpool._core import ascend_mask, families, private
from flashpool._core.arguments import Reader, surely
from flashpool._core.geometry import Kind
from flashpool._core.operations import LOCATED, MASK, POOLED, Operation
from flashpool._core.pooling import Pooling
from flashpool._core.problem import Problem
from flashpool._core.reductions import Reduction
from flashpool._core.tensors import check_dense, check_operand, check_rank
from flashpool._core.validation import bind, resolve
from flashpool._runtime import calls, dispatch, windows
from flashpool._runtime import out as _out
from flashpool._runtime.operators import apply

INDEX_DTYPES = (torch.int64, torch.int32)


def _reader(function: str, rank: int, input: Tensor) -> Reader:
    check_dense(function, "input", input)
    check_rank(function, input, rank)
    return Reader(function, input.shape[-rank:])


def sliding(function: str, rank: int, input: Tensor, *window: Any) -> Pooling:
    return bind(families.sliding(_reader(function, rank, input), Reduction.MAX, *window), input)


def average(function: str, rank: int, input: Tensor, *window: Any) -> Pooling:
    reading = families.AverageArguments(*window).read(_reader(function, rank, input), Reduction.MEAN)
    return bind(reading.pooling, input)


def adaptive(
    function: str, rank: int, input: Tensor, output_size: Any, reduction: Reduction = Reduction.MAX
) -> Pooling:
    reading = families.AdaptiveArguments(output_size).read(_reader(function, rank, input), reduction)
    return bind(reading.pooling, input)


def adaptive_of(
    function: str, rank: int, input: Tensor, gradient: Tensor, reduction: Reduction = Reduction.MAX
) -> Pooling:
    """The adaptive pooling whose output has the gradient's sizes."""
    check_dense(function, "grad_output", gradient)
    if gradient.dim() < rank:
        shape = tuple(gradient.shape)
        raise RuntimeError(f"{function}: grad_output has shape {shape}, but it must have the input's rank")
    return adaptive(function, rank, input, gradient.shape[-rank:], reduction)


def _problem(operation: Operation, pooling: Pooling, input: Tensor) -> Problem:
    return resolve(operation, pooling, input.shape[: -pooling.rank], input.dtype, input.device)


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
    if targets is None and (private.is_saving_graph() or dispatch.is_left_to_pytorch(input.device)):
        values, indices = _as_public_call(pooling, input)
        return values, indices.to(index_dtype)
    if targets is None:
        return windows.pool(pooling, input, None, with_indices=True)
    problem = _problem(Operation.POOL_WITH_MASK, pooling, input)
    slots = [problem.form(POOLED), problem.form(LOCATED)]
    _out.check(pooling.function, targets, slots, input=input)
    values, mask = _out.apply_into([targets[0], None], Operation.POOL_WITH_MASK, pooling, input, None)
    return values, *_out.apply_into([targets[1]], Operation.LOCATE, pooling, mask, None)


def _as_public_call(pooling: Pooling, input: Tensor) -> Any:
    """For where the public functions hand a call to PyTorch's own operators."""
    rank = pooling.rank
    if pooling.kind is Kind.ADAPTIVE:
        return calls.call(f"adaptive_max_pool{rank}d", input, (pooling.outputs, True))
    pairs = tuple(zip(pooling.padding[::2], pooling.padding[1::2], strict=True))
    # PyTorch's function takes no pairs, and at most half the kernel.
    is_even = all(
        surely(a == b) and surely(2 * a <= taps) for (a, b), taps in zip(pairs, pooling.kernel, strict=True)
    )
    padding = tuple(pooling.padding[::2]) if is_even else pairs
    window = pooling.kernel, pooling.stride, padding, pooling.dilation, pooling.ceil_mode
    return calls.call(f"max_pool{rank}d", input, (*window, True))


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
    if pooling.kind is Kind.SLIDING:
        allowed += (torch.uint8, torch.int8) if problem.rank == 2 else (torch.uint8,)
    check_operand(function, "indices", indices, indices.shape, allowed, device)
    if indices.dtype == torch.uint8:
        check_operand(function, "indices", indices, problem.form(MASK).shape, allowed, device)
        return apply(Operation.CHECK_MASK, pooling, indices)
    if indices.dtype == torch.int8:
        indices = ascend_mask.read(function, "indices", indices, gradient.shape, problem.taps)
    check_operand(function, "indices", indices, gradient.shape, allowed, device)
    return apply(Operation.ENCODE, pooling._replace(index_dtype=indices.dtype), indices)


def adaptive_average_backward(function: str, rank: int, gradient: Tensor, input: Tensor, out: Any) -> Any:
    check_dense(function, "input", input)
    check_dense(function, "grad_output", gradient)
    if input.dim() < rank or gradient.shape != (*input.shape[:-rank], *[1] * rank):
        return backward(
            adaptive_of(function, rank, input, gradient, Reduction.MEAN), gradient, input, None, out
        )
    # A global average takes any number of leading dimensions.
    reading = families.AdaptiveArguments(1).read(Reader(function, input.shape[-rank:]), Reduction.MEAN)
    return backward(bind(reading.pooling, input), gradient, input, None, out)
