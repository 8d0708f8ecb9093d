"""A reduction that is written over the elements of each group, listed in full, serves every kind of group.

A *pair* is a group and one of its elements. Listing them takes as much memory as unfolding does.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from flashpool._core import reductions
from flashpool._core.reductions import Reduction
from flashpool._torch.decompositions import geometry
from flashpool._torch.decompositions.geometry import Window
from flashpool._torch.tensors import widest_float


class Pairs(Protocol):
    def of_elements(self, elements: Tensor, padding: float) -> Tensor:
        """The element of each pair."""

    def of_groups(self, groups: Tensor) -> Tensor:
        """The value of each pair's group, in a shape that broadcasts against the pairs."""

    def onto_elements(self, pairs: Tensor) -> Tensor:
        """The total of each element's pairs. Those on padding must be 0."""

    # These give a value for each group.

    def total(self, pairs: Tensor) -> Tensor: ...

    def product(self, pairs: Tensor) -> Tensor: ...

    def largest(self, pairs: Tensor) -> Tensor: ...


Decomposition: TypeAlias = Callable[[Pairs, Tensor], Tensor]
"""Takes the element of each pair, which is the reduction's `neutral` if it does not count."""

PAIRWISE: dict[type[Reduction], Decomposition] = {}


def decomposes(reduction: type[Reduction]) -> Callable[[Decomposition], Decomposition]:
    assert reduction.neutral is not None, "it stands for the padding, and for what does not count"
    return lambda decomposition: PAIRWISE.setdefault(reduction, decomposition)


def reduce_pairs(
    reduction: Any, pairs: Pairs, input: Tensor, valid: Tensor | None, too_few: Tensor | None
) -> Tensor:
    """Groups with `too_few` elements lose them, or their gradient of 0 would become NaN beside a NaN."""
    if input.is_floating_point() or not reduction.keeps_integers:
        input = input.to(widest_float(input.device))
    input = input if valid is None else input.masked_fill(~valid, reduction.neutral)
    elements = pairs.of_elements(input, reduction.neutral)
    elements = (
        elements if too_few is None else elements.masked_fill(pairs.of_groups(too_few), reduction.neutral)
    )
    return PAIRWISE[type(reduction)](pairs, elements)


class WindowPairs:
    """The pairs have the shape of the result, and then a dimension for the taps."""

    def __init__(self, input: Tensor, window: Window, footprint: Tensor | None = None) -> None:
        self._rank = rank = len(window.kernel)
        self._sizes = geometry.sizes_of(input, rank)
        indices = torch.zeros([], dtype=torch.int64, device=input.device)
        real = torch.ones([], dtype=torch.bool, device=input.device)
        for axis, size in enumerate(self._sizes):
            positions = geometry.sliding_positions(window, axis, size, input.device)
            # All the dimensions that count windows come before those that count taps.
            apart = (slice(None), *[None] * (rank - 1), slice(None), *[None] * (rank - 1 - axis))
            positions = positions[apart]
            inside = (positions >= 0) & (positions < size)
            indices, real = indices * size + positions.masked_fill(~inside, 0), real & inside
        # For each window, a row with the index of each tap in its plane, and one that says which count.
        self.indices, self.real = indices.flatten(rank), real.flatten(rank)
        if footprint is not None:
            self.real = self.real & (footprint.to(input.device) != 0)

    def of_elements(self, elements: Tensor, padding: float) -> Tensor:
        return elements.flatten(elements.dim() - self._rank)[..., self.indices].masked_fill(
            ~self.real, padding
        )

    def of_groups(self, groups: Tensor) -> Tensor:
        return groups.unsqueeze(-1)

    def onto_elements(self, pairs: Tensor) -> Tensor:
        rows = pairs.flatten(-self._rank - 1)
        zeros = rows.new_zeros(*rows.shape[:-1], *self._sizes).flatten(-self._rank)
        return zeros.index_add(-1, self.indices.flatten(), rows).unflatten(-1, self._sizes)  # type: ignore[no-any-return]

    def total(self, pairs: Tensor) -> Tensor:
        return pairs.sum(-1)

    def product(self, pairs: Tensor) -> Tensor:
        return pairs.prod(-1)

    def largest(self, pairs: Tensor) -> Tensor:
        return pairs.amax(-1)


@decomposes(reductions.Product)
def _product(pairs: Pairs, elements: Tensor) -> Tensor:
    return pairs.product(elements)


@decomposes(reductions.LogSumExp)
def _logsumexp(pairs: Pairs, elements: Tensor) -> Tensor:
    shift = pairs.largest(elements.detach())
    shift = torch.where(shift.abs() < torch.inf, shift, 0)
    return pairs.total((elements - pairs.of_groups(shift)).exp()).log() + shift
