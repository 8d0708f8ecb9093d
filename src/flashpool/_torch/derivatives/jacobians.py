"""Applies a reduction's Jacobian over any kind of group, for tangents, higher derivatives and masks.

Every factor is a differentiable call, so autograd can go on to any order.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from flashpool._core.call import Call
from flashpool._core.reductions import Reduction, Sum
from flashpool._core.reductions.base import Jacobian, PairwiseJacobian
from flashpool._torch.decompositions.pairs import Pairs
from flashpool._torch.tensors import widest_float


class Linearization(ABC):
    """A call's derivative at one input. It is the `Grouping` in which a reduction states its Jacobian."""

    def __init__(self, call: Call, input: Any, valid: Tensor | None, like: Tensor) -> None:
        """`input` may be None if the reduction is linear and skips no NaN. `like` has the result's dtype."""
        self.call, self.valid, reduction = call, valid, call.reduction
        if reduction.skip_nan:
            self.valid = ~input.isnan() if valid is None else valid & ~input.isnan()
        self._mask, is_linear = valid, reduction.is_linear
        # The terms of a reduction that is not linear may nearly cancel, as a variance's two do.
        self.dtype = (
            torch.promote_types(like.dtype, torch.float32) if is_linear else widest_float(like.device)
        )
        self._given, self.like = input, like

    @cached_property
    def input(self) -> Any:
        return None if self.call.reduction.is_linear else self._given.to(self.dtype)

    @abstractmethod
    def reduce(self, reduction: Reduction, elements: Tensor, mask: Tensor | None = None) -> Any:
        """Another reduction over the same groups."""

    @abstractmethod
    def spread(self, reduction: Reduction, groups: Tensor, input: Tensor | None = None) -> Any:
        """The gradient of one that leaves no element out. `input` is for one that saves it."""

    @abstractmethod
    def pairs(self) -> Pairs: ...

    @abstractmethod
    def count(self) -> Tensor: ...

    def elements(self) -> Tensor:
        """As `count`, whatever their weights."""
        return self.count()

    @property
    def size(self) -> float:
        raise NotImplementedError("only windows have a size")

    def total(self, elements: Tensor) -> Any:
        return self.reduce(Sum(), elements)

    def result(self) -> Any:
        return self.reduce(replace(self.call.reduction, min_count=0), self.input, self._mask)

    def push_forward(self, tangent: Tensor) -> Tensor:
        """The tangent of the result."""
        return _only(self._enough(), self._push_forward(tangent))

    def _enough(self) -> Tensor | None:
        least = self.call.reduction.min_count
        return self.elements() >= least if least else None

    def _push_forward(self, tangent: Tensor) -> Tensor:
        if isinstance(jacobian := self._jacobian(), PairwiseJacobian):
            pairs = self.pairs()
            return pairs.total(self._sloped(jacobian, pairs, pairs.of_elements(tangent, 0))).to(tangent.dtype)
        linear, terms, stopped = jacobian
        factor = terms[0].weight
        change = _only(self.valid, tangent if factor is None else tangent.to(factor.dtype))
        parts = [_times(weight, self.reduce(linear, _times(slope, change))) for weight, slope in terms]
        return _only(None if stopped is None else ~stopped, reduce(torch.add, parts)).to(tangent.dtype)

    def pull_back(self, gradient: Tensor) -> Tensor:
        """The gradient of the input."""
        if isinstance(jacobian := self._jacobian(), PairwiseJacobian):
            pairs = self.pairs()
            return pairs.onto_elements(self._sloped(jacobian, pairs, pairs.of_groups(gradient))).to(
                gradient.dtype
            )
        linear, terms, stopped = jacobian
        flowing = _both(None if stopped is None else ~stopped, self._enough())
        parts = [
            _along(slope, self.spread(linear, _only(flowing, _times(weight, _only(flowing, gradient)))))
            for weight, slope in terms
        ]
        return _only(self.valid, reduce(torch.add, parts)).to(gradient.dtype)

    def _filled(self, input: Tensor) -> Tensor:
        return (
            input if self.valid is None else torch.where(self.valid, input, self.call.reduction.neutral or 0)
        )

    def _jacobian(self) -> Jacobian | PairwiseJacobian:
        return self.call.reduction.jacobian(self, None if self.input is None else self._filled(self.input))

    def _sloped(self, jacobian: PairwiseJacobian, pairs: Pairs, changes: Tensor) -> Tensor:
        """Each pair's slope times its change, and 0 for a pair that does not count."""
        valid = torch.ones_like(self.input, dtype=torch.bool) if self.valid is None else self.valid
        counts = pairs.of_elements(valid.expand_as(self.input), False)
        if (enough := self._enough()) is not None:
            counts = counts & pairs.of_groups(enough)
        elements, results = pairs.of_elements(self.input, 0), pairs.of_groups(self.result())
        return _only(
            counts, jacobian.slope(_only(counts, elements), _only(counts, results)) * _only(counts, changes)
        )


def _only(kept: Tensor | None, tensor: Any) -> Tensor:
    """Zero elsewhere. A product would let a NaN through."""
    return tensor if kept is None else torch.where(kept, tensor, 0)


def _both(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    return left if right is None else right if left is None else left & right


def _times(factor: Tensor | None, tensor: Tensor) -> Tensor:
    return tensor if factor is None else factor * tensor


def _along(slope: Tensor | None, share: Tensor) -> Tensor:
    """An element that no group gives a share has no gradient, even if its slope is infinite."""
    return share if slope is None else _only(slope.isfinite() | (share != 0), slope) * share
