"""A job that stands for all those of about its size, so that they can share one ranking of the strategies."""

from flashpool._core.geometry import Axis, Kind
from flashpool._cpu.shared.axes import AxisWindows, Counting
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.validity import Broadcasting

LARGEST_EXACT_SIZE = 32
SIGNIFICANT_BITS = 3


def rounded(size: int) -> int:
    """Upward, which keeps the number of vectors that a short row fills."""
    if size <= LARGEST_EXACT_SIZE:
        return size + 0  # No longer `Fixed`, which a cache could not tell from a plain integer.
    dropped = size.bit_length() - SIGNIFICANT_BITS
    return -(-size >> dropped) << dropped


def _rounded_axis(axis: Axis) -> Axis:
    """Windows that span the axis still do, and so do those that tile it."""
    size, outputs = rounded(axis.size), rounded(axis.outputs)
    if axis.kind is not Kind.SLIDING:
        return axis._replace(size=size, outputs=outputs, kernel=rounded(axis.kernel))
    if axis.outputs == 1 and axis.kernel == axis.size:
        return axis._replace(size=size, kernel=size, stride=rounded(axis.stride))
    spare = axis.size - axis.start(axis.outputs - 1) - axis.extent
    spare = rounded(spare) if spare > 0 else spare
    return axis._replace(size=axis.start(outputs - 1) + axis.extent + spare, outputs=outputs)


def _rounded_windows(windows: AxisWindows) -> AxisWindows:
    """It matters whether there are tags and whether the divisor varies, but not what they are."""
    divisor = windows.divisor if isinstance(windows.divisor, Counting) else 1
    return windows._replace(
        axis=_rounded_axis(windows.axis), radix=1 if windows.radix else 0, divisor=divisor
    )


def rounded_job(job: Job) -> Job:
    """Only its cost means anything. It must never run."""
    axes, images, channels = (
        tuple(map(_rounded_windows, job.axes)),
        rounded(job.images),
        rounded(job.channels),
    )
    broadcasting, view = job.broadcasting and Broadcasting((), (), job.broadcasting.repeats, 0), job.view
    if view is not None:
        # Rows and levels that follow each other still do. Any gap between them becomes one element.
        pixel = max(rounded(view.pixel), channels + 1) if job.has_gaps else channels
        row = axes[2].sources * pixel + (0 if view.row == job.axes[2].sources * view.pixel else 1)
        level = axes[1].sources * row + (0 if view.level == job.axes[1].sources * view.row else 1)
        group, image = rounded(view.group), axes[0].sources * level + 1
        images = group * rounded(job.images // view.group)
        view = view._replace(group=group, outer=0, image=image, level=level, row=row, pixel=pixel, length=0)
    return job._replace(axes=axes, images=images, channels=channels, broadcasting=broadcasting, view=view)
