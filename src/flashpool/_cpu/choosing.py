"""Which strategy takes a job. The rules look at the layout and the windows, never at a particular shape.

A strategy's own `takes` says what it can do. The rules here say when it is the fastest that can.
"""

import math
from types import ModuleType

from flashpool._core.geometry import ceil_divide
from flashpool._cpu.recipes import Step
from flashpool._cpu.shared.job import Job
from flashpool._cpu.strategies import (
    blocks,
    broadcast,
    cascade,
    channels,
    contiguous_reduce,
    direct,
    direct_backward,
    doubling,
    fractional,
    gather,
    hops,
    planes,
    plateaus,
    rolling,
    scans,
    scatter,
    separable,
    separable_channels,
    signals,
    streaks,
)
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.shuffles import BLOCK_BYTES

FEWEST_CHANNELS = 4
"""With fewer, lanes along the channels would leave most of a vector empty."""
FEWEST_ROWS = 16
"""With fewer, a row in each lane would leave much of a vector empty."""
REPEATED_ROWS = 4
"""A gradient that repeats each row this often is best spread across once, which only `separable` does."""
SEPARATED_READS = 12
"""Two passes through scratch memory cost about as much as reading each source this many times."""
TRANSPOSED_PER_RUN = 24
"""Starting and finishing a window in `contiguous_reduce` costs as much as transposing so many elements."""
TRANSPOSED_PER_LOAD = 4
"""To load one lane in `gather` costs about as much as to transpose this many elements."""
DOUBLED_SIDES = 12
"""From this sum of a window's height and width on, `doubling` takes fewer steps than `direct`."""
CASCADED_ROW, CASCADED_ROW_WITH_TAGS = 16, 6
"""In vectors. A shorter row does not repay the loops that `cascade` starts for it."""
GATHERED_WINDOWS = 25
"""Asking more windows than this whether an element won costs more than a scalar store for each window."""
SHORTEST_STREAK = 3
"""The fewest windows, one below the other, that must hold an element."""
FEWEST_STREAKED_WINDOWS = 12
"""If fewer hold an element in all, it costs less to ask each of them whether it won."""
SPARSE_WINNERS = 12
"""If no more than one element in this many wins, it costs less to zero them all and store the winners."""


def _step(strategy: ModuleType, job: Job, isa: InstructionSet) -> Step | None:
    """None if the strategy finds that it would need too much scratch memory."""
    launch = strategy.launch(job, isa)
    return launch and Step(strategy.__name__.rpartition(".")[2], launch)


def _suits_hops(job: Job, isa: InstructionSet) -> bool:
    taps, stride = job.longest_window, job.axes[2].axis.stride
    if not hops.takes(job, isa) or direct.takes(job) or taps > TRANSPOSED_PER_RUN:
        return False
    # With few lanes to a vector, a transposition costs as much for each element as a load does.
    has_few_lanes = isa.lanes(job.reducer.lane) <= 8 and job.axes[2].longest == taps <= hops.UNROLLED_TAPS
    return bool(stride >= taps * (1 if has_few_lanes else TRANSPOSED_PER_LOAD))


def _suits_contiguous_reduce(joined: Job, isa: InstructionSet) -> bool:
    depth, height, width = joined.axes
    if not contiguous_reduce.takes(joined, isa) or depth.longest * height.longest > 1:
        return False
    lanes = isa.lanes(joined.reducer.lane)
    length, period = width.longest * joined.pixel, contiguous_reduce.period(joined, lanes).total
    # Picking the channels apart at the end takes a step for each vector of the period, for each channel.
    if length < period * (joined.channels if joined.channels < FEWEST_CHANNELS else 4 * joined.channels):
        return False
    # Many short windows in a row are better off in lanes of their own.
    if width.targets >= FEWEST_ROWS * lanes and (lanes < length < 2 * lanes or _suits_hops(joined, isa)):
        return False
    advance = width.sources * joined.channels / width.targets
    return width.overlap < 2 or (
        joined.channels < FEWEST_CHANNELS and length / lanes + TRANSPOSED_PER_RUN <= advance
    )


