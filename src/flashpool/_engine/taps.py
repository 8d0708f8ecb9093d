"""Takes a footprint and weights as users hold them: lists, NumPy arrays or tensors, whatever the input is."""

from typing import Any

import numpy

from flashpool._core.arguments import describe
from flashpool._engine.library import Library

NO_TAPS = None, None, None


def tap_arguments(library: Library, footprint: Any, weights: Any) -> tuple[Any, Any, Any]:
    """The fields of `TapArguments`."""
    traced = library.traced_constants([footprint, *_vectors(weights)])
    footprint, *vectors = traced or _arrays(footprint, weights)
    _check_vectors(vectors, weights)
    flat, *lists = [
        None if each is None else each.reshape(-1) if traced else each.ravel().tolist()
        for each in (footprint, *vectors)
    ]
    return None if footprint is None else tuple(footprint.shape), flat, None if weights is None else lists


def as_lists(footprint: Any, weights: Any) -> tuple[Any, Any]:
    """The same arguments in Python's own types."""
    footprint, *vectors = _arrays(footprint, weights)
    _check_vectors(vectors, weights)
    footprint, *lists = [None if each is None else each.tolist() for each in (footprint, *vectors)]
    return footprint, None if weights is None else lists


def _vectors(weights: Any) -> list[Any]:
    """One vector by itself stands for the only axis. A matrix is not read as one for each axis."""
    if not isinstance(weights, (tuple, list)):
        return [] if weights is None else [weights]
    is_one = len(weights) > 0 and all(isinstance(each, (int, float, numpy.generic)) for each in weights)
    return [weights] if is_one else list(weights)


def _check_vectors(vectors: list[Any], weights: Any) -> None:
    if any(each is not None and each.ndim != 1 for each in vectors):
        rule = "it must hold a vector, or None, for each pooled axis"
        raise ValueError(f"pool: weights is {describe(weights)}, but {rule}")


def _arrays(footprint: Any, weights: Any) -> list[Any]:
    return [_known("footprint", footprint), *[_known("weights", each) for each in _vectors(weights)]]


def _known(name: str, value: Any) -> Any:
    if value is None:
        return None
    try:
        # A tensor may be on another device, or of a dtype that NumPy lacks.
        array = numpy.asarray(value.tolist() if hasattr(value, "detach") else value)
    except ValueError:
        raise ValueError(f"pool: {name} is {describe(value)}, but its rows must be of one length") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"pool: {name} is {describe(value)}, but it must hold real numbers or bools")
    return array if name == "footprint" and array.dtype.kind == "b" else array.astype(float)
