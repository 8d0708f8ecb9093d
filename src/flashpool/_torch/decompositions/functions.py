"""A decomposition for each public function: its arguments in its order, and PyTorch's operators inside.

Arguments after the public ones tell the ranks apart. TorchScript has no closures and no keyword-only
parameters, so `bind` fixes them as defaults. It also needs one return type for each function, so a
function that may return indices has two decompositions.
"""

# PyTorch's stubs are narrower than what its functions, and TorchScript, accept.
# mypy: disable-error-code="arg-type, attr-defined, call-overload, no-any-return"
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from flashpool._torch.decompositions import pools
from flashpool._torch.decompositions.geometry import (
    each_axis,
    fractions,
    integers,
    read_output_size,
    read_window,
)


def spread(value: Any, rank: int) -> list[int]:
    """As `each_axis`, without the loop and the check that would keep TorchScript from folding it away."""
    values = integers(value)
    return values * rank if len(values) == 1 else values


def is_plain_script(rank: int, numbers: Any, dilation: Any) -> bool:
    """Whether a scripted call has no dilation, and only integers for its padding or its output's size.

    It then becomes one of PyTorch's operators with constant arguments, which is what the passes that move a
    frozen graph to oneDNN look for.
    """
    if not torch.jit.is_scripting():
        return False
    else:
        is_flat = isinstance(numbers, int) or torch.jit.isinstance(numbers, list[int])
        is_flat = (
            is_flat
            or torch.jit.isinstance(numbers, tuple[int])
            or torch.jit.isinstance(numbers, tuple[int, int])
        )
        is_flat = is_flat or torch.jit.isinstance(numbers, tuple[int, int, int])
        return is_flat and spread(dilation, rank) == [1] * rank


def extreme(
    input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False, return_indices: bool = False, rank: int = 0, smallest: bool = False,
) -> Tensor:  # fmt: skip
    if not smallest and is_plain_script(rank, padding, dilation):
        kernel, steps, margins = spread(kernel_size, rank), spread(stride, rank), spread(padding, rank)
        if rank == 1:
            return torch.max_pool1d(input, kernel, steps, margins, [1], ceil_mode)
        if rank == 2:
            return torch.max_pool2d(input, kernel, steps, margins, [1, 1], ceil_mode)
        return torch.max_pool3d(input, kernel, steps, margins, [1, 1, 1], ceil_mode)
    window = read_window(rank, kernel_size, stride, padding, dilation, ceil_mode)
    return pools.extreme(input, window, smallest, False)[0]


