"""What the modules of one family share, whatever their rank. `flashpool.nn` has the modules themselves.

An attribute that PyTorch's class lacks has its default on the class. A converted model that was pickled at
format version 1 or 2 has these classes with only PyTorch's attributes.

Each `forward` has a branch for TorchScript, which compiles only the side that it takes. That makes the graph
of a module the very graph of PyTorch's. A `forward` that may return indices has no return annotation, since
TorchScript would believe it.
"""

# mypy: disable-error-code="attr-defined, no-any-return, no-untyped-def"
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flashpool._core.windows.families import FUNCTIONS
from flashpool._functions.annotations import Margins, Padding, Sizes
from flashpool._torch.standard import has_standard_arguments


def given_arguments(module: nn.Module) -> str:
    """For `extra_repr`: the attributes that differ from the defaults of the constructor."""
    shown = []
    for name, parameter in inspect.signature(type(module)).parameters.items():
        value = repr(getattr(module, name))
        if value != repr(parameter.default):
            shown.append(f"{name}={value}")
    return ", ".join(shown)


class WindowPool(nn.Module):
    """Hands its attributes to `_function`, which each rank's class names."""

    _function: Callable[..., Any]
    _pytorchs: Callable[..., Any]  # the function of the same name in `torch.nn.functional`
    _added: tuple[str, ...]  # the attributes that PyTorch's class lacks
    __jit_unused_properties__ = ("_is_standard",)

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if function is not None:
            cls._function, cls._added = staticmethod(function), FUNCTIONS[function.__name__].added
            cls._pytorchs = staticmethod(getattr(nn.functional, function.__name__, function))
            # TorchScript sees a class's attribute only if it is named as a constant.
            cls.__constants__ = list({*getattr(cls, "__constants__", ()), *cls._added, "_is_standard"})

    @property
    def _is_standard(self) -> bool:
        """Whether PyTorch's own class can be scripted with these attributes."""
        output_size = getattr(self, "output_size", None)
        if isinstance(output_size, (tuple, list)) and None in output_size:
            return False
        function = FUNCTIONS[self._function.__name__]
        arguments = function.family.arguments
        return has_standard_arguments(
            function, arguments(*[getattr(self, name, None) for name in arguments._fields])
        )

    def extra_repr(self) -> str:
        changed = [name for name in self._added if getattr(self, name) != getattr(type(self), name)]
        return super().extra_repr() + "".join(f", {name}={getattr(self, name)}" for name in changed)


class _ExtremePool(WindowPool):
    __constants__ = nn.MaxPool2d.__constants__

    def forward(self, input: Tensor):
        kernel, stride, padding, dilation = self.kernel_size, self.stride, self.padding, self.dilation
        if torch.jit.is_scripting() and self._is_standard:
            return self._pytorchs(
                input, kernel, stride, padding, dilation, self.ceil_mode, self.return_indices
            )
        return self._function(input, kernel, stride, padding, dilation, self.ceil_mode, self.return_indices)


class MaxPoolBase(_ExtremePool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, return_indices, ceil_mode)


class MinPoolBase(_ExtremePool):
    """Not a subclass of max pooling, which tools that walk a model would take it for."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation = padding, dilation
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class AvgPoolBase(WindowPool):
    dilation: Sizes = 1

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        dilation: Sizes = 1,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
        self.dilation = dilation

    def forward(self, input: Tensor) -> Tensor:
        kernel, stride, padding, counted = self.kernel_size, self.stride, self.padding, self.count_include_pad
        if torch.jit.is_scripting() and self._is_standard:
            return self._pytorchs(
                input, kernel, stride, padding, self.ceil_mode, counted, self.divisor_override
            )
        return self._function(
            input,
            kernel,
            stride,
            padding,
            self.ceil_mode,
            counted,
            self.divisor_override,
            dilation=self.dilation,
        )


class AvgPool1dBase(WindowPool):
    """PyTorch has no divisor in 1-D."""

    divisor_override: int | None = None
    dilation: Sizes = 1

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        *,
        divisor_override: int | None = None,
        dilation: Sizes = 1,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)
        if isinstance(padding, str):  # PyTorch's class has split the name into a tuple of letters.
            self.padding: Any = padding
        self.divisor_override, self.dilation = divisor_override, dilation

    def forward(self, input: Tensor) -> Tensor:
        kernel, stride, padding, counted = self.kernel_size, self.stride, self.padding, self.count_include_pad
        if torch.jit.is_scripting() and self._is_standard:
            return self._pytorchs(input, kernel, stride, padding, self.ceil_mode, counted)
        return self._function(
            input, kernel, stride, padding, self.ceil_mode, counted,
            divisor_override=self.divisor_override, dilation=self.dilation,
        )  # fmt: skip


class LPPoolBase(WindowPool):
    dilation: Sizes = 1
    norm_type: float

    def __init__(
        self,
        norm_type: float,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        ceil_mode: bool = False,
        *,
        dilation: Sizes = 1,
    ) -> None:
        super().__init__(norm_type, kernel_size, stride, ceil_mode)
        self.dilation = dilation

    def forward(self, input: Tensor) -> Tensor:
        power = float(self.norm_type)
        if torch.jit.is_scripting() and self._is_standard:
            return self._pytorchs(input, power, self.kernel_size, self.stride, self.ceil_mode)
        return self._function(
            input, power, self.kernel_size, self.stride, self.ceil_mode, dilation=self.dilation
        )


class AdaptiveMaxPoolBase(WindowPool):
    def forward(self, input: Tensor):
        if torch.jit.is_scripting() and self._is_standard:
            return self._pytorchs(input, self.output_size, self.return_indices)
        return self._function(input, self.output_size, self.return_indices)


class AdaptiveAvgPoolBase(WindowPool):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting() and self._is_standard:
            return self._pytorchs(input, self.output_size)
        return self._function(input, self.output_size)


class FractionalMaxPoolBase(WindowPool):
    def forward(self, input: Tensor):
        kernel, sizes, ratios = self.kernel_size, self.output_size, self.output_ratio
        if torch.jit.is_scripting() and self._is_standard:
            return self._pytorchs(input, kernel, sizes, ratios, self.return_indices, self._random_samples)
        return self._function(input, kernel, sizes, ratios, self.return_indices, self._random_samples)


class MaxUnpoolBase(WindowPool):
    __constants__ = ("kernel_size", "stride", "padding")
    dilation: Sizes = 1

    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None = None, padding: Margins = 0, *, dilation: Sizes = 1
    ) -> None:
        super().__init__(kernel_size, stride, padding)
        self.dilation = dilation

    def forward(self, input: Tensor, indices: Tensor, output_size: list[int] | None = None) -> Tensor:
        kernel, stride, padding = self.kernel_size, self.stride, self.padding
        if torch.jit.is_scripting() and self._is_standard:
            return self._pytorchs(input, indices, kernel, stride, padding, output_size)
        return self._function(input, indices, kernel, stride, padding, output_size, dilation=self.dilation)
