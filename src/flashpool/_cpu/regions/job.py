"""What every kernel for regions is told, and what it knows of a box."""

import functools
import math
import operator
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import larger, smaller
from flashpool._core.regions import RegionProblem, coordinate_dtype
from flashpool._jit.values import Operand, Value, where


class RegionJob(NamedTuple):
    """A problem as a kernel's arguments. Every number is read at run time, so no size causes a compile."""

    dtype: DType
    selects: bool
    boxes: Operand
    images: Operand
    channels: Operand
    sizes: tuple[Operand, ...]
    bins: tuple[Operand, ...]
    scale: Operand
    samples: Operand
    aligned: Operand
    # Boxes are sorted by their image, then by their height, and then by the band of rows in which they start.
    heights: Operand  # class `n` is up to 2^n rows tall, except that the last takes any
    bands: Operand

    @staticmethod
    def of(problem: RegionProblem, by_height: bool) -> "RegionJob":
        regions = problem.regions
        images, channels, *sizes = regions.shape
        return RegionJob(
            problem.dtype,
            problem.reduction.selects,
            problem.boxes,
            images,
            channels,
            tuple(sizes),
            tuple(regions.bins),
            float(regions.scale),
            regions.samples,
            int(regions.aligned),
            (sizes[0] - 1).bit_length() + 1 if by_height else 1,
            smaller(sizes[0], problem.boxes // images + 1),
        )

    @property
    def lane(self) -> DType:
        """What coordinates, weights and sums are computed in."""
        return coordinate_dtype(self.dtype)

    @property
    def plane(self) -> Operand:
        return math.prod(self.sizes)

    @property
    def grid(self) -> Operand:
        """The bins of one box."""
        return math.prod(self.bins)


def pitches_of(lengths: tuple[Operand, ...], innermost: Operand = 1) -> tuple[Operand, ...]:
    """The step along each axis of a dense block, whose neighbours in a row are `innermost` apart."""
    return tuple(math.prod(lengths[axis + 1 :], start=innermost) for axis in range(len(lengths)))


def offset_of(position: tuple[Operand, ...], pitches: tuple[Operand, ...]) -> Operand:
    return sum(index * pitch for index, pitch in zip(position, pitches, strict=True))


class Footprint(NamedTuple):
    """The pixels from `low` up to `high` along each axis."""

    low: tuple[Value, ...]
    high: tuple[Value, ...]

    @property
    def lengths(self) -> tuple[Value, ...]:
        return tuple(map(operator.sub, self.high, self.low))

    @property
    def area(self) -> Value:
        return functools.reduce(operator.mul, self.lengths)

    def meets(self, other: "Footprint") -> Value:
        pairs = zip(map(larger, self.low, other.low), map(smaller, self.high, other.high), strict=True)
        return functools.reduce(operator.and_, [low < high for low, high in pairs])

    def around(self, other: "Footprint") -> "Footprint":
        """The smallest footprint that holds both. An empty one takes no room."""
        both = Footprint(tuple(map(smaller, self.low, other.low)), tuple(map(larger, self.high, other.high)))
        return other.unless(self.area != 0, self.unless(other.area != 0, both))

    def unless(self, condition: Value, other: "Footprint") -> "Footprint":
        choose = functools.partial(where, condition)
        return Footprint(tuple(map(choose, other.low, self.low)), tuple(map(choose, other.high, self.high)))


class Side(NamedTuple):
    """A box along one axis, in the map's coordinates."""

    start: Value
    bin_length: Value
    samples: Value  # in each bin. It is 0 if the box covers nothing


class Box(NamedTuple):
    row: Value  # in the caller's tensor, and so in the result
    image: Value
    sides: tuple[Side, ...]
    footprint: Footprint  # holds every pixel that the box reads