def extreme_with_indices(
    input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False, return_indices: bool = True, rank: int = 0, smallest: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    window = read_window(rank, kernel_size, stride, padding, dilation, ceil_mode)
    values, indices = pools.extreme(input, window, smallest, True)
    assert indices is not None
    return values, indices


def mean(
    input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None, dilation: Any = 1, rank: int = 0,
) -> Tensor:  # fmt: skip
    if is_plain_script(rank, padding, dilation) and (rank > 1 or divisor_override is None):
        kernel, steps, margins = spread(kernel_size, rank), spread(stride, rank), spread(padding, rank)
        if rank == 1:
            return functional.avg_pool1d(input, kernel, steps, margins, ceil_mode, count_include_pad)
        if rank == 2:
            return functional.avg_pool2d(
                input, kernel, steps, margins, ceil_mode, count_include_pad, divisor_override
            )
        return functional.avg_pool3d(
            input, kernel, steps, margins, ceil_mode, count_include_pad, divisor_override
        )
    window = read_window(rank, kernel_size, stride, padding, dilation, ceil_mode)
    return pools.mean(input, window, count_include_pad, divisor_override)


def norm(
    input: Tensor, norm_type: int | float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False,
    dilation: Any = 1, rank: int = 0,
) -> Tensor:  # fmt: skip
    power = float(norm_type) if isinstance(norm_type, int) else norm_type
    return pools.norm(input, read_window(rank, kernel_size, stride, 0, dilation, ceil_mode), power)


def adaptive_maximum(input: Tensor, output_size: Any, return_indices: bool = False, rank: int = 0) -> Tensor:
    return pools.adaptive_maximum(input, read_output_size(input, rank, output_size), False)[0]


def adaptive_maximum_with_indices(
    input: Tensor, output_size: Any, return_indices: bool = True, rank: int = 0
) -> tuple[Tensor, Tensor]:
    values, indices = pools.adaptive_maximum(input, read_output_size(input, rank, output_size), True)
    assert indices is not None
    return values, indices


def adaptive_mean(input: Tensor, output_size: Any, rank: int = 0) -> Tensor:
    if is_plain_script(rank, output_size, 1):
        if rank == 1:
            return torch.adaptive_avg_pool1d(input, spread(output_size, rank))
        if rank == 2:
            return functional.adaptive_avg_pool2d(input, spread(output_size, rank))
        return functional.adaptive_avg_pool3d(input, spread(output_size, rank))
    return pools.adaptive_mean(input, read_output_size(input, rank, output_size))


def fractional_with_indices(
    input: Tensor, kernel_size: Any, output_size: Any = None, output_ratio: Any = None,
    return_indices: bool = True, _random_samples: Tensor | None = None, rank: int = 0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    kernel, given = each_axis(integers(kernel_size), rank), integers(output_size)
    counts = each_axis(given, rank) if len(given) > 0 else None
    ratios = (fractions(output_ratio) * rank)[:rank] if counts is None else None
    if rank == 2:
        return functional.fractional_max_pool2d(input, kernel, counts, ratios, True, _random_samples)
    return functional.fractional_max_pool3d(input, kernel, counts, ratios, True, _random_samples)


def fractional(
    input: Tensor, kernel_size: Any, output_size: Any = None, output_ratio: Any = None,
    return_indices: bool = False, _random_samples: Tensor | None = None, rank: int = 0,
) -> Tensor:  # fmt: skip
    return fractional_with_indices(
        input, kernel_size, output_size, output_ratio, True, _random_samples, rank
    )[0]


def unpool(
    input: Tensor, indices: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0,
    output_size: list[int] | None = None, dilation: Any = 1, rank: int = 0,
) -> Tensor:  # fmt: skip
    window = read_window(rank, kernel_size, stride, padding, dilation, False)
    return pools.unpool(input, indices, window, integers(output_size))


class Decompositions(NamedTuple):
    values: Callable[..., Any]
    with_indices: Callable[..., Any] | None = None
    flag: int = 0  # where `return_indices` stands among the parameters


def bind(function: Callable[..., Any], name: str, **fixed: Any) -> Callable[..., Any]:
    """A copy of a function with other defaults."""
    parameters = inspect.signature(function).parameters.values()
    defaults = tuple(fixed.get(p.name, p.default) for p in parameters if p.default is not p.empty)
    copy = FunctionType(function.__code__, function.__globals__, name, defaults)
    copy.__annotations__ = function.__annotations__
    return copy


def _ranks(
    stem: str, *functions: Callable[..., Any], lowest: int = 1, **fixed: Any
) -> dict[str, Decompositions]:
    found = {}
    for rank in range(lowest, 4):
        name = f"{stem}{rank}d"
        values, *others = (bind(function, name, rank=rank, **fixed) for function in functions)
        parameters = list(inspect.signature(values).parameters)
        found[name] = (
            Decompositions(values, others[0], parameters.index("return_indices"))
            if others
            else Decompositions(values)
        )
    return found


DECOMPOSITIONS = {
    **_ranks("max_pool", extreme, extreme_with_indices),
    **_ranks("min_pool", extreme, extreme_with_indices, smallest=True),
    **_ranks("avg_pool", mean),
    **_ranks("lp_pool", norm),
    **_ranks("adaptive_max_pool", adaptive_maximum, adaptive_maximum_with_indices),
    **_ranks("adaptive_avg_pool", adaptive_mean),
    **_ranks("fractional_max_pool", fractional, fractional_with_indices, lowest=2),
    **_ranks("max_unpool", unpool),
}
