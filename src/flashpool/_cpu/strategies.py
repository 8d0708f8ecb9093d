"""Which strategy takes a job. The rules look at the layout and at the windows, never at a particular shape."""

import math

from flashpool._cpu.jit.launch import Launch
from flashpool._cpu.jit.target import Target
from flashpool._cpu.job import Job
from flashpool._cpu.kernels import (
    broadcast,
    channels,
    fractional,
    runs,
    separable,
    separable_channels,
    strips,
    strips_backward,
)
from flashpool._geometry import Kind

FEWEST_CHANNELS = 4
"""With fewer, lanes along the channels would leave most of a vector empty."""
SEPARATED_READS = 12
"""Two passes through scratch memory cost about as much as reading each source this many times."""
GATHERED_WINDOWS = 25
"""Asking more windows than this whether an element won costs more than a scalar store for each window."""


def _reads(job: Job) -> float:
    """How many times a direct reduction reads each source."""
    return math.prod(windows.overlap for windows in job.axes)


def choose(job: Job, target: Target) -> tuple[str, Launch]:
    if job.axes[-1].axis.kind is Kind.FRACTIONAL:
        return "fractional", fractional.launch(job, target)
    job = job.with_width_as_channels() if job.axes[-1].sources >= target.lanes(job.reducer.lane) else job
    joined = job.with_rows_joined()
    if job.channels >= FEWEST_CHANNELS or job.planar or (job.small and job.channels > 1):
        if (
            not job.small
            and _reads(job) > SEPARATED_READS
            and (launch := separable_channels.launch(job, target))
        ):
            return "separable_channels", launch
        return "channels", channels.launch(joined, target)
    if not job.small:
        if job.backward and broadcast.takes(joined):
            return "broadcast", broadcast.launch(joined, target)
        depth, height, width = joined.axes
        one_run = depth.longest == height.longest == 1 and width.overlap < 2
        if runs.takes(joined) and one_run and width.longest >= target.lanes(job.reducer.lane):
            return "runs", runs.launch(joined, target)
        if job.backward and strips_backward.takes(job):
            return "strips_backward", strips_backward.launch(job, target)
        if not job.backward and strips.takes(job):
            return "strips", strips.launch(job, target)
    if launch := separable.launch(job, target):
        return "separable", launch
    return (
        ("runs", runs.launch(joined, target))
        if runs.takes(joined)
        else ("channels", channels.launch(joined, target))
    )


def choose_gather(job: Job, target: Target) -> tuple[str, Launch] | None:
    """A strategy in which each element asks the windows that cover it for their gradient, if that beats scattering."""
    if job.small or job.axes[-1].axis.kind is Kind.FRACTIONAL:
        return None
    covering = math.prod(windows.longest for windows in job.axes)
    if covering > min(GATHERED_WINDOWS, 2 * target.lanes(job.reducer.lane)):
        return None
    if job.channels >= FEWEST_CHANNELS:
        return "channels", channels.launch(job, target)
    return ("strips_backward", strips_backward.launch(job, target)) if strips_backward.takes(job) else None


def longest_chain(strategy: str, job: Job, target: Target) -> int:
    """A bound on how many additions any one term of a sum goes through."""
    depth, height, width = (windows.longest for windows in job.axes)
    if strategy == "runs":
        return (
            depth * height * width // (target.lanes(job.reducer.lane) * 4) + 16
            if job.with_rows_joined().axes[1].longest == 1
            else depth * height * width
        )
    return depth * height * width if strategy == "channels" else depth * height + width
