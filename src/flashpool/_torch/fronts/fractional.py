"""Where fractional windows start, from one random sample for each plane and axis."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from flashpool._core.call import Call
from flashpool._core.geometry import larger, statically_true
from flashpool._core.windows.groups import Windows
from flashpool._torch.tensors import HALVES, check_dense, check_operand


def samples_for(call: Call, input: Tensor, given: Tensor | None) -> Tensor:
    """The caller's numbers in [0, 1), checked, or new ones, drawn as PyTorch draws them."""
    rank = call.groups.rank
    shape = (1, *input.shape[:-rank], rank)[-3:]
    if given is None:
        return torch.rand(shape, dtype=input.dtype, device=input.device)
    check_dense(call.function, "_random_samples", given)
    # PyTorch lets the samples have a longer batch.
    given = (
        given[: shape[0]] if given.dim() == 3 and not statically_true(given.shape[0] == shape[0]) else given
    )
    check_operand(call.function, "_random_samples", given, shape, [input.dtype], input.device)
    return given.detach()


def without_batch(starts: Tensor, windows: Windows, input: Tensor) -> Tensor:
    """Samples always have a batch, but starts have one only if the input does."""
    return starts if input.dim() == windows.rank + 2 else starts[0]


class Spacing(NamedTuple):
    """All that the starts need but the samples, with an entry for each window of each axis in turn.

    The arithmetic is done in the samples' own dtype, which is what makes the windows PyTorch's.
    """

    columns: Tensor  # which of a plane's samples moves the window
    numbers: Tensor  # its place along its axis
    steps: Tensor
    earliest: Tensor
    latest: Tensor

    @classmethod
    def of(cls, windows: Windows, dtype: torch.dtype, device: torch.device) -> Self:
        if dtype in HALVES and device.type != "cpu":
            dtype = torch.float32  # as in PyTorch's GPU kernels
        axes = list(zip(windows.sizes, windows.kernel, windows.outputs, strict=True))
        # PyTorch orders a plane's samples (width, height) in 2-D, but (depth, height, width) in 3-D.
        columns, axes = ((0, 1, 0), [(1, 1, 1), *axes]) if len(axes) == 2 else ((0, 1, 2), axes)
        parts = []
        for column, (size, kernel, outputs) in zip(columns, axes, strict=True):
            numbers = torch.arange(outputs, device=device)
            latest = torch.full_like(numbers, size - kernel)
            # Both are tensors because a GPU divides by a scalar through its reciprocal.
            steps = latest.to(dtype) / torch.full_like(numbers, larger(outputs - 1, 1)).to(dtype)
            # The last window always touches the end.
            earliest = latest * (numbers == outputs - 1)
            parts.append((torch.full_like(numbers, column), numbers.to(dtype), steps, earliest, latest))
        return cls(*[torch.cat(field) for field in zip(*parts, strict=True)])

    def starts(self, samples: Tensor) -> Tensor:
        shifts = samples.index_select(-1, self.columns)
        starts = ((shifts + self.numbers) * self.steps).long() - (shifts * self.steps).long()
        return starts.clamp(self.earliest, self.latest)
