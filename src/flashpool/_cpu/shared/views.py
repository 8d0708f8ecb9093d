"""Where the elements of an input lie if it is a view, so that kernels can read it without a copy.

Only the innermost dimension must be dense: the width, or with channels last the channels. For example,
`x[:, :2]` of a tensor with four channels has its planes in groups of two:

    | plane | plane | . . . | . . . | plane | plane | . . . | . . . |
    <-image->
    <------------- outer ----------->
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flashpool._core.forms import Layout
from flashpool._core.geometry import Index
from flashpool._core.windows.problem import WindowProblem
from flashpool._jit.launch import Fixed

WIDEST_GAP = 4
MOST_IMAGES = 2**31
"""Some kernels hold an image's number in a 32-bit lane."""


class View(NamedTuple):
    """Distances in elements. Images come in groups of `group`, which lie `outer` apart."""

    group: Index
    outer: Index
    image: Index
    level: Index
    row: Index
    pixel: Index
    length: Index  # from the first element to just past the last

    @staticmethod
    def of(problem: WindowProblem, strides: Sequence[int]) -> "View | None":
        """`strides` has one entry for each of `problem.planes`, then three. None if no kernel reads it."""
        if any(stride < 0 for stride in strides):
            return None
        sizes = [*problem.planes, *(axis.size for axis in problem.axes)]
        length = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        *images, level, row, pixel = zip(sizes, strides, strict=True)
        channels, step = images.pop() if problem.layout is Layout.CHANNELS_LAST else (1, 1)
        # The stride of a dimension of size 1 means nothing, so it is given the one that leaves no gap.
        steps, dense = [], channels
        for size, stride in (pixel, row, level):
            steps.append(stride if size > 1 else dense)
            dense = steps[-1] * size
        is_dense_inside = step == 1 if channels > 1 else _starts_dense(pixel, row, level)
        # A global pool can afford to read a few elements that it does not need, as those of `x[..., ::2]`.
        has_gaps = (
            channels == 1
            and problem.output_plane == 1
            and 1 < steps[0] <= WIDEST_GAP
            and not problem.fractional
        )
        groups = merged(images)
        if (
            not (is_dense_inside or has_gaps)
            or len(groups) > 2
            or problem.batch * problem.channels >= MOST_IMAGES
        ):
            return None
        (_, outer), (group, image) = [(1, 0), (1, 0), *groups][-2:]
        return View(
            group,
            outer,
            image,
            steps[2],
            steps[1],
            steps[0] if channels > 1 or has_gaps else Fixed(1),
            length,
        )

    def start(self, image: Index) -> Index:
        group = image // self.group
        return group * self.outer + (image - group * self.group) * self.image

    def offset(self, image: Index, level: Index, row: Index, column: Index) -> Index:
        return self.start(image) + level * self.level + row * self.row + column * self.pixel


def ways_to_read(
    problem: WindowProblem, strides: Sequence[int], in_order: bool
) -> Iterator[tuple[WindowProblem, View]]:
    """Problems with the same results as this one, each with a view that reads an input of these strides.

    `in_order` says that the elements of a window must keep their numbers, as they must for winners.
    """
    planes, spatial = (
        strides[: len(problem.planes)],
        (0,) * (3 - problem.rank) + tuple(strides[len(problem.planes) :]),
    )
    layouts = [problem.layout]
    if problem.output_plane == 1 and not problem.fractional:
        # One result for each plane lies the same in both layouts, and does not care which axis is which.
        layouts += [layout for layout in Layout if layout is not problem.layout and problem.channels > 1]
        # If the channels are dense, lanes along them waste nothing.
        if strides[len(planes) - 1] == 1:
            layouts.sort(key=lambda layout: layout is not Layout.CHANNELS_LAST)
        if not in_order:
            pairs = sorted(
                zip(spatial, problem.axes, strict=True), key=lambda pair: (pair[1].size > 1, -pair[0])
            )
            spatial, axes = zip(*pairs, strict=True)
            problem = problem._replace(axes=axes)
    for layout in layouts:
        restated = (
            problem if layout is problem.layout else problem._replace(layout=layout, result_layout=layout)
        )
        if view := View.of(restated, (*planes, *spatial)):
            yield restated, view


def _starts_dense(*dimensions: tuple[int, int]) -> bool:
    return next((stride == 1 for size, stride in dimensions if size > 1), True)


def merged(dimensions: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """The same sizes and strides in the fewest dimensions."""
    fewest: list[tuple[int, int]] = []
    for size, stride in dimensions:
        if size > 1 and fewest and fewest[-1][1] == size * stride:
            fewest[-1] = fewest[-1][0] * size, stride
        elif size > 1:
            fewest.append((size, stride))
    return fewest
