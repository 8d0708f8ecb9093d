"""A reduction over windows, as every strategy takes it, and the changes of view that simplify it."""

import math
from typing import NamedTuple, Self

from flashpool._core.dtypes import DType
from flashpool._core.forms import Layout
from flashpool._core.geometry import UNIT, Axis, Index, Kind
from flashpool._core.reductions import Mean
from flashpool._core.windows.operands import INPUT, VALID
from flashpool._core.windows.problem import WindowProblem
from flashpool._cpu.reducers import Reducer
from flashpool._cpu.shared.axes import AxisWindows, Congruence, Counting
from flashpool._cpu.shared.stencils import total_weight
from flashpool._cpu.shared.validity import Broadcasting
from flashpool._cpu.shared.views import View
from flashpool._jit.launch import Fixed, unfixed

CACHE_BYTES = 32 * 2**20
SMALL_TENSOR = 4096
"""Below this many elements a compile would never pay for itself, so kernels take everything at run time."""


class Job(NamedTuple):
    """Tensors are (images, depth, height, width, channels). In the default layout each plane is an image."""

    reducer: Reducer
    axes: tuple[AxisWindows, ...]
    images: Index
    channels: Index
    planar: bool  # the first result is (images, channels, depth, height, width) instead
    position: DType  # holds any position in an image, and what geometry computes from one
    small: bool
    broadcasting: Broadcasting | None = (
        None  # of a mask smaller than the input: the last source, or companion
    )
    view: View | None = None  # where the sources lie, if they are not dense
    may_be_empty: bool = False  # the winners may hold `WinnerFormat.nothing`
    uncached: bool = False  # the tensors are too large to stay in the last-level cache between operators

    @property
    def geometry(self) -> list[Axis]:
        return [windows.axis for windows in self.axes]

    @property
    def source_plane(self) -> Index:
        return math.prod(axis.sources for axis in self.axes)

    @property
    def target_plane(self) -> Index:
        return math.prod(axis.targets for axis in self.axes)

    @property
    def lines(self) -> Index:
        """The rows of targets in all the images."""
        return self.images * self.axes[0].targets * self.axes[1].targets

    @property
    def longest_window(self) -> int:
        """A bound on the sources of one target."""
        return math.prod(windows.longest for windows in self.axes)

    @property
    def pixel(self) -> Index:
        """How far apart two columns of the sources lie."""
        return self.channels if self.view is None else self.view.pixel

    @property
    def has_gaps(self) -> bool:
        """Whether something lies between one pixel's channels and the next one's, as in a channel split."""
        return bool(self.pixel != self.channels)

    @property
    def has_plain_rows(self) -> bool:
        """Whether lanes can run along the width: a row is one channel's elements, with nothing between."""
        is_general = self.small or self.position is not DType.int32
        return bool(self.channels == 1 and not (self.has_gaps or is_general))

    @property
    def backward(self) -> bool:
        return self.axes[-1].backward

    @property
    def is_fractional(self) -> bool:
        return self.axes[-1].axis.kind is Kind.FRACTIONAL

    @property
    def tensors(self) -> int:
        """Fractional windows add a table of their starts."""
        return sum(map(len, self.reducer.signature)) + self.is_fractional

    @property
    def work(self) -> int:
        elements = self.images * self.channels * (self.source_plane + self.target_plane)
        return unfixed(elements * max(self.reducer.lane.itemsize, 2))

    def source_offset(self, image: Index, level: Index, row: Index, column: Index) -> Index:
        if self.view is not None:
            return self.view.offset(image, level, row, column)
        return self._offset(image, level, row, column, [axis.sources for axis in self.axes])

    def target_offset(self, image: Index, level: Index, row: Index, column: Index) -> Index:
        return self._offset(image, level, row, column, [axis.targets for axis in self.axes])

    def _offset(self, image: Index, level: Index, row: Index, column: Index, sizes: list[Index]) -> Index:
        """A sum of separate terms, so that each is computed in the loop that changes it."""
        depth, height, width = sizes
        pitch = width * self.channels
        return (image * depth + level) * (height * pitch) + row * pitch + column * self.channels

    def fixing(self, *names: str) -> Self:
        return self._replace(axes=tuple(axis.fixing(*names) for axis in self.axes))

    def unit_axis(self) -> AxisWindows:
        return AxisWindows(UNIT, self.reducer.lane, self.backward, whole=True).fixing(*UNIT._fields[1:])

    def with_images_as_rows(self) -> Self:
        """A 1-D job with its images as rows that are pooled apart, so that a walk down the rows is long."""
        depth, height, width = self.axes
        if not (depth.is_unit and height.is_unit) or self.small:
            return self
        rows, view = self.unit_axis(), self.view
        count = self.images if view is None else view.group
        rows = rows._replace(axis=rows.axis._replace(size=count, outputs=count))
        view = view and view._replace(group=1, row=view.image)
        return self._replace(axes=(depth, rows, width), images=self.images // count, view=view)

    def with_rows_joined(self) -> Self:
        """While one window spans each whole row, rows that follow each other are one longer row."""
        depth, height, width = self.axes
        inner, outer = width.axis, height.axis
        spanned = width.slides and width.whole and inner.kernel == inner.size
        adjacent = height.slides and height.whole and outer.dilation == 1
        adjacent &= self.view is None or self.view.row == inner.size * self.view.pixel
        if not (spanned and adjacent) or (depth.is_unit and height.is_unit):
            return self
        size, kernel, stride = (length * inner.size for length in (outer.size, outer.kernel, outer.stride))
        joined = AxisWindows(Axis(Kind.SLIDING, size, outer.outputs, kernel, stride), *width[1:])
        joined = joined.fixing("before", "after", "dilation")._replace(congruence=None)
        if width.is_unit:
            joined = joined._replace(radix=height.radix)
        if not isinstance(width.divisor, Counting) and not isinstance(height.divisor, Counting):
            joined = joined._replace(divisor=height.divisor * width.divisor)
        view = self.view and self.view._replace(row=self.view.level)
        return self._replace(axes=(self.unit_axis(), depth, joined), view=view).with_rows_joined()

    @property
    def is_tiled(self) -> bool:
        """Whether the windows are runs that follow each other through memory, and are all alike."""
        depth, height, width = self.axes
        axis = width.axis
        runs = depth.is_unit and height.is_unit and width.slides and width.whole and axis.dilation == 1
        adjoin = axis.kernel * axis.outputs == axis.size and (axis.stride == axis.kernel or axis.outputs == 1)
        return runs and adjoin and self.view is None and (width.by_tap or not width.radix)

    def with_windows_as_images(self) -> Self:
        """A tiled job with one window in each image, whose geometry a kernel works out only once."""
        depth, height, width = self.axes
        single = width._replace(axis=width.axis._replace(size=width.axis.kernel, outputs=1))
        return self._replace(axes=(depth, height, single), images=self.images * width.axis.outputs)

    def _without_width(self, channels: Index) -> Self:
        """The height takes the width's place, and the depth the height's."""
        depth, height, width = self.axes
        if not isinstance(width.divisor, Counting) and width.divisor != 1:
            height = height._replace(
                divisor=width.divisor
            )  # The caller's own divisor rides on the last axis.
        pixel = self.view and (self.view.row if channels > 1 else Fixed(1))
        view = self.view and self.view._replace(row=self.view.level, pixel=pixel)
        return self._replace(axes=(self.unit_axis(), depth, height), channels=channels, view=view)

    def simplified(self, lanes: int) -> Self:
        """The same job without the axes at the end that are not pooled, which are as good as channels."""
        width = self.axes[2]
        if self.planar or self.small:
            return self
        if self.view is None and all(windows.is_untouched for windows in self.axes):
            elements = self.images * self.channels * self.source_plane
            last = width._replace(axis=UNIT).fixing(*UNIT._fields[1:])
            return self._replace(axes=(self.unit_axis(), self.unit_axis(), last), images=1, channels=elements)
        if width.is_unit and not all(windows.is_unit for windows in self.axes):
            return self._without_width(self.channels).simplified(lanes)
        # A winner that is numbered in its plane needs each one's column.
        needs_columns = width.radix and not width.by_tap
        if width.is_untouched and width.sources >= lanes and not (needs_columns or self.has_gaps):
            return self._without_width(self.channels * width.axis.size)
        return self


def is_small(problem: WindowProblem) -> bool:
    return problem.batch * problem.channels * max(problem.input_plane, problem.output_plane) < SMALL_TENSOR


def position_dtype(problem: WindowProblem) -> DType:
    """32 bits if they hold every position, tag and product of geometry, with room for spare lanes."""
    channels = problem.channels if problem.layout is Layout.CHANNELS_LAST else 1
    bounds = [max(problem.input_plane, problem.output_plane) * channels]
    for axis, radix in zip(problem.axes, problem.winners.weights, strict=True):
        padded = axis.before + axis.size + axis.after + axis.stride + axis.extent
        bounds += [padded * radix, axis.size * (axis.outputs + 1) if axis.kind is Kind.ADAPTIVE else 0]
    return DType.int32 if max(bounds) < 2**29 else DType.int64


def _divisors(problem: WindowProblem, small: bool) -> list[Counting | float]:
    if not problem.is_box:
        return [Fixed(1), Fixed(1), total_weight(problem)]
    # A norm has no padding, so it is all the same whether that counts.
    mean = problem.reduction if isinstance(problem.reduction, Mean) else Mean(count_padding=True)
    if mean.divisor is not None:
        return [Fixed(1), Fixed(1), mean.divisor]
    padded = mean.count_padding

    def is_uniform(axis: Axis) -> bool:
        ends = (axis.divisor(output, padded) for output in (0, axis.outputs - 1))
        return axis.kind is not Kind.ADAPTIVE and all(count == axis.kernel for count in ends)

    if not small and all(map(is_uniform, problem.axes)):
        return [Fixed(1) if axis == UNIT else axis.kernel for axis in problem.axes]
    return [Counting.PADDED if padded else Counting.REAL] * 3


def _in_simplest_form(axis: Axis) -> Axis:
    """The same windows without what has no effect: the dilation of one tap, and the stride of one window."""
    if axis.kind is not Kind.SLIDING:
        return axis
    axis = axis._replace(dilation=1) if axis.kernel == 1 else axis
    return axis._replace(stride=1) if axis.kernel == axis.size == axis.outputs == 1 else axis


def make_job(
    problem: WindowProblem, reducer: Reducer, *, backward: bool = False, planar: bool = False
) -> Job:
    tagged, divided, reciprocal = reducer.needs
    depth, height, width = map(_in_simplest_form, problem.axes)
    problem = problem._replace(axes=(depth, height, width))
    small, position = is_small(problem), position_dtype(problem)
    adaptive = any(axis.kind is Kind.ADAPTIVE for axis in problem.axes)
    dilated = any(axis.dilation > 1 for axis in problem.axes)
    divisors = _divisors(problem, small) if divided else [Fixed(1)] * 3
    axes = []
    for axis, radix, divisor in zip(problem.axes, problem.winners.weights, divisors, strict=True):
        if small and adaptive:
            axis = Axis(Kind.ADAPTIVE, axis.size, axis.outputs, axis.kernel)
        windows = AxisWindows(axis, reducer.lane, backward, divisor=divisor, reciprocal=reciprocal)
        if tagged:
            windows = windows._replace(radix=radix, by_tap=problem.winners.by_tap)
        if axis.dilation > 1 or (small and dilated):
            common = math.gcd(axis.stride, axis.dilation)
            period = axis.dilation // common
            congruence = Congruence(common, period, pow(axis.stride // common, -1, period))
            windows = windows._replace(congruence=congruence if backward else None)
        else:
            windows = windows.fixing("dilation")
        if not small and axis.kind is not Kind.ADAPTIVE and axis.before == axis.after == 0:
            windows = windows._replace(whole=axis.start(axis.outputs - 1) + axis.extent <= axis.size)
        if not small and axis == UNIT:
            windows = windows.fixing(*UNIT._fields[1:])._replace(radix=Fixed(0))
        axes.append(windows)
    broadcasting = Broadcasting.of(problem.form(INPUT), problem.form(VALID)) if problem.valid else None
    channels: int
    if problem.layout is Layout.DEFAULT or problem.channels == 1:
        images, channels, planar = problem.batch * problem.channels, Fixed(1), False
    else:
        images, channels, planar = problem.batch, problem.channels, planar and problem.output_plane > 1
    job = Job(reducer, tuple(axes), images, channels, planar, position, small, broadcasting)
    return job._replace(uncached=job.work > CACHE_BYTES)
