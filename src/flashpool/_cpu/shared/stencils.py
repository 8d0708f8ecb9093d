"""A footprint and weights as the CPU kernels take them: over three axes, and mirrored for backward."""

import math
from typing import Any, NamedTuple

import numpy

from flashpool._core.reductions import Sum
from flashpool._core.replay import pinned
from flashpool._core.windows.problem import WindowProblem
from flashpool._core.windows.taps import vectors_of


class Stencil(NamedTuple):
    footprint: Any  # bools in the shape of the window, or None
    vectors: list[Any] | None  # the weights along each axis
    modes: tuple[str | None, ...] = (None,) * 3  # of each axis's padding, if the kernel is to fill it in

    @staticmethod
    def of(problem: WindowProblem, backward: bool = False) -> "Stencil":
        kernel, way = [int(axis.kernel) for axis in problem.axes], -1 if backward else 1
        footprint = vectors = None
        if problem.footprint is not None:
            footprint = numpy.array(pinned(problem.footprint), bool)[::way].reshape(kernel)
        if problem.weights is not None:
            given = [(1.0,)] * (3 - problem.rank) + vectors_of(
                pinned(problem.weights), kernel[-problem.rank :]
            )
            vectors = [numpy.array(vector, float)[::way] for vector in given]
            if not isinstance(problem.reduction, Sum):  # Only their ratios matter, and these fit any float.
                vectors = [vector / (vector.max() or 1) for vector in vectors]
        return Stencil(footprint, vectors)

    def _contents(self) -> tuple[Any, ...]:
        arrays = [] if self.footprint is None else [self.footprint]
        return self.modes, *((array.shape, array.tobytes()) for array in arrays + (self.vectors or []))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stencil) and self._contents() == other._contents()

    def __hash__(self) -> int:
        return hash(self._contents())

    @property
    def weights(self) -> Any:
        """Of each tap, whether or not it is in the footprint."""
        return 1.0 if self.vectors is None else math.prod(numpy.ix_(*self.vectors))

    def with_channels_as_width(self) -> "Stencil":
        footprint = None if self.footprint is None else self.footprint[0, :, :, None]
        vectors = self.vectors and [*self.vectors[1:], self.vectors[0]]
        return Stencil(footprint, vectors, (*self.modes[1:], None))


def total_weight(problem: WindowProblem) -> float:
    """The divisor of a mean over a whole window."""
    stencil = Stencil.of(problem)
    if stencil.footprint is None:
        return math.prod(float(vector.sum()) for vector in stencil.vectors or ())
    return float((stencil.footprint * stencil.weights).sum())
