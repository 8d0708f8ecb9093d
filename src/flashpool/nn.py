"""A module for every pooling function, each a subclass of PyTorch's where it has one.

A module's attributes are stored in pickles. Those that PyTorch's class lacks have their default on the
class, so a module of PyTorch's becomes one of these by a change of class alone.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor, nn

from flashpool import _functional

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d", "AdaptiveMaxPool2d", "AdaptiveMaxPool3d",
    "AvgPool1d", "AvgPool2d", "AvgPool3d",
    "FractionalMaxPool2d", "FractionalMaxPool3d",
    "LPPool1d", "LPPool2d", "LPPool3d",
    "MaxPool1d", "MaxPool2d", "MaxPool3d",
    "MaxUnpool1d", "MaxUnpool2d", "MaxUnpool3d",
    "MinPool1d", "MinPool2d", "MinPool3d",
]  # fmt: skip

_Sizes: TypeAlias = int | Sequence[int]
_Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]


class _Pool(nn.Module):
    """Each family's `forward` hands its attributes to `_function`, which each rank names.

    A `forward` that may return indices has no return annotation: TorchScript would believe it.
    """

    _function: Callable[..., Any]
    # What PyTorch's class lacks. These print only where they differ from the class's default.
    _added: tuple[str, ...] = ()

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if function is not None:
            cls._function = staticmethod(function)
            cls.__doc__ = f"Applies `flashpool.{function.__name__}`, whose arguments it takes."
            # TorchScript sees a class's attribute only if it is named as a constant.
            cls.__constants__ = list({*getattr(cls, "__constants__", ()), *cls._added})  # type: ignore[attr-defined]

    def extra_repr(self) -> str:
        changed = [name for name in self._added if getattr(self, name) != getattr(type(self), name)]
        return super().extra_repr() + "".join(f", {name}={getattr(self, name)}" for name in changed)


class _ExtremePool(_Pool):
    __constants__ = nn.MaxPool2d.__constants__

    def forward(self, input: Tensor):  # type: ignore[no-untyped-def]
        return self._function(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
            self.ceil_mode,
            self.return_indices,
        )


class _MinPool(_ExtremePool):
    """Not a subclass of max pooling, which tools that walk a model would take it for."""

    def __init__(
        self,
        kernel_size: _Sizes,
        stride: _Sizes | None = None,
        padding: _Padding = 0,
        dilation: _Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.dilation = dilation
        self.return_indices = return_indices
        self.ceil_mode = ceil_mode

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class _AvgPool(_Pool):
    _added: tuple[str, ...] = ("dilation",)
    dilation: _Sizes = 1

    def forward(self, input: Tensor) -> Tensor:
        return self._function(  # type: ignore[no-any-return]
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.count_include_pad,
            divisor_override=self.divisor_override,
            dilation=self.dilation,
        )


class _AvgPoolWithDivisor(_AvgPool):
    def __init__(
        self,
        kernel_size: _Sizes,
        stride: _Sizes | None = None,
        padding: _Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        dilation: _Sizes = 1,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
        self.dilation = dilation


class _LPPool(_Pool):
    _added = ("dilation",)
    dilation: _Sizes = 1
    norm_type: float

    def __init__(
        self,
        norm_type: float,
        kernel_size: _Sizes,
        stride: _Sizes | None = None,
        ceil_mode: bool = False,
        *,
        dilation: _Sizes = 1,
    ) -> None:
        super().__init__(norm_type, kernel_size, stride, ceil_mode)
        self.dilation = dilation

    def forward(self, input: Tensor) -> Tensor:
        power = float(self.norm_type)
        return self._function(  # type: ignore[no-any-return]
            input, power, self.kernel_size, self.stride, self.ceil_mode, dilation=self.dilation
        )


class _AdaptiveMaxPool(_Pool):
    def forward(self, input: Tensor):  # type: ignore[no-untyped-def]
        return self._function(input, self.output_size, self.return_indices)


class _AdaptiveAvgPool(_Pool):
    def forward(self, input: Tensor) -> Tensor:
        return self._function(input, self.output_size)  # type: ignore[no-any-return]


class _FractionalMaxPool(_Pool):
    def forward(self, input: Tensor):  # type: ignore[no-untyped-def]
        return self._function(
            input,
            self.kernel_size,
            self.output_size,
            self.output_ratio,
            self.return_indices,
            self._random_samples,
        )


class _MaxUnpool(_Pool):
    __constants__ = ("kernel_size", "stride", "padding")
    _added = ("dilation",)
    dilation: _Sizes = 1

    def __init__(
        self, kernel_size: _Sizes, stride: _Sizes | None = None, padding: _Sizes = 0, *, dilation: _Sizes = 1
    ) -> None:
        super().__init__(kernel_size, stride, padding)
        self.dilation = dilation

    def forward(self, input: Tensor, indices: Tensor, output_size: list[int] | None = None) -> Tensor:
        return self._function(  # type: ignore[no-any-return]
            input, indices, self.kernel_size, self.stride, self.padding, output_size, dilation=self.dilation
        )


class AvgPool1d(_AvgPool, nn.AvgPool1d, function=_functional.avg_pool1d):
    _added = ("divisor_override", "dilation")
    divisor_override: int | None = None

    def __init__(
        self,
        kernel_size: _Sizes,
        stride: _Sizes | None = None,
        padding: _Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        *,
        divisor_override: int | None = None,
        dilation: _Sizes = 1,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)  # type: ignore[arg-type]
        if isinstance(padding, str):
            # PyTorch's class has split the name into a tuple of letters.
            self.padding = padding  # type: ignore[assignment]
        self.divisor_override = divisor_override
        self.dilation = dilation


# fmt: off
class AvgPool2d(_AvgPoolWithDivisor, nn.AvgPool2d, function=_functional.avg_pool2d): ...
class AvgPool3d(_AvgPoolWithDivisor, nn.AvgPool3d, function=_functional.avg_pool3d): ...

class MaxPool1d(_ExtremePool, nn.MaxPool1d, function=_functional.max_pool1d): ...
class MaxPool2d(_ExtremePool, nn.MaxPool2d, function=_functional.max_pool2d): ...
class MaxPool3d(_ExtremePool, nn.MaxPool3d, function=_functional.max_pool3d): ...

class MinPool1d(_MinPool, function=_functional.min_pool1d): ...
class MinPool2d(_MinPool, function=_functional.min_pool2d): ...
class MinPool3d(_MinPool, function=_functional.min_pool3d): ...

class LPPool1d(_LPPool, nn.LPPool1d, function=_functional.lp_pool1d): ...
class LPPool2d(_LPPool, nn.LPPool2d, function=_functional.lp_pool2d): ...
class LPPool3d(_LPPool, nn.LPPool3d, function=_functional.lp_pool3d): ...

class AdaptiveMaxPool1d(_AdaptiveMaxPool, nn.AdaptiveMaxPool1d, function=_functional.adaptive_max_pool1d): ...
class AdaptiveMaxPool2d(_AdaptiveMaxPool, nn.AdaptiveMaxPool2d, function=_functional.adaptive_max_pool2d): ...
class AdaptiveMaxPool3d(_AdaptiveMaxPool, nn.AdaptiveMaxPool3d, function=_functional.adaptive_max_pool3d): ...

class AdaptiveAvgPool1d(_AdaptiveAvgPool, nn.AdaptiveAvgPool1d, function=_functional.adaptive_avg_pool1d): ...
class AdaptiveAvgPool2d(_AdaptiveAvgPool, nn.AdaptiveAvgPool2d, function=_functional.adaptive_avg_pool2d): ...
class AdaptiveAvgPool3d(_AdaptiveAvgPool, nn.AdaptiveAvgPool3d, function=_functional.adaptive_avg_pool3d): ...

class FractionalMaxPool2d(
    _FractionalMaxPool, nn.FractionalMaxPool2d, function=_functional.fractional_max_pool2d
): ...
class FractionalMaxPool3d(
    _FractionalMaxPool, nn.FractionalMaxPool3d, function=_functional.fractional_max_pool3d
): ...

class MaxUnpool1d(_MaxUnpool, nn.MaxUnpool1d, function=_functional.max_unpool1d): ...
class MaxUnpool2d(_MaxUnpool, nn.MaxUnpool2d, function=_functional.max_unpool2d): ...
class MaxUnpool3d(_MaxUnpool, nn.MaxUnpool3d, function=_functional.max_unpool3d): ...
# fmt: on
