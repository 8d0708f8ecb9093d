"""A message on arrays of some sizes, as kernels are given it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from flashpool._core.contract import AnyOperation, Operand, Purpose, Role, Slot, Slots
from flashpool._core.dtypes import DType
from flashpool._core.forms import Array, Device, dense_strides
from flashpool._core.geometry import ceil_divide
from flashpool._core.messages.message import OWN, SHARED, Message, Rows
from flashpool._core.reductions import Reduction

FUNCTION = "message"
BLOCK = 128
"""A `SHARED` result has a row for every so many items, which the caller adds up. So threads share none."""

_DATA, _INDEX, _COUNTS = (
    Operand("rows", Role.DATA),
    Operand("index", Role.GUIDE),
    Operand("counts", Role.DATA),
)


def result_shape(rows: Rows, counts: Sequence[Any]) -> tuple[Any, ...]:
    return ceil_divide(counts[OWN], BLOCK) if rows.place == SHARED else counts[rows.place], *rows.shape


class MessageProblem(NamedTuple):
    """Every array is contiguous. A plan reads the counts from its last operand, so it serves any others."""

    message: Message  # with its statistics among its outputs: see `stages`
    counts: tuple[int, ...]  # the rows that each index may name, and then the items
    dtype: DType
    device: Device

    @property
    def kind(self) -> str:
        return "messages"

    @property
    def reduction(self) -> Reduction:
        """Each output has its own. Like PyTorch's scatter, none recovers from an overflow."""
        return Reduction()


class MessageOperation(AnyOperation):
    """It takes the message's operands, its indices and the counts. It reports an entry out of range."""

    FORWARD = "message", Purpose.FORWARD, (), ()
    BACKWARD = "message_backward", Purpose.BACKWARD, (), ()

    def slots(self, problem: Any) -> Slots:
        message, counts = problem.message, problem.counts

        def slot(shape: tuple[int, ...], dtype: DType, operand: Operand) -> Slot:
            return Slot(shape, dense_strides(shape), dtype, operand)

        def data(rows: Rows, shape: tuple[int, ...]) -> Slot:
            return slot(shape, DType.bool if rows.is_bool else problem.dtype, _DATA)

        operands = [
            data(rows, rows.shape if rows.place == SHARED else result_shape(rows, counts))
            for rows in message.operands
        ]
        indices = [slot(counts[OWN:], DType.int64, _INDEX)] * len(message.wraps)
        results = tuple(data(output.rows, result_shape(output.rows, counts)) for output in message.outputs)
        return (*operands, *indices, slot((len(counts),), DType.int64, _COUNTS)), results


def index_error(message: Message, indices: Sequence[Array], counts: Sequence[int]) -> IndexError | None:
    """The error for the first wrong entry, if any. A kernel only says that there is one."""
    for index, rows, wraps in zip(indices, counts, message.wraps, strict=False):
        if len(wrong := index[(index < -rows * wraps) | (index >= rows)]):
            return IndexError(
                f"a gather's or scatter's index holds {int(wrong[0])}, but the rows go from 0 to {rows - 1}"
            )
    return None
