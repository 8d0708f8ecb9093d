"""What every kernel is told, at compile time and at run time, and how it is launched."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
import triton.language as tl

from flashpool._core.dtypes import DType
from flashpool._core.forms import Layout
from flashpool._core.geometry import UNIT, Axis, Kind
from flashpool._core.reductions import Max, Mean, Norm
from flashpool._core.windows.problem import WindowProblem
from flashpool._torch.gpu import direct
from flashpool._torch.tensors import TORCH_DTYPES

Axes: TypeAlias = tuple[Axis, Axis, Axis]
Numbers: TypeAlias = tuple[Any, ...]

THREADS = 128
VECTOR_BYTES = 16  # the widest access that one thread can make
ACCESSES_IN_FLIGHT = 4  # of the widest kind, for each thread
LONGEST_VECTOR = 8  # narrow elements are widened, so more would only cost registers
# The programs of one launch. Ascend has the lowest limit, and AMD counts a grid's threads in 32 bits.
MOST_PROGRAMS = {"npu": 65_535}
MOST_PROGRAMS_ELSEWHERE = (2**32 - 1) // THREADS if torch.version.hip else 2**31 - 1
# Offsets are 32-bit below this. The margin is for the idle lanes of the last program.
NARROW_LIMIT = 2**31 - 2**20
# Ascend's cores and the interpreter have no warps to fill, and pay for each program.
LANES_FACTOR = {"npu": 4, "cpu": 8}

# Triton's default for fusing multiplies and adds differs between versions, and would change the rounding.
OPTIONS = {"num_warps": THREADS // (64 if torch.version.hip else 32), "enable_fp_fusion": False}

TRITON_TYPES = {
    DType.float32: tl.float32,
    DType.float64: tl.float64,
    DType.int32: tl.int32,
    DType.int64: tl.int64,
}


class Constants(dict[str, object]):
    """The base of a frozen dataclass that a kernel takes as one compile-time argument.

    It is an empty dictionary because Triton writes these as JSON when a profiler hooks its compiler.
    """


@dataclass(frozen=True)
class Style(Constants):
    """A kernel's compile-time constants. Each change is a compile, so none is an image or batch size."""

    reduction: str
    work: tl.dtype  # what arithmetic is done in
    neutral: float  # what padding reads as
    power: float
    divisor: int | None
    count_padding: bool
    by_tap: bool  # whether a winner's entry is a tap of the window, or an index in the plane
    index: tl.dtype = tl.int32
    lanes: int = THREADS  # in a program
    vector: int = 1  # channels in a lane
    run: int = 1  # places of the grid from one lane to the next
    tracks: bool = False  # whether the winner's entry is wanted
    partial: bool = False  # whether the results are states, for a later pass to finish
    transposed: bool = False  # whether channels-last operands give a result in the default layout
    source_transposed: bool = False  # whether the tensor that elements are taken from is in that layout
    refined: bool = False  # whether a quotient is wanted to the last bit of float32
    guarded: bool = False  # whether a mean's sum can overflow
    compensated: bool = False  # whether sums are long enough to need it

    @property
    def selects(self) -> bool:
        return self.reduction in ("max", "min")

    @property
    def scaled(self) -> bool:
        # At p = 1 a plain sum cannot overflow early, and cancels exactly.
        return self.reduction == "norm" and self.power != 1

    @property
    def tag(self) -> tl.dtype:
        return self.work if self.reduction == "norm" or self.guarded else self.index

    @property
    def empty_value(self) -> float:
        return self.neutral if self.selects else 0

    @property
    def empty_tag(self) -> float:
        return 0 if self.selects else self.neutral

    @property
    def largest_index(self) -> int:
        return int(self.index.get_int_max_value())


def work_dtype(dtype: DType) -> DType:
    if dtype.itemsize == 8:
        return dtype
    return DType.float32 if dtype.is_floating_point else DType.int32


