"""Which strategy takes a job. The rules look at the layout and the windows, never at a particular shape."""

import math

from flashpool._backends.cpu.jit.instruction_sets import InstructionSet
from flashpool._backends.cpu.recipes import Step
from flashpool._backends.cpu.shared.job import Job
from flashpool._backends.cpu.strategies import (
    broadcast,
    channels,
    fractional,
    planes,
    runs,
    scatter,
    separable,
    separable_channels,
    strips,
    strips_backward,
)

FEWEST_CHANNELS = 4
"""With fewer, lanes along the channels would leave most of a vector empty."""
REPEATED_ROWS = 4
"""A gradient that repeats each row this often is best spread across once, which only `separable` does."""
SEPARATED_READS = 12
"""Two passes through scratch memory cost about as much as reading each source this many times."""
GATHERED_WINDOWS = 25
"""Asking more windows than this whether an element won costs more than a scalar store for each window."""
SPARSE_WINNERS = 12
"""If no more than one element in this many wins, it costs less to zero them all and store the winners."""


def longest_chain(step: Step) -> int:
    """A bound on how many times any one source is combined, which bounds the error of a sum."""
    tiling = step.launch.arguments
    depth, height, width = (windows.longest for windows in tiling.job.axes)
    if step.strategy == "runs":
        return depth * height * (width // tiling.stride.total + tiling.stride.registers) + 8
    if step.strategy.startswith("separable"):
        return depth * tiling.down.longest_chain + tiling.across.longest_chain
    return depth * height * width


def _suits_channels(job: Job, lanes: int) -> bool:
    if job.planar or job.small:
        return bool(job.channels > 1)
    height = job.axes[1]
    repeats_rows = job.backward and job.source_plane > 1 and height.targets >= REPEATED_ROWS * height.sources
    return bool(job.channels >= max(FEWEST_CHANNELS, lanes if repeats_rows else 0))


def _along_channels(job: Job, isa: InstructionSet) -> Step:
    reads = math.prod(windows.overlap for windows in job.axes)
    if not job.small and reads > SEPARATED_READS and (launch := separable_channels.launch(job, isa)):
        return Step("separable_channels", launch)
    return Step("channels", channels.launch(job.with_rows_joined(), isa))


def _specialised(job: Job, isa: InstructionSet) -> Step | None:
    """A strategy for the default layout that beats `separable` on the windows that it takes."""
    joined = job.with_rows_joined()
    depth, height, width = joined.axes
    is_one_run = depth.longest == height.longest == 1 and width.longest >= isa.lanes(job.reducer.lane)
    if is_one_run and width.overlap < 2 and runs.takes(joined):
        return Step("runs", runs.launch(joined, isa))
    if broadcast.takes(joined):
        return Step("broadcast", broadcast.launch(joined, isa))
    if strips_backward.takes(job):
        return Step("strips_backward", strips_backward.launch(job, isa))
    if not job.backward and strips.takes(job):
        return Step("strips", strips.launch(job, isa))
    if planes.takes(job, isa):
        inner = _along_channels(planes.stacked(job, isa), isa)
        return Step("planes", planes.launch(job, isa, inner.launch))
    return None


def choose(job: Job, isa: InstructionSet) -> Step:
    if job.is_fractional:
        return Step("fractional", fractional.launch(job, isa))
    lanes = isa.lanes(job.reducer.lane)
    if job.axes[-1].sources >= lanes:
        job = job.with_width_as_channels()
    if _suits_channels(job, lanes):
        return _along_channels(job, isa)
    if not job.small and (choice := _specialised(job, isa)):
        return choice
    if launch := separable.launch(job, isa):
        return Step("separable", launch)
    # A window too wide for scratch memory is left to the strategies that need none.
    joined = job.with_rows_joined()
    if runs.takes(joined):
        return Step("runs", runs.launch(joined, isa))
    return Step("channels", channels.launch(joined, isa))


def choose_gather(job: Job, isa: InstructionSet) -> Step | None:
    """A strategy in which each element asks its windows whether it won, if that beats scattering."""
    covering = math.prod(windows.longest for windows in job.axes)
    if job.small or job.is_fractional or covering > min(GATHERED_WINDOWS, 2 * isa.lanes(job.reducer.lane)):
        return None
    if job.target_plane >= SPARSE_WINNERS * job.source_plane and not scatter.needs_staging(job):
        return None
    if job.channels >= FEWEST_CHANNELS:
        return Step("channels", channels.launch(job, isa))
    if strips_backward.takes(job):
        return Step("strips_backward", strips_backward.launch(job, isa))
    return None
