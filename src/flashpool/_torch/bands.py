"""The backward pass of a call with a padding mode, a band of windows at a time.

A band is an ordinary call on its own stretch of the padded input, and its gradient is added to the elements
that the stretch repeats. So nothing padded is larger than a band, which stays in the cache.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashpool._core.call import Call
from flashpool._core.geometry import ceil_divide
from flashpool._core.windows.border import Border, with_margins
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.problem import WindowProblem
from flashpool._core.windows.winners import WinnerFormat
from flashpool._torch import edges
from flashpool._torch.decompositions.windows import pack, unpack
from flashpool._torch.operators import launcher_for, on_operands
from flashpool._torch.rules import Operands
from flashpool._torch.schemas import as_tuple, map_constants
from flashpool._torch.tensors import TORCH_DTYPES, check_operand

BAND_BYTES = 4 * 2**20
WINDOWS_PER_BAND = 4
"""A band is at least as long as so many windows side by side, or it would be mostly overlap."""


class _Planes(NamedTuple):
    """Some planes of each tensor."""

    gradient: Tensor
    saved: Any
    valid: Any
    result: Tensor


def backward(call: Call, operands: Operands) -> Tensor:
    call = map_constants(call, as_tuple)
    problem = Operation.BACKWARD.resolve(on_operands(call, operands))
    slots, (result_slot,) = Operation.BACKWARD.slots(problem)
    for tensor, slot in zip([each for each in operands if each is not None], slots, strict=True):
        dtypes = [TORCH_DTYPES[slot.dtype]]
        check_operand(call.function, slot.operand.name, tensor, slot.shape, dtypes, problem.device)
    gradient, saved, _, valid = [None if each is None else each.detach() for each in operands]
    assert gradient is not None
    result: Tensor = gradient.new_empty_strided(*result_slot[:2])
    with torch.no_grad():
        for part in _groups_of_planes(call, problem):
            mask = None if valid is None else valid[tuple(map(_unless_broadcast, part, valid.shape))]
            planes = _Planes(gradient[part], None if saved is None else saved[part], mask, result[part])
            _in_bands(call, problem, planes)
    return result


def _unless_broadcast(part: slice, size: int) -> slice:
    return slice(None) if size == 1 else part


def _most_elements(problem: WindowProblem) -> int:
    """On an accelerator each launch costs more than a cache could save."""
    return BAND_BYTES // problem.dtype.itemsize if problem.device.type == "cpu" else 2**62


def _groups_of_planes(call: Call, problem: WindowProblem) -> Iterator[tuple[slice, ...]]:
    """Each is one run of memory, so channels that come last stay together."""
    elements, most, parts = math.prod(problem.planes) * problem.input_plane, _most_elements(problem), []
    for size in problem.planes[: len(problem.planes) - call.groups.channels_last]:
        if elements <= most:
            break
        elements //= size
        length = max(most // elements, 1)
        parts.append([slice(first, first + length) for first in range(0, size, length)])
    return itertools.product(*parts)


def _in_bands(call: Call, problem: WindowProblem, planes: _Planes) -> None:
    axes = problem.axes[-problem.rank :]
    number = next((number for number, axis in enumerate(axes) if axis.size > 1), 0)
    axis, border = axes[number], problem.border or Border((None,) * len(axes), ((0, 0),) * len(axes))
    level = math.prod(planes.result.shape[: -len(axes)]) * problem.input_plane // axis.size
    length = ceil_divide(
        max(_most_elements(problem) // max(level, 1), WINDOWS_PER_BAND * axis.extent), axis.stride
    )
    if length >= axis.outputs:
        on_padded = Call(call.function, with_margins(call.groups)[0], call.reduction)
        planes.result.copy_(edges.folded(_of_stretch(on_padded, border, planes), border))
        return
    planes.result.zero_()
    for first in range(0, axis.outputs, length):
        _add_band(call, problem, border, planes, number, range(first, min(first + length, axis.outputs)))


def _add_band(
    call: Call, problem: WindowProblem, border: Border, planes: _Planes, number: int, band: range
) -> None:
    """The band has these windows along the pooled axis of this number."""
    axis, dimension = problem.axes[number - problem.rank], len(problem.planes) + number
    start, end = axis.start(band[0]), axis.start(band[-1]) + axis.extent
    low, high = max(start, 0), min(end, axis.size)  # Beyond these is padding that does not count.
    windows, (before, after) = with_margins(call.groups)[0], border.margins[number]
    windows = windows._replace(
        sizes=_with(windows.sizes, number, high - low),
        padding=_with(windows.padding, 2 * number, low - start, end - high),
    )
    planes = planes._replace(gradient=planes.gradient.narrow(dimension, band[0], len(band)))
    if call.reduction.selects:
        own = WinnerFormat.of([*map(windows.sliding_axis, range(problem.rank))], problem.may_be_empty)
        winners = planes.saved.narrow(dimension, band[0], len(band))
        planes = planes._replace(saved=_shifted(winners, problem.winners, own, low * own.weights[number]))
    stretch = border._replace(margins=_with(border.margins, number, (before - low, after - axis.size + high)))
    found = _of_stretch(Call(call.function, windows, call.reduction), stretch, planes)
    found = edges.folded(
        found, Border(_with(border.modes, number, None), _with(border.margins, number, (0, 0)))
    )
    first, size = low - before, planes.result.size(dimension)
    if (count := min(high - before, size) - (real := max(first, 0))) > 0:
        planes.result.narrow(dimension, real, count).add_(found.narrow(dimension, real - first, count))
    edges.add_margins(planes.result, found, dimension, border.modes[number], first)


def _with(entries: Any, first: int, *new: Any) -> tuple[Any, ...]:
    return (*entries[:first], *new, *entries[first + len(new) :])


def _shifted(winners: Tensor, whole: WinnerFormat, own: WinnerFormat, origin: int) -> Tensor:
    """A band counts positions from the start of its stretch."""
    if whole.by_tap:
        return winners
    entries = unpack(whole, winners.clone())
    return pack(own, entries.where(entries == whole.nothing, entries - origin))


def _of_stretch(call: Call, border: Border, planes: _Planes) -> Tensor:
    """The gradient of the stretch that the border makes of the planes. The call is on that stretch."""
    saved, valid, channels_last = planes.saved, planes.valid, call.groups.channels_last
    if saved is not None and not call.reduction.selects:
        saved = edges.padded(saved, border, channels_last)
    if valid is not None:
        valid = edges.padded_mask(valid, planes.result.shape[-call.groups.rank :], border, channels_last)
    operands = planes.gradient, saved, None, valid
    launcher = launcher_for(Operation.BACKWARD, call, operands)
    return launcher(*[each for each in operands if each is not None])[0]  # type: ignore[no-any-return]
