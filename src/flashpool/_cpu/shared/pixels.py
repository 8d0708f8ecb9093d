"""What the strategies with lanes along the channels share: cutting the channels up, and writing pixels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from flashpool._core.geometry import ceil_divide, smaller
from flashpool._cpu.reducers import Place, State
from flashpool._cpu.shared.costs import Rates
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import registers_for, round_up
from flashpool._jit.control import loop, when
from flashpool._jit.function import current
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Fixed, unfixed
from flashpool._jit.memory import Buffer, Part
from flashpool._jit.values import Operand, Value, Width, where

CHANNELS_PER_BLOCK = 2048


class Channels(NamedTuple):
    """Blocks of channels for tasks, each taken in groups of `width`.

    A block's last group steps back over the one before, so every lane is real. The last block also takes the
    channels that are left over, so no group steps into another task's block.
    """

    width: Width
    total: Operand
    size: Operand
    blocks: Operand

    @staticmethod
    def of(job: Job, isa: InstructionSet, registers: int, split: bool, least: int = 1) -> "Channels":
        """If they are `split` to make more tasks, a block has as few groups as hold `least` channels."""
        total, full = unfixed(job.channels), isa.lanes(job.reducer.lane)
        lanes = 1 if job.small and total < full else min(full, 1 << (total.bit_length() - 1))
        registers = 1 if job.small or job.reducer.is_costly else min(registers, total // lanes)
        registers = registers_for(ceil_divide(total, lanes), registers)
        split &= not isinstance(job.channels, Fixed)
        size = min(total, round_up(least, lanes * registers) if split else CHANNELS_PER_BLOCK)
        return Channels(Width(lanes, registers), total, size, total // size)

    @property
    def widest_block(self) -> int:
        return unfixed(self.size + self.total % self.size)

    @property
    def groups_in_all(self) -> int:
        earlier = (self.blocks - 1) * ceil_divide(self.size, self.width.total)
        return int(earlier + ceil_divide(self.widest_block, self.width.total))

    def writing(self, job: Job, rates: Rates) -> float:
        """What it costs to write one group of one pixel."""
        transposing = job.planar * rates.transposing(job.reducer.dtype, self.width.lanes)
        return rates.step + self.width.registers * (rates.write + transposing)

    def bounds(self, block: Value) -> tuple[Value, Value]:
        return block * self.size, where(block == self.blocks - 1, self.total, (block + 1) * self.size)

    def groups(self, first: Value, end: Value) -> Iterator[Any]:
        for channel in loop(first, end, self.width.total):
            yield smaller(channel, end - self.width.total)


class Pixels(NamedTuple):
    """Writes some channels of consecutive pixels. A planar result waits in `staging`, to be transposed."""

    job: Job
    tensors: Tensors
    staging: str
    image: Value
    pixels: tuple[Value, Value]
    channels: tuple[Value, Value]
    ahead: Operand  # how far from a result lies one that will soon be written

    @staticmethod
    def staging_bytes(job: Job, isa: InstructionSet, pixels: int, channels: int) -> int:
        dtype = job.reducer.signature.results[0]
        return (
            unfixed((round_up(pixels, isa.lanes(dtype)) + 16) * channels * dtype.itemsize)
            if job.planar
            else 0
        )

    def write(self, pixel: Value, channel: Value, state: State, place: Place) -> None:
        job, (first, end) = self.job, self.channels
        offset = (self.image * job.target_plane + pixel) * job.channels + channel
        if not job.planar:
            self.tensors.prefetch_results(offset + self.ahead, state[0].width.total)
        for number, value in enumerate(self.tensors.finish(offset, state, place)):
            if job.planar and number == 0:
                Buffer(self.staging, value.dtype).store(
                    (pixel - self.pixels[0]) * (end - first) + channel - first, value
                )
            else:
                self.tensors.results[number].store(offset, value)

    def flush(self) -> None:
        if not self.job.planar:
            return
        job, result = self.job, self.tensors.results[0]
        (first_pixel, end_pixel), (first, end) = self.pixels, self.channels
        corner = result.at((self.image * job.channels + first) * job.target_plane + first_pixel)
        count, lanes = end_pixel - first_pixel, current().isa.lanes(result.dtype)
        for channel, pixel, vector in Buffer(self.staging, result.dtype).columns(
            end - first, count, end - first, lanes
        ):
            with when(channel < end - first):
                corner.store(channel * job.target_plane + pixel, vector, Part(vector.width, count - pixel))
