"""What `flashpool.ops` does, for any rank: forward and backward as separate calls, with `out=`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flashpool._core.arguments import Reader
from flashpool._core.call import Call
from flashpool._core.forms import check_rank
from flashpool._core.geometry import Kind, statically_true
from flashpool._core.reductions import Max, Mean
from flashpool._core.windows import families
from flashpool._core.windows.operands import LOCATED, POOLED, WINNERS
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.problem import WindowProblem
from flashpool._core.windows.validation import in_layout_of
from flashpool._engine.prepared import key_of, look_up
from flashpool._torch import ascend_mask, choosing, private
from flashpool._torch.derivatives import windows
from flashpool._torch.fronts import families as functions
from flashpool._torch.fronts import out as _out
from flashpool._torch.operators import apply, on_operands
from flashpool._torch.tensors import DTYPES, TORCH_DTYPES, check_dense, check_operand, form_of

INDEX_DTYPES = (torch.int64, torch.int32)
_MAX, _MEAN = Max(), Mean(count_padding=True)


def _reader(function: str, rank: int, input: Tensor) -> Reader:
    check_dense(function, "input", input)
    check_rank(function, form_of(function, input), rank)
    return Reader(function, input.shape[-rank:])


def _bind(call: Call, input: Tensor) -> Call:
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        with private.paused_trace():  # These operators stay in a trace, and so need the layout.
            return _bind(call, input)
    return in_layout_of(call, form_of(call.function, input))


def _cached(read: Callable[..., Call]) -> Callable[..., Call]:
    """A call on a plain input is read once, from a tensor of its form that has no data."""

    def on_form(_: None, arguments: Any, shape: Any, strides: Any, dtype: torch.dtype) -> Call:
        return read(
            *arguments[:2], torch.empty_strided(shape, strides, dtype=dtype, device="meta"), *arguments[2:]
        )

    def find(function: str, rank: int, input: Tensor, *window: Any) -> Call:
        key = key_of((function, rank, *window)) if private.is_plain(input) else None
        found = key and look_up(on_form, None, key, input.shape, input.stride(), input.dtype)
        return found or read(function, rank, input, *window)

    return find


@_cached
def sliding(function: str, rank: int, input: Tensor, *window: Any) -> Call:
    return _bind(Call(function, families.sliding(_reader(function, rank, input), *window), _MAX), input)


@_cached
def average(function: str, rank: int, input: Tensor, *window: Any) -> Call:
    reading = families.AverageArguments(*window).read(_reader(function, rank, input), _MEAN)
    return _bind(reading.call, input)


@_cached
def adaptive(function: str, rank: int, input: Tensor, output_size: Any, is_mean: bool = False) -> Call:
    reader = _reader(function, rank, input)
    return _bind(families.AdaptiveArguments(output_size).read(reader, _MEAN if is_mean else _MAX).call, input)


def adaptive_of(function: str, rank: int, input: Tensor, gradient: Tensor, is_mean: bool = False) -> Call:
    """The adaptive pooling whose output has the gradient's sizes."""
    check_dense(function, "grad_output", gradient)
    if gradient.dim() < rank:
        shape = tuple(gradient.shape)
        raise RuntimeError(f"{function}: grad_output has shape {shape}, but it must have the input's rank")
    return adaptive(function, rank, input, gradient.shape[-rank:], is_mean)


def _problem(operation: Operation, call: Call, input: Tensor) -> WindowProblem:
    # In torch 2.11, Dynamo can call an enumeration's method only through its class.
    return Operation.resolve(operation, on_operands(call, (input, None, None)))


def with_indices(call: Call, input: Tensor, index_dtype: torch.dtype | None, out: Any) -> Any:
    targets = None if out is None else _out.unpack(call.function, out, 2)
    name = "index_dtype" if index_dtype is not None else "the dtype of the indices in out"
    if index_dtype is None:
        index_dtype = torch.int64 if targets is None else targets[1].dtype
    if index_dtype not in INDEX_DTYPES:
        error = RuntimeError if isinstance(index_dtype, torch.dtype) else TypeError
        raise error(f"{call.function}: {name} is {index_dtype!r}, but it must be torch.int64 or torch.int32")
    call = call.over(index_dtype=DTYPES[index_dtype])
    if targets is None and (private.is_saving_graph() or choosing.is_left_to_pytorch(input.device)):
        values, indices = _as_public_call(call, input)
        return values, indices.to(index_dtype)
    if targets is None:
        return windows.pool(call, input, None, with_indices=True)
    problem = _problem(Operation.POOL_WITH_WINNERS, call, input)
    slots = [problem.form(POOLED), problem.form(LOCATED)]
    _out.check(call.function, targets, slots, input=input)
    values, mask = _out.apply_into([targets[0], None], Operation.POOL_WITH_WINNERS, call, input, None)
    return values, *_out.apply_into([targets[1]], Operation.LOCATE, call, mask, None)


