"""What the runtime and a back end agree on, whatever is being pooled.

The runtime hands a back end an operation and a problem. The back end answers with a `Plan`, or raises
`Declined`. An operation names its tensors, and the problem gives each name a shape, strides and a dtype.
Operator schemas, derivatives, allocation and sharding are all worked out from those two.
"""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple, Protocol, Self, TypeAlias

import torch

from flashpool._core.border import Border


class Role(Enum):
    """What a tensor's numbers mean."""

    DATA = "data"  # values or gradients. Only these have derivatives
    MASK = "mask"  # the winner of each window: see `MaskFormat`
    GUIDE = "guide"  # where to look: indices, the starts of windows, boxes. A kernel never trusts them


class Operand(NamedTuple):
    """A tensor that an operation takes or returns. The name is the one in the operator's schema."""

    name: str
    role: Role
    optional: bool = False


class Purpose(Enum):
    """How `explain` and the profiler present an operation."""

    FORWARD = "forward"
    BACKWARD = "backward"
    AUXILIARY = "auxiliary"


class AnyOperation(Enum):
    """The base of each kind of group's list of operations. A member's value is its operator's name."""

    purpose: Purpose
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]

    def __new__(
        cls, name: str, purpose: Purpose, operands: tuple[Operand, ...], results: tuple[Operand, ...]
    ) -> Self:
        member = object.__new__(cls)
        member._value_, member.purpose, member.operands, member.results = name, purpose, operands, results
        return member


class Slot(NamedTuple):
    """The form in which a kernel takes one tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    operand: Operand


Slots: TypeAlias = tuple[tuple[Slot, ...], tuple[Slot, ...]]
"""Those of the operands, then those of the results."""


def fill_slots(operation: AnyOperation, slot_of: Callable[[Operand], Slot | None]) -> Slots:
    """An operation's slots in its own order. `slot_of` gives None for a tensor that a problem lacks."""
    operands = [slot_of(operand) for operand in operation.operands]
    results = [slot_of(result) for result in operation.results]
    return (
        tuple([slot for slot in operands if slot is not None]),
        tuple([slot for slot in results if slot is not None]),
    )


class AnyProblem(Protocol):
    """A validated call with all its sizes. It is hashable, and holds no tensor."""

    @property
    def groups(self) -> str:
        """What is pooled, such as "windows". A back end plans it in its module of that name."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def device(self) -> torch.device: ...

    def slots(self, operation: AnyOperation) -> Slots: ...

    def filler(self, result: Slot) -> float:
        """What a result holds if an operand has no elements, in which case no back end is asked."""


Run: TypeAlias = Callable[..., bool | None]


class Plan(NamedTuple):
    """A back end's answer to a problem that it accepts.

    `run` takes the operands and then the results, each in the form of its slot and none empty. It writes
    every element of the results, and returns True if it objects to an index or a mask entry. Whatever the
    operands hold, it touches no memory outside them.

    `restride` is asked before a first operand with other strides is copied. It returns a `run` that reads
    such an operand where it lies, or None.

    `unpadded` is asked before a first operand is made by padding a dense tensor. It returns a `run` that
    takes that tensor in its place, or None.
    """

    kernel: str
    run: Run
    restride: Callable[[tuple[int, ...]], Run | None] | None = None
    unpadded: Callable[[Border], Run | None] | None = None


class Declined(Exception):
    """Raised by a back end's `plan(operation, problem)` for a valid problem that it does not take.

    A plan whose kernel is compiled as it first runs raises this too, if that fails.
    """
