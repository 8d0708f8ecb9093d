"""Max pooling at random steps."""

# mypy: disable-error-code="no-any-return"
from typing import Literal, overload

from torch import Tensor

from flashpool._functions.annotations import Ratios, Sizes
from flashpool._torch.fronts.families import call
from flashpool._torch.tensors import Pair


@overload
def fractional_max_pool2d(
    input: Tensor, kernel_size: Sizes, output_size: Sizes | None = None, output_ratio: Ratios | None = None,
    return_indices: Literal[False] = False, _random_samples: Tensor | None = None,
) -> Tensor: ...  # fmt: skip
@overload
def fractional_max_pool2d(
    input: Tensor, kernel_size: Sizes, output_size: Sizes | None = None, output_ratio: Ratios | None = None,
    return_indices: Literal[True] = ..., _random_samples: Tensor | None = None,
) -> Pair: ...  # fmt: skip
@overload
def fractional_max_pool2d(
    input: Tensor, kernel_size: Sizes, output_size: Sizes | None = None, output_ratio: Ratios | None = None,
    return_indices: bool = False, _random_samples: Tensor | None = None,
) -> Tensor | Pair: ...  # fmt: skip
def fractional_max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    output_size: Sizes | None = None,
    output_ratio: Ratios | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Tensor | Pair:
    """The largest element of each window, where windows lie at random steps, without padding.

    Args:
        input: a tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        kernel_size: the size of a window, as an integer or (height, width).
        output_size: the number of windows, as an integer or (height, width).
        output_ratio: the number of windows as a fraction of the input's size, in place of `output_size`.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.
        _random_samples: numbers in [0, 1) of shape `(N, C, 2)` that place the windows. They are drawn if not
            given.

    Returns:
        A tensor with the input's batch and channels. Its last axes have the sizes `output_size`. With
        `return_indices`, a pair of that and the indices.

    Example:
        >>> flashpool.fractional_max_pool2d(torch.randn(2, 8, 15, 15), 2, output_size=10).shape
        torch.Size([2, 8, 10, 10])
    """
    arguments = kernel_size, output_size, output_ratio, return_indices
    return call("fractional_max_pool2d", input, arguments, _random_samples)


@overload
def fractional_max_pool3d(
    input: Tensor, kernel_size: Sizes, output_size: Sizes | None = None, output_ratio: Ratios | None = None,
    return_indices: Literal[False] = False, _random_samples: Tensor | None = None,
) -> Tensor: ...  # fmt: skip
@overload
def fractional_max_pool3d(
    input: Tensor, kernel_size: Sizes, output_size: Sizes | None = None, output_ratio: Ratios | None = None,
    return_indices: Literal[True] = ..., _random_samples: Tensor | None = None,
) -> Pair: ...  # fmt: skip
@overload
def fractional_max_pool3d(
    input: Tensor, kernel_size: Sizes, output_size: Sizes | None = None, output_ratio: Ratios | None = None,
    return_indices: bool = False, _random_samples: Tensor | None = None,
) -> Tensor | Pair: ...  # fmt: skip
def fractional_max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    output_size: Sizes | None = None,
    output_ratio: Ratios | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Tensor | Pair:
    """The largest element of each window, where windows lie at random steps, without padding.

    Args:
        input: a tensor of shape `(N, C, D, H, W)` or `(C, D, H, W)`.
        kernel_size: the size of a window, as an integer or (depth, height, width).
        output_size: the number of windows, as an integer or (depth, height, width).
        output_ratio: the number of windows as a fraction of the input's size, in place of `output_size`.
        return_indices: whether to return the winners' indices too, as int64 counted within each plane.
        _random_samples: numbers in [0, 1) of shape `(N, C, 3)` that place the windows. They are drawn if not
            given.

    Returns:
        A tensor with the input's batch and channels. Its last axes have the sizes `output_size`. With
        `return_indices`, a pair of that and the indices.

    Example:
        >>> flashpool.fractional_max_pool3d(torch.randn(2, 8, 15, 15, 15), 2, output_size=10).shape
        torch.Size([2, 8, 10, 10, 10])
    """
    arguments = kernel_size, output_size, output_ratio, return_indices
    return call("fractional_max_pool3d", input, arguments, _random_samples)