def _as_public_call(call: Call, input: Tensor) -> Any:
    """For where the public functions hand a call to PyTorch's own operators."""
    rank = call.groups.rank
    if call.groups.kind is Kind.ADAPTIVE:
        return functions.call(f"adaptive_max_pool{rank}d", input, (call.groups.outputs, True))
    pairs = tuple(zip(call.groups.padding[::2], call.groups.padding[1::2], strict=True))
    # PyTorch's function takes no pairs, and at most half the kernel.
    is_even = all(
        statically_true(a == b) and statically_true(2 * a <= taps)
        for (a, b), taps in zip(pairs, call.groups.kernel, strict=True)
    )
    padding = tuple(call.groups.padding[::2]) if is_even else pairs
    window = call.groups.kernel, call.groups.stride, padding, call.groups.dilation, call.groups.ceil_mode
    return functions.call(f"max_pool{rank}d", input, (*window, True))


def with_mask(call: Call, input: Tensor, out: Any) -> Any:
    operation = Operation.POOL_WITH_WINNERS
    if out is None:
        return apply(operation, call, input, None)
    targets = _out.unpack(call.function, out, 2)
    _, slots = Operation.slots(operation, _problem(operation, call, input))
    _out.check(call.function, targets, slots, input=input)
    return tuple(_out.apply_into(targets, operation, call, input, None))


def backward(call: Call, gradient: Tensor, input: Tensor, indices: Any, out: Tensor | None) -> Any:
    function, problem = call.function, _problem(Operation.BACKWARD, call, input)
    (small, *_), slots = Operation.slots(Operation.BACKWARD, problem)
    check_dense(function, "grad_output", gradient)
    check_operand(
        function, "grad_output", gradient, small.shape, [TORCH_DTYPES[small.dtype]], gradient.device
    )
    inputs, mask = {"grad_output": gradient, "input": input}, None
    if problem.reduction.selects:
        inputs["indices"], mask = indices, _as_winners(call, problem, indices, gradient)
    if out is None:
        return apply(Operation.BACKWARD, call, gradient, mask, None)
    _out.check(function, _out.unpack(function, out, 1), slots, **inputs)
    return _out.apply_into([out], Operation.BACKWARD, call, gradient, mask, None)[0]


def _as_winners(call: Call, problem: WindowProblem, indices: Tensor, gradient: Tensor) -> Any:
    """Our record of winners, with every entry checked, from whichever record the caller has."""
    function, device = call.function, gradient.device
    check_dense(function, "indices", indices)
    allowed: tuple[torch.dtype, ...] = INDEX_DTYPES
    if call.groups.kind is Kind.SLIDING:
        allowed += (torch.uint8, torch.int8) if problem.rank == 2 else (torch.uint8,)
    check_operand(function, "indices", indices, indices.shape, allowed, device)
    if indices.dtype == torch.uint8:
        check_operand(function, "indices", indices, problem.form(WINNERS).shape, allowed, device)
        return apply(Operation.CHECK_WINNERS, call, indices)
    if indices.dtype == torch.int8:
        indices = ascend_mask.read(function, "indices", indices, gradient.shape, problem.taps)
    check_operand(function, "indices", indices, gradient.shape, allowed, device)
    return apply(Operation.ENCODE, call.over(index_dtype=DTYPES[indices.dtype]), indices)


def adaptive_average_backward(function: str, rank: int, gradient: Tensor, input: Tensor, out: Any) -> Any:
    check_dense(function, "input", input)
    check_dense(function, "grad_output", gradient)
    if input.dim() < rank or gradient.shape != (*input.shape[:-rank], *[1] * rank):
        return backward(
            adaptive_of(function, rank, input, gradient, is_mean=True), gradient, input, None, out
        )
    # A global average takes any number of leading dimensions.
    reading = families.AdaptiveArguments(1).read(Reader(function, input.shape[-rank:]), _MEAN)
    return backward(_bind(reading.call, input), gradient, input, None, out)
