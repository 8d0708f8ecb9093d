"""Reads the arguments by which SciPy describes a filter's window. An error has the type that SciPy's has."""

import functools
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy
from numpy.exceptions import AxisError
from numpy.polynomial import hermite_e

from flashpool._core.arguments import LARGEST_ARGUMENT, Reader
from flashpool._engine import dispatch
from flashpool._fronts.tiles import Halo

MODES = {
    **dict.fromkeys(["reflect", "grid-mirror"], "symmetric"),
    **dict.fromkeys(["constant", "grid-constant"], "constant"),
    "nearest": "replicate",
    "mirror": "reflect",
    **dict.fromkeys(["wrap", "grid-wrap"], "circular"),
}
SMALLEST_SIGMA = 1e-15
"""Up to here an axis is left as it is, whatever the order of the derivative."""


class Neighbourhood(NamedTuple):
    """The elements round each one, as `pool` is told of them. It has one axis at least, and any number."""

    axes: tuple[int, ...]
    sizes: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    modes: tuple[str, ...]
    footprint: Any = None  # an array of bools, unless all would be True
    weights: tuple[Any, ...] | None = None
    is_derivative: bool = False  # its weights have both signs

    @property
    def taps(self) -> int:
        return math.prod(self.sizes) if self.footprint is None else int(numpy.count_nonzero(self.footprint))

    def part(self, numbers: slice, footprint: Any = None) -> "Neighbourhood":
        """Along some of its axes."""
        along = self.axes[numbers], self.sizes[numbers], self.padding[numbers], self.modes[numbers]
        return Neighbourhood(*along, footprint, self.weights and self.weights[numbers], self.is_derivative)

    def mirrored(self) -> "Neighbourhood":
        """That of a dilation."""
        padding = tuple([(after, before) for before, after in self.padding])
        footprint = None if self.footprint is None else numpy.flip(self.footprint)
        return Neighbourhood(self.axes, self.sizes, padding, self.modes, footprint)

    def halos(self, ndim: int, times: int = 1) -> list[Halo]:
        halos = [Halo()] * ndim
        for axis, pair, mode in zip(self.axes, self.padding, self.modes, strict=True):
            halos[axis] = Halo(times * max(pair), mode == "circular")
        return halos


class Footprint(NamedTuple):
    """An array of bools as part of a cache's key."""

    shape: tuple[int, ...]
    taps: bytes

    @staticmethod
    def of(function: str, name: str, value: object) -> "Footprint":
        try:
            array = numpy.asarray(value)
        except ValueError:
            raise ValueError(
                Reader(function).complaint(name, value, "its rows must be of one length")
            ) from None
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{function}: {name} has dtype {array.dtype}, but it must hold bools or numbers")
        return Footprint(array.shape, array.astype(bool, copy=False).tobytes())


def _remembered(read: Callable[..., Neighbourhood]) -> Callable[..., Neighbourhood]:
    """A loop over small tiles would otherwise spend most of its time here."""
    cached = dispatch.cached(read)

    @functools.wraps(read)
    def remembered(*arguments: Any) -> Neighbourhood:
        try:
            hash(arguments)
        except (TypeError, ValueError):
            arguments = tuple(map(_frozen, arguments))
        return cached(*arguments)

    return remembered


