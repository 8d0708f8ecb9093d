"""A case in one dtype, layout and mode: its tensors, the work that is timed, and the check of that work."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias
from unittest import mock

import torch
import torch.nn.functional as F

import flashpool
from flashpool import _dispatch
from flashpool._bench.cases import Case

LAYOUTS = ("default", "channels_last")
MODES = ("inference", "training", "indices")

Pool: TypeAlias = Callable[..., Any]
"""A function of the operands alone."""
Step: TypeAlias = Callable[[], Sequence[torch.Tensor]]
"""The whole call that is timed. It returns the values, then any gradient or indices."""


class WrongResult(Exception):
    pass


class Setting(NamedTuple):
    dtype: str = "float32"
    layout: str = "default"
    mode: str = "inference"
    avx2: bool = False  # whether flashpool and PyTorch are both capped at AVX2

    def __str__(self) -> str:
        layout = "default layout" if self.layout == "default" else "channels-last"
        return f"{self.mode}, {self.dtype}, {layout}{', AVX2' if self.avx2 else ''}"


class Trial:
    def __init__(self, case: Case, setting: Setting, device: str = "cpu") -> None:
        self.case, self.setting = case, setting
        self.training = setting.mode == "training"
        self.keywords = dict(case.keywords) | ({"return_indices": True} if setting.mode == "indices" else {})
        self.operands = [self._arrange(operand) for operand in self._draw(device)]
        self.operands[0].requires_grad_(self.training)
        self.ours = self.bind(getattr(flashpool, case.operator))
        # This first call compiles, and raises for bad arguments before another engine is given them.
        self.forward_results = [result.detach() for result in _as_tuple(self.ours(*self.operands))]
        self.upstream = torch.randn_like(self.forward_results[0]) if self.training else None

    def bind(self, function: Callable[..., Any]) -> Pool:
        arguments, keywords = self.case.arguments, self.keywords
        return lambda *operands: function(*operands, *arguments, **keywords)

    @functools.cached_property
    def pytorch(self) -> Pool | None:
        """PyTorch's own function, unless it lacks the operator or refuses the call."""
        try:
            pool = self.bind(getattr(F, self.case.operator))
            pool(*(operand.detach()[:1] for operand in self.operands))
        except (AttributeError, TypeError, RuntimeError):
            return None
        return pool

    def step(self, pool: Pool) -> Step:
        return _step(pool, self.operands, self.upstream)

    def expected(self, pool: Pool | None = None, samples: slice = slice(None)) -> Sequence[torch.Tensor]:
        """PyTorch's results for some of the batch, composed of its operators if it has none for the call."""
        input, *others = (operand.detach()[samples] for operand in self.operands)
        upstream = None if self.upstream is None else self.upstream[samples]
        # PyTorch accumulates 16-bit gradients in 16 bits. But the dtype moves fractional windows.
        if input.is_floating_point() and input.itemsize == 2 and self.case.family != "fractional_max":
            input, upstream = input.float(), None if upstream is None else upstream.float()
        with mock.patch.dict(os.environ, FLASHPOOL_BACKEND="torch"):
            pool = pool or self.pytorch or self.ours
            return seeded(_step(pool, [input.requires_grad_(self.training), *others], upstream))

    def check(self, results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], who: str) -> None:
        for number, (result, right) in enumerate(zip(results, expected, strict=True)):
            tolerance = 0.0
            if result.is_floating_point() and (number > 0 or not self.case.selects):
                largest = float(right.detach().nan_to_num(0, 0, 0).abs().max())
                tolerance = (1e-4 + 2 * torch.finfo(result.dtype).eps) * largest
            if result.shape != right.shape or not torch.allclose(
                result, right.to(result.dtype), rtol=0, atol=tolerance, equal_nan=True
            ):
                raise WrongResult(f"{who} differs from PyTorch on {self.case.call} ({self.setting})")

    def traffic(self) -> list[tuple[list[torch.Tensor], list[torch.Tensor]]]:
        """For each pass, the tensors that it must read and the like of those that it must write."""
        operands = [operand.detach() for operand in self.operands]
        backward = [] if self.upstream is None else [([self.upstream, *operands[1:]], operands[:1])]
        return [(operands, self.forward_results), *backward]

    def bytes_kept(self, pool: Pool) -> int:
        """The memory that autograd holds for the backward pass."""
        sizes = {}

        def note(tensor: torch.Tensor) -> None:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
            pool(*self.operands)
        return sum(sizes.values())

    def kernels(self) -> str:
        with _dispatch.recording() as ran:
            self.step(self.ours)()
        return f"{ran[0].backend}: {', '.join(dict.fromkeys(choice.kernel for choice in ran))}"

    def _draw(self, device: str) -> list[torch.Tensor]:
        torch.manual_seed(0)
        case, dtype = self.case, getattr(torch, self.setting.dtype)
        if not dtype.is_floating_point:
            input = torch.randint(2 if dtype == torch.bool else 128, case.shape, dtype=dtype, device=device)
        else:
            input = torch.randn(case.shape, dtype=dtype, device=device)
        if case.family != "max_un":
            return [input]
        # Unpooling takes what pooling left, so that its indices lie as they do in a model.
        unpool, pool = (getattr(flashpool, f"max_{prefix}pool{case.rank}d") for prefix in ("un", ""))
        large = self.bind(unpool)(input, torch.zeros_like(input, dtype=torch.int64))
        window = {key: case.settings[key] for key in ("kernel_size", "stride", "padding", "dilation")}
        values, indices = pool(torch.randn(large.shape, device=device), **window, return_indices=True)
        return [values.to(dtype), indices]

    def _arrange(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.setting.layout == "default":
            return tensor
        channels = -1 - self.case.rank
        return tensor.movedim(channels, -1).contiguous().movedim(-1, channels)


def seeded(step: Step) -> Sequence[torch.Tensor]:
    """Runs a step so that fractional pooling always draws the same windows."""
    torch.manual_seed(0)
    return step()


def _step(pool: Pool, operands: Sequence[torch.Tensor], upstream: torch.Tensor | None) -> Step:
    def train() -> Sequence[torch.Tensor]:
        values = _as_tuple(pool(*operands))[0]
        return values, *torch.autograd.grad(values, operands[0], upstream)

    return (lambda: _as_tuple(pool(*operands))) if upstream is None else train


def _as_tuple(results: Any) -> tuple[torch.Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)
