"""Copies between planes, which keep a channel together, and a stage, which keeps a pixel together."""

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide, smaller
from flashpool._cpu.shared.walks import registers_for
from flashpool._jit.control import both, loop
from flashpool._jit.floats import convert
from flashpool._jit.function import current
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.memory import Buffer, Part
from flashpool._jit.shuffles import BLOCK_BYTES, transpose
from flashpool._jit.values import Operand, Width

FEWEST_LANES = 4
STAGE_MARGIN = 16
"""The pixels past its count that `give_out` may read of a stage."""


def width_for(channels: int, lane: DType, isa: InstructionSet, most_registers: int) -> Width:
    """The channels to take in step. They are never more than there are, so the last block can step back."""
    if channels < FEWEST_LANES:
        return Width(1, min(channels, most_registers))
    lanes = min(isa.lanes(lane), 1 << (channels.bit_length() - 1))
    return Width(lanes, registers_for(ceil_divide(channels, lanes), min(most_registers, channels // lanes)))


def take_in(planes: Buffer, pitch: Operand, count: Operand, stage: Buffer, width: Width) -> None:
    """Stages `count` pixels of `width.total` planes."""
    block = Width(min(BLOCK_BYTES // planes.dtype.itemsize, width.lanes))
    for is_short in both(count < block.lanes if block.lanes > 1 else True, rarely=True):
        if is_short:
            for pixel in loop(0, count):
                for channel in loop(0, width.total):
                    stage.store(pixel * width.total + channel, planes.load(channel * pitch + pixel))
            continue
        for channel in loop(0, width.total, width.lanes):
            for start in loop(0, count, block.lanes):
                pixel = smaller(start, count - block.lanes)  # the last block steps back
                corner = planes.at(channel * pitch + pixel)
                blocks = [corner.load(plane * pitch, block) for plane in range(width.lanes)]
                for number, vector in enumerate(transpose(blocks)):
                    stage.store((pixel + number) * width.total + channel, vector)


def give_out(stage: Buffer, count: Operand, planes: Buffer, pitch: Operand, width: Width) -> None:
    """Undoes `take_in`, and rounds to the dtype of the planes."""
    vector = Width(current().isa.lanes(stage.dtype))
    block = Width(min(BLOCK_BYTES // stage.dtype.itemsize, width.lanes))

    def copy(channel: Operand, start: Operand, part: Part | None) -> None:
        corner = stage.at(start * width.total + channel)
        if width.total == 1:
            rows = [corner.load(0, vector)]
        else:
            rows = transpose([corner.load(pixel * width.total, block) for pixel in range(vector.lanes)])
        for number, row in enumerate(rows):
            planes.store((channel + number) * pitch + start, convert(row, planes.dtype), part)

    whole = count // vector.lanes * vector.lanes
    rest = Part(vector, count - whole)
    for channel in loop(0, width.total, block.lanes):
        for start in loop(0, whole, vector.lanes):
            copy(channel, start, None)
        for start in loop(whole, count, vector.lanes):
            copy(channel, start, rest)
