"""Pooling a grid of bins from each of some boxes."""

from collections.abc import Sequence

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from flashpool._functions.annotations import Sizes
from flashpool._torch.fronts import regions


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: Sizes,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Cuts each box into a grid of bins, and averages interpolated samples in each, as torchvision does.

    Args:
        input: a map of shape (N, C, H, W), a signal (N, C, L) or a volume (N, C, D, H, W).
        boxes: (K, 5) rows of image, x1, y1, x2, y2, or a list with (L, 4) rows for each image. A signal's
            rows are image, x1, x2, and a volume's are image, x1, y1, z1, x2, y2, z2. They have the input's
            dtype, or float32 if the input has 16 bits. A box with a corner that is not finite gives zeros.
        output_size: the number of bins along every axis, or along each in the input's order.
        spatial_scale: what a corner is multiplied by to give a position in the input.
        sampling_ratio: the samples along each axis of a bin. If it is not positive, a bin has as many as it
            is pixels long, rounded up.
        aligned: whether to take 0.5 off each scaled corner, which puts a pixel's value at its centre. If
            False, each side of a box is raised to at least 1.

    Returns:
        A contiguous tensor of shape (K, C, *output_size). Only the input gets a gradient.

    Notes:
        Samples lie at the centres of equal parts of a bin, up to 65,536 along an axis. One below -1 or above
        the size is 0, and stays in the divisor. One between there and the edge moves to the edge. An axis
        may have 2^24 bins. Coordinates and sums are never worked out in 16 bits.

    Example:
        >>> ramp = torch.arange(16.0).view(1, 1, 4, 4)
        >>> flashpool.roi_align(ramp, torch.tensor([[0.0, 0, 0, 4, 4]]), 2, aligned=True)
        tensor([[[[ 2.5000,  4.5000],
                  [10.5000, 12.5000]]]])
    """
    arguments = output_size, spatial_scale, sampling_ratio, aligned
    if not isinstance(input, Tensor) and has_torch_function_unary(input):
        # Such as torch.fx's proxies, which have no dtype or rank to choose PyTorch's operators by.
        return handle_torch_function(roi_align, (input,), input, boxes, *arguments)
    return regions.call("roi_align", input, boxes, arguments)  # type: ignore[no-any-return]


def roi_pool(
    input: Tensor, boxes: Tensor | Sequence[Tensor], output_size: Sizes, spatial_scale: float = 1.0
) -> Tensor:
    """Rounds each box to whole pixels, cuts it into bins and takes their maxima, as torchvision does.

    Args:
        input: a map of shape (N, C, H, W).
        boxes: (K, 5) rows of image, x1, y1, x2, y2, or a list with (L, 4) rows for each image. Both corners
            lie inside the box. They have the input's dtype, or float32 if the input has 16 bits. A box with a
            corner that is not finite gives zeros.
        output_size: the number of bins along both axes, or down and across.
        spatial_scale: what a corner is multiplied by to give a position in the input.

    Returns:
        A contiguous tensor of shape (K, C, *output_size). A bin that is off the map is 0, and NaN is skipped.
        The first maximum of a bin gets its gradient.

    Notes:
        A side is `end - start + 1`, and at least 1. Bin `i` runs from `floor(i * (side / bins))` up to
        `ceil((i + 1) * (side / bins))`, worked out in floating point and clipped to the map. A bin with
        nothing above float32's lowest number gives that number and no gradient.

    Example:
        >>> ramp = torch.arange(16.0).view(1, 1, 4, 4)
        >>> flashpool.roi_pool(ramp, [torch.tensor([[0.0, 0, 3, 3]])], 2)
        tensor([[[[ 5.,  7.],
                  [13., 15.]]]])
    """
    if not isinstance(input, Tensor) and has_torch_function_unary(input):
        return handle_torch_function(roi_pool, (input,), input, boxes, output_size, spatial_scale)
    return regions.call("roi_pool", input, boxes, (output_size, spatial_scale, 0, False))  # type: ignore[no-any-return]
