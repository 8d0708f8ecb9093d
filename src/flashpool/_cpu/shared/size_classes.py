"""A job that stands for all those of about its size, so that they can share one ranking of the strategies.

A ranking takes as long as a hundred replayed plans, so there must be few classes.
"""

from flashpool._core.geometry import Axis, Kind, ceil_divide, smaller
from flashpool._core.replay import opaque
from flashpool._cpu.shared.axes import AxisWindows, Counting
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.validity import Broadcasting
from flashpool._jit.launch import unfixed

COARSE, FINE = 2, 3
"""The bits that a size keeps. It needs more if lanes run along it."""
LARGEST_EXACT_SIZE = 8


@opaque
def rounded(size: int, bits: int = COARSE) -> int:
    """Upward, which keeps the number of vectors that a short row fills."""
    if size <= LARGEST_EXACT_SIZE:
        return unfixed(size)  # A cache could not tell `Fixed` from a plain integer.
    dropped = size.bit_length() - bits
    return -(-size >> dropped) << dropped


def _rounded_axis(axis: Axis, bits: int) -> Axis:
    """Windows that span the axis still do, and so do those that tile it."""
    if axis.kind is not Kind.SLIDING:
        size, outputs = rounded(axis.size, bits), rounded(axis.outputs, bits)
        kernel = smaller(ceil_divide(size, outputs) + 1, size) if axis.kind is Kind.ADAPTIVE else axis.kernel
        return axis._replace(size=size, outputs=outputs, kernel=kernel)
    if axis.outputs == 1 and axis.kernel == axis.size:
        size = rounded(axis.size, bits)
        return axis._replace(size=size, kernel=size, stride=smaller(rounded(axis.stride, bits), size))
    if axis.outputs <= LARGEST_EXACT_SIZE:
        return axis
    outputs = rounded(axis.outputs, bits)
    return axis._replace(size=axis.start(outputs - 1) + axis.extent - axis.after, outputs=outputs)


def _rounded_windows(windows: AxisWindows, bits: int) -> AxisWindows:
    """It matters whether there are tags and whether the divisor varies, but not what they are."""
    divisor = windows.divisor if isinstance(windows.divisor, Counting) else 1
    return windows._replace(
        axis=_rounded_axis(windows.axis, bits), radix=1 if windows.radix else 0, divisor=divisor
    )


def rounded_job(job: Job) -> Job:
    """Only its cost means anything. It must never run."""
    axes = tuple(map(_rounded_windows, job.axes, (COARSE, COARSE, FINE)))
    images, channels = rounded(job.images), rounded(job.channels, FINE)
    broadcasting, view = job.broadcasting and Broadcasting((), (), job.broadcasting.repeats, 0), job.view
    if view is not None:
        # Rows and levels that follow each other still do. Any gap between them becomes one element.
        pixel = max(rounded(view.pixel, FINE), channels + 1) if job.has_gaps else channels
        row = axes[2].sources * pixel + (0 if view.row == job.axes[2].sources * view.pixel else 1)
        level = axes[1].sources * row + (0 if view.level == job.axes[1].sources * view.row else 1)
        group, image = rounded(view.group), axes[0].sources * level + 1
        images = group * rounded(job.images // view.group)
        view = view._replace(group=group, outer=0, image=image, level=level, row=row, pixel=pixel, length=0)
    return job._replace(axes=axes, images=images, channels=channels, broadcasting=broadcasting, view=view)