def style_of(problem: WindowProblem) -> Style:
    """The constants that do not depend on the strategy."""
    reduction = problem.reduction
    return Style(
        reduction.name,
        TRITON_TYPES[work_dtype(problem.dtype)],
        _neutral(problem),
        power=float(reduction.power) if isinstance(reduction, Norm) else 1.0,
        divisor=reduction.divisor if isinstance(reduction, Mean) else None,
        count_padding=isinstance(reduction, Mean) and reduction.count_padding,
        by_tap=problem.winners.by_tap and reduction.selects,
    )


def _neutral(problem: WindowProblem) -> float:
    if not problem.reduction.selects:
        return math.inf if isinstance(problem.reduction, Norm) and problem.reduction.power < 0 else 0
    if problem.dtype.is_floating_point:
        lowest, highest = -math.inf, math.inf
    else:
        lowest, highest = problem.dtype.min, problem.dtype.max
    return lowest if isinstance(problem.reduction, Max) else highest


def hide(number: int, constant: bool = False) -> Any:
    """A run-time number in a form that Triton will not compile variants for.

    Triton specialises on whether an integer is 1, a multiple of 16 or wider than 32 bits, and inside a tuple
    `do_not_specialize` does not stop it. These are all odd and 64 bits wide.
    """
    hidden = 1 << 62 | number << 1 | 1
    return tl.constexpr(hidden) if constant else hidden


