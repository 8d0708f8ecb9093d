"""Which taps of a window count, and how much: the `footprint` and the `weights` of `pool`.

Both are constants of a call, so they are held as tuples, from which kernels are given tables. While a graph
is being traced their values are not known, and they are 1-D tensors until its operator runs.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from flashpool._core.arguments import Reader
from flashpool._core.geometry import Axis
from flashpool._core.reductions import Mean, Reduction, Sum, Variance


class TapArguments(NamedTuple):
    """The two arguments as the engine hands them over. Each vector is a list, or a tensor in a graph."""

    shape: Any  # of the footprint
    footprint: Any  # in row-major order
    weights: Any  # a vector or None for each axis

    def kernel_size(self, reader: Reader, given: Any) -> Any:
        """What was given, with the size of the footprint or the weights for what was not."""
        if self.shape is None and self.weights is None:
            return given
        name, sizes = "footprint", self.shape
        if sizes is None:
            name, sizes = "weights", [1 if vector is None else len(vector) for vector in self.weights]
        if not 1 <= len(sizes) <= 3 or any(size == 0 for size in sizes):
            raise ValueError(
                f"{reader.function}: {name} has the sizes {tuple(sizes)}, but it must have 1 to 3 axes, "
                "and none may be empty"
            )
        is_one = given is not None and not isinstance(given, (tuple, list))
        return sizes if given is None else [given] * len(sizes) if is_one else given

    def check_sizes(self, reader: Reader, kernel: Sequence[int]) -> None:
        if self.shape is None and self.weights is None:  # The kernel may then hold traced sizes.
            return
        needed = f"but the windows have the size {tuple(kernel)}"
        if self.shape is not None and tuple(self.shape) != tuple(kernel):
            raise ValueError(f"{reader.function}: footprint has shape {tuple(self.shape)}, {needed}")
        if self.weights is not None:
            lengths = tuple([None if vector is None else len(vector) for vector in self.weights])
            pairs = zip(lengths, kernel, strict=False)
            if len(lengths) != len(kernel) or any(own is not None and own != size for own, size in pairs):
                raise ValueError(f"{reader.function}: weights has vectors of the lengths {lengths}, {needed}")

    def is_weighted(self, axis: int) -> bool:
        return self.weights is not None and self.weights[axis] is not None

    def footprint_along(self, axes: Sequence[int | None]) -> Any:
        """With its axes in this order. None is a new one, and those that are left out have one tap."""
        if self.footprint is None:
            return None
        kept = [axis for axis in axes if axis is not None]
        order = kept + [axis for axis in range(len(self.shape)) if axis not in kept]
        if not isinstance(self.footprint, list):
            return self.footprint.reshape(self.shape).permute(order).flatten()
        if all(tap == 1 for tap in self.footprint):
            return None
        steps = [math.prod(self.shape[axis + 1 :]) for axis in order]
        offsets = [range(0, self.shape[axis] * step, step) for axis, step in zip(order, steps, strict=True)]
        return tuple([self.footprint[sum(each)] for each in itertools.product(*offsets)])

    def weights_along(self, axes: Sequence[int | None], kernel: Sequence[int]) -> Any:
        """The vectors of these axes, one after the other."""
        vectors = [
            self.weights[axis] if axis is not None and self.is_weighted(axis) else None for axis in axes
        ]
        given = [vector for vector in vectors if vector is not None]
        if not given:
            return None
        is_known = isinstance(given[0], list)
        joined, start = [1.0] * sum(kernel) if is_known else given[0].new_ones(sum(kernel)), 0
        for vector, size in zip(vectors, kernel, strict=True):
            if vector is not None:
                joined[start : start + size] = vector
            start += size
        return tuple(joined) if is_known else joined


def is_known(taps: Any) -> bool:
    return isinstance(taps, tuple)


def check_reduction(function: str, reduction: Reduction) -> None:
    """Of a call that has weights."""
    if not isinstance(reduction, (Sum, Mean, Variance)):
        raise ValueError(
            f"{function}: weights go with 'sum', 'mean', 'var' and 'std', not {reduction.name!r}"
        )
    if isinstance(reduction, Variance) and reduction.correction:
        raise ValueError(f"{function}: correction is {reduction.correction}, but with weights it must be 0")


def check_values(
    function: str, reduction: Reduction, kernel: Sequence[int], footprint: Any, weights: Any
) -> None:
    """An operator may be handed anything, so this checks their lengths too."""
    if weights is not None:
        check_reduction(function, reduction)
    for name, taps, length in ("footprint", footprint, math.prod(kernel)), ("weights", weights, sum(kernel)):
        if is_known(taps) and len(taps) != length:
            raise ValueError(f"{function}: {name} has {len(taps)} entries, but the windows need {length}")
    if is_known(footprint):
        if wrong := [tap for tap in footprint if tap not in (0, 1)]:
            raise ValueError(
                f"{function}: footprint holds {wrong[0]}, but it must hold only True and False, or 1 and 0"
            )
        if not any(footprint):
            raise ValueError(f"{function}: footprint holds no True, so no element would count")
    for weight in weights if is_known(weights) else ():
        if not -math.inf < weight < math.inf:
            raise ValueError(f"{function}: weights holds {weight}, but each weight must be finite")
        if weight < 0 and not isinstance(reduction, Sum):
            raise ValueError(f"{function}: weights holds {weight}, but only a sum's may be negative")


def vectors_of(weights: Any, kernel: Sequence[int]) -> list[Any]:
    """Undoes `weights_along`."""
    return [weights[sum(kernel[:axis]) : sum(kernel[: axis + 1])] for axis in range(len(kernel))]


def may_miss(axes: Sequence[Axis], footprint: Sequence[bool]) -> bool:
    """Whether a window may have padding at all its footprint's taps. It has not if one tap is always real."""
    always = [range(axis.real_taps(0)[0], axis.real_taps(axis.outputs - 1)[1]) for axis in axes]
    taps = itertools.product(*[range(axis.kernel) for axis in axes])
    return not any(
        counts and all(tap in real for tap, real in zip(place, always, strict=True))
        for counts, place in zip(footprint, taps, strict=True)
    )