def _suits_channels(job: Job, lanes: int) -> bool:
    if job.planar or job.small or job.has_gaps:
        return bool(job.channels > 1 or job.has_gaps)
    height = job.axes[1]
    repeats_rows = job.backward and job.source_plane > 1 and height.targets >= REPEATED_ROWS * height.sources
    return bool(job.channels >= max(FEWEST_CHANNELS, lanes if repeats_rows else 0))


def _suits_doubling(job: Job, isa: InstructionSet) -> bool:
    _, height, width = job.axes
    # Without AVX-512 a shift is two instructions, so small planes are better off in lanes of their own.
    narrow = isa.lanes(job.reducer.lane) * (1 if isa.has_masks else 4)
    if not doubling.takes(job, isa) or (width.targets <= narrow and planes.takes(job, isa)):
        return False
    # `direct` also walks over the padding, which counts on a low plane if there are tags to carry.
    is_low = isa.has_masks and job.reducer.needs.tag and height.targets < 8 * height.longest
    return not direct.takes(job) or height.longest + width.longest >= DOUBLED_SIDES - 2 * is_low


def _reads_much(job: Job) -> bool:
    """Whether an element brings a mask with it, or has a state of several members."""
    return len(job.reducer.signature.sources) + len(job.reducer.members) > 2


def _suits_cascade(job: Job, isa: InstructionSet) -> bool:
    """With its lanes along the width, through the channels if those do not fill a vector."""
    width, lanes, tagged = job.axes[2], isa.lanes(job.reducer.lane), job.reducer.needs.tag
    if not cascade.takes(job, isa) or job.channels >= lanes or width.axis.kernel == 1:
        return False
    if len(job.reducer.members) > 1 and rolling.takes(job):
        return False
    vectors = width.targets * job.channels // lanes
    if job.channels > 1:
        return bool(vectors >= CASCADED_ROW_WITH_TAGS)
    # Shifts in registers are better where they take one instruction, and for narrow or converted sources.
    is_plain = job.reducer.lane.itemsize == job.reducer.dtype.itemsize >= 4
    if doubling.takes(job, isa) and (isa.has_masks or not is_plain):
        return False
    is_long = vectors >= (CASCADED_ROW_WITH_TAGS if tagged else CASCADED_ROW)
    return bool(is_long and job.longest_window > SEPARATED_READS and not planes.takes(job, isa))


def _suits_planes(job: Job, isa: InstructionSet) -> bool:
    """Whether it beats `direct` too, which may leave most lanes empty, or lack registers for many tags."""
    reads, width = math.prod(windows.overlap for windows in job.axes), job.axes[2]
    is_narrow = max(width.sources, width.targets) * job.reducer.lane.itemsize <= BLOCK_BYTES
    is_crowded = job.reducer.needs.tag and isa.registers < 32 and reads > SEPARATED_READS
    return planes.takes(job, isa) and (is_narrow or is_crowded)


def _in_planes(job: Job, isa: InstructionSet) -> Step:
    inner = _along_channels(planes.stacked(job, isa), isa)
    return Step("planes", planes.launch(job, isa, inner.launch))


def _along_channels(job: Job, isa: InstructionSet) -> Step:
    reads = math.prod(windows.overlap for windows in job.axes)
    if not job.small and reads > SEPARATED_READS:
        # A scan takes fewer combinations than a cascade, but out of order, which is slow with tags.
        is_narrow = job.axes[2].longest <= direct.LONGEST_WINDOW
        if job.reducer.needs.tag and is_narrow and cascade.takes(job, isa):
            return Step("cascade", cascade.launch(job, isa))
        return Step("separable_channels", separable_channels.launch(job, isa))
    return Step("channels", channels.launch(job.with_rows_joined(), isa))


def _along_rows(job: Job, isa: InstructionSet) -> Step | None:
    """A strategy for the default layout that beats `separable` on the windows that it takes."""
    joined, width = job.with_rows_joined(), job.axes[2]
    if broadcast.takes(joined):
        return _step(broadcast, joined, isa)
    if job.source_plane == 1 and job.view and gather.takes(job):
        return _step(gather, job, isa)
    if _reads_much(job) and blocks.takes(job, isa):
        return _step(blocks, job, isa)
    if _suits_planes(job, isa):
        return _in_planes(job, isa)
    if _suits_doubling(job, isa):
        return _step(doubling, job, isa)
    if direct_backward.takes(job):
        return _step(direct_backward, job, isa)
    if not job.backward and direct.takes(job):
        return _step(direct, job, isa)
    if len(job.reducer.members) > 1 and rolling.takes(job) and (step := _step(rolling, job, isa)):
        return step
    if planes.takes(job, isa):
        return _in_planes(job, isa)
    if _suits_hops(job, isa):
        return _step(hops, job, isa)
    if scans.takes(job, isa):
        return _step(scans, job, isa)
    if width.sources >= TRANSPOSED_PER_LOAD * job.longest_window * width.targets and gather.takes(job):
        return _step(gather, job, isa)
    return None