def _frozen(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    is_sequence = isinstance(value, Iterable) and not isinstance(value, (str, bytes, Footprint))
    return tuple(map(_frozen, value)) if is_sequence else value


class _Axes(Reader):
    """Reads the arguments that have an entry for each filtered axis."""

    def __init__(self, function: str, ndim: int, axes: Any) -> None:
        super().__init__(function)
        axes = _frozen(axes)
        entries = range(ndim) if axes is None else axes if isinstance(axes, tuple) else (axes,)
        given = [self.whole("axes", axes, axis) for axis in entries]
        if wrong := [axis for axis in given if not -ndim <= axis < ndim]:
            raise AxisError(f"{function}: axis {wrong[0]} is asked for, but the input has {ndim} axes")
        self.axes = [axis % ndim for axis in given]
        if len(set(self.axes)) < len(given):
            raise ValueError(self.complaint("axes", axes, "it may name each axis only once"))

    def whole(self, name: str, argument: Any, value: Any) -> int:
        """3.0 is as good as 3, since the two are one key of the cache."""
        if not isinstance(value, numbers.Real) or value % 1:
            raise TypeError(self.complaint(name, argument, "it takes whole numbers only"))
        return int(value)  # type: ignore[call-overload, no-any-return]

    def each(self, name: str, value: Any, advice: str = "") -> Sequence[Any]:
        value = _frozen(value)
        if not isinstance(value, tuple):
            return [value] * len(self.axes)
        rule = f"it must be a single value or have {len(self.axes)}, one for each filtered axis"
        if any(isinstance(entry, tuple) for entry in value):
            shape = numpy.array(value, object).shape
            raise RuntimeError(f"{self.function}: {name} is an array of shape {shape}, but {rule}{advice}")
        if len(value) != len(self.axes):
            raise RuntimeError(self.complaint(name, value, rule))
        return value

    def lengths(self, size: Any, least: int) -> list[int]:
        """Fractions are dropped, and 0 leaves an axis as it is."""
        takes_footprint = not self.function.endswith(("uniform_filter", "1d"))
        advice = ". To give the window a shape, pass that as footprint=" if takes_footprint else ""
        lengths = [self.real("size", size, each) for each in self.each("size", size, advice)]
        if not all(least <= each <= LARGEST_ARGUMENT for each in lengths):
            raise RuntimeError(self.complaint("size", size, f"it must be from 1 to {LARGEST_ARGUMENT}"))
        return [max(int(each), 1) for each in lengths]

    def modes(self, mode: Any) -> list[str]:
        names = self.each("mode", mode)
        if not all(isinstance(name, str) and name.lower() in MODES for name in names):
            raise RuntimeError(self.complaint("mode", mode, f"the modes are {', '.join(MODES)}"))
        return [MODES[name.lower()] for name in names]

    def neighbourhood(
        self, sizes: Sequence[int], origin: Any, mode: Any, footprint: Any = None, weights: Any = None
    ) -> Neighbourhood:
        origins = [self.whole("origin", origin, each) for each in self.each("origin", origin)]
        padding = [(size // 2 + at, (size - 1) // 2 - at) for size, at in zip(sizes, origins, strict=True)]
        modes = self.modes(mode)
        kept = [number for number, size in enumerate(sizes) if size > 1 or (weights and weights[number])]
        if any(min(padding[number]) < 0 for number in kept):
            rule = f"it must stay inside a window of the size {tuple(sizes)}"
            raise ValueError(self.complaint("origin", origin, rule))
        if not kept:
            is_empty = footprint is not None and not footprint.any()
            return Neighbourhood(
                (-1,), (1,), ((0, 0),), ("replicate",), footprint.ravel() if is_empty else None
            )

        def of_kept(values: Sequence[Any]) -> tuple[Any, ...]:
            return tuple([values[number] for number in kept])

        footprint = None if footprint is None or footprint.all() else footprint.reshape(of_kept(sizes))
        weights = weights and of_kept(weights)
        return Neighbourhood(
            of_kept(self.axes), of_kept(sizes), of_kept(padding), of_kept(modes), footprint, weights
        )

    def shaped(self, name: str, footprint: Footprint, origin: Any, mode: Any) -> Neighbourhood:
        """A footprint's axes are in the input's order, whatever the order of `axes`."""
        if len(footprint.shape) != len(self.axes) or not footprint.taps:
            rank = len(footprint.shape)
            last = tuple(sorted(self.axes)[-rank:])
            advice = f". Name the axes that it spans, as in axes={last}" if 0 < rank < len(self.axes) else ""
            raise RuntimeError(
                f"{self.function}: {name} has shape {footprint.shape}, but it must have {len(self.axes)} "
                f"axes, one for each filtered axis, and none may be empty{advice}"
            )
        taps = numpy.frombuffer(footprint.taps, numpy.uint8).reshape(footprint.shape) != 0
        taps = taps.transpose([sorted(self.axes).index(axis) for axis in self.axes])
        return self.neighbourhood(taps.shape, origin, mode, taps)


def flat_footprint(function: str, size: Any, footprint: Any, structure: Any = None) -> Footprint | None:
    """The footprint that a filter is given, if any. A structure stands for one if its heights are all 0."""
    if footprint is not None:
        if size is not None:
            warnings.warn(f"{function}: size has no effect beside a footprint", UserWarning, stacklevel=4)
        footprint = Footprint.of(function, "footprint", footprint)
    if structure is None:
        return footprint  # type: ignore[no-any-return]
    heights = Footprint.of(function, "structure", structure)
    footprint = footprint or Footprint(heights.shape, b"\1" * len(heights.taps))
    if footprint.shape != heights.shape:
        raise RuntimeError(
            f"{function}: structure has shape {heights.shape}, but footprint {footprint.shape}"
        )
    if any(map(min, footprint.taps, heights.taps)):
        raise NotImplementedError(
            f"{function}: structure holds heights other than 0, but only a flat one is supported. "
            "To give a window a shape, pass it as footprint"
        )
    return footprint  # type: ignore[no-any-return]


@_remembered
def window(
    function: str, ndim: int, axes: Any, size: Any, footprint: Any, origin: Any, mode: Any, least: int = 0
) -> Neighbourhood:
    """Of a filter whose taps all count alike. `least` is the smallest size that it takes."""
    reader = _Axes(function, ndim, axes)
    if footprint is None:
        if size is None:
            raise RuntimeError(f"{function}: it needs a size or a footprint")
        return reader.neighbourhood(reader.lengths(size, least), origin, mode)
    if not any(footprint.taps):
        raise ValueError(f"{function}: footprint holds no True, so no element would count")
    if not least and all(footprint.taps) and len(footprint.shape) == len(reader.axes):
        return reader.neighbourhood(footprint.shape, origin, mode)  # It stands for a size, as in SciPy.
    return reader.shaped("footprint", footprint, origin, mode)


@_remembered
def structuring_element(function: str, ndim: int, axes: Any, structure: Any, origin: Any) -> Neighbourhood:
    """Of binary morphology. The default is an element and those that share a face with it."""
    reader = _Axes(function, ndim, axes)
    if structure is None:
        steps = abs(numpy.indices([3] * len(reader.axes)) - 1).sum(0)
        structure = Footprint.of(function, "structure", steps <= 1)
    return reader.shaped("structure", structure, origin, "constant")


@_remembered
def gaussian(
    function: str, ndim: int, axes: Any, sigma: Any, order: Any, truncate: Any, radius: Any, mode: Any
) -> Neighbourhood:
    reader = _Axes(function, ndim, axes)
    sigmas = [reader.real("sigma", sigma, each) for each in reader.each("sigma", sigma)]
    if not all(0 <= each < math.inf for each in sigmas):
        raise ValueError(reader.complaint("sigma", sigma, "it must be finite and at least 0"))
    orders = [reader.whole("order", order, each) for each in reader.each("order", order)]
    if min(orders, default=0) < 0:
        raise ValueError(reader.complaint("order", order, "it cannot be negative"))
    radii = [
        _radius(reader, given, reader.real("truncate", truncate, truncate) * width)
        for given, width in zip(reader.each("radius", radius), sigmas, strict=True)
    ]
    weights = tuple(map(_bell, sigmas, orders, radii))
    found = reader.neighbourhood([len(each) or 1 for each in weights], 0, mode, weights=weights)
    return found._replace(
        is_derivative=any(each and vector for each, vector in zip(orders, weights, strict=True))
    )


def _radius(reader: Reader, given: Any, reach: float) -> int:
    if given is None:
        if not 0 <= reach < LARGEST_ARGUMENT // 2:
            raise ValueError(f"{reader.function}: truncate times sigma is {reach}, which is no radius")
        return int(reach + 0.5)
    if not isinstance(given, numbers.Real) or given % 1 or not 0 <= float(given) < LARGEST_ARGUMENT // 2:
        raise ValueError(reader.complaint("radius", given, "it must be a whole number, and at least 0"))
    return int(float(given))


def _bell(sigma: float, order: int, radius: int) -> tuple[float, ...]:
    """The weights of a Gaussian, or of its derivative, which is the bell times a Hermite polynomial."""
    if sigma <= SMALLEST_SIGMA:
        return ()
    places = numpy.arange(-radius, radius + 1) / sigma
    bell = numpy.exp(-0.5 * places**2)
    factor = hermite_e.hermeval(places, [0] * order + [1]) / sigma**order
    return tuple((bell / bell.sum() * factor).tolist())
