"""Region pooling in graphs that are saved: ONNX's own operators where it has them, or else PyTorch's."""

from typing import Any

import torch
from torch import Tensor
from torch.jit.annotations import BroadcastingList2

from flashpool._core.call import Call
from flashpool._torch.decompositions import bins

FIRST_OPSET_WITH_HALF_PIXELS = 16


def record(call: Call, input: Tensor, boxes: Tensor) -> Tensor:
    """`boxes` are rows in the dtype of coordinates."""
    if len(call.groups.bins) != 2 or not torch.onnx.is_in_onnx_export():
        return _composed(call, input, boxes)
    # ONNX wants the map and the boxes in one dtype, and roi_align's image numbers apart from the corners.
    wide = input.to(boxes.dtype)
    operands = [wide, boxes] if call.reduction.selects else [wide, boxes[:, 1:], boxes[:, 0].long()]
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        pooled: Tensor = _TracedForOnnx.apply(call, *operands)
    else:
        name, attributes = _onnx_operator(call)
        shape = [boxes.shape[0], input.shape[1], *call.groups.bins]
        pooled = torch.onnx.ops.symbolic(name, operands, attributes, dtype=wide.dtype, shape=shape)
    return pooled.to(input.dtype)


def _composed(call: Call, input: Tensor, boxes: Tensor) -> Tensor:
    if call.reduction.selects:
        return bins.maxima(input, boxes, list(call.groups.bins), call.groups.scale)[0]
    return bins.means(
        input, boxes, list(call.groups.bins), call.groups.scale, call.groups.samples, call.groups.aligned
    )


def _onnx_operator(call: Call) -> tuple[str, dict[str, Any]]:
    height, width = map(int, call.groups.bins)
    if call.reduction.selects:
        return "MaxRoiPool", {"pooled_shape": [height, width], "spatial_scale": call.groups.scale}
    return "RoiAlign", {
        "coordinate_transformation_mode": "half_pixel" if call.groups.aligned else "output_half_pixel",
        "output_height": height,
        "output_width": width,
        "sampling_ratio": call.groups.samples,
        "spatial_scale": call.groups.scale,
    }


class _TracedForOnnx(torch.autograd.Function):
    """The older exporter runs `forward` for its trace, and then puts `symbolic` in its place."""

    @staticmethod
    def forward(ctx: Any, call: Call, input: Tensor, boxes: Tensor, *images: Tensor) -> Tensor:
        rows = torch.cat([images[0][:, None].to(boxes.dtype), boxes], 1) if images else boxes
        return _composed(call, input, rows)

    @staticmethod
    def symbolic(graph: Any, call: Call, *operands: Any) -> Any:
        name, attributes = _onnx_operator(call)
        if graph.opset < FIRST_OPSET_WITH_HALF_PIXELS:
            if call.groups.aligned:
                raise ValueError(
                    f"{call.function}: opset_version is {graph.opset}, but ONNX has aligned corners "
                    f"only from {FIRST_OPSET_WITH_HALF_PIXELS} on"
                )
            attributes.pop("coordinate_transformation_mode", None)
        suffixes = {str: "s", float: "f", int: "i", list: "i"}
        return graph.op(
            name, *operands, **{f"{key}_{suffixes[type(it)]}": it for key, it in attributes.items()}
        )


# What TorchScript compiles in place of the public functions.


def _scripted_rows(input: Tensor, boxes: Tensor | list[Tensor]) -> Tensor:
    dtype = torch.promote_types(input.dtype, torch.float32)
    return boxes.to(dtype) if isinstance(boxes, Tensor) else bins.as_rows(boxes, dtype)


def _scripted_bins(input: Tensor, output_size: list[int]) -> list[int]:
    """TorchScript has made a pair of a single number, whatever the rank."""
    return output_size if len(output_size) == input.dim() - 2 else output_size[:1] * (input.dim() - 2)


def roi_align(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    rows, counts = _scripted_rows(input, boxes), _scripted_bins(input, output_size)
    return bins.means(input, rows, counts, spatial_scale, sampling_ratio, aligned)


def roi_pool(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
) -> Tensor:
    return bins.maxima(
        input, _scripted_rows(input, boxes), _scripted_bins(input, output_size), spatial_scale
    )[0]
