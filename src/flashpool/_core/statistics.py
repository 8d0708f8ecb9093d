"""Reads the arguments of `pool`, which has one reader for every reduction and rank."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashpool._core import geometry
from flashpool._core.arguments import Reader, axis_name, surely
from flashpool._core.families import sliding
from flashpool._core.pooling import Pooling
from flashpool._core.reductions import FLOATS, INTEGERS, Reduction
from flashpool._core.tensors import check_dense, check_storage
from flashpool._core.validation import bind

REDUCTIONS = {reduction.value: reduction for reduction in Reduction if reduction is not Reduction.NORM}
PADDING_MODES = ("reflect", "replicate", "circular", "symmetric")
COMPLEX = (torch.complex64, torch.complex128)


class StatisticArguments(NamedTuple):
    reduce: Any
    kernel_size: Any
    stride: Any
    padding: Any
    dilation: Any
    ceil_mode: Any
    padding_mode: Any
    skip_nan: Any
    empty: Any
    correction: Any

    def read(self, input: Tensor, masked: bool) -> Pooling:
        """Of the input this needs the shape, the strides and the dtype."""
        reader, dtype = Reader("pool", input.shape[-self._rank(input) :]), input.dtype
        reduction = self._reduction(reader, dtype)
        if self.padding_mode is not None and not _is_among(self.padding_mode, PADDING_MODES):
            rule = f"it must be None or one of {', '.join(PADDING_MODES)}"
            raise ValueError(reader.complaint("padding_mode", self.padding_mode, rule))
        pooling = sliding(reader, reduction, *self[1:6], whole_axes=True)
        empty = self._empty(reader, reduction, reduction.result_dtype(dtype))
        pooling = pooling._replace(
            as_pytorch=False,
            count_padding=False,
            result_dtype=None
            if reduction.selects or dtype not in INTEGERS
            else reduction.result_dtype(dtype),
            correction=self._correction(reader, reduction),
            empty=None if empty != empty else empty,
            masked=masked,
            skip_nan=reader.flag("skip_nan", self.skip_nan) and dtype not in INTEGERS,
        )
        if self.padding_mode is not None:
            self._check_reach(reader, pooling)
        return bind(pooling, input)

    def _rank(self, input: Tensor) -> int:
        value, reader = self.kernel_size, Reader("pool")
        rule = "it must be a sequence with an entry for each of the last 1 to 3 axes, such as (3, 3)"
        if not isinstance(value, (tuple, list)):
            raise TypeError(reader.complaint("kernel_size", value, rule))
        if not 1 <= len(value) <= 3:
            raise ValueError(reader.complaint("kernel_size", value, rule))
        if len(value) > input.dim():
            rule = f"the input of shape {tuple(input.shape)} has fewer axes than that"
            raise ValueError(reader.complaint("kernel_size", value, rule))
        if any(surely(size == 0) for size in input.shape[-len(value) :]):
            raise RuntimeError(f"pool: input has shape {tuple(input.shape)}, but no pooled axis may be empty")
        return len(value)

    def _reduction(self, reader: Reader, dtype: torch.dtype) -> Reduction:
        if not _is_among(self.reduce, tuple(REDUCTIONS)):
            raise ValueError(
                reader.complaint("reduce", self.reduce, f"it must be one of {', '.join(REDUCTIONS)}")
            )
        reduction = REDUCTIONS[self.reduce]
        allowed = (*FLOATS, *INTEGERS, *(COMPLEX if reduction.is_linear else ()))
        if dtype not in allowed:
            names = ", ".join(str(name).removeprefix("torch.") for name in allowed)
            raise NotImplementedError(f"pool: input has dtype {dtype}, but {self.reduce} takes only {names}")
        return reduction

    def _empty(self, reader: Reader, reduction: Reduction, dtype: torch.dtype) -> float:
        """The operators carry it as a float. Whether a narrow integer holds it matters only if it is used."""
        empty = reader.real("empty", self.empty, self.empty)
        if reduction is Reduction.SUM or empty != empty or abs(empty) == math.inf:
            return empty
        if dtype.is_floating_point or dtype.is_complex:
            largest = torch.finfo(dtype).max
            if abs(empty) > largest * (1 + torch.finfo(dtype).eps / 4):
                rule = f"the result is {dtype}, whose largest finite value is {largest:g}"
                raise ValueError(reader.complaint("empty", self.empty, rule))
            return empty
        given = self.empty.item() if hasattr(self.empty, "item") else self.empty
        if abs(empty) == 2**63 and not -(2**63) <= given < 2**63:
            raise ValueError(
                reader.complaint("empty", self.empty, f"the result is {dtype}, which cannot hold it")
            )
        # The largest int64 is recovered from the float that it rounds to.
        if isinstance(given, int) and given not in (int(empty), 2**63 - 1):
            raise ValueError(reader.complaint("empty", self.empty, "a float64 must hold it exactly"))
        return empty

    def _correction(self, reader: Reader, reduction: Reduction) -> float:
        correction = reader.real("correction", self.correction, self.correction)
        if not 0 <= correction < math.inf:
            raise ValueError(
                reader.complaint("correction", self.correction, "it must be finite and at least 0")
            )
        if correction and reduction not in (Reduction.VAR, Reduction.STD):
            raise ValueError(reader.complaint("correction", self.correction, "only var and std take one"))
        return correction

    def _check_reach(self, reader: Reader, pooling: Pooling) -> None:
        """Padding may mirror or wrap an axis once. Reflection leaves out the element at the edge."""
        sizes = [
            size + sum(pooling.padding[2 * axis : 2 * axis + 2]) for axis, size in enumerate(reader.sizes)
        ]
        if surely(math.prod(sizes) >= 2**48):
            raise RuntimeError(
                reader.complaint("padding", self.padding, "no memory holds a copy with so much")
            )
        for axis, size in enumerate(reader.sizes if self.padding_mode != "replicate" else ()):
            most = size - 1 if self.padding_mode == "reflect" else size
            if any(surely(amount > most) for amount in pooling.padding[2 * axis : 2 * axis + 2]):
                rule = (
                    f"with padding_mode {self.padding_mode!r} it may be at most {most} "
                    f"along the {axis_name(axis, reader.rank)} of {size}"
                )
                raise RuntimeError(reader.complaint("padding", self.padding, rule))


def _is_among(value: Any, names: tuple[str, ...]) -> bool:
    return isinstance(value, str) and value in names


def margins(pooling: Pooling) -> list[tuple[int, int]]:
    """How much of the padding a padded copy must hold, for its windows to be those of the call."""
    found = []
    for axis, size in enumerate(pooling.sizes):
        before, after = pooling.padding[2 * axis], pooling.padding[2 * axis + 1]
        if pooling.ceil_mode:
            # Ceil mode would otherwise add a window that starts in the padding.
            steps = pooling.kernel[axis], pooling.stride[axis], before, after, pooling.dilation[axis]
            windows = geometry.sliding(size, *steps, True)
            reach = windows.start(windows.outputs - 1) + windows.extent
            after = geometry.smaller(after, geometry.larger(reach - size, 0))
        found.append((before, after))
    return found


def read_mask(mask: Tensor, input: Tensor) -> Tensor:
    """The mask with as many dimensions as the input, each of the input's size or of size 1."""
    check_dense("pool", "mask", mask)
    if mask.dtype != torch.bool:
        raise TypeError(
            f"pool: mask has dtype {mask.dtype}, but it must be torch.bool, True where an element counts"
        )
    pairs = zip(reversed(mask.shape), reversed(input.shape), strict=False)
    if mask.dim() > input.dim() or any(surely(own != 1) and surely(own != size) for own, size in pairs):
        raise RuntimeError(
            f"pool: mask has shape {tuple(mask.shape)}, but it must broadcast to the input's, "
            f"{tuple(input.shape)}"
        )
    if mask.device != input.device:
        raise RuntimeError(f"pool: mask is on {mask.device}, but it must be on {input.device}")
    check_storage("pool", "mask", mask)
    return mask if mask.dim() == input.dim() else mask[(None,) * (input.dim() - mask.dim())]
