"""Puts back what running a model may change."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


def _refill(container: dict[Any, Any], contents: dict[Any, Any]) -> None:
    container.clear()
    container.update(contents)


def _restore(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    """Writing through `data` is hidden from autograd, so a graph that the caller still holds stays valid."""
    tensor.data = memory
    if memory.layout is not torch.strided or not torch.equal(memory, values):
        with torch.inference_mode(memory.is_inference()):
            memory.copy_(values)


@contextmanager
def preserved(model: torch.nn.Module) -> Iterator[None]:
    """Restores a model's tensors, gradients and attributes, and the generators of random numbers.

    The model itself runs, and not a copy: some cannot be copied, and a copy's hooks may act on the original.
    """
    tensors = [*model.parameters(), *model.buffers()]
    with ExitStack() as undo:
        for module in model.modules():
            # A module may bind a new tensor to a buffer's name, or cache a result in an attribute.
            attributes = vars(module)
            for container in (attributes, *(each for each in attributes.values() if isinstance(each, dict))):
                undo.callback(_refill, container, dict(container))
        for tensor in tensors:
            undo.callback(_restore, tensor, tensor.data, tensor.detach().clone())
            if tensor.is_leaf and tensor.requires_grad:
                undo.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        devices = {tensor.device for tensor in tensors if tensor.device.type != "cpu"}
        for device in devices:
            undo.enter_context(torch.random.fork_rng([device], device_type=device.type))
        undo.enter_context(torch.random.fork_rng([]))
        yield
