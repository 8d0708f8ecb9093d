"""Fractional windows, which lie differently in every plane. Lanes run along the outputs.

Each lane finds where its window starts in a table, and loads its own taps. For windows of 2:

    the row       a b c d e f g
    starts        0 1 3 5
    first taps    a b d f
    second taps   b c e g
"""

from typing import NamedTuple

from flashpool._cpu.reducers import Place, State, join
from flashpool._cpu.shared.axes import Span
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.outputs import MOST_GATHERED_LANES, Outputs, task_size, vectors
from flashpool._cpu.shared.tensors import Tensors
from flashpool._cpu.shared.walks import Blocks, fold
from flashpool._jit.control import loop
from flashpool._jit.floats import convert
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.launch import Launch, Worker
from flashpool._jit.memory import Buffer
from flashpool._jit.values import Operand, Value, Width


class Tiling(NamedTuple):
    job: Job
    outputs: Blocks
    vector: Width


def launch(job: Job, isa: InstructionSet) -> Launch:
    outputs = Blocks.of(job.images * job.channels * job.target_plane, task_size(job))
    tiling = Tiling(
        job, outputs, Width(min(isa.lanes(job.reducer.lane), 4 if job.small else MOST_GATHERED_LANES))
    )
    return Launch(kernel, tiling, job.tensors, outputs.number, 4 * job.work)


def kernel(tiling: Tiling, worker: Worker) -> Value | None:
    (job, blocks, vector), (source, table, values, *records) = tiling, worker.tensors
    reducer, tensors = job.reducer, Tensors(job, [source, values, *records], vector.lanes)

    def place_of(coordinates: list[Operand]) -> Place:
        return join(*(windows.source_place(at) for windows, at in zip(job.axes, coordinates, strict=True)))

    def reduce(outputs: Outputs) -> tuple[Value, ...]:
        starts = outputs.starts(table)
        base, corners = outputs.source_offsets(starts)

        def element(*taps: Operand) -> State:
            state = tensors.gather(base + job.source_offset(0, *taps), corners)
            tensors.watch(state)
            return reducer.add_position(state, place_of(list(taps)), Place())

        state = fold(reducer, vector, [Span(0, windows.axis.kernel) for windows in job.axes], element)
        # Tags count from the window's corner, which a record of indices adds back.
        return reducer.finalize(state, Place() if job.axes[-1].by_tap else Place(0 - place_of(starts).tag))

    for task in loop(worker.first, worker.end):
        for outputs in vectors(job, *blocks.bounds(task), vector.lanes):
            for number, (value, dtype) in enumerate(
                zip(reduce(outputs), reducer.signature.results, strict=True)
            ):
                if job.planar and number == 0:
                    level, row, column = outputs.position
                    pixel = (level * job.axes[1].targets + row) * job.axes[2].targets + column
                    images = Buffer(values, dtype).at(outputs.base * job.channels * job.target_plane)
                    images.scatter(
                        (outputs.image * job.channels + outputs.channel) * job.target_plane + pixel, value
                    )
                else:
                    outputs.store([values, *records][number], convert(value, dtype))
    return tensors.saw_nan
