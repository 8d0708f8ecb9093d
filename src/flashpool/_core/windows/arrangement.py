"""Views an array so that its pooled axes come last, in the order in which they lie in memory.

Kernels know two layouts: planes, and planes with channels last. Nearly any array is one of those once its
axes are sorted by stride. With P for a pooled axis and u for another, outermost in memory first:

    u u P P      planes, as it is
    P P u        the last axis is the channels
    P u u        so are the last two, as one
    P u P        three axes of windows, of which the middle one has a kernel of 1
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from flashpool._core.forms import Form
from flashpool._core.geometry import statically_true


class Arrangement(NamedTuple):
    """Each axis of the view is a group of the array's axes, which follow each other in memory."""

    groups: tuple[tuple[int, ...], ...]
    rank: int  # so many of the last groups have windows
    # These follow from the groups. Every call needs them, so they are worked out once.
    order: tuple[int, ...]
    inverse: tuple[int, ...]
    merges: bool

    @staticmethod
    def of(groups: tuple[tuple[int, ...], ...], rank: int) -> "Arrangement":
        order = tuple([axis for group in groups for axis in group])
        inverse = tuple([order.index(axis) for axis in range(len(order))])
        return Arrangement(groups, rank, order, inverse, len(groups) < len(order))

    @property
    def changes_nothing(self) -> bool:
        return self.groups == tuple([(axis,) for axis in range(len(self.groups))])

    def view(self, form: Form) -> Form:
        shape = tuple([math.prod([form.shape[axis] for axis in group]) for group in self.groups])
        strides = tuple([form.strides[group[-1]] for group in self.groups]) if form.strides else ()
        return Form(shape, form.dtype, form.device, strides)

    def unmerged(self, pooled: Sequence[int], shape: Sequence[int]) -> list[int]:
        """The shape of a view's result with its groups taken apart, given the shape of the array."""
        pairs = zip(self.groups, pooled, strict=True)
        return [size if len(group) == 1 else shape[axis] for group, size in pairs for axis in group]


def arrange(input: Form, mask: Form | None, pooled: Sequence[int], keeps_order: bool) -> Arrangement:
    """With `keeps_order`, pooled axes never pass each other, which would change the first of equals."""
    order = _in_memory(input)
    if keeps_order and [axis for axis in order if axis in pooled] != sorted(pooled):
        order = list(range(input.ndim))
    pooled = pooled or order[-1:]
    ones = [
        axis for axis in range(input.ndim) if axis not in pooled and statically_true(input.shape[axis] == 1)
    ]
    order = [axis for axis in order if axis not in ones]
    first = min([order.index(axis) for axis in pooled])
    leading = order[:first]
    groups: list[tuple[int, ...]] = [(order[first],)]
    for axis in order[first + 1 :]:
        outer = groups[-1][-1]
        is_free = axis not in pooled and outer not in pooled
        if is_free and _adjoin(input, outer, axis) and (mask is None or _adjoin(mask, outer, axis)):
            groups[-1] += (axis,)
        else:
            groups.append((axis,))
    leading = sorted(leading + ones) if leading == sorted(leading) else ones + leading
    planes: list[tuple[int, ...]] = [(axis,) for axis in leading]
    channels = [] if groups[-1][0] in pooled else [groups.pop()]
    while len(groups) > 3:  # The view then has gaps, and its result another order.
        planes.append(next(group for group in groups if group[0] not in pooled))
        groups.remove(planes[-1])
    return Arrangement.of(tuple(planes + channels + groups), len(groups))


def _in_memory(input: Form) -> list[int]:
    """The axes, outermost first. One whose stride says nothing, as an expanded one's, keeps its place."""
    order = list(range(input.ndim))
    if not input.strides or any(statically_true(size == 0) for size in input.shape):
        return order
    places = [axis for axis in order if input.shape[axis] != 1 and input.strides[axis] != 0]
    ranked: list[int] = []
    for axis in places:  # Dynamo cannot sort by symbols.
        outer = [other for other in ranked if abs(input.strides[other]) >= abs(input.strides[axis])]
        ranked.insert(len(outer), axis)
    for place, axis in zip(places, ranked, strict=True):
        order[place] = axis
    return order


def _adjoin(form: Form, outer: int, inner: int) -> bool:
    """Whether two axes can be viewed as one. A mask must be broadcast along both or along neither."""
    if not form.strides:
        return False
    lacks = [statically_true(form.shape[axis] == 1) for axis in (outer, inner)]
    if any(lacks):
        return all(lacks)
    return statically_true(form.strides[outer] == form.strides[inner] * form.shape[inner])
