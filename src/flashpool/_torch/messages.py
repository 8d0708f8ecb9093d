"""Runs a message on tensors, with its derivatives of every order. Only the compile back end makes messages.

`sizes` are the rows that each index may name. Batches of graphs change them at every step, and are often so
small that Python's time matters. So one plan serves all the sizes within a factor of 2.
"""

from array import array
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads, is_grad_enabled

from flashpool._core.contract import Run
from flashpool._core.forms import dense_strides
from flashpool._core.geometry import ceil_divide
from flashpool._core.messages import stages
from flashpool._core.messages.message import OWN, SHARED, Message, parse
from flashpool._core.messages.problem import (
    BLOCK,
    FUNCTION,
    MessageOperation,
    MessageProblem,
    index_error,
    result_shape,
)
from flashpool._engine import dispatch
from flashpool._engine.dispatch import Choice, backend_setting, isa_setting, listeners
from flashpool._torch import choosing, private
from flashpool._torch.autograd import records_gradients
from flashpool._torch.decompositions import messages as composition
from flashpool._torch.private import are_plain, empty_on_cpu, is_profiling
from flashpool._torch.tensors import DTYPES, check_plain_storage

_CPU = torch.device("cpu")
FORWARD, BACKWARD = MessageOperation


def evaluate(
    message: Message,
    operands: Sequence[Tensor],
    indices: Sequence[Tensor],
    sizes: Sequence[int],
    operation: MessageOperation = FORWARD,
) -> Sequence[Tensor]:
    """A tensor for each output. The operands that are not bool have one dtype, float32 or float64."""
    tensors, counts = (*operands, *indices), (*sizes, indices[0].numel())
    if are_plain(tensors):
        run = _launch
    elif any(map(private.is_transformed, operands)):
        return _added_up(message, composition.evaluate(message, operands, indices, counts))
    else:
        run = _through_operator
    if is_grad_enabled() and any(wanted := [each.requires_grad for each in operands]) and records_gradients():
        training = stages.for_training(message, tuple(wanted))
        return FlashMessage.apply((run, operation, training, indices, counts), *operands)  # type: ignore[no-any-return]
    return _added_up(message, run(operation, stages.for_inference(message), tensors, counts))


def _added_up(message: Message, results: list[Tensor]) -> list[Tensor]:
    """Without the results that only the kernel needed."""
    for number in message.shared_outputs:
        results[number] = results[number].sum(0)
    return results[: len(message.outputs)]


class FlashMessage(private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, call: Any, *operands: Tensor) -> tuple[Tensor, ...]:
        run, operation, training, indices, counts = call
        results = run(operation, training.forward, (*operands, *indices), counts)
        ctx.save_for_backward(*map((*operands, *results).__getitem__, training.saved), *indices)
        ctx.call = training, counts[:OWN]
        return tuple(_added_up(training.message, results))

    @staticmethod
    @private.hide_from_dynamo  # which is still watching if a compiled function calls `backward`
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (training, sizes), saved = ctx.call, ctx.saved_tensors
        found: list[Tensor | None] = [None] * len(training.forward.operands)
        if training.receivers:
            message, sources = training.differentiable if is_grad_enabled() else training.backward
            operands = [*map((*gradients, *saved).__getitem__, sources)]
            results = evaluate(message, operands, saved[len(training.saved) :], sizes, BACKWARD)
            for number, result in zip(training.receivers, results, strict=True):
                found[number] = result
        return None, *found


def _launch(
    operation: MessageOperation, message: Message, tensors: Sequence[Tensor], counts: tuple[int, ...]
) -> list[Tensor]:
    """`tensors` are the operands and then the indices."""
    counted, lengths, rows = _counted(counts)
    dtype, threads = tensors[message.first_of_floats].dtype, get_num_threads()
    choice, run, given, made = _plan(
        operation, message, dtype, lengths, threads, backend_setting(), isa_setting()
    )
    arrays, results = [], []
    # Dynamo has checked the graph's inputs, but not their storages, nor what a hook made of a saved tensor.
    for tensor, (place, width, dtype, itemsize) in zip(tensors, given, strict=True):
        elements = rows[place] * width
        is_ready = (
            tensor.dtype is dtype
            and tensor.is_cpu
            and tensor.numel() == elements
            and tensor.is_contiguous()
            and (tensor.storage_offset() + elements) * itemsize <= tensor.untyped_storage().nbytes()
        )
        arrays.append(tensor if is_ready else _conformed(tensor, dtype, elements))
    for place, shape, strides, dtype in made:
        length = ceil_divide(rows[OWN], BLOCK) if place == SHARED else rows[place]
        results.append(empty_on_cpu((length, *shape), strides, dtype))
    if listeners or is_profiling() or choice.backend == "torch":
        run = partial(_watched, choice, run)
    # Without rows, every entry is wrong and a kernel would have no row to take in its place.
    if (0 in counts and counts[OWN]) or run(*arrays, counted, *results):
        error = index_error(message, arrays[len(message.operands) :], counts)
        raise error or RuntimeError(f"{FUNCTION}: an index was changed while it was read")
    return results


