"""Says how a call runs. It runs the call and listens, since a prediction could disagree with dispatch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flashpool._core.contract import Purpose
from flashpool._core.pickling import public, stored
from flashpool._engine import dispatch


@stored
@dataclass(frozen=True, repr=False)
class Explanation:
    backend: str
    kernel: str
    declined: Mapping[str, str]
    saved_bytes: int

    def __repr__(self) -> str:
        rows = [("backend", self.backend), ("kernel", self.kernel)]
        rows += [("declined", f"{name}: {reason}") for name, reason in self.declined.items()]
        rows += [("saved_bytes", f"{self.saved_bytes:,}")]
        return "\n".join(f"{label:<13}{text}" for label, text in rows)


@public
def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Runs `fn(*args, **kwargs)` once, without warnings, and reports on its first pooling.

    The record has the `backend` and `kernel` that ran, the reasons of the sets of kernels that `declined`
    before it, and the `saved_bytes` that autograd kept for the backward of all of `fn`. It raises
    `ValueError` if no pooling ran through flashpool.

    Example:
        >>> explanation = flashpool.explain(flashpool.max_pool2d, torch.randn(1, 1, 8, 8).requires_grad_(), 2)
        >>> explanation.backend, explanation.saved_bytes
        ('cpu', 16)
    """
    saved: list[int] = []

    def count(tensor: Tensor) -> Tensor:
        saved.append(tensor.numel() * tensor.element_size())
        return tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor)
    with dispatch.explaining() as ran, hooks, torch.random.fork_rng(devices=[]):
        fn(*args, **kwargs)
    choice = next((choice for choice in ran if choice.operation.purpose is not Purpose.AUXILIARY), None)
    if choice is None:
        name = getattr(fn, "__name__", type(fn).__name__)
        raise ValueError(
            f"explain: {name} ran no pooling through flashpool, so there is nothing to explain. "
            "PyTorch's own pooling reaches flashpool only under enable(), on inputs that are large enough to "
            "gain, or after convert(model). Meta tensors run no kernel."
        )
    return Explanation(choice.backend, choice.kernel, dict(choice.declined), sum(saved))
