"""Replaces each number of a temporary with its exponential."""

from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import ceil_divide
from flashpool._cpu.reducers.softmax import exponential
from flashpool._cpu.segments.arguments import Stored, Tasks
from flashpool._jit.control import loop
from flashpool._jit.function import current
from flashpool._jit.values import Operand, Width

BLOCK = 16
"""The temporary holds a whole number of these."""


class Powers(NamedTuple):
    memory: Stored
    rows: Operand
    width: Operand
    result: DType  # of the call, which decides how precise they must be


def exponentiate(job: Powers, tasks: Tasks) -> None:
    vectors = Width(current().isa.lanes(job.memory.dtype), 2)
    first, end = tasks.share_of(ceil_divide(job.rows * job.width, BLOCK))
    for start in loop(first * BLOCK, end * BLOCK, vectors.total):
        job.memory.store(start, exponential(job.memory.load(start, vectors), job.result))