@lru_cache(64)
def _counted(counts: tuple[int, ...]) -> tuple[Tensor, tuple[int, ...], tuple[int, ...]]:
    """The counts as a kernel reads them, the bits of each, and the rows of an operand in each place."""
    tensor = torch.frombuffer(array("q", counts), dtype=torch.int64)
    return tensor, tuple(map(int.bit_length, counts)), (*counts[:OWN], 1, counts[OWN])


def _conformed(tensor: Tensor, dtype: torch.dtype, elements: int) -> Tensor:
    is_index = dtype is torch.int64
    if tensor.numel() != elements or not tensor.is_cpu or not (tensor.dtype is dtype or is_index):
        raise RuntimeError(
            f"{FUNCTION}: an operand is {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}, "
            f"but it must be {dtype} with {elements} elements on the CPU"
        )
    check_plain_storage(FUNCTION, "an operand", tensor)
    return (tensor.long() if is_index else tensor).contiguous()


class _Plan(NamedTuple):
    choice: Choice
    run: Run
    given: list[tuple[int, int, torch.dtype, int]]  # each tensor's place, width, dtype and its size
    made: list[tuple[int, tuple[int, ...], tuple[int, ...], torch.dtype]]  # place, row, strides and dtype


@dispatch.cached
def _plan(
    operation: MessageOperation,
    message: Message,
    dtype: torch.dtype,
    lengths: tuple[int, ...],
    *settings: object,
) -> _Plan:
    """For counts of so many bits."""
    problem = MessageProblem(message, tuple(1 << length >> 1 for length in lengths), DTYPES[dtype], _CPU)
    choice, plan = choosing.choose(FUNCTION, operation, problem)  # type: ignore[arg-type]
    given = [(rows.place, rows.width, torch.bool if rows.is_bool else dtype) for rows in message.operands]
    given += [(OWN, 1, torch.int64)] * len(message.wraps)
    made = [
        (place, shape, dense_strides((1, *shape)), torch.bool if is_bool else dtype)
        for _, (place, shape, is_bool), _ in message.outputs
    ]
    return _Plan(choice, plan.run, [(*each, each[-1].itemsize) for each in given], made)


def _watched(choice: Choice, run: Run, *tensors: Tensor) -> bool | None:
    if choice.backend == "torch":
        dispatch.warn(choice.declined)
    dispatch.announce(choice)
    with private.profiler_range(f"flashpool::{choice.operation.value}"):
        return run(*tensors)


# Tracers and dispatch modes see an operator. No saved graph holds it, and it has no derivative of its own.


def _through_operator(
    operation: MessageOperation, message: Message, tensors: Sequence[Tensor], counts: tuple[int, ...]
) -> Any:
    with torch.no_grad():
        return torch.ops.flashpool._message(operation.value, message.text, tensors, counts)


def _device_kernel(
    operation: str, text: str, tensors: Sequence[Tensor], counts: Sequence[int]
) -> list[Tensor]:
    return _launch(MessageOperation(operation), parse(text), tensors, tuple(counts))  # type: ignore[call-arg]


def _fake_kernel(operation: str, text: str, tensors: Sequence[Tensor], counts: Sequence[int]) -> list[Tensor]:
    message = parse(text)
    like = tensors[message.first_of_floats]
    return [
        like.new_empty(result_shape(rows, counts), dtype=torch.bool if rows.is_bool else None)
        for _, rows, _ in message.outputs
    ]


_library = torch.library.Library("flashpool", "FRAGMENT")
_library.define(
    "_message(str operation, str text, Tensor[] tensors, SymInt[] counts) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.impl("_message", _device_kernel, "CompositeExplicitAutograd")
torch.library.register_fake("flashpool::_message", _fake_kernel, lib=_library)
