"""The items of a call on segments, listed in full. Nothing here branches on a size."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Guides(NamedTuple):
    numbers: Any  # the caller's `index`
    offsets: Any
    gather: Any
    mask: Any

    def segment_of_each(self, rows: int) -> Tensor:
        if self.offsets is None:
            return self.numbers.long()  # type: ignore[no-any-return]
        # An item's segment is the number of segments that end at it or before.
        items, ends = rows if self.gather is None else self.gather.shape[0], self.offsets[1:].long()
        return ends.new_zeros(items + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]  # type: ignore[no-any-return]


def resized(tensor: Tensor, dim: int, length: int) -> tuple[int, ...]:
    return *tensor.shape[:dim], length, *tensor.shape[dim + 1 :]


def with_spare(tensor: Tensor, dim: int) -> Tensor:
    """With one more row, of zeros."""
    return torch.cat([tensor, tensor.new_zeros(resized(tensor, dim, 1))], dim)


def at_winners(rows: Tensor, winners: Tensor, gather: Tensor | None, dim: int) -> Tensor:
    """Each segment's elements of the rows that won, and 0 for an empty segment."""
    chosen = winners.long()
    if gather is not None:
        chosen = functional.pad(gather.long(), (0, 1), value=-1)[chosen]
        chosen = torch.where(chosen < 0, rows.shape[dim], chosen)
    return with_spare(rows, dim).gather(dim, chosen)


class SegmentPairs:
    """The pairs are the items, which lie along `dim`. Those that a mask leaves out go to a spare segment."""

    def __init__(self, groups: Any, guides: Guides, ndim: int, rows: int | None = None) -> None:
        """`groups` is a `Segments` or a problem. While a trace is recorded, `rows` must come from a shape."""
        self.dim, self.size, self._ndim = groups.dim, groups.segments, ndim
        self.rows = groups.rows if rows is None else rows
        self.index, self._mask = guides.segment_of_each(self.rows), guides.mask
        self.gather = None if guides.gather is None else guides.gather.long()
        if self._mask is not None:
            self.index = torch.where(self._mask, self.index, self.size)
            self.gather = None if self.gather is None else self.gather.masked_fill(~self._mask, 0)

    def along(self, numbers: Tensor) -> Tensor:
        """Numbers with the axes of `weights`, in a shape that broadcasts against the items."""
        return numbers[(..., *[None] * (self._ndim - numbers.dim()))].movedim(0, self.dim)

    @property
    def segments(self) -> Tensor:
        """Of the items, in a shape that broadcasts against them."""
        return self.along(self.index) if self.index.dim() == 1 else self.index

    def unmasked(self, pairs: Tensor, padding: float = 0) -> Tensor:
        return pairs if self._mask is None else pairs.masked_fill(~self.along(self._mask), padding)

    def of_elements(self, elements: Tensor, padding: float = 0) -> Tensor:
        items = elements if self.gather is None else elements.index_select(self.dim, self.gather)
        return self.unmasked(items, padding)

    def of_groups(self, groups: Tensor) -> Tensor:
        groups = groups if self._mask is None else with_spare(groups, self.dim)
        if self.index.dim() == 1:
            return groups.index_select(self.dim, self.index)
        return groups.gather(self.dim, self.index.expand(resized(groups, self.dim, -1)))

    def onto_elements(self, pairs: Tensor) -> Tensor:
        pairs = self.unmasked(pairs)
        if self.gather is None:
            return pairs
        zeros = pairs.new_zeros(resized(pairs, self.dim, self.rows))
        return zeros.scatter_add(self.dim, self.along(self.gather).expand_as(pairs), pairs)

    def _scattered(self, pairs: Tensor, start: float, reduce: str | None) -> Tensor:
        """It starts from a neutral value, since ONNX has no scatter that leaves the start out."""
        index, room = self.segments.expand_as(pairs), self.size if self._mask is None else self.size + 1
        groups = pairs.new_full(resized(pairs, self.dim, room), start)
        if reduce is None:
            groups = groups.scatter_add(self.dim, index, pairs)
        else:
            groups = groups.scatter_reduce(self.dim, index, pairs, reduce)
        return groups if self._mask is None else groups.narrow(self.dim, 0, self.size)

    def total(self, pairs: Tensor) -> Tensor:
        return self._scattered(pairs, 0, None)

    def product(self, pairs: Tensor) -> Tensor:
        return self._scattered(pairs, 1, "prod")

    def largest(self, pairs: Tensor) -> Tensor:
        return self._scattered(pairs, -math.inf if pairs.is_floating_point() else -(2**63), "amax")

    def smallest(self, pairs: Tensor) -> Tensor:
        return self._scattered(pairs, math.inf if pairs.is_floating_point() else 2**63 - 1, "amin")

    def count(self, valid: Tensor | None = None) -> Tensor:
        """The valid items of each segment, in a shape that broadcasts against the result."""
        return self.total(torch.ones_like(self.segments) if valid is None else valid.long())
