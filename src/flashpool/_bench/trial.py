"""A case in one setting: its tensors, the work that is timed, and the check of that work."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias
from unittest import mock

import torch
import torch.nn.functional as F

import flashpool
from flashpool._bench.notation import WrittenCall
from flashpool._bench.results import Setting
from flashpool._engine import dispatch

Engine: TypeAlias = Callable[..., Any]
"""One way to compute a case, as a function of its tensors alone."""
Step: TypeAlias = Callable[[], Sequence[torch.Tensor]]
"""The whole call that is timed. It returns the values, then any gradient or indices."""


class WrongResult(Exception):
    pass


class Trial:
    """Any function of some tensors. In training, the first tensor gets a gradient."""

    baseline: Engine | None = None  # what a user would run without flashpool, and what results must equal
    exact = False  # whether values must be equal, and not only close
    tolerance = 1e-4  # as a share of the largest value, beyond the dtype's own rounding
    widens = True  # whether 16-bit results are compared with the baseline's in float32

    def __init__(self, call: str, setting: Setting, operands: Sequence[torch.Tensor], ours: Engine) -> None:
        self.call, self.setting, self.ours = call, setting, ours
        self.training = setting.mode == "training"
        self.operands = [operands[0].detach().requires_grad_(self.training), *operands[1:]]
        # This first call compiles, and raises for bad arguments before another engine is given them.
        self.forward_results = [result.detach() for result in _as_tuple(ours(*self.operands))]
        self.upstream = torch.randn_like(self.forward_results[0]) if self.training else None

    def step(self, engine: Engine) -> Step:
        return _step(engine, self.operands, self.upstream)

    def expected(self, engine: Engine | None = None, samples: slice = slice(None)) -> Sequence[torch.Tensor]:
        """The baseline's results for some of the batch. Without one, those of flashpool's fallback."""
        input, *others = (operand.detach()[samples] for operand in self.operands)
        upstream = None if self.upstream is None else self.upstream[samples]
        # PyTorch accumulates 16-bit gradients in 16 bits.
        if self.widens and input.is_floating_point() and input.itemsize == 2:
            input, upstream = input.float(), None if upstream is None else upstream.float()
        with mock.patch.dict(os.environ, FLASHPOOL_BACKEND="torch"):
            engine = engine or self.baseline or self.ours
            return seeded(_step(engine, [input.requires_grad_(self.training), *others], upstream))

    def check(self, results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], who: str) -> None:
        for number, (result, right) in enumerate(zip(results, expected, strict=True)):
            tolerance = 0.0
            if result.is_floating_point() and (number > 0 or not self.exact):
                largest = float(right.detach().nan_to_num(0, 0, 0).abs().max())
                tolerance = (self.tolerance + 2 * torch.finfo(result.dtype).eps) * largest
            if result.shape != right.shape or not torch.allclose(
                result, right.to(result.dtype), rtol=0, atol=tolerance, equal_nan=True
            ):
                raise WrongResult(f"{who} differs from PyTorch on {self.call} ({self.setting})")

    def traffic(self) -> list[tuple[list[torch.Tensor], list[torch.Tensor]]]:
        """For each pass, the tensors that it must read and the like of those that it must write."""
        operands = [operand.detach() for operand in self.operands]
        backward = [] if self.upstream is None else [([self.upstream, *operands[1:]], operands[:1])]
        return [(operands, self.forward_results), *backward]

    def kernels(self) -> str:
        with dispatch.recording() as ran:
            self.step(self.ours)()
        kernels = ", ".join(dict.fromkeys(choice.kernel for choice in ran))
        return f"{ran[0].backend}: {kernels}" if ran else ""


class WindowTrial(Trial):
    """A call of one of the functions that PyTorch has too."""

    def __init__(self, case: WrittenCall, setting: Setting, device: str = "cpu") -> None:
        self.case, self.exact = case, case.selects
        self.widens = case.family != "fractional_max"  # The dtype moves fractional windows.
        self.keywords = dict(case.keywords) | ({"return_indices": True} if setting.mode == "indices" else {})
        drawn = self._draw(getattr(torch, setting.dtype), device)
        operands = [case.viewed(arranged(operand, setting.layout, case.rank)) for operand in drawn]
        super().__init__(case.call, setting, operands, self.bind(getattr(flashpool, case.operator)))
        self.baseline = self._pytorch()

    def bind(self, function: Callable[..., Any]) -> Engine:
        arguments, keywords = self.case.arguments, self.keywords
        return lambda *operands: function(*operands, *arguments, **keywords)

    def _pytorch(self) -> Engine | None:
        """PyTorch's own function, unless it lacks the operator or refuses the call."""
        try:
            engine = self.bind(getattr(F, self.case.operator))
            engine(*(operand.detach()[:1] for operand in self.operands))
        except (AttributeError, TypeError, RuntimeError):
            return None
        return engine

    def _draw(self, dtype: torch.dtype, device: str) -> list[torch.Tensor]:
        torch.manual_seed(0)
        case = self.case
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


def arranged(tensor: torch.Tensor, layout: str, rank: int) -> torch.Tensor:
    """The tensor in a layout, where its channels come just before its last `rank` axes."""
    if layout == "default":
        return tensor
    return tensor.movedim(-1 - rank, -1).contiguous().movedim(-1, -1 - rank)


def seeded(step: Step) -> Sequence[torch.Tensor]:
    """Runs a step so that fractional pooling always draws the same windows."""
    torch.manual_seed(0)
    return step()


def _step(engine: Engine, operands: Sequence[torch.Tensor], upstream: torch.Tensor | None) -> Step:
    def train() -> Sequence[torch.Tensor]:
        values = _as_tuple(engine(*operands))[0]
        return values, *torch.autograd.grad(values, operands[0], upstream)

    return (lambda: _as_tuple(engine(*operands))) if upstream is None else train


def _as_tuple(results: Any) -> tuple[torch.Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)
