"""Runs a model, or one call in it, as inference or a training step would, and measures that."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashpool._torch.private import map_tensors, tensors_in

FEWEST_ROUNDS, MOST_ROUNDS = 3, 50


def bytes_kept(forward: Callable[[], object]) -> int:
    """The memory that autograd holds for the backward pass."""
    storages = {}

    def note(tensor: Tensor) -> None:
        # Holding each storage keeps a later one from being given its address. A sparse tensor has none.
        if tensor.layout is torch.strided:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        forward()
    return sum(storage.nbytes() for storage in storages.values())


class TimedCall(NamedTuple):
    """A function with its arguments. Each run gets copies of their tensors, which it may write over."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    training: bool
    weights: Sequence[Tensor] = ()
    context: Callable[[], AbstractContextManager[Any]] = nullcontext

    def _copies(self) -> Any:
        def copy(tensor: Tensor) -> Tensor:
            # The second copy is no leaf, so it may be written to even if it has a gradient.
            leaf = tensor.detach()
            return (leaf.requires_grad_() if self.training and tensor.requires_grad else leaf).clone()

        return map_tensors(copy, (self.args, self.kwargs))

    def forward(self) -> Any:
        args, kwargs = self._copies()
        with self.context(), torch.set_grad_enabled(self.training):
            return self.function(*args, **kwargs)

    def seconds(self) -> float:
        """Of one run, less the time to make its arguments and the gradient of its results."""
        args, kwargs = self._copies()
        given = tensors_in((args, kwargs))
        devices = {each.device for each in (*given, *self.weights) if each.device.type != "cpu"}
        wanted = [each for each in (*given, *self.weights) if each.requires_grad]

        def now() -> float:
            for device in devices:
                torch.accelerator.synchronize(device)
            return time.perf_counter()

        with self.context(), torch.set_grad_enabled(self.training):
            start = now()
            results = self.function(*args, **kwargs)
            seconds = now() - start
            results = [each for each in tensors_in(results) if each.requires_grad]
            if not (self.training and results and wanted):
                return seconds
            upstream = list(map(torch.ones_like, results))
            start = now()
            _differentiate(results, wanted, upstream)
            return seconds + now() - start


def _differentiate(results: list[Tensor], wanted: list[Tensor], upstream: list[Tensor]) -> None:
    """`grad` is preferred since it runs no hook that follows accumulation, such as an optimizer's step."""
    if _has_reentrant_checkpoint(results):
        torch.autograd.backward(results, upstream)
    else:
        torch.autograd.grad(results, wanted, upstream, allow_unused=True)


def _has_reentrant_checkpoint(results: list[Tensor]) -> bool:
    seen, pending = set(), [each.grad_fn for each in results]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return any(node.name() == "CheckpointFunctionBackward" for node in seen)


def best_seconds(steps: Mapping[str, TimedCall], budget: float) -> dict[str, float]:
    """Each step's least time. They take turns, since a machine's speed drifts, until `budget` is spent."""
    best, end = dict.fromkeys(steps, math.inf), time.perf_counter() + budget
    for round in range(MOST_ROUNDS):
        if round < FEWEST_ROUNDS or time.perf_counter() < end:
            best = {name: min(best[name], step.seconds()) for name, step in steps.items()}
    return best