def _for_few_rows(job: Job, isa: InstructionSet) -> Step | None:
    width = job.axes[2]
    if max(width.sources, width.targets) < FEWEST_ROWS * isa.lanes(job.reducer.lane):
        return None
    if plateaus.takes(job):
        return _step(plateaus, job, isa)
    if step := _step(signals, job, isa):
        return step
    if job.lines * TRANSPOSED_PER_LOAD > FEWEST_ROWS:
        return None
    if not width.slides and job.longest_window <= TRANSPOSED_PER_RUN and gather.takes(job):
        return _step(gather, job, isa)
    return _without_transposing(job, isa) if width.slides or job.axes[1].is_unit else None


def _without_transposing(job: Job, isa: InstructionSet) -> Step:
    """For windows too wide to transpose. Lanes along the channels need little memory, even with only one."""
    joined, width = job.with_rows_joined(), job.axes[2]
    reads = math.prod(windows.overlap for windows in job.axes)
    if contiguous_reduce.takes(joined, isa) and reads <= SEPARATED_READS * isa.lanes(job.reducer.lane) / 4:
        return Step("contiguous_reduce", contiguous_reduce.launch(joined, isa))
    if plateaus.takes(job) and width.overlap <= SEPARATED_READS:
        return Step("plateaus", plateaus.launch(job, isa))
    return _along_channels(job, isa)


def choose(job: Job, isa: InstructionSet) -> Step:
    if job.is_fractional:
        return Step("fractional", fractional.launch(job, isa))
    lanes = isa.lanes(job.reducer.lane)
    if not job.small:
        job = job.simplified(lanes)
        if _suits_contiguous_reduce(job.with_rows_joined(), isa):
            return Step("contiguous_reduce", contiguous_reduce.launch(job.with_rows_joined(), isa))
        if _suits_cascade(job, isa):
            return Step("cascade", cascade.launch(job, isa))
    if _suits_channels(job, lanes):
        return _along_channels(job, isa)
    if not job.small and (step := _along_rows(job, isa)):
        return step
    if not job.small and job.lines < FEWEST_ROWS and (step := _for_few_rows(job, isa)):
        return step
    return _step(separable, job, isa) or _without_transposing(job, isa)


def suits_streaks(job: Job, isa: InstructionSet) -> bool:
    """Whether an element wins so many windows in a row that no other way to route a gradient competes."""
    covering = [ceil_divide(windows.axis.longest, windows.axis.stride) for windows in job.axes]
    is_long = min(covering[1], job.axes[1].targets) >= SHORTEST_STREAK
    return streaks.takes(job, isa) and is_long and math.prod(covering) >= FEWEST_STREAKED_WINDOWS


def choose_routing(job: Job, isa: InstructionSet) -> Step | None:
    """A strategy in which each element asks its windows whether it won, if that beats scattering."""
    if (
        job.small
        or job.is_fractional
        or job.longest_window > min(GATHERED_WINDOWS, 2 * isa.lanes(job.reducer.lane))
    ):
        return None
    if job.target_plane >= SPARSE_WINNERS * job.source_plane and not scatter.needs_staging(job):
        return None
    job = job.simplified(isa.lanes(job.reducer.lane))
    if job.channels >= FEWEST_CHANNELS:
        # Each pixel works out its windows, which few channels do not repay. Adaptive windows cost the most.
        vectors, ratio = (1, 8) if job.axes[2].slides else (4, 4)
        is_thin = job.channels <= vectors * isa.lanes(job.reducer.lane)
        return None if is_thin and job.target_plane >= ratio * job.source_plane else _step(channels, job, isa)
    return _step(direct_backward, job, isa) if direct_backward.takes(job) else None