def divisor(number: int, constant: bool = False) -> Numbers:
    """The fields of a `kernels.lanes.Divisor`, by Granlund and Montgomery's method."""
    shift = 31 + (number - 1).bit_length()
    return tuple(hide(field, constant) for field in (number, -(-(1 << shift) // number), shift))


def identity(size: int) -> Axis:
    """An axis that a pass leaves as it is."""
    return Axis(Kind.SLIDING, size, size, kernel=1)


def flattened(problem: WindowProblem) -> Axes | None:
    """If the only window is the whole plane, the same pooling along one axis."""
    if problem.fractional or any(
        (axis.outputs, axis.kernel, axis.before, axis.dilation) != (1, axis.size, 0, 1)
        for axis in problem.axes
    ):
        return None
    plane = problem.input_plane
    return UNIT, UNIT, Axis(Kind.SLIDING, plane, 1, kernel=plane, stride=plane)


def floor_power_of_two(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)


class GridPass(NamedTuple):
    """Pooling along some of a problem's axes. `weights` are the axes' weights in a winner's entry, or 0."""

    axes: Axes
    weights: tuple[int, ...]

    @classmethod
    def over(cls, axes: Axes, by_tap: bool) -> "GridPass":
        _, height, width = (axis.kernel if by_tap else axis.size for axis in axes)
        return cls(axes, (height * width, width, 1))

    def only(self, kept: Sequence[int], done: Sequence[int]) -> "GridPass":
        """Pools the `kept` axes of a tensor whose `done` axes are pooled already."""
        depth, height, width = (
            axis if number in kept else identity(axis.outputs if number in done else axis.size)
            for number, axis in enumerate(self.axes)
        )
        weights = tuple(weight * (number in kept) for number, weight in enumerate(self.weights))
        return GridPass((depth, height, width), weights)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(axis.outputs for axis in self.axes)

    @property
    def overlap(self) -> float:
        """About how many windows hold each element."""
        sliding = [axis for axis in self.axes if axis.kind is Kind.SLIDING]
        return float(math.prod(max(1, axis.longest / axis.stride) for axis in sliding))

    def numbers(self, style: Style, unrolled: bool = False) -> Numbers:
        """The fields of each `RationalAxis`. An `unrolled` kernel has its window as constants."""
        fields = []
        for axis, weight in zip(self.axes, self.weights, strict=True):
            adaptive, unit = axis.kind is Kind.ADAPTIVE, axis == UNIT
            step, scale, reach = _rational(axis)
            fixed = unrolled or unit
            rest = (
                *(hide(axis.size, unit), hide(axis.outputs, unit), hide(reach, fixed)),
                *(hide(axis.before, fixed or adaptive), hide(axis.after, unit or adaptive)),
                hide(axis.dilation, True),
                hide(weight * style.selects, not style.selects or weight <= 1 or (unrolled and style.by_tap)),
            )
            fields.append((divisor(step, fixed), divisor(scale, not adaptive), rest))
        return tuple(fields)

    def largest(self, planes: int) -> int:
        """A bound on what a kernel computes for a live lane, which may look a patch past the last window.

        Triton's 32-bit arithmetic wraps in silence, so a new formula must stay within this.
        """
        bounds = [
            planes * math.prod(self.sizes),
            planes * math.prod(self.outputs),
            planes * sum(self.outputs),
        ]
        for axis in self.axes:
            step, scale, reach = _rational(axis)
            bounds.append(
                (2 * axis.outputs + 8) * step + (axis.size + axis.before + axis.after + 8) * scale + reach
            )
        return max(bounds)


def _rational(axis: Axis) -> tuple[int, int, int]:
    if axis.kind is Kind.ADAPTIVE:
        return axis.size, axis.outputs, axis.size
    return axis.stride, 1, axis.extent


class Volume(NamedTuple):
    """What a problem's tensors have in common: they are (outer, depth, height, width, channels)."""

    outer: int
    channels: int
    widest: int  # the most elements that a thread moves at once
    device: torch.device

    @classmethod
    def of(cls, problem: WindowProblem) -> "Volume":
        channels = problem.channels if problem.layout is Layout.CHANNELS_LAST else 1
        widest = min(VECTOR_BYTES // problem.dtype.itemsize, LONGEST_VECTOR)
        return cls(problem.batch * problem.channels // channels, channels, widest, problem.device)

    @property
    def planes(self) -> int:
        return self.outer * self.channels

    @property
    def vector(self) -> int:
        """How many channels a thread can move at once."""
        return math.gcd(self.channels, self.widest)

    def run(self, *lengths: int) -> int:
        """How many columns a thread can move at once, if each access starts at a multiple of `lengths`."""
        return math.gcd(self.widest, *lengths) if self.channels == 1 else 1

    def scratch(self, sizes: Sequence[int], dtype: DType) -> Callable[[], torch.Tensor]:
        """A function that allocates planes of these sizes."""
        return partial(
            torch.empty, self.planes * math.prod(sizes), dtype=TORCH_DTYPES[dtype], device=self.device
        )

    def flag(self) -> torch.Tensor:
        return torch.zeros(1, dtype=torch.int32, device=self.device)


def lanes_for(elements: int, volume: Volume, threads: int = 1) -> int:
    """The lanes of a program, when `threads` share a lane and each moves `elements` at a time for it.

    A thread takes several small lanes, to keep enough accesses in flight to cover the latency of memory.
    """
    return THREADS // threads * floor_power_of_two(min(ACCESSES_IN_FLIGHT * volume.widest // elements, 4))


class Grid:
    """A kernel with everything but its tensors. `counts` are its lanes along depth, height and width.

    The grid has one axis, and a long one takes several launches. Tiles are powers of two far below Triton's
    limit of 2^20 elements, and the arguments are well under CUDA's 4 KB.
    """

    def __init__(
        self,
        kernel: Any,
        volume: Volume,
        counts: Sequence[int],
        passes: Sequence[GridPass],
        numbers: Sequence[Numbers | None],
        style: Style,
        *constants: object,
    ) -> None:
        grid = (volume.outer, *counts, volume.channels // style.vector)
        wide = max(each.largest(volume.planes) for each in passes) >= NARROW_LIMIT
        lanes = style.lanes * LANES_FACTOR.get(volume.device.type, 1)
        style = replace(style, index=tl.int64 if wide else tl.int32, lanes=lanes)
        # An axis that the problem lacks costs no division.
        absent = [all(each.axes[number] == UNIT for each in passes) for number in range(3)]
        radixes = tuple(map(divisor, grid, (False, *absent, volume.channels == 1)))
        arguments = (radixes, *numbers, style, *constants)
        programs = -(-math.prod(grid) // (lanes * style.run))
        most = MOST_PROGRAMS.get(volume.device.type, MOST_PROGRAMS_ELSEWHERE)
        self._launches = [
            direct.launcher(kernel, min(programs - first, most), (first, *arguments), **OPTIONS)
            for first in range(0, programs, most)
        ]

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        for launch in self._launches:
            launch(*tensors)
