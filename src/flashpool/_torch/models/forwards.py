"""For each of PyTorch's pooling classes, a `forward` that runs an instance on flashpool's function.

Each reads the module's attributes at every call, as PyTorch's does. TorchScript compiles only the branch that
it takes, so a converted module scripts to the very graph of a plain one. A `forward` that may return indices
has no return annotation, since TorchScript would believe it.
"""

# mypy: disable-error-code="attr-defined, no-any-return, no-untyped-def"
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from flashpool._torch import functional as _functional

Function: TypeAlias = Callable[..., Any]


def _max_pool(ours: Function, pytorchs: Function) -> Function:
    def forward(self, input: Tensor):
        kernel, stride, padding, dilation = self.kernel_size, self.stride, self.padding, self.dilation
        if torch.jit.is_scripting():
            return pytorchs(input, kernel, stride, padding, dilation, self.ceil_mode, self.return_indices)
        return ours(input, kernel, stride, padding, dilation, self.ceil_mode, self.return_indices)

    return forward


def _avg_pool1d(ours: Function, pytorchs: Function) -> Function:
    def forward(self, input: Tensor) -> Tensor:
        kernel, stride, padding = self.kernel_size, self.stride, self.padding
        if torch.jit.is_scripting():
            return pytorchs(input, kernel, stride, padding, self.ceil_mode, self.count_include_pad)
        return ours(input, kernel, stride, padding, self.ceil_mode, self.count_include_pad)

    return forward


def _avg_pool(ours: Function, pytorchs: Function) -> Function:
    def forward(self, input: Tensor) -> Tensor:
        kernel, stride, padding, counted = self.kernel_size, self.stride, self.padding, self.count_include_pad
        if torch.jit.is_scripting():
            return pytorchs(input, kernel, stride, padding, self.ceil_mode, counted, self.divisor_override)
        return ours(input, kernel, stride, padding, self.ceil_mode, counted, self.divisor_override)

    return forward


def _lp_pool(ours: Function, pytorchs: Function) -> Function:
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return pytorchs(input, float(self.norm_type), self.kernel_size, self.stride, self.ceil_mode)
        return ours(input, float(self.norm_type), self.kernel_size, self.stride, self.ceil_mode)

    return forward


def _adaptive_max_pool(ours: Function, pytorchs: Function) -> Function:
    def forward(self, input: Tensor):
        # PyTorch's function cannot be scripted with a None among the sizes, and ours can.
        if torch.jit.is_scripting() and torch.jit.isinstance(
            self.output_size, (int, tuple[int], tuple[int, int], tuple[int, int, int])
        ):
            return pytorchs(input, self.output_size, self.return_indices)
        return ours(input, self.output_size, self.return_indices)

    return forward


def _adaptive_avg_pool(ours: Function, pytorchs: Function) -> Function:
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting() and torch.jit.isinstance(
            self.output_size, (int, tuple[int], tuple[int, int], tuple[int, int, int])
        ):
            return pytorchs(input, self.output_size)
        return ours(input, self.output_size)

    return forward


def _fractional_max_pool(ours: Function, pytorchs: Function) -> Function:
    def forward(self, input: Tensor):
        kernel, sizes, ratios = self.kernel_size, self.output_size, self.output_ratio
        if torch.jit.is_scripting():
            return pytorchs(input, kernel, sizes, ratios, self.return_indices, self._random_samples)
        return ours(input, kernel, sizes, ratios, self.return_indices, self._random_samples)

    return forward


def _max_unpool(ours: Function, pytorchs: Function) -> Function:
    def forward(self, input: Tensor, indices: Tensor, output_size: list[int] | None = None) -> Tensor:
        # TorchScript fails on PyTorch's function with these attributes, so it compiles ours.
        return ours(input, indices, self.kernel_size, self.stride, self.padding, output_size)

    return forward


FORWARDS: dict[type[nn.Module], Function] = {
    getattr(nn, f"{module}{rank}d"): make(
        getattr(_functional, f"{function}{rank}d"), getattr(nn.functional, f"{function}{rank}d")
    )
    for module, function, ranks, make in (
        ("MaxPool", "max_pool", (1, 2, 3), _max_pool),
        ("AvgPool", "avg_pool", (1,), _avg_pool1d),
        ("AvgPool", "avg_pool", (2, 3), _avg_pool),
        ("LPPool", "lp_pool", (1, 2, 3), _lp_pool),
        ("AdaptiveMaxPool", "adaptive_max_pool", (1, 2, 3), _adaptive_max_pool),
        ("AdaptiveAvgPool", "adaptive_avg_pool", (1, 2, 3), _adaptive_avg_pool),
        ("FractionalMaxPool", "fractional_max_pool", (2, 3), _fractional_max_pool),
        ("MaxUnpool", "max_unpool", (1, 2, 3), _max_unpool),
    )
    for rank in ranks
}
